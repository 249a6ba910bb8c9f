//! Viscous Burgers, u_t + u·u_x = nu·u_xx, on a periodic interval.
//!
//! The solver is pseudo-spectral, with an integrating factor for diffusion and Runge-Kutta 4 for advection.
//! A shock is far thinner than the caller's cells, so it works on a finer grid and samples the result.

use std::f64::consts::PI;

use rustfft::num_complex::Complex64;

use super::line::Line;
use super::runge_kutta::RungeKutta;
use super::{Domain, Family, Frames, Problem, Solver, peak, steps_over};
use crate::error::Result;
use crate::model::equation::Equation;
use crate::random::Stream;

pub const FAMILY: Family = Family {
    equation: Equation::Burgers { length: 2.0 },
    fixed_value: None,
    grid: &[256],
    dt: Some(0.05),
    frames: Frames::Fixed(20),
    test_trajectories: 64,
    draw,
    start,
};
const NU_RANGE: (f64, f64) = (0.001, 0.01);

/// A shock's spectrum falls as exp(-pi·nu·k / speed); the fine grid keeps modes down to exp(-DECAY).
const DECAY: f64 = 11.0;
/// Radians that the finest mode turns in one step. Runge-Kutta 4 is stable to 2.8.
const COURANT: f64 = 1.5;

/// One member of the family: one to three low sines with a peak of 0.4 to 1.2, and a log-uniform viscosity.
fn draw(random: &mut Stream, grid: &[usize]) -> (Vec<f32>, f64) {
    let nu = random.uniform(NU_RANGE.0.ln(), NU_RANGE.1.ln()).exp();
    let mut field = vec![0.0; grid[0]];
    for _ in 0..=random.below(3) {
        let waves = (1 + random.below(3)) as f64;
        let weight = random.uniform(0.2, 1.0) / waves;
        let phase = random.uniform(0.0, 2.0 * PI);
        for (cell, value) in field.iter_mut().enumerate() {
            *value += weight * (2.0 * PI * waves * (cell as f64 + 0.5) / grid[0] as f64 + phase).sin();
        }
    }
    let scale = random.uniform(0.4, 1.2) / peak(&field);
    (field.iter().map(|value| (value * scale) as f32).collect(), nu)
}

struct Viscous {
    nu: f64,
    line: Line,
    modes: Vec<Complex64>,
}

fn start(&Problem { ref initial, parameter: nu }: &Problem, domain: &Domain) -> Result<Box<dyn Solver>> {
    let speed = peak(&Vec::from_iter(initial.iter().map(|&value| value.into())));
    let needed = 3.0 * DECAY * speed / (PI * nu * (2.0 * PI / domain.length));
    let least = domain.refinement_or(needed / initial.len() as f64, "raise nu, which widens the shock")?;
    let (line, modes) = Line::new(initial, domain.length, domain.refinement.unwrap_or_else(|| fast_factor(least)));
    Ok(Box::new(Viscous { nu, line, modes }))
}

impl Solver for Viscous {
    fn advance(&mut self, duration: f64) -> Result<Vec<f32>> {
        let Self { nu, line, modes } = self;
        let finest = line.fundamental * modes.len() as f64;
        let steps = steps_over(duration, peak(line.synthesise(modes)) * finest / COURANT)?;
        let dt = duration / steps;
        let mut stepper = RungeKutta::default();
        let half_decay = |mode: usize| (-0.5 * dt * *nu * (line.fundamental * mode as f64).powi(2)).exp();
        let decay: Vec<f64> = (0..modes.len()).map(half_decay).collect();
        for _ in 0..steps as usize {
            stepper.step(modes, &decay, |stage| line.advection(stage, dt));
        }
        Ok(line.sample(modes))
    }
}

/// The least even factor of at least `least` that keeps the transform fast.
fn fast_factor(least: usize) -> usize {
    let power = least.max(2).next_power_of_two();
    if power >= 8 && power / 4 * 3 >= least { power / 4 * 3 } else { power }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The Cole-Hopf integral for u(x, 0) = -sin(pi·x), by the trapezium rule.
    fn exact(x: f64, t: f64, nu: f64) -> f64 {
        let offsets = || (-20_000..=20_000).map(|i| f64::from(i) * 1e-4);
        let exponent = |s: f64| -(PI * (x - s)).cos() / (2.0 * PI * nu) - s * s / (4.0 * nu * t);
        let largest = offsets().map(exponent).fold(f64::MIN, f64::max);
        let weight = |s: f64| (exponent(s) - largest).exp();
        offsets().map(|s| s / t * weight(s)).sum::<f64>() / offsets().map(weight).sum::<f64>()
    }

    #[test]
    fn a_shock_matches_cole_hopf() {
        for (cells, nu) in [(64, 0.01), (255, 0.003), (256, 0.001)] {
            let x = |cell: usize| -1.0 + 2.0 * (cell as f64 + 0.5) / cells as f64;
            let initial: Vec<f32> = (0..cells).map(|cell| -(PI * x(cell)).sin() as f32).collect();
            let domain = Domain { grid: vec![cells], length: 2.0, refinement: None };
            let mut solver = start(&Problem { initial, parameter: nu }, &domain).unwrap();
            for t in [0.25, 0.5] {
                for (cell, value) in solver.advance(0.25).unwrap().into_iter().enumerate() {
                    let error = (f64::from(value) - exact(x(cell), t, nu)).abs();
                    assert!(error < 1e-4, "{cells} cells, nu {nu}, t {t}, cell {cell}: {error:e}");
                }
            }
        }
    }
}
