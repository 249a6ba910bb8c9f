//! The epilogue of a last layer, which writes a few channels of a planar field. It runs along the field's lines.

use super::Brick;
use super::plan::{Cut, MAX_BUNDLES};
use crate::backend::cpu::arena::Memory;
use crate::backend::cpu::simd::update;
use crate::compile::program::{Combine, EpilogueOp, FusedKernel, Layout, Tensor, Tiles};
use crate::domain::{Extent, index_of};

const MAX_OUTPUTS: usize = 8;
/// Of a bundle, along a line.
const MAX_MEMBERS: usize = 8;
pub const LINE_FLOATS: usize = (MAX_BUNDLES + 1) * MAX_MEMBERS;

pub fn suit(fused: &FusedKernel, bundle: Extent) -> bool {
    let runs_along_lines = |op: &EpilogueOp| match op {
        EpilogueOp::Channels(..) => true,
        EpilogueOp::Tensor(_, tensor) | EpilogueOp::Store(tensor) => {
            tensor.layout == Layout::Planar && tensor.shape == fused.shape
        }
        EpilogueOp::Unary(_) | EpilogueOp::Cells(_) | EpilogueOp::Mask(..) => false,
    };
    let is_small = fused.shape.channels <= MAX_OUTPUTS && bundle[2] <= MAX_MEMBERS;
    matches!(fused.tiles, Tiles::Dense { .. }) && is_small && fused.epilogue.iter().all(runs_along_lines)
}

/// Joins the bundles' sums into lines, one at a time in `line`.
#[inline(always)]
pub fn finish(memory: &Memory<'_>, fused: &FusedKernel, cut: &Cut, brick: &Brick, sums: &[f32], line: &mut [f32]) {
    let members = cut.bundles.sides[2];
    let columns = &brick.reach.outputs[2];
    brick.for_each_line(
        cut,
        #[inline(always)]
        |[z, y], first_bundle, first_member| {
            let cell = index_of([z, y, columns.start], fused.shape.extent);
            for channel in 0..fused.shape.channels {
                let sums =
                    &sums[first_bundle * cut.columns + first_member * fused.shape.channels + channel * members..];
                // Each copy has a fixed length, and the next one overwrites what it has too many.
                for bundle in 0..brick.counts[2] {
                    line[bundle * members..][..MAX_MEMBERS]
                        .copy_from_slice(&sums[bundle * cut.columns..][..MAX_MEMBERS]);
                }
                let values = &mut line[brick.skipped[2]..][..columns.len()];
                epilogue(memory, &fused.epilogue, values, [brick.reach.sample, cell, channel]);
            }
        },
    );
}

#[inline(always)]
fn epilogue(memory: &Memory<'_>, ops: &[EpilogueOp], values: &mut [f32], [sample, cell, channel]: [usize; 3]) {
    let place = |tensor: &Tensor| {
        let view = memory.view(tensor);
        (view.values, view.offset(sample, cell, channel))
    };
    for op in ops {
        match op {
            EpilogueOp::Channels(how, constants) => {
                let operands = [constants[channel]; 64];
                values.chunks_mut(operands.len()).for_each(|values| combine(*how, values, &operands));
            }
            EpilogueOp::Tensor(how, tensor) => {
                let (buffer, first) = place(tensor);
                combine(*how, values, buffer.read(first, values.len()));
            }
            EpilogueOp::Store(tensor) => {
                let (buffer, first) = place(tensor);
                // SAFETY: these cells of this line belong to this work item alone.
                update(unsafe { buffer.write(first, values.len()) }, values, |_, value| value);
            }
            EpilogueOp::Unary(_) | EpilogueOp::Cells(_) | EpilogueOp::Mask(..) => unreachable!("these do not suit"),
        }
    }
}

#[inline(always)]
fn combine(how: Combine, values: &mut [f32], operands: &[f32]) {
    match how {
        Combine::Add => update(values, operands, |value, operand| value + operand),
        Combine::Subtract => update(values, operands, |value, operand| value - operand),
        Combine::SubtractFrom => update(values, operands, |value, operand| operand - value),
        Combine::Multiply => update(values, operands, |value, operand| value * operand),
    }
}
