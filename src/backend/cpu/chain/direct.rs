//! A layer's sums by direct convolution. Each runs over taps and input channels in one fixed order.

use pulp::{Simd, WithSimd};

use super::layer::Task;
use super::panels::{Inputs, Panels};
use super::rows::{MARGIN, Value};
use super::window::Window;
use crate::backend::cpu::pages::Pages;
use crate::backend::cpu::quads::{self, QUAD};
use crate::backend::cpu::simd::vectors;
use crate::backend::cpu::tile::Distances;
use crate::compile::program::Conv;
use crate::domain::{cells, position_of};
use crate::error::Result;

pub struct Direct {
    /// The columns are `[row of members][output][member in the row]`.
    pub panels: Panels,
    /// The members in a row.
    members: usize,
    /// Where the inputs lie in each row that the first bundle reads.
    distances: Distances,
    pub weights: Pages,
}

impl Direct {
    /// The `source` of a strided layer is split into phases.
    pub fn new(conv: &Conv, biases: Vec<f32>, source: &Value, window: &Window) -> Result<Self> {
        let bundles = &window.bundles;
        let taps = bundles.taps();
        let inputs = conv.geometry.inputs;
        let outputs = conv.geometry.outputs;
        let in_line = |x: usize| match bundles.step[2] {
            1 => window.start() + x,
            stride => MARGIN + x % stride * (source.width() / stride) + x / stride,
        };
        let row_taps = &taps[..taps.len() / window.rows.len()];
        let distances = row_taps.iter().flat_map(|tap| (0..inputs).map(|input| input * source.pitch + in_line(tap[2])));
        let distances = Distances::new(distances.map(|distance| distance as u32).collect());

        let members = bundles.sides[2];
        let columns = cells(bundles.sides) * outputs;
        let panels = Panels::new((0..columns).map(|column| biases[column / members % outputs]).collect());
        let depth = taps.len() * inputs;
        let mut weights = Pages::zeros(depth * columns)?;
        for column in 0..columns {
            let [row, output, member] = position_of(column, [window.member_rows(), outputs, members]);
            let member = position_of(row * members + member, bundles.sides);
            bundles.for_each_weight(conv, &taps, (member, output), |tap, input, weight| {
                weights[panels.position(depth, tap * inputs + input, column)] = weight;
            });
        }
        Ok(Self { panels, members, distances, weights })
    }
}

impl WithSimd for Task<'_, Direct> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { product, rows, starts, bundles, values, work, fetcher } = self;
        let length = bundles.len();
        let sums = if product.members == 1 { &mut *values } else { &mut *work };
        let mut done = 0;
        while done < length {
            let inputs = Inputs { floats: &rows[bundles.start + done..], starts, distances: &product.distances };
            done += product.panels.multiply_most(
                simd,
                length - done,
                &inputs,
                &product.weights,
                (&mut sums[done..], length),
                fetcher,
            );
        }
        if product.members > 1 {
            let line = product.members * length;
            for (sums, line) in work.chunks_exact(line).zip(values.chunks_exact_mut(line)) {
                interleave(simd, sums, length, line);
            }
        }
    }
}

/// Takes values in turn from the members' `sums`, which each have this `length`.
#[inline(always)]
fn interleave<S: Simd>(simd: S, sums: &[f32], length: usize, line: &mut [f32]) {
    if line.len() == 2 * length {
        let (evens, odds) = sums.split_at(length);
        for ((pair, even), odd) in line.as_chunks_mut().0.iter_mut().zip(evens).zip(odds) {
            *pair = [*even, *odd];
        }
    } else if line.len() == QUAD * length {
        for x in (0..length).step_by(S::F32_LANES) {
            let mut members = [simd.splat_f32s(0.0); QUAD];
            for (member, vector) in members.iter_mut().enumerate() {
                *vector = vectors::<S>(&sums[member * length + x..][..S::F32_LANES])[0];
            }
            quads::scatter(simd, members, &mut line[QUAD * x..], QUAD);
        }
    } else {
        let members = line.len() / length;
        for (member, sums) in sums.chunks(length).enumerate() {
            line[member..].iter_mut().step_by(members).zip(sums).for_each(|(value, sum)| *value = *sum);
        }
    }
}
