//! What benchmarks and profiles ask of an engine.

use std::sync::Arc;

use super::{Engine, Request};
use crate::backend::{Conditions, Timing};
use crate::compile::compile;
use crate::compile::program::Program;
use crate::error::{Error, Result};

impl Engine {
    /// The program of a request, and its slot in the backend.
    pub(crate) fn planned(&mut self, request: &Request<'_>) -> Result<(usize, Arc<Program>)> {
        self.program(&request.resolve(&self.model)?.order.specification)
    }

    /// The program of a request, for counting its work. The batch need not fit the device whole.
    pub(crate) fn counted(&mut self, request: &Request<'_>) -> Result<Arc<Program>> {
        let specification = request.resolve(&self.model)?.order.specification;
        match self.program(&specification) {
            Err(Error::Memory(_)) => compile(&self.model, &specification, self.opened.backend.target()).map(Arc::new),
            outcome => outcome.map(|(_, program)| program),
        }
    }

    pub(crate) fn time(&mut self, request: &Request<'_>, conditions: Conditions) -> Result<Timing> {
        let resolved = request.resolve(&self.model)?;
        let (slot, program) = self.program(&resolved.order.specification)?;
        self.opened.backend.time(slot, &resolved.inputs(&program.ports), conditions)
    }

    /// In milliseconds, for each kernel of the request's program.
    pub(crate) fn time_kernels(&mut self, request: &Request<'_>) -> Result<Vec<f64>> {
        let resolved = request.resolve(&self.model)?;
        let (slot, program) = self.program(&resolved.order.specification)?;
        self.opened.backend.time_kernels(slot, &resolved.inputs(&program.ports))
    }
}
