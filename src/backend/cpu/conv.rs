//! Convolution over a list of tiles.
//!
//! A work item is up to 48 cells and 64 output channels. Six cells at a time, it looks up where each tap's source
//! cell is, or a row of zeros for padding and resting neighbours, so every kind of convolution shares one inner
//! loop. That loop keeps 6 × 4 vectors of sums in registers (6 × 2 with AVX2's sixteen). Each round loads one row
//! of weights and broadcasts six inputs for 24 multiply-adds, which leaves the FMA units as the limit.
//!
//! Each sum runs over taps and then input channels in one fixed order, whatever the tiling or the threads.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::arena::{Line, Memory, View};
use super::chain::{BLOCK_CELLS, BLOCK_CHANNELS, Block};
use super::share;
use super::simd::{Isa, tile_vectors, vectors, vectors_mut};
use super::walk::{Cell, Walk};
use crate::adapt::windows::wrapped;
use crate::backend::gemm::Gemm;
use crate::compile::program::{Conv, Map, Program};
use crate::model::shape::{Extent, MOST_TAPS, cells};

const TILE_CELLS: usize = 6;
/// Taps are taken in groups whose weights fit in half of a small L2 cache.
const CACHED_WEIGHTS: usize = 256 * 1024 / size_of::<f32>();

/// `[phase][panel][tap][input][output in the panel]`. A panel is as wide as the register tile, but the last may
/// be narrower.
pub struct PackedWeights {
    lines: Vec<Line>,
    /// Taps times inputs.
    depth: usize,
    padded_outputs: usize,
}

impl PackedWeights {
    pub fn new(gemm: &Gemm<'_>, conv: &Conv, isa: Isa) -> Self {
        let (inputs, padded_outputs) = (conv.geometry.inputs, conv.geometry.outputs.next_multiple_of(isa.lanes()));
        let (depth, panel_width) = (cells(gemm.taps) * inputs, isa.lanes() * isa.tile_vectors());
        let mut lines = vec![Line::zeroed(); (cells(gemm.phases) * depth * padded_outputs).div_ceil(16)];
        let phases = bytemuck::cast_slice_mut::<_, f32>(&mut lines).chunks_mut(depth * padded_outputs);
        for (phase, taps) in phases.zip(gemm.kernel_taps().chunks(cells(gemm.taps))) {
            phase.par_chunks_mut(depth * panel_width).enumerate().for_each(|(panel, values)| {
                for (k, row) in values.chunks_mut(values.len() / depth).enumerate() {
                    for (column, value) in row.iter_mut().enumerate() {
                        *value = gemm.weight(taps[k / inputs], k % inputs, panel * panel_width + column);
                    }
                }
            });
        }
        Self { lines, depth, padded_outputs }
    }

    /// Rows `ks` of the panel of `width` outputs that starts at `first_output`.
    #[inline(always)]
    fn panel(&self, phase: usize, first_output: usize, width: usize, ks: Range<usize>) -> &[f32] {
        let start = (phase * self.padded_outputs + first_output) * self.depth;
        &bytemuck::cast_slice(&self.lines)[start + ks.start * width..start + ks.end * width]
    }
}

/// Where a tap falls along one axis.
#[derive(Clone, Copy)]
struct Tap {
    /// This axis's part of the source cell's index, and of its patch's.
    cell: u32,
    patch: u32,
}

pub struct PreparedConv {
    weights: Arc<PackedWeights>,
    phases: Extent,
    taps: Extent,
    /// The positions that each phase iterates over.
    extent: Extent,
    /// For each axis, `[output position][tap]`; `None` past a wall.
    sources: [Vec<Option<Tap>>; 2],
    zeros: Vec<f32>,
}

