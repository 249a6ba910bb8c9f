//! The inputs that a model is measured on and their true frames, read a piece at a time.

use std::ops::Range;

use super::errors::increment_weights;
use super::solved::{self, SEED, Set, SpreadPairs};
use crate::data::{DataSet, PIECE_VALUES};
use crate::domain::{Array, pieces};
use crate::engine::rollout::Job;
use crate::error::Result;
use crate::model::equation::Equation;
use crate::pde::Frames;
use crate::random::Stream;
use crate::{Engine, Model, Request};

/// Fewer trajectories are each cut into blocks of time, so that there are twice this many draws.
const MIN_TRAJECTORIES: usize = 8;
/// More trajectories share draws, so that memory does not grow with a file.
const MAX_DRAWS: usize = 1024;

pub struct TestSet {
    data: DataSet,
    /// The frames of each rollout. Without them, each pair of frames is predicted from the truth.
    pub rollout: Option<usize>,
    /// The number of pairs or rollouts.
    pub count: usize,
    /// The most pairs that are held at once.
    piece: usize,
    /// Sample j of the data comes from trajectory j modulo this.
    trajectories: usize,
    pub increment_weights: Vec<f64>,
    /// Some frames of a batch's rollouts, as `[sample and frame, channel, *space]`, after their samples and times.
    held: Option<([Range<usize>; 2], Array)>,
    pub warnings: Vec<String>,
}

/// Some samples of the data, and the frames in them that predictions start from.
pub struct Piece {
    samples: Range<usize>,
    starts: Range<usize>,
    /// The numbers that the pairs or rollouts which are taken have in the whole set.
    taken: Range<usize>,
}

/// Some inputs, as a job that each strategy then adapts.
pub struct Batch {
    pub job: Job,
    /// Each input's sample of the data, and its first frame there.
    pub origins: Vec<[usize; 2]>,
    /// The frame that follows each input, where the batch is one of pairs.
    pub truth: Option<Array>,
}

impl TestSet {
    /// Takes at most `limit` of a file's pairs, spread evenly over it.
    pub fn pairs(mut data: DataSet, limit: usize) -> Result<Self> {
        let channels = data.input_channels().max(data.target_channels().unwrap_or(0));
        Ok(Self {
            rollout: None,
            count: limit.min(data.samples() * data.steps()),
            piece: (PIECE_VALUES / channels / data.grid().iter().product::<usize>()).max(1),
            trajectories: data.samples(),
            increment_weights: increment_weights(&mut data)?,
            held: None,
            warnings: data.warnings().to_vec(),
            data,
        })
    }

    /// Takes a rollout from the start of each trajectory.
    pub fn rollouts(data: DataSet, frames: usize) -> Result<Self> {
        let count = data.samples();
        let piece = Engine::comfortable_batch(data.grid());
        Ok(Self { rollout: Some(frames), count, piece, ..Self::pairs(data, 0)? })
    }

    /// Takes the equation's own pairs, or at most `limit` of them. Those of a small family are one piece.
    pub fn built_in(model: &Model, equation: Equation, set: Set, limit: Option<usize>) -> Result<Self> {
        if let Frames::Fixed(frames) = equation.family().frames {
            let limit = limit.unwrap_or(usize::MAX);
            let data = solved::trajectories(model, equation, set, limit.div_ceil(frames), frames)?;
            return Ok(Self { piece: usize::MAX, warnings: Vec::new(), ..Self::pairs(data, set.share(limit))? });
        }
        let SpreadPairs { data, trajectories, warning } = SpreadPairs::new(model, equation, set, limit)?;
        Ok(Self { trajectories, warnings: Vec::from_iter(warning), ..Self::pairs(data, usize::MAX)? })
    }

    pub fn data(&self) -> &DataSet {
        &self.data
    }

    pub fn frames(&self) -> usize {
        self.rollout.unwrap_or(1)
    }

