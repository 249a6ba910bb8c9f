//! A kernel's epilogue, applied op by op to a block of values that stays in the L1 cache.
//!
//! The padding of a cell's channels goes through every op too, and no kernel reads it into a result.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::{Memory, View};
use super::elementary::{exp, exp_minus_one, gelu_tanh, log, sigmoid, sin, softplus, tanh};
use super::gelu::gelu;
use super::simd::{vectors, vectors_mut};
use super::walk::{Cell, Walk};
use crate::compile::program::{Combine, EpilogueOp, Layout, Tensor};
use crate::domain::{PatchGrid, position_of};
use crate::model::graph::Unary;

/// A block has at most this many cells and channels: 12 KiB.
pub const BLOCK_CELLS: usize = 48;
pub const BLOCK_CHANNELS: usize = 64;

/// The values that a thread is working on.
#[repr(C, align(64))]
pub struct Block {
    /// `[cell][channel]`, with `width` channels to a cell.
    pub values: [f32; BLOCK_CELLS * BLOCK_CHANNELS],
    pub cells: [Cell; BLOCK_CELLS],
    pub count: usize,
    /// The channels that exist. They are padded with whole vectors to `width`.
    pub channels: Range<usize>,
    pub width: usize,
    /// All of a cell's channels, padded likewise.
    pub pitch: usize,
}

impl Block {
    /// Zeros, for the `index`-th group of a tensor's `channels`.
    #[inline(always)]
    pub fn new<S: Simd>(index: usize, channels: usize) -> Self {
        let pitch = channels.next_multiple_of(S::F32_LANES);
        let mut block =
            Self { values: [0.0; _], cells: [Cell::default(); _], count: 0, channels: 0..0, width: 0, pitch };
        block.take_channels::<S>(index, channels);
        block
    }

    #[inline(always)]
    pub fn take_channels<S: Simd>(&mut self, index: usize, channels: usize) {
        self.channels = index * BLOCK_CHANNELS..channels.min((index + 1) * BLOCK_CHANNELS);
        self.width = self.channels.len().next_multiple_of(S::F32_LANES);
    }

    /// Starts again with zeros, on the cells of another run of [`BLOCK_CELLS`] rows.
    #[inline(always)]
    pub fn move_to(&mut self, walk: &Walk<'_>, row_block: usize) {
        self.count = walk.locate(row_block * BLOCK_CELLS..(row_block + 1) * BLOCK_CELLS, &mut self.cells);
        self.clear();
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.values[..BLOCK_CELLS * self.width].fill(0.0);
    }

    #[inline(always)]
    pub fn rows(&mut self) -> impl Iterator<Item = (&Cell, &mut [f32])> {
        self.cells[..self.count].iter().zip(self.values.chunks_exact_mut(self.width))
    }

    #[inline(always)]
    pub fn run<S: Simd>(&mut self, simd: S, memory: &Memory<'_>, ops: &[EpilogueOp]) {
        let mut runs = [Run::default(); BLOCK_CELLS];
        let count = find_runs(&self.cells[..self.count], &mut runs);
        self.run_on(simd, memory, ops, &runs[..count]);
    }

    /// Takes the `runs` for the block's cells.
    #[inline(always)]
    pub fn run_on<S: Simd>(&mut self, simd: S, memory: &Memory<'_>, ops: &[EpilogueOp], runs: &[Run]) {
        let Self { count, width, pitch, .. } = *self;
        let values = &mut self.values[..count * width];
        simd.vectorize(Epilogue { memory, ops, values, runs, channels: self.channels.clone(), width, pitch });
    }
}

/// Cells that follow each other in a sample or a slot, from the one with this `index` on.
#[derive(Clone, Copy, Default)]
pub struct Run {
    pub sample: usize,
    pub index: usize,
    pub cells: usize,
}

/// Returns how many there are.
fn find_runs(cells: &[Cell], runs: &mut [Run]) -> usize {
    let stretches = cells.chunk_by(|cell, next| (next.sample, next.index) == (cell.sample, cell.index + 1));
    let run_of = |cells: &[Cell]| Run { sample: cells[0].sample, index: cells[0].index, cells: cells.len() };
    runs.iter_mut().zip(stretches).map(|(run, cells)| *run = run_of(cells)).count()
}

