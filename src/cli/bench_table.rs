//! A benchmark's rows, for people.

use serde::Serialize;

use super::export::{markdown_table, markdown_text};
use super::frontier_table;
use super::print::{self, optional, percent, precise_percent, significant};
use crate::Model;
use crate::backend::Ceilings;
use crate::measure::bench::REFERENCE_DEPTH;
use crate::measure::classical::Classical;
use crate::measure::frontier::Comparison;
use crate::measure::matching::{Match, SpeedUp, matches};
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
    pub classical: Vec<Classical>,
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
    /// For each batch size. `in_sweep`, each says what ran.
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
                format!("The error is the mean of one step over {samples} samples. Times are medians, with the base.")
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
            .frontiers()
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

    fn preferred_budget(&self) -> Option<f64> {
        self.model.manifest.suggested.as_ref().map(|suggested| suggested.budget)
    }

    pub fn markdown(&self) -> String {
        let list = |text: String| String::from_iter(text.lines().map(|line| format!("- {}\n", markdown_text(line))));
        let answer = |one: &Frontier| frontier_table::answer(&one.comparison, self.preferred_budget(), &one.setting());
        let answers = String::from_iter(self.frontiers().iter().map(|frontier| list(answer(frontier))));
        format!("{}\n{}\n{}{answers}", list(self.preamble()), markdown_table(&self.cells()), list(self.verdicts()))
    }

    fn preamble(&self) -> String {
        let base =
            self.base_error.map_or(String::new(), |base| format!("; the base alone has {}", precise_percent(base)));
        let accuracy = match self.test_samples {
            Some(steps) => format!("Error is the mean relative L2 over {steps} test steps{base}."),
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
        // On a large field the error relative to the field says little, so the increment error stands beside it.
        let local = self.model.manifest.local;
        let figures = [&refine, &total, "refine ms", "p5", "p95", "total ms", "of peak", "R"];
        let header = ["mode", "batch", "error"].into_iter().chain(local.then_some("of increment")).chain(figures);
        let cells = self.rows.iter().map(|row| {
            let flops = [row.refine_flops, row.total_flops].map(|flops| flops as f64 / scale);
            let times = [row.refine_ms, row.refine_p5_ms, row.refine_p95_ms, row.total_ms];
            let shares = [row.share_of_peak.map(percent), row.realised_share.map(|share| format!("{share:.2}"))];
            let names = [row.label.clone(), row.batch.to_string(), optional(row.error.map(precise_percent))];
            let increment = local.then(|| optional(row.increment_error.map(precise_percent)));
            names
                .into_iter()
                .chain(increment)
                .chain(flops.into_iter().chain(times).map(significant))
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
        let rivalry = if self.model.manifest.local { String::new() } else { self.rivalry() };
        text + &rivalry + &frontier_table::classical(&self.classical)
    }

    fn rivalry(&self) -> String {
        let matches = matches(&self.rows);
        let line = |rival: &Row| {
            let Some(Match { adaptive, total_flops_ratio, speed_ups, .. }) =
                matches.iter().find(|one| one.rival == rival.label)
            else {
                return format!("No budget here has an error as low as that of {}\n", rival.label);
            };
            let speed_up =
                |SpeedUp { batch, total_ms_ratio }: &SpeedUp| format!("{total_ms_ratio:.2}x at batch {batch}");
            let times = Vec::from_iter(speed_ups.iter().map(speed_up)).join(", ");
            format!(
                "{} over {adaptive}, which has no more error: FLOPs {total_flops_ratio:.2}x, time {times}\n",
                rival.label
            )
        };
        self.rows.iter().take_while(|row| row.rival && row.error.is_some()).map(line).collect()
    }
}
