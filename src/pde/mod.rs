//! Equations: classical solvers, and the families of problems that models are trained on.

mod burgers;
mod darcy;
mod euler;
mod exponential;
mod line;
mod navier_stokes;
mod potential_flow;
mod random_field;
mod runge_kutta;
mod shallow_water;
mod waves;

use std::borrow::Cow;

use rayon::prelude::*;

use crate::domain::{Array, FieldKind};
use crate::error::{Result, ensure};
use crate::model::equation::Equation;
use crate::random::Stream;

pub const FAMILIES: [&Family; 9] = [
    &burgers::FAMILY,
    &darcy::FAMILY,
    &navier_stokes::FAMILY,
    &shallow_water::FAMILY,
    &waves::KDV,
    &waves::KS,
    &euler::PLANE,
    &euler::SPACE,
    &potential_flow::FAMILY,
];

const MIN_SIDE: usize = 4;
const MAX_FINE_CELLS: f64 = (1 << 24) as f64;
const MAX_STEPS_A_FRAME: f64 = 1e7;

/// An equation, and the problems that its models are trained and tested on.
pub struct Family {
    /// The equation, on the family's own domain.
    pub equation: Equation,
    /// The value of the equation's parameter, if that is the same throughout the family.
    pub fixed_value: Option<f64>,
    pub grid: &'static [usize],
    /// The time from one frame to the next. A steady equation has none.
    pub dt: Option<f64>,
    pub frames: Frames,
    pub test_trajectories: usize,
    /// An initial field on a grid, and the parameter.
    draw: fn(&mut Stream, &[usize]) -> (Vec<f32>, f64),
    start: fn(&Problem, &Domain) -> Result<Box<dyn Solver>>,
}

/// How many frames a trajectory has after its first.
#[derive(Clone, Copy)]
pub enum Frames {
    Fixed(usize),
    /// So many for each cell of the grid's side, so that waves cross the same share of any domain.
    PerCell(f64),
}

impl Frames {
    pub fn on(self, grid: &[usize]) -> usize {
        match self {
            Self::Fixed(frames) => frames,
            Self::PerCell(frames) => (frames * grid[0] as f64).ceil() as usize,
        }
    }
}

#[derive(Clone)]
pub struct Problem {
    /// `[channel, *space]`.
    pub initial: Vec<f32>,
    pub parameter: f64,
}

#[derive(Clone)]
pub struct Domain {
    pub grid: Vec<usize>,
    pub length: f64,
    /// The solver's own cells to one of the grid's, along each axis. Without it the solver chooses.
    pub refinement: Option<usize>,
}

/// One trajectory in progress.
trait Solver {
    /// Advances by `duration` and returns the field on the caller's grid.
    fn advance(&mut self, duration: f64) -> Result<Vec<f32>>;
}

impl Equation {
    pub fn family(self) -> &'static Family {
        match self {
            Self::Burgers { .. } => &burgers::FAMILY,
            Self::Darcy { .. } => &darcy::FAMILY,
            Self::NavierStokes { .. } => &navier_stokes::FAMILY,
            Self::ShallowWater { .. } => &shallow_water::FAMILY,
            Self::Kdv { .. } => &waves::KDV,
            Self::Ks { .. } => &waves::KS,
            Self::Euler {} => &euler::PLANE,
            Self::Euler3d {} => &euler::SPACE,
            Self::PotentialFlow {} => &potential_flow::FAMILY,
        }
    }
}

impl Family {
    pub fn field_kind(&self) -> FieldKind {
        FieldKind { channels: self.equation.signature().channels, dimensions: self.grid.len() }
    }

    /// The channels of a steady solution that is not a frame like its input, and so is stored apart from it.
    pub fn target_channels(&self) -> Option<usize> {
        matches!(self.equation, Equation::PotentialFlow {}).then_some(1)
    }

    /// Solves such problems. The results are their inputs and their targets, each as `[sample, channel, *space]`.
    pub fn solve_targets(&self, problems: &[Problem], domain: &Domain, tick: &(dyn Fn() + Sync)) -> Result<[Array; 2]> {
        domain.check()?;
        let channels = self.field_kind().channels;
        let shape = |channels: usize| [&[problems.len(), channels], domain.grid.as_slice()].concat();
        let mut targets = Array::zeros(shape(self.target_channels().unwrap_or(channels)))?;
        let size = targets.shape()[1..].iter().product();
        targets
            .values_mut()
            .par_chunks_mut(size)
            .zip(problems)
            .try_for_each(|(target, problem)| self.solve_frames(problem, domain, 1.0, vec![(1, target)], tick))?;
        let inputs = problems.iter().flat_map(|problem| problem.initial.iter().copied());
        Ok([Array::new(shape(channels), inputs.collect())?, targets])
    }

    /// Member `sample` of a seed's problems. It is the same problem on any grid.
    pub fn draw(&self, seed: u64, sample: usize, grid: &[usize]) -> Problem {
        let (initial, parameter) = (self.draw)(&mut Stream::new(seed, sample as u64), grid);
        Problem { initial, parameter }
    }

