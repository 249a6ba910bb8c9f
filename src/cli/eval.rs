//! `atca eval`: whether adaptivity pays on a test set.

use std::path::PathBuf;

use super::args::Shared;
use super::eval_table::{Concentration, Correlation, Findings};
use super::evaluation_args::{self, EvaluationArgs};
use super::print::{self, Report};
use super::rivalry::{Rivalry, Scored};
use super::{eval_rollouts, page};
use crate::error::{Result, ensure};
use crate::measure::answer::Errors;
use crate::measure::eval::{Entrant, Evaluation, Method, Saving};
use crate::measure::record::Setting;
use crate::measure::report::{Page, Standing};
use crate::measure::theory;
use crate::model::variation::Variation;
use crate::{Model, Policy};

#[derive(clap::Args)]
pub struct Args {
    /// A shipped model's name, or a model file
    model: PathBuf,
    #[command(flatten)]
    pub evaluation: EvaluationArgs,
    /// Of learned, gain, residual, gradient, random and oracle [default: all that the model allows]
    #[arg(long, value_delimiter = ',', value_name = "P,..")]
    pub policy: Vec<Policy>,
    /// The side of the test set's grid, for a local model such as euler
    #[arg(long, value_name = "CELLS", conflicts_with = "data")]
    grid: Option<usize>,
    /// Let the samples of each batch share one budget
    #[arg(long)]
    pub pooled: bool,
    /// Measure whole rollouts of N frames [default: one frame; for a model without patches, all of each trajectory]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub rollout: Option<u32>,
    /// Also run each budget with these shares of each frame's difficulties carried over
    #[arg(long, value_delimiter = ',', value_name = "SHARE,..", allow_negative_numbers = true)]
    #[arg(requires = "rollout", conflicts_with = "pooled")]
    pub carry: Vec<f32>,
    /// Also run each budget as one for the whole rollout
    #[arg(long, requires = "rollout", conflicts_with = "pooled")]
    pub over_rollout: bool,
    #[command(flatten)]
    page: page::Flag,
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let page = args.page.destination(&args.evaluation.files(&args.model))?;
    let model = Model::open(&args.model)?.varied(Variation { grid: args.grid, ..Variation::default() })?;
    let rivals = args.evaluation.rivals(&args.model, &model)?;
    let (name, (depths, budgets)) = (model.name(), args.evaluation.efforts(&model, 0)?);
    ensure!(
        !model.manifest.synthetic,
        Input,
        "{name} has seeded weights, so its errors mean nothing; `atca bench` times it"
    );
    let has_truth = model.manifest.equation.is_some() || args.evaluation.data.is_some();
    ensure!(has_truth, Input, "{name} names no equation, so it has no test set; give one with --data FILE");
    args.policy.iter().try_for_each(|&policy| model.check_policy(policy))?;
    if args.rollout.is_some() || model.refinement().is_none() {
        return eval_rollouts::run(args, shared, &model, &rivals, page.as_ref());
    }
    let allowed = Policy::ALL.into_iter().filter(|&policy| model.check_policy(policy).is_ok());
    let policies = if args.policy.is_empty() { allowed.collect() } else { args.policy.clone() };

    let mut methods = Vec::from_iter(
        [0].iter().chain(depths.iter().filter(|&&depth| depth > 0)).map(|&depth| Method::Uniform(depth)),
    );
    if model.refinement().is_some_and(|refinement| refinement.halo().is_some()) {
        methods.extend(depths.iter().map(|&depth| Method::Windows(depth)));
    }
    for &budget in &budgets {
        methods.extend(policies.iter().map(|&policy| Method::Budget { policy, budget, pooled: args.pooled }));
    }
    methods.extend(args.evaluation.tolerance.iter().map(|&tolerance| Method::Tolerance(tolerance)));

