//! A stream of predictions, whose copies overlap with compute.

use std::collections::VecDeque;
use std::sync::Arc;

use super::order::Order;
use super::{Engine, Prediction, Request};
use crate::backend::LANES;
use crate::compile::program::Program;
use crate::error::Result;

/// Both lists are oldest first, and all that is finished is older than any in flight.
#[derive(Default)]
pub(super) struct Queue {
    finished: VecDeque<Result<Prediction>>,
    in_flight: VecDeque<InFlight>,
}

struct InFlight {
    lane: usize,
    order: Order,
    program: Arc<Program>,
}

impl Engine {
    /// Starts a prediction, which [`Self::receive`] later returns. The request's arrays are free again at once.
    ///
    /// Submit the next batch before receiving this one, and a GPU copies one while it computes the other. A CPU
    /// finishes the prediction here. A request that gives an error here is not queued.
    pub fn submit(&mut self, request: &Request<'_>) -> Result<()> {
        let resolved = request.resolve(&self.model)?;
        let size = self.fitting(&resolved.order.specification, resolved.is_divisible())?;
        if size < resolved.order.specification.samples {
            (0..LANES).for_each(|_| self.land());
            let prediction = self.predict_in_pieces(&resolved, size);
            self.queue.finished.push_back(prediction);
            return Ok(());
        }
        let (slot, program) = self.program(&resolved.order.specification)?;
        if self.queue.in_flight.len() == LANES {
            self.land();
        }
        let (inputs, precision) = (resolved.inputs(&program.ports), self.precision());
        let backend = &mut self.opened.backend;
        let Some(lanes) = backend.lanes() else {
            let prediction = resolved.order.collect(&program, precision, |outputs| backend.run(slot, &inputs, outputs));
            self.queue.finished.push_back(prediction);
            return Ok(());
        };
        let lane = self.queue.in_flight.back().map_or(0, |last| (last.lane + 1) % LANES);
        lanes.send(lane, slot, &inputs)?;
        self.queue.in_flight.push_back(InFlight { lane, order: resolved.order, program });
        Ok(())
    }

    /// Waits for the oldest submitted prediction, if any is left. It has the bits that [`Self::predict`] would give.
    pub fn receive(&mut self) -> Option<Result<Prediction>> {
        if self.queue.finished.is_empty() {
            self.land();
        }
        self.queue.finished.pop_front()
    }

    /// Finishes the oldest prediction in flight.
    fn land(&mut self) {
        let precision = self.precision();
        if let (Some(InFlight { lane, order, program }), Some(lanes)) =
            (self.queue.in_flight.pop_front(), self.opened.backend.lanes())
        {
            let prediction = order.collect(&program, precision, |outputs| lanes.receive(lane, &program, outputs));
            self.queue.finished.push_back(prediction);
        }
    }
}
