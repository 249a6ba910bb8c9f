//! Checks a refinement's stages: their settings, and their graphs on a given grid.

use super::{Graphs, MAX_DEPTH};
use crate::domain::{NO_MARGIN, PatchGrid, Shape, lift};
use crate::error::{Result, ensure, fail};
use crate::model::coupling::Coupling;
use crate::model::graph::{Node, Op, Source, pruned};
use crate::model::manifest::Manifest;
use crate::model::refinement::{Refinement, Refiner, Stage};
use crate::model::{reach, shape};

const MAX_PATCH_SIDE: usize = 4096;

pub fn check_settings(refinement: &Refinement, manifest: &Manifest) -> Result<()> {
    let Refinement { patch, gamma, forecast, stages, .. } = refinement;
    ensure!(
        patch.len() == manifest.grid.len() && patch.iter().all(|side| (1..=MAX_PATCH_SIDE).contains(side)),
        Model,
        "the patch {patch:?} needs one length from 1 to {MAX_PATCH_SIDE} for each axis"
    );
    if let Some(gamma) = gamma {
        ensure!((0.1..=16.0).contains(gamma), Model, "gamma is {gamma}; it must be from 0.1 to 16");
    }
    ensure!(gamma.is_some() || forecast.is_some(), Model, "a refinement without a `gamma` needs a `forecast`");
    ensure!(forecast.is_none_or(|forecast| forecast.margin > 0.0), Model, "`margin` must be positive");
    let stepped = stages.iter().all(|stage| stage.steps > 0) && (1..=MAX_DEPTH).contains(&refinement.max_depth());
    ensure!(stepped, Model, "each stage needs a step, and their `steps` must add up to between 1 and {MAX_DEPTH}");
    let rises = refinement.costs().is_sorted_by(|before, after| before < after && after.is_finite());
    ensure!(rises, Model, "each stage needs a positive `cost`, of a size like the others'");
    stages.iter().try_for_each(|stage| check_stage(stage, patch, manifest))
}

fn check_stage(Stage { steps, halo, refiner, .. }: &Stage, patch: &[usize], manifest: &Manifest) -> Result<()> {
    if let Some(halo) = halo {
        ensure!(patch.iter().all(|side| halo <= side), Model, "the halo {halo} is wider than the patch {patch:?}");
    }
    match refiner {
        Refiner::Network { .. } => {
            ensure!(*steps == 1 && halo.is_none(), Model, "a network has one step, and no halo");
        }
        Refiner::Latent { .. } => {}
        Refiner::Denoising { sigmas, .. } => {
            ensure!(halo.is_some(), Model, "a denoiser runs on isolated patches, so it needs a halo");
            ensure!(sigmas.len() == *steps, Model, "a denoiser needs one sigma for each of its {steps} steps");
        }
        Refiner::Residual {} => {
            ensure!(
                manifest.built_in_residual().is_some() && halo.is_none(),
                Model,
                "a residual-guided refiner needs a built-in equation with a residual, and coupled patches"
            );
        }
    }
    Ok(())
}

impl Graphs<'_> {
    pub(super) fn check_stage(&self, stage: &Stage, patch: &[usize], field: Shape) -> Result<()> {
        let Some(halo) = stage.halo else { return self.check_refiner(&stage.refiner, Some(patch), field) };
        // A window holds only what has the field's own grid.
        let on_windows = Graphs { features: None, ..*self };
        let window = Vec::from_iter(patch.iter().map(|side| side + 2 * halo));
        on_windows.check_refiner(&stage.refiner, None, field)?;
        on_windows.check_refiner(&stage.refiner, None, Shape { extent: lift(&window, 1), ..field })
    }

    /// `patch` is given where the patches are coupled.
    fn check_refiner(&self, refiner: &Refiner, patch: Option<&[usize]>, field: Shape) -> Result<()> {
        let mut inputs = self.refiner_inputs(field);
        match refiner {
            Refiner::Network { graph } => self.check_network(graph, field)?,
            Refiner::Denoising { step, .. } => {
                inputs.extend([(Source::U, field), (Source::Noise, field)]);
                let refined = self.output(step, &inputs, &["step_bias"])?;
                ensure!(refined == field, Model, "a denoiser's step must return a field in the shape of its input");
            }
            Refiner::Residual {} => {}
            Refiner::Latent { encode, step, decode } => {
                let latent = self.output(encode, &inputs, &[])?;
                let grid = PatchGrid { extent: field.extent, patch: patch.map_or(field.extent, |own| lift(own, 1)) };
                ensure!(
                    grid.at_level(latent.extent).is_some(),
                    Model,
                    "the encoder must keep the grid, or coarsen it by a factor that divides a patch"
                );
                let next = self.output(step, &[(Source::Z, latent), (Source::C, latent)], &["mask", "step_bias"])?;
                ensure!(next == latent, Model, "a step must return a latent in the shape of the encoding");
                let correction = self.output(decode, &[(Source::Z, latent)], &["depth_conv"])?;
                check_decoder(decode)?;
                ensure!(correction == field, Model, "the decoder must return a correction in the shape of the field");
                if patch.is_some() {
                    Coupling::of(step, self.weights)?;
                }
            }
        }
        Ok(())
    }

    fn check_network(&self, graph: &[Node], field: Shape) -> Result<()> {
        let inputs = self.refiner_inputs(field);
        let has_masks = graph.iter().any(|node| node.op == Op::Mask);
        let refined = self.output(graph, &inputs, if has_masks { &["mask"] } else { &[] })?;
        ensure!(refined == field, Model, "a network must return a field in the shape of the base's");
        let graph = pruned(graph);
        reach::check_local(&graph, self.weights, &shape::infer(&graph, self.weights, self.grid, &inputs)?)?;
        if has_masks { self.check_masks(&graph) } else { Ok(()) }
    }

    /// A masked value is stored only on its own patches. A convolution finds the zeros round them by its lookup.
    fn check_masks(&self, graph: &[Node]) -> Result<()> {
        let reaches = reach::of_nodes(graph, self.weights, (&[], NO_MARGIN), |_| true);
        for (Node { name, op, inputs }, reach) in graph.iter().zip(reaches) {
            let Some(radius) = reach::radius(op, self.weights) else {
                fail!(
                    Model,
                    "{name}: a network with masks holds only cell-wise ops, and convolutions that keep the grid"
                )
            };
            let is_masked = inputs.iter().any(|&input| graph[input].op == Op::Mask);
            let readable = !is_masked || reach == NO_MARGIN || radius != NO_MARGIN;
            ensure!(readable, Model, "{name}: only a convolution may read a masked value beyond its patches");
        }
        Ok(())
    }
}

/// The first layer gives zero on resting patches, so the second needs nothing that the engine has not computed.
fn check_decoder(graph: &[Node]) -> Result<()> {
    let layers = Vec::from_iter(graph.iter().map(|node| (&node.op, node.inputs.as_slice())));
    match layers[..] {
        [(Op::Input(_), _), (Op::PerDepthDecoder { .. }, _)] => Ok(()),
        [(Op::Input(_), _), (Op::PerDepthDecoder { .. }, _), (Op::Conv(conv), [1])] if conv.transposed => Ok(()),
        _ => fail!(Model, "the decoder must be one `depth_conv` of the latent, which a transposed `conv` may follow"),
    }
}
