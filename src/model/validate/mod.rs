//! Checks that a manifest and its weights make a model that the engine can run.

mod stages;

use super::Weights;
use super::description::Role;
use super::equation::{Equation, Signature};
use super::graph::{Node, Op, Source};
use super::manifest::{Manifest, RecurrentDepth, Residual, Suggested};
use super::shape::{self, MAX_CELLS, MAX_CHANNELS};
use crate::domain::{Extent, InputLayout, ONE_CELL, PatchGrid, Shape, element_count, extent_of, lift};
use crate::error::{Result, ensure};

/// The greatest depth. The ordering kernel gives each depth a warp.
pub const MAX_DEPTH: usize = 64;
/// The greatest depth of a recurrence.
pub const MAX_REPEATS: usize = 1 << 16;
/// The largest batch of a benchmark.
pub const MAX_BATCH: usize = 1 << 16;
/// Planning memory takes time in the square of a program's buffers, and a refiner's step is laid out for each depth.
const MAX_NODES: usize = 8192;
const MAX_STEP_NODES: usize = 512;

/// Checks everything at the grid that the model was trained on.
pub fn validate(manifest: &Manifest, weights: &Weights) -> Result<()> {
    let Manifest { grid, channels, .. } = manifest;
    ensure!((1..=3).contains(&grid.len()), Model, "the grid {grid:?} must have one to three axes");
    ensure!(manifest.periodic.len() == grid.len(), Model, "`periodic` needs one entry for each axis");
    ensure!((1..=MAX_CHANNELS).contains(channels), Model, "`channels` must be from 1 to {MAX_CHANNELS}");
    ensure!(manifest.dt.is_none_or(|dt| dt > 0.0), Model, "`dt` must be positive");
    if let Some(channels) = manifest.initial_channels {
        let alone = manifest.base.is_empty() && manifest.refinement.is_some() && (1..=MAX_CHANNELS).contains(&channels);
        ensure!(alone, Model, "`initial_channels` goes from 1 to {MAX_CHANNELS}, with a refinement and an empty base");
    }
    for parameter in &manifest.parameters {
        let in_range = (parameter.min..=parameter.max).contains(&parameter.default);
        ensure!(in_range, Model, "the default of `{}` is outside its range", parameter.name);
    }
    manifest.equation.map_or(Ok(()), |equation| check_equation(equation, manifest))?;
    if let Some(order) = manifest.residual_order {
        let known = order == 2 || order == 8 && matches!(manifest.equation, Some(Equation::Burgers { .. }));
        ensure!(known, Model, "`residual_order` is {order}; it must be 2, or 8 for burgers");
    }
    if let Some(Residual { length, .. }) = manifest.residual {
        ensure!(manifest.equation.is_none(), Model, "a model has an `equation` or a `residual`, not both");
        ensure!(length > 0.0, Model, "the residual's `length` must be positive");
    }
    for (name, tensor) in weights {
        ensure!(tensor.values().iter().all(|value| value.is_finite()), Model, "the tensor `{name}` is not finite");
    }
    if let Some(refinement) = &manifest.refinement {
        ensure!(manifest.recurrence.is_none(), Model, "a model has a `refinement` or a `recurrence`, not both");
        stages::check_settings(refinement, manifest)?;
    }
    if let Some(Suggested { budget, threshold, budgets, thresholds, batches }) = &manifest.suggested {
        let most = manifest.refinement.as_ref().map_or(-1.0, |refinement| refinement.max_depth() as f64);
        let possible = budgets.iter().chain([budget]).all(|budget| (0.0..=most).contains(budget));
        ensure!(possible, Model, "`suggested` needs a refinement, and budgets from 0 to its greatest depth");
        let possible = thresholds.iter().chain(threshold).all(|&threshold| threshold >= 0.0);
        ensure!(possible, Model, "the thresholds in `suggested` must be 0 or more");
        let sized = !batches.is_empty() && batches.iter().all(|batch| (1..=MAX_BATCH).contains(batch));
        ensure!(sized, Model, "`suggested` needs `batches`, each from 1 to {MAX_BATCH}");
    }
    let ranges = &manifest.input_ranges;
    let ordered = ranges.len() == *channels && ranges.iter().all(|[least, greatest]| least <= greatest);
    ensure!(ranges.is_empty() || ordered, Model, "`input_ranges` needs a least and a greatest value for each channel");
    if let Some(RecurrentDepth { depth, max_depth, .. }) = manifest.recurrence {
        ensure!(manifest.bounds.is_none(), Model, "a model with a `recurrence` has no `bounds`");
        let ordered = (1..=max_depth).contains(&depth) && max_depth <= MAX_REPEATS;
        ensure!(ordered, Model, "a recurrence needs 1 ≤ `depth` ≤ `max_depth` ≤ {MAX_REPEATS}");
    }
    let output = output_shape(manifest, weights, grid)?;
    manifest.field.iter().try_for_each(|field| field.validate(manifest, output.channels))?;
    let diagnostics = manifest.field.as_ref().map_or(0, |field| field.count(Role::Diagnostic));
    check_input_layout(manifest, Shape { channels: output.channels - diagnostics, ..output })
}

