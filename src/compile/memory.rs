//! Places every buffer in one arena. Buffers that are never alive together share memory.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::Target;
use super::program::{Axis, EpilogueOp, MainOp, Matrix, Program, Role, Tensor, Work};
use crate::domain::ONE_CELL;
use crate::error::{Result, ensure};

/// Every buffer starts on a boundary of this many bytes, which covers a GPU's transactions and a cache line.
pub const ALIGNMENT: usize = 256;
/// Kernels index cells, and a buffer's groups of eight elements, in 32 bits.
const MAX_ELEMENTS: usize = i32::MAX as usize;

pub fn plan(mut program: Program) -> Result<Program> {
    let longest = program.buffers.iter().map(|buffer| buffer.length).max().unwrap_or(0);
    ensure!(
        longest <= MAX_ELEMENTS,
        Memory,
        "this batch needs a tensor of {longest} elements, over the limit of {MAX_ELEMENTS}; \
         use a smaller batch or grid"
    );
    let lives = lives(&program);
    let buffers = &mut program.buffers;
    // Large buffers go first, which leaves gaps that the small ones can fill.
    let mut queue: Vec<usize> = (0..buffers.len()).collect();
    queue.sort_by_key(|&index| (buffers[index].role, std::cmp::Reverse(buffers[index].bytes)));

    let mut placed: Vec<usize> = Vec::new();
    for index in queue {
        let Some(life) = &lives[index] else { continue };
        let meets = |other: &RangeInclusive<usize>| other.start() <= life.end() && life.start() <= other.end();
        let mut offset = 0;
        for other in placed.iter().filter(|&&other| lives[other].as_ref().is_some_and(meets)).map(|&i| buffers[i]) {
            if offset + buffers[index].bytes <= other.offset {
                break;
            }
            offset = offset.max((other.offset + other.bytes).next_multiple_of(ALIGNMENT));
        }
        buffers[index].offset = offset;
        placed.insert(placed.partition_point(|&other| buffers[other].offset <= offset), index);
        program.arena_bytes = program.arena_bytes.max((offset + buffers[index].bytes).next_multiple_of(ALIGNMENT));
    }
    program.verify()?;
    Ok(program)
}

impl Program {
    /// The memory outside the arena that grows with the grid: constants for each cell, and transforms' matrices.
    pub fn table_bytes(&self, target: Target) -> usize {
        let mut bytes = 0;
        let mut bases = HashSet::new();
        let mut transformed_sides = HashSet::new();
        for kernel in &self.kernels {
            if let Work::Transform(transform) = &kernel.work {
                transformed_sides.insert(transform.source.shape.extent[1]);
            }
            let Work::Fused(fused) = &kernel.work else { continue };
            if let MainOp::Axis(Axis { matrix: Matrix::Fourier(basis), .. }) = &fused.main_op {
                bases.insert(basis);
            }
            for op in &fused.epilogue {
                if let EpilogueOp::Cells(values) = op {
                    bytes += size_of_val(values.as_slice());
                }
            }
        }
        let basis_entries = bases.iter().map(|basis| basis.shape().iter().product::<usize>());
        // A device with no limit on a transform's length uses an FFT for the long ones.
        let direct = transformed_sides.iter().filter(|_| target.max_transform_points < usize::MAX);
        bytes
            + basis_entries.sum::<usize>() * target.activation_bytes
            + direct.map(|side| side * side * 4).sum::<usize>()
    }
}

/// The kernels during which each buffer must keep its contents. A buffer that no kernel touches has none.
fn lives(program: &Program) -> Vec<Option<RangeInclusive<usize>>> {
    let end = program.kernels.len();
    let mut lives: Vec<_> = program.buffers.iter().map(|b| (b.role != Role::Internal).then_some(0..=end)).collect();
    for schedule in &program.schedules {
        for buffer in schedule.lists().chain([schedule.depths]) {
            lives[buffer.0].get_or_insert(program.refinement_start..=end);
        }
    }
    let replayed = [program.refinement_start, program.repeated.as_ref().map_or(end, |steps| steps.kernels.start)];
    let mut start = 0;
    for (index, kernel) in program.kernels.iter().enumerate() {
        // A GPU may scatter in the launch that computes the values.
        start = if matches!(kernel.work, Work::Scatter(_)) { start } else { index };
        for Tensor { buffer, shape, sparse, .. } in [program.reads(kernel), program.writes(kernel)].concat() {
            // A GPU takes each sample through a run of single-cell layers at its own pace, so those share no memory.
            if shape.extent == ONE_CELL && sparse.is_none() {
                lives[buffer.0] = Some(0..=end);
            }
            let (first, last) = lives[buffer.0].take().map_or((start, index), RangeInclusive::into_inner);
            // What the refinement or a repeated step is handed is kept to the end, so that each can be replayed.
            let handed_over = replayed.iter().any(|&start| first < start && index >= start);
            lives[buffer.0] = Some(first..=if handed_over { end } else { last.max(index) });
        }
    }
    lives
}
