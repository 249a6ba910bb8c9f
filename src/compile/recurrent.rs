//! Compiles a recurrent refiner: a prologue that encodes, the steps, and the decoder.
//!
//! Each state (see [`crate::model::coupling`]) lives in one tensor for the whole refinement. The prologue writes
//! its value for a zero latent. A step rewrites it before each convolution that reads it, and once more from the
//! step's result, so the next step and any resting neighbour find it up to date.

use super::builder::{Bindings, Builder};
use super::fuse::{Job, Scope};
use super::program::{Depth, Phase, Tensor, Tiles};
use crate::domain::{Extent, PatchGrid};
use crate::error::Result;
use crate::model::Weights;
use crate::model::coupling::{AtRest, Coupling, ENCODING, LATENT};
use crate::model::graph::{Binary, Graph, Node, Op, Source, push};
use crate::model::shape::{self};

pub struct Recurrent<'a> {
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

impl Recurrent<'_> {
    /// Emits the prologue and a step for each of `scopes`, and returns the final latent.
    pub fn iterate(&self, builder: &mut Builder<'_>, inputs: &Bindings, scopes: &[Scope]) -> Result<Tensor> {
        let carried = self.carried(builder, inputs, scopes[0].capacity)?;
        builder.phase = Phase::Encode;
        self.prologue(builder, inputs, &carried, scopes[0])?;
        for &scope in scopes {
            builder.phase = Phase::Step(scope.step);
            self.advance(builder, &carried, scope, scope.step + 1 == scopes.len())?;
        }
        Ok(carried.latent)
    }

    /// Decodes `latent` into `target`: the correction, plus `base` where that is given.
    pub fn finish(
        &self,
        builder: &mut Builder<'_>,
        latent: Tensor,
        base: Option<Tensor>,
        scope: Scope,
        target: Tensor,
    ) -> Result<()> {
        let (mut graph, mut bindings) = (self.decode.to_vec(), vec![(Source::Z, latent)]);
        if let Some(base) = base {
            let correction = graph.len() - 1;
            let input = push(&mut graph, "decode", Op::Input(Source::U0), &[]);
            push(&mut graph, "decode", Op::Binary(Binary::Add), &[correction, input]);
            bindings.push((Source::U0, base));
        }
        builder.phase = Phase::Decode;
        builder.run(&graph, &bindings, scope, target)
    }

    fn carried(&self, builder: &mut Builder<'_>, inputs: &Bindings, capacity: usize) -> Result<Carried> {
        let shape = builder.shapes(self.encode, inputs)?[self.encode.len() - 1];
        let [latent, encoding] = [(); 2].map(|()| builder.channels_last(capacity, shape));
        let coupling = Coupling::of(self.step, &builder.model.weights).ok();
        let mut states: Vec<(usize, Tensor)> = Vec::new();
        if let Some(coupling) = &coupling {
            let shapes = builder.shapes(&coupling.functions, &[(Source::Z, latent), (Source::C, encoding)])?;
            for &node in &coupling.bordered {
                let AtRest::State(function) = coupling.at_rest[node] else { continue };
                if states.iter().all(|state| state.0 != function) {
                    let tensor = match function {
                        LATENT => latent,
                        ENCODING => encoding,
                        _ => builder.channels_last(capacity, shapes[function]),
                    };
                    states.push((function, tensor));
                }
            }
        }
        Ok(Carried { coupling, latent, encoding, states })
    }

    fn prologue(
        &self,
        builder: &mut Builder<'_>,
        inputs: &Bindings,
        carried: &Carried,
        mut scope: Scope,
    ) -> Result<()> {
        let (mut graph, encoding) = (self.encode.to_vec(), self.encode.len() - 1);
        let (mut stores, mut reach) = (vec![(encoding, carried.encoding)], Vec::new());
        if let Some(coupling) = &carried.coupling {
            let zeros = push(&mut graph, "encode", Op::Zeros, &[encoding]);
            let values = splice(&mut graph, &coupling.functions, [zeros, encoding], false);
            let radius = widest_radius(self.step, &builder.model.weights);
            reach.extend(carried.states.iter().map(|state| (values[state.0], radius)));
            let others = carried.states.iter().filter(|state| state.0 != ENCODING);
            stores.extend(others.map(|&(function, tensor)| (values[function], tensor)));
        }
        // Only the active patches, and the ring of cells that they read, need encoding.
        let margins = margins(&graph, &reach, &builder.model.weights);
        let margins = margins.filter(|margins| margins.iter().all(|&margin| self.grid.supports(margin)));
        if margins.is_none() && matches!(scope.tiles, Tiles::Patches { .. }) {
            scope = Scope::dense(scope.capacity);
        }
        let margins = margins.unwrap_or_default();
        builder.fuse(&Job { graph: &graph, bindings: inputs, stores, margins, ..Job::default() }, scope)
    }

    fn advance(&self, builder: &mut Builder<'_>, carried: &Carried, scope: Scope, last: bool) -> Result<()> {
        let mut graph = Graph::new();
        let encoding = push(&mut graph, "step", Op::Input(Source::C), &[]);
        let latent = match scope.step {
            0 => push(&mut graph, "step", Op::Zeros, &[encoding]),
            _ => push(&mut graph, "step", Op::Input(Source::Z), &[]),
        };
        let masked = matches!((scope.tiles, scope.depth), (Tiles::Dense { .. }, Depth::OfPatch));
        let values = splice(&mut graph, self.step, [latent, encoding], masked);
        let result = values[self.step.len() - 1];
        let bindings = [(Source::Z, carried.latent), (Source::C, carried.encoding)];
        let mut job = Job { bindings: &bindings, stores: vec![(result, carried.latent)], ..Job::default() };

        if let Some(coupling) = &carried.coupling {
            // A node that no mask has touched is a function of the step's inputs, which its state already holds.
            let mut untouched: Vec<bool> = Vec::new();
            for (index, node) in self.step.iter().enumerate() {
                untouched.push(node.op != Op::Mask && node.inputs.iter().all(|&input| untouched[input]));
                let state = carried.states.iter().find(|state| coupling.at_rest[index] == AtRest::State(state.0));
                match state {
                    Some(&(_, tensor)) if untouched[index] => job.known.push((values[index], tensor)),
                    Some(&(_, tensor)) if coupling.bordered.contains(&index) => {
                        job.stores.push((values[index], tensor))
                    }
                    _ => {}
                }
                if matches!(node.op, Op::Conv(_)) && coupling.at_rest[node.inputs[0]] == AtRest::Zero {
                    job.zero_at_rest.push(values[index]);
                }
            }
            if !last {
                let next = splice(&mut graph, &coupling.functions, [result, encoding], false);
                let changing = carried.states.iter().filter(|state| ![LATENT, ENCODING].contains(&state.0));
                job.stores.extend(changing.map(|&(function, tensor)| (next[function], tensor)));
            }
        }
        builder.fuse(&Job { graph: &graph, ..job }, scope)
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

fn widest_radius(graph: &[Node], weights: &Weights) -> Extent {
    let radii = graph.iter().filter_map(|node| shape::radius(&node.op, weights));
    radii.fold([0, 0], |widest, radius| [0, 1].map(|axis| widest[axis].max(radius[axis])))
}

/// How far past the active patches each node is needed, given that some are read that far by the step.
fn margins(graph: &[Node], reach: &[(usize, Extent)], weights: &Weights) -> Option<Vec<Extent>> {
    let mut margins = vec![[0, 0]; graph.len()];
    reach.iter().for_each(|&(node, radius)| margins[node] = radius);
    for (index, node) in graph.iter().enumerate().rev() {
        let radius = shape::radius(&node.op, weights)?;
        for &input in &node.inputs {
            margins[input] = [0, 1].map(|axis| margins[input][axis].max(margins[index][axis] + radius[axis]));
        }
    }
    Some(margins)
}