fn check_input_layout(manifest: &Manifest, output: Shape) -> Result<()> {
    let layout @ InputLayout { history, statics } = manifest.input_layout();
    if layout == InputLayout::ONE_FRAME {
        return Ok(());
    }
    ensure!(history > 0 && manifest.dt.is_some(), Model, "`history` and `static` need `dt`, and at least one frame");
    ensure!(
        layout.channels(output.channels) == Some(manifest.channels) && output.extent == extent_of(&manifest.grid),
        Model,
        "{history} predicted frame(s) of {} channel(s) and {statics} static channel(s) do not make up the input, which \
         has {} channel(s) on the grid {:?}",
        output.channels,
        manifest.channels,
        manifest.grid
    );
    Ok(())
}

fn check_equation(equation: Equation, manifest: &Manifest) -> Result<()> {
    let Signature { name, parameter, channels, dimensions, periodic, steady } = equation.signature();
    let periodic = vec![periodic; dimensions];
    ensure!(manifest.periodic == periodic, Model, "{name} needs `periodic` to be {periodic:?}");
    ensure!(manifest.channels == channels, Model, "{name} needs `channels` to be {channels}");
    ensure!(equation.length().is_none_or(|length| length > 0.0), Model, "{name} needs a positive `length`");
    let dt = if steady { "null" } else { "given" };
    ensure!(manifest.dt.is_none() == steady, Model, "{name} needs `dt` to be {dt}");
    let named = matches!(manifest.parameters.as_slice(), [only] if only.name == parameter && only.min > 0.0);
    ensure!(named, Model, "{name} needs the one parameter `{parameter}`, with a positive range");
    Ok(())
}

/// Checks that every graph accepts `grid`, and returns the shape of a prediction.
pub fn output_shape(manifest: &Manifest, weights: &Weights, grid: &[usize]) -> Result<Shape> {
    let sized = element_count(grid).is_some_and(|cells| (1..=MAX_CELLS).contains(&cells));
    ensure!(sized, Model, "the grid {grid:?} must have from 1 to {MAX_CELLS} cells");
    let mut graphs = Graphs { manifest, weights, grid, features: None };
    let extent = extent_of(grid);
    if let Some(features) = &manifest.features {
        graphs.features = Some(graphs.output(features, &graphs.problem_inputs(extent), &[])?);
    }
    let output = match manifest.initial_channels {
        Some(channels) => Shape { channels, extent },
        None => graphs.output(&manifest.base, &graphs.problem_inputs(extent), &[])?,
    };
    if let Some(RecurrentDepth { step, decode, .. }) = &manifest.recurrence {
        let inputs = [graphs.problem_inputs(extent), vec![(Source::Z, output), (Source::C, output)]].concat();
        let next = graphs.output(step, &inputs[inputs.len() - 2..], &[])?;
        ensure!(next == output, Model, "a step must return a latent in the shape of the encoding");
        return graphs.output(decode, &inputs, &[]);
    }
    manifest.bounds.iter().try_for_each(|bounds| graphs.check_bounds(bounds, output))?;
    let Some(refinement) = &manifest.refinement else { return Ok(output) };
    ensure!(output.extent == extent, Model, "a base that is refined must keep the grid");
    let same = output.channels == manifest.channels;
    ensure!(manifest.equation.is_none() || same, Model, "with an equation, the base must keep the channels");

    manifest.residual.as_ref().map_or(Ok(()), |residual| graphs.check_residual(&residual.graph, output))?;
    let patch_grid = PatchGrid { extent, patch: lift(&refinement.patch, 1) };
    let channels = refinement.forecast.map_or(1, |_| refinement.max_depth() + 1);
    let patches = Shape { channels, extent: patch_grid.counts() };
    let difficulty = graphs.output(&refinement.estimator, &graphs.refiner_inputs(output), &[])?;
    ensure!(
        difficulty == patches,
        Model,
        "the estimator must give each patch a value in each of {channels} channel(s)"
    );

    refinement.stages.iter().try_for_each(|stage| graphs.check_stage(stage, &refinement.patch, output))?;
    Ok(output)
}

