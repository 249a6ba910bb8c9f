//! What one frame of a rollout takes from those before it: a share of their difficulties, and their unspent steps.
//!
//! Under one budget for a whole rollout, a frame's steps go by its summed difficulty. Later frames are not known yet,
//! so each is taken to be as hard as the mean of those so far. The last frame takes what is left.

use crate::adapt::control::Control;

/// `last` is read only after the first frame.
pub fn difficulty(control: &Control, fresh: f64, last: f64) -> f64 {
    let carry = f64::from(control.carry);
    if control.time > 0 && carry > 0.0 { (1.0 - carry) * fresh + carry * last } else { fresh }
}

/// One sample's account.
#[derive(Clone, Copy, Default)]
pub struct Ledger {
    pub remaining: u32,
    /// The sum of the frames' difficulties.
    pub total: f32,
}

impl Ledger {
    /// The steps of a frame whose difficulties sum to `weight`, and whose patches can take `most` steps in all.
    pub fn spend(&mut self, control: &Control, weight: f64, most: usize) -> u32 {
        if control.frames == 0 {
            return control.steps;
        }
        if control.time == 0 {
            *self = Self { remaining: control.steps * control.frames, total: 0.0 };
        }
        let total = f64::from(self.total) + weight;
        let remaining = f64::from(self.remaining);
        let later = f64::from(control.frames - control.time - 1);
        let most = most as f64;
        let expected = weight + later * total / f64::from(control.time + 1);
        let share = if expected > 0.0 { weight / expected } else { 1.0 / (later + 1.0) };
        let steps =
            (remaining * share).round().max((remaining - later * most).max(0.0)).min(most.min(remaining)) as u32;
        *self = Self { remaining: self.remaining - steps, total: total as f32 };
        steps
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn spent(weights: &[f64], steps: u32) -> Vec<u32> {
        let mut ledger = Ledger::default();
        let control = Control { steps, frames: weights.len() as u32, ..Control::default() };
        (0..).zip(weights).map(|(time, &weight)| ledger.spend(&Control { time, ..control }, weight, 40)).collect()
    }

    #[test]
    fn equal_frames_get_equal_steps_and_a_harder_one_gets_more() {
        assert_eq!([spent(&[3.0; 4], 10), spent(&[0.0; 4], 10)], [[10; 4]; 2]);
        assert_eq!(spent(&[1.0, 4.0, 1.0, 1.0], 10), [10, 13, 6, 11]);
    }

    proptest! {
        #[test]
        fn a_rollout_spends_its_budget_exactly(
            weights in prop::collection::vec(prop_oneof![Just(0.0), 0.0..1.0, 0.0..1e6], 1..30), steps in 0..=40_u32,
        ) {
            let spent = spent(&weights, steps);
            prop_assert_eq!(spent.iter().sum::<u32>(), steps * weights.len() as u32);
            prop_assert!(spent.iter().all(|&steps| steps <= 40));
        }
    }
}
