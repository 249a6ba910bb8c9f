//! The activations other than GELU, in plain arithmetic without branches, which the compiler vectorises.
//!
//! Each is within a few roundings of the true function, and keeps NaN.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};
use std::f64::consts::{FRAC_1_PI, FRAC_PI_2, PI};

use pulp::Simd;

/// ln 2 in two parts. The first has so few bits that its multiples are exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// Adding this rounds to a whole number, and leaves that number in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32;
const DOUBLE_ROUNDER: f64 = (3_u64 << 51) as f64;

/// Σ xⁿ / denominator n, with the highest power first.
#[inline(always)]
fn series<const N: usize>(x: f32, denominators: [f32; N]) -> f32 {
    let mut sum = 1.0 / denominators[0];
    for denominator in &denominators[1..] {
        sum = sum * x + 1.0 / denominator;
    }
    sum
}

/// For |x| ≤ 87, a power of two and a small `rest` such that eˣ = power · (1 + rest).
#[inline(always)]
fn exp_in_parts(x: f32) -> (f32, f32) {
    let rounded = x * LOG2_E + ROUNDER;
    let remainder = x - (rounded - ROUNDER) * LN_2[0] - (rounded - ROUNDER) * LN_2[1];
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    (power, remainder * series(remainder, [5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0]))
}

#[inline(always)]
fn bounded_exp(x: f32) -> f32 {
    let (power, rest) = exp_in_parts(x.clamp(-87.0, 87.0));
    power * (1.0 + rest)
}

/// A square overflows and underflows where the true value does.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let root = bounded_exp(0.5 * x);
    root * root
}

/// The exponential of each score's distance below the greatest. This one is written on vectors, for its fused products.
#[inline(always)]
pub fn softmax_weight<S: Simd>(simd: S, score: S::f32s, greatest: S::f32s) -> S::f32s {
    // Smaller weights make no difference, and their products would be subnormal, which is slow.
    let least = simd.splat_f32s(-60.0);
    let x = simd.sub_f32s(score, greatest);
    let x = simd.select_f32s(simd.less_than_f32s(x, least), least, x);
    // The low bits of this are the exponent's field of the nearest power of two.
    let rounded = simd.mul_add_e_f32s(x, simd.splat_f32s(LOG2_E), simd.splat_f32s(ROUNDER + 127.0));
    let exponent = simd.sub_f32s(rounded, simd.splat_f32s(ROUNDER + 127.0));
    let mut remainder = x;
    for part in LN_2 {
        remainder = simd.mul_add_e_f32s(exponent, simd.splat_f32s(-part), remainder);
    }
    let mut sum = simd.splat_f32s(1.0 / 5040.0);
    for denominator in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        sum = simd.mul_add_e_f32s(sum, remainder, simd.splat_f32s(1.0 / denominator));
    }
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    simd.mul_f32s(sum, simd.transmute_f32s_u32s(power))
}

/// eˣ − 1, for x ≤ 0.
#[inline(always)]
pub fn exp_minus_one(x: f32) -> f32 {
    let (power, rest) = exp_in_parts(x.clamp(-87.0, 0.0));
    power * rest + (power - 1.0)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + bounded_exp(-x))
}

/// ½(1 + tanh t) is the sigmoid of 2t. `kernels/epilogue.cuh` has the same coefficients.
#[inline(always)]
pub fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(x * (1.595_769_2 + 0.071_354_814 * x * x))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let decay = exp_minus_one(-2.0 * x.abs());
    (decay / (2.0 + decay)).copysign(x)
}

/// ln(1 + x) for −½ ≤ x ≤ 1, as twice an inverse hyperbolic tangent.
#[inline(always)]
fn log_one_plus(x: f32) -> f32 {
    let ratio = x / (2.0 + x);
    2.0 * ratio * series(ratio * ratio, [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0])
}

#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    let positive_part = if x > 0.0 { x } else { 0.0 };
    positive_part + log_one_plus(bounded_exp(-x.abs()))
}

/// A denormal counts as zero.
#[inline(always)]
pub fn log(x: f32) -> f32 {
    let exponent = x.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()).cast_signed() >> 23;
    let near_one = f32::from_bits(x.to_bits().wrapping_sub(exponent.cast_unsigned() << 23));
    let value = exponent as f32 * LN_2[0] + (exponent as f32 * LN_2[1] + log_one_plus(near_one - 1.0));
    let special = if x.abs() < f32::MIN_POSITIVE { f32::NEG_INFINITY } else { x };
    let special = if x <= -f32::MIN_POSITIVE { f32::NAN } else { special };
    if (f32::MIN_POSITIVE..f32::INFINITY).contains(&x) { value } else { special }
}

/// Half turns are taken away in f64, which is accurate wherever neighbouring f32 values lie less than a turn apart.
#[inline(always)]
pub fn sin(x: f32) -> f32 {
    let rounded = f64::from(x) * FRAC_1_PI + DOUBLE_ROUNDER;
    let rest = (f64::from(x) - (rounded - DOUBLE_ROUNDER) * PI).clamp(-FRAC_PI_2, FRAC_PI_2) as f32;
    let value = rest * series(-rest * rest, [39_916_800.0, 362_880.0, 5040.0, 120.0, 6.0, 1.0]);
    f32::from_bits(value.to_bits() ^ (rounded.to_bits() as u32) << 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    type Pair = (&'static str, fn(f32) -> f32, fn(f64) -> f64);
    const FUNCTIONS: [Pair; 7] = [
        ("exp", exp, f64::exp),
        ("exp - 1", |x| exp_minus_one(-x.abs()), |x| (-x.abs()).exp_m1()),
        ("sigmoid", sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        ("tanh", tanh, f64::tanh),
        ("softplus", softplus, |x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
        ("log", log, f64::ln),
        ("sin", sin, f64::sin),
    ];

    fn assert_close((name, function, exact): Pair, x: f32) {
        let found = f64::from(function(x));
        let exact = exact(x.into());
        let is_close = (found - exact).abs() <= 5e-7 * exact.abs() + 1e-37;
        assert!(
            is_close || found == f64::from(exact as f32) || found.is_nan() && exact.is_nan(),
            "{name}({x}) = {found}"
        );
    }

    #[test]
    fn a_softmax_weight_is_within_a_few_roundings_and_keeps_nan() {
        let weight = |x: f32| softmax_weight(pulp::Scalar, x, 0.0);
        for x in (0..=600_000).map(|step| step as f32 * -1e-4) {
            assert!((f64::from(weight(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "at {x}");
        }
        assert!(weight(f32::NAN).is_nan() && weight(f32::NEG_INFINITY) < 1e-26);
    }

    #[test]
    fn each_function_is_within_a_few_roundings() {
        let even = (-100_000..=100_000).map(|step| step as f32 * 1e-3);
        let scales = (-300..50).flat_map(|power| [-1.0, 1.0].map(|sign| sign * 10_f32.powf(power as f32 / 10.0)));
        for x in even.chain(scales) {
            FUNCTIONS.into_iter().for_each(|pair| assert_close(pair, x));
        }
    }

    #[test]
    fn nan_and_the_infinities_give_what_the_true_functions_give() {
        for x in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            FUNCTIONS.into_iter().for_each(|pair| assert_close(pair, x));
        }
    }
}
