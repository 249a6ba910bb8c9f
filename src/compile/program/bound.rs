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

/// `to`, `from`, `left` and `right` are registers. A result may take the place of an operand.
#[derive(Clone, Copy)]
pub enum Instruction {
    /// The source is one channel, of the field's extent or of one cell.
    Load {
        to: usize,
        source: Tensor,
    },
    Constant {
        to: usize,
        value: f32,
    },
    Unary {
        to: usize,
        function: Unary,
        from: usize,
    },
    Combine {
        to: usize,
        how: Combine,
        left: usize,
        right: usize,
    },
    /// Writes a channel of the field. A value there that is not finite stays, so that the engine still reports it.
    Store {
        from: usize,
        channel: usize,
    },
}

impl Instruction {
    /// The register that it writes, and those that it reads.
    pub fn registers_mut(&mut self) -> (Option<&mut usize>, Vec<&mut usize>) {
        match self {
            Self::Load { to, .. } | Self::Constant { to, .. } => (Some(to), Vec::new()),
            Self::Unary { to, from, .. } => (Some(to), vec![from]),
            Self::Combine { to, left, right, .. } => (Some(to), vec![left, right]),
            Self::Store { from, .. } => (None, vec![from]),
        }
    }
}

impl Bound {
    /// The field, and the channels of other tensors that it loads.
    pub fn reads(&self) -> Vec<Tensor> {
        let loads = self.instructions.iter().filter_map(|instruction| match instruction {
            Instruction::Load { source, .. } if source.buffer != self.field.buffer => Some(*source),
            _ => None,
        });
        loads.chain([self.field]).collect()
    }
}
