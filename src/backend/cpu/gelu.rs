//! GELU, x·Φ(x), on vectors.
//!
//! Φ(x) - ½ is x·P(x²)/Q(x²), a minimax fit on |x| ≤ 5.5 whose own error is under 1e-8. Beyond that, Φ is 0 or 1
//! in f32. It needs one division and no exponential. `kernels/epilogue.cuh` has the same coefficients.

use pulp::Simd;

const LIMIT: f32 = 5.5;
/// Highest power first.
const NUMERATOR: [f32; 6] = [2.274_933_6e-8, 6.352_132_5e-6, 1.688_270_7e-4, 4.677_269e-3, 3.385_278e-2, 0.398_942_23];
const DENOMINATOR: [f32; 6] = [1.197_504e-6, 7.364_798e-5, 1.884_452_7e-3, 2.864_594_8e-2, 0.251_522_24, 1.0];

#[inline(always)]
fn polynomial<S: Simd>(simd: S, coefficients: [f32; 6], x: S::f32s) -> S::f32s {
    let mut sum = simd.splat_f32s(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = simd.mul_add_e_f32s(sum, x, simd.splat_f32s(coefficient));
    }
    sum
}

#[inline(always)]
pub fn gelu<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let clamped = simd.min_f32s(simd.max_f32s(x, simd.splat_f32s(-LIMIT)), simd.splat_f32s(LIMIT));
    let square = simd.mul_f32s(clamped, clamped);
    let ratio = simd.div_f32s(polynomial(simd, NUMERATOR, square), polynomial(simd, DENOMINATOR, square));
    simd.mul_f32s(x, simd.mul_add_e_f32s(clamped, ratio, simd.splat_f32s(0.5)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gelu_is_within_a_few_roundings_of_erf_and_keeps_nan() {
        for x in (-200_000..=200_000).map(|step| step as f32 * 1e-4) {
            let exact = f64::from(x) * (1.0 + libm::erf(f64::from(x) / 2_f64.sqrt())) / 2.0;
            assert!((f64::from(gelu(pulp::Scalar, x)) - exact).abs() <= 4e-7 * f64::from(x.abs()), "at {x}");
        }
        assert!(gelu(pulp::Scalar, f32::NAN).is_nan());
    }
}
