//! A Fourier layer, a LayerNorm with attention, and cross-attention, between 1×1 convolutions, by the device's own
//! clock. `ATCA_DEVICE=cpu` or `cuda:N` chooses the device.

use atca::internal::{device_time, single_attention, single_fourier_layer, single_perceiver};
use atca::{Array, Device, Engine, Model, Options, Request};
use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};

fn measure(criterion: &mut Criterion, model: &Model, sizes: &str) {
    let device = std::env::var("ATCA_DEVICE").map_or(Device::Auto, |name| name.parse().unwrap());
    let mut engine = Engine::new(model, &Options::default().device(device)).unwrap();
    let values = (0..model.grid().iter().product()).map(|cell: usize| (cell as f32).sin());
    let field = Array::new(model.grid(), values.collect()).unwrap();
    let id = BenchmarkId::new(engine.device().to_string(), format!("{sizes}, {:?}", model.grid()));
    let mut time = || device_time(&mut engine, &Request::new(&field)).unwrap();
    let mut group = criterion.benchmark_group(model.name());
    group.bench_function(id, |bencher| bencher.iter_custom(|rounds| (0..rounds).map(|_| time()).sum()));
}

fn operators(criterion: &mut Criterion) {
    for (channels, modes, grid) in
        [(64, 32, &[1024][..]), (32, 12, &[128, 128]), (32, 12, &[85, 85]), (20, 6, &[32; 3])]
    {
        let model = single_fourier_layer(channels, modes, grid).unwrap();
        measure(criterion, &model, &format!("{channels} channels, {modes} modes"));
    }
    for (heads, width, tokens) in [(4, 32, 256), (6, 64, 1024)] {
        measure(criterion, &single_attention(heads, width, tokens).unwrap(), &format!("{heads} heads of {width}"));
    }
    for (heads, width, tokens, points) in [(4, 16, 32, 1024), (6, 64, 256, 16_384)] {
        let model = single_perceiver(heads, width, tokens, points).unwrap();
        measure(criterion, &model, &format!("{heads} heads of {width}, {tokens} tokens"));
    }
}

criterion_group!(benches, operators);
criterion_main!(benches);
