//! A program's launches, and the graphs that replay them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, CudaStream, result};

use super::encode::Encoded;
use super::gpu::Allocation;
use crate::compile::program::{Part, Passes, Program};
use crate::error::{Error, Result};

/// Asking whether any sample still runs stalls the stream, for about as long as a step with none to run takes.
const STEPS_BETWEEN_CHECKS: usize = 4;

/// Fields drop in order, so the graphs go before the memory that they use.
pub struct Replay {
    /// For runs of kernels, each captured when it is first wanted.
    graphs: HashMap<Range<usize>, CudaGraph>,
    program: Arc<Program>,
    pub kernels: Vec<Encoded>,
    /// The address of the number of samples that still run, if they can settle.
    running: Option<u64>,
    _owned: Vec<Allocation>,
}

impl Replay {
    /// # Safety
    /// `addresses` are those of the program's buffers. They, and each address in `kernels`, must lie in `owned` or in
    /// memory that outlives the replay.
    pub unsafe fn new(program: Arc<Program>, kernels: Vec<Encoded>, addresses: &[u64], owned: Vec<Allocation>) -> Self {
        let running = program.schedule.map(|schedule| addresses[schedule.counts.0]);
        Self { graphs: HashMap::new(), program, kernels, running, _owned: owned }
    }

    pub fn capture(&mut self, stream: &Arc<CudaStream>, part: Part) -> Result<()> {
        let Passes { before, repeated, after } = self.program.passes(part);
        for kernels in [before, repeated.kernels, after] {
            if kernels.is_empty() || self.graphs.contains_key(&kernels) {
                continue;
            }
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
            let enqueued = kernels.clone().try_for_each(|index| self.enqueue(stream, index));
            // The type has no empty value. This flag concerns only graphs that allocate, which these do not.
            let graph = stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
            enqueued?;
            self.graphs
                .insert(kernels, graph?.ok_or_else(|| Error::Device("the CUDA driver captured no graph".into()))?);
        }
        Ok(())
    }

    /// Enqueues a part as graphs, or else kernel by kernel. Without a repeated step it is one graph.
    pub fn launch(&mut self, stream: &Arc<CudaStream>, part: Part, as_graph: bool) -> Result<()> {
        if as_graph {
            self.capture(stream, part)?;
        }
        let launch = |kernels: &Range<usize>| match self.graphs.get(kernels).filter(|_| as_graph) {
            Some(graph) => Ok(graph.launch()?),
            None => kernels.clone().try_for_each(|index| self.launch_named(stream, index)),
        };
        let Passes { before, repeated, after } = self.program.passes(part);
        launch(&before)?;
        for step in 0..repeated.times {
            if step > 0 && step.is_multiple_of(STEPS_BETWEEN_CHECKS) && self.has_settled(stream)? {
                break;
            }
            launch(&repeated.kernels)?;
        }
        launch(&after)
    }

    fn has_settled(&self, stream: &CudaStream) -> Result<bool> {
        let (Some(address), mut count) = (self.running, [0_u32]) else { return Ok(false) };
        stream.context().bind_to_thread()?;
        // SAFETY: the caller of `new` vouched for the address, and the copy is waited for while `count` lives.
        unsafe { result::memcpy_dtoh_async(&mut count, address, stream.cu_stream()) }?;
        stream.synchronize()?;
        Ok(count == [0])
    }

    /// Enqueues one kernel of the program inside an NVTX range.
    pub fn launch_named(&self, stream: &CudaStream, index: usize) -> Result<()> {
        let kernel = &self.program.kernels[index];
        // A name comes from the model's file, and a NUL in it would end the C string.
        nvtx::range_push!("{}: {}", kernel.phase, kernel.name.escape_debug());
        let enqueued = self.enqueue(stream, index);
        nvtx::range_pop!();
        enqueued
    }

    fn enqueue(&self, stream: &CudaStream, index: usize) -> Result<()> {
        // SAFETY: the caller of `new` vouched for the addresses.
        self.kernels[index].launches.iter().try_for_each(|launch| unsafe { launch.enqueue(stream) })
    }
}
