//! Moves a program's inputs and outputs between the host and the arena.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream, PinnedHostSlice};

use super::args::{BLOCK_THREADS, FeedbackArgs};
use super::gpu::{Allocation, Gpu, LaunchShape};
use crate::backend::{Inputs, Outputs};
use crate::compile::program::{Buffer, Program, Role};
use crate::error::Result;

/// The bytes of the arena that the buffers of one role cover.
pub fn span(program: &Program, role: Role) -> Range<usize> {
    covered(program.buffers.iter().filter(|buffer| buffer.role == role))
}

fn covered<'a>(buffers: impl Iterator<Item = &'a Buffer> + Clone) -> Range<usize> {
    let start = buffers.clone().map(|buffer| buffer.offset).min().unwrap_or(0);
    start..buffers.map(|buffer| buffer.offset + buffer.bytes).max().unwrap_or(start)
}

fn written(program: &Program, inputs: &Inputs<'_>) -> Range<usize> {
    covered(inputs.ports.iter().map(|port| &program.buffers[port.0.0]))
}

/// Makes the last prediction the input's newest frame, if that is asked for. A kernel does it, since the driver may
/// refuse a strided copy whose pitch it did not choose.
pub fn feed_back(
    gpu: &Gpu,
    stream: &CudaStream,
    program: &Program,
    inputs: &Inputs<'_>,
    arena: &Allocation,
) -> Result<()> {
    let Some(layout) = inputs.feeds_back else { return Ok(()) };
    let input = program.buffers[program.ports.input.0];
    let prediction = program.buffers[program.ports.prediction.buffer.0];
    let samples = program.samples();
    let args = FeedbackArgs {
        input: arena.address + input.offset as u64,
        prediction: arena.address + prediction.offset as u64,
        samples: samples as u32,
        history: layout.history as u32,
        frame_values: (prediction.length / samples) as u32,
        input_values: (input.length / samples) as u32,
    };
    let blocks = prediction.length.div_ceil(BLOCK_THREADS).min(gpu.resident_blocks("feed_back", BLOCK_THREADS, 0)?);
    let launch = gpu.launch("feed_back", LaunchShape { blocks, threads: BLOCK_THREADS, shared_bytes: 0 }, &args)?;
    // SAFETY: both buffers lie in the arena, which outlives the stream's work.
    unsafe { launch.enqueue(stream) }
}

/// Page-locked memory that mirrors the start of the arena, where the ports are. A copy that is in flight must have
/// finished before it is used again.
pub struct Staging(PinnedHostSlice<u8>);

impl Staging {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        // cudarc's default is write-combined, which is slow to read.
        // SAFETY: the memory is zeroed before anything reads it.
        let mut memory = unsafe { gpu.context.alloc_pinned_with_flags::<u8>(bytes, 0) }?;
        // SAFETY: the allocation has this many bytes.
        unsafe { memory.as_mut_ptr()?.write_bytes(0, bytes) };
        Ok(Self(memory))
    }

    pub fn holds(&self, program: &Program) -> bool {
        span(program, Role::Output).end <= self.0.len()
    }

    pub fn fill(&mut self, program: &Program, inputs: &Inputs<'_>) -> Result<()> {
        let bytes = self.0.as_mut_slice()?;
        for &(buffer, words) in &inputs.ports {
            let buffer = &program.buffers[buffer.0];
            bytes[buffer.offset..][..buffer.bytes].copy_from_slice(bytemuck::cast_slice(words));
        }
        Ok(())
    }

    pub fn upload(
        &self,
        stream: &Arc<CudaStream>,
        (program, inputs): (&Program, &Inputs<'_>),
        target: &mut Allocation,
    ) -> Result<()> {
        let bytes = written(program, inputs);
        Ok(stream.memcpy_htod(&self.0.as_slice()?[bytes.clone()], &mut target.bytes.slice_mut(bytes))?)
    }

    pub fn download(&mut self, stream: &Arc<CudaStream>, program: &Program, source: &Allocation) -> Result<()> {
        let outputs = span(program, Role::Output);
        Ok(stream.memcpy_dtoh(&source.bytes.slice(outputs.clone()), &mut self.0.as_mut_slice()?[outputs])?)
    }

    pub fn empty(&self, program: &Program, outputs: &mut Outputs<'_>) -> Result<()> {
        let bytes = self.0.as_slice()?;
        for (buffer, words) in outputs {
            let buffer = &program.buffers[buffer.0];
            bytemuck::cast_slice_mut(words).copy_from_slice(&bytes[buffer.offset..][..buffer.bytes]);
        }
        Ok(())
    }
}

/// A stream of its own for one prediction's copies, with a mirror of the ports at each end. The compute stream
/// then waits only for copies within the device.
pub struct TransferSlot {
    pub staging: Staging,
    mirror: Allocation,
    stream: Arc<CudaStream>,
    arrived: CudaEvent,
    computed: CudaEvent,
}

impl TransferSlot {
    pub fn new(gpu: &Gpu, program: &Program) -> Result<Self> {
        let stream = gpu.context.new_stream()?;
        let bytes = span(program, Role::Output).end;
        let arrived = gpu.context.new_event(None)?;
        let computed = gpu.context.new_event(None)?;
        Ok(Self {
            staging: Staging::new(gpu, bytes)?,
            mirror: Allocation::new(&stream, bytes)?,
            stream,
            arrived,
            computed,
        })
    }

    /// Copies the inputs into the arena, lets `launch` enqueue the program on `compute`, and starts the copy back.
    pub fn send(
        &mut self,
        (compute, arena): (&Arc<CudaStream>, &mut Allocation),
        program: &Program,
        inputs: &Inputs<'_>,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.stream.synchronize()?;
        self.staging.fill(program, inputs)?;
        self.staging.upload(&self.stream, (program, inputs), &mut self.mirror)?;
        self.arrived.record(&self.stream)?;

        let inputs = written(program, inputs);
        let outputs = span(program, Role::Output);
        compute.wait(&self.arrived)?;
        compute.memcpy_dtod(&self.mirror.bytes.slice(inputs.clone()), &mut arena.bytes.slice_mut(inputs))?;
        launch()?;
        compute.memcpy_dtod(&arena.bytes.slice(outputs.clone()), &mut self.mirror.bytes.slice_mut(outputs))?;
        self.computed.record(compute)?;

        self.stream.wait(&self.computed)?;
        self.staging.download(&self.stream, program, &self.mirror)
    }

    pub fn receive(&self, program: &Program, outputs: &mut Outputs<'_>) -> Result<()> {
        self.stream.synchronize()?;
        self.staging.empty(program, outputs)
    }
}

impl Drop for TransferSlot {
    /// A copy that nobody waited for must not outlive its memory.
    fn drop(&mut self) {
        self.stream.context().record_err(self.stream.synchronize());
    }
}
