//! A program's launches, and the graphs that replay them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaStream, result};

use super::encode::Encoded;
use super::gpu::{Allocation, LaunchShape};
use super::graph::Graph;
use crate::compile::program::{BufferId, Part, Passes, Program};
use crate::error::{Error, Result};

/// Asking whether any sample still runs stalls the stream, for about as long as a step with none to run takes.
const STEPS_BETWEEN_CHECKS: usize = 4;

/// How a program's kernels reach the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Submission {
    #[default]
    Graph,
    /// One by one, each in an NVTX range.
    Kernels,
    /// The same, with a wait after each launch, so that a fault names its kernel.
    Synchronous,
}

/// Fields drop in order, so the graphs go before the memory that they use.
pub struct Replay {
    /// A graph for each run of kernels that has been launched as one.
    graphs: HashMap<Range<usize>, Graph>,
    program: Arc<Program>,
    pub kernels: Vec<Encoded>,
    /// The name of each kernel's NVTX range.
    ranges: Vec<String>,
    /// The address of each of the program's buffers.
    addresses: Vec<u64>,
    _owned: Vec<Allocation>,
}

impl Replay {
    /// # Safety
    /// `addresses` are those of the program's buffers. They, and each address in `kernels`, must lie in `owned` or in
    /// memory that outlives the replay.
    pub unsafe fn new(
        program: Arc<Program>,
        kernels: Vec<Encoded>,
        addresses: Vec<u64>,
        owned: Vec<Allocation>,
    ) -> Self {
        // A name comes from the model's file, and a NUL in it would end the C string.
        let range =
            |index: usize| format!("{}: {}", program.kernels[index].phase, program.distinct_name(index).escape_debug());
        let ranges = (0..program.kernels.len()).map(range).collect();
        Self { graphs: HashMap::new(), program, kernels, ranges, addresses, _owned: owned }
    }

    pub fn build_graphs(&mut self, part: Part) -> Result<()> {
        let Passes { before, repeated, after } = self.program.passes(part);
        for kernels in [before, repeated.kernels, after] {
            if !kernels.is_empty() && !self.graphs.contains_key(&kernels) {
                let launches = self.kernels[kernels.clone()].iter().flat_map(|kernel| &kernel.launches);
                // SAFETY: the caller of `new` vouched for the addresses.
                let graph = unsafe { Graph::of(launches) }?;
                self.graphs.insert(kernels, graph);
            }
        }
        Ok(())
    }

    /// Enqueues a part of the program. A part without a repeated step is one graph.
    pub fn launch(&mut self, stream: &CudaStream, part: Part, submission: Submission) -> Result<()> {
        if submission == Submission::Graph {
            self.build_graphs(part)?;
        }
        let launch = |kernels: &Range<usize>| match submission {
            Submission::Graph => self.graphs.get(kernels).map_or(Ok(()), |graph| graph.launch(stream)),
            Submission::Kernels => kernels.clone().try_for_each(|index| self.launch_named(stream, index)),
            Submission::Synchronous => kernels.clone().try_for_each(|index| self.launch_and_wait(stream, index)),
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

    /// Waits for the stream, and copies the first `bytes` of a buffer to the host.
    pub fn download(&self, stream: &CudaStream, buffer: BufferId, bytes: usize) -> Result<Vec<u8>> {
        assert!(bytes <= self.program.buffers[buffer.0].bytes);
        let mut copy = vec![0; bytes];
        // SAFETY: the caller of `new` vouched for the address, and the copy is waited for while its target lives.
        unsafe { result::memcpy_dtoh_async(&mut copy, self.addresses[buffer.0], stream.cu_stream()) }?;
        stream.synchronize()?;
        Ok(copy)
    }

    fn has_settled(&self, stream: &CudaStream) -> Result<bool> {
        let Some(schedule) = self.program.schedules.first() else { return Ok(false) };
        let running = self.download(stream, schedule.counts, size_of::<u32>())?;
        Ok(running == 0_u32.to_le_bytes())
    }

    /// Enqueues one kernel of the program inside an NVTX range.
    pub fn launch_named(&self, stream: &CudaStream, index: usize) -> Result<()> {
        nvtx::range_push!("{}", self.ranges[index]);
        // SAFETY: the caller of `new` vouched for the addresses.
        let enqueued = self.kernels[index].launches.iter().try_for_each(|launch| unsafe { launch.enqueue(stream) });
        nvtx::range_pop!();
        enqueued
    }

    fn launch_and_wait(&self, stream: &CudaStream, index: usize) -> Result<()> {
        let kernel = &self.program.kernels[index];
        for launch in &self.kernels[index].launches {
            // SAFETY: the caller of `new` vouched for the addresses.
            let outcome = unsafe { launch.enqueue(stream) }.and_then(|()| Ok(stream.synchronize()?));
            let LaunchShape { blocks, threads, shared_bytes } = launch.shape;
            outcome.map_err(|cause| {
                Error::Device(format!(
                    "the kernel {} ({}: {}) failed in {blocks} blocks of {threads} threads and {shared_bytes} shared \
                     bytes: {cause}",
                    launch.kernel, kernel.phase, kernel.name
                ))
            })?;
        }
        Ok(())
    }
}
