//! Counts a prediction's work.
//!
//! FLOPs are those of every convolution as a direct one, at two to a multiply-add, on the cells that it computes.
//! Halos, rings, and the products of attention, of a spectral layer and of a Poisson solve count; a long
//! transform counts as an FFT. Padded
//! channels, the zeros between a convolution's groups, interpolation and cell-wise work do not.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use super::program::{
    Axis, Depth, FusedKernel, Kernel, MainOp, PerDepthDecoder, Phase, Program, Resample, Tensor, Tiles, Transform,
    Trim, Work,
};
use super::{Mode, Specification, Target, compile};
use crate::adapt::surroundings::Surroundings;
use crate::domain::{AXES, Extent, PatchGrid, cells, index_of, position_of};
use crate::error::Result;
use crate::model::Model;
use crate::model::refinement::Refiner;
use crate::physics::poisson::MAX_DIRECT_POINTS;

#[derive(Clone, Copy, Debug, Default)]
pub struct Flops {
    pub base: u64,
    pub refinement: u64,
}

/// The work of one kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub flops: u64,
    /// The FLOPs on the active patches' own cells.
    pub useful_flops: u64,
    /// The least that it must move: each value and weight that it uses, once.
    pub bytes: u64,
}

/// Counts the FLOPs of a uniform prediction, for one sample of the model's grid.
pub fn flops_at(model: &Model, depth: usize) -> Result<Flops> {
    let mode = model.recurrence().map_or(Mode::Uniform { depth }, |_| Mode::RecurrentDepth { depth, settles: false });
    let target = Target {
        activation_bytes: 4,
        channel_multiple: 1,
        fuses: true,
        reads_planar: false,
        joins_inputs: false,
        chains: None,
        keeps_narrow_planar: false,
        trims_rings: true,
        max_transform_points: usize::MAX,
    };
    let given_initial = model.manifest.initial_channels.is_some();
    let program = compile(model, &Specification { given_initial, ..Specification::new(model.grid(), mode) }, target)?;
    Ok(Load { program: &program, depths: &[] }.flops())
}

/// Counts the FLOPs of the base and of one uniform step (0 without a refiner), for one sample of the model's grid.
pub fn uniform_flops(model: &Model) -> Result<(u64, u64)> {
    let at = |depth| flops_at(model, depth);
    let Some(refinement) = model.refinement() else {
        let one = at(1)?;
        return Ok((one.base, at(2)?.refinement - one.refinement));
    };
    // A second step leaves out what a recurrent refiner does only once.
    let first = at(1)?.refinement;
    let is_one_pass = matches!(refinement.stages[0].refiner, Refiner::Network { .. });
    Ok((at(0)?.base, if is_one_pass { first } else { at(2)?.refinement.saturating_sub(first) }))
}

/// A program with the depth of each patch of its batch, which a uniform program does not read.
#[derive(Clone, Copy)]
pub struct Load<'a> {
    pub program: &'a Program,
    pub depths: &'a [u32],
}

impl<'a> Load<'a> {
    /// Calls `count` with the depths of the kernel's own schedule, which the methods that take a fused kernel need.
    pub fn during<T>(self, kernel: &Kernel, count: impl FnOnce(Load<'_>) -> T) -> T {
        count(Load { depths: &self.depths_of(kernel.schedule), ..self })
    }

    fn depths_of(self, number: usize) -> Cow<'a, [u32]> {
        let Some(schedule) = self.program.schedules.get(number).filter(|_| !self.depths.is_empty()) else {
            return self.depths.into();
        };
        if let Some(origins) = &schedule.origins {
            let counts = self.program.schedule().grid.counts();
            let depth_of = |patch: usize| {
                let place = position_of(patch % schedule.grid.count(), schedule.grid.counts());
                let own = AXES.map(|axis| origins[axis][place[axis]]);
                let source =
                    patch / schedule.grid.count() * cells(counts) + index_of(own.map(|own| own.cell as usize), counts);
                if own.iter().any(|own| own.side >= 0) { 0 } else { self.depths[source] }
            };
            return (0..schedule.patches()).map(depth_of).collect();
        }
        let Some(enlistment) = &schedule.enlistment else { return self.depths.into() };
        let readers = schedule.read_by.map(|reader| self.depths_of(reader)).unwrap_or_default();
        let mut own = vec![0; schedule.patches()];
        enlistment.enlist(schedule.grid, [&self.depths_of(self.program.main_schedule()), &readers], &mut own);
        own.into()
    }

