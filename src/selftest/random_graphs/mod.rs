//! Random graphs over every op, against the reference. `ATCA_DEVICE=cuda` tests the GPU, and `ATCA_GRAPHS` sets how
//! many graphs each test draws.

mod chains;
mod generator;

use self::generator::{CHANNELS, Generator, Known, Place};
use super::compare::Comparison;
use super::expected::{Expected, Input};
use super::graph_builder::{GraphBuilder, Value};
use super::pipelines::{at_level, refined, update};
use crate::error::Result;
use crate::model::graph::{Op, ResizeMode, Source, Unary};
use crate::random::Stream;
use crate::{Device, Engine, Model, Options, Precision};

/// Starts a graph on a grid with as many axes as `longest`.
fn builder(random: &mut Stream, shortest: usize, longest: &[usize], channels: usize) -> GraphBuilder {
    let grid = Vec::from_iter(longest.iter().map(|longest| shortest + random.below(longest + 1 - shortest)));
    GraphBuilder::new(&grid, &Vec::from_iter(longest.iter().map(|_| random.below(2) == 0)), channels)
}

/// The output joins some of the last values, resized to the grid.
fn base(random: &mut Stream) -> Result<Model> {
    let longest: &[usize] = [&[70][..], &[12, 12], &[12, 12], &[5, 5, 5]][random.below(4)];
    let channels = CHANNELS[random.below(CHANNELS.len())];
    let layers = 4 + random.below(14);
    let mut builder = builder(random, 1, longest, channels);
    let grid = builder.grid.clone();
    let known = vec![
        Known { value: builder.input(Source::Params, 1), sides: vec![1; grid.len()] },
        Known { value: builder.input(Source::A, channels), sides: grid.clone() },
    ];
    let known = Generator { random, builder: &mut builder, place: Place::Base, known }.grow(layers);
    let resized = |end: &Known| match end.sides == grid {
        true => end.value,
        false => builder.resize(end.value, &end.sides, &grid, ResizeMode::Linear),
    };
    let parts = Vec::from_iter(known.iter().rev().step_by(3).take(1 + random.below(4)).map(resized));
    let joined = builder.concat(&parts);
    // An output that happens to be zero would have no relative error.
    builder.channelwise(Op::Shift, joined, 0.3);
    let base = builder.take();
    builder.finish("random", base, None)
}

/// A recurrent refiner, at any level, whose step is one or two random blocks.
fn refiner(random: &mut Stream) -> Result<Model> {
    let longest: &[usize] = [&[24][..], &[7, 8], &[3, 4, 4]][random.below(3)];
    let level = [1, 1, 2, 4][random.below(if longest.len() < 3 { 4 } else { 3 })];
    let mut builder = builder(random, 3, longest, 1);
    let latent_sides = builder.grid.clone();
    builder.grid.iter_mut().for_each(|side| *side *= level);
    let patch = Vec::from_iter(longest.iter().map(|_| level * (2 + random.below(5 - longest.len()))));
    let halo = [None, None, Some(0), Some(level)][random.below(4)];
    let blocks = 1 + random.below(2);
    let place = if halo.is_some() { Place::IsolatedStep } else { Place::CoupledStep };
    let mut block = |builder: &mut GraphBuilder, z: Value, c: Value| {
        let known = [c, z].map(|value| Known { value, sides: latent_sides.clone() }).to_vec();
        let layers = 2 + random.below(6);
        let last = Generator { random, builder, place, known }.grow(layers).pop().expect("the inputs are known").value;
        let bounded = builder.unary(Unary::Tanh, last);
        // Undamped, a step that multiplies the latent by itself magnifies the rounding of the steps before it.
        let damped = builder.channelwise(Op::Scale, bounded, 0.25);
        let scratch = builder.op(Op::Mask, &[damped], last.channels);
        update(builder, z, scratch)
    };
    let step = |builder: &mut GraphBuilder, z, c| {
        let z = (0..blocks).fold(z, |z, _| block(builder, z, c));
        // A step that never read the encoding would give every cell the same correction, which may be near zero.
        update(builder, z, c)
    };
    refined("random", builder, &patch, halo, |builder| at_level(builder, level, step))
}

/// `counts` are the graphs to draw for the CPU and for a GPU.
fn assert_agreement(draw: fn(&mut Stream) -> Result<Model>, counts: [u64; 2]) {
    let device = std::env::var("ATCA_DEVICE").map_or(Device::Cpu, |name| name.parse().unwrap());
    let (precisions, count): (&[_], _) = match device {
        Device::Cuda(_) => (&[(Precision::F32, 1e-5), (Precision::F16, 1e-2)], counts[1]),
        _ => (&[(Precision::F32, 1e-5)], counts[0]),
    };
    let count = std::env::var("ATCA_GRAPHS").map_or(count, |count| count.parse().unwrap());
    let mut failures = Vec::new();
    let mut refused = 0;
    for seed in 0..count {
        let model = match draw(&mut Stream::new(seed, 0)) {
            Ok(model) => model,
            Err(error) => {
                assert!(error.to_string().contains("must read either a masked value"), "graph {seed}: {error}");
                refused += 1;
                continue;
            }
        };
        let input = Input::draw(&model, 1 + seed as usize % 3, seed).unwrap();
        let mut expected = Expected::new(&model).unwrap();
        for &(precision, tolerance) in precisions {
            let engine = Engine::new(&model, &Options::default().device(device).precision(precision)).unwrap();
            let mut comparison = Comparison::new(engine, &mut expected, tolerance);
            let outcome = comparison.run(&input);
            let Comparison { difference, culprit, .. } = comparison;
            if outcome.is_err() || !difference.is_within(tolerance) {
                failures.push(format!("graph {seed} in {precision}: {outcome:?}, {difference:?}, {culprit:?}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(2 * refused <= count, "{refused} of {count} graphs were not valid");
}

#[test]
fn random_bases_agree_with_the_reference() {
    assert_agreement(base, [400, 80]);
}

#[test]
fn random_steps_agree_with_the_reference() {
    assert_agreement(refiner, [40, 6]);
}
