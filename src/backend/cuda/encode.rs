//! Turns a program's kernels into launches.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;

use super::Variant;
use super::args::{self, BLOCK_THREADS, Format, Operation, VECTOR, pair};
use super::conv::ConvPlan;
use super::gpu::{Allocation, Gpu, Launch, LaunchShape};
use super::stopwatch::Stopwatch;
use super::tune::Tuning;
use crate::adapt::grid::PatchGrid;
use crate::adapt::windows::Windows;
use crate::backend::gemm::WeightKey;
use crate::compile::program::{
    Blend, BufferId, Combine, Depth, DepthConv, Gather, Head, Kernel, Layout, Map, MatrixKey, Noise, Program, Stage,
    Tensor, Tiles, Work,
};
use crate::error::{Result, ensure};
use crate::model::graph::{PoolKind, Unary};
use crate::model::shape::{Extent, ONE_CELL, cells};
use crate::options::Precision;

/// Kernels that walk a list loop over it, so a launch needs only enough blocks to keep the chip full.
const BLOCKS_A_MULTIPROCESSOR: usize = 8;

/// What a model's programs share: the weights and small tables on the device, and the timed block shapes.
pub struct Constants {
    pub weights: HashMap<WeightKey, Allocation>,
    pub matrices: HashMap<MatrixKey, Allocation>,
    pub tables: HashMap<Vec<u8>, Allocation>,
    pub tuning: Tuning,
}

/// One kernel of a program.
pub struct Encoded {
    pub launches: Vec<Launch>,
    pub plan: Option<ConvPlan>,
}

pub struct Encoder<'a> {
    pub gpu: &'a Gpu,
    pub stream: &'a Arc<CudaStream>,
    pub stopwatch: &'a Stopwatch,
    pub precision: Precision,
    pub variant: Variant,
    pub program: &'a Program,
    /// Of each buffer.
    pub addresses: &'a [u64],
    pub constants: &'a mut Constants,
    /// The memory outside the arena that the launches use.
    pub owned: &'a mut Vec<Allocation>,
    /// The address and the size of the one of those that holds the splits of K.
    pub workspace: (u64, usize),
    /// Where convolutions have left the moments of the tensors that are yet to be normalised.
    pub moments: Vec<(BufferId, u64)>,
    /// Of the kernel that is being encoded.
    pub launches: Vec<Launch>,
}

