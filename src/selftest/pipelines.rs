//! Small whole models: each kind of refiner, coupled and isolated, on grids that the patch does not divide.

use super::Case;
use super::sketch::{Sketch, Value};
use crate::error::Result;
use crate::model::Model;
use crate::model::equation::Equation;
use crate::model::graph::{Binary, Graph, Op, PadMode, PoolKind, ResizeMode, Source, Unary};
use crate::model::manifest::{Forecast, Refinement, Refiner, Residual};

const MAX_DEPTH: usize = 3;
/// Not a whole vector, and enough for the CPU to use Winograd's method.
const WIDTH: usize = 18;
const FEATURES: usize = 5;

#[derive(Clone, Copy)]
enum Kind {
    /// With this many blocks in its step.
    Recurrent(usize),
    /// A recurrent step whose convolutions read the latent itself, the encoding, and states that differ.
    Irregular,
    /// A recurrent step with a spectral layer and attention, which only windows can run.
    Global,
    /// A recurrent step of depthwise, dilated and grouped convolutions, with coordinates in its state.
    Separable,
    /// A recurrent step that pads and resizes, which only windows can run.
    Resampled,
    /// A recurrent refiner of one block, whose latent is at this level.
    Coarse(usize),
    /// The same at level 2, where the estimator and the encoder read the base's features.
    Featured,
    Denoising,
    Guided,
}

pub(super) fn cases() -> Result<Vec<Case>> {
    use Kind::{Coarse, Denoising, Featured, Global, Guided, Irregular, Recurrent, Resampled, Separable};
    // The name, the grid, its boundaries, the patch, the halo, and the refiner.
    type Row = (&'static str, &'static [usize], &'static [bool], &'static [usize], Option<usize>, Kind);
    let rows: [Row; 21] = [
        ("coupled, three blocks", &[11, 15], &[true, false], &[4, 4], None, Recurrent(3)),
        ("coupled, dense encoder", &[9, 6], &[false, true], &[4, 5], None, Recurrent(1)),
        ("coupled, patches of several squares", &[16, 17], &[true, true], &[7, 8], None, Recurrent(1)),
        ("coupled, 1D, with a residual", &[44], &[true], &[8], None, Recurrent(1)),
        ("coupled, irregular step", &[42], &[true], &[6], None, Irregular),
        ("coupled, many patches", &[700], &[false], &[2], None, Recurrent(1)),
        ("isolated", &[10, 13], &[true, false], &[4, 6], Some(2), Recurrent(1)),
        ("isolated, 1D, no halo", &[30], &[false], &[8], Some(0), Recurrent(2)),
        ("isolated, spectral and attention", &[7, 8], &[false, true], &[4, 4], Some(1), Global),
        ("coupled, depthwise and dilated", &[10, 9], &[true, false], &[4, 3], None, Separable),
        ("isolated, padded and resized", &[6, 8], &[false, true], &[4, 4], Some(1), Resampled),
        ("denoiser", &[9, 10], &[false, true], &[5, 4], Some(1), Denoising),
        ("denoiser, 1D, with a residual", &[37], &[true], &[8], Some(3), Denoising),
        ("coupled, 3D", &[3, 5, 6], &[true, false, true], &[2, 3, 4], None, Recurrent(1)),
        ("isolated, 3D", &[3, 4, 3], &[false, true, true], &[2, 3, 2], Some(1), Coarse(1)),
        ("coupled, level 2", &[10, 14], &[true, false], &[4, 6], None, Coarse(2)),
        ("coupled, level 4, 1D", &[60], &[false], &[8], None, Coarse(4)),
        ("coupled, level 2, 3D", &[4, 6, 6], &[false, true, true], &[2, 4, 4], None, Coarse(2)),
        ("isolated, level 2", &[6, 10], &[true, false], &[4, 4], Some(1), Coarse(2)),
        ("coupled, with features", &[12, 10], &[false, true], &[4, 4], None, Featured),
        ("coupled, with a residual graph", &[7, 9], &[true, true], &[4, 4], None, Recurrent(1)),
    ];
    let plain = rows.into_iter().enumerate().map(|(index, (name, grid, periodic, patch, halo, kind))| {
        let mut sketch = Sketch::new(grid, periodic, grid.len());
        sketch.equation = (periodic == [true]).then_some(Equation::Burgers { length: 2.0 });
        sketch.residual = name.ends_with("residual graph").then(|| residual_graph(&mut sketch));
        Ok(Case { for_every_variant: index == 0, ..case(name, sketch, patch, halo, kind)? })
    });
    let equations: [(Equation, &[usize], &[usize], Kind); 5] = [
        (Equation::Burgers { length: 2.0 }, &[43], &[6], Guided),
        (Equation::Darcy { length: 1.0 }, &[11, 14], &[4, 3], Guided),
        (Equation::NavierStokes { length: 6.0 }, &[35, 38], &[8, 16], Guided),
        (Equation::ShallowWater { length: 5.0 }, &[13, 10], &[4, 4], Guided),
        (Equation::NavierStokes { length: 6.0 }, &[9, 12], &[4, 4], Recurrent(1)),
    ];
    let physical = equations.into_iter().map(|(equation, grid, patch, kind)| {
        let signature = equation.signature();
        let refiner = if matches!(kind, Guided) { "residual-guided" } else { "coupled" };
        let mut sketch = Sketch::new(grid, &vec![signature.periodic; grid.len()], signature.channels);
        sketch.equation = Some(equation);
        case(&format!("{refiner}, {}", signature.name), sketch, patch, None, kind)
    });
    plain.chain(physical).collect()
}

