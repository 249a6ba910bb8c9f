//! The data, the efforts and the rivals that `bench` and `eval` try a model with.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::args::{self, Shared};
use super::{pace, print};
use crate::backend::Conditions;
use crate::data::{DataSet, Needs, SLACK, Selection, positive};
use crate::engine::Effort;
use crate::error::{Error, Result, ensure};
use crate::measure::errors::Metric;
use crate::measure::solved::{self, Set};
use crate::measure::strategy::{Naming, Strategy};
use crate::measure::study::Study;
use crate::measure::test_set::TestSet;
use crate::measure::timer::Timer;
use crate::model::description::Boundary;
use crate::model::shipped;
use crate::model::validate::MAX_REPEATS;
use crate::model::variation::Variation;
use crate::{Engine, Model, Options, Policy};

#[derive(clap::Args, Default)]
pub struct Efforts {
    /// Uniform depths [default: powers of two, as far as the model goes; twice as far for a recurrent-depth model]
    #[arg(long, value_delimiter = ',', value_name = "K,..", allow_negative_numbers = true)]
    pub uniform: Vec<usize>,
    /// Adaptive budgets, in mean steps a patch [default without --threshold: the model's own, or 0.5,1,2]
    #[arg(long, value_delimiter = ',', value_name = "B,..", allow_negative_numbers = true)]
    budget: Vec<f64>,
    /// Thresholds that a step's priority must reach [default without --budget: the model's own]
    #[arg(long, value_delimiter = ',', value_name = "T,..", allow_negative_numbers = true)]
    threshold: Vec<f64>,
    /// Also refine to these relative L2 errors, or stop a recurrent-depth model at these changes of its latent
    #[arg(long, value_delimiter = ',', value_name = "E,..", allow_negative_numbers = true)]
    tolerance: Vec<f64>,
}

impl Efforts {
    /// Returns the uniform depths. The default ones reach `least`, also past the training, unless the model has budgets
    /// of its own.
    pub fn depths(&self, model: &Model, least: usize) -> Vec<usize> {
        let most = model.max_depth();
        let last = model.recurrence().map(|_| MAX_REPEATS.min(2 * most));
        let end =
            last.unwrap_or(1 + if most == 0 || model.manifest.suggested.is_some() { most } else { most.max(least) });
        let usual = (0..).map(|power| 1 << power).take_while(|&depth| depth < end).chain(last);
        if self.uniform.is_empty() { usual.collect() } else { self.uniform.clone() }
    }

    /// Returns the base, the uniform depths and the adaptive efforts.
    pub fn all(&self, model: &Model) -> Vec<Effort> {
        let base = model.recurrence().is_none().then_some(0);
        let depths = base.into_iter().chain(self.depths(model, 0).into_iter().filter(|&depth| depth > 0));
        depths.map(Effort::Uniform).chain(self.adaptive(model, Policy::Learned)).collect()
    }

    /// Returns the budgets, the thresholds and the tolerances. A model's own thresholds suit only the learned policy.
    pub fn adaptive(&self, model: &Model, policy: Policy) -> Vec<Effort> {
        let mut budgets = self.budget.clone();
        let mut thresholds = self.threshold.clone();
        if budgets.is_empty() && thresholds.is_empty() && model.refinement().is_some() {
            let suggested = model.manifest.suggested.as_ref();
            budgets = suggested.map_or(vec![0.5, 1.0, 2.0], |own| own.budgets.clone());
            budgets.retain(|&budget| budget <= model.max_depth() as f64);
            if let Some(own) = suggested.filter(|_| policy == Policy::Learned) {
                thresholds.extend(own.thresholds.iter().chain(&own.threshold));
                thresholds.sort_by(|a, b| b.total_cmp(a));
                thresholds.dedup();
            }
        }
        let efforts = budgets.into_iter().map(Effort::Budget).chain(thresholds.into_iter().map(Effort::Threshold));
        efforts.chain(self.tolerance.iter().copied().map(Effort::Tolerance)).collect()
    }
}

/// Refuses an effort that the model cannot make, before any data is read.
pub fn check(model: &Model, strategy: &Strategy) -> Result<()> {
    match strategy.effort {
        Effort::Uniform(depth) => model.check_depth(depth),
        Effort::Budget(budget) => model.check_budget(budget).and_then(|()| model.check_policy(strategy.policy)),
        Effort::Threshold(threshold) => model.check_threshold(threshold),
        Effort::Tolerance(tolerance) => model.check_tolerance(tolerance),
        Effort::Default | Effort::Depths(_) => Ok(()),
    }
}

