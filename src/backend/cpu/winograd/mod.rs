//! 3×3 convolution by Winograd's F(4×4, 3×3), over a list of tiles. It makes a quarter of the multiplies.
//!
//! Each tile is cut into squares of 4×4 outputs. A thread transforms the 6×6 inputs of a group of squares, makes a
//! matrix product at each point, transforms the sums back and runs the epilogue. All of that stays in the thread's L2
//! cache. The transformed weights may not, so each product prefetches those of the next.
//!
//! A 3×3×3 convolution is a 3×3 one whose inputs are the channels of three planes.
//!
//! A square's result depends on where its tile starts, and not on the grouping or the threads.

mod ahead;
mod product;
mod squares;
pub mod transform;
mod weights;

use std::ops::Range;

use pulp::{Simd, WithSimd};

use self::ahead::Ahead;
use self::product::Product;
pub use self::squares::squares_in;
use self::squares::{Square, Squares};
use self::transform::{Halfway, OUTPUTS, POINTS, PRODUCTS};
pub use self::weights::Weights;
use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block, Run};
use super::pages::LINE;
use super::scratch::Scratch;
use super::simd::{Isa, tile_vectors, vectors, vectors_mut};
use super::{ITEMS_A_THREAD, parallel_for, share_of};
use crate::compile::program::{Conv, FusedKernel, Tiles};
use crate::domain::{Extent, ONE_CELL, cells};
use crate::model::shape::ConvGeometry;

/// The most squares in a group. At 64 channels their inputs and sums fill most of a 512 KiB cache.
const MAX_SQUARES: usize = 24;
/// So many transformed weights stay in that cache.
const CACHED_WEIGHTS: usize = 64 << 10;
/// The most groups in a work item. Only the first finds that nothing has fetched its inputs.
const MAX_GROUPS: usize = 32;
/// The squares whose values fill a block.
const BLOCK_SQUARES: usize = BLOCK_CELLS / (OUTPUTS * OUTPUTS);
/// With fewer channels the transforms cost more than they save.
const MIN_CHANNELS: usize = 16;
/// Transformed weights take four times the memory, which past this many pairs of channels is too much.
const MAX_PAIRS: usize = 512 * 512;

/// The squares of a tile of the list, if Winograd's method suits the convolution.
pub fn tile_squares(fused: &FusedKernel, conv: &Conv, isa: Isa) -> Option<usize> {
    let ConvGeometry { inputs, outputs, kernel, dilation, .. } = conv.geometry;
    // The planes of a 3×3×3 kernel lie side by side in whole vectors.
    if !transform::suits(conv.geometry) || kernel[0] > 1 && !inputs.is_multiple_of(isa.lanes()) {
        return None;
    }
    let sides = match fused.tiles {
        Tiles::Patches { storage, ring: false, .. } if dilation == ONE_CELL => storage.grid.patch,
        Tiles::Patches { .. } => return None,
        Tiles::Dense { .. } | Tiles::Windows { .. } | Tiles::Running => fused.shape.extent,
    };
    let squares = squares_in(sides, dilation);
    let mostly_real = 2 * cells(sides) > squares * OUTPUTS * OUTPUTS;
    (inputs.min(outputs) >= MIN_CHANNELS && kernel[0] * inputs * outputs <= MAX_PAIRS && mostly_real).then_some(squares)
}

/// The squares of a group. Weights that stay in L2 need fewer to share them, which leaves room there for the rest.
fn group_of(weights: &Weights) -> usize {
    if weights.values.len() <= CACHED_WEIGHTS { MAX_SQUARES / 2 } else { MAX_SQUARES }
}

/// Room for a thread's transformed inputs and sums.
pub fn scratch_floats(conv: &Conv, isa: Isa) -> usize {
    let inputs = conv.geometry.kernel[0] * conv.geometry.inputs.next_multiple_of(isa.lanes());
    PRODUCTS * (plane(MAX_SQUARES, inputs) + plane(MAX_SQUARES, BLOCK_CHANNELS))
}

