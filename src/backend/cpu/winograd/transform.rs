//! The three transforms of Winograd's F(4, 3), along one axis (Lavin and Gray, 2016).
//!
//! The polynomials are evaluated at 0, ±A, ±B and infinity. These points lose fewer bits in f32 than the usual
//! ±1 and ±2, and all their products are exact.

use pulp::Simd;

pub const OUTPUTS: usize = 4;
pub const POINTS: usize = 6;
const A: f32 = 0.625;
const B: f32 = 1.5;

pub fn weights(taps: [f64; 3]) -> [f64; POINTS] {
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
pub fn inputs<S: Simd>(simd: S, d: [S::f32s; POINTS]) -> [S::f32s; POINTS] {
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
pub fn outputs<S: Simd>(simd: S, m: [S::f32s; POINTS]) -> [S::f32s; OUTPUTS] {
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
