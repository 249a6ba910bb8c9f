//! The launch of `kernels/bound.cu`.

use bytemuck::Zeroable;

use super::args::{self, BLOCK_THREADS, BOUND_CELLS, BoundArgs, EpilogueOp, Operation, View};
use super::encoder::{BLOCKS_A_MULTIPROCESSOR, Encoder};
use super::operations::{activation, combine};
use crate::compile::program::{Bound, Instruction};
use crate::domain::cells;
use crate::error::Result;

impl Encoder<'_> {
    pub(super) fn bound(&mut self, bound: &Bound) -> Result<()> {
        let on = |view: View, operation: u32| EpilogueOp { view, operation, operand: 0 };
        let mut instructions = Vec::new();
        for &instruction in &bound.instructions {
            let (op, registers) = match instruction {
                Instruction::Load { to, source } => (on(self.view(&source), 0), [Some(to), None, None]),
                Instruction::Constant { to, value } => {
                    (on(View { data: self.table(&[value])?, ..Zeroable::zeroed() }, 0), [Some(to), None, None])
                }
                Instruction::Unary { to, function, from } => {
                    (activation(function, false), [Some(to), Some(from), None])
                }
                Instruction::Combine { to, how, left, right } => {
                    (on(Zeroable::zeroed(), combine(how)), [to, left, right].map(Some))
                }
                Instruction::Store { from, channel } => {
                    let view = self.view(&bound.field.channel_run(channel..channel + 1));
                    (on(view, Operation::Store as u32), [None, Some(from), None])
                }
            };
            let [to, left, right] = registers.map(|register| register.map_or(-1, |number| number as i32));
            instructions.push(args::Instruction { op, to, left, right, unused: 0 });
        }
        let area = cells(bound.field.shape.extent);
        let args = BoundArgs {
            instructions: self.table(&instructions)?,
            length: instructions.len() as i32,
            samples: bound.samples as i32,
            cells: area as i32,
            unused: 0,
        };
        let items = bound.samples * area.div_ceil(BOUND_CELLS * BLOCK_THREADS);
        let shared_bytes = bound.registers * BLOCK_THREADS * BOUND_CELLS * size_of::<f32>();
        self.launch("bound", items.min(BLOCKS_A_MULTIPROCESSOR * self.gpu.multiprocessors), shared_bytes, &args)
    }
}
