//! Small whole models: each kind of refiner, coupled and isolated, on grids that the patch does not divide.

use super::Case;
use super::graph_builder::{GraphBuilder, Value};
use crate::error::Result;
use crate::model::Model;
use crate::model::equation::Equation;
use crate::model::graph::{Binary, Graph, Op, PadMode, PoolKind, ResizeMode, Source, Unary};
use crate::model::manifest::Residual;
use crate::model::refinement::{Forecast, Refinement, Refiner, Stage};

pub(super) const MAX_DEPTH: usize = 3;
/// Not a whole vector, and enough for the CPU to use Winograd's method.
pub(super) const WIDTH: usize = 18;
const FEATURES: usize = 5;

#[derive(Clone, Copy)]
enum Kind {
    /// A recurrent refiner with this many blocks in its step.
    Recurrent(usize),
    /// A recurrent step whose convolutions read the latent itself, the encoding, and states that differ.
    Irregular,
    /// A recurrent refiner whose encoder has walls, while its step wraps round.
    WalledEncoder,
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
    use Kind::{
        Coarse, Denoising, Featured, Global, Guided, Irregular, Recurrent, Resampled, Separable, WalledEncoder,
    };
    // The name, the grid, its boundaries, the patch, the halo, and the refiner.
    type Row = (&'static str, &'static [usize], &'static [bool], &'static [usize], Option<usize>, Kind);
    let rows: [Row; 23] = [
        ("coupled, three blocks", &[11, 15], &[true, false], &[4, 4], None, Recurrent(3)),
        ("coupled, dense encoder", &[9, 6], &[false, true], &[4, 5], None, Recurrent(1)),
        ("coupled, patches of several squares", &[16, 17], &[true, true], &[7, 8], None, Recurrent(1)),
        ("coupled, 1D, with a residual", &[44], &[true], &[8], None, Recurrent(1)),
        ("coupled, irregular step", &[42], &[true], &[6], None, Irregular),
        ("coupled, between walls", &[11, 13], &[false, false], &[4, 6], None, Recurrent(1)),
        ("coupled, walled encoder", &[9, 12], &[true, true], &[4, 4], None, WalledEncoder),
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
        let mut builder = GraphBuilder::new(grid, periodic, grid.len());
        builder.equation = (periodic == [true]).then_some(Equation::Burgers { length: 2.0 });
        builder.residual = name.ends_with("residual graph").then(|| residual_graph(&mut builder));
        Ok(Case { for_every_variant: index == 0, ..case(name, builder, patch, halo, kind)? })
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
        let mut builder = GraphBuilder::new(grid, &vec![signature.periodic; grid.len()], signature.channels);
        builder.equation = Some(equation);
        case(&format!("{refiner}, {}", signature.name), builder, patch, None, kind)
    });
    let mut builder = GraphBuilder::new(&[43], &[true], 1);
    builder.equation = Some(Equation::Burgers { length: 2.0 });
    builder.residual_order = Some(8);
    let eighth_order = case("residual-guided, eighth order", builder, &[3], None, Guided);
    plain.chain(physical).chain([eighth_order]).collect()
}

fn case(name: &str, mut builder: GraphBuilder, patch: &[usize], halo: Option<usize>, kind: Kind) -> Result<Case> {
    if matches!(kind, Kind::Featured) {
        let a = builder.input(Source::A, builder.channels);
        builder.general_conv(a, FEATURES, [3, 2, 1], false);
        builder.features = Some(builder.take());
    }
    let refiner = |builder: &mut GraphBuilder| match kind {
        Kind::Coarse(level) => at_level(builder, level, block),
        Kind::Featured => at_level(builder, 2, block),
        Kind::Recurrent(blocks) => recurrent(builder, |builder, z, c| (0..blocks).fold(z, |z, _| block(builder, z, c))),
        Kind::Irregular => recurrent(builder, irregular_step),
        Kind::WalledEncoder => {
            builder.periodic.fill(false);
            recurrent(builder, |builder, z, c| {
                builder.periodic.fill(true);
                block(builder, z, c)
            })
        }
        Kind::Global => recurrent(builder, global_step),
        Kind::Separable => recurrent(builder, separable_step),
        Kind::Resampled => recurrent(builder, resampled_step),
        Kind::Denoising => denoiser(builder),
        Kind::Guided => Refiner::Residual {},
    };
    Ok(Case { model: refined(name, builder, patch, halo, refiner)?, samples: 2, for_every_variant: false })
}

/// A model of one stage.
pub(super) fn refined(
    name: &str,
    builder: GraphBuilder,
    patch: &[usize],
    halo: Option<usize>,
    refiner: impl FnOnce(&mut GraphBuilder) -> Refiner,
) -> Result<Model> {
    staged(name, builder, patch, |builder| vec![Stage { steps: MAX_DEPTH, cost: 1.0, halo, refiner: refiner(builder) }])
}

