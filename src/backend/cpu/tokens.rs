//! The products between cells and tokens.
//!
//! The values' channels are the vectors. A block is up to 48 tokens of one chunk of cells, or else 48 cells, and it
//! takes its heads in turn.

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block};
use super::parallel_for;
use super::product::{Term, begin, starts};
use super::simd::Isa;
use super::walk::{sample_of, tile_count};
use crate::compile::program::{FusedKernel, MainOp, TOKEN_CHUNK_CELLS, TokenProduct};
use crate::domain::{cells, position_of};

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, product: &TokenProduct) {
    let into_tokens = matches!(fused.main_op, MainOp::ToTokens(_));
    let chunks = if into_tokens { product.chunks() } else { 1 };
    let depth = if into_tokens { TOKEN_CHUNK_CELLS } else { product.tokens() };
    let rows = cells(fused.shape.extent) / chunks;
    let counts = [chunks, rows.div_ceil(BLOCK_CELLS), fused.shape.channels.div_ceil(BLOCK_CHANNELS)];
    parallel_for(tile_count(memory, fused.tiles) * cells(counts), BLOCK_CELLS * depth * BLOCK_CHANNELS, &|item| {
        let [chunk, row_block, channel_block] = position_of(item % cells(counts), counts);
        isa.dispatch(Item {
            memory,
            fused,
            product,
            sample: sample_of(memory, fused.tiles, item / cells(counts)),
            chunk: into_tokens.then_some(chunk),
            rows: row_block * BLOCK_CELLS..rows.min((row_block + 1) * BLOCK_CELLS),
            channel_block,
        });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    product: &'a TokenProduct,
    sample: usize,
    /// With a chunk to sum over, the rows are tokens. Otherwise they are cells.
    chunk: Option<usize>,
    rows: std::ops::Range<usize>,
    channel_block: usize,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let width = self.product.width();
        let first_cell = self.chunk.unwrap_or(0) * self.product.tokens();
        let cells = || self.rows.clone().map(|row| (self.sample, first_cell + row));
        let mut block = Block::new::<S>(self.channel_block, self.fused.shape.channels);
        let mut sums = Block::new::<S>(self.channel_block, self.fused.shape.channels);
        begin(&mut block, cells());
        let wanted = block.channels.clone();
        for head in wanted.start / width..wanted.end.div_ceil(width) {
            let own = wanted.start.max(head * width)..wanted.end.min((head + 1) * width);
            // Whole vectors are computed, of which some lanes may belong to other heads.
            let first = own.start / S::F32_LANES * S::F32_LANES;
            sums.width = (own.end - first).next_multiple_of(S::F32_LANES);
            begin(&mut sums, cells());
            self.term(head, first, &sums).add_to(simd, &mut sums);
            for ((_, row), (_, sums)) in block.rows().zip(sums.rows()) {
                let outputs = &mut row[own.start - wanted.start..own.end - wanted.start];
                outputs.copy_from_slice(&sums[own.start - first..own.end - first]);
            }
        }
        block.run(simd, self.memory, &self.fused.epilogue);
    }
}

impl<'a> Item<'a> {
    /// A head's weights, times the values from `channel` on.
    #[inline(always)]
    fn term(&self, head: usize, channel: usize, block: &Block) -> Term<'a> {
        let weights = self.memory.view(self.product.weights());
        let values = self.memory.view(self.product.values());
        let tokens = self.product.tokens();
        let summed = self.chunk.map_or(0..tokens, |chunk| self.product.cells_of(chunk));
        let start = |row: usize| match self.chunk {
            Some(_) => weights.offset(self.sample, summed.start, head * tokens + self.rows.start + row),
            None => weights.offset(self.sample, self.rows.start + row, head * tokens),
        };
        Term {
            left: weights.values.all(),
            starts: starts(block, start),
            stride: if self.chunk.is_some() { weights.strides.cell } else { 1 },
            depth: summed.len(),
            right: &values.values.all()[values.offset(self.sample, summed.start, channel)..],
            pitch: values.strides.cell,
        }
    }
}
