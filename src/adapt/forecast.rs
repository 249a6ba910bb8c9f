//! Allocation from forecasts: each patch's error after 0, 1, 2, ... steps, as `[depth, patch]`.
//!
//! A step's priority is the squared error that it removes, over its cost. A step that only prepares for a better one
//! shares that one's gain, so priorities never rise with depth. No sum follows a product, so every backend gets the
//! same bits.

/// Appends the priority of each of the first `steps` steps, as `[step, patch]`. `costs` has that of each depth.
pub fn gains(errors: &[f32], costs: &[f32], patches: usize, steps: usize, priorities: &mut Vec<f32>) {
    let first = priorities.len();
    let levels = errors.len() / patches;
    for index in 0..steps * patches {
        let mean_gain = |further: usize| {
            let now = errors[index];
            let then = errors[index + further * patches];
            (now - then) * (now + then) / (costs[index / patches + further] - costs[index / patches])
        };
        let best =
            (1..levels - index / patches).map(mean_gain).fold(0.0, |best, gain| if gain > best { gain } else { best });
        priorities.push(if index < patches { best } else { best.min(priorities[first + index - patches]) });
    }
}

/// Takes steps in order of priority until the summed squared error is at most `allowed`, and says whether it is. If it
/// cannot be, every step that gains anything is taken. Steps of equal priority go together.
pub fn meet(errors: &[f32], priorities: &[f32], allowed: f64, depths: &mut [u32]) -> bool {
    let patches = depths.len();
    let mut is_met = |least: u32| {
        let mut sum = 0.0;
        for (patch, depth) in depths.iter_mut().enumerate() {
            *depth = priorities[patch..].iter().step_by(patches).filter(|gain| gain.to_bits() >= least).count() as u32;
            sum += f64::from(errors[*depth as usize * patches + patch]).powi(2);
        }
        sum <= allowed
    };
    // The bits of a positive float order as it does.
    let least = (0..31).rev().fold(0, |least, bit| least | u32::from(is_met(least | 1 << bit)) << bit);
    is_met(least.max(1))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn priorities(errors: &[f32], patches: usize) -> Vec<f32> {
        let mut priorities = Vec::new();
        gains(errors, &[0.0, 1.0, 2.0, 3.0, 4.0], patches, errors.len() / patches - 1, &mut priorities);
        priorities
    }

    #[test]
    fn a_step_that_stalls_shares_the_next_ones_gain_and_one_that_harms_has_none() {
        assert_eq!(priorities(&[5.0, 5.0, 3.0, 2.0, 4.0], 1), [8.0, 8.0, 5.0, 0.0]);
    }

    #[test]
    fn a_dear_step_that_pays_better_lifts_the_cheap_one_before_it() {
        let mut priorities = Vec::new();
        gains(&[5.0, 5.0, 4.0, 3.0, 0.0, 1.0], &[0.0, 4.0, 5.0], 2, 2, &mut priorities);
        assert_eq!(priorities, [5.0, 4.8, 5.0, 4.8]);
    }

    proptest! {
        #[test]
        fn no_fewer_steps_meet_the_tolerance(
            errors in prop::collection::vec(crate::adapt::within(0.01..1.0), 12), allowed in 0.0..2.0,
        ) {
            let (mut depths, squared) = ([0; 3], |depths: &[u32]| -> f64 {
                depths.iter().enumerate().map(|(patch, &k)| f64::from(errors[3 * k as usize + patch]).powi(2)).sum()
            });
            let met = meet(&errors, &priorities(&errors, 3), allowed, &mut depths);
            let every = (0..64).map(|code| [code % 4, code / 4 % 4, code / 16]);
            prop_assert_eq!(met, every.clone().any(|other| squared(&other) <= allowed));
            prop_assert_eq!(met, squared(&depths) <= allowed);
            // Nothing as cheap does better.
            let steps: u32 = depths.iter().sum();
            let rivals = every.filter(|other| other.iter().sum::<u32>() <= steps);
            prop_assert!(rivals.into_iter().all(|other| squared(&other) > squared(&depths) - 1e-6));
        }
    }
}
