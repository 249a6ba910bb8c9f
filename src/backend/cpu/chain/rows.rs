//! The values of a chain, and how their rows lie in a thread's memory.

use crate::backend::cpu::pages::LINE;
use crate::compile::chains::in_rows::MAX_PADDING;
use crate::compile::program::MAX_STRIDE;
use crate::domain::Shape;

/// The floats before a line's first cell, which hold the padding of the layer that reads it.
pub const MARGIN: usize = MAX_PADDING.next_multiple_of(LINE);
/// The floats after its last cell. They hold padding too, and all that the last of the widest vectors reaches.
const SLACK: usize = MARGIN + (LINE + 1) * MAX_STRIDE;

/// The place of a row of zeros. It stands for every row that does not exist.
pub const ZEROS: usize = 0;

#[derive(Clone, Copy)]
pub struct Value {
    /// Its number in the chain.
    pub number: usize,
    pub shape: Shape,
    /// The floats of each channel's line.
    pub pitch: usize,
}

impl Value {
    pub fn new(number: usize, shape: Shape) -> Self {
        // An odd number of cache lines spreads the channels over the cache's sets.
        Self { number, shape, pitch: ((MARGIN + shape.extent[2] + SLACK).div_ceil(LINE) | 1) * LINE }
    }

    /// Channels-last cells are copied four channels at a time.
    pub fn row_floats(&self) -> usize {
        self.shape.channels.next_multiple_of(4) * self.pitch
    }

    pub fn width(&self) -> usize {
        self.shape.extent[2]
    }
}

/// One row of a value. Rows are counted through all the planes.
#[derive(Clone, Copy)]
pub struct Row {
    pub value: Value,
    pub index: usize,
}

/// The padding that a layer needs in its source's lines. Each entry is a float of a line, and the one that it copies
/// unless it is zero.
#[derive(Default)]
pub struct Padding(pub Vec<(usize, Option<usize>)>);

impl Padding {
    #[inline(always)]
    pub fn fill(&self, value: &Value, row: &mut [f32]) {
        let lines = &mut row[..value.shape.channels * value.pitch];
        for &(target, source) in &self.0 {
            for line in lines.chunks_exact_mut(value.pitch) {
                line[target] = source.map_or(0.0, |source| line[source]);
            }
        }
    }
}
