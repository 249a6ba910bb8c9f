//! Networks of a few channels: on long lines, whose values a CPU keeps planar, and on grids that a GPU cuts into whole
//! bricks.

use super::Case;
use super::graph_builder::{GraphBuilder, Value};
use super::layers::layer;
use crate::error::Result;
use crate::model::graph::{Binary, Op, PoolKind, Unary};

pub(super) fn cases() -> Result<Vec<Case>> {
    let models = [
        layer("narrow, stride 2", GraphBuilder::new(&[70, 74], &[true, false], 3), |builder, x| {
            coarse_network(builder, x, 13, 2)
        }),
        layer("narrow, stride 4, 3D", GraphBuilder::new(&[4, 8, 132], &[false, true, true], 2), |builder, x| {
            coarse_network(builder, x, 5, 4)
        }),
        layer("narrow, stride 3, a long line", GraphBuilder::new(&[6600], &[true], 1), |builder, x| {
            coarse_network(builder, x, 8, 3)
        }),
        layer("narrow, round a wide level", GraphBuilder::new(&[6, 38], &[true, true], 2), |builder, x| {
            let fine = builder.conv(x, 11, 3);
            let coarse = builder.general_conv(fine, 19, [2, 2, 0], false);
            let restored = builder.general_conv(coarse, 11, [2, 2, 0], true);
            let sum = builder.binary(Binary::Sub, fine, restored);
            builder.unary(Unary::Gelu, sum)
        }),
        layer("narrow, joined and pooled", GraphBuilder::new(&[19, 530], &[false, true], 2), |builder, x| {
            let dilated = builder.grouped_conv(x, 3, [3, 1, 2], [1, 2], false);
            let both = builder.concat(&[dilated, x]);
            let pooled = builder.op(Op::Pool { kind: PoolKind::Mean, size: vec![2, 7], ceil: true }, &[both], 5);
            builder.unary(Unary::Tanh, pooled)
        }),
        layer("whole bricks, 2D", GraphBuilder::new(&[16, 32], &[false, true], 3), |builder, x| {
            coarse_network(builder, x, 61, 2)
        }),
        layer("whole bricks, 3D", GraphBuilder::new(&[8, 16, 16], &[true, false, true], 5), |builder, x| {
            coarse_network(builder, x, 11, 2)
        }),
    ];
    models.into_iter().map(|model| Ok(Case { model: model?, samples: 2, for_every_variant: false })).collect()
}

/// A strided layer, a residual block of this `width`, and a transposed layer whose result is added to the field.
fn coarse_network(builder: &mut GraphBuilder, x: Value, width: usize, level: usize) -> Value {
    let sizes = [level + 2, level, 1];
    let lifted = builder.general_conv(x, width, sizes, false);
    let activated = builder.unary(Unary::Gelu, lifted);
    let hidden = builder.conv(activated, width, 3);
    let features = builder.binary(Binary::Add, lifted, hidden);
    let increment = builder.general_conv(features, x.channels, sizes, true);
    builder.binary(Binary::Add, increment, x)
}
