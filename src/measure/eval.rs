//! Error by policy and budget on a test set. `docs/evaluation.md` defines each figure.

use serde::Serialize;

use super::statistics::{mean, ratio_interval, spearman};
use super::test_set::TestSet;
use crate::compile::cost::Load;
use crate::error::Result;
use crate::{Array, Engine, Policy};

#[derive(Clone, Copy)]
pub enum Way {
    Uniform(usize),
    /// Every isolated window at one depth.
    Windows(usize),
    Budget {
        policy: Policy,
        budget: f64,
        pooled: bool,
    },
    Tolerance(f64),
}

/// FLOPs are those of one sample.
#[derive(Clone, Serialize)]
pub struct Row {
    pub label: String,
    pub model: String,
    pub mode: &'static str,
    pub policy: Option<String>,
    pub pooled: bool,
    /// The mean steps of a patch.
    pub budget: f64,
    pub error: f64,
    pub error_interval: Option<[f64; 2]>,
    pub share_of_base: f64,
    pub share_interval: Option<[f64; 2]>,
    pub refine_flops: f64,
    pub total_flops: f64,
    pub tolerance: Option<Tolerance>,
}

/// Shares of the samples.
#[derive(Clone, Copy, Serialize)]
pub struct Tolerance {
    pub requested: f64,
    pub out_of_reach: f64,
    /// Of those that were not out of reach.
    pub met: Option<f64>,
}

/// One way's results for each sample of the test set.
#[derive(Default)]
struct Outcome {
    errors: Vec<f64>,
    out_of_reach: Vec<usize>,
    difficulty: Vec<f32>,
    depths: Vec<f64>,
    base_flops: u64,
    refine_flops: u64,
}

pub struct Evaluation<'a> {
    set: &'a TestSet,
    seed: u64,
    /// The base's relative error on each sample.
    pub base_errors: Vec<f64>,
    /// The base's L2 error as `[sample, patch]`.
    pub patch_errors: Array,
    pub warnings: Vec<String>,
}

impl<'a> Evaluation<'a> {
    /// The set must have the truth.
    pub fn new(engine: &mut Engine, set: &'a TestSet, seed: u64) -> Result<Self> {
        let mut warnings = Vec::new();
        let oracle = Way::Budget { policy: Policy::Oracle, budget: 0.0, pooled: false };
        let Outcome { errors, difficulty, .. } = oracle.run(engine, set, seed, &mut warnings)?;
        let patch_errors = Array::new([errors.len(), difficulty.len() / errors.len()], difficulty)?;
        Ok(Self { set, seed, base_errors: errors, patch_errors, warnings })
    }

    /// The mean over samples of Spearman's ρ between a policy's difficulties and the base's errors on the patches.
    pub fn correlation(&mut self, engine: &mut Engine, policy: Policy) -> Result<Option<f64>> {
        let way = Way::Budget { policy, budget: 0.0, pooled: false };
        let difficulty = way.run(engine, self.set, self.seed, &mut self.warnings)?.difficulty;
        let pairs = difficulty.chunks(self.patch_errors.shape()[1]).zip(self.patch_errors.rows());
        let each = Vec::from_iter(pairs.filter_map(|(guessed, errors)| spearman(guessed, errors)));
        Ok((!each.is_empty()).then(|| mean(&each)))
    }

    pub fn row(&mut self, engine: &mut Engine, way: Way) -> Result<Row> {
        let outcome = way.run(engine, self.set, self.seed, &mut self.warnings)?;
        let (errors, samples, groups) = (&outcome.errors, outcome.errors.len(), &self.set.trajectories);
        let (label, mode, policy, pooled) = match way {
            Way::Uniform(0) => ("base".into(), "uniform", None, false),
            Way::Uniform(depth) => (format!("uniform K={depth}"), "uniform", None, false),
            Way::Windows(depth) => (format!("windows K={depth}"), "windows", None, false),
            Way::Budget { policy, budget, pooled } => (
                format!("{policy} b={budget}{}", if pooled { ", pooled" } else { "" }),
                "adaptive",
                Some(policy),
                pooled,
            ),
            Way::Tolerance(tolerance) => (format!("tolerance {tolerance}"), "tolerance", None, false),
        };
        let tolerance = if let Way::Tolerance(requested) = way { Some(outcome.judge(requested)) } else { None };
        Ok(Row {
            label,
            model: engine.model().name().to_owned(),
            mode,
            policy: policy.map(|policy| policy.to_string()),
            pooled,
            budget: mean(&outcome.depths),
            error: mean(errors),
            error_interval: ratio_interval(errors, &vec![1.0; samples], groups),
            share_of_base: mean(errors) / mean(&self.base_errors),
            share_interval: ratio_interval(errors, &self.base_errors, groups),
            refine_flops: outcome.refine_flops as f64 / samples as f64,
            total_flops: (outcome.base_flops + outcome.refine_flops) as f64 / samples as f64,
            tolerance,
        })
    }
}

