//! 3×3 convolution by Winograd's F(4×4, 3×3), over a list of tiles. It makes a quarter of the multiplies.
//!
//! Each tile is cut into squares of 4×4 outputs. A work item transforms the 6×6 inputs of a group of squares, makes
//! one matrix product for each of the 36 points, transforms the sums back and runs the epilogue. All of that stays in
//! the thread's L2 cache. The transformed weights do not, so each product prefetches those of the next. Between
//! products, the epilogue's operands and the next item's inputs are fetched.
//!
//! A 3×3×3 convolution is a 3×3 one whose inputs are the channels of three planes.
//!
//! A square's result depends on where its tile starts, and not on the grouping or the threads.

mod squares;
mod transform;

use std::ops::Range;

use pulp::{Simd, WithSimd};
use rayon::prelude::*;

pub use self::squares::squares_in;
use self::squares::{Square, Squares};
use self::transform::{OUTPUTS, POINTS};
use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block};
use super::fetch::Fetcher;
use super::pages::{LINE, Pages};
use super::parallel_for;
use super::scratch::Scratch;
use super::simd::{Isa, tile_vectors, vectors, vectors_mut};
use super::tile::{TILE_ROWS, Tile};
use crate::compile::program::{Conv, FusedKernel, Tiles};
use crate::domain::{Extent, ONE_CELL, cells};
use crate::error::Result;
use crate::model::shape::ConvGeometry;

const PLANES: usize = POINTS * POINTS;
/// The most squares in a work item. At 64 channels their inputs and sums fill most of a 512 KiB cache.
const MAX_SQUARES: usize = 24;
/// With fewer channels the transforms cost more than they save.
const MIN_CHANNELS: usize = 17;
/// Transformed weights take four times the memory, which past this many pairs of channels is too much.
const MAX_PAIRS: usize = 512 * 512;