#[derive(Clone, Copy)]
struct Graphs<'a> {
    manifest: &'a Manifest,
    weights: &'a Weights,
    grid: &'a [usize],
    features: Option<Shape>,
}

type Inputs = Vec<(Source, Shape)>;

impl Graphs<'_> {
    fn problem_inputs(&self, extent: Extent) -> Inputs {
        let mut inputs = vec![(Source::A, Shape { channels: self.manifest.channels, extent })];
        if !self.manifest.parameters.is_empty() {
            inputs.push((Source::Params, Shape { channels: self.manifest.parameters.len(), extent: ONE_CELL }));
        }
        inputs.extend(self.features.map(|shape| (Source::Features, shape)));
        inputs
    }

    fn refiner_inputs(&self, field: Shape) -> Inputs {
        let mut inputs = self.problem_inputs(field.extent);
        inputs.push((Source::U0, field));
        inputs.extend(self.manifest.has_residual().then_some((Source::R0, field)));
        inputs
    }

    /// The output's shape. Of the ops that depend on the schedule, the graph may hold those named in `allowed`.
    fn output(&self, graph: &[Node], inputs: &[(Source, Shape)], allowed: &[&str]) -> Result<Shape> {
        let nodes = graph.len();
        let most = if allowed.is_empty() { MAX_NODES } else { MAX_STEP_NODES };
        ensure!(nodes <= most, Model, "a graph has {nodes} nodes, over the limit of {most}");
        let is_base = std::ptr::eq(graph, self.manifest.base.as_slice());
        for node in graph {
            let restricted = match node.op {
                Op::Noise { .. } if !is_base => "noise",
                Op::Mask => "mask",
                Op::StepBias(_) => "step_bias",
                Op::PerDepthDecoder { .. } => "depth_conv",
                _ => continue,
            };
            ensure!(allowed.contains(&restricted), Model, "{}: this graph may not hold `{restricted}`", node.name);
        }
        Ok(shape::infer(graph, self.weights, self.grid, inputs)?[graph.len() - 1])
    }

    /// A residual is a small difference of large terms, so it may hold only the ops that every device has in f32.
    fn check_residual(&self, graph: &[Node], field: Shape) -> Result<()> {
        let mut inputs = self.problem_inputs(field.extent);
        inputs.retain(|&(source, _)| source != Source::Features);
        inputs.extend([(Source::U0, field), (Source::Spacing, Shape { channels: self.grid.len(), extent: ONE_CELL })]);
        ensure!(self.output(graph, &inputs, &[])? == field, Model, "the residual must have the prediction's shape");
        for Node { name, op, .. } in graph {
            let cell_wise = matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Scale(_) | Op::Shift(_) | Op::CellShift(_));
            let moves = matches!(op, Op::Input(_) | Op::Pad { .. } | Op::Concat | Op::Select(_) | Op::CheckGrid(_));
            ensure!(
                cell_wise || moves || matches!(op, Op::Ramp { .. } | Op::AtLeast(_) | Op::AtMost(_)),
                Model,
                "{name}: a residual holds no layers; write its differences with `roll`, `pad` and slices"
            );
        }
        Ok(())
    }

    /// Bounds are computed cell by cell, in one kernel.
    fn check_bounds(&self, graph: &[Node], field: Shape) -> Result<()> {
        let mut inputs = self.problem_inputs(extent_of(self.grid));
        inputs
            .retain(|&(source, shape)| source == Source::Params || source == Source::A && shape.extent == field.extent);
        inputs.push((Source::U0, field));
        ensure!(graph.len() <= MAX_STEP_NODES, Model, "`bounds` has more than {MAX_STEP_NODES} nodes");
        ensure!(self.output(graph, &inputs, &[])? == field, Model, "`bounds` must keep the prediction's shape");
        for Node { name, op, .. } in graph {
            let by_channel = matches!(op, Op::Scale(_) | Op::Shift(_) | Op::AtLeast(_) | Op::AtMost(_));
            let moves = matches!(op, Op::Input(_) | Op::Concat | Op::Select(_) | Op::CheckGrid(_));
            let is_cell_wise = by_channel || moves || matches!(op, Op::Unary(_) | Op::Binary(_));
            ensure!(is_cell_wise, Model, "{name}: `bounds` holds only cell-wise ops, and not `{}`", op.name());
        }
        Ok(())
    }
}
