//! The product of a layer between planar tensors. A vector is a stretch of a line, and the weights are broadcast.

use pulp::{Simd, WithSimd};

use super::plan::{MAX_LINES, MAX_TILE_VECTORS, Plan};
use crate::backend::cpu::fetch::Fetcher;
use crate::backend::cpu::simd::tile_vectors;
use crate::backend::cpu::tile::{Distances, TILE_ROWS, Tile};
use crate::domain::{Extent, index_of, position_of};

/// Sorts the staged inputs by their place in a step along the lines, so that a tap reads consecutive floats.
#[inline(always)]
pub fn split_phases(staged: &[f32], step: usize, phases: &mut [f32]) {
    #[inline(always)]
    fn take<const STEP: usize>(staged: &[f32], phase: usize, target: &mut [f32]) {
        target.iter_mut().zip(staged[phase..].as_chunks::<STEP>().0).for_each(|(slot, step)| *slot = step[0]);
    }
    for (phase, target) in phases.chunks_mut(phases.len() / step).enumerate() {
        match step {
            2 => take::<2>(staged, phase, target),
            4 => take::<4>(staged, phase, target),
            _ => target.iter_mut().zip(staged.iter().skip(phase).step_by(step)).for_each(|(slot, x)| *slot = *x),
        }
    }
}

/// The sums of `counts` bundles, as `[column][line][bundle]`, with each line padded to whole vectors.
pub struct Product<'a> {
    pub plan: &'a Plan,
    pub counts: Extent,
    pub inputs: &'a [f32],
    pub sums: &'a mut [f32],
    pub fetcher: &'a mut Fetcher,
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if const { tile_vectors::<S>() == 2 } { self.multiply::<S, 2>(simd) } else { self.multiply::<S, 4>(simd) }
    }
}

impl Product<'_> {
    /// A register tile takes the next vectors whatever their lines. Those that the last one has spare start at 0.
    #[inline(always)]
    fn multiply<S: Simd, const VECTORS: usize>(self, simd: S) {
        let Plan { cut, distances, weights } = self.plan;
        let step = cut.bundles.step;
        let [planes, rows, bundles] = self.counts;
        let mut line_starts = [0; MAX_LINES + MAX_TILE_VECTORS];
        for (line, start) in line_starts[..planes * rows].iter_mut().enumerate() {
            let [_, z, y] = position_of(line, [1, planes, rows]);
            *start = index_of([z * step[0], y * step[1], 0], cut.staged) / step[2];
        }
        let pitch = bundles.next_multiple_of(S::F32_LANES);
        let column_floats = cut.column_floats();
        let mut line = 0;
        let mut bundle = 0;
        self.fetcher.spread_over((planes * rows * pitch).div_ceil(VECTORS * S::F32_LANES));
        for first in (0..planes * rows * pitch).step_by(VECTORS * S::F32_LANES) {
            self.fetcher.turn();
            let mut vectors = [self.inputs; VECTORS];
            for vector in &mut vectors {
                *vector = &vector[line_starts[line] + bundle..];
                bundle += S::F32_LANES;
                if bundle == pitch {
                    (line, bundle) = (line + 1, 0);
                }
            }
            let panels = weights.chunks(cut.panels.width * distances.count());
            for (column, panel) in (0..cut.columns).step_by(cut.panels.width).zip(panels) {
                let sums = &mut self.sums[column * column_floats + first..];
                let tile = Operands { vectors, distances, panel, sums, column_floats };
                match cut.panels.width.min(cut.columns - column) {
                    1 => tile.multiply::<S, 1>(simd),
                    2 => tile.multiply::<S, 2>(simd),
                    3 => tile.multiply::<S, 3>(simd),
                    4 => tile.multiply::<S, 4>(simd),
                    5 => tile.multiply::<S, 5>(simd),
                    _ => tile.multiply::<S, TILE_ROWS>(simd),
                }
            }
        }
    }
}

/// What one register tile reads.
struct Operands<'a, const VECTORS: usize> {
    vectors: [&'a [f32]; VECTORS],
    distances: &'a Distances,
    panel: &'a [f32],
    sums: &'a mut [f32],
    column_floats: usize,
}

impl<const VECTORS: usize> Operands<'_, VECTORS> {
    #[inline(always)]
    fn multiply<S: Simd, const COLUMNS: usize>(self, simd: S) {
        let mut tile = Tile::<S, COLUMNS, VECTORS>::zeros(simd);
        tile.add_along_lines(simd, self.vectors, self.distances, self.panel);
        tile.store(self.sums, self.column_floats);
    }
}
