//! A layer's sums by Winograd's F(4×4, 3×3). Each lane of a vector is one square of a row of them.
//!
//! The lanes may hold the squares in any order, so the shuffles that sort a line's cells never cross 128 bits.

use pulp::{Simd, WithSimd};

use super::layer::Task;
use super::panels::{Inputs, Panels};
use super::rows::Value;
use super::window::Window;
use crate::backend::cpu::pages::{LINE, Pages};
use crate::backend::cpu::share_of;
use crate::backend::cpu::simd::{Isa, prefetch, tile_vectors, vectors, vectors_mut};
use crate::backend::cpu::tile::Distances;
use crate::backend::cpu::winograd::transform::{self, Halfway, OUTPUTS, PLANES, POINTS, PRODUCTS};
use crate::compile::program::Conv;
use crate::error::Result;

pub struct Squares {
    pub panels: Panels,
    /// The source, and the float of its lines at which the first square's inputs start.
    source: Value,
    start: usize,
    /// One for each output.
    biases: Vec<f32>,
    /// Where each channel of each of the kernel's planes lies in one point's inputs.
    distances: Distances,
    /// The floats of one point's inputs, and of its sums.
    input_floats: usize,
    sum_floats: usize,
    /// A matrix for each product.
    pub weights: Pages,
}

impl Squares {
    pub fn new(conv: &Conv, biases: Vec<f32>, source: Value, window: &Window, isa: Isa) -> Result<Self> {
        let depth = conv.geometry.kernel[0] * conv.geometry.inputs;
        let outputs = conv.geometry.outputs;
        let panels = Panels::new(vec![0.0; outputs]);
        let mut weights = Pages::zeros(PRODUCTS * depth * outputs)?;
        for (input, output, taps) in transform::filters(conv.geometry, conv.weight.values()) {
            for (point, weight) in transform::weights(taps).into_iter().enumerate() {
                weights[point * depth * outputs + panels.position(depth, input, output)] = weight;
            }
        }
        let squares = isa.tile_vectors() * isa.lanes();
        let distances = Distances::new((0..depth).map(|input| (input * squares) as u32).collect());
        let [input_floats, sum_floats] = [depth, outputs].map(|lines| ((lines * squares).div_ceil(LINE) | 1) * LINE);
        Ok(Self { panels, source, start: window.start(), biases, distances, input_floats, sum_floats, weights })
    }

    /// Asks for one point's share of the inputs of the squares from the `first` on, in the kernel's last plane.
    #[inline(always)]
    fn fetch<S: Simd>(&self, rows: &[f32], starts: &[usize], first: usize, point: usize) {
        let Value { shape, pitch, .. } = self.source;
        let start = starts[starts.len() - POINTS + point % POINTS] + self.start + OUTPUTS * first + LINE;
        for channel in share_of(shape.channels, point / POINTS, POINTS) {
            for cell in (0..OUTPUTS * tile_vectors::<S>() * S::F32_LANES).step_by(LINE) {
                prefetch(rows.as_ptr().wrapping_add(start + channel * pitch + cell));
            }
        }
    }

    pub fn work_floats(&self) -> usize {
        PRODUCTS * (self.input_floats + self.sum_floats)
    }
}

/// It takes at most one register tile of squares.
impl WithSimd for Task<'_, Squares> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { product, rows, starts, bundles, values, work, fetcher } = self;
        let &Squares { source, input_floats, sum_floats, .. } = product;
        let lanes = S::F32_LANES;
        let pitch = tile_vectors::<S>() * lanes;
        let count = bundles.len();
        let halfway = &mut Halfway::new(simd);
        let (inputs, sums) = work.split_at_mut(PRODUCTS * input_floats);
        for (plane, starts) in starts.as_chunks::<POINTS>().0.iter().enumerate() {
            for channel in 0..source.shape.channels {
                let first = channel * source.pitch + product.start + OUTPUTS * bundles.start;
                let target = &mut inputs[(plane * source.shape.channels + channel) * pitch..];
                for square in (0..count).step_by(lanes) {
                    let cells = &rows[first + OUTPUTS * square..];
                    halfway.inputs(
                        simd,
                        #[inline(always)]
                        |y| columns(simd, &cells[starts[y]..]),
                        &mut target[square..],
                        input_floats,
                    );
                }
            }
        }

        let matrices = product.weights.chunks_exact(product.weights.len() / PRODUCTS);
        for (point, weights) in matrices.enumerate() {
            product.fetch::<S>(rows, starts, bundles.end, point % PLANES);
            let mut done = 0;
            while done < count {
                let inputs = Inputs {
                    floats: &inputs[point * input_floats + done..],
                    starts: &[0],
                    distances: &product.distances,
                };
                let sums = &mut sums[point * sum_floats + done..];
                done += product.panels.multiply_most(simd, count - done, &inputs, weights, (sums, pitch), fetcher);
            }
        }

        let line = OUTPUTS * count;
        let outputs = product.biases.len();
        for (output, &bias) in product.biases.iter().enumerate() {
            for square in (0..count).step_by(lanes) {
                halfway.outputs(
                    simd,
                    &sums[output * pitch + square..],
                    sum_floats,
                    simd.splat_f32s(bias),
                    #[inline(always)]
                    |y, row| {
                        let cells = &mut values[(y * outputs + output) * line + OUTPUTS * square..];
                        vectors_mut::<S>(&mut cells[..OUTPUTS * lanes]).as_chunks_mut().0[0] =
                            simd.interleave_shfl_f32s(*row);
                    },
                );
            }
        }
    }
}

/// The six inputs that each of a vector of squares has in one line.
#[inline(always)]
fn columns<S: Simd>(simd: S, line: &[f32]) -> [S::f32s; POINTS] {
    let line = &line[..OUTPUTS * (S::F32_LANES + 1)];
    let [a, b, c, d] = simd.deinterleave_shfl_f32s(vectors::<S>(line).as_chunks::<OUTPUTS>().0[0]);
    let [e, f, ..] = simd.deinterleave_shfl_f32s(vectors::<S>(&line[OUTPUTS..]).as_chunks::<OUTPUTS>().0[0]);
    [a, b, c, d, e, f]
}
