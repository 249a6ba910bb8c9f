//! The question that a user brings: how much faster than a baseline is this model, at no more error?

use serde::Serialize;

use super::errors::Metric;
use super::matching::{Match, cheapest, least, most_accurate};
use super::record::{Doubt, Row};

/// Two engines of one model can differ by a few per cent throughout a run, which no interval shows.
const MIN_SPEED_UP: f64 = 1.05;
/// One export's times are too rough to show a smaller slowdown.
const MIN_SLOWDOWN: f64 = 1.25;

/// Only the first claims a speed-up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Faster,
    /// The errors match, and the speed-up's interval reaches down to about one or below.
    NoFaster,
    MoreError,
    /// The row has no more error, but the interval does not bear that out.
    Unproven,
    /// A second metric finds more error.
    Disputed,
    /// The times cannot be trusted.
    Withheld,
    /// The times are sound, but no error was measured.
    NoTruth,
}

/// A baseline's time over a row's.
#[derive(Clone, Serialize)]
pub struct SpeedUp {
    pub speed_up: f64,
    pub speed_up_interval: [f64; 2],
    pub doubt: Option<Doubt>,
    /// How many times as long the baseline took in the engine as in PyTorch, by its export, if that is notably longer
    /// and it was not timed in PyTorch here.
    pub rival_slowdown: Option<f64>,
}

impl SpeedUp {
    /// The baseline's time is the geometric mean of some of `all` the rows', each with its weight. `other_width` is
    /// what else the logarithm may be off by.
    pub fn of(row: &Row, baseline: &[(f64, &Row)], other_width: f64, all: &[Row]) -> Option<Self> {
        let mut speed_up = 1.0;
        let mut squared_width = other_width.powi(2);
        let mut doubt = None;
        let mut slowdown = 1.0;
        for &(power, one) in [(-1.0, row)].iter().chain(baseline) {
            let timed = one.timed.as_ref()?;
            let [low, high] = timed.total_interval_ms;
            speed_up *= timed.total_ms.powf(power);
            squared_width += (power * (high / low).ln() / 2.0).powi(2);
            doubt = doubt.or(timed.doubt);
            let has_peer = all.iter().any(|other| other.strategy.engine == one.strategy.engine && other.peer.is_some());
            slowdown *= one.slowdown.filter(|_| one.rival && !has_peer).map_or(1.0, |own| own.max(1.0).powf(power));
        }
        let reach = squared_width.sqrt().exp();
        let rival_slowdown = (slowdown >= MIN_SLOWDOWN).then_some(slowdown);
        Some(Self { speed_up, speed_up_interval: [speed_up / reach, speed_up * reach], doubt, rival_slowdown })
    }

    /// Returns the verdict, given that the errors match.
    pub fn verdict(&self) -> Verdict {
        match self.doubt {
            Some(_) => Verdict::Withheld,
            None if self.speed_up_interval[0] > MIN_SPEED_UP * self.rival_slowdown.unwrap_or(1.0) => Verdict::Faster,
            None => Verdict::NoFaster,
        }
    }
}

#[derive(Serialize)]
pub struct Answer {
    pub verdict: Verdict,
    pub baseline: String,
    /// The baseline is another model. Otherwise it is this one's own uniform refinement.
    pub rival: bool,
    /// The fastest row that matches the baseline's error. If none does, it is the row with the least error.
    pub row: String,
    #[serde(flatten)]
    pub time: SpeedUp,
    pub flops_ratio: f64,
    #[serde(flatten)]
    pub found: Match,
}

/// Answers each rival. Without rivals, the baseline is the most accurate uniform row, or with no truth the deepest.
pub fn answers(all: &[Row], metric: Metric) -> Vec<Answer> {
    let timed = || all.iter().filter(|row| row.strategy.competes() && row.timed.is_some());
    let own = Vec::from_iter(timed().filter(|row| !row.rival));
    let rivals = all.iter().map(|row| row.strategy.engine).max().unwrap_or(0);
    if rivals > 0 {
        let answer = |engine: usize| {
            // A rival has its greatest depth in each runtime. It may reach that error sooner by another effort.
            let theirs = Vec::from_iter(timed().filter(|row| row.strategy.engine == engine));
            let deepest = least(theirs.iter().copied().filter(|row| row.stands_for_rival), Row::ms);
            let sooner = |&row: &&Row| cheapest(&theirs, row, metric, Row::ms).filter(|other| other.ms() < row.ms());
            Answer::of(&own, std::iter::successors(deepest, sooner).last()?, metric, all)
        };
        return (1..=rivals).filter_map(answer).collect();
    }
    let refining = own.into_iter().filter(|row| !row.strategy.is_base());
    let (adaptive, mut uniform): (Vec<_>, Vec<_>) = refining.partition(|row| row.strategy.is_adaptive());
    let Some(baseline) = best(&uniform, metric) else { return Vec::new() };
    uniform.retain(|row| row.label != baseline.label);
    Vec::from_iter(Answer::of(if adaptive.is_empty() { &uniform } else { &adaptive }, baseline, metric, all))
}

/// With no truth, the row that works hardest stands for the most accurate, so that no cheap one flatters.
fn best<'a>(rows: &[&'a Row], metric: Metric) -> Option<&'a Row> {
    let deepest_first = || rows.iter().rev().copied();
    most_accurate(deepest_first(), metric).or_else(|| least(deepest_first(), |row| Some(-row.flops()?)))
}

impl Answer {
    fn of(rows: &[&Row], baseline: &Row, metric: Metric, all: &[Row]) -> Option<Self> {
        // A baseline that has diverged would be matched by a row that predicts nothing either.
        let has_skill = |row: &&Row| Metric::PooledError.of(&row.errors.validation).is_some_and(|error| error < 1.0);
        let skilful = Vec::from_iter(rows.iter().copied().filter(has_skill));
        let row = cheapest(&skilful, baseline, metric, Row::ms).or_else(|| best(rows, metric))?;
        let found = Match::of(row, baseline, metric);
        let time = SpeedUp::of(row, &[(1.0, baseline)], 0.0, all)?;
        let verdict = match found {
            Match { error_ratio: None, .. } if time.doubt.is_some() => Verdict::Withheld,
            Match { error_ratio: None, .. } => Verdict::NoTruth,
            Match { matched: false, .. } => Verdict::MoreError,
            Match { dispute: Some(_), .. } => Verdict::Disputed,
            Match { holds: false, .. } => Verdict::Unproven,
            Match { holds: true, .. } => time.verdict(),
        };
        Some(Self {
            verdict,
            baseline: baseline.label.clone(),
            rival: baseline.rival,
            row: row.label.clone(),
            time,
            flops_ratio: baseline.work.flops() / row.work.flops(),
            found,
        })
    }
}
