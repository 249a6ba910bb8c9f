//! A first layer that reads the caller's planar field, so that no pass of its own converts and scales that.

use super::{Combine, EpilogueOp};
use crate::domain::{ONE_CELL, cells};
use crate::model::shape::ConvGeometry;

/// The most values that one output of such a layer reads, or steps over.
pub const MAX_PLANAR_SPAN: usize = 1024;
const MAX_PLANAR_INPUTS: usize = 8;

/// A shift and then a scale. Shifting first keeps the digits of a field whose mean is far from zero.
#[derive(Clone, Copy)]
pub struct Affine {
    shift: f32,
    scale: f32,
}

impl Affine {
    pub const IDENTITY: Self = Self { shift: 0.0, scale: 1.0 };

    /// One for each channel, if that is all that these ops do.
    pub fn of_epilogue(epilogue: &[EpilogueOp], channels: usize) -> Option<Vec<Self>> {
        use EpilogueOp::Channels;
        let (shifts, scales) = match epilogue {
            [Channels(Combine::Add, shifts), Channels(Combine::Multiply, scales)] => (Some(shifts), Some(scales)),
            [Channels(Combine::Add, shifts)] => (Some(shifts), None),
            [Channels(Combine::Multiply, scales)] => (None, Some(scales)),
            _ => return None,
        };
        let affine = |channel: usize| Self {
            shift: shifts.map_or(0.0, |shifts| shifts[channel]),
            scale: scales.map_or(1.0, |scales| scales[channel]),
        };
        Some((0..channels).map(affine).collect())
    }

    #[inline(always)]
    pub fn of(self, value: f32) -> f32 {
        (value + self.shift) * self.scale
    }
}

impl ConvGeometry {
    pub fn can_read_planar(&self) -> bool {
        let lines = cells(self.kernel) / self.kernel[2];
        (self.transposed, self.dilation, self.groups) == (false, ONE_CELL, 1)
            && self.inputs <= MAX_PLANAR_INPUTS
            && self.inputs * lines * self.kernel[2].max(self.stride[2]) <= MAX_PLANAR_SPAN
    }
}
