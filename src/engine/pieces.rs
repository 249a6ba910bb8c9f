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
    pub(super) fn run_in_pieces(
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
        let mut whole = Refinement {
            steps: Array::zeros(validated.patch_shape.clone())?,
            difficulty: None,
            out_of_reach: Vec::new(),
            warnings: validated.warnings.clone(),
        };
        for (first, field) in (0..samples).step_by(size).zip(field.chunks_mut(field.len() / samples * size)) {
            if (self.interrupted)() {
                return Err(Error::interrupted());
            }
            let piece = self.run(&resolved.piece(first..samples.min(first + size)), field)?;
            place(&mut whole.steps, first, &piece.steps);
            if let Some(difficulty) = &piece.difficulty {
                place(whole.difficulty.get_or_insert_with(|| whole.steps.map(|_| 0.0)), first, difficulty);
            }
            whole.out_of_reach.extend(piece.out_of_reach.iter().map(|sample| first + sample));
        }
        Ok(whole)
    }
}

fn place<T: Copy>(whole: &mut Array<T>, first: usize, piece: &Array<T>) {
    let start = first * (piece.values().len() / piece.shape()[0]);
    whole.values_mut()[start..][..piece.values().len()].copy_from_slice(piece.values());
}
