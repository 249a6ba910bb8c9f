//! `atca profile`: time, FLOP/s and bytes/s by stage and kernel.

use std::path::PathBuf;

use serde::Serialize;
use serde_json::json;

use super::args::{Patching, Shared, read_depths};
use super::print::{self, Report, optional, percent, significant};
use crate::Model;
use crate::adapt::policy::Policy;
use crate::data::{DataSet, Needs, Selection};
use crate::engine::Effort;
use crate::engine::rollout::Job;
use crate::error::Result;
use crate::measure::profile::{Line, Profile};
use crate::measure::record::Setting;
use crate::measure::solved::Set;
use crate::measure::strategy::{Naming, Strategy};
use crate::measure::test_set::{Batch, TestSet};
use crate::output::Destination;

const TICKS: u64 = 100;

#[derive(clap::Args)]
pub struct Args {
    /// A shipped model's name, or a model file
    model: PathBuf,
    /// Refine adaptively, with this many steps a patch on average [default: the model's own, or 1]
    #[arg(long, group = "effort", allow_negative_numbers = true)]
    budget: Option<f64>,
    /// Refine adaptively, by every step whose priority is at least this [default: the model's own, if it has one]
    #[arg(long, group = "effort", value_name = "PRIORITY", allow_negative_numbers = true)]
    threshold: Option<f64>,
    /// Refine to this relative L2 error, or stop a recurrent-depth model at this change of its latent
    #[arg(long, group = "effort", value_name = "E", allow_negative_numbers = true)]
    tolerance: Option<f64>,
    /// Refine the whole field for K steps; 0 is the base alone
    #[arg(long, group = "effort", value_name = "K", allow_negative_numbers = true)]
    uniform: Option<usize>,
    /// Refine to the depths in this [sample, *patches] array, or in the `steps` of an earlier run
    #[arg(long, group = "effort", value_name = "FILE")]
    depths: Option<PathBuf>,
    /// What gives the steps their priorities: learned, gain, residual, gradient or random
    #[arg(long, default_value_t)]
    policy: Policy,
    /// A file whose first inputs fill the batch [default: the model's test set, or random fields]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The order of the kernels; the largest come first
    #[arg(long, value_enum, default_value_t = Order::Program, value_name = "BY")]
    sort: Order,
    /// The batch size
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65_536))]
    batch: u32,
    /// Time each kernel N times [default: for 3 seconds, and at least 5 times]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Write a trace that Perfetto opens
    #[arg(long, value_name = "FILE.json")]
    trace: Option<PathBuf>,
    /// Make exactly one prediction and time nothing, for a profiler such as Nsight
    #[arg(long, conflicts_with_all = ["rounds", "trace", "tune"])]
    once: bool,
    #[command(flatten)]
    patching: Patching,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Order {
    Program,
    Time,
    Flops,
    Bytes,
}

impl Order {
    fn sort(self, kernels: &mut [Line]) {
        let size = |line: &Line| match self {
            Self::Program => 0.0,
            Self::Time => line.ms,
            Self::Flops => line.executed_flops as f64,
            Self::Bytes => line.bytes as f64,
        };
        kernels.sort_by(|first, second| size(second).total_cmp(&size(first)));
    }
}

impl Args {
    /// One batch, and words that say where it is from.
    fn input(&self, model: &Model, batch: usize) -> Result<(Job, String)> {
        let Some(path) = &self.data else {
            let samples = self.selection.count_alone("give one with --data")?.map_or(batch, |most| most.min(batch));
            let Some(equation) = model.manifest.equation else {
                return Ok((Batch::random(model, samples, 0)?.part(0..batch).job, "random fields".into()));
            };
            let mut set = TestSet::built_in(model, equation, Set::Test, Some(samples))?;
            return Ok((set.first_batch(batch, 0)?.job, "the built-in test set".into()));
        };
        let mut data = DataSet::open_inputs(path, &self.selection, &Needs::of(model)?)?;
        data.warnings().iter().for_each(|warning| print::aside("warning", warning));
        let count = data.inputs().min(batch);
        let (inputs, parameters) = data.read_inputs(0..count)?;
        let source = format!("the first {count} of the {} inputs in {}", data.inputs(), path.display());
        Ok((Batch::without_truth(Job { parameters, ..Job::new(inputs, 1) }).part(0..batch).job, source))
    }
}

