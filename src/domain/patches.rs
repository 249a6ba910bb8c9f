//! A field cut into patches.

use crate::domain::{Extent, cells};

/// Patches are numbered row by row. The last one of an axis is short where the size does not divide it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PatchGrid {
    pub extent: Extent,
    pub patch: Extent,
}

impl PatchGrid {
    pub fn counts(&self) -> Extent {
        [0, 1].map(|axis| self.extent[axis].div_ceil(self.patch[axis]))
    }

    /// Patches in one sample.
    pub fn count(&self) -> usize {
        cells(self.counts())
    }

    pub fn patch_of(&self, [y, x]: Extent) -> usize {
        y / self.patch[0] * self.counts()[1] + x / self.patch[1]
    }

    /// A patch's row and column among the patches.
    pub fn place(&self, patch: usize) -> Extent {
        let columns = self.counts()[1];
        [patch / columns, patch % columns]
    }

    /// The cells that the patch at `place` covers along an axis.
    pub fn length(&self, axis: usize, place: usize) -> usize {
        self.patch[axis].min(self.extent[axis] - place * self.patch[axis])
    }

    /// Whether [`Self::owner`] sees every patch within `margin`, and no widened patch wraps onto itself.
    pub fn supports(&self, margin: Extent) -> bool {
        [0, 1].into_iter().filter(|&axis| margin[axis] > 0).all(|axis| {
            let shortest = self.length(axis, self.counts()[axis] - 1);
            margin[axis] <= shortest && self.patch[axis] + 2 * margin[axis] <= self.extent[axis]
        })
    }

    /// The one active patch that computes a cell, when active patches are widened by `margin` and wrap round:
    /// the cell's own patch if that is active, and otherwise the first active one within reach.
    pub fn owner(&self, cell: Extent, margin: Extent, active: impl Fn(usize) -> bool) -> Option<usize> {
        let places = |axis: usize| {
            let (at, reach, length) = (cell[axis], margin[axis], self.extent[axis]);
            let before = if at < reach { at + length - reach } else { at - reach };
            let after = if at + reach < length { at + reach } else { at + reach - length };
            [before / self.patch[axis], at / self.patch[axis], after / self.patch[axis]]
        };
        let (rows, columns, across) = (places(0), places(1), self.counts()[1]);
        let near = rows.iter().flat_map(|y| columns.iter().map(move |x| y * across + x));
        std::iter::once(rows[1] * across + columns[1]).chain(near).find(|&patch| active(patch))
    }
}
