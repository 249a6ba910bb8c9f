//! The three transforms of Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).
//!
//! The transforms round each cell of a square differently, and would stir a field at rest. So they see only how the
//! inputs differ from one of them, the square's level, which has a product of its own.
//!
//! The polynomials are evaluated at 0, ±A, ±B and infinity. These points lose fewer bits in f32 than the usual
//! ±1 and ±2, and all their products are exact.

use std::hint::black_box;
use std::sync::atomic::{Ordering, compiler_fence};

use pulp::Simd;

use crate::backend::cpu::simd::{vectors, vectors_mut};
use crate::domain::ONE_CELL;
use crate::model::shape::ConvGeometry;

pub const OUTPUTS: usize = 4;
pub const POINTS: usize = 6;
/// The points of a square, each of which has a product of its own. They are counted column by column.
pub const PLANES: usize = POINTS * POINTS;
/// The level's product comes after theirs.
pub const PRODUCTS: usize = PLANES + 1;
const A: f32 = 0.625;
const B: f32 = 1.5;

pub fn suits(ConvGeometry { kernel, stride, groups, transposed, .. }: ConvGeometry) -> bool {
    matches!(kernel, [1 | 3, 3, 3]) && (stride, groups, transposed) == (ONE_CELL, 1, false)
}

/// The input, the output and the taps of each 3×3 filter among the `values` of some whole outputs. The inputs are the
/// channels of each of the kernel's planes in turn.
pub fn filters(geometry: ConvGeometry, values: &[f32]) -> impl Iterator<Item = (usize, usize, &[f32; 9])> {
    let ConvGeometry { inputs: channels, kernel: [planes, ..], .. } = geometry;
    let input_of = move |filter: usize| filter % planes * channels + filter / planes % channels;
    let all = values.as_chunks().0.iter().enumerate();
    all.map(move |(filter, taps)| (input_of(filter), filter / (planes * channels), taps))
}

/// A filter's weight in each product.
pub fn weights(taps: &[f32; 9]) -> [f32; PRODUCTS] {
    let rows = [0, 3, 6].map(|row| weights_along([0, 1, 2].map(|tap| taps[row + tap].into())));
    let columns: [_; POINTS] = std::array::from_fn(|x| weights_along(rows.map(|row| row[x])));
    let sum = taps.iter().map(|&tap| f64::from(tap)).sum();
    std::array::from_fn(|product| *columns.as_flattened().get(product).unwrap_or(&sum) as f32)
}

/// The values between the transforms along the two axes. They are too many for the registers, and the compiler would
/// copy them about the stack if it could see them, so each transform hides them.
#[repr(align(64))]
pub struct Halfway<S: Simd>([[S::f32s; POINTS]; POINTS]);

