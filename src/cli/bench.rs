//! `atca bench`: uniform against adaptive refinement.

use std::io::Write;
use std::path::PathBuf;

use indicatif::ProgressBar;
use serde_json::json;

use super::args::{self, Patching, Shared, read_depths};
use super::bench_table::Section;
use super::evaluation_args::EvaluationArgs;
use super::print::{self, Report};
use super::{export, page};
use crate::backend::Conditions;
use crate::domain::Array;
use crate::engine::Effort;
use crate::error::{Result, fail};
use crate::measure::answer::Measure;
use crate::measure::bench::{Bench, REFERENCE_DEPTH};
use crate::measure::classical;
use crate::measure::contender::{Contender, Workload};
use crate::measure::matching::matches;
use crate::measure::pairs::Pairs;
use crate::measure::report::{Page, ReportSample};
use crate::measure::strategy::Strategy;
use crate::measure::test_set::TestSet;
use crate::model::validate::MAX_BATCH;
use crate::output::Destination;
use crate::{Device, Engine, Model, Policy};

/// Steps of the progress bar for each batch size.
const TICKS: u64 = 100;

#[derive(clap::Args)]
pub struct Args {
    /// A shipped model's name, or a model file
    #[arg(default_value = "navier-stokes")]
    model: PathBuf,
    #[command(flatten)]
    evaluation: EvaluationArgs,
    /// What a budget is spent by: learned, gain, residual, gradient or random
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
    /// Time each row N times [default: for 3 seconds a batch size, and at least 5 times]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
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
    let (csv, markdown, page) = (csv?, markdown?, page?);

    let models = args.patching.sweep(&args.model)?;
    let rivals: Vec<_> =
        models.iter().map(|model| args.evaluation.rivals(&args.model, model)).collect::<Result<_>>()?;
    let batches: Vec<usize> = match (args.batch.as_slice(), models[0].manifest.synthetic) {
        ([], true) => vec![1],
        ([], false) => models[0].manifest.suggested.as_ref().map_or(vec![1, 16], |own| own.batches.clone()),
        (given, _) => given.iter().map(|&batch| batch as usize).collect(),
    };
    let mut options = Vec::from_iter(shared.precision.iter().map(|&precision| shared.options().precision(precision)));
    options.extend(shared.precision.is_empty().then(|| shared.options()));
    let progress = print::progress("measuring", TICKS * (models.len() * options.len() * (1 + batches.len())) as u64);
    let mut sweep = Sweep { args, shared, batches, progress, warnings: Vec::new() };
    let mut sections = Vec::new();
    for (model, rivals) in models.iter().zip(&rivals) {
        for options in &options {
            let mut engines = vec![args::open(model, options)?];
            for rival in rivals {
                engines.push(Engine::new(rival, &options.clone().device(engines[0].device()))?);
            }
            sections.push(sweep.section(&mut engines)?);
        }
    }
    let Sweep { warnings, progress, .. } = sweep;
    drop(progress);
    warnings.iter().for_each(|warning| print::aside("warning", warning));

    let rows = Vec::from_iter(sections.iter().flat_map(|section| &section.rows));
    let all = |render: fn(&Section) -> String| Vec::from_iter(sections.iter().map(render)).join("\n\n");
    let written = [
        csv.map(|csv| csv.write(|file| export::csv(file, &rows))),
        markdown.map(|markdown| markdown.write(|file| file.write_all(all(Section::markdown).as_bytes()))),
    ];
    let Section { ceilings, base_error, test_samples, .. } = sections[0];
    let json = json!({
        "model": models[0].name(), "synthetic": models[0].manifest.synthetic,
        "peak_flops": ceilings.map(|peak| peak.flops), "peak_bytes": ceilings.map(|peak| peak.bytes),
        "base_error": base_error, "test_samples": test_samples,
        "warnings": warnings, "rows": rows,
        "matches": Vec::from_iter(sections.iter().flat_map(|section| matches(&section.rows))),
        "bases": Vec::from_iter(sections.iter().flat_map(|section| &section.bases)),
        "answers": Vec::from_iter(sections.iter().flat_map(Section::answers)),
        "frontiers": Vec::from_iter(sections.iter().flat_map(Section::frontiers)),
        "classical": Vec::from_iter(sections.iter().flat_map(|section| &section.classical)),
    });
    let report =
        Report { text: all(Section::text), json, failure: written.into_iter().flatten().find_map(Result::err) };
    Ok(report.with_page(page.as_ref(), || page_of(args, shared, &models[0], &sections)))
}

/// The pictures and the stages are those of the first model of a sweep.
fn page_of(args: &Args, shared: &Shared, model: &Model, sections: &[Section]) -> Result<Page> {
    let (depths, budgets) = args.evaluation.efforts(model, REFERENCE_DEPTH)?;
    let adaptive = budgets.into_iter().map(|budget| Strategy { policy: args.policy, ..Effort::Budget(budget).into() });
    let strategies = Vec::from_iter(depths.into_iter().map(|depth| Effort::Uniform(depth).into()).chain(adaptive));
    let report_sample =
        shared.options().pool()?.install(|| args.evaluation.report_sample(model, page::FRAMES, shared.seed))?;
    let mut report_sample = ReportSample { rounds: args.rounds.map(|rounds| rounds as usize), ..report_sample };
    let page = page::page("bench", &mut Engine::new(model, &shared.options())?, &mut report_sample, &strategies)?;
    let is_sweep = sections.len() > 1;
    // An answer names neither the patches nor the precision, so in a sweep it is clear only beside its table.
    let answer = if is_sweep { String::new() } else { sections[0].plain_answer() };
    Ok(Page { answer, sections: sections.iter().flat_map(|section| section.charts(is_sweep)).collect(), ..page })
}

