//! Predictions between the caller's own device buffers, in order with the caller's stream.

use std::ffi::c_void;
use std::sync::Arc;

use super::validated::ValidatedRequest;
use super::{Engine, Refinement, Request};
use crate::backend::{Handover, Resident};
use crate::compile::program::Program;
use crate::domain::check_shape;
use crate::error::{Result, ensure, fail};

/// Describes f32 values in row-major order in a GPU's memory. It neither owns nor touches them.
#[derive(Clone, Debug)]
pub struct DeviceArray {
    pub(super) address: u64,
    shape: Vec<usize>,
}

impl DeviceArray {
    /// `address` is a `CUdeviceptr`.
    pub fn new(address: u64, shape: impl Into<Vec<usize>>) -> Self {
        Self { address, shape: shape.into() }
    }

    /// Describes a buffer of the `cust` crate, which must have as many values as `shape` describes.
    #[cfg(feature = "cust")]
    pub fn from_cust(buffer: &cust::memory::DeviceSlice<f32>, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let (shape, count) = (shape.into(), buffer.len());
        let fills = crate::domain::element_count(&shape) == Some(count);
        ensure!(fills, Input, "{count} values do not fill the shape {shape:?}");
        Ok(Self::new(buffer.as_device_ptr().as_raw(), shape))
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }
}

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
        self.resident()?;
        let resolved = request.resolve_anywhere(&self.model, self.regardless)?;
        let specification = &resolved.validated.specification;
        let shape = [vec![specification.samples], self.model.frame_shape(&specification.grid)?].concat();
        check_shape("the output", &output.shape, &shape)?;
        let (slot, program) = self.program_without_overflow(specification)?;
        let (inputs, resident) = (resolved.inputs(&program.ports), resolved.resident(&program.ports));
        let given = resident.iter().all(|port| port.1 != 0) && output.address != 0;
        ensure!(given, Input, "an array on the device has a null address");
        let handover = Handover { inputs: &inputs, resident: &resident, output: output.address, stream };
        // SAFETY: the shapes are those of the program's ports, and the caller vouches for the rest.
        unsafe { self.resident()?.enqueue(slot, &handover) }?;
        Ok(Enqueued { engine: self, program, validated: resolved.validated })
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
    /// Waits for the prediction. Only this reports one that is not finite.
    pub fn wait(self) -> Result<Refinement> {
        let (precision, resident) = (self.engine.precision(), self.engine.resident()?);
        self.validated.refinement(&self.program, precision, |outputs| resident.finish(&self.program, outputs))
    }
}

impl std::fmt::Debug for Enqueued<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Enqueued").finish_non_exhaustive()
    }
}
