//! A field cut into patches, and the storage of only some of them.

use super::{AXES, Extent, cells, index_of, position_of, positions};

/// Patches are numbered in row-major order. The last one of an axis is short where the size does not divide it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PatchGrid {
    pub extent: Extent,
    pub patch: Extent,
}

impl PatchGrid {
    /// One patch that is the whole field.
    pub fn whole(extent: Extent) -> Self {
        Self { extent, patch: extent }
    }

    #[inline]
    pub fn counts(&self) -> Extent {
        AXES.map(|axis| self.extent[axis].div_ceil(self.patch[axis]))
    }

    /// The patches in one sample.
    pub fn count(&self) -> usize {
        cells(self.counts())
    }

    #[inline]
    pub fn patch_of(&self, cell: Extent) -> usize {
        index_of(AXES.map(|axis| cell[axis] / self.patch[axis]), self.counts())
    }

    /// A patch's position among the patches.
    pub fn place(&self, patch: usize) -> Extent {
        position_of(patch, self.counts())
    }

    /// The cells that the patch at `place` covers along an axis.
    #[inline]
    pub fn length(&self, axis: usize, place: usize) -> usize {
        self.patch[axis].min(self.extent[axis] - place * self.patch[axis])
    }

    /// The cells of the patch with this number across a batch.
    pub fn locate(&self, patch: usize) -> Patch {
        let place = self.place(patch % self.count());
        Patch {
            sample: patch / self.count(),
            corner: AXES.map(|axis| place[axis] * self.patch[axis]),
            lengths: AXES.map(|axis| self.length(axis, place[axis])),
        }
    }

    /// The same patches at a coarser level, whose field has this extent. On each axis one of its cells must cover a
    /// whole number of the field's, which divides the patch.
    pub fn at_level(&self, extent: Extent) -> Option<Self> {
        let level = AXES.map(|axis| self.extent[axis] / extent[axis]);
        let divides = |axis: usize| {
            level[axis] * extent[axis] == self.extent[axis] && self.patch[axis].is_multiple_of(level[axis])
        };
        AXES.into_iter().all(divides).then(|| Self { extent, patch: AXES.map(|axis| self.patch[axis] / level[axis]) })
    }
}

/// Where one patch of a batch lies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Patch {
    pub sample: usize,
    pub corner: Extent,
    pub lengths: Extent,
}

/// Block-sparse storage: a slot for each patch that is refined, in the packed order, so that a step works on a prefix.
///
/// A slot holds its patch with a margin all round. A cell of the margin is kept only if it lies in a patch that has
/// no slot, and these cells are the patch's ring. A margin always wraps round the field, since only the convolution
/// that reads it knows where the walls are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sparse {
    /// The patches at the tensor's level.
    pub grid: PatchGrid,
    pub margin: Extent,
}

impl Sparse {
    /// The extent of a slot.
    #[inline]
    pub fn extent(&self) -> Extent {
        AXES.map(|axis| self.grid.patch[axis] + 2 * self.margin[axis])
    }

    /// The position in the field that a position on one axis of a patch's slot stands for.
    #[inline]
    pub fn in_field(&self, patch: &Patch, axis: usize, at: usize) -> usize {
        let position = (patch.corner[axis] + at) as isize - self.margin[axis] as isize;
        super::wrapped(position, self.grid.extent[axis], true).expect("the axis wraps")
    }

    #[inline]
    pub fn cell_in_field(&self, patch: &Patch, at: Extent) -> Extent {
        [self.in_field(patch, 0, at[0]), self.in_field(patch, 1, at[1]), self.in_field(patch, 2, at[2])]
    }

    /// The positions in a slot of the patch's own cells and, with `ring`, of its ring. `rests` is given the number of
    /// a patch across the batch.
    pub fn cells(self, patch: Patch, ring: bool, rests: impl Fn(usize) -> bool) -> impl Iterator<Item = Extent> {
        let first = patch.sample * self.grid.count();
        positions(AXES.map(|axis| patch.lengths[axis] + 2 * self.margin[axis])).filter(move |&at| {
            let own = AXES.into_iter().all(|axis| at[axis].wrapping_sub(self.margin[axis]) < patch.lengths[axis]);
            own || ring && rests(first + self.grid.patch_of(self.cell_in_field(&patch, at)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRID: PatchGrid = PatchGrid { extent: [1, 8, 20], patch: [1, 4, 8] };

    #[test]
    fn a_level_must_divide_the_field_and_the_patch() {
        assert_eq!(GRID.at_level([1, 2, 5]), Some(PatchGrid { extent: [1, 2, 5], patch: [1, 1, 2] }));
        for extent in [[1, 3, 20], [1, 8, 4], [1, 16, 20]] {
            assert_eq!(GRID.at_level(extent), None);
        }
    }

    #[test]
    fn a_ring_follows_a_ragged_edge_round_the_field_and_leaves_out_patches_with_slots() {
        let storage = Sparse { grid: GRID, margin: [0, 0, 1] };
        let last = GRID.locate(8);
        assert_eq!((last.sample, last.corner, last.lengths), (1, [0, 0, 16], [1, 4, 4]));
        let first_row = storage.cells(last, true, |patch| patch == 6).take_while(|at| at[1] == 0);
        assert_eq!(Vec::from_iter(first_row.map(|at| storage.in_field(&last, 2, at[2]))), [16, 17, 18, 19, 0]);
    }
}
