//! The norms over a cell's channels: LayerNorm, RMSNorm and softmax.

use pulp::Simd;

use super::arena::Memory;
use super::elementary::exp;
use super::epilogue::{BLOCK_CHANNELS, Block};
use crate::compile::program::{CellNorm, CellNormKind};

/// A group that straddles blocks of channels has its statistics found for each.
#[inline(always)]
pub fn apply<S: Simd>(simd: S, memory: &Memory<'_>, norm: &CellNorm, block: &mut Block) {
    let view = memory.view(&norm.source);
    let wanted = block.channels.clone();
    for group in wanted.start / norm.width..wanted.end.div_ceil(norm.width) {
        let first = group * norm.width;
        let own = wanted.start.max(first)..wanted.end.min(first + norm.width);
        for (cell, row) in block.rows() {
            let values = view.values.read(view.offset(cell.sample, cell.index, first), norm.width);
            let outputs = row[own.start - wanted.start..own.end - wanted.start].iter_mut();
            let pairs = outputs.zip(&values[own.start - first..]);
            match norm.kind {
                CellNormKind::Size { centred, epsilon, floor } => {
                    let mean = if centred { moments_about(simd, values, 0.0)[0] } else { 0.0 };
                    let size = (moments_about(simd, values, mean)[1] + epsilon as f32).sqrt();
                    let gain = if size < floor as f32 { floor as f32 } else { size }.recip();
                    pairs.for_each(|(output, value)| *output = (value - mean) * gain);
                }
                CellNormKind::Softmax => {
                    let greatest = greatest_of(simd, values);
                    let gain = total_weight(simd, values, greatest).recip();
                    pairs.for_each(|(output, value)| *output = weight(*value, greatest) * gain);
                }
            }
        }
    }
}

/// The mean distance from `centre`, and the mean of its square.
#[inline(always)]
fn moments_about<S: Simd>(simd: S, values: &[f32], centre: f32) -> [f32; 2] {
    let (whole, rest) = S::as_simd_f32s(values);
    let mut sums = simd.splat_f32s(0.0);
    let mut squares = simd.splat_f32s(0.0);
    for &value in whole {
        let distance = simd.sub_f32s(value, simd.splat_f32s(centre));
        sums = simd.add_f32s(sums, distance);
        squares = simd.mul_add_e_f32s(distance, distance, squares);
    }
    let mut sum = simd.reduce_sum_f32s(sums);
    let mut square = simd.reduce_sum_f32s(squares);
    for value in rest {
        sum += value - centre;
        square += (value - centre) * (value - centre);
    }
    [sum / values.len() as f32, square / values.len() as f32]
}

/// It may pass over a NaN, which the sum of the weights then meets.
#[inline(always)]
fn greatest_of<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (whole, rest) = S::as_simd_f32s(values);
    let mut greatest = simd.splat_f32s(f32::MIN);
    for &value in whole {
        greatest = simd.max_f32s(greatest, value);
    }
    rest.iter().copied().fold(simd.reduce_max_f32s(greatest), f32::max)
}

#[inline(always)]
fn weight(value: f32, greatest: f32) -> f32 {
    // Smaller weights make no difference, and their products would be subnormal, which is slow.
    const LEAST: f32 = -60.0;
    let distance = value - greatest;
    exp(if distance < LEAST { LEAST } else { distance })
}

#[inline(always)]
fn total_weight<S: Simd>(simd: S, values: &[f32], greatest: f32) -> f32 {
    let mut weights = [0.0; BLOCK_CHANNELS];
    let mut total = 0.0;
    for run in values.chunks(BLOCK_CHANNELS) {
        weights.iter_mut().zip(run).for_each(|(slot, &value)| *slot = weight(value, greatest));
        total += moments_about(simd, &weights[..run.len()], 0.0)[0] * run.len() as f32;
    }
    total
}