struct Sweep<'a> {
    args: &'a Args,
    shared: &'a Shared,
    batches: Vec<usize>,
    progress: ProgressBar,
    warnings: Vec<String>,
}

impl Sweep<'_> {
    fn section(&mut self, engines: &mut [Engine]) -> Result<Section> {
        let (Self { args, shared, batches, progress, warnings }, model) = (self, engines[0].model().clone());
        let depths = args.depths.as_ref().map(|path| read_depths(path, &model)).transpose()?;
        let graphs = matches!(engines[0].device(), Device::Cuda(_)) && !shared.no_graph;
        let mut contenders = contenders(args, &model, depths.as_ref(), graphs)?;
        let rival =
            |engine: usize| Contender { engine, ..Workload::Uniform(engines[engine].model().max_depth()).into() };
        contenders.splice(0..0, (1..engines.len()).map(rival));
        let has_base = model.recurrence().is_none();
        let is_base = |one: &Contender<'_>| one.engine == 0 && matches!(one.workload, Workload::Uniform(0));
        let adds_base = has_base && !contenders.iter().any(is_base);
        contenders.extend(adds_base.then(|| Contender::from(Workload::Uniform(0))));
        let largest = batches.iter().copied().max().unwrap_or(1);
        let mut pairs = shared.options().pool()?.install(|| args.evaluation.pairs(&model))?;
        let test_set =
            pairs.as_mut().map_or_else(|| TestSet::built_in(&model, largest, largest), Pairs::first_piece)?;
        let test_samples = pairs.as_ref().map(Pairs::count);
        let notes = pairs.iter().flat_map(|pairs| pairs.warnings.clone());
        warnings.extend(Vec::from_iter(notes.filter(|note| !warnings.contains(note))));
        let classical = match (args.classical, &mut pairs) {
            (false, _) => Vec::new(),
            (true, Some(pairs)) => shared.options().pool()?.install(|| classical::measure(&model, pairs))?,
            (true, None) => fail!(Input, "{} names no equation, so it has no classical solver", model.name()),
        };

        let ceilings = engines[0].backend().ceilings()?;
        let mut bench = Bench {
            engines,
            test_set: &test_set,
            pairs: pairs.as_mut(),
            seed: shared.seed,
            rounds: args.rounds.map(|rounds| rounds as usize),
            conditions: Conditions { cold: args.cold, no_graph: shared.no_graph },
            peak_flops: ceilings.map(|peak| peak.flops),
            warnings,
        };
        let scored: Vec<_> = contenders.into_iter().map(|one| Ok((one, bench.errors(one)?))).collect::<Result<_>>()?;
        let base_error = scored.iter().find(|(one, _)| is_base(one)).and_then(|(_, errors)| errors.relative);
        progress.inc(TICKS);
        let mut rows = Vec::new();
        let mut bases = Vec::new();
        for &batch in batches.iter() {
            let start = progress.position();
            rows.extend(
                bench.rows(&scored, batch, |share| progress.set_position(start + (share * TICKS as f64) as u64))?,
            );
            bases.extend(rows.pop_if(|_| adds_base));
        }
        // The default depths go past the training on purpose, since the realised share needs one of them.
        if args.evaluation.has_usual_depths() && args.depths.is_none() {
            warnings.retain(|warning| *warning != model.depth_warning());
        }
        Ok(Section { measure: Measure::of(&model)?, model, ceilings, base_error, test_samples, rows, bases, classical })
    }
}

fn contenders<'a>(
    args: &Args,
    model: &Model,
    given: Option<&'a Array<u32>>,
    graphs: bool,
) -> Result<Vec<Contender<'a>>> {
    let (mut depths, budgets) = args.evaluation.efforts(model, REFERENCE_DEPTH)?;
    // A base alone is measured by itself.
    depths.extend(depths.is_empty().then_some(0));
    let coupled = model.refinement().is_none_or(|refinement| refinement.halo().is_none());
    let mut contenders = Vec::from_iter(depths.iter().map(|&depth| Contender::from(Workload::Uniform(depth))));
    if !model.manifest.synthetic && !coupled {
        contenders.extend(depths.iter().map(|&depth| Contender::from(Workload::UniformOnWindows(depth))));
    }
    for workload in budgets.into_iter().map(Workload::Adaptive).chain(given.map(Workload::Given)) {
        let adaptive = Contender { policy: args.policy, ..workload.into() };
        contenders.extend(adaptive.ablations(coupled, graphs).filter(|_| args.ablation).chain([adaptive]));
    }
    contenders
        .extend(args.evaluation.tolerance.iter().map(|&tolerance| Contender::from(Workload::Tolerance(tolerance))));
    Ok(contenders)
}
