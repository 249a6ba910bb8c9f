//! Error by policy and budget on a test set. `docs/measuring.md` defines each figure.

use std::collections::BTreeMap;

use serde::Serialize;

use super::increment::MeanError;
use super::pairs::Pairs;
use super::residual_ratio::ResidualRatio;
use super::scores::{Scores, Summary};
use super::statistics::{ratio_interval, spearman};
use super::test_set::TestSet;
use crate::compile::cost::Load;
use crate::engine::Effort;
use crate::error::Result;
use crate::{Array, Engine, Policy, Prediction};

/// The errors of single patches are kept for at most this many samples, spread evenly over the set.
const MAX_DIAGNOSED: usize = 1 << 13;

#[derive(Clone, Copy)]
pub enum Method {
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
    pub increment_error: Option<f64>,
    pub share_of_base: f64,
    pub share_interval: Option<[f64; 2]>,
    pub refine_flops: f64,
    pub total_flops: f64,
    pub tolerance: Option<Tolerance>,
    pub scores: Option<Summary>,
}

/// Shares of the samples.
#[derive(Clone, Copy, Serialize)]
pub struct Tolerance {
    pub requested: f64,
    pub out_of_reach: f64,
    /// The share that met the tolerance, of the samples that were not out of reach.
    pub met: Option<f64>,
}

/// A way of refining on one of the engines. The first has the model itself, and the others its rivals.
pub struct Entrant {
    pub engine: usize,
    pub method: Method,
    tally: Tally,
}

/// Sums over the samples so far.
#[derive(Default)]
struct Tally {
    errors: Errors,
    increment: MeanError,
    scores: Scores,
    /// The steps, and the patches that took them.
    steps: [u64; 2],
    base_flops: u64,
    refine_flops: u64,
    out_of_reach: usize,
    /// The others that met the tolerance.
    met: usize,
}

#[derive(Default)]
struct Errors {
    total: f64,
    by_trajectory: BTreeMap<usize, f64>,
}

pub struct Evaluation {
    pub rows: Vec<Row>,
    pub trajectories: usize,
    /// For each ranked policy, the mean over samples of Spearman's ρ between its difficulties and the base's errors.
    pub correlations: Vec<Option<f64>>,
    /// The base's relative error on the diagnosed samples.
    pub base_errors: Vec<f64>,
    /// The base's L2 error on them, as `[sample, patch]`.
    pub patch_errors: Array,
    pub residual_ratio: Option<f64>,
    pub warnings: Vec<String>,
}

impl Evaluation {
    /// Reads each piece of the set once, and runs everything on it. `tick` gets the samples that an entrant has done.
    pub fn measure(
        engines: &mut [Engine],
        mut entrants: Vec<Entrant>,
        ranked: &[Policy],
        pairs: &mut Pairs,
        seed: u64,
        tick: impl Fn(usize),
    ) -> Result<Self> {
        let spacing = pairs.count().div_ceil(MAX_DIAGNOSED);
        let (mut base, mut counts, mut rhos) = (Errors::default(), Errors::default(), vec![[0.0; 2]; ranked.len()]);
        let (mut base_errors, mut patch_errors, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
        let mut residual_ratio = ResidualRatio::default();
        for piece in pairs.pieces() {
            for batch in piece?.batches() {
                let mut difficulties = |policy: Policy| {
                    let method = Method::Budget { policy, budget: 0.0, pooled: false };
                    let Prediction { field, difficulty, .. } =
                        method.run(&mut engines[0], &batch, seed, &mut warnings)?.0;
                    Ok::<_, crate::Error>((field, difficulty.expect("a policy ran")))
                };
                let (field, truly) = difficulties(Policy::Oracle)?;
                let errors = batch.errors(&field)?;
                base.add(&batch, &errors);
                counts.add(&batch, &vec![1.0; errors.len()]);
                let numbered = (batch.first..).zip(errors.iter().zip(truly.rows()));
                for (_, (error, patches)) in numbered.filter(|(sample, _)| sample.is_multiple_of(spacing)) {
                    base_errors.push(*error);
                    patch_errors.extend_from_slice(patches);
                }
                for (&policy, [sum, count]) in ranked.iter().zip(&mut rhos) {
                    let (_, guessed) = difficulties(policy)?;
                    for rho in guessed.rows().zip(truly.rows()).filter_map(|(guessed, truly)| spearman(guessed, truly))
                    {
                        (*sum, *count) = (*sum + rho, *count + 1.0);
                    }
                }
                residual_ratio.add(&mut engines[0], &batch, &field)?;
                for entrant in &mut entrants {
                    entrant.add(&mut engines[entrant.engine], &batch, seed, &mut warnings)?;
                    tick(batch.samples());
                }
            }
        }
        Ok(Self {
            rows: entrants.iter().map(|entrant| entrant.row(&engines[entrant.engine], pairs, &base, &counts)).collect(),
            trajectories: counts.by_trajectory.len(),
            correlations: rhos.into_iter().map(|[sum, count]| (count > 0.0).then(|| sum / count)).collect(),
            patch_errors: Array::new([base_errors.len(), patch_errors.len() / base_errors.len()], patch_errors)?,
            base_errors,
            residual_ratio: residual_ratio.get(),
            warnings,
        })
    }
}

impl Errors {
    fn add(&mut self, batch: &TestSet, errors: &[f64]) {
        for (error, &trajectory) in errors.iter().zip(&batch.trajectories) {
            self.total += error;
            *self.by_trajectory.entry(trajectory).or_default() += error;
        }
    }

