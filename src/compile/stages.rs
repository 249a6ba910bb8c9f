//! Lays out a refinement's stages, one after another, on the whole field or on the patches of their schedules.

use std::iter::repeat;
use std::ops::Range;

use super::builder::{Bindings, Builder};
use super::fuse::{Rings, Scope};
use super::latent_refiner::LatentRefiner;
use super::network_stage::NetworkStage;
use super::program::{
    Blend, Conv, Depth, FusedKernel, Gather, Kernel, MainOp, Noise, Operands, Phase, Ports, Role, Schedule, Tensor,
    Tiles, Work,
};
use super::{Batching, Mode, Specification};
use crate::adapt::windows::Windows;
use crate::domain::{ONE_CELL, PatchGrid, Shape, lift};
use crate::error::Result;
use crate::model::ghosts::Ghosts;
use crate::model::graph::Source;
use crate::model::refinement::{Refinement, Refiner, Stage};

/// A stage, and the steps of it that a prediction may take.
pub type Reached<'a> = (&'a Stage, Range<usize>);

pub struct Stages<'a, 'model> {
    pub builder: &'a mut Builder<'model>,
    pub specification: &'a Specification,
    pub refinement: &'a Refinement,
    /// The grid has any ghost cells.
    pub grid: PatchGrid,
    pub ghosts: Option<&'a Ghosts>,
    /// Their `u0` is what the next stage reads.
    pub bindings: Bindings,
    /// Those of the residual, where the equation is known.
    pub operands: Option<Operands>,
}

/// Whether a stage touches the field only on its own patches, so that it needs no second one.
pub fn corrects_in_place(stage: &Stage, &Specification { mode, batching, .. }: &Specification) -> bool {
    let packed = matches!(mode, Mode::Adaptive { .. }) && batching != Batching::MaskedDense;
    packed && stage.halo.is_none() && matches!(stage.refiner, Refiner::Latent { .. } | Refiner::Network { .. })
}

