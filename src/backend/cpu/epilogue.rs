//! A kernel's epilogue, applied op by op to a block of values that stays in the L1 cache.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::gelu::gelu;
use super::logistic::{gelu_tanh, sigmoid};
use super::simd::{vectors, vectors_mut};
use super::walk::{Cell, Walk};
use crate::compile::program::{Combine, EpilogueOp, Layout, Tensor};
use crate::domain::PatchGrid;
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
        let channels = index * BLOCK_CHANNELS..channels.min((index + 1) * BLOCK_CHANNELS);
        let width = channels.len().next_multiple_of(S::F32_LANES);
        Self { values: [0.0; _], cells: [Cell::default(); _], count: 0, channels, width, pitch }
    }

    /// Starts again with zeros, on the cells of another run of [`BLOCK_CELLS`] rows.
    #[inline(always)]
    pub fn move_to(&mut self, walk: &Walk<'_>, row_block: usize) {
        self.count = walk.locate(row_block * BLOCK_CELLS..(row_block + 1) * BLOCK_CELLS, &mut self.cells);
        self.values[..BLOCK_CELLS * self.width].fill(0.0);
    }

    #[inline(always)]
    pub fn rows(&mut self) -> impl Iterator<Item = (&Cell, &mut [f32])> {
        self.cells[..self.count].iter().zip(self.values.chunks_exact_mut(self.width))
    }

    #[inline(always)]
    pub fn run<S: Simd>(&mut self, simd: S, memory: &Memory<'_>, epilogue: &[EpilogueOp]) {
        for op in epilogue {
            match op {
                EpilogueOp::Unary(function) => simd.vectorize(Activation { block: self, function: *function }),
                EpilogueOp::Channels(how, constants) => {
                    let constants = &constants[self.channels.start..][..self.width];
                    for (_, row) in self.rows() {
                        combine(simd, *how, row, constants);
                    }
                }
                EpilogueOp::Cells(constants) => {
                    let (first, pitch) = (self.channels.start, self.pitch);
                    for (cell, row) in self.rows() {
                        combine(simd, Combine::Add, row, &constants[cell.index * pitch + first..]);
                    }
                }
                EpilogueOp::Tensor(how, tensor) => self.combine_with(simd, memory, *how, tensor),
                EpilogueOp::Mask(step, grid) => self.mask(memory, *step, grid),
                EpilogueOp::Store(tensor) => self.store::<S>(memory, tensor),
            }
        }
    }

    fn mask(&mut self, memory: &Memory<'_>, step: usize, grid: &PatchGrid) {
        let depths = memory.buffer::<u32>(memory.program.schedule().depths).all();
        let patches = grid.count();
        let rests = |cell: &Cell| depths[cell.sample * patches + grid.patch_of(cell.at)] as usize <= step;
        self.rows().filter(|(cell, _)| rests(cell)).for_each(|(_, row)| row.fill(0.0));
    }

    /// The padding is left alone, since a function need not be finite at zero.
    #[inline(always)]
    fn apply(&mut self, function: impl Fn(f32) -> f32) {
        let channels = self.channels.len();
        for (_, row) in self.rows() {
            for value in &mut row[..channels] {
                *value = function(*value);
            }
        }
    }

    #[inline(always)]
    fn combine_with<S: Simd>(&mut self, simd: S, memory: &Memory<'_>, how: Combine, tensor: &Tensor) {
        let (view, channels) = (memory.view(tensor), self.channels.clone());
        if tensor.layout != Layout::Planar {
            for (cell, row) in self.rows() {
                combine(
                    simd,
                    how,
                    row,
                    view.values.read(view.offset(cell.sample, cell.index, channels.start), row.len()),
                );
            }
            return;
        }
        for (lane, channel) in channels.enumerate() {
            for (cell, row) in self.rows() {
                let operand = view.values.read(view.offset(cell.sample, cell.index, channel), 1);
                combine(pulp::Scalar, how, &mut row[lane..=lane], operand);
            }
        }
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, memory: &Memory<'_>, tensor: &Tensor) {
        let (view, channels) = (memory.view(tensor), self.channels.clone());
        if tensor.layout != Layout::Planar {
            for (cell, row) in self.rows() {
                // SAFETY: these channels of this cell belong to this work item alone.
                copy::<S>(
                    unsafe { view.values.write(view.offset(cell.sample, cell.index, channels.start), row.len()) },
                    row,
                );
            }
            return;
        }
        for (lane, channel) in channels.enumerate() {
            for (cell, row) in self.rows() {
                // SAFETY: as above.
                let slot = unsafe { view.values.write(view.offset(cell.sample, cell.index, channel), 1) };
                slot[0] = row[lane];
            }
        }
    }
}

/// A task of its own, so that the functions are compiled once for each instruction set and not into every kernel.
struct Activation<'a> {
    block: &'a mut Block,
    function: Unary,
}

impl WithSimd for Activation<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let block = self.block;
        match self.function {
            Unary::Gelu => {
                for value in vectors_mut::<S>(&mut block.values[..block.count * block.width]) {
                    *value = gelu(simd, *value);
                }
            }
            Unary::GeluTanh => block.apply(gelu_tanh),
            Unary::LeakyRelu(slope) => block.apply(|x| if x < 0.0 { slope * x } else { x }),
            Unary::Elu(alpha) => block.apply(|x| if x < 0.0 { alpha * x.exp_m1() } else { x }),
            Unary::Silu => block.apply(|x| x * sigmoid(x)),
            Unary::Sigmoid => block.apply(sigmoid),
            Unary::Softplus => block.apply(|x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
            Unary::Sqrt => block.apply(f32::sqrt),
            Unary::Reciprocal => block.apply(f32::recip),
            Unary::Tanh => block.apply(f32::tanh),
            Unary::Sin => block.apply(f32::sin),
            Unary::Exp => block.apply(f32::exp),
            Unary::Log => block.apply(f32::ln),
        }
    }
}

/// Copies whole vectors. The fixed bound keeps the compiler from calling `memcpy` for a few of them.
#[inline(always)]
pub fn copy<S: Simd>(target: &mut [f32], source: &[f32]) {
    let (target, source) = (vectors_mut::<S>(target), vectors::<S>(source));
    for index in 0..BLOCK_CHANNELS / S::F32_LANES {
        if let (Some(target), Some(source)) = (target.get_mut(index), source.get(index)) {
            *target = *source;
        }
    }
}

#[inline(always)]
fn combine<S: Simd>(simd: S, how: Combine, values: &mut [f32], operands: &[f32]) {
    for (value, &operand) in vectors_mut::<S>(values).iter_mut().zip(vectors::<S>(operands)) {
        *value = match how {
            Combine::Add => simd.add_f32s(*value, operand),
            Combine::Subtract => simd.sub_f32s(*value, operand),
            Combine::SubtractFrom => simd.sub_f32s(operand, *value),
            Combine::Multiply => simd.mul_f32s(*value, operand),
        };
    }
}
