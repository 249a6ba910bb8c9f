//! The data and the efforts that `bench` and `eval` try a model on.

use std::path::{Path, PathBuf};

use super::args::{Assignment, assign};
use crate::Model;
use crate::error::{Result, ensure};
use crate::measure::test_set::TestSet;
use crate::model::shipped;

#[derive(clap::Args)]
pub struct Trial {
    /// Uniform depths [default: 1,2,4,8, as far as the model goes]
    #[arg(long, value_delimiter = ',', value_name = "K,..", allow_negative_numbers = true)]
    uniform: Vec<usize>,
    /// Adaptive budgets, in mean steps a patch [default: 0.5,1,2]
    #[arg(long, value_delimiter = ',', value_name = "B,..", allow_negative_numbers = true)]
    budget: Vec<f64>,
    /// Trajectories as [sample, time, channel, *space], one model step apart [default: the model's test set]
    #[arg(long, value_name = "FILE")]
    pub data: Option<PathBuf>,
    /// An equation parameter of the data, such as nu=0.003
    #[arg(long, value_name = "NAME=VALUE", requires = "data")]
    param: Vec<Assignment>,
    /// Measure the error on at most N pairs of frames
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: Option<u32>,
    /// Rival models, each run uniformly at its greatest depth [default: the model's shipped specialists]
    #[arg(long, value_delimiter = ',', value_name = "MODEL,..", num_args = 0..=1)]
    pub against: Option<Vec<PathBuf>>,
}

impl Trial {
    /// The uniform depths and the budgets.
    pub fn efforts(&self, model: &Model) -> Result<(Vec<usize>, Vec<f64>)> {
        let most = model.max_depth();
        ensure!(most > 0, Input, "{} has no refiner, so there is nothing to compare", model.name());
        let (mut depths, mut budgets) = (self.uniform.clone(), self.budget.clone());
        if depths.is_empty() {
            depths.extend([1, 2, 4, 8].into_iter().filter(|&depth| depth <= most));
        }
        if budgets.is_empty() {
            budgets.extend([0.5, 1.0, 2.0].into_iter().filter(|&budget| budget <= most as f64));
        }
        depths.iter().try_for_each(|&depth| model.check_depth(depth))?;
        budgets.iter().try_for_each(|&budget| model.check_budget(budget))?;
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
        let limit = self.samples.map_or(usize::MAX, |limit| limit as usize);
        let Some(path) = &self.data else { return Ok((TestSet::built_in(model, random_fields, limit)?, Vec::new())) };
        let (mut set, mut warnings) = TestSet::from_file(model, path, limit)?;
        let samples = set.samples();
        warnings.extend(assign(&mut set.parameters, &self.param, model, samples));
        Ok((set, warnings))
    }
}
