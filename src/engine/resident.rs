//! Predictions between the caller's own device buffers, in order with the caller's stream.

use std::ffi::c_void;
use std::sync::Arc;

use super::validated::ValidatedRequest;
use super::{DeviceArray, Engine, Refinement, Request, prediction};
use crate::backend::{Handover, Resident};
use crate::compile::program::Program;
use crate::domain::check_shape;
use crate::error::{Error, Result, ensure, fail};

/// A prediction that [`Engine::enqueue`] has started. Dropping this does not wait for it, and does not stop it.
pub struct Enqueued<'a> {
    engine: &'a mut Engine,
    program: Arc<Program>,
    validated: ValidatedRequest,
}

impl Engine {
    /// Starts a prediction into `output` on a GPU, and returns without waiting. No field passes through the host.
    ///
    /// The prediction begins after the work that is on `stream` now, and work that is put there later begins after it.
    /// `stream` is a `CUstream`, or null for the default stream. [`crate::Model::prediction_shape`] gives the shape of
    /// `output`, which may be the input's own memory. The batch must fit on the device whole, and under a
    /// threshold or with exact stages, so must a slot for each of its patches.
    ///
    /// # Safety
    /// The stream and each [`DeviceArray`] must belong to the primary context of the engine's GPU, as those of cudarc,
    /// cust and the CUDA runtime do. Each array must be as large as its shape, and must not be freed or used on another
    /// stream until `stream` has passed the prediction.
    pub unsafe fn enqueue(
        &mut self,
        request: &Request<'_>,
        output: &DeviceArray,
        stream: *mut c_void,
    ) -> Result<Enqueued<'_>> {
        self.check_detached(false)?;
        let resolved = request.resolve_anywhere(&self.model, self.regardless)?;
        let specification = &resolved.validated.specification;
        let mut shape = [vec![specification.samples], self.model.frame_shape(&specification.grid)?].concat();
        if let Some(piece) = &specification.piece {
            shape.splice(2.., piece.owned.extent[3 - specification.grid.len()..].iter().copied());
        }
        check_shape("the output", output.shape(), &shape)?;
        let (slot, program) = self.program_without_overflow(specification)?;
        let inputs = resolved.inputs(&program.ports);
        let resident = resolved.resident(&program.ports);
        let given = resident.iter().all(|(_, array)| array.address != 0) && output.address != 0;
        ensure!(given, Input, "an array on the device has a null address");
        let handover = Handover { inputs: &inputs, resident: &resident, output, stream };
        // SAFETY: the shapes are those of the program's ports, and the caller vouches for the rest.
        unsafe { self.resident()?.enqueue(slot, &handover) }?;
        Ok(Enqueued { engine: self, program, validated: resolved.validated })
    }

    /// Waits for every prediction that was [detached](Enqueued::detach), and reports one that was not finite.
    pub fn synchronize(&mut self) -> Result<()> {
        if self.opened.backend.resident().is_some() { self.check_detached(true) } else { Ok(()) }
    }

    fn check_detached(&mut self, waits: bool) -> Result<()> {
        let is_finite = self.resident()?.were_finite(waits)?;
        prediction::check(is_finite, &[], self.precision())
            .map_err(|cause| Error::Numerical(format!("in an earlier call, {cause}")))
    }

    pub(crate) fn resident(&mut self) -> Result<&mut dyn Resident> {
        let device = self.device();
        match self.opened.backend.resident() {
            Some(resident) => Ok(resident),
            None => fail!(Input, "the arrays are on a GPU, but this engine runs on {device}; open it on that GPU"),
        }
    }
}

impl Enqueued<'_> {
    /// Goes on without waiting, and returns the request's warnings. The GPU still looks at the prediction. One that is
    /// not finite is the error of the first [`Engine::enqueue`] after the GPU has done so, or of
    /// [`Engine::synchronize`].
    pub fn detach(self) -> Result<Vec<String>> {
        self.engine.resident()?.look_later(&self.program)?;
        Ok(self.validated.warnings)
    }

    /// Waits for the prediction, and reports one that is not finite.
    pub fn wait(self) -> Result<Refinement> {
        let precision = self.engine.precision();
        let resident = self.engine.resident()?;
        self.validated.refinement(&self.program, precision, |outputs| resident.finish(&self.program, outputs))
    }
}

impl std::fmt::Debug for Enqueued<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Enqueued").finish_non_exhaustive()
    }
}
