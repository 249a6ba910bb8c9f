//! Lays out a whole prediction: base, residual, estimator, allocation, packing, steps, blend and floors.

use std::iter::repeat;

use super::builder::{Bindings, Builder};
use super::finer_level::FinerLevel;
use super::fuse::Scope;
use super::latent_refiner::LatentRefiner;
use super::program::{
    Allocate, Blend, BufferId, Carry, Conv, Depth, Element, Estimate, Floor, FusedKernel, Gather, Kernel, Limit,
    MainOp, Noise, Operands, Phase, Ports, Program, Role, Schedule, Score, Tensor, Tiles, Work,
};
use super::recurrent_depth::RecurrentDepthPlan;
use super::{Allocation, Batching, Mode, Specification, Target, memory};
use crate::adapt::allocate::divisors;
use crate::adapt::control::Control;
use crate::adapt::policy::Policy;
use crate::adapt::score::Measure;
use crate::adapt::windows::Windows;
use crate::domain::{ONE_CELL, PatchGrid, Shape, extent_of, lift};
use crate::error::Result;
use crate::model::Model;
use crate::model::graph::{Source, reads};
use crate::model::manifest::{Refinement, Refiner, Residual};
use crate::physics::residual::Discrete;

pub fn compile(model: &Model, specification: &Specification, target: Target) -> Result<Program> {
    let &Specification { samples, ref grid, mode, given_initial, batching, length } = specification;
    let (manifest, field) = (&model.manifest, model.output_shape(grid)?);
    let mut builder = Builder::new(model, grid, target);

    let input = builder.field(samples, Shape { channels: manifest.channels, extent: extent_of(grid) }, Role::Input);
    let parameters = Shape { channels: manifest.parameters.len(), extent: ONE_CELL };
    let parameters = (parameters.channels > 0).then(|| builder.field(samples, parameters, Role::Input));
    let initial = given_initial.then(|| builder.field(samples, field, Role::Input));
    let mut ports = Ports {
        input: input.buffer,
        parameters: parameters.map(|tensor| tensor.buffer),
        initial: initial.map(|tensor| tensor.buffer),
        truth: None,
        given_depths: None,
        control: builder.buffer(Element::U32, size_of::<Control>() / 4, Role::Input),
        prediction: builder.field(samples, field, Role::Output),
        estimate: None,
    };

    let mut bindings = vec![(Source::A, input)];
    bindings.extend(parameters.map(|tensor| (Source::Params, tensor)));
    if let Some(graph) = &manifest.features {
        let shapes = builder.shapes(graph, &bindings)?;
        let last = graph.len() - 1;
        let features = match builder.narrow_values(graph, &shapes)[last] {
            true => builder.field(samples, shapes[last], Role::Internal),
            false => builder.channels_last(samples, shapes[last]),
        };
        builder.run(graph, &bindings, Scope::dense(samples), features)?;
        bindings.push((Source::Features, features));
    }
    if let (Some(recurrence), Mode::RecurrentDepth { depth, settles }) = (model.recurrence(), mode) {
        return memory::plan(
            RecurrentDepthPlan { recurrence, samples, depth, settles }.program(builder, bindings, ports)?,
        );
    }
    let refinement = model.refinement().filter(|_| mode != Mode::Uniform { depth: 0 });
    let base = match (initial, refinement) {
        (Some(initial), Some(_)) => initial,
        (Some(initial), None) => builder.copy(initial, ports.prediction, samples),
        (None, _) => {
            let in_place = refinement.is_none_or(|refinement| corrects_in_place(refinement, mode, batching));
            let base = if in_place { ports.prediction } else { builder.field(samples, field, Role::Internal) };
            builder.run(&manifest.base, &bindings, Scope::dense(samples), base)?;
            base
        }
    };
    bindings.push((Source::U0, base));

    let base_kernels = builder.kernels.len();
    let mut schedule = None;
    if let Some(refinement) = refinement {
        let grid = PatchGrid { extent: field.extent, patch: lift(&refinement.patch, 1) };
        let operands = manifest.built_in_residual().zip(parameters).map(|(equation, parameter)| {
            let length = length.or(equation.length()).expect("an equation with a residual has a length");
            let reach = manifest.residual_order.map_or(1, |order| order / 2);
            let discrete = Discrete { equation, extent: field.extent, length, dt: manifest.dt.unwrap_or(1.0), reach };
            Operands {
                discrete,
                samples,
                step: None,
                before: input,
                after: base,
                parameter,
                residual: None,
                gradient: None,
                stream: None,
                potential: None,
            }
        });
        let mut refining = Refining { builder: &mut builder, refinement, grid, samples, bindings, base, operands };
        refining.residual(if let Mode::Adaptive { allocation, .. } = mode { allocation } else { None }, length)?;
        match mode {
            Mode::Uniform { depth } | Mode::RecurrentDepth { depth, .. } => {
                refining.uniform(depth, ports.prediction)?
            }
            Mode::Adaptive { steps, slots, allocation, given_depths } => {
                let packed =
                    refining.schedule(steps, samples.saturating_mul(slots), allocation, given_depths, &mut ports)?;
                refining.adaptive(&packed, batching, ports.prediction)?;
                if batching == Batching::ByDepth {
                    builder.kernels = builder.kernels.into_iter().flat_map(|kernel| by_depth(kernel, steps)).collect();
                }
                schedule = Some(packed);
            }
        }
    }
    if let Some((floors, gamma)) = manifest.gas_floors.zip(parameters) {
        builder.phase = Phase::Floors;
        builder.push("floors", Work::Floor(Floor { samples, floors, gamma, field: ports.prediction }));
    }
    let Builder { buffers, kernels, .. } = builder;
    let refinement_start = if refinement.is_some() { base_kernels } else { kernels.len() };
    memory::plan(Program { buffers, kernels, refinement_start, repeated: None, schedule, ports, arena_bytes: 0 })
}

