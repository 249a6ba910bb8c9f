//! `atca compare`: two benchmark results, row by row.

use std::path::PathBuf;

use serde_json::json;

use super::print::{self, Report, optional, sides};
use crate::error::{Error, Result, ensure};
use crate::measure::compare::{Judged, Verdict, compare};

#[derive(clap::Args)]
pub struct Args {
    /// The output of `atca bench --json` to judge against
    old: PathBuf,
    /// The output to judge
    new: PathBuf,
    /// The change in a median time, in per cent, that still counts as noise
    #[arg(long, default_value_t = 10.0, value_name = "PERCENT", allow_negative_numbers = true)]
    threshold: f64,
}

fn name(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::WithinNoise => "within noise",
        Verdict::Faster => "faster",
        Verdict::Ambiguous => "ambiguous",
        Verdict::Slower => "SLOWER",
    }
}

pub fn run(args: &Args) -> Result<Report> {
    ensure!((0.0..f64::INFINITY).contains(&args.threshold), Input, "the threshold must be a percentage from 0 up");
    let comparison = compare(&args.old, &args.new, args.threshold / 100.0)?;
    comparison.warnings.iter().for_each(|warning| print::aside("warning", warning));

    let header =
        ["model", "mode", "verdict", "precision", "grid", "patch", "halo", "batch", "refine", "total", "error"];
    let cells =
        comparison.rows.iter().map(|Judged { key, refine_ratio, total_ratio, error_ratio, verdict, .. }| {
            let names = [&key.model, &key.label, name(*verdict), &key.precision].map(String::from);
            let [patch, halo] = [key.patch.as_deref().map(sides), key.halo.map(|halo| halo.to_string())].map(optional);
            let change = |ratio: f64| format!("{:+.1}%", 100.0 * (ratio - 1.0));
            let changes =
                [Some(*refine_ratio), Some(*total_ratio), *error_ratio].map(|ratio| optional(ratio.map(change)));
            names.into_iter().chain([sides(&key.grid), patch, halo, key.batch.to_string()]).chain(changes).collect()
        });
    let table = print::table(&Vec::from_iter([header.map(String::from).to_vec()].into_iter().chain(cells)), 4);
    let slower = comparison.rows.iter().filter(|row| row.verdict == Verdict::Slower).count();
    let message = format!("{slower} of {} rows are slower by more than {}%", comparison.rows.len(), args.threshold);
    let text = format!("{table}\n\nOverall: {}", name(comparison.verdict));
    Ok(Report { text, json: json!(comparison), failure: (slower > 0).then_some(Error::Numerical(message)) })
}
