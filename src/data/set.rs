//! The chosen part of a data file, read a piece at a time.

use std::ops::Range;
use std::path::Path;

use serde::Serialize;

use super::field::{Field, Window, join};
use super::metadata::Coordinate;
use super::parameters::Parameters;
use super::requirements::{Needs, Purpose};
use super::selection::Selection;
use super::store::DataFile;
use crate::domain::Array;
use crate::error::{Result, ensure};
use crate::model::Model;

/// Trajectories, or the inputs and targets of a steady problem. Samples and frames count from the first chosen one.
pub struct DataSet {
    pub(super) file: DataFile,
    pub(super) layout: Option<&'static str>,
    pub(super) fields: Vec<Field>,
    /// Empty unless the problem is steady.
    pub(super) targets: Vec<Field>,
    pub(super) target_frame: usize,
    pub(super) paired_by_user: bool,
    pub(super) samples: Range<usize>,
    pub(super) first_frame: usize,
    pub(super) frames: usize,
    pub(super) time_stride: usize,
    pub(super) space_stride: usize,
    pub(super) history: usize,
    pub(super) grid: Vec<usize>,
    pub(super) dt: Option<f64>,
    /// Why a file that has times has no one step between them.
    pub(super) uneven: Option<String>,
    pub(super) coordinates: Vec<Option<Coordinate>>,
    pub(super) parameters: Parameters,
    pub(super) warnings: Vec<String>,
}

/// An array that is read, and the word that `--axes` would take for it.
#[derive(Serialize)]
pub struct Source<'a> {
    pub name: &'a str,
    pub axes: String,
}

impl DataSet {
    /// Reads no field yet. A model settles axes that are otherwise asked for, and the file is checked against it.
    pub fn open(path: impl AsRef<Path>, selection: &Selection, model: Option<&Model>) -> Result<Self> {
        Self::open_for(path.as_ref(), selection, model.map(Needs::of).transpose()?.as_ref())
    }

    /// The same, for a model that may not exist yet.
    pub fn open_for(path: &Path, selection: &Selection, needs: Option<&Needs>) -> Result<Self> {
        Self::new(DataFile::open(path)?, selection, needs, Purpose::Truth)
    }

    pub(crate) fn first_alone(self) -> Self {
        Self { samples: self.samples.start..self.samples.start + 1, ..self }
    }

