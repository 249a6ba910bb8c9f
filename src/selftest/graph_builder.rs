//! Builds small graphs with seeded weights.

use std::sync::Arc;

use crate::domain::Array;
use crate::error::Result;
use crate::model::equation::Equation;
use crate::model::graph::{
    self, Attention, Binary, Bins, Conv, Graph, Op, PadMode, ResizeMode, Source, Spectral, Unary,
};
use crate::model::manifest::{FORMAT, Manifest, Parameter, RecurrentDepth, Residual};
use crate::model::refinement::Refinement;
use crate::model::{Model, Weights};
use crate::random::Stream;

/// A node of the graph being built.
#[derive(Clone, Copy)]
pub struct Value {
    node: usize,
    pub channels: usize,
}

pub struct GraphBuilder {
    pub grid: Vec<usize>,
    pub periodic: Vec<bool>,
    pub channels: usize,
    pub equation: Option<Equation>,
    pub bounds: Option<Graph>,
    pub residual_order: Option<usize>,
    pub recurrence: Option<RecurrentDepth>,
    pub features: Option<Graph>,
    pub residual: Option<Residual>,
    graph: Graph,
    weights: Weights,
}

impl GraphBuilder {
    pub fn new(grid: &[usize], periodic: &[bool], channels: usize) -> Self {
        let grid = grid.to_vec();
        let periodic = periodic.to_vec();
        Self {
            grid,
            periodic,
            channels,
            equation: None,
            bounds: None,
            residual_order: None,
            recurrence: None,
            features: None,
            residual: None,
            graph: Graph::new(),
            weights: Weights::new(),
        }
    }

    pub fn tensor(&mut self, shape: &[usize], centre: f64, spread: f64) -> String {
        let values = Stream::new(1, self.weights.len() as u64).around(centre, spread, shape.iter().product());
        self.store(shape, values)
    }

    /// Returns the new tensor's name.
    fn store(&mut self, shape: &[usize], values: Vec<f32>) -> String {
        let name = self.weights.len().to_string();
        self.weights.insert(name.clone(), Arc::new(Array::new(shape, values).expect("the lengths match")));
        name
    }

    pub fn op(&mut self, op: Op, inputs: &[Value], channels: usize) -> Value {
        let name = format!("node {}", self.graph.len());
        let nodes = Vec::from_iter(inputs.iter().map(|value| value.node));
        Value { node: graph::push(&mut self.graph, &name, op, &nodes), channels }
    }

    pub fn input(&mut self, source: Source, channels: usize) -> Value {
        self.op(Op::Input(source), &[], channels)
    }

    /// A convolution with a square kernel that keeps the grid.
    pub fn conv(&mut self, x: Value, outputs: usize, kernel: usize) -> Value {
        self.general_conv(x, outputs, [kernel, 1, kernel / 2], false)
    }

    pub fn general_conv(&mut self, x: Value, outputs: usize, sizes: [usize; 3], transposed: bool) -> Value {
        self.grouped_conv(x, outputs, sizes, [1, 1], transposed)
    }

    /// A convolution that keeps the grid, with a filter for each channel.
    pub fn depthwise(&mut self, x: Value, kernel: usize, dilation: usize) -> Value {
        self.grouped_conv(x, x.channels, [kernel, 1, kernel / 2 * dilation], [x.channels, dilation], false)
    }

    pub fn grouped_conv(
        &mut self,
        x: Value,
        outputs: usize,
        [kernel, stride, padding]: [usize; 3],
        [groups, dilation]: [usize; 2],
        transposed: bool,
    ) -> Value {
        let axes = self.grid.len();
        let pair = if transposed { [x.channels, outputs / groups] } else { [outputs, x.channels / groups] };
        let spread = (3.0 / (x.channels / groups * kernel.pow(axes as u32)) as f64).sqrt();
        let conv = Conv {
            weight: self.tensor(&[pair.as_slice(), &vec![kernel; axes]].concat(), 0.0, spread),
            bias: Some(self.tensor(&[outputs], 0.0, 0.3)),
            stride: vec![stride; axes],
            padding: vec![padding; axes],
            periodic: self.periodic.clone(),
            transposed,
            dilation: Some(vec![dilation; axes]),
            groups: Some(groups),
            folded_pads: None,
        };
        self.op(Op::Conv(conv), &[x], outputs)
    }

