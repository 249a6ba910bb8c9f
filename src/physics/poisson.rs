//! The periodic Poisson solve, -Δψ = ω, as four products with small matrices.
//!
//! The Hartley transform is real and its own inverse. Along each axis in turn it makes the Laplacian diagonal, since
//! that is even in each wavenumber. The grid may have any size. The mean of ω is ignored, and that of ψ is zero.

use std::f64::consts::TAU;

use crate::domain::{Array, Extent};
use crate::error::Result;

/// `[point, mode]`, without the factor that makes two of them the identity.
pub fn hartley(length: usize) -> Result<Array<f64>> {
    let mut matrix = Array::zeros(vec![length, length])?;
    for (index, value) in matrix.values_mut().iter_mut().enumerate() {
        let (sine, cosine) = (TAU * (index / length * (index % length) % length) as f64 / length as f64).sin_cos();
        *value = sine + cosine;
    }
    Ok(matrix)
}

/// The factor from each mode of ω to that of ψ, on a square of side `length`. It includes the transforms' own.
pub fn inverse_laplacian([rows, columns]: Extent, length: f64) -> Vec<f64> {
    let squared = |mode: usize, count: usize| (TAU / length * mode.min(count - mode) as f64).powi(2);
    let factor = |mode: usize| 1.0 / (squared(mode / columns, rows) + squared(mode % columns, columns));
    (0..rows * columns).map(|mode| if mode == 0 { 0.0 } else { factor(mode) / (rows * columns) as f64 }).collect()
}
