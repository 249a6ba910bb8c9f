//! Decides which values of an encoder or a finer level are computed only on slots, and how wide their margins are.

use crate::domain::{AXES, Extent, NO_MARGIN, ONE_CELL, PatchGrid, Shape, Sparse};
use crate::model::Weights;
use crate::model::graph::{Node, Op};
use crate::model::shape::{self, ConvGeometry};

/// Where a node's value lives in a coupled refinement.
#[derive(Clone, Copy)]
pub struct Placement {
    /// How slots hold it, if its level has patches.
    pub storage: Option<Sparse>,
    /// It is computed on the whole field, and is copied into slots only for a reader that needs it there.
    pub dense: bool,
}

impl Placement {
    pub fn sparse(storage: Sparse) -> Self {
        Self { storage: Some(storage), dense: false }
    }
}

/// Places each node, given that the `outputs` are wanted with this `margin`. An op that reads the whole field stays
/// dense, and so does all that it depends on. A node that is `zero_at_rest` needs no margin of its source.
pub fn place(
    graph: &[Node],
    shapes: &[Shape],
    weights: &Weights,
    grid: PatchGrid,
    outputs: impl Iterator<Item = usize>,
    margin: Extent,
    zero_at_rest: &[usize],
) -> Vec<Placement> {
    let reach = |index: usize, margin| match zero_at_rest.contains(&index) {
        true => Some(margin),
        false => reach_of(&graph[index], weights, shapes, shapes[index].extent, margin),
    };
    let placement = |(index, shape): (usize, &Shape)| {
        let storage = grid.at_level(shape.extent).map(|grid| Sparse { grid, margin: NO_MARGIN });
        let reads_slots = graph[index]
            .inputs
            .iter()
            .all(|&input| shapes[input].extent == ONE_CELL || grid.at_level(shapes[input].extent).is_some());
        let local = storage.is_some() && reads_slots && reach(index, NO_MARGIN).is_some();
        Placement { storage, dense: !local || shape.extent == ONE_CELL }
    };
    let mut placements = Vec::from_iter(shapes.iter().enumerate().map(placement));
    outputs.for_each(|output| placements[output].widen(margin));
    for (index, node) in graph.iter().enumerate().rev().filter(|(_, node)| node.op != Op::Zeros) {
        let own = placements[index];
        for &input in &node.inputs {
            match own.storage.filter(|_| !own.dense).and_then(|storage| reach(index, storage.margin)) {
                Some(margin) => placements[input].widen(margin),
                None => placements[input].dense = true,
            }
        }
    }
    placements
}

impl Placement {
    fn widen(&mut self, margin: Extent) {
        if let Some(storage) = &mut self.storage {
            storage.margin = AXES.map(|axis| storage.margin[axis].max(margin[axis]));
        }
    }
}

/// The margin of its inputs that a node reads to fill its own `margin`, if it can be computed patch by patch.
fn reach_of(node: &Node, weights: &Weights, shapes: &[Shape], extent: Extent, margin: Extent) -> Option<Extent> {
    let conv = match &node.op {
        Op::Input(_) => return None,
        Op::Conv(conv) => ConvGeometry::of(conv, weights),
        op => return shape::radius(op, weights).map(|radius| AXES.map(|axis| margin[axis] + radius[axis])),
    };
    let source = shapes[node.inputs[0]].extent;
    let keeps_patches = !conv.transposed && AXES.map(|axis| extent[axis] * conv.stride[axis]) == source;
    let along = |axis: usize| {
        let after = conv.span()[axis].saturating_sub(conv.stride[axis] + conv.padding[axis]);
        margin[axis] * conv.stride[axis] + conv.padding[axis].max(after)
    };
    keeps_patches.then(|| AXES.map(along))
}