/// Whether the refinement touches the field only on the active patches, so that the base can write the prediction.
fn corrects_in_place(refinement: &Refinement, mode: Mode, batching: Batching) -> bool {
    let packed = matches!(mode, Mode::Adaptive { .. }) && batching != Batching::MaskedDense;
    packed && refinement.halo.is_none() && matches!(refinement.refiner, Refiner::Latent { .. })
}

/// Cuts a step's convolution into one for each depth that is active at that step.
fn by_depth(kernel: Kernel, steps: usize) -> Vec<Kernel> {
    match (&kernel.work, kernel.phase) {
        (Work::Fused(fused @ FusedKernel { main_op: MainOp::Conv(conv), tiles, .. }), phase @ Phase::Step(step))
            if !matches!(tiles, Tiles::Dense { .. }) =>
        {
            let part = |depth| {
                let main_op = MainOp::Conv(Conv { only_depth: Some(depth), ..conv.clone() });
                Kernel { name: kernel.name.clone(), phase, work: Work::Fused(FusedKernel { main_op, ..fused.clone() }) }
            };
            (step + 1..=steps).map(part).collect()
        }
        _ => vec![kernel],
    }
}

struct Refining<'a, 'model> {
    builder: &'a mut Builder<'model>,
    refinement: &'a Refinement,
    grid: PatchGrid,
    samples: usize,
    bindings: Bindings,
    base: Tensor,
    /// For the base's prediction, where the equation is known.
    operands: Option<Operands>,
}

impl Refining<'_, '_> {
    fn refiner_reads(&self, source: Source) -> bool {
        match &self.refinement.refiner {
            Refiner::Latent { encode: graph, .. } | Refiner::Denoising { step: graph, .. } => reads(graph, source),
            Refiner::Residual {} => false,
        }
    }

    /// Computes the residual of the base's prediction, if anything that will run reads it.
    fn residual(&mut self, allocation: Option<Allocation>, length: Option<f64>) -> Result<()> {
        let scored = match allocation.map(Allocation::policy) {
            Some(Policy::Learned | Policy::Gain) => reads(&self.refinement.estimator, Source::R0),
            policy => policy == Some(Policy::Residual),
        };
        if !scored && !self.refiner_reads(Source::R0) {
            return Ok(());
        }
        self.builder.phase = Phase::Residual;
        if let Some(operands) = self.operands {
            self.bindings.extend(self.builder.residual(operands)?.residual.map(|residual| (Source::R0, residual)));
        } else if let Some(Residual { length: own, graph }) = &self.builder.model.manifest.residual {
            let target = self.builder.field(self.samples, self.base.shape, Role::Internal);
            self.builder.residual_graph(graph, &self.bindings, length.unwrap_or(*own), self.samples, target)?;
            self.bindings.push((Source::R0, target));
        }
        Ok(())
    }

