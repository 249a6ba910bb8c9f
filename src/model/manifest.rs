//! The manifest: all that a model file says besides its weights. `docs/model-format.md` describes it.

use serde::{Deserialize, Serialize};

use super::description::Description;
use super::equation::Equation;
use super::graph::Graph;
use super::refinement::Refinement;
use crate::domain::InputLayout;

/// The newest format that this version reads, and the one that it writes.
pub const FORMAT: u64 = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub format: u64,
    pub name: String,
    pub description: String,
    /// The grid that the model was trained on.
    pub grid: Vec<usize>,
    pub periodic: Vec<bool>,
    /// The channels of the input field.
    pub channels: usize,
    /// The frames that the input's channels hold, oldest first, if there are several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<usize>,
    /// The channels at the end of the input that never change, if there are any.
    #[serde(default, rename = "static", skip_serializing_if = "Option::is_none")]
    pub statics: Option<usize>,
    /// The names, units and roles of the channels, and what else is known of the field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub field: Option<Description>,
    /// The arguments of the module that the model was exported from. Only the Python package reads them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arguments: Vec<Argument>,
    /// The time that one prediction advances.
    pub dt: Option<f64>,
    pub equation: Option<Equation>,
    /// The order of the central differences in the equation's residual, if it is not 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub residual_order: Option<usize>,
    pub parameters: Vec<Parameter>,
    /// The weights are seeded, so only timings mean anything.
    pub synthetic: bool,
    /// How the model was made. The engine does not read it.
    pub recipe: serde_json::Value,
    /// The first part of the base, whose result the rest of it, the estimator and a coupled encoder may read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub features: Option<Graph>,
    pub base: Graph,
    /// The residual of an equation that the engine does not know.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub residual: Option<Residual>,
    /// Set if the base stays with the caller, who hands over a prediction of this many channels. `base` is then empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub initial_channels: Option<usize>,
    pub refinement: Option<Refinement>,
    #[serde(default)]
    pub recurrence: Option<RecurrentDepth>,
    /// The cell-wise graph that ends each prediction, in f32. It reads the result so far as `u0`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bounds: Option<Graph>,
    /// The model was trained on crops, with lengths in cells, so any grid suits it as well as `grid`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub local: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suggested: Option<Suggested>,
    /// The least and the greatest value of each input channel in the training data.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub input_ranges: Vec<[f64; 2]>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Argument {
    /// A tensor of `rank` axes. The samples come first, the grid starts at `first_space_axis`, and the rest are
    /// channels.
    Field { rank: usize, first_space_axis: usize },
    /// The next few of the equation's parameters, for each sample.
    Parameters {},
    /// A plain value, which the graph has built in.
    Constant { value: serde_json::Value },
}

/// The settings that suit a model, which take the place of the usual defaults.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Suggested {
    /// The budget of a prediction that names no effort, unless there is a threshold.
    #[serde(default = "one")]
    pub budget: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub threshold: Option<f64>,
    /// The budgets and the thresholds that benchmarks and evaluations try.
    pub budgets: Vec<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub thresholds: Vec<f64>,
    pub batches: Vec<usize>,
}

fn one() -> f64 {
    1.0
}

impl Manifest {
    pub fn input_layout(&self) -> InputLayout {
        InputLayout { history: self.history.unwrap_or(1), statics: self.statics.unwrap_or(0) }
    }

    /// The equation, if the engine has stencils for its residual.
    pub fn built_in_residual(&self) -> Option<Equation> {
        self.equation.filter(|equation| equation.has_residual())
    }

    pub fn has_residual(&self) -> bool {
        self.built_in_residual().is_some() || self.residual.is_some()
    }

    /// The length of each side of the domain, if the model has an equation that fixes it.
    pub fn length(&self) -> Option<f64> {
        self.equation.and_then(Equation::length).or(self.residual.as_ref().map(|residual| residual.length))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Residual {
    /// The length of each side of the domain, unless a prediction is given another.
    pub length: f64,
    /// The graph from `a`, `u0`, `params` and `spacing` to a field in the shape of `u0`. It is computed in f32.
    pub graph: Graph,
}

/// An equation parameter, and the range that training covered.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameter {
    pub name: String,
    pub default: f64,
    pub min: f64,
    pub max: f64,
}

/// RecurrSim. The base gives the encoding, a step is repeated on a latent that starts at zero, and the decoder gives
/// the prediction.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecurrentDepth {
    pub step: Graph,
    pub decode: Graph,
    /// The default.
    pub depth: usize,
    /// The deepest in training.
    pub max_depth: usize,
}
