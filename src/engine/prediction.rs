//! A prediction, and how it is put together from a program's outputs.

use super::request::Order;
use crate::backend::Outputs;
use crate::compile::program::Program;
use crate::compile::{Mode, Specification};
use crate::data::Array;
use crate::error::{Result, fail};
use crate::options::Precision;

/// The result of [`crate::Engine::predict`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prediction {
    /// The predicted field, `[sample, channel, *space]`.
    pub field: Array,
    /// The refinement steps that each patch took, `[sample, *patches]`.
    pub steps: Array<u32>,
    /// The estimator's guess at each patch's L2 error before refinement, `[sample, *patches]`, if it ran.
    pub difficulty: Option<Array>,
    /// Where the request lies outside what the model was trained on.
    pub warnings: Vec<String>,
}

impl Prediction {
    /// Adds the warnings that `seen` does not have yet.
    pub(crate) fn note_warnings(&self, seen: &mut Vec<String>) {
        for warning in &self.warnings {
            if !seen.contains(warning) {
                seen.push(warning.clone());
            }
        }
    }
}

impl Order {
    /// `fetch` fills in the program's outputs.
    pub fn collect(
        &self,
        program: &Program,
        precision: Precision,
        fetch: impl FnOnce(&mut Outputs<'_>) -> Result<()>,
    ) -> Result<Prediction> {
        let Specification { samples, ref grid, mode, .. } = self.specification;
        let (ports, shape) = (&program.ports, program.ports.prediction.shape);
        let mut field: Array = Array::zeros([&[samples, shape.channels], &shape.extent[2 - grid.len()..]].concat())?;
        let mut steps: Array<u32> = Array::zeros(self.patch_shape.clone())?;
        let mut difficulty = ports.estimate.map(|_| steps.map(|_| 0.0_f32));
        let mut status = vec![0; samples];
        let mut outputs = vec![(ports.prediction.buffer, bytemuck::cast_slice_mut(field.values_mut()))];
        if let (Some(estimate), Some(difficulty)) = (ports.estimate, &mut difficulty) {
            outputs.push((estimate.difficulty, bytemuck::cast_slice_mut(difficulty.values_mut())));
            outputs.extend([(estimate.depths, steps.values_mut()), (estimate.status, &mut status)]);
        }
        fetch(&mut outputs)?;

        match mode {
            Mode::Uniform { depth } => steps.values_mut().fill(depth as u32),
            Mode::Adaptive { given_depths: true, .. } => steps.values_mut().copy_from_slice(&self.depths),
            Mode::Adaptive { .. } => {}
        }
        check(&field, &status, precision)?;
        Ok(Prediction { field, steps, difficulty, warnings: self.warnings.clone() })
    }
}

fn check(field: &Array, status: &[u32], precision: Precision) -> Result<()> {
    let remedy = match precision {
        Precision::F16 => "f16 may have overflowed: check the input's scale, or use bf16 or f32",
        Precision::Bf16 | Precision::F32 => "check that the input has the scale that the model was trained on",
    };
    if !field.values().iter().all(|value| value.is_finite()) {
        fail!(Numerical, "the prediction is not finite; {remedy}");
    }
    if status.iter().any(|&refused| refused != 0) {
        fail!(Numerical, "the estimator gave a difficulty that is negative or not finite; {remedy}");
    }
    Ok(())
}
