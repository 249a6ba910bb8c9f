//! How a staged convolution is cut into bundles and bricks, and its weights in that order.

use crate::backend::bundles::{self, Bundles};
use crate::backend::cpu::lines;
use crate::backend::cpu::pages::{LINE, Pages};
use crate::backend::cpu::panels::{Panels, skips_groups};
use crate::backend::cpu::simd::Isa;
use crate::backend::cpu::tile::Distances;
use crate::compile::program::{Conv, FusedKernel};
use crate::domain::{AXES, Extent, NO_MARGIN, cells, index_of, position_of};
use crate::error::Result;

pub const MAX_BUNDLES: usize = 256;
/// The rows of the tallest register tile.
pub const MAX_TILE_ROWS: usize = 8;
/// These limits count floats. A brick's inputs and sums should stay in the L1 cache, and the weights must stay in L2.
const CACHED: usize = 8 << 10;
const MAX_INPUTS: usize = 16 << 10;
const MAX_WEIGHTS: usize = 32 << 10;
const MAX_REACH: usize = 1024;
/// Where outputs are written as lines, a brick has at most this many, and a bundle so many members along them.
pub const MAX_LINES: usize = 64;
pub const MAX_MEMBERS: usize = 8;

/// How the sums are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// The epilogue takes cells.
    Cells,
    /// It takes the lines of planar tensors.
    Lines,
}

/// All of this follows from the shapes of one sample.
#[derive(Clone, Copy)]
pub struct Cut {
    pub form: Form,
    pub bundles: Bundles,
    /// The bundles of a brick, and the bricks of a tile of the list.
    pub brick: Extent,
    pub bricks: Extent,
    /// The input cells that a brick reaches.
    pub staged: Extent,
    /// These count the floats between staged inputs, which are laid out as the source is.
    pub cell_stride: usize,
    pub channel_stride: usize,
    /// The padded columns of the product.
    pub columns: usize,
    pub panels: Panels,
    /// Each column reads only the input of its own number, so the inputs are vectors too.
    pub is_depthwise: bool,
}

impl Cut {
    /// The cheapest, if this method suits the convolution. It always suits one that reads planar fields.
    pub fn of(fused: &FusedKernel, conv: &Conv, isa: Isa) -> Option<Self> {
        if fused.tiles.ring() != NO_MARGIN && conv.planar.is_none() {
            return None;
        }
        let geometry = conv.geometry;
        let lanes = isa.lanes();
        let tile = fused.tiles.walked_part(fused.shape.extent).1;
        let is_depthwise = geometry.is_depthwise();
        let of_groups = Panels::of_groups(geometry, isa).filter(|_| !is_depthwise);
        // A panel of such a layer must hold the outputs of one cell.
        let skips_groups = skips_groups(geometry, isa);
        let (bundles, form) = bundles_and_form(fused, conv, lanes, skips_groups)?;
        let along = bundles.along(tile);
        let columns = (cells(bundles.sides) * geometry.outputs).next_multiple_of(lanes);
        let width = lanes * if (columns / lanes).is_multiple_of(3) { 3 } else { 2 };
        let panels = of_groups.unwrap_or(Panels::whole(geometry, width));
        let cut_of = |most: Extent| {
            let bricks = AXES.map(|axis| along[axis].div_ceil(most[axis]));
            let brick = AXES.map(|axis| along[axis].div_ceil(bricks[axis]));
            let staged = bundles.inputs_of_brick(brick);
            let (cell_stride, channel_stride) = match conv.planar {
                Some(_) => (1, cells(staged)),
                None => (geometry.inputs.next_multiple_of(lanes), 1),
            };
            Self { form, bundles, brick, bricks, staged, cell_stride, channel_stride, columns, panels, is_depthwise }
        };
        let depth = bundles.taps().len() * if is_depthwise { 1 } else { panels.inputs };
        // A panel reads only a few of the channels, so all of them together need only stay in L2.
        let most_inputs = if skips_groups { 4 * MAX_INPUTS } else { MAX_INPUTS };
        let cuts = bundles::bricks(along, MAX_BUNDLES).map(cut_of);
        let cuts = cuts.filter(|cut| form == Form::Cells || cut.lines() <= MAX_LINES);
        let cut = cuts.min_by_key(|cut| (cut.input_floats(conv) > most_inputs, cut.cost(conv, depth, lanes)))?;
        let fills_tiles = cells(cut.brick) >= cells(along).min(2 * MAX_TILE_ROWS);
        (conv.planar.is_some() || is_depthwise || fills_tiles && (1..=MAX_WEIGHTS).contains(&(depth * columns)))
            .then_some(cut)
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
    fn sum_floats(&self) -> usize {
        (cells(self.brick) + MAX_TILE_ROWS) * self.columns + LINE
    }

    /// The lines of outputs in a brick.
    fn lines(&self) -> usize {
        self.brick[0] * self.bundles.sides[0] * self.brick[1] * self.bundles.sides[1]
    }

    /// The floats of the staged inputs, of the sums, and of one channel's joined lines.
    fn rooms(&self, conv: &Conv) -> [usize; 3] {
        let joined = self.lines() * (self.brick[2] * self.bundles.sides[2]).next_multiple_of(LINE) + LINE;
        // A line's last vector may reach past the inputs.
        [self.input_floats(conv) + 2 * LINE, self.sum_floats(), if self.form == Form::Cells { 0 } else { joined }]
    }

    pub fn scratch_floats(&self, conv: &Conv) -> usize {
        self.rooms(conv).iter().sum()
    }

    /// Cuts a thread's scratch memory into those rooms.
    pub fn carve<'a>(&self, conv: &Conv, mut scratch: &'a mut [f32]) -> [&'a mut [f32]; 3] {
        self.rooms(conv).map(|floats| scratch.split_off_mut(..floats).expect("the scratch memory is reserved"))
    }

