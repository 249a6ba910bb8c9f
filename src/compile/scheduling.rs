//! Lays out the kernels that decide the depths, and that list and pack each stage's patches.
//!
//! The first schedule holds the prediction's depths and, where there are ghost cells, the second holds them on the
//! larger grid. A stage walks that main schedule if it can, and otherwise one of its own.

use super::fuse::Scope;
use super::network_stage::{Needs, NetworkStage};
use super::pieces::Pass;
use super::program::{
    Allocate, BufferId, Carry, Element, Estimate, Limit, Phase, Ports, Priorities, Role, Schedule, Score, Tensor, Work,
};
use super::stages::{Reached, Stages};
use super::{Allocation, Batching};
use crate::adapt::policy::Policy;
use crate::adapt::rings::{Enlistment, Reader};
use crate::adapt::score::Measure;
use crate::domain::{PatchGrid, Shape, lift};
use crate::error::Result;
use crate::model::description::Boundary;
use crate::model::ghosts::Ghosts;
use crate::model::graph::Source;
use crate::model::refinement::Refiner;

impl Stages<'_, '_> {
    /// Emits every schedule, and returns the number of each stage's.
    pub(super) fn schedule(
        &mut self,
        reached: &[Reached<'_>],
        steps: usize,
        allocation: Option<Allocation>,
        given: bool,
        ports: &mut Ports,
    ) -> Result<Vec<usize>> {
        let allocate = allocation.map(|allocation| self.allocate(allocation, steps, ports)).transpose()?;
        let own_grid = self.own_grid();
        let patches = self.specification.samples.saturating_mul(own_grid.count());
        let depths = match ports.estimate {
            Some(estimate) if !given => estimate.depths,
            _ => *ports.given_depths.insert(self.builder.buffer(Element::U32, patches, Role::Input)),
        };
        let enlistments = self.enlistments(reached)?;
        self.builder.phase = Phase::Schedule;
        let may_overflow = matches!(allocation, Some(Allocation::Threshold { .. }));
        let slots = if enlistments.contains(&None) { self.specification.slots[0] } else { 0 };
        let first = self.lists(own_grid, 0, if self.ghosts.is_some() { 0 } else { slots }, steps, depths, may_overflow);
        if first.slots > 0 || allocate.is_some() {
            self.builder.push("schedule", Work::Schedule(allocate));
        }
        self.builder.schedules.push(first);
        if let Some(ghosts) = self.ghosts {
            self.mirror_depths(ghosts, reached, slots);
        }

        let patches = self.specification.samples.saturating_mul(self.grid.count());
        let mut numbers = vec![self.builder.schedule; reached.len()];
        for (stage, enlistment) in enlistments.into_iter().enumerate().rev() {
            let Some(enlistment) = enlistment else { continue };
            let depths = self.builder.buffer(Element::U32, patches, Role::Internal);
            let lists = enlistment.outer_lists + enlistment.steps;
            let own = self.lists(self.grid, stage, self.specification.slots[stage], lists, depths, true);
            let read_by = enlistment.reader.map(|_| numbers[stage + 1]);
            numbers[stage] = self.builder.schedules.len();
            self.builder.schedules.push(Schedule { enlistment: Some(enlistment), read_by, ..own });
            self.builder.schedule = numbers[stage];
            self.builder.push("enlist", Work::Enlist);
            self.builder.push("pack", Work::Schedule(None));
        }
        Ok(numbers)
    }

    /// The patches of the field itself.
    fn own_grid(&self) -> PatchGrid {
        PatchGrid { extent: self.ghosts.map_or(self.grid.extent, |ghosts| ghosts.own), ..self.grid }
    }

    /// Emits the schedule of the larger grid. An exact stage computes its rings past a wall by itself. Any other stage
    /// reads its neighbours, so a ghost patch takes the depth of the patch that it shows.
    fn mirror_depths(&mut self, ghosts: &Ghosts, reached: &[Reached<'_>], slots: usize) {
        let Schedule { samples, steps, depths: own, .. } = self.builder.schedules[0];
        let mut patches = ghosts.in_patches(self.grid.patch);
        let rule_of = |rule: &Boundary| match rule {
            _ if reached.iter().all(|(stage, _)| stage.is_exact()) => Boundary::Values(Vec::new()),
            Boundary::Values(_) => Boundary::Open,
            rule => rule.clone(),
        };
        patches.rules = ghosts.rules.each_ref().map(|sides| sides.each_ref().map(rule_of));
        let depths = self.builder.buffer(Element::U32, samples.saturating_mul(self.grid.count()), Role::Internal);
        let tensors = [Tensor::of_words(own, patches.own), Tensor::of_words(depths, patches.extent)];
        self.builder.remap("ghost patches", tensors, patches.origins(), samples);
        let schedule = self.lists(self.grid, 0, slots, steps, depths, true);
        self.builder.schedule = 1;
        self.builder.schedules.push(Schedule { origins: Some(patches.origins()), ..schedule });
        if slots > 0 {
            self.builder.push("pack", Work::Schedule(None));
        }
    }

    /// A schedule with this many `slots` for each sample, and as large a share of any ghost patches.
    fn lists(
        &mut self,
        grid: PatchGrid,
        stage: usize,
        slots: usize,
        steps: usize,
        depths: BufferId,
        may_overflow: bool,
    ) -> Schedule {
        let samples = self.specification.samples;
        let slots = (slots * grid.count()).div_ceil(self.own_grid().count()).min(grid.count());
        let patches = samples.saturating_mul(grid.count());
        let [order, rows, counts] =
            [patches, patches, steps].map(|length| self.builder.buffer(Element::U32, length, Role::Internal));
        let is_tight = may_overflow && (1..grid.count()).contains(&slots);
        let demand = is_tight.then(|| self.builder.buffer(Element::U32, 1, Role::Output));
        let slots = samples.saturating_mul(slots);
        Schedule {
            grid,
            samples,
            stage,
            slots,
            steps,
            depths,
            order,
            rows,
            counts,
            demand,
            enlistment: None,
            read_by: None,
            origins: None,
        }
    }

    /// For each stage, how its own schedule is filled, if it needs one. This goes backwards from the last stage, since
    /// each is wanted where the next one reads it.
    fn enlistments(&mut self, reached: &[Reached<'_>]) -> Result<Vec<Option<Enlistment>>> {
        let mut enlistments = vec![None; reached.len()];
        let mut next_reader = None;
        for (index, (stage, steps)) in reached.iter().enumerate().rev() {
            let keeping = steps.start + 1..=usize::MAX;
            let plain = Enlistment { keeping, steps: steps.len(), outer_lists: 0, reader: None };
            let Refiner::Network { graph } = &stage.refiner else {
                enlistments[index] = (index > 0).then_some(plain);
                continue;
            };
            if self.specification.batching == Batching::MaskedDense {
                continue;
            }
            let network = NetworkStage::new(graph, self.grid, self.base().shape);
            let dense = Scope::dense(self.specification.samples);
            let Needs { rings, read_rings } = network.needs(self.builder, &self.bindings, dense)?;
            // An exact stage's patches need nothing of the exact stage before, except where they read its result.
            let is_replaced = stage.is_exact() && reached.get(index + 1).is_some_and(|next| next.0.is_exact());
            let follows_refiner = !matches!(reached[0].0.refiner, Refiner::Network { .. });
            let mut seed_depth = steps.end;
            if rings > 0 || is_replaced || !follows_refiner {
                let keeping = if is_replaced { steps.end..=steps.end } else { plain.keeping.clone() };
                let reader = next_reader.filter(|_| is_replaced);
                enlistments[index] = Some(Enlistment { keeping, outer_lists: rings + 1, reader, ..plain });
                seed_depth = rings + 1;
            }
            let everywhere = Reader { least_depth: 0, rings: 0 };
            let reader = read_rings.map_or(everywhere, |rings| Reader { least_depth: seed_depth, rings });
            next_reader = stage.reads(Source::U0).then_some(reader);
        }
        Ok(enlistments)
    }

    /// Emits the kernels that give the patches their difficulties, and describes the allocation from those.
    fn allocate(&mut self, allocation: Allocation, steps: usize, ports: &mut Ports) -> Result<Allocate> {
        let samples = self.specification.samples;
        let policy = allocation.policy();
        let carries = matches!(allocation, Allocation::Budget { carries: true, .. });
        let role = if carries { Role::Internal } else { Role::Output };
        let mut fresh = self.difficulty(policy, if self.ghosts.is_some() { Role::Internal } else { role }, ports)?;
        if let Some(patches) = self.ghosts.map(|ghosts| ghosts.in_patches(self.grid.patch)) {
            let own = self.builder.field(samples, Shape { extent: patches.own, ..fresh.shape }, role);
            fresh = self.builder.crop(fresh, patches.before, samples, own);
        }
        let (difficulty, allowances) = if carries { self.carry(fresh) } else { (fresh, None) };
        let lengths = [samples.saturating_mul(self.own_grid().count()), samples];
        let [depths, status] = lengths.map(|length| self.builder.buffer(Element::U32, length, Role::Output));
        let priorities = Priorities::of(self.refinement, policy, steps);
        if self.specification.piece.is_some_and(|piece| piece.pass == Pass::Survey { sizes: true }) {
            let field = Some((Measure::Size, self.own_base()));
            let target = self.builder.field(samples, Shape { channels: 1, ..fresh.shape }, Role::Output);
            self.builder.push("sizes", Work::Score(Score { field, minus: None, periodic: [false; 3], target }));
            ports.sizes = Some(target.buffer);
        }
        let limit = match allocation {
            Allocation::Budget { pooled, .. } => Limit::Budget { samples: if pooled { samples } else { 1 } },
            Allocation::Threshold { .. } => Limit::Threshold,
            Allocation::Tolerance => Limit::Tolerance(self.own_base()),
        };
        let estimate = *ports.estimate.insert(Estimate { difficulty, depths, status });
        Ok(Allocate { priorities, limit, estimate, allowances })
    }

    /// The base's prediction without any ghost cells.
    fn own_base(&mut self) -> Tensor {
        let base = self.base();
        let Some(ghosts) = self.ghosts else { return base };
        let samples = self.specification.samples;
        let own = self.builder.field(samples, Shape { extent: ghosts.own, ..base.shape }, Role::Internal);
        self.builder.crop(base, ghosts.before, samples, own)
    }

    fn difficulty(&mut self, policy: Policy, role: Role, ports: &mut Ports) -> Result<Tensor> {
        let base = self.base();
        let samples = self.specification.samples;
        let estimator = &self.refinement.estimator;
        let own_shape = Shape { extent: self.own_grid().extent, ..base.shape };
        let builder = &mut *self.builder;
        builder.phase = Phase::Estimator;
        let field = match policy {
            Policy::Learned | Policy::Gain => {
                let target =
                    builder.field(samples, builder.shapes(estimator, &self.bindings)?[estimator.len() - 1], role);
                return builder.run(estimator, &self.bindings, Scope::dense(samples), target).map(|()| target);
            }
            Policy::Residual => {
                self.bindings.iter().find(|bound| bound.0 == Source::R0).map(|r0| (Measure::Size, r0.1))
            }
            Policy::Gradient => Some((Measure::Roughness, base)),
            Policy::Oracle => Some((Measure::Size, base)),
            Policy::Random => None,
        };
        let truth = (policy == Policy::Oracle).then(|| builder.field(samples, own_shape, Role::Input));
        ports.truth = truth.map(|truth| truth.buffer);
        let minus =
            truth.map(|truth| self.ghosts.map_or(truth, |ghosts| builder.output_with_ghosts(truth, ghosts, samples)));
        let target = builder.field(samples, Shape { channels: 1, extent: self.grid.counts() }, role);
        let periodic = lift(&builder.model.manifest.periodic, false);
        // It takes its patches from the main schedule.
        builder.schedule = usize::from(self.ghosts.is_some());
        builder.push("score", Work::Score(Score { field, minus, periodic, target }));
        builder.schedule = 0;
        Ok(target)
    }

    /// Returns the difficulties and the budgets that result.
    fn carry(&mut self, fresh: Tensor) -> (Tensor, Option<BufferId>) {
        let samples = self.specification.samples;
        let difficulty = self.builder.field(samples, fresh.shape, Role::Output);
        let [allowances, remaining, totals] =
            [Element::U32, Element::U32, Element::F32].map(|kind| self.builder.buffer(kind, samples, Role::Output));
        self.builder.push("carry", Work::Carry(Carry { fresh, difficulty, allowances, remaining, totals }));
        (difficulty, Some(allowances))
    }
}
