//! The requests that one case is checked with.

use crate::adapt::allocate::{divisors, steps_for};
use crate::backend::reference;
use crate::compile::Batching;
use crate::engine::rollout::{Effort, Job};
use crate::error::{Result, ensure};
use crate::measure::metrics::Difference;
use crate::model::manifest::{Equation, Refiner};
use crate::random::Stream;
use crate::{Array, Device, Engine, Options, Policy, Precision, Request};

/// The worst difference from the reference over the requests that the engine's model can serve.
pub fn compare(mut engine: Engine, samples: usize, seed: u64) -> Result<Difference> {
    let model = engine.model().clone();
    let mut reference = Engine::new(&model, &Options::default().device(Device::Reference))?;
    let (mut random, shape) = (Stream::new(seed, 0), [&[samples, model.channels()], model.grid()].concat());
    let centre = if model.manifest.equation.is_some_and(super::needs_positive_fields) { 1.5 } else { 0.0 };
    let input = Array::new(shape.as_slice(), random.around(centre, 1.0, shape.iter().product()))?;
    let parameter = &model.manifest.parameters[0];
    let values = random.around(parameter.default, parameter.default / 1.5, samples);
    let request =
        Request::new(&input).parameter(&parameter.name, &values).seed(seed ^ 0x9E37_79B9_7F4A_7C15).position(5, 7);

    if model.recurrence().is_some() {
        return depths(&mut engine, &mut reference, &request);
    }
    let base = reference.predict(&request.clone().uniform(0))?.field;
    let mut worst = Difference::between(engine.predict(&request.clone().uniform(0))?.field.values(), base.values());
    let Some(refinement) = model.refinement() else { return Ok(worst) };

    // The second and third maps run one after the other on the same plan, so stale memory would show.
    let shaped = Array::<u32>::zeros(model.patch_shape(&shape))?;
    let mixed = [1, 3, 3]
        .map(|resting| shaped.map(|_| random.below(refinement.max_depth + 1 + resting).saturating_sub(resting) as u32));
    let given = request.clone().initial(&base);
    let mut requests = Vec::from_iter(mixed.iter().chain([&shaped]).map(|depths| given.clone().depths(depths)));
    requests.push(given.clone().uniform(2));
    requests
        .extend([Batching::MaskedDense, Batching::ByDepth].map(|way| given.clone().depths(&mixed[0]).batching(way)));
    for request in requests {
        let [found, expected] = [engine.predict(&request)?, reference.predict(&request.batching(Batching::Packed))?]
            .map(|prediction| {
                Vec::from_iter(
                    prediction.field.values().iter().zip(base.values()).map(|(refined, base)| refined - base),
                )
            });
        worst = worst.worse(Difference::between(&found, &expected));
    }

    if model.manifest.equation.is_some() {
        worst = worst.worse(policies(&mut engine, &mut reference, &given.clone().truth(&input))?);
    }
    if matches!(
        (model.manifest.equation, &refinement.refiner),
        (Some(Equation::Burgers { .. }), Refiner::Recurrent { .. })
    ) {
        worst = worst.worse(rollout(&mut engine, &mut reference, &input)?);
        super::resident::check(&mut engine, &input)?;
    }

    // A flat field makes most difficulties equal, which tests the ties. A line search can end elsewhere if the base
    // rounds differently, so it starts from a given one.
    let (flat, searches) = (input.map(|_| centre as f32), matches!(refinement.refiner, Refiner::Residual {}));
    for (request, budget) in
        if searches { vec![(given, 1.3)] } else { vec![(request, 1.3), (Request::new(&flat), 0.6)] }
    {
        let found = engine.predict(&request.clone().budget(budget))?;
        let expected = reference.predict(&request.clone().budget(budget))?.difficulty.expect("the estimator ran");
        let difficulty = found.difficulty.expect("the estimator ran");
        // Rounding may reorder near ties, so the allocation is checked on the device's own difficulties.
        for (difficulty, depths) in difficulty.rows().zip(found.steps.rows()) {
            let wanted = reference::allocate(
                difficulty,
                &divisors(refinement.gamma, refinement.max_depth),
                steps_for(budget, depths.len()),
            );
            ensure!(depths == wanted, Numerical, "the allocation differs from the reference's");
        }
        let field = reference.predict(&request.depths(&found.steps))?.field;
        worst = worst.worse(Difference::between(difficulty.values(), expected.values()));
        worst = worst.worse(Difference::between(found.field.values(), field.values()));
    }
    Ok(worst)
}

