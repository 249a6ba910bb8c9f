//! A benchmark's records. `docs/measuring.md` defines each field.

use serde::Serialize;

use super::answer::Errors;
use super::frontier::{Competitor, Kind};
use crate::backend::Hardware;
use crate::compile::Batching;
use crate::engine::Engine;

/// What ran, and on what.
#[derive(Clone, Debug, Serialize)]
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

/// FLOPs, bytes and times are those of the whole batch.
#[derive(Debug, Serialize)]
pub struct Row {
    pub label: String,
    pub mode: &'static str,
    pub rival: bool,
    pub policy: Option<String>,
    pub on_windows: bool,
    pub given_depths: bool,
    #[serde(skip)]
    pub is_ablation: bool,
    pub batching: Batching,
    pub graph: bool,
    pub cache: &'static str,
    pub budget: f64,
    pub batch: usize,
    /// The mean over the test set of the relative L2 error.
    pub error: Option<f64>,
    pub refine_flops: u64,
    pub total_flops: u64,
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
    pub share_of_peak: Option<f64>,
    pub realised_share: Option<f64>,
    /// On a uniform row, the budget at which adaptive refinement takes as long.
    pub break_even_budget: Option<f64>,
    #[serde(flatten)]
    pub setting: Setting,
    /// The mean over the test set of the error relative to the true change.
    pub increment_error: Option<f64>,
    /// The mean over the test set and the channels of each channel's relative L2 error.
    pub nrmse: Option<f64>,
}

impl Row {
    /// Returns the row's cost and error for one sample. Ablations and given depths do not compete.
    pub fn competitor(&self) -> Option<Competitor> {
        if self.is_ablation || self.given_depths {
            return None;
        }
        let kind = match (self.rival, self.mode) {
            (true, _) => Kind::Rival,
            (false, "uniform") if self.budget == 0.0 => Kind::Base,
            (false, "uniform") => Kind::Uniform,
            (false, _) => Kind::Adaptive,
        };
        Some(Competitor {
            label: self.label.clone(),
            kind,
            errors: Errors { relative: self.error, increment: self.increment_error, nrmse: self.nrmse },
            flops: self.total_flops as f64 / self.batch as f64,
            ms: Some(self.total_ms / self.batch as f64),
        })
    }
}
