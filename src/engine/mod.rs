//! The engine: it compiles a request for its backend, keeps the program, and runs it.

mod anytime;
mod batches;
mod deadline;
mod effort;
pub mod forcing;
pub mod pieces;
mod prediction;
mod queue;
mod request;
mod resident;
mod resolve;
pub mod rollout;
mod slots;
#[cfg(test)]
mod tests;
mod timing;
mod trajectory;
mod validated;

use std::sync::Arc;

pub use anytime::Anytime;
pub use effort::Effort;
pub use prediction::{Prediction, Refinement};
pub use request::Request;
pub use resident::Enqueued;

use self::queue::Queue;
use self::validated::Resolved;
use crate::backend::Backend;
use crate::compile::program::Program;
use crate::compile::{Specification, compile};
pub use crate::domain::DeviceArray;
use crate::domain::{Array, Precision, element_count, extent_of};
use crate::error::{Error, Result, ensure, fail};
use crate::model::Model;
use crate::model::description::Role;
use crate::options::{Device, Opened, Options};

/// Past this many programs, or bytes of their tables, an engine starts afresh, so that ever-changing batch sizes and
/// grids cannot exhaust memory.
const MAX_PROGRAMS: usize = 128;
const MAX_TABLE_BYTES: usize = 128 << 20;
const MIB: f64 = (1 << 20) as f64;

/// A model on a device.
///
/// The first prediction with a given batch size, grid and greatest depth plans it. Later ones replay the plan and
/// allocate only their result. An engine can move between threads, but computes one batch at a time.
pub struct Engine {
    model: Model,
    opened: Opened,
    /// The programs, in the order of the backend's slots.
    programs: Vec<(Specification, Arc<Program>)>,
    /// The slots of the specifications whose own have proved too few.
    enlarged: Vec<(Specification, Vec<usize>)>,
    /// The most that any of them has needed.
    arena_bytes: usize,
    queue: Queue,
    interrupted: fn() -> bool,
    /// An input that the model was not trained for is a warning, and no error.
    regardless: bool,
    /// See [`Options::memory`].
    memory: Option<usize>,
}

impl Engine {
    /// Opens the device.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        Ok(Self { regardless: options.regardless, memory: options.memory, ..Self::on(model, options.open()?) })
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
    ///
    /// A batch that is too large for the device runs a few samples at a time, with the same depths and noise, unless
    /// they share a budget. A field that is too large runs in pieces, if the model is local.
    pub fn predict(&mut self, request: &Request<'_>) -> Result<Prediction> {
        let whole = self.resolve(request).and_then(|resolved| self.predict_resolved(&resolved));
        whole.or_else(|failure| {
            let pieces = self.pieces_instead(request, failure)?;
            let mut field = Array::zeros(self.model.prediction_shape(request.input.shape())?)?;
            Ok(self.predict_in_pieces(request, &pieces, field.values_mut())?.with_field(field))
        })
    }

    /// As [`Self::predict`], with the field written to `output`, which must have as many values. With
    /// [`Request::borrowing`], the CPU then works on the caller's own memory from end to end.
    pub fn predict_into(&mut self, request: &Request<'_>, output: &mut [f32]) -> Result<Refinement> {
        let resolved = self.resolve(request)?;
        let shape = self.model.prediction_shape(request.input.shape())?;
        let count = output.len();
        let fits = element_count(&shape) == Some(count);
        ensure!(fits, Input, "the output has {count} values, but the prediction has the shape {shape:?}");
        let size = self.fitting(&resolved.validated.specification, resolved.is_divisible());
        size.and_then(|size| self.run_in_batches(&resolved, size, output)).or_else(|failure| {
            let pieces = self.pieces_instead(request, failure)?;
            self.predict_in_pieces(request, &pieces, output)
        })
    }

    fn predict_resolved(&mut self, resolved: &Resolved<'_>) -> Result<Prediction> {
        let specification = &resolved.validated.specification;
        let size = self.fitting(specification, resolved.is_divisible())?;
        let (_, program) = self.program(&Specification { samples: size, ..specification.clone() })?;
        let mut field = resolved.validated.blank_field(&program)?;
        Ok(self.run_in_batches(resolved, size, field.values_mut())?.with_field(field))
    }