    /// Returns the fewest batches of this size that cover the set.
    pub fn batches(&self, size: usize) -> usize {
        self.count.div_ceil(size.min(self.piece))
    }

    pub fn trajectory(&self, sample: usize) -> usize {
        sample % self.trajectories
    }

    /// Whether a draw is a block of time, and not a whole trajectory.
    pub fn is_cut(&self) -> bool {
        self.trajectories < MIN_TRAJECTORIES && self.length() > 1
    }

    /// Counts the frames of a trajectory that are predicted.
    fn length(&self) -> usize {
        self.rollout.unwrap_or(self.data.samples().div_ceil(self.trajectories) * self.data.steps())
    }

    /// Returns the independent draw that a frame of a sample belongs to.
    pub fn draw(&self, sample: usize, frame: usize) -> usize {
        let trajectory = self.trajectory(sample);
        if !self.is_cut() {
            return trajectory * MAX_DRAWS / self.trajectories;
        }
        let blocks = (2 * MIN_TRAJECTORIES).div_ceil(self.trajectories);
        let time = sample / self.trajectories * self.data.steps() + frame;
        trajectory * blocks + time * blocks / self.length()
    }

    pub fn pieces(&self) -> impl Iterator<Item = Piece> + use<> {
        let &Self { count, piece, .. } = self;
        let samples = self.data.samples();
        let steps = if self.rollout.is_some() { 1 } else { self.data.steps() };
        let taken_before = move |sample: usize, start: usize| {
            ((sample * steps + start) as u128 * count as u128 / (samples * steps) as u128) as usize
        };
        let all = pieces(0..samples, (piece / steps).max(1)).flat_map(move |samples| {
            pieces(0..steps, piece).map(move |starts| Piece {
                taken: taken_before(samples.start, starts.start)..taken_before(samples.end - 1, starts.end),
                samples: samples.clone(),
                starts,
            })
        });
        all.filter(|piece| !piece.taken.is_empty())
    }

    /// Pairs are shuffled, so that any batch mixes early and late ones.
    pub fn read(&mut self, Piece { samples, starts, taken }: Piece, seed: u64) -> Result<Batch> {
        let mut pairs = Vec::from_iter(0..samples.len() * starts.len());
        let mut truth = None;
        if self.rollout.is_none() {
            Stream::new(SEED, u64::MAX).shuffle(&mut pairs);
            pairs.truncate(taken.len());
            truth = Some(self.read_truth(samples.clone(), starts.clone())?.take_rows(pairs.iter().copied()));
        }
        let data = &mut self.data;
        let stored = data.read_with_statics(samples.clone(), starts.start..starts.end + data.history() - 1)?;
        let mut inputs = Vec::new();
        pairs.iter().for_each(|pair| data.stack(&stored, pair / starts.len(), pair % starts.len(), &mut inputs));
        let inputs = Array::new([&[pairs.len(), data.input_channels()], data.grid()].concat(), inputs)?;
        let origin = |pair: &usize| [samples.start + pair / starts.len(), starts.start + pair % starts.len()];
        let origins = Vec::from_iter(pairs.iter().map(origin));
        let each = data.steps() + 1;
        let firsts = origins.iter().map(|&[sample, _]| sample * each);
        let job = Job {
            forcing: data.read_forcing(firsts, self.rollout.unwrap_or(1), &[])?,
            parameters: data.parameters_of(origins.iter().map(|&[sample, _]| sample)),
            layout: data.input_layout(),
            first_sample: taken.start,
            seed,
            ..Job::new(inputs, self.frames())
        };
        Ok(Batch { job, origins, truth })
    }

    /// Gives `take` the whole set in batches of a comfortable size. Each piece is read once.
    pub fn each_batch(&mut self, seed: u64, mut take: impl FnMut(&mut Self, &Batch) -> Result<()>) -> Result<()> {
        let size = Engine::comfortable_batch(self.data.grid());
        for piece in self.pieces() {
            let piece = self.read(piece, seed)?;
            pieces(0..piece.origins.len(), size).try_for_each(|rows| take(self, &piece.part(rows)))?;
        }
        Ok(())
    }

