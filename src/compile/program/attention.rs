//! The operands of attention.

use std::sync::Arc;

use super::Tensor;
use crate::domain::{AXES, Array, Extent, cells, index_of, position_of};

/// Self-attention is the case in which one tensor holds the queries and the context.
#[derive(Clone)]
pub struct Attention {
    /// One or two channels-last tensors. The first begins with the queries, and the last ends with the keys and then
    /// the values.
    pub sources: Vec<Tensor>,
    pub heads: usize,
    /// The extent of the windows that tile the context. If there are several, the queries lie on the same cells.
    pub window: Extent,
    /// See [`crate::model::graph::Attention::bias`].
    pub bias: Option<Arc<Array>>,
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
        cells(self.window)
    }

    /// The number of windows along each axis.
    pub fn windows(&self) -> Extent {
        AXES.map(|axis| self.context().shape.extent[axis] / self.window[axis])
    }

    /// How many queries each window has.
    pub fn queries_in_window(&self) -> usize {
        cells(self.queries().shape.extent) / cells(self.windows())
    }

    /// The index of a window's first cell.
    pub fn corner(&self, window: usize) -> usize {
        let place = position_of(window, self.windows());
        index_of(AXES.map(|axis| place[axis] * self.window[axis]), self.context().shape.extent)
    }

    /// How far the index of a query's cell, or a key's, lies past that of its window's corner.
    #[inline]
    pub fn offset(&self, token: usize) -> usize {
        let extent = self.context().shape.extent;
        if self.window == extent { token } else { index_of(position_of(token, self.window), extent) }
    }

    /// Which of the bias's tables serves a window. The last axis gives the lowest bit.
    pub fn kind(&self, window: usize) -> usize {
        let counts = self.windows();
        let place = position_of(window, counts);
        let last_on = index_of(AXES.map(|axis| usize::from(place[axis] + 1 == counts[axis])), [2; 3]);
        // The axes that a model lacks come first, so the remainder drops their bits.
        last_on % self.bias.as_ref().map_or(1, |bias| bias.shape()[0])
    }

    /// The context's channel at which the keys begin, if the result has this many `channels`.
    pub fn first_key_channel(&self, channels: usize) -> usize {
        self.context().shape.channels - 2 * channels
    }
}
