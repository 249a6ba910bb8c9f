//! `atca run`: predictions for the fields in a file.

use std::path::PathBuf;

use serde_json::json;

use super::args::{Patching, Shared, open, open_depths};
use super::page;
use super::print::{self, Report};
use crate::data::{ArchivePath, DataSet, Kind, Needs, Rows, Selection};
use crate::engine::Effort;
use crate::engine::rollout::Job;
use crate::error::{Error, Result, ensure, fail};
use crate::jobs::feed::Feed;
use crate::jobs::frames::{Frames, Tally};
use crate::measure::report::Recorder;
use crate::{Model, Policy};

#[derive(clap::Args)]
pub struct Args {
    /// A shipped model's name, or a model file
    model: PathBuf,
    /// A NumPy, HDF5, NetCDF or MATLAB file; a plain array is [sample, channel, *space], less any axes of length one
    input: PathBuf,
    /// Where to write `prediction`, `steps` and `difficulty`: .npz, .h5 for HDF5, or .nc for NetCDF
    #[arg(short, long, value_name = "OUT.npz")]
    output: PathBuf,
    /// Refine adaptively, with this many steps a patch on average [default: the model's own, or 1]
    #[arg(long, group = "effort", allow_negative_numbers = true)]
    budget: Option<f64>,
    /// Refine adaptively, by every step whose priority is at least this [default: the model's own, if it has one]
    #[arg(long, group = "effort", value_name = "PRIORITY", allow_negative_numbers = true)]
    #[arg(conflicts_with_all = ["pooled", "over_rollout", "carry"])]
    threshold: Option<f64>,
    /// What gives the steps their priorities: learned, gain, residual, gradient or random
    #[arg(long, default_value_t, conflicts_with_all = ["tolerance", "uniform", "depths"])]
    policy: Policy,
    /// Let the samples of each batch share one budget
    #[arg(long, conflicts_with_all = ["tolerance", "uniform", "depths"])]
    pooled: bool,
    /// Let each sample's frames share one budget, so that a hard frame takes steps from the others
    #[arg(long, conflicts_with_all = ["tolerance", "uniform", "depths", "pooled", "deadline"])]
    over_rollout: bool,
    /// The share of each frame's difficulties that the next one keeps
    #[arg(long, default_value_t = 0.0, value_name = "SHARE", allow_negative_numbers = true)]
    #[arg(conflicts_with_all = ["tolerance", "uniform", "depths", "pooled"])]
    carry: f32,
    /// Take the greatest depth or budget whose measured time, for one frame of one batch, is at most this
    #[arg(long, group = "effort", value_name = "MS", allow_negative_numbers = true)]
    deadline: Option<f64>,
    /// Refine until the forecast relative L2 error, or a recurrent-depth model's change of latent, is at most this
    #[arg(long, group = "effort", value_name = "ERROR", allow_negative_numbers = true)]
    tolerance: Option<f64>,
    /// Refine the whole field for K steps; 0 is the base alone
    #[arg(long, group = "effort", value_name = "K", allow_negative_numbers = true)]
    uniform: Option<usize>,
    /// Refine each patch to the depth in this [sample, *patches] array, or in the `steps` of an earlier run
    #[arg(long, group = "effort", value_name = "FILE")]
    depths: Option<PathBuf>,
    /// Refine these predictions, or the `prediction` of an earlier run, instead of running the base
    #[arg(long, value_name = "FILE", conflicts_with = "rollout")]
    initial: Option<PathBuf>,
    /// Predict N frames, each from the one before
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rollout: u32,
    /// The most memory to use on the device, such as 1GB; a field that needs more runs in pieces
    /// [default: what is free]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    memory: Option<u64>,
    #[command(flatten)]
    page: page::Flag,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    patching: Patching,
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let files = [Some(&args.model), Some(&args.input), args.depths.as_ref(), args.initial.as_ref()];
    let inputs = Vec::from_iter(files.into_iter().flatten().map(PathBuf::as_path));
    let archive = ArchivePath::new(&args.output, &inputs)?;
    let model = args.patching.open(&args.model)?;
    let page = args.page.destination(&[&inputs[..], &[&args.output]].concat())?;
    let (mut feed, mut job) = job(args, &model, shared.seed)?;
    shared.check_one_precision()?;
    let options = args.memory.into_iter().fold(shared.options(), |options, bytes| options.memory(bytes as usize));
    let mut engine = open(&model, &options)?;
    let grid = feed.data.grid().to_vec();
    let in_pieces = feed.needs_pieces(&engine, &job)?;
    let wants_whole = args.deadline.is_some() || page.is_some();
    ensure!(
        !(in_pieces && wants_whole),
        Input,
        "--deadline and --report need the whole field, and the grid {grid:?} runs in pieces"
    );
    if !in_pieces {
        feed.start(&mut job)?;
    }
    let measured_ms = args.deadline.map(|ms| engine.meet_deadline(&mut job, ms)).transpose()?;

