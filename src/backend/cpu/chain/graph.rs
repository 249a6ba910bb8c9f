//! A chain as nodes that each make some rows of a value from the rows of others.

use super::copies::{Export, Import, Split};
use super::layer::{Layer, window_of};
use super::piece::Op;
use super::rows::{Row, Value};
use crate::backend::cpu::simd::Isa;
use crate::compile::program::{Conv, EpilogueOp, FusedKernel, MainOp, Tensor};
use crate::domain::{ONE_CELL, Shape};
use crate::error::Result;

pub enum Node {
    Import(Import),
    Split(Split),
    Layer(Box<Layer>),
    Export(Export),
}

impl Node {
    pub fn layer(&self) -> Option<&Layer> {
        if let Self::Layer(layer) = self { Some(layer) } else { None }
    }

    /// The rows that one step reads and writes, in the order in which it takes their places.
    pub fn rows(&self, step: usize) -> Vec<Option<Row>> {
        let own = |value: Value| Some(Row { value, index: step });
        match self {
            Self::Import(import) => vec![own(import.target)],
            Self::Split(split) => vec![own(split.source), own(split.target)],
            Self::Layer(layer) => layer.rows(step),
            Self::Export(export) => vec![own(export.source)],
        }
    }
}

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// The node that makes each value.
    pub makers: Vec<usize>,
    /// These count the floats of a row, and those that any layer works in.
    pub longest_row: usize,
    pub work_floats: usize,
    /// The value that each tensor was last given.
    stored: Vec<(Tensor, Value)>,
}

impl Graph {
    pub fn new(layers: &[FusedKernel], writes: &[Tensor], isa: Isa) -> Result<Self> {
        let convs = Vec::from_iter(layers.iter().map(|fused| match &fused.main_op {
            MainOp::Conv(conv) => conv,
            _ => unreachable!("a chain's layers are convolutions"),
        }));
        let mut graph = Self::default();
        for (index, (fused, conv)) in layers.iter().zip(&convs).enumerate() {
            let later_reach = convs[index + 1..].iter().filter(|later| later.geometry.kernel != ONE_CELL).count();
            graph.add_layer(fused, conv, later_reach, isa)?;
        }
        for &target in writes {
            let source = graph.value_of(target).expect("a chain writes what its layers store");
            graph.nodes.push(Node::Export(Export { source, target }));
        }
        Ok(graph)
    }

    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.nodes.iter().filter_map(Node::layer)
    }

    fn add_layer(&mut self, fused: &FusedKernel, conv: &Conv, later_reach: usize, isa: Isa) -> Result<()> {
        let window = window_of(fused, conv, later_reach);
        let shape = Shape { channels: conv.geometry.inputs, extent: conv.source.shape.extent };
        let mut source = match (conv.whole_source(), &conv.planar) {
            (None, Some(input)) => self.import(shape, |target| Import::scaled(&input.channels, target)),
            _ => self.read(conv.source, shape),
        };
        if window.is_strided() {
            let target = self.next_value(Split::shape(source, &window));
            self.nodes.push(Node::Split(Split::new(source, target, &window)));
            source = target;
        }

        let channels = fused.shape.channels;
        let (biases, ops) = fused.leading_biases();
        let biases = biases.map_or(vec![0.0; channels], |biases| biases[..channels].to_vec());
        let mut epilogue = Vec::new();
        let first_value = self.makers.len();
        for op in ops {
            epilogue.push(match op {
                EpilogueOp::Unary(function) => Op::Unary(*function),
                EpilogueOp::Channels(how, constants) => Op::Channels(*how, constants.clone()),
                EpilogueOp::Tensor(how, tensor) => Op::Rows(*how, self.read(*tensor, fused.shape)),
                EpilogueOp::Store(tensor) => {
                    let value = self.next_value(fused.shape);
                    self.stored.push((*tensor, value));
                    Op::Store(value)
                }
                EpilogueOp::Cells(_) | EpilogueOp::Mask(..) => unreachable!("no chain has these"),
            });
        }
        // The imports of the epilogue's operands have come between.
        for (_, value) in self.stored.iter().filter(|(_, value)| value.number >= first_value) {
            self.makers[value.number] = self.nodes.len();
        }
        let layer = Layer::new(conv, biases, source, window, epilogue, isa)?;
        self.work_floats = self.work_floats.max(layer.work_floats);
        self.nodes.push(Node::Layer(Box::new(layer)));
        Ok(())
    }

    /// A value that the next node makes.
    fn next_value(&mut self, shape: Shape) -> Value {
        let value = Value::new(self.makers.len(), shape);
        self.makers.push(self.nodes.len());
        self.longest_row = self.longest_row.max(value.row_floats());
        value
    }

    fn value_of(&self, tensor: Tensor) -> Option<Value> {
        self.stored.iter().rfind(|(stored, _)| *stored == tensor).map(|&(_, value)| value)
    }

    /// Each reader of a tensor in memory imports it again, so that its rows need not wait for the last of them.
    fn read(&mut self, tensor: Tensor, shape: Shape) -> Value {
        self.value_of(tensor).unwrap_or_else(|| self.import(shape, |target| Import::of(tensor, target)))
    }

    fn import(&mut self, shape: Shape, into: impl FnOnce(Value) -> Import) -> Value {
        let target = self.next_value(shape);
        self.nodes.push(Node::Import(into(target)));
        target
    }
}