fn case(name: &str, mut sketch: Sketch, patch: &[usize], halo: Option<usize>, kind: Kind) -> Result<Case> {
    if matches!(kind, Kind::Featured) {
        let a = sketch.input(Source::A, sketch.channels);
        sketch.general_conv(a, FEATURES, [3, 2, 1], false);
        sketch.features = Some(sketch.take());
    }
    let refiner = |sketch: &mut Sketch| match kind {
        Kind::Coarse(level) => at_level(sketch, level, block),
        Kind::Featured => at_level(sketch, 2, block),
        Kind::Recurrent(blocks) => recurrent(sketch, |sketch, z, c| (0..blocks).fold(z, |z, _| block(sketch, z, c))),
        Kind::Irregular => recurrent(sketch, irregular_step),
        Kind::Global => recurrent(sketch, global_step),
        Kind::Separable => recurrent(sketch, separable_step),
        Kind::Resampled => recurrent(sketch, resampled_step),
        Kind::Denoising => denoiser(sketch),
        Kind::Guided => Refiner::Residual {},
    };
    Ok(Case { model: refined(name, sketch, patch, halo, refiner)?, samples: 2, for_every_variant: false })
}

pub(super) fn refined(
    name: &str,
    mut sketch: Sketch,
    patch: &[usize],
    halo: Option<usize>,
    refiner: impl FnOnce(&mut Sketch) -> Refiner,
) -> Result<Model> {
    let forecast = sketch.has_residual().then_some(Forecast { margin: 1.25 });
    let (base, estimator) = (base(&mut sketch), estimator(&mut sketch, patch, forecast.map_or(1, |_| 1 + MAX_DEPTH)));
    let refiner = refiner(&mut sketch);
    let refinement =
        Refinement { patch: patch.to_vec(), halo, gamma: 0.5, max_depth: MAX_DEPTH, estimator, forecast, refiner };
    sketch.finish(name, base, Some(refinement))
}

fn base(sketch: &mut Sketch) -> Graph {
    let a = sketch.input(Source::A, sketch.channels);
    let mut increment = if sketch.features.is_some() {
        let coarse = sketch.input(Source::Features, FEATURES);
        sketch.general_conv(coarse, a.channels, [4, 2, 1], true)
    } else {
        sketch.conv(a, a.channels, 3)
    };
    if sketch.equation.is_some_and(super::needs_positive_fields) {
        increment = sketch.channelwise(Op::Scale, increment, 0.1);
    }
    sketch.binary(Binary::Add, a, increment);
    sketch.take()
}

