//! Random runs of narrow convolutions on long lines, which a CPU computes as chains.

use std::sync::Arc;

use crate::backend::cpu::{Cpu, Isa, thread_pool};
use crate::compile::program::Work;
use crate::error::Result;
use crate::model::graph::{Binary, Op, PadMode, Source, Unary};
use crate::options::Opened;
use crate::random::Stream;
use crate::selftest::compare::Comparison;
use crate::selftest::expected::{Expected, Input};
use crate::selftest::graph_builder::{GraphBuilder, Value};
use crate::selftest::layers::layer;
use crate::{Array, Device, Engine, Model, Precision, Request};

fn pick<T: Copy>(random: &mut Stream, choices: &[T]) -> T {
    choices[random.below(choices.len())]
}

/// A layer that keeps the grid.
fn hidden_layer(random: &mut Stream, builder: &mut GraphBuilder, x: Value, outputs: usize) -> Value {
    let axes = builder.grid.len();
    match random.below(6) {
        0 => builder.conv(x, outputs, 1),
        1 => builder.grouped_conv(x, outputs, [3, 1, 2], [1, 2], false),
        2 => {
            let mode = pick(random, &[PadMode::Reflect, PadMode::Replicate]);
            let padded = builder.pad(x, &vec![1; axes], &vec![1; axes], mode);
            builder.general_conv(padded, outputs, [3, 1, 0], false)
        }
        _ => builder.conv(x, outputs, 3),
    }
}

/// A strided first layer, some hidden ones with sums between them, and a last one that returns to the field's grid.
fn network(random: &mut Stream) -> Result<Model> {
    let stride = pick(random, &[1, 1, 2, 2, 3, 4, 8]);
    let rows = 3 + random.below(16);
    let hidden = match random.below(if stride <= 2 { 5 } else { 4 }) {
        0 => vec![32 + random.below(300)],
        1 => vec![rows, 32 + random.below(40)],
        2 | 3 => vec![rows, 128 + random.below(20)],
        _ => vec![3 + random.below(3), 3 + random.below(4), 32 + random.below(9)],
    };
    let periodic = Vec::from_iter(hidden.iter().map(|_| random.below(2) == 0));
    let grid = Vec::from_iter(hidden.iter().map(|side| side * stride));
    let mut builder = GraphBuilder::new(&grid, &periodic, 1 + random.below(4));
    let window = |random: &mut Stream| {
        let padding = random.below(3);
        [stride + 2 * padding, stride, padding]
    };

    let input = builder.input(Source::A, builder.channels);
    let scaled = builder.channelwise(Op::Scale, input, 0.8);
    let width = pick(random, &[3, 8, 11, 16, 19]);
    let mut sum = builder.general_conv(scaled, width, window(random), false);
    let mut activated = builder.unary(Unary::Gelu, sum);
    for _ in 0..random.below(6) {
        let next = hidden_layer(random, &mut builder, activated, width);
        sum = if random.below(2) == 0 { builder.binary(Binary::Add, sum, next) } else { next };
        activated = builder.unary(pick(random, &[Unary::Gelu, Unary::Tanh]), sum);
    }
    let change = builder.general_conv(activated, input.channels, window(random), stride > 1);
    builder.binary(Binary::Add, input, change);
    let base = builder.take();
    builder.finish("random", base, None)
}

fn engine(model: &Model, isa: Isa, threads: usize) -> Engine {
    let backend = Box::new(Cpu::new(isa, Arc::new(thread_pool(Some(threads)).unwrap())));
    Engine::on(model, Opened { backend, device: Device::Cpu, precision: Precision::F32, notice: None })
}

#[test]
fn chains_agree_with_the_reference_and_have_the_same_bits_on_any_threads() {
    const GRAPHS: u64 = 40;
    let mut chained = 0;
    for seed in 0..GRAPHS {
        let model = network(&mut Stream::new(seed, 0)).unwrap();
        let input = Input::draw(&model, 1 + seed as usize % 2, seed).unwrap();
        let mut expected = Expected::new(&model).unwrap();
        for isa in Isa::available() {
            let mut comparison = Comparison::new(engine(&model, isa, 3), &mut expected, 1e-5);
            comparison.run(&input).unwrap();
            let Comparison { difference, culprit, .. } = comparison;
            assert!(difference.is_within(1e-5), "graph {seed} on {}: {difference:?}, {culprit:?}", isa.name());
            let [one, many] = [1, 5].map(|threads| engine(&model, isa, threads).predict(&input.request()).unwrap());
            assert!(one.field.values() == many.field.values(), "graph {seed} on {}", isa.name());
        }
        // Scalar code takes the shortest lines, so this count is the same on every CPU.
        let scalar = *Isa::available().last().unwrap();
        let (_, program) = engine(&model, scalar, 1).planned(&input.request()).unwrap();
        chained += u64::from(program.kernels.iter().any(|kernel| matches!(kernel.work, Work::Chain(_))));
    }
    assert!(4 * chained >= 3 * GRAPHS, "only {chained} graphs had a chain");
}

#[test]
fn a_level_field_stays_exactly_level() {
    // The first is a chain, and the second has its layers' channels in the vectors.
    for ([rows, columns], width) in [([11, 259], 12), ([11, 13], 40)] {
        let model = layer("level", GraphBuilder::new(&[rows, columns], &[true, true], 2), |builder, x| {
            [width, width, width, 4].into_iter().fold(x, |x, outputs| builder.conv(x, outputs, 3))
        });
        let model = model.unwrap();
        let field = Array::new([1, 2, rows, columns].as_slice(), vec![0.7; 2 * rows * columns]).unwrap();
        for isa in Isa::available() {
            let prediction = engine(&model, isa, 2).predict(&Request::new(&field)).unwrap();
            for channel in prediction.field.values().chunks(rows * columns) {
                assert!(channel.iter().all(|&value| value == channel[0]), "width {width} on {}", isa.name());
            }
        }
    }
}
