//! Attention with a running softmax, so that only the scores of 48 queries and 48 keys exist at a time.
//!
//! In the scores, queries are the vectors, so the softmax needs no sums across lanes. Keys are read where they lie. In
//! the weighted sums, the values' channels are the vectors. Values are copied side by side first, since the cells of a
//! window are not evenly spaced.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::elementary::softmax_weight;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block};
use super::product::{Term, begin, starts};
use super::simd::{Isa, update, vectors, vectors_mut};
use super::walk::{sample_of, tile_count};
use super::{parallel_for, runs_an_item};
use crate::compile::program::{Attention, FusedKernel};
use crate::domain::{cells, position_of};

/// One value for each query of a block.
type Lanes = [f32; BLOCK_CELLS];

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, attention: &Attention) {
    let channels = fused.shape.channels;
    let queries = attention.queries_in_window();
    let counts = [cells(attention.windows()), channels.div_ceil(BLOCK_CHANNELS), queries.div_ceil(BLOCK_CELLS)];
    let blocks = tile_count(memory, fused.tiles) * cells(counts);
    // The copies cost about as much as 32 more keys.
    let cost = 3 * queries.min(BLOCK_CELLS) * (attention.keys() + 32) * channels.min(BLOCK_CHANNELS);
    let each = runs_an_item(cost);
    parallel_for(blocks.div_ceil(each), cost * each, &|item| {
        isa.dispatch(Item { memory, fused, attention, counts, blocks: item * each..blocks.min((item + 1) * each) });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    attention: &'a Attention,
    /// A sample's windows, its blocks of channels, and a window's blocks of queries.
    counts: [usize; 3],
    blocks: Range<usize>,
}

/// Some channels of one head, for a block of queries.
struct Head {
    index: usize,
    /// All of the head's channels, and those that are wanted.
    channels: Range<usize>,
    wanted: Range<usize>,
    sample: usize,
    window: usize,
    first_query: usize,
}

/// The buffers that the heads of an item use in turn.
#[repr(C)]
struct Buffers {
    /// `[key][query]`.
    scores: Block,
    /// The weighted sums of the values, as `[query][channel]`.
    sums: Block,
    /// Up to a block of a head's channels, divided by the root of its width.
    queries: [Lanes; BLOCK_CHANNELS],
    values: [[f32; BLOCK_CHANNELS]; BLOCK_CELLS],
    /// Each query's greatest score so far, and the sum of its weights.
    greatest: Lanes,
    totals: Lanes,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { memory, fused, attention, counts, .. } = self;
        let width = fused.shape.channels / attention.heads;
        let mut block = Block::new::<S>(0, fused.shape.channels);
        let mut buffers = Buffers {
            scores: Block::new::<S>(0, 0),
            sums: Block::new::<S>(0, 0),
            queries: [[0.0; _]; _],
            values: [[0.0; _]; _],
            greatest: [0.0; _],
            totals: [0.0; _],
        };
        for number in self.blocks.clone() {
            let [window, channel_block, query_block] = position_of(number % cells(counts), counts);
            let sample = sample_of(memory, fused.tiles, number / cells(counts));
            let corner = attention.corner(window);
            let first_query = query_block * BLOCK_CELLS;
            let queries = first_query..attention.queries_in_window().min(first_query + BLOCK_CELLS);
            block.take_channels::<S>(channel_block, fused.shape.channels);
            begin(&mut block, queries.map(|query| (sample, corner + attention.offset(query))));
            // The weights of a head that straddles blocks of channels are computed for each.
            let Range { start, end } = block.channels.clone();
            for index in start / width..end.div_ceil(width) {
                let channels = index * width..(index + 1) * width;
                let wanted = start.max(channels.start)..end.min(channels.end);
                let places = wanted.start - start..wanted.end - start;
                self.attend(simd, &Head { index, channels, wanted, sample, window, first_query }, &block, &mut buffers);
                for (((_, row), (_, sums)), total) in block.rows().zip(buffers.sums.rows()).zip(buffers.totals) {
                    let share = total.recip();
                    update(&mut row[places.clone()], sums, |_, sum| sum * share);
                }
            }
            block.run(simd, memory, &fused.epilogue);
        }
    }
}

impl Item<'_> {
    /// Finds the weighted sums of the values for the queries of a `block`, and the sums of their weights.
    #[inline(always)]
    fn attend<S: Simd>(&self, simd: S, head: &Head, block: &Block, buffers: &mut Buffers) {
        let context = self.memory.view(self.attention.context());
        let all = context.values.all();
        let corner = self.attention.corner(head.window);
        let key_channel = self.attention.first_key_channel(self.fused.shape.channels);
        let value_channel = key_channel + self.fused.shape.channels + head.wanted.start;
        buffers.scores.width = block.count.next_multiple_of(S::F32_LANES);
        buffers.sums.width = head.wanted.len().next_multiple_of(S::F32_LANES);
        begin(&mut buffers.sums, (0..block.count).map(|query| (0, query)));
        buffers.greatest = [f32::MIN; _];
        buffers.totals = [0.0; _];
        for first_key in (0..self.attention.keys()).step_by(BLOCK_CELLS) {
            let keys = first_key..self.attention.keys().min(first_key + BLOCK_CELLS);
            begin(&mut buffers.scores, keys.clone().map(|key| (head.sample, corner + self.attention.offset(key))));
            let rows = starts(&buffers.scores, |key| context.offset(head.sample, buffers.scores.cells[key].index, 0));
            self.copy_bias(head, first_key, block.count, &mut buffers.scores);
            for start in head.channels.clone().step_by(BLOCK_CHANNELS) {
                let depth = BLOCK_CHANNELS.min(head.channels.end - start);
                if first_key == 0 || head.channels.len() > BLOCK_CHANNELS {
                    self.copy_queries(head, block, start, &mut buffers.queries[..depth]);
                }
                let left = &all[key_channel + start..];
                let right = buffers.queries.as_flattened();
                Term { left, starts: rows, stride: 1, depth, right, pitch: BLOCK_CELLS }
                    .add_to(simd, &mut buffers.scores);
            }
            buffers.advance_softmax(simd, first_key == 0);

            for (values, row) in buffers.values[..keys.len()].iter_mut().zip(rows) {
                update(&mut values[..head.wanted.len()], &all[row + value_channel..], |_, value| value);
            }
            let Buffers { scores, sums, values, .. } = buffers;
            Term {
                left: &scores.values,
                starts: starts(sums, |query| query),
                stride: scores.width,
                depth: keys.len(),
                right: values.as_flattened(),
                pitch: BLOCK_CHANNELS,
            }
            .add_to(simd, sums);
        }
    }

    /// Transposes the queries' channels from `start` on into `lines`.
    #[inline(always)]
    fn copy_queries(&self, head: &Head, block: &Block, start: usize, lines: &mut [Lanes]) {
        let source = self.memory.view(self.attention.queries());
        let scale = (head.channels.len() as f32).sqrt().recip();
        for (lane, query) in block.cells[..block.count].iter().enumerate() {
            let values = &source.values.all()[source.offset(head.sample, query.index, start)..];
            lines.iter_mut().zip(values).for_each(|(line, value)| line[lane] = value * scale);
        }
    }

    #[inline(always)]
    fn copy_bias(&self, head: &Head, first_key: usize, queries: usize, scores: &mut Block) {
        let Some(bias) = &self.attention.bias else { return };
        let tokens = self.attention.keys();
        let table = self.attention.kind(head.window) * self.attention.heads + head.index;
        let rows = bias.values()[(table * tokens + first_key) * tokens..].chunks(tokens);
        for ((_, line), row) in scores.rows().zip(rows) {
            update(&mut line[..queries], &row[head.first_query..], |_, bias| bias);
        }
    }
}

