//! Timing on the device, by events.

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaEvent, CudaStream};

use super::gpu::Gpu;
use crate::error::Result;

pub struct Stopwatch([CudaEvent; 2]);

pub fn timing_event(gpu: &Gpu) -> Result<CudaEvent> {
    Ok(gpu.context.new_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?)
}

impl Stopwatch {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self([timing_event(gpu)?, timing_event(gpu)?]))
    }

    /// The device's time for what `enqueue` puts on the stream, in milliseconds. It waits for that work.
    pub fn time(&self, stream: &CudaStream, enqueue: impl FnOnce() -> Result<()>) -> Result<f64> {
        let [start, end] = &self.0;
        start.record(stream)?;
        enqueue()?;
        end.record(stream)?;
        Ok(start.elapsed_ms(end)?.into())
    }

    /// Times work that follows the same work at once, so that the caches are warm and the host's delay is hidden.
    pub fn time_in_a_row(&self, stream: &CudaStream, enqueue: impl Fn() -> Result<()>) -> Result<f64> {
        enqueue()?;
        self.time(stream, enqueue)
    }
}
