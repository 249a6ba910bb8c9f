//! Compiles a finer level: one graph that corrects the refined field in place, on the patches that take one more step.

use super::builder::{Bindings, Builder};
use super::fuse::{Fusion, Scope};
use super::program::{Depth, Phase, Role, Scatter, Tensor, Work};
use super::storage;
use crate::domain::{NO_MARGIN, PatchGrid, Shape, Sparse};
use crate::error::Result;
use crate::model::graph::{Binary, Graph, Node, Op, Source, push};

pub struct FinerLevel<'a> {
    pub graph: &'a [Node],
    pub grid: PatchGrid,
}

impl FinerLevel<'_> {
    pub fn correct(&self, builder: &mut Builder<'_>, inputs: &Bindings, scope: Scope, field: Tensor) -> Result<()> {
        let mut bindings = inputs.clone();
        bindings.retain(|&(source, _)| source != Source::U0);
        bindings.push((Source::U0, field));
        builder.phase = Phase::Step(scope.step);
        match scope.depth {
            Depth::OfSlot => self.on_slots(builder, &bindings, scope, field),
            Depth::OfPatch(_) => {
                let mut graph = self.graph.to_vec();
                let correction = push(&mut graph, "finer", Op::Mask, &[self.graph.len() - 1]);
                builder.run(&added_to_field(graph, correction), &bindings, scope, field)
            }
            Depth::Uniform(_) => {
                let Unmasked { graph, correction, .. } = self.unmasked();
                builder.run(&added_to_field(graph, correction), &bindings, scope, field)
            }
        }
    }

    fn on_slots(&self, builder: &mut Builder<'_>, bindings: &Bindings, scope: Scope, field: Tensor) -> Result<()> {
        let Unmasked { graph, correction: output, zero_at_rest } = self.unmasked();
        let storage = Sparse { grid: self.grid, margin: NO_MARGIN };
        let slot = Shape { extent: storage.extent(), ..field.shape };
        let correction = Tensor { sparse: Some(storage), ..builder.field(scope.slots, slot, Role::Internal) };
        let shapes = builder.shapes(&graph, bindings)?;
        let weights = &builder.model.weights;
        let outputs = std::iter::once(output);
        let placements = storage::place(&graph, &shapes, weights, self.grid, outputs, NO_MARGIN, &zero_at_rest);
        let stores = vec![(output, correction)];
        let fusion = Fusion { graph: &graph, bindings, known: Vec::new(), stores, zero_at_rest, placements };
        builder.fuse(&fusion, Scope { ring: true, ..scope })?;
        builder.push("scatter", Work::Scatter(Scatter { step: scope.step, correction, target: field }));
        Ok(())
    }

    fn unmasked(&self) -> Unmasked {
        let mut graph = Graph::new();
        let mut zero_at_rest = Vec::new();
        let mut values: Vec<usize> = Vec::new();
        for Node { name, op, inputs } in self.graph {
            let operands = Vec::from_iter(inputs.iter().map(|&input| values[input]));
            if matches!(op, Op::Conv(_)) && self.graph[inputs[0]].op == Op::Mask {
                zero_at_rest.push(graph.len());
            }
            values.push(if *op == Op::Mask { operands[0] } else { push(&mut graph, name, op.clone(), &operands) });
        }
        Unmasked { graph, correction: values[self.graph.len() - 1], zero_at_rest }
    }
}

/// The graph for kernels that compute no resting cell, and so need no masks.
struct Unmasked {
    graph: Graph,
    correction: usize,
    /// The convolutions that read a masked value.
    zero_at_rest: Vec<usize>,
}

fn added_to_field(mut graph: Graph, correction: usize) -> Graph {
    let field = push(&mut graph, "finer", Op::Input(Source::U0), &[]);
    push(&mut graph, "finer", Op::Binary(Binary::Add), &[correction, field]);
    graph
}
