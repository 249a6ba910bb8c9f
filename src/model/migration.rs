//! Brings a manifest of formats 1 and 2 up to the present one. Nothing else knows those formats.
//!
//! They had one refiner, perhaps a finer level after it, and floors for a gas. The first two become stages of equal
//! cost, and the floors become a graph.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Weights;
use super::graph::{Binary, Graph, Op, Source, Unary, push};
use super::manifest::{FORMAT, Manifest};
use super::refinement::{Forecast, Refinement, Refiner, Stage};
use crate::domain::Array;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OneRefiner {
    patch: Vec<usize>,
    halo: Option<usize>,
    gamma: f64,
    max_depth: usize,
    estimator: Graph,
    forecast: Option<Forecast>,
    refiner: Refiner,
    /// The last step, which maps `a`, `params` and the refined field `u0` to a correction.
    finer: Option<Graph>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GasFloors {
    density: f32,
    pressure: f32,
}

/// Parses a manifest of any format that this version reads. `weights` gets the constants of any new graph.
pub fn migrated(mut keys: Map<String, Value>, weights: &mut Weights) -> serde_json::Result<Manifest> {
    if keys.get("format") == Some(&json!(FORMAT)) {
        return serde_json::from_value(keys.into());
    }
    let mut take = |key: &str| keys.remove(key).unwrap_or_default();
    let refiner: Option<OneRefiner> = serde_json::from_value(take("refinement"))?;
    let floors: Option<GasFloors> = serde_json::from_value(take("gas_floors"))?;
    let manifest: Manifest = serde_json::from_value(keys.into())?;
    let bounds = floors.map(|floors| floors.graph(manifest.grid.len(), weights));
    Ok(Manifest { format: FORMAT, refinement: refiner.map(OneRefiner::staged), bounds, ..manifest })
}

impl OneRefiner {
    fn staged(self) -> Refinement {
        let Self { patch, halo, gamma, max_depth, estimator, forecast, refiner, finer } = self;
        let steps = max_depth.saturating_sub(finer.iter().len());
        let mut stages = vec![Stage { steps, cost: 1.0, halo, refiner }];
        if let Some(mut graph) = finer {
            let correction = graph.len().saturating_sub(1);
            let field = push(&mut graph, "finer", Op::Input(Source::U0), &[]);
            push(&mut graph, "finer", Op::Binary(Binary::Add), &[correction, field]);
            stages.push(Stage { steps: 1, cost: 1.0, halo: None, refiner: Refiner::Network { graph } });
        }
        Refinement { patch, gamma: Some(gamma), estimator, forecast, stages }
    }
}

impl GasFloors {
    /// Raises the density, and then the energy, of a gas with this many `axes`. The one parameter is gamma.
    fn graph(&self, axes: usize, weights: &mut Weights) -> Graph {
        let mut constant = |name: &str, value: f32| {
            let name = format!("bounds.{name}");
            weights.insert(name.clone(), Arc::new(Array::new([1], vec![value]).expect("it has one value")));
            name
        };
        let mut graph = Graph::new();
        let mut node = |op: Op, inputs: &[usize]| push(&mut graph, "floors", op, inputs);
        let field = node(Op::Input(Source::U0), &[]);
        let mut parts = Vec::from_iter((0..axes + 2).map(|channel| node(Op::Select(vec![Some(channel)]), &[field])));
        parts[0] = node(Op::AtLeast(constant("density", self.density)), &[parts[0]]);

        let squares = Vec::from_iter(parts[1..=axes].iter().map(|&part| node(Op::Binary(Binary::Mul), &[part, part])));
        let square = squares.into_iter().reduce(|sum, next| node(Op::Binary(Binary::Add), &[sum, next]));
        let half_square = node(Op::Scale(constant("half", 0.5)), square.as_slice());
        let volume = node(Op::Unary(Unary::Reciprocal), &[parts[0]]);
        let motion = node(Op::Binary(Binary::Mul), &[half_square, volume]);

        let gamma = node(Op::Input(Source::Params), &[]);
        let excess = node(Op::Shift(constant("minus_one", -1.0)), &[gamma]);
        let heat_of_pressure = node(Op::Unary(Unary::Reciprocal), &[excess]);
        let heat = node(Op::Scale(constant("pressure", self.pressure)), &[heat_of_pressure]);
        let least_energy = node(Op::Binary(Binary::Add), &[motion, heat]);
        parts[axes + 1] = node(Op::Binary(Binary::Max), &[parts[axes + 1], least_energy]);
        node(Op::Concat, &parts);
        graph
    }
}
