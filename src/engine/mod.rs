//! The engine: it compiles a request for its backend, keeps the program, and runs it.

mod request;
pub mod rollout;

use std::sync::Arc;

pub use request::Request;

use crate::backend::{Backend, Timing, Transfers};
use crate::compile::cost::{self, Flops};
use crate::compile::program::Program;
use crate::compile::{Mode, Specification, compile};
use crate::data::Array;
use crate::error::{Result, fail};
use crate::model::Model;
use crate::options::{Device, Opened, Options, Precision};

/// Past this many programs an engine starts afresh, so that ever-changing batch sizes cannot exhaust memory.
const MOST_PROGRAMS: usize = 128;

/// A model on a device.
///
/// The first prediction with a given batch size, grid and greatest depth plans it. Later ones replay the plan and
/// allocate only their result. An engine can move between threads, but predicts one batch at a time.
pub struct Engine {
    model: Model,
    opened: Opened,
    /// In the order of the backend's slots.
    programs: Vec<(Specification, Arc<Program>)>,
}

/// The result of [`Engine::predict`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prediction {
    /// The predicted field, `[sample, channel, *space]`.
    pub field: Array,
    /// The refinement steps that each patch took, `[sample, *patches]`.
    pub steps: Array<u32>,
    /// The estimator's guess at each patch's L2 error before refinement, `[sample, *patches]`, if it ran.
    pub difficulty: Option<Array>,
    /// Where the request lies outside what the model was trained on.
    pub warnings: Vec<String>,
}

impl Prediction {
    /// Adds the warnings that `seen` does not have yet.
    pub(crate) fn note_warnings(&self, seen: &mut Vec<String>) {
        for warning in &self.warnings {
            if !seen.contains(warning) {
                seen.push(warning.clone());
            }
        }
    }
}

impl Engine {
    /// Opens the device.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        Ok(Self::on(model, options.open()?))
    }

    /// The device in use, which is never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.opened.device
    }

    /// The precision in use.
    pub fn precision(&self) -> Precision {
        self.opened.precision
    }

    /// Why [`Device::Auto`] passed over a GPU, if it did. Show this to the user.
    pub fn notice(&self) -> Option<&str> {
        self.opened.notice.as_deref()
    }

    /// Predicts one step for a batch. The same request gives the same bits each time.
    pub fn predict(&mut self, request: &Request<'_>) -> Result<Prediction> {
        let resolved = request.resolve(&self.model)?;
        let Specification { samples, ref grid, mode, .. } = resolved.specification;
        let (slot, program) = self.program(&resolved.specification)?;
        let (ports, shape) = (&program.ports, program.ports.prediction.shape);

        let mut field: Array = Array::zeros([&[samples, shape.channels], &shape.extent[2 - grid.len()..]].concat())?;
        let mut steps: Array<u32> = Array::zeros(resolved.patch_shape.clone())?;
        let mut difficulty = ports.estimate.map(|_| steps.map(|_| 0.0_f32));
        let mut status = vec![0; samples];
        let mut outputs = vec![(ports.prediction.buffer, bytemuck::cast_slice_mut(field.values_mut()))];
        if let (Some(estimate), Some(difficulty)) = (ports.estimate, &mut difficulty) {
            outputs.push((estimate.difficulty, bytemuck::cast_slice_mut(difficulty.values_mut())));
            outputs.extend([(estimate.depths, steps.values_mut()), (estimate.status, &mut status)]);
        }
        self.opened.backend.run(slot, &mut Transfers { inputs: &resolved.inputs(ports), outputs })?;

        match mode {
            Mode::Uniform { depth } => steps.values_mut().fill(depth as u32),
            Mode::Adaptive { given_depths: true, .. } => steps.values_mut().copy_from_slice(&resolved.depths),
            Mode::Adaptive { .. } => {}
        }
        self.check(&field, &status)?;
        Ok(Prediction { field, steps, difficulty, warnings: resolved.warnings })
    }

    pub(crate) fn on(model: &Model, opened: Opened) -> Self {
        Self { model: model.clone(), opened, programs: Vec::new() }
    }

    /// How many of these samples to predict at a time: enough to fill a device, without needing much memory.
    pub(crate) fn comfortable_batch(fields: &Array) -> usize {
        ((1 << 18) / fields.shape()[2..].iter().product::<usize>()).max(1)
    }

    pub(crate) fn model(&self) -> &Model {
        &self.model
    }

    pub(crate) fn backend(&mut self) -> &mut dyn Backend {
        &mut *self.opened.backend
    }

    /// Times one prediction on the device, without the copies.
    pub(crate) fn time(&mut self, request: &Request<'_>) -> Result<Timing> {
        let resolved = request.resolve(&self.model)?;
        let (slot, program) = self.program(&resolved.specification)?;
        self.opened.backend.time(slot, &resolved.inputs(&program.ports))
    }

    /// The FLOPs of a request whose prediction took `steps`.
    pub(crate) fn flops(&mut self, request: &Request<'_>, steps: &Array<u32>) -> Result<Flops> {
        let (_, program) = self.program(&request.resolve(&self.model)?.specification)?;
        Ok(cost::flops(&program, steps.values()))
    }

    fn program(&mut self, specification: &Specification) -> Result<(usize, Arc<Program>)> {
        if let Some(slot) = self.programs.iter().position(|(known, _)| known == specification) {
            return Ok((slot, self.programs[slot].1.clone()));
        }
        let backend = &mut self.opened.backend;
        if self.programs.len() == MOST_PROGRAMS {
            self.programs.clear();
            backend.unload();
        }
        let program = Arc::new(compile(&self.model, specification, backend.target())?);
        let slot = backend.load(program.clone())?;
        self.programs.push((specification.clone(), program.clone()));
        Ok((slot, program))
    }

    fn check(&self, field: &Array, status: &[u32]) -> Result<()> {
        let remedy = match self.precision() {
            Precision::F16 => "f16 may have overflowed: check the input's scale, or use f32",
            Precision::F32 => "check that the input has the scale that the model was trained on",
        };
        if !field.values().iter().all(|value| value.is_finite()) {
            fail!(Numerical, "the prediction is not finite; {remedy}");
        }
        if status.iter().any(|&refused| refused != 0) {
            fail!(Numerical, "the estimator gave a difficulty that is negative or not finite; {remedy}");
        }
        Ok(())
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Engine")
            .field("model", &self.model)
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}
