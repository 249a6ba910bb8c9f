//! The chosen part of a data file, read a piece at a time.

use std::ops::Range;
use std::path::Path;

use serde::Serialize;

use super::channels::{self, Column};
use super::field::{Field, Window};
use super::guess_axes::counted;
use super::layout::Layout;
use super::metadata::Coordinate;
use super::parameters::Parameters;
use super::requirements::{Needs, Purpose};
use super::selection::Selection;
use super::store::DataFile;
use super::time_step::TimeStep;
use crate::domain::{Array, InputLayout};
use crate::error::{Result, ensure, fail};
use crate::model::Model;
use crate::model::description::Role;

/// Trajectories, or the inputs and targets of a steady problem. Samples and frames count from the first chosen one.
pub struct DataSet {
    pub(super) file: DataFile,
    pub(super) layout: Layout,
    pub(super) fields: Vec<Field>,
    /// Empty unless the problem is steady.
    pub(super) targets: Vec<Field>,
    /// The channels of a frame, and then those that are only read.
    pub(super) columns: Vec<Column>,
    /// The diagnostics, or a steady problem's targets.
    pub(super) other_columns: Vec<Column>,
    pub(super) target_frame: usize,
    pub(super) paired_by_user: bool,
    pub(super) samples: Range<usize>,
    /// The fields have an axis of samples.
    pub(super) has_samples: bool,
    pub(super) first_frame: usize,
    pub(super) frames: usize,
    /// All of the file's frames, if it has an axis of them.
    pub(super) stored_frames: Option<usize>,
    /// Only one frame was chosen.
    pub(super) is_one_frame: bool,
    pub(super) time_stride: usize,
    pub(super) space_stride: usize,
    /// Set while only some rows of the first axis are read.
    pub(super) first_row: Option<usize>,
    /// The file's frames that make up one input.
    pub(super) history: usize,
    /// The channels at the end of the fields that are no part of a frame.
    pub(super) statics: usize,
    /// It has more than the last two say if the file holds inputs that are stacked already.
    pub(super) input_layout: InputLayout,
    pub(super) grid: Vec<usize>,
    pub(super) step: TimeStep,
    /// The array that has the time of each frame.
    pub(super) times: Option<usize>,
    pub(super) coordinates: Vec<Option<Coordinate>>,
    pub(super) parameters: Parameters,
    /// The parameters that change from frame to frame, and their arrays.
    pub(super) schedules: Vec<(String, usize)>,
    /// It turns a pressure into an energy, where the file has no `gamma`.
    pub(super) usual_gamma: Option<f64>,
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

    /// The number of a frame's channels and the static ones together.
    pub(super) fn stored_channels(&self) -> usize {
        self.columns.len()
    }

    /// Counts the channels of one input of a model.
    pub(crate) fn input_channels(&self) -> usize {
        self.history * self.channels() + self.statics
    }

    /// The name of each channel of a prediction.
    pub fn channel_names(&self) -> Vec<String> {
        self.truth_columns().into_iter().map(|column| column.label).collect()
    }

    pub(super) fn truth_columns(&self) -> Vec<Column> {
        let predicted = if self.is_steady() { 0 } else { self.stored_channels().saturating_sub(self.statics) };
        [&self.columns[..predicted], &self.other_columns].concat()
    }

    /// Counts the target's channels, if the problem is steady.
    pub fn target_channels(&self) -> Option<usize> {
        self.is_steady().then_some(self.other_columns.len())
    }

    /// Returns the grid after the stride.
    pub fn grid(&self) -> &[usize] {
        &self.grid
    }

    /// The time between the chosen frames, if the file gives it.
    pub fn dt(&self) -> Option<f64> {
        self.step.dt
    }

    /// Whether each sample is an input and a target, and not a trajectory.
    pub fn is_steady(&self) -> bool {
        !self.targets.is_empty()
    }

    /// How many frames make up one input of a model.
    pub fn history(&self) -> usize {
        self.history
    }

    /// How many channels that are only read follow those frames: the static ones, the forcings and a mask.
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

    /// Lets `read` see only these rows of the grid's first axis.
    pub fn within_rows<T>(&mut self, rows: Range<usize>, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let side = self.grid[0];
        ensure!(!rows.is_empty() && rows.end <= side, Input, "{rows:?} is no range of the {side} rows");
        self.first_row = Some(rows.start);
        self.grid[0] = rows.len();
        let outcome = read(self);
        self.first_row = None;
        self.grid[0] = side;
        outcome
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
        let stored = self.read_columns(&self.columns.clone(), &window)?;
        let cells: usize = self.grid.iter().product();
        let shown = self.path().display();
        for (index, column) in self.columns.iter().enumerate().skip(self.channels()) {
            let is_steady = |trajectory: &[f32]| {
                let frames =
                    trajectory.chunks(self.stored_channels() * cells).map(|all| &all[index * cells..][..cells]);
                frames.clone().zip(frames.skip(1)).all(|(before, after)| before == after)
            };
            let role = column.channel.role;
            if role == Role::Forcing || stored.rows().all(is_steady) {
                continue;
            }
            ensure!(role != Role::Mask, Input, "{shown}: some cells are missing in one frame, and not in the next");
            fail!(
                Input,
                "{shown}: the last {} should be static, but changed from one frame to the next; order the arrays with \
                 --variable, or make `{}` a forcing",
                counted(self.statics, "channel"),
                column.label
            );
        }
        Ok(stored)
    }

