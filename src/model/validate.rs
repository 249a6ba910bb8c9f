//! Checks that a manifest and its weights make a model that the engine can run.

use super::Weights;
use super::coupling::Coupling;
use super::description::Role;
use super::equation::{Equation, Signature};
use super::graph::{Node, Op, Source};
use super::manifest::{GasFloors, Manifest, RecurrentDepth, Refinement, Refiner, Residual, Suggested};
use super::shape::{self, MAX_CELLS, MAX_CHANNELS};
use crate::domain::{Extent, InputLayout, NO_MARGIN, ONE_CELL, PatchGrid, Shape, element_count, extent_of, lift};
use crate::error::{Result, ensure, fail};

/// The greatest depth. The ordering kernel gives each depth a warp.
pub const MAX_DEPTH: usize = 64;
/// The greatest depth of a recurrence.
pub const MAX_REPEATS: usize = 1 << 16;
/// The largest batch of a benchmark.
pub const MAX_BATCH: usize = 1 << 16;
const MAX_PATCH_SIDE: usize = 4096;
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
        check_patching(refinement, grid.len())?;
        let guided = matches!(refinement.refiner, Refiner::Residual {});
        let can_be = manifest.built_in_residual().is_some() && refinement.halo.is_none();
        ensure!(
            !guided || can_be,
            Model,
            "a residual-guided refiner needs a built-in equation with a residual, and coupled patches"
        );
    }
    if let Some(Suggested { budget, threshold, budgets, thresholds, batches }) = &manifest.suggested {
        let most = manifest.refinement.as_ref().map_or(-1.0, |refinement| refinement.max_depth as f64);
        let possible = budgets.iter().chain([budget]).all(|budget| (0.0..=most).contains(budget));
        ensure!(possible, Model, "`suggested` needs a refinement, and budgets from 0 to its `max_depth`");
        let possible = thresholds.iter().chain(threshold).all(|&threshold| threshold >= 0.0);
        ensure!(possible, Model, "the thresholds in `suggested` must be 0 or more");
        let sized = !batches.is_empty() && batches.iter().all(|batch| (1..=MAX_BATCH).contains(batch));
        ensure!(sized, Model, "`suggested` needs `batches`, each from 1 to {MAX_BATCH}");
    }
    let ranges = &manifest.input_ranges;
    let ordered = ranges.len() == *channels && ranges.iter().all(|[least, greatest]| least <= greatest);
    ensure!(ranges.is_empty() || ordered, Model, "`input_ranges` needs a least and a greatest value for each channel");
    if let Some(RecurrentDepth { depth, max_depth, .. }) = manifest.recurrence {
        let ordered = (1..=max_depth).contains(&depth) && max_depth <= MAX_REPEATS;
        ensure!(ordered, Model, "a recurrence needs 1 ≤ `depth` ≤ `max_depth` ≤ {MAX_REPEATS}");
    }
    let output = output_shape(manifest, weights, grid)?;
    manifest.gas_floors.map_or(Ok(()), |floors| check_floors(floors, manifest, output))?;
    manifest.field.iter().try_for_each(|field| field.validate(manifest, output.channels))?;
    let diagnostics = manifest.field.as_ref().map_or(0, |field| field.count(Role::Diagnostic));
    check_input_layout(manifest, Shape { channels: output.channels - diagnostics, ..output })
}