/// The stages of a model with a residual must have [`MAX_DEPTH`] steps in all.
pub(super) fn staged(
    name: &str,
    mut builder: GraphBuilder,
    patch: &[usize],
    stages: impl FnOnce(&mut GraphBuilder) -> Vec<Stage>,
) -> Result<Model> {
    let forecast = builder.has_residual().then_some(Forecast { margin: 1.25 });
    let base = base(&mut builder);
    let estimator = estimator(&mut builder, patch, forecast.map_or(1, |_| 1 + MAX_DEPTH));
    let stages = stages(&mut builder);
    builder.finish(
        name,
        base,
        Some(Refinement { patch: patch.to_vec(), gamma: Some(0.5), estimator, forecast, stages }),
    )
}

fn base(builder: &mut GraphBuilder) -> Graph {
    let a = builder.input(Source::A, builder.channels);
    let mut increment = if builder.features.is_some() {
        let coarse = builder.input(Source::Features, FEATURES);
        builder.general_conv(coarse, a.channels, [4, 2, 1], true)
    } else {
        builder.conv(a, a.channels, 3)
    };
    if builder.equation.is_some_and(super::needs_positive_fields) {
        increment = builder.channelwise(Op::Scale, increment, 0.1);
    }
    builder.binary(Binary::Add, a, increment);
    builder.take()
}

/// A step of advection along the last axis of a 2D field with two channels.
fn residual_graph(builder: &mut GraphBuilder) -> Residual {
    let [a, u0, spacing] = [Source::A, Source::U0, Source::Spacing].map(|source| builder.input(source, 2));
    let moved = builder.pad(u0, &[0, 1], &[0, -1], PadMode::Circular);
    let difference = builder.binary(Binary::Sub, u0, moved);
    let density = builder.unary(Unary::Reciprocal, spacing);
    let slope = builder.binary(Binary::Mul, difference, density);
    let change = builder.binary(Binary::Sub, u0, a);
    builder.binary(Binary::Add, change, slope);
    Residual { length: 20.0, graph: builder.take() }
}

/// `field` stacked with the input, the parameter and any residual.
pub(super) fn features(builder: &mut GraphBuilder, field: Value) -> Value {
    let parameter = builder.input(Source::Params, 1);
    let unit = 0.6 / builder.parameter();
    let mut parts =
        vec![field, builder.input(Source::A, field.channels), builder.channelwise(Op::Scale, parameter, unit)];
    if builder.has_residual() {
        parts.push(builder.input(Source::R0, field.channels));
    }
    builder.concat(&parts)
}

fn estimator(builder: &mut GraphBuilder, patch: &[usize], levels: usize) -> Graph {
    let (stacked, level) = if builder.features.is_some() {
        (builder.input(Source::Features, FEATURES), 2)
    } else {
        let u0 = builder.input(Source::U0, builder.channels);
        (features(builder, u0), 1)
    };
    let size = Vec::from_iter(patch.iter().map(|side| side / level));
    let pooled = builder.op(Op::Pool { kind: PoolKind::Mean, size, ceil: true }, &[stacked], stacked.channels);
    let logarithm = builder.conv(pooled, levels, 3);
    builder.unary(Unary::Exp, logarithm);
    builder.take()
}

fn with_step_bias(builder: &mut GraphBuilder, x: Value) -> Value {
    // The table is shorter than the depth, so that its last row is reused.
    let table = builder.tensor(&[MAX_DEPTH - 1, x.channels], 0.0, 0.5);
    builder.op(Op::StepBias(table), &[x], x.channels)
}

/// z + mask * conv(x).
pub(super) fn update(builder: &mut GraphBuilder, z: Value, x: Value) -> Value {
    let change = builder.conv(x, WIDTH, 3);
    let masked = builder.op(Op::Mask, &[change], WIDTH);
    builder.binary(Binary::Add, z, masked)
}

pub(super) fn block(builder: &mut GraphBuilder, z: Value, c: Value) -> Value {
    let sum = builder.binary(Binary::Add, z, c);
    let state = builder.unary(Unary::Gelu, sum);
    let hidden = builder.conv(state, WIDTH + 5, 3);
    let conditioned = with_step_bias(builder, hidden);
    let activated = builder.unary(Unary::Gelu, conditioned);
    let scratch = builder.op(Op::Mask, &[activated], activated.channels);
    update(builder, z, scratch)
}

