//! Viscous Burgers, u_t + u·u_x = nu·u_xx, on a periodic interval.
//!
//! The solver is pseudo-spectral, with an integrating factor for diffusion and Runge-Kutta 4 for advection.
//! A shock is far thinner than the caller's cells, so it works on a finer grid and samples the result.

use std::f64::consts::PI;
use std::sync::Arc;

use realfft::num_complex::Complex64;
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};

use crate::error::{Result, ensure};
use crate::random::Stream;

/// The family's interval is [-1, 1).
pub const LENGTH: f64 = 2.0;
pub const CELLS: usize = 256;
pub const DT: f64 = 0.05;
const NU_RANGE: (f64, f64) = (0.001, 0.01);

/// A shock's spectrum falls as exp(-pi·nu·k / speed); the fine grid keeps modes down to exp(-DECAY).
const DECAY: f64 = 11.0;
/// Radians that the finest mode turns in one step. Runge-Kutta 4 is stable to 2.8.
const COURANT: f64 = 1.5;
const MOST_FINE_CELLS: f64 = (1 << 20) as f64;
const MOST_STEPS_A_FRAME: f64 = 1e7;

/// One member of the family: one to three low sines with a peak of 0.4 to 1.2, and a log-uniform viscosity.
pub fn draw(seed: u64, sample: u64) -> (Vec<f32>, f64) {
    let mut random = Stream::new(seed, sample);
    let nu = random.uniform(NU_RANGE.0.ln(), NU_RANGE.1.ln()).exp();
    let mut field = vec![0.0; CELLS];
    for _ in 0..=random.below(3) {
        let waves = (1 + random.below(3)) as f64;
        let (weight, phase) = (random.uniform(0.2, 1.0) / waves, random.uniform(0.0, 2.0 * PI));
        for (cell, value) in field.iter_mut().enumerate() {
            *value += weight * (2.0 * PI * waves * (cell as f64 + 0.5) / CELLS as f64 + phase).sin();
        }
    }
    let scale = random.uniform(0.4, 1.2) / peak(&field);
    (field.iter().map(|value| (value * scale) as f32).collect(), nu)
}

fn peak(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |most, value| value.abs().max(most))
}

/// The midpoint residual's coefficients: with m = (a + u) / 2,
/// r = u - a + advection·(m[+1]² - m[-1]²) - nu·diffusion·(m[+1] - 2m + m[-1]), in the units of the field.
#[derive(Clone, Copy, Debug)]
pub struct Stencil {
    pub advection: f64,
    pub diffusion: f64,
}

impl Stencil {
    pub fn new(length: f64, cells: usize, dt: f64) -> Self {
        let dx = length / cells as f64;
        Self { advection: dt / (4.0 * dx), diffusion: dt / (dx * dx) }
    }

    /// The residual of one sample's step from `before` to `after`.
    pub fn residual(self, nu: f32, before: &[f32], after: &[f32], residual: &mut [f32]) {
        let last = before.len() - 1;
        let (advection, diffusion) = (self.advection as f32, nu * self.diffusion as f32);
        let middle = |cell: usize| 0.5 * (before[cell] + after[cell]);
        for (cell, out) in residual.iter_mut().enumerate() {
            let left = middle(if cell == 0 { last } else { cell - 1 });
            let right = middle(if cell == last { 0 } else { cell + 1 });
            let curvature = (right - middle(cell)) - (middle(cell) - left);
            *out = after[cell] - before[cell] + advection * (right - left) * (right + left) - diffusion * curvature;
        }
    }
}

