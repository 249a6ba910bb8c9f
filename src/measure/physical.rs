//! Whether a rollout stays physical: how far its conserved sums drift, and how often it meets its bounds.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::Model;
use crate::model::equation::Equation;

/// The worst of any frame so far.
#[derive(Clone, Default, Serialize)]
pub struct Physical {
    /// The [`drift`] of each sum that the model declares, by its name.
    pub drifts: BTreeMap<String, f64>,
    /// The number of values, over all frames, that lie at a bound of their channel. It is null if no channel has one.
    pub at_bounds: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gas: Option<Gas>,
}

/// A gas's pressure is no channel, so no bound of one can show it.
#[derive(Clone, Copy, Serialize)]
pub struct Gas {
    pub min_density: f64,
    pub min_pressure: f64,
    pub mass_drift: f64,
    pub energy_drift: f64,
}

/// Returns how far a weighted sum over the cells and channels is from the truth's, over the sum of its terms' sizes.
pub fn drift(found: &[f32], truth: &[f32], cells: usize, weights: &[f64]) -> f64 {
    let total = |frame: &[f32], term: fn(f64) -> f64| {
        let channels = frame.chunks(cells).zip(weights);
        channels.flat_map(|(values, weight)| values.iter().map(move |&x| term(weight * f64::from(x)))).sum::<f64>()
    };
    (total(found, |x| x) - total(truth, |x| x)).abs() / total(truth, f64::abs)
}

/// Returns the weights of one channel's own sum.
pub fn weights_of(channel: usize) -> Vec<f64> {
    (0..=channel).map(|other| f64::from(other == channel)).collect()
}

impl Physical {
    /// Checks one `[channel, *space]` frame. `gamma` is the sample's own, if it has one.
    pub fn add(&mut self, model: &Model, [found, truth]: [&[f32]; 2], cells: usize, gamma: Option<f32>) {
        for sum in &model.description.sums {
            let worst = self.drifts.entry(sum.name.clone()).or_default();
            *worst = worst.max(drift(found, truth, cells, &sum.weights));
        }
        let written = model.description.channels.iter().filter(|channel| channel.role.is_written());
        for (values, channel) in found.chunks(cells).zip(written).filter(|(_, channel)| channel.bounds.is_some()) {
            let limits = channel.limits();
            *self.at_bounds.get_or_insert(0) += values.iter().filter(|value| limits.contains(value)).count() as u64;
        }
        if matches!(model.manifest.equation, Some(Equation::Euler {} | Equation::Euler3d {})) {
            let gamma = gamma.map(f64::from).or(model.manifest.parameters.first().map(|gamma| gamma.default));
            self.gas = gamma.map(|gamma| Gas::of(found, truth, cells, gamma, self.gas));
        }
    }
}

impl Gas {
    fn of(found: &[f32], truth: &[f32], cells: usize, gamma: f64, so_far: Option<Self>) -> Self {
        let last = found.len() / cells - 1;
        let value = |channel: usize, cell: usize| f64::from(found[channel * cells + cell]);
        let pressure = |cell: usize| {
            let momentum_squared: f64 = (1..last).map(|channel| value(channel, cell).powi(2)).sum();
            (gamma - 1.0) * (value(last, cell) - 0.5 * momentum_squared / value(0, cell))
        };
        let best = Self { min_density: f64::MAX, min_pressure: f64::MAX, mass_drift: 0.0, energy_drift: 0.0 };
        let so_far = so_far.unwrap_or(best);
        Self {
            min_density: (0..cells).map(|cell| value(0, cell)).fold(so_far.min_density, f64::min),
            min_pressure: (0..cells).map(pressure).fold(so_far.min_pressure, f64::min),
            mass_drift: so_far.mass_drift.max(drift(found, truth, cells, &weights_of(0))),
            energy_drift: so_far.energy_drift.max(drift(found, truth, cells, &weights_of(last))),
        }
    }
}
