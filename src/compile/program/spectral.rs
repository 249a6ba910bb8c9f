//! The kernels of a spectral layer, each of which is a product with a small matrix.
//!
//! Only the kept modes are computed. The axes are transformed from the last to the first, and back from the first to
//! the last. Throughout, a tensor's cells are `[axes in space, part, axes in frequency]`, where the part is real or
//! imaginary, and its channels come last. So a complex product is a real one, over a point and a part together.
//!
//! A layer that transforms one axis has the cells `[part, mode, line]` instead, with a line for each place on the
//! other axes. So the rows that one mode's weights multiply lie together.

use std::f64::consts::TAU;
use std::ops::Range;
use std::sync::Arc;

use super::Tensor;
use crate::domain::{Array, cells};

/// The matrix of a truncated, unscaled Fourier transform along one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Basis {
    pub points: usize,
    pub frequencies: Vec<isize>,
    /// The points have no imaginary part, and each mode stands for its conjugate too.
    pub real: bool,
    pub inverse: bool,
}

impl Basis {
    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        let space = if self.real { self.points } else { 2 * self.points };
        let frequency = 2 * self.frequencies.len();
        if self.inverse { [space, frequency] } else { [frequency, space] }
    }

    /// A sine is zero at the frequency zero and at Nyquist's, so a real inverse drops their imaginary parts.
    pub fn entry(&self, row: usize, column: usize) -> f64 {
        let (space, mode) = if self.inverse { (row, column) } else { (column, row) };
        let (point, part) = if self.real { (space, 0) } else { (space / 2, space % 2) };
        let frequency = self.frequencies[mode % self.frequencies.len()];
        let points = self.points as isize;
        let angle = TAU * (frequency * point as isize % points) as f64 / points as f64;
        let twins = if self.real && self.inverse && 2 * frequency % points != 0 { 2.0 } else { 1.0 };
        match (mode / self.frequencies.len(), part) {
            (0, 1) => angle.sin(),
            (1, 0) => -twins * angle.sin(),
            _ => twins * angle.cos(),
        }
    }
}

/// What an axis is multiplied by.
#[derive(Clone)]
pub enum Matrix {
    Fourier(Basis),
    /// The name and the values of a tensor of the model.
    Stored(String, Arc<Array>),
}

impl Matrix {
    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::Fourier(basis) => basis.shape(),
            Self::Stored(_, values) => [values.shape()[0], values.shape()[1]],
        }
    }

    pub fn entry(&self, row: usize, column: usize) -> f64 {
        match self {
            Self::Fourier(basis) => basis.entry(row, column),
            Self::Stored(_, values) => f64::from(values.values()[row * values.shape()[1] + column]),
        }
    }

    pub fn key(&self) -> MatrixKey {
        match self {
            Self::Fourier(basis) => MatrixKey::Basis(basis.clone()),
            Self::Stored(name, _) => MatrixKey::Stored(name.clone()),
        }
    }
}

/// The order of a tensor's cells round the axis that a matrix works on.
#[derive(Clone, Copy)]
pub enum CellOrder {
    /// `[outer, axis, inner]`.
    InPlace,
    /// `[axis, outer, inner]`.
    AxisFirst,
}

/// target[outer, row, inner] = Σ matrix[row, column] · source[outer, column, inner], for each channel.
#[derive(Clone)]
pub struct Axis {
    /// The source, and then the bypass's, which has the target's cells.
    pub sources: Vec<Tensor>,
    pub matrix: Matrix,
    pub inner: usize,
    pub source_order: CellOrder,
    pub target_order: CellOrder,
    /// The name and the `[out, in]` weights.
    pub bypass: Option<(String, Arc<Array>)>,
}

/// Multiplies each mode's channels by its own complex matrix.
#[derive(Clone)]
pub struct Mix {
    pub source: Tensor,
    pub weight_name: String,
    /// `[in, out, *modes, part]`.
    pub weight: Arc<Array>,
    /// The modes of the weights that the source has, on each axis.
    pub kept: Vec<Range<usize>>,
    /// The cells of a sample that have the same mode and part.
    pub lines: usize,
}

/// Constants that a backend lays out once for all of a model's programs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum MatrixKey {
    Basis(Basis),
    Stored(String),
    Pointwise(String),
    Mix(String, Vec<Range<usize>>),
}

impl Axis {
    pub fn in_place(source: Tensor, matrix: Matrix, inner: usize) -> Self {
        let order = CellOrder::InPlace;
        Self { sources: vec![source], matrix, inner, source_order: order, target_order: order, bypass: None }
    }

    pub fn outer(&self) -> usize {
        cells(self.sources[0].shape.extent) / (self.matrix.shape()[1] * self.inner)
    }

    /// The cells that the source moves by with the outer index, and with the column.
    pub fn source_strides(&self) -> [usize; 2] {
        self.strides(self.source_order, self.matrix.shape()[1])
    }

    /// The cells that the target moves by with the outer index, and with the row.
    pub fn target_strides(&self) -> [usize; 2] {
        self.strides(self.target_order, self.matrix.shape()[0])
    }

    fn strides(&self, order: CellOrder, length: usize) -> [usize; 2] {
        match order {
            CellOrder::InPlace => [length * self.inner, self.inner],
            CellOrder::AxisFirst => [self.inner, self.outer() * self.inner],
        }
    }
}

impl Mix {
    pub fn modes(&self) -> usize {
        self.kept.iter().map(Range::len).product()
    }

    pub fn key(&self) -> MatrixKey {
        MatrixKey::Mix(self.weight_name.clone(), self.kept.clone())
    }

    /// The real and the imaginary part of one weight, or zeros for a channel that is only padding.
    pub fn factor(&self, mut mode: usize, input: usize, output: usize) -> [f32; 2] {
        let shape = self.weight.shape();
        if input >= shape[0] || output >= shape[1] {
            return [0.0; 2];
        }
        let mut index = 0;
        let mut stride = 2;
        for (kept, length) in self.kept.iter().zip(&shape[2..]).rev() {
            index += (kept.start + mode % kept.len()) * stride;
            (mode, stride) = (mode / kept.len(), stride * length);
        }
        [0, 1].map(|part| self.weight.values()[(input * shape[1] + output) * stride + index + part])
    }
}
