//! A batch that is too large for the device, as several smaller ones.

use super::validated::Resolved;
use super::{Engine, Refinement};
use crate::compile::Specification;
use crate::domain::Array;
use crate::error::{Error, Result};

impl Engine {
    /// Halves a batch until its plan fits, and returns that many samples.
    pub(super) fn fitting(&mut self, specification: &Specification, divisible: bool) -> Result<usize> {
        let mut specification = specification.clone();
        loop {
            match self.program(&specification) {
                Err(Error::Memory(_)) if specification.samples > 1 && divisible => {
                    specification.samples = specification.samples.div_ceil(2);
                }
                outcome => return outcome.map(|_| specification.samples),
            }
        }
    }

    /// Predicts `size` samples at a time into `field`.
    pub(super) fn run_in_batches(
        &mut self,
        resolved: &Resolved<'_>,
        size: usize,
        field: &mut [f32],
    ) -> Result<Refinement> {
        let validated = &resolved.validated;
        let samples = validated.specification.samples;
        if size == samples {
            return self.run(resolved, field);
        }
        let mut whole = Refinement::blank(validated.patch_shape.clone(), validated.warnings.clone())?;
        for (first, field) in (0..samples).step_by(size).zip(field.chunks_mut(field.len() / samples * size)) {
            if (self.interrupted)() {
                return Err(Error::interrupted());
            }
            let batch = self.run(&resolved.batch(first..samples.min(first + size)), field)?;
            place(&mut whole.steps, first, &batch.steps);
            if let Some(difficulty) = &batch.difficulty {
                place(whole.difficulty.get_or_insert_with(|| whole.steps.map(|_| 0.0)), first, difficulty);
            }
            whole.out_of_reach.extend(batch.out_of_reach.iter().map(|sample| first + sample));
        }
        Ok(whole)
    }
}

fn place<T: Copy>(whole: &mut Array<T>, first: usize, batch: &Array<T>) {
    let start = first * (batch.values().len() / batch.shape()[0]);
    whole.values_mut()[start..][..batch.values().len()].copy_from_slice(batch.values());
}
