//! Walks a list of tiles. The cells of all tiles, one tile after another, are the rows of a kernel's work.

use std::ops::Range;

use super::arena::Memory;
use crate::adapt::grid::PatchGrid;
use crate::compile::program::Tiles;
use crate::model::shape::{Extent, cells};

#[derive(Clone, Copy, Default)]
pub struct Cell {
    pub sample: usize,
    pub at: Extent,
    /// `at`, as a row-major index.
    pub index: usize,
}

pub struct Walk<'a> {
    grid: PatchGrid,
    margin: Extent,
    tiles: usize,
    /// The order and the depths of the patches. Without them, tile i is sample i.
    schedule: Option<(&'a [u32], &'a [u32])>,
}

/// How many tiles are listed.
pub fn tile_count(memory: &Memory<'_>, tiles: Tiles) -> usize {
    match tiles {
        Tiles::Dense { samples } => samples,
        Tiles::Windows { step } | Tiles::Patches { step, .. } => {
            memory.buffer::<u32>(memory.program.schedule().counts).all()[step] as usize
        }
    }
}

impl<'a> Walk<'a> {
    pub fn new(memory: &'a Memory<'_>, tiles: Tiles, extent: Extent) -> Self {
        let count = tile_count(memory, tiles);
        let Tiles::Patches { margin, .. } = tiles else {
            return Self { grid: PatchGrid { extent, patch: extent }, margin: [0, 0], tiles: count, schedule: None };
        };
        let schedule = memory.program.schedule();
        let lists = (memory.buffer(schedule.order).all(), memory.buffer(schedule.depths).all());
        Self { grid: schedule.grid, margin, tiles: count, schedule: Some(lists) }
    }

    fn sides(&self) -> Extent {
        [0, 1].map(|axis| self.grid.patch[axis] + 2 * self.margin[axis])
    }

    pub fn rows(&self) -> usize {
        self.tiles * cells(self.sides())
    }

    /// Lists the cells that `rows` stand for, and returns how many there are. Rows past a ragged edge stand for
    /// none, and so do those in a margin that another tile owns.
    pub fn locate(&self, rows: Range<usize>, found: &mut [Cell]) -> usize {
        let ([height, width], grid, end) = (self.sides(), &self.grid, rows.end.min(self.rows()));
        let (mut row, mut count, patches) = (rows.start, 0, grid.count());
        while row < end {
            let (line, first) = (row / width, row % width);
            let columns = first..width.min(first + end - row);
            row += columns.len();
            let listed = self.schedule.map_or(line / height, |(order, _)| order[line / height] as usize);
            let (sample, patch) = (listed / patches, listed % patches);
            let place = grid.place(patch);
            let Some((y, row_inside)) = self.position(0, place[0], line % height) else { continue };
            for (x, column_inside) in columns.filter_map(|column| self.position(1, place[1], column)) {
                let active = |other| self.schedule.is_some_and(|(_, depths)| depths[sample * patches + other] > 0);
                if row_inside && column_inside || grid.owner([y, x], self.margin, active) == Some(patch) {
                    found[count] = Cell { sample, at: [y, x], index: y * grid.extent[1] + x };
                    count += 1;
                }
            }
        }
        count
    }

    /// The field position at `local` in a widened tile, and whether it lies in the patch itself.
    #[inline(always)]
    fn position(&self, axis: usize, place: usize, local: usize) -> Option<(usize, bool)> {
        let (margin, extent, length) = (self.margin[axis], self.grid.extent[axis], self.grid.length(axis, place));
        let shifted = place * self.grid.patch[axis] + local;
        let position = if shifted < margin { shifted + extent - margin } else { shifted - margin };
        let position = if position >= extent { position - extent } else { position };
        (local < length + 2 * margin).then_some((position, (margin..margin + length).contains(&local)))
    }
}