    /// Returns what some rows of a batch should predict at a time, as `[sample, channel, *space]`.
    pub fn truth(&mut self, batch: &Batch, rows: Range<usize>, time: usize) -> Result<Array> {
        if let Some(truth) = &batch.truth {
            return Ok(truth.take_rows(rows));
        }
        let samples = batch.origins[0][0]..batch.origins[0][0] + batch.origins.len();
        if !self.held.as_ref().is_some_and(|([held, times], _)| *held == samples && times.contains(&time)) {
            self.held = None;
            let values = samples.len() * self.data.channels() * self.data.grid().iter().product::<usize>();
            let times = time..self.frames().min(time + (PIECE_VALUES / values).max(1));
            self.held = Some(([samples.clone(), times.clone()], self.read_truth(samples, times)?));
        }
        let ([_, times], frames) = self.held.as_ref().expect("the frame is held");
        Ok(frames.take_rows(rows.map(|row| row * times.len() + time - times.start)))
    }

    /// Returns `[sample and frame, channel, *space]`.
    pub fn read_truth(&mut self, samples: Range<usize>, times: Range<usize>) -> Result<Array> {
        let frames = self.data.read_truth(samples, times)?;
        let shape = [&[frames.shape()[0] * frames.shape()[1]], &frames.shape()[2..]].concat();
        frames.reshaped(shape)
    }

    pub fn first_batch(&mut self, samples: usize, seed: u64) -> Result<Batch> {
        let piece = self.pieces().next().expect("there is a pair");
        Ok(self.read(piece, seed)?.part(0..samples))
    }
}

impl Batch {
    pub fn without_truth(job: Job) -> Self {
        Self { origins: (0..job.inputs.shape()[0]).map(|sample| [sample, 0]).collect(), job, truth: None }
    }

    /// Makes random inputs in the range of the training data, for a model that has no test set.
    pub fn random(model: &Model, samples: usize, seed: u64) -> Result<Self> {
        let mut inputs = Array::zeros([&[samples, model.channels()], model.grid()].concat())?;
        let mut random = Stream::new(SEED, 0);
        let planes = inputs.values_mut().chunks_mut(model.grid().iter().product());
        for (plane, channel) in planes.zip(model.input_channels().cycle()) {
            let [least, greatest] = channel.range.unwrap_or([-1.0, 1.0]);
            plane.fill_with(|| random.uniform(least, greatest) as f32);
        }
        Ok(Self::without_truth(Job { seed, layout: model.input_layout(), ..Job::new(inputs, 1) }))
    }

    /// Adds the truth to a request, for the oracle.
    pub fn with_truth<'a>(&'a self, request: &Request<'a>) -> Request<'a> {
        self.truth.iter().fold(request.clone(), Request::truth)
    }

    /// Returns the newest frame of one input. A frame has `values` values.
    pub fn newest(&self, row: usize, values: usize) -> &[f32] {
        self.job.layout.newest(self.job.inputs.rows().nth(row).expect("the batch has this row"), values)
    }

    /// Takes some of the rows, starting again from the first where they run out.
    pub fn part(&self, rows: Range<usize>) -> Self {
        let wrapped = || rows.clone().map(|row| row % self.origins.len());
        let values_of = |values: &[f32]| wrapped().map(|row| values[row]).collect();
        let job = Job {
            inputs: self.job.inputs.take_rows(wrapped()),
            parameters: self.job.parameters.iter().map(|(name, values)| (name.clone(), values_of(values))).collect(),
            forcing: self.job.forcing.iter().map(|forcing| forcing.of_samples(wrapped())).collect(),
            first_sample: self.job.first_sample + rows.start,
            ..self.job.first_alone()
        };
        let origins = wrapped().map(|row| self.origins[row]).collect();
        Self { job, origins, truth: self.truth.as_ref().map(|truth| truth.take_rows(wrapped())) }
    }
}
