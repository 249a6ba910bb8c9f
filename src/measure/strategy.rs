//! A strategy for predicting a rollout: all that differs between the rows of a table.

use crate::Policy;
use crate::engine::Effort;
use crate::engine::rollout::Job;

#[derive(Clone)]
pub struct Strategy {
    /// The first has the model itself, and the others its rivals.
    pub engine: usize,
    pub effort: Effort,
    pub policy: Policy,
    pub pooled: bool,
    pub carry: f32,
    pub over_rollout: bool,
}

impl From<Effort> for Strategy {
    fn from(effort: Effort) -> Self {
        Self { engine: 0, effort, policy: Policy::default(), pooled: false, carry: 0.0, over_rollout: false }
    }
}

impl Strategy {
    pub fn of(job: &Job) -> Self {
        let &Job { policy, pooled, carry, over_rollout, .. } = job;
        Self { engine: 0, effort: job.effort.clone(), policy, pooled, carry, over_rollout }
    }

    pub fn applied(&self, job: Job) -> Job {
        let Self { effort, policy, pooled, carry, over_rollout, .. } = self.clone();
        Job { effort, policy, pooled, carry, over_rollout, ..job }
    }

    /// Its label and its mode.
    pub fn describe(&self) -> (String, &'static str) {
        match self.effort {
            Effort::Uniform(0) => ("base".into(), "uniform"),
            Effort::Uniform(depth) => (format!("uniform K={depth}"), "uniform"),
            Effort::Threshold(threshold) => (format!("threshold {threshold}"), "threshold"),
            Effort::Tolerance(tolerance) => (format!("tolerance {tolerance}"), "tolerance"),
            Effort::Budget(budget) => {
                let carried = if self.carry > 0.0 { format!(", carry {}", self.carry) } else { String::new() };
                let shared = if self.over_rollout {
                    ", over the rollout"
                } else if self.pooled {
                    ", pooled"
                } else {
                    ""
                };
                (format!("{} b={budget}{carried}{shared}", self.policy), "adaptive")
            }
            Effort::Depths(_) => ("given depths".into(), "adaptive"),
            Effort::Default => ("the default effort".into(), "adaptive"),
        }
    }
}
