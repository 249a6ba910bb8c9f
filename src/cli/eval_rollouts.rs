//! `atca eval` over whole rollouts.

use serde::Serialize;

use super::args::Shared;
use super::eval::Args;
use super::print::{self, Report, optional, significant};
use super::rivalry::{Rivalry, Scored};
use super::{eval_table, evaluation_args, page};
use crate::engine::Effort;
use crate::error::{Result, ensure};
use crate::measure::answer::Errors;
use crate::measure::gas::GasHealth;
use crate::measure::record::Setting;
use crate::measure::report::{Page, ReportSample};
use crate::measure::rollouts::{self, Row};
use crate::measure::strategy::Strategy;
use crate::output::Destination;
use crate::{Model, Policy};

/// A steady problem has no time, so its table leaves these out.
const HORIZON_COLUMNS: std::ops::Range<usize> = 5..7;

#[derive(Serialize)]
struct Findings {
    #[serde(flatten)]
    setting: Setting,
    trajectories: usize,
    frames: usize,
    #[serde(skip)]
    is_steady: bool,
    #[serde(flatten)]
    rivalry: Rivalry,
    warnings: Vec<String>,
    rows: Vec<Row>,
}

fn strategies(args: &Args, model: &Model) -> Result<Vec<Strategy>> {
    let (depths, budgets) = args.evaluation.efforts(model, 0)?;
    if !args.policy.is_empty() || !args.carry.is_empty() || args.over_rollout || args.pooled {
        model.check_patches()?;
    }
    ensure!(
        !args.policy.contains(&Policy::Oracle),
        Input,
        "the oracle knows the truth of one frame, and not of a rollout"
    );
    let base = model.recurrence().is_none().then_some(0);
    let depths = base.into_iter().chain(depths.into_iter().filter(|&depth| depth > 0));
    let mut strategies = Vec::from_iter(depths.map(|depth| Strategy::from(Effort::Uniform(depth))));
    for budget in budgets {
        for &policy in if args.policy.is_empty() { &[Policy::Learned] } else { args.policy.as_slice() } {
            let plain = Strategy { policy, pooled: args.pooled, ..Effort::Budget(budget).into() };
            strategies.push(plain.clone());
            strategies.extend(args.carry.iter().map(|&carry| Strategy { carry, ..plain.clone() }));
            strategies.extend(args.over_rollout.then_some(Strategy { over_rollout: true, ..plain }));
        }
    }
    strategies.extend(args.evaluation.tolerance.iter().map(|&tolerance| Strategy::from(Effort::Tolerance(tolerance))));
    Ok(strategies)
}

pub fn run(
    args: &Args,
    shared: &Shared,
    model: &Model,
    rivals: &[Model],
    page: Option<&Destination>,
) -> Result<Report> {
    let (mut strategies, wanted) = (strategies(args, model)?, args.rollout.map(|frames| frames as usize));
    strategies.extend(
        rivals.iter().zip(1..).map(|(rival, engine)| Strategy { engine, ..Effort::Uniform(rival.max_depth()).into() }),
    );
    ensure!(
        args.evaluation.pairs.is_none(),
        Input,
        "whole rollouts are measured, so --pairs has no use; give --samples"
    );
    model.check_steps_in_time(wanted.unwrap_or(1))?;
    let (mut engines, progress) = (evaluation_args::engines(shared, model, rivals)?, print::progress("evaluating", 1));
    progress.tick();
    let (mut truth, mut warnings) = shared.options().pool()?.install(|| args.evaluation.trajectories(model, wanted))?;
    let (most, frames) = (truth.steps(), wanted.unwrap_or(truth.steps()));
    let first = if truth.history() == 1 { String::new() } else { format!(" {}", truth.history()) };
    ensure!(frames <= most, Input, "the trajectories have {most} frames after their first{first}, and not {frames}");

    progress.set_length((strategies.len() * truth.samples()) as u64);
    let tick = |samples: usize| progress.inc(samples as u64);
    let rows = rollouts::measure(&mut engines, &strategies, &mut truth, (frames, shared.seed), &mut warnings, tick)?;
    drop(progress);
    let failures = rows.iter().filter_map(|row| Some((&row.label, row.failed_at_frame?)));
    warnings
        .extend(failures.map(|(label, frame)| format!("{label} is not finite from frame {frame}, so it has no error")));
    warnings.iter().for_each(|warning| print::aside("warning", warning));
    let scored = rows.iter().zip(&strategies).map(|(row, strategy)| {
        let nrmse = row.scores.as_ref().and_then(|scores| scores.nrmse);
        let errors = Errors { relative: row.error, increment: row.increment_error, nrmse };
        Scored { label: &row.label, errors, flops: row.total_flops, strategy }
    });
    let is_steady = model.manifest.dt.is_none();
    let scope = if is_steady { "On these samples" } else { "Over these rollouts" };
    let findings = Findings {
        rivalry: Rivalry::measure(&args.evaluation, shared, &mut engines, scored, scope)?,
        setting: Setting::of(&mut engines[0]),
        trajectories: truth.samples(),
        frames,
        is_steady,
        warnings,
        rows,
    };
    Ok(Report::new(findings.text(), serde_json::json!(findings)).with_page(page, || {
        let errors = format!("The error is the mean over {} rollouts of {frames} frames.", truth.samples());
        let mut report_sample = ReportSample::new(model, Some(truth), frames, shared.seed)?;
        let (standings, shown) =
            (findings.rows.iter().map(page::standing), Vec::from_iter(strategies.iter().cloned().map(Some)));
        let sections = vec![page::frontier((&mut engines, &report_sample), &errors, standings, &shown)?];
        let answer = findings.rivalry.plain_answer();
        Ok(Page { answer, sections, ..page::page("eval", &mut engines[0], &mut report_sample, &strategies)? })
    }))
}

