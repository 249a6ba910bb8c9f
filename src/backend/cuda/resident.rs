//! Joins a caller's stream and device memory to the engine's own, by events and by copies within the device.

use cudarc::driver::sys::{CUevent_wait_flags, CUstream};
use cudarc::driver::{CudaEvent, result};

use super::Cuda;
use super::args::{BLOCK_THREADS, FiniteArgs};
use super::gpu::{Allocation, LaunchShape};
use crate::backend::{Backend, Handover, Outputs, Resident};
use crate::compile::program::{BufferId, Part, Program};
use crate::error::Result;

/// The blocks that look for values that are not finite, each with its own verdict.
const MAX_VERDICTS: usize = 512;

pub struct Bridge {
    ready: CudaEvent,
    done: CudaEvent,
    verdicts: Allocation,
}

impl Cuda {
    fn bridge(&mut self) -> Result<&Bridge> {
        if self.bridge.is_none() {
            let (ready, done) = (self.gpu.context.new_event(None)?, self.gpu.context.new_event(None)?);
            let verdicts = Allocation::new(&self.stream, MAX_VERDICTS * size_of::<u32>())?;
            self.bridge = Some(Bridge { ready, done, verdicts });
        }
        Ok(self.bridge.as_ref().expect("it has just been made"))
    }

    /// The address and the bytes of a buffer.
    fn locate(&self, program: &Program, buffer: BufferId) -> (u64, usize) {
        let buffer = &program.buffers[buffer.0];
        (self.arena.address + buffer.offset as u64, buffer.bytes)
    }
}

impl Resident for Cuda {
    unsafe fn enqueue(&mut self, slot: usize, handover: &Handover<'_>) -> Result<()> {
        let _callers = self.gpu.enter()?;
        let program = self.prepare(slot)?;
        let stream = self.stream.clone();
        let (ours, theirs): (CUstream, CUstream) = (stream.cu_stream(), handover.stream.cast());
        // The driver stages these small pageable inputs at once, so the next call need not wait for this one.
        for &(port, words) in &handover.inputs.ports {
            // SAFETY: the words are as many as the port has.
            unsafe { result::memcpy_htod_async(self.locate(&program, port).0, words, ours) }?;
        }
        let ready = &self.bridge()?.ready;
        // SAFETY: the caller vouches for the stream.
        unsafe { result::event::record(ready.cu_event(), theirs) }?;
        stream.wait(ready)?;
        for &(port, source) in handover.resident {
            let (target, bytes) = self.locate(&program, port);
            // SAFETY: the caller vouches for the source.
            unsafe { result::memcpy_dtod_async(target, source, bytes, ours) }?;
        }
        self.launch(slot, Part::Whole)?;
        let (source, bytes) = self.locate(&program, program.ports.prediction.buffer);
        // SAFETY: the caller vouches for the output.
        unsafe { result::memcpy_dtod_async(handover.output, source, bytes, ours) }?;
        let done = &self.bridge()?.done;
        done.record(&stream)?;
        // SAFETY: the caller vouches for the stream.
        Ok(unsafe { result::stream::wait_event(theirs, done.cu_event(), CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT) }?)
    }

    fn finish(&mut self, program: &Program, outputs: &mut Outputs<'_>) -> Result<bool> {
        let _callers = self.gpu.enter()?;
        let (values, bytes) = self.locate(program, program.ports.prediction.buffer);
        let verdicts = self.bridge()?.verdicts.address;
        let count = bytes / size_of::<f32>();
        let blocks = count.div_ceil(BLOCK_THREADS).min(MAX_VERDICTS);
        let shape = LaunchShape { blocks, threads: BLOCK_THREADS, shared_bytes: 0 };
        let scan =
            self.gpu.launch("scan_finite", shape, &FiniteArgs { values, verdicts, count: count as u32, unused: 0 })?;
        // SAFETY: the prediction is in the arena, and each block has a verdict.
        unsafe { scan.enqueue(&self.stream) }?;
        let mut found = vec![0_u32; blocks];
        let ports = outputs.iter_mut().map(|(port, words)| (self.locate(program, *port).0, &mut **words));
        for (address, words) in ports.chain([(verdicts, &mut found[..])]) {
            // SAFETY: the words are as many as the source has, and a copy to pageable memory ends before it returns.
            unsafe { result::memcpy_dtoh_async(words, address, self.stream.cu_stream()) }?;
        }
        self.stream.synchronize()?;
        Ok(found.iter().all(|&verdict| verdict == 0))
    }
}
