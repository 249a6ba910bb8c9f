//! One strategy's errors and work, summed as it goes through a test set.

use std::collections::BTreeMap;

use super::errors::{Metric, Sums};
use super::horizons::{self, Horizon};
use super::physical::Physical;
use super::scores::Scores;
use super::strategy::Strategy;
use super::test_set::{Batch, TestSet};
use crate::compile::cost::Load;
use crate::compile::program::Program;
use crate::engine::Effort;
use crate::error::{Result, ensure};
use crate::{Engine, Prediction};

/// Sums over some predictions, each of one frame of one sample.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub predictions: f64,
    pub base_flops: f64,
    pub refine_flops: f64,
    steps: f64,
    patches: f64,
}

impl Work {
    pub fn add(&mut self, program: &Program, depths: &[u32], samples: usize) {
        let flops = Load { program, depths }.flops();
        self.predictions += samples as f64;
        self.base_flops += flops.base as f64;
        self.refine_flops += flops.refinement as f64;
        self.steps += depths.iter().map(|&depth| f64::from(depth)).sum::<f64>();
        self.patches += depths.len() as f64;
    }

    pub fn mean_steps(self) -> f64 {
        self.steps / self.patches
    }

    /// Returns the mean FLOPs of one prediction.
    pub fn flops(self) -> f64 {
        (self.base_flops + self.refine_flops) / self.predictions
    }
}

#[derive(Clone, Default)]
pub struct Tally {
    pub draws: BTreeMap<usize, Sums>,
    pub work: Work,
    pub failed_at_frame: Option<usize>,
    /// The fields from here on are slow to work out or only `eval` shows them, so they need this to be set.
    pub is_detailed: bool,
    pub by_frame: Vec<(Sums, Work)>,
    pub scores: Scores,
    pub horizons: Vec<Horizon>,
    pub physical: Physical,
    pub out_of_reach: usize,
    /// The predictions that were not out of reach, and met the tolerance.
    pub met: usize,
}

impl Tally {
    /// Predicts and scores one batch.
    pub fn add(
        &mut self,
        engine: &mut Engine,
        strategy: &Strategy,
        (set, batch): (&mut TestSet, &Batch),
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let model = engine.model().clone();
        let job = strategy.job(&model, &batch.job)?;
        let samples = batch.origins.len();
        let cells = job.inputs.shape()[2..].iter().product();
        let program = strategy.with_request(&job, |request| engine.counted(&batch.with_truth(request)))?;
        let follows_time = self.is_detailed && set.rollout.is_some();
        self.by_frame.resize(if self.is_detailed { job.frames } else { 0 }, Default::default());
        let mut depths = vec![Vec::new(); job.frames];
        let mut correlations = vec![Vec::new(); samples];

        // A batch that is too large for the device arrives in parts.
        let mut take = |first: usize, time: usize, prediction: Prediction| {
            prediction.note_warnings(warnings);
            let first = first - job.first_sample;
            let rows = first..first + prediction.field.shape()[0];
            let earlier = time.checked_sub(1).map(|time| set.truth(batch, rows.clone(), time)).transpose()?;
            let truths = set.truth(batch, rows.clone(), time)?;
            let same_shape = prediction.field.shape() == truths.shape();
            ensure!(same_shape, Input, "this model's output is not a frame like its input");

            for (index, (found, truth)) in prediction.field.rows().zip(truths.rows()).enumerate() {
                let row = first + index;
                let fed = set.data().channels() * cells;
                let before = (!set.data().is_steady()).then(|| match &earlier {
                    Some(earlier) => &earlier.values()[index * truth.len()..][..fed],
                    None => batch.newest(row, fed),
                });
                let sums = Sums::of(found, truth, before, &set.increment_weights);
                let [sample, start] = batch.origins[row];
                self.draws.entry(set.draw(sample, start + time)).or_default().add(&sums);
                self.by_frame.get_mut(time).into_iter().for_each(|(frame, _)| frame.add(&sums));
                if let Effort::Tolerance(tolerance) = strategy.effort {
                    let is_promised = !prediction.out_of_reach.contains(&index);
                    let error = Metric::Error.of(&[sums]).unwrap_or(f64::INFINITY);
                    self.out_of_reach += usize::from(!is_promised);
                    self.met += usize::from(is_promised && error <= tolerance);
                }
                if follows_time {
                    correlations[row].push(horizons::correlation(found, truth, cells));
                    let gamma = job.parameters.iter().find(|(name, _)| name == "gamma").map(|(_, values)| values[row]);
                    self.physical.add(&model, [found, truth], cells, gamma);
                }
            }
            depths[time].extend_from_slice(prediction.steps.values());
            if rows.end == samples {
                let depths = std::mem::take(&mut depths[time]);
                self.work.add(&program, &depths, samples);
                self.by_frame.get_mut(time).into_iter().for_each(|(_, work)| work.add(&program, &depths, samples));
            }
            if self.is_detailed { self.scores.add_frame(time, &prediction.field, &truths) } else { Ok(()) }
        };
        if batch.truth.is_some() {
            let prediction = strategy.with_request(&job, |request| engine.predict(&batch.with_truth(request)))?;
            return take(job.first_sample, 0, prediction);
        }
        let outcome = engine.roll_out(&job, take)?;
        let failed_at_frame = outcome.failure.map(|_| outcome.frames + 1);
        self.failed_at_frame = failed_at_frame.into_iter().chain(self.failed_at_frame).min();
        for correlations in correlations.iter().filter(|_| follows_time) {
            horizons::add(&mut self.horizons, correlations, model.dt().unwrap_or(1.0), set.count);
        }
        Ok(())
    }
}
