//! The speed-up against each baseline, as a sentence.

use super::print::{self, precise_percent};
use crate::measure::answer::{Answer, Measure};

/// `setting` starts each sentence, as "At batch 16" does.
pub fn sentences(answers: &[Answer], setting: &str) -> String {
    answers.iter().map(|answer| sentence(answer, setting) + "\n").collect()
}

fn sentence(answer: &Answer, setting: &str) -> String {
    let row = if ["base", "uniform K=0"].contains(&answer.row.as_str()) { "the base alone" } else { &answer.row };
    let baseline = print::plain(answer.baseline.strip_suffix(", base").unwrap_or(&answer.baseline));
    let weights = if answer.rival { "" } else { " on the same weights" };
    let speed = format!("{setting}, {row} is {:.2}x as fast as {baseline}{weights}", answer.speed_up);
    let Some((own, other)) = answer.error.zip(answer.baseline_error) else {
        return format!("{speed}; no error was measured.");
    };
    let measure = match answer.measure {
        Measure::Error => "error",
        Measure::IncrementError => "increment error",
        Measure::Nrmse => "nRMSE",
    };
    let errors = format!("{} against {}", precise_percent(own), precise_percent(other));
    match answer.matched {
        true => format!("{speed}, with no more {measure} ({errors})."),
        false => format!("{speed}, but has more {measure} ({errors}); no row here comes closer."),
    }
}