    fn run(&mut self, resolved: &Resolved<'_>, field: &mut [f32]) -> Result<Refinement> {
        let precision = self.precision();
        let outcome = self.run_until_it_fits(resolved, |backend, slot, program, inputs, demands| {
            resolved.validated.collect_into(field, program, precision, |outputs| {
                let both = outputs.iter_mut().map(|(buffer, words)| (*buffer, &mut **words));
                let mut both =
                    Vec::from_iter(both.chain(demands.iter_mut().map(|(buffer, words)| (*buffer, &mut **words))));
                backend.run(slot, inputs, &mut both)
            })
        });
        let specification = &resolved.validated.specification;
        if matches!(outcome, Err(Error::Memory(_)))
            && resolved.is_divisible()
            && !resolved.is_kept
            && specification.piece.is_none()
        {
            // The batch has fitted the device only in a plan that it overflowed.
            let size = self.fitting(specification, true)?;
            if size < specification.samples {
                return self.run_in_batches(resolved, size, field);
            }
        }
        if let Some(inputs) = resolved.input.on_host().filter(|_| self.model.description.count(Role::Mask) > 0) {
            let owned = specification.piece.map(|piece| piece.owned.take(inputs, extent_of(&specification.grid)));
            self.model.fill_masked(owned.as_deref().unwrap_or(inputs), field, specification.samples);
        }
        outcome
    }

    pub(crate) fn on(model: &Model, opened: Opened) -> Self {
        let programs = Vec::new();
        let queue = Queue::default();
        Self {
            model: model.clone(),
            opened,
            programs,
            enlarged: Vec::new(),
            arena_bytes: 0,
            queue,
            interrupted: || false,
            regardless: false,
            memory: None,
        }
    }

    /// Only the Python extension calls this. A prediction asks `interrupted` now and then, on the calling thread, and
    /// fails once that says so.
    #[doc(hidden)]
    pub fn watch(&mut self, interrupted: fn() -> bool) {
        self.interrupted = interrupted;
        self.backend().watch(interrupted);
    }

    /// How many samples on this grid to predict at a time: enough to fill a device, without needing much memory.
    pub(crate) fn comfortable_batch(grid: &[usize]) -> usize {
        ((1 << 18) / grid.iter().product::<usize>()).max(1)
    }

    pub(crate) fn model(&self) -> &Model {
        &self.model
    }

    /// Returns the grid of the newest program, or the model's own before there is one.
    #[cfg(feature = "reports")]
    pub(crate) fn latest_grid(&self) -> &[usize] {
        self.programs.last().map_or(self.model.grid(), |(specification, _)| &specification.grid)
    }

    pub(crate) fn backend(&mut self) -> &mut dyn Backend {
        &mut *self.opened.backend
    }

    fn program(&mut self, specification: &Specification) -> Result<(usize, Arc<Program>)> {
        let specification = &Specification { slots: self.slots_of(specification).to_vec(), ..specification.clone() };
        if let Some(slot) = self.programs.iter().position(|(known, _)| known == specification) {
            return Ok((slot, self.programs[slot].1.clone()));
        }
        let program = Arc::new(compile(&self.model, specification, self.opened.backend.target())?);
        self.check_room(&program, specification.samples)?;
        let backend = &mut self.opened.backend;
        let tables: usize = self.programs.iter().map(|(_, known)| known.table_bytes(backend.target())).sum();
        if self.programs.len() == MAX_PROGRAMS || tables > MAX_TABLE_BYTES {
            self.programs.clear();
            backend.unload();
        }
        let slot = backend.load(program.clone())?;
        self.arena_bytes = self.arena_bytes.max(program.arena_bytes);
        self.programs.push((specification.clone(), program.clone()));
        Ok((slot, program))
    }

    /// A tenth of the free memory is left for what a plan does not count, such as a kernel's workspace.
    fn check_room(&self, program: &Program, samples: usize) -> Result<()> {
        let arena = if program.arena_bytes > self.arena_bytes { program.arena_bytes } else { 0 };
        let tables = program.table_bytes(self.opened.backend.target());
        if let Some(memory) = self.memory.filter(|&memory| program.arena_bytes + tables > memory) {
            let [needed, allowed] = [program.arena_bytes + tables, memory].map(|bytes| bytes as f64 / MIB);
            fail!(Memory, "a batch of {samples} needs {needed:.2} MiB, and `memory` allows {allowed:.2} MiB");
        }
        if arena + tables == 0 {
            return Ok(());
        }
        let weights = self.model.weights.values().map(|tensor| tensor.values().len() * self.precision().bytes());
        let needed = arena + tables + if self.arena_bytes == 0 { weights.sum() } else { 0 };
        let allowed = self.opened.backend.free_bytes()? / 10 * 9;
        let remedy = if samples > 1 { "use a smaller batch" } else { "use a smaller grid, or free some memory" };
        ensure!(
            needed <= allowed,
            Memory,
            "a batch of {samples} needs {:.2} MiB on {}, which allows {:.2} MiB; {remedy}",
            needed as f64 / MIB,
            self.device(),
            allowed as f64 / MIB
        );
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
