//! Stacks of 3×3 convolutions with GELU. Criterion's elements are FLOPs.

use atca::internal::convolution_stack;
use atca::{Array, Engine, Options, Request};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

const LAYERS: usize = 4;

fn convolution(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("convolution");
    for (channels, side) in [(16, 128), (64, 128), (256, 32)] {
        let model = convolution_stack(channels, side, LAYERS).unwrap();
        let mut engine = Engine::new(&model, &Options::default()).unwrap();
        let field = Array::new([side, side], (0..side * side).map(|cell| (cell as f32).sin()).collect()).unwrap();
        group.throughput(Throughput::Elements((LAYERS * 2 * 9 * channels * channels * side * side) as u64));
        let id = BenchmarkId::new(engine.device().to_string(), format!("{channels} channels, {side}x{side}"));
        group.bench_function(id, |bencher| bencher.iter(|| engine.predict(&Request::new(&field)).unwrap()));
    }
}

criterion_group!(benches, convolution);
criterion_main!(benches);
