//! Boundary rules, which a local model takes at run time.
//!
//! The networks run on a larger grid, whose ghost cells the rules fill. Those are as deep as the whole prediction
//! reaches, so no layer's own padding touches the result. Later layers are computed past a wall, and are not mirrored.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::Model;
use super::description::{Boundary, ConservedSum, Description, Role};
use super::graph::{Node, Op, PadMode, Source, pruned};
use super::refinement::{Refiner, Stage};
use super::{padding, reach};
use crate::domain::{AXES, Extent, NO_MARGIN, ONE_CELL, extent_of, lift};
use crate::error::{Error, Result, ensure, fail};

/// A grid, and the larger one round it.
#[derive(Clone, Debug)]
pub struct Ghosts {
    pub own: Extent,
    /// The ghost cells before each axis.
    pub before: Extent,
    pub extent: Extent,
    /// The rules of the low and the high side of each axis.
    pub rules: [[Boundary; 2]; 3],
}

/// Where one position of an axis takes its value from.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Origin {
    pub cell: u32,
    /// It is 1 past an odd number of walls, where a vector's component along the axis changes its sign.
    pub turns: u32,
    /// The side whose values it holds, as twice the axis plus 1 for the high one. It is negative for none.
    pub side: i32,
}

impl Ghosts {
    /// The origin of each position of the larger grid.
    pub fn origins(&self) -> [Vec<Origin>; 3] {
        AXES.map(|axis| {
            (0..self.extent[axis]).map(|at| self.origin(axis, at as isize - self.before[axis] as isize)).collect()
        })
    }

    /// The same, with each patch as one cell.
    pub fn in_patches(&self, patch: Extent) -> Self {
        let count = |cells: Extent| AXES.map(|axis| cells[axis].div_ceil(patch[axis]));
        Self { own: count(self.own), before: count(self.before), extent: count(self.extent), rules: self.rules.clone() }
    }

    fn origin(&self, axis: usize, mut position: isize) -> Origin {
        let length = self.own[axis] as isize;
        let mut origin = Origin { cell: 0, turns: 0, side: -1 };
        // A mirror image may lie past the other side of a short axis.
        while !(0..length).contains(&position) {
            let is_high = position >= length;
            let nearest = if is_high { length - 1 } else { 0 };
            position = match &self.rules[axis][usize::from(is_high)] {
                Boundary::Periodic => position.rem_euclid(length),
                Boundary::Wall => {
                    origin.turns ^= 1;
                    2 * nearest - position + if is_high { 1 } else { -1 }
                }
                Boundary::Open => nearest,
                Boundary::Values(_) => {
                    origin.side = (2 * axis + usize::from(is_high)) as i32;
                    nearest
                }
            };
        }
        Origin { cell: position as u32, ..origin }
    }
}

impl Model {
    /// The same local model between other boundaries.
    ///
    /// `rules` is one entry for all axes, or one for each with commas between. An entry is a rule for both sides, or
    /// `low/high`. A rule is `periodic`, `wall`, `open`, or a value for each predicted channel with colons between.
    pub fn with_boundaries(&self, rules: &str) -> Result<Self> {
        let axes = self.grid().len();
        let mut sides: Vec<[Boundary; 2]> =
            rules.split(',').map(|entry| self.parse_sides(entry)).collect::<Result<_>>()?;
        if sides.len() == 1 {
            sides = vec![sides[0].clone(); axes];
        }
        ensure!(sides.len() == axes, Input, "the boundaries `{rules}` need one entry, or one for each of {axes} axes");
        self.check_takes_boundaries().map_err(|cause| Error::Input(cause.to_string()))?;
        let description = Description { boundaries: Some(sides), ..Description::clone(&self.description) };
        Ok(Self { description: Arc::new(description), ..self.clone() })
    }

    fn parse_sides(&self, entry: &str) -> Result<[Boundary; 2]> {
        let channels = self.description.count(Role::Predicted);
        let parse = |rule: &str| match rule.trim() {
            "periodic" => Ok(Boundary::Periodic),
            "wall" => Ok(Boundary::Wall),
            "open" => Ok(Boundary::Open),
            rule => {
                let finite = |text: &str| text.trim().parse().ok().filter(|value: &f64| (*value as f32).is_finite());
                match Option::<Vec<f64>>::from_iter(rule.split(':').map(finite)) {
                    Some(values) if values.len() == channels => Ok(Boundary::Values(values)),
                    _ => {
                        fail!(Input, "`{rule}` is no boundary rule; give periodic, wall, open, or {channels} value(s)")
                    }
                }
            }
        };
        let (low, high) = entry.split_once('/').unwrap_or((entry, entry));
        let sides = [parse(low)?, parse(high)?];
        let agree = (sides[0] == Boundary::Periodic) == (sides[1] == Boundary::Periodic);
        ensure!(agree, Input, "`{entry}` is periodic on one side of its axis, and must be on both");
        Ok(sides)
    }

