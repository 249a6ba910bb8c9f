//! Runs the instructions that end a prediction, each on a piece of the field that stays in the L1 cache.

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::epilogue::{activate, combine_pairs};
use super::parallel_for;
use super::simd::{Isa, update, vectors, vectors_mut};
use crate::compile::program::{Bound, Instruction, MAX_REGISTERS, Operand};
use crate::domain::{ONE_CELL, cells};

/// The cells of a register, and the pieces of a work item.
const PIECE: usize = 512;
const PIECES: usize = 16;
/// What one instruction costs on one cell, in multiply-adds of a convolution.
const VALUE_COST: usize = 8;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Register([f32; PIECE]);

pub fn run(isa: Isa, memory: &Memory<'_>, bound: &Bound) {
    let items = cells(bound.field.shape.extent).div_ceil(PIECE * PIECES);
    parallel_for(bound.samples * items, PIECE * PIECES * bound.instructions.len() * VALUE_COST, &|item| {
        isa.dispatch(Item { memory, bound, sample: item / items, first: item % items * PIECE * PIECES });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    bound: &'a Bound,
    sample: usize,
    first: usize,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { memory, bound, sample, first } = self;
        let field = memory.view(&bound.field);
        let end = cells(bound.field.shape.extent).min(first + PIECE * PIECES);
        let mut registers = [Register([0.0; PIECE]); MAX_REGISTERS];
        let Register(running) = &mut Register([0.0; PIECE]);
        let Register(loaded) = &mut Register([0.0; PIECE]);
        for first in (first..end).step_by(PIECE) {
            let count = PIECE.min(end - first);
            let load = |operand: Operand, registers: &[Register], target: &mut [f32; PIECE]| match operand {
                Operand::Source(source) => {
                    let view = memory.view(&source);
                    let start = view.offset(sample, first, 0);
                    match source.shape.extent {
                        ONE_CELL => target.fill(view.values.read(start, 1)[0]),
                        _ => target[..count].copy_from_slice(view.values.read(start, count)),
                    }
                }
                Operand::Constant(value) => target.fill(value),
                Operand::Register(number) => *target = registers[number].0,
            };
            for &instruction in &bound.instructions {
                match instruction {
                    Instruction::Take(operand) => load(operand, &registers, running),
                    Instruction::Combine(how, Operand::Constant(constant)) => {
                        let constant = simd.splat_f32s(constant);
                        combine_pairs(simd, how, vectors_mut::<S>(running).iter_mut().map(|value| (value, constant)));
                    }
                    Instruction::Combine(how, operand) => {
                        load(operand, &registers, loaded);
                        let operands = vectors::<S>(loaded).iter().copied();
                        combine_pairs(simd, how, vectors_mut::<S>(running).iter_mut().zip(operands));
                    }
                    Instruction::Unary(function) => activate(simd, function, running),
                    Instruction::Keep(number) => registers[number].0 = *running,
                    Instruction::Store(channel) => {
                        // SAFETY: each item has its own cells.
                        let values = unsafe { field.values.write(field.offset(sample, first, channel), count) };
                        // Bounds seldom change anything, and a line that is not written need not go back to memory.
                        if values.iter().zip(&*running).fold(false, |differs, (old, new)| differs | (old != new)) {
                            update(values, running, |old, new| if old.is_finite() { new } else { old });
                        }
                    }
                }
            }
        }
    }
}
