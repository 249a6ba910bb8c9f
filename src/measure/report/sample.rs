//! The one trajectory that a page shows and times.

use std::time::{Duration, Instant};

use super::{Gallery, Recorder, Stages};
use crate::backend::Conditions;
use crate::compile::cost::uniform_flops;
use crate::data::DataSet;
use crate::engine::Effort;
use crate::engine::rollout::Job;
use crate::error::Result;
use crate::measure::strategy::Strategy;
use crate::measure::test_set::TestSet;
use crate::measure::times::Times;
use crate::{Device, Engine, Model, Policy, Request};

/// Without a set number of rounds, each timing has one, and more for this long.
const DURATION: Duration = Duration::from_millis(200);
const MAX_ROUNDS: usize = 100;
/// Warming up is no measurable part of a round that takes this long, so a first one counts.
const LONG_ROUND: Duration = Duration::from_secs(1);
/// The work that a page may spend on strategies that no one asked for, in each of its parts.
const SPARE_CPU_FLOPS: f64 = 5e10;
const SPARE_GPU_FLOPS: f64 = 5e13;

pub struct ReportSample {
    /// The job of one sample.
    pub job: Job,
    pub truth: Option<DataSet>,
    /// The rounds of each timing. Without a number they go on for a moment.
    pub rounds: Option<usize>,
}

impl ReportSample {
    /// The first trajectory of `truth` for at most `frames` frames, or else one frame from a random field.
    pub fn new(model: &Model, truth: Option<DataSet>, frames: usize, seed: u64) -> Result<Self> {
        let Some(mut truth) = truth.map(DataSet::first_alone) else {
            let job = Job { seed, layout: model.input_layout(), ..Job::new(TestSet::built_in(model, 1, 1)?.inputs, 1) };
            return Ok(Self { job, truth: None, rounds: None });
        };
        let (inputs, parameters) = truth.read_inputs(0..1)?;
        let job = Job { parameters, seed, layout: truth.input_layout(), ..Job::new(inputs, frames.min(truth.steps())) };
        Ok(Self { job, truth: Some(truth), rounds: None })
    }

    /// Predicts the trajectory by one strategy. Where that stops being finite, the frames before are shown.
    pub fn gallery(&mut self, engine: &mut Engine, strategy: &Strategy) -> Result<Option<Gallery>> {
        let job = self.job_for(engine, strategy)?;
        let mut recorder = Recorder::new(&job);
        engine.roll_out(&job, |first, time, prediction| {
            recorder.take(first, time, &prediction);
            Ok(())
        })?;
        recorder.gallery(engine, self.truth.as_mut(), &strategy.describe().0)
    }

    /// Whether a page can afford to predict this many frames by each of these strategies, as far as their FLOPs tell.
    pub fn affords(&self, engine: &Engine, strategies: &[Strategy], frames: usize) -> Result<bool> {
        let model = engine.model();
        let (base, step) = uniform_flops(model)?;
        let steps = |strategy: &Strategy| match strategy.effort {
            Effort::Uniform(depth) => depth as f64,
            Effort::Budget(budget) => budget,
            Effort::Default | Effort::Threshold(_) | Effort::Tolerance(_) | Effort::Depths(_) => {
                model.max_depth() as f64
            }
        };
        let [cells, own_cells] =
            [&self.job.inputs.shape()[2..], model.grid()].map(|grid| grid.iter().product::<usize>());
        let on_own_grid: f64 = strategies.iter().map(|strategy| base as f64 + steps(strategy) * step as f64).sum();
        let spare = if matches!(engine.device(), Device::Cuda(_)) { SPARE_GPU_FLOPS } else { SPARE_CPU_FLOPS };
        Ok(on_own_grid * frames as f64 * cells as f64 / own_cells as f64 <= spare)
    }

    /// The median time of each stage of the first frame, for each strategy.
    pub fn profiles(&self, engine: &mut Engine, strategies: &[Strategy]) -> Result<Vec<Stages>> {
        let profile = |strategy: &Strategy| {
            let job = self.job_for(engine, strategy)?;
            job.with_request(0..1, 0, &job.inputs, |request| {
                let (_, program) = engine.planned(request)?;
                let series = self.rounds(|| engine.time_kernels(request))?;
                let median = |kernel: usize| Times::from_iter(series.iter().map(|times| times[kernel])).median();
                Ok(Stages::new(strategy.describe().0, &program, median))
            })
        };
        strategies.iter().map(profile).collect()
    }

    /// The median milliseconds of the first frame, with the strategies taking turns. The oracle cannot be run for real,
    /// and a tolerance's time depends on the sample, so those have none.
    pub fn times(&self, engines: &mut [Engine], strategies: &[Option<Strategy>]) -> Result<Vec<Option<f64>>> {
        let timed = |strategy: &&Strategy| {
            strategy.policy != Policy::Oracle && !matches!(strategy.effort, Effort::Tolerance(_))
        };
        let entry = |strategy: &Strategy| Ok((strategy.engine, self.job_for(&engines[strategy.engine], strategy)?));
        let entries = strategies.iter().map(|strategy| strategy.as_ref().filter(timed).map(entry).transpose());
        let entries: Vec<_> = entries.collect::<Result<_>>()?;
        let mut time = |(engine, job): &(usize, Job)| {
            let time = |request: &Request<'_>| engines[*engine].time(request, Conditions::default());
            job.with_request(0..1, 0, &job.inputs, time).map(|timing| timing.total_ms)
        };
        let round = || entries.iter().map(|entry| entry.as_ref().map(&mut time).transpose()).collect();
        let series: Vec<Vec<Option<f64>>> = self.rounds(round)?;
        let median =
            |strategy: usize| Some(series.iter().map(|times| times[strategy]).collect::<Option<Times>>()?.median());
        Ok((0..strategies.len()).map(median).collect())
    }

    fn job_for(&self, engine: &Engine, strategy: &Strategy) -> Result<Job> {
        Ok(strategy.applied(self.job.first_alone().for_model(engine.model())?))
    }

    /// The results of the rounds that count. A first one plans and warms up.
    fn rounds<T>(&self, mut round: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
        let start = Instant::now();
        let first = round()?;
        if self.rounds.is_none() && start.elapsed() > LONG_ROUND {
            return Ok(vec![first]);
        }
        let start = Instant::now();
        let mut results = vec![round()?];
        while results.len() < self.rounds.unwrap_or(if start.elapsed() < DURATION { MAX_ROUNDS } else { 0 }) {
            results.push(round()?);
        }
        Ok(results)
    }
}
