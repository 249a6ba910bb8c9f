//! `atca inspect`: what a model or a data file holds, or which models and devices there are.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::args::Patching;
use super::inspect_data;
use super::print::{self, Report, significant};
use crate::Model;
use crate::backend::cuda::gpu::{self, Gpu, NVCC_RELEASE};
use crate::compile::cost::uniform_flops;
use crate::data::{DataFile, Selection};
use crate::domain::InputLayout;
use crate::error::{Result, ensure};
use crate::model::manifest::RecurrentDepth;
use crate::model::refinement::{Refiner, Stage};
use crate::model::shipped::SHIPPED;
use crate::options::{Device, Options};

#[derive(clap::Args)]
pub struct Args {
    /// A shipped model's name, a model file, or a NumPy, HDF5, NetCDF or MATLAB file
    #[arg(value_name = "MODEL|FILE")]
    subject: Option<PathBuf>,
    /// Write the model as a file; for a preset, with the weights that the engine seeds
    #[arg(long, value_name = "OUT.safetensors", requires = "subject")]
    save: Option<PathBuf>,
    /// Show how a data file is read for this model, and how the two differ
    #[arg(long, requires = "subject")]
    model: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    patching: Patching,
}

pub fn run(args: &Args) -> Result<Report> {
    let is_data = args.subject.as_deref().is_some_and(DataFile::recognises);
    let for_data = args.model.is_some() || args.selection != Selection::default();
    ensure!(is_data || !for_data, Input, "--model and the flags that read a data file need such a file to inspect");
    match &args.subject {
        None => overview(),
        Some(path) if is_data => {
            ensure!(args.save.is_none(), Input, "--save writes a model, and {} holds arrays", path.display());
            let model = args.model.as_ref().map(|model| args.patching.open(model)).transpose()?;
            inspect_data::describe(path, &args.selection, model.as_ref())
        }
        Some(name_or_path) => {
            let keeps_rules = args.save.is_none() || args.patching.boundaries.is_none();
            ensure!(keeps_rules, Input, "--save keeps a model's own boundaries; give --boundaries when you run it");
            let model = args.patching.open(name_or_path)?;
            args.save.iter().try_for_each(|path| model.save(path))?;
            describe(&model)
        }
    }
}

fn overview() -> Result<Report> {
    let mut lines = Vec::new();
    let mut models = Vec::new();
    for shipped in SHIPPED {
        let manifest = shipped.manifest()?;
        lines.push(vec![format!("  {}", shipped.name), manifest.description.clone()]);
        models.push(json!({ "name": shipped.name, "description": manifest.description, "grid": manifest.grid }));
    }

    let mut devices =
        vec![("cpu".to_owned(), Ok(Options::default().device(Device::Cpu).open()?.backend.hardware().name))];
    // With no GPU, trying the first one gives the reason.
    let gpus = (0..gpu::count().unwrap_or(0).max(1))
        .map(|ordinal| (ordinal, Gpu::open(ordinal).map(|gpu| gpu.hardware.name.clone())));
    devices.extend(gpus.map(|(ordinal, name)| (Device::Cuda(ordinal).to_string(), name)));
    let described =
        |outcome: &Result<String>| outcome.as_ref().map_or_else(|cause| format!("not usable: {cause}"), String::clone);
    let device_lines: Vec<_> =
        devices.iter().map(|(name, outcome)| vec![format!("  {name}"), described(outcome)]).collect();
    let devices: Vec<Value> = devices
        .iter()
        .map(|(name, outcome)| json!({ "name": name, "usable": outcome.is_ok(), "description": described(outcome) }))
        .collect();

    let nvcc = Some(NVCC_RELEASE).filter(|release| !release.is_empty());
    let kernels = nvcc.map_or("none; run `scripts/setup cuda` and build again".into(), |release| {
        format!("compiled with CUDA {release}")
    });
    let text = format!(
        "Models\n{}\nDevices\n{}\nCUDA kernels: {kernels}",
        print::table(&lines, 2),
        print::table(&device_lines, 2)
    );
    Ok(Report::new(text, json!({ "models": models, "devices": devices, "nvcc": nvcc })))
}