/// One trajectory in progress.
pub struct Solver {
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

impl Solver {
    /// Starts from values at equally spaced points of an interval of `length`, with no repeated end point.
    pub fn new(initial: &[f32], length: f64, nu: f64) -> Result<Self> {
        let cells = initial.len();
        ensure!(cells >= 4, Input, "the solver needs at least 4 cells, and the input has {cells}");
        ensure!(nu > 0.0 && nu.is_finite(), Input, "nu is {nu}; it must be positive");
        ensure!(length > 0.0 && length.is_finite(), Input, "length is {length}; it must be positive");
        let mut coarse: Vec<f64> = initial.iter().map(|&value| value.into()).collect();
        let fundamental = 2.0 * PI / length;
        let needed = 3.0 * DECAY * peak(&coarse) / (PI * nu * fundamental);
        ensure!(
            needed <= MOST_FINE_CELLS,
            Input,
            "a shock at nu = {nu} needs {needed:.1e} cells, over the solver's {MOST_FINE_CELLS}; raise nu"
        );
        let refinement = fast_factor((needed / cells as f64).ceil() as usize);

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
        Ok(Self { nu, refinement, fundamental, modes, fine, spectrum, scratch, forward, inverse })
    }

    /// Advances by `duration` and returns the field at the caller's points.
    pub fn advance(&mut self, duration: f64) -> Result<Vec<f32>> {
        ensure!(duration > 0.0 && duration.is_finite(), Input, "dt is {duration}; it must be positive");
        let mut modes = std::mem::take(&mut self.modes);
        self.synthesise(&modes);
        let finest = self.fundamental * modes.len() as f64;
        let steps = (duration * peak(&self.fine) * finest / COURANT).ceil().max(1.0);
        ensure!(steps <= MOST_STEPS_A_FRAME, Input, "dt = {duration} takes {steps:.1e} solver steps; lower it");
        self.integrate(&mut modes, duration / steps, steps as usize);
        self.synthesise(&modes);
        self.modes = modes;
        Ok(self.fine.iter().step_by(self.refinement).map(|&value| value as f32).collect())
    }

    fn integrate(&mut self, u: &mut [Complex64], dt: f64, steps: usize) {
        let half_decay = |mode: usize| (-0.5 * dt * self.nu * (self.fundamental * mode as f64).powi(2)).exp();
        let decay: Vec<f64> = (0..u.len()).map(half_decay).collect();
        let (mut stage, mut next) = (u.to_vec(), u.to_vec());
        for _ in 0..steps {
            stage.copy_from_slice(u);
            for phase in 0..4 {
                self.advection(&mut stage, dt);
                for (((slope, next), &u), &e) in stage.iter_mut().zip(&mut next).zip(&*u).zip(&decay) {
                    (*next, *slope) = match phase {
                        0 => ((u + *slope / 6.0) * e * e, (u + *slope * 0.5) * e),
                        1 => (*next + *slope * (e / 3.0), u * e + *slope * 0.5),
                        2 => (*next + *slope * (e / 3.0), (u * e + *slope) * e),
                        _ => (*next + *slope / 6.0, *slope),
                    };
                }
            }
            u.copy_from_slice(&next);
        }
    }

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
            let mut solver = Solver::new(&initial, LENGTH, nu).unwrap();
            for t in [0.25, 0.5] {
                for (cell, value) in solver.advance(0.25).unwrap().into_iter().enumerate() {
                    let error = (f64::from(value) - exact(x(cell), t, nu)).abs();
                    assert!(error < 1e-4, "{cells} cells, nu {nu}, t {t}, cell {cell}: {error:e}");
                }
            }
        }
    }

    #[test]
    fn the_residual_of_a_short_smooth_step_is_far_below_its_increment() {
        let (before, nu) = draw(1, 0);
        let after = Solver::new(&before, LENGTH, nu).unwrap().advance(0.005).unwrap();
        let mut residual = vec![0.0; CELLS];
        Stencil::new(LENGTH, CELLS, 0.005).residual(nu as f32, &before, &after, &mut residual);
        let increment = before.iter().zip(&after).map(|(a, u)| (u - a).abs()).fold(0.0, f32::max);
        assert!(residual.iter().all(|r| r.abs() < 0.01 * increment));
    }
}
