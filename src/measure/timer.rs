//! The timer of `bench` and `eval`.
//!
//! Rows take turns, so that a change in the machine's speed affects them alike. A row whose work depends on the data
//! is timed on every frame that was scored, and its time is the mean of the frames' medians. The other rows take their
//! turns on a few of those frames, spread over the set.

use std::time::{Duration, Instant};

use cpu_time::ThreadTime;
use rayon::ThreadPool;

use super::record::{Doubt, Setting, Timed};
use super::statistics::mean;
use super::strategy::Strategy;
use super::tally::Work;
use super::test_set::{Batch, TestSet};
use super::times::{MAX_ROUNDS, MIN_ROUNDS, Times};
use crate::backend::{Conditions, Timing};
use crate::engine::rollout::Job;
use crate::error::{Error, Result};
use crate::{Array, Device, Engine};

/// From this many frames on, fewer rounds of each give as sure a mean.
const MANY_FRAMES: usize = 8;
const ROUNDS_OF_MANY: usize = 3;
/// A time is noisy if the interval of its median is wider than this share of it.
const MAX_WIDTH: f64 = 0.1;
/// The machine is busy if it gives the threads less than this share of the time.
const MIN_CPU_SHARE: f64 = 0.9;
/// A probe lasts several of the scheduler's time slices.
const PROBE: Duration = Duration::from_millis(20);
const BETWEEN_PROBES: Duration = Duration::from_millis(200);

/// Gives the milliseconds that another runtime takes for a strategy's job.
pub type Peer = fn(&Strategy, &Job) -> Result<f64>;

pub struct Timer {
    /// Without a number of rounds, timing takes about `duration`.
    pub rounds: Option<usize>,
    pub duration: Duration,
    pub conditions: Conditions,
    /// It has as many threads as an engine on the CPU.
    pub pool: ThreadPool,
    pub peer: Peer,
}

/// One row's times so far.
struct Series<'a> {
    strategy: &'a Strategy,
    /// The rounds of each frame. A row whose work is the same on every frame has them all in one.
    frames: Vec<Vec<Timing>>,
    work: Work,
    arena_bytes: usize,
    /// After a rollout's first frame, an adaptive row goes on from its own `latest` prediction.
    input: Option<Job>,
    latest: Option<Array>,
}

/// What is timed: the `first` batch and, for rows whose work depends on the data, all of the `set`.
pub struct Subject<'a> {
    pub engines: &'a mut [Engine],
    pub strategies: &'a [&'a Strategy],
    pub first: &'a Batch,
    pub set: Option<&'a mut TestSet>,
    pub warnings: &'a mut Vec<String>,
}

impl Timer {
    /// Times each strategy, and counts the work that it did. Times that were disturbed are taken once more.
    /// `tick` gets the share of an attempt that is done.
    pub fn time(&self, subject: &mut Subject<'_>, tick: &dyn Fn(f64)) -> Result<Vec<(Timed, Work)>> {
        let is_disturbed = |(timed, _): &(Timed, Work)| matches!(timed.doubt, Some(Doubt::BusyMachine | Doubt::Noisy));
        let is_watched = !self.has_too_few_rounds() && !matches!(subject.engines[0].device(), Device::Cuda(_));
        // On a machine that is busy already, a first attempt would be wasted.
        if is_watched && (0..3).all(|_| self.cpu_share() < MIN_CPU_SHARE) {
            std::thread::sleep(BETWEEN_PROBES);
        } else {
            let rows = self.attempt(subject, is_watched, tick)?;
            if !rows.iter().any(is_disturbed) {
                return Ok(rows);
            }
        }
        self.attempt(subject, is_watched, tick)
    }

    fn has_too_few_rounds(&self) -> bool {
        self.rounds.is_some_and(|rounds| rounds < MIN_ROUNDS)
    }

