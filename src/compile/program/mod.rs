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
mod physics;
mod planar;
mod remap;
mod resample;
mod spectral;
mod tokens;

use std::sync::Arc;

pub use allocation::{Allocate, Carry, Estimate, Limit, Priorities, Score, Status};
pub use attention::Attention;
pub use bound::{Bound, Instruction, MAX_REGISTERS};
pub use chain::{
    AffineLayer, Chain, ChainForm, HiddenLayer, MAX_CHAIN_CHANNELS, MAX_CHAIN_LAYERS, Network, NetworkShape,
    PooledHead, Residual, TanhForm,
};
pub use conserve::{Conserve, Sharing, Spread, Term, Totals};
pub use decoder::{Depth, PerDepthDecoder};
pub use depth::{Part, Passes, RecurrentSteps, Settle};
pub use joined::{JoinedInput, MAX_JOINED_INPUTS};
pub use norm::{CellNorm, CellNormKind, GroupNorm, NORM_CHUNK_CELLS, Norm};
pub use physics::{Descend, Operands, Stencil, Transform};
pub use planar::{MAX_PLANAR_INPUTS, PlanarChannel, PlanarInput};
pub use remap::Remap;
pub use resample::Resample;
#[cfg(test)]
pub use resample::Share;
pub use spectral::{Axis, Basis, CellOrder, Matrix, MatrixKey, Mix};
pub use tokens::{TOKEN_CHUNK_CELLS, TokenProduct};

use crate::adapt::rings::Enlistment;
use crate::adapt::windows::Windows;
use crate::domain::{AXES, Array, Extent, ONE_CELL, PatchGrid, Shape, Sparse, cells, index_of};
use crate::model::ghosts::Origin;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub element: Element,
    pub length: usize,
    pub bytes: usize,
    pub role: Role,
    /// The bytes from the start of the arena.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// A value in the precision of the networks.
    Activation,
    F32,
    U32,
}

impl Element {
    /// The value of an element that is 32 bits wide.
    pub fn value_of(self, word: u32) -> f64 {
        match self {
            Self::U32 => word.into(),
            Self::Activation | Self::F32 => f32::from_bits(word).into(),
        }
    }
}

/// The inputs lie together at the start of the arena and the outputs follow, so that each is one copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Input,
    Output,
    Internal,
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

/// A batch of values in a buffer. A tensor of one cell reads the same at every position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub buffer: BufferId,
    /// The shape of one sample or, in sparse storage, of one slot.
    pub shape: Shape,
    pub layout: Layout,
    /// Set if the tensor's samples are slots.
    pub sparse: Option<Sparse>,
    /// The channels that each sample has in the buffer before and after the tensor's own. Only a planar one has any.
    pub skipped: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `[sample, channel, cell]` in f32, as users hold fields.
    Planar,
    /// `[sample, cell, channel]`, with each cell's channels padded to `pitch`.
    ChannelsLast { pitch: usize },
}

/// Distances in elements.
#[derive(Clone, Copy, Debug)]
pub struct Strides {
    pub sample: usize,
    pub cell: usize,
    pub channel: usize,
}

impl Tensor {
    /// A buffer with one 32-bit word for each cell of each sample.
    pub fn of_words(buffer: BufferId, extent: Extent) -> Self {
        Self { buffer, shape: Shape { channels: 1, extent }, layout: Layout::Planar, sparse: None, skipped: [0; 2] }
    }

    /// The shape of the field that it holds, or holds some patches of.
    pub fn field_shape(&self) -> Shape {
        Shape { extent: self.sparse.map_or(self.shape.extent, |sparse| sparse.grid.extent), ..self.shape }
    }

    /// Some channels of a planar tensor, in place. Only fused kernels can read it.
    pub fn channel_run(self, channels: std::ops::Range<usize>) -> Self {
        let skipped = [self.skipped[0] + channels.start, self.skipped[1] + self.shape.channels - channels.end];
        Self { shape: Shape { channels: channels.len(), ..self.shape }, skipped, ..self }
    }

    /// The element of the buffer at which the tensor starts.
    #[inline]
    pub fn start(&self) -> usize {
        self.skipped[0] * cells(self.shape.extent)
    }

    #[inline]
    pub fn strides(&self) -> Strides {
        let stored_channels = self.skipped[0] + self.shape.channels + self.skipped[1];
        let cells = cells(self.shape.extent);
        let moves = usize::from(self.shape.extent != ONE_CELL);
        match self.layout {
            Layout::Planar => Strides { sample: stored_channels * cells, cell: moves, channel: cells },
            Layout::ChannelsLast { pitch } => Strides { sample: cells * pitch, cell: moves * pitch, channel: 1 },
        }
    }
}

