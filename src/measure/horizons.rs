//! How long a rollout stays correlated with the truth.

use serde::Serialize;

use super::statistics::{mean, pearson};

/// The thresholds of the correlation, in hundredths.
const THRESHOLDS: std::ops::RangeInclusive<u32> = 70..=99;

#[derive(Clone, Serialize)]
pub struct Horizon {
    pub threshold: f64,
    pub mean: f64,
    pub worst: f64,
}

/// Returns the mean correlation of the channels that vary. Taken together, channels of different offsets or sizes would
/// correlate whatever their cells held.
pub fn correlation(found: &[f32], truth: &[f32], cells: usize) -> Option<f64> {
    let each = Vec::from_iter(found.chunks(cells).zip(truth.chunks(cells)).filter_map(|(a, b)| pearson(a, b)));
    (!each.is_empty()).then(|| mean(&each))
}

/// Adds one of `count` rollouts, by the correlation of each of its frames. One that never falls under a threshold
/// counts as its whole length.
pub fn add(horizons: &mut Vec<Horizon>, correlations: &[Option<f64>], dt: f64, count: usize) {
    if horizons.is_empty() {
        let empty = |hundredths| Horizon { threshold: f64::from(hundredths) / 100.0, mean: 0.0, worst: f64::MAX };
        horizons.extend(THRESHOLDS.map(empty));
    }
    for Horizon { threshold, mean, worst } in horizons {
        let falls = |correlation: &Option<f64>| correlation.is_some_and(|rho| rho < *threshold);
        let time = dt * correlations.iter().position(falls).map_or(correlations.len(), |frame| frame + 1) as f64;
        *mean += time / count as f64;
        *worst = worst.min(time);
    }
}
