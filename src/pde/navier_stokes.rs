//! Navier-Stokes in vorticity form, ω_t + v·grad ω = Δω / re, on a periodic square.
//!
//! The solver is pseudo-spectral. It holds the velocity as one complex field w = v_x + i·v_y, for which
//! v·grad ω = Im((d/dx - i·d/dy)² w²) / 2 (Basdevant, 1983). So advection costs one transform each way. Filaments are
//! thinner than the caller's cells, so it works on a finer grid and samples the result.

use std::f64::consts::TAU;
use std::sync::Arc;

use rustfft::num_complex::Complex64;
use rustfft::{Fft, FftPlanner};

use super::runge_kutta::RungeKutta;
use super::{Domain, Family, Frames, Problem, Solver, centres, peak, steps_over};
use crate::error::Result;
use crate::model::equation::Equation;
use crate::random::Stream;

pub const FAMILY: Family = Family {
    equation: Equation::NavierStokes { length: TAU },
    fixed_value: None,
    grid: &[64, 64],
    dt: Some(0.5),
    frames: Frames::Fixed(16),
    test_trajectories: 16,
    draw,
    start,
};

/// Strain thins a filament until diffusion stops it, at a wavenumber that goes as sqrt(re·|ω|). The fine grid keeps
/// modes up to this share of that.
const RESOLUTION: f64 = 0.7;
/// Radians that the finest mode turns in one step. Runge-Kutta 4 is stable to 2.8.
const COURANT: f64 = 2.0;

/// Two to six Gaussian vortices of either sign, near enough to meet, at re = 500 or 1000. The mean is removed.
fn draw(random: &mut Stream, grid: &[usize]) -> (Vec<f32>, f64) {
    let re = [500.0, 1000.0][random.below(2)];
    let (middle, mut field) = ([(); 2].map(|()| random.uniform(0.0, TAU)), vec![0.0; grid[0] * grid[1]]);
    for _ in 0..2 + random.below(5) {
        let centre = middle.map(|middle| middle + random.uniform(-1.0, 1.0));
        let radius = random.uniform(0.2, 0.35);
        let height = random.uniform(3.0, 6.0) * [1.0, -1.0][random.below(2)];
        for (value, point) in field.iter_mut().zip(centres(grid)) {
            let [x, y] = [0, 1].map(|axis| point[axis] - centre[axis] / TAU).map(|turns| TAU * (turns - turns.round()));
            *value += height * (-(x * x + y * y) / (2.0 * radius * radius)).exp();
        }
    }
    let mean = field.iter().sum::<f64>() / field.len() as f64;
    (field.iter().map(|value| (value - mean) as f32).collect(), re)
}

/// Transforms between a square's points and its modes from -`highest` to `highest` on each axis.
struct Plane {
    extent: [usize; 2],
    highest: [usize; 2],
    forward: [Arc<dyn Fft<f64>>; 2],
    inverse: [Arc<dyn Fft<f64>>; 2],
    /// `[mode along x][y]`: the field half way through a transform.
    rows: Vec<Complex64>,
    column: Vec<Complex64>,
    scratch: Vec<Complex64>,
}

impl Plane {
    fn new(extent: [usize; 2], highest: [usize; 2]) -> Self {
        let mut planner = FftPlanner::new();
        let forward = extent.map(|side| planner.plan_fft_forward(side));
        let inverse = extent.map(|side| planner.plan_fft_inverse(side));
        let longest = forward.iter().chain(&inverse).map(|plan| plan.get_inplace_scratch_len()).fold(0, usize::max);
        let [rows, column, scratch] =
            [(2 * highest[0] + 1) * extent[1], extent[0], longest].map(|length| vec![Complex64::ZERO; length]);
        Self { extent, highest, forward, inverse, rows, column, scratch }
    }

    /// Each mode's number along the two axes. The list read backwards is the list negated.
    fn numbers(&self) -> impl Iterator<Item = [isize; 2]> + use<> {
        let [x, y] = self.highest.map(|highest| highest as isize);
        (-x..=x).flat_map(move |first| (-y..=y).map(move |second| [first, second]))
    }

    /// Where a transform along `axis` holds each mode.
    fn bins(&self, axis: usize) -> impl Iterator<Item = usize> + use<> {
        (self.extent[axis] - self.highest[axis]..self.extent[axis]).chain(0..=self.highest[axis])
    }