    pub fn pad(&mut self, x: Value, before: &[isize], after: &[isize], mode: PadMode) -> Value {
        self.op(Op::Pad { before: before.to_vec(), after: after.to_vec(), mode }, &[x], x.channels)
    }

    pub fn resize(&mut self, x: Value, from: &[usize], to: &[usize], mode: ResizeMode) -> Value {
        self.op(Op::Resize { from: from.to_vec(), to: to.to_vec(), mode }, &[x], x.channels)
    }

    pub fn select(&mut self, x: Value, listed: impl Iterator<Item = Option<usize>>) -> Value {
        let listed = Vec::from_iter(listed);
        self.op(Op::Select(listed.clone()), &[x], listed.len())
    }

    pub fn ramp(&mut self, x: Value, closed: bool) -> Value {
        let weight = self.tensor(&[x.channels, self.grid.len()], 0.0, 1.0);
        self.op(Op::Ramp { weight, closed }, &[x], x.channels)
    }

    pub fn rms_norm(&mut self, x: Value, floor: f64) -> Value {
        self.op(Op::RmsNorm { epsilon: 1e-6, floor, groups: None }, &[x], x.channels)
    }

    /// `modes` has one count for each axis.
    pub fn spectral(&mut self, x: Value, outputs: usize, modes: &[usize], bypass: bool) -> Value {
        let spread = (3.0 / x.channels as f64).sqrt();
        let weight = self.tensor(&[&[x.channels, outputs], modes, &[2]].concat(), 0.0, spread);
        // A faint bypass cannot hide a fault in the few modes.
        let bypass = bypass.then(|| self.tensor(&[outputs, x.channels], 0.0, spread / 4.0));
        self.op(Op::Spectral(Spectral { weight, bypass, axis: None, bins: None }), &[x], outputs)
    }

    /// `modes` and `bins` have one entry for each transformed axis.
    pub fn general_spectral(
        &mut self,
        x: Value,
        outputs: usize,
        modes: &[usize],
        axis: Option<usize>,
        bins: Option<Vec<Bins>>,
    ) -> Value {
        let weight =
            self.tensor(&[&[x.channels, outputs], modes, &[2]].concat(), 0.0, (3.0 / x.channels as f64).sqrt());
        self.op(Op::Spectral(Spectral { weight, bypass: None, axis, bins }), &[x], outputs)
    }

    pub fn axis_matrix(&mut self, x: Value, axis: usize, [rows, columns]: [usize; 2]) -> Value {
        let weight = self.tensor(&[rows, columns], 0.0, (3.0 / columns as f64).sqrt());
        self.op(Op::AxisMatrix { axis, weight }, &[x], x.channels)
    }

    /// Its entries are a function of the row times the column, modulo `period`, as a Fourier transform's are.
    pub fn periodic_matrix(&mut self, x: Value, axis: usize, [rows, columns]: [usize; 2], period: usize) -> Value {
        let half = Stream::new(2, 0).around(0.0, (3.0 / columns as f64).sqrt(), period / 2);
        let wave = Vec::from_iter(half.iter().copied().chain(half.iter().map(|value| -value)));
        let entries = (0..rows * columns).map(|index| wave[index / columns * (index % columns) % period]).collect();
        let weight = self.store(&[rows, columns], entries);
        self.op(Op::AxisMatrix { axis, weight }, &[x], x.channels)
    }

    pub fn attention(&mut self, x: Value, heads: usize, width: usize) -> Value {
        let spread = self.conv(x, 3 * heads * width, 1);
        self.op(Op::Attention(Attention::global(heads)), &[spread], heads * width)
    }

    /// A bias of no `kinds` is left out.
    pub fn windowed_attention(&mut self, x: Value, [heads, width, kinds]: [usize; 3], window: &[usize]) -> Value {
        let spread = self.conv(x, 3 * heads * width, 1);
        let tokens = window.iter().product();
        let bias = (kinds > 0).then(|| self.tensor(&[kinds, heads, tokens, tokens], 0.0, 3.0));
        let window = Some(window.iter().copied().map(Some).collect());
        self.op(Op::Attention(Attention { heads, window, bias }), &[spread], heads * width)
    }