/// The squares of a tile of the list, if Winograd's method suits the convolution.
pub fn tile_squares(fused: &FusedKernel, conv: &Conv, isa: Isa) -> Option<usize> {
    let ConvGeometry { inputs, outputs, kernel, stride, dilation, groups, transposed, .. } = conv.geometry;
    // The planes of a 3×3×3 kernel lie side by side in whole vectors.
    let suits = kernel == [1, 3, 3] || kernel == [3; 3] && inputs.is_multiple_of(isa.lanes());
    if !suits || (stride, groups, transposed) != (ONE_CELL, 1, false) {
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

/// `[block of outputs][point][panel][input][output in the panel]`, which is the order in which they are used.
pub struct Weights {
    values: Pages,
    /// The planes of the kernel, and the channels of all of them together.
    planes: usize,
    inputs: usize,
    padded_outputs: usize,
    /// These zeros are as long as a padded source cell.
    zeros: Vec<f32>,
}

impl Weights {
    pub fn new(conv: &Conv, isa: Isa) -> Result<Self> {
        let ConvGeometry { inputs: channels, outputs, kernel: [planes, ..], .. } = conv.geometry;
        let inputs = planes * channels;
        let padded_outputs = outputs.next_multiple_of(isa.lanes());
        let panel = isa.lanes() * isa.tile_vectors();
        let mut values = Pages::zeros(PLANES * inputs * padded_outputs)?;
        let filters = conv.weight.values().par_chunks(BLOCK_CHANNELS * inputs * 9);
        values.par_chunks_mut(PLANES * inputs * BLOCK_CHANNELS).zip(filters).for_each(|(block, filters)| {
            let width = block.len() / (PLANES * inputs);
            for (pair, taps) in filters.as_chunks::<9>().0.iter().enumerate() {
                let output = pair / inputs;
                let input = pair % planes * channels + pair % inputs / planes;
                let first = output / panel * panel;
                let at = first * inputs + input * panel.min(width - first) + output - first;
                let rows = [0, 3, 6].map(|row| transform::weights([0, 1, 2].map(|tap| taps[row + tap].into())));
                for x in 0..POINTS {
                    for (y, value) in transform::weights(rows.map(|row| row[x])).into_iter().enumerate() {
                        block[(y * POINTS + x) * inputs * width + at] = value as f32;
                    }
                }
            }
        });
        Ok(Self { values, planes, inputs, padded_outputs, zeros: vec![0.0; channels.next_multiple_of(isa.lanes())] })
    }

    pub fn flops(&self, squares: usize) -> u64 {
        (2 * squares) as u64 * (PLANES * self.inputs * self.padded_outputs) as u64
    }
}

/// Room for a thread's transformed inputs and sums.
pub fn scratch_floats(conv: &Conv, isa: Isa) -> usize {
    let inputs = conv.geometry.kernel[0] * conv.geometry.inputs.next_multiple_of(isa.lanes());
    PLANES * (plane(MAX_SQUARES, inputs) + plane(MAX_SQUARES, BLOCK_CHANNELS))
}

/// The floats of one point. An odd number of lines spreads the 36 planes over the cache's sets.
fn plane(squares: usize, channels: usize) -> usize {
    ((squares * channels).div_ceil(LINE) | 1) * LINE
}

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, conv: &Conv, weights: &Weights, scratch: &Scratch) {
    let all = &Squares::new(memory, fused, conv, weights.zeros.len());
    let squares = all.count();
    let blocks = fused.shape.channels.div_ceil(BLOCK_CHANNELS);
    if squares == 0 {
        return;
    }
    // With too few squares for all threads, each takes some of the outputs, and so reads only their weights.
    let threads = scratch.threads();
    let least_groups = squares.div_ceil(MAX_SQUARES);
    let parts = (threads / least_groups).clamp(1, blocks);
    let groups = least_groups.next_multiple_of(threads / parts).min(squares);
    let cost = squares / groups * PLANES * weights.inputs * weights.padded_outputs / parts;
    parallel_for(groups * parts, cost, &|item| {
        let share_of = |total: usize, index: usize, count: usize| total * index / count..total * (index + 1) / count;
        isa.dispatch(Item {
            memory,
            fused,
            weights,
            all,
            squares: share_of(squares, item / parts, groups),
            next_squares: if item / parts + 1 < groups { share_of(squares, item / parts + 1, groups) } else { 0..0 },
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
    /// Those that the thread is likely to take next.
    next_squares: Range<usize>,
    blocks: Range<usize>,
    scratch: &'a mut [f32],
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { memory, fused, weights, all, squares, next_squares, blocks, scratch } = self;
        let [mut own_room, mut next_room] = [[Square::default(); MAX_SQUARES]; 2];
        let squares = all.locate(squares, &mut own_room);
        let count = squares.len();
        let channels = weights.zeros.len();
        let pitch = weights.planes * channels;
        let input_plane = plane(count, pitch);
        let sum_plane = plane(count, BLOCK_CHANNELS);
        let (inputs, sums) = scratch.split_at_mut(PLANES * input_plane);
        for (index, square) in squares.iter().enumerate() {
            let mut cells = [weights.zeros.as_slice(); 3 * PLANES];
            all.for_each_stretch(square, |first, mut line| {
                for cell in &mut cells[first..] {
                    let Some(halves) = line.split_at_checked(channels) else { break };
                    (*cell, line) = halves;
                }
            });
            for (z, cells) in cells.as_chunks().0[..weights.planes].iter().enumerate() {
                transform_inputs(simd, cells, &mut inputs[index * pitch + z * channels..], input_plane);
            }
        }

        let mut fetcher = Fetcher::new();
        all.fetch(&mut fetcher, squares, all.locate(next_squares, &mut next_room));
        let panel = tile_vectors::<S>() * S::F32_LANES;
        fetcher.spread_over(
            PLANES
                * (blocks.len() * BLOCK_CHANNELS).min(weights.padded_outputs).div_ceil(panel)
                * count.div_ceil(TILE_ROWS),
        );

        for index in blocks {
            let mut block = Block::new::<S>(index, fused.shape.channels);
            let width = block.width;
            let mut next: &[f32] = &weights.values[PLANES * weights.inputs * block.channels.start..];
            for (inputs, sums) in inputs.chunks(input_plane).zip(sums.chunks_mut(sum_plane)) {
                for first in (0..width).step_by(panel) {
                    let span = panel.min(width - first);
                    let panel;
                    (panel, next) = next.split_at(weights.inputs * span);
                    let product = Product { inputs, pitch, panel, next, sums: &mut sums[first..], width };
                    match span / S::F32_LANES {
                        1 => product.run::<S, 1>(simd, count, &mut fetcher),
                        _ if const { tile_vectors::<S>() == 2 } => product.run::<S, 2>(simd, count, &mut fetcher),
                        2 => product.run::<S, 2>(simd, count, &mut fetcher),
                        3 => product.run::<S, 3>(simd, count, &mut fetcher),
                        _ => product.run::<S, 4>(simd, count, &mut fetcher),
                    }
                }
            }
            for (index, square) in squares.iter().enumerate() {
                transform_sums(simd, &sums[index * width..], sum_plane, square.size, &mut block);
                all.list_cells(square, &mut block.cells[block.count..]);
                block.count += cells(square.size);
                if index + 1 == count || block.count + OUTPUTS * OUTPUTS > BLOCK_CELLS {
                    block.run(simd, memory, &fused.epilogue);
                    block.count = 0;
                }
            }
        }
    }
}

#[inline(always)]
fn transform_inputs<S: Simd>(simd: S, cells: &[&[f32]; PLANES], target: &mut [f32], plane: usize) {
    let plane = plane / S::F32_LANES;
    let target = vectors_mut::<S>(target);
    for vector in 0..cells[0].len() / S::F32_LANES {
        let mut rows = [[simd.splat_f32s(0.0); POINTS]; POINTS];
        for (row, cells) in rows.iter_mut().zip(cells.as_chunks::<POINTS>().0) {
            for (value, cell) in row.iter_mut().zip(cells) {
                *value = vectors::<S>(cell)[vector];
            }
            *row = transform::inputs(simd, *row);
        }
        for x in 0..POINTS {
            let column =
                transform::inputs(simd, [rows[0][x], rows[1][x], rows[2][x], rows[3][x], rows[4][x], rows[5][x]]);
            for (y, value) in column.into_iter().enumerate() {
                target[(y * POINTS + x) * plane + vector] = value;
            }
        }
    }
}

/// Writes the values of a square of this `size` after those that `block` has.
#[inline(always)]
fn transform_sums<S: Simd>(simd: S, sums: &[f32], plane: usize, size: Extent, block: &mut Block) {
    let [_, height, across] = size;
    let sums = vectors::<S>(sums);
    let [plane, width] = [plane, block.width].map(|floats| floats / S::F32_LANES);
    let target = &mut vectors_mut::<S>(&mut block.values)[block.count * width..];
    for vector in 0..width {
        let mut rows = [[simd.splat_f32s(0.0); OUTPUTS]; POINTS];
        for (y, row) in rows.iter_mut().enumerate() {
            let line = &sums[y * POINTS * plane + vector..];
            *row = transform::outputs(
                simd,
                [line[0], line[plane], line[2 * plane], line[3 * plane], line[4 * plane], line[5 * plane]],
            );
        }
        for x in 0..OUTPUTS {
            let column =
                transform::outputs(simd, [rows[0][x], rows[1][x], rows[2][x], rows[3][x], rows[4][x], rows[5][x]]);
            for (y, value) in column.into_iter().enumerate() {
                if y < height && x < across {
                    target[(y * across + x) * width + vector] = value;
                }
            }
        }
    }
}

/// One point's inputs, whose squares are `pitch` floats apart, times one panel of weights.
struct Product<'a> {
    inputs: &'a [f32],
    pitch: usize,
    panel: &'a [f32],
    /// The weights that will be wanted after these.
    next: &'a [f32],
    sums: &'a mut [f32],
    width: usize,
}

impl Product<'_> {
    #[inline(always)]
    fn run<S: Simd, const VECTORS: usize>(mut self, simd: S, squares: usize, fetcher: &mut Fetcher) {
        // The register tiles differ by at most one square. The first two each prefetch half of the next panel.
        let tiles = squares.div_ceil(TILE_ROWS);
        let mut first = 0;
        for tile in 0..tiles {
            fetcher.turn();
            let ahead = self.next.as_ptr().wrapping_add(tile.min(1) * self.panel.len() / 2);
            first += match (squares - first).div_ceil(tiles - tile) {
                1 => self.tile::<S, 1, VECTORS>(simd, first, ahead),
                2 => self.tile::<S, 2, VECTORS>(simd, first, ahead),
                3 => self.tile::<S, 3, VECTORS>(simd, first, ahead),
                4 => self.tile::<S, 4, VECTORS>(simd, first, ahead),
                5 => self.tile::<S, 5, VECTORS>(simd, first, ahead),
                _ => self.tile::<S, 6, VECTORS>(simd, first, ahead),
            };
        }
    }

    /// Returns `ROWS`.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        first: usize,
        ahead: *const f32,
    ) -> usize {
        let mut rows: [&[f32]; ROWS] = [&[]; ROWS];
        for (square, row) in rows.iter_mut().enumerate() {
            *row = &self.inputs[(first + square) * self.pitch..];
        }
        let mut tile = Tile::<S, ROWS, VECTORS>::zeros(simd);
        tile.add(simd, rows, self.panel, Some(ahead));
        tile.store(&mut self.sums[first * self.width..], self.width);
        ROWS
    }
}
