//! The input of a layer that reads planar fields itself, so that no pass of its own stacks and scales them.

use super::{Conv, Tensor};
use crate::domain::{ONE_CELL, cells};
use crate::model::shape::ConvGeometry;

pub const MAX_PLANAR_INPUTS: usize = 16;
/// With these limits, all that one output reads fits in a CPU's cache and in a GPU's shared memory.
const MAX_SPAN: usize = 512;
pub const MAX_STRIDE: usize = 8;

#[derive(Clone)]
pub struct PlanarInput {
    /// Those that the channels read, once each. All are dense, and have the first one's extent or a single cell.
    pub fields: Vec<Tensor>,
    pub channels: Vec<PlanarChannel>,
}

/// One channel of a field, less the same channel of another, shifted and then scaled. A wall's padding stays zero.
#[derive(Clone, Copy)]
pub struct PlanarChannel {
    pub field: Tensor,
    pub minus: Option<Tensor>,
    pub channel: usize,
    /// Shifting first keeps the digits of a field whose mean is far from zero.
    pub shift: f32,
    pub scale: f32,
}

impl PlanarInput {
    pub fn new(channels: Vec<PlanarChannel>) -> Self {
        let mut fields: Vec<Tensor> = Vec::new();
        for field in channels.iter().flat_map(|channel| [Some(channel.field), channel.minus]).flatten() {
            if !fields.contains(&field) {
                fields.push(field);
            }
        }
        fields.sort_by_key(|field| field.shape.extent == ONE_CELL);
        Self { fields, channels }
    }

    /// All of one field, as it is.
    pub fn of_field(field: Tensor) -> Self {
        Self::new(PlanarChannel::all_of(field, None))
    }
}

impl PlanarChannel {
    /// Whether one value, such as a parameter's, stands for all the cells of a sample.
    pub fn is_constant(&self) -> bool {
        self.field.shape.extent == ONE_CELL
    }

    pub fn all_of(field: Tensor, minus: Option<Tensor>) -> Vec<Self> {
        (0..field.shape.channels).map(|channel| Self { field, minus, channel, shift: 0.0, scale: 1.0 }).collect()
    }
}

impl Conv {
    /// The source, if the layer reads just that tensor as it is.
    pub fn whole_source(&self) -> Option<Tensor> {
        let is_own = |(index, input): (usize, &PlanarChannel)| {
            let PlanarChannel { field, minus, channel, shift, scale } = *input;
            (field, minus, channel, shift, scale) == (self.source, None, index, 0.0, 1.0)
        };
        let is_whole = |input: &PlanarInput| {
            input.channels.len() == self.source.shape.channels && input.channels.iter().enumerate().all(is_own)
        };
        self.planar.as_ref().is_none_or(is_whole).then_some(self.source)
    }
}

impl ConvGeometry {
    /// Whether a backend is sure to have a staged kernel for it, and so can give it a planar input.
    pub fn can_be_staged(&self) -> bool {
        let is_small = cells(self.span()) <= MAX_SPAN && self.stride.iter().all(|&stride| stride <= MAX_STRIDE);
        self.groups == 1 && is_small
    }
}