    let samples = feed.data.inputs();
    let name = model.name();
    let labels = feed.data.labels(&Needs::of(&model)?)?;
    let mut frames = Frames::new(&archive.destination, &model, &job, &grid, labels)?;
    let progress = print::progress("predicting", (samples * job.frames) as u64);
    let mut filmed = page.as_ref().map(|_| (Recorder::new(&job, &model), job.first_alone()));
    let (outcome, pieces) = if in_pieces {
        let output = (&mut frames, &archive.destination, args.output.as_path());
        feed.roll_out_in_pieces(&mut engine, &mut job, output, || progress.inc(1))?
    } else {
        let outcome = feed.roll_out(&mut engine, &mut job, |job, first, time, prediction| {
            filmed.iter_mut().for_each(|(recorder, _)| recorder.take(first, time, &prediction));
            progress.inc(prediction.steps.shape()[0] as u64);
            frames.put(job, first, time, prediction).map_err(Error::io(&args.output))
        })?;
        (outcome, 1)
    };
    drop(progress);
    let device = engine.device().to_string();
    let precision = engine.precision().to_string();
    // Writing the output takes memory too, so the engine gives up its own unless a page needs it.
    let filmed = filmed.map(|filmed| (engine, filmed));
    let output = args.output.display().to_string();
    let Tally { mean_steps, out_of_reach } = frames.tally();
    let shape = [vec![samples, outcome.frames], model.frame_shape(&grid)?].concat();
    if outcome.frames > 0 {
        archive.write(|archive| frames.save(archive, outcome.frames))?;
    }
    match (outcome.failure, outcome.frames) {
        (None, _) => {}
        (Some(cause), 0) => return Err(cause),
        (Some(cause), kept) => fail!(Numerical, "{cause}; {output} holds the {kept} frames before it"),
    }

    let mut warnings = [feed.data.warnings(), &outcome.warnings].concat();
    warnings.extend(feed.data.turned().filter(|_| archive.kind != Kind::NetCdf));
    warnings.extend((out_of_reach > 0).then(|| {
        let missed = if model.recurrence().is_some() { "did not settle within" } else { "is not expected to meet" };
        let all = samples * job.frames;
        format!("{name} {missed} the tolerance in {out_of_reach} of {all} predictions; `out_of_reach` marks them")
    }));
    warnings.iter().for_each(|warning| print::aside("warning", warning));
    let unit = if model.refinement().is_some() { "patch" } else { "sample" };
    let timed = measured_ms.map_or(String::new(), |ms| format!(", measured at {} ms", print::significant(ms)));
    let cut = if pieces > 1 { format!(", in {pieces} pieces") } else { String::new() };
    let report = Report::new(
        format!(
            "wrote {output}: prediction {shape:?}, {mean_steps:.2} steps a {unit}{timed}{cut}, \
             on {device} in {precision}"
        ),
        json!({
            "output": output, "shape": shape, "mean_steps": mean_steps, "out_of_reach": out_of_reach,
            "measured_ms": measured_ms, "pieces": pieces, "device": device, "precision": precision,
            "warnings": warnings,
        }),
    );
    Ok(report.with_page(page.as_ref(), || {
        // A plain stack of samples would pass for a trajectory, but has no times.
        let follows = |data: &DataSet| (data.dt().is_some() || data.is_steady()) && data.steps() >= job.frames;
        let truth = DataSet::open(&args.input, &args.selection, Some(&model)).ok().filter(follows);
        let (engine, filmed) = filmed.expect("a page was asked for");
        page::of_run(engine, filmed, truth, shared)
    }))
}

/// The files, and a job that has no inputs yet.
fn job(args: &Args, model: &Model, seed: u64) -> Result<(Feed, Job)> {
    model.check_steps_in_time(args.rollout as usize)?;
    let data = DataSet::open_inputs(&args.input, &args.selection, &Needs::of(model)?)?;
    let samples = Some(data.inputs());
    let field = model.frame_shape(data.grid())?;
    if args.policy != Policy::default() || args.pooled || args.carry != 0.0 || args.over_rollout {
        model.check_patches()?;
    }
    let depths = args.depths.as_ref().map(|path| open_depths(path, model, data.grid(), samples)).transpose()?;
    let initial = args.initial.as_ref().map(|path| Rows::open(path, "prediction", samples, &field)).transpose()?;
    depths.iter().chain(&initial).try_for_each(|rows| rows.check_order(&data))?;
    let mut feed = Feed { data, depths, initial };
    let job = feed.job(args.rollout as usize)?;
    let &Args { policy, pooled, carry, over_rollout, .. } = args;
    let effort = args.budget.map(Effort::Budget).or(args.uniform.map(Effort::Uniform));
    let effort = effort.or(args.threshold.map(Effort::Threshold));
    let usual = Effort::usual(model, args.policy, args.pooled || args.over_rollout || args.carry > 0.0);
    let effort = effort.or(args.tolerance.map(Effort::Tolerance)).unwrap_or(if args.depths.is_some() {
        job.effort
    } else {
        usual
    });
    Ok((feed, Job { effort, policy, pooled, carry, over_rollout, seed, ..job }))
}

fn parse_bytes(text: &str) -> std::result::Result<u64, String> {
    parse_size::parse_size(text).map_err(|cause| cause.to_string())
}
