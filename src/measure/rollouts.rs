//! Error over whole rollouts, and correlation horizons. `docs/measuring.md` defines each figure.

use std::ops::Range;

use serde::Serialize;

use super::gas::GasHealth;
use super::increment::{ChannelWeights, MeanError};
use super::scores::{Scores, Summary};
use super::statistics::{mean, pearson, ratio_interval};
use super::strategy::Strategy;
use super::test_set::{NOT_A_FRAME, ZERO_FRAME};
use crate::Engine;
use crate::compile::cost::Load;
use crate::data::{DataSet, PIECE_VALUES};
use crate::domain::{Array, Difference, InputLayout, pieces};
use crate::engine::rollout::Job;
use crate::error::{Result, ensure};
use crate::model::equation::Equation;

/// The thresholds of the correlation, in hundredths.
const THRESHOLDS: std::ops::RangeInclusive<u32> = 70..=99;

/// The errors and the horizons are null if a rollout stopped being finite.
#[derive(Serialize)]
pub struct Row {
    pub label: String,
    pub model: String,
    pub mode: &'static str,
    /// The mean steps of a patch.
    pub budget: f64,
    /// The FLOPs of one frame of one sample.
    pub refine_flops: f64,
    pub total_flops: f64,
    pub failed_at_frame: Option<usize>,
    /// The mean relative L2 error of a frame.
    pub error: Option<f64>,
    pub error_interval: Option<[f64; 2]>,
    /// The mean error of a frame, relative to the true change since the frame before.
    pub increment_error: Option<f64>,
    pub mse: Option<f64>,
    pub mse_interval: Option<[f64; 2]>,
    /// Means over the thresholds.
    pub mean_horizon: Option<f64>,
    pub worst_horizon: Option<f64>,
    pub horizons: Option<Vec<Horizon>>,
    pub scores: Option<Summary>,
    /// The worst of any frame, for the Euler equations.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gas: Option<GasHealth>,
}

#[derive(Serialize)]
pub struct Horizon {
    pub threshold: f64,
    pub mean: f64,
    pub worst: f64,
}

/// One predicted frame against the true one.
#[derive(Clone, Copy, Default)]
struct Score {
    error: f64,
    mse: f64,
    correlation: Option<f64>,
}

/// One strategy's results so far.
#[derive(Default)]
struct Tally {
    /// For each trajectory, the means over its frames.
    errors: Vec<f64>,
    mses: Vec<f64>,
    increment: MeanError,
    gas: Option<GasHealth>,
    /// Each `mean` is still a sum.
    horizons: Vec<Horizon>,
    scores: Scores,
    flops: [f64; 2],
    frames: f64,
    depths: f64,
    failed_at_frame: Option<usize>,
}

/// The frames that one batch should predict, read a few at a time.
struct Truth<'a> {
    data: &'a mut DataSet,
    samples: Range<usize>,
    frames: usize,
    held: Option<(Range<usize>, Array)>,
    weights: Option<&'a ChannelWeights>,
}

/// Rolls every strategy out for `frames` frames, a batch of trajectories at a time. `tick` gets the trajectories that a
/// strategy has done.
pub fn measure(
    engines: &mut [Engine],
    strategies: &[Strategy],
    data: &mut DataSet,
    (frames, seed): (usize, u64),
    warnings: &mut Vec<String>,
    tick: impl Fn(usize),
) -> Result<Vec<Row>> {
    let mut tallies = Vec::from_iter(strategies.iter().map(|_| Tally::default()));
    let weights = ChannelWeights::of(data)?;
    for samples in pieces(0..data.samples(), Engine::comfortable_batch(data.grid())) {
        let job = Job {
            parameters: data.parameters_of(samples.clone()),
            layout: data.input_layout(),
            first_sample: samples.start,
            seed,
            ..Job::new(data.read_first_inputs(samples.clone())?, frames)
        };
        let mut truth = Truth { data, samples, frames, held: None, weights: weights.as_ref() };
        for (strategy, tally) in strategies.iter().zip(&mut tallies) {
            let engine = &mut engines[strategy.engine];
            tally.add(engine, &strategy.applied(job.for_model(engine.model())?), &mut truth, warnings)?;
            tick(truth.samples.len());
        }
    }
    let row = |(strategy, tally): (&Strategy, Tally)| {
        tally.row(strategy, engines[strategy.engine].model().name(), &data.channel_names())
    };
    Ok(strategies.iter().zip(tallies).map(row).collect())
}

impl Truth<'_> {
    /// `[sample, channel, *space]`. The first is the one that follows the input.
    fn frame(&mut self, time: usize) -> Result<Array> {
        let Self { data, samples, frames, held, .. } = self;
        let (times, array) = match held.take().filter(|(times, _)| times.contains(&time)) {
            Some(known) => held.insert(known),
            None => {
                let values = samples.len() * data.channels() * data.grid().iter().product::<usize>();
                let times = time..(*frames).min(time + (PIECE_VALUES / values).max(1));
                let array = data.read_truth(samples.clone(), times.clone())?;
                let shape = [&[samples.len() * times.len()], &array.shape()[2..]].concat();
                held.insert((times, array.reshaped(shape)?))
            }
        };
        Ok(array.take_rows((time - times.start..array.shape()[0]).step_by(times.len())))
    }
}