    fn read_columns(&mut self, columns: &[Column], window: &Window<'_>) -> Result<Array> {
        let stored = self.parameters.iter().find(|(name, _)| name == "gamma");
        let gamma = |sample: usize| stored.map(|(_, values)| values[sample - self.samples.start]);
        let usual = self.usual_gamma.map(|gamma| gamma as f32);
        let gammas = Vec::from_iter(window.samples.clone().filter_map(|sample| gamma(sample).or(usual)));
        let window = Window { grid: &self.grid, samples: window.samples.clone(), ..*window };
        channels::read(&mut self.file, &self.fields, columns, &window, &gammas)
    }

    /// Appends the input that starts at `frame` of a sample to `input`. `stored` is from [`Self::read_with_statics`].
    pub(crate) fn stack(&self, stored: &Array, sample: usize, frame: usize, input: &mut Vec<f32>) {
        let cells: usize = self.grid.iter().product();
        let size = self.stored_channels() * cells;
        let frames = &stored.values()[(sample * stored.shape()[1] + frame) * size..][..self.history * size];
        frames.chunks(size).for_each(|one| input.extend_from_slice(&one[..self.channels() * cells]));
        // The forcing of the newest frame drives the step.
        input.extend_from_slice(&frames[frames.len() - self.statics * cells..]);
    }

    /// A steady problem's solutions, as `[sample, 1, channel, *space]`.
    pub fn read_targets(&mut self, samples: Range<usize>) -> Result<Array> {
        ensure!(self.is_steady(), Input, "{} holds trajectories, which have no target", self.path().display());
        let window = self.window(samples, 0..1, self.target_frame)?;
        channels::read(&mut self.file, &self.targets, &self.other_columns, &Window { grid: &self.grid, ..window }, &[])
    }

    /// `[sample, step, channel, *space]`: what these steps of a rollout should predict.
    pub fn read_truth(&mut self, samples: Range<usize>, steps: Range<usize>) -> Result<Array> {
        if self.is_steady() {
            return self.read_targets(samples);
        }
        let frames = self.history + steps.start..self.history + steps.end;
        if self.other_columns.is_empty() {
            return self.read(samples, frames);
        }
        let window = self.window(samples, frames, 0)?;
        self.read_columns(&self.truth_columns(), &window)
    }

    /// The sample of an input among the chosen ones, and the index of its newest frame in the file.
    pub(super) fn origin(&self, input: usize) -> (usize, usize) {
        let newest = input % self.inputs_each() + self.history - 1;
        (input / self.inputs_each(), self.first_frame + newest * self.time_stride)
    }

    /// Makes a window without its grid, which would keep the file from being borrowed.
    pub(super) fn window(&self, samples: Range<usize>, frames: Range<usize>, offset: usize) -> Result<Window<'static>> {
        for (range, count, what) in [(&samples, self.samples(), "samples"), (&frames, self.frames, "frames")] {
            ensure!(!range.is_empty() && range.end <= count, Input, "{range:?} is no range of the {count} {what}");
        }
        let &Self { time_stride, space_stride, first_row, .. } = self;
        Ok(Window {
            samples: self.samples.start + samples.start..self.samples.start + samples.end,
            first_frame: self.first_frame + frames.start * time_stride + offset,
            frames: frames.len(),
            time_stride,
            grid: &[],
            space_stride,
            first_row,
        })
    }

    /// The frames of one sample that can be predicted from those before them.
    pub(crate) fn steps(&self) -> usize {
        if self.is_steady() { 1 } else { self.frames - self.history }
    }

    /// The inputs that one sample gives: one for each frame that has its history.
    pub(super) fn inputs_each(&self) -> usize {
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
    pub fn read_inputs(&mut self, inputs: Range<usize>) -> Result<(Array, Parameters)> {
        let each = self.inputs_each();
        let history = self.history;
        let shape = [&[inputs.len(), self.input_channels()], self.grid()].concat();
        let parameters = self.parameters_at(inputs.clone())?;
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

    /// Each input's parameters. Those that change have their values at its newest frame.
    pub(super) fn parameters_at(&mut self, inputs: Range<usize>) -> Result<Parameters> {
        let origins = Vec::from_iter(inputs.map(|input| self.origin(input)));
        let mut parameters = self.parameters_of(origins.iter().map(|&(sample, _)| sample));
        for (name, index) in &self.schedules {
            let value = |&(_, frame): &(usize, usize)| Ok(self.file.read_vector(*index, frame..frame + 1)?[0] as f32);
            parameters.push((name.clone(), origins.iter().map(value).collect::<Result<_>>()?));
        }
        Ok(parameters)
    }

    pub(crate) fn parameters_of(&self, samples: impl Iterator<Item = usize> + Clone) -> Parameters {
        let pick = |values: &[f32]| samples.clone().map(|sample| values[sample]).collect();
        self.parameters.iter().map(|(name, values)| (name.clone(), pick(values))).collect()
    }

    /// The published data set whose layout the file has, if any.
    pub(crate) fn layout(&self) -> Option<&'static str> {
        self.layout.name
    }

    /// The fields, and the targets.
    pub(crate) fn sources(&self) -> [Vec<Source<'_>>; 2] {
        [&self.fields, &self.targets].map(|fields| {
            fields.iter().map(|field| Source { name: &field.name, axes: field.axes.to_string() }).collect()
        })
    }
}
