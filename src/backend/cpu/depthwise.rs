//! Depthwise convolution. Channels are the vectors, so a tap is one multiply-add for each, with its own load.
//!
//! A cell's sums stay in registers over all its taps, which are added in one fixed order.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block};
use super::simd::{Isa, vectors, vectors_mut};
use super::taps::{Cursor, Source, Taps};
use super::walk::Walk;
use super::{parallel_for, runs_an_item};
use crate::compile::program::{Conv, FusedKernel};
use crate::domain::{Extent, cells};

/// What a tap costs, in the multiply-adds of a product.
const TAP_COST: usize = 4;

/// `weights` is `[tap][padded channel]`.
pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, conv: &Conv, weights: &[f32], taps: &Taps) {
    let walk = &Walk::new(memory, fused);
    let source = &Source::new(memory, fused, conv, taps);
    let kernel = conv.geometry.kernel;
    let channel_blocks = fused.shape.channels.div_ceil(BLOCK_CHANNELS);
    let cost = BLOCK_CELLS * (TAP_COST * cells(kernel) + 32) * taps.zeros.len().min(BLOCK_CHANNELS);
    let runs = walk.rows().div_ceil(BLOCK_CELLS);
    let each = runs_an_item(cost);
    parallel_for(runs.div_ceil(each) * channel_blocks, cost * each, &|item| {
        let first = item / channel_blocks * each;
        let channel_block = item % channel_blocks;
        let row_blocks = first..runs.min(first + each);
        isa.dispatch(Item { memory, fused, walk, source, weights, kernel, row_blocks, channel_block });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    walk: &'a Walk<'a>,
    source: &'a Source<'a>,
    weights: &'a [f32],
    kernel: Extent,
    row_blocks: Range<usize>,
    channel_block: usize,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut block = Block::new::<S>(self.channel_block, self.fused.shape.channels);
        for row_block in self.row_blocks.clone() {
            block.move_to(self.walk, row_block);
            let mut done = 0;
            while done < block.width {
                done += match (block.width - done) / S::F32_LANES {
                    1 => self.filter::<S, 1>(simd, &mut block, done),
                    2 | 3 => self.filter::<S, 2>(simd, &mut block, done),
                    _ => self.filter::<S, 4>(simd, &mut block, done),
                };
            }
            block.run(simd, self.memory, &self.fused.epilogue);
        }
    }
}

impl Item<'_> {
    /// Computes some vectors of each cell, from the block's channel `first` on, and returns how many channels that is.
    #[inline(always)]
    fn filter<S: Simd, const VECTORS: usize>(&self, simd: S, block: &mut Block, first: usize) -> usize {
        let mut cursor = Cursor::default();
        let start = block.channels.start + first;
        let pitch = block.pitch;
        let span = VECTORS * S::F32_LANES;
        for (cell, values) in block.rows() {
            let mut sums = [simd.splat_f32s(0.0); VECTORS];
            self.source.for_each_tap(
                &mut cursor,
                cell,
                0..cells(self.kernel),
                #[inline(always)]
                |tap, channels| {
                    let source = vectors::<S>(&channels[start..start + span]);
                    let weights = vectors::<S>(&self.weights[tap * pitch + start..][..span]);
                    for index in 0..VECTORS {
                        sums[index] = simd.mul_add_e_f32s(source[index], weights[index], sums[index]);
                    }
                },
            );
            vectors_mut::<S>(&mut values[first..first + span]).copy_from_slice(&sums);
        }
        span
    }
}
