//! The launch of `kernels/staged.cu`: how a convolution is cut into bundles and bricks, and the tables that follow.

use bytemuck::Zeroable;

use super::args::{self, BRICK_BYTES, Column, MAX_BRICKS, STAGED_ROWS, StagedArgs, VECTOR, triple};
use super::blocks::PLANNED_MULTIPROCESSORS;
use super::choice::MAX_BLOCKS_A_MULTIPROCESSOR;
use super::encoder::Encoder;
use super::gpu::{Allocation, LaunchShape};
use super::operations::activation;
use super::weights::{self, TILE_DEPTH, WARP_COLUMNS};
use crate::backend::Execution;
use crate::backend::bundles::{self, Bundles};
use crate::compile::program::{
    Combine, Conv, EpilogueOp, FusedKernel, JoinedInput, Kernel, PlanarChannel, Tensor, Tiles,
};
use crate::domain::{AXES, Extent, NO_MARGIN, ONE_CELL, PatchGrid, Precision, Sparse, cells, index_of, position_of};
use crate::error::Result;

/// Wider layers spend their time on the tensor cores, and share their weights through shared memory instead.
const MAX_INPUTS: usize = 64;
const MAX_REACH: usize = 1024;
/// Two blocks of this size fit on a multiprocessor of an A100, and four of half of it.
const MAX_SHARED_BYTES: usize = 80 << 10;
const WARP: usize = 32;
const CHUNK_BYTES: usize = 16;

/// All of this follows from the shapes of one sample, and so does the order of each sum.
#[derive(Clone, Copy)]
pub struct Cut {
    pub bundles: Bundles,
    /// The bundles of a tile of the list, and of a brick.
    pub tile: Extent,
    pub brick: Extent,
    pub block_bricks: usize,
    /// The vectors of the inputs, and the columns of all the members of a bundle.
    vectors: usize,
    columns: usize,
    k_tiles: usize,
}

impl Cut {
    /// The cheapest, if this kernel suits the convolution. It always suits one with a planar or a joined input.
    pub fn of(fused: &FusedKernel, conv: &Conv, precision: Precision) -> Option<Self> {
        let geometry = conv.geometry;
        let ring = fused.tiles.ring();
        let has_ring = ring != NO_MARGIN;
        if precision == Precision::F32 || has_ring && conv.planar.is_none() || geometry.inputs > MAX_INPUTS {
            return None;
        }
        let grid = fused.tiles.storage().map_or(PatchGrid::whole(fused.shape.extent), |storage| storage.grid);
        let outputs = geometry.outputs.next_multiple_of(VECTOR);
        let suits = |bundles: &Bundles| {
            let divides = |extent: Extent| AXES.iter().all(|&axis| extent[axis].is_multiple_of(bundles.sides[axis]));
            let most_outputs = if geometry.transposed { WARP_COLUMNS } else { WARP_COLUMNS / cells(bundles.sides) };
            let is_worthwhile = bundles.sides == ONE_CELL || bundles.reach == ONE_CELL || outputs <= most_outputs;
            [grid.extent, grid.patch, ring].into_iter().all(divides)
                && is_worthwhile
                && cells(bundles.reach) <= MAX_REACH
        };
        // A block finds the statistics of one sample.
        let most_bricks = if fused.main_op.group_norm().is_some() { 1 } else { MAX_BRICKS };
        let walked = fused.tiles.walked_part(fused.shape.extent).1;
        let cuts_of = |bundles: Bundles| {
            let tile = AXES.map(|axis| walked[axis] / bundles.sides[axis]);
            let vectors = geometry.inputs.div_ceil(VECTOR);
            let k_tiles = (bundles.taps().len() * vectors * VECTOR).div_ceil(TILE_DEPTH).max(1);
            let columns = cells(bundles.sides) * outputs;
            bundles::bricks(tile, STAGED_ROWS).flat_map(move |brick| {
                let counts = (0..=(STAGED_ROWS / cells(brick)).min(most_bricks).ilog2()).map(|power| 1 << power);
                counts.map(move |block_bricks| Self { bundles, tile, brick, block_bricks, vectors, columns, k_tiles })
            })
        };
        let cuts = Bundles::of(geometry, false).into_iter().filter(suits).flat_map(cuts_of);
        let must_suit = conv.planar.is_some() || conv.joined.is_some();
        let usable = |cut: &Self| cut.shared_bytes() <= MAX_SHARED_BYTES && (cut.is_full() || must_suit);
        // Among equals, whole patches suit the tabled kernel.
        cuts.filter(usable).min_by_key(|cut| (cut.cost(), cut.block_bricks))
    }

