//! `atca bench`: uniform against adaptive refinement.

use std::io::Write;
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use serde_json::json;

use super::args::{self, Patching, Shared, read_depths};
use super::bench_table::Section;
use super::export;
use super::print::{self, Report};
use super::trial::Trial;
use crate::backend::Conditions;
use crate::data::{Array, Destination};
use crate::error::{Result, ensure};
use crate::measure::bench::{Bench, REFERENCE_DEPTH};
use crate::measure::contender::{Contender, Effort};
use crate::measure::matching::matches;
use crate::measure::pairs::Pairs;
use crate::measure::test_set::TestSet;
use crate::{Device, Engine, Model, Policy};

/// Steps of the progress bar for each batch size.
const TICKS: u64 = 100;

#[derive(clap::Args)]
pub struct Args {
    /// A shipped model's name, or a model file
    #[arg(default_value = "navier-stokes")]
    model: PathBuf,
    #[command(flatten)]
    trial: Trial,
    /// What a budget is spent by: learned, gain, residual, gradient or random
    #[arg(long, default_value_t)]
    policy: Policy,
    /// Also time the depths in this [sample, *patches] array, or in the `steps` of an earlier run
    #[arg(long, value_name = "FILE")]
    depths: Option<PathBuf>,
    /// Also time each adaptive row as masked dense, as a batch per depth and, on a GPU, without a graph
    #[arg(long)]
    ablation: bool,
    /// Batch sizes [default: 1,16; for a preset, 1]
    #[arg(long, value_delimiter = ',', value_name = "N,..", value_parser = clap::value_parser!(u32).range(1..=65_536))]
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
    patching: Patching,
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let files = [&args.trial.data, &args.depths].into_iter().flatten().chain(args.trial.against.iter().flatten());
    let inputs = Vec::from_iter(files.chain([&args.model]).map(PathBuf::as_path));
    let destination = |path: Option<&Path>| path.map(|path| Destination::new(path, &inputs)).transpose();
    let (csv, markdown) = (destination(args.csv.as_deref())?, destination(args.markdown.as_deref())?);
    ensure!(args.csv.is_none() || args.csv != args.markdown, Input, "--csv and --markdown name the same file");

    let models = args.patching.sweep(&args.model)?;
    let rivals = args.trial.rivals(&args.model, &models[0])?;
    let batches: Vec<usize> = match (args.batch.as_slice(), models[0].manifest.synthetic) {
        ([], true) => vec![1],
        ([], false) => vec![1, 16],
        (given, _) => given.iter().map(|&batch| batch as usize).collect(),
    };
    let mut options = Vec::from_iter(shared.precision.iter().map(|&precision| shared.options().precision(precision)));
    options.extend(shared.precision.is_empty().then(|| shared.options()));
    let progress = print::progress("measuring", TICKS * (models.len() * options.len() * (1 + batches.len())) as u64);
    let mut sweep = Sweep { args, shared, batches, progress, warnings: Vec::new() };
    let mut sections = Vec::new();
    for model in &models {
        for options in &options {
            let mut engines = vec![args::open(model, options)?];
            for rival in &rivals {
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
    let Section { ceilings, synthetic, base_error, test_samples, .. } = sections[0];
    let json = json!({
        "model": models[0].name(), "synthetic": synthetic,
        "peak_flops": ceilings.map(|peak| peak.flops), "peak_bytes": ceilings.map(|peak| peak.bytes),
        "base_error": base_error, "test_samples": test_samples,
        "warnings": warnings, "rows": rows,
        "matches": Vec::from_iter(sections.iter().flat_map(|section| matches(&section.rows))),
    });
    Ok(Report { text: all(Section::text), json, failure: written.into_iter().flatten().find_map(Result::err) })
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
        let rival = |engine: usize| Contender { engine, ..Effort::Uniform(engines[engine].model().max_depth()).into() };
        contenders.splice(0..0, (1..engines.len()).map(rival));
        let largest = batches.iter().copied().max().unwrap_or(1);
        let (mut pairs, notes) = shared.options().pool()?.install(|| args.trial.pairs(&model))?;
        let test_set =
            pairs.as_mut().map_or_else(|| TestSet::built_in(&model, largest, largest), Pairs::first_piece)?;
        let test_samples = pairs.as_ref().map(Pairs::count);
        warnings.extend(Vec::from_iter(notes.into_iter().filter(|note| !warnings.contains(note))));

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
        let base_error = if model.recurrence().is_none() { bench.error(Effort::Uniform(0).into())? } else { None };
        let scored: Vec<_> = contenders.into_iter().map(|one| Ok((one, bench.error(one)?))).collect::<Result<_>>()?;
        progress.inc(TICKS);
        let mut rows = Vec::new();
        for &batch in batches.iter() {
            let start = progress.position();
            rows.extend(
                bench.rows(&scored, batch, |share| progress.set_position(start + (share * TICKS as f64) as u64))?,
            );
        }
        Ok(Section { ceilings, synthetic: model.manifest.synthetic, base_error, test_samples, rows })
    }
}

fn contenders<'a>(
    args: &Args,
    model: &Model,
    given: Option<&'a Array<u32>>,
    graphs: bool,
) -> Result<Vec<Contender<'a>>> {
    ensure!(model.max_depth() > 0, Input, "{} has no refiner, so there is nothing to compare", model.name());
    let (depths, budgets) = args.trial.efforts(model, REFERENCE_DEPTH)?;
    let coupled = model.refinement().is_none_or(|refinement| refinement.halo.is_none());
    let mut contenders = Vec::from_iter(depths.iter().map(|&depth| Contender::from(Effort::Uniform(depth))));
    if !model.manifest.synthetic && !coupled {
        contenders.extend(depths.iter().map(|&depth| Contender::from(Effort::UniformOnWindows(depth))));
    }
    for effort in budgets.into_iter().map(Effort::Adaptive).chain(given.map(Effort::Given)) {
        let adaptive = Contender { policy: args.policy, ..effort.into() };
        contenders.extend(adaptive.ablations(coupled, graphs).filter(|_| args.ablation).chain([adaptive]));
    }
    contenders.extend(args.trial.tolerance.iter().map(|&tolerance| Contender::from(Effort::Tolerance(tolerance))));
    Ok(contenders)
}
