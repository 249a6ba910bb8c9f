//! `atca eval`: whether adaptivity pays on a test set, for one frame or over whole rollouts.

use std::path::PathBuf;
use std::time::Duration;

use super::args::Shared;
use super::eval_table::Record;
use super::evaluation_args::{self, EvaluationArgs, Scope};
use super::findings::Findings;
use super::page;
use super::print::{self, Report};
use crate::engine::Effort;
use crate::error::{Result, ensure};
use crate::measure::diagnosis::Diagnosis;
use crate::measure::matching::Saving;
use crate::measure::record::Setting;
use crate::measure::report::Page;
use crate::measure::strategy::{Naming, Strategy};
use crate::model::variation::Variation;
use crate::{Model, Policy};

/// Timing is not this command's main work, so it takes less long than in `bench`.
const TIMING: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// A shipped model's name, or a model file
    model: PathBuf,
    #[command(flatten)]
    evaluation: EvaluationArgs,
    /// Of learned, gain, residual, gradient, random and oracle [default: all that the model allows]
    #[arg(long, value_delimiter = ',', value_name = "P,..")]
    policy: Vec<Policy>,
    /// The side of the test set's grid, for a local model such as euler
    #[arg(long, value_name = "CELLS", conflicts_with = "data")]
    grid: Option<usize>,
    /// Let the samples of each batch share one budget
    #[arg(long)]
    pooled: bool,
    /// Measure whole rollouts of N frames [default: one frame; for a model without patches, all of each trajectory]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rollout: Option<u32>,
    /// Also run each budget with these shares of each frame's difficulties carried over
    #[arg(long, value_delimiter = ',', value_name = "SHARE,..", allow_negative_numbers = true)]
    #[arg(requires = "rollout", conflicts_with = "pooled")]
    carry: Vec<f32>,
    /// Also run each budget as one for the whole rollout
    #[arg(long, requires = "rollout", conflicts_with = "pooled")]
    over_rollout: bool,
    #[command(flatten)]
    page: page::Flag,
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let page = args.page.destination(&args.evaluation.files(&args.model))?;
    let model = Model::open(&args.model)?.varied(Variation { grid: args.grid, ..Variation::default() })?;
    let rivals = args.evaluation.rivals(&args.model, &model)?;
    let is_rollout = args.rollout.is_some() || model.refinement().is_none();
    let scope = if is_rollout { Scope::Rollouts(args.rollout.map(|frames| frames as usize)) } else { Scope::Pairs };
    args.check(&model, shared, is_rollout)?;
    let allowed = Policy::ALL.into_iter().filter(|&policy| model.check_policy(policy).is_ok());
    let policies = match (args.policy.is_empty(), is_rollout) {
        (true, true) => vec![Policy::Learned],
        (true, false) => allowed.collect(),
        (false, _) => args.policy.clone(),
    };
    let mut strategies = args.strategies(&model, &policies, is_rollout);
    strategies.iter().try_for_each(|strategy| evaluation_args::check(&model, strategy))?;
    strategies.extend(args.evaluation.rival_strategies(&rivals)?);

    let is_timed = !rivals.is_empty() || page.is_some();
    let chooses = is_timed || strategies.iter().any(Strategy::is_adaptive);
    let options = (&shared.options(), shared.seed);
    let mut study = args.evaluation.study((&model, &rivals), options, (Naming::Eval, scope), chooses)?;
    let test = study.test.as_mut().expect("there is a truth");
    let test_samples = test.count;
    let frames = test.rollout;
    let mut ranked = policies.clone();
    ranked.retain(|policy| matches!(policy, Policy::Learned | Policy::Residual | Policy::Gradient));
    let diagnose = || print::stage("diagnosing", |_| Diagnosis::of(&mut study.engines[0], test, &ranked, shared.seed));
    let diagnosis = (!is_rollout).then(diagnose).transpose()?;
    let mut rows = print::stage("evaluating", |tick| study.score(&strategies, tick))?;
    if is_timed {
        let timer = args.evaluation.timer(shared, TIMING, false)?;
        let wanted = |one: &Strategy| one.competes() && [Policy::Learned, policies[0]].contains(&one.policy);
        rows = print::stage("timing", |tick| study.time(&rows, wanted, (&timer, 1), tick))?;
    }
    study.warnings.iter().for_each(|warning| print::aside("warning", warning));

    let efforts = args.evaluation.efforts.adaptive(&model, policies[0]);
    let budgets =
        efforts.iter().filter_map(|effort| if let Effort::Budget(budget) = *effort { Some(budget) } else { None });
    let is_steady = model.dt().is_none();
    let scope = match (is_rollout, is_steady) {
        (_, true) => "On these samples",
        (true, false) => "Over these rollouts",
        (false, false) => "For one frame",
    };
    let record = Record {
        setting: Setting::of(&mut study.engines[0]),
        test_samples,
        trajectories: study.split.trajectories,
        frames,
        is_steady,
        diagnosis: diagnosis.map(|found| found.with_theory(&rows, &Vec::from_iter(budgets), model.max_depth())),
        savings: Saving::all(&rows, study.metric),
        warnings: study.warnings.clone(),
        findings: Findings::of(&study, rows, scope.into()),
    };
    let blocks = record.blocks();
    Ok(Report::new(print::blocks(&blocks), serde_json::json!(record)).with_page(page.as_ref(), || {
        let rest = page::page("eval", study, &record.findings, &args.evaluation, shared)?;
        let sections = [record.findings.charts("Error against cost", "")].into_iter().chain(rest.sections).collect();
        Ok(Page { answer: record.findings.sentences(), sections, figures: blocks, ..rest })
    }))
}

