//! Uniform against adaptive refinement of a given prediction, through the public API and so with the copies.

use atca::{Array, Engine, Model, Options, Request};
use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};

fn refinement(criterion: &mut Criterion) {
    for (name, samples) in [("burgers", 16), ("synthetic-small", 1)] {
        let model = Model::open(name).unwrap();
        let mut engine = Engine::new(&model, &Options::default()).unwrap();
        let shape = [&[samples, 1], model.grid()].concat();
        let values = (0..shape.iter().product()).map(|cell: usize| (cell as f32 * 0.0245).sin());
        let field = Array::new(shape.as_slice(), values.collect()).unwrap();
        let base = engine.predict(&Request::new(&field).uniform(0)).unwrap().field;
        let request = Request::new(&field).initial(&base);

        let mut group = criterion.benchmark_group(format!("{name} on {}", engine.device()));
        let uniform = [1, 4].map(|depth| (BenchmarkId::new("uniform", depth), request.clone().uniform(depth)));
        let adaptive = [1.0, 2.0].map(|budget| (BenchmarkId::new("adaptive", budget), request.clone().budget(budget)));
        for (id, request) in uniform.into_iter().chain(adaptive) {
            group.bench_function(id, |bencher| bencher.iter(|| engine.predict(&request).unwrap()));
        }
    }
}

criterion_group!(benches, refinement);
criterion_main!(benches);
