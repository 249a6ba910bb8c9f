//! The CUDA backend. A prediction is one copy in, one graph launch, and one copy out.

mod args;
mod conv;
mod encode;
pub mod gpu;
mod peak;

use std::ops::Range;
use std::sync::Arc;

pub use conv::BlockShape;
use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaEvent, CudaGraph, CudaStream, PinnedHostSlice};

use self::encode::{Constants, Encoder};
use self::gpu::{Allocation, Gpu, Launch};
use super::{Backend, Inputs, Timing, Transfers};
use crate::compile::Target;
use crate::compile::program::{Program, Role};
use crate::error::{Error, Result};
use crate::options::Precision;

/// Departures from normal running, by which the self-test reaches every path.
#[derive(Clone, Copy, Debug, Default)]
pub struct Variant {
    pub block_shape: Option<BlockShape>,
    /// Each internal buffer is its own allocation, so that a memory checker sees an overrun between two.
    pub separate_buffers: bool,
}

/// Owns the graphs and all memory that they use. Fields drop in order, so the graphs go first.
pub struct Cuda {
    programs: Vec<Loaded>,
    arena: Allocation,
    constants: Constants,
    /// Mirrors the start of the arena, where the inputs and outputs are.
    staging: PinnedHostSlice<u8>,
    stopwatch: Stopwatch,
    stream: Arc<CudaStream>,
    gpu: Arc<Gpu>,
    precision: Precision,
    variant: Variant,
}

// SAFETY: only `CudaGraph` is not `Send`. The driver lets any thread use a graph as long as no two do so at once,
// and every use here is through `&mut self`.
unsafe impl Send for Cuda {}

struct Loaded {
    program: Arc<Program>,
    /// Made on the first run, and again after the arena has moved.
    captured: Option<Captured>,
}

struct Captured {
    whole: CudaGraph,
    /// The refinement alone, captured when it is first timed.
    refinement: Option<CudaGraph>,
    refinement_launches: Vec<Launch>,
    _separate_buffers: Vec<Allocation>,
}

impl Cuda {
    pub fn new(gpu: Arc<Gpu>, precision: Precision, variant: Variant) -> Result<Self> {
        let stream = gpu.context.new_stream()?;
        let (arena, staging, stopwatch) = (Allocation::new(&stream, 0)?, pinned(&gpu, 1)?, Stopwatch::new(&gpu)?);
        Ok(Self {
            programs: Vec::new(),
            arena,
            constants: Constants::default(),
            staging,
            stopwatch,
            stream,
            gpu,
            precision,
            variant,
        })
    }

    fn capture(&mut self, program: &Program) -> Result<Captured> {
        let (mut addresses, mut separate_buffers) = (Vec::new(), Vec::new());
        for buffer in &program.buffers {
            let mut address = self.arena.address + buffer.offset as u64;
            if self.variant.separate_buffers && buffer.role == Role::Internal {
                let own = Allocation::new(&self.stream, buffer.bytes)?;
                address = own.address;
                separate_buffers.push(own);
            }
            addresses.push(address);
        }
        let mut encoder = Encoder {
            gpu: &self.gpu,
            stream: &self.stream,
            precision: self.precision,
            forced_shape: self.variant.block_shape,
            program,
            addresses: &addresses,
            constants: &mut self.constants,
            launches: Vec::new(),
        };
        let (base, refinement) = program.stages();
        base.iter().try_for_each(|kernel| encoder.encode(&kernel.work).map_err(|e| e.within(&kernel.name)))?;
        let base_launches = encoder.launches.len();
        refinement.iter().try_for_each(|kernel| encoder.encode(&kernel.work).map_err(|e| e.within(&kernel.name)))?;
        let mut launches = encoder.launches;
        let whole = record(&self.stream, &launches)?;
        let refinement_launches = launches.split_off(base_launches);
        Ok(Captured { whole, refinement: None, refinement_launches, _separate_buffers: separate_buffers })
    }

    /// Captures the program if need be, and sends its inputs.
    fn prepare(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<Arc<Program>> {
        let program = self.programs[slot].program.clone();
        if self.programs[slot].captured.is_none() {
            self.programs[slot].captured = Some(self.capture(&program)?);
        }
        let staging = self.staging.as_mut_slice()?;
        for &(buffer, words) in inputs {
            let buffer = &program.buffers[buffer.0];
            staging[buffer.offset..][..buffer.bytes].copy_from_slice(bytemuck::cast_slice(words));
        }
        // The staging buffer is not touched again until the stream has been synchronised.
        self.stream.memcpy_htod(&staging[span(&program, Role::Input)], &mut self.arena.bytes)?;
        Ok(program)
    }
}

impl Backend for Cuda {
    fn describe(&self) -> String {
        self.gpu.name.clone()
    }

