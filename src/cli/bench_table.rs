//! A benchmark's rows, for people.

use serde::Serialize;

use super::export::{markdown_table, markdown_text};
use super::print::{self, optional, percent, precise_percent, significant};
use super::{answer_text, frontier_table};
use crate::Model;
use crate::backend::Ceilings;
use crate::measure::answer::{Answer, Measure, answers};
use crate::measure::bench::REFERENCE_DEPTH;
use crate::measure::classical::Classical;
use crate::measure::frontier::Comparison;
use crate::measure::record::{Row, Setting};
use crate::measure::report::{self, Standing};

/// The rows of one model in one precision, batch size after batch size.
pub struct Section {
    pub model: Model,
    pub ceilings: Option<Ceilings>,
    pub base_error: Option<f64>,
    /// Where the test set has the truth.
    pub test_samples: Option<usize>,
    pub rows: Vec<Row>,
    /// The base alone at each batch size, unless it is one of the rows.
    pub bases: Vec<Row>,
    pub measure: Measure,
    pub classical: Vec<Classical>,
}

/// The speed-up against one baseline at one batch size.
#[derive(Serialize)]
pub struct BatchAnswer {
    grid: Vec<usize>,
    precision: String,
    batch: usize,
    #[serde(flatten)]
    answer: Answer,
}

/// The comparison with the dense frontier at one batch size.
#[derive(Serialize)]
pub struct Frontier {
    grid: Vec<usize>,
    precision: String,
    batch: usize,
    #[serde(flatten)]
    comparison: Comparison,
}

impl Frontier {
    fn setting(&self) -> String {
        format!("On {} cells at batch {}", print::sides(&self.grid), self.batch)
    }
}

impl Section {
    /// Makes a section of charts for each batch size. `in_sweep`, each says what ran.
    pub fn charts(&self, in_sweep: bool) -> Vec<report::Section> {
        let standing = |row: &Row| Standing {
            label: row.label.clone(),
            rival: row.rival,
            steps: row.budget,
            error: row.error,
            flops: row.total_flops as f64 / row.batch as f64,
            ms: Some(row.total_ms / row.batch as f64),
        };
        let what = match self.test_samples {
            Some(samples) => {
                format!("The error is the mean of one frame over {samples} samples. Times are medians, with the base.")
            }
            None => {
                "There is no truth, so this makes no claim about accuracy. Times are medians, with the base.".into()
            }
        };
        let section = |rows: &[Row]| {
            let setting = if in_sweep { print::heading(self.setting(), None) + "\n" } else { String::new() };
            report::Section::of(
                format!("Batch {}", rows[0].batch),
                setting + &what,
                rows.iter().map(standing).collect(),
            )
        };
        self.rows.chunk_by(|a, b| a.batch == b.batch).map(section).collect()
    }

    pub fn text(&self) -> String {
        let frontiers = self
            .shown_frontiers()
            .into_iter()
            .map(|frontier| frontier_table::text(&frontier.comparison, self.preferred_budget(), &frontier.setting()));
        let parts = [self.preamble(), print::table(&self.cells(), 1), self.verdicts()].into_iter().chain(frontiers);
        Vec::from_iter(parts.map(|part| part.trim_end().to_owned()).filter(|part| !part.is_empty())).join("\n\n")
    }

    pub fn frontiers(&self) -> Vec<Frontier> {
        let at_batch = |rows: &[Row]| {
            let comparison = Comparison::of(&Vec::from_iter(rows.iter().filter_map(Row::competitor)))?;
            let Setting { grid, precision, .. } = self.setting().clone();
            Some(Frontier { grid, precision, batch: rows[0].batch, comparison })
        };
        self.rows.chunk_by(|a, b| a.batch == b.batch).filter_map(at_batch).collect()
    }

    fn shown_frontiers(&self) -> Vec<Frontier> {
        if frontier_table::is_shown(self.rivals()) { self.frontiers() } else { Vec::new() }
    }

    fn rivals(&self) -> usize {
        self.rows.iter().take_while(|row| row.rival).count()
    }

    /// The rows of each batch size, with the base alone before the model's others.
    fn batches(&self) -> impl Iterator<Item = Vec<&Row>> {
        let with_base = |(index, rows)| {
            let (rivals, own) = <[Row]>::split_at(rows, self.rivals());
            rivals.iter().chain(self.bases.get::<usize>(index)).chain(own).collect()
        };
        let each = self.rows.len() / self.bases.len().max(1);
        let batches = self.rows.chunk_by(|a, b| a.batch == b.batch).flat_map(move |rows| rows.chunks(each));
        batches.enumerate().map(with_base)
    }

    fn answers_of(&self, rows: &[&Row]) -> Vec<Answer> {
        answers(&Vec::from_iter(rows.iter().filter_map(|row| row.competitor())), self.measure)
    }

    pub fn answers(&self) -> Vec<BatchAnswer> {
        let Setting { grid, precision, .. } = self.setting();
        let at_batch = |rows: Vec<&Row>| {
            let batch = rows[0].batch;
            let placed = move |answer| BatchAnswer { grid: grid.clone(), precision: precision.clone(), batch, answer };
            self.answers_of(&rows).into_iter().map(placed)
        };
        self.batches().flat_map(at_batch).collect()
    }

