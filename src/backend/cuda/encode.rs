//! Turns a program's kernels into launches.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;

use super::args::{self, BLOCK_THREADS, Format, Operation, VECTOR, pair};
use super::conv::{self, BlockShape};
use super::gpu::{Allocation, Gpu, Launch, LaunchShape};
use crate::adapt::grid::PatchGrid;
use crate::adapt::windows::Windows;
use crate::backend::gemm::{Gemm, WeightKey};
use crate::compile::program::{
    Allocate, Blend, BufferId, Combine, Conv, Depth, DepthConv, Element, Gather, Head, Layout, Map, NORM_CHUNK_CELLS,
    Noise, NormStatistics, Program, Residual, Stage, Tensor, Tiles, Work,
};
use crate::error::{Result, ensure};
use crate::model::graph::{PoolKind, Unary};
use crate::model::shape::{Extent, ONE_CELL, cells};
use crate::options::Precision;

/// Kernels that walk a list loop over it, so a launch needs only enough blocks to keep the chip full.
const BLOCKS_A_MULTIPROCESSOR: usize = 8;
/// How much of a list is taken to be active when a block shape is chosen: budget 1 at a mean depth of 4.
const TYPICAL_ACTIVE_SHARE: usize = 4;

/// The weights and small tables on the device. Programs share them, and they stay until the backend goes.
#[derive(Default)]
pub struct Constants {
    weights: HashMap<WeightKey, Allocation>,
    tables: HashMap<Vec<u8>, Allocation>,
}

pub struct Encoder<'a> {
    pub gpu: &'a Gpu,
    pub stream: &'a Arc<CudaStream>,
    pub precision: Precision,
    pub forced_shape: Option<BlockShape>,
    pub program: &'a Program,
    /// Of each buffer.
    pub addresses: &'a [u64],
    pub constants: &'a mut Constants,
    pub launches: Vec<Launch>,
}

