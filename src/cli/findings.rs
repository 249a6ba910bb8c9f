//! The verdicts on one table of rows, in plain words. Only a verdict of `Faster` says "as fast as".

use serde::Serialize;

use super::print::{self, Column, plain, significant};
use crate::Policy;
use crate::engine::Effort;
use crate::measure::errors::Metric;
use crate::measure::figures::Block;
use crate::measure::frontier::{self, Frontier, Matched, Saving};
use crate::measure::matching::Ratio;
use crate::measure::record::{Doubt, Row};
use crate::measure::report::Section;
use crate::measure::strategy::Strategy;
use crate::measure::study::{Split, Study};
use crate::measure::verdict::{Answer, SpeedUp, Verdict, answers};

/// A local model with more rivals than this is set against their frontier alone.
const FEW_RIVALS: usize = 3;

#[derive(Serialize)]
pub struct Findings {
    pub frontier: Option<Frontier>,
    pub answers: Vec<Answer>,
    pub split: Split,
    pub rows: Vec<Row>,
    #[serde(skip)]
    pub metric: Metric,
    /// How each sentence starts, such as "At batch 16".
    #[serde(skip)]
    pub scope: String,
    #[serde(skip)]
    rivals: usize,
    #[serde(skip)]
    is_local: bool,
    /// The label of the row that has the model's default effort.
    #[serde(skip)]
    usual: String,
}

impl Findings {
    pub fn of(study: &Study, rows: Vec<Row>, scope: String) -> Self {
        let model = study.engines[0].model();
        let usual = Effort::usual(model, Policy::Learned, false);
        let usual = Strategy::from(usual).label(model, study.naming);
        let is_default = |row: &Row| model.manifest.suggested.is_some() && row.label == usual;
        Self {
            frontier: Frontier::of(&rows, study.metric, is_default),
            answers: answers(&rows, study.metric),
            split: study.split.clone(),
            metric: study.metric,
            scope,
            rivals: study.engines.len() - 1,
            is_local: model.manifest.local,
            usual,
            rows,
        }
    }

    /// One rival makes no frontier.
    fn shown_frontier(&self) -> Option<&Frontier> {
        self.frontier.as_ref().filter(|_| self.rivals > 1)
    }

    /// Returns the row that the last verdict is on, or else the model's default, or else its last.
    pub fn chosen(&self) -> Option<&Row> {
        let on_frontier = self.shown_frontier().and_then(|frontier| Some(&frontier.answer.as_ref()?.row));
        let label = on_frontier.or(self.answers.last().map(|answer| &answer.row)).unwrap_or(&self.usual);
        let mut own = self.rows.iter().filter(|row| !row.rival && row.strategy.competes());
        own.clone().find(|row| row.label == *label).or(own.next_back())
    }

    pub fn charts(&self, title: &str, setting: &str) -> Section {
        let errors = match self.split.held_out_draws {
            0 => "There is no truth, so this makes no claim about accuracy.",
            _ => "The errors are the verdict's, on the data that no row was chosen on.",
        };
        let note = format!("{setting}{errors} Times are medians for one frame, with the base.");
        Section::against_cost(title.into(), note, &self.rows, self.metric)
    }

    pub fn frontier_table(&self) -> Option<Block> {
        let times = |matched: &Matched| matched.ratio.map(|ratio| format!("{ratio:.2}x"));
        let is_sound = self.rows.iter().filter_map(|row| row.timed.as_ref()).all(|timed| timed.doubt.is_none());
        let title = format!("against the dense frontier, {}", self.scope.to_lowercase());
        let columns: [Column<'_, Saving>; _] = [
            (&title, &|saving| Some(saving.adaptive.clone())),
            (self.metric.name(), &|saving| Some(self.metric.show(saving.error))),
            ("fewer FLOPs", &|saving| times(&saving.flops)),
            ("its error at equal FLOPs", &|saving| Some(self.metric.show(saving.flops.error_at_equal_cost?))),
            (if is_sound { "less time" } else { "less time, unsure" }, &|saving| times(&saving.time)),
        ];
        Some(print::columns(self.shown_frontier()?.savings.iter(), &columns))
    }

    /// Says what the rows were chosen on, and then gives each verdict.
    pub fn sentences(&self) -> Vec<String> {
        let frontier = self.shown_frontier();
        let is_summed_up =
            frontier.is_some_and(|one| one.answer.is_some()) && self.is_local && self.rivals > FEW_RIVALS;
        let each = self.answers.iter().filter(|_| !is_summed_up).map(|answer| self.sentence(answer));
        let mut sentences = Vec::from_iter(each.chain(frontier.map(|frontier| self.against_frontier(frontier))));
        if !sentences.is_empty() && self.split.held_out_draws > 0 {
            sentences.insert(0, self.provenance());
        }
        sentences.iter().map(|sentence| plain(sentence)).collect()
    }

    fn provenance(&self) -> String {
        let Split { has_validation_set, validation_draws, held_out_draws, trajectories, .. } = self.split;
        let draws = match self.split.in_blocks {
            true => {
                format!("blocks of time, from {trajectories} trajector{}", if trajectories == 1 { "y" } else { "ies" })
            }
            false => "trajectories".into(),
        };
        let parts = match (has_validation_set, held_out_draws) {
            (true, _) => format!("Rows are chosen on a validation set, and reported on {held_out_draws} test {draws}."),
            (false, 1) => "There is too little data to choose a row on one part and test it on another.".into(),
            (false, _) => {
                format!("Rows are chosen on {validation_draws} and reported on {held_out_draws} other {draws}.")
            }
        };
        match &self.split.constant_channels[..] {
            [] => parts,
            constant => format!("{parts} The pooled error leaves out what hardly varies: {}.", constant.join(", ")),
        }
    }

