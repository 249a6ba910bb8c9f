//! Scores and times a model's strategies and those of its rivals, on the same frames.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::errors::{Metric, Pooling, Sums};
use super::matching::Ratio;
use super::record::{Details, Doubt, Errors, Row, Timed};
use super::strategy::{Naming, Strategy};
use super::tally::{Tally, Work};
use super::test_set::{Batch, TestSet};
use super::timer::{Subject, Timer};
use crate::engine::Effort;
use crate::error::Result;
use crate::{Device, Engine, Model};

pub struct Study {
    /// The model's engine comes first, and then its rivals'.
    pub engines: Vec<Engine>,
    pub naming: Naming,
    pub metric: Metric,
    pub seed: u64,
    /// Without a truth, rows are timed on random fields and have no errors.
    pub test: Option<TestSet>,
    /// Without it, rows are chosen on half of the test set and reported on the other half.
    pub validation: Option<TestSet>,
    pub split: Split,
    pub warnings: Vec<String>,
}

/// What rows were chosen on, and what they are reported on.
#[derive(Clone, Default, Serialize)]
pub struct Split {
    pub has_validation_set: bool,
    /// The number of trajectories that were scored for the rows' errors.
    pub trajectories: usize,
    /// A draw is a block of time, and not a whole trajectory.
    pub in_blocks: bool,
    pub validation_draws: usize,
    pub held_out_draws: usize,
    /// Each row's error on the validation draws, by its label.
    pub validation_errors: BTreeMap<String, Option<f64>>,
    /// The channels that the pooled error leaves out.
    pub constant_channels: Vec<String>,
}

impl Study {
    pub fn new(engines: Vec<Engine>, naming: Naming, seed: u64, test: Option<TestSet>) -> Self {
        let warnings = test.as_ref().map_or(Vec::new(), |test| test.warnings.clone());
        let metric = Metric::default();
        Self { engines, naming, metric, seed, test, validation: None, split: Split::default(), warnings }
    }

    /// Returns a row for each strategy. Those of `eval` have details. `tick` gets the share of the work that is done.
    pub fn score(&mut self, strategies: &[Strategy], tick: &dyn Fn(f64)) -> Result<Vec<Row>> {
        let blank = |strategy: &Strategy| Row::new(strategy, self.engines[strategy.engine].model(), self.naming);
        let mut rows = Vec::from_iter(strategies.iter().map(blank));
        let Self { engines, test: Some(test), validation, seed, warnings, .. } = self else { return Ok(rows) };
        let is_run = |row: &&mut Row| row.strategy.is_scored() && row.peer.is_none();
        let mut scored = Vec::from_iter(rows.iter_mut().filter(is_run));
        let all = test.count + validation.as_ref().map_or(0, |set| set.count);
        let mut done = 0.0;
        let mut run = |set: &mut TestSet, is_detailed: bool, warnings: &mut Vec<String>| {
            let mut tallies = vec![Tally { is_detailed, ..Tally::default() }; scored.len()];
            let mut trajectories = BTreeSet::new();
            set.each_batch(*seed, |set, batch| {
                trajectories.extend(batch.origins.iter().map(|&[sample, _]| set.trajectory(sample)));
                for (Row { strategy, .. }, tally) in scored.iter().map(|row| &**row).zip(&mut tallies) {
                    tally.add(&mut engines[strategy.engine], strategy, (set, batch), warnings)?;
                    done += batch.origins.len() as f64 / (all * scored.len()) as f64;
                    tick(done);
                }
                Ok(())
            })?;
            Result::<_>::Ok((tallies, trajectories.len()))
        };
        let chosen_on = validation.as_mut().map(|set| run(set, false, &mut Vec::new())).transpose()?;
        let (tallies, trajectories) = run(test, self.naming == Naming::Eval, warnings)?;

        let finite = tallies.iter().filter(|tally| tally.failed_at_frame.is_none());
        let totals = Vec::from_iter(finite.map(|tally| Sums::total(tally.draws.values())));
        let pooling = Pooling::of(&totals, test.rollout.is_none() && !test.data().is_steady());
        let draws = |tally: &Tally| {
            let finite = tally.draws.values().filter(|_| tally.failed_at_frame.is_none());
            Vec::from_iter(finite.map(|sums| pooling.applied(sums)))
        };
        for (index, (row, tally)) in scored.iter_mut().zip(&tallies).enumerate() {
            row.errors = Errors::of(draws(tally), chosen_on.as_ref().map(|(tallies, _)| draws(&tallies[index])));
            row.details = tally.is_detailed.then(|| Details::of(tally, &row.strategy, test, &pooling));
            row.count(tally.work, 1, self.naming);
            let failure = |frame| format!("{} is not finite from frame {frame}, so it has no error", row.label);
            warnings.extend(tally.failed_at_frame.map(failure));
        }
        let channels = test.data().channel_names().into_iter().zip(&pooling.weights);
        let most = |part: fn(&Errors) -> usize| scored.iter().map(|row| part(&row.errors)).max().unwrap_or(0);
        let validated = |row: &&mut Row| (row.label.clone(), self.metric.of(&row.errors.validation));
        self.split = Split {
            has_validation_set: validation.is_some(),
            trajectories,
            in_blocks: test.is_cut(),
            validation_draws: most(|errors| errors.validation.len()),
            held_out_draws: most(|errors| errors.held_out.len()),
            validation_errors: scored.iter().map(validated).collect(),
            constant_channels: channels.filter(|(_, weight)| **weight == 0.0).map(|(name, _)| name).collect(),
        };
        relate(&mut rows, self.naming);
        let is_undefined = |row: &Row| !row.errors.all.is_empty() && self.metric.of(&row.errors.all).is_none();
        if rows.len() > 1 && rows.iter().any(is_undefined) {
            let name = self.metric.name();
            self.warnings.push(format!(
                "the {name} is undefined on this data, whose divisor is about zero; choose another --metric"
            ));
        }
        Ok(rows)
    }

