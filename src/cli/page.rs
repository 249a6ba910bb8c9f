//! `--report`: what each command puts on its page.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::print::{self, Report};
use crate::Engine;
use crate::engine::Effort;
use crate::error::Result;
use crate::measure::record::Setting;
use crate::measure::report::{Page, ReportSample, Section, Standing};
use crate::measure::rollouts::Row;
use crate::measure::strategy::Strategy;
use crate::model::Model;
use crate::output::Destination;

/// The frames of the pictures, where the command names no rollout.
pub const FRAMES: usize = 16;

#[derive(clap::Args)]
pub struct Flag {
    /// Also write a page with charts, the time of each stage, and pictures of the first sample
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
}

impl Flag {
    /// `others` are the command's other files, which the page must not replace.
    pub fn destination(&self, others: &[&Path]) -> Result<Option<Destination>> {
        self.report.as_deref().map(|path| Destination::new(path, others)).transpose()
    }
}

/// A page with all but its charts. Of `strategies`, it shows the budget nearest to the default, or else the last
/// strategy, and times that beside the deepest uniform one.
pub fn page(
    command: &str,
    engine: &mut Engine,
    report_sample: &mut ReportSample,
    strategies: &[Strategy],
) -> Result<Page> {
    let own = || strategies.iter().filter(|strategy| strategy.engine == 0 && strategy.policy != crate::Policy::Oracle);
    let budgets =
        own().filter_map(
            |strategy| if let Effort::Budget(budget) = strategy.effort { Some((budget, strategy)) } else { None },
        );
    let distance = |budget: f64| (budget - engine.model().default_budget()).abs();
    let nearest = budgets.min_by(|a, b| distance(a.0).total_cmp(&distance(b.0))).map(|budget| budget.1);
    let shown = nearest.or(own().next_back()).cloned().unwrap_or(Effort::Default.into());
    let depths =
        own().filter_map(|strategy| if let Effort::Uniform(depth) = strategy.effort { Some(depth) } else { None });
    let deepest = depths.max().filter(|_| !matches!(shown.effort, Effort::Uniform(_)));
    let timed = Vec::from_iter(deepest.map(|depth| Effort::Uniform(depth).into()).into_iter().chain([shown.clone()]));
    Ok(Page {
        gallery: report_sample.gallery(engine, &shown)?,
        profiles: report_sample.profiles(engine, &timed)?,
        ..blank(command, engine)
    })
}

pub fn blank(command: &str, engine: &mut Engine) -> Page {
    let setting = Setting::of(engine);
    Page {
        title: format!("atca {command}: {}", setting.model),
        setting: print::heading(&setting, None),
        ..Page::default()
    }
}

/// The charts of errors that were measured without times. `strategies` has an entry for each of the `standings`.
pub fn frontier(
    (engines, report_sample): (&mut [Engine], &ReportSample),
    errors: &str,
    standings: impl Iterator<Item = Standing>,
    strategies: &[Option<Strategy>],
) -> Result<Section> {
    let standings =
        standings.zip(report_sample.times(engines, strategies)?).map(|(standing, ms)| Standing { ms, ..standing });
    let note = format!("{errors} Times are medians for one frame of the first sample.");
    Ok(Section::of("Error against cost".into(), note, standings.collect()))
}

pub fn standing(row: &Row) -> Standing {
    let (label, rival) = (row.label.clone(), row.mode == "against");
    Standing { label, rival, steps: row.budget, error: row.error, flops: row.total_flops, ms: None }
}

/// The depths and the budgets that a command tries unless it is told others.
pub fn usual_strategies(model: &Model) -> Vec<Strategy> {
    let base = model.recurrence().is_none().then_some(0);
    let depths = base.into_iter().chain(super::evaluation_args::usual_depths(model, 0)).map(Effort::Uniform);
    depths.chain(super::evaluation_args::usual_budgets(model).map(Effort::Budget)).map(Strategy::from).collect()
}

impl Report {
    /// Writes a page of this result, if one was asked for. The result is printed even if that fails.
    pub fn with_page(self, destination: Option<&Destination>, make: impl FnOnce() -> Result<Page>) -> Self {
        let write = |destination: &Destination| {
            let warnings = serde_json::from_value(self.json["warnings"].clone()).unwrap_or_default();
            let page = Page { warnings, text: self.text.clone(), ..make()? };
            destination.write(|file| file.write_all(page.html().into_string().as_bytes()))
        };
        let failure = destination.and_then(|destination| write(destination).err());
        Self { failure: self.failure.or(failure), ..self }
    }
}
