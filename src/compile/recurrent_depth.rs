//! Lays out a recurrence: the encoder, one step that the program repeats, and the decoder.

use super::builder::{Bindings, Builder};
use super::fuse::Scope;
use super::program::{
    Element, EpilogueOp, Estimate, FusedKernel, MainOp, Phase, Ports, Program, RecurrentSteps, Role, Schedule, Settle,
    Tiles, Work,
};
use crate::domain::{ONE_CELL, PatchGrid, Shape};
use crate::error::Result;
use crate::model::graph::Source;
use crate::model::manifest::RecurrentDepth;

pub struct RecurrentDepthPlan<'a> {
    pub recurrence: &'a RecurrentDepth,
    pub samples: usize,
    pub depth: usize,
    /// Each sample stops once its latent has settled.
    pub settles: bool,
}

impl RecurrentDepthPlan<'_> {
    pub fn program(&self, mut builder: Builder<'_>, mut bindings: Bindings, mut ports: Ports) -> Result<Program> {
        let samples = self.samples;
        let dense = Scope::dense(self.samples);
        let encode = &builder.model.manifest.base;
        let shape = builder.shapes(encode, &bindings)?[encode.len() - 1];
        let [encoding, latent] = [(); 2].map(|()| builder.channels_last(samples, shape));
        builder.run(encode, &bindings, dense, encoding)?;
        bindings.extend([(Source::Z, latent), (Source::C, encoding)]);

        let refinement_start = builder.kernels.len();
        builder.phase = Phase::Encode;
        let main_op = MainOp::Concat(Vec::new());
        let epilogue = vec![EpilogueOp::Store(latent)];
        builder.push("zeros", Work::Fused(FusedKernel { tiles: dense.tiles, shape, main_op, epilogue }));
        let schedules = Vec::from_iter(self.settles.then(|| self.schedule(&mut builder, &mut ports)));
        let settle = |builder: &mut Builder<'_>, latents| {
            if let Some(estimate) = ports.estimate {
                builder.push("settle", Work::Settle(Settle { latents, estimate }));
                builder.push("schedule", Work::Schedule(None));
            }
        };
        settle(&mut builder, None);

        let first = builder.kernels.len();
        builder.phase = Phase::Steps;
        let (scope, next) = match self.settles {
            true => (Scope { tiles: Tiles::Running, ..dense }, builder.channels_last(samples, shape)),
            false => (dense, latent),
        };
        builder.run(&self.recurrence.step, &bindings, scope, next)?;
        settle(&mut builder, Some([latent, next]));
        let repeated = Some(RecurrentSteps { kernels: first..builder.kernels.len(), times: self.depth });

        builder.phase = Phase::Decode;
        builder.run(&self.recurrence.decode, &bindings, dense, ports.prediction)?;
        let Builder { buffers, kernels, .. } = builder;
        Ok(Program { buffers, kernels, refinement_start, repeated, schedules, ports, arena_bytes: 0 })
    }

    fn schedule(&self, builder: &mut Builder<'_>, ports: &mut Ports) -> Schedule {
        let samples = self.samples;
        let difficulty = builder.field(samples, Shape { channels: 1, extent: ONE_CELL }, Role::Output);
        let [depths, status] = [(); 2].map(|()| builder.buffer(Element::U32, samples, Role::Output));
        ports.estimate = Some(Estimate { difficulty, depths, status });
        let [depths, order, rows, counts] =
            [samples, samples, samples, 1].map(|length| builder.buffer(Element::U32, length, Role::Internal));
        Schedule {
            grid: PatchGrid::whole(ONE_CELL),
            samples,
            stage: 0,
            slots: samples,
            steps: 1,
            depths,
            order,
            rows,
            counts,
            demand: None,
            enlistment: None,
            read_by: None,
            origins: None,
        }
    }
}
