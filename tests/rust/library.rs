//! The library, as another crate uses it.

use atca::{Array, Device, Engine, Error, Model, Options, Request};

fn engine() -> Engine {
    Engine::new(&Model::open("burgers").unwrap(), &Options::default().device(Device::Cpu)).unwrap()
}

fn waves(samples: usize) -> Array {
    Array::new([samples, 256], (0..samples * 256).map(|cell| (cell as f32 * 0.025).sin()).collect()).unwrap()
}

#[test]
fn a_budget_is_spent_exactly_and_its_depths_give_the_same_field() {
    let mut engine = engine();
    let input = waves(3);
    let adaptive = engine.predict(&Request::new(&input).budget(1.5)).unwrap();
    assert_eq!(adaptive.steps.shape(), [3, 32]);
    assert!(adaptive.steps.values().chunks(32).all(|depths| depths.iter().sum::<u32>() == 48));
    let given = engine.predict(&Request::new(&input).depths(&adaptive.steps)).unwrap();
    assert_eq!(given.field.values(), adaptive.field.values());
    assert!(adaptive.difficulty.is_some() && given.difficulty.is_none());
}

#[test]
fn the_extreme_budgets_are_the_base_and_uniform_refinement() {
    let mut engine = engine();
    let input = waves(2);
    for depth in [0, 4] {
        let adaptive = engine.predict(&Request::new(&input).budget(depth as f64)).unwrap();
        let uniform = engine.predict(&Request::new(&input).uniform(depth)).unwrap();
        assert_eq!(adaptive.field.values(), uniform.field.values());
    }
}

#[test]
fn results_survive_errors_other_batches_and_another_thread() {
    let mut engine = engine();
    let input = waves(1);
    let first = engine.predict(&Request::new(&input)).unwrap();
    assert!(matches!(engine.predict(&Request::new(&input).budget(9.0)), Err(Error::Input(_))));
    // More batch sizes than an engine keeps plans for.
    for samples in 2..140 {
        engine.predict(&Request::new(&waves(samples)).uniform(0)).unwrap();
    }
    let again = std::thread::spawn(move || engine.predict(&Request::new(&input)).unwrap()).join().unwrap();
    assert_eq!(again.field.values(), first.field.values());
}

#[test]
fn an_array_refuses_values_that_do_not_fill_its_shape() {
    assert!(matches!(Array::new([2, 3], vec![0.0_f32; 5]), Err(Error::Input(_))));
    assert!(Array::new([usize::MAX, 2], Vec::<f32>::new()).is_err());
}

#[test]
fn a_rollout_is_a_loop_of_predictions_on_the_callers_own_memory() {
    let mut engine = engine();
    let mut field = waves(2).into_values();
    let whole = engine.rollout(&Request::borrowing(&[2, 256], &field).unwrap(), 3).unwrap();
    assert_eq!((whole.field.shape(), whole.steps.shape()), (&[2, 3, 1, 256][..], &[2, 3, 32][..]));
    for time in 0..3 {
        let mut next = vec![f32::NAN; field.len()];
        engine.predict_into(&Request::borrowing(&[2, 256], &field).unwrap(), &mut next).unwrap();
        assert!(whole.field.values().chunks(256).skip(time).step_by(3).eq(next.chunks(256)));
        field = next;
    }
    let too_short = engine.predict_into(&Request::borrowing(&[2, 256], &field).unwrap(), &mut [0.0; 256]);
    assert!(matches!(too_short, Err(Error::Input(_))));
}
