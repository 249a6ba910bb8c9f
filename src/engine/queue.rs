//! A stream of predictions, whose copies overlap with compute.

use std::collections::VecDeque;
use std::sync::Arc;

use super::validated::ValidatedRequest;
use super::{Engine, Prediction, Request};
use crate::backend::TRANSFER_SLOTS;
use crate::compile::program::Program;
use crate::error::Result;

/// Both lists are oldest first, and all that is finished is older than any in flight.
#[derive(Default)]
pub(super) struct Queue {
    finished: VecDeque<Result<Prediction>>,
    in_flight: VecDeque<InFlight>,
}

struct InFlight {
    transfer: usize,
    validated: ValidatedRequest,
    program: Arc<Program>,
}

impl Engine {
    /// Starts a prediction, which [`Self::receive`] later returns. The request's arrays are free again at once.
    ///
    /// Submit the next batch before receiving this one, and a GPU copies one while it computes the other. A CPU
    /// finishes the prediction here, and so does a GPU under a threshold or with exact stages. A request that gives an
    /// error here is not queued.
    pub fn submit(&mut self, request: &Request<'_>) -> Result<()> {
        let resolved = self.resolve(request)?;
        let size = self.fitting(&resolved.validated.specification, resolved.is_divisible())?;
        // Only a run that is waited for can be made again.
        if size < resolved.validated.specification.samples
            || self.program(&resolved.validated.specification)?.1.may_overflow()
        {
            (0..TRANSFER_SLOTS).for_each(|_| self.complete());
            let prediction = self.predict_resolved(&resolved);
            self.queue.finished.push_back(prediction);
            return Ok(());
        }
        let (slot, program) = self.program(&resolved.validated.specification)?;
        if self.queue.in_flight.len() == TRANSFER_SLOTS {
            self.complete();
        }
        let inputs = resolved.inputs(&program.ports);
        let precision = self.precision();
        let backend = &mut self.opened.backend;
        let Some(transfer_slots) = backend.transfer_slots() else {
            let prediction =
                resolved.validated.collect(&program, precision, |outputs| backend.run(slot, &inputs, outputs));
            self.queue.finished.push_back(prediction);
            return Ok(());
        };
        let transfer = self.queue.in_flight.back().map_or(0, |last| (last.transfer + 1) % TRANSFER_SLOTS);
        transfer_slots.send(transfer, slot, &inputs)?;
        self.queue.in_flight.push_back(InFlight { transfer, validated: resolved.validated, program });
        Ok(())
    }

    /// Waits for the oldest submitted prediction, if any is left. It has the bits that [`Self::predict`] would give.
    pub fn receive(&mut self) -> Option<Result<Prediction>> {
        if self.queue.finished.is_empty() {
            self.complete();
        }
        self.queue.finished.pop_front()
    }

    /// Finishes the oldest prediction in flight.
    fn complete(&mut self) {
        let precision = self.precision();
        if let (Some(InFlight { transfer, validated, program }), Some(transfer_slots)) =
            (self.queue.in_flight.pop_front(), self.opened.backend.transfer_slots())
        {
            let prediction =
                validated.collect(&program, precision, |outputs| transfer_slots.receive(transfer, &program, outputs));
            self.queue.finished.push_back(prediction);
        }
    }
}
