//! The reference's layers that read the whole field. Each gives every channel of one cell.

use super::{Memory, Site};
use crate::compile::program::{Attention, Axis, CellOrder, Mix, Tensor, TokenProduct};
use crate::domain::{AXES, Shape, index_of, position_of, positions};

impl Memory<'_> {
    /// A value of the cell with this row-major index.
    pub(super) fn at(&self, tensor: &Tensor, sample: usize, cell: usize, channel: usize) -> f64 {
        self.get(tensor, Site { sample, cell: position_of(cell, tensor.shape.extent) }, channel)
    }

    pub(super) fn axis(&self, axis: &Axis, shape: Shape, site: Site) -> Vec<f64> {
        let Axis { sources, matrix, inner, bypass, .. } = axis;
        let cell = index_of(site.cell, shape.extent);
        let [rows, columns] = matrix.shape();
        let (outer, row) = match axis.target_order {
            CellOrder::InPlace => (cell / inner / rows, cell / inner % rows),
            CellOrder::AxisFirst => (cell / inner % axis.outer(), cell / inner / axis.outer()),
        };
        let mut sums = vec![0.0; shape.channels];
        for column in 0..columns {
            let line = match axis.source_order {
                CellOrder::InPlace => outer * columns + column,
                CellOrder::AxisFirst => column * axis.outer() + outer,
            };
            let from = line * inner + cell % inner;
            let factor = matrix.entry(row, column);
            (0..shape.channels).for_each(|c| sums[c] += factor * self.at(&sources[0], site.sample, from, c));
        }
        for (sum, weights) in sums.iter_mut().zip(bypass.iter().flat_map(|named| named.1.rows())) {
            let terms = weights.iter().enumerate().map(|(input, &w)| f64::from(w) * self.get(&sources[1], site, input));
            *sum += terms.sum::<f64>();
        }
        sums
    }

    pub(super) fn mix(&self, mix: &Mix, outputs: usize, site: Site) -> Vec<f64> {
        let part_cells = mix.modes() * mix.lines;
        let imaginary = site.cell[2] >= part_cells;
        let place = site.cell[2] % part_cells;
        let term = |input: usize, output: usize| {
            let [a, b] = [place, part_cells + place].map(|cell| self.at(&mix.source, site.sample, cell, input));
            let [c, d] = mix.factor(place / mix.lines, input, output).map(f64::from);
            if imaginary { a * d + b * c } else { a * c - b * d }
        };
        (0..outputs).map(|output| (0..mix.source.shape.channels).map(|input| term(input, output)).sum()).collect()
    }

    pub(super) fn sum_into_token(&self, product: &TokenProduct, site: Site) -> Vec<f64> {
        let [_, chunk, token] = site.cell;
        let term = |cell: usize, channel: usize| {
            let head = channel / product.width();
            let weight = self.at(product.weights(), site.sample, cell, head * product.tokens() + token);
            weight * self.at(product.values(), site.sample, cell, channel)
        };
        let sum = |channel: usize| product.cells_of(chunk).map(|cell| term(cell, channel)).sum();
        (0..product.values().shape.channels).map(sum).collect()
    }

    pub(super) fn sum_of_tokens(&self, product: &TokenProduct, site: Site) -> Vec<f64> {
        let term = |token: usize, channel: usize| {
            let head = channel / product.width();
            let weight = self.get(product.weights(), site, head * product.tokens() + token);
            weight * self.at(product.values(), site.sample, token, channel)
        };
        let sum = |channel: usize| (0..product.tokens()).map(|token| term(token, channel)).sum();
        (0..product.values().shape.channels).map(sum).collect()
    }

    pub(super) fn attend(&self, attention: &Attention, channels: usize, site: Site) -> Vec<f64> {
        let queries = attention.queries();
        let context = attention.context();
        let heads = attention.heads;
        let first_key = attention.first_key_channel(channels);
        let first_value = first_key + channels;
        let mut result = Vec::new();
        let window = attention.window;
        let extent = context.shape.extent;
        let corner = AXES.map(|axis| if window == extent { 0 } else { site.cell[axis] / window[axis] * window[axis] });
        let others = || positions(window).map(|at| Site { cell: AXES.map(|axis| corner[axis] + at[axis]), ..site });
        let bias = |head: usize, key: usize| {
            let Some(table) = &attention.bias else { return 0.0 };
            let &[kinds, _, keys, _] = table.shape() else { unreachable!("the shape is validated") };
            let last_on = |axis: usize| usize::from(corner[axis] + window[axis] == extent[axis]);
            let kind = (4 * last_on(0) + 2 * last_on(1) + last_on(2)) % kinds;
            let query = index_of(AXES.map(|axis| site.cell[axis] - corner[axis]), window);
            f64::from(table.values()[((kind * heads + head) * keys + key) * keys + query])
        };
        for head in 0..heads {
            let own = head * channels / heads..(head + 1) * channels / heads;
            let score = |(key, other)| {
                let terms = own.clone().map(|c| self.get(queries, site, c) * self.get(context, other, first_key + c));
                terms.sum::<f64>() / (own.len() as f64).sqrt() + bias(head, key)
            };
            let scores = Vec::from_iter(others().enumerate().map(score));
            let greatest = scores.iter().copied().fold(f64::MIN, f64::max);
            let weights = Vec::from_iter(scores.iter().map(|score| (score - greatest).exp()));
            result.extend(own.map(|c| {
                let terms = others().zip(&weights).map(|(other, w)| w * self.get(context, other, first_value + c));
                terms.sum::<f64>() / weights.iter().sum::<f64>()
            }));
        }
        result
    }
}
