//! The launches of convolutions.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::args::{self, ConvArgs, Format, Operation, VECTOR, triple};
use super::blocks::{Band, BlockShape, Problem};
use super::encoder::Encoder;
use super::gpu::Allocation;
use super::staged::{Cut, StagedPlan};
use super::weights;
use crate::backend::Execution;
use crate::backend::gemm::Gemm;
use crate::compile::program::{Conv, FusedKernel, Kernel, Tensor, Tiles};
use crate::domain::{AXES, Extent, NO_MARGIN, PatchGrid, Sparse, cells};
use crate::error::Result;

/// How a convolution runs for each length of its list.
pub enum ConvPlan {
    Gemm(GemmPlan),
    Staged(Box<StagedPlan>),
    /// For a kernel that has no list, or that runs in the launch of another.
    Fixed(Execution),
}

impl ConvPlan {
    pub fn execution(&self, tiles: usize) -> Execution {
        match self {
            Self::Gemm(plan) => plan.execution(tiles),
            Self::Staged(plan) => plan.execution(tiles),
            Self::Fixed(execution) => execution.clone(),
        }
    }
}

pub struct GemmPlan {
    problem: Problem,
    /// The block shape for each length of the list. A dense layer has one.
    shapes: Arc<[BlockShape]>,
    blocks: usize,
}

impl GemmPlan {
    fn execution(&self, tiles: usize) -> Execution {
        let shape = self.shapes[tiles.min(self.shapes.len() - 1)];
        let splits = self.problem.splits();
        Execution {
            method: if splits > 1 { format!("conv {shape}, split {splits}") } else { format!("conv {shape}") },
            flops: Some(self.problem.flops(shape, tiles)),
            working_blocks: Some(self.problem.items(shape, tiles).min(self.blocks)),
            ..Execution::default()
        }
    }
}

