//! What benchmarks, profiles and the self-test ask of an engine.

use std::sync::Arc;

use super::{Engine, Request};
use crate::backend::{Backend, Conditions, Inputs, Timing};
use crate::compile::compile;
use crate::compile::program::Program;
use crate::error::{Error, Result};

impl Engine {
    /// The program of a request, and its slot in the backend.
    pub(crate) fn planned(&mut self, request: &Request<'_>) -> Result<(usize, Arc<Program>)> {
        let resolved = self.resolve(request)?;
        if self.program(&resolved.validated.specification)?.1.may_overflow() {
            self.run_until_it_fits(&resolved, |backend, slot, _, inputs, demands| backend.run(slot, inputs, demands))?;
        }
        self.program(&resolved.validated.specification)
    }

    /// The program of a request, for counting its work. The batch need not fit the device whole.
    pub(crate) fn counted(&mut self, request: &Request<'_>) -> Result<Arc<Program>> {
        let specification = self.resolve(request)?.validated.specification;
        match self.program(&specification) {
            Err(Error::Memory(_)) => compile(&self.model, &specification, self.opened.backend.target()).map(Arc::new),
            outcome => outcome.map(|(_, program)| program),
        }
    }

    pub(crate) fn time(&mut self, request: &Request<'_>, conditions: Conditions) -> Result<Timing> {
        self.timed(request, |backend, slot, inputs| backend.time(slot, inputs, conditions))
    }

    /// The milliseconds that each kernel of the request's program takes.
    pub(crate) fn time_kernels(&mut self, request: &Request<'_>) -> Result<Vec<f64>> {
        self.timed(request, |backend, slot, inputs| backend.time_kernels(slot, inputs))
    }

    /// A run that overflows its plan does less work than it should, so its time never counts.
    fn timed<T>(
        &mut self,
        request: &Request<'_>,
        time: impl Fn(&mut dyn Backend, usize, &Inputs<'_>) -> Result<T>,
    ) -> Result<T> {
        self.run_until_it_fits(&self.resolve(request)?, |backend, slot, _, inputs, demands| {
            let times = time(backend, slot, inputs)?;
            if demands.is_empty() { Ok(times) } else { backend.read(slot, demands).map(|()| times) }
        })
    }

    /// Plans a request, and lets `drive` run it: it gets the backend, the program's slot, the program and its inputs.
    pub(crate) fn with_inputs<T>(
        &mut self,
        request: &Request<'_>,
        drive: impl FnOnce(&mut dyn Backend, usize, &Arc<Program>, &Inputs<'_>) -> Result<T>,
    ) -> Result<T> {
        let resolved = self.resolve(request)?;
        let (slot, program) = self.planned(request)?;
        drive(self.backend(), slot, &program, &resolved.inputs(&program.ports))
    }
}