    fn target(&self) -> Target {
        Target { activation_bytes: self.precision.bytes(), channel_multiple: args::VECTOR, fuses: true }
    }

    fn load(&mut self, program: Arc<Program>) -> Result<usize> {
        if program.arena_bytes > self.arena.bytes.len() {
            let too_large =
                |error| Error::Device(format!("{error} (this one needs {} MiB)", program.arena_bytes >> 20));
            let larger = Allocation::new(&self.stream, program.arena_bytes).map_err(too_large)?;
            self.programs.iter_mut().for_each(|loaded| loaded.captured = None);
            self.arena = larger;
        }
        let ports = span(&program, Role::Output).end;
        if ports > self.staging.len() {
            self.staging = pinned(&self.gpu, ports)?;
        }
        self.programs.push(Loaded { program, captured: None });
        Ok(self.programs.len() - 1)
    }

    fn unload(&mut self) {
        self.programs.clear();
    }

    fn run(&mut self, slot: usize, transfers: &mut Transfers<'_>) -> Result<()> {
        let program = self.prepare(slot, transfers.inputs)?;
        let (outputs, staging) = (span(&program, Role::Output), self.staging.as_mut_slice()?);
        self.programs[slot].captured.as_ref().expect("the program is prepared").whole.launch()?;
        self.stream.memcpy_dtoh(&self.arena.bytes.slice(outputs.clone()), &mut staging[outputs])?;
        self.stream.synchronize()?;
        for (buffer, words) in &mut transfers.outputs {
            let buffer = &program.buffers[buffer.0];
            bytemuck::cast_slice_mut(words).copy_from_slice(&staging[buffer.offset..][..buffer.bytes]);
        }
        Ok(())
    }

    fn time(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<Timing> {
        self.prepare(slot, inputs)?;
        let captured = self.programs[slot].captured.as_mut().expect("the program is prepared");
        if captured.refinement.is_none() && !captured.refinement_launches.is_empty() {
            captured.refinement = Some(record(&self.stream, &captured.refinement_launches)?);
        }
        let time = |graph: &CudaGraph| self.stopwatch.time(&self.stream, || Ok(graph.launch()?));
        let total_ms = time(&captured.whole)?;
        Ok(Timing { total_ms, refine_ms: captured.refinement.as_ref().map_or(Ok(0.0), time)? })
    }

    fn peak_flops(&mut self) -> Result<Option<f64>> {
        peak::measure(&self.gpu, &self.stream, &self.stopwatch, self.precision).map(Some)
    }
}

/// The bytes of the arena that the buffers of one role cover.
fn span(program: &Program, role: Role) -> Range<usize> {
    let buffers = || program.buffers.iter().filter(|buffer| buffer.role == role);
    let start = buffers().map(|buffer| buffer.offset).min().unwrap_or(0);
    start..buffers().map(|buffer| buffer.offset + buffer.bytes).max().unwrap_or(start)
}

/// Page-locked memory that, unlike cudarc's default, is not write-combined and so is fast to read.
fn pinned(gpu: &Gpu, bytes: usize) -> Result<PinnedHostSlice<u8>> {
    // SAFETY: the memory is zeroed before anything reads it.
    let mut memory = unsafe { gpu.context.alloc_pinned_with_flags::<u8>(bytes, 0) }?;
    // SAFETY: the allocation has this many bytes.
    unsafe { memory.as_mut_ptr()?.write_bytes(0, bytes) };
    Ok(memory)
}

/// Captures launches as a graph.
fn record(stream: &Arc<CudaStream>, launches: &[Launch]) -> Result<CudaGraph> {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    // SAFETY: the encoder took every address from memory that `Cuda` keeps for as long as the graph.
    let enqueued = launches.iter().try_for_each(|launch| unsafe { launch.enqueue(stream) });
    // The type has no empty value. This flag concerns only graphs that allocate, which these do not.
    let graph = stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    enqueued?;
    graph?.ok_or_else(|| Error::Device("the CUDA driver captured no graph".into()))
}

struct Stopwatch([CudaEvent; 2]);

impl Stopwatch {
    fn new(gpu: &Gpu) -> Result<Self> {
        let event = || gpu.context.new_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        Ok(Self([event()?, event()?]))
    }

    /// The device's time for what `enqueue` puts on the stream, in milliseconds. It waits for that work.
    fn time(&self, stream: &CudaStream, enqueue: impl FnOnce() -> Result<()>) -> Result<f64> {
        let [start, end] = &self.0;
        start.record(stream)?;
        enqueue()?;
        end.record(stream)?;
        Ok(start.elapsed_ms(end)?.into())
    }
}