impl Args {
    fn check(&self, model: &Model, shared: &Shared, is_rollout: bool) -> Result<()> {
        let name = model.name();
        let is_trained = !model.manifest.synthetic;
        ensure!(is_trained, Input, "{name} has seeded weights, so its errors mean nothing; `atca bench` times it");
        let has_truth = model.manifest.equation.is_some() || self.evaluation.data.is_some();
        ensure!(has_truth, Input, "{name} names no equation, so it has no test set; give one with --data FILE");
        shared.check_one_precision()?;
        if !self.policy.is_empty() || !self.carry.is_empty() || self.over_rollout || self.pooled {
            model.check_patches()?;
        }
        self.policy.iter().try_for_each(|&policy| model.check_policy(policy))?;
        if is_rollout {
            let has_oracle = self.policy.contains(&Policy::Oracle);
            ensure!(!has_oracle, Input, "the oracle knows the truth of one frame, and not of a rollout");
            let has_pairs = self.evaluation.pairs.is_some();
            ensure!(!has_pairs, Input, "whole rollouts are measured, so --pairs has no use; give --samples");
        }
        model.check_steps_in_time(self.rollout.unwrap_or(1) as usize)
    }

    /// Each policy spends each budget. A threshold is in the units of one policy, so only the first takes it.
    fn strategies(&self, model: &Model, policies: &[Policy], is_rollout: bool) -> Vec<Strategy> {
        let depths = self.evaluation.efforts.depths(model, 0);
        let uniform = self.evaluation.efforts.all(model).into_iter().map(Strategy::from);
        let mut strategies = Vec::from_iter(uniform.filter(|strategy| !strategy.is_adaptive()));
        if !is_rollout && model.refinement().is_some_and(|refinement| refinement.halo().is_some()) {
            strategies
                .extend(depths.iter().map(|&depth| Strategy { on_windows: true, ..Effort::Uniform(depth).into() }));
        }
        for effort in self.evaluation.efforts.adaptive(model, policies[0]) {
            match effort {
                Effort::Budget(_) => policies.iter().for_each(|&policy| {
                    let plain = Strategy { policy, pooled: self.pooled, ..effort.clone().into() };
                    strategies.push(plain.clone());
                    strategies.extend(self.carry.iter().map(|&carry| Strategy { carry, ..plain.clone() }));
                    strategies.extend(self.over_rollout.then_some(Strategy { over_rollout: true, ..plain }));
                }),
                Effort::Threshold(_) => strategies.push(Strategy { policy: policies[0], ..effort.into() }),
                _ => strategies.push(effort.into()),
            }
        }
        strategies
    }
}
