//! Turns difficulties and a budget into depths, by highest averages.
//!
//! Step j + 1 of patch i has the priority d_i^γ / (j + ½), and the highest priorities win. The code ranks by
//! d_i / (j + ½)^(1/γ) instead, which is the same order. That is one IEEE division, so every backend gives the
//! same depths for the same difficulties. Ties go to the lower j, then to the lower patch.

/// (j + ½)^(1/γ) for each step.
pub fn divisors(gamma: f64, max_depth: usize) -> Vec<f32> {
    (0..max_depth).map(|step| (step as f64 + 0.5).powf(1.0 / gamma) as f32).collect()
}

/// The steps that a mean of `budget` a patch comes to.
pub fn steps_for(budget: f64, patches: usize) -> usize {
    (budget * patches as f64).round() as usize
}

/// Whether a difficulty may be used: it must not be negative, infinite or NaN.
pub fn is_valid(difficulty: f32) -> bool {
    (0.0..f32::INFINITY).contains(&difficulty)
}

/// Appends the priority of each step, as `[step, patch]`.
pub fn averages(difficulty: &[f32], divisors: &[f32], priorities: &mut Vec<f32>) {
    priorities.extend(divisors.iter().flat_map(|divisor| difficulty.iter().map(move |value| value.abs() / divisor)));
}

/// Fills `depths` so that they sum to `steps`, or to the most that the patches can take. `priorities` is
/// `[sample, step, patch]` for the samples that share the budget, each of `patches`. `keys` is scratch.
pub fn allocate(priorities: &[f32], patches: usize, steps: usize, keys: &mut Vec<u64>, depths: &mut [u32]) {
    let max_depth = priorities.len() / depths.len();
    keys.clear();
    for (line, priorities) in priorities.chunks(patches).enumerate() {
        let sample = line / max_depth;
        let step = line % max_depth;
        // Ties go to the earlier step, and then to the lower sample and patch.
        let first = (step * depths.len() + sample * patches) as u64;
        // The bits of a non-negative float order as it does. Inverting them puts the winners first.
        keys.extend(
            priorities.iter().zip(first..).map(|(priority, index)| u64::from(!priority.to_bits()) << 32 | index),
        );
    }
    if steps < keys.len() {
        keys.select_nth_unstable(steps);
    }
    depths.fill(0);
    for &key in keys.iter().take(steps) {
        depths[key as u32 as usize % depths.len()] += 1;
    }
}

/// Gives each patch its steps whose priority is at least `threshold`. `priorities` is `[step, patch]`.
pub fn take_above(priorities: &[f32], threshold: f32, depths: &mut [u32]) {
    depths.fill(0);
    for step in priorities.chunks(depths.len()) {
        depths.iter_mut().zip(step).for_each(|(depth, &priority)| *depth += u32::from(priority >= threshold));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::adapt::within;

    fn depths(difficulty: &[f32], gamma: f64, cap: usize, steps: usize) -> Option<Vec<u32>> {
        let (mut depths, mut priorities) = (vec![7; difficulty.len()], Vec::new());
        averages(difficulty, &divisors(gamma, cap), &mut priorities);
        allocate(&priorities, difficulty.len(), steps, &mut Vec::new(), &mut depths);
        difficulty.iter().copied().all(is_valid).then_some(depths)
    }

    /// Wide ranges, with many ties and zeros.
    fn difficulties() -> impl Strategy<Value = Vec<f32>> {
        let value = prop_oneof![within(0.0..10.0), (0..4_u8).prop_map(f32::from), prop::num::f32::POSITIVE];
        prop::collection::vec(value, 1..40)
    }

    proptest! {
        #[test]
        fn each_further_step_is_spent_once_within_the_cap(d in difficulties(), gamma in 0.1..4.0, cap in 1..9_usize) {
            let mut before = vec![0; d.len()];
            for steps in 0..=d.len() * cap {
                let now = depths(&d, gamma, cap, steps).unwrap();
                prop_assert_eq!(now.iter().sum::<u32>() as usize, steps);
                prop_assert!(now.iter().zip(&before).all(|(now, before)| before <= now && *now as usize <= cap));
                before = now;
            }
        }

        #[test]
        fn no_step_left_out_outranks_one_that_was_taken(
            d in prop::collection::vec(within(1e-3..10.0), 1..40), gamma in 0.1..4.0, share in 0.0..1.0,
        ) {
            let k = depths(&d, gamma, 8, (share * (8 * d.len()) as f64) as usize).unwrap();
            let priority = |patch: usize, step: u32| f64::from(d[patch]).powf(gamma) / (f64::from(step) + 0.5);
            let taken = (0..d.len()).filter(|&i| k[i] > 0).map(|i| priority(i, k[i] - 1)).fold(f64::MAX, f64::min);
            let left = (0..d.len()).filter(|&i| k[i] < 8).map(|i| priority(i, k[i])).fold(0.0, f64::max);
            prop_assert!(left <= taken * (1.0 + 1e-6));
        }

        #[test]
        fn equal_or_zero_difficulties_give_uniform_depth(
            value in prop_oneof![Just(0.0), Just(-0.0), within(0.0..5.0)], patches in 1..30_usize, share in 0.0..1.0,
        ) {
            let steps = (share * (4 * patches) as f64) as usize;
            let even = (0..patches).map(|patch| (steps / patches + usize::from(patch < steps % patches)) as u32);
            prop_assert_eq!(depths(&vec![value; patches], 0.5, 4, steps).unwrap(), even.collect::<Vec<_>>());
        }

        #[test]
        fn nan_infinity_and_negatives_are_refused(
            mut d in difficulties(), at: prop::sample::Index,
            bad in prop::sample::select(vec![f32::NAN, -f32::NAN, f32::INFINITY, -1.0]),
        ) {
            *at.get_mut(&mut d) = bad;
            prop_assert_eq!(depths(&d, 1.0, 4, 1), None);
        }
    }

    #[test]
    fn a_tie_goes_to_the_lower_step_before_the_lower_patch() {
        // The second step of patch 0 and the first of patch 1 both have priority 2.
        assert_eq!(depths(&[3.0, 1.0], 1.0, 4, 2).unwrap(), [1, 1]);
    }
}
