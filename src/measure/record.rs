//! The records of `bench` and `eval`. `docs/measuring.md` defines each field.

use serde::Serialize;

use super::errors::{Metric, Pooling, Sums};
use super::horizons::Horizon;
use super::physical::Physical;
use super::scores::Summary;
use super::statistics::mean;
use super::strategy::Strategy;
use super::tally::{Tally, Work};
use super::test_set::TestSet;
use crate::backend::Hardware;
use crate::compile::Batching;
use crate::engine::{Effort, Engine};

/// What ran, and on what.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Setting {
    pub model: String,
    pub grid: Vec<usize>,
    pub patch: Option<Vec<usize>>,
    pub halo: Option<usize>,
    pub device: String,
    pub precision: String,
    #[serde(flatten)]
    pub hardware: Hardware,
    pub version: &'static str,
    /// Null for a build from outside a git checkout.
    pub commit: Option<&'static str>,
}

impl Setting {
    pub fn of(engine: &mut Engine) -> Self {
        let hardware = engine.backend().hardware();
        let model = engine.model();
        Self {
            model: model.name().to_owned(),
            grid: engine.latest_grid().to_vec(),
            patch: model.refinement().map(|refinement| refinement.patch.clone()),
            halo: model.refinement().and_then(|refinement| refinement.halo()),
            device: engine.device().to_string(),
            precision: engine.precision().to_string(),
            hardware,
            version: env!("CARGO_PKG_VERSION"),
            commit: option_env!("ATCA_COMMIT"),
        }
    }
}

/// All that was measured of one strategy.
#[derive(Clone, Serialize)]
pub struct Row {
    pub label: String,
    pub model: String,
    pub mode: &'static str,
    pub rival: bool,
    pub peer: Option<String>,
    pub policy: Option<String>,
    pub pooled: bool,
    pub on_windows: bool,
    pub given_depths: bool,
    /// The mean steps of a patch.
    pub budget: f64,
    pub threshold: Option<f64>,
    /// The FLOPs of one frame: of the timed batch, or else of one sample.
    pub refine_flops: u64,
    pub total_flops: u64,
    #[serde(flatten)]
    pub errors: Errors,
    #[serde(flatten)]
    pub details: Option<Details>,
    #[serde(flatten)]
    pub timed: Option<Timed>,
    #[serde(skip)]
    pub strategy: Strategy,
    #[serde(skip)]
    pub work: Work,
    /// It is a rival at its greatest depth, which sets the error to match.
    #[serde(skip)]
    pub stands_for_rival: bool,
    /// How many times as long a rival took in the engine as in PyTorch, when it was exported.
    #[serde(skip)]
    pub slowdown: Option<f64>,
}

/// The figures are those of the whole test set, and are null without a truth or after a frame that is not finite.
#[derive(Clone, Default, Serialize)]
pub struct Errors {
    pub pooled_error: Option<f64>,
    pub pooled_error_interval: Option<[f64; 2]>,
    pub error: Option<f64>,
    pub error_interval: Option<[f64; 2]>,
    pub increment_error: Option<f64>,
    pub mse: Option<f64>,
    pub mse_interval: Option<[f64; 2]>,
    pub nrmse: Option<f64>,
    #[serde(skip)]
    pub all: Vec<Sums>,
    /// The draws that rows are chosen on.
    #[serde(skip)]
    pub validation: Vec<Sums>,
    /// The draws that a chosen row is reported on.
    #[serde(skip)]
    pub held_out: Vec<Sums>,
}

impl Errors {
    /// Without draws of a validation set, the test set's are dealt out to the two parts in turn, by their size. That
    /// depends on the truth alone, so neither the order of a file nor its faint trajectories change the parts.
    pub fn of(all: Vec<Sums>, validation: Option<Vec<Sums>>) -> Self {
        let [_, sizes] = Metric::PooledError.terms(&all);
        let mut order = Vec::from_iter(0..all.len());
        order.sort_by(|&a, &b| sizes[b].total_cmp(&sizes[a]));
        let dealt = |first: usize| order.iter().skip(first).step_by(2).map(|&draw| all[draw].clone()).collect();
        let (validation, held_out) = match validation {
            Some(validation) => (validation, all.clone()),
            None => (dealt(usize::from(all.len() > 1)), dealt(0)),
        };
        Self {
            pooled_error: Metric::PooledError.of(&all),
            pooled_error_interval: Metric::PooledError.interval(&all),
            error: Metric::Error.of(&all),
            error_interval: Metric::Error.interval(&all),
            increment_error: Metric::IncrementError.of(&all),
            mse: Metric::Mse.of(&all),
            mse_interval: Metric::Mse.interval(&all),
            nrmse: Metric::Nrmse.of(&all),
            all,
            validation,
            held_out,
        }
    }
}

