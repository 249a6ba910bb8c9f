//! The launches of convolutions, and of the GroupNorms whose statistics they gather.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::args::{self, BLOCK_THREADS, ConvArgs, Format, MOMENT_ROWS, Moments, Operation, VECTOR, pair};
use super::blocks::{BlockShape, Problem, THREADS};
use super::encode::Encoder;
use super::gpu::{Allocation, Gpu, Launch, LaunchShape};
use super::{tune, weights};
use crate::backend::Execution;
use crate::backend::gemm::{Gemm, depthwise_weights};
use crate::compile::program::{Conv, Head, Kernel, Map, NORM_CHUNK_CELLS, Norm, Stage, Tiles, Work};
use crate::error::Result;
use crate::model::shape::cells;

/// A dense layer has a block for each item up to this many a multiprocessor, so that the hardware balances them.
pub const MOST_BLOCKS_A_MULTIPROCESSOR: usize = 16;

/// How a convolution runs for each length of its list.
pub struct ConvPlan {
    problem: Problem,
    /// By the length of the list. A dense layer has one.
    shapes: Arc<[BlockShape]>,
    blocks: usize,
}

impl ConvPlan {
    pub fn execution(&self, tiles: usize) -> Execution {
        let (shape, splits) = (self.shapes[tiles.min(self.shapes.len() - 1)], self.problem.splits());
        Execution {
            method: if splits > 1 { format!("conv {shape}, split {splits}") } else { format!("conv {shape}") },
            launches: 1 + usize::from(splits > 1),
            flops: Some(self.problem.flops(shape, tiles)),
            working_blocks: Some(self.problem.items(shape, tiles).min(self.blocks)),
        }
    }
}