/// A step of advection along the last axis of a 2D field with two channels.
fn residual_graph(sketch: &mut Sketch) -> Residual {
    let [a, u0, spacing] = [Source::A, Source::U0, Source::Spacing].map(|source| sketch.input(source, 2));
    let moved = sketch.pad(u0, &[0, 1], &[0, -1], PadMode::Circular);
    let difference = sketch.binary(Binary::Sub, u0, moved);
    let density = sketch.unary(Unary::Reciprocal, spacing);
    let slope = sketch.binary(Binary::Mul, difference, density);
    let change = sketch.binary(Binary::Sub, u0, a);
    sketch.binary(Binary::Add, change, slope);
    Residual { length: 20.0, graph: sketch.take() }
}

/// `field` stacked with the input, the parameter and any residual.
fn features(sketch: &mut Sketch, field: Value) -> Value {
    let (parameter, unit) = (sketch.input(Source::Params, 1), 0.6 / sketch.parameter());
    let mut parts =
        vec![field, sketch.input(Source::A, field.channels), sketch.channelwise(Op::Scale, parameter, unit)];
    if sketch.has_residual() {
        parts.push(sketch.input(Source::R0, field.channels));
    }
    sketch.concat(&parts)
}

fn estimator(sketch: &mut Sketch, patch: &[usize], levels: usize) -> Graph {
    let (stacked, level) = if sketch.features.is_some() {
        (sketch.input(Source::Features, FEATURES), 2)
    } else {
        let u0 = sketch.input(Source::U0, sketch.channels);
        (features(sketch, u0), 1)
    };
    let size = Vec::from_iter(patch.iter().map(|side| side / level));
    let pooled = sketch.op(Op::Pool { kind: PoolKind::Mean, size, ceil: true }, &[stacked], stacked.channels);
    let logarithm = sketch.conv(pooled, levels, 3);
    sketch.unary(Unary::Exp, logarithm);
    sketch.take()
}

fn with_step_bias(sketch: &mut Sketch, x: Value) -> Value {
    // The table is shorter than the depth, so that its last row is reused.
    let table = sketch.tensor(&[MAX_DEPTH - 1, x.channels], 0.0, 0.5);
    sketch.op(Op::StepBias(table), &[x], x.channels)
}

/// z + mask * conv(x).
pub(super) fn update(sketch: &mut Sketch, z: Value, x: Value) -> Value {
    let change = sketch.conv(x, WIDTH, 3);
    let masked = sketch.op(Op::Mask, &[change], WIDTH);
    sketch.binary(Binary::Add, z, masked)
}

fn block(sketch: &mut Sketch, z: Value, c: Value) -> Value {
    let sum = sketch.binary(Binary::Add, z, c);
    let state = sketch.unary(Unary::Gelu, sum);
    let hidden = sketch.conv(state, WIDTH + 5, 3);
    let conditioned = with_step_bias(sketch, hidden);
    let activated = sketch.unary(Unary::Gelu, conditioned);
    let scratch = sketch.op(Op::Mask, &[activated], activated.channels);
    update(sketch, z, scratch)
}

/// Undamped, a step that feeds the latent into itself would magnify the rounding of the steps before it.
fn irregular_step(sketch: &mut Sketch, z: Value, c: Value) -> Value {
    let feedback = sketch.conv(z, WIDTH, 3);
    let damped = sketch.channelwise(Op::Scale, feedback, 0.25);
    let masked = sketch.op(Op::Mask, &[damped], WIDTH);
    let z = sketch.binary(Binary::Add, z, masked);
    let z = update(sketch, z, c);
    let both = sketch.concat(&[z, c]);
    let mixed = sketch.conv(both, 7, 1);
    let normalised = sketch.layer_norm(mixed);
    let state = sketch.unary(Unary::Tanh, normalised);
    let z = update(sketch, z, state);
    block(sketch, z, c)
}

fn global_step(sketch: &mut Sketch, z: Value, c: Value) -> Value {
    let sum = sketch.binary(Binary::Add, z, c);
    let mixed = sketch.spectral(sum, 8, &[3, 2], true);
    let attended = sketch.attention(mixed, 1, 8);
    update(sketch, z, attended)
}