    /// Returns the rows, with times at one batch size for those that are `wanted` and stayed finite.
    pub fn time(
        &mut self,
        rows: &[Row],
        wanted: impl Fn(&Strategy) -> bool,
        (timer, batch): (&Timer, usize),
        tick: &dyn Fn(f64),
    ) -> Result<Vec<Row>> {
        let is_timed = |row: &Row| {
            wanted(&row.strategy) && row.details.as_ref().is_none_or(|details| details.failed_at_frame.is_none())
        };
        let strategies = Vec::from_iter(rows.iter().filter(|row| is_timed(row)).map(|row| &row.strategy));
        let first = match &mut self.test {
            Some(test) => test.first_batch(batch, self.seed)?,
            None => Batch::random(self.engines[0].model(), batch, self.seed)?,
        };
        let Self { engines, test, warnings, .. } = self;
        let mut subject = Subject { engines, strategies: &strategies, first: &first, set: test.as_mut(), warnings };
        let times = timer.time(&mut subject, tick)?;

        let mut rows = rows.to_vec();
        for (row, (timed, work)) in rows.iter_mut().filter(|row| is_timed(row)).zip(times) {
            row.count(if row.work.predictions > 0.0 { row.work } else { work }, batch, self.naming);
            row.timed = Some(timed);
            // An export is timed on the CPU, which says nothing of another device.
            row.slowdown.take_if(|_| self.engines[0].device() != Device::Cpu);
        }
        self.warnings.extend(noise_warning(&rows, batch));
        Ok(rows)
    }
}

impl Row {
    /// Makes a row of which nothing has been measured yet.
    pub fn new(strategy: &Strategy, model: &Model, naming: Naming) -> Self {
        let exported = |runtime: &str| model.manifest.recipe["export"][runtime].as_f64();
        Self {
            label: strategy.label(model, naming),
            model: model.name().to_owned(),
            mode: strategy.mode(naming),
            rival: strategy.engine > 0,
            peer: strategy.peer.clone(),
            policy: matches!(strategy.effort, Effort::Budget(_)).then(|| strategy.policy.to_string()),
            pooled: strategy.pooled,
            on_windows: strategy.on_windows,
            given_depths: matches!(strategy.effort, Effort::Depths(_)),
            budget: 0.0,
            threshold: if let Effort::Threshold(threshold) = strategy.effort { Some(threshold) } else { None },
            refine_flops: 0,
            total_flops: 0,
            errors: Errors::default(),
            details: None,
            timed: None,
            strategy: strategy.clone(),
            work: Work::default(),
            stands_for_rival: strategy.engine > 0 && strategy.is_deepest(model),
            slowdown: exported("engine_ms").zip(exported("module_ms")).map(|(engine, module)| engine / module),
        }
    }

    /// A benchmark's row has the budget that was asked for, which whole steps may not quite meet.
    fn count(&mut self, work: Work, batch: usize, naming: Naming) {
        self.work = work;
        self.refine_flops = (work.refine_flops / work.predictions * batch as f64).round() as u64;
        self.total_flops = (work.flops() * batch as f64).round() as u64;
        self.budget = match self.strategy.effort {
            Effort::Budget(budget) if naming == Naming::Bench => budget,
            _ => work.mean_steps(),
        };
    }
}

/// Fills in the figures that come from other rows. A peer computes what the engine does, so it has the same errors.
fn relate(rows: &mut [Row], naming: Naming) {
    let base = rows.iter().find(|row| row.strategy.is_base()).map_or(Vec::new(), |base| base.errors.all.clone());
    for index in 0..rows.len() {
        let (earlier, [row, ..]) = rows.split_at_mut(index) else { unreachable!("the index is that of a row") };
        let in_engine = earlier.iter().find(|other| other.strategy.engine == row.strategy.engine);
        if let Some(in_engine) = in_engine.filter(|_| row.peer.is_some()) {
            row.errors = in_engine.errors.clone();
            row.details = in_engine.details.clone();
            row.count(in_engine.work, 1, naming);
        }
        if let Some((details, share)) = row.details.as_mut().zip(Ratio::of(Metric::Error, &row.errors.all, &base)) {
            details.share_of_base = Some(share.value);
            details.share_interval = share.interval;
        }
    }
}

fn noise_warning(rows: &[Row], batch: usize) -> Option<String> {
    let doubted =
        |doubt: Doubt| rows.iter().filter(move |row| row.timed.as_ref().is_some_and(|t| t.doubt == Some(doubt)));
    if let Some(&Timed { cpu_share: Some(share), .. }) = doubted(Doubt::BusyMachine).find_map(|row| row.timed.as_ref())
    {
        return Some(format!(
            "times at batch {batch} are noisy, since the machine is busy and gave the threads only {:.0}% of the time; \
             stop other work, or use fewer --threads",
            100.0 * share
        ));
    }
    let labels = Vec::from_iter(doubted(Doubt::Noisy).map(|row| row.label.as_str())).join("; ");
    (!labels.is_empty())
        .then(|| format!("times at batch {batch} are noisy ({labels}); stop other work, or add --rounds"))
}
