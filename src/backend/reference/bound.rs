//! The reference's bounds.

use super::Memory;
use super::fused::{combine, unary};
use crate::compile::program::{Bound, Instruction, Operand, Tiles};

impl Memory<'_> {
    pub(super) fn bound(&mut self, Bound { samples, field, instructions, registers }: &Bound) {
        for site in self.sites(Tiles::Dense { samples: *samples }, field.shape.extent) {
            let mut kept = vec![f64::NAN; *registers];
            let mut running = f64::NAN;
            for &instruction in instructions {
                let value_of = |operand: Operand| match operand {
                    Operand::Source(source) => self.get(&source, site, 0),
                    Operand::Constant(value) => value.into(),
                    Operand::Register(number) => kept[number],
                };
                match instruction {
                    Instruction::Take(operand) => running = value_of(operand),
                    Instruction::Combine(how, operand) => running = combine(how, running, value_of(operand)),
                    Instruction::Unary(function) => running = unary(function, running),
                    Instruction::Keep(number) => kept[number] = running,
                    Instruction::Store(channel) if self.get(field, site, channel).is_finite() => {
                        self.set(field, site, channel, running);
                    }
                    Instruction::Store(_) => {}
                }
            }
        }
    }
}