/// The packed schedule, in device buffers. See [`crate::adapt::order::Packing`].
#[derive(Clone, Debug)]
pub struct Schedule {
    pub grid: PatchGrid,
    pub samples: usize,
    /// The first stage that walks it.
    pub stage: usize,
    /// The most patches of the batch that a list holds. With none, the depths are not packed.
    pub slots: usize,
    pub steps: usize,
    pub depths: BufferId,
    pub order: BufferId,
    pub rows: BufferId,
    pub counts: BufferId,
    /// Gets the number of patches that want a slot, if they may be too many. The result then means nothing.
    pub demand: Option<BufferId>,
    /// How a stage's own depths are found, and the schedule of any stage that reads its result.
    pub enlistment: Option<Enlistment>,
    pub read_by: Option<usize>,
    /// Set if it has the first schedule's depths on a grid with ghost patches, which come from these.
    pub origins: Option<[Vec<Origin>; 3]>,
}

impl Schedule {
    /// Patches in the whole batch.
    pub fn patches(&self) -> usize {
        self.samples * self.grid.count()
    }

    /// The buffers that packing fills.
    pub fn lists(&self) -> impl Iterator<Item = BufferId> {
        [self.order, self.rows, self.counts].into_iter().filter(|_| self.slots > 0)
    }

    /// The number here of one of the prediction's steps, or of the stage's first.
    pub fn list_of(&self, step: Option<usize>) -> usize {
        let Some(own) = &self.enlistment else { return step.unwrap_or(0) };
        own.outer_lists + step.map_or(0, |step| step + 1 - own.keeping.start())
    }
}

/// The cells that a kernel computes. The lengths of the last three lists are known only on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tiles {
    /// Every cell of every sample.
    Dense { samples: usize },
    /// Every cell of the packed windows that are active at `step`. A window is a sample of its tensors.
    Windows { step: usize },
    /// The slots of the patches that are active at `step`: their own cells, and perhaps their rings, which lie in the
    /// patches that rest. Every tensor that the kernel uses cell by cell has this storage.
    Patches { step: usize, storage: Sparse, ring: bool, trim: Option<Trim> },
    /// Every cell of the samples that have not settled. The schedule has each sample as one patch.
    Running,
}

/// Leaves out the cells of a list that are not within `reach` of a patch in the list `seeds`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trim {
    pub seeds: usize,
    pub reach: Extent,
}

impl Tiles {
    pub fn storage(self) -> Option<Sparse> {
        match self {
            Self::Patches { storage, .. } => Some(storage),
            Self::Dense { .. } | Self::Windows { .. } | Self::Running => None,
        }
    }

    /// How far past each side of a patch a kernel computes.
    pub fn ring(self) -> Extent {
        match self {
            Self::Patches { storage, ring: true, .. } => storage.margin,
            Self::Patches { .. } | Self::Dense { .. } | Self::Windows { .. } | Self::Running => [0; 3],
        }
    }

    /// The start and the sides of what a kernel computes in each tile of `extent`. It skips a margin, except for rings.
    pub fn walked_part(self, extent: Extent) -> (Extent, Extent) {
        match self {
            Self::Patches { storage, ring: false, .. } => (storage.margin, storage.grid.patch),
            Self::Patches { .. } | Self::Dense { .. } | Self::Windows { .. } | Self::Running => ([0; 3], extent),
        }
    }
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

/// Copies the window of each active patch into its row of `target`. A source of one cell stays one cell.
pub struct Gather {
    pub windows: Windows,
    pub source: Tensor,
    pub target: Tensor,
}

/// `sigma` times the noise of the field cell that each cell of `target` stands for.
pub struct Noise {
    pub tiles: Tiles,
    pub windows: Windows,
    pub step: usize,
    pub sigma: f64,
    pub place: Place,
    pub target: Tensor,
}

/// Where a grid lies in the whole field, round which it may wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub origin: Extent,
    pub whole: Extent,
}

impl Place {
    pub fn whole(extent: Extent) -> Self {
        Self { origin: [0; 3], whole: extent }
    }

    /// The position in the whole field of one of the grid's cells.
    pub fn of(&self, cell: Extent) -> Extent {
        AXES.map(|axis| (self.origin[axis] + cell[axis]) % self.whole[axis])
    }

    /// The number that keys that cell's noise.
    pub fn number(&self, cell: Extent) -> u32 {
        index_of(self.of(cell), self.whole) as u32
    }
}

/// `base`, plus the weighted corrections of the active windows over each cell.
pub struct Blend {
    pub windows: Windows,
    pub base: Tensor,
    pub refined: Tensor,
    /// The windows hold refined fields, rather than corrections.
    pub holds_fields: bool,
    pub target: Tensor,
}

/// Writes the sparse `values` into `target` on the patches that are active at `step`, added to any field `onto`.
pub struct Scatter {
    pub step: usize,
    pub values: Tensor,
    pub onto: Option<Tensor>,
    pub target: Tensor,
}

impl Scatter {
    pub fn tiles(&self) -> Tiles {
        Tiles::Patches { step: self.step, storage: self.storage(), ring: false, trim: None }
    }

    pub fn storage(&self) -> Sparse {
        self.values.sparse.expect("the values are sparse")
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
