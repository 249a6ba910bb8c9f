//! The kernels of a spectral layer, each of which is a product with a small matrix.
//!
//! Only the kept modes are computed. The axes are transformed from the last to the first, and back from the first to
//! the last. Throughout, a tensor's cells are `[axes in space, part, axes in frequency]`, where the part is real or
//! imaginary, and its channels come last. So a complex product is a real one, over a point and a part together.

use std::f64::consts::TAU;
use std::ops::Range;
use std::sync::Arc;

use super::Tensor;
use crate::domain::{Array, cells};

/// The matrix of a truncated, unscaled Fourier transform along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Basis {
    pub points: usize,
    /// The first of the kept frequencies, and their number.
    pub lowest: isize,
    pub modes: usize,
    /// The points have no imaginary part, and each mode stands for its conjugate too.
    pub real: bool,
    pub inverse: bool,
}

impl Basis {
    /// Rows and columns.
    pub fn shape(self) -> [usize; 2] {
        let (space, frequency) = (if self.real { self.points } else { 2 * self.points }, 2 * self.modes);
        if self.inverse { [space, frequency] } else { [frequency, space] }
    }

    /// A sine is zero at the frequency zero and at Nyquist's, so a real inverse drops their imaginary parts.
    pub fn entry(self, row: usize, column: usize) -> f64 {
        let (space, mode) = if self.inverse { (row, column) } else { (column, row) };
        let (point, part) = if self.real { (space, 0) } else { (space / 2, space % 2) };
        let (frequency, points) = (self.lowest + (mode % self.modes) as isize, self.points as isize);
        let angle = TAU * (frequency * point as isize % points) as f64 / points as f64;
        let twins = if self.real && self.inverse && 2 * frequency % points != 0 { 2.0 } else { 1.0 };
        match (mode / self.modes, part) {
            (0, 1) => angle.sin(),
            (1, 0) => -twins * angle.sin(),
            _ => twins * angle.cos(),
        }
    }
}

/// target[outer, row, inner] = Σ basis[row, column] · source[outer, column, inner], for each channel.
#[derive(Clone)]
pub struct Axis {
    /// The source, and then the bypass's, which has the target's cells.
    pub sources: Vec<Tensor>,
    pub basis: Basis,
    pub inner: usize,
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
}

/// Constants that a backend lays out once for all of a model's programs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum MatrixKey {
    Basis(Basis),
    Pointwise(String),
    Mix(String, Vec<Range<usize>>),
}

impl Axis {
    pub fn outer(&self) -> usize {
        cells(self.sources[0].shape.extent) / (self.basis.shape()[1] * self.inner)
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
        let (mut index, mut stride) = (0, 2);
        for (kept, length) in self.kept.iter().zip(&shape[2..]).rev() {
            index += (kept.start + mode % kept.len()) * stride;
            (mode, stride) = (mode / kept.len(), stride * length);
        }
        [0, 1].map(|part| self.weight.values()[(input * shape[1] + output) * stride + index + part])
    }
}
