//! Compiles a recurrent refiner: a prologue that encodes, the steps, and the decoder.
//!
//! Each state (see [`crate::model::coupling`]) lives in one tensor for the whole refinement. The prologue writes
//! its value for a zero latent. A step rewrites it before each convolution that reads it, and once more from the
//! step's result, so the next step and any resting neighbour find it up to date.

use super::builder::{Bindings, Builder};
use super::fuse::{Fusion, Scope};
use super::program::{Depth, Phase, Role, Scatter, Tensor, Work};
use super::storage::{self, Placement, Surround};
use crate::domain::{Extent, NO_MARGIN, PatchGrid, Shape, Sparse};
use crate::error::Result;
use crate::model::Weights;
use crate::model::coupling::{AtRest, Coupling, ENCODING, LATENT};
use crate::model::graph::{Binary, Graph, Node, Op, Source, push};
use crate::model::reach;

pub struct LatentRefiner<'a> {
    pub encode: &'a [Node],
    pub step: &'a [Node],
    pub decode: &'a [Node],
    pub grid: PatchGrid,
}

/// The tensors that outlive a step.
struct Carried {
    /// Absent where the step cannot run coupled. It then carries only the latent and the encoding.
    coupling: Option<Coupling>,
    latent: Tensor,
    encoding: Tensor,
    /// The functions that convolutions read across a border, and the tensor of each.
    states: Vec<(usize, Tensor)>,
}

