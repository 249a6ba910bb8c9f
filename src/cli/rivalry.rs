//! What `atca eval` says of a model's rivals: the speed-up against each, and against their dense frontier.

use serde::Serialize;

use super::args::Shared;
use super::evaluation_args::EvaluationArgs;
use super::{answer_text, frontier_table};
use crate::engine::Effort;
use crate::error::Result;
use crate::measure::answer::{Answer, Errors, Measure, answers};
use crate::measure::frontier::{Comparison, Competitor, Kind};
use crate::measure::strategy::Strategy;
use crate::{Engine, Model, Policy};

/// `bench` times more carefully.
const TIMED_ROUNDS: usize = 5;

/// A row that has been scored, and is still to be timed.
pub struct Scored<'a> {
    pub label: &'a str,
    pub errors: Errors,
    pub flops: f64,
    pub strategy: &'a Strategy,
}

#[derive(Serialize)]
pub struct Rivalry {
    frontier: Option<Comparison>,
    answers: Vec<Answer>,
    #[serde(skip)]
    model: Model,
    #[serde(skip)]
    rivals: usize,
    /// How each sentence starts, such as "For one frame".
    #[serde(skip)]
    scope: &'static str,
}

impl Rivalry {
    /// Of the policies, only the learned one competes. Each row is timed on one frame of the first sample.
    pub fn measure<'a>(
        evaluation: &EvaluationArgs,
        shared: &Shared,
        engines: &mut [Engine],
        rows: impl Iterator<Item = Scored<'a>>,
        scope: &'static str,
    ) -> Result<Self> {
        let model = engines[0].model().clone();
        let rivals = engines.len() - 1;
        if rivals == 0 {
            return Ok(Self { frontier: None, answers: Vec::new(), model, rivals, scope });
        }
        let rows = Vec::from_iter(rows.filter(|row| row.strategy.policy == Policy::Learned));
        let mut sample = shared.options().pool()?.install(|| evaluation.report_sample(&model, 1, shared.seed))?;
        sample.rounds = Some(TIMED_ROUNDS);
        let times = sample.times(engines, &Vec::from_iter(rows.iter().map(|row| Some(row.strategy.clone()))))?;
        let competitors = Vec::from_iter(rows.iter().zip(times).map(|(row, ms)| row.competitor(ms)));
        let answers = answers(&competitors, Measure::of(&model)?);
        Ok(Self { frontier: Comparison::of(&competitors), answers, model, rivals, scope })
    }

    pub fn has_rivals(&self) -> bool {
        self.rivals > 0
    }

    pub fn text(&self) -> String {
        self.words(frontier_table::text)
    }

    /// The text without the frontier's table.
    pub fn plain_answer(&self) -> String {
        self.words(frontier_table::answer)
    }

    fn words(&self, of_frontier: fn(&Comparison, Option<f64>, &str) -> String) -> String {
        let frontier = self.frontier.as_ref().filter(|_| frontier_table::is_shown(self.rivals));
        let preferred = self.model.manifest.suggested.as_ref().map(|suggested| suggested.budget);
        let is_summed_up = frontier.is_some() && frontier_table::speaks_for_rivals(&self.model, self.rivals);
        let each = answer_text::sentences(if is_summed_up { &[] } else { &self.answers }, self.scope);
        let overall = frontier.map_or(String::new(), |frontier| of_frontier(frontier, preferred, self.scope));
        format!("{each}\n{overall}").trim().to_owned()
    }
}

impl Scored<'_> {
    fn competitor(&self, ms: Option<f64>) -> Competitor {
        let kind = match self.strategy.effort {
            _ if self.strategy.engine > 0 => Kind::Rival,
            Effort::Uniform(0) => Kind::Base,
            Effort::Uniform(_) => Kind::Uniform,
            Effort::Default | Effort::Budget(_) | Effort::Threshold(_) | Effort::Tolerance(_) | Effort::Depths(_) => {
                Kind::Adaptive
            }
        };
        Competitor { label: self.label.into(), kind, errors: self.errors, flops: self.flops, ms }
    }
}
