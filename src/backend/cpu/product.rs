//! Products with one small matrix: a spectral layer's transforms, its mixing of modes, and 1×1 convolutions.
//!
//! Channels are the vectors. A block of a transform is up to 48 rows of its matrix, at one place on the other axes.
//! A block of the mixing is one mode of up to 24 samples or lines, each with its real and its imaginary part. A
//! convolution with only a few outputs would leave most lanes empty, so its inputs are the vectors instead.

use std::ops::Range;
use std::sync::Arc;

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block};
use super::pages::Pages;
use super::simd::{Isa, dot, tile_vectors};
use super::tile::{TILE_ROWS, Tile};
use super::walk::{Cell, Walk, sample_of, tile_count};
use super::{parallel_for, runs_an_item};
use crate::compile::program::{Axis, Conv, FusedKernel, MainOp, Matrix, Mix, Tensor};
use crate::domain::Array;
use crate::error::Result;
use crate::model::shape::ConvGeometry;

/// Longer rows of weights fall on too few of the cache's sets, and need the panels of the direct convolution.
const MAX_OUTPUTS: usize = 128;
const FEW_OUTPUTS: usize = 4;

pub fn suits(fused: &FusedKernel, conv: &Conv) -> bool {
    conv.geometry.is_pointwise() && conv.source.sparse == fused.tiles.storage() && conv.geometry.outputs <= MAX_OUTPUTS
}

pub fn table([rows, columns]: [usize; 2], entry: impl Fn(usize, usize) -> f32) -> Result<Pages> {
    let mut values = Pages::zeros(rows * columns)?;
    values.iter_mut().enumerate().for_each(|(index, value)| *value = entry(index / columns, index % columns));
    Ok(values)
}

pub fn matrix(matrix: &Matrix) -> Result<Pages> {
    table(matrix.shape(), |row, column| matrix.entry(row, column) as f32)
}

/// `[in][padded out]`.
pub fn pointwise(weight: &Array, isa: Isa) -> Result<Pages> {
    let outputs = weight.shape()[0];
    let inputs = weight.shape()[1];
    let entry = |input, output| weight.values().get(output * inputs + input).copied().unwrap_or(0.0);
    table([inputs, outputs.next_multiple_of(isa.lanes())], entry)
}

