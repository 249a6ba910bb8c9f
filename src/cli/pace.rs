//! Takes turns with another process. It leads in `atca pace`, which times one prediction for each line of stdin, and
//! follows as a `--peer` of `bench` or `eval`.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::json;

use super::args::Shared;
use crate::backend::Conditions;
use crate::data::{ArchivePath, DataSet, Needs, Selection};
use crate::engine::rollout::Job;
use crate::error::{Error, Result};
use crate::measure::record::Setting;
use crate::measure::strategy::Strategy;
use crate::model::variation::Variation;
use crate::{Engine, Model, Request};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Turn {
    model: PathBuf,
    halo: Option<usize>,
    input: PathBuf,
    /// With neither of these, the budget is the model's own.
    uniform: Option<usize>,
    budget: Option<f64>,
    /// Where to write `prediction` and `steps`.
    output: Option<PathBuf>,
}

pub fn run(shared: &Shared) -> Result<()> {
    let mut engines: Vec<(PathBuf, Option<usize>, Engine)> = Vec::new();
    for line in std::io::stdin().lines() {
        let line = line.map_err(Error::io(Path::new("stdin")))?;
        let turn: Turn = serde_json::from_str(&line).map_err(|cause| Error::Input(format!("not a turn: {cause}")))?;
        let known = engines.iter().position(|(model, halo, _)| (model, *halo) == (&turn.model, turn.halo));
        if known.is_none() {
            let same_file = engines.iter().find(|engine| engine.0 == turn.model);
            let model = same_file.map_or_else(|| Model::open(&turn.model), |engine| Ok(engine.2.model().clone()))?;
            let model = model.varied(Variation { halo: Some(turn.halo), ..Variation::default() })?;
            engines.push((turn.model.clone(), turn.halo, shared.engine(&model)?));
        }
        let index = known.unwrap_or(engines.len() - 1);
        let answer = take(&turn, &mut engines[index].2)?;
        writeln!(std::io::stdout(), "{answer}").map_err(Error::io(Path::new("stdout")))?;
    }
    Ok(())
}

fn take(turn: &Turn, engine: &mut Engine) -> Result<serde_json::Value> {
    let mut data = DataSet::open_inputs(&turn.input, &Selection::default(), &Needs::of(engine.model())?)?;
    let (fields, _) = data.read_inputs(0..data.inputs())?;
    let request = turn.uniform.into_iter().fold(Request::new(&fields), Request::uniform);
    let request = turn.budget.into_iter().fold(request, Request::budget);
    let Some(output) = &turn.output else {
        let timing = engine.time(&request, Conditions::default())?;
        return Ok(json!({ "refine_ms": timing.refine_ms, "total_ms": timing.total_ms }));
    };
    let prediction = engine.predict(&request)?;
    ArchivePath::new(output, &[&turn.model, &turn.input])?.write(|archive| {
        archive.add("prediction", prediction.field.shape(), prediction.field.values())?;
        archive.add::<i32>("steps", prediction.steps.shape(), bytemuck::cast_slice(prediction.steps.values()))
    })?;
    Ok(json!(Setting::of(engine)))
}

/// Asks the process that started this one to time a rival in its own runtime, and waits for the milliseconds.
pub fn ask_peer(strategy: &Strategy, job: &Job) -> Result<f64> {
    let shape = job.inputs.shape();
    let turn = json!({ "rival": strategy.engine - 1, "peer": strategy.peer, "batch": shape[0], "grid": shape[2..] });
    super::print::line(&format!("turn {turn}"))?;
    let answer = std::io::stdin().lines().next().transpose().map_err(Error::io(Path::new("stdin")))?;
    answer.and_then(|ms| ms.parse().ok()).ok_or_else(|| Error::Input("the peer did not answer with a time".into()))
}
