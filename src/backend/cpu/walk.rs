//! Walks a list of tiles. The cells of all tiles, one tile after another, are the rows of a kernel's work.

use std::ops::Range;

use super::arena::Memory;
use super::slots::{Slots, Trimmed};
use crate::adapt::surroundings::Cells;
use crate::compile::program::{FusedKernel, Tiles};
use crate::domain::{AXES, Extent, NO_MARGIN, Patch, cells, index_of, position_of};

#[derive(Clone, Copy, Default)]
pub struct Cell {
    /// The sample, window or slot.
    pub sample: usize,
    pub at: Extent,
    /// `at`, as a row-major index.
    pub index: usize,
}

pub struct Walk<'a> {
    /// The extent of a sample or a slot.
    stored: Extent,
    /// The extent of a tile, and where it starts in its slot.
    sides: Extent,
    start: Extent,
    /// The part of the list to walk.
    tiles: Range<usize>,
    /// The sample of each tile, if only some samples run.
    samples: Option<&'a [u32]>,
    slots: Option<Slots<'a>>,
    ring: bool,
    /// The boxes that take the place of whole slots, and the cells of theirs that one walked cell stands for.
    trimmed: Option<(&'a [Trimmed], Extent)>,
}

/// How many tiles are listed.
pub fn tile_count(memory: &Memory<'_>, tiles: Tiles) -> usize {
    match tiles {
        Tiles::Dense { samples } => samples,
        Tiles::Windows { step } | Tiles::Patches { step, .. } => {
            memory.buffer::<u32>(memory.schedule().counts).all()[step] as usize
        }
        Tiles::Running => tile_count(memory, Tiles::Windows { step: 0 }),
    }
}

/// The sample of a tile, in a list of whole samples or windows.
pub fn sample_of(memory: &Memory<'_>, tiles: Tiles, tile: usize) -> usize {
    if tiles == Tiles::Running { memory.buffer::<u32>(memory.schedule().order).all()[tile] as usize } else { tile }
}

impl<'a> Walk<'a> {
    pub fn new(memory: &'a Memory<'_>, fused: &FusedKernel) -> Self {
        Self::over(memory, fused, fused.tiles, fused.shape.extent)
    }

    /// Walks other tiles than the kernel's own, in samples or slots of `extent`.
    pub fn over(memory: &'a Memory<'_>, fused: &FusedKernel, list: Tiles, extent: Extent) -> Self {
        let tiles = fused.only_depth().map_or(0..tile_count(memory, list), |depth| {
            let counts = memory.buffer::<u32>(memory.schedule().counts).all();
            counts.get(depth).map_or(0, |&deeper| deeper as usize)..counts[depth - 1] as usize
        });
        let whole = Self {
            stored: extent,
            sides: extent,
            start: NO_MARGIN,
            tiles,
            samples: None,
            slots: None,
            ring: false,
            trimmed: None,
        };
        match list {
            Tiles::Dense { .. } | Tiles::Windows { .. } => whole,
            Tiles::Running => Self { samples: Some(memory.buffer(memory.schedule().order).all()), ..whole },
            Tiles::Patches { step, storage, ring, trim } => {
                let (start, sides) = list.walked_part(extent);
                let trimmed = trim.map(|_| (memory.trimmed, AXES.map(|axis| fused.shape.extent[axis] / extent[axis])));
                let tiles = trimmed.map_or(whole.tiles.clone(), |(boxes, _)| 0..boxes.len());
                Self { sides, start, tiles, slots: Some(Slots::new(memory, storage, step)), ring, trimmed, ..whole }
            }
        }
    }

    pub fn tiles(&self) -> usize {
        self.tiles.len()
    }

    fn sample(&self, tile: usize) -> usize {
        let index = self.tiles.start + tile;
        match (self.trimmed, self.samples) {
            (Some((boxes, _)), _) => boxes[index].slot,
            (None, samples) => samples.map_or(index, |samples| samples[index] as usize),
        }
    }

