//! The norms over a cell's channels: LayerNorm, RMSNorm and softmax.

use pulp::{Scalar, Simd};

use super::arena::Memory;
use super::elementary::softmax_weight;
use super::epilogue::{BLOCK_CELLS, Block};
use crate::compile::program::{CellNorm, CellNormKind};

/// The statistics of one group of a block's cells, which the next block of channels may share.
pub struct Statistics {
    group: Option<usize>,
    /// For each cell, the mean or the greatest value, and the factor of the results.
    cells: [[f32; 2]; BLOCK_CELLS],
}

impl Statistics {
    pub const UNKNOWN: Self = Self { group: None, cells: [[0.0; 2]; _] };
}

#[inline(always)]
pub fn apply<S: Simd>(simd: S, memory: &Memory<'_>, norm: &CellNorm, known: &mut Statistics, block: &mut Block) {
    let view = memory.view(&norm.source);
    let wanted = block.channels.clone();
    for group in wanted.start / norm.width..wanted.end.div_ceil(norm.width) {
        let first = group * norm.width;
        if known.group.replace(group) != Some(group) {
            for (cell, found) in block.cells[..block.count].iter().zip(&mut known.cells) {
                let values = view.values.read(view.offset(cell.sample, cell.index, first), norm.width);
                *found = statistics_of(simd, norm.kind, values);
            }
        }
        let own = wanted.start.max(first)..wanted.end.min(first + norm.width);
        for ((cell, row), &found) in block.rows().zip(&known.cells) {
            let values = view.values.read(view.offset(cell.sample, cell.index, own.start), own.len());
            let (values, last_values) = S::as_simd_f32s(values);
            let (outputs, last_outputs) = S::as_mut_simd_f32s(&mut row[own.start - wanted.start..][..own.len()]);
            normalise(simd, norm.kind, found, values, outputs);
            normalise(Scalar, norm.kind, found, last_values, last_outputs);
        }
    }
}

#[inline(always)]
fn normalise<S: Simd>(simd: S, kind: CellNormKind, found: [f32; 2], values: &[S::f32s], outputs: &mut [S::f32s]) {
    let centre = simd.splat_f32s(found[0]);
    let gain = simd.splat_f32s(found[1]);
    for (output, &value) in outputs.iter_mut().zip(values) {
        let unscaled = match kind {
            CellNormKind::Size { .. } => simd.sub_f32s(value, centre),
            CellNormKind::Softmax => softmax_weight(simd, value, centre),
        };
        *output = simd.mul_f32s(unscaled, gain);
    }
}

#[inline(always)]
fn statistics_of<S: Simd>(simd: S, kind: CellNormKind, values: &[f32]) -> [f32; 2] {
    let (whole, rest) = S::as_simd_f32s(values);
    match kind {
        CellNormKind::Size { centred, epsilon, floor } => {
            let count = values.len() as f32;
            let mean = if centred { (sum(simd, whole) + sum(Scalar, rest)) / count } else { 0.0 };
            let squares = squares_about(simd, whole, mean) + squares_about(Scalar, rest, mean);
            let size = (squares / count + epsilon as f32).sqrt();
            [mean, if size < floor as f32 { floor as f32 } else { size }.recip()]
        }
        CellNormKind::Softmax => {
            let greatest = greatest_of(simd, whole).max(greatest_of(Scalar, rest));
            [greatest, (total_weight(simd, whole, greatest) + total_weight(Scalar, rest, greatest)).recip()]
        }
    }
}

#[inline(always)]
fn sum<S: Simd>(simd: S, values: &[S::f32s]) -> f32 {
    let mut sums = simd.splat_f32s(0.0);
    for &value in values {
        sums = simd.add_f32s(sums, value);
    }
    simd.reduce_sum_f32s(sums)
}

#[inline(always)]
fn squares_about<S: Simd>(simd: S, values: &[S::f32s], centre: f32) -> f32 {
    let mut squares = simd.splat_f32s(0.0);
    for &value in values {
        let distance = simd.sub_f32s(value, simd.splat_f32s(centre));
        squares = simd.mul_add_e_f32s(distance, distance, squares);
    }
    simd.reduce_sum_f32s(squares)
}

/// It may pass over a NaN, which the sum of the weights then meets.
#[inline(always)]
fn greatest_of<S: Simd>(simd: S, values: &[S::f32s]) -> f32 {
    let mut greatest = simd.splat_f32s(f32::MIN);
    for &value in values {
        greatest = simd.max_f32s(greatest, value);
    }
    simd.reduce_max_f32s(greatest)
}

#[inline(always)]
fn total_weight<S: Simd>(simd: S, values: &[S::f32s], greatest: f32) -> f32 {
    let mut totals = simd.splat_f32s(0.0);
    for &value in values {
        totals = simd.add_f32s(totals, softmax_weight(simd, value, simd.splat_f32s(greatest)));
    }
    simd.reduce_sum_f32s(totals)
}