/// Undamped, a step that feeds the latent into itself would magnify the rounding of the steps before it.
fn irregular_step(builder: &mut GraphBuilder, z: Value, c: Value) -> Value {
    let feedback = builder.conv(z, WIDTH, 3);
    let damped = builder.channelwise(Op::Scale, feedback, 0.25);
    let masked = builder.op(Op::Mask, &[damped], WIDTH);
    let z = builder.binary(Binary::Add, z, masked);
    let z = update(builder, z, c);
    let both = builder.concat(&[z, c]);
    let mixed = builder.conv(both, 7, 1);
    let normalised = builder.layer_norm(mixed);
    let state = builder.unary(Unary::Tanh, normalised);
    let z = update(builder, z, state);
    block(builder, z, c)
}

fn global_step(builder: &mut GraphBuilder, z: Value, c: Value) -> Value {
    let sum = builder.binary(Binary::Add, z, c);
    let mixed = builder.spectral(sum, 8, &[3, 2], true);
    let attended = builder.attention(mixed, 1, 8);
    update(builder, z, attended)
}

fn separable_step(builder: &mut GraphBuilder, z: Value, c: Value) -> Value {
    let reversed = builder.select(c, (0..WIDTH).rev().map(Some));
    let sum = builder.binary(Binary::Add, z, reversed);
    let placed = builder.ramp(sum, false);
    let state = builder.rms_norm(placed, 0.0);
    let hidden = builder.depthwise(state, 3, 2);
    let activated = builder.unary(Unary::Silu, hidden);
    let scratch = builder.op(Op::Mask, &[activated], WIDTH);
    // The second reaches past the neighbouring patch.
    let [near, far] =
        [builder.depthwise(scratch, 5, 1), builder.grouped_conv(scratch, WIDTH, [3, 1, 4], [2, 4], false)];
    let change = builder.binary(Binary::Add, near, far);
    let masked = builder.op(Op::Mask, &[change], WIDTH);
    builder.binary(Binary::Add, z, masked)
}

fn resampled_step(builder: &mut GraphBuilder, z: Value, c: Value) -> Value {
    let sum = builder.binary(Binary::Add, z, c);
    let coarse = builder.resize(sum, &[2, 2], &[1, 1], ResizeMode::Linear);
    let moved = builder.pad(coarse, &[1, -1], &[-1, 1], PadMode::Circular);
    let filtered = builder.depthwise(moved, 3, 1);
    let fine = builder.resize(filtered, &[1, 1], &[2, 2], ResizeMode::Nearest);
    update(builder, z, fine)
}

fn recurrent(builder: &mut GraphBuilder, body: impl FnOnce(&mut GraphBuilder, Value, Value) -> Value) -> Refiner {
    at_level(builder, 1, body)
}

/// A recurrent refiner whose latent is at `level`, which is 1 or even.
pub(super) fn at_level(
    builder: &mut GraphBuilder,
    level: usize,
    body: impl FnOnce(&mut GraphBuilder, Value, Value) -> Value,
) -> Refiner {
    let u0 = builder.input(Source::U0, builder.channels);
    let stacked = features(builder, u0);
    let kernel = (level | 1).max(3);
    let encoding = builder.general_conv(stacked, WIDTH, [kernel, level, kernel / 2], false);
    if builder.features.is_some() {
        let coarse = builder.input(Source::Features, FEATURES);
        let projected = builder.conv(coarse, WIDTH, 3);
        builder.binary(Binary::Add, encoding, projected);
    }
    let encode = builder.take();

    let [z, c] = [Source::Z, Source::C].map(|source| builder.input(source, WIDTH));
    body(builder, z, c);
    let step = builder.take();

    let z = builder.input(Source::Z, WIDTH);
    let outputs = if level == 1 { builder.channels } else { 5 };
    let weight = builder.tensor(&[MAX_DEPTH - 1, outputs, WIDTH], 0.0, 0.5);
    let bias = builder.tensor(&[MAX_DEPTH - 1, outputs], 0.0, 0.5);
    let decoded = builder.op(Op::PerDepthDecoder { weight, bias }, &[z], outputs);
    if level > 1 {
        builder.general_conv(decoded, builder.channels, [2 * level, level, level / 2], true);
    }
    Refiner::Latent { encode, step, decode: builder.take() }
}

pub(super) fn denoiser(builder: &mut GraphBuilder) -> Refiner {
    let [u, noise] = [Source::U, Source::Noise].map(|source| builder.input(source, builder.channels));
    let noisy = builder.binary(Binary::Add, u, noise);
    let stacked = features(builder, noisy);
    let hidden = builder.conv(stacked, WIDTH, 3);
    let normalised = builder.norm(hidden, 3);
    let conditioned = with_step_bias(builder, normalised);
    let activated = builder.unary(Unary::Gelu, conditioned);
    let change = builder.conv(activated, u.channels, 3);
    builder.binary(Binary::Add, u, change);
    Refiner::Denoising { step: builder.take(), sigmas: vec![0.5, 0.3, 0.1] }
}
