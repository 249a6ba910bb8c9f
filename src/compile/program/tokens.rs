//! The operands of the products between a field's cells and a few tokens, as in Transolver and linear attention.

use std::ops::Range;

use super::Tensor;
use crate::domain::cells;

/// The cells that each partial sum of a token covers. It fixes the order of the sum.
pub const TOKEN_CHUNK_CELLS: usize = 256;

#[derive(Clone, Copy)]
pub struct TokenProduct {
    /// Each cell's weight for each head and token, and then the values of each head, on the cells or on the tokens.
    pub sources: [Tensor; 2],
    pub heads: usize,
}

impl TokenProduct {
    pub fn weights(&self) -> &Tensor {
        &self.sources[0]
    }

    pub fn values(&self) -> &Tensor {
        &self.sources[1]
    }

    pub fn tokens(&self) -> usize {
        self.weights().shape.channels / self.heads
    }

    /// The channels of a head's values.
    pub fn width(&self) -> usize {
        self.values().shape.channels / self.heads
    }

    pub fn chunks(&self) -> usize {
        cells(self.weights().shape.extent).div_ceil(TOKEN_CHUNK_CELLS)
    }

    pub fn cells_of(&self, chunk: usize) -> Range<usize> {
        chunk * TOKEN_CHUNK_CELLS..cells(self.weights().shape.extent).min((chunk + 1) * TOKEN_CHUNK_CELLS)
    }
}
