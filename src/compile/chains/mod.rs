//! Finds the runs of a program's kernels that can be one chain.
//!
//! It looks at kernels and not at graphs, so a network is found whoever wrote it, and wherever one graph hands on to
//! the next. A run must lie within one phase, so that each phase's time stays its own.

pub mod in_rows;
mod on_chip;

use super::program::{Chain, ChainForm, FusedKernel, Kernel, MAX_CHAIN_LAYERS, Program, Role, Tensor, Tiles, Work};

/// Where a backend keeps the values between a chain's layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chaining {
    /// In a GPU's registers and shared memory.
    OnChip,
    /// In rows that stay in a CPU's cache.
    InRows,
}

/// Replaces each such run by its chain. The program must repeat no kernels, and have no plan of its memory yet.
pub fn form(mut program: Program, chaining: Chaining, lanes: usize) -> Program {
    let mut start = 0;
    while start < program.kernels.len() {
        if let Some(chain) = chain_at(&program, start, chaining, lanes) {
            let end = start + chain.layers.len();
            let name = format!("{} to {}", program.kernels[start].name, program.kernels[end - 1].name);
            let Kernel { phase, schedule, .. } = program.kernels[start];
            program.kernels.splice(start..end, [Kernel { name, phase, schedule, work: Work::Chain(chain) }]);
            if program.refinement_start >= end {
                program.refinement_start -= end - start - 1;
            }
        }
        start += 1;
    }
    program
}

fn chain_at(program: &Program, start: usize, chaining: Chaining, lanes: usize) -> Option<Chain> {
    let kernels = &program.kernels[start..];
    let dense = kernels.iter().take(MAX_CHAIN_LAYERS + 2).map_while(|kernel| match &kernel.work {
        Work::Fused(fused @ FusedKernel { tiles: Tiles::Dense { .. }, .. }) if kernel.phase == kernels[0].phase => {
            Some(fused)
        }
        _ => None,
    });
    let mut run = Vec::from_iter(dense);
    // Threads and blocks run in any order, so none may overwrite what another has still to read.
    let is_in_place = |length: usize| {
        let own = &kernels[..length];
        let is_written = |read: &Tensor| stores(own).any(|written| written.buffer == read.buffer);
        reads(program, own).iter().any(is_written)
    };
    run.truncate((1..=run.len()).take_while(|&length| !is_in_place(length)).count());

    // Whether anything but a chain of this length reads a tensor.
    let is_needed = |length: usize, tensor: &Tensor| {
        let mut others = program.kernels[..start].iter().chain(&kernels[length..]);
        let reads_it = |kernel: &Kernel| program.reads(kernel).iter().any(|read| read.buffer == tensor.buffer);
        program.buffers[tensor.buffer.0].role != Role::Internal || others.any(reads_it)
    };
    let (length, form) = match chaining {
        Chaining::OnChip => on_chip::find(&run, is_needed)?,
        Chaining::InRows => (in_rows::length(&run, lanes)?, ChainForm::Rows),
    };
    let own = &kernels[..length];
    let mut writes = Vec::from_iter(stores(&own[length - 1..]));
    for tensor in stores(&own[..length - 1]) {
        if !writes.contains(&tensor) && is_needed(length, &tensor) {
            writes.push(tensor);
        }
    }
    let layers = run[..length].iter().map(|&fused| fused.clone()).collect();
    Some(Chain { layers, reads: reads(program, own), writes, form })
}

fn stores(kernels: &[Kernel]) -> impl Iterator<Item = Tensor> {
    kernels.iter().flat_map(Kernel::layers).flat_map(FusedKernel::stores)
}

/// The tensors that some kernels read before they have stored them.
fn reads(program: &Program, kernels: &[Kernel]) -> Vec<Tensor> {
    let mut reads = Vec::new();
    for (index, kernel) in kernels.iter().enumerate() {
        let is_new = |tensor: &Tensor| stores(&kernels[..index]).all(|stored| stored != *tensor);
        reads.extend(program.reads(kernel).into_iter().filter(is_new));
    }
    reads.sort_by_key(|tensor| tensor.buffer.0);
    reads.dedup();
    reads
}
