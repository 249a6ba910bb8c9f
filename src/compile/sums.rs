//! Lays out the kernel that restores the sums which a model declares and its boundaries conserve.

use super::builder::Builder;
use super::program::{BufferId, Conserve, Phase, Sharing, Tensor, Term, Work};
use crate::domain::PatchGrid;
use crate::model::Model;
use crate::model::description::{Channel, Role};

impl Model {
    pub(crate) fn orthonormal_sums(&self) -> Vec<Vec<f64>> {
        orthonormal(self.conserved_sums().map(|sum| sum.weights.clone()))
    }
}

impl Builder<'_> {
    pub fn conserve(
        &mut self,
        input: Tensor,
        field: Tensor,
        depths: Option<(BufferId, PatchGrid)>,
        samples: usize,
        sharing: Option<Sharing>,
    ) {
        let description = &self.model.description;
        let weights = self.model.orthonormal_sums();
        if weights.is_empty() {
            return;
        }
        let term = |(index, (&weight, channel)): (usize, (&f64, &Channel))| {
            let [least, most] = channel.limits();
            (weight as f32 != 0.0).then_some(Term { channel: index as u32, weight: weight as f32, least, most })
        };
        let terms =
            |weights: &Vec<f64>| weights.iter().zip(&description.channels).enumerate().filter_map(term).collect();
        let only_read = description.inputs(0);
        let frames_end = input.shape.channels - only_read.len();
        let mask = only_read.iter().position(|&channel| description.channels[channel].role == Role::Mask);
        let conserve = Conserve {
            samples,
            before: input.channel_run(frames_end - description.count(Role::Predicted)..frames_end),
            field,
            mask: mask.map(|place| input.channel_run(frames_end + place..frames_end + place + 1)),
            depths,
            sharing,
            sums: weights.iter().map(terms).collect(),
        };
        self.phase = Phase::Bounds;
        self.push("sums", Work::Conserve(conserve));
    }
}

/// Weights that conserve the same sums, by Gram and Schmidt's method. One that follows from the others is left out.
fn orthonormal(all: impl Iterator<Item = Vec<f64>>) -> Vec<Vec<f64>> {
    let dot = |one: &[f64], other: &[f64]| one.iter().zip(other).map(|(left, right)| left * right).sum::<f64>();
    let mut basis: Vec<Vec<f64>> = Vec::new();
    for mut weights in all {
        let square = dot(&weights, &weights);
        for earlier in &basis {
            let share = dot(&weights, earlier);
            weights.iter_mut().zip(earlier).for_each(|(weight, earlier)| *weight -= share * earlier);
        }
        let rest = dot(&weights, &weights);
        if rest > 1e-24 * square {
            basis.push(weights.iter().map(|weight| weight / rest.sqrt()).collect());
        }
    }
    basis
}
