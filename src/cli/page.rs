//! `--report`: what each command puts on its page.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::args::Shared;
use super::evaluation_args::{Efforts, EvaluationArgs, Scope};
use super::findings::Findings;
use super::pace;
use super::print::{self, Report};
use crate::backend::Conditions;
use crate::compile::cost::uniform_flops;
use crate::data::DataSet;
use crate::engine::Effort;
use crate::engine::rollout::Job;
use crate::error::Result;
use crate::measure::figures::Block;
use crate::measure::matching::least;
use crate::measure::record::{Row, Setting};
use crate::measure::report::{Gallery, Page, Recorder, Section, Stages};
use crate::measure::solved::Set;
use crate::measure::strategy::{Naming, Strategy};
use crate::measure::study::Study;
use crate::measure::test_set::{Batch, TestSet};
use crate::measure::timer::Timer;
use crate::output::Destination;
use crate::{Device, Engine};

/// The frames of the pictures, where the command names no rollout.
const FRAMES: usize = 16;
/// The work that the page of a run may spend on efforts that no one asked for, in each of its parts.
const SPARE_CPU_FLOPS: f64 = 5e10;
const SPARE_GPU_FLOPS: f64 = 5e13;
const TOO_LARGE: &str = "Other efforts would take long on a job of this size, so some are left out. The reports of \
                         atca eval and atca bench compare them.";

#[derive(clap::Args)]
pub struct Flag {
    /// Also write a page with charts, the time of each stage, and pictures of the first sample
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
}

impl Flag {
    /// `others` are the command's other files, which the page must not replace.
    pub fn destination(&self, others: &[&Path]) -> Result<Option<Destination>> {
        self.report.as_deref().map(|path| Destination::new(path, others)).transpose()
    }
}

/// Makes the part of a page that follows the chosen row over time, beside the rival whose error is nearest to its own.
pub fn page(
    command: &str,
    mut study: Study,
    findings: &Findings,
    args: &EvaluationArgs,
    shared: &Shared,
) -> Result<Page> {
    let mut page = blank(command, &mut study.engines[0]);
    let Some(own) = findings.chosen() else { return Ok(page) };
    let error = |row: &Row| findings.metric.of(&row.errors.held_out);
    let rivals = findings.rows.iter().filter(|row| row.stands_for_rival && row.peer.is_none());
    let rival = least(rivals.clone(), |row| Some((error(row)? / error(own)?).ln().abs())).or(rivals.clone().next());
    let model = study.engines[0].model().clone();

    let mut shown = Vec::from_iter([own].into_iter().chain(rival).cloned());
    let strategies = Vec::from_iter(shown.iter().map(|row| row.strategy.clone()));
    let has_rollouts = study.test.as_ref().is_some_and(|test| test.rollout.is_some());
    if !has_rollouts {
        let test = shared.options().pool()?.install(|| args.open(&model, Set::Test, Scope::First(FRAMES)))?;
        study = Study { test, validation: None, naming: Naming::Eval, ..study };
        shown = study.score(&strategies, &|_| ())?;
    }
    page.sections.extend(over_time(&study, &Vec::from_iter(&shown)));

    let job = match &mut study.test {
        Some(test) => test.first_batch(1, study.seed)?.job,
        None => Batch::random(&model, 1, study.seed)?.job,
    };
    let record = |strategy: &Strategy| Recorder::of(&mut study.engines[strategy.engine], strategy, &job);
    let recorders: Vec<_> = strategies.iter().map(record).collect::<Result<_>>()?;
    let engine = &mut study.engines[0];
    page.gallery = Gallery::of(engine, &recorders[0], recorders.get(1), study.test.as_mut())?;
    let deepest = findings.rows.iter().rfind(|row| row.mode == "uniform" && !row.rival && !row.on_windows);
    for row in deepest.filter(|deepest| deepest.label != own.label).into_iter().chain([own]) {
        page.profiles.push(Stages::measure(engine, &row.strategy, &job)?);
    }
    Ok(page)
}

