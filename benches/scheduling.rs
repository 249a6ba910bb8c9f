//! The CPU's allocation of a budget, and its packing of the patches deepest first.

use atca::internal::{Packing, allocate, averages, divisors, pack};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

const MAX_DEPTH: usize = 8;

fn scheduling(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("scheduling");
    let divisors = divisors(1.0, MAX_DEPTH);
    for patches in [64, 1024, 16_384] {
        let difficulty: Vec<f32> = (0..patches).map(|patch| (3.0 * (patch as f32).sin()).exp()).collect();
        let (mut priorities, mut keys, mut depths) = (Vec::new(), Vec::new(), vec![0; patches]);
        let mut spend = |depths: &mut [u32]| {
            priorities.clear();
            averages(&difficulty, &divisors, &mut priorities);
            allocate(&priorities, patches, patches, &mut keys, depths);
        };
        spend(&mut depths);
        group.throughput(Throughput::Elements(patches as u64));
        group.bench_function(BenchmarkId::new("allocate", patches), |bencher| bencher.iter(|| spend(&mut depths)));

        let (mut order, mut rows, mut counts) = (vec![0; patches], vec![0; patches], [0; MAX_DEPTH]);
        group.bench_function(BenchmarkId::new("pack", patches), |bencher| {
            bencher.iter(|| pack(&depths, Packing { order: &mut order, rows: &mut rows, counts: &mut counts }));
        });
    }
}

criterion_group!(benches, scheduling);
criterion_main!(benches);