    /// The cells of `x` attend to those of `context`.
    pub fn cross_attention(&mut self, x: Value, context: Value, heads: usize, width: usize) -> Value {
        let queries = self.conv(x, heads * width, 1);
        let keys_and_values = self.conv(context, 2 * heads * width, 1);
        self.op(Op::Attention(Attention::global(heads)), &[queries, keys_and_values], heads * width)
    }

    pub fn constant(&mut self, channels: usize, sides: &[usize]) -> Value {
        let values = self.tensor(&[&[channels], sides].concat(), 0.0, 1.5);
        self.op(Op::Constant(values), &[], channels)
    }

    pub fn layer_norm(&mut self, x: Value) -> Value {
        self.op(Op::LayerNorm { epsilon: 1e-5, groups: None }, &[x], x.channels)
    }

    pub fn norm(&mut self, x: Value, groups: usize) -> Value {
        let weight = self.tensor(&[x.channels], 1.0, 0.5);
        let bias = self.tensor(&[x.channels], 0.0, 0.5);
        self.op(Op::GroupNorm { groups, epsilon: 1e-5, weight, bias, unbiased: false }, &[x], x.channels)
    }

    pub fn unary(&mut self, function: Unary, x: Value) -> Value {
        self.op(Op::Unary(function), &[x], x.channels)
    }

    pub fn binary(&mut self, how: Binary, left: Value, right: Value) -> Value {
        self.op(Op::Binary(how), &[left, right], left.channels)
    }

    /// `make` is [`Op::Scale`] or [`Op::Shift`], with constants near `centre`.
    pub fn channelwise(&mut self, make: fn(String) -> Op, x: Value, centre: f64) -> Value {
        let constants = self.tensor(&[x.channels], centre, centre / 4.0);
        self.op(make(constants), &[x], x.channels)
    }

    pub fn concat(&mut self, parts: &[Value]) -> Value {
        self.op(Op::Concat, parts, parts.iter().map(|part| part.channels).sum())
    }

    /// Hands over the nodes so far, and starts another graph.
    pub fn take(&mut self) -> Graph {
        std::mem::take(&mut self.graph)
    }

    pub fn has_residual(&self) -> bool {
        self.equation.is_some_and(Equation::has_residual) || self.residual.is_some()
    }

    /// The typical value of the one parameter that every built model has.
    pub fn parameter(&self) -> f64 {
        match self.equation {
            None | Some(Equation::Burgers { .. }) => 0.03,
            Some(Equation::NavierStokes { .. }) => 30.0,
            // The values that are drawn round this stay well above a gamma of one.
            Some(Equation::Euler {} | Equation::Euler3d {}) => 6.0,
            Some(_) => 1.5,
        }
    }

    pub fn finish(self, name: &str, base: Graph, refinement: Option<Refinement>) -> Result<Model> {
        let signature = self.equation.map(Equation::signature);
        let default = self.parameter();
        let parameter = signature.map_or("nu", |signature| signature.parameter).into();
        let manifest = Manifest {
            local: false,
            suggested: None,
            input_ranges: Vec::new(),
            format: FORMAT,
            name: name.to_owned(),
            description: String::new(),
            grid: self.grid,
            periodic: self.periodic,
            channels: self.channels,
            history: None,
            statics: None,
            field: None,
            arguments: Vec::new(),
            dt: signature.is_none_or(|signature| !signature.steady).then_some(0.05),
            equation: self.equation,
            bounds: self.bounds,
            residual_order: self.residual_order,
            parameters: vec![Parameter { name: parameter, default, min: default / 4.0, max: 4.0 * default }],
            synthetic: false,
            recipe: serde_json::Value::Null,
            features: self.features,
            base,
            residual: self.residual,
            initial_channels: None,
            refinement,
            recurrence: self.recurrence,
        };
        Model::new(manifest, self.weights)
    }
}