impl Findings {
    fn text(&self) -> String {
        let (unit, size) = print::flop_unit(self.rows.iter().map(|row| row.total_flops as u64).max().unwrap_or(0));
        let header = ["mode", "steps", "error %", "interval", "MSE", "horizon", "worst", unit, "% of increment"]
            .map(String::from);
        let hundredths = |share: f64| significant(100.0 * share);
        let line = |row: &Row| {
            vec![
                row.label.clone(),
                format!("{:.2}", row.budget),
                optional(row.error.map(hundredths)),
                optional(row.error_interval.map(|ends| ends.map(hundredths).join(" to "))),
                optional(row.mse.map(|mse| format!("{mse:.2e}"))),
                optional(row.mean_horizon.map(significant)),
                optional(row.worst_horizon.map(significant)),
                significant(row.total_flops / size),
                optional(row.increment_error.map(hundredths)),
            ]
        };
        let mut lines = Vec::from_iter([header.to_vec()].into_iter().chain(self.rows.iter().map(line)));
        if self.is_steady {
            lines.iter_mut().for_each(|cells| drop(cells.drain(HORIZON_COLUMNS)));
        }
        let scores = format!(
            "{}\n{}\n\n{}\n\n{}",
            print::heading(&self.setting, None),
            self.method(),
            print::table(&lines, 1),
            eval_table::scores(self.rows.iter().map(|row| (&row.label, &row.scores)))
        );
        let rivalry = Some(self.rivalry.text()).filter(|text| !text.is_empty());
        let paragraphs = [scores].into_iter().chain(self.gas()).chain(rivalry);
        Vec::from_iter(paragraphs).join("\n\n")
    }

    fn method(&self) -> String {
        let Self { trajectories, frames, .. } = self;
        if self.is_steady {
            return format!(
                "Error is the mean relative L2 over {trajectories} samples. Intervals are 95%, and FLOPs are of one."
            );
        }
        format!(
            "Error is the mean relative L2 over {trajectories} rollouts of {frames} frames. Intervals are 95%, and \
             FLOPs are of one frame.\nThe horizon is the time until the correlation with the truth falls under 0.70 \
             to 0.99, on average."
        )
    }

    fn gas(&self) -> Option<String> {
        let header = ["worst of any frame", "density", "pressure", "mass drift", "energy drift"].map(String::from);
        let line = |row: &Row| {
            let GasHealth { min_density, min_pressure, mass_drift, energy_drift } = row.gas?;
            let least = [min_density, min_pressure].map(|value| format!("{value:.3}"));
            let drifts = [mass_drift, energy_drift].map(|drift| format!("{drift:.1e}"));
            Some([row.label.clone()].into_iter().chain(least).chain(drifts).collect())
        };
        let lines = Vec::from_iter([header.to_vec()].into_iter().chain(self.rows.iter().filter_map(line)));
        (lines.len() > 1).then(|| print::table(&lines, 1))
    }
}