/// The difficulties of every policy, and their depths, which must be the reference's.
fn policies(engine: &mut Engine, reference: &mut Engine, request: &Request<'_>) -> Result<Difference> {
    // Forecasts in half precision would reorder the steps.
    let forecasts = engine.precision() == Precision::F32;
    let policies =
        Policy::ALL.into_iter().filter(|policy| forecasts || !matches!(policy, Policy::Learned | Policy::Gain));
    let budgets = policies.zip([true, false].into_iter().cycle());
    let mut requests =
        Vec::from_iter(budgets.map(|(policy, pooled)| request.clone().budget(0.8).policy(policy).pooled(pooled)));
    if forecasts {
        // The first is out of reach, and the second is met with some of the steps.
        let first = reference.predict(&request.clone().budget(0.0))?;
        let norm = |array: &Array| array.values().iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let error = norm(&first.difficulty.expect("the estimator ran")) / norm(&first.field);
        requests.extend([1e-3, 1.1].map(|share| request.clone().tolerance(share * error)));
    }
    requests.iter().try_fold(Difference::default(), |worst, request| {
        let [found, expected] = [engine.predict(request)?, reference.predict(request)?];
        let same = (&found.steps, &found.out_of_reach) == (&expected.steps, &expected.out_of_reach);
        ensure!(same, Numerical, "a policy's depths differ from the reference's");
        let [found, expected] = [found, expected].map(|prediction| prediction.difficulty.expect("a policy ran"));
        Ok(worst.worse(Difference::between(found.values(), expected.values())))
    })
}

/// A recurrence at two fixed depths, and with samples that stop at different steps.
fn depths(engine: &mut Engine, reference: &mut Engine, request: &Request<'_>) -> Result<Difference> {
    let mut worst = Difference::default();
    for depth in [1, 4] {
        let [found, expected] = [&mut *engine, &mut *reference].map(|one| one.predict(&request.clone().uniform(depth)));
        worst = worst.worse(Difference::between(found?.field.values(), expected?.field.values()));
    }
    // Every sample's first change is 1. A tolerance among the second ones then stops only some.
    let mut changes = engine.predict(&request.clone().tolerance(0.99))?.difficulty.expect("it is kept").into_values();
    changes.sort_by(f32::total_cmp);
    let stopped = engine.predict(&request.clone().tolerance(changes[changes.len() / 2].into()))?;
    let shallow = stopped.steps.values().iter().filter(|&&steps| steps == 2).count();
    ensure!(shallow == changes.len() / 2 + 1, Numerical, "{shallow} samples stopped at the median change");
    for (sample, &depth) in stopped.steps.values().iter().enumerate() {
        let expected = reference.predict(&request.clone().uniform(depth as usize))?.field;
        let [found, expected] = [&stopped.field, &expected].map(|field| field.take_rows(sample..sample + 1));
        worst = worst.worse(Difference::between(found.values(), expected.values()));
    }
    Ok(worst)
}

/// Frames that stay on the device, carry their difficulties over and share a budget. No precision reorders random
/// difficulties, so the depths must be the reference's.
fn rollout(engine: &mut Engine, reference: &mut Engine, input: &Array) -> Result<Difference> {
    let job = Job { policy: Policy::Random, carry: 0.3, over_rollout: true, ..Job::new(input.map(|a| 0.1 * a), 3) };
    let job = Job { effort: Effort::Budget(1.2), ..job };
    let [found, expected] = [engine, reference].map(|one| {
        let mut frames = Vec::new();
        let outcome = one.roll_out(&job, |_, _, frame| {
            frames.push(frame);
            Ok(())
        });
        outcome?.failure.map_or(Ok(frames), Err)
    });
    found?.iter().zip(&expected?).try_fold(Difference::default(), |worst, (found, expected)| {
        ensure!(found.steps == expected.steps, Numerical, "a rollout's depths differ from the reference's");
        Ok(worst.worse(Difference::between(found.field.values(), expected.field.values())))
    })
}
