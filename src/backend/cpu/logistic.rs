//! The logistic function, and with it SiLU and GELU's tanh form, in plain arithmetic that the compiler vectorises.

use std::f32::consts::LOG2_E;

/// ln 2 in two parts. The first has so few bits that its multiples are exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// Adding this rounds to a whole number, and leaves that number in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// For |x| ≤ 87: a power of two, times Taylor's series of a remainder within ln 2 / 2.
#[inline(always)]
fn exp(x: f32) -> f32 {
    let rounded = x * LOG2_E + ROUNDER;
    let rest = x - (rounded - ROUNDER) * LN_2[0] - (rounded - ROUNDER) * LN_2[1];
    let series = [120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .into_iter()
        .fold(1.0 / 720.0, |sum, factorial: f32| sum * rest + 1.0 / factorial);
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x.clamp(-87.0, 87.0)))
}

/// ½(1 + tanh t) is the sigmoid of 2t. `kernels/epilogue.cuh` has the same coefficients.
#[inline(always)]
pub fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(x * (1.595_769_2 + 0.071_354_814 * x * x))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sigmoid_is_within_a_few_roundings_and_keeps_nan() {
        for x in (-100_000..=100_000).map(|step| step as f32 * 1e-3) {
            let exact = 1.0 / (1.0 + f64::from(-x).exp());
            assert!((f64::from(sigmoid(x)) - exact).abs() <= 5e-7 * exact + 1e-37, "at {x}");
        }
        assert!(sigmoid(f32::NAN).is_nan());
    }
}
