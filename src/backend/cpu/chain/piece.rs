//! A layer's epilogue, applied to a piece of the rows that one step makes.
//!
//! It goes line by line, so that one line's stores wait for the cache while the next is computed.

use pulp::{Simd, WithSimd};

use super::rows::{Value, ZEROS};
use crate::backend::cpu::epilogue::{activate, combine, combine_pairs, copy};
use crate::backend::cpu::simd::vectors_mut;
use crate::compile::program::Combine;
use crate::model::graph::Unary;

pub enum Op {
    Unary(Unary),
    Channels(Combine, Vec<f32>),
    Rows(Combine, Value),
    Store(Value),
}

pub struct Piece<'a> {
    pub ops: &'a [Op],
    /// `[row][channel][cell]`. Cells that lie outside the field go through every op too, and no result reads them.
    pub values: &'a mut [f32],
    pub shape: [usize; 3],
    /// The float of each line at which the piece starts.
    pub start: usize,
    pub rows: &'a mut [f32],
    /// The place of each of the piece's rows, for each op that has a value.
    pub places: &'a [usize],
}

impl WithSimd for Piece<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { ops, values, shape: [count, channels, length], start, rows, places } = self;
        for row in (0..count).filter(|&row| places[row] != ZEROS) {
            for channel in 0..channels {
                let cells = &mut values[(row * channels + channel) * length..][..length];
                let mut next_place = row;
                let mut line_of = |value: &Value| {
                    let first = places[next_place] + channel * value.pitch + start;
                    next_place += count;
                    first..first + length
                };
                for op in ops {
                    match op {
                        Op::Unary(function) => activate(simd, *function, cells),
                        Op::Channels(how, constants) => {
                            let constant = simd.splat_f32s(constants[channel]);
                            combine_pairs(simd, *how, vectors_mut::<S>(cells).iter_mut().map(|cell| (cell, constant)));
                        }
                        Op::Rows(how, value) => combine(simd, *how, cells, &rows[line_of(value)]),
                        Op::Store(value) => copy::<S>(&mut rows[line_of(value)], cells),
                    }
                }
            }
        }
    }
}
