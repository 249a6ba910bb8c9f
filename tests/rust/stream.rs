//! Streamed and anytime predictions, on whichever device is at hand. `scripts/test` also runs this on the stand-in.

use atca::{Array, Device, Engine, Error, Model, Options, Request};

fn engine(model: &str) -> Engine {
    let device = std::env::var("ATCA_DEVICE").map_or(Device::Auto, |name| name.parse().unwrap());
    Engine::new(&Model::open(model).unwrap(), &Options::default().device(device).regardless(true)).unwrap()
}

fn waves(samples: usize, phase: usize) -> Array {
    let values = (phase..phase + samples * 256).map(|cell| (cell as f32 * 0.025).sin());
    Array::new([samples, 256], values.collect()).unwrap()
}

#[test]
fn results_come_back_in_order_with_the_bits_of_single_predictions() {
    let mut engine = engine("burgers");
    // Growing batches move the arena and the lanes while earlier ones are in flight.
    let inputs =
        Vec::from_iter([1, 1, 2, 5, 1, 1, 3].into_iter().zip(0..).map(|(size, index)| waves(size, 40 * index)));
    let mut received = Vec::new();
    for (index, input) in inputs.iter().enumerate() {
        engine.submit(&Request::new(input)).unwrap();
        match index {
            1 | 5 => received.extend(engine.receive()),
            3 => drop(engine.predict(&Request::new(&waves(2, 7))).unwrap()),
            _ => {}
        }
    }
    received.extend(std::iter::from_fn(|| engine.receive()));
    assert_eq!(received.len(), inputs.len());
    for (found, input) in received.into_iter().zip(&inputs) {
        let found = found.unwrap();
        let expected = engine.predict(&Request::new(input)).unwrap();
        assert_eq!((found.field.values(), found.steps.values()), (expected.field.values(), expected.steps.values()));
    }
}

#[test]
fn a_refused_request_is_not_queued_and_a_failed_one_keeps_its_place() {
    let (mut engine, input, huge) = (engine("burgers"), waves(1, 0), Array::new([256], vec![3e38; 256]).unwrap());
    assert!(matches!(engine.submit(&Request::new(&input).budget(9.0)), Err(Error::Input(_))));
    [&huge, &input].into_iter().try_for_each(|input| engine.submit(&Request::new(input))).unwrap();
    assert!(matches!(engine.receive(), Some(Err(Error::Numerical(_)))));
    assert!(matches!(engine.receive(), Some(Ok(_))));
    assert!(engine.receive().is_none());
    // An engine can be dropped with work in flight.
    engine.submit(&Request::new(&input)).unwrap();
}

#[test]
fn an_anytime_prediction_resumes_and_has_the_bits_of_each_fixed_depth() {
    let mut engine = engine("ks");
    let input = waves(3, 0);
    let mut anytime = engine.begin(&Request::new(&input)).unwrap();
    assert!(matches!(anytime.advance(0), Err(Error::Input(_))));
    let stages = [1, 2, 0, 4].map(|steps| anytime.advance(steps).unwrap());
    for (stage, depth) in stages.iter().zip([1, 3, 3, 7]) {
        let fixed = engine.predict(&Request::new(&input).uniform(depth)).unwrap();
        assert_eq!((&stage.field, &stage.steps), (&fixed.field, &fixed.steps));
    }
    assert_ne!(stages[1].field, stages[3].field);
}

#[test]
fn several_engines_share_a_device_from_several_threads() {
    let predict = |model| engine(model).predict(&Request::new(&waves(2, 0))).unwrap().field;
    let models = ["burgers", "kdv", "burgers", "ks"];
    let together = std::thread::scope(|scope| {
        models.map(|model| scope.spawn(move || predict(model))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(together, models.map(predict));
}