/// The floats of one point. An odd number of lines spreads the planes over the cache's sets.
fn plane(squares: usize, channels: usize) -> usize {
    ((squares * channels).div_ceil(LINE) | 1) * LINE
}

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, conv: &Conv, weights: &Weights, scratch: &Scratch) {
    let all = &Squares::new(memory, fused, conv, &weights.zeros);
    let squares = all.count();
    let blocks = fused.shape.channels.div_ceil(BLOCK_CHANNELS);
    if squares == 0 {
        return;
    }
    // With too few squares for all threads, each takes some of the outputs, and so reads only their weights.
    let threads = scratch.threads();
    let least_groups = squares.div_ceil(group_of(weights));
    let parts = (threads / least_groups).clamp(1, blocks);
    let each = (least_groups / (ITEMS_A_THREAD * threads)).clamp(1, MAX_GROUPS);
    let shares = least_groups.div_ceil(each).next_multiple_of(threads / parts).min(squares);
    let cost = squares / shares * PRODUCTS * weights.inputs * weights.padded_outputs / parts;
    parallel_for(shares * parts, cost, &|item| {
        isa.dispatch(Item {
            memory,
            fused,
            weights,
            all,
            squares: share_of(squares, item / parts, shares),
            blocks: share_of(blocks, item % parts, parts),
            scratch: &mut scratch.own(),
        });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    weights: &'a Weights,
    all: &'a Squares<'a>,
    squares: Range<usize>,
    blocks: Range<usize>,
    scratch: &'a mut [f32],
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let [own_room, next_room] = &mut [[Square::EMPTY; MAX_SQUARES]; 2];
        let mut rooms = [own_room, next_room];
        let mut block = Block::new::<S>(0, self.fused.shape.channels);
        let group = group_of(self.weights);
        let mut count = self.all.locate(&mut self.squares, &mut rooms[0][..group]);
        while count > 0 {
            let next_count = self.all.locate(&mut self.squares, &mut rooms[1][..group]);
            self.convolve(simd, [&rooms[0][..count], &rooms[1][..next_count]], &mut block);
            rooms.reverse();
            count = next_count;
        }
    }
}

impl Item<'_> {
    #[inline(always)]
    fn convolve<S: Simd>(&mut self, simd: S, [squares, next_squares]: [&[Square]; 2], block: &mut Block) {
        let &mut Self { memory, fused, weights, all, .. } = self;
        let halfway = &mut Halfway::new(simd);
        let count = squares.len();
        let channels = weights.zeros.len();
        let pitch = weights.planes * channels;
        let input_plane = plane(count, pitch);
        let (inputs, sums) = self.scratch.split_at_mut(PRODUCTS * input_plane);
        for (index, square) in squares.iter().enumerate() {
            for (z, cells) in square.inputs[..weights.planes].iter().enumerate() {
                for first in (0..channels).step_by(S::F32_LANES) {
                    halfway.inputs(
                        simd,
                        // SAFETY: each of a square's inputs is a padded cell of the source, or as many zeros.
                        #[inline(always)]
                        |y| unsafe { vectors_at::<S>(&cells[y], first) },
                        &mut inputs[index * pitch + z * channels + first..],
                        input_plane,
                    );
                }
            }
        }

        let (biases, ops) = fused.leading_biases();
        let ahead = Ahead::new(memory, fused, weights, squares, next_squares);
        let panel = tile_vectors::<S>() * S::F32_LANES;
        for index in self.blocks.clone() {
            block.take_channels::<S>(index, fused.shape.channels);
            let width = block.width;
            let sum_plane = plane(count, width);
            let mut next: &[f32] = &weights.values[PRODUCTS * weights.inputs * block.channels.start..];
            for point in 0..PRODUCTS {
                for first in (0..width).step_by(panel) {
                    let span = panel.min(width - first);
                    let panel;
                    (panel, next) = next.split_at(weights.inputs * span);
                    let inputs = &inputs[point * input_plane..];
                    let sums = &mut sums[point * sum_plane + first..];
                    let product = Product { inputs, pitch, panel, next, sums, width };
                    let is_first = index == self.blocks.start && first == 0;
                    let is_last = first + span == width;
                    let turn = ahead.turn(point, is_first, is_last, &block.channels);
                    match span / S::F32_LANES {
                        1 => product.run::<S, 1>(simd, count, turn),
                        _ if const { tile_vectors::<S>() == 2 } => product.run::<S, 2>(simd, count, turn),
                        2 => product.run::<S, 2>(simd, count, turn),
                        3 => product.run::<S, 3>(simd, count, turn),
                        _ => product.run::<S, 4>(simd, count, turn),
                    }
                }
            }
            let biases = vectors::<S>(biases.map_or(&[0.0; BLOCK_CHANNELS], |all| &all[block.channels.start..]));
            let mut runs = [Run::default(); BLOCK_CELLS];
            for (some, first) in squares.chunks(BLOCK_SQUARES).zip((0..).step_by(BLOCK_SQUARES)) {
                let mut run_count = 0;
                block.count = 0;
                for (square, index) in some.iter().zip(first..) {
                    transform_sums(simd, halfway, &sums[index * width..], sum_plane, biases, square.size, block);
                    run_count += all.list_runs(square, &mut runs[run_count..]);
                }
                block.run_on(simd, memory, ops, &runs[..run_count]);
            }
        }
    }
}

/// # Safety
/// Each cell must have a vector of floats from the `first` on.
#[inline(always)]
unsafe fn vectors_at<S: Simd>(cells: &[*const f32; POINTS], first: usize) -> [S::f32s; POINTS] {
    let mut vectors = [bytemuck::Zeroable::zeroed(); POINTS];
    for (vector, cell) in vectors.iter_mut().zip(cells) {
        // SAFETY: passed on to the caller.
        *vector = unsafe { cell.add(first).cast::<S::f32s>().read_unaligned() };
    }
    vectors
}

/// Adds the values of a square of this `size` to those that `block` has.
#[inline(always)]
fn transform_sums<S: Simd>(
    simd: S,
    halfway: &mut Halfway<S>,
    sums: &[f32],
    plane: usize,
    biases: &[S::f32s],
    size: Extent,
    block: &mut Block,
) {
    let [_, height, across] = size;
    let width = block.width / S::F32_LANES;
    let target = &mut vectors_mut::<S>(&mut block.values)[block.count * width..][..OUTPUTS * OUTPUTS * width];
    for (vector, &bias) in biases[..width].iter().enumerate() {
        // The next row overwrites what a ragged one has too many.
        halfway.outputs(
            simd,
            &sums[vector * S::F32_LANES..],
            plane,
            bias,
            #[inline(always)]
            |y, row| {
                let line = &mut target[y * across * width + vector..];
                [line[3 * width], line[2 * width], line[width], line[0]] = [row[3], row[2], row[1], row[0]];
            },
        );
    }
    block.count += height * across;
}