    /// Sums that are written along lines have a line's members side by side, and others have a member's channels.
    fn column_of(&self, member: usize, output: usize, outputs: usize) -> usize {
        let across = if self.form == Form::Cells { 1 } else { self.bundles.sides[2] };
        (member / across * outputs + output) * across + member % across
    }
}

/// The bundles that take the least work, and how their sums are stored.
fn bundles_and_form(fused: &FusedKernel, conv: &Conv, lanes: usize, is_one_cell: bool) -> Option<(Bundles, Form)> {
    let geometry = conv.geometry;
    let tile = fused.tiles.walked_part(fused.shape.extent).1;
    let most_members = if is_one_cell { 1 } else { MAX_REACH };
    let few_enough = |bundles: &Bundles| cells(bundles.sides) <= most_members && cells(bundles.reach) <= MAX_REACH;
    let writes_lines = |bundles: &Bundles| {
        let [planes, rows, members] = bundles.sides;
        lines::suit(fused) && planes * rows <= MAX_LINES && members <= MAX_MEMBERS
    };
    let candidates = Bundles::of(geometry, true).into_iter().filter(few_enough);
    let work = |bundles: &Bundles| {
        let columns = (cells(bundles.sides) * geometry.outputs).next_multiple_of(lanes);
        // With one vector of columns, the loads are the limit rather than the multiplies.
        cells(bundles.along(tile)) * bundles.taps().len() * columns * (4 + usize::from(columns == lanes))
    };
    let bundles = candidates.min_by_key(work)?;
    Some((bundles, if writes_lines(&bundles) { Form::Lines } else { Form::Cells }))
}

pub struct Plan {
    pub cut: Cut,
    /// The distance of each weight row's input from a bundle's first.
    pub distances: Distances,
    /// `[panel][tap][input of the panel][column in the panel]`.
    pub weights: Pages,
}

impl Plan {
    pub fn new(cut: Cut, conv: &Conv) -> Result<Self> {
        let inputs = if cut.is_depthwise { 1 } else { cut.panels.inputs };
        let outputs = conv.geometry.outputs;
        let taps = cut.bundles.taps();
        let depth = taps.len() * inputs;
        let distance = |row: usize| {
            (index_of(taps[row / inputs], cut.staged) * cut.cell_stride + row % inputs * cut.channel_stride) as u32
        };
        let mut weights = Pages::zeros(depth * cut.columns)?;
        for index in 0..cells(cut.bundles.sides) * outputs {
            let member = index / outputs;
            let output = index % outputs;
            let column = cut.column_of(member, output, outputs);
            let first = column / cut.panels.width * cut.panels.width;
            let width = cut.panels.width.min(cut.columns - first);
            let first_input = if cut.is_depthwise { output } else { cut.panels.first_input(first) };
            let own = &mut weights[first * depth + column - first..];
            let member = position_of(member, cut.bundles.sides);
            cut.bundles.for_each_weight(conv, &taps, (member, output), |tap, input, weight| {
                own[(tap * inputs + input - first_input) * width] = weight;
            });
        }
        Ok(Self { cut, distances: Distances::new((0..depth).map(distance).collect()), weights })
    }

    /// Counts those of one box of a trimmed list.
    pub fn flops_of_box(&self, sides: Extent) -> u64 {
        2 * cells(self.cut.bundles.along(sides)) as u64 * self.weights.len() as u64
    }

    pub fn flops(&self, tiles: usize) -> u64 {
        (2 * tiles * cells(self.cut.bricks) * cells(self.cut.brick)) as u64 * self.weights.len() as u64
    }
}