/// A task of its own, so that it is compiled once for each instruction set and not into every kernel. The fields are
/// as in a [`Block`].
pub struct Epilogue<'a> {
    pub memory: &'a Memory<'a>,
    pub ops: &'a [EpilogueOp],
    pub values: &'a mut [f32],
    pub runs: &'a [Run],
    pub channels: Range<usize>,
    pub width: usize,
    pub pitch: usize,
}

impl WithSimd for Epilogue<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        for op in self.ops {
            match op {
                EpilogueOp::Unary(function) => activate(simd, *function, self.values),
                EpilogueOp::Channels(how, constants) => self.combine_with_constants(simd, *how, constants),
                EpilogueOp::Cells(constants) => {
                    let first = self.channels.start;
                    let pitch = self.pitch;
                    self.for_each_cell(
                        #[inline(always)]
                        |_, index, row| combine(simd, Combine::Add, row, &constants[index * pitch + first..]),
                    );
                }
                EpilogueOp::Tensor(how, tensor) => self.combine_with(simd, *how, tensor),
                EpilogueOp::Mask(step, grid) => self.mask(*step, grid),
                EpilogueOp::Store(tensor) => self.store::<S>(tensor),
            }
        }
    }
}

impl Epilogue<'_> {
    /// Gives `visit` the sample, the index and the values of each cell.
    #[inline(always)]
    fn for_each_cell(&mut self, mut visit: impl FnMut(usize, usize, &mut [f32])) {
        let mut rows = self.values.chunks_exact_mut(self.width);
        for run in self.runs {
            for (index, row) in (run.index..run.index + run.cells).zip(&mut rows) {
                visit(run.sample, index, row);
            }
        }
    }

    /// Gives `visit` the offset in a tensor of each run's first value, and the run's values.
    #[inline(always)]
    fn for_each_run(&mut self, view: &View<'_>, mut visit: impl FnMut(usize, &mut [f32])) {
        let mut rest = &mut *self.values;
        for run in self.runs {
            let values;
            (values, rest) = rest.split_at_mut(run.cells * self.width);
            visit(view.offset(run.sample, run.index, self.channels.start), values);
        }
    }

    /// Like [`Self::for_each_run`], but visits the stretches of values that a channels-last tensor holds side by side.
    #[inline(always)]
    fn for_each_stretch(&mut self, view: &View<'_>, mut visit: impl FnMut(usize, &mut [f32])) {
        if view.strides.cell == self.width {
            return self.for_each_run(view, visit);
        }
        let first = self.channels.start;
        self.for_each_cell(
            #[inline(always)]
            |sample, index, row| visit(view.offset(sample, index, first), row),
        );
    }

    /// Gives `visit` each value that exists, and its offset in a planar tensor.
    #[inline(always)]
    fn for_each_value(&mut self, view: &View<'_>, mut visit: impl FnMut(usize, &mut f32)) {
        let channels = self.channels.len();
        let width = self.width;
        self.for_each_run(
            view,
            #[inline(always)]
            |first, values| {
                for channel in 0..channels {
                    let mut offset = first + channel * view.strides.channel;
                    for row in values.chunks_exact_mut(width) {
                        visit(offset, &mut row[channel]);
                        offset += view.strides.cell;
                    }
                }
            },
        );
    }

    fn mask(&mut self, step: usize, grid: &PatchGrid) {
        let depths = self.memory.buffer::<u32>(self.memory.schedule().depths).all();
        let patches = grid.count();
        let mut line = 0..0;
        let mut first_patch = 0;
        self.for_each_cell(|sample, index, row| {
            if !line.contains(&index) {
                let [z, y, x] = position_of(index, grid.extent);
                line = index - x..index - x + grid.extent[2];
                first_patch = grid.patch_of([z, y, 0]);
            }
            if depths[sample * patches + first_patch + (index - line.start) / grid.patch[2]] as usize <= step {
                row.fill(0.0);
            }
        });
    }

    #[inline(always)]
    fn combine_with_constants<S: Simd>(&mut self, simd: S, how: Combine, constants: &[f32]) {
        let constants = vectors::<S>(&constants[self.channels.start..][..self.width]);
        for (first, &constant) in constants.iter().enumerate() {
            let cells = vectors_mut::<S>(self.values).chunks_exact_mut(constants.len());
            combine_pairs(simd, how, cells.map(|cell| (&mut cell[first], constant)));
        }
    }

    #[inline(always)]
    fn combine_with<S: Simd>(&mut self, simd: S, how: Combine, tensor: &Tensor) {
        let view = self.memory.view(tensor);
        if tensor.layout == Layout::Planar {
            return self.for_each_value(&view, |offset, value| {
                combine(pulp::Scalar, how, std::slice::from_mut(value), view.values.read(offset, 1));
            });
        }
        self.for_each_stretch(
            &view,
            #[inline(always)]
            |offset, values| combine(simd, how, values, view.values.read(offset, values.len())),
        );
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, tensor: &Tensor) {
        let view = self.memory.view(tensor);
        // SAFETY: these channels of these cells belong to this work item alone.
        let slots = |offset: usize, count: usize| unsafe { view.values.write(offset, count) };
        if tensor.layout == Layout::Planar {
            return self.for_each_value(&view, |offset, value| slots(offset, 1)[0] = *value);
        }
        self.for_each_stretch(
            &view,
            #[inline(always)]
            |offset, values| copy::<S>(slots(offset, values.len()), values),
        );
    }
}

