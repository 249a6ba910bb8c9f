//! Shapes, and their inference through a graph. Inference also checks each node against its weights.

use std::ops::Range;

use super::Weights;
use super::graph::{Conv, Node, Op, Source};
use crate::error::{Error, Result, ensure, fail};

/// Rows and columns. A 1D field is one row, and the rows of a 3D field are its first two axes together.
pub type Extent = [usize; 2];

pub const ONE_CELL: Extent = [1, 1];
pub const MOST_CHANNELS: usize = 1 << 14;
pub const MOST_CELLS: usize = 1 << 26;
pub const MOST_CONCAT_INPUTS: usize = 8;
/// Taps in one convolution's kernel, and the greatest stride or padding.
pub const MOST_TAPS: usize = 81;
/// The channels of an attention head are a multiple of eight, up to this.
pub const MOST_HEAD_CHANNELS: usize = 64;
/// The cells of an axis times its kept modes, which is the size of a transform's matrix.
const MOST_FACTORS: usize = 1 << 24;

/// Lifts one value for each spatial axis to rows and columns. A 1D model's missing axis gets `missing`.
/// In 3D this serves only convolutions, whose values are the same on each axis.
pub fn lift<T: Copy>(axes: &[T], missing: T) -> [T; 2] {
    match *axes {
        [.., rows, columns] => [rows, columns],
        [columns] => [missing, columns],
        [] => unreachable!("a validated model has a spatial axis"),
    }
}

pub fn extent_of(grid: &[usize]) -> Extent {
    let (rows, columns) = grid.split_at(grid.len() - 1);
    [rows.iter().product(), columns[0]]
}

/// The frequencies of a spectral layer's `modes` that each of these axes can hold.
pub fn frequencies(modes: &[usize], sides: &[usize]) -> Vec<Range<isize>> {
    let on_axis = |(axis, (&modes, &side)): (usize, (&usize, &usize))| match axis + 1 == sides.len() {
        true => 0..modes.min(side / 2 + 1) as isize,
        false => -((modes / 2).min(side / 2) as isize)..modes.div_ceil(2).min(side.div_ceil(2)) as isize,
    };
    modes.iter().zip(sides).enumerate().map(on_axis).collect()
}

pub fn cells(extent: Extent) -> usize {
    extent[0] * extent[1]
}

/// One sample of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub channels: usize,
    pub extent: Extent,
}

impl Shape {
    pub fn elements(self) -> usize {
        self.channels * cells(self.extent)
    }

    /// The spatial axes, in a prediction on `grid`. No op changes a 3D grid.
    pub fn sides(self, grid: &[usize]) -> Vec<usize> {
        match grid.len() {
            3 if self.extent == ONE_CELL => vec![1; 3],
            3 => grid.to_vec(),
            axes => self.extent[2 - axes..].to_vec(),
        }
    }
}

/// A convolution's sizes, on two axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvGeometry {
    pub inputs: usize,
    pub outputs: usize,
    pub kernel: Extent,
    pub stride: Extent,
    pub padding: Extent,
    pub periodic: [bool; 2],
    pub transposed: bool,
}

impl ConvGeometry {
    /// For a convolution that has passed shape inference.
    pub fn of(conv: &Conv, weights: &Weights) -> Self {
        let shape = weights[&conv.weight].shape();
        let (outputs, inputs) = if conv.transposed { (shape[1], shape[0]) } else { (shape[0], shape[1]) };
        Self {
            inputs,
            outputs,
            kernel: lift(&shape[2..], 1),
            stride: lift(&conv.stride, 1),
            padding: lift(&conv.padding, 0),
            periodic: lift(&conv.periodic, false),
            transposed: conv.transposed,
        }
    }

    fn output_extent(&self, input: Extent) -> Option<Extent> {
        let along = |axis: usize| {
            let (kernel, stride, padding) = (self.kernel[axis], self.stride[axis], self.padding[axis]);
            if self.transposed {
                ((input[axis] - 1) * stride + kernel).checked_sub(2 * padding).filter(|&length| length > 0)
            } else {
                Some((input[axis] + 2 * padding).checked_sub(kernel)? / stride + 1)
            }
        };
        Some([along(0)?, along(1)?])
    }
}

/// How far an op reads round each cell, unless it reads the whole field or changes the grid.
pub fn radius(op: &Op, weights: &Weights) -> Option<Extent> {
    match op {
        Op::Conv(conv) => {
            let ConvGeometry { kernel, stride, padding, transposed, .. } = ConvGeometry::of(conv, weights);
            (kernel == padding.map(|cells| 2 * cells + 1) && stride == [1, 1] && !transposed).then_some(padding)
        }
        Op::GroupNorm { .. } | Op::Pool { .. } | Op::Spectral { .. } | Op::Attention { .. } => None,
        _ => Some([0, 0]),
    }
}

