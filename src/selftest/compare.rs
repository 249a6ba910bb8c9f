//! The requests that one case is checked with.

use super::culprit::{self, Culprit};
use super::expected::{Expected, Input, frames_of};
use crate::adapt::allocate::{divisors, steps_for};
use crate::backend::reference;
use crate::compile::Batching;
use crate::domain::Difference;
use crate::engine::Effort;
use crate::engine::rollout::Job;
use crate::error::{Error, Result, fail};
use crate::model::equation::Equation;
use crate::model::refinement::{Refinement, Refiner};
use crate::{Array, Engine, Policy, Precision, Prediction, Request};

/// One engine against the reference.
pub struct Comparison<'a> {
    engine: Engine,
    expected: &'a mut Expected,
    tolerance: f64,
    /// The worst difference so far.
    pub difference: Difference,
    /// Where the first request that failed went wrong.
    pub culprit: Option<Culprit>,
}

impl<'a> Comparison<'a> {
    pub fn new(engine: Engine, expected: &'a mut Expected, tolerance: f64) -> Self {
        Self { engine, expected, tolerance, difference: Difference::default(), culprit: None }
    }

    /// Makes every kind of request that the engine's model can serve.
    pub fn run(&mut self, input: &Input) -> Result<()> {
        let model = self.engine.model().clone();
        let request = input.request();
        if model.recurrence().is_some() {
            return self.recurrence(&request);
        }
        let base = self.field("base", &request.clone().uniform(0))?;
        let Some(refinement) = model.refinement() else { return Ok(()) };

        let given = request.clone().initial(&base);
        self.corrections(&given, &base, &input.depths)?;
        if model.manifest.has_residual() {
            self.policies(&given.clone().truth(&input.field))?;
        }
        if let (Some(Equation::Burgers { .. }), Refiner::Latent { .. }) =
            (model.manifest.equation, &refinement.stages[0].refiner)
        {
            self.rollout(&input.field)?;
            super::resident::check(&mut self.engine, &input.field)?;
        }
        if let Refiner::Residual {} = refinement.stages[0].refiner {
            // A line search can end elsewhere if the base rounds differently, so it starts from a given one.
            return self.budget(&given, 1.3, refinement);
        }
        self.budget(&request, 1.3, refinement)?;
        // A flat field makes most difficulties equal, which tests the ties.
        let flat = input.field.map(|_| input.centre as f32);
        self.budget(&Request::new(&flat), 0.6, refinement)
    }

    /// Refinement at given depths. The base is taken away, since its size would hide a wrong correction.
    fn corrections(&mut self, given: &Request<'_>, base: &Array, mixed: &[Array<u32>]) -> Result<()> {
        // The maps run one after the other on the same plan, so stale memory would show.
        let resting = mixed[0].map(|_| 0);
        // Where sums are restored, a field that rests changes by rounding alone, which no two devices share.
        let rests_exactly = self.engine.model().conserved_sums().next().is_none();
        let mut requests = Vec::new();
        for (index, depths) in mixed.iter().chain(rests_exactly.then_some(&resting)).enumerate() {
            requests.push((format!("depths {index}"), given.clone().depths(depths)));
        }
        requests.push(("uniform".into(), given.clone().uniform(2)));
        for batching in [Batching::MaskedDense, Batching::ByDepth] {
            requests.push(("depths 0".into(), given.clone().depths(&mixed[0]).batching(batching)));
        }
        let correction = |prediction: Prediction| {
            Vec::from_iter(prediction.field.values().iter().zip(base.values()).map(|(refined, base)| refined - base))
        };
        for (name, request) in requests {
            let found = correction(self.predict(&request)?);
            let expected = correction(self.expected.prediction(&name, &request.clone().batching(Batching::Packed))?);
            self.agree(&request, &found, &expected);
        }
        Ok(())
    }

    /// The estimator, the allocation, and the refinement that follows from them.
    fn budget(&mut self, request: &Request<'_>, budget: f64, refinement: &Refinement) -> Result<()> {
        let adaptive = request.clone().budget(budget);
        let found = self.predict(&adaptive)?;
        let difficulty = difficulty_of(&found);
        // Rounding may reorder near ties, so the allocation is checked on the device's own difficulties.
        let divisors = divisors(refinement.gamma.expect("the cases have a gamma"), refinement.max_depth());
        for (difficulty, depths) in difficulty.rows().zip(found.steps.rows()) {
            let wanted = reference::allocate(difficulty, &divisors, steps_for(budget, depths.len()));
            self.require(&adaptive, depths == wanted, "the allocation differs from the reference's")?;
        }
        let mut expected = self.expected.prediction(&format!("budget {budget}"), &adaptive)?;
        self.agree(&adaptive, difficulty.values(), difficulty_of(&expected).values());
        if expected.steps != found.steps {
            let name = format!("budget {budget} as {:?}", found.steps);
            expected = self.expected.prediction(&name, &request.clone().depths(&found.steps))?;
        }
        self.agree(&adaptive, found.field.values(), expected.field.values());
        Ok(())
    }

