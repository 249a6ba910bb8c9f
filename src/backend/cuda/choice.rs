//! Chooses a convolution's block shapes, and the launch that runs them.
//!
//! A list's length is known only on the device, so one launch serves every length. The shape of the longest list fixes
//! that launch's kernel, shared memory and blocks, and each shorter list takes a shape that is no larger. Tuning times
//! each shape in the launch that it would really run in.

use std::sync::Arc;

use super::args::ConvArgs;
use super::blocks::{BlockShape, Problem, THREADS};
use super::encoder::Encoder;
use super::gpu::{Allocation, Gpu, Launch, LaunchShape};
use super::tune::{self, Setting};
use crate::error::{Result, ensure};

/// A dense layer has a block for each item up to this many a multiprocessor, so that the hardware balances them.
pub const MAX_BLOCKS_A_MULTIPROCESSOR: usize = 16;

/// A convolution whose shapes are still to be chosen.
struct Layer<'a> {
    problem: &'a Problem,
    /// The most tiles that it can have.
    capacity: usize,
    args: ConvArgs,
    /// The shape whose kernel it must run in, whatever its own.
    forced_launch: Option<BlockShape>,
}

impl Layer<'_> {
    fn is_dense(&self) -> bool {
        self.args.tiles.count == 0
    }

    /// The shapes that can run in the launch whose longest list takes `largest`.
    fn shapes_within(&self, gpu: &Gpu, largest: BlockShape) -> Vec<BlockShape> {
        let mut shapes = self.problem.shapes(gpu);
        shapes.retain(|&shape| if self.is_dense() { shape == largest } else { shape.outputs() <= largest.outputs() });
        shapes
    }

    fn launch(&self, gpu: &Gpu, largest: BlockShape, args: &ConvArgs) -> Result<Launch> {
        let shapes = self.shapes_within(gpu, largest);
        let kernel = self.forced_launch.unwrap_or(largest).kernel(self.problem.precision);
        let shared_bytes = shapes.iter().map(|shape| shape.shared_bytes(self.problem.taps)).fold(0, usize::max);
        let items = shapes.iter().map(|&shape| self.problem.items(shape, self.capacity)).fold(1, usize::max);
        // A list may turn out short, and every block that does not fit on the chip would then queue up only to leave.
        let limit = match self.is_dense() {
            true => MAX_BLOCKS_A_MULTIPROCESSOR * gpu.multiprocessors,
            false => gpu.resident_blocks(&kernel, THREADS, shared_bytes)?,
        };
        gpu.launch(&kernel, LaunchShape { blocks: items.min(limit), threads: THREADS, shared_bytes }, args)
    }
}

impl Encoder<'_> {
    /// The shape for each length of the list from none to `capacity`, or a dense layer's one shape, and the launch.
    pub(super) fn conv_launch(
        &mut self,
        problem: &Problem,
        capacity: usize,
        mut args: ConvArgs,
    ) -> Result<(Arc<[BlockShape]>, Launch)> {
        let forced_launch = BlockShape::all(self.precision).next().filter(|_| self.variant.widest_launch);
        let layer = Layer { problem, capacity, args, forced_launch };
        let fitting = problem.shapes(self.gpu);
        ensure!(
            !fitting.is_empty(),
            Input,
            "this GPU has too little shared memory for a convolution of {} taps",
            problem.taps
        );
        let setting = if layer.is_dense() { Setting::Dense } else { Setting::LongestList };
        let largest = self.chosen_shape(&layer, setting, capacity, &fitting)?;
        let largest = largest.unwrap_or_else(|| problem.default_shape(&fitting, capacity, self.gpu.multiprocessors));
        args.shape = largest.0.into();
        let mut shapes = Vec::new();
        if layer.is_dense() {
            shapes.push(largest);
        } else {
            shapes = self.shapes_by_length(&layer, largest)?;
            args.shapes = self.table(&Vec::from_iter(shapes.iter().map(|shape| shape.0)))?;
        }
        Ok((shapes.into(), layer.launch(self.gpu, largest, &args)?))
    }

    fn shapes_by_length(&mut self, layer: &Layer<'_>, largest: BlockShape) -> Result<Vec<BlockShape>> {
        let candidates = layer.shapes_within(self.gpu, largest);
        let multiprocessors = self.gpu.multiprocessors;
        let mut table = Vec::with_capacity(layer.capacity + 1);
        while table.len() < layer.capacity {
            let last = tune::timed_length(table.len()).min(layer.capacity - 1);
            let chosen = self.chosen_shape(layer, Setting::ListWithin(largest), last.max(1), &candidates)?;
            let default = |tiles: usize| layer.problem.default_shape(&candidates, tiles.max(1), multiprocessors);
            table.extend((table.len()..=last).map(|tiles| chosen.unwrap_or_else(|| default(tiles))));
        }
        table.push(largest);
        Ok(table)
    }

    /// The candidate that is forced, or saved, or timed now, if there is one.
    fn chosen_shape(
        &mut self,
        layer: &Layer<'_>,
        setting: Setting,
        tiles: usize,
        candidates: &[BlockShape],
    ) -> Result<Option<BlockShape>> {
        let key = tune::key(layer.problem, setting, tiles);
        let forced = self.variant.block_shape.filter(|shape| candidates.contains(shape));
        let known = forced.or_else(|| self.constants.tuning.choice(&key, candidates));
        if known.is_some() || !self.variant.tune {
            return Ok(known);
        }
        let (trial, _memory) = self.with_trial_list(layer, tiles)?;
        let time = |shape: BlockShape| {
            let largest = if let Setting::ListWithin(largest) = setting { largest } else { shape };
            let args = ConvArgs { shape: shape.0.into(), ..trial };
            let launch = layer.launch(self.gpu, largest, &args)?;
            // SAFETY: the addresses are the real launch's or the trial list's, and timing waits for this launch.
            self.stopwatch.time_in_a_row(self.stream, || unsafe { launch.enqueue(self.stream) })
        };
        self.constants.tuning.race(key, candidates, time).map(Some)
    }

    /// No schedule exists yet, so the first `tiles` patches stand in for the listed ones, and all others rest.
    fn with_trial_list(&self, layer: &Layer<'_>, tiles: usize) -> Result<(ConvArgs, Vec<Allocation>)> {
        let mut args = layer.args;
        args.tiles.skipped = 0;
        let patches = self.program.schedules.first().map_or(0, |schedule| schedule.patches() as u32);
        let contents = [
            (&mut args.tiles.count, vec![tiles as u32]),
            (&mut args.tiles.filled, vec![tiles as u32]),
            (&mut args.source.readable, vec![tiles as u32]),
            (&mut args.tiles.order, Vec::from_iter(0..patches)),
            (&mut args.tiles.slots, Vec::from_iter(0..patches)),
        ];
        let mut memory = Vec::new();
        for (address, values) in contents.into_iter().filter(|(address, _)| **address != 0) {
            let copy = Allocation::holding(self.stream, &values)?;
            *address = copy.address;
            memory.push(copy);
        }
        Ok((args, memory))
    }
}
