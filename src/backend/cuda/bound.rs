//! The launch of `kernels/bound.cu`.

use bytemuck::Zeroable;

use super::args::{
    self, BLOCK_THREADS, BOUND_CELLS, BoundArgs, EpilogueOp, MAX_WARMED_CHANNELS, OperandKind, Operation,
};
use super::encoder::Encoder;
use super::operations::{activation, combine};
use crate::compile::program::{Bound, Instruction, Operand};
use crate::domain::{ONE_CELL, cells};
use crate::error::Result;

impl Encoder<'_> {
    pub(super) fn bound(&mut self, bound: &Bound) -> Result<()> {
        let channel = |channel: usize| Operand::Source(bound.field.channel_run(channel..channel + 1));
        let encoded = |&instruction: &Instruction| match instruction {
            Instruction::Take(operand) => args::Instruction { replaces: 1, ..self.instruction(0, operand) },
            Instruction::Combine(how, operand) => self.instruction(combine(how), operand),
            Instruction::Unary(function) => {
                args::Instruction { op: activation(function, false), kind: OperandKind::NoOperand as u32, replaces: 0 }
            }
            Instruction::Keep(register) => self.instruction(Operation::Store as u32, Operand::Register(register)),
            Instruction::Store(number) => self.instruction(Operation::Store as u32, channel(number)),
        };
        let instructions = Vec::from_iter(bound.instructions.iter().map(encoded));
        let mut warmed = Vec::from_iter(bound.sources().filter(|source| source.shape.extent != ONE_CELL));
        warmed.sort_by_key(|source| (source.buffer.0, source.skipped));
        warmed.dedup();
        warmed.truncate(MAX_WARMED_CHANNELS);
        let area = cells(bound.field.shape.extent);
        let args = BoundArgs {
            warmed: std::array::from_fn(|index| warmed.get(index).map_or(Zeroable::zeroed(), |own| self.view(own))),
            instructions: self.table(&instructions)?,
            warmed_count: warmed.len() as i32,
            length: instructions.len() as i32,
            samples: bound.samples as i32,
            cells: area as i32,
        };
        let blocks = bound.samples * area.div_ceil(BOUND_CELLS * BLOCK_THREADS);
        let shared_bytes = bound.registers * BLOCK_THREADS * BOUND_CELLS * size_of::<f32>();
        self.launch("bound", blocks, shared_bytes, &args)
    }

    fn instruction(&self, operation: u32, operand: Operand) -> args::Instruction {
        let (kind, view, operand) = match operand {
            Operand::Source(source) if source.shape.extent == ONE_CELL => {
                (OperandKind::OneValue, self.view(&source), 0)
            }
            Operand::Source(source) => (OperandKind::Channel, self.view(&source), 0),
            Operand::Constant(value) => (OperandKind::Constant, Zeroable::zeroed(), value.to_bits()),
            Operand::Register(number) => (OperandKind::Register, Zeroable::zeroed(), number as u32),
        };
        args::Instruction { op: EpilogueOp { view, operation, operand }, kind: kind as u32, replaces: 0 }
    }
}
