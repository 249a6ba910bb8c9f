//! Walks a list of tiles. The cells of all tiles, one tile after another, are the rows of a kernel's work.

use std::ops::Range;

use super::arena::Memory;
use crate::compile::program::{Map, Tiles};
use crate::domain::{Extent, PatchGrid, cells};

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
    /// The part of the list to walk.
    tiles: Range<usize>,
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
        Tiles::Running => tile_count(memory, Tiles::Windows { step: 0 }),
    }
}

/// The sample of a tile, in a list of whole samples or windows.
pub fn sample_of(memory: &Memory<'_>, tiles: Tiles, tile: usize) -> usize {
    if tiles == Tiles::Running {
        memory.buffer::<u32>(memory.program.schedule().order).all()[tile] as usize
    } else {
        tile
    }
}

impl<'a> Walk<'a> {
    /// `extent` is that of the positions to visit in a whole sample.
    pub fn new(memory: &'a Memory<'_>, map: &Map, extent: Extent) -> Self {
        let tiles = map.only_depth().map_or(0..tile_count(memory, map.tiles), |depth| {
            let counts = memory.buffer::<u32>(memory.program.schedule().counts).all();
            counts.get(depth).map_or(0, |&deeper| deeper as usize)..counts[depth - 1] as usize
        });
        let whole = PatchGrid { extent, patch: extent };
        let (grid, margin) = match map.tiles {
            Tiles::Patches { margin, .. } => (memory.program.schedule().grid, margin),
            Tiles::Running => (whole, [0, 0]),
            Tiles::Dense { .. } | Tiles::Windows { .. } => {
                return Self { grid: whole, margin: [0, 0], tiles, schedule: None };
            }
        };
        let schedule = memory.program.schedule();
        let lists = (memory.buffer(schedule.order).all(), memory.buffer(schedule.depths).all());
        Self { grid, margin, tiles, schedule: Some(lists) }
    }

    pub fn tiles(&self) -> usize {
        self.tiles.len()
    }

    /// The sample and the patch of a tile.
    fn listed(&self, tile: usize) -> (usize, usize) {
        let (index, patches) = (self.tiles.start + tile, self.grid.count());
        let listed = self.schedule.map_or(index, |(order, _)| order[index] as usize);
        (listed / patches, listed % patches)
    }

    /// The sample of a tile that has no margin, and the cells that it covers on each axis.
    pub fn region(&self, tile: usize) -> (usize, [Range<usize>; 2]) {
        let (sample, patch) = self.listed(tile);
        let place = self.grid.place(patch);
        let along = |axis: usize| {
            let start = place[axis] * self.grid.patch[axis];
            start..start + self.grid.length(axis, place[axis])
        };
        (sample, [along(0), along(1)])
    }

    pub fn sides(&self) -> Extent {
        [0, 1].map(|axis| self.grid.patch[axis] + 2 * self.margin[axis])
    }

    pub fn rows(&self) -> usize {
        self.tiles() * cells(self.sides())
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
            let (sample, patch) = self.listed(line / height);
            let place = grid.place(patch);
            let Some((y, row_inside)) = self.position(0, place[0], line % height) else { continue };
            if self.margin == [0, 0] {
                let (left, length) = (place[1] * grid.patch[1], grid.length(1, place[1]));
                let xs = left + columns.start..left + columns.end.min(length);
                for (cell, x) in found[count..].iter_mut().zip(xs.clone()) {
                    *cell = Cell { sample, at: [y, x], index: y * grid.extent[1] + x };
                }
                count += xs.len();
                continue;
            }
            let active = |other| self.schedule.is_some_and(|(_, depths)| depths[sample * patches + other] > 0);
            let (left, reach, mut owned) = (place[1] * grid.patch[1], self.margin[1], None);
            // Cells that are out of reach of both side borders have the same owner.
            let middle = left + reach..(left + grid.length(1, place[1])).saturating_sub(reach);
            for (x, column_inside) in columns.filter_map(|column| self.position(1, place[1], column)) {
                let is_owner = || grid.owner([y, x], self.margin, active) == Some(patch);
                if row_inside && column_inside
                    || if middle.contains(&x) { *owned.get_or_insert_with(is_owner) } else { is_owner() }
                {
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
