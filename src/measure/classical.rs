//! The classical solver as a rival: it starts from the same frames as the networks.

use std::time::Instant;

use serde::Serialize;

use super::errors::{Metric, Pooling, Sums};
use super::test_set::TestSet;
use super::times::Times;
use crate::error::{Result, fail};
use crate::model::Model;
use crate::pde::{Domain, Problem};

const REFINEMENTS: [usize; 2] = [1, 2];

#[derive(Serialize)]
pub struct Classical {
    /// The solver's cells to one of the grid's, along each axis.
    pub refinement: usize,
    pub pooled_error: Option<f64>,
    pub increment_error: Option<f64>,
    /// The median for one frame of one sample, on the CPU.
    pub ms: f64,
}

/// Solves every pair, on the current thread pool.
pub fn measure(model: &Model, pairs: &mut TestSet) -> Result<Vec<Classical>> {
    let (Some(equation), Some(dt)) = (model.manifest.equation, model.dt()) else {
        fail!(Input, "{} names no equation that steps in time, so it has no classical solver", model.name())
    };
    let solve_all = |refinement: usize| {
        let mut sums = Sums::default();
        let mut times = Vec::new();
        pairs.each_batch(0, |pairs, batch| {
            let grid = pairs.data().grid().to_vec();
            let domain = Domain { length: equation.length_on(&grid), grid, refinement: Some(refinement) };
            let given = batch.job.parameters.iter().find(|(name, _)| name == equation.signature().parameter);
            for (row, truth) in batch.truth.iter().flat_map(|truth| truth.rows()).enumerate() {
                let before = batch.newest(row, truth.len());
                let parameter = given.map_or(model.manifest.parameters[0].default, |(_, values)| values[row].into());
                let problem = Problem { initial: before.to_vec(), parameter };
                let mut next = before.to_vec();
                let start = Instant::now();
                equation.family().solve_frames(&problem, &domain, dt, vec![(1, &mut next)], &|| ())?;
                times.push(1e3 * start.elapsed().as_secs_f64());
                sums.add(&Sums::of(&next, truth, Some(before), &pairs.increment_weights));
            }
            Ok(())
        })?;
        let sums = [Pooling::of(std::slice::from_ref(&sums), true).applied(&sums)];
        let [pooled_error, increment_error] = [Metric::PooledError, Metric::IncrementError].map(|one| one.of(&sums));
        Ok(Classical { refinement, pooled_error, increment_error, ms: Times::from_iter(times).median() })
    };
    REFINEMENTS.into_iter().map(solve_all).collect()
}
