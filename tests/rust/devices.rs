//! The engine as a guest in a program that uses the CUDA driver itself. `scripts/test` runs these on the stand-in.

use std::sync::atomic::{AtomicBool, Ordering};

use atca::{Array, Device, Engine, Model, Options, Request};
use cudarc::driver::{CudaContext, result};

fn engine(model: &str, ordinal: usize) -> Engine {
    Engine::new(&Model::open(model).unwrap(), &Options::default().device(Device::Cuda(ordinal))).unwrap()
}

fn waves(samples: usize) -> Array {
    Array::new([samples, 256], (0..samples * 256).map(|cell| (cell as f32 * 0.025).sin()).collect()).unwrap()
}

#[test]
#[ignore = "needs two GPUs"]
fn engines_on_two_devices_alternate_and_leave_the_callers_context() {
    let input = waves(1);
    let request = Request::new(&input).uniform(1);
    for callers in [None, Some(0), Some(1)] {
        let context = callers.map(|ordinal| CudaContext::new(ordinal).unwrap());
        let is_kept = || result::ctx::get_current().unwrap() == context.as_ref().map(|context| context.cu_ctx());
        let mut engines = [0, 1].map(|ordinal| engine("ks", ordinal));
        assert!(is_kept());
        let mut fields = Vec::new();
        for engine in &mut engines {
            fields.push(engine.predict(&request).unwrap().field);
            assert!(is_kept());
            engine.submit(&request).unwrap();
            assert!(is_kept());
        }
        for engine in &mut engines {
            fields.push(engine.receive().unwrap().unwrap().field);
            assert!(is_kept());
            fields.push(engine.begin(&request).unwrap().advance(1).unwrap().field);
            assert!(is_kept());
        }
        assert!(fields.iter().all(|field| *field == fields[0]));
        drop(engines);
        assert!(is_kept());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn one_thread_plans_new_shapes_while_another_synchronises() {
    let planned = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let synchronising = scope.spawn(|| {
            let context = CudaContext::new(0)?;
            while !planned.load(Ordering::Relaxed) {
                context.synchronize()?;
            }
            context.synchronize()
        });
        let mut engine = engine("burgers", 0);
        let outcome =
            (1..=6).try_for_each(|samples| engine.predict(&Request::new(&waves(samples)).uniform(0)).map(drop));
        planned.store(true, Ordering::Relaxed);
        outcome.unwrap();
        synchronising.join().unwrap().unwrap();
    });
}
