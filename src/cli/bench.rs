//! `atca bench`: uniform against adaptive refinement.

use std::path::PathBuf;

use serde_json::json;

use super::args::{Assignment, Patching, Shared, assign};
use super::print::{self, Report, significant};
use crate::Model;
use crate::error::{Result, ensure};
use crate::measure::bench::{Bench, Contender, REFERENCE_DEPTH, Row};
use crate::measure::test_set::TestSet;

/// Steps of the progress bar for each batch size.
const TICKS: u64 = 100;

#[derive(clap::Args)]
pub struct Args {
    /// A shipped model's name, or a model file
    #[arg(default_value = "burgers")]
    model: PathBuf,
    /// Uniform depths [default: 1,2,4,8, as far as the model goes]
    #[arg(long, value_delimiter = ',', value_name = "K,..", allow_negative_numbers = true)]
    uniform: Vec<usize>,
    /// Adaptive budgets, in mean steps a patch [default: 0.5,1,2]
    #[arg(long, value_delimiter = ',', value_name = "B,..", allow_negative_numbers = true)]
    budget: Vec<f64>,
    /// Batch sizes [default: 1,16; for a preset, 1]
    #[arg(long, value_delimiter = ',', value_name = "N,..", value_parser = clap::value_parser!(u32).range(1..=65_536))]
    batch: Vec<u32>,
    /// Trajectories as [sample, time, channel, *space], one model step apart [default: the model's test set]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// An equation parameter of the data, such as nu=0.003
    #[arg(long, value_name = "NAME=VALUE", requires = "data")]
    param: Vec<Assignment>,
    /// Measure the error on at most N pairs of frames
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: Option<u32>,
    /// Time each row N times [default: for 3 seconds a batch size, and at least 5 times]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    #[command(flatten)]
    patching: Patching,
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let model = args.patching.open(&args.model)?;
    let contenders = contenders(args, &model)?;
    let batches: Vec<usize> = match (args.batch.as_slice(), model.manifest.synthetic) {
        ([], true) => vec![1],
        ([], false) => vec![1, 16],
        (given, _) => given.iter().map(|&batch| batch as usize).collect(),
    };
    let mut engine = shared.engine(&model)?;
    let progress = print::progress("measuring", TICKS * (1 + batches.len() as u64));
    let largest = batches.iter().copied().max().unwrap_or(1);
    let (test_set, warnings) = shared.options().pool()?.install(|| test_set(args, &model, largest))?;

    let (hardware, peak_flops) = (engine.backend().describe(), engine.backend().peak_flops()?);
    let (device, precision) = (engine.device().to_string(), engine.precision().to_string());
    let rounds = args.rounds.map(|rounds| rounds as usize);
    let mut bench = Bench { engine: &mut engine, test_set: &test_set, seed: shared.seed, rounds, peak_flops, warnings };
    let base_error = bench.error(Contender::Uniform(0))?;
    let mut scored = Vec::new();
    for &contender in &contenders {
        scored.push((contender, bench.error(contender)?));
        progress.inc(TICKS / contenders.len() as u64);
    }
    let mut rows = Vec::new();
    for (finished, &batch) in (1..).zip(&batches) {
        let tick = |share: f64| progress.set_position(finished * TICKS + (share * TICKS as f64) as u64);
        rows.extend(bench.rows(&scored, batch, tick)?);
    }
    drop(progress);
    bench.warnings.iter().for_each(|warning| print::aside("warning", warning));

    let halo = model.refinement().and_then(|refinement| refinement.halo);
    let patches = halo.map_or("coupled patches".into(), |halo| format!("isolated patches, halo {halo}"));
    let peak = peak_flops.map_or(String::new(), |peak| format!("; measured peak {} GFLOP/s", significant(peak / 1e9)));
    let accuracy = match base_error {
        Some(error) => format!(
            "Error is the mean relative L2 over {} test steps; the base alone has {}.",
            test_set.samples(),
            percent(error)
        ),
        None if model.manifest.synthetic => {
            "Seeded weights and given depths: these rows make no claim about accuracy.".into()
        }
        None => "No error is shown, since this model has no test set; give trajectories with --data.".into(),
    };
    let mut text = format!(
        "{} {:?}, {patches}\n{hardware}, {precision}{peak}\n{accuracy}\n\n{}",
        model.name(),
        model.grid(),
        table(&rows)
    );
    text.extend(rows.chunks(contenders.len()).filter_map(verdict));
    let json = json!({
        "model": model.name(), "synthetic": model.manifest.synthetic, "halo": halo,
        "device": device, "hardware": hardware, "precision": precision, "peak_flops": peak_flops,
        "test_samples": base_error.map(|_| test_set.samples()), "base_error": base_error,
        "warnings": bench.warnings, "rows": rows,
    });
    Ok(Report::new(text, json))
}

