//! Keeps 16-bit arithmetic within its range, whatever the unit of the field.
//!
//! f16 overflows at 65,504 and loses digits under 6e-5. A network's hidden values are safe there, but a field in the
//! user's units is not, and nor is an exponential. The kind of each op says which values are of which sort. Those that
//! may leave the range are stored in f32, and are rounded only for a matrix product. Weights that hold a unit give it
//! up as powers of two, which the kernels apply in f32 before and after the product.

use std::sync::Arc;

use crate::compile::program::Conv;
use crate::domain::{Array, cells};
use crate::model::Weights;
use crate::model::graph::{Binary, Node, Op, Source};
use crate::model::shape::ConvGeometry;

/// A factor or a weight is ordinary up to this, and down to its reciprocal.
const ORDINARY: f32 = 1024.0;

/// How large a value may be.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Size {
    /// Some channels are far under one. They do not matter once an ordinary value is added.
    Tiny,
    Ordinary,
    Any,
}

/// The powers of two that a convolution's weights give up. There are none for weights that are ordinary.
#[derive(Clone, Default)]
pub struct Factors {
    pub inputs: Option<Vec<f32>>,
    pub outputs: Option<Vec<f32>>,
}

/// For each node of a graph, what it needs in order to stay in range.
pub struct Ranges {
    /// The node is stored in f32, since it may leave the range and some reader can take it so.
    pub keeps_f32: Vec<bool>,
    pub factors: Vec<Factors>,
}

impl Ranges {
    /// Nothing is needed where activations have 32 bits or more.
    pub fn of(graph: &[Node], weights: &Weights, activation_bytes: usize) -> Self {
        let mut ranges = Self { keeps_f32: vec![false; graph.len()], factors: vec![Factors::default(); graph.len()] };
        if activation_bytes >= size_of::<f32>() {
            return ranges;
        }
        let is_hidden = feeds_a_product(graph, weights);
        let mut sizes: Vec<Size> = Vec::with_capacity(graph.len());
        for (index, Node { op, inputs, .. }) in graph.iter().enumerate() {
            let operands = Vec::from_iter(inputs.iter().map(|&input| sizes[input]));
            let size = match op {
                Op::Conv(conv) if is_product(op, weights) => {
                    // A last layer's weights may hold the unit of its outputs, which says nothing of its inputs.
                    let reads_units = operands[0] != Size::Ordinary && is_hidden[index];
                    let factors = Factors::of(&weights[&conv.weight], ConvGeometry::of(conv, weights), reads_units);
                    let size = factors.outputs.as_deref().map_or(Size::Ordinary, size_of_constants);
                    ranges.factors[index] = factors;
                    conv.bias.as_ref().map_or(size, |bias| shifted(size, weights[bias].values()))
                }
                _ => size_of_op(op, &operands, weights),
            };
            sizes.push(size);
            for &input in inputs {
                ranges.keeps_f32[input] |= sizes[input] != Size::Ordinary && !is_product(op, weights);
            }
        }
        ranges
    }
}

/// Whether an op multiplies on the tensor cores, and so must read 16 bits.
fn is_product(op: &Op, weights: &Weights) -> bool {
    match op {
        Op::Conv(conv) => !ConvGeometry::of(conv, weights).is_depthwise(),
        op => matches!(op, Op::Spectral(_) | Op::AxisMatrix { .. } | Op::Attention(_) | Op::PerDepthDecoder { .. }),
    }
}

/// For each node, whether a later product depends on it.
fn feeds_a_product(graph: &[Node], weights: &Weights) -> Vec<bool> {
    let mut feeds = vec![false; graph.len()];
    for (index, node) in graph.iter().enumerate().rev() {
        if feeds[index] || is_product(&node.op, weights) {
            node.inputs.iter().for_each(|&input| feeds[input] = true);
        }
    }
    feeds
}