    fn preferred_budget(&self) -> Option<f64> {
        self.model.manifest.suggested.as_ref().map(|suggested| suggested.budget)
    }

    /// Every speed-up in plain words, without the tables.
    pub fn plain_answer(&self) -> String {
        self.speed_ups() + &self.frontier_answers()
    }

    fn frontier_answers(&self) -> String {
        let answer = |one: &Frontier| frontier_table::answer(&one.comparison, self.preferred_budget(), &one.setting());
        self.shown_frontiers().iter().map(|frontier| answer(frontier) + "\n").collect()
    }

    pub fn markdown(&self) -> String {
        let list = |text: String| String::from_iter(text.lines().map(|line| format!("- {}\n", markdown_text(line))));
        let answers = list(self.frontier_answers());
        format!("{}\n{}\n{}{answers}", list(self.preamble()), markdown_table(&self.cells()), list(self.verdicts()))
    }

    fn preamble(&self) -> String {
        let base =
            self.base_error.map_or(String::new(), |base| format!("; the base alone has {}", precise_percent(base)));
        let accuracy = match self.test_samples {
            Some(pairs) => format!("Error is the mean relative L2 over {pairs} test pairs{base}."),
            None if self.model.manifest.synthetic => {
                "Seeded weights and given depths: these rows make no claim about accuracy.".into()
            }
            None => "No error is shown, since this model has no test set; give trajectories with --data.".into(),
        };
        let cache = if self.rows[0].cache == "cold" { " The cache is cold." } else { "" };
        format!("{}\n{accuracy}{cache}", print::heading(self.setting(), self.ceilings))
    }

    /// The model's own, since its rivals come first.
    fn setting(&self) -> &Setting {
        &self.rows[self.rows.len() - 1].setting
    }

    fn cells(&self) -> Vec<Vec<String>> {
        let (unit, scale) = print::flop_unit(self.rows.iter().map(|row| row.total_flops).max().unwrap_or(0));
        let (refine, total) = (format!("refine {unit}"), format!("total {unit}"));
        // The relative L2 error says little on a large quiet field, or over channels of several sizes.
        let local = self.model.manifest.local || self.measure == Measure::IncrementError;
        let figures = [&refine, &total, "refine ms", "p5", "p95", "total ms", "of peak", "R"];
        let header = ["mode", "batch", "error"].into_iter().chain(local.then_some("of increment")).chain(figures);
        let cells = self.batches().flatten().map(|row| {
            let flops = [row.refine_flops, row.total_flops].map(|flops| flops as f64 / scale);
            // The refinement of a base alone is only the time to read the clock.
            let refines = row.budget > 0.0 || row.refine_flops > 0;
            let refine_times = [row.refine_ms, row.refine_p5_ms, row.refine_p95_ms];
            let shares = [row.share_of_peak.map(percent), row.realised_share.map(|share| format!("{share:.2}"))];
            let names = [row.label.clone(), row.batch.to_string(), optional(row.error.map(precise_percent))];
            let increment = local.then(|| optional(row.increment_error.map(precise_percent)));
            names
                .into_iter()
                .chain(increment)
                .chain(flops.map(significant))
                .chain(refine_times.map(|ms| optional(refines.then(|| significant(ms)))))
                .chain([significant(row.total_ms)])
                .chain(shares.map(optional))
                .collect()
        });
        std::iter::once(header.map(String::from).collect()).chain(cells).collect()
    }

    /// R for each batch size, with what it is made of, since a slow uniform path would raise it.
    fn verdicts(&self) -> String {
        let (mut text, reference) = (String::new(), format!("uniform K={REFERENCE_DEPTH}"));
        for rows in self.rows.chunk_by(|a, b| a.batch == b.batch) {
            let find = |label: &str| rows.iter().find(|row| row.label == label);
            let Some(uniform) = find(&reference) else { continue };
            if let Some(&Row { realised_share: Some(share), refine_ms, batch, .. }) = find("adaptive b=1") {
                let peak =
                    uniform.share_of_peak.map_or(String::new(), |share| format!(" at {} of peak", percent(share)));
                let [uniform_ms, adaptive_ms] = [uniform.refine_ms, refine_ms].map(significant);
                text += &format!(
                    "Realised share at batch {batch}: R = {share:.2} ({reference} takes {uniform_ms} ms{peak}, \
                     adaptive b=1 takes {adaptive_ms} ms)\n"
                );
            }
            if let Some(budget) = uniform.break_even_budget {
                text += &format!(
                    "Break-even at batch {}: adaptive b={budget:.2} takes as long as {reference}\n",
                    uniform.batch
                );
            }
        }
        text + &frontier_table::classical(&self.classical) + &self.speed_ups()
    }

    fn speed_ups(&self) -> String {
        if frontier_table::speaks_for_rivals(&self.model, self.rivals()) && !self.frontiers().is_empty() {
            return String::new();
        }
        let at_batch =
            |rows: Vec<&Row>| answer_text::sentences(&self.answers_of(&rows), &format!("At batch {}", rows[0].batch));
        let lines = String::from_iter(self.batches().map(at_batch));
        if lines.is_empty() {
            "There is no speed-up without a baseline; name a rival with --against.\n".into()
        } else {
            lines
        }
    }
}