/// `[mode][imaginary, real][in][padded out]`.
pub fn factors(mix: &Mix, isa: Isa) -> Result<Pages> {
    let inputs = mix.weight.shape()[0];
    let pitch = mix.weight.shape()[1].next_multiple_of(isa.lanes());
    let entry = |row, output| mix.factor(row / inputs / 2, row % inputs, output)[1 - row / inputs % 2];
    table([mix.modes() * 2 * inputs, pitch], entry)
}

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, matrices: &[Arc<Pages>]) {
    let samples = tile_count(memory, fused.tiles);
    let walk = &Walk::new(memory, fused);
    let (blocks, products) = match &fused.main_op {
        MainOp::Conv(conv) => (walk.rows().div_ceil(BLOCK_CELLS), BLOCK_CELLS * (conv.geometry.inputs + 32)),
        MainOp::Axis(axis) => {
            let [rows, columns] = axis.matrix.shape();
            let depth = columns + axis.sources.get(1).map_or(0, |bypassed| bypassed.shape.channels);
            (samples * axis.outer() * axis.inner * rows.div_ceil(BLOCK_CELLS), rows.min(BLOCK_CELLS) * (depth + 32))
        }
        MainOp::Mix(mix) => {
            let rows = 2 * samples * mix.lines;
            let block_rows = rows.clamp(2 * TILE_ROWS, BLOCK_CELLS);
            (mix.modes() * rows.div_ceil(BLOCK_CELLS), block_rows * 2 * mix.source.shape.channels)
        }
        _ => unreachable!("only these have matrices"),
    };
    let cost = products * fused.shape.channels.next_multiple_of(isa.lanes()).min(BLOCK_CHANNELS);
    let each = runs_an_item(cost);
    let items = blocks.div_ceil(runs_an_item(cost));
    parallel_for(items * fused.shape.channels.div_ceil(BLOCK_CHANNELS), cost * each, &|item| {
        let blocks = item % items * each..blocks.min((item % items + 1) * each);
        isa.dispatch(Item { memory, fused, matrices, walk, samples, blocks, channel_block: item / items });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    matrices: &'a [Arc<Pages>],
    walk: &'a Walk<'a>,
    samples: usize,
    blocks: Range<usize>,
    channel_block: usize,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut block = Block::new::<S>(self.channel_block, self.fused.shape.channels);
        for index in self.blocks.clone() {
            for second in [false, true] {
                let term = match &self.fused.main_op {
                    MainOp::Conv(conv) if !second => self.convolve(simd, conv, index, &mut block),
                    MainOp::Axis(axis) => self.transform(axis, index, second, &mut block),
                    MainOp::Mix(mix) => Some(self.mix(mix, index, second, &mut block)),
                    _ => None,
                };
                if let Some(term) = term {
                    term.add_to(simd, &mut block);
                }
            }
            block.run(simd, self.memory, &self.fused.epilogue);
        }
    }
}

/// The cells along a transform's axis, at one place on the other axes.
pub struct Line {
    pub sample: usize,
    first_source: usize,
    source_step: usize,
    first_target: usize,
    target_step: usize,
}

impl Line {
    #[inline(always)]
    pub fn new(memory: &Memory<'_>, fused: &FusedKernel, axis: &Axis, index: usize) -> Self {
        let inner = index % axis.inner;
        let outer = index / axis.inner % axis.outer();
        let [source_stride, source_step] = axis.source_strides();
        let [target_stride, target_step] = axis.target_strides();
        Self {
            sample: sample_of(memory, fused.tiles, index / axis.inner / axis.outer()),
            first_source: outer * source_stride + inner,
            source_step,
            first_target: outer * target_stride + inner,
            target_step,
        }
    }

    /// The cell that a column of the matrix reads.
    #[inline(always)]
    pub fn source(&self, column: usize) -> usize {
        self.first_source + column * self.source_step
    }

    /// The cell that a row of the matrix writes.
    #[inline(always)]
    pub fn target(&self, row: usize) -> usize {
        self.first_target + row * self.target_step
    }
}

/// `depth` values for each cell of a block, `stride` apart from `starts` on in `left`, times rows of `right`.
pub struct Term<'a> {
    pub left: &'a [f32],
    pub starts: [usize; BLOCK_CELLS],
    pub stride: usize,
    pub depth: usize,
    pub right: &'a [f32],
    pub pitch: usize,
}

/// Starts a block with zeros, on cells that are given by their samples and indices.
#[inline(always)]
pub fn begin(block: &mut Block, cells: impl ExactSizeIterator<Item = (usize, usize)>) {
    block.count = cells.len();
    block.values[..block.count.next_multiple_of(TILE_ROWS) * block.width].fill(0.0);
    block.cells.iter_mut().zip(cells).for_each(|(cell, (sample, index))| *cell = Cell { sample, index, at: [0; 3] });
}

/// Spare rows repeat the last one, and their sums are never used.
#[inline(always)]
pub fn starts(block: &Block, start: impl Fn(usize) -> usize) -> [usize; BLOCK_CELLS] {
    let mut starts = [start(block.count - 1); BLOCK_CELLS];
    starts[..block.count].iter_mut().enumerate().for_each(|(row, slot)| *slot = start(row));
    starts
}

impl<'a> Item<'a> {
    /// Each of the block's cells of `source`, times `[in][padded out]` weights.
    #[inline(always)]
    fn cells_times(&self, source: &Tensor, weights: &'a [f32], block: &Block) -> Term<'a> {
        let view = self.memory.view(source);
        let right = &weights[block.channels.start..];
        let starts = starts(block, |row| view.offset(block.cells[row].sample, block.cells[row].index, 0));
        Term { left: view.values.all(), starts, stride: 1, depth: view.channels, right, pitch: block.pitch }
    }

    #[inline(always)]
    fn convolve<S: Simd>(&self, simd: S, conv: &Conv, index: usize, block: &mut Block) -> Option<Term<'a>> {
        let view = self.memory.view(&conv.source);
        let ConvGeometry { inputs, outputs, .. } = conv.geometry;
        block.move_to(self.walk, index);
        if outputs > FEW_OUTPUTS || inputs < 2 * outputs * S::F32_LANES {
            return (block.count > 0).then(|| self.cells_times(&conv.source, &self.matrices[0], block));
        }
        for (cell, row) in block.rows() {
            let values = view.values.read(view.offset(cell.sample, cell.index, 0), inputs);
            for (output, sum) in row[..outputs].iter_mut().enumerate() {
                *sum = dot(simd, values, &conv.weight.values()[output * inputs..][..inputs]);
            }
        }
        None
    }

