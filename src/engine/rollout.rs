//! A whole job: any number of samples, in batches, each prediction feeding the next.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Engine, Prediction, Request};
use crate::adapt::policy::Policy;
use crate::backend::LANES;
use crate::data::Array;
use crate::error::{Error, Result, ensure};

/// How hard each prediction works.
pub enum Effort {
    Default,
    Budget(f64),
    Tolerance(f64),
    Uniform(usize),
    /// `[sample, *patches]`.
    Depths(Array<u32>),
}

pub struct Job {
    /// `[sample, channel, *space]`.
    pub inputs: Array,
    /// The base's predictions, if the caller has them.
    pub initial: Option<Array>,
    /// One value for each sample, by name.
    pub parameters: Vec<(String, Vec<f32>)>,
    pub effort: Effort,
    pub policy: Policy,
    /// Each batch shares one budget.
    pub pooled: bool,
    pub frames: usize,
    pub seed: u64,
}

/// Each array is `[sample, time, ...]`.
pub struct Frames {
    pub prediction: Array,
    pub steps: Array<u32>,
    /// Zero where no policy ran.
    pub difficulty: Array,
    /// 1 where the forecast says that the tolerance cannot be met.
    pub out_of_reach: Array<u8>,
    pub warnings: Vec<String>,
}

impl Engine {
    /// `tick` gets the number of frames that each prediction made.
    pub(crate) fn roll_out(&mut self, job: &Job, tick: impl Fn(usize)) -> Result<Frames> {
        let (shape, name) = (job.inputs.shape(), self.model.name());
        let output = self.model.output_shape(&shape[2..])?;
        let field = [&[output.channels], &output.extent[4 - shape.len()..]].concat();
        let steps_in_time = self.model.dt().is_some() || self.model.manifest.synthetic;
        ensure!(
            job.frames == 1 || steps_in_time && field == shape[1..],
            Input,
            "{name} does not step in time, so it has no rollout"
        );
        let (samples, patches) = (shape[0], self.model.patch_shape(shape));
        let over_time = |frame: &[usize]| [&[samples, job.frames], frame].concat();
        let mut frames = Frames {
            prediction: Array::zeros(over_time(&field))?,
            steps: Array::zeros(over_time(&patches[1..]))?,
            difficulty: Array::zeros(over_time(&patches[1..]))?,
            out_of_reach: Array::zeros(over_time(&[]))?,
            warnings: Vec::new(),
        };

        let size = Self::comfortable_batch(&job.inputs);
        let mut batches = (0..samples).step_by(size).map(|first| first..samples.min(first + size));
        // A lone batch has nothing to overlap with, and is faster without the lanes' extra copies.
        let start = |engine: &mut Self, rows: Range<usize>, time: usize, input: &Array| {
            let done = job.with_request(rows.clone(), time, input, |request| match samples > size {
                true => engine.submit(request).map(|()| None),
                false => engine.predict(request).map(Some),
            });
            done.map(|done| Started { rows, time, done }).map_err(job.at_frame(time))
        };
        let mut started = VecDeque::new();
        loop {
            for rows in batches.by_ref().take(LANES - started.len()) {
                started.push_back(start(self, rows.clone(), 0, &job.inputs.take_rows(rows))?);
            }
            let Some(Started { rows, time, done }) = started.pop_front() else { return Ok(frames) };
            let next =
                done.map(Ok).or_else(|| self.receive()).expect("it was submitted").map_err(job.at_frame(time))?;
            next.note_warnings(&mut frames.warnings);
            place(&mut frames.prediction, &next.field, rows.start, time);
            place(&mut frames.steps, &next.steps, rows.start, time);
            next.difficulty.iter().for_each(|difficulty| place(&mut frames.difficulty, difficulty, rows.start, time));
            for sample in &next.out_of_reach {
                frames.out_of_reach.values_mut()[(rows.start + sample) * job.frames + time] = 1;
            }
            tick(rows.len());
            if time + 1 < job.frames {
                started.push_back(start(self, rows, time + 1, &next.field)?);
            }
        }
    }
}

/// One frame of one batch, which is either done or submitted.
struct Started {
    rows: Range<usize>,
    time: usize,
    done: Option<Prediction>,
}

impl Job {
    fn with_request<T>(
        &self,
        rows: Range<usize>,
        time: usize,
        input: &Array,
        take: impl FnOnce(&Request<'_>) -> T,
    ) -> T {
        let mut request = Request::new(input)
            .policy(self.policy)
            .pooled(self.pooled)
            .seed(self.seed)
            .position(rows.start as u32, time as u32);
        for (name, values) in &self.parameters {
            request = request.parameter(name, &values[rows.clone()]);
        }
        let initial = self.initial.as_ref().map(|initial| initial.take_rows(rows.clone()));
        let request = initial.iter().fold(request, Request::initial);
        match &self.effort {
            Effort::Default => take(&request),
            Effort::Budget(budget) => take(&request.budget(*budget)),
            Effort::Tolerance(tolerance) => take(&request.tolerance(*tolerance)),
            Effort::Uniform(depth) => take(&request.uniform(*depth)),
            Effort::Depths(depths) => take(&request.depths(&depths.take_rows(rows))),
        }
    }

    fn at_frame(&self, time: usize) -> impl Fn(Error) -> Error {
        move |error| match error {
            Error::Numerical(cause) if self.frames > 1 => Error::Numerical(format!("at frame {}, {cause}", time + 1)),
            other => other,
        }
    }
}

/// Copies one frame of a batch into `[sample, time, ...]`.
fn place<T: Copy>(all: &mut Array<T>, batch: &Array<T>, first_sample: usize, time: usize) {
    let frames = all.shape()[1];
    for (sample, frame) in (first_sample..).zip(batch.rows()) {
        all.values_mut()[(sample * frames + time) * frame.len()..][..frame.len()].copy_from_slice(frame);
    }
}
