//! The depths that a synthetic preset is given, since its seeded estimator means nothing.

use super::allocate::{allocate, averages, divisors};
use crate::random::Stream;

/// The depths of the active quarter of 64 patches at budget 1.
const PROFILE: [u8; 16] = [8, 8, 7, 6, 5, 5, 4, 4, 3, 3, 3, 2, 2, 2, 1, 1];
const MEAN_ACTIVE_DEPTH: usize = 4;

/// Depths that sum to `steps`, scattered differently in each sample. Other budgets stretch the profile over
/// more or fewer patches.
pub fn depths(patches: usize, steps: usize, max_depth: usize, seed: u64, sample: usize) -> Vec<u32> {
    let active = steps.div_ceil(MEAN_ACTIVE_DEPTH).min(patches);
    let mut difficulty = vec![0.0; patches];
    for (rank, value) in difficulty.iter_mut().take(active).enumerate() {
        *value = PROFILE[rank * PROFILE.len() / active].into();
    }
    let mut depths = vec![0; patches];
    let mut priorities = Vec::new();
    averages(&difficulty, &divisors(1.0, max_depth), &mut priorities);
    allocate(&priorities, patches, steps, &mut Vec::new(), &mut depths);
    Stream::new(seed, sample as u64).shuffle(&mut depths);
    depths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budget_one_gives_the_profile_in_different_places() {
        let [mut first, second] = [0, 1].map(|sample| depths(64, 64, 8, 0, sample));
        assert_ne!(first, second);
        first.sort_by(|a, b| b.cmp(a));
        assert_eq!(first[..17], [8, 8, 7, 6, 5, 5, 4, 4, 3, 3, 3, 2, 2, 2, 1, 1, 0]);
    }

    #[test]
    fn every_budget_is_met() {
        for steps in 0..=512 {
            assert_eq!(depths(64, steps, 8, 0, 0).iter().sum::<u32>() as usize, steps);
        }
    }
}
