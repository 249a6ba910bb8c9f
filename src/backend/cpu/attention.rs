//! Attention with a running softmax, so that only the scores of 48 queries and 64 keys exist at a time.
//!
//! Queries are the vectors, so the softmax needs no sums across lanes. Keys are read where they lie. Values are copied
//! side by side first, since the cells of a window are not evenly spaced.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block};
use super::parallel_for;
use super::simd::Isa;
use super::tile::Tile;
use super::walk::{Cell, sample_of, tile_count};
use crate::compile::program::{Attention, FusedKernel};
use crate::domain::{cells, position_of};

const KEYS: usize = 64;
/// The register tile.
const ROWS: usize = 4;
const VECTORS: usize = 3;

/// One value for each query of a block.
type Lanes = [f32; BLOCK_CELLS];

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, attention: &Attention) {
    let channels = fused.shape.channels;
    let windows = cells(attention.windows());
    let query_blocks = attention.queries_in_window().div_ceil(BLOCK_CELLS);
    let counts = [windows, channels.div_ceil(BLOCK_CHANNELS), query_blocks];
    let cost = 3 * BLOCK_CELLS * attention.keys() * channels.min(BLOCK_CHANNELS);
    parallel_for(tile_count(memory, fused.tiles) * cells(counts), cost, &|item| {
        let [window, channel_block, query_block] = position_of(item % cells(counts), counts);
        isa.dispatch(Item {
            memory,
            fused,
            attention,
            width: channels / attention.heads,
            sample: sample_of(memory, fused.tiles, item / cells(counts)),
            window,
            first_query: query_block * BLOCK_CELLS,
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
    window: usize,
    first_query: usize,
    channel_block: usize,
}

/// The buffers that the heads of an item use in turn.
#[repr(align(64))]
struct Buffers {
    /// Up to a block of a head's channels, divided by the root of its width.
    queries: [Lanes; BLOCK_CHANNELS],
    scores: [Lanes; KEYS],
    values: [[f32; BLOCK_CHANNELS]; KEYS],
    /// The weighted sums of the values.
    sums: [Lanes; BLOCK_CHANNELS],
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut block = Block::new::<S>(self.channel_block, self.fused.shape.channels);
        block.count = BLOCK_CELLS.min(self.attention.queries_in_window() - self.first_query);
        let corner = self.attention.corner(self.window);
        for (cell, query) in block.cells[..block.count].iter_mut().zip(self.first_query..) {
            *cell = Cell { sample: self.sample, index: corner + self.attention.offset(query), at: [0; 3] };
        }
        let mut buffers =
            Buffers { queries: [[0.0; _]; _], scores: [[0.0; _]; _], values: [[0.0; _]; _], sums: [[0.0; _]; _] };
        // The weights of a head that straddles blocks of channels are computed for each.
        let wanted = block.channels.clone();
        for head in wanted.start / self.width..wanted.end.div_ceil(self.width) {
            let own = wanted.start.max(head * self.width)..wanted.end.min((head + 1) * self.width);
            let totals = self.attend(simd, head, own.clone(), &block.cells[..block.count], &mut buffers);
            for (query, (_, row)) in block.rows().enumerate() {
                let share = totals[query].recip();
                let outputs = row[own.start - wanted.start..own.end - wanted.start].iter_mut();
                outputs.zip(&buffers.sums).for_each(|(output, sums)| *output = sums[query] * share);
            }
        }
        block.run(simd, self.memory, &self.fused.epilogue);
    }
}

impl Item<'_> {
    /// Sums the weighted values of some of a head's `channels`, and returns the sums of the weights.
    #[inline(always)]
    fn attend<S: Simd>(
        &self,
        simd: S,
        head: usize,
        channels: Range<usize>,
        queries: &[Cell],
        buffers: &mut Buffers,
    ) -> Lanes {
        let context = self.memory.view(self.attention.context());
        let corner = self.attention.corner(self.window);
        let key_channel = self.attention.first_key_channel(self.fused.shape.channels);
        let value_channel = key_channel + self.fused.shape.channels + channels.start;
        let sums = &mut buffers.sums[..channels.len()];
        sums.fill([0.0; _]);
        let mut totals = [0.0; BLOCK_CELLS];
        let mut greatest = [f32::MIN; BLOCK_CELLS];
        for first_key in (0..self.attention.keys()).step_by(KEYS) {
            let keys = KEYS.min(self.attention.keys() - first_key);
            // The rows that only fill a register tile repeat the first key.
            let mut rows = [context.offset(self.sample, corner, 0); KEYS];
            for (row, key) in rows[..keys].iter_mut().zip(first_key..) {
                *row = context.offset(self.sample, corner + self.attention.offset(key), 0);
            }
            let read = |key: usize, channel: usize| &context.values.all()[rows[key] + channel..];

            let scores = &mut buffers.scores[..keys.next_multiple_of(ROWS)];
            scores.fill([0.0; _]);
            self.copy_bias(head, first_key, queries.len(), &mut scores[..keys]);
            for start in (head * self.width..(head + 1) * self.width).step_by(BLOCK_CHANNELS) {
                let lines = &mut buffers.queries[..BLOCK_CHANNELS.min((head + 1) * self.width - start)];
                if first_key == 0 || self.width > BLOCK_CHANNELS {
                    self.copy_queries(queries, start, lines);
                }
                add_product(simd, scores, (|key| read(key, key_channel + start), 1), lines);
            }
            let weights = &mut scores[..keys];
            advance_softmax(weights, &mut greatest, &mut totals, sums);

            for (key, row) in buffers.values[..keys].iter_mut().enumerate() {
                row[..channels.len()].copy_from_slice(&read(key, value_channel)[..channels.len()]);
            }
            let values = buffers.values.as_flattened();
            add_product(simd, sums, (|channel| &values[channel..], BLOCK_CHANNELS), weights);
        }
        totals
    }

    /// Transposes the queries' channels from `start` on into `lines`.
    #[inline(always)]
    fn copy_queries(&self, queries: &[Cell], start: usize, lines: &mut [Lanes]) {
        let source = self.memory.view(self.attention.queries());
        let scale = (self.width as f32).sqrt().recip();
        for (lane, query) in queries.iter().enumerate() {
            let values = &source.values.all()[source.offset(self.sample, query.index, start)..];
            lines.iter_mut().zip(values).for_each(|(line, value)| line[lane] = value * scale);
        }
    }

    #[inline(always)]
    fn copy_bias(&self, head: usize, first_key: usize, queries: usize, scores: &mut [Lanes]) {
        let Some(bias) = &self.attention.bias else { return };
        let tokens = self.attention.keys();
        let table = self.attention.kind(self.window) * self.attention.heads + head;
        let rows = bias.values()[(table * tokens + first_key) * tokens..].chunks(tokens);
        for (line, row) in scores.iter_mut().zip(rows) {
            line[..queries].copy_from_slice(&row[self.first_query..][..queries]);
        }
    }
}

/// Turns the scores of further keys into weights, and rescales what the earlier keys gave to `totals` and `sums`.
#[inline(always)]
fn advance_softmax(scores: &mut [Lanes], greatest: &mut Lanes, totals: &mut Lanes, sums: &mut [Lanes]) {
    let mut kept = *greatest;
    for line in &*scores {
        greatest.iter_mut().zip(line).for_each(|(most, &score)| *most = if score > *most { score } else { *most });
    }
    weigh(&mut kept, greatest);
    for line in sums.iter_mut().chain([&mut *totals]) {
        line.iter_mut().zip(&kept).for_each(|(sum, share)| *sum *= share);
    }
    for line in scores {
        weigh(line, greatest);
        totals.iter_mut().zip(&*line).for_each(|(total, weight)| *total += weight);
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
