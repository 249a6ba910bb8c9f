//! `atca run`: predictions for the fields in a file.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::args::{Assignment, Patching, Shared, assign, npz_destination, read_depths};
use super::print::{self, Report};
use crate::data::{Array, FieldFile};
use crate::engine::frames::{Frames, Tally};
use crate::engine::rollout::{Effort, Job};
use crate::error::{Error, Result, fail};
use crate::{Model, Policy};

#[derive(clap::Args)]
pub struct Args {
    /// A shipped model's name, or a model file
    model: PathBuf,
    /// Fields as [sample, channel, *space] (.npy or .npz); axes of length one may be left out
    input: PathBuf,
    /// Where to write `prediction`, `steps` and `difficulty`
    #[arg(short, long, value_name = "OUT.npz")]
    output: PathBuf,
    /// Refine adaptively, with this many steps a patch on average [default: 1]
    #[arg(long, group = "effort", allow_negative_numbers = true)]
    budget: Option<f64>,
    /// What a budget is spent by: learned, gain, residual, gradient or random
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
    /// An equation parameter, such as nu=0.003 [default: the input file's, or else the model's]
    #[arg(long, value_name = "NAME=VALUE")]
    param: Vec<Assignment>,
    #[command(flatten)]
    patching: Patching,
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let files = [Some(&args.model), Some(&args.input), args.depths.as_ref(), args.initial.as_ref()];
    let destination =
        npz_destination(&args.output, &Vec::from_iter(files.into_iter().flatten().map(PathBuf::as_path)))?;
    let model = args.patching.open(&args.model)?;
    let (mut job, mut warnings) = job(args, &model, shared.seed)?;
    let mut engine = shared.engine(&model)?;
    let measured_ms = args.deadline.map(|ms| engine.meet_deadline(&mut job, ms)).transpose()?;

    let (samples, name, mut frames) = (job.inputs.shape()[0], model.name(), Frames::new(&destination, &model, &job)?);
    let progress = print::progress("predicting", (samples * job.frames) as u64);
    let outcome = engine.roll_out(&job, |first, time, prediction| {
        progress.inc(prediction.steps.shape()[0] as u64);
        frames.put(first, time, &prediction).map_err(Error::io(&args.output))
    })?;
    drop(progress);
    let (output, Tally { mean_steps, out_of_reach }) = (args.output.display().to_string(), frames.tally());
    let shape = [vec![samples, outcome.frames], model.frame_shape(&job.inputs.shape()[2..])?].concat();
    if outcome.frames > 0 {
        destination.write(|file| frames.save(file, [samples, outcome.frames]))?;
    }
    match (outcome.failure, outcome.frames) {
        (None, _) => {}
        (Some(cause), 0) => return Err(cause),
        (Some(cause), kept) => fail!(Numerical, "{cause}; {output} holds the {kept} frames before it"),
    }

    warnings.extend(outcome.warnings);
    warnings.extend((out_of_reach > 0).then(|| {
        let missed = if model.recurrence().is_some() { "did not settle within" } else { "is not expected to meet" };
        let all = samples * job.frames;
        format!("{name} {missed} the tolerance in {out_of_reach} of {all} predictions; `out_of_reach` marks them")
    }));
    warnings.iter().for_each(|warning| print::aside("warning", warning));
    let (device, precision) = (engine.device().to_string(), engine.precision().to_string());
    let unit = if model.refinement().is_some() { "patch" } else { "sample" };
    let timed = measured_ms.map_or(String::new(), |ms| format!(", measured at {} ms", print::significant(ms)));
    Ok(Report::new(
        format!(
            "wrote {output}: prediction {shape:?}, {mean_steps:.2} steps a {unit}{timed}, on {device} in {precision}"
        ),
        json!({
            "output": output, "shape": shape, "mean_steps": mean_steps, "out_of_reach": out_of_reach,
            "measured_ms": measured_ms, "device": device, "precision": precision, "warnings": warnings,
        }),
    ))
}

fn job(args: &Args, model: &Model, seed: u64) -> Result<(Job, Vec<String>)> {
    let (mut file, names) = (FieldFile::open(&args.input)?, model.parameter_names());
    let inputs = file.fields(model.field_kind(), Some(model.grid()), &names)?;
    let (samples, grid) = (inputs.shape()[0], &inputs.shape()[2..]);
    let field = [vec![samples], model.frame_shape(grid)?].concat();
    let mut parameters = file.parameters(&names, samples)?;
    let mut warnings = assign(&mut parameters, &args.param, model, samples);
    if file.is_solution() {
        warnings.push(format!("{} holds trajectories; only the first frame of each was read", args.input.display()));
    }

    if args.policy != Policy::default() || args.pooled || args.carry != 0.0 || args.over_rollout {
        model.check_patches()?;
    }
    let effort = match (&args.depths, args.budget, args.uniform) {
        (Some(path), ..) => Effort::Depths(read_depths(path, model, grid, Some(samples))?),
        (_, Some(budget), _) => Effort::Budget(budget),
        (_, _, Some(depth)) => Effort::Uniform(depth),
        _ => args.tolerance.map_or(Effort::Default, Effort::Tolerance),
    };
    let initial = args.initial.as_ref().map(|path| read_initial(path, field)).transpose()?;
    let (&Args { policy, pooled, carry, over_rollout, .. }, frames) = (args, args.rollout as usize);
    Ok((Job { inputs, initial, parameters, effort, policy, pooled, carry, over_rollout, frames, seed }, warnings))
}

fn read_initial(path: &Path, shape: Vec<usize>) -> Result<Array> {
    let array = FieldFile::open(path)?.main_array("prediction", &[])?;
    array.check_shape(&path.display().to_string(), &shape)?;
    array.reshaped(shape)
}