    pub fn is_full(&self) -> bool {
        self.block_bricks * cells(self.brick) == STAGED_ROWS
    }

    fn bricks(&self) -> Extent {
        AXES.map(|axis| self.tile[axis].div_ceil(self.brick[axis]))
    }

    fn row_blocks(&self, tiles: usize) -> usize {
        (tiles * cells(self.bricks())).div_ceil(self.block_bricks)
    }

    /// Its lines are whole steps long, so that a tap's distance is the same from every row.
    pub fn reach_of_brick(&self) -> Extent {
        let [planes, rows, columns] = self.bundles.inputs_of_brick(self.brick);
        [planes, rows, columns.next_multiple_of(self.bundles.step[2])]
    }

    /// Counts a block's input cells, rounded up to whole warps.
    pub fn input_cells(&self) -> usize {
        (self.block_bricks * cells(self.reach_of_brick())).next_multiple_of(WARP)
    }

    /// A chunk is left empty after each step, if that makes a step an odd number of chunks.
    fn skew_shift(&self) -> u32 {
        let step = self.bundles.step[2];
        if step.is_power_of_two() && (step * self.vectors).is_multiple_of(2) { step.ilog2() } else { 31 }
    }

    fn bytes_before(&self, cell: usize) -> usize {
        (cell * self.vectors + (cell >> self.skew_shift())) * CHUNK_BYTES
    }

    pub fn shared_bytes(&self) -> usize {
        MAX_BRICKS * BRICK_BYTES + STAGED_ROWS * 8 + self.bytes_before(self.input_cells())
    }

    /// Roughly, a warp's cycles for one tile. Short lines conflict on the banks, and few resident blocks hide little.
    fn cost(&self) -> usize {
        let staging = self.input_cells() * (60 + 10 * self.vectors) / STAGED_ROWS;
        let product = self.k_tiles * if self.brick[2] >= 8 { 128 } else { 192 };
        let crowding = if 2 * self.shared_bytes() <= MAX_SHARED_BYTES { 8 } else { 9 };
        let blocks = cells(self.bricks()) * MAX_BRICKS / self.block_bricks * self.columns.div_ceil(WARP_COLUMNS);
        (staging + product + 1000) * crowding * blocks
    }

    /// `[tile of K][which eight of sixteen][which sixteen]`, in bytes. Spare elements of K read the first input.
    fn distances(&self, taps: &[Extent]) -> Vec<i32> {
        let distance = |index: usize| {
            let chunk = index / 4 * 4 + index % 2 * 2 + index / 2 % 2;
            let Some(&tap) = taps.get(chunk / self.vectors) else { return 0 };
            (self.bytes_before(index_of(tap, self.reach_of_brick())) + chunk % self.vectors * CHUNK_BYTES) as i32
        };
        (0..4 * (self.k_tiles + 1)).map(distance).collect()
    }

    /// Describes each vector of the columns of whole warps, in a target of `extent`.
    pub fn column_table(&self, extent: Extent) -> Vec<Column> {
        let outputs = self.columns / cells(self.bundles.sides);
        let column = |first: usize| match first < self.columns {
            true => Column {
                cell: index_of(position_of(first / outputs, self.bundles.sides), extent) as i32,
                channel: (first % outputs) as i32,
            },
            false => Column { cell: 0, channel: -1 },
        };
        (0..self.columns.next_multiple_of(WARP_COLUMNS)).step_by(VECTOR).map(column).collect()
    }

