//! A benchmark's rows, for people.

use super::findings::Findings;
use super::print::{self, Column, optional, percent, precise_percent, significant};
use crate::backend::Ceilings;
use crate::measure::bench::REFERENCE_DEPTH;
use crate::measure::classical::Classical;
use crate::measure::errors::Metric;
use crate::measure::figures::Block;
use crate::measure::record::{Row, Setting, Timed};

/// The rows of one model in one precision.
pub struct Table {
    pub setting: Setting,
    pub is_synthetic: bool,
    pub ceilings: Option<Ceilings>,
    /// The number of pairs, if there is a truth.
    pub test_samples: Option<usize>,
    /// The base alone is a row although no one asked for it.
    pub adds_base: bool,
    pub batches: Vec<Findings>,
    pub classical: Vec<Classical>,
}

impl Table {
    pub fn base_error(&self) -> Option<f64> {
        self.rows().find(|row| row.strategy.is_base())?.errors.error
    }

    pub fn blocks(&self) -> Vec<Block> {
        let shares = self.batches.iter().flat_map(|findings| shares(&findings.rows));
        let remarks = Vec::from_iter(shares.chain(self.classical.iter().map(solver)));
        let mut blocks = vec![Block::Text(self.preamble()), self.table(), Block::Text(remarks.join("\n"))];
        blocks.extend(self.batches.iter().filter_map(Findings::frontier_table));
        let mut sentences = Vec::new();
        for sentence in self.batches.iter().flat_map(Findings::sentences) {
            sentences.extend(Some(sentence).filter(|sentence| !sentences.contains(sentence)));
        }
        let none = "There is no speed-up without a baseline; name a rival with --against.";
        blocks.push(Block::Text(if sentences.is_empty() { none.into() } else { sentences.join("\n") }));
        blocks
    }

    fn rows(&self) -> impl Iterator<Item = &Row> + Clone {
        self.batches.iter().flat_map(|findings| &findings.rows)
    }

    fn preamble(&self) -> String {
        let accuracy = match self.test_samples {
            Some(pairs) => format!("The errors are over {pairs} test pairs: pooled, and as the mean relative L2."),
            None if self.is_synthetic => {
                "Seeded weights and given depths: these rows make no claim about accuracy.".into()
            }
            None => "No error is shown, since this model has no test set; give trajectories with --data.".into(),
        };
        let is_cold = self.rows().filter_map(|row| row.timed.as_ref()).any(|timed| timed.cache == "cold");
        let cache = if is_cold { " The cache is cold." } else { "" };
        format!("{}\n{accuracy}{cache}", print::heading(&self.setting, self.ceilings))
    }

    fn table(&self) -> Block {
        let (unit, size) = print::flop_unit(self.rows().map(|row| row.total_flops).max().unwrap_or(0));
        let metric = self.batches[0].metric;
        let is_shown = matches!(metric, Metric::PooledError | Metric::Error);
        // The refinement of a base alone is only the time to read the clock.
        let refining = |row: &Row, ms: fn(&Timed) -> f64| {
            let refines = (row.budget > 0.0 || row.refine_flops > 0) && row.peer.is_none();
            row.timed.as_ref().filter(|_| refines).map(ms).map(significant)
        };
        let [refine, total] = ["refine", "total"].map(|part| format!("{part} {unit}"));
        let columns: [Column<'_>; _] = [
            ("mode", &|row| Some(row.label.clone())),
            ("batch", &|row| Some(row.timed.as_ref()?.batch.to_string())),
            ("pooled", &|row| row.errors.pooled_error.map(precise_percent)),
            ("error", &|row| row.errors.error.map(precise_percent)),
            (metric.name(), &|row| metric.of(&row.errors.all).filter(|_| !is_shown).map(|error| metric.show(error))),
            (&refine, &|row| Some(significant(row.refine_flops as f64 / size))),
            (&total, &|row| Some(significant(row.total_flops as f64 / size))),
            ("refine ms", &|row| refining(row, |timed| timed.refine_ms)),
            ("p5", &|row| refining(row, |timed| timed.refine_p5_ms)),
            ("p95", &|row| refining(row, |timed| timed.refine_p95_ms)),
            ("total ms", &|row| Some(significant(row.timed.as_ref()?.total_ms))),
            ("of peak", &|row| row.timed.as_ref()?.share_of_peak.map(percent)),
            ("R", &|row| Some(format!("{:.2}", row.timed.as_ref()?.realised_share?))),
        ];
        print::columns(self.rows(), &columns)
    }
}

/// Gives R with what it is made of, since a slow uniform path would raise it, and then the break-even budget.
fn shares(rows: &[Row]) -> Vec<String> {
    let reference = format!("uniform K={REFERENCE_DEPTH}");
    let find = |label: &str| rows.iter().find(|row| row.label == label)?.timed.as_ref();
    let Some(uniform @ Timed { batch, .. }) = find(&reference) else { return Vec::new() };
    let share = find("adaptive b=1").and_then(|adaptive| {
        let share = adaptive.realised_share?;
        let peak = uniform.share_of_peak.map_or(String::new(), |share| format!(" at {} of peak", percent(share)));
        let [uniform_ms, adaptive_ms] = [uniform.refine_ms, adaptive.refine_ms].map(significant);
        Some(format!(
            "Realised share at batch {batch}: R = {share:.2} ({reference} takes {uniform_ms} ms{peak}, \
             adaptive b=1 takes {adaptive_ms} ms)"
        ))
    });
    let break_even =
        |budget| format!("Break-even at batch {batch}: adaptive b={budget:.2} takes as long as {reference}");
    share.into_iter().chain(uniform.break_even_budget.map(break_even)).collect()
}

fn solver(solver: &Classical) -> String {
    let grid = match solver.refinement {
        1 => "the same grid".into(),
        factor => format!("a grid {factor} times as fine"),
    };
    let error = optional(solver.pooled_error.map(precise_percent));
    format!(
        "The classical solver on {grid} takes {} ms of the CPU, with a pooled error of {error}.",
        significant(solver.ms)
    )
}
