//! The engine: it compiles a request for its backend, keeps the program, and runs it.

mod anytime;
mod deadline;
pub mod frames;
mod prediction;
mod queue;
mod request;
pub mod rollout;
mod timing;

use std::sync::Arc;

pub use anytime::Anytime;
pub use prediction::Prediction;
pub use request::Request;

use self::queue::Queue;
use crate::backend::Backend;
use crate::compile::program::Program;
use crate::compile::{Specification, compile};
use crate::data::Array;
use crate::error::Result;
use crate::model::Model;
use crate::options::{Device, Opened, Options, Precision};

/// Past this many programs an engine starts afresh, so that ever-changing batch sizes cannot exhaust memory.
const MOST_PROGRAMS: usize = 128;

/// A model on a device.
///
/// The first prediction with a given batch size, grid and greatest depth plans it. Later ones replay the plan and
/// allocate only their result. An engine can move between threads, but computes one batch at a time.
pub struct Engine {
    model: Model,
    opened: Opened,
    /// In the order of the backend's slots.
    programs: Vec<(Specification, Arc<Program>)>,
    queue: Queue,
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
        let (slot, program) = self.program(&resolved.order.specification)?;
        let (inputs, Opened { backend, precision, .. }) = (resolved.inputs(&program.ports), &mut self.opened);
        resolved.order.collect(&program, *precision, |outputs| backend.run(slot, &inputs, outputs))
    }

    pub(crate) fn on(model: &Model, opened: Opened) -> Self {
        Self { model: model.clone(), opened, programs: Vec::new(), queue: Queue::default() }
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
