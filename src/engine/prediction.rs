//! A prediction, and how it is put together from a program's outputs.

use super::validated::ValidatedRequest;
use crate::backend::Outputs;
use crate::compile::pieces::Pass;
use crate::compile::program::{BufferId, Conserve, Program, Sharing, Status};
use crate::compile::{Mode, Specification};
use crate::domain::{Array, Precision, first_not_finite};
use crate::error::{Result, fail};
use crate::model::scales::Change;

/// The result of [`crate::Engine::predict`]. That of [`crate::Engine::rollout`] has a time axis after the samples.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prediction {
    /// The predicted field, `[sample, channel, *space]`.
    pub field: Array,
    /// The refinement steps that each patch took, `[sample, *patches]`. A model without patches has one.
    pub steps: Array<u32>,
    /// Each patch's difficulty, `[sample, *patches]`, if a policy ran. The estimator's is its guess at the patch's L2
    /// error before refinement. Under a tolerance, a recurrent-depth model gives its latent's last relative change.
    pub difficulty: Option<Array>,
    /// The samples that, by the forecast, cannot meet the tolerance. They took every step that should help.
    /// A recurrent-depth model lists the samples whose latents had not settled.
    pub out_of_reach: Vec<usize>,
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

/// All of a [`Prediction`] but its field, which went to the caller's memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Refinement {
    /// See [`Prediction::steps`].
    pub steps: Array<u32>,
    /// See [`Prediction::difficulty`].
    pub difficulty: Option<Array>,
    /// See [`Prediction::out_of_reach`].
    pub out_of_reach: Vec<usize>,
    /// See [`Prediction::warnings`].
    pub warnings: Vec<String>,
    pub(super) findings: Findings,
}

/// What a piece finds for the other pieces of its field.
#[derive(Clone, Debug, Default)]
pub(super) struct Findings {
    /// A survey's estimate, as `[sample, depth, patch]`, and any norms of the base's prediction, as `[sample, patch]`.
    pub forecast: Vec<f32>,
    pub sizes: Vec<f32>,
    /// `[sum, total, sample]`.
    pub totals: Vec<f64>,
}

impl Refinement {
    /// One without any steps yet.
    pub(super) fn blank(patch_shape: Vec<usize>, warnings: Vec<String>) -> Result<Self> {
        let steps = Array::zeros(patch_shape)?;
        Ok(Self { steps, difficulty: None, out_of_reach: Vec::new(), warnings, findings: Findings::default() })
    }

    pub(super) fn with_field(self, field: Array) -> Prediction {
        let Self { steps, difficulty, out_of_reach, warnings, .. } = self;
        Prediction { field, steps, difficulty, out_of_reach, warnings }
    }
}

impl ValidatedRequest {
    pub fn blank_field(&self, program: &Program) -> Result<Array> {
        let Specification { samples, grid, .. } = &self.specification;
        let shape = program.ports.prediction.shape;
        Array::zeros([&[*samples, shape.channels], shape.sides(grid.len())].concat())
    }

    /// `fetch` fills in the program's outputs.
    pub fn collect(
        &self,
        program: &Program,
        precision: Precision,
        fetch: impl FnOnce(&mut Outputs<'_>) -> Result<()>,
    ) -> Result<Prediction> {
        let mut field = self.blank_field(program)?;
        Ok(self.collect_into(field.values_mut(), program, precision, fetch)?.with_field(field))
    }

    /// Like [`Self::collect`], but writes the prediction to `field`.
    pub fn collect_into(
        &self,
        field: &mut [f32],
        program: &Program,
        precision: Precision,
        fetch: impl FnOnce(&mut Outputs<'_>) -> Result<()>,
    ) -> Result<Refinement> {
        self.refinement(program, precision, |small| {
            let mut outputs = vec![(program.ports.prediction.buffer, bytemuck::cast_slice_mut(field))];
            outputs.extend(small.iter_mut().map(|(buffer, words)| (*buffer, &mut **words)));
            fetch(&mut outputs)?;
            Change::undo_all(&self.rescaling.outputs, field);
            Ok(first_not_finite(field).is_none())
        })
    }

    /// `fetch` fills in the outputs other than the field, and says whether the field is finite.
    pub fn refinement(
        &self,
        program: &Program,
        precision: Precision,
        fetch: impl FnOnce(&mut Outputs<'_>) -> Result<bool>,
    ) -> Result<Refinement> {
        let &Specification { samples, mode, .. } = &self.specification;
        let ports = &program.ports;
        let mut steps: Array<u32> = Array::zeros(self.patch_shape.clone())?;
        let mut forecast = ports.estimate.map(|estimate| vec![0.0_f32; samples * estimate.difficulty.shape.elements()]);
        let (mut status, mut outputs) = (vec![0; samples], Vec::new());
        if let (Some(estimate), Some(forecast)) = (ports.estimate, &mut forecast) {
            outputs.push((estimate.difficulty.buffer, bytemuck::cast_slice_mut(forecast)));
            outputs.extend([(estimate.depths, steps.values_mut()), (estimate.status, &mut status)]);
        }
        let length = |buffer: Option<BufferId>| buffer.map_or(0, |buffer| program.buffers[buffer.0].length);
        let found_totals = ports.totals.filter(|sharing| !sharing.is_given).map(|sharing| sharing.buffer);
        let mut sizes = vec![0.0_f32; length(ports.sizes)];
        let mut totals = vec![0; length(found_totals)];
        outputs.extend(ports.sizes.zip(Some(bytemuck::cast_slice_mut(&mut sizes))));
        outputs.extend(found_totals.zip(Some(&mut totals[..])));
        let finite = fetch(&mut outputs)?;

        match mode {
            Mode::Uniform { depth } | Mode::RecurrentDepth { depth, settles: false } => {
                steps.values_mut().fill(depth as u32)
            }
            Mode::Adaptive { given_depths: true, .. } => steps.values_mut().copy_from_slice(&self.depths),
            Mode::Adaptive { .. } | Mode::RecurrentDepth { .. } => {}
        }
        check(finite, &status, precision)?;
        let first_channels = |forecast: &Vec<f32>| {
            let rows = forecast.chunks(forecast.len() / samples).flat_map(|row| &row[..steps.values().len() / samples]);
            Array::new(steps.shape(), rows.copied().collect())
        };
        let difficulty = forecast.as_ref().map(first_channels).transpose()?;
        let out_of_reach = (0..samples).filter(|&sample| status[sample] == Status::OutOfReach as u32).collect();
        let slices = totals.chunks(Sharing::WORDS * Conserve::slices(ports.prediction.shape.extent));
        let is_survey = self.specification.piece.is_some_and(|piece| matches!(piece.pass, Pass::Survey { .. }));
        let forecast = forecast.filter(|_| is_survey).unwrap_or_default();
        let findings = Findings { forecast, sizes, totals: slices.map(Sharing::total_of).collect() };
        Ok(Refinement { steps, difficulty, out_of_reach, warnings: self.warnings.clone(), findings })
    }
}

pub(super) fn check(finite: bool, status: &[u32], precision: Precision) -> Result<()> {
    let remedy = match precision {
        Precision::F16 => "f16 may have overflowed: check the input's scale, or use bf16 or f32",
        Precision::Bf16 | Precision::F32 => "check that the input has the scale that the model was trained on",
    };
    if !finite {
        fail!(Numerical, "the prediction is not finite; {remedy}");
    }
    if status.contains(&(Status::Refused as u32)) {
        fail!(Numerical, "a patch's difficulty is negative or not finite; {remedy}");
    }
    Ok(())
}
