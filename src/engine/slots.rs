//! How many patches each stage has room for.
//!
//! Memory follows the refined volume, but a threshold's volume, and that of any rings, is known only after a run. So a
//! plan starts from a guess. A run that overflows it says so, and is made again in a larger plan, which then stays.

use std::sync::Arc;

use super::Engine;
use super::validated::Resolved;
use crate::backend::{Backend, Inputs, Outputs};
use crate::compile::Specification;
use crate::compile::program::Program;
use crate::error::Result;
use crate::model::Model;

/// A batch's slots always cover this many cells, since fewer would save nothing and make more plans.
const MIN_SLOT_CELLS: usize = 1 << 12;
/// A threshold is first taken to refine one patch in so many.
pub const USUAL_SPARSITY: usize = 8;

/// The first guess for each stage. `taking` counts the most patches of a sample that take a step.
pub fn guess(model: &Model, patch_shape: &[usize], taking: impl Fn(usize) -> usize) -> Vec<usize> {
    let Some(refinement) = model.refinement() else { return Vec::new() };
    let least = MIN_SLOT_CELLS.div_ceil(refinement.patch.iter().product::<usize>() * patch_shape[0]);
    let patches = patch_shape[1..].iter().product();
    let mut slots = Vec::new();
    for (stage, steps) in refinement.stages_within(refinement.max_depth()) {
        // Along a thin front, the rings have about as many patches as the front itself.
        let with_rings = taking(steps.start).saturating_mul(if stage.is_exact() { 2 } else { 1 });
        slots.push(rounded(with_rings.max(least), patches));
    }
    slots
}

/// Slots are all of the patches, or a half, a quarter and so on, so that plans stay few.
fn rounded(needed: usize, patches: usize) -> usize {
    let mut slots = patches;
    while slots > 1 && slots.div_ceil(2) >= needed {
        slots = slots.div_ceil(2);
    }
    slots
}

impl Program {
    pub(super) fn may_overflow(&self) -> bool {
        self.schedules.iter().any(|schedule| schedule.demand.is_some())
    }
}

impl Engine {
    /// Plans a request that cannot be run twice, with room for every patch wherever a guess might be too small.
    pub(super) fn program_without_overflow(&mut self, specification: &Specification) -> Result<(usize, Arc<Program>)> {
        loop {
            let (slot, program) = self.program(specification)?;
            let everything = Vec::from_iter(program.schedules.iter().map(|schedule| schedule.patches()));
            if !self.enlarge(specification, &program, &everything) {
                return Ok((slot, program));
            }
        }
    }

    /// Plans a request, and lets `run` run it until no stage overflows. It must fetch the outputs that it is given.
    pub(super) fn run_until_it_fits<T>(
        &mut self,
        resolved: &Resolved<'_>,
        mut run: impl FnMut(&mut dyn Backend, usize, &Program, &Inputs<'_>, &mut Outputs<'_>) -> Result<T>,
    ) -> Result<T> {
        let specification = &resolved.validated.specification;
        if resolved.carries() {
            self.program_without_overflow(specification)?;
        }
        let mut fed_back: Option<Vec<f32>> = None;
        loop {
            let (slot, program) = self.program(specification)?;
            let inputs = match &fed_back {
                Some(input) => resolved.inputs_with(&program.ports, input),
                None => resolved.inputs(&program.ports),
            };
            let mut demands = vec![[0]; program.schedules.len()];
            let wanted = program.schedules.iter().zip(&mut demands);
            let mut outputs = Vec::from_iter(wanted.filter_map(|(own, demand)| Some((own.demand?, &mut demand[..]))));
            // What a run that overflowed computes means nothing, and may not even be finite.
            let outcome = run(self.backend(), slot, &program, &inputs, &mut outputs);
            if !self.enlarge(specification, &program, &Vec::from_iter(demands.iter().map(|own| own[0] as usize))) {
                return outcome;
            }
            if inputs.feeds_back.is_some() {
                let input = self.backend().peek(slot, program.ports.input)?;
                fed_back = Some(input.into_iter().map(|value| value as f32).collect());
            }
        }
    }

    /// Makes later plans of a specification meet the demand of each schedule. Returns whether this one does not.
    fn enlarge(&mut self, specification: &Specification, program: &Program, demands: &[usize]) -> bool {
        let schedules = program.schedules.iter().zip(demands);
        let mut overflows = schedules.filter(|&(own, &demand)| own.demand.is_some() && demand > own.slots).peekable();
        if overflows.peek().is_none() {
            return false;
        }
        let mut slots = self.slots_of(specification).to_vec();
        for (schedule, demand) in overflows {
            slots[schedule.stage] = rounded(demand.div_ceil(schedule.samples), schedule.grid.count());
        }
        self.enlarged.retain(|(known, _)| known != specification);
        self.enlarged.insert(0, (specification.clone(), slots));
        self.enlarged.truncate(super::MAX_PROGRAMS);
        true
    }

    pub(super) fn slots_of<'a>(&'a self, specification: &'a Specification) -> &'a [usize] {
        self.enlarged.iter().find(|(known, _)| known == specification).map_or(&specification.slots, |own| &own.1)
    }
}