impl Encoder<'_> {
    /// `later` is the kernels that follow.
    pub(super) fn convolve(&mut self, fused: &FusedKernel, conv: &Conv, later: &[Kernel]) -> Result<ConvPlan> {
        match Cut::of(fused, conv, self.precision).filter(|_| self.variant.block_shape.is_none()) {
            Some(cut) => self.staged(fused, conv, cut, later).map(Box::new).map(ConvPlan::Staged),
            None => self.implicit_gemm(fused, conv, later).map(ConvPlan::Gemm),
        }
    }

    fn implicit_gemm(&mut self, fused: &FusedKernel, conv: &Conv, later: &[Kernel]) -> Result<GemmPlan> {
        let gemm = Gemm::new(conv);
        if !self.constants.weights.contains_key(&gemm.weight_key()) {
            let packed = Allocation::holding(self.stream, &weights::pack(&gemm, &conv.geometry, self.precision))?;
            self.constants.weights.insert(gemm.weight_key(), packed);
        }
        let mut args = self.conv_args(fused, conv, self.constants.weights[&gemm.weight_key()].address)?;
        let (tiles, area) = self.extent_of(fused.tiles, gemm.phase_extent(fused.shape.extent));
        let outputs = fused.shape.channels;
        let k_tiles = args.k_tiles as usize;
        let phases = cells(gemm.phases);
        let taps = cells(gemm.taps);
        let band = Band::of(&conv.geometry);
        let whole =
            Problem { precision: self.precision, area, outputs, band, taps, phases, k_tiles, split_tiles: k_tiles };
        let dense = args.tiles.count == 0;
        let problem = match (dense, self.variant.splits) {
            (true, Some(splits)) => Problem { split_tiles: k_tiles.div_ceil(splits), ..whole },
            (true, None) => whole.split_for(tiles),
            (false, _) => whole,
        };
        args.split_tiles = problem.split_tiles as i32;

        let sum_of_splits =
            (problem.splits() > 1).then(|| self.divert(fused, &mut args, problem.splits())).transpose()?;
        if problem.splits() == 1 && phases == 1 {
            args.moments = self.moments_for_norm(fused, later)?;
        }

        let (shapes, launch) = self.conv_launch(&problem, tiles, args)?;
        let blocks = launch.shape.blocks;
        self.launches.push(launch);
        if let Some(sum) = sum_of_splits {
            self.launch_grid_stride("add_splits", tiles * cells(fused.shape.extent) * outputs.div_ceil(VECTOR), &sum)?;
        }
        Ok(GemmPlan { problem, shapes, blocks })
    }

    /// `items` is the most vectors of channels that it computes.
    pub(super) fn depthwise(&mut self, fused: &FusedKernel, conv: &Conv, items: usize) -> Result<()> {
        let weights = self.table(&weights::depthwise(conv, fused.shape.channels.next_multiple_of(VECTOR)))?;
        let args = self.conv_args(fused, conv, weights)?;
        self.launch_grid_stride("depthwise", items, &args)
    }

    fn conv_args(&mut self, fused: &FusedKernel, conv: &Conv, weights: u64) -> Result<ConvArgs> {
        let gemm = Gemm::new(conv);
        let band = Band::of(&conv.geometry);
        Ok(ConvArgs {
            tiles: self.tiles_of_conv(conv, gemm.phase_tiles(fused.tiles), gemm.phase_extent(fused.shape.extent)),
            epilogue: self.epilogue(fused)?,
            source: self.conv_source(conv),
            weights,
            target_sides: triple(fused.shape.extent),
            phases: gemm.phases.into(),
            taps: triple(gemm.taps),
            stride: AXES.map(|axis| gemm.stride_and_padding(axis).0 as i32),
            padding: AXES.map(|axis| gemm.stride_and_padding(axis).1 as i32),
            dilation: triple(conv.geometry.dilation),
            k_tiles: weights::k_tiles(&gemm, &conv.geometry, self.precision) as i32,
            band_inputs: band.inputs as i32,
            band_outputs: band.outputs as i32,
            ..Zeroable::zeroed()
        })
    }

    pub(super) fn tiles_of_conv(&self, conv: &Conv, list: Tiles, extent: Extent) -> args::Tiles {
        let mut tiles = self.tiles(list, extent);
        if let Some(depth) = conv.only_depth {
            tiles.count = self.count_deeper_than(depth - 1);
            tiles.skipped = if depth < self.schedule().steps { self.count_deeper_than(depth) } else { 0 };
        }
        tiles
    }

    pub(super) fn conv_source(&self, conv: &Conv) -> args::ConvSource {
        args::ConvSource {
            edges: conv.geometry.edges.map(args::edge_of),
            has_rings: (!conv.zero_at_rest).into(),
            ..self.source(&conv.source, conv.source_step)
        }
    }

    /// A tensor in which a kernel looks up cells of the field. If it is sparse, it holds the patches of `step`.
    pub(super) fn source(&self, tensor: &Tensor, step: usize) -> args::ConvSource {
        let storage =
            tensor.sparse.unwrap_or(Sparse { grid: PatchGrid::whole(tensor.shape.extent), margin: NO_MARGIN });
        args::ConvSource {
            view: self.view(tensor),
            readable: tensor.sparse.map_or(0, |_| self.count_deeper_than(step)),
            grid: storage.grid.into(),
            margin: triple(storage.margin),
            ..Zeroable::zeroed()
        }
    }

    /// Makes each split store its sums in f32, and returns the kernel that adds them up and runs the epilogue.
    fn divert(&mut self, fused: &FusedKernel, args: &mut ConvArgs, splits: usize) -> Result<args::AddSplitsArgs> {
        let pitch = fused.shape.channels.next_multiple_of(VECTOR);
        let sample = cells(fused.shape.extent) * pitch;
        let source = args::View {
            data: self.workspace(splits * args.tiles.fixed_count as usize * sample * size_of::<f32>())?,
            sample_stride: sample as i32,
            cell_stride: pitch as i32,
            channel_stride: 1,
            channels: args.epilogue.channels,
            format: Format::PackedF32 as u32,
            unused: 0,
        };
        let tiles = self.tiles(fused.tiles, fused.shape.extent);
        let epilogue = args.epilogue;
        args.epilogue.ops[0] = args::EpilogueOp { view: source, operation: Operation::Store as u32, operand: 0 };
        args.epilogue.length = 1;
        Ok(args::AddSplitsArgs { tiles, epilogue, source, splits: splits as i32, unused: 0 })
    }
}
