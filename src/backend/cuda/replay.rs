//! A program's launches, and the graphs that replay them.

use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, CudaStream};

use super::encode::Encoded;
use super::gpu::Allocation;
use crate::compile::program::Program;
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub enum Part {
    Whole,
    Refinement,
}

/// Fields drop in order, so the graphs go before the memory that they use.
pub struct Replay {
    /// For each [`Part`], captured when it is first wanted.
    graphs: [Option<CudaGraph>; 2],
    program: Arc<Program>,
    pub kernels: Vec<Encoded>,
    _owned: Vec<Allocation>,
}

impl Replay {
    /// # Safety
    /// Each address in `kernels` must lie in `owned`, or in memory that outlives the replay.
    pub unsafe fn new(program: Arc<Program>, kernels: Vec<Encoded>, owned: Vec<Allocation>) -> Self {
        Self { graphs: [None, None], program, kernels, _owned: owned }
    }

    fn first_kernel(&self, part: Part) -> usize {
        match part {
            Part::Whole => 0,
            Part::Refinement => self.program.refinement_start,
        }
    }

    pub fn capture(&mut self, stream: &Arc<CudaStream>, part: Part) -> Result<()> {
        if self.graphs[part as usize].is_some() || self.first_kernel(part) == self.kernels.len() {
            return Ok(());
        }
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let enqueued = (self.first_kernel(part)..self.kernels.len()).try_for_each(|index| self.enqueue(stream, index));
        // The type has no empty value. This flag concerns only graphs that allocate, which these do not.
        let graph = stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        enqueued?;
        self.graphs[part as usize] =
            Some(graph?.ok_or_else(|| Error::Device("the CUDA driver captured no graph".into()))?);
        Ok(())
    }

    /// Enqueues a part as one graph, or else kernel by kernel.
    pub fn launch(&mut self, stream: &Arc<CudaStream>, part: Part, as_graph: bool) -> Result<()> {
        if !as_graph {
            return (self.first_kernel(part)..self.kernels.len())
                .try_for_each(|index| self.launch_named(stream, index));
        }
        self.capture(stream, part)?;
        Ok(self.graphs[part as usize].iter().try_for_each(CudaGraph::launch)?)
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
