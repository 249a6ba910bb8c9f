//! Moves a program's inputs and outputs between the host and the arena.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream, PinnedHostSlice, result, sys};

use super::gpu::{Allocation, Gpu};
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

/// Makes the last prediction the input's newest frame, if that is asked for. Each copy moves one frame of every sample.
pub fn feed_back(stream: &Arc<CudaStream>, program: &Program, inputs: &Inputs<'_>, arena: &Allocation) -> Result<()> {
    let Some(layout) = inputs.feeds_back else { return Ok(()) };
    let [input, prediction] = [program.ports.input, program.ports.prediction.buffer].map(|id| program.buffers[id.0]);
    let frame_bytes = prediction.bytes / program.samples();
    let input_frame = |index: usize| Rows {
        address: arena.address + (input.offset + index * frame_bytes) as u64,
        pitch: input.bytes / program.samples(),
    };
    let predicted = Rows { address: arena.address + prediction.offset as u64, pitch: frame_bytes };
    for (index, source) in (1..layout.history).map(input_frame).chain([predicted]).enumerate() {
        // SAFETY: both lie in the arena, which outlives the stream's work, and no two frames overlap.
        unsafe { copy_rows(stream, source, input_frame(index), frame_bytes, program.samples()) }?;
    }
    Ok(())
}

/// Runs of bytes on the device, `pitch` bytes apart.
#[derive(Clone, Copy)]
struct Rows {
    address: u64,
    pitch: usize,
}

/// # Safety
/// Both must hold `count` rows of `bytes` until the stream has copied them, and they must not overlap.
unsafe fn copy_rows(stream: &CudaStream, source: Rows, target: Rows, bytes: usize, count: usize) -> Result<()> {
    // The driver refuses a pitch of 2 GiB or more. Rows that far apart are few, so they go one by one.
    if source.pitch.max(target.pitch) > i32::MAX as usize {
        for row in 0..count {
            let [from, to] = [source, target].map(|rows| rows.address + (row * rows.pitch) as u64);
            // SAFETY: the caller vouches for the row.
            unsafe { result::memcpy_dtod_async(to, from, bytes, stream.cu_stream()) }?;
        }
        return Ok(());
    }
    let copy = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        srcHost: std::ptr::null(),
        srcDevice: source.address,
        srcArray: std::ptr::null_mut(),
        srcPitch: source.pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: std::ptr::null_mut(),
        dstDevice: target.address,
        dstArray: std::ptr::null_mut(),
        dstPitch: target.pitch,
        WidthInBytes: bytes,
        Height: count,
    };
    // SAFETY: the caller vouches for the rows.
    Ok(unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream.cu_stream()) }.result()?)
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
        let (stream, bytes) = (gpu.context.new_stream()?, span(program, Role::Output).end);
        let (arrived, computed) = (gpu.context.new_event(None)?, gpu.context.new_event(None)?);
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

        feed_back(compute, program, inputs, arena)?;
        let (inputs, outputs) = (written(program, inputs), span(program, Role::Output));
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
