//! Networks that run as chains, with walls, ragged grids and widths that need padding. They have each shape of a
//! GPU's in f16.

use super::Case;
use super::graph_builder::{GraphBuilder, Value};
use super::layers::layer;
use crate::compile::program::NetworkShape;
use crate::error::Result;
use crate::model::graph::{Binary, Op, PoolKind, Unary};

/// How the layers between a stem and a head are joined.
#[derive(Clone, Copy)]
enum Blocks {
    /// Each sum is taken before an activation.
    PreActivated(usize),
    /// Each block's input is an activation, as in the first ResNets.
    PostActivated(usize),
    /// So many layers, with no sums.
    Plain(usize),
}

struct Network {
    width: usize,
    /// The kernel, the stride and the padding.
    stem: [usize; 3],
    head: [usize; 3],
    blocks: Blocks,
    activation: Unary,
}

impl Network {
    fn features(&self, builder: &mut GraphBuilder, x: Value) -> Value {
        let shifted = builder.channelwise(Op::Shift, x, 0.5);
        let scaled = builder.channelwise(Op::Scale, shifted, 0.8);
        let mut sum = builder.general_conv(scaled, self.width, self.stem, false);
        let mut activated = builder.unary(self.activation, sum);
        let (Blocks::PreActivated(count) | Blocks::PostActivated(count) | Blocks::Plain(count)) = self.blocks;
        for _ in 0..count {
            let first = builder.conv(activated, self.width - 1, 3);
            let inner = builder.unary(self.activation, first);
            let skip = match self.blocks {
                Blocks::PreActivated(_) => sum,
                Blocks::PostActivated(_) => activated,
                Blocks::Plain(_) => {
                    activated = inner;
                    continue;
                }
            };
            let second = builder.conv(inner, self.width, 3);
            sum = builder.binary(Binary::Add, skip, second);
            activated = builder.unary(self.activation, sum);
        }
        activated
    }

    fn head(&self, builder: &mut GraphBuilder, features: Value, outputs: usize) -> Value {
        let head = builder.general_conv(features, outputs, self.head, self.head[1] > 1);
        builder.channelwise(Op::Scale, head, 2.0)
    }

    fn step(&self, builder: &mut GraphBuilder, x: Value) -> Value {
        let features = self.features(builder, x);
        let increment = self.head(builder, features, x.channels);
        builder.binary(Binary::Add, x, increment)
    }
}

/// The layers that reach furthest at a stride.
fn widest(stride: usize) -> [usize; 3] {
    if stride == 1 { [3, 1, 1] } else { [2 * stride, stride, stride / 2] }
}

pub(super) fn cases() -> Result<Vec<Case>> {
    let mut models = Vec::new();
    for (index, NetworkShape { width, stride, .. }) in NetworkShape::all().enumerate() {
        let periodic = [index % 2 == 0, index % 3 == 0];
        let network = Network {
            width: width - index % 4,
            stem: widest(stride),
            head: widest(stride),
            blocks: Blocks::PreActivated(1),
            activation: Unary::Gelu,
        };
        let builder = GraphBuilder::new(&[5 * stride, 59 * stride], &periodic, 4 - index % 2);
        models.push(layer(&format!("chain, width {width}, stride {stride}"), builder, |builder, x| {
            network.step(builder, x)
        }));
    }

    // The name, the grid and its boundaries, the width, the stem and the head, the blocks, and the activation.
    let others = [
        ("two blocks", [46, 62], [false, false], 12, [[3, 2, 1], [2, 2, 0]], Blocks::PreActivated(2), Unary::GeluTanh),
        ("ResNet", [37, 3], [true, true], 8, [[3, 1, 1], [1, 1, 0]], Blocks::PostActivated(2), Unary::LeakyRelu(0.0)),
        ("no sums", [9, 31], [false, true], 17, [[1, 1, 0], [3, 1, 1]], Blocks::Plain(1), Unary::Silu),
        ("odd stem", [44, 36], [true, false], 5, [[5, 4, 2], [4, 4, 0]], Blocks::Plain(2), Unary::Gelu),
        ("long lines", [5, 259], [false, false], 18, [[3, 1, 1], [3, 1, 1]], Blocks::PreActivated(1), Unary::Gelu),
    ];
    for (name, grid, periodic, width, [stem, head], blocks, activation) in others {
        let network = Network { width, stem, head, blocks, activation };
        models.push(layer(&format!("chain, {name}"), GraphBuilder::new(&grid, &periodic, 2), |builder, x| {
            let features = network.features(builder, x);
            network.head(builder, features, 1)
        }));
    }

    let network =
        Network { width: 19, stem: widest(2), head: widest(2), blocks: Blocks::Plain(2), activation: Unary::Gelu };
    models.push(layer(
        "chain, with features for a pooled head",
        GraphBuilder::new(&[12, 60], &[true, false], 4),
        |builder, x| {
            let features = network.features(builder, x);
            let field = network.head(builder, features, 4);
            let errors = pooled_head(builder, features, [13, 4], &[2, 5]);
            let means = builder.op(Op::Pool { kind: PoolKind::Mean, size: vec![4, 10], ceil: true }, &[field], 4);
            builder.binary(Binary::Add, errors, means)
        },
    ));
    models.push(layer("pooled head, 3D", GraphBuilder::new(&[4, 8, 12], &[false; 3], 2), |builder, x| {
        let features = builder.conv(x, 5, 1);
        pooled_head(builder, features, [7, 1], &[2, 4, 2])
    }));
    models.into_iter().map(|model| Ok(Case { model: model?, samples: 2, for_every_variant: false })).collect()
}

fn pooled_head(builder: &mut GraphBuilder, features: Value, [width, outputs]: [usize; 2], patch: &[usize]) -> Value {
    let hidden = builder.conv(features, width, 1);
    let activated = builder.unary(Unary::Gelu, hidden);
    let logarithms = builder.conv(activated, outputs, 1);
    let squares = builder.unary(Unary::Exp, logarithms);
    let means = builder.op(Op::Pool { kind: PoolKind::Mean, size: patch.to_vec(), ceil: true }, &[squares], outputs);
    builder.unary(Unary::Sqrt, means)
}
