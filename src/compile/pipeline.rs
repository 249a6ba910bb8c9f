//! Lays out a whole prediction: base, residual, estimator, allocation, packing, steps and blend.

use std::iter::repeat;

use super::builder::{Bindings, Builder};
use super::fuse::Scope;
use super::program::{
    Allocate, Blend, Control, Conv, Depth, Element, Estimate, Gather, Head, Kernel, Map, Noise, Phase, Ports, Program,
    Residual, Role, Schedule, Tensor, Tiles, Work,
};
use super::recurrent::Recurrent;
use super::{Batching, Mode, Specification, Target, memory};
use crate::adapt::allocate::divisors;
use crate::adapt::grid::PatchGrid;
use crate::adapt::windows::Windows;
use crate::error::Result;
use crate::model::Model;
use crate::model::graph::{Node, Source, reads};
use crate::model::manifest::{Equation, Refinement, Refiner};
use crate::model::shape::{ONE_CELL, Shape, lift};
use crate::pde::burgers::Stencil;

pub fn compile(model: &Model, specification: &Specification, target: Target) -> Result<Program> {
    let &Specification { samples, ref grid, mode, given_initial, batching } = specification;
    let (manifest, field) = (&model.manifest, model.output_shape(grid)?);
    let mut builder = Builder::new(model, target);

    let input = builder.field(samples, Shape { channels: manifest.channels, extent: lift(grid, 1) }, Role::Input);
    let parameters = Shape { channels: manifest.parameters.len(), extent: ONE_CELL };
    let parameters = (parameters.channels > 0).then(|| builder.field(samples, parameters, Role::Input));
    let initial = given_initial.then(|| builder.field(samples, field, Role::Input));
    let mut ports = Ports {
        input: input.buffer,
        parameters: parameters.map(|tensor| tensor.buffer),
        initial: initial.map(|tensor| tensor.buffer),
        given_depths: None,
        control: builder.buffer(Element::U32, size_of::<Control>() / 4, Role::Input),
        prediction: builder.field(samples, field, Role::Output),
        estimate: None,
    };

    let mut bindings = vec![(Source::A, input)];
    bindings.extend(parameters.map(|tensor| (Source::Params, tensor)));
    let refinement = model.refinement().filter(|_| mode != Mode::Uniform { depth: 0 });
    let base = match (initial, refinement) {
        (Some(initial), Some(_)) => initial,
        (Some(initial), None) => builder.copy(initial, ports.prediction, samples),
        (None, _) => {
            let base = refinement.map_or(ports.prediction, |_| builder.field(samples, field, Role::Internal));
            builder.run(&manifest.base, &bindings, Scope::dense(samples), base)?;
            base
        }
    };
    bindings.push((Source::U0, base));

    let (refinement_start, mut schedule) = (builder.kernels.len(), None);
    if let Some(refinement) = refinement {
        let grid = PatchGrid { extent: field.extent, patch: lift(&refinement.patch, 1) };
        let mut refining = Refining { builder: &mut builder, refinement, grid, samples, bindings, base };
        refining.residual(matches!(mode, Mode::Adaptive { estimate: true, .. }), input, parameters);
        match mode {
            Mode::Uniform { depth } => refining.uniform(depth, ports.prediction)?,
            Mode::Adaptive { steps, estimate, given_depths } => {
                let packed = refining.schedule(steps, estimate, given_depths, &mut ports)?;
                refining.adaptive(&packed, batching, ports.prediction)?;
                if batching == Batching::ByDepth {
                    builder.kernels = builder.kernels.into_iter().flat_map(|kernel| by_depth(kernel, steps)).collect();
                }
                schedule = Some(packed);
            }
        }
    }
    let Builder { buffers, kernels, .. } = builder;
    let mut program = Program { buffers, kernels, refinement_start, schedule, ports, arena_bytes: 0 };
    memory::plan(&mut program)?;
    Ok(program)
}