impl Encoder<'_> {
    /// `later` is the kernels that follow.
    pub(super) fn convolve(&mut self, map: &Map, conv: &Conv, later: &[Kernel]) -> Result<ConvPlan> {
        let gemm = Gemm::new(conv);
        if !self.constants.weights.contains_key(&gemm.weight_key()) {
            let packed = Allocation::holding(self.stream, &weights::pack(&gemm, &conv.geometry, self.precision))?;
            self.constants.weights.insert(gemm.weight_key(), packed);
        }
        let mut args = self.conv_args(map, conv, self.constants.weights[&gemm.weight_key()].address)?;
        let (tiles, area) = self.extent_of(map.tiles, gemm.phase_extent(map.shape.extent));
        let (precision, outputs, k_tiles) = (self.precision, map.shape.channels, args.k_tiles as usize);
        let (taps, phases, dense) = (cells(gemm.taps), cells(gemm.phases), args.tiles.count == 0);
        let whole = Problem { precision, area, outputs, taps, phases, k_tiles, split_tiles: k_tiles };
        let problem = match (dense, self.variant.splits) {
            (true, Some(splits)) => Problem { split_tiles: k_tiles.div_ceil(splits), ..whole },
            (true, None) => whole.split_for(tiles),
            (false, _) => whole,
        };
        args.split_tiles = problem.split_tiles as i32;

        let sum_of_splits =
            (problem.splits() > 1).then(|| self.divert(map, &mut args, problem.splits())).transpose()?;
        if let (1, 1, Some(norm)) = (problem.splits(), phases, normalised_next(map, later)) {
            let vectors = tiles * area / MOMENT_ROWS * outputs / VECTOR;
            args.moments = self.scratch(vectors * size_of::<Moments>())?;
            self.moments.push((norm.source.buffer, args.moments));
        }

        let shapes =
            if dense { Arc::from([self.shape(&problem, tiles, &args)?]) } else { self.shapes(&problem, tiles, &args)? };
        if !dense {
            args.shapes = self.table(&Vec::from_iter(shapes.iter().map(|shape| shape.0)))?;
        }
        args.shape = shapes[0].0.into();
        let lengths = (if dense { tiles } else { 0 }..).zip(shapes.iter().copied());
        let launch = conv_launch(self.gpu, &problem, lengths, &args)?;
        let blocks = launch.shape.blocks;
        self.launches.push(launch);
        if let Some(sum) = sum_of_splits {
            self.spread("add_splits", tiles * cells(map.shape.extent) * outputs.div_ceil(VECTOR), &sum)?;
        }
        Ok(ConvPlan { problem, shapes, blocks })
    }

    /// `items` is the most vectors of channels that it computes.
    pub(super) fn depthwise(&mut self, map: &Map, conv: &Conv, items: usize) -> Result<()> {
        let weights = self.table(&depthwise_weights(conv, map.shape.channels.next_multiple_of(VECTOR)))?;
        let args = self.conv_args(map, conv, weights)?;
        self.spread("depthwise", items, &args)
    }

    fn conv_args(&mut self, map: &Map, conv: &Conv, weights: u64) -> Result<ConvArgs> {
        let gemm = Gemm::new(conv);
        let mut tiles = self.tiles(map.tiles, gemm.phase_extent(map.shape.extent));
        if let Some(depth) = conv.only_depth {
            tiles.count = self.count_deeper_than(depth - 1);
            tiles.skipped = if depth < self.program.schedule().steps { self.count_deeper_than(depth) } else { 0 };
        }
        Ok(ConvArgs {
            tiles,
            chain: self.chain(map)?,
            source: self.view(&conv.source),
            weights,
            source_extent: pair(conv.source.shape.extent),
            target_extent: pair(map.shape.extent),
            taps: pair(gemm.taps),
            stride: [0, 1].map(|axis| gemm.stride_and_padding(axis).0 as i32),
            padding: [0, 1].map(|axis| gemm.stride_and_padding(axis).1 as i32),
            dilation: pair(conv.geometry.dilation),
            phases: pair(gemm.phases),
            periodic: conv.geometry.periodic.map(i32::from),
            resting_step: conv.zero_at_rest.map_or(-1, |step| step as i32),
            k_tiles: weights::k_tiles(&gemm, &conv.geometry, self.precision) as i32,
            ..Zeroable::zeroed()
        })
    }

    /// Makes each split store its sums in f32, and returns the kernel that adds them up and runs the chain.
    fn divert(&mut self, map: &Map, args: &mut ConvArgs, splits: usize) -> Result<args::AddSplitsArgs> {
        let pitch = map.shape.channels.next_multiple_of(VECTOR);
        let sample = cells(map.shape.extent) * pitch;
        let source = args::View {
            data: self.workspace(splits * args.tiles.fixed_count as usize * sample * size_of::<f32>())?,
            sample_stride: sample as i32,
            cell_stride: pitch as i32,
            channel_stride: 1,
            channels: args.chain.channels,
            format: Format::PackedF32 as u32,
            unused: 0,
        };
        let (tiles, chain) = (self.tiles(map.tiles, map.shape.extent), args.chain);
        args.chain.stages[0] = args::Stage { view: source, operation: Operation::Store as u32, operand: 0 };
        args.chain.length = 1;
        Ok(args::AddSplitsArgs { tiles, chain, source, splits: splits as i32, unused: 0 })
    }

    fn shape(&mut self, problem: &Problem, tiles: usize, args: &ConvArgs) -> Result<BlockShape> {
        let default = problem.default_shape(&problem.shapes(self.gpu), tiles, self.gpu.multiprocessors);
        Ok(self.chosen_shape(problem, tiles, args)?.unwrap_or(default))
    }

    /// The shape for each length of a list, from none to `capacity`.
    fn shapes(&mut self, problem: &Problem, capacity: usize, args: &ConvArgs) -> Result<Arc<[BlockShape]>> {
        let (mut table, fitting) = (Vec::with_capacity(capacity + 1), problem.shapes(self.gpu));
        while table.len() <= capacity {
            let last = tune::timed_length(table.len()).min(capacity);
            let chosen = self.chosen_shape(problem, last, args)?;
            let default = |tiles: usize| problem.default_shape(&fitting, tiles.max(1), self.gpu.multiprocessors);
            table.extend((table.len()..=last).map(|tiles| chosen.unwrap_or_else(|| default(tiles))));
        }
        Ok(table.into())
    }

    /// A shape that is forced, or saved, or timed now.
    fn chosen_shape(&mut self, problem: &Problem, tiles: usize, args: &ConvArgs) -> Result<Option<BlockShape>> {
        let (fitting, tuning) = (problem.shapes(self.gpu), &mut self.constants.tuning);
        let forced = self.variant.block_shape.filter(|shape| fitting.contains(shape));
        let known = forced.or_else(|| tuning.choice(problem, tiles, &fitting));
        if known.is_some() || !self.variant.tune {
            return Ok(known);
        }
        // No schedule exists yet, so the first patches stand in for the listed ones.
        let list = args::Tiles { grid: args.tiles.grid, fixed_count: tiles as i32, ..Zeroable::zeroed() };
        let time = |shape: BlockShape| {
            let args = ConvArgs { tiles: list, shape: shape.0.into(), resting_step: -1, ..*args };
            let launch = conv_launch(self.gpu, problem, [(tiles, shape)].into_iter(), &args)?;
            // SAFETY: the addresses are those of the real launch, and timing waits for this one.
            self.stopwatch.time_in_a_row(self.stream, || unsafe { launch.enqueue(self.stream) })
        };
        tuning.race(problem, tiles, &fitting, time).map(Some)
    }

    pub(super) fn normalise(&mut self, map: &Map, norm: &Norm) -> Result<()> {
        const CHANNELS_A_BLOCK: usize = 64;
        const CELLS_A_THREAD: usize = 4;
        let ((samples, area), channels) = (self.extent_of(map.tiles, map.shape.extent), map.shape.channels);
        let vectors = channels.div_ceil(VECTOR);
        // Each block of a sample repeats the last sums of its statistics, so there are no more than fill the chip.
        let slices = (area.div_ceil(CELLS_A_THREAD) * vectors).div_ceil(BLOCK_THREADS);
        let slices = slices.min((2 * self.gpu.multiprocessors).div_ceil(samples));
        let mut args = args::NormArgs {
            tiles: self.tiles(map.tiles, map.shape.extent),
            chain: self.chain(map)?,
            source: self.view(&norm.source),
            weight: self.table(norm.weight.values())?,
            bias: self.table(norm.bias.values())?,
            epsilon: norm.epsilon,
            groups: norm.groups as i32,
            team: 1 << (BLOCK_THREADS / norm.groups).max(1).ilog2(),
            slices: slices as i32,
            ..Zeroable::zeroed()
        };
        if let Some(index) = self.moments.iter().position(|gathered| gathered.0 == norm.source.buffer) {
            (args.moments, args.chunks, args.units) =
                (self.moments.swap_remove(index).1, (area / MOMENT_ROWS) as i32, vectors as i32);
        } else {
            let chunks = area.div_ceil(NORM_CHUNK_CELLS);
            args.moments = self.scratch(samples * chunks * channels * size_of::<Moments>())?;
            (args.chunks, args.units) = (chunks as i32, channels as i32);
            let blocks = samples * chunks * channels.div_ceil(CHANNELS_A_BLOCK);
            self.launch("channel_moments", blocks, BLOCK_THREADS * VECTOR * size_of::<Moments>(), &args)?;
        }
        let shared_bytes = BLOCK_THREADS * size_of::<Moments>() + 2 * vectors * VECTOR * size_of::<f32>();
        self.launch("normalise", samples * slices, shared_bytes, &args)
    }
}

