//! Cuts a list of tiles into squares of 4×4 outputs, and finds the 6×6 inputs of each.
//!
//! The cells of a square lie one dilation apart, so the squares of a dilated convolution interleave.

use std::ops::Range;

use super::transform::{OUTPUTS, POINTS};
use crate::backend::cpu::arena::{Memory, View};
use crate::backend::cpu::fetch::{self, Fetcher};
use crate::backend::cpu::parts::{Parts, Reach};
use crate::backend::cpu::walk::{Cell, Walk};
use crate::compile::program::{Conv, FusedKernel};
use crate::domain::{AXES, Extent, ONE_CELL, Patch, cells, index_of, position_of};
use crate::model::shape::ConvGeometry;

/// The outputs of a whole square.
const SQUARE: Extent = [1, OUTPUTS, OUTPUTS];

#[derive(Clone, Copy, Default)]
pub struct Square {
    sample: usize,
    patch: Patch,
    /// The square's first cell in the sample or the slot.
    corner: Extent,
    /// Less than four at a ragged edge.
    pub size: Extent,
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
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    conv: &'a Conv,
    walk: Walk<'a>,
    parts: Parts<'a>,
    source: View<'a>,
    margin: Extent,
    /// The floats of a padded source cell.
    cell_floats: usize,
}

impl<'a> Squares<'a> {
    pub fn new(memory: &'a Memory<'a>, fused: &'a FusedKernel, conv: &'a Conv, cell_floats: usize) -> Self {
        Self {
            memory,
            fused,
            conv,
            walk: Walk::new(memory, fused),
            parts: Parts::new(memory, fused, conv),
            source: memory.view(&conv.source),
            margin: fused.tiles.walked_part(fused.shape.extent).0,
            cell_floats,
        }
    }

    pub fn count(&self) -> usize {
        self.walk.tiles() * squares_in(self.walk.sides(), self.conv.geometry.dilation)
    }

    /// Lists those of the `squares` that hold any cell.
    pub fn locate<'room>(&self, squares: Range<usize>, room: &'room mut [Square]) -> &'room [Square] {
        let dilation = self.conv.geometry.dilation;
        let along = squares_along(self.walk.sides(), dilation);
        let mut count = 0;
        for tile in squares.start / cells(along)..squares.end.div_ceil(cells(along)) {
            let (sample, patch) = self.walk.patch(tile);
            let own = self.walk.trimmed(tile).unwrap_or(patch.lengths.map(|length| 0..length));
            let first = tile * cells(along);
            for index in squares.start.max(first)..squares.end.min(first + cells(along)) {
                let place = position_of(index - first, along);
                let start = AXES.map(|axis| {
                    own[axis].start + place[axis] * SQUARE[axis] - place[axis] % dilation[axis] * (SQUARE[axis] - 1)
                });
                let left = AXES.map(|axis| own[axis].end.saturating_sub(start[axis]));
                let size = AXES.map(|axis| left[axis].div_ceil(dilation[axis]).min(SQUARE[axis]));
                room[count] = Square { sample, patch, corner: AXES.map(|axis| self.margin[axis] + start[axis]), size };
                count += usize::from(cells(size) > 0);
            }
        }
        &room[..count]
    }

    /// Writes a square's outputs into `found`, row by row.
    #[inline(always)]
    pub fn list_cells(&self, square: &Square, found: &mut [Cell]) {
        let &Square { sample, corner: [z, top, left], size: [_, height, width], .. } = square;
        let [_, down, across] = self.conv.geometry.dilation;
        for (row, found) in found[..height * width].chunks_mut(width).enumerate() {
            for (column, cell) in found.iter_mut().enumerate() {
                let at = [z, top + row * down, left + column * across];
                *cell = Cell { sample, at, index: index_of(at, self.fused.shape.extent) };
            }
        }
    }

    /// Gives `visit` each stretch of a square's inputs that is not zeros, with the number of its first cell.
    #[inline(always)]
    pub fn for_each_stretch(&self, square: &Square, mut visit: impl FnMut(usize, &'a [f32])) {
        let &Square { sample, patch, corner, size } = square;
        let ConvGeometry { kernel, padding, dilation, .. } = self.conv.geometry;
        let start = AXES.map(|axis| corner[axis] - self.margin[axis]);
        let first_input = AXES.map(|axis| start[axis] as isize - padding[axis] as isize);
        if dilation != ONE_CELL {
            return self.for_each_dilated(sample, first_input, &mut visit);
        }
        let outputs = AXES.map(|axis| start[axis]..start[axis] + size[axis]);
        let sides = [kernel[0], POINTS, POINTS];
        self.parts.for_each(&Reach { sample, patch, outputs, first_input, sides }, &mut |part| {
            let Some((holder, first)) = part.source else { return };
            part.for_each_line(sides, self.conv.source.shape.extent, |cell, distance| {
                visit(cell, self.cells(holder, first + distance, part.sides[2]));
            });
        });
    }

    /// A dilated convolution's source is dense, and each stretch is one cell.
    fn for_each_dilated(&self, sample: usize, first_input: [isize; 3], visit: &mut impl FnMut(usize, &'a [f32])) {
        let ConvGeometry { kernel, dilation, edges, .. } = self.conv.geometry;
        let extent = self.conv.source.shape.extent;
        let [planes, rows, columns] = AXES.map(|axis| -> [_; POINTS] {
            let position = |point: usize| first_input[axis] + (point * dilation[axis]) as isize;
            std::array::from_fn(|point| edges[axis].source(position(point), extent[axis]))
        });
        for line in 0..kernel[0] * POINTS {
            let Some((z, y)) = planes[line / POINTS].zip(rows[line % POINTS]) else { continue };
            for (point, x) in columns.iter().enumerate().filter_map(|(point, x)| Some((point, (*x)?))) {
                visit(line * POINTS + point, self.cells(sample, index_of([z, y, x], extent), 1));
            }
        }
    }

    #[inline(always)]
    fn cells(&self, sample: usize, first: usize, count: usize) -> &'a [f32] {
        self.source.values.read(self.source.offset(sample, first, 0), count * self.cell_floats)
    }

    /// Asks for the cells that the epilogue of `own` will read and write, and for the inputs of `next` in the kernel's
    /// last plane. Earlier squares have read the other planes. Dilated squares have too many stretches to be listed.
    pub fn fetch(&self, fetcher: &mut Fetcher, own: &[Square], next: &[Square]) {
        if self.conv.geometry.dilation != ONE_CELL {
            return;
        }
        for view in fetch::operands(self.memory, self.fused) {
            for &Square { sample, corner: [z, top, left], size: [_, height, width], .. } in own {
                for y in top..top + height {
                    fetcher.add_cells(&view, [sample, index_of([z, y, left], self.fused.shape.extent), 0], width);
                }
            }
        }
        let last_plane = (self.conv.geometry.kernel[0] - 1) * POINTS * POINTS;
        for square in next {
            self.for_each_stretch(square, |first, stretch| {
                if first >= last_plane {
                    fetcher.add(stretch.as_ptr(), stretch.len());
                }
            });
        }
    }
}
