//! Viscous Burgers, u_t + u·u_x = nu·u_xx, on a periodic interval.
//!
//! The solver is pseudo-spectral, with an integrating factor for diffusion and Runge-Kutta 4 for advection.
//! A shock is far thinner than the caller's cells, so it works on a finer grid and samples the result.

use std::f64::consts::PI;
use std::sync::Arc;

use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::num_complex::Complex64;

use super::runge_kutta::RungeKutta;
use super::{Domain, Family, Problem, Solver, peak, steps_over};
use crate::error::Result;
use crate::random::Stream;

pub const FAMILY: Family = Family {
    name: "burgers",
    parameter: "nu",
    fixed_value: None,
    length: 2.0,
    grid: &[256],
    channels: 1,
    periodic: true,
    dt: Some(0.05),
    frames: 20,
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
        let (weight, phase) = (random.uniform(0.2, 1.0) / waves, random.uniform(0.0, 2.0 * PI));
        for (cell, value) in field.iter_mut().enumerate() {
            *value += weight * (2.0 * PI * waves * (cell as f64 + 0.5) / grid[0] as f64 + phase).sin();
        }
    }
    let scale = random.uniform(0.4, 1.2) / peak(&field);
    (field.iter().map(|value| (value * scale) as f32).collect(), nu)
}

struct Spectral {
    nu: f64,
    /// Fine cells to one of the caller's.
    refinement: usize,
    /// The lowest wavenumber, in radians per unit length.
    fundamental: f64,
    /// The lowest two thirds of the fine grid's modes, whose products do not alias.
    modes: Vec<Complex64>,
    fine: Vec<f64>,
    spectrum: Vec<Complex64>,
    scratch: Vec<Complex64>,
    forward: Arc<dyn RealToComplex<f64>>,
    inverse: Arc<dyn ComplexToReal<f64>>,
}

/// Starts from values at equally spaced points, with no repeated end point.
fn start(&Problem { ref initial, parameter: nu }: &Problem, domain: &Domain) -> Result<Box<dyn Solver>> {
    let (cells, fundamental) = (initial.len(), 2.0 * PI / domain.length);
    let mut coarse: Vec<f64> = initial.iter().map(|&value| value.into()).collect();
    let needed = 3.0 * DECAY * peak(&coarse) / (PI * nu * fundamental);
    let least = domain.refinement_or(needed / cells as f64, "raise nu, which widens the shock")?;
    let refinement = domain.refinement.unwrap_or_else(|| fast_factor(least));

    let mut planner = RealFftPlanner::new();
    let mut modes = vec![Complex64::ZERO; cells / 2 + 1];
    planner.plan_fft_forward(cells).process(&mut coarse, &mut modes).expect("the lengths match the plan");
    modes.iter_mut().for_each(|mode| *mode /= cells as f64);
    if cells.is_multiple_of(2) {
        // On the finer grid the Nyquist mode gains a conjugate twin.
        modes[cells / 2] *= 0.5;
    }
    let fine_cells = cells * refinement;
    modes.resize(fine_cells.div_ceil(3), Complex64::ZERO);
    let (forward, inverse) = (planner.plan_fft_forward(fine_cells), planner.plan_fft_inverse(fine_cells));
    let scratch = vec![Complex64::ZERO; forward.get_scratch_len().max(inverse.get_scratch_len())];
    let (fine, spectrum) = (forward.make_input_vec(), forward.make_output_vec());
    Ok(Box::new(Spectral { nu, refinement, fundamental, modes, fine, spectrum, scratch, forward, inverse }))
}

impl Solver for Spectral {
    fn advance(&mut self, duration: f64) -> Result<Vec<f32>> {
        let mut modes = std::mem::take(&mut self.modes);
        self.synthesise(&modes);
        let finest = self.fundamental * modes.len() as f64;
        let steps = steps_over(duration, peak(&self.fine) * finest / COURANT)?;
        let (dt, mut stepper) = (duration / steps, RungeKutta::default());
        let half_decay = |mode: usize| (-0.5 * dt * self.nu * (self.fundamental * mode as f64).powi(2)).exp();
        let decay: Vec<f64> = (0..modes.len()).map(half_decay).collect();
        for _ in 0..steps as usize {
            stepper.step(&mut modes, &decay, |stage| self.advection(stage, dt));
        }
        self.synthesise(&modes);
        self.modes = modes;
        Ok(self.fine.iter().step_by(self.refinement).map(|&value| value as f32).collect())
    }
}

impl Spectral {
    /// Replaces `modes` by those of -dt·(u²/2)_x.
    fn advection(&mut self, modes: &mut [Complex64], dt: f64) {
        self.synthesise(modes);
        self.fine.iter_mut().for_each(|value| *value *= *value);
        self.forward
            .process_with_scratch(&mut self.fine, &mut self.spectrum, &mut self.scratch)
            .expect("the lengths match the plan");
        let scale = -0.5 * dt * self.fundamental / self.fine.len() as f64;
        for (index, (mode, square)) in modes.iter_mut().zip(&self.spectrum).enumerate() {
            *mode = square * Complex64::new(0.0, scale * index as f64);
        }
    }

    /// Fills the fine grid from `modes`.
    fn synthesise(&mut self, modes: &[Complex64]) {
        self.spectrum[..modes.len()].copy_from_slice(modes);
        self.spectrum[modes.len()..].fill(Complex64::ZERO);
        self.spectrum[0].im = 0.0;
        self.inverse
            .process_with_scratch(&mut self.spectrum, &mut self.fine, &mut self.scratch)
            .expect("the lengths match the plan, and the first and last bins are real");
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