#[derive(Serialize)]
struct Output<'a> {
    #[serde(flatten)]
    setting: &'a Setting,
    label: String,
    batch: usize,
    input: String,
    #[serde(flatten)]
    profile: Option<&'a Profile>,
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let inputs = Vec::from_iter(args.depths.iter().chain(&args.data).chain([&args.model]).map(PathBuf::as_path));
    let trace = args.trace.as_ref().map(|path| Destination::new(path, &inputs)).transpose()?;
    let model = args.patching.open(&args.model)?;
    let batch = args.batch as usize;
    let (fields, input) = shared.options().pool()?.install(|| args.input(&model, batch))?;
    let grid = &fields.inputs.shape()[2..];
    let depths = args.depths.as_ref().map(|path| read_depths(path, &model, grid)).transpose()?;
    let effort = depths.map(Effort::Depths).or(args.uniform.map(Effort::Uniform)).or(args.budget.map(Effort::Budget));
    let effort = effort.or(args.threshold.map(Effort::Threshold));
    let effort = effort.or(args.tolerance.map(Effort::Tolerance)).unwrap_or(Effort::usual(&model, args.policy, false));
    let strategy = Strategy { policy: args.policy, ..effort.into() };

    let mut engine = shared.engine(&model)?;
    let job = Job { seed: shared.seed, ..strategy.job(&model, &fields)? };
    strategy.with_request(&job, |request| engine.planned(request))?;
    let setting = Setting::of(&mut engine);
    let label = strategy.label(&model, Naming::Bench);
    let title = format!("{label}, batch {batch}, on {}", print::plain(&input));
    if args.once {
        strategy.with_request(&job, |request| engine.predict(request))?;
        let text = format!("{}\n{title}: made one prediction", print::heading(&setting, None));
        return Ok(Report::new(text, json!(Output { setting: &setting, label, batch, input, profile: None })));
    }

    let progress = print::progress("profiling", TICKS);
    let tick = |share: f64| progress.set_position((share * TICKS as f64) as u64);
    let rounds = args.rounds.map(|rounds| rounds as usize);
    let mut profile = strategy.with_request(&job, |request| Profile::measure(&mut engine, request, rounds, tick))?;
    drop(progress);
    profile.warnings.iter().for_each(|warning| print::aside("warning", warning));
    let written = trace.map(|trace| trace.write(|file| Ok(serde_json::to_writer(file, &profile.trace())?)));
    args.sort.sort(&mut profile.kernels);
    Ok(Report {
        text: format!("{}\n{title}\n\n{}", print::heading(&setting, profile.ceilings), text(&profile)),
        json: json!(Output { setting: &setting, label, batch, input, profile: Some(&profile) }),
        failure: written.and_then(Result::err),
    })
}

fn text(profile: &Profile) -> String {
    let (unit, scale) = print::flop_unit(profile.stages.iter().map(|line| line.flops).max().unwrap_or(0));
    let useful = format!("useful {unit}");
    let executed = format!("executed {unit}");
    let figures = ["ms", "share", "launches", &useful, "with halo", &executed, "GFLOP/s", "of peak", "GB/s", "of peak"];
    let cells = |line: &Line| {
        let names = line
            .kernel
            .iter()
            .flat_map(|kernel| [kernel.name.clone(), optional(kernel.shape.clone()), kernel.method.clone()]);
        let flops = [line.useful_flops, line.flops, line.executed_flops].map(|flops| significant(flops as f64 / scale));
        let rates = [(line.flops_per_s, line.share_of_peak_flops), (line.bytes_per_s, line.share_of_peak_bytes)];
        let rates = rates.into_iter().flat_map(|(rate, share)| [significant(rate / 1e9), optional(share.map(percent))]);
        let counts = [significant(line.ms), percent(line.share_of_time), line.launches.to_string()];
        [line.stage.clone()].into_iter().chain(names).chain(counts).chain(flops).chain(rates).collect()
    };
    let table = |names: &[&str], lines: Vec<&Line>| {
        let header = Vec::from_iter(names.iter().chain(&figures).map(ToString::to_string));
        print::table(&Vec::from_iter([header].into_iter().chain(lines.into_iter().map(cells))), names.len())
    };
    let depths = profile.depth_histogram.iter().enumerate().map(|(depth, patches)| format!("{depth}: {patches}"));
    let overhead = profile.overhead_share.map_or(String::new(), |share| {
        format!("\nEstimator, scheduling, gather and blend are {:.1}% of the refinement.", 100.0 * share)
    });
    format!(
        "{}\n\n{}\n\nPatches by depth: {}\nThe kernels add up to {} ms; a whole prediction takes {} ms.{overhead}",
        table(&["stage", "kernel", "shape", "method"], profile.kernels.iter().collect()),
        table(&["stage"], profile.stages.iter().chain([&profile.refinement]).collect()),
        Vec::from_iter(depths).join(", "),
        significant(profile.kernel_ms),
        significant(profile.total_ms),
    )
}