    /// The sample or the slot of a tile, and its patch. A dense tile is one patch.
    pub fn patch(&self, tile: usize) -> (usize, Patch) {
        let sample = self.sample(tile);
        let whole = Patch { sample, corner: NO_MARGIN, lengths: self.sides };
        (sample, self.slots.map_or(whole, |slots| slots.patch_in(sample)))
    }

    /// The cells of its patch that a tile holds, if it is trimmed.
    pub fn trimmed(&self, tile: usize) -> Option<Cells> {
        let (boxes, phases) = self.trimmed?;
        let cells = &boxes[tile].cells;
        Some(AXES.map(|axis| cells[axis].start / phases[axis]..cells[axis].end / phases[axis]))
    }

    /// A ragged patch leaves the end of its tile empty.
    fn ranges(&self, patch: Option<Patch>) -> [Range<usize>; 3] {
        let missing = |axis: usize| {
            self.slots.zip(patch).map_or(0, |(slots, patch)| slots.storage.grid.patch[axis] - patch.lengths[axis])
        };
        AXES.map(|axis| self.start[axis]..self.start[axis] + self.sides[axis] - missing(axis))
    }

    pub fn sides(&self) -> Extent {
        self.sides
    }

    pub fn rows(&self) -> usize {
        self.tiles() * cells(self.sides)
    }

    /// Lists the cells that `rows` stand for, and returns how many there are. Rows past a ragged edge stand for
    /// none, and so do those of a margin that lie in an active patch.
    pub fn locate(&self, rows: Range<usize>, found: &mut [Cell]) -> usize {
        let area = cells(self.sides);
        let end = rows.end.min(self.rows());
        let mut count = 0;
        for tile in rows.start / area..end.div_ceil(area) {
            let within = rows.start.saturating_sub(tile * area)..area.min(end - tile * area);
            count += self.locate_in_tile(tile, within, &mut found[count..]);
        }
        count
    }

    fn locate_in_tile(&self, tile: usize, rows: Range<usize>, found: &mut [Cell]) -> usize {
        let sample = self.sample(tile);
        let patch = self.slots.map(|slots| slots.patch_in(sample));
        let [planes, lines, columns] = self.trimmed(tile).unwrap_or_else(|| self.ranges(patch));
        let [mut z, mut y, mut first] = position_of(rows.start, self.sides);
        let mut left = rows.len();
        let mut count = 0;
        while left > 0 {
            let taken = left.min(self.sides[2] - first);
            let line = [z + self.start[0], y + self.start[1]];
            if planes.contains(&line[0]) && lines.contains(&line[1]) {
                let line_start = index_of([line[0], line[1], 0], self.stored);
                let first_column = self.start[2] + first;
                for x in columns.start.max(first_column)..columns.end.min(first_column + taken) {
                    let at = [line[0], line[1], x];
                    if !self.ring || patch.is_some_and(|patch| self.is_own_or_ring(&patch, at)) {
                        found[count] = Cell { sample, at, index: line_start + x };
                        count += 1;
                    }
                }
            }
            left -= taken;
            first = 0;
            (z, y) = if y + 1 == self.sides[1] { (z + 1, 0) } else { (z, y + 1) };
        }
        count
    }

    #[inline]
    fn is_own_or_ring(&self, patch: &Patch, at: Extent) -> bool {
        let slots = self.slots.as_ref().expect("only slots have rings");
        let storage = &slots.storage;
        let is_own = |axis: usize| at[axis].wrapping_sub(storage.margin[axis]) < patch.lengths[axis];
        let place = |axis: usize| storage.in_field(patch, axis, at[axis]) / storage.grid.patch[axis];
        is_own(0) && is_own(1) && is_own(2) || slots.slot_at(patch.sample, [place(0), place(1), place(2)]).is_none()
    }
}