    fn uniform(&mut self, depth: usize, target: Tensor) -> Result<()> {
        let dense = Scope { depth: Depth::Uniform(depth), ..Scope::dense(self.samples) };
        let scopes: Vec<Scope> = (0..depth).map(|step| Scope { step, ..dense }).collect();
        self.refine(&self.bindings.clone(), &scopes, dense, Windows::whole(self.grid.extent), target)
    }

    /// Emits the kernels that give each patch its difficulty.
    fn difficulty(&mut self, policy: Policy, role: Role, ports: &mut Ports) -> Result<Tensor> {
        let (builder, samples, estimator) = (&mut *self.builder, self.samples, &self.refinement.estimator);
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
            Policy::Gradient => Some((Measure::Roughness, self.base)),
            Policy::Oracle => Some((Measure::Size, self.base)),
            Policy::Random => None,
        };
        let minus = (policy == Policy::Oracle).then(|| builder.field(samples, self.base.shape, Role::Input));
        ports.truth = minus.map(|truth| truth.buffer);
        let target = builder.field(samples, Shape { channels: 1, extent: self.grid.counts() }, role);
        let periodic = lift(&builder.model.manifest.periodic, false);
        builder.push("score", Work::Score(Score { field, minus, periodic, target }));
        Ok(target)
    }

    /// Returns the difficulties and the budgets that result.
    fn carry(&mut self, fresh: Tensor) -> (Tensor, Option<BufferId>) {
        let difficulty = self.builder.field(self.samples, fresh.shape, Role::Output);
        let [allowances, remaining, totals] = [Element::U32, Element::U32, Element::F32]
            .map(|kind| self.builder.buffer(kind, self.samples, Role::Output));
        self.builder.push("carry", Work::Carry(Carry { fresh, difficulty, allowances, remaining, totals }));
        (difficulty, Some(allowances))
    }

    /// Emits the kernels that decide the depths and pack the patches.
    fn schedule(
        &mut self,
        steps: usize,
        slots: usize,
        allocation: Option<Allocation>,
        given: bool,
        ports: &mut Ports,
    ) -> Result<Schedule> {
        let (grid, samples) = (self.grid, self.samples);
        let (patches, mut allocate) = (samples.saturating_mul(grid.count()), None);
        if let Some(allocation) = allocation {
            let carries = matches!(allocation, Allocation::Budget { carries: true, .. });
            let fresh =
                self.difficulty(allocation.policy(), if carries { Role::Internal } else { Role::Output }, ports)?;
            let (difficulty, allowances) = if carries { self.carry(fresh) } else { (fresh, None) };
            let [depths, status] = [patches, samples].map(|n| self.builder.buffer(Element::U32, n, Role::Output));
            allocate = Some(Allocate {
                divisors: (allocation.policy() != Policy::Gain).then(|| divisors(self.refinement.gamma, steps)),
                limit: match allocation {
                    Allocation::Budget { pooled, .. } => Limit::Budget { samples: if pooled { samples } else { 1 } },
                    Allocation::Threshold { .. } => Limit::Threshold,
                    Allocation::Tolerance => Limit::Tolerance(self.base),
                },
                estimate: *ports.estimate.insert(Estimate { difficulty, depths, status }),
                allowances,
            });
        }
        let builder = &mut *self.builder;
        let depths = match ports.estimate {
            Some(estimate) if !given => estimate.depths,
            _ => *ports.given_depths.insert(builder.buffer(Element::U32, patches, Role::Input)),
        };
        let [order, rows, counts] = [patches, patches, steps].map(|n| builder.buffer(Element::U32, n, Role::Internal));
        builder.phase = Phase::Schedule;
        builder.push("schedule", Work::Schedule(allocate));
        Ok(Schedule { grid, samples, slots, steps, depths, order, rows, counts })
    }

    fn adaptive(&mut self, schedule: &Schedule, batching: Batching, target: Tensor) -> Result<()> {
        let Some(halo) = self.refinement.halo else {
            let dense = Scope::dense(self.samples);
            let first = match batching {
                Batching::MaskedDense => Scope { depth: Depth::OfPatch(self.grid), ..dense },
                Batching::ByDepth | Batching::Packed => Scope { depth: Depth::OfSlot, slots: schedule.slots, ..dense },
            };
            let scopes = Vec::from_iter((0..schedule.steps).map(|step| Scope { step, ..first }));
            return self.refine(&self.bindings.clone(), &scopes, first, Windows::whole(self.grid.extent), target);
        };
        let (manifest, capacity) = (&self.builder.model.manifest, schedule.slots);
        let halo = lift(&vec![halo; manifest.grid.len()], 0);
        let windows = Windows { grid: self.grid, halo, periodic: lift(&manifest.periodic, false) };
        let holds_fields = matches!(self.refinement.refiner, Refiner::Denoising { .. });

        self.builder.phase = Phase::Gather;
        let mut gathered = Bindings::new();
        for &(name, source) in &self.bindings {
            if self.refiner_reads(name) || holds_fields && name == Source::U0 {
                let extent = if name == Source::Params { ONE_CELL } else { windows.extent() };
                let target = self.builder.field(capacity, Shape { extent, ..source.shape }, Role::Internal);
                self.builder.push("gather", Work::Gather(Gather { windows, source, target }));
                gathered.push((name, target));
            }
        }
        let scope =
            |step| Scope { tiles: Tiles::Windows { step }, capacity, step, depth: Depth::OfSlot, ..Scope::dense(0) };
        let scopes: Vec<Scope> = (0..schedule.steps).map(scope).collect();
        let refined = self.builder.field(capacity, Shape { extent: windows.extent(), ..target.shape }, Role::Internal);
        self.refine(&gathered, &scopes, scope(0), windows, refined)?;
        self.builder.phase = Phase::Blend;
        self.builder.push("blend", Work::Blend(Blend { windows, base: self.base, refined, holds_fields, target }));
        Ok(())
    }

    /// Runs a step in each of `scopes` and leaves the refined field in `target`. On windows, a recurrent refiner
    /// leaves its correction instead.
    fn refine(
        &mut self,
        inputs: &Bindings,
        scopes: &[Scope],
        last: Scope,
        windows: Windows,
        target: Tensor,
    ) -> Result<()> {
        match &self.refinement.refiner {
            Refiner::Latent { encode, step, decode } => {
                let refiner = LatentRefiner { encode, step, decode, grid: self.grid };
                let (own, further) = scopes.split_at(self.refinement.refiner_steps(scopes.len()));
                let latent = refiner.iterate(self.builder, inputs, own)?;
                if latent.sparse.is_some() {
                    refiner.decode_sparse(self.builder, latent, self.base, last, target)?;
                } else {
                    let base = matches!(last.tiles, Tiles::Dense { .. }).then_some(self.base);
                    refiner.decode_dense(self.builder, latent, base, last, target)?;
                }
                let Some((graph, &scope)) = self.refinement.finer.as_ref().zip(further.first()) else { return Ok(()) };
                FinerLevel { graph, grid: self.grid }.correct(self.builder, inputs, scope, target)
            }
            Refiner::Denoising { step: graph, sigmas } => {
                let mut current = inputs.iter().find(|bound| bound.0 == Source::U0).expect("u0 is bound").1;
                for (&scope, &sigma) in scopes.iter().zip(sigmas.iter().chain(repeat(&0.0))) {
                    let noise = self.builder.field(scope.capacity, target.shape, Role::Internal);
                    let Scope { tiles, step, .. } = scope;
                    self.builder.phase = Phase::Step(step);
                    self.builder.push("noise", Work::Noise(Noise { tiles, windows, step, sigma, target: noise }));
                    let bindings = [inputs.as_slice(), &[(Source::U, current), (Source::Noise, noise)]].concat();
                    self.builder.run(graph, &bindings, scope, target)?;
                    current = target;
                }
                Ok(())
            }
            Refiner::Residual {} => {
                self.builder.phase = Phase::Encode;
                let after = self.builder.copy(self.base, target, self.samples);
                let operands = Operands { after, ..self.operands.expect("the equation is validated") };
                scopes.iter().try_for_each(|&Scope { step, depth, .. }| {
                    self.builder.phase = Phase::Step(step);
                    self.builder
                        .descend(Operands { step: (!matches!(depth, Depth::Uniform(_))).then_some(step), ..operands })
                })
            }
        }
    }
}
