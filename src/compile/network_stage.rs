//! Compiles a stage that is one pass of a local network.
//!
//! On slots, each value is computed on the stage's seeds and within its own reach of them (see
//! [`crate::adapt::rings`]). So a patch gets just what the network gives on the whole field, and no cell is computed
//! twice.

use super::builder::{Bindings, Builder};
use super::fuse::{Fusion, Rings, Scope, place_channel_runs};
use super::program::{Role, Scatter, Tensor, Tiles, Work};
use super::storage::{self, Surround};
use crate::adapt::rings::rings_for;
use crate::domain::{NO_MARGIN, PatchGrid, Shape, Sparse};
use crate::error::Result;
use crate::model::graph::{Binary, Graph, Node, Op, Source, pruned, push};
use crate::model::{padding, reach};

pub struct NetworkStage {
    graph: Graph,
    grid: PatchGrid,
    field: Shape,
}

/// How many rings of patches round its seeds a stage needs.
pub struct Needs {
    /// The rings that it computes on.
    pub rings: usize,
    /// The rings in which it reads `u0`, unless it reads all of that.
    pub read_rings: Option<usize>,
}

impl NetworkStage {
    pub fn new(graph: &[Node], grid: PatchGrid, field: Shape) -> Self {
        Self { graph: pruned(&padding::folded(graph)), grid, field }
    }

    /// Computes the network on the whole field. Its masks apply only if the scope takes depths from the patches.
    pub fn dense(&self, builder: &mut Builder<'_>, inputs: &Bindings, scope: Scope, target: Tensor) -> Result<()> {
        if scope.masks() {
            return builder.run(&self.graph, inputs, scope, target);
        }
        let (graph, output) = self.unmasked();
        builder.run(&graph[..=output], inputs, scope, target)
    }

    /// Leaves `result` in `target` on the patches that take the scope's step, and `before` on the others.
    pub fn choose(builder: &mut Builder<'_>, [before, result, target]: [Tensor; 3], scope: Scope) -> Result<()> {
        let mut graph = Graph::new();
        let [old, new] = [Source::U0, Source::U].map(|source| push(&mut graph, "choose", Op::Input(source), &[]));
        let change = push(&mut graph, "choose", Op::Binary(Binary::Sub), &[new, old]);
        let masked = push(&mut graph, "choose", Op::Mask, &[change]);
        push(&mut graph, "choose", Op::Binary(Binary::Add), &[masked, old]);
        builder.run(&graph, &[(Source::U0, before), (Source::U, result)], scope, target)
    }

    /// Finds the needs by compiling the stage and taking its kernels back, since a layer that reads the fields itself
    /// needs no ring of their values.
    pub fn needs(&self, builder: &mut Builder<'_>, inputs: &Bindings, dense: Scope) -> Result<Needs> {
        const SEEDS: usize = usize::MAX / 2;
        let buffers = builder.buffers.len();
        let kernels = builder.kernels.len();
        let scope = Scope { slots: 1, step: SEEDS, rings: Some(Rings { seeds: SEEDS, trims: false }), ..dense };
        self.on_slots(builder, inputs, scope, &[])?;
        builder.buffers.truncate(buffers);

        let before = inputs.iter().find(|bound| bound.0 == Source::U0).map(|bound| bound.1.buffer);
        let mut rings = 0;
        let mut reads_all = false;
        for kernel in builder.kernels.drain(kernels..) {
            let Work::Fused(fused) = kernel.work else { continue };
            let mut tensors = fused.main_op.sources().iter().chain(fused.epilogue_tensors());
            match fused.tiles {
                Tiles::Patches { step, .. } => rings = rings.max(SEEDS - step),
                _ => reads_all |= tensors.any(|tensor| Some(tensor.buffer) == before),
            }
        }
        let reaches = reach::of_nodes(&self.graph, &builder.model.weights, (&[], NO_MARGIN), |_| true);
        let reached = rings_for(self.grid, reach::of_source(&self.graph, &reaches, Source::U0));
        // A device that computes whole patches reads from the far side of the outermost ring.
        let read_rings = if builder.target.trims_rings { reached } else { rings + reached };
        Ok(Needs { rings, read_rings: (!reads_all).then_some(read_rings) })
    }

    /// Computes the network on slots, and writes its result into each of the `targets` on the patches of that list.
    pub fn on_slots(
        &self,
        builder: &mut Builder<'_>,
        inputs: &Bindings,
        scope: Scope,
        targets: &[(usize, Tensor)],
    ) -> Result<()> {
        let shapes = builder.shapes(&self.graph, inputs)?;
        let (graph, last) = self.unmasked();
        let (output, onto) = split_off_field(&graph, &shapes, inputs, last);
        let weights = &builder.model.weights;
        let placements = storage::place(&self.graph, &shapes, weights, self.grid, &[output], Surround::Rings);
        let reads_mask = |&node: &usize| self.graph[node].inputs.iter().any(|&input| self.graph[input].op == Op::Mask);

        let storage = Sparse { grid: self.grid, margin: NO_MARGIN };
        let slot = Shape { extent: storage.extent(), ..self.field };
        let values = Tensor { sparse: Some(storage), ..builder.field(scope.slots, slot, Role::Internal) };
        let fusion = Fusion {
            graph: &graph,
            bindings: inputs,
            known: Vec::new(),
            stores: vec![(output, values)],
            zero_at_rest: (0..graph.len()).filter(reads_mask).collect(),
            placements,
        };
        builder.fuse(&fusion, scope)?;
        for &(step, target) in targets {
            builder.push("scatter", Work::Scatter(Scatter { step, values, onto, target }));
        }
        Ok(())
    }

    /// The graph for kernels that compute no resting cell, and its output. No node reads a mask any more.
    fn unmasked(&self) -> (Graph, usize) {
        let mut graph = self.graph.clone();
        let mut values: Vec<usize> = Vec::new();
        for (index, node) in graph.iter_mut().enumerate() {
            node.inputs.iter_mut().for_each(|input| *input = values[*input]);
            values.push(if node.op == Op::Mask { node.inputs[0] } else { index });
        }
        (graph, values[values.len() - 1])
    }
}

/// Most networks end by adding a change to one of the fields. The scatter can do that, so this returns the change and
/// the field, or else the `last` node alone.
fn split_off_field(graph: &[Node], shapes: &[Shape], inputs: &Bindings, last: usize) -> (usize, Option<Tensor>) {
    let fields = |node: &Node| {
        let is_field = |source: Source| source != Source::Features && node.op == Op::Input(source);
        Vec::from_iter(inputs.iter().filter(|bound| is_field(bound.0)).map(|bound| bound.1))
    };
    let mut places = Vec::from_iter(graph.iter().map(fields));
    place_channel_runs(graph, &mut places, &[]);
    match graph[last] {
        Node { op: Op::Binary(Binary::Add), ref inputs, .. } if shapes[inputs[0]] == shapes[inputs[1]] => {
            let [change, field] = if places[inputs[0]].is_empty() { [0, 1] } else { [1, 0] }.map(|side| inputs[side]);
            places[field].first().map_or((last, None), |&field| (change, Some(field)))
        }
        _ => (last, None),
    }
}
