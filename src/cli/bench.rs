//! `atca bench`: uniform against adaptive refinement.

use std::io::Write;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::json;

use super::args::{Patching, Shared, read_depths};
use super::bench_table::Table;
use super::evaluation_args::{self, EvaluationArgs, Scope};
use super::findings::Findings;
use super::print::{self, Report};
use super::{export, page};
use crate::engine::Effort;
use crate::error::{Result, fail};
use crate::measure::bench::{self, REFERENCE_DEPTH};
use crate::measure::record::{Row, Setting};
use crate::measure::report::Page;
use crate::measure::strategy::{Naming, Strategy};
use crate::measure::study::Study;
use crate::measure::{classical, times};
use crate::model::validate::MAX_BATCH;
use crate::output::Destination;
use crate::{Device, Model, Options, Policy};

#[derive(clap::Args)]
pub struct Args {
    /// A shipped model's name, or a model file
    #[arg(default_value = "navier-stokes")]
    model: PathBuf,
    #[command(flatten)]
    evaluation: EvaluationArgs,
    /// What gives the steps their priorities: learned, gain, residual, gradient or random
    #[arg(long, default_value_t)]
    policy: Policy,
    /// Also time the depths in this [sample, *patches] array, or in the `steps` of an earlier run
    #[arg(long, value_name = "FILE")]
    depths: Option<PathBuf>,
    /// Also time each adaptive row as masked dense, as a batch per depth and, on a GPU, without a graph
    #[arg(long)]
    ablation: bool,
    /// Also solve the same pairs with the equation's classical solver, on the CPU
    #[arg(long)]
    classical: bool,
    /// Batch sizes [default: the model's own, or 1,16; for a preset, 1]
    #[arg(long, value_delimiter = ',', value_name = "N,..")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_BATCH as i64))]
    batch: Vec<u32>,
    /// Flush the caches before each timed part
    #[arg(long)]
    cold: bool,
    /// Also write every field of every row as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Also write the tables as Markdown
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    #[command(flatten)]
    page: page::Flag,
    #[command(flatten)]
    patching: Patching,
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let mut files = args.evaluation.files(&args.model);
    files.extend(args.depths.as_deref());
    let [csv, markdown, page] = [&args.csv, &args.markdown, &args.page.report].map(|path| {
        let destination = path.as_deref().map(|path| Destination::new(path, &files)).transpose();
        files.extend(path.as_deref());
        destination
    });
    let csv = csv?;
    let markdown = markdown?;
    let page = page?;

    let models = args.patching.sweep(&args.model)?;
    let rivals: Vec<_> =
        models.iter().map(|model| args.evaluation.rivals(&args.model, model)).collect::<Result<_>>()?;
    let mut options = Vec::from_iter(shared.precision.iter().map(|&precision| shared.options().precision(precision)));
    options.extend(shared.precision.is_empty().then(|| shared.options()));
    let mut tables = Vec::new();
    let mut warnings = Vec::new();
    let mut pictured = None;
    for (model, rivals) in models.iter().zip(&rivals) {
        for options in &options {
            let (table, study) = measure(args, shared, (model, rivals), options)?;
            // The default depths go past the training on purpose, since the realised share needs one of them.
            let is_expected = args.evaluation.efforts.uniform.is_empty() && args.depths.is_none();
            for warning in study.warnings.iter().filter(|&warning| !is_expected || *warning != model.depth_warning()) {
                warnings.extend(Some(warning.clone()).filter(|warning| !warnings.contains(warning)));
            }
            pictured = pictured.or(page.as_ref().map(|_| study));
            tables.push(table);
        }
    }
    warnings.iter().for_each(|warning| print::aside("warning", warning));

    let batches = || tables.iter().flat_map(|table| table.batches.iter().map(move |findings| (table, findings)));
    let all_rows = batches().flat_map(|(table, findings)| findings.rows.iter().map(move |row| (table, row)));
    let (bases, rows): (Vec<_>, Vec<_>) = all_rows.partition(|(table, row)| table.adds_base && row.strategy.is_base());
    let [bases, rows] = [bases, rows].map(|rows| Vec::from_iter(rows.into_iter().map(|(_, row)| row)));
    let blocks = Vec::from_iter(tables.iter().flat_map(Table::blocks));
    let written = [
        csv.map(|csv| csv.write(|file| export::csv(file, &rows))),
        markdown.map(|markdown| markdown.write(|file| file.write_all(export::markdown(&blocks).as_bytes()))),
    ];
    let first = &tables[0];
    let over_batches = |table: &Table| {
        bench::over_batches(&Vec::from_iter(table.batches.iter().map(|one| &one.rows[..])), table.batches[0].metric)
    };
    let json = json!({
        "model": models[0].name(), "synthetic": models[0].manifest.synthetic,
        "peak_flops": first.ceilings.map(|peak| peak.flops), "peak_bytes": first.ceilings.map(|peak| peak.bytes),
        "base_error": first.base_error(), "test_samples": first.test_samples, "split": first.batches[0].split,
        "warnings": warnings, "rows": rows, "bases": bases,
        "matches": Vec::from_iter(tables.iter().flat_map(over_batches)),
        "answers": Vec::from_iter(batches().flat_map(|(_, one)| one.answers.iter().map(|answer| placed(one, answer)))),
        "frontiers": Vec::from_iter(batches().filter_map(|(_, one)| Some(placed(one, one.frontier.as_ref()?)))),
        "classical": Vec::from_iter(tables.iter().flat_map(|table| &table.classical)),
    });
    let failure = written.into_iter().flatten().find_map(Result::err);
    Ok(Report { text: print::blocks(&blocks), json, failure }.with_page(page.as_ref(), || {
        // An answer names neither the patches nor the precision, so in a sweep it is clear only beside its table.
        let is_sweep = tables.len() > 1;
        let answer = batches().filter(|_| !is_sweep).flat_map(|(_, findings)| findings.sentences()).collect();
        let charts = batches().map(|(table, findings)| {
            let setting = if is_sweep { print::heading(&table.setting, None) + "\n" } else { String::new() };
            findings.charts(&findings.scope, &setting)
        });
        let study = pictured.expect("a page was asked for");
        let rest = page::page("bench", study, &first.batches[0], &args.evaluation, shared)?;
        Ok(Page { answer, sections: charts.chain(rest.sections).collect(), figures: blocks, ..rest })
    }))
}

