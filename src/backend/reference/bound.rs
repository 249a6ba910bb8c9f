//! The reference's bounds.

use super::Memory;
use super::fused::{combine, unary};
use crate::compile::program::{Bound, Instruction, Tiles};

impl Memory<'_> {
    pub(super) fn bound(&mut self, Bound { samples, field, instructions, registers }: &Bound) {
        for site in self.sites(Tiles::Dense { samples: *samples }, field.shape.extent) {
            let mut values = vec![f64::NAN; *registers];
            for &instruction in instructions {
                match instruction {
                    Instruction::Load { to, source } => values[to] = self.get(&source, site, 0),
                    Instruction::Constant { to, value } => values[to] = value.into(),
                    Instruction::Unary { to, function, from } => values[to] = unary(function, values[from]),
                    Instruction::Combine { to, how, left, right } => {
                        values[to] = combine(how, values[left], values[right])
                    }
                    Instruction::Store { from, channel } if self.get(field, site, channel).is_finite() => {
                        self.set(field, site, channel, values[from]);
                    }
                    Instruction::Store { .. } => {}
                }
            }
        }
    }
}
