//! Small models of several stages: exact networks, a masked one, the papers' refiners in any place, and walls.

use super::Case;
use super::graph_builder::{GraphBuilder, Value};
use super::pipelines::{MAX_DEPTH, WIDTH, at_level, block, denoiser, features, staged};
use crate::error::Result;
use crate::model::description::{Channel, ConservedSum, Description};
use crate::model::equation::Equation;
use crate::model::graph::{Binary, Op, PadMode, PoolKind, ResizeMode, Source, Unary};
use crate::model::manifest::Manifest;
use crate::model::refinement::{Refiner, Stage};
use crate::model::{Model, Weights};

type Maker = fn(&mut GraphBuilder) -> Stage;

pub(super) fn cases() -> Result<Vec<Case>> {
    // The name, the grid, its boundaries, the patch, and the stages.
    type Row = (&'static str, &'static [usize], &'static [bool], &'static [usize], &'static [Maker]);
    let rows: [Row; 9] = [
        ("a recurrent and a masked stage", &[10, 14], &[true, false], &[4, 4], &[recurrent, masked]),
        ("a recurrent and a masked stage, 3D", &[4, 2, 6], &[true, false, true], &[2, 2, 4], &[recurrent, masked]),
        ("exact stages", &[14, 22], &[true, false], &[4, 4], &[coarse, correcting]),
        ("exact stages, 1D, with a residual", &[150], &[true], &[4], &[coarse, resampling, correcting]),
        ("exact stages, pooled and padded", &[12, 18], &[false, true], &[4, 4], &[resampling, coarse]),
        ("exact stages, 3D", &[4, 6, 10], &[false, true, true], &[2, 4, 2], &[coarse, resampling]),
        ("exact stages, whole patches", &[24, 40], &[false, true], &[8, 8], &[coarse, correcting]),
        ("a recurrent and a masked stage, whole patches", &[16, 48], &[true, false], &[16, 16], &[recurrent, masked]),
        ("refiners after an exact stage", &[38], &[false], &[4], &[coarse, recurrent, denoising]),
    ];
    let case = |(name, grid, periodic, patch, makers): Row| {
        let mut builder = GraphBuilder::new(grid, periodic, grid.len());
        builder.equation = (periodic == [true]).then_some(Equation::Burgers { length: 2.0 });
        let model = staged(name, builder, patch, |builder| makers.iter().map(|make| make(builder)).collect())?;
        Ok(Case { model, samples: 2, for_every_variant: false })
    };
    let walled = [
        walled("ghost cells, sums and bounds", &[10, 14], "wall,periodic", &[coarse, correcting]),
        walled("ghost cells and patches, 1D", &[22], "0.5/open", &[recurrent, masked]),
    ];
    rows.into_iter().map(case).chain(walled).collect()
}

/// A model between boundary rules, whose first channel is bounded and whose last is a vector's component.
fn walled(name: &str, grid: &[usize], rules: &str, makers: &[Maker]) -> Result<Case> {
    let channels = grid.len();
    let builder = GraphBuilder::new(grid, &vec![true; channels], channels);
    let model = staged(name, builder, &vec![4; channels], |builder| makers.iter().map(|make| make(builder)).collect())?;
    let mut field = Description { channels: vec![Channel::default(); channels], ..Description::default() };
    field.channels[0].bounds = Some([Some(-1.2), None]);
    field.channels[channels - 1].axis = Some(channels - 1);
    let sum = |name: &str, weights: &[f64]| ConservedSum { name: name.into(), weights: weights[..channels].to_vec() };
    field.sums = vec![sum("first", &[1.0, 0.0]), sum("both", &[2.0, -3.0])];
    let manifest = Manifest { local: true, field: Some(field), ..Manifest::clone(&model.manifest) };
    let model = Model::new(manifest, Weights::clone(&model.weights))?.with_boundaries(rules)?;
    Ok(Case { model, samples: 2, for_every_variant: false })
}

fn recurrent(builder: &mut GraphBuilder) -> Stage {
    Stage { steps: MAX_DEPTH - 1, cost: 1.0, halo: None, refiner: at_level(builder, 2, block) }
}

fn denoising(builder: &mut GraphBuilder) -> Stage {
    Stage { steps: MAX_DEPTH, cost: 1.0, halo: Some(1), refiner: denoiser(builder) }
}

/// The stage of the nodes so far, whose last is the result.
fn network(builder: &mut GraphBuilder, cost: f64) -> Stage {
    Stage { steps: 1, cost, halo: None, refiner: Refiner::Network { graph: builder.take() } }
}

fn activated_conv(builder: &mut GraphBuilder, x: Value, outputs: usize) -> Value {
    let activated = builder.unary(Unary::Gelu, x);
    builder.conv(activated, outputs, 3)
}

fn masked(builder: &mut GraphBuilder) -> Stage {
    let u0 = builder.input(Source::U0, builder.channels);
    let stacked = features(builder, u0);
    let lifted = builder.conv(stacked, WIDTH, 3);
    let activated = builder.unary(Unary::Gelu, lifted);
    let scratch = builder.op(Op::Mask, &[activated], WIDTH);
    let hidden = builder.conv(scratch, WIDTH, 3);
    let sum = builder.binary(Binary::Add, lifted, hidden);
    let change = builder.conv(sum, builder.channels, 1);
    builder.binary(Binary::Add, change, u0);
    network(builder, 1.0)
}

/// A residual block at level 2, which ignores the stage before it.
fn coarse(builder: &mut GraphBuilder) -> Stage {
    let a = builder.input(Source::A, builder.channels);
    let lifted = builder.general_conv(a, 6, [4, 2, 1], false);
    let hidden = activated_conv(builder, lifted, 6);
    let sum = builder.binary(Binary::Add, lifted, hidden);
    let change = builder.general_conv(sum, a.channels, [4, 2, 1], true);
    builder.binary(Binary::Add, a, change);
    network(builder, 0.7)
}

/// It reads the stage before it round its patches, and is wide enough for Winograd's method.
fn correcting(builder: &mut GraphBuilder) -> Stage {
    let u0 = builder.input(Source::U0, builder.channels);
    let stacked = features(builder, u0);
    let lifted = builder.conv(stacked, WIDTH, 3);
    let hidden = activated_conv(builder, lifted, WIDTH);
    let change = activated_conv(builder, hidden, u0.channels);
    builder.binary(Binary::Add, u0, change);
    network(builder, 2.5)
}

/// A small U-Net that pads, pools, resizes and rolls, and returns the field itself.
fn resampling(builder: &mut GraphBuilder) -> Stage {
    let each = |value: isize| vec![value; builder.grid.len()];
    let [one, minus_one] = [1, -1].map(each);
    let [single, double] = [1, 2].map(|cells| vec![cells; builder.grid.len()]);
    let u0 = builder.input(Source::U0, builder.channels);
    let mirrored = builder.pad(u0, &one, &one, PadMode::Reflect);
    let fine = builder.general_conv(mirrored, 4, [3, 1, 0], false);
    let pooled = builder.op(Op::Pool { kind: PoolKind::Mean, size: double.clone(), ceil: false }, &[fine], 4);
    let repeated = builder.pad(pooled, &one, &one, PadMode::Replicate);
    let coarse = builder.general_conv(repeated, 4, [3, 1, 0], false);
    let resized = builder.resize(coarse, &single, &double, ResizeMode::Linear);
    let rolled = builder.pad(fine, &one, &minus_one, PadMode::Circular);
    let joined = builder.concat(&[resized, rolled]);
    builder.conv(joined, u0.channels, 1);
    network(builder, 1.5)
}