fn size_of_op(op: &Op, operands: &[Size], weights: &Weights) -> Size {
    let product = |sizes: &[Size]| match sizes.contains(&Size::Any) {
        true => Size::Any,
        false => sizes.iter().copied().fold(Size::Ordinary, Size::min),
    };
    let times = |name: &String| product(&[operands[0], size_of_constants(weights[name].values())]);
    match op {
        Op::Input(Source::Features | Source::C | Source::Z) | Op::Zeros | Op::Noise { .. } => Size::Ordinary,
        Op::Input(_) => Size::Any,
        Op::Unary(function) if !function.is_activation() => Size::Any,
        Op::Constant(name) => shifted(Size::Tiny, weights[name].values()),
        Op::Scale(name) => times(name),
        Op::Shift(name) | Op::CellShift(name) | Op::StepBias(name) => shifted(operands[0], weights[name].values()),
        Op::AtLeast(name) | Op::AtMost(name) if size_of_constants(weights[name].values()) != Size::Ordinary => {
            Size::Any
        }
        Op::Binary(Binary::Add | Binary::Sub) => operands[0].max(operands[1]),
        Op::GroupNorm { .. } | Op::LayerNorm { .. } | Op::RmsNorm { .. } | Op::Softmax { .. } => Size::Ordinary,
        // A sum over the cells grows with the grid.
        Op::ToTokens { .. } => Size::Any,
        _ if is_product(op, weights) => Size::Ordinary,
        _ => product(operands),
    }
}

fn size_of_constants(constants: &[f32]) -> Size {
    if constants.iter().any(|constant| constant.abs() > ORDINARY) {
        Size::Any
    } else if constants.iter().any(|&constant| is_extreme(constant)) {
        Size::Tiny
    } else {
        Size::Ordinary
    }
}

/// The size of a value once these constants are added.
fn shifted(size: Size, constants: &[f32]) -> Size {
    let lifts_all = constants.iter().all(|constant| constant.abs() * ORDINARY >= 1.0);
    match size_of_constants(constants) {
        Size::Any => Size::Any,
        _ if lifts_all => size.max(Size::Ordinary),
        _ => size,
    }
}

fn is_extreme(value: f32) -> bool {
    value.is_normal() && !(ORDINARY.recip()..=ORDINARY).contains(&value.abs())
}

impl Factors {
    /// A layer that `reads_units` is taken to give ordinary values, so small weights mean a large input.
    fn of(weight: &Array, geometry: ConvGeometry, reads_units: bool) -> Self {
        let mut factors = Self::default();
        let powers = |factors: &Self, channels: usize, side: usize| {
            let mut largest = vec![0.0_f32; channels];
            for (pair, value) in factors.divide(weight, geometry) {
                largest[pair[side]] = largest[pair[side]].max(value.abs());
            }
            let power = |&size: &f32| if is_extreme(size) { size.log2().round().exp2() } else { 1.0 };
            largest.iter().any(|&size| is_extreme(size)).then(|| largest.iter().map(power).collect())
        };
        if reads_units {
            factors.inputs = powers(&factors, geometry.inputs, 0);
        }
        factors.outputs = powers(&factors, geometry.outputs, 1);
        factors
    }

    /// Each weight over its factors, with the numbers of its input and its output.
    fn divide(&self, weight: &Array, geometry: ConvGeometry) -> impl Iterator<Item = ([usize; 2], f32)> {
        let reads = geometry.inputs / geometry.groups;
        let writes = geometry.outputs / geometry.groups;
        let factor = |factors: &Option<Vec<f32>>, channel: usize| factors.as_ref().map_or(1.0, |all| all[channel]);
        weight.values().iter().enumerate().map(move |(index, value)| {
            let filter = index / cells(geometry.kernel);
            let [input, output] = match geometry.transposed {
                true => [filter / writes, filter / writes / reads * writes + filter % writes],
                false => [filter / reads / writes * reads + filter % reads, filter / reads],
            };
            ([input, output], value / factor(&self.inputs, input) / factor(&self.outputs, output))
        })
    }

    /// Takes the factors out of a layer's weights, and puts those of its inputs into any planar input.
    pub fn take_from(&self, layer: &mut Conv) {
        if self.inputs.is_none() && self.outputs.is_none() {
            return;
        }
        let values = self.divide(&layer.weight, layer.geometry).map(|(_, value)| value).collect();
        layer.weight = Arc::new(Array::new(layer.weight.shape(), values).expect("the shape is the same"));
        layer.weight_name += if self.inputs.is_some() { " over its inputs' units" } else { " over its outputs' units" };
        if let (Some(planar), Some(factors)) = (&mut layer.planar, &self.inputs) {
            planar.channels.iter_mut().zip(factors).for_each(|(channel, factor)| channel.scale *= factor);
        }
    }
}
