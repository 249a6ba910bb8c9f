//! Finds the convolutions that can take over the concatenation, the GroupNorm and the activation before them.

use crate::compile::program::{GroupNorm, MAX_JOINED_INPUTS};
use crate::domain::{ONE_CELL, Shape, cells};
use crate::model::Weights;
use crate::model::graph::{Node, Op, Unary};
use crate::model::shape::ConvGeometry;

/// With these limits, all that one output reads fits in a GPU's shared memory.
const MAX_CHANNELS: usize = 64;
const MAX_SPAN: usize = 27;
/// Each block repeats the last sums of a norm's statistics, which on a larger field costs more than a launch.
const MAX_NORMALISED_CELLS: usize = 1024;

/// A [`JoinedInput`](crate::compile::program::JoinedInput) whose parts are still nodes.
pub struct Join {
    pub parts: Vec<usize>,
    pub norm: Option<GroupNorm>,
    pub activation: Option<Unary>,
}

/// What the node `index` can take over, if it is such a convolution. Parts have a multiple of `vector` channels.
pub fn join_of(graph: &[Node], shapes: &[Shape], weights: &Weights, vector: usize, index: usize) -> Option<Join> {
    let Op::Conv(conv) = &graph[index].op else { return None };
    let geometry = ConvGeometry::of(conv, weights);
    let input = graph[index].inputs[0];
    let extent = shapes[input].extent;
    let is_plain = !geometry.transposed && geometry.groups == 1 && geometry.stride == ONE_CELL;
    if !is_plain || geometry.inputs > MAX_CHANNELS || cells(geometry.span()) > MAX_SPAN || extent == ONE_CELL {
        return None;
    }

    let (activation, activated) = match graph[input].op {
        Op::Unary(function) => (Some(function), graph[input].inputs[0]),
        _ => (None, input),
    };
    let norm = GroupNorm::of(&graph[activated].op, weights, shapes[activated])
        .filter(|_| cells(extent) <= MAX_NORMALISED_CELLS);
    let source = if norm.is_some() { graph[activated].inputs[0] } else { input };

    let is_whole = |&part: &usize| shapes[part].extent == extent && shapes[part].channels.is_multiple_of(vector);
    let Node { op, inputs, .. } = &graph[source];
    let concatenates = *op == Op::Concat && inputs.len() == MAX_JOINED_INPUTS && inputs.iter().all(is_whole);
    let parts = if concatenates { inputs.clone() } else { vec![source] };
    let activation = activation.filter(|_| norm.is_some());
    (concatenates || norm.is_some() && is_whole(&source)).then_some(Join { parts, norm, activation })
}
