//! Lays out the kernels that decide the depths, and that list and pack each stage's patches.
//!
//! The first schedule holds the prediction's depths. A stage walks that one if it can, and otherwise one of its own.

use super::fuse::Scope;
use super::network_stage::{Needs, NetworkStage};
use super::program::{
    Allocate, BufferId, Carry, Element, Estimate, Limit, Phase, Ports, Priorities, Role, Schedule, Score, Tensor, Work,
};
use super::stages::{Reached, Stages};
use super::{Allocation, Batching};
use crate::adapt::allocate::divisors;
use crate::adapt::policy::Policy;
use crate::adapt::rings::{Enlistment, Reader};
use crate::adapt::score::Measure;
use crate::domain::{Shape, lift};
use crate::error::Result;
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
        let patches = self.specification.samples.saturating_mul(self.grid.count());
        let depths = match ports.estimate {
            Some(estimate) if !given => estimate.depths,
            _ => *ports.given_depths.insert(self.builder.buffer(Element::U32, patches, Role::Input)),
        };
        let enlistments = self.enlistments(reached)?;
        self.builder.phase = Phase::Schedule;
        let may_overflow = matches!(allocation, Some(Allocation::Threshold { .. }));
        let slots = if enlistments.contains(&None) { self.specification.slots[0] } else { 0 };
        let first = self.lists(0, slots, steps, depths, may_overflow);
        self.builder.schedules.push(first);
        if slots > 0 || allocate.is_some() {
            self.builder.push("schedule", Work::Schedule(allocate));
        }

        let mut numbers = vec![0; reached.len()];
        for (stage, enlistment) in enlistments.into_iter().enumerate().rev() {
            let Some(enlistment) = enlistment else { continue };
            let depths = self.builder.buffer(Element::U32, patches, Role::Internal);
            let lists = enlistment.outer_lists + enlistment.steps;
            let own = self.lists(stage, self.specification.slots[stage], lists, depths, true);
            let read_by = enlistment.reader.map(|_| numbers[stage + 1]);
            numbers[stage] = self.builder.schedules.len();
            self.builder.schedules.push(Schedule { enlistment: Some(enlistment), read_by, ..own });
            self.builder.schedule = numbers[stage];
            self.builder.push("enlist", Work::Enlist);
            self.builder.push("pack", Work::Schedule(None));
        }
        Ok(numbers)
    }

    /// A schedule with this many `slots` for each sample.
    fn lists(&mut self, stage: usize, slots: usize, steps: usize, depths: BufferId, may_overflow: bool) -> Schedule {
        let (grid, samples) = (self.grid, self.specification.samples);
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
        let fresh = self.difficulty(policy, if carries { Role::Internal } else { Role::Output }, ports)?;
        let (difficulty, allowances) = if carries { self.carry(fresh) } else { (fresh, None) };
        let lengths = [samples.saturating_mul(self.grid.count()), samples];
        let [depths, status] = lengths.map(|length| self.builder.buffer(Element::U32, length, Role::Output));
        let priorities = match (policy, self.refinement.gamma) {
            (Policy::Gain, _) | (Policy::Learned, None) => Priorities::Gains { costs: self.refinement.costs() },
            (_, gamma) => Priorities::Averages { divisors: divisors(gamma.unwrap_or(1.0), steps) },
        };
        let limit = match allocation {
            Allocation::Budget { pooled, .. } => Limit::Budget { samples: if pooled { samples } else { 1 } },
            Allocation::Threshold { .. } => Limit::Threshold,
            Allocation::Tolerance => Limit::Tolerance(self.base()),
        };
        let estimate = *ports.estimate.insert(Estimate { difficulty, depths, status });
        Ok(Allocate { priorities, limit, estimate, allowances })
    }

    fn difficulty(&mut self, policy: Policy, role: Role, ports: &mut Ports) -> Result<Tensor> {
        let base = self.base();
        let samples = self.specification.samples;
        let estimator = &self.refinement.estimator;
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
        let minus = (policy == Policy::Oracle).then(|| builder.field(samples, base.shape, Role::Input));
        ports.truth = minus.map(|truth| truth.buffer);
        let target = builder.field(samples, Shape { channels: 1, extent: self.grid.counts() }, role);
        let periodic = lift(&builder.model.manifest.periodic, false);
        builder.push("score", Work::Score(Score { field, minus, periodic, target }));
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
