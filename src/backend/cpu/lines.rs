//! The epilogue of a kernel whose tensors are all planar. It works on some lines of one channel, op by op.

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::epilogue::{activate, combine_pairs};
use super::simd::{update, vectors_mut};
use crate::compile::program::{Combine, EpilogueOp, FusedKernel, Layout, MAX_PLANAR_INPUTS, Tensor, Tiles};

pub fn suit(fused: &FusedKernel) -> bool {
    let runs_along_lines = |op: &EpilogueOp| match op {
        EpilogueOp::Channels(..) | EpilogueOp::Unary(_) => true,
        EpilogueOp::Tensor(_, tensor) | EpilogueOp::Store(tensor) => {
            tensor.layout == Layout::Planar && tensor.shape == fused.shape
        }
        EpilogueOp::Cells(_) | EpilogueOp::Mask(..) => false,
    };
    let is_narrow = fused.shape.channels <= MAX_PLANAR_INPUTS;
    matches!(fused.tiles, Tiles::Dense { .. }) && is_narrow && fused.epilogue.iter().all(runs_along_lines)
}

/// The values that a thread is working on. Those between the lines go through every op too, and are never stored.
pub struct Lines<'a> {
    pub memory: &'a Memory<'a>,
    pub ops: &'a [EpilogueOp],
    pub sample: usize,
    pub channel: usize,
    /// The index in the field of each line's first cell, and the cells of every line.
    pub starts: &'a [usize],
    pub length: usize,
    /// Each line has `pitch` of these, which are whole vectors. Its first cell comes after `skipped` of them.
    pub values: &'a mut [f32],
    pub pitch: usize,
    pub skipped: usize,
}

impl WithSimd for Lines<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let used = self.starts.len() * self.pitch;
        for op in self.ops {
            match op {
                EpilogueOp::Unary(function) => activate(simd, *function, &mut self.values[..used]),
                EpilogueOp::Channels(how, constants) => {
                    let constant = simd.splat_f32s(constants[self.channel]);
                    let values = vectors_mut::<S>(&mut self.values[..used]);
                    combine_pairs(simd, *how, values.iter_mut().map(|value| (value, constant)));
                }
                EpilogueOp::Tensor(how, tensor) => self.combine_with(*how, tensor),
                EpilogueOp::Store(tensor) => self.store(tensor),
                EpilogueOp::Cells(_) | EpilogueOp::Mask(..) => unreachable!("these do not suit"),
            }
        }
    }
}

impl Lines<'_> {
    /// Each line's first cell in the field, and its values.
    #[inline(always)]
    fn lines(&mut self) -> impl Iterator<Item = (usize, &mut [f32])> {
        let lines = self.values.chunks_mut(self.pitch).map(|line| &mut line[self.skipped..][..self.length]);
        self.starts.iter().copied().zip(lines)
    }

    #[inline(always)]
    fn combine_with(&mut self, how: Combine, tensor: &Tensor) {
        let view = self.memory.view(tensor);
        let plane = view.offset(self.sample, 0, self.channel);
        for (start, values) in self.lines() {
            let operands = view.values.read(plane + start, values.len());
            match how {
                Combine::Add => update(values, operands, |value, operand| value + operand),
                Combine::Subtract => update(values, operands, |value, operand| value - operand),
                Combine::SubtractFrom => update(values, operands, |value, operand| operand - value),
                Combine::Multiply => update(values, operands, |value, operand| value * operand),
                Combine::Min | Combine::Max => {
                    combine_pairs(pulp::Scalar, how, values.iter_mut().zip(operands.iter().copied()));
                }
            }
        }
    }

    #[inline(always)]
    fn store(&mut self, tensor: &Tensor) {
        let view = self.memory.view(tensor);
        let plane = view.offset(self.sample, 0, self.channel);
        for (start, values) in self.lines() {
            // SAFETY: these cells of this line belong to this work item alone.
            update(unsafe { view.values.write(plane + start, values.len()) }, values, |_, value| value);
        }
    }
}