    fn attempt(&self, subject: &mut Subject<'_>, is_watched: bool, tick: &dyn Fn(f64)) -> Result<Vec<(Timed, Work)>> {
        let Subject { engines, strategies, first, set, warnings } = subject;
        // Planning every program first lets the arena reach its size before anything warms up in it.
        for strategy in *strategies {
            let engine = &mut engines[strategy.engine];
            strategy.with_request(&one_frame(strategy, engine, &first.job)?, |request| engine.planned(request))?;
        }
        let mut rows = Vec::from_iter(strategies.iter().map(|strategy| Series::new(strategy)));
        for row in rows.iter_mut().filter(|row| !row.strategy.is_adaptive()) {
            row.begin_frame(engines, &first.job, warnings)?;
        }
        let size = first.origins.len();
        let set = set.as_deref_mut().filter(|_| strategies.iter().any(|strategy| strategy.is_adaptive()));
        let frames = set.as_ref().map_or(1, |set| set.batches(size) * set.frames());
        let rounds = self.rounds.map_or_else(|| self.rounds_in_time(engines, strategies, &first.job), Ok)?;
        let least = rounds.min(if frames < MANY_FRAMES { MIN_ROUNDS } else { ROUNDS_OF_MANY });
        let repeats = rounds.div_ceil(frames).max(least);
        let spacing = (frames / rounds.div_ceil(repeats).max(least)).max(1);

        let mut shares = Vec::from_iter(is_watched.then(|| self.cpu_share()));
        let mut probed = Instant::now();
        let mut done: usize = 0;
        let mut time_batch = |batch: &Job, length: usize| -> Result<()> {
            for time in 0..length {
                for row in rows.iter_mut().filter(|row| row.strategy.is_adaptive()) {
                    row.move_on(engines, batch, time)?;
                    row.begin_frame(engines, batch, warnings)?;
                }
                for round in 1..=repeats {
                    self.round(engines, &mut rows, batch, done.is_multiple_of(spacing))?;
                    if is_watched && probed.elapsed() > BETWEEN_PROBES {
                        shares.push(self.cpu_share());
                        probed = Instant::now();
                    }
                    tick(((done * repeats + round) as f64 / (frames * repeats) as f64).min(1.0));
                }
                done += 1;
            }
            Ok(())
        };
        match set {
            None => time_batch(&first.job, 1)?,
            Some(set) => set.pieces().try_for_each(|piece| {
                let piece = set.read(piece, first.job.seed)?;
                let mut starts = (0..piece.origins.len()).step_by(size);
                starts.try_for_each(|start| time_batch(&piece.part(start..start + size).job, set.frames()))
            })?,
        }
        shares.extend((0..2).filter(|_| is_watched).map(|_| self.cpu_share()));
        let cpu_share = is_watched.then(|| Times::from_iter(shares).median());
        let summary =
            |row: &Series<'_>| (self.summary(&mut engines[row.strategy.engine], row, size, cpu_share), row.work);
        Ok(rows.iter().map(summary).collect())
    }

