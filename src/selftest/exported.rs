//! The ops that other people's models bring: groups, dilation, pads, resizing, transforms, selection and activations.

use super::Case;
use super::graph_builder::{GraphBuilder, Value};
use super::layers::layer;
use crate::error::Result;
use crate::model::graph::{Bins, Op, PadMode, ResizeMode, Unary};
use crate::model::shape::MAX_CONCAT_INPUTS;

pub(super) const PAD_MODES: [PadMode; 4] = [PadMode::Zeros, PadMode::Circular, PadMode::Reflect, PadMode::Replicate];
pub(super) const RESIZE_MODES: [ResizeMode; 4] =
    [ResizeMode::Nearest, ResizeMode::NearestExact, ResizeMode::Linear, ResizeMode::LinearCorners];

/// Only the last axis is periodic.
fn on(grid: &[usize], channels: usize) -> GraphBuilder {
    GraphBuilder::new(grid, &Vec::from_iter((1..=grid.len()).map(|axis| axis == grid.len())), channels)
}

pub(super) fn cases() -> Result<Vec<Case>> {
    // The name, the grid, inputs and outputs, kernel, stride and padding, groups and dilation, and whether transposed.
    type Row = (&'static str, &'static [usize], [usize; 2], [usize; 3], [usize; 2], bool);
    let rows: [Row; 14] = [
        ("conv 7x7, depthwise", &[5, 9], [115, 115], [7, 1, 3], [115, 1], false),
        ("conv 1D, depthwise, strided, dilated", &[61], [5, 5], [4, 2, 5], [5, 3], false),
        ("conv 3x3, dilated", &[9, 8], [17, 18], [3, 1, 2], [1, 2], false),
        ("conv 3x3, dilated, ragged squares", &[23, 22], [18, 17], [3, 1, 1], [1, 3], false),
        ("conv 3x3x3, dilated, whole vectors", &[3, 7, 8], [32, 17], [3, 1, 2], [1, 2], false),
        ("conv 3x3, grouped", &[8, 7], [18, 21], [3, 1, 1], [3, 1], false),
        ("conv 3x3, bands of groups", &[5, 7], [72, 96], [3, 1, 1], [6, 1], false),
        ("conv 2x2, transposed, wide bands of groups", &[3, 2], [80, 128], [2, 2, 0], [2, 1], true),
        ("conv 1x1, grouped", &[30], [6, 10], [1, 1, 0], [2, 1], false),
        ("conv 4x4, transposed, grouped", &[3, 4], [4, 6], [4, 2, 1], [2, 1], true),
        ("conv 7x7x7, depthwise", &[3, 4, 5], [9, 9], [7, 1, 3], [9, 1], false),
        ("conv 3x3x3, dilated", &[5, 4, 6], [5, 9], [3, 1, 2], [1, 2], false),
        ("conv 8x8x8, transposed, stride 4", &[2, 1, 3], [9, 2], [8, 4, 2], [1, 1], true),
        ("conv 13x13", &[6, 5], [3, 4], [13, 1, 6], [1, 1], false),
    ];
    let convolutions = rows.map(|(name, grid, [inputs, outputs], sizes, spacing, transposed)| {
        layer(name, on(grid, inputs), |builder, x| builder.grouped_conv(x, outputs, sizes, spacing, transposed))
    });
    let others = [
        layer("pads and crops", on(&[5, 7], 3), |builder, x| {
            let wide = builder.conv(x, 70, 1);
            let parts = PAD_MODES.map(|mode| [x, wide].map(|x| builder.pad(x, &[3, -2], &[1, 6], mode)));
            builder.concat(parts.as_flattened())
        }),
        layer("resizing", on(&[4, 9], 11), |builder, x| {
            let parts = RESIZE_MODES.map(|mode| builder.resize(x, &[2, 3], &[5, 2], mode));
            builder.concat(&parts)
        }),
        layer("coordinates, and a padded and resized 3D grid", on(&[3, 4, 5], 2), |builder, x| {
            let placed = builder.ramp(x, true);
            let padded = builder.pad(placed, &[1, 0, 0], &[2, -2, 3], PadMode::Zeros);
            let mixed = builder.spectral(padded, 3, &[4, 2, 3], true);
            builder.resize(mixed, &[2, 1, 2], &[1, 2, 3], ResizeMode::Linear)
        }),
        layer("a matrix along each axis", on(&[5, 3, 37], 11), |builder, x| {
            let planes = builder.axis_matrix(x, 0, [2, 5]);
            let columns = builder.axis_matrix(planes, 2, [4, 37]);
            builder.axis_matrix(columns, 1, [70, 3])
        }),
        layer("matrices with a transform's symmetries", on(&[14, 20], 2), |builder, x| {
            let wide = builder.conv(x, 70, 1);
            let rows = builder.periodic_matrix(wide, 0, [13, 14], 14);
            builder.periodic_matrix(rows, 1, [101, 20], 20)
        }),
        layer("spectral, one axis at a time", on(&[4, 7, 10], 5), |builder, x| {
            let parts = [0, 1, 2].map(|axis| builder.general_spectral(x, 9, &[4], Some(axis), None));
            builder.concat(&parts)
        }),
        layer("spectral, to another grid", on(&[7, 10], 5), |builder, x| {
            let rows = Bins { from: 7, to: 12, read: vec![0, 1, 5, 6], write: vec![0, 1, 5, 11] };
            let columns = Bins { from: 10, to: 4, read: vec![0, 1, 2], write: vec![0, 1, 2] };
            let resized = builder.general_spectral(x, 9, &[4, 3], None, Some(vec![rows, columns]));
            let rows = Bins { from: 12, to: 5, read: vec![1, 5, 0], write: vec![0, 1, 4] };
            builder.general_spectral(resized, 3, &[3], Some(0), Some(vec![rows]))
        }),
        layer("selection and RMSNorm", on(&[23], 9), |builder, x| {
            let spread = builder.select(x, (0..75).map(|index| Some(index * 7 % 10).filter(|&channel| channel < 9)));
            // About half of the cells are smaller than this floor.
            let normalised = builder.rms_norm(spread, 0.55);
            builder.select(normalised, (60..70).rev().map(Some))
        }),
        layer("activations", on(&[37], 11), every_function),
    ];
    let models = convolutions.into_iter().chain(others);
    models.map(|model| Ok(Case { model: model?, samples: 2, for_every_variant: false })).collect()
}

pub(super) fn activations() -> Vec<Unary> {
    let listed = Unary::ALL.into_iter().filter(|function| function.is_activation());
    listed.chain([Unary::LeakyRelu(0.0)]).collect()
}

fn every_function(builder: &mut GraphBuilder, x: Value) -> Value {
    let wide = builder.channelwise(Op::Scale, x, 4.0);
    let mut parts = Vec::from_iter(activations().into_iter().map(|function| builder.unary(function, wide)));
    let positive = builder.unary(Unary::Exp, x);
    parts.extend([Unary::Log, Unary::Sqrt, Unary::Reciprocal].map(|function| builder.unary(function, positive)));
    let groups = Vec::from_iter(parts.chunks(MAX_CONCAT_INPUTS).map(|group| builder.concat(group)));
    builder.concat(&groups)
}
