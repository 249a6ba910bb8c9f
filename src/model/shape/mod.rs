//! The limits of shapes, and the geometry of ops.

mod infer;

use std::ops::Range;

pub use infer::infer;

use super::Weights;
use super::graph::{Conv, FoldedPad, PadMode};
use crate::domain::{AXES, Extent, ONE_CELL, lift};

pub const MAX_CHANNELS: usize = 1 << 14;
pub const MAX_CELLS: usize = 1 << 26;
pub const MAX_CONCAT_INPUTS: usize = 8;
/// The taps of one convolution's kernel.
pub const MAX_TAPS: usize = 512;
/// The greatest stride, padding or dilation.
const MAX_SPACING: usize = 169;
/// The channels of an attention head are a multiple of eight, up to this.
const MAX_HEAD_CHANNELS: usize = 1024;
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
    /// The cells of padding before each axis, and after it.
    pub padding: Extent,
    pub trailing: Extent,
    pub dilation: Extent,
    pub groups: usize,
    /// What the padding of each axis holds.
    pub edges: [PadMode; 3],
    pub transposed: bool,
}

impl ConvGeometry {
    /// The convolution must have passed shape inference.
    pub fn of(conv: &Conv, weights: &Weights) -> Self {
        let shape = weights[&conv.weight].shape();
        let groups = conv.groups.unwrap_or(1);
        let (outputs, inputs) =
            if conv.transposed { (groups * shape[1], shape[0]) } else { (shape[0], groups * shape[1]) };
        let pads = lift(&conv.pads(), FoldedPad { before: 0, after: 0, mode: PadMode::Zeros });
        Self {
            inputs,
            outputs,
            kernel: lift(&shape[2..], 1),
            stride: lift(&conv.stride, 1),
            padding: pads.map(|pad| pad.before),
            trailing: pads.map(|pad| pad.after),
            dilation: conv.dilation.as_ref().map_or(ONE_CELL, |dilation| lift(dilation, 1)),
            groups,
            edges: pads.map(|pad| pad.mode),
            transposed: conv.transposed,
        }
    }

    /// Each channel has a filter of its own.
    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && (self.inputs, self.outputs) == (self.groups, self.groups) && !self.transposed
    }

    /// Each cell's outputs are one full matrix times its own inputs.
    pub fn is_pointwise(&self) -> bool {
        self.kernel == ONE_CELL && self.keeps_grid() && self.groups == 1
    }

    pub fn keeps_grid(&self) -> bool {
        let is_padded = |axis: usize| self.span()[axis] == self.padding[axis] + 1 + self.trailing[axis];
        AXES.into_iter().all(is_padded) && self.stride == ONE_CELL && !self.transposed
    }

    /// The positions on one axis that some outputs read, before any wrapping.
    pub fn inputs_of(&self, axis: usize, outputs: Range<isize>) -> Range<isize> {
        let [stride, padding, span] = [self.stride, self.padding, self.span()].map(|all| all[axis] as isize);
        if self.transposed {
            (outputs.start + padding - span).div_euclid(stride) + 1..(outputs.end - 1 + padding).div_euclid(stride) + 1
        } else {
            outputs.start * stride - padding..(outputs.end - 1) * stride - padding + span
        }
    }

    /// The cells from the first tap to the last.
    pub fn span(&self) -> Extent {
        AXES.map(|axis| (self.kernel[axis] - 1) * self.dilation[axis] + 1)
    }

    fn output_extent(&self, input: Extent) -> Option<Extent> {
        let along = |axis: usize| {
            let kernel = self.span()[axis];
            let stride = self.stride[axis];
            let padding = self.padding[axis] + self.trailing[axis];
            if self.transposed {
                ((input[axis] - 1) * stride + kernel).checked_sub(padding).filter(|&length| length > 0)
            } else {
                Some((input[axis] + padding).checked_sub(kernel)? / stride + 1)
            }
        };
        Some([along(0)?, along(1)?, along(2)?])
    }
}