    /// Returns the confidence interval of the ratio of their totals.
    fn interval_over(&self, weights: &Self) -> Option<[f64; 2]> {
        let [values, weights] = [self, weights].map(|sums| Vec::from_iter(sums.by_trajectory.values().copied()));
        ratio_interval(&values, &weights, &Vec::from_iter(0..values.len()))
    }
}

impl Entrant {
    pub fn new(engine: usize, method: Method) -> Self {
        Self { engine, method, tally: Tally::default() }
    }

    fn add(&mut self, engine: &mut Engine, batch: &TestSet, seed: u64, warnings: &mut Vec<String>) -> Result<()> {
        let (Prediction { field, steps, out_of_reach, .. }, [base, refinement]) =
            self.method.run(engine, batch, seed, warnings)?;
        let (tally, errors) = (&mut self.tally, batch.errors(&field)?);
        tally.errors.add(batch, &errors);
        tally.increment.add(&batch.increment_errors(&field));
        batch.truth.iter().try_for_each(|truth| tally.scores.add_frame(0, &field, truth))?;
        tally.steps[0] += steps.values().iter().map(|&depth| u64::from(depth)).sum::<u64>();
        tally.steps[1] += steps.values().len() as u64;
        tally.base_flops += base;
        tally.refine_flops += refinement;
        tally.out_of_reach += out_of_reach.len();
        if let Method::Tolerance(requested) = self.method {
            let promised = (0..errors.len()).filter(|sample| out_of_reach.binary_search(sample).is_err());
            tally.met += promised.filter(|&sample| errors[sample] <= requested).count();
        }
        Ok(())
    }

    /// `counts` has an error of one for each sample.
    fn row(&self, engine: &Engine, pairs: &Pairs, base: &Errors, counts: &Errors) -> Row {
        let samples = pairs.count();
        let (Self { method, tally, .. }, model) = (self, engine.model().name().to_owned());
        let (label, mode, policy, pooled) = match *method {
            Method::Uniform(0) => ("base".into(), "uniform", None, false),
            Method::Uniform(depth) => (format!("uniform K={depth}"), "uniform", None, false),
            Method::Windows(depth) => (format!("windows K={depth}"), "windows", None, false),
            Method::Budget { policy, budget, pooled } => (
                format!("{policy} b={budget}{}", if pooled { ", pooled" } else { "" }),
                "adaptive",
                Some(policy),
                pooled,
            ),
            Method::Tolerance(tolerance) => (format!("tolerance {tolerance}"), "tolerance", None, false),
        };
        let (label, mode) = if self.engine > 0 { (format!("{model}, {label}"), "against") } else { (label, mode) };
        let (mean, promised) = (|sum: f64| sum / samples as f64, samples - tally.out_of_reach);
        let judge = |requested| Tolerance {
            requested,
            out_of_reach: mean(tally.out_of_reach as f64),
            met: (promised > 0).then(|| tally.met as f64 / promised as f64),
        };
        Row {
            label,
            model,
            mode,
            policy: policy.map(|policy| policy.to_string()),
            pooled,
            budget: tally.steps[0] as f64 / tally.steps[1] as f64,
            error: mean(tally.errors.total),
            error_interval: tally.errors.interval_over(counts),
            increment_error: tally.increment.get(),
            share_of_base: mean(tally.errors.total) / mean(base.total),
            share_interval: tally.errors.interval_over(base),
            refine_flops: mean(tally.refine_flops as f64),
            total_flops: mean((tally.base_flops + tally.refine_flops) as f64),
            tolerance: if let Method::Tolerance(requested) = *method { Some(judge(requested)) } else { None },
            scores: tally.scores.summary(&pairs.channel_names()),
        }
    }
}

impl Method {
    /// Isolated windows at one depth have no such form.
    pub fn as_strategy(self, engine: usize) -> Option<super::strategy::Strategy> {
        let (effort, policy, pooled) = match self {
            Self::Uniform(depth) => (Effort::Uniform(depth), Policy::default(), false),
            Self::Budget { policy, budget, pooled } => (Effort::Budget(budget), policy, pooled),
            Self::Tolerance(tolerance) => (Effort::Tolerance(tolerance), Policy::default(), false),
            Self::Windows(_) => return None,
        };
        Some(super::strategy::Strategy { engine, policy, pooled, ..effort.into() })
    }

    /// Predicts, and also returns the FLOPs of the base and of the refinement.
    fn run(
        self,
        engine: &mut Engine,
        batch: &TestSet,
        seed: u64,
        warnings: &mut Vec<String>,
    ) -> Result<(Prediction, [u64; 2])> {
        let batch = batch.for_model(engine.model())?;
        let request = batch.request().seed(seed).position(batch.first as u32, 0);
        let request = batch.truth.iter().fold(request, |request, truth| request.truth(truth));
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
        let flops = Load { program: &*engine.counted(&request)?, depths: prediction.steps.values() }.flops();
        Ok((prediction, [flops.base, flops.refinement]))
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
