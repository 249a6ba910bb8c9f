//! Cuts a list of tiles into squares of 4×4 outputs, and finds the 6×6 inputs of each.
//!
//! The cells of a square lie one dilation apart, so the squares of a dilated convolution interleave.

use std::ops::Range;

use super::transform::{OUTPUTS, POINTS};
use crate::backend::cpu::arena::{Memory, View};
use crate::backend::cpu::epilogue::Run;
use crate::backend::cpu::parts::{Origin, Parts};
use crate::backend::cpu::walk::Walk;
use crate::compile::program::{Conv, FusedKernel};
use crate::domain::{AXES, Extent, ONE_CELL, Patch, cells, index_of, position_of};

/// The outputs of a whole square.
const SQUARE: Extent = [1, OUTPUTS, OUTPUTS];

#[derive(Clone, Copy)]
pub struct Square {
    /// The sample or the slot, and the index there of the square's first cell.
    pub sample: usize,
    pub first: usize,
    /// Less than four at a ragged edge.
    pub size: Extent,
    /// The source's cell for each plane, row and column of the inputs, or zeros.
    pub inputs: [[[*const f32; POINTS]; POINTS]; 3],
}

impl Square {
    pub const EMPTY: Self = Self { sample: 0, first: 0, size: [0; 3], inputs: [[[std::ptr::null(); _]; _]; _] };
}

fn squares_along(sides: Extent, dilation: Extent) -> Extent {
    AXES.map(|axis| sides[axis].div_ceil(SQUARE[axis] * dilation[axis]) * dilation[axis])
}

/// Counts those of a tile, with any that are empty.
pub fn squares_in(sides: Extent, dilation: Extent) -> usize {
    cells(squares_along(sides, dilation))
}

/// The squares of a convolution while the program runs.
pub struct Squares<'a> {
    fused: &'a FusedKernel,
    conv: &'a Conv,
    walk: Walk<'a>,
    parts: Parts<'a>,
    source: View<'a>,
    margin: Extent,
    /// They are as long as a padded source cell.
    zeros: &'a [f32],
}

impl<'a> Squares<'a> {
    pub fn new(memory: &'a Memory<'a>, fused: &'a FusedKernel, conv: &'a Conv, zeros: &'a [f32]) -> Self {
        Self {
            fused,
            conv,
            walk: Walk::new(memory, fused),
            parts: Parts::new(memory, fused, conv),
            source: memory.view(&conv.source),
            margin: fused.tiles.walked_part(fused.shape.extent).0,
            zeros,
        }
    }

    pub fn count(&self) -> usize {
        self.walk.tiles() * squares_in(self.walk.sides(), self.conv.geometry.dilation)
    }

    /// Takes from the start of `squares` until `room` is full of those that hold any cell, and returns their number.
    pub fn locate(&self, squares: &mut Range<usize>, room: &mut [Square]) -> usize {
        let dilation = self.conv.geometry.dilation;
        let along = squares_along(self.walk.sides(), dilation);
        let mut count = 0;
        while squares.start < squares.end && count < room.len() {
            let tile = squares.start / cells(along);
            let (sample, patch) = self.walk.patch(tile);
            let own = self.walk.trimmed(tile).unwrap_or(patch.lengths.map(|length| 0..length));
            let end = squares.end.min((tile + 1) * cells(along));
            let mut place = position_of(squares.start - tile * cells(along), along);
            while squares.start < end && count < room.len() {
                let span = |axis: usize| span_of(&own[axis], place[axis], SQUARE[axis], dilation[axis]);
                let spans = [span(0), span(1), span(2)];
                if spans.iter().all(|&(_, size)| size > 0) {
                    self.fill(&mut room[count], sample, &patch, spans);
                    count += 1;
                }
                squares.start += 1;
                place = after(place, along);
            }
        }
        count
    }