#[derive(clap::Args)]
pub struct EvaluationArgs {
    #[command(flatten)]
    pub efforts: Efforts,
    /// A NumPy, HDF5, NetCDF or MATLAB file of trajectories, or of a steady problem [default: the model's test set]
    #[arg(long, value_name = "FILE")]
    pub data: Option<PathBuf>,
    /// Choose rows on this file, and report them on all of the data [default: choose on half of the data]
    #[arg(long, value_name = "FILE", requires = "data")]
    validation: Option<PathBuf>,
    /// Measure one frame's error on at most N pairs of frames, spread over the data
    #[arg(long, value_name = "N", value_parser = positive())]
    pub pairs: Option<usize>,
    /// Rival models, each at its greatest uniform depth [default: the model's shipped rivals]
    #[arg(long, value_name = "MODEL,..", num_args = 0..=1)]
    against: Option<Vec<String>>,
    /// The error on which rows are matched
    #[arg(long, value_enum, default_value_t)]
    metric: Metric,
    /// Time each row at least N times; a verdict needs 5 [default: for a few seconds]
    #[arg(long, value_name = "N", value_parser = positive())]
    rounds: Option<usize>,
    /// For the Python package alone, which times the rival of this number, from 0, in the runtime of this name
    #[arg(long, hide = true, value_name = "NUMBER=NAME")]
    peer: Vec<String>,
    #[command(flatten)]
    selection: Selection,
}

/// The part of the data that is scored.
#[derive(Clone, Copy)]
pub enum Scope {
    Pairs,
    /// Rollouts of this many frames, or else whole trajectories.
    Rollouts(Option<usize>),
    /// The first trajectory, for at most this many frames.
    First(usize),
}

impl EvaluationArgs {
    /// The rivals of the `model` that `path` names. Local ones take its grid.
    pub fn rivals(&self, path: &Path, model: &Model) -> Result<Vec<Model>> {
        let open = |path: &Path| {
            let rival = Model::open(path)?;
            self.check_rival(model, &rival)?;
            let follows = rival.manifest.local && rival.grid() != model.grid();
            rival.varied(Variation { grid: follows.then(|| model.grid()[0]), ..Variation::default() })
        };
        match self.against {
            Some(_) => self.named_rivals().map(open).collect(),
            None => shipped::rivals(path).iter().map(|path| open(path)).collect(),
        }
    }

    /// A rival must predict the same frames. It may read more or fewer of those before them.
    fn check_rival(&self, model: &Model, rival: &Model) -> Result<()> {
        let [own, theirs] = [Needs::of(model)?, Needs::of(rival)?];
        let same_step = match (own.dt, theirs.dt) {
            (Some(own), Some(theirs)) => (own / theirs - 1.0).abs() < SLACK,
            (own, theirs) => own == theirs,
        };
        let is_declared = |needs: &Needs| needs.layout.channels(needs.outputs) == Some(needs.kind.channels);
        let same_input = own.kind.channels == theirs.kind.channels && own.layout == theirs.layout;
        ensure!(
            same_step && own.outputs == theirs.outputs && (same_input || is_declared(&own) && is_declared(&theirs)),
            Input,
            "{} differs from {} in its time step or its channels",
            theirs.name,
            own.name
        );
        ensure!(
            self.data.is_some() || own.layout.union(theirs.layout) == own.layout,
            Input,
            "{} takes more past frames or static channels than {}; give trajectories with --data",
            theirs.name,
            own.name
        );
        Ok(())
    }

    /// Commas part them, except in the name of a file.
    fn named_rivals(&self) -> impl Iterator<Item = &Path> {
        let lists = self.against.iter().flatten();
        lists.flat_map(|list| list.splitn(if Path::new(list).is_file() { 1 } else { usize::MAX }, ',')).map(Path::new)
    }

    /// Each rival runs at its greatest depth. Unless it was trained for that alone, it may reach that error sooner, so
    /// it also tries the other efforts.
    pub fn rival_strategies(&self, rivals: &[Model]) -> Result<Vec<Strategy>> {
        let mut strategies = Vec::new();
        for (engine, rival) in (1..).zip(rivals) {
            let of_rival = |effort: Effort| Strategy { engine, ..effort.into() };
            strategies.push(of_rival(Effort::Uniform(rival.max_depth())));
            if rival.manifest.recipe["specialist"] != true {
                let others = self.efforts.all(rival).into_iter().map(of_rival);
                strategies.extend(others.filter(|other| !other.is_deepest(rival) && check(rival, other).is_ok()));
            }
        }
        for peer in &self.peer {
            let parsed = peer.split_once('=').and_then(|(number, name)| Some((number.parse::<usize>().ok()?, name)));
            let known = parsed.filter(|(number, _)| *number < rivals.len());
            let (number, name) = known.ok_or_else(|| Error::Input(format!("the peer {peer} is that of no rival")))?;
            let effort = Effort::Uniform(rivals[number].max_depth());
            strategies.push(Strategy { engine: number + 1, peer: Some(name.into()), ..effort.into() });
        }
        Ok(strategies)
    }