    pub fn flops(self) -> Flops {
        let (base, refinement) = self.program.stages();
        let sum = |kernels: &[Kernel]| kernels.iter().map(|kernel| self.cost(kernel, 0).flops).sum();
        Flops { base: sum(base), refinement: sum(refinement) }
    }

    /// How many times a kernel goes over the whole batch.
    pub fn repeats(self, kernel: &Kernel) -> f64 {
        match (self.program.repeated.as_ref().filter(|_| kernel.phase == Phase::Steps), self.program.schedules.first())
        {
            (None, _) => 1.0,
            (Some(repeated), None) => repeated.times as f64,
            (Some(_), Some(_)) => self.depths.iter().map(|&k| f64::from(k)).sum::<f64>() / self.depths.len() as f64,
        }
    }

    pub fn cost(self, kernel: &Kernel, weight_bytes: usize) -> Cost {
        let once = self.during(kernel, |load| load.once(kernel, weight_bytes));
        let all = |count| (count as f64 * self.repeats(kernel)).round() as u64;
        Cost { flops: all(once.flops), useful_flops: all(once.useful_flops), bytes: all(once.bytes) }
    }

    fn once(self, kernel: &Kernel, weight_bytes: usize) -> Cost {
        let Work::Fused(fused) = &kernel.work else {
            let flops = match &kernel.work {
                Work::Transform(Transform { samples, source, .. }) => {
                    let points = source.shape.extent[1];
                    let each = if points <= MAX_DIRECT_POINTS { 2 * points } else { 5 * points.ilog2() as usize };
                    (samples * source.shape.elements()) as u64 * each as u64
                }
                Work::Chain(chain) => {
                    let alone = |layer: &FusedKernel| Kernel {
                        name: String::new(),
                        phase: kernel.phase,
                        schedule: kernel.schedule,
                        work: Work::Fused(layer.clone()),
                    };
                    chain.layers.iter().map(|layer| self.once(&alone(layer), weight_bytes).flops).sum()
                }
                _ => 0,
            };
            return Cost { flops, useful_flops: flops, bytes: self.moved(kernel) };
        };
        let computed = self.computed_cells(fused);
        let (weights, products) = weights_and_products(fused);
        let field = fused.tiles.storage().map_or(fused.shape.extent, |storage| storage.grid.extent);
        let positions = match &fused.main_op {
            MainOp::Conv(conv) if conv.geometry.transposed => conv.source.field_shape().extent,
            _ => field,
        };
        let scaled = |count: usize, extent| (count as u128 * cells(extent) as u128 / cells(field) as u128) as u64;
        let flops = |count: usize| 2 * scaled(count, positions) * products as u64;
        let schedule = self.program.schedules.get(kernel.schedule).filter(|_| self.program.repeated.is_none());
        let list = schedule.and_then(|schedule| match kernel.phase {
            Phase::Step(step) => Some(schedule.list_of(Some(step))),
            Phase::Encode | Phase::Decode => Some(schedule.list_of(None)),
            _ => None,
        });
        let useful =
            list.map_or(computed, |list| self.own_cells(self.grid_of(fused), active(fused, list)).min(computed));
        // The decoder skips resting cells.
        let skips = matches!(fused.main_op, MainOp::PerDepthDecoder(PerDepthDecoder { depth: Depth::OfPatch(_), .. }));
        let multiplied = if skips { useful } else { computed };
        let bytes = |count, tensor: &Tensor| scaled(count, tensor.field_shape().extent) * self.cell_bytes(tensor);
        let read: u64 = fused.main_op.sources().iter().map(|source| bytes(multiplied, source)).sum();
        let read = (read as f64 * share_read(fused)).round() as u64;
        let staged: u64 = fused.epilogue_tensors().map(|tensor| bytes(computed, tensor)).sum();
        let weights = if computed > 0 { (weights * weight_bytes) as u64 } else { 0 };
        Cost { flops: flops(multiplied), useful_flops: flops(useful), bytes: read + staged + weights }
    }

