//! Lays out a whole prediction: the base, the residual, the schedules, the stages, the sums and the bounds.

use super::builder::{Bindings, Builder};
use super::fuse::Scope;
use super::pieces::Pass;
use super::program::{Element, Operands, Phase, Ports, Program, Role, Tensor};
use super::recurrent_depth::RecurrentDepthPlan;
use super::stages::{Stages, corrects_in_place};
use super::{Allocation, Mode, Specification, Target, chains, memory};
use crate::adapt::control::Control;
use crate::adapt::policy::Policy;
use crate::domain::{AXES, NO_MARGIN, ONE_CELL, PatchGrid, Shape, extent_of, lift};
use crate::error::Result;
use crate::model::graph::{Source, pruned, reads};
use crate::model::manifest::Residual;
use crate::model::{Model, padding};
use crate::physics::residual::Discrete;

pub fn compile(model: &Model, specification: &Specification, target: Target) -> Result<Program> {
    let &Specification { samples, ref grid, mode, given_initial, ref piece, .. } = specification;
    let manifest = &model.manifest;
    let field = model.output_shape(grid)?;
    let (Mode::Uniform { depth } | Mode::Adaptive { steps: depth, .. } | Mode::RecurrentDepth { depth, .. }) = mode;
    let ghosts = model.ghosts(grid, depth);
    // The shape that the networks see.
    let larger = Shape { extent: ghosts.as_ref().map_or(field.extent, |ghosts| ghosts.extent), ..field };
    let mut builder = Builder::new(model, if ghosts.is_some() { larger.sides(grid.len()) } else { grid }, target);
    let before = ghosts.as_ref().map_or(NO_MARGIN, |ghosts| ghosts.before);
    piece.iter().for_each(|piece| builder.locate(piece, before, depth));
    let result = Shape { extent: piece.map_or(field.extent, |piece| piece.owned.extent), ..field };
    let is_cropped = ghosts.is_some() || piece.is_some();

    let input = builder.field(samples, Shape { channels: manifest.channels, extent: extent_of(grid) }, Role::Input);
    let parameters = Shape { channels: manifest.parameters.len(), extent: ONE_CELL };
    let parameters = (parameters.channels > 0).then(|| builder.field(samples, parameters, Role::Input));
    let initial = given_initial.then(|| builder.field(samples, result, Role::Input));
    let mut ports = Ports {
        input: input.buffer,
        parameters: parameters.map(|tensor| tensor.buffer),
        initial: initial.map(|tensor| tensor.buffer),
        truth: None,
        given_depths: None,
        control: builder.buffer(Element::U32, size_of::<Control>() / 4, Role::Input),
        prediction: builder.field(samples, result, Role::Output),
        estimate: None,
        sizes: None,
        totals: None,
    };
    if let (Some(piece), Some(initial)) = (piece.filter(|piece| piece.pass == Pass::Finish), initial) {
        let patches = model.patch_shape(&[&[samples, 0], &grid[..]].concat()).iter().product();
        let is_adaptive = matches!(mode, Mode::Adaptive { .. });
        ports.given_depths = is_adaptive.then(|| builder.buffer(Element::U32, patches, Role::Input));
        builder.copy(initial, ports.prediction, samples);
        builder.end_piece(&piece, (input, parameters), ports.given_depths, samples, &mut ports)?;
        let end = builder.kernels.len();
        return builder.into_program(ports, end);
    }

    let mut reached = model.refinement().map_or(Vec::new(), |refinement| refinement.stages_within(depth));
    // On the whole field, a network that ignores `u0` leaves nothing of what comes before it.
    let ignores_past = |index: usize| reached[index].0.is_exact() && !reached[index].0.reads(Source::U0);
    let fresh_start = (0..reached.len()).rfind(|&index| matches!(mode, Mode::Uniform { .. }) && ignores_past(index));
    reached.drain(..fresh_start.unwrap_or(0));
    let stages_read = |source: Source| reached.iter().any(|(stage, _)| stage.reads(source));
    let runs_base = fresh_start.is_none() || stages_read(Source::R0);

    let seen_input = ghosts.as_ref().map_or(input, |ghosts| builder.input_with_ghosts(input, ghosts, samples));
    let mut bindings = vec![(Source::A, seen_input)];
    bindings.extend(parameters.map(|tensor| (Source::Params, tensor)));
    if runs_base || stages_read(Source::Features) {
        bindings.extend(builder.features(&bindings, samples)?.map(|features| (Source::Features, features)));
    }
    if let (Some(recurrence), Mode::RecurrentDepth { depth, settles }) = (model.recurrence(), mode) {
        return memory::plan(
            RecurrentDepthPlan { recurrence, samples, depth, settles }.program(builder, bindings, ports)?,
        );
    }

    // The field after the base, and after each stage.
    let mut fields = vec![if is_cropped { builder.field(samples, larger, Role::Internal) } else { ports.prediction }];
    for (stage, _) in reached.iter().rev() {
        let in_place = corrects_in_place(stage, specification);
        fields.insert(0, if in_place { fields[0] } else { builder.field(samples, larger, Role::Internal) });
    }
    let with_ghosts =
        initial.zip(ghosts.as_ref()).map(|(own, ghosts)| builder.output_with_ghosts(own, ghosts, samples));
    match with_ghosts.or(initial) {
        Some(initial) if reached.is_empty() => drop(builder.copy(initial, fields[0], samples)),
        Some(initial) => fields[0] = initial,
        None if runs_base => builder.run(&manifest.base, &bindings, Scope::dense(samples), fields[0])?,
        None => {}
    }
    bindings.push((Source::U0, fields[0]));

    let base_kernels = builder.kernels.len();
    let refinement = model.refinement().filter(|_| !reached.is_empty());
    if let Some(refinement) = refinement {
        let allocation = if let Mode::Adaptive { allocation, .. } = mode { allocation } else { None };
        let scores_residual = match allocation.map(Allocation::policy) {
            Some(Policy::Learned | Policy::Gain) => reads(&refinement.estimator, Source::R0),
            policy => policy == Some(Policy::Residual),
        };
        let operands = parameters.and_then(|parameter| operands(model, specification, [input, fields[0], parameter]));
        if scores_residual || stages_read(Source::R0) {
            builder.bind_residual(operands, specification, &mut bindings, field)?;
        }
        let grid = PatchGrid { extent: larger.extent, patch: lift(&refinement.patch, 1) };
        let mut stages = Stages {
            builder: &mut builder,
            specification,
            refinement,
            grid,
            ghosts: ghosts.as_ref(),
            bindings,
            operands,
        };
        stages.run(&reached, &fields, &mut ports)?;
    }
    if is_cropped {
        let start = piece.map_or(NO_MARGIN, |piece| piece.start());
        builder.phase = Phase::Bounds;
        builder.crop(fields[reached.len()], AXES.map(|axis| before[axis] + start[axis]), samples, ports.prediction);
    }
    let depths = builder.schedules.first().map(|schedule| (schedule.depths, schedule.grid));
    if let Some(piece) = piece {
        builder.end_piece(piece, (input, parameters), depths.map(|(depths, _)| depths), samples, &mut ports)?;
    } else {
        builder.conserve(input, ports.prediction, depths, samples, None);
        builder.bound([Some(input), parameters], samples, ports.prediction)?;
    }
    let refinement_start = if refinement.is_some() { base_kernels } else { builder.kernels.len() };
    builder.into_program(ports, refinement_start)
}

