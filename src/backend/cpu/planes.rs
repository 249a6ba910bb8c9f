//! Concatenation (and with it every plain cell-wise op) and mean pooling, where every tensor is planar.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::lines::{self, Lines};
use super::pages::LINE;
use super::parallel_for;
use super::simd::{Isa, update};
use super::walk::tile_count;
use crate::compile::program::{FusedKernel, Layout, MainOp, Tensor};
use crate::domain::{AXES, Extent, ONE_CELL, cells, index_of, position_of};
use crate::model::graph::PoolKind;

/// A work item has at most this many lines, and reads at most this many floats along each.
const MAX_LINES: usize = 8;
const MAX_FLOATS: usize = 512;
/// What moving one value costs, in multiply-adds.
const VALUE_COST: usize = 16;

/// The cells that are averaged for each result, if this kernel suits.
pub fn pool_size(fused: &FusedKernel) -> Option<Extent> {
    let (sources, size) = match &fused.main_op {
        MainOp::Concat(sources) if sources.iter().all(|source| source.shape.extent == fused.shape.extent) => {
            (sources.as_slice(), ONE_CELL)
        }
        MainOp::Pool { source, kind: PoolKind::Mean, size } => (std::slice::from_ref(source), *size),
        _ => return None,
    };
    let channels: usize = sources.iter().map(|source| source.shape.channels).sum();
    let is_planar = sources.iter().all(|source| source.layout == Layout::Planar) && lines::suit(fused);
    (is_planar && channels == fused.shape.channels && size[2] <= MAX_FLOATS).then_some(size)
}

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, size: Extent) {
    let [planes, rows, columns] = fused.shape.extent;
    let most_columns = MAX_FLOATS / size[2];
    let pieces = [fused.shape.channels, (planes * rows).div_ceil(MAX_LINES), columns.div_ceil(most_columns)];
    let cost = VALUE_COST * MAX_LINES * columns.min(most_columns) * cells(size);
    parallel_for(tile_count(memory, fused.tiles) * cells(pieces), cost, &|item| {
        let [channel, down, across] = position_of(item % cells(pieces), pieces);
        let lines = down * MAX_LINES..(planes * rows).min((down + 1) * MAX_LINES);
        let columns = across * most_columns..columns.min((across + 1) * most_columns);
        isa.dispatch(Item { memory, fused, size, sample: item / cells(pieces), channel, lines, columns });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    size: Extent,
    sample: usize,
    channel: usize,
    /// Counted through all the planes.
    lines: Range<usize>,
    columns: Range<usize>,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { memory, fused, sample, channel, .. } = self;
        let source = channel_of(fused.main_op.sources(), channel);
        let length = self.columns.len();
        let pitch = length.next_multiple_of(LINE);
        let mut values = [0.0; MAX_LINES * MAX_FLOATS];
        let mut starts = [0; MAX_LINES];
        for ((line, start), values) in self.lines.clone().zip(&mut starts).zip(values.chunks_mut(pitch)) {
            *start = line * fused.shape.extent[2] + self.columns.start;
            if self.size == ONE_CELL {
                let view = memory.view(&source);
                let cells = view.values.read(view.offset(sample, *start, 0), length);
                update(&mut values[..length], cells, |_, value| value);
            } else {
                self.average(&source, position_of(*start, fused.shape.extent), &mut values[..length]);
            }
        }
        let starts = &starts[..self.lines.len()];
        let ops = &fused.epilogue;
        simd.vectorize(Lines { memory, ops, sample, channel, starts, length, values: &mut values, pitch, skipped: 0 });
    }
}

impl Item<'_> {
    /// Sums whole lines of the source, and then along them. A window at a ragged edge has fewer cells.
    #[inline(always)]
    fn average(&self, source: &Tensor, first: Extent, means: &mut [f32]) {
        let view = self.memory.view(source);
        let extent = source.shape.extent;
        let counts = [1, 1, means.len()];
        let [planes, rows, columns] = AXES.map(|axis| {
            first[axis] * self.size[axis]..extent[axis].min((first[axis] + counts[axis]) * self.size[axis])
        });
        let sums = &mut [0.0; MAX_FLOATS][..columns.len()];
        for z in planes.clone() {
            for y in rows.clone() {
                let start = view.offset(self.sample, index_of([z, y, columns.start], extent), 0);
                update(sums, view.values.read(start, columns.len()), |sum, value| sum + value);
            }
        }
        for (mean, window) in means.iter_mut().zip(sums.chunks(self.size[2])) {
            *mean = window.iter().sum::<f32>() / (planes.len() * rows.len() * window.len()) as f32;
        }
    }
}

/// One channel of the concatenation of some planar tensors.
fn channel_of(sources: &[Tensor], channel: usize) -> Tensor {
    match channel.checked_sub(sources[0].shape.channels) {
        None => sources[0].channel_run(channel..channel + 1),
        Some(later) => channel_of(&sources[1..], later),
    }
}
