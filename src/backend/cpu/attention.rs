//! Attention with a running softmax, so that only the scores of 48 queries and 64 keys exist at a time.
//!
//! Queries are the vectors. The softmax then needs no sums across lanes, and keys and values are read where they lie.

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block};
use super::parallel_for;
use super::simd::Isa;
use super::tile::Tile;
use super::walk::{Cell, sample_of, tile_count};
use crate::compile::program::{Attention, FusedKernel};
use crate::domain::cells;
use crate::model::shape::MAX_HEAD_CHANNELS;

const KEYS: usize = 64;
/// The register tile.
const ROWS: usize = 4;
const VECTORS: usize = 3;

/// One value for each query of a block.
type Lanes = [f32; BLOCK_CELLS];

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, attention: &Attention) {
    let (tokens, channels) = (cells(fused.shape.extent), fused.shape.channels);
    let (query_blocks, channel_blocks) = (tokens.div_ceil(BLOCK_CELLS), channels.div_ceil(BLOCK_CHANNELS));
    let cost = 3 * BLOCK_CELLS * attention.keys() * channels.min(BLOCK_CHANNELS);
    parallel_for(tile_count(memory, fused.tiles) * channel_blocks * query_blocks, cost, &|item| {
        let (first, rest) = (item % query_blocks * BLOCK_CELLS, item / query_blocks);
        let (sample, channel_block) = (sample_of(memory, fused.tiles, rest / channel_blocks), rest % channel_blocks);
        isa.dispatch(Item {
            memory,
            fused,
            attention,
            width: channels / attention.heads,
            sample,
            first,
            channel_block,
        });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    attention: &'a Attention,
    /// The channels of a head.
    width: usize,
    sample: usize,
    /// The first query.
    first: usize,
    channel_block: usize,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut block = Block::new::<S>(self.channel_block, self.fused.shape.channels);
        block.count = BLOCK_CELLS.min(cells(self.fused.shape.extent) - self.first);
        for (cell, index) in block.cells.iter_mut().zip(self.first..) {
            *cell = Cell { sample: self.sample, index, at: [0; 3] };
        }
        // A head that straddles two blocks of channels is computed for each.
        let wanted = block.channels.clone();
        for start in (wanted.start / self.width * self.width..wanted.end).step_by(self.width) {
            let (sums, totals) = self.head(simd, start, block.count);
            for (query, (_, row)) in block.rows().enumerate() {
                for channel in start.max(wanted.start)..(start + self.width).min(wanted.end) {
                    row[channel - wanted.start] = sums[channel - start][query] / totals[query];
                }
            }
        }
        block.run(simd, self.memory, &self.fused.epilogue);
    }
}

impl Item<'_> {
    /// The weighted sums of the values, and the sums of the weights, of the head whose channels begin at `start`.
    #[inline(always)]
    fn head<S: Simd>(&self, simd: S, start: usize, count: usize) -> ([Lanes; MAX_HEAD_CHANNELS], Lanes) {
        let source = self.memory.view(self.attention.queries());
        let context = self.memory.view(self.attention.context());
        let tokens = self.attention.keys();
        let key_channel = self.attention.first_key_channel(self.fused.shape.channels) + start;
        let value_channel = key_channel + self.fused.shape.channels;
        let query_at = |cell: usize| &source.values.all()[source.offset(self.sample, cell, start)..];
        let context_at =
            |cell: usize, channel: usize| &context.values.all()[context.offset(self.sample, cell, channel)..];
        let (mut queries, scale) = ([[0.0; BLOCK_CELLS]; MAX_HEAD_CHANNELS], (self.width as f32).sqrt().recip());
        for query in 0..count {
            let lines = queries[..self.width].iter_mut();
            lines.zip(query_at(self.first + query)).for_each(|(line, value)| line[query] = value * scale);
        }
        let (mut sums, mut totals) = ([[0.0; BLOCK_CELLS]; MAX_HEAD_CHANNELS], [0.0; BLOCK_CELLS]);
        let mut greatest = [f32::MIN; BLOCK_CELLS];
        for first in (0..tokens).step_by(KEYS) {
            let (mut scores, keys) = ([[0.0; BLOCK_CELLS]; KEYS], KEYS.min(tokens - first));
            let key = |key: usize| context_at((first + key).min(tokens - 1), key_channel);
            add_product(simd, &mut scores[..keys.next_multiple_of(ROWS)], (key, 1), &queries[..self.width]);

            let mut kept = greatest;
            for line in &scores[..keys] {
                greatest
                    .iter_mut()
                    .zip(line)
                    .for_each(|(most, &score)| *most = if score > *most { score } else { *most });
            }
            weigh(&mut kept, &greatest);
            for line in sums[..self.width].iter_mut().chain([&mut totals]) {
                line.iter_mut().zip(&kept).for_each(|(sum, share)| *sum *= share);
            }
            for line in &mut scores[..keys] {
                weigh(line, &greatest);
                totals.iter_mut().zip(&*line).for_each(|(total, weight)| *total += weight);
            }
            let value = |channel: usize| context_at(first, value_channel + channel);
            add_product(simd, &mut sums[..self.width], (value, context.strides.cell), &scores[..keys]);
        }
        (sums, totals)
    }
}

/// sums[row] += Σ left(row)[k · stride] · right[k].
#[inline(always)]
fn add_product<'a, S: Simd>(
    simd: S,
    sums: &mut [Lanes],
    (left, stride): (impl Fn(usize) -> &'a [f32], usize),
    right: &[Lanes],
) {
    for (sums, row) in sums.chunks_mut(ROWS).zip((0..).step_by(ROWS)) {
        let rows = [left(row), left(row + 1), left(row + 2), left(row + 3)];
        for first in (0..BLOCK_CELLS).step_by(VECTORS * S::F32_LANES) {
            let sums = &mut sums.as_flattened_mut()[first..];
            let mut tile = Tile::<S, ROWS, VECTORS>::load(simd, sums, BLOCK_CELLS);
            tile.add_strided(simd, (rows, stride), right.len(), &right.as_flattened()[first..], BLOCK_CELLS);
            tile.store(sums, BLOCK_CELLS);
        }
    }
}

/// Replaces each score by the exponential of its distance below the greatest.
#[inline(always)]
fn weigh(scores: &mut Lanes, greatest: &Lanes) {
    for (score, greatest) in scores.iter_mut().zip(greatest) {
        *score = exp(*score - greatest);
    }
}

/// Computes eˣ for x ≤ 0, in a form that the compiler vectorises: 2ⁿ times Taylor's series for the rest.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest whole number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // The first part has few enough bits for its product with n to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    // Smaller weights make no difference, and their products would be subnormal, which is slow.
    let x = if x < -60.0 { -60.0 } else { x };
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let rest = x - (shifted - ROUNDER) * LN_2[0] - (shifted - ROUNDER) * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_exponential_is_within_a_few_roundings_and_keeps_nan() {
        for x in (0..=600_000).map(|step| step as f32 * -1e-4) {
            assert!((f64::from(super::exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "at {x}");
        }
        assert!(super::exp(f32::NAN).is_nan() && super::exp(f32::NEG_INFINITY) < 1e-26);
    }
}
