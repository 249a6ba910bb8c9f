//! Uniform against adaptive refinement: error, FLOPs and time. `docs/measuring.md` defines each figure.

use super::answer::Errors;
use super::contender::{Contender, Entry, Workload};
use super::increment::MeanError;
use super::pairs::Pairs;
use super::record::{Row, Setting};
use super::statistics::mean;
use super::test_set::TestSet;
use super::times::{Times, repeat};
use crate::backend::{Conditions, Timing};
use crate::compile::cost::Load;
use crate::engine::{Engine, Prediction};
use crate::error::Result;
use crate::options::Device;

/// The uniform depth that the realised share is measured against.
pub const REFERENCE_DEPTH: usize = 4;
/// A larger spread gets a warning.
const NOISY: f64 = 0.1;

pub struct Bench<'a> {
    /// The model's, and then its rivals'.
    pub engines: &'a mut [Engine],
    /// The inputs that are timed.
    pub test_set: &'a TestSet,
    /// What the error is measured on, if there is a truth.
    pub pairs: Option<&'a mut Pairs>,
    pub seed: u64,
    pub rounds: Option<usize>,
    pub conditions: Conditions,
    pub peak_flops: Option<f64>,
    /// Every warning so far, once each.
    pub warnings: &'a mut Vec<String>,
}

impl Bench<'_> {
    /// There are errors if the test set has the truth. Given depths belong to other fields,
    /// and an ablation has the error of the row that it stands beside.
    pub fn errors(&mut self, contender: Contender<'_>) -> Result<Errors> {
        let scored = !contender.is_ablation() && !matches!(contender.workload, Workload::Given(_));
        let Some(pairs) = self.pairs.as_mut().filter(|_| scored) else { return Ok(Errors::default()) };
        let mut errors = Vec::new();
        let mut increment = MeanError::default();
        let mut by_channel = MeanError::default();
        for piece in pairs.pieces() {
            for batch in piece?.batches() {
                let entry = contender.on(self.engines[contender.engine].model(), &batch)?;
                let request = entry.request(self.seed).position(batch.first as u32, 0);
                let prediction = self.engines[contender.engine].predict(&request)?;
                prediction.note_warnings(self.warnings);
                errors.extend(batch.errors(&prediction.field)?);
                increment.add(&batch.increment_errors(&prediction.field));
                by_channel.add(&batch.channel_errors(&prediction.field));
            }
        }
        Ok(Errors { relative: Some(mean(&errors)), increment: increment.get(), nrmse: by_channel.get() })
    }

    /// Times the contenders in turn, round after round, so that a change in the machine's speed affects them
    /// alike. Each comes with its error. `tick` gets the share of the work that is done.
    pub fn rows(
        &mut self,
        contenders: &[(Contender<'_>, Errors)],
        samples: usize,
        tick: impl Fn(f64),
    ) -> Result<Vec<Row>> {
        let batch = self.test_set.batch(0, samples);
        let entries = contenders.iter().map(|(one, _)| one.on(self.engines[one.engine].model(), &batch));
        let entries: Vec<_> = entries.collect::<Result<_>>()?;
        // Planning every program first lets the arena reach its size before anything warms up in it.
        entries
            .iter()
            .try_for_each(|entry| self.engines[entry.contender.engine].planned(&entry.request(self.seed)).map(drop))?;
        let warm: Vec<_> = entries.iter().map(|entry| self.predict(entry)).collect::<Result<_>>()?;

        let mut timings = vec![Vec::new(); entries.len()];
        repeat(self.rounds, tick, || {
            for (entry, timings) in entries.iter().zip(&mut timings) {
                let conditions = self.conditions_of(entry);
                timings.push(self.engines[entry.contender.engine].time(&entry.request(self.seed), conditions)?);
            }
            Ok(())
        })?;

        let mut rows = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let Errors { relative: error, increment: increment_error, nrmse } = contenders[index].1;
            rows.push(Row { error, increment_error, nrmse, ..self.row(entry, &warm[index], &timings[index])? });
        }
        relate(&mut rows, &entries);
        let spreads = rows.iter().filter(|row| row.budget > 0.0).map(|row| row.refine_spread);
        if let Some(worst) = spreads.filter(|&spread| spread > NOISY).reduce(f64::max) {
            self.warnings.push(format!(
                "times at batch {samples} are noisy, with a spread of up to {:.0}%; stop other work, or add --rounds",
                100.0 * worst
            ));
        }
        Ok(rows)
    }

    fn conditions_of(&self, entry: &Entry<'_>) -> Conditions {
        Conditions { no_graph: self.conditions.no_graph || entry.contender.no_graph, ..self.conditions }
    }

    fn row(&mut self, entry: &Entry<'_>, result: &Prediction, timings: &[Timing]) -> Result<Row> {
        let (contender, depths, conditions) = (entry.contender, result.steps.values(), self.conditions_of(entry));
        let (engine, rival) = (&mut self.engines[contender.engine], contender.engine > 0);
        let program = engine.planned(&entry.request(self.seed))?.1;
        let flops = Load { program: &program, depths }.flops();
        let series = |pick: fn(&Timing) -> f64| Times::from_iter(timings.iter().map(pick));
        let (refine, total) = (series(|timing| timing.refine_ms), series(|timing| timing.total_ms));
        let mean_depth = mean(result.steps.map(|&depth| f64::from(depth)).values());
        let (mode, budget) = match contender.workload {
            Workload::Uniform(depth) | Workload::UniformOnWindows(depth) => ("uniform", depth as f64),
            Workload::Adaptive(budget) => ("adaptive", budget),
            Workload::Given(_) => ("adaptive", mean_depth),
            Workload::Tolerance(_) => ("tolerance", mean_depth),
        };
        let peak = self.peak_flops.filter(|_| flops.refinement > 0);
        Ok(Row {
            label: if rival { engine.model().name().to_owned() } else { contender.to_string() },
            mode,
            rival,
            policy: matches!(contender.workload, Workload::Adaptive(_)).then(|| contender.policy.to_string()),
            on_windows: matches!(contender.workload, Workload::UniformOnWindows(_)),
            given_depths: matches!(contender.workload, Workload::Given(_)),
            is_ablation: contender.is_ablation(),
            batching: contender.batching,
            graph: matches!(engine.device(), Device::Cuda(_)) && !conditions.no_graph,
            cache: if conditions.cold { "cold" } else { "warm" },
            budget,
            batch: result.steps.shape()[0],
            error: None,
            increment_error: None,
            nrmse: None,
            refine_flops: flops.refinement,
            total_flops: flops.base + flops.refinement,
            arena_bytes: program.arena_bytes,
            refine_ms: refine.median(),
            total_ms: total.median(),
            copy_ms: series(|timing| timing.copy_ms).median(),
            refine_p5_ms: refine.quantile(0.05),
            refine_p95_ms: refine.quantile(0.95),
            total_p5_ms: total.quantile(0.05),
            total_p95_ms: total.quantile(0.95),
            refine_interval_ms: refine.interval(),
            total_interval_ms: total.interval(),
            refine_spread: refine.spread(),
            rounds: timings.len(),
            share_of_peak: peak.map(|peak| flops.refinement as f64 / (refine.median() * 1e-3) / peak),
            realised_share: None,
            break_even_budget: None,
            setting: Setting::of(engine),
        })
    }

    fn predict(&mut self, entry: &Entry<'_>) -> Result<Prediction> {
        let request = entry.request(self.seed);
        let prediction = self.engines[entry.contender.engine].predict(&request)?;
        prediction.note_warnings(self.warnings);
        Ok(prediction)
    }
}

