//! The periodic Poisson solve, -Δψ = ω, as four Hartley transforms.
//!
//! The Hartley transform is real and its own inverse. Along each axis in turn it makes the Laplacian diagonal, since
//! that is even in each wavenumber. The grid may have any size. The mean of ω is ignored, and that of ψ is zero.

use std::f64::consts::TAU;

use crate::domain::Extent;

/// Up to this many points, a product with the transform's matrix is faster on a CPU than an FFT.
pub const MAX_DIRECT_POINTS: usize = 256;

/// The transform's matrix, row by row, without the factor that makes two of them the identity. It is symmetric.
pub fn hartley(points: usize) -> impl Iterator<Item = f64> {
    let turn = Vec::from_iter((0..points).map(|phase| {
        let (sine, cosine) = (TAU * phase as f64 / points as f64).sin_cos();
        sine + cosine
    }));
    (0..points * points).map(move |index| turn[index / points * (index % points) % points])
}

/// The factor from each mode of ω to that of ψ. It includes the transforms' own.
#[derive(Clone, Copy)]
pub struct InverseLaplacian {
    pub extent: Extent,
    /// The length of the domain across its rows, and along them.
    pub lengths: [f64; 2],
}

impl InverseLaplacian {
    #[inline]
    pub fn factor(&self, row: usize, column: usize) -> f64 {
        let [_, rows, columns] = self.extent;
        let squared =
            |mode: usize, count: usize, axis: usize| (TAU / self.lengths[axis] * mode.min(count - mode) as f64).powi(2);
        if (row, column) == (0, 0) {
            return 0.0;
        }
        1.0 / (squared(row, rows, 0) + squared(column, columns, 1)) / (rows * columns) as f64
    }
}