/// Cuts a step's convolution into one for each depth that is active at that step.
fn by_depth(kernel: Kernel, steps: usize) -> Vec<Kernel> {
    match (&kernel.work, kernel.phase) {
        (Work::Map(map @ Map { head: Head::Conv(conv), tiles, .. }), phase @ Phase::Step(step))
            if !matches!(tiles, Tiles::Dense { .. }) =>
        {
            let part = |depth| {
                let head = Head::Conv(Conv { only_depth: Some(depth), ..conv.clone() });
                Kernel { name: kernel.name.clone(), phase, work: Work::Map(Map { head, ..map.clone() }) }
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
}

impl<'a> Refining<'a, '_> {
    /// The refiner's graph that reads the fields.
    fn entry(&self) -> &'a [Node] {
        match &self.refinement.refiner {
            Refiner::Recurrent { encode, .. } => encode,
            Refiner::Denoising { step, .. } => step,
        }
    }

    /// Computes the residual, if a graph that will run reads it.
    fn residual(&mut self, estimates: bool, before: Tensor, parameters: Option<Tensor>) {
        let manifest = &self.builder.model.manifest;
        let wanted = reads(self.entry(), Source::R0) || estimates && reads(&self.refinement.estimator, Source::R0);
        if let (true, Some(Equation::Burgers { length }), Some(dt), Some(nu)) =
            (wanted, manifest.equation, manifest.dt, parameters)
        {
            let (samples, after, stencil) = (self.samples, self.base, Stencil::new(length, self.grid.extent[1], dt));
            let target = self.builder.field(samples, after.shape, Role::Internal);
            self.builder.phase = Phase::Residual;
            self.builder.push("residual", Work::Residual(Residual { samples, stencil, before, after, nu, target }));
            self.bindings.push((Source::R0, target));
        }
    }

    fn uniform(&mut self, depth: usize, target: Tensor) -> Result<()> {
        let dense = Scope { depth: Depth::Uniform(depth), ..Scope::dense(self.samples) };
        let scopes: Vec<Scope> = (0..depth).map(|step| Scope { step, ..dense }).collect();
        self.refine(&self.bindings.clone(), &scopes, dense, Windows::whole(self.grid.extent), target)
    }

    /// Emits the kernels that decide the depths and pack the patches.
    fn schedule(&mut self, steps: usize, estimate: bool, given: bool, ports: &mut Ports) -> Result<Schedule> {
        let (builder, grid, samples) = (&mut *self.builder, self.grid, self.samples);
        let patches = samples.saturating_mul(grid.count());
        if estimate {
            builder.phase = Phase::Estimator;
            let difficulty = builder.field(samples, Shape { channels: 1, extent: grid.counts() }, Role::Output);
            builder.run(&self.refinement.estimator, &self.bindings, Scope::dense(samples), difficulty)?;
            ports.estimate = Some(Estimate {
                difficulty: difficulty.buffer,
                depths: builder.buffer(Element::U32, patches, Role::Output),
                status: builder.buffer(Element::U32, samples, Role::Output),
            });
        }
        let depths = match ports.estimate {
            Some(estimate) if !given => estimate.depths,
            _ => *ports.given_depths.insert(builder.buffer(Element::U32, patches, Role::Input)),
        };
        let [order, rows, counts] = [patches, patches, steps].map(|n| builder.buffer(Element::U32, n, Role::Internal));
        let divisors = divisors(self.refinement.gamma, steps);
        builder.phase = Phase::Schedule;
        builder.push("schedule", Work::Schedule(ports.estimate.map(|estimate| Allocate { divisors, estimate })));
        Ok(Schedule { grid, samples, steps, depths, order, rows, counts })
    }

    fn adaptive(&mut self, schedule: &Schedule, batching: Batching, target: Tensor) -> Result<()> {
        let Some(halo) = self.refinement.halo else {
            let dense = Scope { depth: Depth::OfPatch, ..Scope::dense(self.samples) };
            let scope = |step| match batching {
                Batching::MaskedDense => Scope { step, ..dense },
                _ => Scope { tiles: Tiles::Patches { step, margin: [0, 0] }, step, ..dense },
            };
            let scopes: Vec<Scope> = (0..schedule.steps).map(scope).collect();
            return self.refine(&self.bindings.clone(), &scopes, dense, Windows::whole(self.grid.extent), target);
        };
        let (manifest, capacity) = (&self.builder.model.manifest, schedule.patches());
        let halo = lift(&vec![halo; manifest.grid.len()], 0);
        let windows = Windows { grid: self.grid, halo, periodic: lift(&manifest.periodic, false) };
        let holds_fields = matches!(self.refinement.refiner, Refiner::Denoising { .. });

        self.builder.phase = Phase::Gather;
        let mut gathered = Bindings::new();
        for &(name, source) in &self.bindings {
            if reads(self.entry(), name) || holds_fields && name == Source::U0 {
                let extent = if name == Source::Params { ONE_CELL } else { windows.extent() };
                let target = self.builder.field(capacity, Shape { extent, ..source.shape }, Role::Internal);
                self.builder.push("gather", Work::Gather(Gather { windows, source, target }));
                gathered.push((name, target));
            }
        }
        let scope = |step| Scope { tiles: Tiles::Windows { step }, capacity, step, depth: Depth::OfWindow };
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
            Refiner::Recurrent { encode, step, decode } => {
                let recurrent = Recurrent { encode, step, decode, grid: self.grid };
                let latent = recurrent.iterate(self.builder, inputs, scopes)?;
                let base = matches!(last.tiles, Tiles::Dense { .. }).then_some(self.base);
                recurrent.finish(self.builder, latent, base, last, target)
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
        }
    }
}