/// Fills in the figures that compare one row with others.
fn relate(rows: &mut [Row], entries: &[Entry<'_>]) {
    let all = || entries.iter().map(|entry| entry.contender).zip(rows.iter());
    let reference =
        all().find(|(contender, row)| matches!(contender.workload, Workload::Uniform(REFERENCE_DEPTH)) && !row.rival);
    let ms_a_step = reference.map(|(_, row)| row.refine_ms / REFERENCE_DEPTH as f64);
    let adaptive =
        all().filter(|(contender, _)| matches!(contender.workload, Workload::Adaptive(_)) && !contender.is_ablation());
    let line = fit(&Vec::from_iter(adaptive.map(|(_, row)| [row.budget, row.refine_ms])));
    for row in rows.iter_mut().filter(|row| row.budget > 0.0) {
        if row.mode == "adaptive" {
            row.realised_share = ms_a_step.map(|ms| ms * row.budget / row.refine_ms);
        } else if row.mode == "uniform" {
            row.break_even_budget = line.map(|[intercept, slope]| ((row.refine_ms - intercept) / slope).max(0.0));
        }
    }
}

/// The intercept and the slope of the least-squares line through some points, if it rises.
fn fit(points: &[[f64; 2]]) -> Option<[f64; 2]> {
    let [x, y] = [0, 1].map(|axis| points.iter().map(|point| point[axis]).sum::<f64>() / points.len() as f64);
    let moment = |axis: usize| points.iter().map(|point| (point[0] - x) * (point[axis] - [x, y][axis])).sum::<f64>();
    let slope = moment(1) / moment(0);
    (moment(0) > 1e-12 && slope > 0.0).then_some([y - slope * x, slope])
}
