//! What a thread fetches during a group's products: the next group's inputs, and the operands of its own epilogue.
//!
//! Each point stands for one input of every square, and for a share of its operands' cells.

use std::ops::Range;

use super::Weights;
use super::squares::Square;
use super::transform::{OUTPUTS, PLANES, POINTS, PRODUCTS};
use crate::backend::cpu::arena::Memory;
use crate::backend::cpu::fetch;
use crate::backend::cpu::pages::LINE;
use crate::backend::cpu::share_of;
use crate::backend::cpu::simd::prefetch;
use crate::compile::program::FusedKernel;

/// Later operands are not fetched.
const MAX_OPERANDS: usize = 3;
const CELLS: usize = OUTPUTS * OUTPUTS;

pub struct Ahead<'a> {
    own: &'a [Square],
    next: &'a [Square],
    /// Earlier squares have read all but the kernel's last plane.
    last_plane: usize,
    input_floats: usize,
    /// The start of each operand, and the floats of one of its cells. Nothing is read from them.
    operands: [(*const f32, usize); MAX_OPERANDS],
    operand_count: usize,
    /// The cells of a row of outputs, and of a sample or a slot.
    row: usize,
    area: usize,
}

impl<'a> Ahead<'a> {
    #[inline(always)]
    pub fn new(
        memory: &Memory<'_>,
        fused: &FusedKernel,
        weights: &Weights,
        own: &'a [Square],
        next: &'a [Square],
    ) -> Self {
        let mut operands = [(std::ptr::null(), 0); MAX_OPERANDS];
        let mut operand_count = 0;
        for view in fetch::operands(memory, fused).filter(|view| view.strides.cell > 0).take(MAX_OPERANDS) {
            operands[operand_count] = (view.values.all().as_ptr(), view.strides.cell);
            operand_count += 1;
        }
        let [planes, rows, row] = fused.shape.extent;
        let area = planes * rows * row;
        Self {
            own,
            next,
            last_plane: weights.planes - 1,
            input_floats: weights.zeros.len(),
            operands,
            operand_count,
            row,
            area,
        }
    }

    /// What one panel of a point fetches. The operands are those of a block's `channels`.
    #[inline(always)]
    pub fn turn(&'a self, point: usize, has_inputs: bool, has_operands: bool, channels: &Range<usize>) -> Turn<'a> {
        let all = if has_operands { self.operand_count * CELLS } else { 0 };
        let operand_cells = share_of(all, point, PRODUCTS);
        Turn {
            ahead: self,
            input: (has_inputs && point < PLANES).then_some(point),
            operand_cells,
            channels: channels.clone(),
        }
    }
}

pub struct Turn<'a> {
    ahead: &'a Ahead<'a>,
    input: Option<usize>,
    /// They are counted through the operands.
    operand_cells: Range<usize>,
    channels: Range<usize>,
}

impl Turn<'_> {
    /// Fetches for these squares of both groups.
    #[inline(always)]
    pub fn fetch(&self, squares: Range<usize>) {
        let &Ahead { own, next, last_plane, input_floats, row, area, .. } = self.ahead;
        if let Some(point) = self.input {
            for square in &next[squares.start.min(next.len())..squares.end.min(next.len())] {
                lines(square.inputs[last_plane][point / POINTS][point % POINTS], input_floats);
            }
        }
        for number in self.operand_cells.clone() {
            let (start, stride) = self.ahead.operands[number / CELLS];
            let in_square = number % CELLS / OUTPUTS * row + number % OUTPUTS;
            for square in &own[squares.clone()] {
                let cell = square.sample * area + square.first + in_square;
                lines(start.wrapping_add(cell * stride + self.channels.start), self.channels.len());
            }
        }
    }
}

#[inline(always)]
fn lines(start: *const f32, floats: usize) {
    // Most cells are this short, and are spared a loop.
    prefetch(start);
    prefetch(start.wrapping_add(floats.min(2 * LINE) - 1));
    for done in (2 * LINE..floats).step_by(LINE) {
        prefetch(start.wrapping_add(done));
    }
}
