//! The product of a chain's layer: vectors of inputs, times weights that are broadcast.

use std::ops::Range;

use pulp::Simd;

use crate::backend::cpu::fetch::Fetcher;
use crate::backend::cpu::share_of;
use crate::backend::cpu::simd::tile_vectors;
use crate::backend::cpu::tile::{Distances, TILE_ROWS, Tile};

/// A product's columns, in panels that each fill a register tile as well as they can.
pub struct Panels {
    columns: Vec<Range<usize>>,
    /// One for each column. They come last in a sum, as in the other kernels, so that the bits are the same.
    biases: Vec<f32>,
}

impl Panels {
    pub fn new(biases: Vec<f32>) -> Self {
        let count = biases.len().div_ceil(TILE_ROWS);
        Self { columns: (0..count).map(|panel| share_of(biases.len(), panel, count)).collect(), biases }
    }

    pub fn count(&self) -> usize {
        self.columns.len()
    }

    /// Where a weight lies in a matrix of `depth` rows, which is `[panel][row][column in the panel]`.
    pub fn position(&self, depth: usize, row: usize, column: usize) -> usize {
        let panel = &self.columns[self.columns.partition_point(|panel| panel.end <= column)];
        panel.start * depth + row * panel.len() + column - panel.start
    }

    /// Multiplies a whole register tile of `length` bundles if there is one, and else one vector. Returns how many that
    /// is. The sums of the columns are `pitch` floats apart.
    #[inline(always)]
    pub fn multiply_most<S: Simd>(
        &self,
        simd: S,
        length: usize,
        inputs: &Inputs<'_>,
        weights: &[f32],
        (sums, pitch): (&mut [f32], usize),
        fetcher: &mut Fetcher,
    ) -> usize {
        if length < tile_vectors::<S>() * S::F32_LANES {
            self.multiply::<S, 1>(simd, inputs, weights, sums, pitch, fetcher)
        } else if const { tile_vectors::<S>() == 2 } {
            self.multiply::<S, 2>(simd, inputs, weights, sums, pitch, fetcher)
        } else {
            self.multiply::<S, 4>(simd, inputs, weights, sums, pitch, fetcher)
        }
    }

    /// The weights have a row for each distance from each start.
    #[inline(always)]
    fn multiply<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        inputs: &Inputs<'_>,
        weights: &[f32],
        sums: &mut [f32],
        pitch: usize,
        fetcher: &mut Fetcher,
    ) -> usize {
        let depth = inputs.starts.len() * inputs.distances.count();
        for panel in &self.columns {
            fetcher.turn();
            let weights = &weights[panel.start * depth..];
            let biases = &self.biases[panel.clone()];
            let sums = &mut sums[panel.start * pitch..];
            match panel.len() {
                1 => inputs.times::<S, 1, VECTORS>(simd, weights, biases).store(sums, pitch),
                2 => inputs.times::<S, 2, VECTORS>(simd, weights, biases).store(sums, pitch),
                3 => inputs.times::<S, 3, VECTORS>(simd, weights, biases).store(sums, pitch),
                4 => inputs.times::<S, 4, VECTORS>(simd, weights, biases).store(sums, pitch),
                5 => inputs.times::<S, 5, VECTORS>(simd, weights, biases).store(sums, pitch),
                _ => inputs.times::<S, TILE_ROWS, VECTORS>(simd, weights, biases).store(sums, pitch),
            }
        }
        VECTORS * S::F32_LANES
    }
}

/// Consecutive vectors, at each of some distances from each of some starts.
pub struct Inputs<'a> {
    pub floats: &'a [f32],
    pub starts: &'a [usize],
    pub distances: &'a Distances,
}

impl Inputs<'_> {
    #[inline(always)]
    fn times<S: Simd, const COLUMNS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        mut weights: &[f32],
        biases: &[f32],
    ) -> Tile<S, COLUMNS, VECTORS> {
        let mut tile = Tile::zeros(simd);
        for &start in self.starts {
            let own;
            (own, weights) = weights.split_at(COLUMNS * self.distances.count());
            tile.add_along_lines(simd, &self.floats[start..], self.distances, own);
        }
        tile.add_biases(simd, biases);
        tile
    }
}