    #[inline(always)]
    fn transform(&self, axis: &Axis, index: usize, second: bool, block: &mut Block) -> Option<Term<'a>> {
        if second {
            return Some(self.cells_times(axis.sources.get(1)?, &self.matrices[1], block));
        }
        let [rows, depth] = axis.matrix.shape();
        let view = self.memory.view(&axis.sources[0]);
        let first = index % rows.div_ceil(BLOCK_CELLS) * BLOCK_CELLS;
        let line = Line::new(self.memory, self.fused, axis, index / rows.div_ceil(BLOCK_CELLS));
        begin(block, (first..rows.min(first + BLOCK_CELLS)).map(|row| (line.sample, line.target(row))));
        let right = &view.values.all()[view.offset(line.sample, line.source(0), block.channels.start)..];
        let starts = starts(block, |row| (first + row) * depth);
        Some(Term { left: &self.matrices[0], starts, stride: 1, depth, right, pitch: line.source_step * block.pitch })
    }

    /// The weights' imaginary parts come first, and meet the other part of each value.
    #[inline(always)]
    fn mix(&self, mix: &Mix, index: usize, second: bool, block: &mut Block) -> Term<'a> {
        let view = self.memory.view(&mix.source);
        let modes = mix.modes();
        let rows = 2 * self.samples * mix.lines;
        let groups = rows.div_ceil(BLOCK_CELLS);
        let mode = index / groups;
        let first = index % groups * BLOCK_CELLS;
        if second {
            block.rows().step_by(2).flat_map(|(_, row)| row).for_each(|value| *value = -*value);
        } else {
            let cell = |row: usize| {
                let sample = sample_of(self.memory, self.fused.tiles, row / 2 / mix.lines);
                (sample, (row % 2 * modes + mode) * mix.lines + row / 2 % mix.lines)
            };
            begin(block, (first..rows.min(first + BLOCK_CELLS)).map(cell));
        }
        let starts = starts(block, |row| {
            let cell = block.cells[row ^ usize::from(!second)];
            view.offset(cell.sample, cell.index, 0)
        });
        let first_weight = (2 * mode + usize::from(second)) * view.channels * block.pitch + block.channels.start;
        let right = &self.matrices[0][first_weight..];
        Term { left: view.values.all(), starts, stride: 1, depth: view.channels, right, pitch: block.pitch }
    }
}

impl Term<'_> {
    #[inline(always)]
    pub fn add_to<S: Simd>(&self, simd: S, block: &mut Block) {
        let width = block.width;
        let panel = tile_vectors::<S>() * S::F32_LANES;
        for row in (0..block.count).step_by(TILE_ROWS) {
            for first in (0..width).step_by(panel) {
                let sums = &mut block.values[row * width + first..];
                match panel.min(width - first) / S::F32_LANES {
                    1 => self.multiply::<S, 1>(simd, [row, first], sums, width),
                    3 if const { tile_vectors::<S>() > 2 } => self.multiply::<S, 3>(simd, [row, first], sums, width),
                    4 if const { tile_vectors::<S>() > 2 } => self.multiply::<S, 4>(simd, [row, first], sums, width),
                    _ => self.multiply::<S, 2>(simd, [row, first], sums, width),
                }
            }
        }
    }

    #[inline(always)]
    fn multiply<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        [row, first]: [usize; 2],
        sums: &mut [f32],
        width: usize,
    ) {
        let mut rows = [self.left; TILE_ROWS];
        rows.iter_mut().zip(&self.starts[row..]).for_each(|(row, &start)| *row = &row[start..]);
        let mut tile = Tile::<S, TILE_ROWS, VECTORS>::load(simd, sums, width);
        tile.add_strided(simd, (rows, self.stride), self.depth, &self.right[first..], self.pitch);
        tile.store(sums, width);
    }
}
