//! Equations: classical solvers, the families that models are trained on, and residuals.

pub mod burgers;

use rayon::prelude::*;

use crate::data::Array;
use crate::error::Result;

/// A periodic Burgers problem.
pub struct Problem {
    pub initial: Vec<f32>,
    pub nu: f64,
}

/// Solves each problem for `frames` steps of `dt`, on the current thread pool, and calls `tick` after each
/// frame. The result is `[sample, time, channel, x]`, with the initial frame first.
pub fn solve(problems: &[Problem], length: f64, dt: f64, frames: usize, tick: &(dyn Fn() + Sync)) -> Result<Array> {
    let cells = problems.first().map_or(1, |problem| problem.initial.len());
    let mut solution = Array::zeros(vec![problems.len(), frames.saturating_add(1), 1, cells])?;
    solution.values_mut().par_chunks_mut((frames + 1) * cells).zip(problems).try_for_each(
        |(trajectory, problem)| {
            let mut solver = burgers::Solver::new(&problem.initial, length, problem.nu)?;
            trajectory[..cells].copy_from_slice(&problem.initial);
            trajectory[cells..].chunks_mut(cells).try_for_each(|frame| {
                frame.copy_from_slice(&solver.advance(dt)?);
                tick();
                Result::<()>::Ok(())
            })
        },
    )?;
    Ok(solution)
}
