//! The kernels that decide the depths.

use super::{BufferId, Tensor};
use crate::adapt::allocate::{averages, divisors, is_valid};
use crate::adapt::forecast::gains;
use crate::adapt::policy::Policy;
use crate::adapt::score::Measure;
use crate::model::refinement::Refinement;

/// What a policy and the allocation produce.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    /// A forecast's further channels are the errors after each step.
    pub difficulty: Tensor,
    pub depths: BufferId,
    /// A [`Status`] for each sample.
    pub status: BufferId,
}

#[derive(Clone, Copy)]
pub enum Status {
    Allocated,
    /// A difficulty was negative or not finite.
    Refused,
    /// By the forecast, no depths meet the tolerance. Or a latent has not settled.
    OutOfReach,
}

impl Status {
    pub fn of(difficulties: &[f32], met: bool) -> Self {
        match (difficulties.iter().copied().all(is_valid), met) {
            (false, _) => Self::Refused,
            (true, false) => Self::OutOfReach,
            (true, true) => Self::Allocated,
        }
    }
}

/// Each patch's difficulty, without the estimator.
pub struct Score {
    /// Without a field, the difficulties are random.
    pub field: Option<(Measure, Tensor)>,
    pub minus: Option<Tensor>,
    pub periodic: [bool; 3],
    pub target: Tensor,
}

pub struct Allocate {
    pub priorities: Priorities,
    pub limit: Limit,
    pub estimate: Estimate,
    /// Each sample's own budget, in place of the control block's.
    pub allowances: Option<BufferId>,
}

pub enum Priorities {
    /// The method of highest averages, with a divisor for each step.
    Averages { divisors: Vec<f32> },
    /// The forecast's gains over their cost, given the cost of each depth.
    Gains { costs: Vec<f32> },
}

impl Priorities {
    pub fn of(refinement: &Refinement, policy: Policy, steps: usize) -> Self {
        match (policy, refinement.gamma) {
            (Policy::Gain, _) | (Policy::Learned, None) => Self::Gains { costs: refinement.costs() },
            (_, gamma) => Self::Averages { divisors: divisors(gamma.unwrap_or(1.0), steps) },
        }
    }

    /// Appends those of one sample's first `steps` as `[step, patch]`, given its estimate for so many `patches`.
    pub fn append(&self, errors: &[f32], patches: usize, steps: usize, priorities: &mut Vec<f32>) {
        match self {
            Self::Averages { divisors } => averages(&errors[..patches], divisors, priorities),
            Self::Gains { costs } => gains(errors, costs, patches, steps, priorities),
        }
    }
}

/// What one frame of a rollout takes from those before it. See [`crate::adapt::carry`].
/// All but `fresh` keep their values from one run to the next.
pub struct Carry {
    pub fresh: Tensor,
    pub difficulty: Tensor,
    /// For each sample: this frame's steps, those that are left after it, and the sum of its difficulties so far.
    pub allowances: BufferId,
    pub remaining: BufferId,
    pub totals: BufferId,
}

/// What ends an allocation.
#[derive(Clone, Copy)]
pub enum Limit {
    /// Each run of this many samples shares one budget.
    Budget { samples: usize },
    /// The priority of each step alone.
    Threshold,
    /// The forecast error, relative to the norm of this field.
    Tolerance(Tensor),
}

impl Limit {
    /// Counts the samples that are allocated together.
    pub fn samples(self) -> usize {
        if let Self::Budget { samples } = self { samples } else { 1 }
    }
}
