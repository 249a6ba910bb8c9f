//! The question that a user brings: how much faster than a baseline is this model, at no more error?

use serde::Serialize;

use super::frontier::{Competitor, Kind};
use crate::error::Result;
use crate::model::Model;

/// The error on which rows are matched. Over several channels, the relative L2 error would heed only the largest.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Error,
    IncrementError,
    Nrmse,
}

/// Means over a test set.
#[derive(Clone, Copy, Debug, Default)]
pub struct Errors {
    pub relative: Option<f64>,
    pub increment: Option<f64>,
    pub nrmse: Option<f64>,
}

impl Measure {
    pub fn of(model: &Model) -> Result<Self> {
        Ok(match (model.output_shape(model.grid())?.channels, model.dt()) {
            (1, _) => Self::Error,
            (_, Some(_)) => Self::IncrementError,
            (_, None) => Self::Nrmse,
        })
    }

    fn pick(self, errors: Errors) -> Option<f64> {
        match self {
            Self::Error => errors.relative,
            Self::IncrementError => errors.increment,
            Self::Nrmse => errors.nrmse,
        }
    }
}

/// Each ratio is the baseline's figure over the row's.
#[derive(Serialize)]
pub struct Answer {
    pub baseline: String,
    /// The baseline is another model. Otherwise it is this one's own uniform refinement.
    pub rival: bool,
    /// The fastest row with no more error than the baseline. If there is none, the row with the least error.
    pub row: String,
    pub matched: bool,
    pub measure: Measure,
    pub error: Option<f64>,
    pub baseline_error: Option<f64>,
    pub speed_up: f64,
    pub flops_ratio: f64,
}

/// One for each rival. Without rivals, the baseline is the most accurate uniform row, or with no truth the deepest.
pub fn answers(all: &[Competitor], measure: Measure) -> Vec<Answer> {
    let timed = Vec::from_iter(all.iter().filter_map(|one| Timed::of(one, measure)));
    let has_truth = timed.iter().any(|one| one.error.is_some());
    let usable = || timed.iter().filter(|one| one.error.is_some() == has_truth);
    let of_kind = |kind: Kind| usable().filter(move |one| one.competitor.kind == kind);
    if all.iter().any(|one| one.kind == Kind::Rival) {
        let own = Vec::from_iter(usable().filter(|one| one.competitor.kind != Kind::Rival));
        return of_kind(Kind::Rival).filter_map(|rival| rival.answered_by(&own, measure)).collect();
    }
    let Some(baseline) = of_kind(Kind::Uniform).rev().min_by(|a, b| a.error_or_zero().total_cmp(&b.error_or_zero()))
    else {
        return Vec::new();
    };
    let mut others = Vec::from_iter(of_kind(Kind::Adaptive));
    if others.is_empty() {
        others.extend(of_kind(Kind::Uniform).filter(|one| one.competitor.label != baseline.competitor.label));
    }
    Vec::from_iter(baseline.answered_by(&others, measure))
}

struct Timed<'a> {
    competitor: &'a Competitor,
    error: Option<f64>,
    ms: f64,
}

impl<'a> Timed<'a> {
    fn of(competitor: &'a Competitor, measure: Measure) -> Option<Self> {
        Some(Self { competitor, error: measure.pick(competitor.errors), ms: competitor.ms? })
    }

    fn error_or_zero(&self) -> f64 {
        self.error.unwrap_or(0.0)
    }

    /// With no truth nothing is matched, and the row that works hardest answers, so that no cheap one flatters.
    fn answered_by(&self, rows: &[&Self], measure: Measure) -> Option<Answer> {
        let as_good = rows.iter().filter(|row| row.error.zip(self.error).is_some_and(|(own, other)| own <= other));
        let fastest = as_good.min_by(|a, b| a.ms.total_cmp(&b.ms));
        let closest = rows.iter().min_by(|a, b| {
            a.error_or_zero().total_cmp(&b.error_or_zero()).then(b.competitor.flops.total_cmp(&a.competitor.flops))
        });
        let row = fastest.or(closest)?;
        Some(Answer {
            baseline: self.competitor.label.clone(),
            rival: self.competitor.kind == Kind::Rival,
            row: row.competitor.label.clone(),
            matched: fastest.is_some(),
            measure,
            error: row.error,
            baseline_error: self.error,
            speed_up: self.ms / row.ms,
            flops_ratio: self.competitor.flops / row.competitor.flops,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn competitor(label: &str, kind: Kind, increment: f64, ms: f64) -> Competitor {
        // The relative error ranks them the other way, as a large channel may.
        let errors = Errors { relative: Some(1.0 - increment), increment: Some(increment), nrmse: None };
        Competitor { label: label.into(), kind, errors, flops: 2.0 * ms, ms: Some(ms) }
    }

    fn own_rows() -> Vec<Competitor> {
        vec![
            competitor("base", Kind::Base, 0.3, 1.0),
            competitor("uniform", Kind::Uniform, 0.05, 8.0),
            competitor("small budget", Kind::Adaptive, 0.1, 2.0),
            competitor("large budget", Kind::Adaptive, 0.06, 4.0),
        ]
    }

    #[test]
    fn a_rival_is_answered_by_the_fastest_row_with_no_more_error() {
        for (error, row, matched, speed_up) in
            [(0.4, "base", true, 16.0), (0.1, "small budget", true, 8.0), (0.01, "uniform", false, 2.0)]
        {
            let mut all = own_rows();
            all.push(competitor("rival", Kind::Rival, error, 16.0));
            let [answer] = &answers(&all, Measure::IncrementError)[..] else { panic!("there is one rival") };
            assert_eq!((answer.row.as_str(), answer.matched, answer.speed_up), (row, matched, speed_up));
        }
    }

    #[test]
    fn without_a_rival_a_budget_is_set_against_uniform_refinement() {
        let answer = answers(&own_rows(), Measure::IncrementError).remove(0);
        assert_eq!((answer.baseline.as_str(), answer.row.as_str(), answer.matched), ("uniform", "large budget", false));
    }
}