/// Adds the grid, the precision and the batch to a part of the record.
fn placed(findings: &Findings, part: &impl Serialize) -> serde_json::Value {
    let timed = findings.rows.iter().find_map(|row| row.timed.as_ref()).expect("a benchmark times its rows");
    let mut whole = json!({ "grid": timed.setting.grid, "precision": timed.setting.precision, "batch": timed.batch });
    whole.as_object_mut().into_iter().zip(json!(part).as_object()).for_each(|(whole, part)| whole.extend(part.clone()));
    whole
}

/// Measures one model in one precision, at each batch size.
fn measure(
    args: &Args,
    shared: &Shared,
    (model, rivals): (&Model, &[Model]),
    options: &Options,
) -> Result<(Table, Study)> {
    let mut own = strategies(args, model);
    own.iter().try_for_each(|strategy| evaluation_args::check(model, strategy))?;
    let adds_base = model.recurrence().is_none() && !own.iter().any(Strategy::is_base);
    own.splice(0..0, adds_base.then(|| Effort::Uniform(0).into()));
    let chooses = own.len() + rivals.len() > 1 || args.depths.is_some();
    let mut study =
        args.evaluation.study((model, rivals), (options, shared.seed), (Naming::Bench, Scope::Pairs), chooses)?;
    if let Some(path) = &args.depths {
        let grid = study.test.as_ref().map_or(model.grid(), |test| test.data().grid());
        own.push(Strategy { policy: args.policy, ..Effort::Depths(read_depths(path, model, grid)?).into() });
    }

    let coupled = model.refinement().is_none_or(|refinement| refinement.halo().is_none());
    let graphs = matches!(study.engines[0].device(), Device::Cuda(_)) && !shared.no_graph;
    let mut strategies = args.evaluation.rival_strategies(rivals)?;
    for strategy in own {
        let is_ablated = args.ablation && !matches!(strategy.effort, Effort::Uniform(_) | Effort::Tolerance(_));
        strategies.extend(strategy.ablations(coupled, graphs).into_iter().filter(|_| is_ablated).chain([strategy]));
    }
    let classical = match (args.classical, &mut study.test) {
        (false, _) => Vec::new(),
        (true, Some(pairs)) => options.pool()?.install(|| classical::measure(model, pairs))?,
        (true, None) => fail!(Input, "{} names no equation, so it has no classical solver", model.name()),
    };
    let ceilings = study.engines[0].backend().ceilings()?;
    let scored = print::stage("scoring", |tick| study.score(&strategies, tick))?;

    let sizes = match (args.batch.as_slice(), model.manifest.synthetic) {
        ([], true) => vec![1],
        ([], false) => model.manifest.suggested.as_ref().map_or(vec![1, 16], |own| own.batches.clone()),
        (given, _) => given.iter().map(|&batch| batch as usize).collect(),
    };
    let timer = args.evaluation.timer(shared, times::DURATION, args.cold)?;
    let mut batches = Vec::new();
    for size in sizes {
        let mut rows: Vec<Row> = print::stage("timing", |tick| study.time(&scored, |_| true, (&timer, size), tick))?;
        bench::relate(&mut rows, ceilings.map(|peak| peak.flops));
        batches.push(Findings::of(&study, rows, format!("At batch {size}")));
    }
    let setting = Setting::of(&mut study.engines[0]);
    let test_samples = study.test.as_ref().map(|test| test.count);
    let is_synthetic = model.manifest.synthetic;
    Ok((Table { setting, is_synthetic, ceilings, test_samples, adds_base, batches, classical }, study))
}

fn strategies(args: &Args, model: &Model) -> Vec<Strategy> {
    let efforts = &args.evaluation.efforts;
    let mut depths = efforts.depths(model, REFERENCE_DEPTH);
    // A base alone is measured by itself.
    depths.extend(depths.is_empty().then_some(0));
    let uniform =
        |on_windows| depths.iter().map(move |&depth| Strategy { on_windows, ..Effort::Uniform(depth).into() });
    let has_windows =
        !model.manifest.synthetic && model.refinement().is_some_and(|refinement| refinement.halo().is_some());
    let adaptive = efforts.adaptive(model, args.policy).into_iter();
    let adaptive = adaptive.map(|effort| Strategy { policy: args.policy, ..effort.into() });
    uniform(false).chain(uniform(true).filter(|_| has_windows)).chain(adaptive).collect()
}
