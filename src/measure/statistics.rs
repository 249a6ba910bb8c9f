//! Means, their confidence intervals, and correlations.

use crate::random::Stream;

const RESAMPLES: usize = 2000;

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// A 95% bootstrap interval for Σ `values` / Σ `weights`. Frames of one trajectory are not independent, so whole
/// `groups` are drawn. One group gives no interval.
pub fn ratio_interval(values: &[f64], weights: &[f64], groups: &[usize]) -> Option<[f64; 2]> {
    let mut sums = std::collections::BTreeMap::<usize, [f64; 2]>::new();
    for ((value, weight), group) in values.iter().zip(weights).zip(groups) {
        let sum = sums.entry(*group).or_default();
        *sum = [sum[0] + value, sum[1] + weight];
    }
    let (sums, mut random) = (Vec::from_iter(sums.into_values()), Stream::new(0, 0));
    let resample = |_| {
        let drawn = sums.iter().map(|_| sums[random.below(sums.len())]);
        let [value, weight] = drawn.fold([0.0; 2], |sum, group| [sum[0] + group[0], sum[1] + group[1]]);
        value / weight
    };
    let mut ratios = Vec::from_iter((0..RESAMPLES).map(resample));
    ratios.sort_by(f64::total_cmp);
    (sums.len() > 1).then(|| [ratios[RESAMPLES / 40], ratios[RESAMPLES - 1 - RESAMPLES / 40]])
}

/// Spearman's ρ. Equal values share their mean rank, and a constant list has no correlation.
pub fn spearman(first: &[f32], second: &[f32]) -> Option<f64> {
    let ranks = |values: &[f32]| {
        let mut sorted = values.to_vec();
        sorted.sort_by(f32::total_cmp);
        let rank = |value: &f32| {
            sorted.partition_point(|other| other < value) + sorted.partition_point(|other| other <= value)
        };
        Vec::from_iter(values.iter().map(|value| rank(value) as f64))
    };
    pearson(&ranks(first), &ranks(second))
}

pub fn pearson<T: Copy + Into<f64>>(first: &[T], second: &[T]) -> Option<f64> {
    let [a, b] = [first, second].map(|values| {
        let centre = values.iter().map(|&value| value.into()).sum::<f64>() / values.len() as f64;
        Vec::from_iter(values.iter().map(|&value| value.into() - centre))
    });
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    Some(dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()).filter(|rho| rho.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spearman_sees_only_the_order_and_shares_tied_ranks() {
        assert_eq!(spearman(&[1.0, 2.0, 3.0], &[900.0, 0.2, 0.1]), Some(-1.0));
        assert!((spearman(&[1.0, 2.0, 2.0, 3.0], &[1.0, 2.0, 3.0, 4.0]).unwrap() - 0.9_f64.sqrt()).abs() < 1e-12);
        assert_eq!(spearman(&[1.0, 1.0], &[1.0, 2.0]), None);
    }

    #[test]
    fn an_interval_has_the_width_of_its_groups_however_many_frames_repeat_them() {
        let groups = Vec::from_iter((0..4000).map(|frame| frame % 400));
        let values = Vec::from_iter(groups.iter().map(|&group| (group % 2) as f64));
        let [low, high] = ratio_interval(&values, &[1.0; 4000], &groups).unwrap();
        // The standard error of 400 fair coins is 0.025.
        assert!((low - 0.451).abs() < 0.006 && (high - 0.549).abs() < 0.006, "{low} {high}");
        assert_eq!(ratio_interval(&[1.0, 2.0], &[1.0, 1.0], &[7, 7]), None);
    }
}
