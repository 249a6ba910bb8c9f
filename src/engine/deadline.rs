//! The greatest effort whose measured time meets a deadline.

use super::Effort;
use super::Engine;
use super::rollout::Job;
use crate::backend::Conditions;
use crate::error::{Result, ensure};

const ROUNDS: usize = 5;

impl Engine {
    /// Sets a job's depth or budget, up to the model's greatest, so that the device takes at most `ms` for one frame
    /// of one batch, with its copies. Returns the time that it measured for that choice.
    pub(crate) fn meet_deadline(&mut self, job: &mut Job, ms: f64) -> Result<f64> {
        ensure!(ms > 0.0 && ms.is_finite(), Input, "the deadline is {ms} ms; it must be positive");
        let model = self.model.clone();
        let rows = 0..Self::comfortable_batch(&job.inputs.shape()[2..]).min(job.inputs.shape()[0]);
        let patches: usize = model.patch_shape(job.inputs.shape())[1..].iter().product();
        // A level is the steps of one sample. At none, the estimator need not run either.
        let effort = |level: usize| match level > 0 && model.refinement().is_some() {
            true => Effort::Budget(level as f64 / patches as f64),
            false => Effort::Uniform(level),
        };
        let input = job.inputs.take_rows(rows.clone());
        let mut time = |level: usize| {
            job.effort = effort(level);
            // The median passes over a first round that has to plan and warm up.
            let round =
                |_| job.with_request(rows.clone(), 0, &input, |request| self.time(request, Conditions::default()));
            let mut times =
                (0..ROUNDS).map(round).map(|t| t.map(|t| t.total_ms + t.copy_ms)).collect::<Result<Vec<_>>>()?;
            times.sort_by(f64::total_cmp);
            Ok::<_, crate::Error>(times[ROUNDS / 2])
        };

        let mut fits = usize::from(model.recurrence().is_some());
        let mut misses = model.max_depth() * patches + 1;
        let mut measured = time(fits)?;
        let name = model.name();
        let samples = rows.len();
        ensure!(
            measured <= ms,
            Input,
            "{name} takes at least {measured:.3} ms for a batch of {samples}, over the deadline of {ms} ms; \
             allow more time, or give fewer samples"
        );
        while misses - fits > 1 {
            let level = fits.midpoint(misses);
            match time(level)? {
                taken if taken <= ms => (fits, measured) = (level, taken),
                _ => misses = level,
            }
        }
        job.effort = effort(fits);
        Ok(measured)
    }
}
