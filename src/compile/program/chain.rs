//! A run of narrow layers that is one kernel, so that the values between them never reach memory.

use super::{Combine, Conv, EpilogueOp, FusedKernel, Tensor};
use crate::domain::Extent;
use crate::model::graph::Unary;

/// The most channels of the field that a network reads, and of the one that it writes.
pub const MAX_CHAIN_CHANNELS: usize = 4;
/// The most layers between its stem and its head.
pub const MAX_CHAIN_LAYERS: usize = 4;

pub struct Chain {
    /// What it computes, as separate kernels. The tensors that only these use have no memory.
    pub layers: Vec<FusedKernel>,
    pub reads: Vec<Tensor>,
    pub writes: Vec<Tensor>,
    pub form: ChainForm,
}

pub enum ChainForm {
    /// A CPU takes the layers as they are.
    Rows,
    Network(Box<Network>),
    PooledHead(Box<PooledHead>),
}

/// A stem on a planar 2D field, 3×3 layers on the stem's grid, and a head that returns to the field's.
pub struct Network {
    pub shape: NetworkShape,
    pub samples: usize,
    /// The extent of the hidden grid.
    pub extent: Extent,
    /// The stem, and then the others.
    pub hidden: Vec<HiddenLayer>,
    /// Where the last of those is stored, if a later kernel reads it.
    pub features: Option<Tensor>,
    pub head: AffineLayer,
    /// A field that is added to the head's result.
    pub added: Option<Tensor>,
    pub output: Tensor,
}

/// Two 1×1 layers, an exponential, and a mean over patches.
pub struct PooledHead {
    pub hidden: HiddenLayer,
    pub head: AffineLayer,
    pub pool: FusedKernel,
    pub patch: Extent,
}

/// A convolution whose outputs are each scaled and then shifted.
pub struct AffineLayer {
    pub conv: Conv,
    pub scales: Vec<f32>,
    pub shifts: Vec<f32>,
}

impl FusedKernel {
    /// What the epilogue first adds to each channel, if it does, and its other ops.
    pub fn leading_biases(&self) -> (Option<&[f32]>, &[EpilogueOp]) {
        match self.epilogue.as_slice() {
            [EpilogueOp::Channels(Combine::Add, biases), later @ ..] => (Some(biases), later),
            all => (None, all),
        }
    }

    /// The one scale and then shift of each channel that the first ops of the epilogue come to, and its other ops.
    pub fn leading_scales_and_shifts(&self) -> (Vec<f32>, Vec<f32>, &[EpilogueOp]) {
        let mut scales = vec![1.0; self.shape.channels];
        let mut shifts = vec![0.0; self.shape.channels];
        let mut rest = self.epilogue.as_slice();
        while let [EpilogueOp::Channels(how @ (Combine::Add | Combine::Multiply), values), later @ ..] = rest {
            for ((scale, shift), value) in scales.iter_mut().zip(&mut shifts).zip(values) {
                if *how == Combine::Add {
                    *shift += value;
                } else {
                    *scale *= value;
                    *shift *= value;
                }
            }
            rest = later;
        }
        (scales, shifts, rest)
    }
}

pub struct HiddenLayer {
    pub layer: AffineLayer,
    /// The value of the layer two before that is added to this one's, before the activation.
    pub residual: Option<Residual>,
    pub activation: TanhForm,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Residual {
    BeforeActivation,
    AfterActivation,
}

/// The activation x (1 + tanh(linear x + cubic x³)) / 2.
#[derive(Clone, Copy)]
pub struct TanhForm {
    pub linear: f32,
    pub cubic: f32,
}

impl TanhForm {
    pub fn of(function: Unary) -> Option<Self> {
        let (linear, cubic) = match function {
            // These are fitted to the exact GELU, and come within 3e-4 of it.
            Unary::Gelu => (0.800_157_1, 0.034_700_9),
            Unary::GeluTanh => (0.797_884_6, 0.035_677_4),
            Unary::Silu => (0.5, 0.0),
            // The tanh is then a step, except within 1e-4 of zero, and the result comes within 5e-6 of ReLU's.
            Unary::LeakyRelu(0.0) => (32_000.0, 0.0),
            _ => return None,
        };
        Some(Self { linear, cubic })
    }
}

/// The constants of one of the kernels in `kernels/chain.cu`, which explains them.
#[derive(Clone, Copy)]
pub struct NetworkShape {
    pub width: usize,
    pub stride: usize,
    pub most_warps: usize,
    pub tiles: usize,
    pub most_strips: usize,
    pub rows: usize,
    pub border: usize,
}

/// The fields of [`NetworkShape`], in order, with the narrowest first.
const SHAPES: [[usize; 7]; 10] = [
    [8, 1, 16, 1, 4, 4, 0],
    [8, 2, 16, 1, 4, 4, 0],
    [8, 4, 12, 1, 2, 2, 1],
    [16, 1, 12, 2, 3, 4, 0],
    [16, 2, 12, 2, 3, 4, 0],
    [16, 4, 12, 2, 2, 2, 1],
    [24, 1, 8, 3, 2, 4, 1],
    [24, 2, 8, 3, 2, 4, 1],
    [32, 1, 12, 2, 2, 2, 1],
    [32, 2, 12, 2, 2, 2, 1],
];

impl NetworkShape {
    pub fn all() -> impl Iterator<Item = Self> {
        let shape = |[width, stride, most_warps, tiles, most_strips, rows, border]: [usize; 7]| Self {
            width,
            stride,
            most_warps,
            tiles,
            most_strips,
            rows,
            border,
        };
        SHAPES.into_iter().map(shape)
    }

    /// The warps that share 16 columns, in a network with this many layers between its stem and its head.
    pub fn warps_a_strip(self, layers: usize) -> usize {
        let stem = if self.stride > 2 { 2 } else { 1 };
        stem + layers * self.width / (8 * self.tiles) + self.stride.div_ceil(2)
    }

    pub fn strips(self, layers: usize) -> usize {
        (self.most_warps / self.warps_a_strip(layers)).min(self.most_strips)
    }

    /// The columns on each side of a block that only feed the others.
    pub fn margin(self, layers: usize) -> usize {
        layers + 2 - self.border
    }
}
