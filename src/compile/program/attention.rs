//! The operands of attention.

use super::Tensor;
use crate::domain::cells;

/// Self-attention is the case in which one tensor holds the queries and the context.
#[derive(Clone)]
pub struct Attention {
    /// One or two channels-last tensors. The first begins with the queries, and the last ends with the keys and then
    /// the values.
    pub sources: Vec<Tensor>,
    pub heads: usize,
}

impl Attention {
    pub fn queries(&self) -> &Tensor {
        &self.sources[0]
    }

    /// The tensor that holds the keys and the values.
    pub fn context(&self) -> &Tensor {
        &self.sources[self.sources.len() - 1]
    }

    /// How many keys each query meets.
    pub fn keys(&self) -> usize {
        cells(self.context().shape.extent)
    }

    /// The context's channel at which the keys begin, if the result has this many `channels`.
    pub fn first_key_channel(&self, channels: usize) -> usize {
        self.context().shape.channels - 2 * channels
    }
}
