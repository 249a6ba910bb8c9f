//! How far one array is from another.

use serde::Serialize;

/// Both measures are NaN if either array holds NaN.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Difference {
    pub relative_l2: f64,
    /// The largest difference over the largest expected value.
    pub worst_cell: f64,
}

/// The greater of two values, or NaN if either is.
fn greater(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}

impl Difference {
    pub fn between(found: &[f32], expected: &[f32]) -> Self {
        assert_eq!(found.len(), expected.len());
        let errors =
            || found.iter().zip(expected).map(|(&found, &expected)| (f64::from(found) - f64::from(expected)).abs());
        let sizes = || expected.iter().map(|&value| f64::from(value).abs());
        let ratio = |error: f64, size: f64| if error == 0.0 { 0.0 } else { error / size };
        Self {
            relative_l2: ratio(errors().map(|e| e * e).sum(), sizes().map(|s| s * s).sum()).sqrt(),
            worst_cell: ratio(errors().fold(0.0, greater), sizes().fold(0.0, greater)),
        }
    }

    pub fn worse(self, other: Self) -> Self {
        Self {
            relative_l2: greater(self.relative_l2, other.relative_l2),
            worst_cell: greater(self.worst_cell, other.worst_cell),
        }
    }

    pub fn is_within(self, tolerance: f64) -> bool {
        self.relative_l2 < tolerance && self.worst_cell < tolerance
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nan_never_agrees_and_neither_does_one_bad_cell() {
        let expected = vec![1.0; 1_000_000];
        for bad in [f32::NAN, 1.01] {
            let mut found = expected.clone();
            found[17] = bad;
            let difference = Difference::between(&found, &expected);
            assert!(!difference.is_within(1e-4));
            assert!(!difference.worse(Difference::default()).is_within(1e-4));
            assert!(!Difference::default().worse(difference).is_within(1e-4));
        }
        assert!(Difference::between(&expected, &expected).is_within(1e-9));
    }
}
