//! A program: the buffers and the kernels of one prediction, in a form that every backend can run.

mod access;
mod allocation;
mod attention;
mod bound;
mod chain;
mod conserve;
mod decoder;
mod depth;
mod joined;
mod norm;
mod patches;
mod physics;
mod planar;
mod remap;
mod resample;
mod schedule;
mod spectral;
mod tensor;
mod tokens;

use std::sync::Arc;

pub use allocation::{Allocate, Carry, Estimate, Limit, Priorities, Score, Status};
pub use attention::Attention;
pub use bound::{Bound, Instruction, MAX_REGISTERS, Operand};
pub use chain::{
    AffineLayer, Chain, ChainForm, HiddenLayer, MAX_CHAIN_CHANNELS, MAX_CHAIN_LAYERS, Network, NetworkShape,
    PooledHead, Residual, TanhForm,
};
pub use conserve::{Conserve, Sharing, Spread, Term, Totals};
pub use decoder::{Depth, PerDepthDecoder};
pub use depth::{Part, Passes, RecurrentSteps, Settle};
pub use joined::{JoinedInput, MAX_JOINED_INPUTS};
pub use norm::{CellNorm, CellNormKind, GroupNorm, NORM_CHUNK_CELLS, Norm};
pub use patches::{Blend, Gather, Noise, Place, Scatter};
pub use physics::{Descend, Operands, Stencil, Transform};
pub use planar::{MAX_PLANAR_INPUTS, MAX_STRIDE, PlanarChannel, PlanarInput};
pub use remap::Remap;
pub use resample::Resample;
#[cfg(test)]
pub use resample::Share;
pub use schedule::{Schedule, Tiles, Trim};
pub use spectral::{Axis, Basis, CellOrder, Matrix, MatrixKey, Mix};
pub use tensor::{Buffer, BufferId, Element, Layout, Role, Strides, Tensor};
pub use tokens::{TOKEN_CHUNK_CELLS, TokenProduct};

use crate::domain::{Array, Extent, PatchGrid, Shape};
use crate::model::graph::{Binary, PoolKind, Unary};
use crate::model::shape::ConvGeometry;

/// The most ops that one kernel's epilogue holds.
pub const MAX_EPILOGUE_OPS: usize = 12;

pub struct Program {
    pub buffers: Vec<Buffer>,
    pub kernels: Vec<Kernel>,
    /// The kernels before this index are the base; the rest are the refinement.
    pub refinement_start: usize,
    pub repeated: Option<RecurrentSteps>,
    /// The first has the prediction's depths, and any others each belong to one stage.
    pub schedules: Vec<Schedule>,
    pub ports: Ports,
    pub arena_bytes: usize,
}

impl Program {
    pub fn samples(&self) -> usize {
        self.buffers[self.ports.prediction.buffer.0].length / self.ports.prediction.shape.elements()
    }
}

/// The buffers that the host writes before a run and reads after it.
#[derive(Clone, Copy, Debug)]
pub struct Ports {
    pub input: BufferId,
    pub parameters: Option<BufferId>,
    pub initial: Option<BufferId>,
    pub truth: Option<BufferId>,
    pub given_depths: Option<BufferId>,
    pub control: BufferId,
    pub prediction: Tensor,
    pub estimate: Option<Estimate>,
    /// A piece's survey may give the norm of the base's prediction on each patch.
    pub sizes: Option<BufferId>,
    pub totals: Option<Sharing>,
}

pub struct Kernel {
    pub name: String,
    pub phase: Phase,
    /// The number of the schedule that it walks or fills, if it uses one.
    pub schedule: usize,
    pub work: Work,
}

impl Kernel {
    /// Its own work if that is a fused kernel, or the layers of its chain.
    pub fn layers(&self) -> &[FusedKernel] {
        match &self.work {
            Work::Fused(fused) => std::slice::from_ref(fused),
            Work::Chain(chain) => &chain.layers,
            _ => &[],
        }
    }

    pub fn convolutions(&self) -> usize {
        self.layers()
            .iter()
            .filter(|layer| matches!(layer.main_op, MainOp::Conv(_) | MainOp::PerDepthDecoder(_)))
            .count()
    }
}

/// The part of a prediction that a kernel belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Base,
    Residual,
    Estimator,
    Schedule,
    Gather,
    Encode,
    /// Steps are counted from 0, and shown from 1.
    Step(usize),
    /// The steps that the program repeats.
    Steps,
    Decode,
    Blend,
    Bounds,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Step(step) => write!(formatter, "step {}", step + 1),
            other => formatter.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}

pub enum Work {
    Fused(FusedKernel),
    Chain(Chain),
    Stencil(Stencil),
    Transform(Transform),
    Descend(Descend),
    Bound(Bound),
    Conserve(Conserve),
    Remap(Remap),
    Score(Score),
    Carry(Carry),
    Settle(Settle),
    /// Allocates, if there is an estimate, and fills the schedule's order, rows and counts from its depths.
    Schedule(Option<Allocate>),
    /// Fills the depths of a stage's own schedule.
    Enlist,
    Gather(Gather),
    Noise(Noise),
    Blend(Blend),
    Scatter(Scatter),
}

/// Computes a value for each cell and channel, and passes it through an epilogue of cell-wise ops in registers.
#[derive(Clone)]
pub struct FusedKernel {
    pub tiles: Tiles,
    pub shape: Shape,
    pub main_op: MainOp,
    pub epilogue: Vec<EpilogueOp>,
}