    pub(super) fn check_takes_boundaries(&self) -> Result<()> {
        let name = self.name();
        let manifest = &self.manifest;
        let is_local = manifest.local && manifest.recurrence.is_none();
        ensure!(is_local, Model, "{name} keeps its own padding; only a local model takes boundary rules");
        ensure!(!manifest.has_residual(), Model, "{name} takes no boundary rules, since its residual has its own");
        let keeps_grid =
            super::validate::output_shape(manifest, &self.weights, self.grid())?.extent == extent_of(self.grid());
        ensure!(keeps_grid, Model, "{name} takes no boundary rules, since it changes the grid");
        let estimator = self.refinement().map(|refinement| refinement.estimator.as_slice());
        for Node { name, op, .. } in self.networks().chain(estimator).flatten() {
            let knows_place = matches!(op, Op::Ramp { .. } | Op::CellShift(_) | Op::Noise { .. });
            let is_local = !knows_place && reach::of_inputs(op, &self.weights, NO_MARGIN).is_some();
            ensure!(is_local, Model, "{name}: `{}` needs the whole field, so it takes no boundary rules", op.name());
        }
        Ok(())
    }

    /// The ghost cells of a prediction on `grid` that goes to this `depth`, if it needs any.
    pub(crate) fn ghosts(&self, grid: &[usize], depth: usize) -> Option<Ghosts> {
        let sides = self.description.boundaries.as_ref()?;
        let periodic = [Boundary::Periodic, Boundary::Periodic];
        let rules = AXES.map(|axis| (axis + sides.len()).checked_sub(3).map_or(&periodic, |own| &sides[own]).clone());
        let own = extent_of(grid);
        let level = self.coarsest_level();
        let patch = self.refinement().map_or(ONE_CELL, |refinement| lift(&refinement.patch, 1));
        let reach = self.whole_reach(depth, false);
        let mut ghosts = Ghosts { own, before: NO_MARGIN, extent: own, rules };
        for axis in AXES {
            if ghosts.rules[axis] == periodic && self.wraps(axis) && own[axis].is_multiple_of(level[axis]) {
                continue;
            }
            // The patches and the strides must start where they would without ghost cells.
            let unit = least_common_multiple(level[axis], patch[axis]);
            ghosts.before[axis] = reach[axis].next_multiple_of(unit);
            let end = own[axis].next_multiple_of(patch[axis]) + reach[axis];
            ghosts.extent[axis] = ghosts.before[axis] + end.next_multiple_of(unit);
        }
        (ghosts.extent != own).then_some(ghosts)
    }

    /// The declared sums that the boundaries conserve. An open or a fixed side conserves none, and a wall pushes on the
    /// component of a vector that is normal to it.
    pub(crate) fn conserved_sums(&self) -> impl Iterator<Item = &ConservedSum> {
        self.description.sums.iter().filter(|sum| self.conserves(sum))
    }

    pub(crate) fn conserves(&self, sum: &ConservedSum) -> bool {
        let Some(boundaries) = &self.description.boundaries else { return !self.manifest.periodic.contains(&false) };
        let weighed = self.description.channels.iter().zip(&sum.weights).filter(|(_, weight)| **weight != 0.0);
        boundaries.iter().enumerate().all(|(axis, sides)| {
            let is_normal = weighed.clone().any(|(channel, _)| channel.axis == Some(axis));
            sides.iter().all(|side| *side == Boundary::Periodic || *side == Boundary::Wall && !is_normal)
        })
    }

    /// The graphs that make a prediction's field.
    pub(super) fn networks(&self) -> impl Iterator<Item = &[Node]> {
        let stages = self.refinement().into_iter().flat_map(|refinement| &refinement.stages);
        let refiners = stages.flat_map(|stage| match &stage.refiner {
            Refiner::Network { graph } | Refiner::Denoising { step: graph, .. } => vec![graph],
            Refiner::Latent { encode, step, decode } => vec![encode, step, decode],
            Refiner::Residual {} => Vec::new(),
        });
        self.manifest.features.iter().chain([&self.manifest.base]).chain(refiners).map(Vec::as_slice)
    }

    /// Whether every layer that reads past an end of the axis wraps round it by itself.
    pub(super) fn wraps(&self, axis: usize) -> bool {
        let estimator = self.refinement().map(|refinement| refinement.estimator.as_slice());
        self.networks().chain(estimator).flatten().all(|Node { op, .. }| match op {
            _ if reach::of_inputs(op, &self.weights, NO_MARGIN).is_some_and(|reach| reach[axis] == 0) => true,
            Op::Conv(conv) => lift(&conv.periodic, true)[axis] || lift(&conv.padding, 0)[axis] == 0 && !conv.transposed,
            Op::Pad { mode, .. } => *mode == PadMode::Circular,
            _ => false,
        })
    }