/// A launch that serves each of these lengths of the list, with its shape.
fn conv_launch(
    gpu: &Gpu,
    problem: &Problem,
    lengths: impl Iterator<Item = (usize, BlockShape)> + Clone,
    args: &ConvArgs,
) -> Result<Launch> {
    let shapes = || lengths.clone().map(|(_, shape)| shape);
    let (kernel, by_registers) = shapes().min().expect("a list has a length").kernel(problem.precision);
    let shared_bytes = shapes().map(|shape| shape.shared_bytes(problem.taps)).max().unwrap_or(0);
    let items = lengths.clone().map(|(tiles, shape)| problem.items(shape, tiles)).max().unwrap_or(1);
    // A list may turn out short, and every block that does not fit on the chip would then queue up only to leave.
    let resident = (gpu.shared_bytes / shared_bytes).min(by_registers);
    let most = gpu.multiprocessors * if args.tiles.count == 0 { MOST_BLOCKS_A_MULTIPROCESSOR } else { resident };
    gpu.launch(&kernel, LaunchShape { blocks: items.min(most), threads: THREADS, shared_bytes }, args)
}

/// The GroupNorm that reads a convolution's result, if the convolution can gather its statistics.
fn normalised_next<'a>(map: &Map, later: &'a [Kernel]) -> Option<&'a Norm> {
    let Some(Stage::Store(result)) = map.chain.last() else { return None };
    let whole_chunks = cells(map.shape.extent).is_multiple_of(MOMENT_ROWS) && map.only_depth().is_none();
    if !whole_chunks || matches!(map.tiles, Tiles::Patches { .. }) {
        return None;
    }
    for kernel in later {
        let Work::Map(next) = &kernel.work else { continue };
        match &next.head {
            Head::Norm(norm) if norm.source == *result => {
                let whole_vectors = (map.shape.channels / norm.groups).is_multiple_of(VECTOR);
                return (whole_vectors && next.tiles == map.tiles).then_some(norm);
            }
            _ if next.chain.iter().any(|stage| matches!(stage, Stage::Store(other) if other == result)) => break,
            _ => {}
        }
    }
    None
}