/// Where the input file also holds the `truth`, the page of a run has errors, and other efforts on the same sample.
pub fn of_run(
    engine: Engine,
    (recorder, job): (Recorder, Job),
    truth: Option<DataSet>,
    shared: &Shared,
) -> Result<Page> {
    let truth = truth.map(|data| TestSet::rollouts(data.first_alone(), job.frames)).transpose()?;
    let mut study = Study::new(vec![engine], Naming::Eval, job.seed, truth);
    let engine = &mut study.engines[0];
    let model = engine.model().clone();
    let mut page = blank("run", engine);
    page.gallery = Gallery::of(engine, &recorder, None, study.test.as_mut())?;

    // The job's own work bounds that of its profile, and nothing bounds that of the other efforts.
    let own = Strategy::of(&job);
    let mut compared =
        Vec::from_iter((own.mode(Naming::Eval) != "uniform").then(|| Effort::Uniform(model.max_depth())));
    let has_errors = study.test.is_some() && job.initial.is_none();
    let mut others = if has_errors { Efforts::default().all(&model) } else { Vec::new() };
    // A frame is predicted to be scored, to warm up, and to be timed.
    for (efforts, predictions) in [(&mut compared, 2), (&mut others, 3 * job.frames)] {
        if !affords(engine, &job, efforts, predictions)? {
            efforts.clear();
            page.omission = Some(TOO_LARGE.into());
        }
    }
    for strategy in compared.into_iter().map(Strategy::from).chain([own]) {
        page.profiles.push(Stages::measure(engine, &strategy, &job)?);
    }
    if !others.is_empty() {
        let rows = study.score(&Vec::from_iter(others.into_iter().map(Strategy::from)), &|_| ())?;
        let pool = shared.options().pool()?;
        let conditions = Conditions::default();
        let timer = Timer { rounds: Some(1), duration: Duration::ZERO, conditions, pool, peer: pace::ask_peer };
        let mut rows = study.time(&rows, |_| true, (&timer, 1), &|_| ())?;
        // No row is chosen here, so none of the frames are set aside.
        rows.iter_mut().for_each(|row| row.errors.held_out = row.errors.all.clone());
        let note = "The errors are those of the first sample alone, and the times are rough.";
        page.sections.push(Section::against_cost("Error against cost".into(), note.into(), &rows, study.metric));
        page.sections.extend(over_time(&study, &Vec::from_iter(&rows)));
    }
    Ok(page)
}

fn over_time(study: &Study, rows: &[&Row]) -> Option<Section> {
    let test = study.test.as_ref().filter(|test| test.frames() > 1)?;
    let which = if test.count == 1 { "the first sample".into() } else { format!("all {} samples", test.count) };
    let note = format!("Each frame of the rollouts of {which}, which never see the truth after their start.");
    Some(Section::against_time(note, rows, study.metric))
}

/// Whether a page can afford this many predictions with each of these efforts, as far as their FLOPs tell.
fn affords(engine: &Engine, job: &Job, efforts: &[Effort], predictions: usize) -> Result<bool> {
    let model = engine.model();
    let (base, step) = uniform_flops(model)?;
    let steps = |effort: &Effort| match *effort {
        Effort::Uniform(depth) => depth as f64,
        Effort::Budget(budget) => budget,
        _ => model.max_depth() as f64,
    };
    let [cells, own_cells] = [&job.inputs.shape()[2..], model.grid()].map(|grid| grid.iter().product::<usize>());
    let on_own_grid: f64 = efforts.iter().map(|effort| base as f64 + steps(effort) * step as f64).sum();
    let spare = if matches!(engine.device(), Device::Cuda(_)) { SPARE_GPU_FLOPS } else { SPARE_CPU_FLOPS };
    Ok(on_own_grid * predictions as f64 * cells as f64 / own_cells as f64 <= spare)
}

fn blank(command: &str, engine: &mut Engine) -> Page {
    let setting = Setting::of(engine);
    let title = format!("atca {command}: {}", setting.model);
    Page { title, setting: print::heading(&setting, None), ..Page::default() }
}

impl Report {
    /// Writes a page of this result, if one was asked for. The result is printed even if that fails.
    pub fn with_page(self, destination: Option<&Destination>, make: impl FnOnce() -> Result<Page>) -> Self {
        let write = |destination: &Destination| {
            let warnings = serde_json::from_value(self.json["warnings"].clone()).unwrap_or_default();
            let mut page = Page { warnings, ..make()? };
            page.figures.extend(page.figures.is_empty().then(|| Block::Text(self.text.clone())));
            destination.write(|file| file.write_all(page.html().into_string().as_bytes()))
        };
        let failure = destination.and_then(|destination| write(destination).err());
        Self { failure: self.failure.or(failure), ..self }
    }
}
