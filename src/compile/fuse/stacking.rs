//! Finds the values of a graph that only slice, stack, subtract and scale planar fields and parameters.

use super::{Fusion, Scope, embeds_parameters};
use crate::compile::builder::Builder;
use crate::compile::program::{Layout, MAX_PLANAR_INPUTS, PlanarChannel, PlanarInput, Tensor};
use crate::domain::{AXES, ONE_CELL, Shape, lift};
use crate::error::Result;
use crate::model::Weights;
use crate::model::graph::{Binary, Node, Op, PadMode};
use crate::model::refinement::Refiner;
use crate::model::shape::ConvGeometry;

impl Builder<'_> {
    /// Computes the parameters' values that are stacked with a few fields, so that a layer can read them with those.
    pub fn place_stacked_parameters(
        &mut self,
        fusion: &Fusion<'_>,
        shapes: &[Shape],
        places: &mut [Vec<Tensor>],
        scope: Scope,
    ) -> Result<()> {
        let is_embedded = embeds_parameters(fusion);
        let mut stores = Vec::new();
        for (node, shape) in fusion.graph.iter().zip(shapes) {
            if node.op != Op::Concat || shape.extent == ONE_CELL || shape.channels > MAX_PLANAR_INPUTS {
                continue;
            }
            for &part in &node.inputs {
                if is_embedded[part] && shapes[part].extent == ONE_CELL && places[part].is_empty() {
                    let tensor = self.unrounded(scope, shapes[part], None);
                    places[part].push(tensor);
                    stores.push((part, tensor));
                }
            }
        }
        if stores.is_empty() {
            return Ok(());
        }
        self.fuse(&Fusion { graph: fusion.graph, bindings: fusion.bindings, stores, ..Fusion::default() }, scope)
    }

    /// For each node, its input if it is a convolution that reads planar fields itself.
    pub fn planar_inputs(&self, fusion: &Fusion<'_>, places: &[Vec<Tensor>], scope: Scope) -> Vec<Option<PlanarInput>> {
        let channels = planar_channels(fusion.graph, places, &self.model.weights);
        let input_of = |(index, node): (usize, &Node)| {
            let Op::Conv(conv) = &node.op else { return None };
            let geometry = ConvGeometry::of(conv, &self.model.weights);
            let ring = scope.tiles_for(fusion.storage(index), fusion.reach(index)).ring();
            // Past a wall, a periodic layer expects the opposite edge in the ring, which this one would not put there.
            let ring_suits = |&axis: &usize| {
                ring[axis] == 0 || geometry.edges[axis] == PadMode::Circular || !self.refiner_wraps(axis)
            };
            let can = self.target.reads_planar
                && geometry.can_be_staged()
                && !geometry.transposed
                && AXES.iter().all(ring_suits);
            let has_field = |channels: &Vec<PlanarChannel>| !channels.iter().all(PlanarChannel::is_constant);
            channels[node.inputs[0]].clone().filter(|channels| can && has_field(channels)).map(PlanarInput::new)
        };
        fusion.graph.iter().enumerate().map(input_of).collect()
    }

    /// Whether any convolution of a recurrent refiner, whose slots have margins, is periodic along an axis.
    fn refiner_wraps(&self, axis: usize) -> bool {
        let stages = self.model.refinement().into_iter().flat_map(|refinement| &refinement.stages);
        let mut nodes = stages.flat_map(|stage| match &stage.refiner {
            Refiner::Latent { encode, step, .. } => encode.iter().chain(step.as_slice()),
            _ => [].iter().chain(&[][..]),
        });
        nodes.any(|node| matches!(&node.op, Op::Conv(conv) if lift(&conv.periodic, false)[axis]))
    }
}

/// Gives a place to each node that takes a run of a field's channels, such as the newest of several frames, so that no
/// kernel copies it. A field that the graph's `outputs` overwrite does not last long enough.
pub fn place_channel_runs(graph: &[Node], places: &mut [Vec<Tensor>], outputs: &[(usize, Tensor)]) {
    let lasts = |field: &Tensor| outputs.iter().all(|(_, output)| output.buffer != field.buffer);
    for (index, Node { op, inputs, .. }) in graph.iter().enumerate() {
        let Op::Select(channels) = op else { continue };
        let Some(first) = channels[0] else { continue };
        let run = first..first + channels.len();
        let field = places[inputs[0]].iter().copied().find(is_field).filter(lasts);
        if places[index].is_empty() && channels.iter().copied().eq(run.clone().map(Some)) {
            places[index].extend(field.map(|field| field.channel_run(run)));
        }
    }
}

/// For each node, its channels in terms of the fields among the `places` that hold nodes, if it is such a value.
fn planar_channels(graph: &[Node], places: &[Vec<Tensor>], weights: &Weights) -> Vec<Option<Vec<PlanarChannel>>> {
    let field_of = |node: usize| places[node].iter().copied().find(is_dense_and_planar);
    let mut found: Vec<Option<Vec<PlanarChannel>>> = Vec::with_capacity(graph.len());
    for (index, Node { op, inputs, .. }) in graph.iter().enumerate() {
        let channels = match (op, inputs.as_slice()) {
            _ if !places[index].is_empty() => field_of(index).map(|field| PlanarChannel::all_of(field, None)),
            (Op::Binary(Binary::Sub), &[left, right]) => match (field_of(left), field_of(right)) {
                (Some(field), Some(minus)) if is_field(&field) && field.shape == minus.shape => {
                    Some(PlanarChannel::all_of(field, Some(minus)))
                }
                _ => None,
            },
            (Op::Concat, _) => {
                Option::<Vec<_>>::from_iter(inputs.iter().map(|&input| found[input].clone())).map(|all| all.concat())
            }
            (Op::Shift(name), &[input]) => found[input].as_ref().and_then(|own| shifted(own, weights[name].values())),
            (Op::Scale(name), &[input]) => found[input].as_ref().map(|own| scaled(own, weights[name].values())),
            _ => None,
        };
        found.push(channels.filter(|channels| channels.len() <= MAX_PLANAR_INPUTS));
    }
    found
}

fn is_dense_and_planar(tensor: &Tensor) -> bool {
    tensor.layout == Layout::Planar && tensor.sparse.is_none()
}

fn is_field(tensor: &Tensor) -> bool {
    is_dense_and_planar(tensor) && tensor.shape.extent != ONE_CELL
}

fn shifted(channels: &[PlanarChannel], shifts: &[f32]) -> Option<Vec<PlanarChannel>> {
    let is_plain = |own: &PlanarChannel| own.shift == 0.0 && own.scale == 1.0;
    channels.iter().zip(shifts).map(|(own, &shift)| is_plain(own).then_some(PlanarChannel { shift, ..*own })).collect()
}

fn scaled(channels: &[PlanarChannel], scales: &[f32]) -> Vec<PlanarChannel> {
    channels.iter().zip(scales).map(|(own, scale)| PlanarChannel { scale: own.scale * scale, ..*own }).collect()
}