impl PreparedConv {
    pub fn new(program: &Program, map: &Map, conv: &Conv, weights: Arc<PackedWeights>) -> Self {
        let (gemm, source) = (Gemm::new(conv), conv.source.shape.extent);
        let grid = conv.zero_at_rest.map(|_| program.schedule().grid);
        let sources = [0, 1].map(|axis| {
            let (taps, phases) = (gemm.taps[axis], gemm.phases[axis]);
            let entry = |index: usize| {
                let first = gemm.first_tap(axis, index / taps / phases, index / taps % phases);
                let mut at = [0, 0];
                at[axis] = wrapped(first + (index % taps) as isize, source[axis], conv.geometry.periodic[axis])?;
                Some(Tap { cell: (at[0] * source[1] + at[1]) as u32, patch: grid.map_or(0, |g| g.patch_of(at) as u32) })
            };
            (0..map.shape.extent[axis] * taps).map(entry).collect()
        });
        let (extent, zeros) = (gemm.phase_extent(map.shape.extent), vec![0.0; conv.geometry.inputs]);
        Self { weights, phases: gemm.phases, taps: gemm.taps, extent, sources, zeros }
    }
}

pub fn run(isa: Isa, memory: &Memory<'_>, map: &Map, conv: &Conv, prepared: &PreparedConv) {
    let resting = conv.zero_at_rest.map(|step| {
        let schedule = memory.program.schedule();
        Resting { depths: memory.buffer(schedule.depths).all(), patches: schedule.grid.count(), step: step as u32 }
    });
    let walk = Walk::new(memory, map.tiles, prepared.extent);
    let kernel = Convolution { memory, map, prepared, source: memory.view(&conv.source), resting, walk };
    let (row_blocks, channel_blocks) =
        (kernel.walk.rows().div_ceil(BLOCK_CELLS), map.shape.channels.div_ceil(BLOCK_CHANNELS));
    // The chain and the lookups cost about as much as 32 more rows of weights.
    let cost = BLOCK_CELLS * (prepared.weights.depth + 32) * prepared.weights.padded_outputs.min(BLOCK_CHANNELS);
    // Consecutive items share their weights, which then stay in the cache of the thread that takes them.
    share(row_blocks * channel_blocks * cells(prepared.phases), cost, |item| {
        let (row_block, rest) = (item % row_blocks, item / row_blocks);
        isa.dispatch(Item {
            kernel: &kernel,
            row_block,
            channel_block: rest % channel_blocks,
            phase: rest / channel_blocks,
        });
    });
}

struct Resting<'a> {
    depths: &'a [u32],
    patches: usize,
    step: u32,
}

struct Convolution<'a> {
    memory: &'a Memory<'a>,
    map: &'a Map,
    prepared: &'a PreparedConv,
    source: View<'a>,
    resting: Option<Resting<'a>>,
    walk: Walk<'a>,
}

/// For each tap, the input channels of each cell of a register tile.
type Sources<'a> = [[&'a [f32]; TILE_CELLS]];

impl<'a> Convolution<'a> {
    /// Turns the positions of a phase into output cells, and drops those past the edge.
    fn place_phase(&self, block: &mut Block, phase: usize) {
        let (phases, extent) = (self.prepared.phases, self.map.shape.extent);
        for position in 0..std::mem::take(&mut block.count) {
            let Cell { sample, at: [y, x], .. } = block.cells[position];
            let [y, x] = [y * phases[0] + phase / phases[1], x * phases[1] + phase % phases[1]];
            if y < extent[0] && x < extent[1] {
                block.cells[block.count] = Cell { sample, at: [y, x], index: y * extent[1] + x };
                block.count += 1;
            }
        }
    }

    #[inline(always)]
    fn look_up(&self, cells: &[Cell], sources: &mut Sources<'a>) {
        let PreparedConv { taps, sources: [rows, columns], zeros, .. } = self.prepared;
        for (slot, &Cell { sample, at: [y, x], .. }) in cells.iter().enumerate() {
            let columns = &columns[x * taps[1]..][..taps[1]];
            for (row, sources) in rows[y * taps[0]..][..taps[0]].iter().zip(sources.chunks_mut(taps[1])) {
                for (column, sources) in columns.iter().zip(sources) {
                    sources[slot] = zeros;
                    let (Some(row), Some(column)) = (row, column) else { continue };
                    let patch = (row.patch + column.patch) as usize;
                    if self.resting.as_ref().is_none_or(|at| at.depths[sample * at.patches + patch] > at.step) {
                        let offset = self.source.offset(sample, (row.cell + column.cell) as usize, 0);
                        sources[slot] = self.source.values.read(offset, zeros.len());
                    }
                }
            }
        }
    }
}

