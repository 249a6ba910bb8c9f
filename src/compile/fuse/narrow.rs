//! Finds the values that a CPU keeps planar.
//!
//! A few channels do not fill its vectors, and the work for each cell outweighs their products. In planar storage a
//! vector is instead a stretch of one channel's line.

use crate::compile::builder::Builder;
use crate::compile::chains::in_rows::{suits_geometry, suits_lines};
use crate::compile::program::MAX_PLANAR_INPUTS;
use crate::domain::{ONE_CELL, Shape};
use crate::model::graph::{Node, Op, PoolKind};
use crate::model::shape::ConvGeometry;

/// Shorter lines do not fill the vectors either.
const MIN_LINE_CELLS: usize = 32;

impl Builder<'_> {
    /// For each node of a dense graph, whether it is stored planar. None is unless the graph has a layer between two
    /// such values, and only ops that are fast on them.
    pub fn narrow_values(&self, graph: &[Node], shapes: &[Shape]) -> Vec<bool> {
        let is_narrow = |node: usize| {
            shapes[node].channels <= MAX_PLANAR_INPUTS && suits_lines(shapes[node].extent, MIN_LINE_CELLS)
        };
        let keeps_layout = |index: usize| graph[index].inputs.iter().all(|&input| is_narrow(input) == is_narrow(index));
        let is_fast = |index: usize| match &graph[index].op {
            Op::Input(_) | Op::CheckGrid(_) | Op::Select(_) => true,
            Op::Conv(conv) => suits_geometry(ConvGeometry::of(conv, &self.model.weights)),
            Op::Unary(_) | Op::Binary(_) | Op::Scale(_) | Op::Shift(_) | Op::Concat => keeps_layout(index),
            Op::AtLeast(_) | Op::AtMost(_) => keeps_layout(index),
            Op::Pool { kind, .. } => *kind == PoolKind::Mean && shapes[index].extent != ONE_CELL,
            _ => false,
        };
        let gains = |index: usize| matches!(graph[index].op, Op::Conv(_)) && is_narrow(index) && keeps_layout(index);
        let nodes = 0..graph.len();
        let suits = self.target.keeps_narrow_planar && nodes.clone().all(is_fast) && nodes.clone().any(gains);
        nodes.map(|node| suits && is_narrow(node)).collect()
    }
}