    /// The length of a kernel's list.
    pub fn tiles(self, fused: &FusedKernel) -> usize {
        match fused.tiles {
            Tiles::Dense { samples } => samples,
            Tiles::Running => self.program.schedule().samples,
            Tiles::Windows { step } | Tiles::Patches { step, .. } => self.count(active(fused, step)),
        }
    }

    pub fn computed_cells(self, fused: &FusedKernel) -> usize {
        match fused.tiles {
            Tiles::Dense { .. } | Tiles::Windows { .. } | Tiles::Running => {
                self.tiles(fused) * cells(fused.shape.extent)
            }
            Tiles::Patches { trim: Some(_), .. } => self.boxes(fused).into_iter().flatten().map(cells).sum(),
            Tiles::Patches { step, storage, ring: false, .. } => self.own_cells(storage.grid, active(fused, step)),
            Tiles::Patches { step, storage, ring: true, .. } => {
                let rests = |patch: usize| self.depths[patch] as usize <= step;
                let refined = (0..self.depths.len()).filter(|&patch| !rests(patch));
                refined.map(|patch| storage.cells(storage.grid.locate(patch), true, rests).count()).sum()
            }
        }
    }

    /// The sides of the boxes that a kernel computes, if it trims its patches.
    pub fn boxes(self, fused: &FusedKernel) -> Option<Vec<Extent>> {
        let Tiles::Patches { step, storage, trim: Some(Trim { seeds, reach }), .. } = fused.tiles else { return None };
        let is_in = |list: usize, patch: usize| self.depths[patch] as usize > list;
        let mut surroundings = Surroundings::new(storage.grid, reach);
        let mut boxes = Vec::new();
        for patch in (0..self.depths.len()).filter(|&patch| is_in(step, patch)) {
            let is_seed = |other: usize| is_in(seeds, other);
            surroundings.for_each_box(patch, is_seed, |ranges| boxes.push(ranges.map(|range| range.len())));
        }
        Some(boxes)
    }

    /// The patches at a kernel's level.
    fn grid_of(self, fused: &FusedKernel) -> PatchGrid {
        let grid = self.program.schedules[self.program.main_schedule()].grid;
        match fused.tiles {
            Tiles::Patches { storage, .. } => storage.grid,
            Tiles::Dense { .. } => grid.at_level(fused.shape.extent).unwrap_or(grid),
            Tiles::Windows { .. } | Tiles::Running => grid,
        }
    }

    fn count(self, depths: Range<usize>) -> usize {
        self.depths.iter().filter(|&&depth| depths.contains(&(depth as usize))).count()
    }

    /// The cells of the patches whose depth is in a range.
    fn own_cells(self, grid: PatchGrid, depths: Range<usize>) -> usize {
        let area = |patch: usize| cells(grid.locate(patch).lengths);
        (0..self.depths.len()).filter(|&patch| depths.contains(&(self.depths[patch] as usize))).map(area).sum()
    }

    fn cell_bytes(self, tensor: &Tensor) -> u64 {
        let buffer = &self.program.buffers[tensor.buffer.0];
        (tensor.shape.channels * (buffer.bytes / buffer.length)) as u64
    }