/// What `eval` adds to a row.
#[derive(Clone, Default, Serialize)]
pub struct Details {
    /// The row's `error` over the base's.
    pub share_of_base: Option<f64>,
    pub share_interval: Option<[f64; 2]>,
    pub tolerance: Option<Tolerance>,
    pub scores: Option<Summary>,
    pub failed_at_frame: Option<usize>,
    /// Means over the thresholds of `horizons`.
    pub mean_horizon: Option<f64>,
    pub worst_horizon: Option<f64>,
    pub horizons: Option<Vec<Horizon>>,
    #[serde(flatten)]
    pub physical: Physical,
    /// Each frame up to one that is not finite.
    #[serde(skip)]
    pub by_frame: Vec<(Sums, Work)>,
}

/// The shares are those of the predictions.
#[derive(Clone, Copy, Serialize)]
pub struct Tolerance {
    pub requested: f64,
    pub out_of_reach: f64,
    /// The share that met the tolerance, of those that were not out of reach.
    pub met: Option<f64>,
}

impl Details {
    pub fn of(tally: &Tally, strategy: &Strategy, set: &TestSet, pooling: &Pooling) -> Self {
        let reached = tally.by_frame.iter().take(tally.failed_at_frame.map_or(usize::MAX, |frame| frame - 1));
        let by_frame = reached.map(|(sums, work)| (pooling.applied(sums), *work)).collect();
        if tally.failed_at_frame.is_some() {
            return Self { failed_at_frame: tally.failed_at_frame, by_frame, ..Self::default() };
        }
        let promised = tally.work.predictions - tally.out_of_reach as f64;
        let judged = |requested| Tolerance {
            requested,
            out_of_reach: tally.out_of_reach as f64 / tally.work.predictions,
            met: (promised > 0.0).then(|| tally.met as f64 / promised),
        };
        let horizons = set.rollout.map(|_| tally.horizons.clone());
        let overall = |pick: fn(&Horizon) -> f64| Some(mean(&Vec::from_iter(horizons.as_ref()?.iter().map(pick))));
        Self {
            tolerance: if let Effort::Tolerance(requested) = strategy.effort { Some(judged(requested)) } else { None },
            scores: tally.scores.summary(&set.data().channel_names()),
            mean_horizon: overall(|horizon| horizon.mean),
            worst_horizon: overall(|horizon| horizon.worst),
            horizons,
            physical: tally.physical.clone(),
            by_frame,
            ..Self::default()
        }
    }
}

/// Bytes and times are those of one frame of the whole batch.
#[derive(Clone, Default, Serialize)]
pub struct Timed {
    pub batch: usize,
    pub batching: Batching,
    pub graph: bool,
    pub cache: &'static str,
    pub arena_bytes: usize,
    pub refine_ms: f64,
    pub total_ms: f64,
    pub copy_ms: f64,
    pub refine_p5_ms: f64,
    pub refine_p95_ms: f64,
    pub total_p5_ms: f64,
    pub total_p95_ms: f64,
    /// Confidence intervals of the two medians.
    pub refine_interval_ms: [f64; 2],
    pub total_interval_ms: [f64; 2],
    pub refine_spread: f64,
    pub rounds: usize,
    /// The number of different inputs that the times are the mean of.
    pub timed_batches: usize,
    /// The share of its cores that the process was given, on a CPU.
    pub cpu_share: Option<f64>,
    pub doubt: Option<Doubt>,
    pub share_of_peak: Option<f64>,
    pub realised_share: Option<f64>,
    /// On a uniform row, the budget at which adaptive refinement takes as long.
    pub break_even_budget: Option<f64>,
    #[serde(flatten)]
    pub setting: Setting,
}

/// Why no verdict may rest on a time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    TooFewRounds,
    BusyMachine,
    Noisy,
}

impl Row {
    /// Returns the FLOPs of one frame of one sample.
    pub fn flops(&self) -> Option<f64> {
        Some(self.work.flops())
    }

    /// Returns the milliseconds of one frame of one sample.
    pub fn ms(&self) -> Option<f64> {
        self.timed.as_ref().map(|timed| timed.total_ms / timed.batch as f64)
    }
}
