//! A job whose fields do not fit in memory. Each input is copied to a scratch file, and is predicted from there piece
//! by piece. Later frames read the predictions that wait for the output file.

use std::io;
use std::path::Path;

use super::feed::Feed;
use super::frames::Frames;
use crate::data::{PIECE_VALUES, Spool};
use crate::domain::{Array, InputLayout, pieces};
use crate::engine::forcing::{Forcing, Target};
use crate::engine::pieces::stored::Store;
use crate::engine::rollout::{Job, Outcome};
use crate::engine::{Effort, Engine};
use crate::error::{Error, Result, ensure};
use crate::model::Model;
use crate::model::description::Role;
use crate::output::Destination;

/// One input of a job and its rollout, as the engine reads and writes them.
struct Files<'a> {
    path: &'a Path,
    input: Spool<f32>,
    /// Each forcing channel, with its index in the input.
    fields: Vec<(usize, Spool<f32>)>,
    /// The parameters that change from frame to frame.
    numbers: Vec<Forcing>,
    frames: &'a mut Frames,
    layout: InputLayout,
    /// The channels of a frame, and the input's channel that is its mask.
    predicted: usize,
    mask: Option<usize>,
    /// What each channel of a prediction holds in its masked cells. The output file has NaN there.
    fills: Vec<Option<f32>>,
    sample: usize,
    time: usize,
}

impl Files<'_> {
    fn read_prediction(&mut self, time: usize, channel: usize, first: usize, values: &mut [f32]) -> io::Result<()> {
        self.frames.prediction.read_run([self.sample, time, channel], first, values)?;
        if let Some(fill) = self.fills[channel] {
            values.iter_mut().filter(|value| value.is_nan()).for_each(|value| *value = fill);
        }
        Ok(())
    }

    /// A run of a channel, with NaN in its masked cells.
    fn with_holes(&mut self, first: usize, values: &[f32]) -> io::Result<Vec<f32>> {
        let mut kept = vec![1.0; values.len()];
        if let Some(mask) = self.mask {
            self.input.read_run([0, 0, mask], first, &mut kept)?;
        }
        Ok(values.iter().zip(kept).map(|(&value, kept)| if kept == 0.0 { f32::NAN } else { value }).collect())
    }

    /// Keeps a run of the input's cells, which has all of its channels, and the same cells of its forcings.
    fn keep(&mut self, job: &Job, first: usize, destination: &Destination) -> Result<()> {
        let cells = job.inputs.values().len() / job.inputs.shape()[1];
        let plane = |channel: usize| &job.inputs.values()[channel * cells..][..cells];
        let io = Error::io(self.path);
        for channel in 0..job.inputs.shape()[1] {
            self.input.write_run([0, 0, channel], first, plane(channel)).map_err(&io)?;
        }
        for (place, (index, channel)) in self.frames.labels.statics.clone().into_iter().enumerate() {
            let holed = channel.fill.map(|_| self.with_holes(first, plane(index))).transpose().map_err(&io)?;
            let values = holed.as_deref().unwrap_or(plane(index));
            self.frames.statics.write_run([self.sample, 0, place], first, values).map_err(&io)?;
        }
        self.numbers.clear();
        for forcing in &job.forcing {
            let Target::Channel(channel) = forcing.target else {
                self.numbers.push(forcing.clone());
                continue;
            };
            if self.fields.iter().all(|(known, _)| *known != channel) {
                let frame = [&[1], &self.input.frame()[1..]].concat();
                self.fields.push((channel, Spool::new(destination.scratch()?, job.frames, &frame)));
            }
            let (_, spool) = self.fields.iter_mut().find(|(known, _)| *known == channel).expect("it has been added");
            for time in 0..job.frames {
                let values = Vec::from_iter(forcing.at(0, time).iter().copied().cycle().take(cells));
                spool.write_run([0, time, 0], first, &values).map_err(&io)?;
            }
        }
        Ok(())
    }
}

impl Store for Files<'_> {
    fn read_input(&mut self, channel: usize, first: usize, values: &mut [f32]) -> Result<()> {
        let is_of_frame = channel < self.layout.history * self.predicted;
        // The frames are numbered from the oldest of the first input.
        let frame = self.time + channel / self.predicted;
        let outcome = match self.fields.iter_mut().find(|(forced, _)| *forced == channel) {
            Some((_, spool)) => spool.read_run([0, self.time, 0], first, values),
            None if !is_of_frame => self.input.read_run([0, 0, channel], first, values),
            None => match frame.checked_sub(self.layout.history) {
                Some(time) => self.read_prediction(time, channel % self.predicted, first, values),
                None => self.input.read_run([0, 0, channel + self.time * self.predicted], first, values),
            },
        };
        outcome.map_err(Error::io(self.path))
    }

    fn read_output(&mut self, channel: usize, first: usize, values: &mut [f32]) -> Result<()> {
        self.read_prediction(self.time, channel, first, values).map_err(Error::io(self.path))
    }

    fn write_output(&mut self, channel: usize, first: usize, values: &[f32]) -> Result<()> {
        let holed =
            self.fills[channel].map(|_| self.with_holes(first, values)).transpose().map_err(Error::io(self.path))?;
        let plane = [self.sample, self.time, channel];
        self.frames.prediction.write_run(plane, first, holed.as_deref().unwrap_or(values)).map_err(Error::io(self.path))
    }
}

