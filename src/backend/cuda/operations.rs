//! The codes by which the kernels know an epilogue's activations and combinations.

use bytemuck::Zeroable;

use super::args::{self, Operation};
use crate::compile::program::Combine;
use crate::model::graph::Unary;

/// The op that applies a function to values which `is_rounded` to 16 bits next, or not.
pub fn activation(function: Unary, is_rounded: bool) -> args::EpilogueOp {
    let is_quick = function == Unary::Gelu && is_rounded;
    let operation = if is_quick { Operation::QuickGelu as u32 } else { args::operation_of(function) };
    let operand = if let Unary::LeakyRelu(factor) | Unary::Elu(factor) = function { factor.to_bits() } else { 0 };
    args::EpilogueOp { view: args::View::zeroed(), operation, operand }
}

pub fn combine(how: Combine) -> u32 {
    let operation = match how {
        Combine::Add => Operation::Add,
        Combine::Subtract => Operation::Subtract,
        Combine::SubtractFrom => Operation::SubtractFrom,
        Combine::Multiply => Operation::Multiply,
        Combine::Min => Operation::Min,
        Combine::Max => Operation::Max,
    };
    operation as u32
}
