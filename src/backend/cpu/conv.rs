//! Direct convolution over a list of tiles.
//!
//! A block is up to 48 cells and 64 output channels. Six cells at a time, the kernel looks up each tap's source cell,
//! so every kind of convolution shares one inner loop.
//!
//! Each sum runs over taps and then input channels in one fixed order, whatever the tiling or the threads.

use std::ops::Range;

use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block};
use super::fetch::Fetcher;
use super::pages::Pages;
use super::panels::{FEW_INPUTS, Panels};
use super::simd::{Isa, tile_vectors};
use super::taps::{Cursor, Source, Taps};
use super::tile::{TILE_ROWS, Tile};
use super::walk::{Cell, Walk};
use super::{fetch, for_each_item, runs_an_item};
use crate::backend::gemm::Gemm;
use crate::compile::program::{Conv, FusedKernel};
use crate::domain::{AXES, Extent, ONE_CELL, cells, index_of, position_of};
use crate::error::Result;

/// Taps are taken in groups whose weights fit in half of a small L2 cache.
const CACHED_WEIGHTS: usize = 256 * 1024 / size_of::<f32>();
/// The floats of an item's inputs, and its runs of cells.
const CACHED_INPUTS: usize = 192 * 1024 / size_of::<f32>();
const MAX_RUNS: usize = 8;
/// The most taps of a group, whose sources are listed on the stack.
const GROUP_TAPS: usize = 81;

/// `[phase][panel][tap][input of the panel][output in the panel]`.
pub struct PackedWeights {
    pub panels: Panels,
    /// Where the run of inputs of each panel starts.
    first_inputs: Vec<usize>,
    values: Pages,
    /// Taps times a panel's inputs.
    depth: usize,
    padded_outputs: usize,
}

impl PackedWeights {
    pub fn new(gemm: &Gemm<'_>, conv: &Conv, isa: Isa) -> Result<Self> {
        let whole = Panels::whole(conv.geometry, isa.lanes() * isa.tile_vectors());
        let panels = Panels::of_groups(conv.geometry, isa).unwrap_or(whole);
        let Panels { width: panel_width, inputs, .. } = panels;
        let padded_outputs = conv.geometry.outputs.next_multiple_of(isa.lanes());
        let first_inputs =
            Vec::from_iter((0..padded_outputs).step_by(panel_width).map(|first| panels.first_input(first)));
        let depth = cells(gemm.taps) * inputs;
        let mut values = Pages::zeros(cells(gemm.phases) * depth * padded_outputs)?;
        let phases = values.chunks_mut(depth * padded_outputs);
        for (phase, taps) in phases.zip(gemm.kernel_taps().chunks(cells(gemm.taps))) {
            phase.par_chunks_mut(depth * panel_width).enumerate().for_each(|(panel, values)| {
                let width = values.len() / depth;
                for (rows, &tap) in values.chunks_mut(inputs * width).zip(taps) {
                    for column in 0..width {
                        let (first, filter) = gemm.filter(tap, panel * panel_width + column);
                        let slots = rows.iter_mut().skip((first - first_inputs[panel]) * width + column).step_by(width);
                        slots.zip(filter).for_each(|(slot, weight)| *slot = weight);
                    }
                }
            });
        }
        Ok(Self { panels, first_inputs, values, depth, padded_outputs })
    }

    /// All that a block of outputs reads.
    fn of_block(&self, phase: usize, block: usize) -> &[f32] {
        let first = block * BLOCK_CHANNELS;
        self.panel(phase, first, BLOCK_CHANNELS.min(self.padded_outputs - first), 0..self.depth)
    }