    /// The same list, with each bundle as one cell, and with a margin only where that is a ring to compute.
    fn tiles_of(&self, tiles: Tiles) -> Tiles {
        let Tiles::Patches { step, storage, ring, trim } = tiles else { return tiles };
        let in_bundles = |cells: Extent| AXES.map(|axis| cells[axis] / self.bundles.sides[axis]);
        let grid = PatchGrid { extent: in_bundles(storage.grid.extent), patch: in_bundles(storage.grid.patch) };
        let storage = Sparse { grid, margin: in_bundles(tiles.ring()) };
        Tiles::Patches { step, storage, ring, trim }
    }

    /// Whether each 32 rows are outputs of one tile, and those of a tile follow each other.
    fn has_whole_chunks(&self) -> bool {
        let is_exact = AXES.iter().all(|&axis| self.tile[axis].is_multiple_of(self.brick[axis]));
        let rows = [self.block_bricks * cells(self.brick), cells(self.tile)];
        is_exact && rows.iter().all(|rows| rows.is_multiple_of(args::MOMENT_ROWS))
    }
}

/// The sums start from the bias, which has a value for each padded channel. The rest of the epilogue follows them.
fn split_off_bias(fused: &FusedKernel) -> (Vec<f32>, FusedKernel) {
    let mut bias = vec![0.0; fused.shape.channels.next_multiple_of(VECTOR)];
    let mut rest = fused.clone();
    if let Some(EpilogueOp::Channels(Combine::Add, values)) = fused.epilogue.first() {
        bias.iter_mut().zip(values.iter()).for_each(|(padded, &value)| *padded = value);
        rest.epilogue.remove(0);
    }
    (bias, rest)
}

pub struct StagedPlan {
    method: &'static str,
    cut: Cut,
    block_columns: usize,
    blocks: usize,
}

impl StagedPlan {
    pub fn execution(&self, tiles: usize) -> Execution {
        let items = self.cut.row_blocks(tiles) * self.cut.columns.div_ceil(self.block_columns);
        let products = STAGED_ROWS * self.block_columns * self.cut.k_tiles * TILE_DEPTH;
        Execution {
            method: format!("{} {STAGED_ROWS}x{}", self.method, self.block_columns),
            flops: Some(2 * items as u64 * products as u64),
            working_blocks: Some(items.min(self.blocks)),
            ..Execution::default()
        }
    }
}