fn kind_of(stage: &Stage) -> &'static str {
    match stage.refiner {
        Refiner::Network { .. } if stage.is_exact() => "exact network",
        Refiner::Network { .. } => "masked network",
        Refiner::Latent { .. } => "recurrent",
        Refiner::Denoising { .. } => "denoising",
        Refiner::Residual {} => "residual",
    }
}

fn describe(model: &Model) -> Result<Report> {
    let manifest = &model.manifest;
    let weights: usize = model.weights.values().map(|tensor| tensor.values().len()).sum();
    let (base_flops, step_flops) = uniform_flops(model)?;
    let mega = |flops: u64| format!("{} MFLOP a sample", significant(flops as f64 / 1e6));
    let boundaries: Vec<&str> =
        manifest.periodic.iter().map(|&wraps| if wraps { "periodic" } else { "walls" }).collect();
    let layout @ InputLayout { history, statics } = model.input_layout();
    let made_of = match layout {
        InputLayout::ONE_FRAME => String::new(),
        _ => format!(": {history} frame(s), oldest first, and {statics} static"),
    };
    let mut lines = vec![
        ("name", manifest.name.clone()),
        ("description", manifest.description.clone()),
        ("grid", format!("{:?}, {}", manifest.grid, boundaries.join(" and "))),
        ("channels", format!("{}{made_of}", manifest.channels)),
        ("dt", manifest.dt.map_or("none".into(), |dt| dt.to_string())),
    ];
    lines.extend(super::inspect_field::lines(model));
    let parameters = manifest.parameters.iter();
    lines.extend(
        parameters
            .map(|p| ("parameter", format!("{}, trained from {} to {}, default {}", p.name, p.min, p.max, p.default))),
    );
    if manifest.bounds.is_some() {
        lines.push(("bounds", "a cell-wise graph ends each prediction".into()));
    }
    lines.extend([("weights", weights.to_string()), ("base", mega(base_flops))]);

    let mut refinement_json = Value::Null;
    if let Some(refinement) = model.refinement() {
        let mut stages = Vec::new();
        for stage @ &Stage { steps, cost, halo, .. } in &refinement.stages {
            let kind = kind_of(stage);
            let coupling = halo.map_or("coupled".into(), |halo| format!("isolated with a halo of {halo}"));
            lines.push(("stage", format!("{kind}, {coupling}, {steps} step(s) at a cost of {}", significant(cost))));
            stages.push(json!({ "refiner": kind, "steps": steps, "cost": cost, "halo": halo }));
        }
        let priorities = refinement.gamma.map_or("forecast gain over cost".into(), |gamma| format!("gamma {gamma}"));
        lines.push(("patches", format!("{:?} cells, ranked by {priorities}", refinement.patch)));
        lines.extend(model.threshold().map(|threshold| ("threshold", threshold.to_string())));
        lines.push(("uniform step", mega(step_flops)));
        refinement_json = json!({
            "refiner": kind_of(&refinement.stages[0]), "patch": refinement.patch, "halo": refinement.halo(),
            "gamma": refinement.gamma, "max_depth": refinement.max_depth(), "step_flops": step_flops,
            "forecasts": refinement.forecast.is_some(), "stages": stages, "threshold": model.threshold(),
        });
    }
    let recurrence = model.recurrence().map(|&RecurrentDepth { depth, max_depth, .. }| {
        lines.push(("recurrence", format!("{depth} steps by default, and trained with up to {max_depth}")));
        lines.push(("step", mega(step_flops)));
        json!({ "depth": depth, "max_depth": max_depth, "step_flops": step_flops })
    });
    let lines: Vec<_> = lines.into_iter().map(|(label, value)| vec![label.to_owned(), value]).collect();
    let json = json!({
        "name": manifest.name, "description": manifest.description, "format": manifest.format,
        "grid": manifest.grid, "periodic": manifest.periodic, "channels": manifest.channels, "dt": manifest.dt,
        "parameters": manifest.parameters, "synthetic": manifest.synthetic, "weights": weights,
        "base_flops": base_flops, "refinement": refinement_json, "recurrence": recurrence,
        "history": history, "static": statics, "recipe": manifest.recipe, "field": *model.description,
    });
    Ok(Report::new(print::table(&lines, 2), json))
}
