//! The inner loop of every product: a tile of sums in registers, times rows of weights.
//!
//! The tile is 6 rows by 4 vectors, or by 2 with AVX2's sixteen registers. Each round loads one row of weights and
//! broadcasts six inputs for 24 or 12 multiply-adds, which leaves the FMA units as the limit.

use std::sync::atomic::{Ordering, compiler_fence};

use pulp::Simd;

use super::pages::LINE;
use super::simd::{prefetch, vectors, vectors_mut};

pub const TILE_ROWS: usize = 6;

/// Where a row's inputs lie, in floats from its start.
pub struct Distances {
    all: Vec<u32>,
    greatest: usize,
}

impl Distances {
    pub fn new(all: Vec<u32>) -> Self {
        Self { greatest: all.iter().max().map_or(0, |&greatest| greatest as usize), all }
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }
}

pub struct Tile<S: Simd, const ROWS: usize, const VECTORS: usize>([[S::f32s; VECTORS]; ROWS]);

impl<S: Simd, const ROWS: usize, const VECTORS: usize> Tile<S, ROWS, VECTORS> {
    #[inline(always)]
    pub fn zeros(simd: S) -> Self {
        Self([[simd.splat_f32s(0.0); VECTORS]; ROWS])
    }

    /// Adds one of the `biases` to each row.
    #[inline(always)]
    pub fn add_biases(&mut self, simd: S, biases: &[f32]) {
        for (row, &bias) in self.0.iter_mut().zip(&biases[..ROWS]) {
            for sum in row {
                *sum = simd.add_f32s(*sum, simd.splat_f32s(bias));
            }
        }
    }

    /// Loads rows that are `pitch` floats apart.
    #[inline(always)]
    pub fn load(simd: S, sums: &[f32], pitch: usize) -> Self {
        let mut tile = Self::zeros(simd);
        for (index, row) in tile.0.iter_mut().enumerate() {
            row.copy_from_slice(vectors::<S>(&sums[index * pitch..][..VECTORS * S::F32_LANES]));
        }
        tile
    }

    #[inline(always)]
    pub fn store(self, sums: &mut [f32], pitch: usize) {
        for (index, row) in self.0.iter().enumerate() {
            vectors_mut::<S>(&mut sums[index * pitch..][..VECTORS * S::F32_LANES]).copy_from_slice(row);
        }
    }

    /// Adds `depth` inputs of each row, which are `stride` floats apart, times rows of weights that are `pitch` apart.
    #[inline(always)]
    pub fn add_strided(
        &mut self,
        simd: S,
        (inputs, stride): ([&[f32]; ROWS], usize),
        depth: usize,
        weights: &[f32],
        pitch: usize,
    ) {
        assert!(depth > 0 && weights.len() >= (depth - 1) * pitch + VECTORS * S::F32_LANES);
        for row in inputs {
            assert!(row.len() > (depth - 1) * stride);
        }
        for input in 0..depth {
            // SAFETY: the last row of weights is within them.
            let weights: [S::f32s; VECTORS] =
                unsafe { weights.as_ptr().add(input * pitch).cast::<[_; VECTORS]>().read_unaligned() };
            for (sums, row) in self.0.iter_mut().zip(inputs) {
                // SAFETY: the last input of each row is within it.
                accumulate(simd, sums, || unsafe { *row.get_unchecked(input * stride) }, weights);
            }
        }
    }

    /// Adds each row's inputs at these `distances` times a row of `weights` for each.
    #[inline(always)]
    pub fn add_scattered(&mut self, simd: S, inputs: [&[f32]; ROWS], distances: &Distances, weights: &[f32]) {
        let weights = vectors::<S>(weights).as_chunks::<VECTORS>().0;
        for row in inputs {
            assert!(row.len() > distances.greatest);
        }
        for (&distance, &weights) in distances.all.iter().zip(weights) {
            for (sums, row) in self.0.iter_mut().zip(inputs) {
                // SAFETY: every row reaches past the greatest distance.
                accumulate(simd, sums, || unsafe { *row.get_unchecked(distance as usize) }, weights);
            }
        }
    }

    /// Adds each row's vectors at these `distances` times a row of `weights` for each, lane by lane.
    #[inline(always)]
    pub fn add_lane_by_lane(&mut self, simd: S, inputs: [&[f32]; ROWS], distances: &Distances, weights: &[f32]) {
        let weights = vectors::<S>(weights).as_chunks::<VECTORS>().0;
        for row in inputs {
            assert!(row.len() >= distances.greatest + VECTORS * S::F32_LANES);
        }
        for (&distance, &weights) in distances.all.iter().zip(weights) {
            for (sums, row) in self.0.iter_mut().zip(inputs) {
                let values = row.as_ptr().wrapping_add(distance as usize).cast::<S::f32s>();
                for (index, (sum, weight)) in sums.iter_mut().zip(weights).enumerate() {
                    // SAFETY: every row reaches these vectors past the greatest distance.
                    *sum = simd.mul_add_e_f32s(unsafe { values.add(index).read_unaligned() }, weight, *sum);
                }
            }
        }
    }

    /// Adds, for each of the `distances`, a weight for each row times the vectors of `inputs` from that distance on.
    #[inline(always)]
    pub fn add_along_lines(&mut self, simd: S, inputs: &[f32], distances: &Distances, weights: &[f32]) {
        assert!(inputs.len() >= distances.greatest + VECTORS * S::F32_LANES);
        for (&distance, weights) in distances.all.iter().zip(weights.as_chunks::<ROWS>().0) {
            // SAFETY: the inputs reach these vectors past the greatest distance.
            let values =
                unsafe { inputs.as_ptr().add(distance as usize).cast::<[S::f32s; VECTORS]>().read_unaligned() };
            for (sums, weight) in self.0.iter_mut().zip(weights) {
                accumulate(simd, sums, || *weight, values);
            }
        }
    }

    /// Adds each row's first inputs times a row of `weights` for each. With `ahead`, it also prefetches half as many
    /// weights from there on.
    #[inline(always)]
    pub fn add(&mut self, simd: S, inputs: [&[f32]; ROWS], weights: &[f32], ahead: Option<*const f32>) {
        let weights = vectors::<S>(weights).as_chunks::<VECTORS>().0;
        for row in inputs {
            assert!(row.len() >= weights.len());
        }
        for (input, &weights) in weights.iter().enumerate() {
            if let Some(ahead) = ahead {
                for line in (0..VECTORS * S::F32_LANES / 2).step_by(LINE) {
                    prefetch(ahead.wrapping_add(input * VECTORS * S::F32_LANES / 2 + line));
                }
            }
            for (sums, row) in self.0.iter_mut().zip(inputs) {
                // SAFETY: no row is shorter than the weights.
                accumulate(simd, sums, || unsafe { *row.get_unchecked(input) }, weights);
            }
        }
    }
}

#[inline(always)]
fn accumulate<S: Simd, const N: usize>(
    simd: S,
    sums: &mut [S::f32s; N],
    input: impl Fn() -> f32,
    weights: [S::f32s; N],
) {
    // Left to itself the compiler makes all six broadcasts first, and spills sums to find room for them.
    compiler_fence(Ordering::SeqCst);
    let value = simd.splat_f32s(input());
    for (sum, weight) in sums.iter_mut().zip(weights) {
        *sum = simd.mul_add_e_f32s(value, weight, *sum);
    }
}