/// The operands of the base's residual, where the engine knows the equation.
fn operands(model: &Model, specification: &Specification, [before, after, parameter]: [Tensor; 3]) -> Option<Operands> {
    let manifest = &model.manifest;
    let equation = manifest.built_in_residual()?;
    let own = equation.length().expect("an equation with a residual has a length");
    let given = specification.lengths.unwrap_or([own; 3]);
    let lengths = [given[0], given[specification.grid.len() - 1]];
    let reach = manifest.residual_order.map_or(1, |order| order / 2);
    let discrete = Discrete { equation, extent: after.shape.extent, lengths, dt: manifest.dt.unwrap_or(1.0), reach };
    Some(Operands {
        discrete,
        samples: specification.samples,
        step: None,
        before,
        after,
        parameter,
        residual: None,
        gradient: None,
        stream: None,
        potential: None,
    })
}

impl Builder<'_> {
    fn into_program(self, ports: Ports, refinement_start: usize) -> Result<Program> {
        let Self { buffers, kernels, schedules, target, .. } = self;
        let program = Program { buffers, kernels, refinement_start, repeated: None, schedules, ports, arena_bytes: 0 };
        memory::plan(match target.chains {
            Some(chaining) => chains::form(program, chaining, target.channel_multiple),
            None => program,
        })
    }

    /// Computes the first part of the base, if it has one.
    fn features(&mut self, bindings: &Bindings, samples: usize) -> Result<Option<Tensor>> {
        let Some(graph) = &self.model.manifest.features else { return Ok(None) };
        let graph = pruned(&padding::folded(graph));
        let shapes = self.shapes(&graph, bindings)?;
        let last = graph.len() - 1;
        let features = match self.narrow_values(&graph, &shapes)[last] {
            true => self.field(samples, shapes[last], Role::Internal),
            false => self.channels_last(samples, shapes[last]),
        };
        self.run(&graph, bindings, Scope::dense(samples), features)?;
        Ok(Some(features))
    }

    /// Computes the residual of the base's prediction, and adds it to the `bindings`.
    fn bind_residual(
        &mut self,
        operands: Option<Operands>,
        &Specification { samples, lengths, .. }: &Specification,
        bindings: &mut Bindings,
        field: Shape,
    ) -> Result<()> {
        self.phase = Phase::Residual;
        if let Some(operands) = operands {
            bindings.extend(self.residual(operands)?.residual.map(|residual| (Source::R0, residual)));
        } else if let Some(Residual { length: own, graph }) = &self.model.manifest.residual {
            let target = self.field(samples, field, Role::Internal);
            self.residual_graph(graph, bindings, lengths.unwrap_or([*own; 3]), samples, target)?;
            bindings.push((Source::R0, target));
        }
        Ok(())
    }
}
