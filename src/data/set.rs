//! The chosen part of a data file, read a piece at a time.

use std::ops::Range;
use std::path::Path;

use serde::Serialize;

use super::field::{Field, Window, join};
use super::guess_axes::counted;
use super::metadata::Coordinate;
use super::parameters::Parameters;
use super::requirements::{Needs, Purpose};
use super::selection::Selection;
use super::store::DataFile;
use crate::domain::{Array, InputLayout};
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
    /// The file's frames that make up one input.
    pub(super) history: usize,
    /// The channels at the end of the fields that are no part of a frame.
    pub(super) statics: usize,
    /// It has more than the last two say if the file holds inputs that are stacked already.
    pub(super) input_layout: InputLayout,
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

    /// Opens a file as fields to start from, which need no truth.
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

    /// Counts the frames in each trajectory. A steady problem has one, its input.
    pub fn frames(&self) -> usize {
        self.frames
    }

    /// Counts the channels of one frame.
    pub fn channels(&self) -> usize {
        self.stored_channels() - self.statics
    }

    /// Those of a frame and the static ones.
    pub(super) fn stored_channels(&self) -> usize {
        self.fields.iter().map(Field::channels).sum()
    }

    /// Counts the channels of one input of a model.
    pub(crate) fn input_channels(&self) -> usize {
        self.history * self.channels() + self.statics
    }

    /// The name of each channel that is predicted.
    pub fn channel_names(&self) -> Vec<String> {
        let fields = if self.is_steady() { &self.targets } else { &self.fields };
        let names = fields.iter().flat_map(|field| field.channel_names(self.grid.len()));
        names.take(self.target_channels().unwrap_or(self.channels())).collect()
    }

    /// Counts the target's channels, if the problem is steady.
    pub fn target_channels(&self) -> Option<usize> {
        self.is_steady().then(|| self.targets.iter().map(Field::channels).sum())
    }

    /// Returns the grid after the stride.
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

    /// How many channels that never change follow those frames.
    pub fn statics(&self) -> usize {
        self.statics
    }

    pub(crate) fn input_layout(&self) -> InputLayout {
        self.input_layout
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
        let stored = self.read_with_statics(samples, frames)?;
        if self.statics == 0 {
            return Ok(stored);
        }
        let cells: usize = self.grid.iter().product();
        let each = stored.values().chunks(self.stored_channels() * cells);
        let values = Vec::from_iter(each.map(|frame| &frame[..self.channels() * cells])).concat();
        Array::new([&stored.shape()[..2], &[self.channels()], self.grid()].concat(), values)
    }

    /// Like [`Self::read`], but puts the static channels after those of each frame.
    pub fn read_with_statics(&mut self, samples: Range<usize>, frames: Range<usize>) -> Result<Array> {
        let window = self.window(samples, frames, 0)?;
        let stored = join(&mut self.file, &self.fields, &Window { grid: &self.grid, ..window })?;
        let cells: usize = self.grid.iter().product();
        let is_steady = |trajectory: &[f32]| {
            let statics = trajectory.chunks(self.stored_channels() * cells).map(|all| &all[self.channels() * cells..]);
            statics.clone().zip(statics.skip(1)).all(|(before, after)| before == after)
        };
        ensure!(
            stored.rows().all(is_steady),
            Input,
            "{}: the last {} should be static, but changed from one frame to the next; order the arrays with \
             --variable",
            self.path().display(),
            counted(self.statics, "channel")
        );
        Ok(stored)
    }

    /// Appends the input that starts at `frame` of a sample to `input`. `stored` is from [`Self::read_with_statics`].
    pub(crate) fn stack(&self, stored: &Array, sample: usize, frame: usize, input: &mut Vec<f32>) {
        let cells: usize = self.grid.iter().product();
        let size = self.stored_channels() * cells;
        let frames = &stored.values()[(sample * stored.shape()[1] + frame) * size..][..self.history * size];
        frames.chunks(size).for_each(|one| input.extend_from_slice(&one[..self.channels() * cells]));
        input.extend_from_slice(&frames[self.channels() * cells..size]);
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

    /// Makes a window without its grid, which would keep the file from being borrowed.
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

    /// `[sample, channel, *space]`: the input that each of these samples starts with.
    pub fn read_first_inputs(&mut self, samples: Range<usize>) -> Result<Array> {
        let shape = [&[samples.len(), self.input_channels()], self.grid()].concat();
        let stored = self.read_with_statics(samples.clone(), 0..self.history)?;
        if self.statics == 0 {
            return stored.reshaped(shape);
        }
        let mut values = Vec::new();
        (0..samples.len()).for_each(|sample| self.stack(&stored, sample, 0, &mut values));
        Array::new(shape, values)
    }

    /// `[input, channel, *space]`, and each input's parameters.
    pub(crate) fn read_inputs(&mut self, inputs: Range<usize>) -> Result<(Array, Parameters)> {
        let (each, history) = (self.inputs_each(), self.history);
        let shape = [&[inputs.len(), self.input_channels()], self.grid()].concat();
        let parameters = self.parameters_of(inputs.clone().map(|input| input / each));
        if each == 1 {
            return Ok((self.read_first_inputs(inputs)?, parameters));
        }
        let mut values = Vec::new();
        for sample in inputs.start / each..inputs.end.div_ceil(each) {
            let [first, end] = [inputs.start, inputs.end].map(|input| input.saturating_sub(sample * each).min(each));
            let stored = self.read_with_statics(sample..sample + 1, first..end + history - 1)?;
            (0..end - first).for_each(|frame| self.stack(&stored, 0, frame, &mut values));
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
