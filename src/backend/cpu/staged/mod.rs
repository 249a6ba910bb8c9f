//! Convolution of a few channels, from inputs that a thread first copies into its cache.
//!
//! A row of the product is a bundle of outputs (see [`crate::backend::bundles`]), and a tile of the list is cut into
//! bricks of bundles. Once a brick's inputs are staged, a tap is only a distance, the same for every row. One inner
//! loop therefore serves every kernel size, stride and dilation, transposed layers, and first layers on planar fields.
//!
//! Each sum runs over taps and then input channels in one fixed order, whatever the bricks or the threads.

mod ahead;
mod inputs;
mod lines;
mod plan;

use std::ops::Range;

pub use plan::{Cut, Plan};
use pulp::{Simd, WithSimd};

use self::inputs::CopyPart;
use self::plan::{MAX_BUNDLES, MAX_TILE_ROWS};
use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block, copy};
use super::fetch::Fetcher;
use super::parts::{Parts, Reach};
use super::scratch::Scratch;
use super::simd::Isa;
use super::tile::Tile;
use super::walk::{Cell, Walk};
use super::{parallel_for, runs_an_item};
use crate::compile::program::{Conv, FusedKernel};
use crate::domain::{AXES, Extent, cells, index_of, position_of};

impl Cut {
    pub fn scratch_floats(&self, conv: &Conv) -> usize {
        self.input_floats(conv) + self.sum_floats() + lines::LINE_FLOATS
    }
}

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, conv: &Conv, plan: &Plan, scratch: &Scratch) {
    let (walk, parts) = (&Walk::new(memory, fused), &Parts::new(memory, conv));
    let bricks = walk.tiles() * cells(plan.cut.bricks);
    // The copies and the epilogue cost about as much as 32 more rows of weights.
    let cost = cells(plan.cut.brick) * (plan.distances.count() + 32) * plan.cut.columns;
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
    /// There is none past the end of a ragged patch.
    fn new(cut: &Cut, walk: &Walk<'_>, index: usize) -> Option<Self> {
        let (sample, patch) = walk.patch(index / cells(cut.bricks));
        let place = position_of(index % cells(cut.bricks), cut.bricks);
        let (bundles, first) = (&cut.bundles, AXES.map(|axis| place[axis] * cut.brick[axis]));
        let start_of = |axis: usize, bundle: usize| (bundle * bundles.sides[axis]).saturating_sub(bundles.lead[axis]);
        let end_of = |axis: usize| start_of(axis, first[axis] + cut.brick[axis]).min(patch.lengths[axis]);
        let outputs = AXES.map(|axis| start_of(axis, first[axis])..end_of(axis));
        let skipped = AXES.map(|axis| if first[axis] == 0 { bundles.lead[axis] } else { 0 });
        let counts = AXES.map(|axis| (skipped[axis] + outputs[axis].len()).div_ceil(bundles.sides[axis]));
        let first_input = AXES.map(|axis| (first[axis] * bundles.step[axis]) as isize - bundles.before[axis]);
        let exists = outputs.iter().all(|range| !range.is_empty());
        let sides = if exists { bundles.inputs_of_brick(counts) } else { return None };
        Some(Self { reach: Reach { sample, patch, outputs, first_input, sides }, counts, skipped })
    }

    /// Gives `visit` the plane and the row of each line of outputs, its first bundle, and its first member of that.
    #[inline(always)]
    fn for_each_line(&self, cut: &Cut, mut visit: impl FnMut([usize; 2], usize, usize)) {
        let sides = cut.bundles.sides;
        for (z, plane) in self.reach.outputs[0].clone().zip(self.skipped[0]..) {
            for (y, row) in self.reach.outputs[1].clone().zip(self.skipped[1]..) {
                let bundle = index_of([plane / sides[0], row / sides[1], 0], self.counts);
                visit([z, y], bundle, index_of([plane % sides[0], row % sides[1], 0], sides));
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
        let (staged, rest) = scratch.split_at_mut(cut.input_floats(conv));
        let (sums, line) = rest.split_at_mut(cut.sum_floats());
        let mut block = Block::new::<S>(0, fused.shape.channels);
        let fetcher = &mut Fetcher::new();
        let mut bricks = bricks.filter_map(|index| Brick::new(cut, walk, index)).peekable();
        while let Some(brick) = bricks.next() {
            parts.for_each(&brick.reach, &mut |part| simd.vectorize(CopyPart { memory, conv, cut, part, staged }));
            fetcher.clear();
            ahead::operands(fetcher, memory, fused, &brick);
            if let Some(next) = bricks.peek() {
                ahead::inputs(fetcher, memory, conv, cut, parts, next);
            }
            simd.vectorize(Product { plan, counts: brick.counts, staged, sums, fetcher });
            if cut.writes_lines {
                lines::finish(memory, fused, cut, &brick, sums, line);
                continue;
            }
            for index in 0..fused.shape.channels.div_ceil(BLOCK_CHANNELS) {
                block.take_channels::<S>(index, fused.shape.channels);
                finish(simd, (memory, fused), cut, &brick, sums, &mut block);
            }
        }
    }
}

/// Runs the epilogue on the block's channels of each output.
#[inline(always)]
fn finish<S: Simd>(
    simd: S,
    (memory, fused): (&Memory<'_>, &FusedKernel),
    cut: &Cut,
    brick: &Brick,
    sums: &[f32],
    block: &mut Block,
) {
    let margin = fused.tiles.walked_part(fused.shape.extent).0;
    let (outputs, width) = (fused.shape.channels, block.width);
    brick.for_each_line(
        cut,
        #[inline(always)]
        |[z, y], mut bundle, first_member| {
            let (z, y) = (z + margin[0], y + margin[1]);
            let line = index_of([z, y, 0], fused.shape.extent);
            let mut member = brick.skipped[2];
            for x in brick.reach.outputs[2].clone().map(|x| x + margin[2]) {
                let first = bundle * cut.columns + (first_member + member) * outputs + block.channels.start;
                copy::<S>(&mut block.values[block.count * width..][..width], &sums[first..][..width]);
                block.cells[block.count] = Cell { sample: brick.reach.sample, at: [z, y, x], index: line + x };
                block.count += 1;
                if block.count == BLOCK_CELLS {
                    block.run(simd, memory, &fused.epilogue);
                    block.count = 0;
                }
                (bundle, member) =
                    if member + 1 == cut.bundles.sides[2] { (bundle + 1, 0) } else { (bundle, member + 1) };
            }
        },
    );
    block.run(simd, memory, &fused.epilogue);
    block.count = 0;
}

/// The sums of `counts` bundles, as `[bundle][column]`.
struct Product<'a> {
    plan: &'a Plan,
    counts: Extent,
    staged: &'a [f32],
    sums: &'a mut [f32],
    fetcher: &'a mut Fetcher,
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let Plan { cut, distances, weights } = self.plan;
        // The spare rows of the last register tile repeat the first bundle.
        let mut starts = [0; MAX_BUNDLES + MAX_TILE_ROWS];
        for (line, starts) in starts[..cells(self.counts)].chunks_mut(self.counts[2]).enumerate() {
            let [_, z, y] = position_of(line, [1, self.counts[0], self.counts[1]]);
            let first = index_of([z * cut.bundles.step[0], y * cut.bundles.step[1], 0], cut.staged);
            for (x, start) in starts.iter_mut().enumerate() {
                *start = ((first + x * cut.bundles.step[2]) * cut.cell_stride) as u32;
            }
        }
        self.fetcher.spread_over(cut.columns.div_ceil(cut.panel) * cells(self.counts).div_ceil(MAX_TILE_ROWS));
        for (first, panel) in (0..).step_by(cut.panel).zip(weights.chunks(cut.panel * distances.count())) {
            let has_room = const { S::REGISTER_COUNT >= 32 };
            match cut.panel.min(cut.columns - first) / S::F32_LANES {
                1 => self.multiply::<S, 8, 1>(simd, &starts, first, panel),
                2 if has_room => self.multiply::<S, 8, 2>(simd, &starts, first, panel),
                2 => self.multiply::<S, 6, 2>(simd, &starts, first, panel),
                _ if has_room => self.multiply::<S, 8, 3>(simd, &starts, first, panel),
                _ => self.multiply::<S, 4, 3>(simd, &starts, first, panel),
            }
        }
    }
}

impl Product<'_> {
    #[inline(always)]
    fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        starts: &[u32],
        first_column: usize,
        panel: &[f32],
    ) {
        let Plan { cut, distances, .. } = self.plan;
        for row in (0..cells(self.counts)).step_by(ROWS) {
            self.fetcher.turn();
            let mut rows = [self.staged; ROWS];
            rows.iter_mut().zip(&starts[row..]).for_each(|(row, &start)| *row = &row[start as usize..]);
            let mut tile = Tile::<S, ROWS, VECTORS>::zeros(simd);
            tile.add_scattered(simd, rows, distances, panel);
            tile.store(&mut self.sums[row * cut.columns + first_column..], cut.columns);
        }
    }
}
