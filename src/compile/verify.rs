//! Checks the facts about a program that let the backends share its arena among threads.
//!
//! The check follows the kernels through the arena, and so shares no reasoning with the plan that placed the buffers.

use std::collections::BTreeMap;
use std::ops::Range;

use super::memory::ALIGNMENT;
use super::program::{BufferId, FusedKernel, Kernel, MainOp, Program, Role, Tensor, Work};
use crate::error::{Result, ensure};

impl Program {
    /// Refuses a program in which live buffers overlap, a kernel reads what nothing has written, or a kernel writes
    /// in place what it reads at other cells. Every part that can be replayed is checked as a replay too.
    pub fn verify(&self) -> Result<()> {
        let mut arena =
            Arena { program: self, contents: vec![Contents::Unwritten; self.buffers.len()], held: BTreeMap::new() };
        let inputs = (0..self.buffers.len()).filter(|&index| self.buffers[index].role == Role::Input);
        let replays = self.repeated.iter().map(|repeated| repeated.kernels.start).chain([self.refinement_start, 0]);
        let check = || {
            inputs.map(BufferId).try_for_each(|input| arena.write(input, None))?;
            std::iter::once(0).chain(replays).try_for_each(|first| arena.run(first..self.kernels.len()))
        };
        check().map_err(|cause| cause.within("atca has a fault, and compiled an unsound program"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Contents {
    Unwritten,
    /// The kernel that first wrote the buffer, or none for an input.
    Written(Option<usize>),
    /// Another buffer has taken some of the memory since that kernel wrote it.
    Lost(Option<usize>),
}

struct Arena<'a> {
    program: &'a Program,
    contents: Vec<Contents>,
    /// The buffers that are written and not lost, by their offsets. They never overlap.
    held: BTreeMap<usize, BufferId>,
}

impl Arena<'_> {
    fn run(&mut self, kernels: Range<usize>) -> Result<()> {
        // What these kernels have made in an earlier run, they must make again.
        for contents in &mut self.contents {
            if let Contents::Written(Some(writer)) | Contents::Lost(Some(writer)) = *contents
                && kernels.contains(&writer)
            {
                *contents = Contents::Unwritten;
            }
        }
        self.held.retain(|_, buffer| self.contents[buffer.0] != Contents::Unwritten);

        let mut lists = vec![Vec::new(); self.program.schedules.len().max(1)];
        for (index, kernel) in self.program.kernels.iter().enumerate() {
            if kernels.contains(&index) {
                self.step(index, &lists[kernel.schedule])
                    .map_err(|cause| cause.within(format!("{}: {}", kernel.phase, kernel.name)))?;
            }
            if let Work::Schedule(_) = kernel.work {
                let packed = &self.program.schedules[kernel.schedule];
                lists[kernel.schedule] = packed.lists().chain([packed.depths]).collect();
            }
        }
        let mut ports = (0..self.contents.len()).filter(|&index| self.program.buffers[index].role != Role::Internal);
        ports.try_for_each(|port| self.read(BufferId(port)))
    }

    /// Any kernel may read the buffers of `schedule`.
    fn step(&mut self, index: usize, schedule: &[BufferId]) -> Result<()> {
        let kernel = &self.program.kernels[index];
        let reads = self.program.reads(kernel);
        let writes = self.program.writes(kernel);
        for written in &writes {
            let mut shared = reads.iter().filter(|read| read.buffer == written.buffer);
            let sound = shared.all(|read| read == written && reads_own_cell(kernel, read));
            ensure!(sound, Model, "it writes buffer {} in place while it reads other cells of it", written.buffer.0);
        }
        let needed = || reads.iter().map(|tensor| tensor.buffer).chain(schedule.iter().copied());
        needed().try_for_each(|buffer| self.read(buffer))?;
        writes.iter().try_for_each(|tensor| self.write(tensor.buffer, Some(index)))?;
        // A kernel's reads and writes are in no order, so no write may have displaced any of them.
        needed().chain(writes.iter().map(|tensor| tensor.buffer)).try_for_each(|buffer| self.read(buffer))
    }

    fn read(&self, buffer: BufferId) -> Result<()> {
        ensure!(
            self.contents[buffer.0] != Contents::Unwritten,
            Model,
            "buffer {} is read before it is written",
            buffer.0
        );
        self.check_kept(buffer)
    }

    fn check_kept(&self, buffer: BufferId) -> Result<()> {
        let lost = matches!(self.contents[buffer.0], Contents::Lost(_));
        ensure!(!lost, Model, "buffer {} overlaps another that is written while it is alive", buffer.0);
        Ok(())
    }

    /// A kernel may write only some cells of a buffer, so what it held must still be there.
    fn write(&mut self, buffer: BufferId, writer: Option<usize>) -> Result<()> {
        if self.contents[buffer.0] != Contents::Unwritten {
            return self.check_kept(buffer);
        }
        let bytes = self.bytes_of(buffer);
        let inside = bytes.end <= self.program.arena_bytes && bytes.start.is_multiple_of(ALIGNMENT);
        ensure!(inside, Model, "buffer {} is misaligned, or outside the arena", buffer.0);
        while let Some((&offset, &other)) = self.held.range(..bytes.end).next_back()
            && self.bytes_of(other).end > bytes.start
        {
            self.held.remove(&offset);
            if let Contents::Written(writer) = self.contents[other.0] {
                self.contents[other.0] = Contents::Lost(writer);
            }
        }
        self.held.insert(bytes.start, buffer);
        self.contents[buffer.0] = Contents::Written(writer);
        Ok(())
    }

    fn bytes_of(&self, buffer: BufferId) -> Range<usize> {
        let buffer = &self.program.buffers[buffer.0];
        buffer.offset..buffer.offset + buffer.bytes
    }
}

/// Whether each value of `tensor` is read only by the thread that computes the same cell and channel.
fn reads_own_cell(kernel: &Kernel, tensor: &Tensor) -> bool {
    match &kernel.work {
        Work::Fused(FusedKernel { main_op: MainOp::Concat(sources), shape, .. }) if sources.len() == 1 => {
            tensor.shape == *shape
        }
        Work::Fused(FusedKernel { main_op, shape, .. }) => {
            tensor.shape == *shape && !main_op.sources().contains(tensor)
        }
        // One thread or block has a whole sample, and moves it only after its search or its sum.
        Work::Descend(_) | Work::Settle(_) => true,
        Work::Stencil(_) | Work::Transform(_) | Work::Score(_) | Work::Carry(_) | Work::Schedule(_) => false,
        Work::Chain(_) | Work::Enlist | Work::Remap(_) | Work::Gather(_) | Work::Noise(_) | Work::Blend(_) => false,
        Work::Scatter(scatter) => *tensor == scatter.target,
        // Its sums are complete before it writes.
        Work::Conserve(conserve) => *tensor == conserve.field,
        Work::Bound(bound) => *tensor == bound.field,
    }
}
