//! A box of cells within a field.

use std::ops::Range;

use super::{AXES, Extent, cells, index_of};

/// It may pass the ends of an axis, and then wraps round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub start: [isize; 3],
    pub extent: Extent,
}

/// Cells that follow each other both in a region and in its field.
pub struct Run {
    pub in_field: Range<usize>,
    pub in_region: Range<usize>,
}

impl Region {
    pub fn whole(extent: Extent) -> Self {
        Self { start: [0; 3], extent }
    }

    /// The same, but with these cells of one axis.
    pub fn with_cells(mut self, axis: usize, cells: Range<isize>) -> Self {
        self.start[axis] = cells.start;
        self.extent[axis] = cells.len();
        self
    }

    /// Its place within a larger region.
    pub fn within(self, outer: Self) -> Self {
        Self { start: AXES.map(|axis| self.start[axis] - outer.start[axis]), ..self }
    }

    /// The same in patches, on whose edges it must start.
    pub fn in_patches(self, patch: Extent) -> Self {
        Self {
            start: AXES.map(|axis| self.start[axis] / patch[axis] as isize),
            extent: AXES.map(|axis| self.extent[axis].div_ceil(patch[axis])),
        }
    }

    /// Cuts the region into as few runs as can be, in its own row-major order.
    pub fn runs(self, field: Extent) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        let place = |axis: usize, at: usize| (self.start[axis] + at as isize).rem_euclid(field[axis] as isize) as usize;
        let [_, rows, columns] = self.extent;
        let mut done = 0;
        while done < cells(self.extent) {
            let at = [place(0, done / columns / rows), place(1, done / columns % rows), place(2, done % columns)];
            let first = index_of(at, field);
            let length = (columns - done % columns).min(field[2] - at[2]);
            match runs.last_mut().filter(|last| last.in_field.end == first) {
                Some(last) => {
                    last.in_field.end += length;
                    last.in_region.end += length;
                }
                None => runs.push(Run { in_field: first..first + length, in_region: done..done + length }),
            }
            done += length;
        }
        runs
    }

    /// The region's cells of each plane of `values`, whose planes have the extent `field`.
    pub fn take<T: Copy>(self, values: &[T], field: Extent) -> Vec<T> {
        let runs = self.runs(field);
        let mut taken = Vec::with_capacity(values.len() / cells(field) * cells(self.extent));
        for plane in values.chunks(cells(field)) {
            runs.iter().for_each(|run| taken.extend_from_slice(&plane[run.in_field.clone()]));
        }
        taken
    }

    /// The inverse of [`Self::take`].
    pub fn put<T: Copy>(self, taken: &[T], values: &mut [T], field: Extent) {
        let runs = self.runs(field);
        for (plane, own) in values.chunks_mut(cells(field)).zip(taken.chunks(cells(self.extent))) {
            runs.iter().for_each(|run| plane[run.in_field.clone()].copy_from_slice(&own[run.in_region.clone()]));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_wraps_round_the_field_and_whole_lines_make_one_run() {
        let values = Vec::from_iter(0..12);
        let corner = Region { start: [0, -1, 3], extent: [1, 2, 2] };
        assert_eq!(corner.take(&values, [1, 3, 4]), [11, 8, 3, 0]);
        assert_eq!(Region::whole([1, 3, 4]).with_cells(1, 1..3).runs([1, 3, 4]).len(), 1);
    }
}
