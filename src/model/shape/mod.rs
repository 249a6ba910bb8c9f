//! The limits of shapes, and the geometry of ops.

mod infer;

use std::ops::Range;

pub use infer::infer;

use super::Weights;
use super::graph::{Conv, Op};
use crate::domain::{AXES, Extent, NO_MARGIN, ONE_CELL, lift};

pub const MAX_CHANNELS: usize = 1 << 14;
pub const MAX_CELLS: usize = 1 << 26;
pub const MAX_CONCAT_INPUTS: usize = 8;
/// The taps of one convolution's kernel.
pub const MAX_TAPS: usize = 512;
/// The greatest stride, padding or dilation.
const MAX_SPACING: usize = 169;
/// The channels of an attention head are a multiple of eight, up to this.
pub const MAX_HEAD_CHANNELS: usize = 64;
/// The cells of an axis times its kept modes, which is the size of a transform's matrix.
const MAX_FACTORS: usize = 1 << 24;

/// The frequencies of a spectral layer's `modes` that each of these axes can hold.
pub fn frequencies(modes: &[usize], sides: &[usize]) -> Vec<Range<isize>> {
    let on_axis = |(axis, (&modes, &side)): (usize, (&usize, &usize))| match axis + 1 == sides.len() {
        true => 0..modes.min(side / 2 + 1) as isize,
        false => -((modes / 2).min(side / 2) as isize)..modes.div_ceil(2).min(side.div_ceil(2)) as isize,
    };
    modes.iter().zip(sides).enumerate().map(on_axis).collect()
}

/// A convolution's sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvGeometry {
    pub inputs: usize,
    pub outputs: usize,
    pub kernel: Extent,
    pub stride: Extent,
    pub padding: Extent,
    pub dilation: Extent,
    pub groups: usize,
    pub periodic: [bool; 3],
    pub transposed: bool,
}

impl ConvGeometry {
    /// The convolution must have passed shape inference.
    pub fn of(conv: &Conv, weights: &Weights) -> Self {
        let (shape, groups) = (weights[&conv.weight].shape(), conv.groups.unwrap_or(1));
        let (outputs, inputs) =
            if conv.transposed { (groups * shape[1], shape[0]) } else { (shape[0], groups * shape[1]) };
        Self {
            inputs,
            outputs,
            kernel: lift(&shape[2..], 1),
            stride: lift(&conv.stride, 1),
            padding: lift(&conv.padding, 0),
            dilation: conv.dilation.as_ref().map_or(ONE_CELL, |dilation| lift(dilation, 1)),
            groups,
            periodic: lift(&conv.periodic, false),
            transposed: conv.transposed,
        }
    }

    /// Each channel has a filter of its own.
    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && (self.inputs, self.outputs) == (self.groups, self.groups) && !self.transposed
    }

    /// Each cell's outputs are one full matrix times its own inputs.
    pub fn is_pointwise(&self) -> bool {
        let keeps_cells = self.kernel == ONE_CELL && self.stride == ONE_CELL && self.padding == NO_MARGIN;
        keeps_cells && self.groups == 1 && !self.transposed
    }

    /// The cells from the first tap to the last.
    pub fn span(&self) -> Extent {
        AXES.map(|axis| (self.kernel[axis] - 1) * self.dilation[axis] + 1)
    }

    fn output_extent(&self, input: Extent) -> Option<Extent> {
        let along = |axis: usize| {
            let (kernel, stride, padding) = (self.span()[axis], self.stride[axis], self.padding[axis]);
            if self.transposed {
                ((input[axis] - 1) * stride + kernel).checked_sub(2 * padding).filter(|&length| length > 0)
            } else {
                Some((input[axis] + 2 * padding).checked_sub(kernel)? / stride + 1)
            }
        };
        Some([along(0)?, along(1)?, along(2)?])
    }
}

/// How far an op reads round each cell, unless it reads the whole field or changes the grid.
pub fn radius(op: &Op, weights: &Weights) -> Option<Extent> {
    match op {
        Op::Conv(conv) => {
            let geometry @ ConvGeometry { stride, padding, transposed, .. } = ConvGeometry::of(conv, weights);
            (geometry.span() == padding.map(|cells| 2 * cells + 1) && stride == ONE_CELL && !transposed)
                .then_some(padding)
        }
        Op::GroupNorm { .. } | Op::Pool { .. } | Op::Spectral(_) | Op::Attention { .. } => None,
        Op::Pad { .. } | Op::Resize { .. } | Op::AxisMatrix { .. } | Op::Constant(_) => None,
        Op::Input(_) | Op::Zeros | Op::Mask | Op::CheckGrid(_) | Op::Concat | Op::Select(_) => Some(NO_MARGIN),
        Op::PerDepthDecoder { .. } | Op::LayerNorm { .. } | Op::RmsNorm { .. } | Op::Unary(_) | Op::Binary(_) => {
            Some(NO_MARGIN)
        }
        Op::AtLeast(_) | Op::AtMost(_) => Some(NO_MARGIN),
        Op::Scale(_) | Op::Shift(_) | Op::CellShift(_) | Op::Ramp { .. } | Op::StepBias(_) => Some(NO_MARGIN),
    }
}