    /// Opens the models and the data. A validation set is needed only if the study `chooses` among rows.
    pub fn study(
        &self,
        (model, rivals): (&Model, &[Model]),
        (options, seed): (&Options, u64),
        (naming, scope): (Naming, Scope),
        chooses: bool,
    ) -> Result<Study> {
        let mut engines = vec![args::open(model, options)?];
        for rival in rivals {
            engines.push(Engine::new(rival, &options.clone().device(engines[0].device()))?);
        }
        let pool = options.pool()?;
        let open = |set: Set| print::stage("reading", |_| pool.install(|| self.open(model, set, scope)));
        let mut study = Study { metric: self.metric, ..Study::new(engines, naming, seed, open(Set::Test)?) };
        study.validation = if chooses { open(Set::Validation)? } else { None };
        study.warnings.extend(study.validation.iter().flat_map(|set| set.warnings.clone()));
        Ok(study)
    }

    /// There is no set without a file or an equation.
    pub fn open(&self, model: &Model, set: Set, scope: Scope) -> Result<Option<TestSet>> {
        let path = if set == Set::Test { &self.data } else { &self.validation };
        let data = match (path, model.manifest.equation.filter(|_| self.data.is_none())) {
            (Some(path), _) => self.read(model, path)?,
            (None, None) => return Ok(None),
            (None, Some(equation)) => {
                let mut rules = model.description.boundaries.iter().flatten().flatten();
                let is_periodic = rules.all(|rule| *rule == Boundary::Periodic);
                ensure!(is_periodic, Input, "the built-in test set is periodic; give --data that has these boundaries");
                let samples = self.selection.count_alone("give one with --data")?;
                let whole = equation.family().frames.on(model.grid());
                let (samples, frames) = match scope {
                    Scope::Pairs => {
                        let limit = self.pairs.into_iter().chain(samples).min();
                        return TestSet::built_in(model, equation, set, limit).map(Some);
                    }
                    Scope::Rollouts(frames) => (samples.unwrap_or(usize::MAX), frames.unwrap_or(whole)),
                    Scope::First(frames) => (1, if model.dt().is_some() { frames } else { 1 }),
                };
                solved::trajectories(model, equation, set, samples, frames)?
            }
        };
        let most = data.steps();
        match scope {
            Scope::Pairs => TestSet::pairs(data, self.pairs.unwrap_or(usize::MAX)).map(Some),
            Scope::First(frames) => TestSet::rollouts(data.first_alone(), frames.min(most)).map(Some),
            Scope::Rollouts(frames) => {
                let frames = frames.unwrap_or(most);
                let first = if data.history() == 1 { String::new() } else { format!(" {}", data.history()) };
                ensure!(
                    frames <= most,
                    Input,
                    "the trajectories have {most} frames after their first{first}, and not {frames}"
                );
                TestSet::rollouts(data, frames).map(Some)
            }
        }
    }

    pub fn timer(&self, shared: &Shared, duration: Duration, cold: bool) -> Result<Timer> {
        let conditions = Conditions { cold, no_graph: shared.no_graph };
        Ok(Timer { rounds: self.rounds, duration, conditions, pool: shared.options().pool()?, peer: pace::ask_peer })
    }

    /// Lists the files that the command reads.
    pub fn files<'a>(&'a self, model: &'a Path) -> Vec<&'a Path> {
        let data = self.data.iter().chain(&self.validation).map(PathBuf::as_path);
        data.chain(self.named_rivals()).chain([model]).collect()
    }

    /// Opens a file, and refuses a grid that some model cannot take before any frame is read.
    fn read(&self, model: &Model, path: &Path) -> Result<DataSet> {
        let rivals: Vec<_> = self.named_rivals().map(Model::open).collect::<Result<_>>()?;
        let data = DataSet::open_for(path, &self.selection, Some(&Needs::of_all(model, &rivals)?))?;
        [model].into_iter().chain(&rivals).try_for_each(|model| model.output_shape(data.grid()).map(drop))?;
        let mut names = data.parameters().iter().map(|(name, _)| name);
        names.try_for_each(|name| match rivals.iter().any(|rival| rival.takes_parameter(name)) {
            true => Ok(()),
            false => model.check_parameter(name),
        })?;
        Ok(data)
    }
}