impl Tally {
    /// `job` is one batch.
    fn add(&mut self, engine: &mut Engine, job: &Job, truth: &mut Truth<'_>, warnings: &mut Vec<String>) -> Result<()> {
        let samples = job.inputs.shape()[0];
        let program = job.with_request(0..samples, 0, &job.inputs, |request| engine.counted(request))?;
        let mut steps = vec![Vec::new(); job.frames];
        let mut scores = vec![vec![Score::default(); job.frames]; samples];
        let is_gas = matches!(engine.model().manifest.equation, Some(Equation::Euler {} | Equation::Euler3d {}));
        let default_gamma = engine.model().manifest.parameters.first().filter(|_| is_gas).map(|gamma| gamma.default);
        let outcome = engine.roll_out(job, |first, time, prediction| {
            prediction.note_warnings(warnings);
            let (found, first) = (&prediction.field, first - job.first_sample);
            let rows = first..first + found.shape()[0];
            let before = if time == 0 { job.inputs.clone() } else { truth.frame(time - 1)? }.take_rows(rows.clone());
            let layout = if time == 0 { job.layout } else { InputLayout::ONE_FRAME };
            let weights = truth.weights;
            let truth = truth.frame(time)?.take_rows(rows);
            ensure!(found.shape() == truth.shape(), Input, "{NOT_A_FRAME}");
            weights.iter().for_each(|weights| self.increment.add(&weights.errors(found, &truth, &before, layout)));
            let cells = found.shape()[2..].iter().product();
            for (sample, (found, truth)) in (first..).zip(found.rows().zip(truth.rows())) {
                scores[sample][time] = Score::of(found, truth, prediction.field.shape()[1])?;
                if let Some(default) = default_gamma {
                    let gamma = job.parameters.first().map_or(default, |(_, values)| values[sample].into());
                    let health = GasHealth::of(found, truth, cells, gamma);
                    self.gas = Some(self.gas.map_or(health, |so_far| so_far.worse(health)));
                }
            }
            let depths: &mut Vec<u32> = &mut steps[time];
            depths.extend_from_slice(prediction.steps.values());
            if first + found.shape()[0] == samples {
                let (more, total) =
                    (Load { program: &program, depths }.flops(), depths.iter().map(|&depth| f64::from(depth)));
                self.flops = [self.flops[0] + more.base as f64, self.flops[1] + more.refinement as f64];
                self.frames += samples as f64;
                self.depths += samples as f64 * total.sum::<f64>() / depths.len() as f64;
                *depths = Vec::new();
            }
            self.scores.add_frame(time, found, &truth)
        })?;
        self.failed_at_frame =
            outcome.failure.map(|_| outcome.frames + 1).into_iter().chain(self.failed_at_frame).min();
        for frames in &scores {
            self.errors.push(mean(&Vec::from_iter(frames.iter().map(|score| score.error))));
            self.mses.push(mean(&Vec::from_iter(frames.iter().map(|score| score.mse))));
            self.add_horizons(frames, engine.model().dt().unwrap_or(1.0));
        }
        Ok(())
    }

    /// A trajectory that never falls under a threshold counts as its whole length. A constant frame has no
    /// correlation, and does not fall.
    fn add_horizons(&mut self, frames: &[Score], dt: f64) {
        if self.horizons.is_empty() {
            let empty = |hundredths| Horizon { threshold: f64::from(hundredths) / 100.0, mean: 0.0, worst: f64::MAX };
            self.horizons.extend(THRESHOLDS.map(empty));
        }
        for Horizon { threshold, mean, worst } in &mut self.horizons {
            let falls = |score: &Score| score.correlation.is_some_and(|rho| rho < *threshold);
            let time = dt * frames.iter().position(falls).map_or(frames.len(), |frame| frame + 1) as f64;
            (*mean, *worst) = (*mean + time, worst.min(time));
        }
    }

    fn row(mut self, strategy: &Strategy, model: &str, channels: &[String]) -> Row {
        let (finite, count) = (self.failed_at_frame.is_none(), self.errors.len());
        let summary = |each: &[f64]| match finite {
            true => (Some(mean(each)), ratio_interval(each, &vec![1.0; count], &Vec::from_iter(0..count))),
            false => (None, None),
        };
        let ((error, error_interval), (mse, mse_interval)) = (summary(&self.errors), summary(&self.mses));
        self.horizons.iter_mut().for_each(|horizon| horizon.mean /= count as f64);
        let horizons = finite.then_some(self.horizons);
        let overall =
            |pick: fn(&Horizon) -> f64| horizons.as_ref().map(|all| mean(&Vec::from_iter(all.iter().map(pick))));
        let (label, mode) = strategy.describe();
        let (label, mode) = if strategy.engine > 0 { (format!("{model}, {label}"), "against") } else { (label, mode) };
        Row {
            label,
            model: model.to_owned(),
            mode,
            budget: self.depths / self.frames,
            refine_flops: self.flops[1] / self.frames,
            total_flops: (self.flops[0] + self.flops[1]) / self.frames,
            failed_at_frame: self.failed_at_frame,
            error,
            error_interval,
            increment_error: self.increment.get().filter(|_| finite),
            gas: self.gas.filter(|_| finite),
            mse,
            mse_interval,
            mean_horizon: overall(|horizon| horizon.mean),
            worst_horizon: overall(|horizon| horizon.worst),
            horizons,
            scores: self.scores.summary(channels).filter(|_| finite),
        }
    }
}

impl Score {
    fn of(found: &[f32], truth: &[f32], channels: usize) -> Result<Self> {
        let error = Difference::between(found, truth).relative_l2;
        ensure!(error.is_finite(), Input, "{ZERO_FRAME}");
        let squares = found.iter().zip(truth).map(|(&found, &truth)| (f64::from(found) - f64::from(truth)).powi(2));
        // Taken together, channels of different offsets or sizes would correlate whatever their cells held.
        let cells = found.len() / channels;
        let each = Vec::from_iter(found.chunks(cells).zip(truth.chunks(cells)).filter_map(|(a, b)| pearson(a, b)));
        let correlation = (!each.is_empty()).then(|| mean(&each));
        Ok(Self { error, mse: squares.sum::<f64>() / found.len() as f64, correlation })
    }
}