    /// Replaces `modes` by those of the field that `change` makes of theirs. It is given each y and the points there.
    fn through_space(&mut self, modes: &mut [Complex64], mut change: impl FnMut(usize, &mut [Complex64])) {
        let width = self.extent[1];
        let kept = 2 * self.highest[1] + 1;
        self.rows.fill(Complex64::ZERO);
        for (row, line) in modes.chunks(kept).enumerate() {
            self.bins(1).zip(line).for_each(|(bin, &mode)| self.rows[row * width + bin] = mode);
        }
        self.inverse[1].process_with_scratch(&mut self.rows, &mut self.scratch);
        for y in 0..width {
            self.column.fill(Complex64::ZERO);
            self.bins(0).enumerate().for_each(|(row, bin)| self.column[bin] = self.rows[row * width + y]);
            self.inverse[0].process_with_scratch(&mut self.column, &mut self.scratch);
            change(y, &mut self.column);
            self.forward[0].process_with_scratch(&mut self.column, &mut self.scratch);
            self.bins(0).enumerate().for_each(|(row, bin)| self.rows[row * width + y] = self.column[bin]);
        }
        self.forward[1].process_with_scratch(&mut self.rows, &mut self.scratch);
        let scale = 1.0 / (self.extent[0] * width) as f64;
        for (row, line) in modes.chunks_mut(kept).enumerate() {
            self.bins(1).zip(line).for_each(|(bin, mode)| *mode = self.rows[row * width + bin] * scale);
        }
    }
}

struct Spectral {
    re: f64,
    refinement: usize,
    plane: Plane,
    /// Each mode's k_x + i·k_y.
    waves: Vec<Complex64>,
    /// The factor from each mode of ω to that of w.
    to_velocity: Vec<Complex64>,
    modes: Vec<Complex64>,
}

fn start(&Problem { ref initial, parameter: re }: &Problem, domain: &Domain) -> Result<Box<dyn Solver>> {
    let extent = [domain.grid[0], domain.grid[1]];
    let fundamental = TAU / domain.length;
    let coarse = Vec::from_iter(initial.iter().map(|&value| f64::from(value)));
    let needed = 3.0 * RESOLUTION * (re * peak(&coarse)).sqrt() / fundamental / extent[0].min(extent[1]) as f64;
    let refinement = domain.refinement_or(needed.max(2.0), "lower re, which widens the filaments")?;

    let mut given = Plane::new(extent, extent.map(|side| side / 2));
    let mut spectrum = vec![Complex64::ZERO; given.numbers().count()];
    given.through_space(&mut spectrum, |y, column| {
        column.iter_mut().enumerate().for_each(|(x, value)| *value = coarse[x * extent[1] + y].into());
    });
    // Products of the lowest two thirds of the modes do not alias.
    let fine = extent.map(|side| side * refinement);
    let plane = Plane::new(fine, fine.map(|side| (side - 1) / 3));
    let mode = |number: [isize; 2]| {
        // A Nyquist mode is shared with its conjugate twin.
        let share =
            |axis: usize| (extent[axis] + 1).saturating_sub(2 * number[axis].unsigned_abs()).min(2) as f64 / 2.0;
        let [x, y] =
            [0, 1].map(|axis| given.highest[axis].saturating_add_signed(number[axis]).min(2 * given.highest[axis]));
        spectrum[x * (2 * given.highest[1] + 1) + y] * share(0) * share(1)
    };
    let modes = plane.numbers().map(mode).collect();
    let waves = Vec::from_iter(plane.numbers().map(|[x, y]| Complex64::new(x as f64, y as f64) * fundamental));
    let to_velocity = waves.iter().map(|wave| wave / wave.norm_sqr().max(f64::MIN_POSITIVE)).collect();
    Ok(Box::new(Spectral { re, refinement, plane, waves, to_velocity, modes }))
}

