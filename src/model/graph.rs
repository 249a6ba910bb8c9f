//! The op graph, as a model file stores it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Nodes in the order they are computed. A node's inputs are earlier nodes, and the last node is the output.
pub type Graph = Vec<Node>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    /// The module that holds the op, for messages.
    pub name: String,
    pub op: Op,
    pub inputs: Vec<usize>,
}

/// Strings name tensors of the model file. A value of one cell broadcasts in `Binary` and `Concat`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Op {
    Input(Source),
    /// A `[channel, *space]` constant, which is the same for every sample and on every grid.
    Constant(String),
    Conv(Conv),
    /// A 1×1 convolution with `[depth, out, in]` weights, chosen by each cell's depth. Depth 0 gives zero.
    #[serde(rename = "depth_conv")]
    PerDepthDecoder {
        weight: String,
        bias: String,
    },
    GroupNorm {
        groups: usize,
        epsilon: f64,
        weight: String,
        bias: String,
        /// The variance of n values is their squared deviations over n - 1.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        unbiased: bool,
    },
    /// A norm over each cell's channels, with no weights. This op and the next two may take the channels in `groups`,
    /// such as the heads of attention.
    LayerNorm {
        epsilon: f64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        groups: Option<usize>,
    },
    /// Divides a cell's channels by √(their mean square + `epsilon`), or by `floor` if that is more.
    RmsNorm {
        epsilon: f64,
        floor: f64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        groups: Option<usize>,
    },
    Softmax {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        groups: Option<usize>,
    },
    Spectral(Spectral),
    /// Multiplies every line of cells along `axis` by `[out, in]` weights, which tie the axis to its length.
    AxisMatrix {
        axis: usize,
        weight: String,
    },
    Attention(Attention),
    /// Sums the cells into tokens, which lie along the last axis. The first input has a weight for each head and token,
    /// and the second has the values of each head.
    ToTokens {
        heads: usize,
    },
    /// Gives each cell a sum of tokens. The first input has weights as for `ToTokens`, and the second has the tokens.
    FromTokens {
        heads: usize,
    },
    /// Blocks that do not overlap. With `ceil`, a ragged last block is kept.
    Pool {
        kind: PoolKind,
        size: Vec<usize>,
        ceil: bool,
    },
    /// Adds cells at both ends of each axis. A negative amount crops.
    Pad {
        before: Vec<isize>,
        after: Vec<isize>,
        mode: PadMode,
    },
    /// Turns every `from` cells of an axis into `to` cells.
    Resize {
        from: Vec<usize>,
        to: Vec<usize>,
        mode: ResizeMode,
    },
    /// Joins its inputs along the channels.
    Concat,
    /// The listed channels of its input. `None` gives zeros.
    Select(Vec<Option<usize>>),
    /// Deals the values of each line of the last axis, cell after cell, into cells of this many channels.
    Reshape(usize),
    Unary(Unary),
    Binary(Binary),
    /// Multiplies each channel by a constant.
    Scale(String),
    /// Adds a constant to each channel.
    Shift(String),
    /// Raises each channel to a constant, exactly. NaN stays.
    AtLeast(String),
    /// Lowers each channel to a constant, likewise.
    AtMost(String),
    /// Adds a `[channel, *space]` constant.
    CellShift(String),
    /// Adds `[channel, axis]` weights times the coordinates. Cell i of n lies at i / n, or if `closed` at i / (n - 1).
    Ramp {
        weight: String,
        closed: bool,
    },
    /// Its input, whose axes must have such lengths. The rule holds even if no node reads this one.
    CheckGrid(Vec<Length>),
    /// Standard normal values on the cells of its input, or without an input on one cell. They follow from the seed,
    /// the sample, the frame and the `stream`.
    Noise {
        channels: usize,
        stream: u16,
    },
    /// Adds the current step's row of a `[step, channel]` table. The last row serves all later steps.
    StepBias(String),
    /// Its input on active patches, and zero on resting ones.
    Mask,
    /// Zeros in the shape of its input. Only the compiler makes this op.
    #[serde(skip)]
    Zeros,
}

