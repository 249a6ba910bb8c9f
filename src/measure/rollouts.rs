//! Error over whole rollouts, and correlation horizons. `docs/rollouts.md` defines each figure.

use serde::Serialize;

use super::metrics::Difference;
use super::statistics::{mean, pearson, ratio_interval};
use super::test_set::{NOT_A_FRAME, ZERO_FRAME};
use super::trajectories::Trajectories;
use crate::Engine;
use crate::compile::cost::Load;
use crate::engine::rollout::{Effort, Job};
use crate::error::{Result, ensure};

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
    /// For one frame of one sample.
    pub refine_flops: f64,
    pub total_flops: f64,
    pub failed_at_frame: Option<usize>,
    /// The mean relative L2 error of a frame.
    pub error: Option<f64>,
    pub error_interval: Option<[f64; 2]>,
    pub mse: Option<f64>,
    pub mse_interval: Option<[f64; 2]>,
    /// Means over the thresholds.
    pub mean_horizon: Option<f64>,
    pub worst_horizon: Option<f64>,
    pub horizons: Option<Vec<Horizon>>,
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

impl Row {
    /// `job` starts from the first frames of `truth`.
    pub fn measure(engine: &mut Engine, job: &Job, truth: &Trajectories, warnings: &mut Vec<String>) -> Result<Self> {
        let same = engine.model().frame_shape(&job.inputs.shape()[2..])? == job.inputs.shape()[1..];
        ensure!(same, Input, "{NOT_A_FRAME}");
        let (mut scores, mut steps) = (vec![vec![Score::default(); job.frames]; truth.count()], Vec::new());
        let outcome = engine.roll_out(job, |first, time, prediction| {
            prediction.note_warnings(warnings);
            for (sample, found) in (first..).zip(prediction.field.rows()) {
                scores[sample][time] = Score::of(found, truth.frame(sample, time + 1))?;
            }
            steps.push((first, prediction.steps));
            Ok(())
        })?;

        let (mut flops, mut frames, mut depths) = ([0.0; 2], 0.0, 0.0);
        for batch in steps.chunk_by(|a, b| a.0 == b.0) {
            let rows = batch[0].0..batch[0].0 + batch[0].1.shape()[0];
            let input = job.inputs.take_rows(rows.clone());
            let (_, program) = job.with_request(rows.clone(), 0, &input, |request| engine.planned(request))?;
            for (_, steps) in batch {
                let more = Load { program: &program, depths: steps.values() }.flops();
                flops = [flops[0] + more.base as f64, flops[1] + more.refinement as f64];
                frames += rows.len() as f64;
                depths += rows.len() as f64 * mean(steps.map(|&depth| f64::from(depth)).values());
            }
        }

        let scores = outcome.failure.is_none().then_some(&scores);
        let summary = |pick: fn(&Score) -> f64| {
            let Some(scores) = scores else { return (None, None) };
            let each = Vec::from_iter(scores.iter().map(|frames| mean(&Vec::from_iter(frames.iter().map(pick)))));
            (Some(mean(&each)), ratio_interval(&each, &vec![1.0; each.len()], &Vec::from_iter(0..each.len())))
        };
        let ((error, error_interval), (mse, mse_interval)) = (summary(|score| score.error), summary(|score| score.mse));
        let horizons = scores.map(|scores| horizons(scores, engine.model().dt().unwrap_or(1.0)));
        let overall =
            |pick: fn(&Horizon) -> f64| horizons.as_ref().map(|all| mean(&Vec::from_iter(all.iter().map(pick))));
        let (label, mode) = describe(job);
        Ok(Self {
            label,
            model: engine.model().name().to_owned(),
            mode,
            budget: depths / frames,
            refine_flops: flops[1] / frames,
            total_flops: (flops[0] + flops[1]) / frames,
            failed_at_frame: outcome.failure.map(|_| outcome.frames + 1),
            error,
            error_interval,
            mse,
            mse_interval,
            mean_horizon: overall(|horizon| horizon.mean),
            worst_horizon: overall(|horizon| horizon.worst),
            horizons,
        })
    }
}

fn describe(job: &Job) -> (String, &'static str) {
    match job.effort {
        Effort::Uniform(0) => ("base".into(), "uniform"),
        Effort::Uniform(depth) => (format!("uniform K={depth}"), "uniform"),
        Effort::Tolerance(tolerance) => (format!("tolerance {tolerance}"), "tolerance"),
        Effort::Budget(budget) => {
            let carried = if job.carry > 0.0 { format!(", carry {}", job.carry) } else { String::new() };
            let shared = if job.over_rollout {
                ", over the rollout"
            } else if job.pooled {
                ", pooled"
            } else {
                ""
            };
            (format!("{} b={budget}{carried}{shared}", job.policy), "adaptive")
        }
        Effort::Default | Effort::Depths(_) => ("given".into(), "adaptive"),
    }
}

impl Score {
    fn of(found: &[f32], truth: &[f32]) -> Result<Self> {
        let error = Difference::between(found, truth).relative_l2;
        ensure!(error.is_finite(), Input, "{ZERO_FRAME}");
        let squares = found.iter().zip(truth).map(|(&found, &truth)| (f64::from(found) - f64::from(truth)).powi(2));
        Ok(Self { error, mse: squares.sum::<f64>() / found.len() as f64, correlation: pearson(found, truth) })
    }
}

/// A trajectory that never falls under a threshold counts as its whole length. A constant frame has no correlation, and
/// does not fall.
fn horizons(scores: &[Vec<Score>], dt: f64) -> Vec<Horizon> {
    let at = |hundredths: u32| {
        let threshold = f64::from(hundredths) / 100.0;
        let falls = |score: &Score| score.correlation.is_some_and(|rho| rho < threshold);
        let time =
            |frames: &Vec<Score>| dt * frames.iter().position(falls).map_or(frames.len(), |frame| frame + 1) as f64;
        let times = Vec::from_iter(scores.iter().map(time));
        Horizon { threshold, mean: mean(&times), worst: times.into_iter().fold(f64::MAX, f64::min) }
    };
    THRESHOLDS.map(at).collect()
}