    fn sentence(&self, answer: &Answer) -> String {
        let Answer { verdict, time, found, .. } = answer;
        let row = if ["base", "uniform K=0"].contains(&answer.row.as_str()) { "the base alone" } else { &answer.row };
        let weights = if answer.rival { "" } else { " on the same weights" };
        let baseline = format!("{}{weights}", answer.baseline.replace(", base", ""));
        let metric = self.metric.name();
        let errors = found.error.zip(found.baseline_error).zip(found.error_ratio).map(|((own, other), ratio)| {
            format!("{} against {}, {}", self.metric.show(own), self.metric.show(other), ratio_text(ratio))
        });
        let errors = errors.unwrap_or_default();
        let scope = &self.scope;
        let finding = match (verdict, found.dispute) {
            (Verdict::Faster, _) => {
                return format!(
                    "{scope}, {row} is {}, with no more {metric} ({errors}).{}",
                    claim(time, &baseline),
                    slowdown(time)
                );
            }
            (Verdict::NoTruth, _) => {
                return format!("{scope}, {row} is {}; no error was measured.", claim(time, &baseline));
            }
            (Verdict::Withheld, _) if errors.is_empty() => return format!("{scope}, {}", withheld(time, &baseline)),
            (Verdict::Withheld, _) => {
                return format!(
                    "{scope}, {} No more {metric} was found for {row} ({errors}).{}",
                    withheld(time, &baseline),
                    slowdown(time)
                );
            }
            (Verdict::NoFaster, _) => format!("has no more {metric} ({errors})"),
            (Verdict::MoreError, _) => format!("was the best choice, and has more {metric} ({errors})"),
            (Verdict::Disputed, Some(dispute)) => format!(
                "has no more {metric} ({errors}), but more {} ({})",
                dispute.measure.name(),
                ratio_text(dispute.error_ratio)
            ),
            (Verdict::Unproven | Verdict::Disputed, _) => format!("may have more {metric} on other data ({errors})"),
        };
        format!(
            "{scope}, no speed-up over {baseline} is claimed: {row} {finding}.{}{}",
            share_of_time(time),
            slowdown(time)
        )
    }

    fn against_frontier(&self, frontier: &Frontier) -> String {
        let scope = &self.scope;
        let Some(frontier::Answer { verdict, row, is_default, time, disputed_by }) = &frontier.answer else {
            return format!(
                "{scope}, no adaptive row has an error between those of two dense networks, so their frontier \
                 gives no speed-up."
            );
        };
        let saving = frontier.savings.iter().find(|saving| saving.adaptive == *row).expect("the row has a saving");
        let baseline = format!("the best dense network of the same {}", self.metric.name());
        let row = format!("{row}, {}", if *is_default { "the model's default" } else { "the best on validation data" });
        let finding = match (verdict, disputed_by) {
            (Verdict::Faster, _) => format!("{row}, is {}.", claim(time, &baseline)),
            (Verdict::Withheld, _) => format!("{} The row is {row}.", withheld(time, &baseline)),
            (Verdict::Disputed, Some(second)) => {
                format!("no speed-up over {baseline} is claimed: at the same {}, {row}, is slower.", second.name())
            }
            (Verdict::Unproven, _) => {
                format!("no speed-up over {baseline} is claimed for {row}: the data is too little for an interval.")
            }
            _ => format!("no speed-up over {baseline} is claimed for {row}.{}", share_of_time(time)),
        };
        let flops = saving
            .flops
            .ratio
            .map_or(String::new(), |ratio| format!(" At that error, dense networks take {ratio:.2}x the FLOPs."));
        let between = saving.time.between.as_ref().map(|labels| labels.join(" and ").replace(", base", ""));
        let error = self.metric.show(saving.error);
        format!(
            "{scope}, {finding} That network is interpolated at {error} between {}.{flops}{}",
            between.unwrap_or_default(),
            slowdown(time)
        )
    }
}

fn ratio_text(Ratio { value, interval }: Ratio) -> String {
    match interval {
        Some([low, high]) => format!("a ratio of {low:.3} to {high:.3}"),
        None => format!("a ratio of {value:.3}, with too little data for an interval"),
    }
}

fn claim(time: &SpeedUp, baseline: &str) -> String {
    let [low, high] = time.speed_up_interval;
    format!("{:.2}x ({low:.2} to {high:.2}) as fast as {baseline}", time.speed_up)
}

fn share_of_time(time: &SpeedUp) -> String {
    let [most, least] = time.speed_up_interval.map(|speed_up| significant(100.0 / speed_up));
    if time.doubt.is_some() { String::new() } else { format!(" It takes {least} to {most}% of the time.") }
}

fn withheld(time: &SpeedUp, baseline: &str) -> String {
    let cause = match time.doubt {
        Some(Doubt::TooFewRounds) => "fewer than 5 rounds cannot show the noise",
        Some(Doubt::BusyMachine) => "the machine was busy",
        Some(Doubt::Noisy) | None => "the times were noisy",
    };
    format!("the verdict against {baseline} is withheld, since {cause}.")
}

fn slowdown(time: &SpeedUp) -> String {
    time.rival_slowdown.map_or(String::new(), |slowdown| {
        format!(
            " When the rival was exported, PyTorch ran it {slowdown:.1}x as quickly as this engine, so divide by that."
        )
    })
}