impl Encoder<'_> {
    pub(super) fn staged(
        &mut self,
        fused: &FusedKernel,
        conv: &Conv,
        cut: Cut,
        later: &[Kernel],
    ) -> Result<StagedPlan> {
        let capacity = self.extent_of(fused.tiles, fused.shape.extent).0;
        let groups = cut.columns.div_ceil(WARP_COLUMNS);
        // Wide blocks load their inputs half as often, but a short list needs the narrow ones to fill the chip.
        let fills_chip = cut.row_blocks(capacity) * groups >= 8 * PLANNED_MULTIPROCESSORS;
        let is_wide = groups.is_multiple_of(2) && self.variant.wide_staging.unwrap_or(fills_chip);
        let column_blocks = if is_wide { groups / 2 } else { groups };
        let mut args = self.staged_args(fused, conv, &cut)?;
        args.column_blocks = [1, 1, column_blocks].into();
        if let Some(input) = &conv.joined {
            self.join(&mut args, input, fused.tiles)?;
        }
        if cut.has_whole_chunks() {
            args.moments = self.moments_for_norm(fused, later)?;
        }

        let block_columns = groups / column_blocks * WARP_COLUMNS;
        if let Some(blocks) = self.tabled((fused, conv), &cut, args, is_wide, later)? {
            return Ok(StagedPlan { method: "tabled", cut, block_columns, blocks });
        }

        let kernel = format!("conv_staged_{}{}", self.precision, if is_wide { "_wide" } else { "" });
        let shared_bytes = cut.shared_bytes();
        let limit = match fused.tiles {
            Tiles::Dense { .. } => MAX_BLOCKS_A_MULTIPROCESSOR * self.gpu.multiprocessors,
            _ => self.gpu.resident_blocks(&kernel, STAGED_ROWS, shared_bytes)?,
        };
        let blocks = (cut.row_blocks(capacity) * column_blocks).clamp(1, limit);
        let shape = LaunchShape { blocks, threads: STAGED_ROWS, shared_bytes };
        self.launches.push(self.gpu.launch(&kernel, shape, &args)?);
        Ok(StagedPlan { method: "staged", cut, block_columns, blocks })
    }

    fn staged_args(&mut self, fused: &FusedKernel, conv: &Conv, cut: &Cut) -> Result<StagedArgs> {
        let taps = cut.bundles.taps();
        let key = (conv.weight_name.clone(), conv.geometry, cut.bundles.sides);
        if !self.constants.fragments.contains_key(&key) {
            let fragments = weights::fragments(conv, &cut.bundles, &taps, self.precision);
            self.constants.fragments.insert(key.clone(), Allocation::holding(self.stream, &fragments)?);
        }
        let (bias, unbiased) = split_off_bias(fused);
        let channels = conv.planar.as_ref().map_or(&[][..], |input| &input.channels);
        let planar = |index: usize| channels.get(index).or(channels.last()).map(|own| self.planar_channel(own));
        Ok(StagedArgs {
            planar: std::array::from_fn(|index| planar(index).unwrap_or(Zeroable::zeroed())),
            planar_inputs: channels.len() as i32,
            tiles: self.tiles_of_conv(conv, cut.tiles_of(fused.tiles), cut.tile),
            epilogue: self.epilogue(&unbiased)?,
            bias: self.table(&bias)?,
            source: self.conv_source(conv),
            weights: self.constants.fragments[&key].address,
            distances: self.table(&cut.distances(&taps))?,
            columns: self.table(&cut.column_table(fused.shape.extent))?,
            bundle: cut.bundles.sides.into(),
            brick: cut.brick.into(),
            bricks: cut.bricks().into(),
            reach_of_brick: cut.reach_of_brick().into(),
            step: triple(cut.bundles.step),
            reach: triple(cut.bundles.reach),
            before: cut.bundles.before.map(|cells| cells as i32),
            target_sides: triple(fused.shape.extent),
            target_margin: triple(fused.tiles.walked_part(fused.shape.extent).0),
            block_bricks: cut.block_bricks as i32,
            input_cells: cut.input_cells() as i32,
            vectors: cut.vectors as i32,
            team_shift: cut.vectors.next_power_of_two().ilog2() as i32,
            skew_shift: cut.skew_shift() as i32,
            k_tiles: cut.k_tiles as i32,
            source_cells: cells(conv.source.shape.extent) as i32,
            ..Zeroable::zeroed()
        })
    }

    fn join(&mut self, args: &mut StagedArgs, input: &JoinedInput, tiles: Tiles) -> Result<()> {
        args.joined = input.parts.get(1).map_or(0, |part| self.view(part).data);
        if let Some(norm) = &input.norm {
            args.norm = self.group_norm(norm, &input.parts, tiles, STAGED_ROWS)?;
        }
        if let Some(function) = input.activation {
            args.activation = activation(function, true);
            args.is_activated = 1;
        }
        Ok(())
    }

    pub(super) fn planar_channel(
        &self,
        &PlanarChannel { field, minus, channel, shift, scale }: &PlanarChannel,
    ) -> args::PlanarChannel {
        let address = |field: Tensor| self.view(&field.channel_run(channel..channel + 1)).data;
        args::PlanarChannel {
            field: address(field),
            minus: minus.map_or(0, address),
            sample_stride: field.strides().sample as i32,
            minus_stride: minus.map_or(0, |minus| minus.strides().sample as i32),
            shift,
            scale,
            cell_stride: field.strides().cell as i32,
            unused: 0,
        }
    }
}