fn check_floors(GasFloors { density, pressure }: GasFloors, manifest: &Manifest, output: Shape) -> Result<()> {
    let is_euler = matches!(manifest.equation, Some(Equation::Euler {} | Equation::Euler3d {}));
    let predicts_gas = is_euler && output.channels == manifest.channels && manifest.recurrence.is_none();
    ensure!(predicts_gas, Model, "`gas_floors` needs a model of the Euler equations, without a recurrence");
    let positive = [density, pressure].iter().all(|floor| floor.is_normal() && *floor > 0.0);
    ensure!(positive, Model, "`gas_floors` needs a positive `density` and `pressure`");
    Ok(())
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

fn check_patching(refinement: &Refinement, dimensions: usize) -> Result<()> {
    let Refinement { patch, gamma, max_depth, .. } = refinement;
    ensure!(
        patch.len() == dimensions && patch.iter().all(|side| (1..=MAX_PATCH_SIDE).contains(side)),
        Model,
        "the patch {patch:?} needs one length from 1 to {MAX_PATCH_SIDE} for each axis"
    );
    ensure!((0.1..=16.0).contains(gamma), Model, "gamma is {gamma}; it must be from 0.1 to 16");
    ensure!((1..=MAX_DEPTH).contains(max_depth), Model, "`max_depth` must be from 1 to {MAX_DEPTH}");
    ensure!(refinement.forecast.is_none_or(|forecast| forecast.margin > 0.0), Model, "`margin` must be positive");
    if let Some(halo) = refinement.halo {
        ensure!(patch.iter().all(|&side| halo <= side), Model, "the halo {halo} is wider than the patch {patch:?}");
    }
    if refinement.finer.is_some() {
        let follows = matches!(refinement.refiner, Refiner::Latent { .. }) && refinement.halo.is_none();
        ensure!(follows, Model, "a finer level follows a recurrent refiner on coupled patches");
        ensure!(*max_depth >= 2, Model, "with a finer level, `max_depth` must be at least 2");
    }
    if let Refiner::Denoising { sigmas, .. } = &refinement.refiner {
        ensure!(refinement.halo.is_some(), Model, "a denoiser runs on isolated patches, so it needs a halo");
        ensure!(sigmas.len() == *max_depth, Model, "a denoiser needs one sigma for each of its {max_depth} steps");
    }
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
    let Some(refinement) = &manifest.refinement else { return Ok(output) };
    ensure!(output.extent == extent, Model, "a base that is refined must keep the grid");
    let same = output.channels == manifest.channels;
    ensure!(manifest.equation.is_none() || same, Model, "with an equation, the base must keep the channels");

    manifest.residual.as_ref().map_or(Ok(()), |residual| graphs.check_residual(&residual.graph, output))?;
    let patch_grid = PatchGrid { extent, patch: lift(&refinement.patch, 1) };
    let channels = refinement.forecast.map_or(1, |_| refinement.max_depth + 1);
    let patches = Shape { channels, extent: patch_grid.counts() };
    let difficulty = graphs.output(&refinement.estimator, &graphs.refiner_inputs(output), &[])?;
    ensure!(
        difficulty == patches,
        Model,
        "the estimator must give each patch a value in each of {channels} channel(s)"
    );

    if refinement.halo.is_some() {
        // A window holds only what has the field's own grid.
        graphs.features = None;
    }
    graphs.check_refiner(refinement, output)?;
    refinement.finer.as_ref().map_or(Ok(()), |finer| graphs.check_finer(finer, output))?;
    if let Some(halo) = refinement.halo {
        let window: Vec<usize> = refinement.patch.iter().map(|side| side + 2 * halo).collect();
        graphs.check_refiner(refinement, Shape { extent: lift(&window, 1), ..output })?;
    }
    Ok(output)
}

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
        let (nodes, most) = (graph.len(), if allowed.is_empty() { MAX_NODES } else { MAX_STEP_NODES });
        ensure!(nodes <= most, Model, "a graph has {nodes} nodes, over the limit of {most}");
        for node in graph {
            let scheduled = match node.op {
                Op::Mask => "mask",
                Op::StepBias(_) => "step_bias",
                Op::PerDepthDecoder { .. } => "depth_conv",
                _ => continue,
            };
            ensure!(allowed.contains(&scheduled), Model, "{}: this graph may not hold `{scheduled}`", node.name);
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

    /// The engine computes a finer level only on its patches. Round them it knows the inputs, and that a masked value
    /// is zero.
    fn check_finer(&self, graph: &[Node], field: Shape) -> Result<()> {
        let mut inputs = self.problem_inputs(field.extent);
        inputs.retain(|&(source, _)| source != Source::Features);
        inputs.push((Source::U0, field));
        let correction = self.output(graph, &inputs, &["mask"])?;
        ensure!(correction == field, Model, "a finer level must return a correction in the shape of the field");
        let mut from_inputs: Vec<bool> = Vec::new();
        for Node { name, op, inputs } in graph {
            let Some(radius) = shape::radius(op, self.weights) else {
                fail!(Model, "{name}: a finer level holds only cell-wise ops, and convolutions that keep the grid")
            };
            let known = inputs.iter().all(|&input| from_inputs[input]);
            let readable = radius == NO_MARGIN || known || graph[inputs[0]].op == Op::Mask;
            ensure!(readable, Model, "{name}: this must read a masked value, or a cell-wise function of the inputs");
            from_inputs.push(known && radius == NO_MARGIN && *op != Op::Mask);
        }
        Ok(())
    }

    fn check_refiner(&self, refinement: &Refinement, field: Shape) -> Result<()> {
        let mut inputs = self.refiner_inputs(field);
        match &refinement.refiner {
            Refiner::Denoising { step, .. } => {
                inputs.extend([(Source::U, field), (Source::Noise, field)]);
                let refined = self.output(step, &inputs, &["step_bias"])?;
                ensure!(refined == field, Model, "a denoiser's step must return a field in the shape of its input");
            }
            Refiner::Residual {} => {}
            Refiner::Latent { encode, step, decode } => {
                let latent = self.output(encode, &inputs, &[])?;
                let patch = refinement.halo.map_or(lift(&refinement.patch, 1), |_| field.extent);
                let at_a_level = PatchGrid { extent: field.extent, patch }.at_level(latent.extent).is_some();
                ensure!(
                    at_a_level,
                    Model,
                    "the encoder must keep the grid, or coarsen it by a factor that divides a patch"
                );
                let next = self.output(step, &[(Source::Z, latent), (Source::C, latent)], &["mask", "step_bias"])?;
                ensure!(next == latent, Model, "a step must return a latent in the shape of the encoding");
                let correction = self.output(decode, &[(Source::Z, latent)], &["depth_conv"])?;
                check_decoder(decode)?;
                ensure!(correction == field, Model, "the decoder must return a correction in the shape of the field");
                if refinement.halo.is_none() {
                    Coupling::of(step, self.weights)?;
                }
            }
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
