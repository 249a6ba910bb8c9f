//! Convolution in which each output reads a few channels, from inputs that a thread first copies into its cache.
//!
//! A row of the product is a bundle of outputs (see [`crate::backend::bundles`]), and a tile of the list is cut into
//! bricks of bundles. Once a brick's inputs are staged, a tap is only a distance, the same for every row. One inner
//! loop therefore serves every kernel size, stride and dilation, transposed layers, groups, and planar inputs. Its
//! vectors lie across the channels.
//!
//! Each sum runs over taps and then input channels in one fixed order, whatever the bricks or the threads.

mod across;
mod ahead;
mod inputs;
mod outputs;
mod plan;

use std::ops::Range;

pub use plan::{Cut, Plan};
use pulp::{Simd, WithSimd};

use self::inputs::CopyPart;
use self::outputs::Outputs;
use self::plan::{Form, MAX_BUNDLES};
use super::arena::Memory;
use super::epilogue::{BLOCK_CHANNELS, Block, Run};
use super::fetch::Fetcher;
use super::parts::{Parts, Reach};
use super::scratch::Scratch;
use super::simd::Isa;
use super::walk::Walk;
use super::{parallel_for, runs_an_item};
use crate::compile::program::{Conv, FusedKernel};
use crate::domain::{AXES, Extent, ONE_CELL, cells, index_of, position_of};

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, conv: &Conv, plan: &Plan, scratch: &Scratch) {
    let walk = &Walk::new(memory, fused);
    let parts = &Parts::new(memory, fused, conv);
    let bricks = walk.tiles() * cells(plan.cut.bricks);
    // The copies and the epilogue cost about as much as 32 more rows of weights.
    let cost = cells(plan.cut.brick) * (plan.distances.count() + 32) * plan.cut.columns;
    // An item is much longer than other kernels' are, so that nearly every brick has a next one to prefetch.
    let each = runs_an_item(cost / 32).min(bricks / (8 * scratch.threads())).max(1);
    parallel_for(bricks.div_ceil(each), cost * each, &|item| {
        let bricks = item * each..bricks.min((item + 1) * each);
        isa.dispatch(Item { memory, fused, conv, plan, walk, parts, bricks, scratch: &mut scratch.own() });
    });
}

struct Brick {
    reach: Reach,
    /// The bundles that hold any output, and the members of the first that lie before the tile.
    counts: Extent,
    skipped: Extent,
}

impl Brick {
    /// There is none past the end of a ragged patch. A ring is computed whole, though its cells in active patches are
    /// never read.
    fn new(cut: &Cut, walk: &Walk<'_>, ring: Extent, index: usize) -> Option<Self> {
        let tile = index / cells(cut.bricks);
        let (sample, patch) = walk.patch(tile);
        let own = walk.trimmed(tile).unwrap_or(AXES.map(|axis| 0..patch.lengths[axis] + 2 * ring[axis]));
        let place = position_of(index % cells(cut.bricks), cut.bricks);
        let bundles = &cut.bundles;
        let first = AXES
            .map(|axis| (own[axis].start + bundles.lead[axis]) / bundles.sides[axis] + place[axis] * cut.brick[axis]);
        let start_of = |axis: usize, bundle: usize| (bundle * bundles.sides[axis]).saturating_sub(bundles.lead[axis]);
        let end_of = |axis: usize| start_of(axis, first[axis] + cut.brick[axis]).min(own[axis].end);
        let outputs = AXES.map(|axis| start_of(axis, first[axis]).max(own[axis].start)..end_of(axis));
        let skipped = AXES.map(|axis| outputs[axis].start + bundles.lead[axis] - first[axis] * bundles.sides[axis]);
        let counts = AXES.map(|axis| (skipped[axis] + outputs[axis].len()).div_ceil(bundles.sides[axis]));
        let first_input = AXES.map(|axis| (first[axis] * bundles.step[axis]) as isize - bundles.before[axis]);
        let exists = outputs.iter().all(|range| !range.is_empty());
        let sides = if exists { bundles.inputs_of_brick(counts) } else { return None };
        Some(Self { reach: Reach { sample, patch, outputs, first_input, sides }, counts, skipped })
    }

    /// Gives `visit` the plane and the row of each line of outputs, its line of bundles, and its first member of those.
    #[inline(always)]
    fn for_each_line(&self, cut: &Cut, mut visit: impl FnMut([usize; 2], usize, usize)) {
        let sides = cut.bundles.sides;
        for (z, plane) in self.reach.outputs[0].clone().zip(self.skipped[0]..) {
            for (y, row) in self.reach.outputs[1].clone().zip(self.skipped[1]..) {
                let line_of_bundles = plane / sides[0] * self.counts[1] + row / sides[1];
                visit([z, y], line_of_bundles, index_of([plane % sides[0], row % sides[1], 0], sides));
            }
        }
    }
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    conv: &'a Conv,
    plan: &'a Plan,
    walk: &'a Walk<'a>,
    parts: &'a Parts<'a>,
    bricks: Range<usize>,
    scratch: &'a mut [f32],
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { memory, fused, conv, plan, walk, parts, bricks, scratch } = self;
        let cut = &plan.cut;
        let [staged, sums, room] = cut.carve(conv, scratch);
        let mut block = Block::new::<S>(0, fused.shape.channels);
        let mut runs = [Run::default(); MAX_BUNDLES];
        let fetcher = &mut Fetcher::new();
        let mut bricks = bricks.filter_map(|index| Brick::new(cut, walk, fused.tiles.ring(), index)).peekable();
        while let Some(brick) = bricks.next() {
            parts.for_each(&brick.reach, &mut |part| simd.vectorize(CopyPart { memory, conv, cut, part, staged }));
            fetcher.clear();
            ahead::operands(fetcher, memory, fused, &brick);
            // On slots, the next brick's inputs are so many short lines that listing them costs more than it saves.
            if let Some(next) = bricks.peek().filter(|_| fused.tiles.storage().is_none()) {
                ahead::inputs(fetcher, memory, conv, cut, parts, next);
            }
            simd.vectorize(across::Product { plan, counts: brick.counts, staged, sums, fetcher });
            let mut outputs = Outputs { memory, fused, cut, brick: &brick, sums };
            if cut.form == Form::Lines {
                outputs.finish_lines(simd, room);
                continue;
            }
            if cut.bundles.sides == ONE_CELL {
                outputs.finish_in_place(simd, &mut runs);
                continue;
            }
            for index in 0..fused.shape.channels.div_ceil(BLOCK_CHANNELS) {
                block.take_channels::<S>(index, fused.shape.channels);
                outputs.finish_cells(simd, &mut block);
            }
        }
    }
}
