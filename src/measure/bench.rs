//! Uniform against adaptive refinement: error, FLOPs and time. `docs/benchmarks.md` defines each figure.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::metrics::{Difference, median_and_spread};
use super::test_set::TestSet;
use crate::backend::Timing;
use crate::data::Array;
use crate::engine::{Engine, Prediction, Request};
use crate::error::{Result, ensure};

/// The uniform depth that the realised share is measured against.
pub const REFERENCE_DEPTH: usize = 4;
/// Without a set number of rounds, each batch size is timed for this long, within these bounds.
const TIME_A_BATCH: Duration = Duration::from_secs(3);
const LEAST_ROUNDS: usize = 5;
const MOST_ROUNDS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contender {
    Uniform(usize),
    /// Every isolated window at one depth.
    UniformOnWindows(usize),
    Adaptive(f64),
}

#[derive(Debug, Serialize)]
pub struct Row {
    #[serde(skip)]
    pub contender: Contender,
    pub mode: &'static str,
    pub on_windows: bool,
    pub budget: f64,
    pub batch: usize,
    /// The mean over the test set of the relative L2 error.
    pub error: Option<f64>,
    /// FLOPs and times are those of the whole batch.
    pub refine_flops: u64,
    pub total_flops: u64,
    pub refine_ms: f64,
    pub total_ms: f64,
    /// The interquartile range of the refinement's times over their median.
    pub refine_spread: f64,
    pub rounds: usize,
    pub share_of_peak: Option<f64>,
    pub realised_share: Option<f64>,
}

pub struct Bench<'a> {
    pub engine: &'a mut Engine,
    pub test_set: &'a TestSet,
    pub seed: u64,
    pub rounds: Option<usize>,
    pub peak_flops: Option<f64>,
    /// Every warning so far, once each.
    pub warnings: Vec<String>,
}

/// A contender's request for one batch, and the depths that it may refer to.
struct Entry<'a> {
    contender: Contender,
    batch: &'a TestSet,
    depths: Array<u32>,
}

impl Entry<'_> {
    fn request(&self, seed: u64) -> Request<'_> {
        let request = self.batch.request().seed(seed);
        match self.contender {
            Contender::Uniform(depth) => request.uniform(depth),
            Contender::UniformOnWindows(_) => request.depths(&self.depths),
            Contender::Adaptive(budget) => request.budget(budget),
        }
    }
}

impl Bench<'_> {
    /// The mean relative L2 error of one step, if the test set has the truth.
    pub fn error(&mut self, contender: Contender) -> Result<Option<f64>> {
        let Some(truth) = &self.test_set.truth else { return Ok(None) };
        let (samples, mut sum) = (self.test_set.samples(), 0.0);
        let size = Engine::comfortable_batch(&self.test_set.inputs);
        for first in (0..samples).step_by(size) {
            let batch = self.test_set.batch(first, size.min(samples - first));
            let entry = self.entry(contender, &batch)?;
            let field = self.predict(&entry.request(self.seed).position(first as u32, 0))?.field;
            ensure!(
                field.shape()[1..] == truth.shape()[1..],
                Input,
                "this model's output is not a frame like its input"
            );
            let pairs = field.rows().zip(truth.rows().skip(first));
            sum += pairs.map(|(found, expected)| Difference::between(found, expected).relative_l2).sum::<f64>();
        }
        Ok(Some(sum / samples as f64))
    }

    /// Times the contenders in turn, round after round, so that a change in the machine's speed affects them
    /// alike. Each comes with its error. `tick` gets the share of the work that is done.
    pub fn rows(
        &mut self,
        contenders: &[(Contender, Option<f64>)],
        samples: usize,
        tick: impl Fn(f64),
    ) -> Result<Vec<Row>> {
        let batch = self.test_set.batch(0, samples);
        let entries: Vec<Entry<'_>> = contenders.iter().map(|c| self.entry(c.0, &batch)).collect::<Result<_>>()?;
        let requests: Vec<Request<'_>> = entries.iter().map(|entry| entry.request(self.seed)).collect();
        let mut flops = Vec::new();
        for request in &requests {
            let steps = self.predict(request)?.steps;
            flops.push(self.engine.flops(request, &steps)?);
        }

        let (mut timings, start) = (vec![Vec::new(); requests.len()], Instant::now());
        for round in 1.. {
            for (request, timings) in requests.iter().zip(&mut timings) {
                timings.push(self.engine.time(request)?);
            }
            let share_of = |rounds: usize| round as f64 / rounds as f64;
            let by_time = start.elapsed().div_duration_f64(TIME_A_BATCH).max(share_of(MOST_ROUNDS));
            let done = self.rounds.map_or(by_time.min(share_of(LEAST_ROUNDS)), share_of);
            tick(done.min(1.0));
            if done >= 1.0 {
                break;
            }
        }

        let mut rows = Vec::new();
        for ((&(contender, error), flops), timings) in contenders.iter().zip(flops).zip(&timings) {
            let summary = |pick: fn(&Timing) -> f64| median_and_spread(timings.iter().map(pick).collect());
            let ((refine_ms, refine_spread), (total_ms, _)) = (summary(|t| t.refine_ms), summary(|t| t.total_ms));
            let (mode, budget) = match contender {
                Contender::Uniform(depth) | Contender::UniformOnWindows(depth) => ("uniform", depth as f64),
                Contender::Adaptive(budget) => ("adaptive", budget),
            };
            let peak = self.peak_flops.filter(|_| flops.refinement > 0);
            rows.push(Row {
                contender,
                mode,
                on_windows: matches!(contender, Contender::UniformOnWindows(_)),
                budget,
                batch: samples,
                error,
                refine_flops: flops.refinement,
                total_flops: flops.base + flops.refinement,
                refine_ms,
                total_ms,
                refine_spread,
                rounds: timings.len(),
                share_of_peak: peak.map(|peak| flops.refinement as f64 / (refine_ms * 1e-3) / peak),
                realised_share: None,
            });
        }
        fill_realised_shares(&mut rows);
        Ok(rows)
    }

    fn predict(&mut self, request: &Request<'_>) -> Result<Prediction> {
        let prediction = self.engine.predict(request)?;
        prediction.note_warnings(&mut self.warnings);
        Ok(prediction)
    }

    fn entry<'b>(&self, contender: Contender, batch: &'b TestSet) -> Result<Entry<'b>> {
        let depth = if let Contender::UniformOnWindows(depth) = contender { depth as u32 } else { 0 };
        let depths = Array::<u32>::zeros(self.engine.model().patch_shape(batch.inputs.shape()))?.map(|_| depth);
        Ok(Entry { contender, batch, depths })
    }
}

/// The speed-up over uniform K = 4 that an adaptive row shows, over the one that its count of steps promises.
fn fill_realised_shares(rows: &mut [Row]) {
    let Some(uniform) = rows.iter().find(|row| row.contender == Contender::Uniform(REFERENCE_DEPTH)) else { return };
    let uniform_ms_a_step = uniform.refine_ms / REFERENCE_DEPTH as f64;
    for row in rows.iter_mut().filter(|row| matches!(row.contender, Contender::Adaptive(budget) if budget > 0.0)) {
        row.realised_share = Some(uniform_ms_a_step * row.budget / row.refine_ms);
    }
}
