//! A whole job: any number of samples, in batches, each prediction feeding the next.
//!
//! A batch's field stays on the device from its first frame to its last. Each frame is started before the one before
//! it is waited for, so that one's copy back overlaps with it.

use std::collections::VecDeque;
use std::ops::Range;

use super::forcing::Forcing;
use super::request::Rolling;
use super::{Effort, Engine, Prediction, Request};
use crate::adapt::policy::Policy;
use crate::backend::TRANSFER_SLOTS;
use crate::domain::{Array, InputLayout, pieces};
use crate::error::{Error, Result, ensure};
use crate::model::Model;
use crate::model::description::Role;

pub struct Job {
    /// `[sample, channel, *space]`.
    pub inputs: Array,
    /// The base's predictions, if the caller has them.
    pub initial: Option<Array>,
    /// One value for each sample, by name.
    pub parameters: Vec<(String, Vec<f32>)>,
    pub forcing: Vec<Forcing>,
    pub effort: Effort,
    pub policy: Policy,
    /// Each batch shares one budget.
    pub pooled: bool,
    /// The share of each frame's difficulties that the next one keeps.
    pub carry: f32,
    /// Each sample's frames share one budget.
    pub over_rollout: bool,
    pub frames: usize,
    pub seed: u64,
    pub layout: InputLayout,
    /// The number that the first of `inputs` has in a larger job.
    pub first_sample: usize,
    /// The steps that led to the inputs, so that noise goes on from where an earlier job ended.
    pub first_step: u32,
}

pub struct Outcome {
    /// The number of frames that every sample reached.
    pub frames: usize,
    /// Why that is short of the job's.
    pub failure: Option<Error>,
    pub warnings: Vec<String>,
}

impl Outcome {
    /// Notes that one of so many `frames` is not finite.
    pub fn stop(&mut self, time: usize, frames: usize, cause: &str) {
        let place = if frames > 1 { format!("at frame {}, ", time + 1) } else { String::new() };
        self.frames = time;
        self.failure = Some(Error::Numerical(format!("{place}{cause}")));
    }

    pub fn note(&mut self, warnings: &[String]) {
        for warning in warnings {
            if !self.warnings.contains(warning) {
                self.warnings.push(warning.clone());
            }
        }
    }
}

impl Engine {
    /// Gives `take` each prediction, with the number of its first sample and of its frame. Where one is not finite,
    /// the other batches still run up to that frame.
    pub(crate) fn roll_out(
        &mut self,
        job: &Job,
        mut take: impl FnMut(usize, usize, Prediction) -> Result<()>,
    ) -> Result<Outcome> {
        let shape = job.inputs.shape();
        let carry = job.carry;
        self.model.check_rollout(job.frames, job.layout, &shape[2..])?;
        ensure!((0.0..1.0).contains(&carry), Input, "the carried share is {carry}; it must be from 0 to under 1");
        let mut outcome = Outcome { frames: job.frames, failure: None, warnings: Vec::new() };
        let samples = shape[0];
        let size = Self::comfortable_batch(&shape[2..]);
        let mut complete =
            |outcome: &mut Outcome, (first, time): (usize, usize), result: Result<Prediction>| match result {
                _ if time >= outcome.frames => Ok(()),
                Err(Error::Numerical(cause)) => {
                    outcome.stop(time, job.frames, &cause);
                    Ok(())
                }
                result => result.and_then(|prediction| {
                    outcome.note(&prediction.warnings);
                    take(job.first_sample + first, time, prediction)
                }),
            };
        // A lone prediction has nothing to overlap with, and is faster without the transfer slots' extra copies.
        if samples <= size && job.frames == 1 {
            let result = job.with_request(0..samples, 0, &job.inputs, |request| self.predict(request));
            return complete(&mut outcome, (0, 0), result).map(|()| outcome);
        }
        let size = self.fitting_batch(job, size.min(samples))?;
        let mut started = VecDeque::new();
        for rows in pieces(0..samples, size) {
            let input = job.inputs.take_rows(rows.clone());
            let is_plain = |engine: &Self| {
                job.with_request(rows.clone(), 0, &input, |one| engine.stays_on_device(one, &job.forcing))
            };
            if job.frames > 1 && !is_plain(self)? {
                for place in started.drain(..) {
                    complete(&mut outcome, place, self.receive().expect("it was submitted"))?;
                }
                let forcing = Vec::from_iter(job.forcing.iter().map(|forcing| forcing.of_samples(rows.clone())));
                let frames = outcome.frames;
                let take = |time, result| complete(&mut outcome, (rows.start, time), result);
                job.with_request(rows.clone(), 0, &input, |one| {
                    self.step_on_host(one, (frames, job.layout), &forcing, take)
                })?;
                continue;
            }
            let mut time = 0;
            while time < outcome.frames {
                job.with_request(rows.clone(), time, &input, |request| self.submit(request))?;
                started.push_back((rows.start, time));
                for place in started.drain(..started.len().saturating_sub(TRANSFER_SLOTS - 1)) {
                    complete(&mut outcome, place, self.receive().expect("it was submitted"))?;
                }
                time += 1;
            }
        }
        for place in started {
            complete(&mut outcome, place, self.receive().expect("it was submitted"))?;
        }
        Ok(outcome)
    }