    /// Solves each problem for `frames` steps of `dt`, on the current thread pool, and calls `tick` after each
    /// frame. The result is `[sample, time, channel, *space]`, with the initial frame first.
    pub fn solve(
        &self,
        problems: &[Problem],
        domain: &Domain,
        (dt, frames): (f64, usize),
        tick: &(dyn Fn() + Sync),
    ) -> Result<Array> {
        domain.check()?;
        ensure!(dt > 0.0 && dt.is_finite(), Input, "dt is {dt}; it must be positive");
        let shape =
            [&[problems.len(), frames.saturating_add(1), self.field_kind().channels], domain.grid.as_slice()].concat();
        let size = shape[2..].iter().product();
        let mut solution = Array::zeros(shape)?;
        solution.values_mut().par_chunks_mut((frames + 1) * size).zip(problems).try_for_each(
            |(trajectory, problem)| {
                self.solve_frames(problem, domain, dt, trajectory.chunks_mut(size).enumerate().collect(), tick)
            },
        )?;
        Ok(solution)
    }

    /// Solves one problem, and keeps only the `wanted` frames, whose numbers never fall. Frame 0 is the initial one.
    pub fn solve_frames(
        &self,
        problem: &Problem,
        domain: &Domain,
        dt: f64,
        wanted: Vec<(usize, &mut [f32])>,
        tick: &(dyn Fn() + Sync),
    ) -> Result<()> {
        let name = self.equation.signature().parameter;
        let value = problem.parameter;
        ensure!(value > 0.0 && value.is_finite(), Input, "{name} is {value}; it must be positive");
        let mut solver = (self.start)(problem, domain)?;
        let mut latest = Cow::from(&problem.initial);
        let mut reached = 0;
        for (number, target) in wanted {
            while reached < number {
                latest = solver.advance(dt)?.into();
                let finite = latest.iter().fold(true, |finite, value| finite & value.is_finite());
                ensure!(finite, Numerical, "the solution is not finite in f32; check the input's scale");
                reached += 1;
                tick();
            }
            target.copy_from_slice(&latest);
        }
        Ok(())
    }
}

impl Domain {
    pub fn check(&self) -> Result<()> {
        let Self { grid, length, .. } = self;
        ensure!(*length > 0.0 && length.is_finite(), Input, "length is {length}; it must be positive");
        let wide = grid.iter().all(|&side| side >= MIN_SIDE);
        ensure!(wide, Input, "the solver needs at least {MIN_SIDE} cells on each axis, and the grid is {grid:?}");
        self.refinement_or(1.0, "use a smaller grid or --refine").map(drop)
    }

    /// The caller's refinement, or else the solver's `own`, if the fine grid is not too large.
    fn refinement_or(&self, own: f64, remedy: &str) -> Result<usize> {
        let factor = self.refinement.map_or(own.ceil(), |factor| factor as f64);
        let cells: f64 = self.grid.iter().map(|&side| side as f64 * factor).product();
        ensure!(
            cells <= MAX_FINE_CELLS,
            Input,
            "this problem needs {cells:.1e} cells, over the solver's {MAX_FINE_CELLS}; {remedy}"
        );
        Ok(factor as usize)
    }
}

/// The whole number of steps that cover `duration` at `rate` steps to a unit of time.
fn steps_over(duration: f64, rate: f64) -> Result<f64> {
    let steps = (duration * rate).ceil();
    ensure!(steps <= MAX_STEPS_A_FRAME, Input, "one frame takes {steps:.1e} solver steps; lower dt");
    Ok(steps.max(1.0))
}

fn peak(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |most, value| value.abs().max(most))
}

/// The means of a 2D field over squares of `factor` cells a side.
fn coarsened(fine: impl Iterator<Item = f64>, grid: &[usize], factor: usize) -> Vec<f32> {
    let (mut sums, width) = (vec![0.0; grid[0] * grid[1]], grid[1] * factor);
    for (cell, value) in fine.enumerate() {
        sums[cell / width / factor * grid[1] + cell % width / factor] += value;
    }
    sums.iter().map(|sum| (sum / (factor * factor) as f64) as f32).collect()
}

/// The centre of each cell of a 2D grid over the unit square.
fn centres(grid: &[usize]) -> impl Iterator<Item = [f64; 2]> + Clone + use<> {
    let rows = grid[0];
    let columns = grid[1];
    let centre = |index: usize, count: usize| (index as f64 + 0.5) / count as f64;
    (0..rows * columns).map(move |cell| [centre(cell / columns, rows), centre(cell % columns, columns)])
}

/// The frame that follows `initial` after `duration`, in the family's own domain.
#[cfg(test)]
fn frame_after(
    family: &Family,
    problem: &Problem,
    grid: &[usize],
    refinement: Option<usize>,
    duration: f64,
) -> Vec<f32> {
    let domain = Domain { grid: grid.to_vec(), length: family.equation.length_on(grid), refinement };
    (family.start)(problem, &domain).unwrap().advance(duration).unwrap()
}
