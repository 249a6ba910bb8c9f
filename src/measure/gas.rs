//! Whether a rollout of the Euler equations stays physical. A network need not conserve mass or energy, and only a
//! model's floors keep its density and pressure positive.

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct GasHealth {
    pub min_density: f64,
    pub min_pressure: f64,
    /// The greatest relative difference of a frame's total from the true frame's.
    pub mass_drift: f64,
    pub energy_drift: f64,
}

impl GasHealth {
    /// Checks one `[channel, *space]` frame of so many `cells`.
    pub fn of(found: &[f32], truth: &[f32], cells: usize, gamma: f64) -> Self {
        let last = found.len() / cells - 1;
        let value = |channel: usize, cell: usize| f64::from(found[channel * cells + cell]);
        let pressure = |cell: usize| {
            let momentum_squared: f64 = (1..last).map(|channel| value(channel, cell).powi(2)).sum();
            (gamma - 1.0) * (value(last, cell) - 0.5 * momentum_squared / value(0, cell))
        };
        let drift = |channel: usize| {
            let total = |frame: &[f32]| frame[channel * cells..][..cells].iter().map(|&x| f64::from(x)).sum::<f64>();
            (total(found) / total(truth) - 1.0).abs()
        };
        Self {
            min_density: (0..cells).map(|cell| value(0, cell)).fold(f64::INFINITY, f64::min),
            min_pressure: (0..cells).map(pressure).fold(f64::INFINITY, f64::min),
            mass_drift: drift(0),
            energy_drift: drift(last),
        }
    }

    pub fn worse(self, other: Self) -> Self {
        Self {
            min_density: self.min_density.min(other.min_density),
            min_pressure: self.min_pressure.min(other.min_pressure),
            mass_drift: self.mass_drift.max(other.mass_drift),
            energy_drift: self.energy_drift.max(other.energy_drift),
        }
    }
}