    /// The difficulties of every policy, and their depths, which must be the reference's.
    fn policies(&mut self, request: &Request<'_>) -> Result<()> {
        // Forecasts in half precision would reorder the steps.
        let forecasts = self.engine.precision() == Precision::F32;
        let policies =
            Policy::ALL.into_iter().filter(|policy| forecasts || !matches!(policy, Policy::Learned | Policy::Gain));
        let mut requests = Vec::new();
        for (policy, pooled) in policies.zip([true, false].into_iter().cycle()) {
            requests.push((format!("{policy}, {pooled}"), request.clone().budget(0.8).policy(policy).pooled(pooled)));
        }
        requests.push(("threshold".into(), request.clone().threshold(1.0).policy(Policy::Random)));
        if forecasts {
            requests.push(("least gain".into(), request.clone().threshold(0.05).policy(Policy::Gain)));
            let unrefined = self.expected.prediction("budget 0", &request.clone().budget(0.0))?;
            let error = norm(difficulty_of(&unrefined)) / norm(&unrefined.field);
            // The first is out of reach, and the second is met with some of the steps.
            for share in [1e-3, 1.1] {
                requests.push((format!("tolerance {share}"), request.clone().tolerance(share * error)));
            }
        }
        for (name, request) in requests {
            let found = self.predict(&request)?;
            let expected = self.expected.prediction(&name, &request)?;
            let same = found.steps == expected.steps && found.out_of_reach == expected.out_of_reach;
            self.require(&request, same, "a policy's depths differ from the reference's")?;
            self.agree(&request, difficulty_of(&found).values(), difficulty_of(&expected).values());
        }
        Ok(())
    }

    /// A recurrence at two fixed depths, and with samples that stop at different steps.
    fn recurrence(&mut self, request: &Request<'_>) -> Result<()> {
        for depth in [1, 4] {
            self.field(&format!("depth {depth}"), &request.clone().uniform(depth))?;
        }
        // Every sample's first change is 1. A tolerance among the second ones then stops only some.
        let mut changes = difficulty_of(&self.predict(&request.clone().tolerance(0.99))?).values().to_vec();
        changes.sort_by(f32::total_cmp);
        let settling = request.clone().tolerance(changes[changes.len() / 2].into());
        let stopped = self.predict(&settling)?;
        let shallow = stopped.steps.values().iter().filter(|&&steps| steps == 2).count();
        let complaint = format!("{shallow} samples stopped at the median change");
        self.require(&settling, shallow == changes.len() / 2 + 1, &complaint)?;
        for (sample, &depth) in stopped.steps.values().iter().enumerate() {
            let fixed =
                self.expected.prediction(&format!("depth {depth}"), &request.clone().uniform(depth as usize))?;
            let [found, expected] = [&stopped.field, &fixed.field].map(|field| field.take_rows(sample..sample + 1));
            self.agree(&settling, found.values(), expected.values());
        }
        Ok(())
    }

    /// Frames that stay on the device, carry their difficulties over and share a budget. No precision reorders random
    /// difficulties, so the depths must be the reference's.
    fn rollout(&mut self, input: &Array) -> Result<()> {
        let job = Job {
            effort: Effort::Budget(1.2),
            policy: Policy::Random,
            carry: 0.3,
            over_rollout: true,
            ..Job::new(input.map(|value| 0.1 * value), 3)
        };
        let found = frames_of(&mut self.engine, &job)?;
        let expected = self.expected.frames(&job)?.to_vec();
        job.with_request(0..input.shape()[0], 0, &job.inputs, |first| {
            for (found, expected) in found.iter().zip(&expected) {
                self.require(first, found.steps == expected.steps, "a rollout's depths differ from the reference's")?;
                self.agree(first, found.field.values(), expected.field.values());
            }
            Ok(())
        })
    }

    /// Compares the predicted fields, and returns the reference's.
    fn field(&mut self, name: &str, request: &Request<'_>) -> Result<Array> {
        let found = self.predict(request)?.field;
        let expected = self.expected.prediction(name, request)?.field;
        self.agree(request, found.values(), expected.values());
        Ok(expected)
    }

    fn predict(&mut self, request: &Request<'_>) -> Result<Prediction> {
        let outcome = self.engine.predict(request);
        if let Err(Error::Numerical(_)) = outcome {
            self.blame(request);
        }
        outcome
    }

    fn agree(&mut self, request: &Request<'_>, found: &[f32], expected: &[f32]) {
        let difference = Difference::between(found, expected);
        if !difference.is_within(self.tolerance) {
            self.blame(request);
        }
        self.difference = self.difference.worse(difference);
    }

    fn require(&mut self, request: &Request<'_>, holds: bool, complaint: &str) -> Result<()> {
        if !holds {
            self.blame(request);
            fail!(Numerical, "{complaint}");
        }
        Ok(())
    }

    /// The check has failed already, so a search that fails too only leaves it without a culprit.
    fn blame(&mut self, request: &Request<'_>) {
        if self.culprit.is_none() {
            self.culprit = culprit::find(&mut self.engine, request, self.tolerance).ok().flatten();
        }
    }
}

fn difficulty_of(prediction: &Prediction) -> &Array {
    prediction.difficulty.as_ref().expect("the request has a budget or a tolerance")
}

fn norm(array: &Array) -> f64 {
    array.values().iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}
