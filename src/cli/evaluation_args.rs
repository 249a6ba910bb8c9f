//! The data and the efforts that `bench` and `eval` try a model on.

use std::path::{Path, PathBuf};

use super::args::Shared;
use crate::data::{DataSet, Needs, SLACK, Selection, positive};
use crate::error::{Result, ensure};
use crate::measure::pairs::Pairs;
use crate::measure::report::ReportSample;
use crate::measure::solved;
use crate::model::equation::Equation;
use crate::model::shipped;
use crate::model::validate::MAX_REPEATS;
use crate::model::variation::Variation;
use crate::{Engine, Model};

#[derive(clap::Args)]
pub struct EvaluationArgs {
    /// Uniform depths [default: powers of two, as far as the model goes; twice as far for a recurrent-depth model]
    #[arg(long, value_delimiter = ',', value_name = "K,..", allow_negative_numbers = true)]
    uniform: Vec<usize>,
    /// Adaptive budgets, in mean steps a patch [default: the model's own, or 0.5,1,2]
    #[arg(long, value_delimiter = ',', value_name = "B,..", allow_negative_numbers = true)]
    budget: Vec<f64>,
    /// Also refine to these relative L2 errors, or stop a recurrent-depth model at these changes of its latent
    #[arg(long, value_delimiter = ',', value_name = "E,..", allow_negative_numbers = true)]
    pub tolerance: Vec<f64>,
    /// A NumPy, HDF5, NetCDF or MATLAB file of trajectories, or of a steady problem [default: the model's test set]
    #[arg(long, value_name = "FILE")]
    pub data: Option<PathBuf>,
    /// Measure one frame's error on at most N pairs of frames, spread over the data
    #[arg(long, value_name = "N", value_parser = positive())]
    pub pairs: Option<usize>,
    /// Rival models, each run uniformly at its greatest depth [default: the model's shipped rivals]
    #[arg(long, value_name = "MODEL,..", num_args = 0..=1)]
    against: Option<Vec<String>>,
    #[command(flatten)]
    selection: Selection,
}

impl EvaluationArgs {
    /// The uniform depths and the budgets. The default depths reach `least`, unless the model has its own budgets.
    pub fn efforts(&self, model: &Model, least: usize) -> Result<(Vec<usize>, Vec<f64>)> {
        let least = if model.manifest.suggested.is_some() { 0 } else { least };
        let depths = if self.uniform.is_empty() { usual_depths(model, least).collect() } else { self.uniform.clone() };
        let budgets = if self.budget.is_empty() { usual_budgets(model).collect() } else { self.budget.clone() };
        depths.iter().try_for_each(|&depth| model.check_depth(depth))?;
        budgets.iter().try_for_each(|&budget| model.check_budget(budget))?;
        self.tolerance.iter().try_for_each(|&tolerance| model.check_tolerance(tolerance))?;
        Ok((depths, budgets))
    }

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

    /// There are none without a file or an equation.
    pub fn pairs(&self, model: &Model) -> Result<Option<Pairs>> {
        if let Some(path) = &self.data {
            return Pairs::new(self.read(model, path)?.0, self.pairs.unwrap_or(usize::MAX)).map(Some);
        }
        let limit = self.pairs.into_iter().chain(self.built_in_samples()?).min();
        model.manifest.equation.map(|equation| Pairs::built_in(model, equation, limit)).transpose()
    }

    /// Returns the trajectories and their warnings. Built-in ones have `steps` steps, or else those of their family.
    pub fn trajectories(&self, model: &Model, steps: Option<usize>) -> Result<(DataSet, Vec<String>)> {
        match (&self.data, model.manifest.equation) {
            (Some(path), _) => self.read(model, path),
            (None, Some(equation)) => {
                let steps = steps.unwrap_or(equation.family().frames.on(model.grid()));
                Ok((
                    solved::trajectories(model, equation, self.built_in_samples()?.unwrap_or(usize::MAX), steps)?,
                    Vec::new(),
                ))
            }
            (None, None) => unreachable!("the caller has checked that there is a truth"),
        }
    }

    /// The first trajectory, for at most `frames` frames.
    pub fn report_sample(&self, model: &Model, frames: usize, seed: u64) -> Result<ReportSample> {
        let solve = |equation: Equation| {
            solved::trajectories(model, equation, 1, if model.dt().is_some() { frames } else { 1 })
        };
        let truth = match &self.data {
            Some(path) => Some(self.read(model, path)?.0),
            None => model.manifest.equation.map(solve).transpose()?,
        };
        ReportSample::new(model, truth, frames, seed)
    }

    /// Whether the uniform depths are the defaults.
    pub fn has_usual_depths(&self) -> bool {
        self.uniform.is_empty()
    }

    /// Those that are read.
    pub fn files<'a>(&'a self, model: &'a Path) -> Vec<&'a Path> {
        self.data.as_deref().into_iter().chain(self.named_rivals()).chain([model]).collect()
    }

    fn built_in_samples(&self) -> Result<Option<usize>> {
        self.selection.count_alone("give one with --data")
    }

    fn read(&self, model: &Model, path: &Path) -> Result<(DataSet, Vec<String>)> {
        let rivals: Vec<_> = self.named_rivals().map(Model::open).collect::<Result<_>>()?;
        let data = DataSet::open_for(path, &self.selection, Some(&Needs::of_all(model, &rivals)?))?;
        let unread = |name: &&String| !rivals.iter().any(|rival| rival.takes_parameter(name));
        data.parameters()
            .iter()
            .map(|(name, _)| name)
            .filter(unread)
            .try_for_each(|name| model.check_parameter(name))?;
        let warnings = data.warnings().to_vec();
        Ok((data, warnings))
    }
}

/// They reach `least`, also past the model's training.
pub fn usual_depths(model: &Model, least: usize) -> impl Iterator<Item = usize> + use<> {
    let (most, last) = (model.max_depth(), model.recurrence().map(|_| MAX_REPEATS.min(2 * model.max_depth())));
    let end = last.unwrap_or(if most == 0 { 0 } else { most.max(least) + 1 });
    (0..).map(|power| 1 << power).take_while(move |&depth| depth < end).chain(last)
}

pub fn usual_budgets(model: &Model) -> impl Iterator<Item = f64> + use<> {
    let most = model.refinement().map_or(0, |refinement| refinement.max_depth());
    let own = model.manifest.suggested.as_ref().map(|suggested| suggested.budgets.clone());
    own.unwrap_or(vec![0.5, 1.0, 2.0]).into_iter().filter(move |&budget| budget <= most as f64)
}

/// The model's, and then its rivals'.
pub fn engines(shared: &Shared, model: &Model, rivals: &[Model]) -> Result<Vec<Engine>> {
    let mut engines = vec![shared.engine(model)?];
    for rival in rivals {
        engines.push(Engine::new(rival, &shared.options().device(engines[0].device()))?);
    }
    Ok(engines)
}