impl Way {
    fn run(self, engine: &mut Engine, set: &TestSet, seed: u64, warnings: &mut Vec<String>) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        for (first, batch) in set.batches() {
            let request = batch
                .truth
                .iter()
                .fold(batch.request().seed(seed).position(first, 0), |request, truth| request.truth(truth));
            let mut depths = Array::<u32>::zeros(engine.model().patch_shape(batch.inputs.shape()))?;
            let request = match self {
                Self::Uniform(depth) => request.uniform(depth),
                Self::Windows(depth) => {
                    depths.values_mut().fill(depth as u32);
                    request.depths(&depths)
                }
                Self::Budget { policy, budget, pooled } => request.budget(budget).policy(policy).pooled(pooled),
                Self::Tolerance(tolerance) => request.tolerance(tolerance),
            };
            let prediction = engine.predict(&request)?;
            prediction.note_warnings(warnings);
            let flops = Load { program: &engine.planned(&request)?.1, depths: prediction.steps.values() }.flops();
            outcome.errors.extend(batch.errors(&prediction.field)?);
            outcome.out_of_reach.extend(prediction.out_of_reach.iter().map(|sample| first as usize + sample));
            outcome.difficulty.extend(prediction.difficulty.iter().flat_map(Array::values));
            outcome.depths.extend(prediction.steps.values().iter().map(|&depth| f64::from(depth)));
            outcome.base_flops += flops.base;
            outcome.refine_flops += flops.refinement;
        }
        Ok(outcome)
    }
}

impl Outcome {
    fn judge(&self, requested: f64) -> Tolerance {
        let promised = (0..self.errors.len()).filter(|sample| self.out_of_reach.binary_search(sample).is_err());
        let met = Vec::from_iter(promised.map(|sample| f64::from(self.errors[sample] <= requested)));
        let out_of_reach = self.out_of_reach.len() as f64 / self.errors.len() as f64;
        Tolerance { requested, out_of_reach, met: (!met.is_empty()).then(|| mean(&met)) }
    }
}

/// The cheapest adaptive row whose error is no greater than a baseline's.
#[derive(Serialize)]
pub struct Saving {
    pub baseline: String,
    pub adaptive: Option<String>,
    /// The baseline's FLOPs over that row's. A base alone has no refinement to compare.
    pub refine_flops_ratio: Option<f64>,
    pub total_flops_ratio: Option<f64>,
}

impl Saving {
    /// The oracle needs the truth and a tolerance is no budget, so neither competes.
    pub fn against(baseline: &Row, rows: &[Row]) -> Self {
        let usable = |row: &&Row| row.policy.as_ref().is_some_and(|name| *name != Policy::Oracle.to_string());
        let matching = rows.iter().filter(usable).filter(|row| row.error <= baseline.error);
        let cheapest = matching.min_by(|a, b| a.total_flops.total_cmp(&b.total_flops));
        let both_count = |row: &&Row| row.refine_flops > 0.0 && baseline.refine_flops > 0.0;
        Self {
            baseline: baseline.label.clone(),
            adaptive: cheapest.map(|row| row.label.clone()),
            refine_flops_ratio: cheapest.filter(both_count).map(|row| baseline.refine_flops / row.refine_flops),
            total_flops_ratio: cheapest.map(|row| baseline.total_flops / row.total_flops),
        }
    }
}
