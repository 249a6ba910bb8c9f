//! Requests, the cache of programs, pieces and rollouts.

use super::Effort;
use super::rollout::Job;
use super::*;
use crate::compile::Mode;
use crate::{Array, Error, Policy};

fn engine(model: &str) -> Engine {
    Engine::new(&Model::open(model).unwrap(), &Options::default().device(Device::Cpu)).unwrap()
}

fn waves(samples: usize) -> Array {
    Array::new([samples, 1, 256], (0..samples * 256).map(|cell| (cell as f32 * 0.025).sin()).collect()).unwrap()
}

#[test]
fn a_request_that_cannot_run_names_its_cause() {
    let engine = engine("burgers");
    let input = waves(2);
    let holed = Array::new([256], [vec![0.0; 255], vec![f32::NAN]].concat()).unwrap();
    let few_depths = Array::new([2, 31], vec![1; 62]).unwrap();
    let elsewhere = DeviceArray::new(256, [256]);
    let request = || Request::new(&input);
    for (request, cause) in [
        (Request::new(&holed), "NaN at index [255]"),
        (Request::on_device(&elsewhere), "`Engine::enqueue`"),
        (request().budget(-1.0), "the budget -1 is impossible"),
        (request().depths(&few_depths), "[2, 31], not [2, 32]"),
        (request().initial(&holed), "the initial prediction has the shape"),
        (request().parameter("nu", &[0.002; 3]), "3 values for 2 samples"),
        (request().policy(Policy::Oracle), "needs the truth"),
        (request().position(u32::MAX, 0), "numbered up to"),
    ] {
        let Err(Error::Input(message)) = engine.resolve(&request) else { panic!("{cause} was not refused") };
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_budget_becomes_whole_steps_for_each_sample_or_for_a_pooled_batch() {
    let engine = engine("burgers");
    let input = waves(3);
    for (pooled, steps) in [(false, 10), (true, 29)] {
        let resolved = engine.resolve(&Request::new(&input).budget(0.3).pooled(pooled)).unwrap();
        assert_eq!((resolved.control.steps, resolved.is_divisible()), (steps, !pooled));
    }
}

#[test]
fn budgets_seeds_and_parameters_share_a_program_and_batch_sizes_do_not() {
    let mut engine = engine("burgers");
    let input = waves(1);
    for (budget, seed, nu) in [(0.5, 1, 0.002), (1.0, 2, 0.003), (2.0, 3, 0.004)] {
        engine.predict(&Request::new(&input).budget(budget).seed(seed).parameter("nu", &[nu])).unwrap();
    }
    assert_eq!(engine.programs.len(), 1);
    assert!(matches!(engine.programs[0].0.mode, Mode::Adaptive { .. }));
    engine.predict(&Request::new(&waves(2))).unwrap();
    assert_eq!(engine.programs.len(), 2);
}

#[test]
fn pieces_have_the_bits_and_the_noise_of_the_whole_batch() {
    let mut engine = engine("burgers-dr");
    let input = waves(5);
    let request = Request::new(&input).seed(9).position(3, 1).parameter("nu", &[0.002, 0.003, 0.004, 0.005, 0.006]);
    let whole = engine.predict(&request).unwrap();
    let resolved = engine.resolve(&request).unwrap();
    let mut field = whole.field.map(|_| f32::NAN);
    let pieces = engine.run_in_batches(&resolved, 2, field.values_mut()).unwrap().with_field(field);
    assert_eq!((pieces.field, pieces.steps, pieces.difficulty), (whole.field, whole.steps, whole.difficulty));
}

#[test]
fn a_rollout_is_each_prediction_fed_to_the_next() {
    let mut engine = engine("burgers");
    let job = Job { effort: Effort::Budget(0.5), ..Job::new(waves(2), 3) };
    let mut frames = Vec::new();
    let keep = |first, time, prediction: Prediction| {
        frames.push((first, time, prediction.field));
        Ok(())
    };
    assert_eq!(engine.roll_out(&job, keep).unwrap().frames, 3);
    let mut field = job.inputs;
    let by_hand = (0..3).map(|time| {
        field = engine.predict(&Request::new(&field).budget(0.5)).unwrap().field;
        (0, time, field.clone())
    });
    assert_eq!(frames, Vec::from_iter(by_hand));
}

#[test]
fn a_steady_model_has_no_rollout() {
    let job = Job::new(Array::new([1, 1, 64, 64], vec![1.0; 4096]).unwrap(), 2);
    let refusal = engine("darcy").roll_out(&job, |_, _, _| Ok(())).err().unwrap();
    assert!(refusal.to_string().contains("is steady"));
}
