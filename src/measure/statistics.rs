//! Means, their confidence intervals, and correlations.

/// Data that weighs as less than this many equal draws has no interval.
const MIN_DRAWS: f64 = 1.5;

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Returns the half-width of a 95% interval for the logarithm of a product of sums, such as a ratio of two errors. Each
/// factor is a power, and the term that each independent draw adds to its sum.
///
/// This is the delta method with Student's t. Draws count by their share of the sums, as in Kish's effective sample
/// size, so any number of faint ones leaves the interval as it is.
pub fn half_width(factors: &[(f64, Vec<f64>)]) -> Option<f64> {
    let mut influences = vec![0.0; factors[0].1.len()];
    let mut shares = influences.clone();
    for (power, terms) in factors {
        let total: f64 = terms.iter().sum();
        for (draw, term) in terms.iter().enumerate() {
            influences[draw] += power * term / total;
            shares[draw] += term / total / factors.len() as f64;
        }
    }
    let squares = |values: &[f64]| values.iter().map(|value| value * value).sum::<f64>();
    let draws = squares(&shares).recip();
    let variance = squares(&influences) * draws / (draws - 1.0);
    Some(students_t(draws - 1.0) * variance.sqrt()).filter(|width| draws >= MIN_DRAWS && width.exp().is_finite())
}

/// Returns the 97.5th percentile, to within 2%. The series is Cornish and Fisher's, with its last term fitted to one
/// degree of freedom.
fn students_t(freedom: f64) -> f64 {
    [3.0, 2.56, 2.82, 2.37, 1.96].iter().fold(0.0, |sum, coefficient| sum / freedom + coefficient)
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
    fn an_interval_holds_the_true_ratio_about_nineteen_times_in_twenty_with_few_and_unequal_draws() {
        let mut random = crate::random::Stream::new(1, 0);
        for draws in [4, 8, 64] {
            let mut covers = || {
                let sizes = Vec::from_iter((0..draws).map(|_| random.normal().exp()));
                let [above, below] = [0; 2].map(|_| Vec::from_iter(sizes.iter().map(|x| x * random.uniform(0.5, 1.5))));
                let found = (above.iter().sum::<f64>() / below.iter().sum::<f64>()).ln();
                half_width(&[(1.0, above), (-1.0, below)]).is_none_or(|width| found.abs() <= width)
            };
            let covered = (0..2000).filter(|_| covers()).count();
            assert!((1860..1995).contains(&covered), "{covered} of 2000 with {draws} draws");
        }
        assert_eq!(half_width(&[(1.0, vec![1.0, 1e-9]), (-1.0, vec![2.0, 1e-9])]), None);
    }
}