impl LatentRefiner<'_> {
    /// Emits the prologue and a step for each of `scopes`, and returns the final latent.
    pub fn iterate(&self, builder: &mut Builder<'_>, inputs: &Bindings, scopes: &[Scope]) -> Result<Tensor> {
        let carried = self.carried(builder, inputs, scopes[0])?;
        builder.phase = Phase::Encode;
        self.prologue(builder, inputs, &carried, scopes[0])?;
        for &scope in scopes {
            builder.begin_step(scope.step);
            self.advance(builder, &carried, scope, scope.step + 1 == scopes.len())?;
        }
        Ok(carried.latent)
    }

    /// Decodes a dense `latent` into `target`: the correction, plus `base` where that is given.
    pub fn decode_dense(
        &self,
        builder: &mut Builder<'_>,
        latent: Tensor,
        base: Option<Tensor>,
        scope: Scope,
        target: Tensor,
    ) -> Result<()> {
        let mut graph = self.decode.to_vec();
        let mut bindings = vec![(Source::Z, latent)];
        let mut correction = graph.len() - 1;
        if matches!((scope.depth, &graph[correction].op), (Depth::OfPatch(_), Op::Conv(_))) {
            correction = push(&mut graph, "decode", Op::Mask, &[correction]);
        }
        if let Some(base) = base {
            let input = push(&mut graph, "decode", Op::Input(Source::U0), &[]);
            push(&mut graph, "decode", Op::Binary(Binary::Add), &[correction, input]);
            bindings.push((Source::U0, base));
        }
        builder.phase = Phase::Decode;
        builder.run(&graph, &bindings, scope, target)
    }

    /// Decodes a sparse `latent` on its slots, and leaves `base` plus that correction in `target`, which may be `base`.
    pub fn decode_sparse(
        &self,
        builder: &mut Builder<'_>,
        latent: Tensor,
        base: Tensor,
        scope: Scope,
        target: Tensor,
    ) -> Result<()> {
        let own = latent.sparse.expect("the latent is sparse");
        let last = self.decode.len() - 1;
        let upsamples = matches!(self.decode[last].op, Op::Conv(_));
        let storage = if upsamples { Sparse { grid: self.grid, margin: NO_MARGIN } } else { own };
        let slot = Shape { extent: storage.extent(), ..base.shape };
        let correction = Tensor { sparse: Some(storage), ..builder.field(scope.slots, slot, Role::Internal) };
        let mut placements = vec![Placement::sparse(own); last];
        placements.push(Placement::sparse(storage));
        let fusion = Fusion {
            graph: self.decode,
            bindings: &[(Source::Z, latent)],
            known: Vec::new(),
            stores: vec![(last, correction)],
            zero_at_rest: vec![last],
            placements,
        };
        builder.phase = Phase::Decode;
        builder.fuse(&fusion, scope)?;
        if base != target {
            builder.copy(base, target, scope.capacity);
        }
        builder.push("scatter", Work::Scatter(Scatter { step: 0, values: correction, onto: Some(target), target }));
        Ok(())
    }

    fn carried(&self, builder: &mut Builder<'_>, inputs: &Bindings, scope: Scope) -> Result<Carried> {
        let shape = builder.shapes(self.encode, inputs)?[self.encode.len() - 1];
        let coupling = Coupling::of(self.step, &builder.model.weights).ok();
        let sparse = coupling.as_ref().filter(|_| scope.slots > 0).map(|coupling| Sparse {
            grid: self.grid.at_level(shape.extent).expect("the latent's level is validated"),
            margin: self.ring_width(coupling, &builder.model.weights),
        });
        let [latent, encoding] = [(); 2].map(|()| builder.activation(scope, shape, sparse));
        let mut states: Vec<(usize, Tensor)> = Vec::new();
        if let Some(coupling) = &coupling {
            let shapes = builder.shapes(&coupling.functions, &[(Source::Z, latent), (Source::C, encoding)])?;
            for &node in &coupling.bordered {
                let AtRest::State(function) = coupling.at_rest[node] else { continue };
                if states.iter().all(|state| state.0 != function) {
                    let tensor = match function {
                        LATENT => latent,
                        ENCODING => encoding,
                        _ => builder.activation(scope, shapes[function], sparse),
                    };
                    states.push((function, tensor));
                }
            }
        }
        Ok(Carried { coupling, latent, encoding, states })
    }

    /// How far a step reads into a resting neighbour's state. A step that reads only masked values needs no ring.
    fn ring_width(&self, coupling: &Coupling, weights: &Weights) -> Extent {
        let reads_state = |node: &&Node| node.inputs.iter().any(|&input| coupling.at_rest[input] != AtRest::Zero);
        reach::widest(self.step.iter().filter(reads_state).filter_map(|node| reach::radius(&node.op, weights)))
    }

    fn prologue(&self, builder: &mut Builder<'_>, inputs: &Bindings, carried: &Carried, scope: Scope) -> Result<()> {
        let mut graph = self.encode.to_vec();
        let encoding = graph.len() - 1;
        let mut stores = vec![(encoding, carried.encoding)];
        if let Some(coupling) = &carried.coupling {
            let zeros = push(&mut graph, "encode", Op::Zeros, &[encoding]);
            let values = splice(&mut graph, &coupling.functions, [zeros, encoding], false);
            let others = carried.states.iter().filter(|state| state.0 != ENCODING);
            stores.extend(others.map(|&(function, tensor)| (values[function], tensor)));
        }
        let mut placements = Vec::new();
        if let Some(Sparse { margin, .. }) = carried.latent.sparse {
            let shapes = builder.shapes(&graph, inputs)?;
            let outputs = Vec::from_iter(stores.iter().map(|&(node, _)| node));
            placements =
                storage::place(&graph, &shapes, &builder.model.weights, self.grid, &outputs, Surround::Margins(margin));
        }
        let fusion = Fusion { graph: &graph, bindings: inputs, stores, placements, ..Fusion::default() };
        builder.fuse(&fusion, Scope { ring: true, ..scope })
    }

    fn advance(&self, builder: &mut Builder<'_>, carried: &Carried, scope: Scope, last: bool) -> Result<()> {
        let mut graph = Graph::new();
        let encoding = push(&mut graph, "step", Op::Input(Source::C), &[]);
        let latent = match scope.step {
            0 => push(&mut graph, "step", Op::Zeros, &[encoding]),
            _ => push(&mut graph, "step", Op::Input(Source::Z), &[]),
        };
        let masked = scope.masks();
        let values = splice(&mut graph, self.step, [latent, encoding], masked);
        let result = values[self.step.len() - 1];
        let bindings = [(Source::Z, carried.latent), (Source::C, carried.encoding)];
        let mut fusion = Fusion { bindings: &bindings, stores: vec![(result, carried.latent)], ..Fusion::default() };

        if let Some(coupling) = &carried.coupling {
            // A node that no mask has touched is a function of the step's inputs, which its state already holds.
            let mut untouched: Vec<bool> = Vec::new();
            for (index, node) in self.step.iter().enumerate() {
                untouched.push(node.op != Op::Mask && node.inputs.iter().all(|&input| untouched[input]));
                let state = carried.states.iter().find(|state| coupling.at_rest[index] == AtRest::State(state.0));
                match state {
                    Some(&(_, tensor)) if untouched[index] => fusion.known.push((values[index], tensor)),
                    Some(&(_, tensor)) if coupling.bordered.contains(&index) => {
                        fusion.stores.push((values[index], tensor))
                    }
                    _ => {}
                }
                if matches!(node.op, Op::Conv(_)) && coupling.at_rest[node.inputs[0]] == AtRest::Zero {
                    fusion.zero_at_rest.push(values[index]);
                }
            }
            if !last {
                let next = splice(&mut graph, &coupling.functions, [result, encoding], false);
                let changing = carried.states.iter().filter(|state| ![LATENT, ENCODING].contains(&state.0));
                fusion.stores.extend(changing.map(|&(function, tensor)| (next[function], tensor)));
            }
        }
        fusion.placements =
            carried.latent.sparse.map_or(Vec::new(), |storage| vec![Placement::sparse(storage); graph.len()]);
        builder.fuse(&Fusion { graph: &graph, ..fusion }, scope)
    }
}

/// Appends `part` to `graph` with its inputs z and c replaced, and returns where each of its nodes went.
/// Additions of the zero latent are dropped. So are masks, unless the kernels also compute resting cells.
fn splice(graph: &mut Graph, part: &[Node], [latent, encoding]: [usize; 2], masked: bool) -> Vec<usize> {
    let mut values: Vec<usize> = Vec::with_capacity(part.len());
    for node in part {
        let inputs: Vec<usize> = node.inputs.iter().map(|&input| values[input]).collect();
        values.push(match (&node.op, inputs.as_slice()) {
            (Op::Input(Source::Z), _) => latent,
            (Op::Input(_), _) => encoding,
            (Op::Mask, &[input]) if !masked => input,
            (Op::Binary(Binary::Add), &[zero, other] | &[other, zero]) if graph[zero].op == Op::Zeros => other,
            _ => push(graph, &node.name, node.op.clone(), &inputs),
        });
    }
    values
}