/// The shape of each node of `graph`, in a prediction on `grid`.
pub fn infer(graph: &[Node], weights: &Weights, grid: &[usize], inputs: &[(Source, Shape)]) -> Result<Vec<Shape>> {
    ensure!(!graph.is_empty(), Model, "a graph has no nodes");
    let checker = Checker { weights, grid, inputs };
    let mut shapes: Vec<Shape> = Vec::with_capacity(graph.len());
    for node in graph {
        let operands: Option<Vec<Shape>> = node.inputs.iter().map(|&input| shapes.get(input).copied()).collect();
        let operands = operands.ok_or_else(|| Error::Model("it reads a node that does not come before it".into()));
        let shape = operands.and_then(|operands| checker.node(&node.op, &operands));
        shapes.push(shape.map_err(|error| error.within(&node.name))?);
    }
    Ok(shapes)
}

struct Checker<'a> {
    weights: &'a Weights,
    grid: &'a [usize],
    inputs: &'a [(Source, Shape)],
}

impl Checker<'_> {
    fn node(&self, op: &Op, operands: &[Shape]) -> Result<Shape> {
        let shape = match (op, operands) {
            (Op::Input(source), []) => match self.inputs.iter().find(|(offered, _)| offered == source) {
                Some(&(_, shape)) => shape,
                None => fail!(Model, "this graph has no input `{}`", format!("{source:?}").to_lowercase()),
            },
            (Op::Conv(conv), &[input]) => self.conv(conv, input)?,
            (Op::DepthConv { weight, bias }, &[input]) => {
                let shape = self.tensor(weight, &[None, None, Some(input.channels)])?;
                self.tensor(bias, &[Some(shape[0]), Some(shape[1])])?;
                Shape { channels: shape[1], ..input }
            }
            (Op::GroupNorm { groups, epsilon, weight, bias }, &[input]) => {
                let channels = input.channels;
                ensure!(channels.is_multiple_of(*groups), Model, "{groups} groups do not divide {channels} channels");
                ensure!(*epsilon > 0.0, Model, "epsilon is {epsilon}; it must be positive");
                self.tensor(weight, &[Some(channels)])?;
                self.tensor(bias, &[Some(channels)])?;
                input
            }
            (Op::LayerNorm { epsilon }, &[input]) => {
                ensure!(*epsilon > 0.0, Model, "epsilon is {epsilon}; it must be positive");
                input
            }
            (Op::Spectral { weight, bypass }, &[input]) => self.spectral(weight, bypass.as_deref(), input)?,
            (Op::Attention { heads }, &[input]) => {
                let fits = |each: usize| heads.checked_mul(3 * each) == Some(input.channels);
                ensure!(
                    (8..=MOST_HEAD_CHANNELS).step_by(8).any(fits),
                    Model,
                    "{} channels are not the queries, keys and values of {heads} heads; \
                     a head's width must be a multiple of 8, up to {MOST_HEAD_CHANNELS}",
                    input.channels
                );
                Shape { channels: input.channels / 3, ..input }
            }
            (Op::CellShift(name), &[input]) => {
                let expected = Vec::from_iter([input.channels].into_iter().chain(input.sides(self.grid)).map(Some));
                self.tensor(name, &expected).map(|_| input)?
            }
            (Op::Pool { size, ceil, .. }, &[input]) => {
                ensure!(self.grid.len() < 3, Model, "a 3D model cannot pool");
                self.per_axis("size", size, 1, MOST_CELLS)?;
                let (size, round) = (lift(size, 1), if *ceil { usize::div_ceil } else { usize::div_euclid });
                Shape { extent: [0, 1].map(|axis| round(input.extent[axis], size[axis])), ..input }
            }
            (Op::Concat, _) if (1..=MOST_CONCAT_INPUTS).contains(&operands.len()) => {
                Shape { channels: operands.iter().map(|shape| shape.channels).sum(), extent: self.joint(operands)? }
            }
            (Op::Binary(_), &[left, right]) => {
                let (one, other) = (left.channels, right.channels);
                ensure!(one == other, Model, "its operands have {one} and {other} channels");
                Shape { extent: self.joint(operands)?, ..left }
            }
            (Op::Scale(name) | Op::Shift(name), &[input]) => {
                self.tensor(name, &[Some(input.channels)]).map(|_| input)?
            }
            (Op::StepBias(name), &[input]) => self.tensor(name, &[None, Some(input.channels)]).map(|_| input)?,
            (Op::Unary(_) | Op::Mask | Op::Zeros, &[input]) => input,
            _ => fail!(Model, "this op does not take {} inputs", operands.len()),
        };
        ensure!(!shape.extent.contains(&0), Model, "its input is too small");
        ensure!(
            shape.channels <= MOST_CHANNELS && cells(shape.extent) <= MOST_CELLS,
            Model,
            "its output has {} channels and {} cells; the limits are {MOST_CHANNELS} and {MOST_CELLS}",
            shape.channels,
            cells(shape.extent)
        );
        Ok(shape)
    }

    fn conv(&self, conv: &Conv, input: Shape) -> Result<Shape> {
        let mut expected = vec![None; 2 + self.grid.len()];
        expected[usize::from(!conv.transposed)] = Some(input.channels);
        let kernel = &self.tensor(&conv.weight, &expected)?[2..];
        let pointwise = kernel.iter().chain(&conv.stride).all(|&n| n == 1) && conv.padding.iter().all(|&n| n == 0);
        ensure!(self.grid.len() < 3 || pointwise, Model, "a 3D model's convolutions must be 1×1×1");
        self.per_axis("stride", &conv.stride, 1, MOST_TAPS)?;
        self.per_axis("padding", &conv.padding, 0, MOST_TAPS)?;
        ensure!(conv.periodic.len() == self.grid.len(), Model, "`periodic` needs one entry for each axis");
        let geometry = ConvGeometry::of(conv, self.weights);
        ensure!(cells(geometry.kernel) <= MOST_TAPS, Model, "its kernel has more than {MOST_TAPS} taps");
        if let Some(bias) = &conv.bias {
            self.tensor(bias, &[Some(geometry.outputs)])?;
        }
        Ok(Shape { channels: geometry.outputs, extent: geometry.output_extent(input.extent).unwrap_or([0, 0]) })
    }

    fn spectral(&self, weight: &str, bypass: Option<&str>, input: Shape) -> Result<Shape> {
        let expected = [&[Some(input.channels), None], &vec![None; self.grid.len()][..], &[Some(2)]].concat();
        let (shape, sides) = (self.tensor(weight, &expected)?, input.sides(self.grid));
        bypass.map(|bypass| self.tensor(bypass, &[Some(shape[1]), Some(input.channels)])).transpose()?;
        for (kept, side) in frequencies(&shape[2..], &sides).iter().map(Range::len).zip(sides.iter()) {
            ensure!(kept * side <= MOST_FACTORS, Model, "{kept} modes times {side} cells is over {MOST_FACTORS}");
        }
        Ok(Shape { channels: shape[1], ..input })
    }

    /// The shape of a tensor, which must match `expected` wherever that names a length.
    fn tensor(&self, name: &str, expected: &[Option<usize>]) -> Result<&[usize]> {
        let Some(tensor) = self.weights.get(name) else { fail!(Model, "the file has no tensor `{name}`") };
        let shape = tensor.shape();
        let fits = |(&length, wanted): (&usize, &Option<usize>)| length > 0 && wanted.is_none_or(|w| w == length);
        if shape.len() != expected.len() || !shape.iter().zip(expected).all(fits) {
            let wanted: Vec<_> = expected.iter().map(|length| length.map_or("any".into(), |l| l.to_string())).collect();
            fail!(Model, "the tensor `{name}` has the shape {shape:?}, not [{}]", wanted.join(", "));
        }
        Ok(shape)
    }

    fn per_axis(&self, what: &str, values: &[usize], least: usize, most: usize) -> Result<()> {
        let valid = values.len() == self.grid.len() && values.iter().all(|value| (least..=most).contains(value));
        ensure!(valid, Model, "`{what}` is {values:?}; it needs one value from {least} to {most} for each axis");
        Ok(())
    }

    /// The extent that operands share, apart from those of one cell.
    fn joint(&self, operands: &[Shape]) -> Result<Extent> {
        let mut extents = operands.iter().map(|shape| shape.extent).filter(|&extent| extent != ONE_CELL);
        let first = extents.next().unwrap_or(ONE_CELL);
        let axes = 2 - self.grid.len().min(2)..;
        match extents.find(|&extent| extent != first) {
            Some(other) => fail!(Model, "it joins grids of {:?} and {:?} cells", &first[axes.clone()], &other[axes]),
            None => Ok(first),
        }
    }
}
