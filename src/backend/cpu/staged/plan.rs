//! How a staged convolution is cut into bundles and bricks, and its weights in that order.

use super::lines;
use crate::backend::bundles::{self, Bundles};
use crate::backend::cpu::pages::{LINE, Pages};
use crate::backend::cpu::simd::Isa;
use crate::backend::cpu::tile::Distances;
use crate::compile::program::{Conv, FusedKernel, Tiles};
use crate::domain::{AXES, Extent, cells, index_of, position_of};
use crate::error::Result;

pub const MAX_BUNDLES: usize = 256;
/// The rows of the tallest register tile.
pub const MAX_TILE_ROWS: usize = 8;
/// In floats. A brick's inputs and sums should stay in the L1 cache, and the weights must stay in L2.
const CACHED: usize = 8 << 10;
const MAX_INPUTS: usize = 16 << 10;
const MAX_WEIGHTS: usize = 32 << 10;
const MAX_REACH: usize = 1024;

/// All of this follows from the shapes of one sample.
#[derive(Clone, Copy)]
pub struct Cut {
    pub bundles: Bundles,
    /// The bundles of a brick, and the bricks of a tile of the list.
    pub brick: Extent,
    pub bricks: Extent,
    /// The input cells that a brick reaches.
    pub staged: Extent,
    /// In floats between the staged inputs, which are laid out as the source is.
    pub cell_stride: usize,
    pub channel_stride: usize,
    /// Of the product, in whole vectors, and in each of its panels but the last.
    pub columns: usize,
    pub panel: usize,
    pub writes_lines: bool,
}

impl Cut {
    /// The cheapest, if this method suits the convolution. It always suits one that reads planar fields.
    pub fn of(fused: &FusedKernel, conv: &Conv, isa: Isa) -> Option<Self> {
        if matches!(fused.tiles, Tiles::Patches { ring: true, .. }) {
            return None;
        }
        let (geometry, lanes) = (conv.geometry, isa.lanes());
        let tile = fused.tiles.walked_part(fused.shape.extent).1;
        let columns = |bundles: &Bundles| (cells(bundles.sides) * geometry.outputs).next_multiple_of(lanes);
        let along =
            |bundles: &Bundles| AXES.map(|axis| (tile[axis] + bundles.lead[axis]).div_ceil(bundles.sides[axis]));
        let weights = |bundles: &Bundles| bundles.taps().len() * geometry.inputs * columns(bundles);
        let few_enough = |bundles: &Bundles| cells(bundles.sides) <= MAX_REACH && cells(bundles.reach) <= MAX_REACH;
        // With one vector of columns, the loads are the limit rather than the multiplies.
        let work =
            |bundles: &Bundles| cells(along(bundles)) * weights(bundles) * (4 + usize::from(columns(bundles) == lanes));
        let bundles = Bundles::of(geometry, true).into_iter().filter(few_enough).min_by_key(work)?;
        let (columns, along) = (columns(&bundles), along(&bundles));

        let cut_of = |most: Extent| {
            let bricks = AXES.map(|axis| along[axis].div_ceil(most[axis]));
            let brick = AXES.map(|axis| along[axis].div_ceil(bricks[axis]));
            let staged = bundles.inputs_of_brick(brick);
            let (cell_stride, channel_stride) = match conv.planar {
                Some(_) => (1, cells(staged)),
                None => (geometry.inputs.next_multiple_of(lanes), 1),
            };
            let panel = lanes * if (columns / lanes).is_multiple_of(3) { 3 } else { 2 };
            let writes_lines = lines::suit(fused, bundles.sides);
            Self { bundles, brick, bricks, staged, cell_stride, channel_stride, columns, panel, writes_lines }
        };
        let depth = weights(&bundles) / columns;
        let cuts = bundles::bricks(along, MAX_BUNDLES).map(cut_of);
        let cut = cuts.min_by_key(|cut| (cut.input_floats(conv) > MAX_INPUTS, cut.cost(conv, depth, lanes)))?;
        let fills_tiles = cells(cut.brick) >= cells(along).min(2 * MAX_TILE_ROWS);
        (conv.planar.is_some() || fills_tiles && (1..=MAX_WEIGHTS).contains(&weights(&bundles))).then_some(cut)
    }

    /// Roughly, the cycles for one tile. Each line of a brick starts a new stream from memory.
    fn cost(&self, conv: &Conv, depth: usize, lanes: usize) -> usize {
        let lines = self.staged[0] * self.staged[1] * conv.planar.as_ref().map_or(1, |input| input.channels.len());
        let product = cells(self.brick).next_multiple_of(MAX_TILE_ROWS) * depth * self.columns / lanes / 2;
        let staging = 500 + 150 * lines + 4 * self.input_floats(conv) / lanes;
        let spilled = (self.input_floats(conv) + self.sum_floats()).saturating_sub(CACHED);
        cells(self.bricks) * (product + staging + spilled / 2)
    }

    pub fn input_floats(&self, conv: &Conv) -> usize {
        let each = conv.planar.as_ref().map_or(self.cell_stride, |input| input.channels.len());
        (cells(self.staged) * each).next_multiple_of(LINE)
    }

    /// The last register tile may have spare rows, and the sums are read in whole vectors.
    pub fn sum_floats(&self) -> usize {
        (cells(self.brick) + MAX_TILE_ROWS) * self.columns + LINE
    }

    /// Sums that are written along lines have a line's members side by side, and others have a member's channels.
    fn column_of(&self, member: usize, output: usize, outputs: usize) -> usize {
        let across = if self.writes_lines { self.bundles.sides[2] } else { 1 };
        (member / across * outputs + output) * across + member % across
    }
}

pub struct Plan {
    pub cut: Cut,
    /// For each row of the weights, its input's distance from a bundle's first.
    pub distances: Distances,
    /// `[panel][tap][input][column in the panel]`.
    pub weights: Pages,
}

impl Plan {
    pub fn new(cut: Cut, conv: &Conv) -> Result<Self> {
        let (inputs, outputs) = (conv.geometry.inputs, conv.geometry.outputs);
        let taps = cut.bundles.taps();
        let depth = taps.len() * inputs;
        let distance = |row: usize| {
            (index_of(taps[row / inputs], cut.staged) * cut.cell_stride + row % inputs * cut.channel_stride) as u32
        };
        let mut weights = Pages::zeros(depth * cut.columns)?;
        for index in 0..cells(cut.bundles.sides) * outputs {
            let (member, output) = (index / outputs, index % outputs);
            let column = cut.column_of(member, output, outputs);
            let first = column / cut.panel * cut.panel;
            let width = cut.panel.min(cut.columns - first);
            let own = &mut weights[first * depth + column - first..];
            let member = position_of(member, cut.bundles.sides);
            cut.bundles.for_each_weight(conv, &taps, (member, output), |tap, input, weight| {
                own[(tap * inputs + input) * width] = weight;
            });
        }
        Ok(Self { cut, distances: Distances::new((0..depth).map(distance).collect()), weights })
    }

    pub fn flops(&self, tiles: usize) -> u64 {
        (2 * tiles * cells(self.cut.bricks) * cells(self.cut.brick)) as u64 * self.weights.len() as u64
    }
}
