//! How far the values of a local graph reach into each other.
//!
//! A reach counts the cells past each side of a box, at a value's own level. If a node is wanted on a box and within
//! some reach of it, this says within what reach of the same box its inputs are needed. The rings of a stage, the
//! margins of a recurrent refiner's slots and the ghost cells of a field all follow from that.

use super::graph::{self, Node, Op, ResizeMode, Source};
use super::manifest::Manifest;
use super::shape::{self, ConvGeometry};
use super::{Model, Weights, padding};
use crate::domain::{AXES, Extent, NO_MARGIN, ONE_CELL, Shape, extent_of, lift};
use crate::error::{Result, ensure, fail};

/// The reach that an op needs of its inputs to fill its own `reach`. There is none if it sees the whole field.
pub fn of_inputs(op: &Op, weights: &Weights, reach: Extent) -> Option<Extent> {
    Some(match op {
        Op::Conv(conv) => {
            let geometry = ConvGeometry::of(conv, weights);
            AXES.map(|axis| {
                // The smallest box that both levels share.
                let stride = geometry.stride[axis] as isize;
                let [outputs, inputs] = if geometry.transposed { [stride, 1] } else { [1, stride] };
                let read = geometry.inputs_of(axis, -(reach[axis] as isize)..outputs + reach[axis] as isize);
                (-read.start).max(read.end - inputs).max(0) as usize
            })
        }
        Op::Pool { size, .. } => AXES.map(|axis| reach[axis].saturating_mul(lift(size, 1)[axis])),
        Op::Pad { before, after, .. } => {
            let [before, after] = [before, after].map(|amounts| lift(amounts, 0));
            AXES.map(|axis| reach[axis] + before[axis].unsigned_abs().max(after[axis].unsigned_abs()))
        }
        Op::Resize { from, to, mode } => AXES.map(|axis| {
            let [from, to] = [from, to].map(|cells| lift(cells, 1)[axis]);
            let neighbours = match mode {
                _ if from == to => 0,
                ResizeMode::Nearest | ResizeMode::NearestExact => 0,
                ResizeMode::Linear => usize::from(from < to),
                ResizeMode::LinearCorners => from.div_ceil(to) + 1,
            };
            reach[axis].saturating_mul(from).div_ceil(to) + neighbours
        }),
        Op::GroupNorm { .. } | Op::Spectral(_) | Op::Attention(_) | Op::AxisMatrix { .. } => return None,
        Op::ToTokens { .. } | Op::FromTokens { .. } | Op::Reshape(_) => return None,
        Op::Input(_) | Op::Constant(_) | Op::Zeros | Op::Mask | Op::CheckGrid(_) | Op::Concat | Op::Select(_) => reach,
        Op::PerDepthDecoder { .. } | Op::LayerNorm { .. } | Op::RmsNorm { .. } | Op::Unary(_) | Op::Binary(_) => reach,
        Op::Softmax { .. } | Op::Scale(_) | Op::Shift(_) | Op::AtLeast(_) | Op::AtMost(_) => reach,
        Op::CellShift(_) | Op::Ramp { .. } | Op::StepBias(_) | Op::Noise { .. } => reach,
    })
}

/// How far an op reads round each cell, unless it sees the whole field or may change the grid.
pub fn radius(op: &Op, weights: &Weights) -> Option<Extent> {
    let keeps_grid = match op {
        Op::Conv(conv) => ConvGeometry::of(conv, weights).keeps_grid(),
        op => !matches!(op, Op::Pool { .. } | Op::Pad { .. } | Op::Resize { .. } | Op::Constant(_)),
    };
    of_inputs(op, weights, NO_MARGIN).filter(|_| keeps_grid)
}

/// The reach of every node, given that each of the `outputs` is wanted within `wanted`. Only the nodes for which
/// `passes` holds ask anything of their inputs. A mask asks nothing either, since it is zero off its own patches.
pub fn of_nodes(
    graph: &[Node],
    weights: &Weights,
    (outputs, wanted): (&[usize], Extent),
    passes: impl Fn(usize) -> bool,
) -> Vec<Extent> {
    let mut reaches = vec![NO_MARGIN; graph.len()];
    outputs.iter().for_each(|&output| reaches[output] = wanted);
    for (index, Node { op, inputs, .. }) in graph.iter().enumerate().rev() {
        if !passes(index) || matches!(op, Op::Mask | Op::Zeros) {
            continue;
        }
        if let Op::Conv(conv) = op
            && conv.transposed
        {
            // Its phases are computed together.
            reaches[index] = AXES.map(|axis| reaches[index][axis].next_multiple_of(lift(&conv.stride, 1)[axis]));
        }
        let Some(needed) = of_inputs(op, weights, reaches[index]) else { continue };
        for &input in inputs {
            reaches[input] = widest([reaches[input], needed]);
        }
    }
    reaches
}

/// The reach of one of a graph's inputs, given that of each node.
pub fn of_source(graph: &[Node], reaches: &[Extent], source: Source) -> Extent {
    widest(graph.iter().zip(reaches).filter(|(node, _)| node.op == Op::Input(source)).map(|(_, &reach)| reach))
}

pub fn widest(reaches: impl IntoIterator<Item = Extent>) -> Extent {
    reaches.into_iter().fold(NO_MARGIN, |widest, reach| AXES.map(|axis| widest[axis].max(reach[axis])))
}

/// Refuses a graph that has an op which sees the whole field, by that op's name.
pub fn check_local(graph: &[Node], weights: &Weights, shapes: &[Shape]) -> Result<()> {
    for (Node { name, op, inputs }, shape) in graph.iter().zip(shapes) {
        let pools_all = shape.extent == ONE_CELL && inputs.iter().any(|&input| shapes[input].extent != ONE_CELL);
        if pools_all || of_inputs(op, weights, NO_MARGIN).is_none() {
            fail!(Model, "{name}: `{}` sees the whole field, so it cannot run on a part of it", op.name());
        }
    }
    Ok(())
}

impl Model {
    /// The cells that the base reads past each side of a part of the field, on each axis.
    pub(crate) fn reach(&self) -> Result<Vec<usize>> {
        let Manifest { grid, features, base, .. } = &*self.manifest;
        ensure!(!base.is_empty() && self.recurrence().is_none(), Model, "{} is not one network", self.name());
        let mut inputs = vec![
            (Source::A, Shape { channels: self.channels(), extent: extent_of(grid) }),
            (Source::Params, Shape { channels: self.manifest.parameters.len(), extent: ONE_CELL }),
        ];
        let mut graphs = Vec::new();
        for graph in features.iter().chain([base]) {
            let graph = graph::pruned(&padding::folded(graph));
            let shapes = shape::infer(&graph, &self.weights, grid, &inputs)?;
            check_local(&graph, &self.weights, &shapes)?;
            inputs.push((Source::Features, shapes[graph.len() - 1]));
            graphs.push(graph);
        }
        let mut of_field = NO_MARGIN;
        let mut wanted = NO_MARGIN;
        for graph in graphs.iter().rev() {
            let reaches = of_nodes(graph, &self.weights, (&[graph.len() - 1], wanted), |_| true);
            of_field = widest([of_field, of_source(graph, &reaches, Source::A)]);
            wanted = of_source(graph, &reaches, Source::Features);
        }
        Ok(of_field[3 - grid.len()..].to_vec())
    }
}