impl<S: Simd> Halfway<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self([[simd.splat_f32s(0.0); POINTS]; POINTS])
    }

    /// Transforms the six rows that `row_of` gives, and writes a vector for each product, `plane` floats apart.
    #[inline(always)]
    pub fn inputs(&mut self, simd: S, row_of: impl Fn(usize) -> [S::f32s; POINTS], target: &mut [f32], plane: usize) {
        assert!(target.len() >= PLANES * plane + S::F32_LANES);
        let level = row_of(1)[1];
        vectors_mut::<S>(&mut target[PLANES * plane..][..S::F32_LANES])[0] = level;
        for (y, row) in self.0.iter_mut().enumerate() {
            let mut differences = row_of(y);
            differences.iter_mut().for_each(|value| *value = simd.sub_f32s(*value, level));
            *row = inputs_along(simd, differences);
            compiler_fence(Ordering::SeqCst);
        }
        let (rows, mut slot) = black_box((&self.0, target.as_mut_ptr()));
        for x in 0..POINTS {
            for value in &inputs_along(simd, column(rows, x)) {
                // SAFETY: the last product's vector is within the target.
                unsafe { slot.cast::<S::f32s>().write_unaligned(*value) };
                slot = slot.wrapping_add(plane);
            }
            compiler_fence(Ordering::SeqCst);
        }
    }

    /// Gives `visit` each row of a square, from its `bias` and a vector of sums for each product, `plane` floats apart.
    #[inline(always)]
    pub fn outputs(
        &mut self,
        simd: S,
        sums: &[f32],
        plane: usize,
        bias: S::f32s,
        mut visit: impl FnMut(usize, &[S::f32s; OUTPUTS]),
    ) {
        assert!(sums.len() >= PLANES * plane + S::F32_LANES);
        let mut next = black_box(sums.as_ptr());
        for column in &mut self.0 {
            let mut points = [simd.splat_f32s(0.0); POINTS];
            for point in &mut points {
                // SAFETY: the last product's vector is within the sums.
                *point = unsafe { next.cast::<S::f32s>().read_unaligned() };
                next = next.wrapping_add(plane);
            }
            [column[0], column[1], column[2], column[3]] = outputs_along(simd, points);
            compiler_fence(Ordering::SeqCst);
        }
        let level = simd.add_f32s(vectors::<S>(&sums[PLANES * plane..][..S::F32_LANES])[0], bias);
        let columns = black_box(&self.0);
        for y in 0..OUTPUTS {
            let mut row = outputs_along(simd, column(columns, y));
            row.iter_mut().for_each(|value| *value = simd.add_f32s(*value, level));
            visit(y, &row);
            compiler_fence(Ordering::SeqCst);
        }
    }
}

#[inline(always)]
fn column<T: Copy>(rows: &[[T; POINTS]; POINTS], x: usize) -> [T; POINTS] {
    [rows[0][x], rows[1][x], rows[2][x], rows[3][x], rows[4][x], rows[5][x]]
}

fn weights_along(taps: [f64; 3]) -> [f64; POINTS] {
    let points = [0.0, A, -A, B, -B].map(f64::from);
    std::array::from_fn(|index| match points.get(index) {
        Some(&at) => {
            let others: f64 = points.iter().filter(|&&other| other != at).map(|other| at - other).product();
            (taps[0] + at * (taps[1] + at * taps[2])) / others
        }
        None => taps[2],
    })
}

/// `factor * x + y`.
#[inline(always)]
fn fma<S: Simd>(simd: S, factor: f32, x: S::f32s, y: S::f32s) -> S::f32s {
    simd.mul_add_e_f32s(simd.splat_f32s(factor), x, y)
}

#[inline(always)]
fn inputs_along<S: Simd>(simd: S, d: [S::f32s; POINTS]) -> [S::f32s; POINTS] {
    let even_a = fma(simd, -B * B, d[2], d[4]);
    let odd_a = fma(simd, -B * B, d[1], d[3]);
    let even_b = fma(simd, -A * A, d[2], d[4]);
    let odd_b = fma(simd, -A * A, d[1], d[3]);
    [
        fma(simd, A * A * B * B, d[0], fma(simd, -(A * A + B * B), d[2], d[4])),
        fma(simd, A, odd_a, even_a),
        fma(simd, -A, odd_a, even_a),
        fma(simd, B, odd_b, even_b),
        fma(simd, -B, odd_b, even_b),
        fma(simd, A * A * B * B, d[1], fma(simd, -(A * A + B * B), d[3], d[5])),
    ]
}

#[inline(always)]
fn outputs_along<S: Simd>(simd: S, m: [S::f32s; POINTS]) -> [S::f32s; OUTPUTS] {
    let even_a = simd.add_f32s(m[1], m[2]);
    let odd_a = simd.sub_f32s(m[1], m[2]);
    let even_b = simd.add_f32s(m[3], m[4]);
    let odd_b = simd.sub_f32s(m[3], m[4]);
    [
        simd.add_f32s(m[0], simd.add_f32s(even_a, even_b)),
        fma(simd, A, odd_a, simd.mul_f32s(simd.splat_f32s(B), odd_b)),
        fma(simd, A * A, even_a, simd.mul_f32s(simd.splat_f32s(B * B), even_b)),
        fma(simd, A * A * A, odd_a, fma(simd, B * B * B, odd_b, m[5])),
    ]
}
