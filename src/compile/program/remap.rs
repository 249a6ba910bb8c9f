//! The kernel that fills ghost cells, and that crops them away again.

use super::Tensor;
use crate::domain::{AXES, Extent};
use crate::model::ghosts::Origin;

/// Copies planar values of 32 bits onto another grid. Their bits stay as they are, so they may be depths too.
pub struct Remap {
    pub samples: usize,
    pub source: Tensor,
    pub target: Tensor,
    /// Each position of the target has an origin on each axis.
    pub origins: [Vec<Origin>; 3],
    /// The axis that each channel points along, if it is a vector's component.
    pub axes: Vec<Option<usize>>,
    /// What each of the six sides holds in each channel, where that is not the nearest cell.
    pub values: [Vec<Option<f32>>; 6],
}

impl Remap {
    /// The source cell of one of the target's, any value that takes its place, and whether the sign turns.
    #[inline]
    pub fn origin_of(&self, cell: Extent, channel: usize) -> (Extent, Option<f32>, bool) {
        let origins = AXES.map(|axis| self.origins[axis][cell[axis]]);
        let side = origins.iter().rev().find_map(|origin| usize::try_from(origin.side).ok());
        let turns = self.axes[channel].is_some_and(|axis| origins[axis].turns == 1);
        (origins.map(|origin| origin.cell as usize), side.and_then(|side| self.values[side][channel]), turns)
    }
}
