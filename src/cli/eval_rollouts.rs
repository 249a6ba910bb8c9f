//! `atca eval` over whole rollouts.

use serde::Serialize;

use super::args::Shared;
use super::eval::{self, Args};
use super::frontier_table;
use super::print::{self, Report, optional, significant};
use super::{eval_table, evaluation_args, page};
use crate::engine::rollout::Effort;
use crate::error::{Result, ensure};
use crate::measure::frontier::Comparison;
use crate::measure::gas::GasHealth;
use crate::measure::record::Setting;
use crate::measure::report::{Page, ReportSample};
use crate::measure::rollouts::{self, Row};
use crate::measure::way::Way;
use crate::output::Destination;
use crate::{Model, Policy};

#[derive(Serialize)]
struct Findings {
    #[serde(flatten)]
    setting: Setting,
    trajectories: usize,
    frames: usize,
    frontier: Option<Comparison>,
    #[serde(skip)]
    preferred_budget: Option<f64>,
    warnings: Vec<String>,
    rows: Vec<Row>,
}

fn ways(args: &Args, model: &Model) -> Result<Vec<Way>> {
    let (depths, budgets) = args.evaluation.efforts(model, 0)?;
    if !args.policy.is_empty() || !args.carry.is_empty() || args.over_rollout || args.pooled {
        model.check_patches()?;
    }
    ensure!(
        !args.policy.contains(&Policy::Oracle),
        Input,
        "the oracle knows the truth of one step, and not of a rollout"
    );
    let base = model.recurrence().is_none().then_some(0);
    let depths = base.into_iter().chain(depths.into_iter().filter(|&depth| depth > 0));
    let mut ways = Vec::from_iter(depths.map(|depth| Way::from(Effort::Uniform(depth))));
    for budget in budgets {
        for &policy in if args.policy.is_empty() { &[Policy::Learned] } else { args.policy.as_slice() } {
            let plain = Way { policy, pooled: args.pooled, ..Effort::Budget(budget).into() };
            ways.push(plain.clone());
            ways.extend(args.carry.iter().map(|&carry| Way { carry, ..plain.clone() }));
            ways.extend(args.over_rollout.then_some(Way { over_rollout: true, ..plain }));
        }
    }
    ways.extend(args.evaluation.tolerance.iter().map(|&tolerance| Way::from(Effort::Tolerance(tolerance))));
    Ok(ways)
}

pub fn run(
    args: &Args,
    shared: &Shared,
    model: &Model,
    rivals: &[Model],
    page: Option<&Destination>,
) -> Result<Report> {
    let (mut ways, wanted) = (ways(args, model)?, args.rollout.map(|frames| frames as usize));
    ways.extend(
        rivals.iter().zip(1..).map(|(rival, engine)| Way { engine, ..Effort::Uniform(rival.max_depth()).into() }),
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

    progress.set_length((ways.len() * truth.samples()) as u64);
    let tick = |samples: usize| progress.inc(samples as u64);
    let rows = rollouts::measure(&mut engines, &ways, &mut truth, (frames, shared.seed), &mut warnings, tick)?;
    drop(progress);
    let failures = rows.iter().filter_map(|row| Some((&row.label, row.failed_at_frame?)));
    warnings
        .extend(failures.map(|(label, frame)| format!("{label} is not finite from frame {frame}, so it has no error")));
    warnings.iter().for_each(|warning| print::aside("warning", warning));
    let scored = rows.iter().map(|row| (row.label.as_str(), row.increment_error, row.total_flops));
    let findings = Findings {
        frontier: eval::frontier(args, shared, &mut engines, scored.zip(ways.iter().map(Some)))?,
        preferred_budget: model.manifest.suggested.as_ref().map(|suggested| suggested.budget),
        setting: Setting::of(&mut engines[0]),
        trajectories: truth.samples(),
        frames,
        warnings,
        rows,
    };
    Ok(Report::new(findings.text(), serde_json::json!(findings)).with_page(page, || {
        let errors = format!("The error is the mean over {} rollouts of {frames} frames.", truth.samples());
        let mut report_sample = ReportSample::new(model, Some(truth), frames, shared.seed)?;
        let (standings, shown) =
            (findings.rows.iter().map(page::standing), Vec::from_iter(ways.iter().cloned().map(Some)));
        let sections = vec![page::frontier((&mut engines, &report_sample), &errors, standings, &shown)?];
        Ok(Page { sections, ..page::page("eval", &mut engines[0], &mut report_sample, &ways)? })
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
        let scores = format!(
            "{}\nError is the mean relative L2 over {} rollouts of {} frames. Intervals are 95%, and FLOPs are of one \
             frame.\nThe horizon is the time until the correlation with the truth falls under 0.70 to 0.99, \
             on average.\n\n{}\n\n{}",
            print::heading(&self.setting, None),
            self.trajectories,
            self.frames,
            print::table(&Vec::from_iter([header.to_vec()].into_iter().chain(self.rows.iter().map(line))), 1),
            eval_table::scores(self.rows.iter().map(|row| (&row.label, &row.scores)))
        );
        let answer = |frontier| frontier_table::text(frontier, self.preferred_budget, "Over these rollouts");
        let paragraphs = [scores].into_iter().chain(self.gas()).chain(self.frontier.as_ref().map(answer));
        Vec::from_iter(paragraphs).join("\n\n")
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