impl Encoder<'_> {
    pub fn encode(&mut self, work: &Work) -> Result<()> {
        match work {
            Work::Map(map) => self.map(map),
            Work::NormStatistics(norm) => self.norm(norm),
            Work::Residual(residual) => self.residual(residual),
            Work::Allocate(allocate) => self.allocate(allocate),
            Work::Pack => self.pack(),
            Work::Gather(gather) => self.gather(gather),
            Work::Noise(noise) => self.noise(noise),
            Work::Blend(blend) => self.blend(blend),
        }
    }

    fn map(&mut self, map: &Map) -> Result<()> {
        let (chain, (tiles, rows)) = (self.chain(map)?, self.tiles(map.tiles, map.shape.extent));
        let items = rows * map.shape.channels.div_ceil(VECTOR);
        ensure!(items <= i32::MAX as usize, Input, "this batch has too many cells for one launch; use a smaller one");
        match &map.head {
            Head::Conv(conv) => self.convolve(map, conv, chain),
            Head::Concat(tensors) => {
                let mut sources = [args::View::zeroed(); _];
                sources.iter_mut().zip(tensors).for_each(|(view, tensor)| *view = self.view(tensor));
                let source_count = tensors.len() as i32;
                self.spread("concat", items, &args::ConcatArgs { tiles, chain, sources, source_count, unused: 0 })
            }
            Head::Pool { source, kind, size } => {
                let (source_extent, size, takes_max) =
                    (pair(source.shape.extent), pair(*size), (*kind == PoolKind::Max).into());
                let source = self.view(source);
                self.spread(
                    "pool",
                    items,
                    &args::PoolArgs { tiles, chain, source, source_extent, size, takes_max, unused: 0 },
                )
            }
            Head::DepthConv(decoder) => {
                let args = args::DepthConvArgs { tiles, chain, ..self.decoder(decoder)? };
                self.spread("depth_conv", items, &args)
            }
        }
    }

    fn convolve(&mut self, map: &Map, conv: &Conv, chain: args::Chain) -> Result<()> {
        let (gemm, precision, outputs) = (Gemm::new(conv), self.precision, map.shape.channels);
        if !self.constants.weights.contains_key(&gemm.weight_key()) {
            let packed = Allocation::holding(self.stream, &conv::pack_weights(&gemm, &conv.geometry, precision))?;
            self.constants.weights.insert(gemm.weight_key(), packed);
        }
        let (tiles, rows) = self.tiles(map.tiles, gemm.phase_extent(map.shape.extent));
        let args = args::ConvArgs {
            tiles,
            chain,
            source: self.view(&conv.source),
            weights: self.constants.weights[&gemm.weight_key()].address,
            source_extent: pair(conv.source.shape.extent),
            target_extent: pair(map.shape.extent),
            taps: pair(gemm.taps),
            stride: [0, 1].map(|axis| gemm.stride_and_padding(axis).0 as i32),
            padding: [0, 1].map(|axis| gemm.stride_and_padding(axis).1 as i32),
            phases: pair(gemm.phases),
            periodic: conv.geometry.periodic.map(i32::from),
            resting_step: conv.zero_at_rest.map_or(-1, |step| step as i32),
            k_tiles: conv::k_tiles(&gemm, &conv.geometry, precision) as i32,
        };

        let (taps, phases, multiprocessors) = (cells(gemm.taps), cells(gemm.phases), self.gpu.multiprocessors);
        let likely_rows = phases * if tiles.count == 0 { rows } else { rows.div_ceil(TYPICAL_ACTIVE_SHARE) };
        let fits = |shape: &BlockShape| shape.shared_bytes(taps) <= self.gpu.shared_bytes;
        let chosen =
            self.forced_shape.unwrap_or_else(|| BlockShape::choose(precision, likely_rows, outputs, multiprocessors));
        // Every GPU that runs the kernels has room for the 64 × 64 block with the largest kernel.
        let shape = Some(chosen).filter(fits).unwrap_or(BlockShape { rows: 64, columns: 64 });
        let blocks = (shape.items(rows, outputs) * phases).min(BLOCKS_A_MULTIPROCESSOR * multiprocessors);
        let launch = LaunchShape { blocks, threads: conv::THREADS, shared_bytes: shape.shared_bytes(taps) };
        self.launches.push(self.gpu.launch(&shape.kernel(precision), launch, &args)?);
        Ok(())
    }

    /// All of the decoder's arguments but the tiles and the chain.
    fn decoder(&mut self, DepthConv { source, weight, bias, depth }: &DepthConv) -> Result<args::DepthConvArgs> {
        let &[deepest, outputs, inputs] = weight.shape() else { unreachable!("the shape is validated") };
        let (rows, columns) = (inputs.next_multiple_of(VECTOR) + 1, outputs.next_multiple_of(VECTOR));
        let mut table = vec![0.0_f32; deepest * rows * columns];
        for (filter, (weights, &bias)) in weight.values().chunks(inputs).zip(bias.values()).enumerate() {
            let column = &mut table[filter / outputs * rows * columns + filter % outputs..];
            column.iter_mut().step_by(columns).zip(weights).for_each(|(slot, &weight)| *slot = weight);
            column[(rows - 1) * columns] = bias;
        }
        let (source, weights) = (self.view(source), self.table(&table)?);
        let mut args = args::DepthConvArgs { source, weights, deepest: deepest as i32, ..Zeroable::zeroed() };
        if let Depth::Uniform(depth) = depth {
            args.uniform_depth = *depth as i32;
        } else {
            let schedule = self.program.schedule();
            (args.depths, args.grid) = (self.at(schedule.depths), patches(schedule.grid));
            args.order = if matches!(depth, Depth::OfWindow) { self.at(schedule.order) } else { 0 };
        }
        Ok(args)
    }

    fn norm(&mut self, norm: &NormStatistics) -> Result<()> {
        const CHANNELS_A_BLOCK: usize = 64;
        let (shape, (tiles, rows)) = (norm.source.shape, self.tiles(norm.tiles, norm.source.shape.extent));
        let (samples, chunks) = (rows / cells(shape.extent), cells(shape.extent).div_ceil(NORM_CHUNK_CELLS));
        let args = args::NormArgs {
            tiles,
            source: self.view(&norm.source),
            partial_sums: self.at(norm.partial_sums),
            weight: self.table(norm.weight.values())?,
            bias: self.table(norm.bias.values())?,
            scale: self.at(norm.scale.buffer),
            shift: self.at(norm.shift.buffer),
            epsilon: norm.epsilon,
            groups: norm.groups as i32,
            chunks: chunks as i32,
        };
        let (blocks, pair_bytes) = (samples * chunks * shape.channels.div_ceil(CHANNELS_A_BLOCK), 2 * size_of::<f64>());
        self.launch("norm_partial_sums", blocks, BLOCK_THREADS * VECTOR * pair_bytes, &args)?;
        self.launch("norm_finish", samples * norm.groups, BLOCK_THREADS * pair_bytes, &args)
    }

    fn residual(&mut self, Residual { samples, stencil, before, after, nu, target }: &Residual) -> Result<()> {
        let length = target.shape.elements();
        let [before, after, nu, target] = [before, after, nu, target].map(|tensor| self.at(tensor.buffer));
        let (advection, diffusion) = (stencil.advection as f32, stencil.diffusion as f32);
        let args = args::ResidualArgs {
            before,
            after,
            nu,
            target,
            advection,
            diffusion,
            cells: length as i32,
            samples: *samples as i32,
        };
        self.spread("burgers_residual", samples * length, &args)
    }

    fn allocate(&mut self, Allocate { divisors, estimate }: &Allocate) -> Result<()> {
        let schedule = self.program.schedule();
        let candidates = schedule.grid.count() * divisors.len();
        ensure!(candidates <= i32::MAX as usize, Input, "this grid has too many patches to allocate on a GPU");
        let args = args::AllocateArgs {
            difficulty: self.at(estimate.difficulty),
            divisors: self.table(divisors)?,
            control: self.at(self.program.ports.control),
            depths: self.at(estimate.depths),
            status: self.at(estimate.status),
            patches: schedule.grid.count() as i32,
            max_depth: divisors.len() as i32,
        };
        self.launch("allocate", schedule.samples, BLOCK_THREADS * size_of::<u32>(), &args)
    }

    fn pack(&mut self) -> Result<()> {
        let schedule = self.program.schedule();
        let [depths, order, rows, counts] =
            [schedule.depths, schedule.order, schedule.rows, schedule.counts].map(|id| self.at(id));
        let (patches, max_depth) = (schedule.patches() as i32, schedule.steps as i32);
        let args = args::PackArgs { depths, order, rows, counts, patches, max_depth };
        self.launch("pack", 1, (schedule.steps + 1) * size_of::<u32>(), &args)
    }

    fn gather(&mut self, Gather { windows, source, target }: &Gather) -> Result<()> {
        let args = args::GatherArgs {
            windows: self.windows(windows, Tiles::Windows { step: 0 }, target),
            source: self.at(source.buffer),
            target: self.at(target.buffer),
            one_cell: ([source.shape.extent, target.shape.extent] == [ONE_CELL; 2]).into(),
            unused: 0,
        };
        self.spread("gather", self.length(target), &args)
    }

    fn noise(&mut self, Noise { tiles, windows, step, sigma, target }: &Noise) -> Result<()> {
        let args = args::NoiseArgs {
            windows: self.windows(windows, *tiles, target),
            control: self.at(self.program.ports.control),
            target: self.at(target.buffer),
            sigma: *sigma as f32,
            step: *step as u32,
        };
        self.spread("noise", self.length(target), &args)
    }

    fn blend(&mut self, Blend { windows, base, refined, holds_fields, target }: &Blend) -> Result<()> {
        let schedule = self.program.schedule();
        let args = args::BlendArgs {
            windows: self.windows(windows, Tiles::Windows { step: 0 }, target),
            row_covers: self.table(&windows.covers(0))?,
            column_covers: self.table(&windows.covers(1))?,
            rows: self.at(schedule.rows),
            base: self.at(base.buffer),
            refined: self.at(refined.buffer),
            target: self.at(target.buffer),
            samples: schedule.samples as i32,
            holds_fields: (*holds_fields).into(),
        };
        self.spread("blend", self.length(target), &args)
    }

    fn launch(&mut self, kernel: &str, blocks: usize, shared_bytes: usize, args: &impl Pod) -> Result<()> {
        self.launches.push(self.gpu.launch(
            kernel,
            LaunchShape { blocks, threads: BLOCK_THREADS, shared_bytes },
            args,
        )?);
        Ok(())
    }

    /// Launches a kernel whose threads loop over at most `items` indices.
    fn spread(&mut self, kernel: &str, items: usize, args: &impl Pod) -> Result<()> {
        self.launch(
            kernel,
            items.div_ceil(BLOCK_THREADS).min(BLOCKS_A_MULTIPROCESSOR * self.gpu.multiprocessors),
            0,
            args,
        )
    }

    fn at(&self, buffer: BufferId) -> u64 {
        self.addresses[buffer.0]
    }

    fn length(&self, tensor: &Tensor) -> usize {
        self.program.buffers[tensor.buffer.0].length
    }

    /// The address of a copy of `values` on the device.
    fn table(&mut self, values: &[impl Pod]) -> Result<u64> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        if !self.constants.tables.contains_key(bytes) {
            self.constants.tables.insert(bytes.to_vec(), Allocation::holding(self.stream, bytes)?);
        }
        Ok(self.constants.tables[bytes].address)
    }

    fn view(&self, tensor: &Tensor) -> args::View {
        let format = match (tensor.layout, self.program.buffers[tensor.buffer.0].element, self.precision) {
            (Layout::Planar, ..) => Format::Planar,
            (_, Element::Activation, Precision::F16) => Format::PackedF16,
            _ => Format::PackedF32,
        };
        let strides = tensor.strides();
        args::View {
            data: self.at(tensor.buffer),
            sample_stride: strides.sample as i32,
            cell_stride: strides.cell as i32,
            channel_stride: strides.channel as i32,
            channels: tensor.shape.channels as i32,
            format: format as u32,
            unused: 0,
        }
    }

    fn chain(&mut self, map: &Map) -> Result<args::Chain> {
        let channels = map.shape.channels as i32;
        let mut chain = args::Chain { length: map.chain.len() as i32, channels, ..Zeroable::zeroed() };
        for (index, stage) in map.chain.iter().enumerate() {
            let (operation, view) = match stage {
                Stage::Unary(function) => (unary(*function), args::View::zeroed()),
                Stage::Tensor(how, tensor) => (combine(*how), self.view(tensor)),
                Stage::Store(tensor) => (Operation::Store, self.view(tensor)),
                Stage::Channels(how, values) => {
                    let (data, format) = (self.table(values)?, Format::PackedF32 as u32);
                    (combine(*how), args::View { data, channel_stride: 1, channels, format, ..Zeroable::zeroed() })
                }
            };
            chain.stages[index] = args::Stage { view, operation: operation as u32, unused: 0 };
        }
        Ok(chain)
    }

    /// A list of tiles over tensors of `extent`, and the most rows that it can have.
    fn tiles(&self, tiles: Tiles, extent: Extent) -> (args::Tiles, usize) {
        let mut list = args::Tiles { grid: patches(PatchGrid { extent, patch: extent }), ..Zeroable::zeroed() };
        let step = match tiles {
            Tiles::Dense { samples } => {
                return (args::Tiles { fixed_count: samples as i32, ..list }, samples * cells(extent));
            }
            Tiles::Windows { step } | Tiles::Patches { step, .. } => step,
        };
        let (schedule, mut sides) = (self.program.schedule(), extent);
        list.count = self.at(schedule.counts) + (step * size_of::<u32>()) as u64;
        if let Tiles::Patches { margin, .. } = tiles {
            (list.order, list.depths) = (self.at(schedule.order), self.at(schedule.depths));
            (list.grid, list.margin) = (patches(schedule.grid), pair(margin));
            sides = [0, 1].map(|axis| schedule.grid.patch[axis] + 2 * margin[axis]);
        }
        (list, schedule.patches() * cells(sides))
    }

    fn windows(&self, windows: &Windows, tiles: Tiles, target: &Tensor) -> args::Windows {
        let args::Tiles { count, fixed_count, .. } = self.tiles(tiles, windows.extent()).0;
        args::Windows {
            order: if count == 0 { 0 } else { self.at(self.program.schedule().order) },
            count,
            grid: patches(windows.grid),
            halo: pair(windows.halo),
            periodic: windows.periodic.map(i32::from),
            fixed_count,
            channels: target.shape.channels as i32,
        }
    }
}

fn patches(grid: PatchGrid) -> args::Patches {
    args::Patches { extent: pair(grid.extent), patch: pair(grid.patch), counts: pair(grid.counts()) }
}

fn unary(function: Unary) -> Operation {
    match function {
        Unary::Gelu => Operation::Gelu,
        Unary::Tanh => Operation::Tanh,
        Unary::Sin => Operation::Sin,
        Unary::Exp => Operation::Exp,
        Unary::Log => Operation::Log,
    }
}

fn combine(how: Combine) -> Operation {
    match how {
        Combine::Add => Operation::Add,
        Combine::Subtract => Operation::Subtract,
        Combine::SubtractFrom => Operation::SubtractFrom,
        Combine::Multiply => Operation::Multiply,
    }
}