#[inline(always)]
pub fn activate<S: Simd>(simd: S, function: Unary, values: &mut [f32]) {
    #[inline(always)]
    fn apply(values: &mut [f32], function: impl Fn(f32) -> f32) {
        for value in values {
            *value = function(*value);
        }
    }
    match function {
        Unary::Gelu => {
            for value in vectors_mut::<S>(values) {
                *value = gelu(simd, *value);
            }
        }
        Unary::GeluTanh => apply(values, gelu_tanh),
        // From scalar code the compiler makes masked stores, which are slow on AMD's cores.
        Unary::LeakyRelu(slope) => {
            for value in vectors_mut::<S>(values) {
                let is_negative = simd.less_than_f32s(*value, simd.splat_f32s(0.0));
                *value = simd.select_f32s(is_negative, simd.mul_f32s(simd.splat_f32s(slope), *value), *value);
            }
        }
        Unary::Elu(alpha) => apply(values, |x| if x < 0.0 { alpha * exp_minus_one(x) } else { x }),
        Unary::Silu => apply(values, |x| x * sigmoid(x)),
        Unary::Sigmoid => apply(values, sigmoid),
        Unary::Softplus => apply(values, softplus),
        Unary::Sqrt => apply(values, f32::sqrt),
        Unary::Reciprocal => apply(values, f32::recip),
        Unary::Tanh => apply(values, tanh),
        Unary::Sin => apply(values, sin),
        Unary::Exp => apply(values, exp),
        Unary::Log => apply(values, log),
    }
}

/// Copies whole vectors. The fence keeps the compiler from calling `memcpy` for a few of them.
#[inline(always)]
pub fn copy<S: Simd>(target: &mut [f32], source: &[f32]) {
    for (target, source) in vectors_mut::<S>(target).iter_mut().zip(vectors::<S>(source)) {
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        *target = *source;
    }
}

#[inline(always)]
pub fn combine<S: Simd>(simd: S, how: Combine, values: &mut [f32], operands: &[f32]) {
    combine_pairs(simd, how, vectors_mut::<S>(values).iter_mut().zip(vectors::<S>(operands).iter().copied()));
}

#[inline(always)]
pub fn combine_pairs<'a, S: Simd>(simd: S, how: Combine, pairs: impl Iterator<Item = (&'a mut S::f32s, S::f32s)>) {
    macro_rules! each {
        (|$value:ident, $operand:ident| $result:expr) => {
            for (slot, $operand) in pairs {
                let $value = *slot;
                *slot = $result;
            }
        };
    }
    match how {
        Combine::Add => each!(|value, operand| simd.add_f32s(value, operand)),
        Combine::Subtract => each!(|value, operand| simd.sub_f32s(value, operand)),
        Combine::SubtractFrom => each!(|value, operand| simd.sub_f32s(operand, value)),
        Combine::Multiply => each!(|value, operand| simd.mul_f32s(value, operand)),
        Combine::Min => each!(|value, operand| replaced(simd, simd.less_than_f32s(operand, value), value, operand)),
        Combine::Max => each!(|value, operand| replaced(simd, simd.less_than_f32s(value, operand), value, operand)),
    }
}

/// The operand where it `wins` or is NaN. The instructions for a minimum and a maximum would drop a NaN.
#[inline(always)]
fn replaced<S: Simd>(simd: S, wins: S::m32s, value: S::f32s, operand: S::f32s) -> S::f32s {
    simd.select_f32s(simd.equal_f32s(operand, operand), simd.select_f32s(wins, operand, value), operand)
}
