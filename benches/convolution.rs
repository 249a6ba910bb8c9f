//! Single 3×3 convolutions with GELU, by the device's own clock. Criterion's elements are FLOPs.
//! `ATCA_DEVICE=cpu` or `cuda:N` chooses the device.

use atca::internal::{single_convolution, slowest_kernel};
use atca::{Array, Device, Engine, Options, Request};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

fn convolution(criterion: &mut Criterion) {
    let device = std::env::var("ATCA_DEVICE").map_or(Device::Auto, |name| name.parse().unwrap());
    let mut group = criterion.benchmark_group("convolution");
    for (channels, side) in [(32, 64), (32, 128), (64, 64), (64, 128), (256, 64), (256, 128), (1024, 16)] {
        let model = single_convolution(channels, side).unwrap();
        let mut engine = Engine::new(&model, &Options::default().device(device)).unwrap();
        let field = Array::new([side, side], (0..side * side).map(|cell| (cell as f32).sin()).collect()).unwrap();
        group.throughput(Throughput::Elements((2 * 9 * channels * channels * side * side) as u64));
        let id = BenchmarkId::new(engine.device().to_string(), format!("{channels} channels, {side}x{side}"));
        let mut time = || slowest_kernel(&mut engine, &Request::new(&field)).unwrap();
        group.bench_function(id, |bencher| bencher.iter_custom(|rounds| (0..rounds).map(|_| time()).sum()));
    }
}

criterion_group!(benches, convolution);
criterion_main!(benches);