    /// Counts the samples that fit the device, up to `most`. A pooled batch stays whole, since its samples share a
    /// budget.
    fn fitting_batch(&mut self, job: &Job, most: usize) -> Result<usize> {
        let input = job.inputs.take_rows(0..most);
        let validated =
            job.with_request(0..most, 0, &input, |request| self.resolve(request).map(|found| found.validated))?;
        self.fitting(&validated.specification, !job.pooled)
    }
}

impl Model {
    pub(crate) fn check_steps_in_time(&self, frames: usize) -> Result<()> {
        let name = self.name();
        let steps_in_time = self.dt().is_some() || self.manifest.synthetic;
        ensure!(
            frames == 1 || steps_in_time,
            Input,
            "{name} is steady: it does not step in time, so it has no rollout"
        );
        Ok(())
    }

    /// Refuses a job in which a prediction would not fit into the next input.
    pub(crate) fn check_rollout(&self, frames: usize, layout: InputLayout, grid: &[usize]) -> Result<()> {
        self.check_steps_in_time(frames)?;
        if frames == 1 && layout == InputLayout::ONE_FRAME {
            return Ok(());
        }
        let name = self.name();
        let frame = self.frame_shape(grid)?;
        let channels = self.channels();
        ensure!(
            layout.channels(frame[0] - self.description.count(Role::Diagnostic)) == Some(channels)
                && frame[1..] == *grid,
            Input,
            "{name} predicts {frame:?} from {channels} channels on {grid:?}, so it has no rollout; if the channels are \
             past frames, give their number with --history"
        );
        Ok(())
    }
}

impl Job {
    /// Makes a job with every default.
    pub fn new(inputs: Array, frames: usize) -> Self {
        Self {
            inputs,
            initial: None,
            parameters: Vec::new(),
            forcing: Vec::new(),
            effort: Effort::Default,
            policy: Policy::default(),
            pooled: false,
            carry: 0.0,
            over_rollout: false,
            frames,
            seed: 0,
            layout: InputLayout::ONE_FRAME,
            first_sample: 0,
            first_step: 0,
        }
    }

    /// The same job for its first sample alone.
    pub fn first_alone(&self) -> Self {
        let effort = match &self.effort {
            Effort::Depths(depths) => Effort::Depths(depths.take_rows(0..1)),
            effort => effort.clone(),
        };
        Self {
            inputs: self.inputs.take_rows(0..1),
            initial: self.initial.as_ref().map(|initial| initial.take_rows(0..1)),
            parameters: self.parameters.iter().map(|(name, values)| (name.clone(), values[..1].to_vec())).collect(),
            forcing: self.forcing.iter().map(|forcing| forcing.of_samples(0..1)).collect(),
            effort,
            ..*self
        }
    }

    /// Makes a prediction the newest frame of the inputs.
    pub fn advance(&mut self, newest: &Array) {
        self.layout.feed_back(&mut self.inputs, newest);
    }

    /// The same job for one of several models that share its data, and may read less of it.
    pub fn for_model(&self, model: &Model) -> Result<Self> {
        let (inputs, layout) = match model.channels() == self.inputs.shape()[1] {
            true => (self.inputs.clone(), self.layout),
            false => (self.layout.narrow(&self.inputs, model.input_layout())?, model.input_layout()),
        };
        let parameters = self.parameters.iter().filter(|(name, _)| model.takes_parameter(name)).cloned().collect();
        Ok(Self {
            inputs,
            layout,
            parameters,
            forcing: self.forcing.clone(),
            initial: self.initial.clone(),
            effort: self.effort.clone(),
            ..*self
        })
    }

    pub fn with_request<T>(
        &self,
        rows: Range<usize>,
        time: usize,
        input: &Array,
        take: impl FnOnce(&Request<'_>) -> T,
    ) -> T {
        let frames = if self.over_rollout { self.frames as u32 } else { 0 };
        // What is carried from frame to frame starts at the step 0.
        let first_step = if self.over_rollout || self.carry > 0.0 { 0 } else { self.first_step };
        let feeds_back = (time > 0).then_some(self.layout);
        let mut request = Request::new(input)
            .rolling(Rolling { feeds_back, is_kept: self.frames > 1, follows: false, carry: self.carry, frames })
            .policy(self.policy)
            .pooled(self.pooled)
            .seed(self.seed)
            .position((self.first_sample + rows.start) as u32, first_step.wrapping_add(time as u32));
        for (name, values) in &self.parameters {
            request = request.parameter(name, &values[rows.clone()]);
        }
        let initial = self.initial.as_ref().map(|initial| initial.take_rows(rows.clone()));
        let request = initial.iter().fold(request, Request::initial);
        match &self.effort {
            Effort::Default => take(&request),
            Effort::Budget(budget) => take(&request.budget(*budget)),
            Effort::Threshold(threshold) => take(&request.threshold(*threshold)),
            Effort::Tolerance(tolerance) => take(&request.tolerance(*tolerance)),
            Effort::Uniform(depth) => take(&request.uniform(*depth)),
            Effort::Depths(depths) => take(&request.depths(&depths.take_rows(rows))),
        }
    }
}
