//! The data and the efforts that `bench` and `eval` try a model on.

use std::path::{Path, PathBuf};

use super::args::{Assignment, assign};
use crate::Model;
use crate::error::{Result, ensure};
use crate::measure::test_set::TestSet;
use crate::measure::trajectories::Trajectories;
use crate::model::shipped;
use crate::model::validate::MOST_REPEATS;

#[derive(clap::Args)]
pub struct Trial {
    /// Uniform depths [default: powers of two, as far as the model goes; twice as far for a recurrent-depth model]
    #[arg(long, value_delimiter = ',', value_name = "K,..", allow_negative_numbers = true)]
    uniform: Vec<usize>,
    /// Adaptive budgets, in mean steps a patch [default: 0.5,1,2]
    #[arg(long, value_delimiter = ',', value_name = "B,..", allow_negative_numbers = true)]
    budget: Vec<f64>,
    /// Also refine to these relative L2 errors, or stop a recurrent-depth model at these changes of its latent
    #[arg(long, value_delimiter = ',', value_name = "E,..", allow_negative_numbers = true)]
    pub tolerance: Vec<f64>,
    /// Trajectories as [sample, time, channel, *space], one model step apart [default: the model's test set]
    #[arg(long, value_name = "FILE")]
    pub data: Option<PathBuf>,
    /// An equation parameter of the data, such as nu=0.003
    #[arg(long, value_name = "NAME=VALUE", requires = "data")]
    param: Vec<Assignment>,
    /// Measure the error on at most N pairs of frames, or N trajectories for rollouts
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: Option<u32>,
    /// Rival models, each run uniformly at its greatest depth [default: the model's shipped specialists]
    #[arg(long, value_delimiter = ',', value_name = "MODEL,..", num_args = 0..=1)]
    pub against: Option<Vec<PathBuf>>,
}

impl Trial {
    /// The uniform depths and the budgets. The default depths reach `least`, also past the model's training.
    pub fn efforts(&self, model: &Model, least: usize) -> Result<(Vec<usize>, Vec<f64>)> {
        let (mut depths, mut budgets, most) = (self.uniform.clone(), self.budget.clone(), model.max_depth());
        if depths.is_empty() {
            let last = model.recurrence().map(|_| MOST_REPEATS.min(2 * most));
            depths
                .extend((0..).map(|power| 1 << power).take_while(|&depth| depth < last.unwrap_or(most.max(least) + 1)));
            depths.extend(last);
        }
        if budgets.is_empty() && model.refinement().is_some() {
            budgets.extend([0.5, 1.0, 2.0].into_iter().filter(|&budget| budget <= most as f64));
        }
        depths.iter().try_for_each(|&depth| model.check_depth(depth))?;
        budgets.iter().try_for_each(|&budget| model.check_budget(budget))?;
        self.tolerance.iter().try_for_each(|&tolerance| model.check_tolerance(tolerance))?;
        Ok((depths, budgets))
    }

    /// The rivals of the `model` that `path` names.
    pub fn rivals(&self, path: &Path, model: &Model) -> Result<Vec<Model>> {
        let open = |path: &PathBuf| {
            let rival = Model::open(path)?;
            let same = (rival.dt(), rival.channels()) == (model.dt(), model.channels());
            ensure!(same, Input, "{} differs from {} in its time step or its channels", rival.name(), model.name());
            Ok(rival)
        };
        self.against.clone().unwrap_or_else(|| shipped::specialists(path)).iter().map(open).collect()
    }

    /// With its warnings. A model with no equation gets `random_fields` inputs and no truth.
    pub fn test_set(&self, model: &Model, random_fields: usize) -> Result<(TestSet, Vec<String>)> {
        let Some(path) = &self.data else {
            return Ok((TestSet::built_in(model, random_fields, self.limit())?, Vec::new()));
        };
        self.read(model, path).map(|(trajectories, warnings)| (TestSet::pairs(&trajectories, self.limit()), warnings))
    }

    /// With their warnings. Built-in ones have `steps` steps, or else those of their family.
    pub fn trajectories(&self, model: &Model, steps: Option<usize>) -> Result<(Trajectories, Vec<String>)> {
        let (mut trajectories, warnings) = match (&self.data, model.manifest.equation) {
            (Some(path), _) => self.read(model, path)?,
            (None, Some(equation)) => {
                let steps = steps.unwrap_or(equation.family().frames);
                (Trajectories::built_in(model, equation, self.limit(), steps)?, Vec::new())
            }
            (None, None) => unreachable!("the caller has checked that there is a truth"),
        };
        trajectories.truncate(self.limit());
        Ok((trajectories, warnings))
    }

    fn limit(&self) -> usize {
        self.samples.map_or(usize::MAX, |limit| limit as usize)
    }

    fn read(&self, model: &Model, path: &Path) -> Result<(Trajectories, Vec<String>)> {
        let (mut trajectories, mut warnings) = Trajectories::from_file(model, path)?;
        let count = trajectories.count();
        warnings.extend(assign(&mut trajectories.parameters, &self.param, model, count));
        Ok((trajectories, warnings))
    }
}
