//! A transform along one axis whose matrix has the symmetries of a Fourier transform.
//!
//! Among the even rows of a matrix of cosines or sines, up to four columns are equal but for their signs, and likewise
//! among the odd rows. Their inputs are added up first, as in the first passes of an FFT, which leaves two products of
//! a quarter of the length. The symmetries are found in the matrix itself, so any other that has them gains too.

use std::collections::HashMap;

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block};
use super::pages::Pages;
use super::parallel_for;
use super::product::{Line, Term, begin, starts, table};
use super::scratch::Scratch;
use super::simd::{Isa, vectors, vectors_mut};
use super::walk::tile_count;
use crate::compile::program::{Axis, FusedKernel, Matrix};
use crate::error::Result;

/// With fewer rows, the sums cost more than they save.
const MIN_ROWS: usize = 12;

/// The sum that a column's input goes into, and its sign there.
type Fold = (usize, f32);

pub struct Folded {
    /// Those of each column, for the even rows and for the odd ones.
    folds: [Vec<Fold>; 2],
    /// The sums that a row reads.
    pub sums: usize,
    /// `[row][sum]`.
    matrix: Pages,
}

impl Folded {
    /// There is none unless it spares a third of the products.
    pub fn of(matrix: &Matrix) -> Result<Option<Self>> {
        let [rows, columns] = matrix.shape();
        if rows < MIN_ROWS {
            return Ok(None);
        }
        let entry = |row: usize, column: usize| matrix.entry(row, column) as f32;
        let mut distinct: [Vec<Vec<f32>>; 2] = Default::default();
        let folds = [0, 1].map(|parity| {
            let entries = |column: usize| (parity..rows).step_by(2).map(|row| entry(row, column)).collect();
            fold((0..columns).map(entries), &mut distinct[parity])
        });
        let sums = distinct[0].len().max(distinct[1].len());
        if 3 * sums > 2 * columns {
            return Ok(None);
        }
        let matrix = table([rows, sums], |row, sum| distinct[row % 2].get(sum).map_or(0.0, |column| column[row / 2]))?;
        Ok(Some(Self { folds, sums, matrix }))
    }

    pub fn scratch_floats(&self) -> usize {
        2 * self.sums * BLOCK_CHANNELS
    }
}

/// Lists in `distinct` the columns that differ by more than a sign, and returns each column's place among those.
fn fold(columns: impl Iterator<Item = Vec<f32>>, distinct: &mut Vec<Vec<f32>>) -> Vec<Fold> {
    let mut places = HashMap::new();
    let place_of = |mut column: Vec<f32>| {
        let sign = column.iter().find(|&&entry| entry != 0.0).map_or(1.0, |entry| entry.signum());
        // Adding zero gives every zero the same sign.
        column.iter_mut().for_each(|entry| *entry = sign * *entry + 0.0);
        let bits = Vec::from_iter(column.iter().map(|entry| entry.to_bits()));
        let place = places.entry(bits).or_insert_with(|| {
            distinct.push(column);
            distinct.len() - 1
        });
        (*place, sign)
    };
    columns.map(place_of).collect()
}

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, axis: &Axis, folded: &Folded, scratch: &Scratch) {
    let lines = tile_count(memory, fused.tiles) * axis.outer() * axis.inner;
    let cost = axis.matrix.shape()[0] * (folded.sums + 32) * fused.shape.channels.next_multiple_of(isa.lanes());
    parallel_for(lines, cost, &|line| {
        let line = Line::new(memory, fused, axis, line);
        isa.dispatch(Item { memory, fused, axis, folded, line, scratch: &mut scratch.own() });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    axis: &'a Axis,
    folded: &'a Folded,
    line: Line,
    scratch: &'a mut [f32],
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { memory, fused, axis, folded, line, scratch } = self;
        let [rows, columns] = axis.matrix.shape();
        let source = memory.view(&axis.sources[0]);
        let mut block = Block::new::<S>(0, fused.shape.channels);
        for channel_block in 0..fused.shape.channels.div_ceil(BLOCK_CHANNELS) {
            block.take_channels::<S>(channel_block, fused.shape.channels);
            let width = block.width;
            let each = folded.sums * width;
            scratch[..2 * each].fill(0.0);
            for column in 0..columns {
                let first = source.offset(line.sample, line.source(column), block.channels.start);
                let inputs = vectors::<S>(source.values.read(first, width));
                for (parity, folds) in folded.folds.iter().enumerate() {
                    let (place, sign) = folds[column];
                    let sums = vectors_mut::<S>(&mut scratch[parity * each + place * width..]);
                    for (sum, &input) in sums.iter_mut().zip(inputs) {
                        *sum = simd.mul_add_e_f32s(simd.splat_f32s(sign), input, *sum);
                    }
                }
            }
            for first in (0..rows).step_by(2 * BLOCK_CELLS).flat_map(|even| even..rows.min(even + 2)) {
                let own_rows = (first..rows).step_by(2).take(BLOCK_CELLS);
                begin(&mut block, own_rows.map(|row| (line.sample, line.target(row))));
                let term = Term {
                    left: &folded.matrix,
                    starts: starts(&block, |index| (first + 2 * index) * folded.sums),
                    stride: 1,
                    depth: folded.sums,
                    right: &scratch[first % 2 * each..],
                    pitch: width,
                };
                term.add_to(simd, &mut block);
                block.run(simd, memory, &fused.epilogue);
            }
        }
    }
}
