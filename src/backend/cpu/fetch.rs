//! Fetches memory a little at a time, in the gaps of a long computation.
//!
//! The rows of scattered patches are too short for the hardware's prefetcher, and a burst of requests would stall.

use std::ops::Range;

use super::arena::{Memory, View};
use super::pages::LINE;
use super::simd::prefetch;
use super::walk::Cell;
use crate::compile::program::{FusedKernel, Layout, Tensor};

/// The tensors that an epilogue reads or writes, once each.
#[inline(always)]
pub fn distinct_operands(fused: &FusedKernel) -> impl Iterator<Item = &Tensor> {
    let is_new = |&(index, tensor): &(usize, _)| fused.epilogue_tensors().take(index).all(|earlier| earlier != tensor);
    fused.epilogue_tensors().enumerate().filter(is_new).map(|(_, tensor)| tensor)
}

/// Those that are channels-last.
#[inline(always)]
pub fn operands<'a>(memory: &'a Memory<'_>, fused: &'a FusedKernel) -> impl Iterator<Item = View<'a>> {
    distinct_operands(fused).filter(|tensor| tensor.layout != Layout::Planar).map(|tensor| memory.view(tensor))
}

/// Asks at once for some channels of a few cells of an epilogue's operands.
#[inline(always)]
pub fn operands_of_cells(memory: &Memory<'_>, fused: &FusedKernel, cells: &[Cell], channels: Range<usize>) {
    for view in operands(memory, fused) {
        for cell in cells {
            let values = view.values.read(view.offset(cell.sample, cell.index, channels.start), channels.len());
            values.chunks(LINE).for_each(|line| prefetch(line.as_ptr()));
        }
    }
}

/// Later ranges are not fetched.
const MAX_RANGES: usize = 512;

pub struct Fetcher {
    /// Each is an address and a count of lines. Nothing is read from them.
    ranges: [(*const f32, usize); MAX_RANGES],
    count: usize,
    next: usize,
    lines_a_turn: usize,
}

impl Fetcher {
    #[inline(always)]
    pub fn new() -> Self {
        Self { ranges: [(std::ptr::null(), 0); _], count: 0, next: 0, lines_a_turn: 0 }
    }

    pub fn clear(&mut self) {
        (self.count, self.next) = (0, 0);
    }

    /// Adds consecutive cells: all channels of a channels-last tensor, or one of a planar one.
    #[inline(always)]
    pub fn add_cells(&mut self, view: &View<'_>, [sample, cell, channel]: [usize; 3], cells: usize) {
        let first = view.offset(sample, cell, channel);
        let start = view.values.read(0, 0).as_ptr().wrapping_add(first);
        let misalignment = start.addr() / size_of::<f32>() % LINE;
        self.add(start, misalignment + cells * view.strides.cell);
    }

    #[inline(always)]
    pub fn add(&mut self, start: *const f32, floats: usize) {
        if let Some(range) = self.ranges.get_mut(self.count) {
            *range = (start, floats.div_ceil(LINE));
            self.count += 1;
        }
    }

    pub fn spread_over(&mut self, turns: usize) {
        self.lines_a_turn = self.ranges[..self.count].iter().map(|range| range.1).sum::<usize>().div_ceil(turns.max(1));
    }

    #[inline(always)]
    pub fn turn(&mut self) {
        let mut left = self.lines_a_turn;
        while left > 0 && self.next < self.count {
            let (start, lines) = &mut self.ranges[self.next];
            let taken = left.min(*lines);
            for _ in 0..taken {
                prefetch(*start);
                *start = start.wrapping_add(LINE);
            }
            *lines -= taken;
            left -= taken;
            self.next += usize::from(*lines == 0);
        }
    }
}
