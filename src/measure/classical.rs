//! The classical solver as a rival: it starts from the same frames as the networks.

use std::time::Instant;

use serde::Serialize;

use super::increment::MeanError;
use super::pairs::Pairs;
use super::times::Times;
use crate::error::{Result, fail};
use crate::model::Model;
use crate::pde::{Domain, Problem};

const REFINEMENTS: [usize; 2] = [1, 2];

#[derive(Serialize)]
pub struct Classical {
    /// The solver's cells to one of the grid's, along each axis.
    pub refinement: usize,
    pub increment_error: Option<f64>,
    /// The median for one frame of one sample, on the CPU.
    pub ms: f64,
}

/// Solves every pair, on the current thread pool.
pub fn measure(model: &Model, pairs: &mut Pairs) -> Result<Vec<Classical>> {
    let (Some(equation), Some(dt)) = (model.manifest.equation, model.dt()) else {
        fail!(Input, "{} names no equation that steps in time, so it has no classical solver", model.name())
    };
    let solve_all = |refinement: usize| {
        let mut error = MeanError::default();
        let mut times = Vec::new();
        for piece in pairs.pieces() {
            let piece = piece?;
            let grid = piece.inputs.shape()[2..].to_vec();
            let domain = Domain { length: equation.length_on(&grid), grid, refinement: Some(refinement) };
            for pair in (0..piece.samples()).map(|sample| piece.batch(sample, 1)) {
                let given = pair.parameters.iter().find(|(name, _)| name == equation.signature().parameter);
                let parameter = given.map_or(model.manifest.parameters[0].default, |(_, values)| values[0].into());
                let problem = Problem { initial: pair.inputs.values().to_vec(), parameter };
                let mut next = pair.inputs.clone();
                let start = Instant::now();
                equation.family().solve_frames(&problem, &domain, dt, vec![(1, next.values_mut())], &|| ())?;
                times.push(1e3 * start.elapsed().as_secs_f64());
                error.add(&pair.increment_errors(&next));
            }
        }
        Ok(Classical { refinement, increment_error: error.get(), ms: Times::from_iter(times).median() })
    };
    REFINEMENTS.into_iter().map(solve_all).collect()
}