struct Item<'a> {
    kernel: &'a Convolution<'a>,
    row_block: usize,
    channel_block: usize,
    phase: usize,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Convolution { memory, map, prepared, walk, .. } = self.kernel;
        let mut block = Block::new::<S>(self.channel_block, map.shape.channels);
        block.count = walk.locate(self.row_block * BLOCK_CELLS..(self.row_block + 1) * BLOCK_CELLS, &mut block.cells);
        if prepared.phases != [1, 1] {
            self.kernel.place_phase(&mut block, self.phase);
        }

        let (taps, inputs, width) = (cells(prepared.taps), prepared.zeros.len(), block.width);
        let (group, panel_width) = ((CACHED_WEIGHTS / (inputs * width)).max(1), tile_vectors::<S>() * S::F32_LANES);
        // The spare cells of a last, partial tile keep earlier sources, and their sums are never used.
        let mut sources = [[prepared.zeros.as_slice(); TILE_CELLS]; MOST_TAPS];
        for first_tap in (0..taps).step_by(group) {
            let group = first_tap..taps.min(first_tap + group);
            let tiles = block.cells[..block.count].chunks(TILE_CELLS).zip(block.values.chunks_mut(TILE_CELLS * width));
            for (cells, sums) in tiles {
                self.kernel.look_up(cells, &mut sources);
                for first in (0..width).step_by(panel_width) {
                    let (output, span) = (block.channels.start + first, panel_width.min(width - first));
                    let weights =
                        prepared.weights.panel(self.phase, output, span, group.start * inputs..group.end * inputs);
                    let (sources, sums) = (&sources[group.clone()], &mut sums[first..]);
                    match span / S::F32_LANES {
                        1 => multiply::<S, 1>(simd, sources, weights, sums, width),
                        2 => multiply::<S, 2>(simd, sources, weights, sums, width),
                        3 => multiply::<S, 3>(simd, sources, weights, sums, width),
                        _ => multiply::<S, 4>(simd, sources, weights, sums, width),
                    }
                }
            }
        }
        block.run(simd, memory, &map.chain);
    }
}

/// Adds some taps to a register tile of sums, whose cells are `pitch` floats apart.
#[inline(always)]
fn multiply<S: Simd, const VECTORS: usize>(
    simd: S,
    sources: &Sources<'_>,
    weights: &[f32],
    sums: &mut [f32],
    pitch: usize,
) {
    let mut tile = [[simd.splat_f32s(0.0); VECTORS]; TILE_CELLS];
    for (cell, row) in tile.iter_mut().enumerate() {
        row.copy_from_slice(vectors::<S>(&sums[cell * pitch..][..VECTORS * S::F32_LANES]));
    }
    let (weights, inputs) = (vectors::<S>(weights).as_chunks::<VECTORS>().0, sources[0][0].len());
    for (cells, weights) in sources.iter().zip(weights.chunks_exact(inputs)) {
        // Cutting every slice to one length lets the compiler drop the bounds checks below.
        let [a, b, c, d, e, f] = *cells;
        let cells = [&a[..inputs], &b[..inputs], &c[..inputs], &d[..inputs], &e[..inputs], &f[..inputs]];
        for (input, weights) in (0..inputs).zip(weights) {
            for (row, cell) in tile.iter_mut().zip(cells) {
                let value = simd.splat_f32s(cell[input]);
                for (sum, &weight) in row.iter_mut().zip(weights) {
                    *sum = simd.mul_add_e_f32s(value, weight, *sum);
                }
            }
        }
    }
    for (cell, row) in tile.iter().enumerate() {
        vectors_mut::<S>(&mut sums[cell * pitch..][..VECTORS * S::F32_LANES]).copy_from_slice(row);
    }
}
