//! A convolution that reads a planar field of a few channels, with the field's scaling folded in.
//!
//! For a run of outputs along the last axis, the lines that they read are scaled and interleaved as
//! `[column][line][channel]`. All of one output's taps then lie side by side, and no tap is looked up.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block};
use super::pages::Pages;
use super::parallel_for;
use super::product::{Term, table};
use super::simd::Isa;
use super::walk::{Cell, tile_count};
use crate::backend::gemm::Gemm;
use crate::compile::program::{Affine, Conv, FusedKernel, MAX_PLANAR_SPAN};
use crate::domain::{cells, index_of, position_of, wrapped};
use crate::error::Result;
use crate::model::shape::ConvGeometry;

/// The interleaved lines fill at most an L1 cache.
const STAGED: usize = 8 * MAX_PLANAR_SPAN;
const LINES_AN_ITEM: usize = 4;

/// `[column][line][input][padded out]`.
pub fn weights(conv: &Conv, isa: Isa) -> Result<Pages> {
    let ConvGeometry { inputs, outputs, kernel, .. } = conv.geometry;
    let (gemm, lines) = (Gemm::new(conv), kernel[0] * kernel[1]);
    table([cells(kernel) * inputs, outputs.next_multiple_of(isa.lanes())], |row, output| {
        let (column, line) = (row / inputs / lines, row / inputs % lines);
        gemm.filter(Some(line * kernel[2] + column), output).1.nth(row % inputs).unwrap_or(0.0)
    })
}

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, conv: &Conv, weights: &[f32]) {
    let [planes, rows, columns] = fused.shape.extent;
    let lines = tile_count(memory, fused.tiles) * planes * rows;
    let channel_blocks = fused.shape.channels.div_ceil(BLOCK_CHANNELS);
    let cost = LINES_AN_ITEM * columns * weights.len() / channel_blocks;
    parallel_for(lines.div_ceil(LINES_AN_ITEM) * channel_blocks, cost, &|item| {
        let first = item / channel_blocks * LINES_AN_ITEM;
        let lines = first..lines.min(first + LINES_AN_ITEM);
        isa.dispatch(Item { memory, fused, conv, weights, lines, channel_block: item % channel_blocks });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    conv: &'a Conv,
    weights: &'a [f32],
    lines: Range<usize>,
    channel_block: usize,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let ConvGeometry { inputs, kernel, stride, .. } = self.conv.geometry;
        let extent @ [planes, rows, columns] = self.fused.shape.extent;
        let pitch = kernel[0] * kernel[1] * inputs;
        let run = ((STAGED / pitch - kernel[2]) / stride[2] + 1).min(BLOCK_CELLS);
        let mut block = Block::new::<S>(self.channel_block, self.fused.shape.channels);
        let mut staged = [0.0; STAGED];
        for line in self.lines.clone() {
            let [sample, z, y] = [line / rows / planes, line / rows % planes, line % rows];
            for first in (0..columns).step_by(run) {
                block.count = run.min(columns - first);
                block.values[..BLOCK_CELLS * block.width].fill(0.0);
                for (cell, x) in block.cells[..block.count].iter_mut().zip(first..) {
                    *cell = Cell { sample, at: [z, y, x], index: index_of([z, y, x], extent) };
                }
                let span = (block.count - 1) * stride[2] + kernel[2];
                self.stage(&block.cells[0], &mut staged[..span * pitch], pitch);
                let term = Term {
                    left: &staged,
                    starts: std::array::from_fn(|row| row.min(block.count - 1) * stride[2] * pitch),
                    depth: kernel[2] * pitch,
                    right: &self.weights[block.channels.start..],
                    pitch: block.pitch,
                };
                term.add_to(simd, &mut block);
                block.run(simd, self.memory, &self.fused.epilogue);
            }
        }
    }
}

impl Item<'_> {
    /// Fills `staged` from the first tap of `cell` on. A wall's padding is zero after the scaling.
    #[inline(always)]
    fn stage(&self, cell: &Cell, staged: &mut [f32], pitch: usize) {
        let ConvGeometry { inputs, kernel, stride, padding, periodic, .. } = self.conv.geometry;
        let (view, field) = (self.memory.view(&self.conv.source), self.conv.source.shape.extent);
        let source_of = |axis: usize, tap: usize| {
            wrapped((cell.at[axis] * stride[axis] + tap) as isize - padding[axis] as isize, field[axis], periodic[axis])
        };
        let span = staged.len() / pitch;
        // These columns need neither wrapping nor padding.
        let left = cell.at[2] * stride[2];
        let inside = padding[2].saturating_sub(left).min(span)..(field[2] + padding[2]).saturating_sub(left).min(span);
        for entry in 0..pitch {
            let [_, z, y] = position_of(entry / inputs, [1, kernel[0], kernel[1]]);
            let (Some(z), Some(y)) = (source_of(0, z), source_of(1, y)) else {
                staged[entry..].iter_mut().step_by(pitch).for_each(|value| *value = 0.0);
                continue;
            };
            let scaling = self.conv.scaling.get(entry % inputs).copied().unwrap_or(Affine::IDENTITY);
            let start = view.offset(cell.sample, index_of([z, y, 0], field), entry % inputs);
            let line = view.values.read(start, field[2]);
            if !inside.is_empty() {
                let values = &line[left + inside.start - padding[2]..][..inside.len()];
                let mut place = inside.start * pitch + entry;
                for &value in values {
                    staged[place] = scaling.of(value);
                    place = place.wrapping_add(pitch);
                }
            }
            for column in (0..inside.start).chain(inside.end.max(inside.start)..span) {
                staged[column * pitch + entry] = source_of(2, column).map_or(0.0, |x| scaling.of(line[x]));
            }
        }
    }
}