    /// The cells that a side must be a multiple of, for every level to divide it.
    pub(super) fn coarsest_level(&self) -> Extent {
        let mut coarsest = ONE_CELL;
        let mut of_features = ONE_CELL;
        for (number, graph) in self.networks().enumerate() {
            let mut levels: Vec<Extent> = Vec::new();
            for Node { op, inputs, .. } in graph {
                let before = reach::widest(inputs.iter().map(|&input| levels[input]).chain([ONE_CELL]));
                let [times, over] = match op {
                    Op::Input(Source::Features) => [of_features, ONE_CELL],
                    Op::Conv(conv) if conv.transposed => [ONE_CELL, lift(&conv.stride, 1)],
                    Op::Conv(conv) => [lift(&conv.stride, 1), ONE_CELL],
                    Op::Pool { size, .. } => [lift(size, 1), ONE_CELL],
                    Op::Resize { from, to, .. } => [lift(from, 1), lift(to, 1)],
                    _ => [ONE_CELL; 2],
                };
                let level = AXES.map(|axis| before[axis].saturating_mul(times[axis]).div_ceil(over[axis]));
                coarsest = AXES.map(|axis| least_common_multiple(coarsest[axis], level[axis]));
                levels.push(level);
            }
            if number == 0 {
                of_features = levels.last().copied().unwrap_or(ONE_CELL);
            }
        }
        coarsest
    }

    /// How far past the field a prediction of this `depth` reads its input. A stage that is not exact also depends on
    /// the depths of the patches that it reads, and the reach may be asked to `cover_depths` too.
    pub(super) fn whole_reach(&self, depth: usize, cover_depths: bool) -> Extent {
        let mut wanted = Wanted { model: self, a: NO_MARGIN, features: NO_MARGIN, u0: NO_MARGIN };
        if let Some(refinement) = self.refinement().filter(|_| depth > 0) {
            let patch = lift(&refinement.patch, 1);
            let stages = refinement.stages_within(depth);
            for (stage, steps) in stages.iter().rev() {
                wanted.through_stage(stage, steps.len(), patch);
            }
            let level = self.coarsest_level();
            let read = |axis: usize| wanted.a[axis].max(wanted.u0[axis]).max(wanted.features[axis] * level[axis]);
            let reads_depths = cover_depths && stages.iter().any(|(stage, _)| !stage.is_exact());
            let patches = if reads_depths { AXES.map(|axis| read(axis).div_ceil(patch[axis])) } else { NO_MARGIN };
            wanted.through(&refinement.estimator, patches);
        }
        for (graph, is_base) in [(Some(&self.manifest.base), true), (self.manifest.features.as_ref(), false)] {
            if let Some(graph) = graph.filter(|graph| !graph.is_empty()) {
                wanted.through(graph, if is_base { wanted.u0 } else { wanted.features });
            }
        }
        reach::widest([wanted.a, wanted.u0])
    }
}

/// The reach of the fields that graphs read, as it grows from the end of a prediction to its start.
struct Wanted<'a> {
    model: &'a Model,
    a: Extent,
    features: Extent,
    u0: Extent,
}

impl Wanted<'_> {
    /// Notes what a graph reads to fill `reach`, and returns the reach of the state that it iterates on.
    fn through(&mut self, graph: &[Node], reach: Extent) -> Extent {
        let mut graph = pruned(&padding::folded(graph));
        // Ghost patches may be active, so a mask passes its value on.
        graph.iter_mut().filter(|node| node.op == Op::Mask).for_each(|node| node.op = Op::Concat);
        let reaches = reach::of_nodes(&graph, &self.model.weights, (&[graph.len() - 1], reach), |_| true);
        let of = |source: Source| reach::of_source(&graph, &reaches, source);
        for (own, source) in
            [(&mut self.a, Source::A), (&mut self.features, Source::Features), (&mut self.u0, Source::U0)]
        {
            *own = reach::widest([*own, of(source)]);
        }
        reach::widest([Source::Z, Source::C, Source::U].map(of))
    }

    fn through_stage(&mut self, stage: &Stage, steps: usize, patch: Extent) {
        // A window blends into its neighbours.
        let window = |halo: usize| AXES.map(|axis| self.u0[axis] + patch[axis] + halo);
        let reach = stage.halo.map_or(self.u0, window);
        match &stage.refiner {
            Refiner::Network { graph } => drop(self.through(graph, reach)),
            Refiner::Latent { encode, step, decode } => {
                let decoded = self.through(decode, reach);
                let encoded = (0..steps).fold(decoded, |reach, _| self.through(step, reach));
                self.through(encode, encoded);
            }
            Refiner::Denoising { step, .. } => {
                let first = (0..steps).fold(reach, |reach, _| self.through(step, reach));
                self.u0 = reach::widest([self.u0, first]);
            }
            Refiner::Residual {} => {}
        }
    }
}

pub(super) fn least_common_multiple(one: usize, other: usize) -> usize {
    let [mut divisor, mut rest] = [one, other];
    while rest > 0 {
        [divisor, rest] = [rest, divisor % rest];
    }
    (one / divisor).saturating_mul(other)
}
