//! One small model for each op, at awkward sizes.

use super::Case;
use super::sketch::{Sketch, Value};
use crate::error::Result;
use crate::model::Model;
use crate::model::graph::{Binary, Op, PoolKind, Source, Unary};

const WALL: bool = false;
const WRAP: bool = true;

pub(super) fn layer(name: &str, mut sketch: Sketch, build: impl FnOnce(&mut Sketch, Value) -> Value) -> Result<Model> {
    let input = sketch.input(Source::A, sketch.channels);
    build(&mut sketch, input);
    let base = sketch.take();
    sketch.finish(name, base, None)
}

/// One periodic 3×3 convolution with GELU, between a lift from one channel and a projection back to one.
pub fn single_convolution(channels: usize, side: usize) -> Result<Model> {
    layer("convolutions", Sketch::new(&[side, side], &[WRAP, WRAP], 1), |sketch, input| {
        let lifted = sketch.conv(input, channels, 1);
        let hidden = sketch.conv(lifted, channels, 3);
        let activated = sketch.unary(Unary::Gelu, hidden);
        sketch.conv(activated, 1, 1)
    })
}

pub(super) fn convolutions() -> Result<Vec<Case>> {
    // The name, the grid, its boundaries, inputs and outputs, kernel, stride and padding, and whether transposed.
    type Row = (&'static str, &'static [usize], &'static [bool], [usize; 2], [usize; 3], bool);
    let rows: [Row; 19] = [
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
        ("conv 1D", &[150], &[WALL], [1, 48], [3, 1, 1], false),
        ("conv 1D, periodic", &[67], &[WRAP], [19, 1], [5, 1, 2], false),
        ("conv 1D, stride 2", &[51], &[WRAP], [8, 8], [3, 2, 1], false),
        ("conv 1D, transposed", &[33], &[WRAP], [16, 10], [4, 2, 1], true),
        ("conv 1D, transposed, stride 1", &[20], &[WALL], [4, 5], [4, 1, 1], true),
    ];
    let case = |(name, grid, periodic, [inputs, outputs], sizes, transposed): Row| {
        let model =
            layer(name, Sketch::new(grid, periodic, inputs), |s, x| s.general_conv(x, outputs, sizes, transposed))?;
        Ok(Case {
            model,
            samples: 2,
            for_every_variant: !name.ends_with("outputs") && (grid.len() < 3 || sizes[1] == 1),
        })
    };
    // Cells and channels that let a GPU's convolution gather the norm's statistics.
    let normalised = layer("conv and GroupNorm", Sketch::new(&[8, 12], &[WALL, WRAP], 3), |sketch, x| {
        let hidden = sketch.conv(x, 72, 3);
        let shifted = sketch.channelwise(Op::Shift, hidden, 1.0);
        sketch.norm(shifted, 3)
    });
    rows.into_iter()
        .map(case)
        .chain([normalised.map(|model| Case { model, samples: 3, for_every_variant: true })])
        .collect()
}

pub(super) fn others() -> Result<Vec<Case>> {
    let plane = |channels| Sketch::new(&[17, 19], &[WALL, WRAP], channels);
    let line = |channels| Sketch::new(&[45], &[WRAP], channels);
    let pool = |kind, size: &[usize], ceil| {
        let op = Op::Pool { kind, size: size.to_vec(), ceil };
        move |sketch: &mut Sketch, x: Value| sketch.op(op, &[x], x.channels)
    };
    let models = [
        layer("GroupNorm, one group", plane(70), |sketch, x| sketch.norm(x, 1)),
        layer("GroupNorm, 1D, off-centre", line(15), |sketch, x| {
            let shifted = sketch.channelwise(Op::Shift, x, 2.0);
            sketch.norm(shifted, 5)
        }),
        layer("mean pool, ragged", plane(11), pool(PoolKind::Mean, &[4, 3], true)),
        layer("mean pool, 3D", Sketch::new(&[5, 6, 7], &[WALL; 3], 3), pool(PoolKind::Mean, &[2, 3, 2], true)),
        layer("max pool", plane(3), pool(PoolKind::Max, &[2, 2], false)),
        layer("max pool, 1D, after a layer", line(2), |sketch, x| {
            let wide = sketch.conv(x, 70, 3);
            pool(PoolKind::Max, &[4], true)(sketch, wide)
        }),
        layer("concatenation", plane(3), |sketch, x| {
            let [a, b, c] = [16, 13, 50].map(|outputs| sketch.conv(x, outputs, 1));
            let nu = sketch.input(Source::Params, 1);
            sketch.concat(&[a, b, x, c, nu, a])
        }),
        layer("cell-wise ops", line(10), cellwise),
        // More items than a launch has blocks or threads, so that each loops.
        layer("long lists", Sketch::new(&[76_000], &[WRAP], 1), |sketch, x| sketch.conv(x, 2, 3)),
    ];
    models.into_iter().map(|model| Ok(Case { model: model?, samples: 3, for_every_variant: false })).collect()
}

/// Every cell-wise op, with operands on either side, a broadcast, and a chain too long for one kernel.
fn cellwise(sketch: &mut Sketch, x: Value) -> Value {
    let nu = sketch.input(Source::Params, 1);
    let log = sketch.unary(Unary::Log, nu);
    let small = sketch.channelwise(Op::Scale, log, 0.2);
    let offset = sketch.conv(small, x.channels, 1);
    let mut y = sketch.binary(Binary::Sub, offset, x);
    for function in [Unary::Gelu, Unary::Tanh, Unary::Exp, Unary::Sin] {
        let activated = sketch.unary(function, y);
        let square = sketch.binary(Binary::Mul, activated, activated);
        let shifted = sketch.channelwise(Op::Shift, square, -0.3);
        let difference = sketch.binary(Binary::Sub, shifted, x);
        let sum = sketch.binary(Binary::Add, y, difference);
        y = sketch.channelwise(Op::Scale, sum, 0.3);
    }
    y
}
