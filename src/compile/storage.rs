//! Decides which values of an encoder or a stage's network are computed only on slots, and how far round their patches.

use crate::domain::{AXES, Extent, NO_MARGIN, ONE_CELL, PatchGrid, Shape, Sparse, lift};
use crate::model::graph::{Node, Op};
use crate::model::{Weights, reach};

/// Where a node's value lives in a coupled refinement.
#[derive(Clone, Copy)]
pub struct Placement {
    /// How slots hold it, if its level has patches.
    pub storage: Option<Sparse>,
    /// It is computed on the whole field, and is copied into slots only for a reader that needs it there.
    pub dense: bool,
    /// How far past the patches it is needed on slots.
    pub reach: Extent,
}

/// Where the cells round the active patches are kept.
#[derive(Clone, Copy, PartialEq)]
pub enum Surround {
    /// In each slot's margin, which for the outputs is this wide.
    Margins(Extent),
    /// In slots of their own.
    Rings,
}

impl Placement {
    pub fn sparse(storage: Sparse) -> Self {
        Self { storage: Some(storage), dense: false, reach: storage.margin }
    }
}

/// Places each node. An op that slots cannot hold stays dense, and so does all that it depends on.
pub fn place(
    graph: &[Node],
    shapes: &[Shape],
    weights: &Weights,
    grid: PatchGrid,
    outputs: &[usize],
    surround: Surround,
) -> Vec<Placement> {
    let has_patches = |node: usize| grid.at_level(shapes[node].extent).is_some();
    let has_rings = surround == Surround::Rings;
    let suits_slots = |index: usize| {
        let Node { op, inputs, .. } = &graph[index];
        let coarsens = |factors: &[usize], [fine, coarse]: [usize; 2]| {
            AXES.map(|axis| shapes[coarse].extent[axis] * lift(factors, 1)[axis]) == shapes[fine].extent
        };
        let keeps_patches = match op {
            Op::Input(_) => false,
            Op::Conv(conv) if conv.transposed => has_rings && coarsens(&conv.stride, [index, inputs[0]]),
            Op::Conv(conv) => coarsens(&conv.stride, [inputs[0], index]),
            Op::Pool { size, .. } => has_rings && coarsens(size, [inputs[0], index]),
            Op::Pad { .. } => has_rings && coarsens(&[], [inputs[0], index]),
            Op::Resize { .. } => has_rings && has_patches(inputs[0]),
            op => reach::radius(op, weights).is_some(),
        };
        let reads_slots = inputs.iter().all(|&input| shapes[input].extent == ONE_CELL || has_patches(input));
        keeps_patches && reads_slots && has_patches(index) && shapes[index].extent != ONE_CELL
    };
    let mut dense = Vec::from_iter((0..graph.len()).map(|index| !suits_slots(index)));
    for (index, node) in graph.iter().enumerate().rev() {
        if dense[index] && node.op != Op::Zeros {
            node.inputs.iter().for_each(|&input| dense[input] = true);
        }
    }
    let wanted = if let Surround::Margins(margin) = surround { margin } else { NO_MARGIN };
    let reaches = reach::of_nodes(graph, weights, (outputs, wanted), |node| !dense[node]);
    let placement = |node: usize| {
        let margin = if has_rings { NO_MARGIN } else { reaches[node] };
        let storage = grid.at_level(shapes[node].extent).map(|grid| Sparse { grid, margin });
        Placement { storage, dense: dense[node], reach: reaches[node] }
    };
    (0..graph.len()).map(placement).collect()
}
