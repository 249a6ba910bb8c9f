//! The cells of a field that a stencil visits, and their neighbours. The built-in equations have one plane, so their
//! axes 0 and 1 are its rows and columns.

use std::ops::Range;

use crate::domain::{Extent, PatchGrid};

/// A cell. For each axis it has the offsets of the line before it, its own, and the one after. Past a wall, a cell is
/// its own neighbour.
#[derive(Clone, Copy)]
pub struct Site([[usize; 3]; 2]);

impl Site {
    #[inline(always)]
    pub fn cell(self) -> usize {
        self.at(1, 1)
    }

    /// A cell of the three-by-three block round this one.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> usize {
        self.0[0][row] + self.0[1][column]
    }

    /// The cells before and after this one.
    #[inline(always)]
    pub fn along(self, axis: usize) -> [usize; 2] {
        if axis == 0 { [self.at(0, 1), self.at(2, 1)] } else { [self.at(1, 0), self.at(1, 2)] }
    }
}

/// Some of one sample's cells.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    pub grid: PatchGrid,
    pub periodic: [bool; 2],
    /// The depth of each patch, and the step at which it must be active. Without them every patch is.
    pub active: Option<(&'a [u32], usize)>,
    /// Whether the cells that share a face with an active patch belong too.
    pub ring: bool,
}

impl Region<'_> {
    pub fn whole(extent: Extent, periodic: [bool; 2]) -> Self {
        Self { grid: PatchGrid::whole(extent), periodic, active: None, ring: false }
    }

    #[inline(always)]
    pub fn site(&self, [row, column]: [usize; 2]) -> Site {
        Site([self.neighbours(0, row).map(|row| row * self.grid.extent[2]), self.neighbours(1, column)])
    }

    /// Visits the region's cells in some rows, in order.
    #[inline(always)]
    pub fn for_each(&self, rows: Range<usize>, mut visit: impl FnMut(Site)) {
        let PatchGrid { extent: [.., width], patch: [.., side] } = self.grid;
        for row in rows {
            let near = self.neighbours(0, row);
            for first in (0..width).step_by(side) {
                let last = (first + side).min(width) - 1;
                let in_ring = |cell| self.ring && self.is_active(cell);
                let whole = self.is_active([row, first]) || in_ring([near[0], first]) || in_ring([near[2], first]);
                let left = whole || in_ring([row, self.neighbours(1, first)[0]]);
                let right = whole || in_ring([row, self.neighbours(1, last)[2]]);
                let columns =
                    first + usize::from(!left && first < last)..last + usize::from(right || left && first == last);
                for column in columns.filter(|&column| whole || column == first || column == last) {
                    visit(self.site([row, column]));
                }
            }
        }
    }

    fn is_active(&self, [row, column]: [usize; 2]) -> bool {
        self.active.is_none_or(|(depths, step)| depths[self.grid.patch_of([0, row, column])] as usize > step)
    }

    #[inline(always)]
    fn neighbours(&self, axis: usize, at: usize) -> [usize; 3] {
        let last = self.grid.extent[1 + axis] - 1;
        let [before_first, after_last] = if self.periodic[axis] { [last, 0] } else { [0, last] };
        [if at == 0 { before_first } else { at - 1 }, at, if at == last { after_last } else { at + 1 }]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_region_is_the_active_cells_and_those_that_touch_them(
            extent in [1..2_usize, 1..9, 1..9], patch in [1..2_usize, 1..5, 1..5], periodic: [bool; 2], ring: bool,
            depths in prop::collection::vec(0..3_u32, 64),
        ) {
            let (grid, mut expected, mut found) = (PatchGrid { extent, patch }, Vec::new(), Vec::new());
            let active = |cell: usize| depths[grid.patch_of([0, cell / extent[2], cell % extent[2]])] > 1;
            Region::whole(extent, periodic).for_each(0..extent[1], |site| {
                let touches = [site.along(0), site.along(1)].concat().into_iter().any(active);
                expected.extend((active(site.cell()) || ring && touches).then_some(site.cell()));
            });
            let region = Region { grid, periodic, active: Some((&depths, 1)), ring };
            region.for_each(0..extent[1], |site| found.push(site.cell()));
            prop_assert_eq!(found, expected);
        }
    }
}
