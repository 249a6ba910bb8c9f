//! What adaptivity could gain, from where the base's error lies and how fast a step removes it.
//!
//! The ATCA paper has a patch's error fall as c·k^-β. Here the base counts as the first step, so it is c·(1 + k)^-β
//! and a patch may rest.

use serde::Serialize;

use super::statistics::mean;
use crate::adapt::allocate::{allocate, averages, steps_for};
use crate::domain::Array;

/// Errors as shares of the base's.
#[derive(Clone, Copy, Serialize)]
pub struct Expected {
    pub budget: f64,
    pub uniform: f64,
    /// What the best allocation for the true errors leaves.
    pub adaptive: f64,
}

/// The least-squares β, from pairs of a uniform depth and the share of the base's error that it leaves.
pub fn decay_rate(shares: impl Iterator<Item = (f64, f64)>) -> Option<f64> {
    let logarithms = shares.map(|(depth, share)| (depth.ln_1p(), share.ln()));
    let (product, square) = logarithms.fold((0.0, 0.0), |sums, (x, y)| (sums.0 + x * y, sums.1 + x * x));
    Some(-product / square).filter(|rate| rate.is_finite())
}

fn squares(errors: &[f32]) -> Vec<f32> {
    errors.iter().map(|error| error * error).collect()
}

fn total(squares: &[f32]) -> f64 {
    squares.iter().map(|&square| f64::from(square)).sum()
}

/// The mean share of a sample's squared error that its worst `share` of the patches holds.
pub fn concentration(patch_errors: &Array, share: f64) -> f64 {
    let of_sample = |errors: &[f32]| {
        let mut squares = squares(errors);
        squares.sort_by(|a, b| b.total_cmp(a));
        let worst = share * squares.len() as f64;
        let rest = &squares;
        let held = total(&rest[..worst as usize]) + worst.fract() * f64::from(rest[worst as usize]);
        Some(held / total(&squares)).filter(|share| share.is_finite())
    };
    mean(&Vec::from_iter(patch_errors.rows().filter_map(of_sample)))
}

/// `errors` weights the samples: it has the base's relative error for each row of `patch_errors`.
pub fn expected(patch_errors: &Array, errors: &[f64], rate: f64, max_depth: usize, budget: f64) -> Expected {
    let left = |depth: usize| (1.0 + depth as f64).powf(-2.0 * rate);
    let divisors = Vec::from_iter((0..max_depth).map(|step| (left(step) - left(step + 1)).recip() as f32));
    let of_sample = |(patches, error): (&[f32], &f64)| {
        let (squares, mut priorities, mut depths) = (squares(patches), Vec::new(), vec![0; patches.len()]);
        averages(&squares, &divisors, &mut priorities);
        allocate(&priorities, patches.len(), steps_for(budget, patches.len()), &mut Vec::new(), &mut depths);
        let after: f64 =
            squares.iter().zip(depths).map(|(&square, depth)| f64::from(square) * left(depth as usize)).sum();
        error * (after / total(&squares).max(f64::MIN_POSITIVE)).sqrt()
    };
    let adaptive = mean(&Vec::from_iter(patch_errors.rows().zip(errors).map(of_sample))) / mean(errors);
    Expected { budget, uniform: (1.0 + budget).powf(-rate), adaptive }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exact_power_law_gives_back_its_rate() {
        let shares = [1.0, 2.0, 4.0].map(|depth: f64| (depth, (1.0 + depth).powf(-0.7)));
        assert!((decay_rate(shares.into_iter()).unwrap() - 0.7).abs() < 1e-12);
        assert_eq!(decay_rate([(0.0, 1.0)].into_iter()), None);
    }

    #[test]
    fn error_on_a_quarter_of_the_patches_gets_four_times_the_steps_and_even_error_gains_nothing() {
        for (errors, held, depth) in [([0.0, 0.0, 3.0, 0.0], 1.0, 4.0), ([2.0; 4], 0.25, 1.0)] {
            let errors = Array::new([1, 4], errors.to_vec()).unwrap();
            let Expected { uniform, adaptive, .. } = expected(&errors, &[0.1], 0.5, 8, 1.0);
            assert!(
                (uniform - 0.5_f64.sqrt()).abs() < 1e-12 && (adaptive - (1.0_f64 + depth).powf(-0.5)).abs() < 1e-12
            );
            assert_eq!((concentration(&errors, 0.25), concentration(&errors, 0.125)), (held, held / 2.0));
        }
    }
}
