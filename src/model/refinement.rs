//! A refinement, as a manifest describes it: an estimator, and a list of stages.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::graph::{Graph, Op, Source, reads};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Refinement {
    pub patch: Vec<usize>,
    /// The power of a difficulty in a step's priority. Without it, priorities follow from the forecast.
    pub gamma: Option<f64>,
    pub estimator: Graph,
    /// Set if the estimator forecasts the error after each step too.
    #[serde(default)]
    pub forecast: Option<Forecast>,
    /// A patch of depth k takes the first k of all their steps.
    pub stages: Vec<Stage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    pub steps: usize,
    /// The price of each of its steps, in a unit that all the stages share.
    pub cost: f64,
    /// Patches are isolated, with this halo. Without one they are coupled.
    #[serde(default)]
    pub halo: Option<usize>,
    pub refiner: Refiner,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Refiner {
    /// One pass of a local network, which returns the refined field.
    Network {
        graph: Graph,
    },
    #[serde(rename = "recurrent")]
    Latent {
        encode: Graph,
        step: Graph,
        decode: Graph,
    },
    Denoising {
        step: Graph,
        sigmas: Vec<f64>,
    },
    /// Descends the equation's residual, and has no weights.
    Residual {},
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Forecast {
    /// A tolerance is met by this many times the forecast error, so that the true one seldom passes it.
    pub margin: f64,
}

impl Refinement {
    pub fn max_depth(&self) -> usize {
        self.stages.iter().fold(0, |depth, stage| stage.steps.saturating_add(depth))
    }

    /// The halo of the first stage that isolates its patches.
    pub fn halo(&self) -> Option<usize> {
        self.stages.iter().find_map(|stage| stage.halo)
    }

    /// The stages that a depth reaches, each with its steps, counted from 0 over all stages. Steps past the last
    /// stage's own go to that stage, unless it is a network.
    pub fn stages_within(&self, depth: usize) -> Vec<(&Stage, Range<usize>)> {
        let mut reached = Vec::new();
        let mut first = 0;
        for (index, stage) in self.stages.iter().enumerate() {
            let repeats = index + 1 == self.stages.len() && !matches!(stage.refiner, Refiner::Network { .. });
            let end = if repeats { depth } else { depth.min(first + stage.steps) };
            reached.extend((first < end).then_some((stage, first..end)));
            first += stage.steps;
        }
        reached
    }

    /// For each depth from 0 up, the cost of its steps.
    pub fn costs(&self) -> Vec<f32> {
        let mut total = 0.0;
        let prices = self.stages.iter().flat_map(|stage| std::iter::repeat_n(stage.cost, stage.steps));
        let totals = std::iter::once(0.0).chain(prices).map(|price| {
            total += price;
            total as f32
        });
        totals.collect()
    }
}

impl Stage {
    /// Whether each of its patches gets just what the stage would give on the whole field.
    pub fn is_exact(&self) -> bool {
        matches!(&self.refiner, Refiner::Network { graph } if graph.iter().all(|node| node.op != Op::Mask))
    }

    /// Whether its result depends on one of the inputs that the engine offers.
    pub fn reads(&self, source: Source) -> bool {
        match &self.refiner {
            Refiner::Network { graph } | Refiner::Latent { encode: graph, .. } => reads(graph, source),
            Refiner::Denoising { step, .. } => source == Source::U0 || reads(step, source),
            Refiner::Residual {} => false,
        }
    }
}