    let rival_entrants =
        rivals.iter().zip(1..).map(|(rival, engine)| Entrant::new(engine, Method::Uniform(rival.max_depth())));
    let entrants = Vec::from_iter(methods.into_iter().map(|method| Entrant::new(0, method)).chain(rival_entrants));
    let shown = Vec::from_iter(entrants.iter().map(|entrant| entrant.method.as_strategy(entrant.engine)));
    let mut ranked = policies;
    ranked.retain(|policy| matches!(policy, Policy::Learned | Policy::Residual | Policy::Gradient));

    let (mut engines, progress) =
        (evaluation_args::engines(shared, &model, &rivals)?, print::progress("evaluating", 1));
    progress.tick();
    let mut pairs = shared.options().pool()?.install(|| args.evaluation.pairs(&model))?.expect("there is a truth");
    let mut warnings = pairs.warnings.clone();
    progress.set_length((entrants.len() * pairs.count()) as u64);
    let tick = |samples: usize| progress.inc(samples as u64);
    let evaluation = Evaluation::measure(&mut engines, entrants, &ranked, &mut pairs, shared.seed, tick)?;
    drop(progress);

    let Evaluation { rows, trajectories, correlations, ref base_errors, ref patch_errors, .. } = evaluation;
    let own_uniform = rows.iter().filter(|row| row.mode == "uniform");
    let decay_rate = theory::decay_rate(own_uniform.map(|row| (row.budget, row.share_of_base)));
    let spearman = ranked.iter().zip(correlations).map(|(policy, rho)| Correlation { policy: policy.to_string(), rho });
    let expected =
        |rate: f64, budget: &f64| theory::expected(patch_errors, base_errors, rate, model.max_depth(), *budget);
    let baselines = rows[1..].iter().filter(|row| row.policy.is_none() && row.tolerance.is_none());
    warnings.extend_from_slice(&evaluation.warnings);
    warnings.iter().for_each(|warning| print::aside("warning", warning));
    let scored = rows.iter().zip(&shown).filter_map(|(row, strategy)| {
        let nrmse = row.scores.as_ref().and_then(|scores| scores.nrmse);
        let errors = Errors { relative: Some(row.error), increment: row.increment_error, nrmse };
        Some(Scored { label: &row.label, errors, flops: row.total_flops, strategy: strategy.as_ref()? })
    });
    let findings = Findings {
        rivalry: Rivalry::measure(&args.evaluation, shared, &mut engines, scored, "For one frame")?,
        setting: Setting::of(&mut engines[0]),
        test_samples: pairs.count(),
        trajectories,
        spearman: spearman.collect(),
        concentration: [0.1, 0.25]
            .map(|patches| Concentration { patches, error: theory::concentration(patch_errors, patches) }),
        residual_ratio: evaluation.residual_ratio,
        decay_rate,
        theory: decay_rate
            .iter()
            .filter(|&&rate| rate > 0.0)
            .flat_map(|&rate| budgets.iter().map(move |b| expected(rate, b)))
            .collect(),
        savings: baselines.map(|baseline| Saving::against(baseline, &rows)).collect(),
        warnings,
        rows,
    };
    Ok(Report::new(findings.text(), serde_json::json!(findings)).with_page(page.as_ref(), || {
        let mut report_sample =
            shared.options().pool()?.install(|| args.evaluation.report_sample(&model, page::FRAMES, shared.seed))?;
        let standings = findings.rows.iter().map(|row| Standing {
            label: row.label.clone(),
            rival: row.mode == "against",
            steps: row.budget,
            error: Some(row.error),
            flops: row.total_flops,
            ms: None,
        });
        let errors = format!("The error is the mean of one frame over {} samples.", findings.test_samples);
        let sections = vec![page::frontier((&mut engines, &report_sample), &errors, standings, &shown)?];
        let strategies = Vec::from_iter(shown.iter().flatten().cloned());
        let answer = findings.rivalry.plain_answer();
        Ok(Page { answer, sections, ..page::page("eval", &mut engines[0], &mut report_sample, &strategies)? })
    }))
}
