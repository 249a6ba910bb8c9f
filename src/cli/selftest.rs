//! `atca selftest`: every kernel on this device against the reference.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use serde_json::json;

use super::args::Shared;
use super::print::{self, Report};
use crate::error::{Error, Result};
use crate::selftest::{Check, Scope, SelfTest};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases with this text in their name
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// Run only as few checks as reach every kernel, for a sanitizer
    #[arg(long)]
    brief: bool,
    /// Append each check to this file as a line of JSON as soon as it ends
    #[arg(long, value_name = "FILE")]
    journal: Option<PathBuf>,
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let opened = shared.options().open()?;
    opened.notice.iter().for_each(|notice| print::aside("note", notice));
    let hardware = opened.backend.hardware().name;
    let scope = Scope { precisions: &shared.precision, filter: &args.only, brief: args.brief };
    let test = SelfTest::new(opened.device, &shared.options(), &scope)?;
    let append = |path| File::options().create(true).append(true).open(path).map_err(Error::io(path));
    let mut journal = args.journal.as_deref().map(append).transpose()?;

    let table = Table::for_names(&test);
    if !shared.json {
        print::line(&format!("{hardware}\n\n{}", table.header()))?;
    }
    let mut checks = Vec::new();
    test.run(shared.seed, |check| {
        if let Some((file, path)) = journal.as_mut().zip(args.journal.as_deref()) {
            file.write_all(format!("{}\n", json!(check)).as_bytes()).map_err(Error::io(path))?;
        }
        if !shared.json {
            print::line(&table.row(&check))?;
        }
        checks.push(check);
        Ok(())
    })?;

    let failed = checks.iter().filter(|check| !check.passed).count();
    let passed = checks.len() - failed;
    let not_run = test.names().count() - checks.len();
    let skipped = if not_run > 0 { format!(", {not_run} not run after the GPU's fault") } else { String::new() };
    let failure = checks.iter().find_map(|check| {
        let first = format!("`{}` ({}): {}", check.case, check.variant, check.cause()?);
        Some(Error::Numerical(format!("{failed} checks failed; the first is {first}")))
    });
    let json = json!({ "hardware": hardware, "passed": passed, "failed": failed, "checks": checks });
    Ok(Report { text: format!("\n{passed} passed, {failed} failed{skipped}"), json, failure })
}

/// The widths of the two columns of names, which are known before any check has run.
struct Table([usize; 2]);

impl Table {
    fn for_names(test: &SelfTest) -> Self {
        let names = || test.names().chain([["case", "variant"]]);
        Self([0, 1].map(|column| names().map(|names| names[column].len()).fold(0, usize::max)))
    }

    fn line(&self, [case, variant, result, relative_l2, worst_cell, tolerance]: [&str; 6]) -> String {
        let [cases, variants] = self.0;
        format!("{case:cases$}  {variant:variants$}  {result:6}  {relative_l2:>11}  {worst_cell:>10}  {tolerance:>9}")
    }

    fn header(&self) -> String {
        self.line(["case", "variant", "result", "relative L2", "worst cell", "tolerance"])
    }

    fn row(&self, check: &Check) -> String {
        let line = self.line([
            &check.case,
            &check.variant,
            if check.passed { "ok" } else { "FAILED" },
            &format!("{:.1e}", check.difference.relative_l2),
            &format!("{:.1e}", check.difference.worst_cell),
            &format!("{:.0e}", check.tolerance),
        ]);
        check.cause().into_iter().fold(line, |line, cause| format!("{line}\n    {cause}"))
    }
}
