//! One small model for each op, at awkward sizes.

use super::Case;
use super::graph_builder::{GraphBuilder, Value};
use crate::error::Result;
use crate::model::Model;
use crate::model::graph::{Binary, Op, PoolKind, Source, Unary};

const WALL: bool = false;
const WRAP: bool = true;

pub(super) fn layer(
    name: &str,
    mut builder: GraphBuilder,
    build: impl FnOnce(&mut GraphBuilder, Value) -> Value,
) -> Result<Model> {
    let input = builder.input(Source::A, builder.channels);
    build(&mut builder, input);
    let base = builder.take();
    builder.finish(name, base, None)
}

/// One periodic 3×3 convolution with GELU, between a lift from one channel and a projection back to one.
pub fn single_convolution(channels: usize, side: usize) -> Result<Model> {
    layer("convolutions", GraphBuilder::new(&[side, side], &[WRAP, WRAP], 1), |builder, input| {
        let lifted = builder.conv(input, channels, 1);
        let hidden = builder.conv(lifted, channels, 3);
        let activated = builder.unary(Unary::Gelu, hidden);
        builder.conv(activated, 1, 1)
    })
}

pub(super) fn convolutions() -> Result<Vec<Case>> {
    // The name, the grid, its boundaries, inputs and outputs, kernel, stride and padding, and whether transposed.
    type Row = (&'static str, &'static [usize], &'static [bool], [usize; 2], [usize; 3], bool);
    let rows: [Row; 23] = [
        ("conv 1x1, few outputs", &[53], &[WALL], [75, 2], [1, 1, 0], false),
        ("conv 1x1, many outputs", &[5], &[WALL], [7, 130], [1, 1, 0], false),
        ("conv 1x1", &[9, 11], &[WALL, WALL], [37, 21], [1, 1, 0], false),
        ("conv 3x3, zeros", &[10, 13], &[WALL, WALL], [5, 70], [3, 1, 1], false),
        ("conv 3x3, periodic", &[7, 10], &[WRAP, WRAP], [24, 139], [3, 1, 1], false),
        ("conv 3x3, deep", &[3, 4], &[WRAP, WALL], [300, 64], [3, 1, 1], false),
        ("conv 3x3, ragged squares", &[13, 22], &[WALL, WRAP], [17, 33], [3, 1, 1], false),
        ("conv 3x3, stride 2", &[11, 12], &[WALL, WRAP], [9, 16], [3, 2, 1], false),
        ("conv 9x9, wider than its grid", &[3, 5], &[WRAP, WRAP], [2, 3], [9, 1, 4], false),
        ("conv 4x4, transposed", &[5, 7], &[WRAP, WALL], [12, 35], [4, 2, 1], true),
        ("conv 3x3, transposed", &[4, 6], &[WALL, WALL], [3, 9], [3, 2, 1], true),
        ("conv 3x3x3", &[4, 5, 7], &[WRAP, WALL, WRAP], [17, 19], [3, 1, 1], false),
        ("conv 5x5x5, stride 4", &[8, 7, 9], &[WALL, WRAP, WALL], [2, 9], [5, 4, 2], false),
        ("conv 4x4x4, transposed", &[2, 3, 3], &[WRAP, WRAP, WALL], [9, 5], [4, 2, 1], true),
        ("conv 8x8, transposed, few outputs", &[3, 53], &[WRAP, WRAP], [11, 4], [8, 4, 2], true),
        ("conv 3x3, transposed, few outputs", &[4, 5], &[WALL, WALL], [6, 3], [3, 2, 3], true),
        ("conv 4x4x4, transposed, stride 4, few outputs", &[2, 2, 14], &[WALL; 3], [5, 5], [4, 4, 0], true),
        ("conv 6x6, stride 4, a long line", &[9, 210], &[WRAP, WALL], [4, 12], [6, 4, 1], false),
        ("conv 1D", &[150], &[WALL], [1, 48], [3, 1, 1], false),
        ("conv 1D, periodic", &[67], &[WRAP], [19, 1], [5, 1, 2], false),
        ("conv 1D, stride 2", &[51], &[WRAP], [8, 8], [3, 2, 1], false),
        ("conv 1D, transposed", &[33], &[WRAP], [16, 10], [4, 2, 1], true),
        ("conv 1D, transposed, stride 1", &[20], &[WALL], [4, 5], [4, 1, 1], true),
    ];
    let case = |(name, grid, periodic, [inputs, outputs], sizes, transposed): Row| {
        let model = layer(name, GraphBuilder::new(grid, periodic, inputs), |s, x| {
            s.general_conv(x, outputs, sizes, transposed)
        })?;
        Ok(Case {
            model,
            samples: 2,
            for_every_variant: !name.ends_with("outputs") && (grid.len() < 3 || sizes[1] == 1),
        })
    };
    // Cells and channels that let a GPU's convolution gather the norm's statistics.
    let normalised = layer("conv and GroupNorm", GraphBuilder::new(&[8, 12], &[WALL, WRAP], 3), |builder, x| {
        let hidden = builder.conv(x, 72, 3);
        let shifted = builder.channelwise(Op::Shift, hidden, 1.0);
        builder.norm(shifted, 3)
    });
    // A wall's padding is zero after the field has been scaled.
    let scaled = layer("conv of a scaled field", GraphBuilder::new(&[7, 10], &[WALL, WRAP], 3), |builder, x| {
        let shifted = builder.channelwise(Op::Shift, x, 2.0);
        let scaled = builder.channelwise(Op::Scale, shifted, 0.5);
        builder.general_conv(scaled, 9, [4, 2, 1], false)
    });
    let joins = [
        joined_block("joined inputs", GraphBuilder::new(&[4, 8], &[WALL, WRAP], 2), [24, 8], 2),
        joined_block("joined inputs, many blocks", GraphBuilder::new(&[24, 16], &[WRAP, WALL], 2), [8, 16], 1),
        joined_block("joined inputs, ragged", GraphBuilder::new(&[3, 5, 7], &[WALL, WRAP, WALL], 2), [8, 16], 4),
    ];
    rows.into_iter()
        .map(case)
        .chain([scaled.map(|model| Case { model, samples: 2, for_every_variant: false })])
        .chain([normalised.map(|model| Case { model, samples: 3, for_every_variant: true })])
        .chain(joins.map(|model| Ok(Case { model: model?, samples: 3, for_every_variant: false })))
        .collect()
}

/// A U-Net's block on a skip connection, whose convolutions a GPU lets concatenate and normalise their own inputs.
fn joined_block(name: &str, builder: GraphBuilder, widths: [usize; 2], groups: usize) -> Result<Model> {
    layer(name, builder, |builder, x| {
        let skip = builder.conv(x, widths[1], 3);
        let shifted = builder.channelwise(Op::Shift, skip, 1.0);
        let plain = builder.norm(shifted, 1);
        let inner = builder.conv(plain, widths[0], 3);
        let both = builder.concat(&[inner, shifted]);
        let normalised = builder.norm(both, groups);
        let activated = builder.unary(Unary::Gelu, normalised);
        let hidden = builder.conv(activated, 9, 3);
        let shortcut = builder.conv(both, 9, 1);
        builder.binary(Binary::Add, shortcut, hidden)
    })
}

/// More layers on the parameters than one launch of a GPU holds, both in a chain and side by side.
fn embedding(builder: &mut GraphBuilder, x: Value) -> Value {
    let nu = builder.input(Source::Params, 1);
    let log = builder.unary(Unary::Log, nu);
    let wide = builder.conv(log, 70, 1);
    let code = builder.unary(Unary::Sin, wide);
    (0..13).fold(x, |sum, _| {
        let hidden = builder.conv(code, 11, 1);
        let activated = builder.unary(Unary::Tanh, hidden);
        let offset = builder.conv(activated, x.channels, 1);
        builder.binary(Binary::Add, sum, offset)
    })
}

pub(super) fn others() -> Result<Vec<Case>> {
    let plane = |channels| GraphBuilder::new(&[17, 19], &[WALL, WRAP], channels);
    let line = |channels| GraphBuilder::new(&[45], &[WRAP], channels);
    let pool = |kind, size: &[usize], ceil| {
        let op = Op::Pool { kind, size: size.to_vec(), ceil };
        move |builder: &mut GraphBuilder, x: Value| builder.op(op, &[x], x.channels)
    };
    let models = [
        layer("GroupNorm, one group", plane(70), |builder, x| builder.norm(x, 1)),
        layer("GroupNorm, 1D, off-centre", line(15), |builder, x| {
            let shifted = builder.channelwise(Op::Shift, x, 2.0);
            builder.norm(shifted, 5)
        }),
        layer("mean pool, ragged", plane(11), pool(PoolKind::Mean, &[4, 3], true)),
        layer("mean pool, 3D", GraphBuilder::new(&[5, 6, 7], &[WALL; 3], 3), pool(PoolKind::Mean, &[2, 3, 2], true)),
        layer("max pool", plane(3), pool(PoolKind::Max, &[2, 2], false)),
        layer("max pool, wide and ragged", plane(9), pool(PoolKind::Max, &[8, 16], true)),
        layer("max pool, 1D, after a layer", line(2), |builder, x| {
            let wide = builder.conv(x, 70, 3);
            pool(PoolKind::Max, &[4], true)(builder, wide)
        }),
        layer("concatenation", plane(3), |builder, x| {
            let [a, b, c] = [16, 13, 50].map(|outputs| builder.conv(x, outputs, 1));
            let nu = builder.input(Source::Params, 1);
            builder.concat(&[a, b, x, c, nu, a])
        }),
        layer("conv of many groups", GraphBuilder::new(&[3, 5], &[WALL, WRAP], 2), |builder, x| {
            let wide = builder.conv(x, 5 * 26, 1);
            let grouped = builder.grouped_conv(wide, 6 * 26, [3, 1, 1], [26, 1], false);
            builder.grouped_conv(grouped, 3 * 39, [2, 2, 0], [39, 1], true)
        }),
        layer("cell-wise ops", line(10), cellwise),
        layer("embedding of a parameter", line(10), embedding),
        bounded(&[33, 35]),
        bounded(&[3, 5, 4]),
        // More items than a launch has blocks or threads, so that each loops.
        layer("long lists", GraphBuilder::new(&[76_000], &[WRAP], 1), |builder, x| builder.conv(x, 2, 3)),
    ];
    models.into_iter().map(|model| Ok(Case { model: model?, samples: 3, for_every_variant: false })).collect()
}

/// The bounds are so tight that they move some of a random field's values and not others. They swap two channels, and
/// leave one alone.
fn bounded(grid: &[usize]) -> Result<Model> {
    let mut builder = GraphBuilder::new(grid, &vec![WRAP; grid.len()], 4);
    let [u0, a, nu] =
        [(Source::U0, 4), (Source::A, 4), (Source::Params, 1)].map(|(name, size)| builder.input(name, size));
    let [first, second, third, fourth] = [0, 1, 2, 3].map(|channel| builder.select(u0, [Some(channel)].into_iter()));
    let raised = builder.channelwise(Op::AtLeast, second, 0.3);
    let clamped = builder.channelwise(Op::AtMost, raised, 1.0);
    let inverse = builder.unary(Unary::Reciprocal, clamped);
    let least = builder.binary(Binary::Mul, nu, inverse);
    let floored = builder.binary(Binary::Max, first, least);
    let before = builder.select(a, [Some(3)].into_iter());
    let capped = builder.binary(Binary::Min, fourth, before);
    builder.concat(&[clamped, floored, third, capped]);
    builder.bounds = Some(builder.take());
    layer(&format!("bounds, {}D", grid.len()), builder, |builder, x| builder.channelwise(Op::Shift, x, 0.5))
}

/// Every cell-wise op, with operands on either side, a broadcast, and a chain too long for one kernel.
fn cellwise(builder: &mut GraphBuilder, x: Value) -> Value {
    let nu = builder.input(Source::Params, 1);
    let log = builder.unary(Unary::Log, nu);
    let small = builder.channelwise(Op::Scale, log, 0.2);
    let offset = builder.conv(small, x.channels, 1);
    let mut y = builder.binary(Binary::Sub, offset, x);
    for function in [Unary::Gelu, Unary::Tanh, Unary::Exp, Unary::Sin] {
        let activated = builder.unary(function, y);
        let square = builder.binary(Binary::Mul, activated, activated);
        let shifted = builder.channelwise(Op::Shift, square, -0.3);
        let difference = builder.binary(Binary::Sub, shifted, x);
        let sum = builder.binary(Binary::Add, y, difference);
        y = builder.channelwise(Op::Scale, sum, 0.3);
    }
    let raised = builder.channelwise(Op::AtLeast, y, -0.2);
    let lowered = builder.channelwise(Op::AtMost, x, 0.4);
    let greater = builder.binary(Binary::Max, raised, lowered);
    let lesser = builder.binary(Binary::Min, y, x);
    builder.binary(Binary::Add, greater, lesser)
}