impl Spectral {
    /// Replaces `modes` by those of -dt·v·grad ω. Returns the most radians that any mode turns in a unit of time.
    fn advection(&mut self, modes: &mut [Complex64], dt: f64) -> f64 {
        let finest = -self.waves[0];
        let mut rate = 0.0_f64;
        modes.iter_mut().zip(&self.to_velocity).for_each(|(mode, factor)| *mode *= factor);
        self.plane.through_space(modes, |_, column| {
            for w in column {
                let own = w.re.abs() * finest.re + w.im.abs() * finest.im;
                (rate, *w) = (if own > rate { own } else { rate }, *w * *w);
            }
        });
        for (index, wave) in self.waves.iter().enumerate().take(modes.len().div_ceil(2)) {
            let twin = modes.len() - 1 - index;
            let squared = wave * wave;
            modes[index] =
                (squared.conj() * modes[index] - squared * modes[twin].conj()) * Complex64::new(0.0, -dt / 4.0);
            modes[twin] = modes[index].conj();
        }
        rate
    }
}

impl Solver for Spectral {
    fn advance(&mut self, duration: f64) -> Result<Vec<f32>> {
        let mut modes = std::mem::take(&mut self.modes);
        let mut stepper = RungeKutta::default();
        let mut left = duration;
        let mut rate = self.advection(&mut modes.clone(), 0.0);
        let mut decay = Vec::new();
        let mut dt = 0.0;
        while left > 1e-9 * duration {
            let allowed = left / steps_over(left, rate / COURANT)?;
            if (allowed - dt).abs() > 1e-9 * allowed {
                dt = allowed;
                decay = self.waves.iter().map(|wave| (-0.5 * dt * wave.norm_sqr() / self.re).exp()).collect();
            }
            stepper.step(&mut modes, &decay, |stage| rate = self.advection(stage, dt));
            left -= dt;
        }
        let factor = self.refinement;
        let [rows, columns] = self.plane.extent.map(|side| side / self.refinement);
        let mut frame = vec![0.0; rows * columns];
        self.plane.through_space(&mut modes.clone(), |y, column| {
            for x in (0..rows).filter(|_| y.is_multiple_of(factor)) {
                frame[x * columns + y / factor] = column[x * factor].re as f32;
            }
        });
        self.modes = modes;
        Ok(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::super::frame_after;
    use super::*;
    use crate::domain::Difference;

    fn sampled(grid: &[usize], field: impl Fn(f64, f64) -> f64) -> Vec<f32> {
        centres(grid).map(|[x, y]| field(TAU * x, TAU * y) as f32).collect()
    }

    #[test]
    fn the_taylor_green_vortex_only_decays() {
        for grid in [[16, 16], [15, 22]] {
            let at = |t: f64| sampled(&grid, |x, y| 2.0 * (2.0 * x).cos() * (3.0 * y).cos() * (-13.0 * t / 50.0).exp());
            let found = frame_after(&FAMILY, &Problem { initial: at(0.0), parameter: 50.0 }, &grid, None, 2.0);
            assert!(Difference::between(&found, &at(2.0)).is_within(1e-5));
        }
    }

    /// Taylor-Green has no advection, so it says nothing of that term. Here v = (sin 2y / -2, sin x).
    #[test]
    fn two_shear_flows_advect_each_other_at_the_exact_rate() {
        let grid = [16, 20];
        let dt = 1e-3;
        let initial = sampled(&grid, |x, y| x.cos() + (2.0 * y).cos());
        let problem = Problem { initial: initial.clone(), parameter: 1e9 };
        let found = frame_after(&FAMILY, &problem, &grid, Some(2), dt);
        let rate = Vec::from_iter(found.iter().zip(initial).map(|(after, before)| (after - before) / dt as f32));
        assert!(Difference::between(&rate, &sampled(&grid, |x, y| 1.5 * x.sin() * (2.0 * y).sin())).is_within(2e-3));
    }

    #[test]
    #[ignore = "it is slow, so only scripts/test --full runs it"]
    fn merging_vortices_converge_faster_than_fourth_order_and_the_default_resolves_them() {
        let problem = FAMILY.draw(3, 0, FAMILY.grid);
        let at = |refinement| frame_after(&FAMILY, &problem, FAMILY.grid, refinement, 4.0);
        let finest = at(Some(6));
        let [two, four, own] =
            [Some(2), Some(4), None].map(|factor| Difference::between(&at(factor), &finest).relative_l2);
        assert!(two > 16.0 * four && own < 2e-3, "{two:e} {four:e} {own:e}");
    }
}
