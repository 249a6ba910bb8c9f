//! Runs the instructions that end a prediction, each on a piece of the field that stays in the L1 cache.

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::epilogue::{activate, combine_pairs};
use super::parallel_for;
use super::simd::{Isa, update, vectors, vectors_mut};
use crate::compile::program::{Bound, Instruction, MAX_REGISTERS};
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
        // A result goes to the spare register first, which then takes the other's number.
        let mut storage = [Register([0.0; PIECE]); MAX_REGISTERS + 1];
        let [mut spare, mut registers @ ..] = storage.each_mut().map(|register| &mut register.0);
        for first in (first..end).step_by(PIECE) {
            let count = PIECE.min(end - first);
            for instruction in &bound.instructions {
                match *instruction {
                    Instruction::Load { to, ref source } => {
                        let view = memory.view(source);
                        let start = view.offset(sample, first, 0);
                        match source.shape.extent {
                            ONE_CELL => registers[to].fill(view.values.read(start, 1)[0]),
                            _ => registers[to][..count].copy_from_slice(view.values.read(start, count)),
                        }
                    }
                    Instruction::Constant { to, value } => registers[to].fill(value),
                    Instruction::Unary { to, function, from } => {
                        *spare = *registers[from];
                        activate(simd, function, spare);
                        std::mem::swap(&mut spare, &mut registers[to]);
                    }
                    Instruction::Combine { to, how, left, right } => {
                        *spare = *registers[left];
                        let operands = vectors::<S>(registers[right]).iter().copied();
                        combine_pairs(simd, how, vectors_mut::<S>(spare).iter_mut().zip(operands));
                        std::mem::swap(&mut spare, &mut registers[to]);
                    }
                    Instruction::Store { from, channel } => {
                        // SAFETY: each item has its own cells.
                        let values = unsafe { field.values.write(field.offset(sample, first, channel), count) };
                        let results = &registers[from][..count];
                        // Bounds seldom change anything, and a line that is not written need not go back to memory.
                        if values.iter().zip(results).fold(false, |differs, (old, new)| differs | (old != new)) {
                            update(values, results, |old, new| if old.is_finite() { new } else { old });
                        }
                    }
                }
            }
        }
    }
}