impl Feed {
    /// The shape of one input.
    fn shape(&self) -> Vec<usize> {
        [&[1, self.data.input_channels()], self.data.grid()].concat()
    }

    /// Whether one input is too large to be held and predicted whole.
    pub fn needs_pieces(&self, engine: &Engine, job: &Job) -> Result<bool> {
        // The file's block, the job's input and a batch's copy of that are all held at once.
        const COPIES: usize = 3;
        let has_initial = self.initial.is_some();
        let needs =
            job.with_request(0..1, 0, &job.inputs, |request| engine.needs_pieces(request, &self.shape(), COPIES))?;
        ensure!(
            !(has_initial && Model::is_too_large(self.data.grid())),
            Input,
            "--initial needs the whole field, which is too large"
        );
        Ok(needs && !has_initial)
    }

    /// Like [`Self::roll_out`], into `frames`. It calls `advance` after each prediction, and also returns the number of
    /// pieces.
    pub fn roll_out_in_pieces(
        &mut self,
        engine: &mut Engine,
        job: &mut Job,
        (frames, destination, path): (&mut Frames, &Destination, &Path),
        advance: impl Fn(),
    ) -> Result<(Outcome, usize)> {
        let model = engine.model().clone();
        let shape = self.shape();
        model.check_rollout(job.frames, job.layout, &shape[2..])?;
        let plan = job.with_request(0..1, 0, &job.inputs, |request| engine.plan_pieces(request, &shape))?;
        let mut files = Files {
            path,
            input: Spool::new(destination.scratch()?, 1, &shape[1..]),
            fields: Vec::new(),
            numbers: Vec::new(),
            frames,
            layout: job.layout,
            predicted: ((shape[1] - job.layout.statics) / job.layout.history).max(1),
            mask: model.input_channels().position(|channel| channel.role == Role::Mask),
            fills: model.description.outputs().map(|channel| channel.fill.map(|fill| fill as f32)).collect(),
            sample: 0,
            time: 0,
        };
        let row_cells: usize = shape[3..].iter().product();
        let row_values = row_cells * (shape[1] + self.data.forcing_channels() * job.frames);
        let rows_at_once = ((engine.room_for_pieces()? / 32).min(PIECE_VALUES) / row_values).max(1);
        let mut outcome = Outcome { frames: job.frames, failure: None, warnings: Vec::new() };
        for sample in 0..self.data.inputs() {
            files.sample = sample;
            for rows in pieces(0..shape[2], rows_at_once) {
                self.load_rows(job, sample, rows.clone())?;
                files.keep(job, rows.start * row_cells, destination)?;
            }
            job.inputs = Array::zeros(vec![0])?;
            for time in 0..outcome.frames {
                files.time = time;
                let numbers = files.numbers.clone();
                let predicted = job.with_request(0..1, time, &job.inputs, |request| {
                    let mut request = request.clone().following(time > 0);
                    for forcing in &numbers {
                        if let Target::Parameter(name) = &forcing.target {
                            request = request.parameter(name, forcing.at(0, time));
                        }
                    }
                    engine.predict_stored(&request, &shape, &plan, &mut files)
                });
                let found = match predicted {
                    Err(Error::Numerical(cause)) => {
                        outcome.stop(time, job.frames, &cause);
                        break;
                    }
                    found => found?,
                };
                outcome.note(&found.warnings);
                files
                    .frames
                    .put_refinement([sample, time], &found.steps, found.difficulty, &found.out_of_reach)
                    .map_err(Error::io(path))?;
                advance();
            }
        }
        Ok((outcome, plan.len()))
    }

    /// Gives a job some rows of one input, and with the first of them its depths.
    fn load_rows(&mut self, job: &mut Job, sample: usize, rows: std::ops::Range<usize>) -> Result<()> {
        if let Some(depths) = self.depths.as_mut().filter(|_| rows.start == 0) {
            job.effort = Effort::Depths(depths.read_depths(sample..sample + 1)?);
        }
        job.first_sample = sample;
        self.data.within_rows(rows, |data| {
            (job.inputs, job.parameters) = data.read_inputs(sample..sample + 1)?;
            job.forcing = data.read_forcing(sample..sample + 1, job.frames, &[])?;
            Ok(())
        })
    }
}