impl Op {
    /// The op's name in a model file.
    pub fn name(&self) -> String {
        match serde_json::to_value(self) {
            Ok(serde_json::Value::String(name)) => name,
            Ok(serde_json::Value::Object(tagged)) => tagged.keys().cloned().collect(),
            _ => "zeros".into(),
        }
    }
}

/// What the engine feeds into a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The input field.
    A,
    /// The equation's parameters: one cell, with a channel for each.
    Params,
    /// What the model's `features` graph has made of the input, at any level.
    Features,
    /// The size of a cell, for a residual: one cell, with a channel for each axis.
    Spacing,
    /// The base's prediction or, after the first stage, what the stages before have made of it.
    U0,
    /// The residual of the base's prediction.
    R0,
    /// The encoder's output.
    C,
    /// A recurrent refiner's latent.
    Z,
    /// A denoiser's current field.
    U,
    /// A denoiser's noise, already scaled by the step's sigma.
    Noise,
}

/// PyTorch's convolutions, with its weight layouts. Each list has one entry for each spatial axis.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conv {
    pub weight: String,
    pub bias: Option<String>,
    pub stride: Vec<usize>,
    pub padding: Vec<usize>,
    /// Whether the input wraps round, rather than reading as zero past its edge.
    pub periodic: Vec<bool>,
    pub transposed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dilation: Option<Vec<usize>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub groups: Option<usize>,
    /// The padding of each axis, in place of `padding` and `periodic`. Only the compiler sets it.
    #[serde(skip)]
    pub folded_pads: Option<Vec<FoldedPad>>,
}

/// The cells that a convolution sees past the ends of one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FoldedPad {
    pub before: usize,
    pub after: usize,
    pub mode: PadMode,
}

impl Conv {
    pub fn pads(&self) -> Vec<FoldedPad> {
        let own = |(&cells, &wraps): (&usize, &bool)| FoldedPad {
            before: cells,
            after: cells,
            mode: if wraps { PadMode::Circular } else { PadMode::Zeros },
        };
        self.folded_pads.clone().unwrap_or_else(|| self.padding.iter().zip(&self.periodic).map(own).collect())
    }
}

/// Attention within a sample. The channels of one input are the queries, the keys and the values. Of two inputs, the
/// first has the queries, and the second has the keys and the values on cells of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attention {
    pub heads: usize,
    /// The sides of the windows that tile one input. A cell attends only to its own window. `None` is a whole axis.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<Vec<Option<usize>>>,
    /// A `[kind, head, key, query]` table that is added to the scores of a window. There is one kind, or else one for
    /// each set of axes on which a window can be the last, which is where a shift's mask applies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bias: Option<String>,
}

impl Attention {
    /// Every cell attends to every other.
    pub fn global(heads: usize) -> Self {
        Self { heads, window: None, bias: None }
    }

    /// The sides of a window, if the keys lie on a grid of these `sides`.
    pub fn window_on(&self, sides: &[usize]) -> Vec<usize> {
        let own = |axis: usize| self.window.as_ref().and_then(|window| window[axis]);
        sides.iter().enumerate().map(|(axis, &side)| own(axis).unwrap_or(side)).collect()
    }
}

/// Mixes the channels of each kept Fourier mode by `[in, out, *modes, 2]` weights. On the last transformed axis index
/// j is the frequency j, and on the others j - ⌊modes / 2⌋.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spectral {
    pub weight: String,
    /// The `[out, in]` weights of a 1×1 convolution that is added. It excludes `axis` and `bins`.
    pub bypass: Option<String>,
    /// The one axis that is transformed. Without it, all are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub axis: Option<usize>,
    /// Other frequencies than the usual ones, for each transformed axis.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bins: Option<Vec<Bins>>,
}

/// Mode j of an axis is the frequency `read[j]` of `from` cells, and becomes the frequency `write[j]` of `to` cells.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bins {
    pub from: usize,
    pub to: usize,
    pub read: Vec<usize>,
    pub write: Vec<usize>,
}

impl Spectral {
    /// Which of a model's axes are transformed.
    pub fn transformed(&self, axes: usize) -> Range<usize> {
        self.axis.map_or(0..axes, |axis| axis..axis + 1)
    }
}

