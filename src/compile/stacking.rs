//! Finds the values of a graph that only stack, subtract and scale planar fields.

use super::program::{Layout, MAX_PLANAR_INPUTS, PlanarChannel, Tensor};
use crate::domain::ONE_CELL;
use crate::model::Weights;
use crate::model::graph::{Binary, Node, Op};

/// For each node, its channels in terms of the fields among the `places` that hold nodes, if it is such a value.
pub fn planar_channels(graph: &[Node], places: &[Vec<Tensor>], weights: &Weights) -> Vec<Option<Vec<PlanarChannel>>> {
    let field_of = |node: usize| places[node].iter().copied().find(is_field);
    let mut found: Vec<Option<Vec<PlanarChannel>>> = Vec::with_capacity(graph.len());
    for (index, Node { op, inputs, .. }) in graph.iter().enumerate() {
        let channels = match (op, inputs.as_slice()) {
            _ if !places[index].is_empty() => field_of(index).map(|field| difference(field, None)),
            (Op::Binary(Binary::Sub), &[left, right]) => match (field_of(left), field_of(right)) {
                (Some(field), Some(minus)) if field.shape == minus.shape => Some(difference(field, Some(minus))),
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

fn is_field(tensor: &Tensor) -> bool {
    tensor.layout == Layout::Planar && tensor.sparse.is_none() && tensor.shape.extent != ONE_CELL
}

fn difference(field: Tensor, minus: Option<Tensor>) -> Vec<PlanarChannel> {
    (0..field.shape.channels).map(|channel| PlanarChannel { field, minus, channel, shift: 0.0, scale: 1.0 }).collect()
}

fn shifted(channels: &[PlanarChannel], shifts: &[f32]) -> Option<Vec<PlanarChannel>> {
    let is_plain = |own: &PlanarChannel| own.shift == 0.0 && own.scale == 1.0;
    channels.iter().zip(shifts).map(|(own, &shift)| is_plain(own).then_some(PlanarChannel { shift, ..*own })).collect()
}

fn scaled(channels: &[PlanarChannel], scales: &[f32]) -> Vec<PlanarChannel> {
    channels.iter().zip(scales).map(|(own, scale)| PlanarChannel { scale: own.scale * scale, ..*own }).collect()
}
