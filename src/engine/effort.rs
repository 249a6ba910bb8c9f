//! How hard a prediction works.

use crate::adapt::policy::Policy;
use crate::domain::Array;
use crate::model::Model;

/// A job owns its `Depths`, and a request borrows them.
#[derive(Clone, Copy, Debug)]
pub enum Effort<Depths = Array<u32>> {
    /// The model's own depth, threshold or budget.
    Default,
    Budget(f64),
    /// Every step whose priority is at least this.
    Threshold(f64),
    Tolerance(f64),
    Uniform(usize),
    /// `[sample, *patches]`.
    Depths(Depths),
}

impl<Depths> Effort<Depths> {
    /// What [`Self::Default`] stands for. A model's own threshold is in the units of its estimator, so it serves
    /// neither another policy nor a request that `shares` its steps among samples or frames.
    pub fn usual(model: &Model, policy: Policy, shares: bool) -> Self {
        let threshold = model.threshold().filter(|_| policy == Policy::Learned && !shares);
        let adaptive = threshold.map_or(Self::Budget(model.default_budget()), Self::Threshold);
        model.default_depth().map_or(adaptive, Self::Uniform)
    }
}