fn separable_step(sketch: &mut Sketch, z: Value, c: Value) -> Value {
    let reversed = sketch.select(c, (0..WIDTH).rev().map(Some));
    let sum = sketch.binary(Binary::Add, z, reversed);
    let placed = sketch.ramp(sum, false);
    let state = sketch.rms_norm(placed, 0.0);
    let hidden = sketch.depthwise(state, 3, 2);
    let activated = sketch.unary(Unary::Silu, hidden);
    let scratch = sketch.op(Op::Mask, &[activated], WIDTH);
    // The second reaches past the neighbouring patch.
    let [near, far] = [sketch.depthwise(scratch, 5, 1), sketch.grouped_conv(scratch, WIDTH, [3, 1, 4], [2, 4], false)];
    let change = sketch.binary(Binary::Add, near, far);
    let masked = sketch.op(Op::Mask, &[change], WIDTH);
    sketch.binary(Binary::Add, z, masked)
}

fn resampled_step(sketch: &mut Sketch, z: Value, c: Value) -> Value {
    let sum = sketch.binary(Binary::Add, z, c);
    let coarse = sketch.resize(sum, &[2, 2], &[1, 1], ResizeMode::Linear);
    let moved = sketch.pad(coarse, &[1, -1], &[-1, 1], PadMode::Circular);
    let filtered = sketch.depthwise(moved, 3, 1);
    let fine = sketch.resize(filtered, &[1, 1], &[2, 2], ResizeMode::Nearest);
    update(sketch, z, fine)
}

fn recurrent(sketch: &mut Sketch, body: impl FnOnce(&mut Sketch, Value, Value) -> Value) -> Refiner {
    at_level(sketch, 1, body)
}

/// A recurrent refiner whose latent is at `level`, which is 1 or even.
pub(super) fn at_level(
    sketch: &mut Sketch,
    level: usize,
    body: impl FnOnce(&mut Sketch, Value, Value) -> Value,
) -> Refiner {
    let u0 = sketch.input(Source::U0, sketch.channels);
    let stacked = features(sketch, u0);
    let kernel = (level | 1).max(3);
    let encoding = sketch.general_conv(stacked, WIDTH, [kernel, level, kernel / 2], false);
    if sketch.features.is_some() {
        let coarse = sketch.input(Source::Features, FEATURES);
        let projected = sketch.conv(coarse, WIDTH, 3);
        sketch.binary(Binary::Add, encoding, projected);
    }
    let encode = sketch.take();

    let [z, c] = [Source::Z, Source::C].map(|source| sketch.input(source, WIDTH));
    body(sketch, z, c);
    let step = sketch.take();

    let z = sketch.input(Source::Z, WIDTH);
    let outputs = if level == 1 { sketch.channels } else { 5 };
    let weight = sketch.tensor(&[MAX_DEPTH - 1, outputs, WIDTH], 0.0, 0.5);
    let bias = sketch.tensor(&[MAX_DEPTH - 1, outputs], 0.0, 0.5);
    let decoded = sketch.op(Op::DepthConv { weight, bias }, &[z], outputs);
    if level > 1 {
        sketch.general_conv(decoded, sketch.channels, [2 * level, level, level / 2], true);
    }
    Refiner::Recurrent { encode, step, decode: sketch.take() }
}

fn denoiser(sketch: &mut Sketch) -> Refiner {
    let [u, noise] = [Source::U, Source::Noise].map(|source| sketch.input(source, sketch.channels));
    let noisy = sketch.binary(Binary::Add, u, noise);
    let stacked = features(sketch, noisy);
    let hidden = sketch.conv(stacked, WIDTH, 3);
    let normalised = sketch.norm(hidden, 3);
    let conditioned = with_step_bias(sketch, normalised);
    let activated = sketch.unary(Unary::Gelu, conditioned);
    let change = sketch.conv(activated, u.channels, 3);
    sketch.binary(Binary::Add, u, change);
    Refiner::Denoising { step: sketch.take(), sigmas: vec![0.5, 0.3, 0.1] }
}
