//! Whether adaptivity can pay: where the base's error lies, and how well the policies find it.

use std::f64::consts::FRAC_1_SQRT_2;

use serde::Serialize;

use super::errors::Moments;
use super::record::Row;
use super::statistics::spearman;
use super::strategy::Strategy;
use super::test_set::TestSet;
use super::theory::{self, Expected};
use crate::engine::Effort;
use crate::error::Result;
use crate::{Array, Engine, Policy};

/// The errors of single patches are kept for at most this many samples, spread evenly over the set.
const MAX_DIAGNOSED: usize = 1 << 13;
/// A prediction's residual is the truth's own plus a part that its error causes. If the two are unrelated their squares
/// add, so from this ratio on the truth's part is the larger, and removing both leaves more error than there was.
pub const MAX_USEFUL_RATIO: f64 = FRAC_1_SQRT_2;

#[derive(Serialize)]
pub struct Diagnosis {
    pub spearman: Vec<Correlation>,
    pub concentration: [Concentration; 2],
    /// The residual's norm at the truth over that at the base's prediction.
    pub residual_ratio: Option<f64>,
    pub decay_rate: Option<f64>,
    pub theory: Vec<Expected>,
    /// The base's relative error on the diagnosed samples.
    #[serde(skip)]
    base_errors: Vec<f64>,
    /// The base's L2 error on them, as `[sample, patch]`.
    #[serde(skip)]
    patch_errors: Array,
}

/// The mean over samples of Spearman's ρ between a policy's difficulties and the base's errors.
#[derive(Serialize)]
pub struct Correlation {
    pub policy: String,
    pub rho: Option<f64>,
}

/// The worst share of the `patches` holds this share of the squared `error`.
#[derive(Serialize)]
pub struct Concentration {
    pub patches: f64,
    pub error: f64,
}

impl Diagnosis {
    /// Runs the base and the `ranked` policies on each pair.
    pub fn of(engine: &mut Engine, set: &mut TestSet, ranked: &[Policy], seed: u64) -> Result<Self> {
        let spacing = set.count.div_ceil(MAX_DIAGNOSED);
        let model = engine.model().clone();
        let mut base_errors = Vec::new();
        let mut patch_errors = Vec::new();
        let mut rhos = vec![[0.0; 2]; ranked.len()];
        let mut residuals = [0.0; 2];
        set.each_batch(seed, |_, batch| {
            let truth = batch.truth.as_ref().expect("the set is one of pairs");
            let mut difficulties = |policy: Policy, initial: Option<&Array>| {
                let strategy = Strategy { policy, ..Effort::Budget(0.0).into() };
                let prediction = strategy.with_request(&strategy.job(&model, &batch.job)?, |request| {
                    let request = batch.with_truth(request);
                    engine.predict(&initial.into_iter().fold(request, |request, field| request.initial(field)))
                })?;
                Result::<_>::Ok((prediction.field, prediction.difficulty.expect("a policy ran")))
            };
            let (base, truly) = difficulties(Policy::Oracle, None)?;
            let samples = (batch.job.first_sample..).zip(base.rows().zip(truth.rows()).zip(truly.rows()));
            for (_, ((found, truth), patches)) in samples.filter(|(sample, _)| sample.is_multiple_of(spacing)) {
                base_errors.push(Moments::relative_l2(&[Moments::of(found, truth)]).unwrap_or(0.0));
                patch_errors.extend_from_slice(patches);
            }
            for (&policy, [sum, count]) in ranked.iter().zip(&mut rhos) {
                let (_, guessed) = difficulties(policy, None)?;
                for rho in guessed.rows().zip(truly.rows()).filter_map(|(guessed, truly)| spearman(guessed, truly)) {
                    *sum += rho;
                    *count += 1.0;
                }
            }
            // The residual policy's difficulties are the residual's norms on the patches.
            for (sum, field) in residuals.iter_mut().zip([truth, &base]).filter(|_| model.manifest.has_residual()) {
                let (_, norms) = difficulties(Policy::Residual, Some(field))?;
                let whole = |patches: &[f32]| patches.iter().map(|&norm| f64::from(norm).powi(2)).sum::<f64>().sqrt();
                *sum += norms.rows().map(whole).sum::<f64>();
            }
            Ok(())
        })?;
        let patch_errors = Array::new([base_errors.len(), patch_errors.len() / base_errors.len()], patch_errors)?;
        let correlation = |(policy, [sum, count]): (&Policy, [f64; 2])| Correlation {
            policy: policy.to_string(),
            rho: (count > 0.0).then(|| sum / count),
        };
        let held = |patches| Concentration { patches, error: theory::concentration(&patch_errors, patches) };
        Ok(Self {
            spearman: ranked.iter().zip(rhos).map(correlation).collect(),
            concentration: [0.1, 0.25].map(held),
            residual_ratio: (residuals[1] > 0.0).then(|| residuals[0] / residuals[1]),
            decay_rate: None,
            theory: Vec::new(),
            base_errors,
            patch_errors,
        })
    }

    /// Adds the rate at which the uniform rows lower the error, and what each budget would then leave at best.
    pub fn with_theory(self, rows: &[Row], budgets: &[f64], max_depth: usize) -> Self {
        let uniform = rows.iter().filter(|row| row.mode == "uniform");
        let shares = uniform.filter_map(|row| Some((row.budget, row.details.as_ref()?.share_of_base?)));
        let decay_rate = theory::decay_rate(shares);
        let expected = |&budget: &f64| {
            let rate = decay_rate.filter(|&rate| rate > 0.0)?;
            Some(theory::expected(&self.patch_errors, &self.base_errors, rate, max_depth, budget))
        };
        Self { decay_rate, theory: budgets.iter().filter_map(expected).collect(), ..self }
    }
}
