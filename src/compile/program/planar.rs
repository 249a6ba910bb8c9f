//! The input of a first layer that reads planar fields itself, so that no pass of its own stacks and scales them.

use super::Tensor;
use crate::domain::cells;
use crate::model::shape::ConvGeometry;

pub const MAX_PLANAR_INPUTS: usize = 16;
/// With these limits, all that one output reads fits in a CPU's cache and in a GPU's shared memory.
const MAX_SPAN: usize = 512;
const MAX_STRIDE: usize = 8;

#[derive(Clone)]
pub struct PlanarInput {
    /// Those that the channels read, once each. All are dense and have one extent.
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
        let mut fields = Vec::new();
        for field in channels.iter().flat_map(|channel| [Some(channel.field), channel.minus]).flatten() {
            if !fields.contains(&field) {
                fields.push(field);
            }
        }
        Self { fields, channels }
    }
}

impl ConvGeometry {
    pub fn can_read_planar(&self) -> bool {
        let is_small = cells(self.span()) <= MAX_SPAN && self.stride.iter().all(|&stride| stride <= MAX_STRIDE);
        !self.transposed && self.groups == 1 && is_small
    }
}
