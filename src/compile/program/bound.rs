//! The kernel that ends a prediction: a short list of instructions, which runs on each cell of the field in f32.

use super::{Combine, Tensor};
use crate::model::graph::Unary;

/// A GPU keeps them in shared memory.
pub const MAX_REGISTERS: usize = 12;

pub struct Bound {
    pub samples: usize,
    pub field: Tensor,
    pub instructions: Vec<Instruction>,
    pub registers: usize,
}

/// Each instruction works on one running value, so that few values need a register.
#[derive(Clone, Copy)]
pub enum Instruction {
    Take(Operand),
    Combine(Combine, Operand),
    Unary(Unary),
    /// Copies the value into a register.
    Keep(usize),
    /// Writes a channel of the field. A value there that is not finite stays, so that the engine still reports it.
    Store(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    /// One channel, of the field's extent or of one cell.
    Source(Tensor),
    Constant(f32),
    Register(usize),
}

impl Bound {
    /// The channels that it loads, perhaps more than once.
    pub fn sources(&self) -> impl Iterator<Item = Tensor> {
        self.instructions.iter().filter_map(|instruction| match *instruction {
            Instruction::Take(Operand::Source(source)) | Instruction::Combine(_, Operand::Source(source)) => {
                Some(source)
            }
            _ => None,
        })
    }

    /// The field, and the channels of other tensors that it loads.
    pub fn reads(&self) -> Vec<Tensor> {
        self.sources().filter(|source| source.buffer != self.field.buffer).chain([self.field]).collect()
    }
}
