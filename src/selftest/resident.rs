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
    let source = stream.clone_htod(input.values())?;
    let target = stream.alloc_zeros::<f32>(expected.field.values().len())?;
    let field = DeviceArray::new(source.device_ptr(&stream).0, input.shape());
    let output = DeviceArray::new(target.device_ptr(&stream).0, expected.field.shape());
    // SAFETY: both buffers have these shapes, and are freed on the same stream.
    let enqueued = unsafe { engine.enqueue(&Request::on_device(&field), &output, stream.cu_stream().cast()) }?;
    let same = stream.clone_dtoh(&target)? == expected.field.values() && enqueued.wait()?.steps == expected.steps;
    ensure!(same, Numerical, "a prediction that stays on the device differs from one through the host");

    let (planes, strides) = channels_last(input);
    let (wanted, output_strides) = channels_last(&expected.field);
    let source = stream.clone_htod(&planes)?;
    let field = DeviceArray::new(source.device_ptr(&stream).0, input.shape()).strided(strides)?;
    // SAFETY: as above.
    unsafe {
        engine.enqueue(&Request::on_device(&field), &output.strided(output_strides)?, stream.cu_stream().cast())
    }?
    .detach()?;
    engine.synchronize()?;
    ensure!(stream.clone_dtoh(&target)? == wanted, Numerical, "a prediction differs between arrays in another order");
    Ok(())
}

/// The values of `[sample, channel, *space]` with the channels last, and their strides.
fn channels_last(field: &Array) -> (Vec<f32>, Vec<usize>) {
    let shape = field.shape();
    let channels = shape[1];
    let cells: usize = shape[2..].iter().product();
    let moved = field.rows().flat_map(|row| (0..row.len()).map(move |at| row[at % channels * cells + at / channels]));
    let space = (2..shape.len()).map(|axis| channels * shape[axis + 1..].iter().product::<usize>());
    (moved.collect(), [channels * cells, 1].into_iter().chain(space).collect())
}