#[derive(Clone)]
pub enum MainOp {
    /// The channels of the sources one after another, and zeros after them. On slots, a source may be dense or have a
    /// wider margin.
    Concat(Vec<Tensor>),
    Conv(Conv),
    Pool {
        source: Tensor,
        kind: PoolKind,
        size: Extent,
    },
    PerDepthDecoder(PerDepthDecoder),
    Norm(Norm),
    CellNorm(CellNorm),
    Resample(Resample),
    /// The listed channels of the source, and zeros where the list has none.
    Select {
        source: Tensor,
        channels: Vec<Option<usize>>,
    },
    /// The source's values in their order, which is cell after cell, on other cells.
    Reshape(Tensor),
    Attention(Attention),
    /// Cell `[chunk, token]` of the result is the token's sum over one chunk of the cells.
    ToTokens(TokenProduct),
    FromTokens(TokenProduct),
    Axis(Axis),
    Mix(Mix),
}

#[derive(Clone)]
pub struct Conv {
    pub source: Tensor,
    pub weight_name: String,
    pub weight: Arc<Array>,
    pub geometry: ConvGeometry,
    /// A sparse source holds the patches that are active at this step.
    pub source_step: usize,
    /// Any other patch reads as zero, whatever the buffer holds. Otherwise it is read from the ring.
    pub zero_at_rest: bool,
    /// Only the listed patches of exactly this depth are computed.
    pub only_depth: Option<usize>,
    /// Set for a layer that reads planar fields, of which `source` is then the first. Past a wall, its ring is
    /// computed from the zero padding. Every other kernel's ring holds the cells of the opposite edge there.
    pub planar: Option<PlanarInput>,
    /// Set for a layer that concatenates or normalises its input. `source` is then the first part.
    pub joined: Option<Box<JoinedInput>>,
}

#[derive(Clone)]
pub enum EpilogueOp {
    Unary(Unary),
    Tensor(Combine, Tensor),
    /// One constant for each channel, padded like a channels-last cell.
    Channels(Combine, Vec<f32>),
    /// Adds a constant for each cell and channel, laid out as one channels-last sample.
    Cells(Vec<f32>),
    /// Zero on the patches of a dense field that rest at this step.
    Mask(usize, PatchGrid),
    Store(Tensor),
}

/// How the running value meets an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    Add,
    Subtract,
    SubtractFrom,
    Multiply,
    /// Both of these keep a NaN.
    Min,
    Max,
}

impl Combine {
    /// Gives the same result with the value and the operand exchanged.
    pub fn reversed(self) -> Self {
        match self {
            Self::Subtract => Self::SubtractFrom,
            Self::SubtractFrom => Self::Subtract,
            Self::Add | Self::Multiply | Self::Min | Self::Max => self,
        }
    }
}

impl From<Binary> for Combine {
    fn from(binary: Binary) -> Self {
        match binary {
            Binary::Add => Self::Add,
            Binary::Sub => Self::Subtract,
            Binary::Mul => Self::Multiply,
            Binary::Min => Self::Min,
            Binary::Max => Self::Max,
        }
    }
}

impl Program {
    /// The kernels of the base, and those of the refinement.
    pub fn stages(&self) -> (&[Kernel], &[Kernel]) {
        self.kernels.split_at(self.refinement_start)
    }

    /// A kernel's name, with a number if an earlier kernel of its phase has the same one.
    pub fn distinct_name(&self, index: usize) -> String {
        let kernel = &self.kernels[index];
        let is_namesake = |other: &&Kernel| other.phase == kernel.phase && other.name == kernel.name;
        match self.kernels[..index].iter().filter(is_namesake).count() {
            0 => kernel.name.clone(),
            namesakes => format!("{} #{}", kernel.name, namesakes + 1),
        }
    }

    /// The number of the schedule that has the prediction's depths on the grid that the stages run on.
    pub fn main_schedule(&self) -> usize {
        self.schedules.iter().position(|schedule| schedule.origins.is_some()).unwrap_or(0)
    }

    /// Returns the first schedule, which a program has if any of its kernels walks or fills one.
    pub fn schedule(&self) -> &Schedule {
        self.schedules.first().expect("an adaptive program has a schedule")
    }
}

impl MainOp {
    pub fn sources(&self) -> &[Tensor] {
        match self {
            Self::Concat(sources) | Self::Axis(Axis { sources, .. }) | Self::Attention(Attention { sources, .. }) => {
                sources
            }
            Self::ToTokens(product) | Self::FromTokens(product) => &product.sources,
            Self::Conv(Conv { planar: Some(input), .. }) => &input.fields,
            Self::Conv(Conv { joined: Some(input), .. }) => &input.parts,
            Self::Conv(Conv { source, .. })
            | Self::Pool { source, .. }
            | Self::CellNorm(CellNorm { source, .. })
            | Self::Resample(Resample { source, .. })
            | Self::Select { source, .. }
            | Self::Reshape(source)
            | Self::Mix(Mix { source, .. })
            | Self::PerDepthDecoder(PerDepthDecoder { source, .. })
            | Self::Norm(Norm { source, .. }) => std::slice::from_ref(source),
        }
    }
}

impl FusedKernel {
    pub fn only_depth(&self) -> Option<usize> {
        if let MainOp::Conv(conv) = &self.main_op { conv.only_depth } else { None }
    }
}