    /// Rows `ks` of the panel of `width` outputs that starts at `first_output`.
    #[inline(always)]
    fn panel(&self, phase: usize, first_output: usize, width: usize, ks: Range<usize>) -> &[f32] {
        let start = (phase * self.padded_outputs + first_output) * self.depth;
        &self.values[start + ks.start * width..start + ks.end * width]
    }
}

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, conv: &Conv, weights: &PackedWeights, taps: &Taps) {
    let gemm = Gemm::new(conv);
    let walk = Walk::over(memory, fused, gemm.phase_tiles(fused.tiles), gemm.phase_extent(fused.shape.extent));
    let source = Source::new(memory, fused, conv, taps);
    let phases = gemm.phases;
    let inputs = weights.panels.inputs;
    let kernel = Convolution { memory, fused, weights, source, walk, phases, taps: gemm.taps, inputs };
    let row_blocks = kernel.walk.rows().div_ceil(BLOCK_CELLS);
    let channel_blocks = fused.shape.channels.div_ceil(BLOCK_CHANNELS);
    // The epilogue and the lookups cost about as much as 32 more rows of weights.
    let cost = BLOCK_CELLS * (weights.depth + 32) * weights.padded_outputs.min(BLOCK_CHANNELS);
    // An item's inputs stay in L2 while it takes its blocks of channels in turn.
    let cached_runs = (CACHED_INPUTS / (BLOCK_CELLS * conv.geometry.inputs)).clamp(1, MAX_RUNS);
    let blocks = channel_blocks * cells(phases);
    let most_runs = if blocks == 1 { runs_an_item(cost) } else { cached_runs };
    for_each_item([row_blocks, blocks], most_runs, cost, &|row_blocks, blocks| {
        isa.dispatch(Item { kernel: &kernel, row_blocks, blocks });
    });
}

struct Convolution<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    weights: &'a PackedWeights,
    source: Source<'a>,
    walk: Walk<'a>,
    phases: Extent,
    taps: Extent,
    /// The input channels that one panel reads.
    inputs: usize,
}

/// For each tap, the input channels of each cell of a register tile.
type Sources<'a> = [[&'a [f32]; TILE_ROWS]];

impl<'a> Convolution<'a> {
    /// Turns the positions of a phase into output cells, and drops those past the edge.
    fn place_phase(&self, block: &mut Block, phase: usize) {
        let phase = position_of(phase, self.phases);
        let stored = self.fused.shape.extent;
        for position in 0..std::mem::take(&mut block.count) {
            let Cell { sample, at, .. } = block.cells[position];
            let at = AXES.map(|axis| at[axis] * self.phases[axis] + phase[axis]);
            if at[0] < stored[0] && at[1] < stored[1] && at[2] < stored[2] {
                block.cells[block.count] = Cell { sample, at, index: index_of(at, stored) };
                block.count += 1;
            }
        }
    }

    /// Fills `sources` for these taps.
    fn look_up(&self, cells: &[Cell], taps: Range<usize>, cursor: &mut Cursor, sources: &mut Sources<'a>) {
        for (row, cell) in cells.iter().enumerate() {
            self.source.for_each_tap(cursor, cell, taps.clone(), |tap, channels| sources[tap][row] = channels);
        }
    }
}

struct Item<'a> {
    kernel: &'a Convolution<'a>,
    row_blocks: Range<usize>,
    /// Numbered by phase, and then by block of channels.
    blocks: Range<usize>,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let channels = self.kernel.fused.shape.channels;
        let in_phase = channels.div_ceil(BLOCK_CHANNELS);
        let mut block = Block::new::<S>(0, channels);
        let mut fetcher = Fetcher::new();
        for index in self.blocks.clone() {
            block.take_channels::<S>(index % in_phase, channels);
            fetcher.clear();
            if index + 1 < self.blocks.end {
                let next = self.kernel.weights.of_block((index + 1) / in_phase, (index + 1) % in_phase);
                fetcher.add(next.as_ptr(), next.len().min(CACHED_WEIGHTS / 2));
                fetcher.spread_over(self.row_blocks.len() * BLOCK_CELLS / TILE_ROWS * 2);
            }
            self.convolve(simd, index / in_phase, &mut block, &mut fetcher);
        }
    }
}