    /// An input that none of the square's outputs reads repeats the last that one does. The source may not hold it,
    /// and a level field must look level.
    #[inline(always)]
    fn fill(&self, square: &mut Square, sample: usize, patch: &Patch, spans: [(usize, usize); 3]) {
        let geometry = &self.conv.geometry;
        let mut origins: [[Option<Origin>; POINTS]; 3] = [[None; _]; _];
        let mut corner = self.margin;
        for (axis, (start, size)) in spans.into_iter().enumerate() {
            for (point, origin) in origins[axis][..size + geometry.kernel[axis] - 1].iter_mut().enumerate() {
                let at = (start + point * geometry.dilation[axis]) as isize - geometry.padding[axis] as isize;
                *origin = self.parts.origin(axis, patch.corner[axis] as isize, at);
            }
            let last = size + geometry.kernel[axis] - 2;
            let repeated = origins[axis][last];
            origins[axis][last..].fill(repeated);
            corner[axis] += start;
            square.size[axis] = size;
        }
        square.sample = sample;
        square.first = index_of(corner, self.fused.shape.extent);
        let [planes, rows, columns] = &origins;
        let [below, beside] = [1, 2].map(|axis| -> [bool; POINTS] {
            let pair = |point: usize| origins[axis][point.checked_sub(1)?].zip(origins[axis][point]);
            std::array::from_fn(|point| pair(point).is_some_and(|(last, own)| self.parts.follows(axis, last, own)))
        });
        let floats = self.zeros.len();
        let row_floats = self.conv.source.shape.extent[2] * floats;
        for (plane, z) in square.inputs[..geometry.kernel[0]].iter_mut().zip(planes) {
            // Most cells follow the one above them or beside them, and need no lookup.
            let mut offsets: [Option<usize>; POINTS] = [None; _];
            for (y, row) in plane.iter_mut().enumerate() {
                if below[y] {
                    offsets.iter_mut().flatten().for_each(|offset| *offset += row_floats);
                } else {
                    for x in 0..POINTS {
                        offsets[x] = match (z, rows[y], columns[x]) {
                            _ if beside[x] => offsets[x - 1].map(|offset| offset + floats),
                            (&Some(z), Some(y), Some(x)) => self.offset_of(sample, patch, z + y + x),
                            _ => None,
                        };
                    }
                }
                for (cell, offset) in row.iter_mut().zip(&offsets) {
                    *cell = offset.map_or(self.zeros, |offset| self.source.values.read(offset, floats)).as_ptr();
                }
            }
        }
    }

    #[inline(always)]
    fn offset_of(&self, sample: usize, patch: &Patch, origin: Origin) -> Option<usize> {
        self.parts.site(sample, patch, origin).map(|(holder, index)| self.source.offset(holder, index, 0))
    }

    /// Writes a square's outputs into `runs`, row by row, and returns how many they are.
    #[inline(always)]
    pub fn list_runs(&self, square: &Square, runs: &mut [Run]) -> usize {
        let &Square { sample, first, size: [_, height, width], .. } = square;
        let [_, down, across] = self.conv.geometry.dilation;
        let (cells, in_row) = if self.conv.geometry.dilation == ONE_CELL { (width, 1) } else { (1, width) };
        for y in 0..height {
            for x in 0..in_row {
                runs[y * in_row + x] =
                    Run { sample, index: first + y * down * self.fused.shape.extent[2] + x * across, cells };
            }
        }
        height * in_row
    }
}

/// The first cell on one axis of the square at `place`, and how many of its cells are among the `own`.
#[inline(always)]
fn span_of(own: &Range<usize>, place: usize, side: usize, dilation: usize) -> (usize, usize) {
    // Most layers are spared the divisions.
    let phase = if dilation == 1 { 0 } else { place % dilation };
    let start = own.start + place * side - phase * (side - 1);
    let left = own.end.saturating_sub(start);
    (start, side.min(if dilation == 1 { left } else { left.div_ceil(dilation) }))
}

/// The next position in a box.
#[inline(always)]
fn after(mut position: Extent, sides: Extent) -> Extent {
    for axis in AXES.into_iter().rev() {
        position[axis] += 1;
        if position[axis] < sides[axis] {
            break;
        }
        position[axis] = 0;
    }
    position
}