impl Buffers {
    /// Turns the scores of further keys into weights, and rescales what the earlier keys gave.
    #[inline(always)]
    fn advance_softmax<S: Simd>(&mut self, simd: S, is_first: bool) {
        let Block { values, count, width, .. } = &mut self.scores;
        let scores = vectors_mut::<S>(&mut values[..*count * *width]);
        let pitch = *width / S::F32_LANES;
        let mut shares: Lanes = [0.0; _];
        for column in 0..pitch {
            let earlier = vectors::<S>(&self.greatest)[column];
            // The maximum may pass over a NaN, which its weight then keeps.
            let mut greatest = earlier;
            for key in 0..*count {
                greatest = simd.max_f32s(greatest, scores[key * pitch + column]);
            }
            let share = softmax_weight(simd, earlier, greatest);
            let mut total = simd.mul_f32s(share, vectors::<S>(&self.totals)[column]);
            for key in 0..*count {
                let score = &mut scores[key * pitch + column];
                *score = softmax_weight(simd, *score, greatest);
                total = simd.add_f32s(total, *score);
            }
            vectors_mut::<S>(&mut self.greatest)[column] = greatest;
            vectors_mut::<S>(&mut self.totals)[column] = total;
            vectors_mut::<S>(&mut shares)[column] = share;
        }
        if is_first {
            return;
        }
        for ((_, sums), share) in self.sums.rows().zip(shares) {
            for sum in vectors_mut::<S>(sums) {
                *sum = simd.mul_f32s(*sum, simd.splat_f32s(share));
            }
        }
    }
}
