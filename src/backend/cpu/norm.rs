//! GroupNorm. Its statistics become a scale and a shift for each sample and channel.
//! Sums are f64, over fixed chunks of cells, so their order does not depend on the threads.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::{Memory, Shared};
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block, Run};
use super::parallel_for;
use super::simd::{Isa, vectors, vectors_mut};
use super::walk::{sample_of, tile_count};
use crate::compile::program::{FusedKernel, NORM_CHUNK_CELLS, Norm, Program, Tiles};
use crate::domain::cells;

/// The floats of a work item, and what each costs in multiply-adds.
const ITEM_FLOATS: usize = 24 << 10;
const VALUE_COST: usize = 32;

pub struct Statistics {
    /// `[tile][chunk][sums, squares][padded channel]`.
    partial_sums: Vec<f64>,
    /// `[sample][scale, shift][padded channel]`.
    scales: Vec<f32>,
}

impl Statistics {
    pub fn new(program: &Program, norm: &Norm) -> Self {
        let cells = cells(norm.source.shape.extent);
        let pairs = 2 * program.buffers[norm.source.buffer.0].length / cells;
        Self { partial_sums: vec![0.0; pairs * cells.div_ceil(NORM_CHUNK_CELLS)], scales: vec![0.0; pairs] }
    }
}

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, norm: &Norm, statistics: &mut Statistics) {
    gather(isa, memory, fused.tiles, norm, statistics);
    let scales = &statistics.scales;
    let area = cells(fused.shape.extent);
    let pitch = fused.shape.channels.next_multiple_of(isa.lanes());
    let each = (ITEM_FLOATS / pitch).max(1);
    let items = area.div_ceil(each);
    parallel_for(tile_count(memory, fused.tiles) * items, VALUE_COST * each.min(area) * pitch, &|item| {
        let sample = sample_of(memory, fused.tiles, item / items);
        let cells = item % items * each..area.min((item % items + 1) * each);
        isa.dispatch(Item { memory, fused, norm, scales: &scales[2 * sample * pitch..][..2 * pitch], sample, cells });
    });
}

/// Scales and shifts some consecutive cells of a sample.
struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    norm: &'a Norm,
    scales: &'a [f32],
    sample: usize,
    cells: Range<usize>,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { memory, fused, norm, scales, sample, cells } = self;
        let view = memory.view(&norm.source);
        let mut block = Block::new::<S>(0, view.channels);
        let pitch = block.pitch / S::F32_LANES;
        for index in cells.clone().step_by(BLOCK_CELLS) {
            block.count = BLOCK_CELLS.min(cells.end - index);
            let source = vectors::<S>(view.values.read(view.offset(sample, index, 0), block.count * block.pitch));
            for channel_block in 0..view.channels.div_ceil(BLOCK_CHANNELS) {
                block.take_channels::<S>(channel_block, view.channels);
                let width = block.width / S::F32_LANES;
                let values = vectors_mut::<S>(&mut block.values);
                for (column, vector) in (block.channels.start / S::F32_LANES..).take(width).enumerate() {
                    let scale = vectors::<S>(scales)[vector];
                    let shift = vectors::<S>(scales)[pitch + vector];
                    for cell in 0..block.count {
                        values[cell * width + column] =
                            simd.mul_add_e_f32s(source[cell * pitch + vector], scale, shift);
                    }
                }
                block.run_on(simd, memory, &fused.epilogue, &[Run { sample, index, cells: block.count }]);
            }
        }
    }
}

fn gather(isa: Isa, memory: &Memory<'_>, tiles: Tiles, norm: &Norm, statistics: &mut Statistics) {
    let samples = tile_count(memory, tiles);
    let cells = cells(norm.source.shape.extent);
    let source = memory.view(&norm.source);
    let partial_sums = Shared::new(&mut statistics.partial_sums);
    let chunks = cells.div_ceil(NORM_CHUNK_CELLS);
    let pitch = source.strides.sample / cells;
    parallel_for(samples * chunks, 8 * cells.min(NORM_CHUNK_CELLS) * pitch, &|item| {
        let first = item % chunks * NORM_CHUNK_CELLS;
        let values = source.values.read(
            source.offset(sample_of(memory, tiles, item / chunks), first, 0),
            (cells - first).min(NORM_CHUNK_CELLS) * pitch,
        );
        // SAFETY: each item writes its own sums.
        let (sums, squares) = unsafe { partial_sums.write(item * 2 * pitch, 2 * pitch) }.split_at_mut(pitch);
        isa.dispatch(Chunk { values, sums, squares });
    });

    let scales = Shared::new(&mut statistics.scales);
    let width = source.channels / norm.layer.groups;
    parallel_for(samples, 32 * (chunks + 4) * pitch, &|tile| {
        let partial_sums = partial_sums.read(tile * chunks * 2 * pitch, chunks * 2 * pitch);
        let sample = sample_of(memory, tiles, tile);
        // SAFETY: each item writes its own sample.
        let (scale, shift) = unsafe { scales.write(sample * 2 * pitch, 2 * pitch) }.split_at_mut(pitch);
        for first in (0..source.channels).step_by(width) {
            let [mean, mean_square] = [first, pitch + first].map(|start| {
                let sums = partial_sums.chunks(2 * pitch).flat_map(|chunk| &chunk[start..start + width]);
                sums.sum::<f64>() / (width * cells) as f64
            });
            let deviation = ((mean_square - mean * mean).max(0.0) + norm.layer.epsilon).sqrt();
            for channel in first..first + width {
                let gain = f64::from(norm.layer.weight.values()[channel]) / deviation;
                (scale[channel], shift[channel]) =
                    (gain as f32, (f64::from(norm.layer.bias.values()[channel]) - mean * gain) as f32);
            }
        }
    });
}

struct Chunk<'a> {
    values: &'a [f32],
    sums: &'a mut [f64],
    squares: &'a mut [f64],
}

impl WithSimd for Chunk<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let pitch = self.sums.len();
        // One vector of channels at a time keeps the sums in registers; the compiler vectorises the inner loop.
        for first in (0..pitch).step_by(S::F32_LANES) {
            let (mut sums, mut squares) = ([0.0; 16], [0.0; 16]);
            for cell in self.values.chunks_exact(pitch) {
                for (lane, &value) in cell[first..][..S::F32_LANES].iter().enumerate() {
                    sums[lane] += f64::from(value);
                    squares[lane] += f64::from(value) * f64::from(value);
                }
            }
            self.sums[first..][..S::F32_LANES].copy_from_slice(&sums[..S::F32_LANES]);
            self.squares[first..][..S::F32_LANES].copy_from_slice(&squares[..S::F32_LANES]);
        }
    }
}
