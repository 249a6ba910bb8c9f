//! `atca selftest`: every kernel on this device against the reference.

use serde_json::json;

use super::args::Shared;
use super::print::{self, Report};
use crate::error::{Error, Result};
use crate::selftest::{Check, SelfTest};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases with this text in their name
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let opened = shared.options().open()?;
    opened.notice.iter().for_each(|notice| print::aside("note", notice));
    let hardware = opened.backend.hardware().name;
    let test = SelfTest::new(opened.device, &shared.precision, &shared.options(), &args.only)?;
    let progress = print::progress("checking", test.count() as u64);
    let checks: Vec<Check> = progress.wrap_iter(test.checks(shared.seed)).collect();
    drop(progress);

    let failed = checks.iter().filter(|check| !check.passed).count();
    let header = ["case", "variant", "result", "relative L2", "worst cell", "tolerance"].map(String::from).to_vec();
    let lines = checks.iter().map(|check| {
        let [l2, worst] =
            [check.difference.relative_l2, check.difference.worst_cell].map(|value| format!("{value:.1e}"));
        let result = if check.passed { "ok" } else { "FAILED" };
        vec![check.case.clone(), check.variant.clone(), result.into(), l2, worst, format!("{:.0e}", check.tolerance)]
    });
    let table = print::table(&Vec::from_iter(std::iter::once(header).chain(lines)), 3);
    let text = format!("{hardware}\n\n{table}\n\n{} passed, {failed} failed", checks.len() - failed);

    let failure = checks.iter().find(|check| !check.passed).map(|first| {
        let cause = first.fault.as_deref().unwrap_or("it differs from the reference");
        Error::Numerical(format!("{failed} checks failed; the first is `{}` ({}): {cause}", first.case, first.variant))
    });
    let json = json!({ "hardware": hardware, "passed": checks.len() - failed, "failed": failed, "checks": checks });
    Ok(Report { text, json, failure })
}