    /// The bytes of a kernel with no epilogue.
    fn moved(self, kernel: &Kernel) -> u64 {
        let whole = |tensor: &Tensor| self.program.buffers[tensor.buffer.0].bytes as u64;
        let windows = |tensor: &Tensor, step: usize| {
            (self.count(step + 1..usize::MAX) * cells(tensor.shape.extent)) as u64 * self.cell_bytes(tensor)
        };
        match &kernel.work {
            Work::Chain(_)
            | Work::Stencil(_)
            | Work::Remap(_)
            | Work::Conserve(_)
            | Work::Transform(_)
            | Work::Descend(_)
            | Work::Score(_)
            | Work::Carry(_)
            | Work::Settle(_) => self.program.reads(kernel).iter().chain(&self.program.writes(kernel)).map(whole).sum(),
            Work::Schedule(allocate) => (3 + u64::from(allocate.is_some())) * size_of_val(self.depths) as u64,
            Work::Enlist => 2 * size_of_val(self.depths) as u64,
            Work::Bound(bound) => whole(&bound.field),
            Work::Gather(gather) => 2 * windows(&gather.target, 0),
            Work::Noise(noise) if matches!(noise.tiles, Tiles::Dense { .. }) => whole(&noise.target),
            Work::Noise(noise) => windows(&noise.target, noise.step),
            Work::Blend(blend) => 2 * whole(&blend.target) + windows(&blend.refined, 0),
            Work::Scatter(scatter) => 3 * windows(&scatter.values, scatter.step),
            Work::Fused(_) => unreachable!("a fused kernel has an epilogue"),
        }
    }
}

/// How much of its source a kernel needs.
fn share_read(fused: &FusedKernel) -> f64 {
    let distinct = |indices: &mut dyn Iterator<Item = usize>| BTreeSet::from_iter(indices).len() as f64;
    match &fused.main_op {
        MainOp::Select { source, channels } => {
            distinct(&mut channels.iter().flatten().copied()) / source.shape.channels as f64
        }
        MainOp::Resample(Resample { source, shares, .. }) => {
            let weighed = shares.iter().map(|axis| axis.iter().flatten().filter(|share| share.weight != 0.0));
            let read: f64 = weighed.map(|axis| distinct(&mut axis.map(|share| share.cell as usize))).product();
            read / cells(source.field_shape().extent) as f64
        }
        _ => 1.0,
    }
}

/// The constants that a kernel reads, and its multiply-adds for one cell.
fn weights_and_products(fused: &FusedKernel) -> (usize, usize) {
    let channels = fused.shape.channels;
    let each_once = |weights| (weights, weights);
    match &fused.main_op {
        MainOp::Conv(conv) => each_once(conv.weight.values().len()),
        MainOp::PerDepthDecoder(decoder) => each_once(decoder.source.shape.channels * channels),
        MainOp::Axis(Axis { matrix, bypass, .. }) => {
            let [rows, columns] = matrix.shape();
            let bypass = bypass.as_ref().map_or(0, |named| named.1.values().len());
            (rows * columns + bypass, columns * channels + bypass)
        }
        MainOp::Mix(mix) => {
            (2 * mix.modes() * mix.source.shape.channels * channels, 2 * mix.source.shape.channels * channels)
        }
        MainOp::ToTokens(product) => (0, product.values().shape.elements() / product.chunks()),
        MainOp::FromTokens(product) => (0, product.tokens() * channels),
        MainOp::Attention(attention) => (0, 2 * attention.keys() * channels),
        MainOp::Concat(_) | MainOp::Select { .. } | MainOp::Reshape(_) | MainOp::Pool { .. } | MainOp::Resample(_) => {
            (0, 0)
        }
        MainOp::Norm(_) | MainOp::CellNorm(_) => (0, 0),
    }
}

/// The depths of the patches that a kernel serves at `step`.
fn active(fused: &FusedKernel, step: usize) -> Range<usize> {
    fused.only_depth().map_or(step + 1..usize::MAX, |depth| depth..depth + 1)
}