    /// Gives a turn to each adaptive row and, if the round `is_full`, to the others too.
    fn round(&self, engines: &mut [Engine], rows: &mut [Series<'_>], batch: &Job, is_full: bool) -> Result<()> {
        let has_peers = rows.iter().any(|row| row.strategy.peer.is_some());
        for row in rows.iter_mut().filter(|row| is_full || row.strategy.is_adaptive()) {
            let input = row.input.as_ref().unwrap_or(batch);
            // Waiting for a peer cools the caches and the clocks.
            if is_full && has_peers && row.strategy.peer.is_none() {
                self.turn(engines, row.strategy, input)?;
            }
            let timing = self.turn(engines, row.strategy, input)?;
            row.frames.last_mut().expect("a frame was begun").push(timing);
        }
        Ok(())
    }

    fn rounds_in_time(&self, engines: &mut [Engine], strategies: &[&Strategy], batch: &Job) -> Result<usize> {
        let start = Instant::now();
        strategies.iter().try_for_each(|strategy| self.turn(engines, strategy, batch).map(drop))?;
        Ok((self.duration.div_duration_f64(start.elapsed()) as usize).clamp(MIN_ROUNDS, MAX_ROUNDS))
    }

    fn turn(&self, engines: &mut [Engine], strategy: &Strategy, batch: &Job) -> Result<Timing> {
        if strategy.peer.is_some() {
            return Ok(Timing { total_ms: (self.peer)(strategy, batch)?, ..Timing::default() });
        }
        let engine = &mut engines[strategy.engine];
        let conditions = Conditions { no_graph: self.conditions.no_graph || strategy.no_graph, ..self.conditions };
        strategy.with_request(&one_frame(strategy, engine, batch)?, |request| engine.time(request, conditions))
    }

    /// Spins on every thread for a moment, and returns their CPU time over the wall's. A prediction cannot show this,
    /// since its threads may rightly wait for each other.
    fn cpu_share(&self) -> f64 {
        let start = Instant::now();
        let shares = self.pool.broadcast(|_| {
            let own = ThreadTime::now();
            while start.elapsed() < PROBE {}
            own.elapsed().div_duration_f64(start.elapsed())
        });
        mean(&shares)
    }

    fn summary(&self, engine: &mut Engine, series: &Series<'_>, batch: usize, cpu_share: Option<f64>) -> Timed {
        let strategy = series.strategy;
        let refine = series.times(|timing| timing.refine_ms);
        let total = series.times(|timing| timing.total_ms);
        // A mean of many medians is surer than any one. The half allows for the few rounds that each has.
        let narrowing = (series.frames.len() as f64 / 2.0).max(1.0).sqrt();
        let interval = |times: &Times| times.interval().map(|end| times.median() + (end - times.median()) / narrowing);
        let [low, high] = interval(&total);
        let rounds = series.frames.iter().map(Vec::len).sum();
        let doubts = [
            (self.has_too_few_rounds(), Doubt::TooFewRounds),
            (cpu_share.is_some_and(|share| share < MIN_CPU_SHARE), Doubt::BusyMachine),
            (high - low > MAX_WIDTH * total.median(), Doubt::Noisy),
        ];
        Timed {
            batch,
            batching: strategy.batching,
            graph: matches!(engine.device(), Device::Cuda(_)) && !self.conditions.no_graph && !strategy.no_graph,
            cache: if self.conditions.cold { "cold" } else { "warm" },
            arena_bytes: series.arena_bytes,
            refine_ms: refine.median(),
            total_ms: total.median(),
            copy_ms: series.times(|timing| timing.copy_ms).median(),
            refine_p5_ms: refine.quantile(0.05),
            refine_p95_ms: refine.quantile(0.95),
            total_p5_ms: total.quantile(0.05),
            total_p95_ms: total.quantile(0.95),
            refine_interval_ms: interval(&refine),
            total_interval_ms: [low, high],
            refine_spread: refine.spread(),
            rounds,
            timed_batches: series.frames.len(),
            cpu_share,
            doubt: doubts.into_iter().find_map(|(applies, doubt)| applies.then_some(doubt)),
            share_of_peak: None,
            realised_share: None,
            break_even_budget: None,
            setting: Setting::of(engine),
        }
    }
}

/// A frame is timed several times over, so it can carry nothing from the one before.
fn one_frame(strategy: &Strategy, engine: &Engine, batch: &Job) -> Result<Job> {
    Ok(Job { frames: 1, carry: 0.0, over_rollout: false, ..strategy.job(engine.model(), batch)? })
}

impl<'a> Series<'a> {
    fn new(strategy: &'a Strategy) -> Self {
        Self { strategy, frames: Vec::new(), work: Work::default(), arena_bytes: 0, input: None, latest: None }
    }

    /// Makes the input of the frame at `time` of a batch's rollout.
    fn move_on(&mut self, engines: &[Engine], batch: &Job, time: usize) -> Result<()> {
        self.input.take_if(|_| time == 0);
        if let Some(latest) = self.latest.take().filter(|_| time > 0) {
            let input = self.input.take().map_or_else(|| batch.for_model(engines[self.strategy.engine].model()), Ok)?;
            self.input.insert(input).advance(&latest);
        }
        Ok(())
    }

    /// Warms up on a frame, and counts its work. A rollout that was scored in other batches may not stay finite here,
    /// and then stays at its last input.
    fn begin_frame(&mut self, engines: &mut [Engine], batch: &Job, warnings: &mut Vec<String>) -> Result<()> {
        let engine = &mut engines[self.strategy.engine];
        let job = one_frame(self.strategy, engine, self.input.as_ref().unwrap_or(batch))?;
        self.frames.push(Vec::new());
        let prediction = match self.strategy.with_request(&job, |request| engine.predict(request)) {
            Err(Error::Numerical(_)) if self.input.is_some() => return Ok(()),
            outcome => outcome?,
        };
        prediction.note_warnings(warnings);
        let program = self.strategy.with_request(&job, |request| engine.counted(request))?;
        self.work.add(&program, prediction.steps.values(), batch.inputs.shape()[0]);
        self.arena_bytes = self.arena_bytes.max(program.arena_bytes);
        self.latest = (batch.frames > 1).then_some(prediction.field);
        Ok(())
    }

    /// Each entry is the mean over the frames of their rounds of one rank, so the median is the mean of their medians.
    fn times(&self, part: fn(&Timing) -> f64) -> Times {
        let ranked = Vec::from_iter(self.frames.iter().map(|rounds| Times::from_iter(rounds.iter().map(part)).0));
        let of_rank = |rank: usize| mean(&Vec::from_iter(ranked.iter().map(|times| times[rank])));
        (0..ranked[0].len()).map(of_rank).collect()
    }
}