fn contenders(args: &Args, model: &Model) -> Result<Vec<Contender>> {
    let most = model.max_depth();
    ensure!(most > 0, Input, "{} has no refiner, so there is nothing to compare", model.name());
    let (mut depths, mut budgets) = (args.uniform.clone(), args.budget.clone());
    if depths.is_empty() {
        depths.extend([1, 2, 4, 8].into_iter().filter(|&depth| depth <= most));
    }
    if budgets.is_empty() {
        budgets.extend([0.5, 1.0, 2.0].into_iter().filter(|&budget| budget <= most as f64));
    }
    depths.iter().try_for_each(|&depth| model.check_depth(depth))?;
    budgets.iter().try_for_each(|&budget| model.check_budget(budget))?;

    let mut contenders: Vec<Contender> = depths.iter().copied().map(Contender::Uniform).collect();
    if !model.manifest.synthetic && model.refinement().is_some_and(|refinement| refinement.halo.is_some()) {
        contenders.extend(depths.iter().copied().map(Contender::UniformOnWindows));
    }
    contenders.extend(budgets.into_iter().map(Contender::Adaptive));
    Ok(contenders)
}

fn test_set(args: &Args, model: &Model, largest_batch: usize) -> Result<(TestSet, Vec<String>)> {
    let limit = args.samples.map_or(usize::MAX, |limit| limit as usize);
    let Some(path) = &args.data else { return Ok((TestSet::built_in(model, largest_batch, limit)?, Vec::new())) };
    let (mut set, mut warnings) = TestSet::from_file(model, path, limit)?;
    let samples = set.samples();
    warnings.extend(assign(&mut set.parameters, &args.param, model, samples));
    Ok((set, warnings))
}

fn percent(share: f64) -> String {
    format!("{}%", significant(100.0 * share))
}

fn table(rows: &[Row]) -> String {
    let giga = rows.iter().any(|row| row.total_flops >= 1_000_000_000);
    let (unit, scale) = if giga { ("GFLOP", 1e9) } else { ("MFLOP", 1e6) };
    let (refine_flops, total_flops) = (format!("refine {unit}"), format!("total {unit}"));
    let header =
        ["mode", "batch", "error", &refine_flops, &total_flops, "refine ms", "spread", "total ms", "of peak", "R"];
    let optional = |value: Option<String>| value.unwrap_or("-".into());
    let cells = rows.iter().map(|row| {
        vec![
            match row.contender {
                Contender::Uniform(depth) => format!("uniform K={depth}"),
                Contender::UniformOnWindows(depth) => format!("windows K={depth}"),
                Contender::Adaptive(budget) => format!("adaptive b={budget}"),
            },
            row.batch.to_string(),
            optional(row.error.map(percent)),
            significant(row.refine_flops as f64 / scale),
            significant(row.total_flops as f64 / scale),
            significant(row.refine_ms),
            format!("{:.0}%", 100.0 * row.refine_spread),
            significant(row.total_ms),
            optional(row.share_of_peak.map(|share| format!("{:.0}%", 100.0 * share))),
            optional(row.realised_share.map(|share| format!("{share:.2}"))),
        ]
    });
    let lines: Vec<Vec<String>> = std::iter::once(header.map(String::from).to_vec()).chain(cells).collect();
    print::table(&lines, 1) + "\n"
}

/// R for one batch size, with what it is made of, since a slow uniform path would raise it.
fn verdict(rows: &[Row]) -> Option<String> {
    let find = |contender| rows.iter().find(|row| row.contender == contender);
    let (uniform, adaptive) = (find(Contender::Uniform(REFERENCE_DEPTH))?, find(Contender::Adaptive(1.0))?);
    let peak = uniform.share_of_peak.map_or(String::new(), |share| format!(" at {:.0}% of peak", 100.0 * share));
    Some(format!(
        "\nRealised share at batch {}: R = {:.2} (uniform K={REFERENCE_DEPTH} takes {} ms{peak}, adaptive b=1 takes {} ms)",
        uniform.batch,
        adaptive.realised_share?,
        significant(uniform.refine_ms),
        significant(adaptive.refine_ms),
    ))
}