impl Stages<'_, '_> {
    /// `fields` holds the field before the first stage, and after each.
    pub fn run(&mut self, reached: &[Reached<'_>], fields: &[Tensor], ports: &mut Ports) -> Result<()> {
        let schedules = match self.specification.mode {
            Mode::Adaptive { steps, allocation, given_depths } => {
                self.schedule(reached, steps, allocation, given_depths, ports)?
            }
            Mode::Uniform { .. } | Mode::RecurrentDepth { .. } => vec![0; reached.len()],
        };
        for (index, (stage, steps)) in reached.iter().enumerate() {
            self.builder.schedule = schedules[index];
            self.builder.first_step = steps.start;
            let target = fields[index + 1];
            let mut result = target;
            if let Refiner::Network { graph } = &stage.refiner {
                let network = NetworkStage::new(graph, self.grid, target.shape);
                let dense_result = self.network(&network, fields[index], target)?;
                if stage.is_exact() && reached.get(index + 1).is_some_and(|next| next.0.is_exact()) {
                    result = dense_result;
                }
            } else {
                self.refiner(stage, steps.len(), target)?;
            }
            self.bindings.iter_mut().filter(|bound| bound.0 == Source::U0).for_each(|bound| bound.1 = result);
        }
        self.builder.schedule = 0;
        if self.specification.batching == Batching::ByDepth {
            let kernels = std::mem::take(&mut self.builder.kernels).into_iter();
            self.builder.kernels = kernels.flat_map(|kernel| by_depth(kernel, &self.builder.schedules)).collect();
        }
        Ok(())
    }

    /// The field that the next stage reads.
    pub(super) fn base(&self) -> Tensor {
        self.bindings.iter().find(|bound| bound.0 == Source::U0).expect("u0 is bound").1
    }

    /// The scope of the current stage's first step on coupled patches.
    fn first_scope(&self) -> Scope {
        let dense = Scope::dense(self.specification.samples);
        match (self.specification.mode, self.specification.batching) {
            (Mode::Uniform { depth } | Mode::RecurrentDepth { depth, .. }, _) => {
                Scope { depth: Depth::Uniform(depth - self.builder.first_step), ..dense }
            }
            (_, Batching::MaskedDense) => Scope { depth: Depth::OfPatch(self.grid), ..dense },
            _ => Scope { depth: Depth::OfSlot, slots: self.builder.schedules[self.builder.schedule].slots, ..dense },
        }
    }

    /// Leaves the field `before` in `target`, with the network's result on its patches. Returns a field that holds that
    /// result wherever the next stage reads it.
    fn network(&mut self, network: &NetworkStage, before: Tensor, target: Tensor) -> Result<Tensor> {
        let samples = self.specification.samples;
        let scope = Scope { step: self.builder.first_step, ..self.first_scope() };
        self.builder.begin_step(0);
        match scope.depth {
            Depth::Uniform(_) => network.dense(self.builder, &self.bindings, scope, target).map(|()| target),
            Depth::OfPatch(_) => {
                let result = self.builder.field(samples, target.shape, Role::Internal);
                network.dense(self.builder, &self.bindings, scope, result)?;
                NetworkStage::choose(self.builder, [before, result, target], scope).map(|()| result)
            }
            Depth::OfSlot => {
                let enlistment = self.builder.schedules[self.builder.schedule].enlistment.clone();
                let [seeds, step] =
                    enlistment.as_ref().map_or([scope.step; 2], |own| [own.outer_lists - 1, own.outer_lists]);
                let is_read = enlistment.is_some_and(|own| own.reader.is_some());
                let result = is_read.then(|| self.builder.field(samples, target.shape, Role::Internal));
                // The target comes last, since the others may be added to what it holds.
                let targets = Vec::from_iter(result.map(|result| (seeds, result)).into_iter().chain([(step, target)]));
                if before != target {
                    self.builder.copy(before, target, samples);
                }
                let rings = Some(Rings { seeds, trims: self.builder.target.trims_rings });
                network.on_slots(self.builder, &self.bindings, Scope { step, rings, ..scope }, &targets)?;
                Ok(result.unwrap_or(target))
            }
        }
    }

    /// Runs some steps of one of the papers' refiners, and leaves the refined field in `target`.
    fn refiner(&mut self, stage: &Stage, steps: usize, target: Tensor) -> Result<()> {
        let Some(halo) = stage.halo.filter(|_| matches!(self.specification.mode, Mode::Adaptive { .. })) else {
            let first = self.first_scope();
            let scopes = Vec::from_iter((0..steps).map(|step| Scope { step, ..first }));
            return self.iterate(stage, &self.bindings.clone(), &scopes, Windows::whole(self.grid.extent), target);
        };
        let manifest = &self.builder.model.manifest;
        let capacity = self.builder.schedules[self.builder.schedule].slots;
        let halo = lift(&vec![halo; manifest.grid.len()], 0);
        let windows = Windows { grid: self.grid, halo, periodic: lift(&manifest.periodic, false) };

        self.builder.phase = Phase::Gather;
        let mut gathered = Bindings::new();
        for &(name, source) in self.bindings.iter().filter(|bound| stage.reads(bound.0)) {
            let extent = if name == Source::Params { ONE_CELL } else { windows.extent() };
            let target = self.builder.field(capacity, Shape { extent, ..source.shape }, Role::Internal);
            self.builder.push("gather", Work::Gather(Gather { windows, source, target }));
            gathered.push((name, target));
        }
        let scope =
            |step| Scope { tiles: Tiles::Windows { step }, capacity, step, depth: Depth::OfSlot, ..Scope::dense(0) };
        let refined = self.builder.field(capacity, Shape { extent: windows.extent(), ..target.shape }, Role::Internal);
        self.iterate(stage, &gathered, &Vec::from_iter((0..steps).map(scope)), windows, refined)?;
        self.builder.phase = Phase::Blend;
        let holds_fields = matches!(stage.refiner, Refiner::Denoising { .. });
        self.builder.push("blend", Work::Blend(Blend { windows, base: self.base(), refined, holds_fields, target }));
        Ok(())
    }

    /// Runs a step in each of `scopes` and leaves the refined field in `target`. On windows, a recurrent refiner
    /// leaves its correction instead.
    fn iterate(
        &mut self,
        stage: &Stage,
        inputs: &Bindings,
        scopes: &[Scope],
        windows: Windows,
        target: Tensor,
    ) -> Result<()> {
        let base = self.base();
        match &stage.refiner {
            Refiner::Network { .. } => unreachable!("a network does not iterate"),
            Refiner::Latent { encode, step, decode } => {
                let refiner = LatentRefiner { encode, step, decode, grid: self.grid };
                let latent = refiner.iterate(self.builder, inputs, scopes)?;
                if latent.sparse.is_some() {
                    return refiner.decode_sparse(self.builder, latent, base, scopes[0], target);
                }
                let base = matches!(scopes[0].tiles, Tiles::Dense { .. }).then_some(base);
                refiner.decode_dense(self.builder, latent, base, scopes[0], target)
            }
            Refiner::Denoising { step: graph, sigmas } => {
                let mut current = inputs.iter().find(|bound| bound.0 == Source::U0).expect("u0 is bound").1;
                for (&scope, &sigma) in scopes.iter().zip(sigmas.iter().chain(repeat(&0.0))) {
                    let noise = self.builder.field(scope.capacity, target.shape, Role::Internal);
                    let Scope { tiles, step, .. } = scope;
                    self.builder.begin_step(step);
                    let place = self.builder.place;
                    self.builder
                        .push("noise", Work::Noise(Noise { tiles, windows, step, sigma, place, target: noise }));
                    let bindings = [inputs.as_slice(), &[(Source::U, current), (Source::Noise, noise)]].concat();
                    self.builder.run(graph, &bindings, scope, target)?;
                    current = target;
                }
                Ok(())
            }
            Refiner::Residual {} => {
                self.builder.phase = Phase::Encode;
                let after = self.builder.copy(base, target, self.specification.samples);
                let operands = Operands { after, ..self.operands.expect("the equation is validated") };
                scopes.iter().try_for_each(|&Scope { step, depth, .. }| {
                    self.builder.begin_step(step);
                    self.builder
                        .descend(Operands { step: (!matches!(depth, Depth::Uniform(_))).then_some(step), ..operands })
                })
            }
        }
    }
}

/// Cuts a step's convolution into one for each depth that is active at that step.
fn by_depth(kernel: Kernel, schedules: &[Schedule]) -> Vec<Kernel> {
    let Kernel { name, phase: phase @ Phase::Step(_), schedule, work: Work::Fused(fused) } = &kernel else {
        return vec![kernel];
    };
    let (MainOp::Conv(conv), Tiles::Windows { step } | Tiles::Patches { step, trim: None, .. }) =
        (&fused.main_op, fused.tiles)
    else {
        return vec![kernel];
    };
    let part = |depth| {
        let main_op = MainOp::Conv(Conv { only_depth: Some(depth), ..conv.clone() });
        let work = Work::Fused(FusedKernel { main_op, ..fused.clone() });
        Kernel { name: name.clone(), phase: *phase, schedule: *schedule, work }
    };
    (step + 1..=schedules[*schedule].steps).map(part).collect()
}