/// What lies past the ends of an axis, as in PyTorch's `pad`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PadMode {
    Zeros,
    Circular,
    Reflect,
    Replicate,
}

impl PadMode {
    /// The cell that a position on an axis of `length` cells stands for, unless it reads as zero.
    #[inline]
    pub fn source(self, position: isize, length: usize) -> Option<usize> {
        let last = length as isize - 1;
        let inside = match self {
            _ if (0..=last).contains(&position) => position,
            Self::Zeros => return None,
            Self::Circular => position.rem_euclid(last + 1),
            Self::Reflect => last - (position.rem_euclid((2 * last).max(1)) - last).abs(),
            Self::Replicate => position.clamp(0, last),
        };
        Some(inside as usize)
    }
}

/// These are the modes of PyTorch's `interpolate`. `LinearCorners` is its `align_corners`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ResizeMode {
    Nearest,
    NearestExact,
    Linear,
    LinearCorners,
}

/// The lengths that an axis may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Length {
    Any,
    Even,
    Exactly(usize),
    /// `least` plus any multiple of `step`, up to `most`.
    Range {
        least: usize,
        step: usize,
        most: Option<usize>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolKind {
    Mean,
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unary {
    Gelu,
    GeluTanh,
    /// The value is the slope below zero: 0 is ReLU, and -1 the absolute value.
    LeakyRelu(f32),
    Elu(f32),
    Silu,
    Sigmoid,
    Softplus,
    Sqrt,
    Reciprocal,
    Tanh,
    Sin,
    Exp,
    Log,
}

impl Unary {
    /// One of each function. The kernels number them in this order, and the self-test runs them all.
    pub const ALL: [Self; 13] = [
        Self::Gelu,
        Self::GeluTanh,
        Self::LeakyRelu(-0.3),
        Self::Elu(1.3),
        Self::Silu,
        Self::Sigmoid,
        Self::Softplus,
        Self::Tanh,
        Self::Sin,
        Self::Exp,
        Self::Log,
        Self::Sqrt,
        Self::Reciprocal,
    ];

    /// The function's place in [`Self::ALL`].
    pub fn number(self) -> usize {
        let same = |other: &Self| std::mem::discriminant(other) == std::mem::discriminant(&self);
        Self::ALL.iter().position(same).expect("every function is listed")
    }

    /// Whether it is finite everywhere, and never much larger than its argument.
    pub fn is_activation(self) -> bool {
        !matches!(self, Self::Exp | Self::Log | Self::Sqrt | Self::Reciprocal)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Both of these keep a NaN.
    Min,
    Max,
}

/// Appends a node and returns its index.
pub fn push(graph: &mut Graph, name: &str, op: Op, inputs: &[usize]) -> usize {
    graph.push(Node { name: name.to_owned(), op, inputs: inputs.to_vec() });
    graph.len() - 1
}

/// Which nodes are needed for `outputs`, given that the values of nodes with `known` are at hand.
pub fn needed(graph: &[Node], outputs: impl Iterator<Item = usize>, known: impl Fn(usize) -> bool) -> Vec<bool> {
    let mut needed = vec![false; graph.len()];
    outputs.for_each(|output| needed[output] = true);
    for (index, node) in graph.iter().enumerate().rev() {
        if needed[index] && !known(index) && node.op != Op::Zeros {
            node.inputs.iter().for_each(|&input| needed[input] = true);
        }
    }
    needed
}

/// The nodes of a valid graph on which its output depends.
pub fn pruned(graph: &[Node]) -> Graph {
    let needed = needed(graph, std::iter::once(graph.len() - 1), |_| false);
    let mut kept = Graph::new();
    let mut places = Vec::new();
    for (node, needed) in graph.iter().zip(needed) {
        let inputs = node.inputs.iter().map(|&input| places[input]).collect();
        places.push(kept.len());
        kept.extend(needed.then(|| Node { inputs, ..node.clone() }));
    }
    kept
}

/// Whether the output of a valid graph depends on an input.
pub fn reads(graph: &[Node], source: Source) -> bool {
    let needed = needed(graph, std::iter::once(graph.len() - 1), |_| false);
    graph.iter().zip(needed).any(|(node, needed)| needed && node.op == Op::Input(source))
}