impl Item<'_> {
    /// Computes the block's channels of each run of cells. The `fetcher` has the next block's weights.
    #[inline(always)]
    fn convolve<S: Simd>(&self, simd: S, phase: usize, block: &mut Block, fetcher: &mut Fetcher) {
        let &Convolution { memory, fused, ref source, ref walk, phases, taps, inputs, .. } = self.kernel;
        let taps = cells(taps);
        let width = block.width;
        let first_output = block.channels.start;
        let group = (CACHED_WEIGHTS / (inputs * width)).clamp(1, GROUP_TAPS);
        // The spare cells of a last, partial tile keep earlier sources, and their sums are never used.
        let mut sources = [[source.taps.zeros.as_slice(); TILE_ROWS]; GROUP_TAPS];
        let mut cursor = Cursor::default();
        let panels = &self.kernel.weights.panels;
        // A cell's short taps are first copied into one row.
        let is_joined = inputs <= FEW_INPUTS && S::F32_LANES >= FEW_INPUTS && panels.width > S::F32_LANES;
        let mut joined = [[0.0; (GROUP_TAPS + 1) * FEW_INPUTS]; TILE_ROWS];
        for row_block in self.row_blocks.clone() {
            block.move_to(walk, row_block);
            if phases != ONE_CELL {
                self.kernel.place_phase(block, phase);
            }
            for first_tap in (0..taps).step_by(group) {
                let group = first_tap..taps.min(first_tap + group);
                let ks = group.start * inputs..group.end * inputs;
                let tiles =
                    block.cells[..block.count].chunks(TILE_ROWS).zip(block.values.chunks_mut(TILE_ROWS * width));
                for (cells, sums) in tiles {
                    self.kernel.look_up(cells, group.clone(), &mut cursor, &mut sources[..group.len()]);
                    fetch::operands_of_cells(memory, fused, cells, first_output..first_output + width);
                    let (mut sources, mut length, one) = (&sources[..group.len()], inputs, &mut [[&[][..]; TILE_ROWS]]);
                    if is_joined {
                        for (cell, row) in joined.iter_mut().enumerate() {
                            for (tap, cells) in sources.iter().enumerate() {
                                row[tap * inputs..][..FEW_INPUTS].copy_from_slice(&cells[cell][..FEW_INPUTS]);
                            }
                            one[0][cell] = row;
                        }
                        (sources, length) = (one, ks.len());
                    }
                    let panel = panels.width;
                    for first in (0..width).step_by(panel) {
                        let span = panel.min(width - first);
                        let sums = &mut sums[first..];
                        let weights = self.kernel.weights.panel(phase, first_output + first, span, ks.clone());
                        fetcher.turn();
                        let read = [self.kernel.weights.first_inputs[(first_output + first) / panel], length];
                        match span / S::F32_LANES {
                            1 => multiply::<S, 1>(simd, sources, read, weights, sums, width),
                            _ if const { tile_vectors::<S>() == 2 } => {
                                multiply::<S, 2>(simd, sources, read, weights, sums, width)
                            }
                            2 => multiply::<S, 2>(simd, sources, read, weights, sums, width),
                            3 => multiply::<S, 3>(simd, sources, read, weights, sums, width),
                            _ => multiply::<S, 4>(simd, sources, read, weights, sums, width),
                        }
                    }
                }
            }
            block.run(simd, memory, &fused.epilogue);
        }
    }
}

/// Adds a run of the inputs of some taps to a register tile of sums, whose cells are `pitch` floats apart.
#[inline(always)]
fn multiply<S: Simd, const VECTORS: usize>(
    simd: S,
    sources: &Sources<'_>,
    [first_input, inputs]: [usize; 2],
    weights: &[f32],
    sums: &mut [f32],
    pitch: usize,
) {
    let mut tile = Tile::<S, TILE_ROWS, VECTORS>::load(simd, sums, pitch);
    for (cells, weights) in sources.iter().zip(weights.chunks_exact(inputs * VECTORS * S::F32_LANES)) {
        let mut rows = *cells;
        rows.iter_mut().for_each(|row| *row = &row[first_input..]);
        tile.add(simd, rows, weights, None);
    }
    tile.store(sums, pitch);
}