impl Encoder<'_> {
    pub fn encode(&mut self, index: usize) -> Result<Encoded> {
        let mut plan = None;
        match &self.program.kernels[index].work {
            Work::Map(map) => plan = self.map(map, &self.program.kernels[index + 1..])?,
            Work::Stencil(stencil) => self.stencil(stencil)?,
            Work::Transform(transform) => self.transform(transform)?,
            Work::Descend(descend) => self.descend(descend)?,
            Work::Score(score) => self.score(score)?,
            Work::Carry(carry) => self.carry(carry)?,
            Work::Settle(settle) => self.settle(settle)?,
            Work::Schedule(allocate) => self.schedule(allocate.as_ref())?,
            Work::Gather(gather) => self.gather(gather)?,
            Work::Noise(noise) => self.noise(noise)?,
            Work::Blend(blend) => self.blend(blend)?,
        }
        Ok(Encoded { launches: std::mem::take(&mut self.launches), plan })
    }

    fn map(&mut self, map: &Map, later: &[Kernel]) -> Result<Option<ConvPlan>> {
        let (chain, tiles) = (self.chain(map)?, self.tiles(map.tiles, map.shape.extent));
        let (capacity, area) = self.extent_of(map.tiles, map.shape.extent);
        let items = capacity * area * map.shape.channels.div_ceil(VECTOR);
        ensure!(items <= i32::MAX as usize, Input, "this batch has too many cells for one launch; use a smaller one");
        match &map.head {
            Head::Conv(conv) => return self.convolve(map, conv, later).map(Some),
            Head::Norm(norm) => self.normalise(map, norm)?,
            Head::LayerNorm { source, epsilon } => {
                let team = 1 << map.shape.channels.div_ceil(VECTOR).ilog2().min(5);
                let (source, epsilon) = (self.view(source), *epsilon as f32);
                self.spread(
                    "layer_norm",
                    capacity * area * team as usize,
                    &args::LayerNormArgs { tiles, chain, source, epsilon, team },
                )?;
            }
            Head::Axis(axis) => self.axis(map, axis)?,
            Head::Mix(mix) => self.mix(map, mix)?,
            Head::Attention { source, heads } => self.attention(map, source, *heads)?,
            Head::Concat(tensors) => {
                let mut sources = [args::View::zeroed(); _];
                sources.iter_mut().zip(tensors).for_each(|(view, tensor)| *view = self.view(tensor));
                let source_count = tensors.len() as i32;
                self.spread("concat", items, &args::ConcatArgs { tiles, chain, sources, source_count, unused: 0 })?;
            }
            Head::Pool { source, kind, size } => {
                let (source_extent, size, takes_max) =
                    (pair(source.shape.extent), pair(*size), (*kind == PoolKind::Max).into());
                let args = args::PoolArgs {
                    tiles,
                    chain,
                    source: self.view(source),
                    source_extent,
                    size,
                    takes_max,
                    unused: 0,
                };
                self.spread("pool", items, &args)?;
            }
            Head::DepthConv(decoder) => {
                let args = args::DepthConvArgs { tiles, chain, ..self.decoder(decoder)? };
                self.spread("depth_conv", items, &args)?;
            }
        }
        Ok(None)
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

    pub(super) fn launch(&mut self, kernel: &str, blocks: usize, shared_bytes: usize, args: &impl Pod) -> Result<()> {
        self.launches.push(self.gpu.launch(
            kernel,
            LaunchShape { blocks, threads: BLOCK_THREADS, shared_bytes },
            args,
        )?);
        Ok(())
    }

    /// Launches a kernel whose threads loop over at most `items` indices.
    pub(super) fn spread(&mut self, kernel: &str, items: usize, args: &impl Pod) -> Result<()> {
        self.launch(
            kernel,
            items.div_ceil(BLOCK_THREADS).min(BLOCKS_A_MULTIPROCESSOR * self.gpu.multiprocessors),
            0,
            args,
        )
    }

    pub(super) fn own(&mut self, allocation: Allocation) -> u64 {
        let address = allocation.address;
        self.owned.push(allocation);
        address
    }

    /// Memory that nothing else uses.
    pub(super) fn scratch(&mut self, bytes: usize) -> Result<u64> {
        Ok(self.own(Allocation::new(self.stream, bytes)?))
    }

    /// Memory that the next kernel of the program may reuse.
    pub(super) fn workspace(&mut self, bytes: usize) -> Result<u64> {
        if bytes > self.workspace.1 || self.variant.separate_buffers {
            self.workspace = (self.scratch(bytes)?, bytes);
        }
        Ok(self.workspace.0)
    }

    pub(super) fn count_deeper_than(&self, step: usize) -> u64 {
        self.at(self.program.schedule().counts) + (step * size_of::<u32>()) as u64
    }

    pub(super) fn at(&self, buffer: BufferId) -> u64 {
        self.addresses[buffer.0]
    }

    fn length(&self, tensor: &Tensor) -> usize {
        self.program.buffers[tensor.buffer.0].length
    }

    /// The address of a copy of `values` on the device.
    pub(super) fn table(&mut self, values: &[impl Pod]) -> Result<u64> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        if !self.constants.tables.contains_key(bytes) {
            self.constants.tables.insert(bytes.to_vec(), Allocation::holding(self.stream, bytes)?);
        }
        Ok(self.constants.tables[bytes].address)
    }

    pub(super) fn view(&self, tensor: &Tensor) -> args::View {
        let format = match (tensor.layout, self.precision) {
            (Layout::Planar, _) => Format::Planar,
            (_, Precision::F16) => Format::PackedF16,
            (_, Precision::Bf16) => Format::PackedBf16,
            (_, Precision::F32) => Format::PackedF32,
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

    pub(super) fn chain(&mut self, map: &Map) -> Result<args::Chain> {
        let channels = map.shape.channels as i32;
        let mut chain = args::Chain { length: map.chain.len() as i32, channels, ..Zeroable::zeroed() };
        for (index, stage) in map.chain.iter().enumerate() {
            let (operation, view) = match stage {
                Stage::Unary(function) => (unary(*function), args::View::zeroed()),
                Stage::Tensor(how, tensor) => (combine(*how), self.view(tensor)),
                Stage::Mask(step) => {
                    let schedule = self.program.schedule();
                    (chain.grid, chain.stages[index].step) = (patches(schedule.grid), *step as u32);
                    (Operation::Mask, args::View { data: self.at(schedule.depths), ..Zeroable::zeroed() })
                }
                Stage::Store(tensor) => (Operation::Store, self.view(tensor)),
                Stage::Channels(how, values) => (combine(*how), self.constants_view(values, channels, 0)?),
                Stage::Cells(values) => {
                    (Operation::Add, self.constants_view(values, channels, values.len() / cells(map.shape.extent))?)
                }
            };
            chain.stages[index] = args::Stage { view, operation: operation as u32, ..chain.stages[index] };
        }
        Ok(chain)
    }

    /// Values that are the same in every sample.
    fn constants_view(&mut self, values: &[f32], channels: i32, cell_stride: usize) -> Result<args::View> {
        let (data, format, cell_stride) = (self.table(values)?, Format::PackedF32 as u32, cell_stride as i32);
        Ok(args::View { data, cell_stride, channel_stride: 1, channels, format, ..Zeroable::zeroed() })
    }

    /// A list of tiles over tensors of `extent`.
    pub(super) fn tiles(&self, tiles: Tiles, extent: Extent) -> args::Tiles {
        let whole = args::Tiles { grid: patches(PatchGrid { extent, patch: extent }), ..Zeroable::zeroed() };
        match tiles {
            Tiles::Dense { samples } => args::Tiles { fixed_count: samples as i32, ..whole },
            Tiles::Windows { step } => args::Tiles { count: self.count_deeper_than(step), ..whole },
            Tiles::Running => {
                args::Tiles { order: self.at(self.program.schedule().order), count: self.count_deeper_than(0), ..whole }
            }
            Tiles::Patches { step, margin } => {
                let schedule = self.program.schedule();
                let (order, depths, count) =
                    (self.at(schedule.order), self.at(schedule.depths), self.count_deeper_than(step));
                args::Tiles { order, depths, count, grid: patches(schedule.grid), margin: pair(margin), ..whole }
            }
        }
    }

    /// The most tiles that such a list can have, and the rows of each.
    pub(super) fn extent_of(&self, tiles: Tiles, extent: Extent) -> (usize, usize) {
        match tiles {
            Tiles::Dense { samples } => (samples, cells(extent)),
            Tiles::Windows { .. } | Tiles::Running => (self.program.schedule().patches(), cells(extent)),
            Tiles::Patches { margin, .. } => {
                let schedule = self.program.schedule();
                (schedule.patches(), cells([0, 1].map(|axis| schedule.grid.patch[axis] + 2 * margin[axis])))
            }
        }
    }

    fn windows(&self, windows: &Windows, tiles: Tiles, target: &Tensor) -> args::Windows {
        let args::Tiles { count, fixed_count, .. } = self.tiles(tiles, windows.extent());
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

pub fn patches(grid: PatchGrid) -> args::Patches {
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