    /// As fields to start from, which need no truth.
    pub(crate) fn open_inputs(path: &Path, selection: &Selection, needs: &Needs) -> Result<Self> {
        Self::new(DataFile::open(path)?, selection, Some(needs), Purpose::Inputs)
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    /// How many trajectories, or pairs of a steady problem.
    pub fn samples(&self) -> usize {
        self.samples.len()
    }

    /// In each trajectory. A steady problem has one, its input.
    pub fn frames(&self) -> usize {
        self.frames
    }

    /// Of one frame.
    pub fn channels(&self) -> usize {
        self.fields.iter().map(Field::channels).sum()
    }

    /// If the problem is steady.
    pub fn target_channels(&self) -> Option<usize> {
        self.is_steady().then(|| self.targets.iter().map(Field::channels).sum())
    }

    /// After the stride.
    pub fn grid(&self) -> &[usize] {
        &self.grid
    }

    /// The time between the chosen frames, if the file gives it.
    pub fn dt(&self) -> Option<f64> {
        self.dt
    }

    /// Whether each sample is an input and a target, and not a trajectory.
    pub fn is_steady(&self) -> bool {
        !self.targets.is_empty()
    }

    /// How many frames make up one input of a model.
    pub fn history(&self) -> usize {
        self.history
    }

    /// For each axis of the grid, if the file has it, before the stride.
    pub fn coordinates(&self) -> &[Option<Coordinate>] {
        &self.coordinates
    }

    /// One value for each sample, by name. With a model, only its own.
    pub fn parameters(&self) -> &[(String, Vec<f32>)] {
        &self.parameters
    }

    /// Where the file differs from the model, and what was assumed.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// `[sample, time, channel, *space]`.
    pub fn read(&mut self, samples: Range<usize>, frames: Range<usize>) -> Result<Array> {
        let window = self.window(samples, frames, 0)?;
        join(&mut self.file, &self.fields, &Window { grid: &self.grid, ..window })
    }

    /// A steady problem's solutions, as `[sample, 1, channel, *space]`.
    pub fn read_targets(&mut self, samples: Range<usize>) -> Result<Array> {
        ensure!(self.is_steady(), Input, "{} holds trajectories, which have no target", self.path().display());
        let window = self.window(samples, 0..1, self.target_frame)?;
        join(&mut self.file, &self.targets, &Window { grid: &self.grid, ..window })
    }

    /// `[sample, step, channel, *space]`: what these steps of a rollout should predict.
    pub(crate) fn read_truth(&mut self, samples: Range<usize>, steps: Range<usize>) -> Result<Array> {
        match self.is_steady() {
            true => self.read_targets(samples),
            false => self.read(samples, self.history + steps.start..self.history + steps.end),
        }
    }

    /// Without its grid, which would keep the file from being borrowed.
    fn window(&self, samples: Range<usize>, frames: Range<usize>, offset: usize) -> Result<Window<'static>> {
        for (range, count, what) in [(&samples, self.samples(), "samples"), (&frames, self.frames, "frames")] {
            ensure!(!range.is_empty() && range.end <= count, Input, "{range:?} is no range of the {count} {what}");
        }
        let &Self { time_stride, space_stride, .. } = self;
        Ok(Window {
            samples: self.samples.start + samples.start..self.samples.start + samples.end,
            first_frame: self.first_frame + frames.start * time_stride + offset,
            frames: frames.len(),
            time_stride,
            grid: &[],
            space_stride,
        })
    }

    /// The frames of one sample that can be predicted from those before them.
    pub(crate) fn steps(&self) -> usize {
        if self.is_steady() { 1 } else { self.frames - self.history }
    }

    /// The inputs that one sample gives: one for each frame that has its history.
    fn inputs_each(&self) -> usize {
        self.frames + 1 - self.history
    }

    /// The inputs that all samples give, each sample's in a row.
    pub(crate) fn inputs(&self) -> usize {
        self.samples() * self.inputs_each()
    }

    /// `[input, history × channel, *space]`, and each input's parameters.
    pub(crate) fn read_inputs(&mut self, inputs: Range<usize>) -> Result<(Array, Parameters)> {
        let (each, history) = (self.inputs_each(), self.history);
        let shape = [&[inputs.len(), history * self.channels()], self.grid()].concat();
        let parameters = self.parameters_of(inputs.clone().map(|input| input / each));
        if each == 1 {
            return Ok((self.read(inputs, 0..history)?.reshaped(shape)?, parameters));
        }
        let (frame, mut values) = (shape[1..].iter().product::<usize>() / history, Vec::new());
        for sample in inputs.start / each..inputs.end.div_ceil(each) {
            let [first, end] = [inputs.start, inputs.end].map(|input| input.saturating_sub(sample * each).min(each));
            let frames = self.read(sample..sample + 1, first..end + history - 1)?;
            frames.values().windows(history * frame).step_by(frame).for_each(|input| values.extend_from_slice(input));
        }
        Ok((Array::new(shape, values)?, parameters))
    }

    pub(crate) fn parameters_of(&self, samples: impl Iterator<Item = usize> + Clone) -> Parameters {
        let pick = |values: &[f32]| samples.clone().map(|sample| values[sample]).collect();
        self.parameters.iter().map(|(name, values)| (name.clone(), pick(values))).collect()
    }

    /// The published data set whose layout the file has, if any.
    pub(crate) fn layout(&self) -> Option<&'static str> {
        self.layout
    }

    /// The fields, and the targets.
    pub(crate) fn sources(&self) -> [Vec<Source<'_>>; 2] {
        [&self.fields, &self.targets].map(|fields| {
            fields.iter().map(|field| Source { name: &field.name, axes: field.axes.to_string() }).collect()
        })
    }
}
