//! The cells of a field that a stencil visits, and their neighbours. The built-in equations have one plane, so their
//! axes 0 and 1 are its rows and columns.

use std::ops::Range;

use crate::domain::{Extent, PatchGrid};

/// The places of a line's two neighbours among three.
const BEFORE: usize = 0;
const AFTER: usize = 2;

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
    /// The cells that lie at most this far from an active patch, along either axis, belong too.
    pub ring: usize,
}

impl Region<'_> {
    pub fn whole(extent: Extent, periodic: [bool; 2]) -> Self {
        Self { grid: PatchGrid::whole(extent), periodic, active: None, ring: 0 }
    }

    #[inline(always)]
    pub fn site(&self, [row, column]: [usize; 2]) -> Site {
        Site([self.neighbours(0, row).map(|row| row * self.grid.extent[2]), self.neighbours(1, column)])
    }

    /// The cells of a row but its first and its last, whether or not they are in the region.
    #[inline(always)]
    pub fn inner_sites(&self, row: usize) -> impl Iterator<Item = Site> {
        let Site([rows, _]) = self.site([row, 0]);
        (1..self.grid.extent[2] - 1).map(move |column| Site([rows, [column - 1, column, column + 1]]))
    }

    /// Visits the region's cells in some rows, in order.
    #[inline(always)]
    pub fn for_each(&self, rows: Range<usize>, mut visit: impl FnMut(Site)) {
        let PatchGrid { extent: [.., width], patch: [.., side] } = self.grid;
        for row in rows {
            for first in (0..width).step_by(side) {
                let end = (first + side).min(width);
                let whole = self.is_active([row, first])
                    || [BEFORE, AFTER].into_iter().any(|direction| self.overlap([row, first], 0, direction) > 0);
                let left_end = if whole { end } else { end.min(first + self.overlap([row, first], 1, BEFORE)) };
                let right = if left_end == end { 0 } else { self.overlap([row, end - 1], 1, AFTER) };
                for column in (first..left_end).chain(end.saturating_sub(right).max(left_end)..end) {
                    visit(self.site([row, column]));
                }
            }
        }
    }

    /// How many cells, from `cell` on, are in the ring of the nearest active one in this `direction` along an axis.
    fn overlap(&self, mut cell: [usize; 2], axis: usize, direction: usize) -> usize {
        for overlap in (1..=self.ring).rev() {
            cell[axis] = self.neighbours(axis, cell[axis])[direction];
            if self.is_active(cell) {
                return overlap;
            }
        }
        0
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
        fn a_region_is_the_active_cells_and_those_within_their_ring(
            extent in [1..2_usize, 1..9, 1..9], patch in [1..2_usize, 1..5, 1..5], periodic: [bool; 2],
            ring in 0..5_usize, depths in prop::collection::vec(0..3_u32, 64),
        ) {
            let grid = PatchGrid { extent, patch };
            let mut expected = Vec::new();
            let mut found = Vec::new();
            let active = |cell: usize| depths[grid.patch_of([0, cell / extent[2], cell % extent[2]])] > 1;
            Region::whole(extent, periodic).for_each(0..extent[1], |site| {
                let place = |cell: usize| [cell / extent[2], cell % extent[2]];
                let is_near = |other: usize| {
                    let [rows, columns] = [0, 1].map(|axis| {
                        let apart = place(site.cell())[axis].abs_diff(place(other)[axis]);
                        if periodic[axis] { apart.min(extent[1 + axis] - apart) } else { apart }
                    });
                    rows.min(columns) == 0 && rows.max(columns) <= ring
                };
                let belongs = (0..extent[1] * extent[2]).any(|other| active(other) && is_near(other));
                expected.extend(belongs.then_some(site.cell()));
            });
            let region = Region { grid, periodic, active: Some((&depths, 1)), ring };
            region.for_each(0..extent[1], |site| found.push(site.cell()));
            prop_assert_eq!(found, expected);
        }
    }
}
