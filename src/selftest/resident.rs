//! A prediction between buffers and on a stream that are not the engine's.

use cudarc::driver::{CudaContext, DevicePtr};

use crate::backend::cuda::context::CallersContext;
use crate::error::{Result, ensure};
use crate::{Array, Device, DeviceArray, Engine, Request};

/// On a GPU, it must have the bits of a prediction through the host.
pub fn check(engine: &mut Engine, input: &Array) -> Result<()> {
    let Device::Cuda(ordinal) = engine.device() else { return Ok(()) };
    let expected = engine.predict(&Request::new(input))?;
    let _callers = CallersContext::note()?;
    let stream = CudaContext::new(ordinal)?.new_stream()?;
    let (source, target) =
        (stream.clone_htod(input.values())?, stream.alloc_zeros::<f32>(expected.field.values().len())?);
    let field = DeviceArray::new(source.device_ptr(&stream).0, input.shape());
    let output = DeviceArray::new(target.device_ptr(&stream).0, expected.field.shape());
    // SAFETY: both buffers have these shapes, and are freed on the same stream.
    let enqueued = unsafe { engine.enqueue(&Request::on_device(&field), &output, stream.cu_stream().cast()) }?;
    let same = stream.clone_dtoh(&target)? == expected.field.values() && enqueued.wait()?.steps == expected.steps;
    ensure!(same, Numerical, "a prediction that stays on the device differs from one through the host");
    Ok(())
}
