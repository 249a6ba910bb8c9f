//! Korteweg-de Vries, u_t + u·u_x + delta·u_xxx = 0, and Kuramoto-Sivashinsky, u_t + u·u_x + u_xx + nu·u_xxxx = 0.
//!
//! Both are periodic, and differ only in their linear terms. Stability is no guide to the step that makes them
//! accurate, so each frame is solved again with half the steps, and the steps double until the two agree.

use std::f64::consts::TAU;

use rustfft::num_complex::Complex64;

use super::exponential::Exponential;
use super::line::Line;
use super::{Domain, Family, Frames, Problem, Solver, peak, steps_over};
use crate::error::{Result, ensure, fail};
use crate::model::equation::Equation;
use crate::random::Stream;

pub const KDV: Family = Family {
    equation: Equation::Kdv { length: 128.0 },
    fixed_value: Some(1.0),
    grid: &[256],
    dt: Some(1.0),
    frames: Frames::Fixed(60),
    test_trajectories: 32,
    draw,
    start: |problem, domain| start(problem, domain, |k| Complex64::new(0.0, problem.parameter * k.powi(3))),
};

pub const KS: Family = Family {
    equation: Equation::Ks { length: 64.0 },
    frames: Frames::Fixed(150),
    start: |problem, domain| start(problem, domain, |k| (k.powi(2) - problem.parameter * k.powi(4)).into()),
    ..KDV
};

/// The relative difference between the two solutions of a frame. The finer one is about fifteen times closer than that.
const AGREEMENT: f64 = 1e-7;
const MAX_DOUBLINGS: usize = 12;
/// Accuracy is checked at least once in this many of the longest stable steps.
const MAX_STEPS_A_CHECK: f64 = 500.0;

/// Ten sines of one or two waves, as in Brandstetter, Welling and Worrall (2022).
fn draw(random: &mut Stream, grid: &[usize]) -> (Vec<f32>, f64) {
    let mut field = vec![0.0; grid[0]];
    for _ in 0..10 {
        let weight = random.uniform(-0.5, 0.5);
        let waves = 1 + random.below(2);
        let phase = random.uniform(0.0, TAU);
        for (cell, value) in field.iter_mut().enumerate() {
            *value += weight * (TAU * (waves * cell) as f64 / grid[0] as f64 + phase).sin();
        }
    }
    (field.iter().map(|&value| value as f32).collect(), 1.0)
}

struct Waves {
    line: Line,
    modes: Vec<Complex64>,
    /// The rate at which the linear terms change each mode.
    rates: Vec<Complex64>,
    /// The coarser solution's steps in a unit of time.
    steps: f64,
}

/// `rate` takes a wavenumber.
fn start(problem: &Problem, domain: &Domain, rate: impl Fn(f64) -> Complex64) -> Result<Box<dyn Solver>> {
    let (line, modes) = Line::new(&problem.initial, domain.length, domain.refinement_or(2.0, "use a smaller grid")?);
    let rates = Vec::from_iter((0..modes.len()).map(|mode| rate(line.fundamental * mode as f64)));
    let damped = rates.last().is_some_and(|finest| finest.re <= 0.0);
    ensure!(damped, Input, "even the finest waves of this grid grow; raise nu or --refine, or shorten the domain");
    Ok(Box::new(Waves { line, modes, rates, steps: 0.0 }))
}

impl Waves {
    fn after(&mut self, duration: f64, steps: f64) -> Vec<Complex64> {
        let mut modes = self.modes.clone();
        let dt = duration / steps;
        let mut stepper = Exponential::new(self.rates.iter().map(|rate| rate * dt));
        (0..steps as usize).for_each(|_| stepper.step(&mut modes, |stage| self.line.advection(stage, dt)));
        modes
    }

    /// Advances by `duration`, in at least `steps` steps.
    fn advance_accurately(&mut self, duration: f64, mut steps: f64) -> Result<()> {
        let mut coarse = self.after(duration, steps);
        for _ in 0..MAX_DOUBLINGS {
            let fine = self.after(duration, 2.0 * steps);
            let difference: f64 = fine.iter().zip(&coarse).map(|(fine, coarse)| (fine - coarse).norm_sqr()).sum();
            let allowed = AGREEMENT.powi(2) * fine.iter().map(Complex64::norm_sqr).sum::<f64>();
            if difference <= allowed && allowed.is_finite() {
                // The error goes as the fourth power of the step, and so its square as the eighth.
                self.steps = 1.2 * steps / duration * (difference / allowed).powf(0.125).max(0.5);
                self.modes = fine;
                return Ok(());
            }
            (coarse, steps) = (fine, 2.0 * steps);
        }
        fail!(
            Numerical,
            "shorter time steps do not settle the solution; the grid is too coarse for it, so raise --refine"
        )
    }
}

impl Solver for Waves {
    fn advance(&mut self, mut duration: f64) -> Result<Vec<f32>> {
        let growth = self.rates.iter().map(|rate| rate.re).fold(0.0, f64::max);
        while duration > 0.0 {
            let stable = peak(self.line.synthesise(&self.modes)) * self.line.fundamental * self.modes.len() as f64;
            // Over a long frame, chaos would part any two solutions, and a faint field could outgrow its step.
            let piece = duration
                / (steps_over(duration, stable.max(MAX_STEPS_A_CHECK * growth / 2.0))? / MAX_STEPS_A_CHECK).ceil();
            self.advance_accurately(piece, steps_over(piece, self.steps.max(stable))?)?;
            duration -= piece;
        }
        Ok(self.line.sample(&self.modes))
    }
}

#[cfg(test)]
mod tests {
    use super::super::frame_after;
    use super::*;

    fn worst_error(family: &Family, parameter: f64, duration: f64, exact: impl Fn(f64, f64) -> f64) -> f64 {
        let x = |cell: usize| family.equation.length().unwrap() * cell as f64 / 256.0;
        let problem = Problem { initial: (0..256).map(|cell| exact(x(cell), 0.0) as f32).collect(), parameter };
        let found = frame_after(family, &problem, &[256], None, duration).into_iter().enumerate();
        found.map(|(cell, value)| (f64::from(value) - exact(x(cell), duration)).abs()).fold(0.0, f64::max)
    }

    #[test]
    fn a_soliton_keeps_its_shape_and_speed() {
        let speed = 0.5_f64;
        let delta = 2.0;
        let soliton =
            |x: f64, t: f64| 3.0 * speed / ((speed / delta).sqrt() / 2.0 * (x - 55.0 - speed * t)).cosh().powi(2);
        assert!(worst_error(&KDV, delta, 30.0, soliton) < 1e-6);
    }

    #[test]
    fn one_long_frame_takes_a_faint_wave_into_bounded_chaos() {
        let initial = (0..256).map(|cell| 1e-4 * ((0.17 * cell as f32).sin() + (0.1 * cell as f32).cos())).collect();
        let field = frame_after(&KS, &Problem { initial, parameter: 1.0 }, &[256], None, 400.0);
        assert!((2.0..4.0).contains(&field.iter().fold(0.0_f32, |most, value| most.max(value.abs()))));
    }

    #[test]
    fn faint_waves_grow_and_decay_at_the_linear_rates_of_kuramoto_sivashinsky() {
        let wave = |waves: f64, x: f64, t: f64| {
            let k = TAU * waves / KS.equation.length().unwrap();
            1e-8 * ((k * k - 0.8 * k.powi(4)) * t).exp() * (k * x).sin()
        };
        assert!(worst_error(&KS, 0.8, 2.0, |x, t| wave(7.0, x, t) + wave(13.0, x, t)) < 1e-14);
    }
}
