//! The saving against the dense frontier, and the classical solver beside it, in plain words.

use super::print::{self, optional, precise_percent, significant};
use crate::Model;
use crate::measure::classical::Classical;
use crate::measure::frontier::{Comparison, Matched, Saving};

/// One rival makes no frontier, and gets an answer of its own.
pub fn is_shown(rivals: usize) -> bool {
    rivals > 1
}

/// Whether the frontier takes the place of a sentence for each rival.
pub fn speaks_for_rivals(model: &Model, rivals: usize) -> bool {
    model.manifest.local && rivals > 3
}

pub fn cells(comparison: &Comparison) -> Vec<Vec<String>> {
    let header = ["against the dense frontier", "increment error", "fewer FLOPs", "its error at equal FLOPs", "faster"];
    let times = |matched: &Matched| optional(matched.ratio.map(|ratio| format!("{ratio:.2}x")));
    let line = |saving: &Saving| {
        vec![
            saving.adaptive.clone(),
            precise_percent(saving.increment_error),
            times(&saving.flops),
            optional(saving.flops.error_at_equal_cost.map(precise_percent)),
            times(&saving.time),
        ]
    };
    std::iter::once(header.map(String::from).to_vec()).chain(comparison.savings.iter().map(line)).collect()
}

/// The table, and the answer for the budget that is `preferred` or else for the one that saves the most time.
pub fn text(comparison: &Comparison, preferred: Option<f64>, setting: &str) -> String {
    format!("{}\n\n{}", print::table(&cells(comparison), 1), answer(comparison, preferred, setting))
}

pub fn answer(comparison: &Comparison, preferred: Option<f64>, setting: &str) -> String {
    let timed = || comparison.savings.iter().filter_map(|saving| Some((saving, saving.time.ratio?)));
    let label = preferred.map(|budget| format!(" b={budget}"));
    let own = timed().find(|(saving, _)| label.as_ref().is_some_and(|label| saving.adaptive.ends_with(label)));
    let Some((saving, speed_up)) = own.or_else(|| timed().max_by(|a, b| a.1.total_cmp(&b.1))) else {
        return format!(
            "{setting}, no budget has an error between those of two dense networks, so no speed-up is given."
        );
    };
    let which = if own.is_some() { "the model's default budget" } else { "the best of these budgets" };
    let flops =
        saving.flops.ratio.map_or(String::new(), |ratio| format!(", and that network takes {ratio:.2}x the FLOPs"));
    format!(
        "{setting}, adaptive refinement is {speed_up:.2}x as fast as the best dense network of the same error{flops}.\n\
         That error is {} of a frame's change, at {which} ({}). The dense network is interpolated between {}.",
        precise_percent(saving.increment_error),
        saving.adaptive,
        saving.time.between.iter().flatten().map(|label| print::plain(label)).collect::<Vec<_>>().join(" and "),
    )
}

pub fn classical(solvers: &[Classical]) -> String {
    let line = |solver: &Classical| {
        let grid = match solver.refinement {
            1 => "the same grid".into(),
            factor => format!("a grid {factor} times as fine"),
        };
        let error = optional(solver.increment_error.map(precise_percent));
        format!(
            "The classical solver on {grid} takes {} ms of the CPU, with an increment error of {error}.\n",
            significant(solver.ms)
        )
    };
    solvers.iter().map(line).collect()
}
