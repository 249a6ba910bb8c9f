//! The reference's layers.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use super::{Memory, Site, pairs};
use crate::compile::program::{
    CellNorm, CellNormKind, Combine, Conv, Depth, EpilogueOp, FusedKernel, GroupNorm, JoinedInput, MainOp, Norm,
    PerDepthDecoder, PlanarChannel, Tensor, Tiles,
};
use crate::domain::{AXES, Extent, cells, index_of, position_of, positions};
use crate::model::graph::{PoolKind, Unary};
use crate::model::shape::ConvGeometry;

impl Memory<'_> {
    pub(super) fn fused(&mut self, fused: &FusedKernel) {
        let norm = fused.main_op.group_norm();
        let statistics = norm.map_or(Vec::new(), |norm| self.statistics(norm, fused.main_op.sources(), fused.tiles));
        let mut sites = self.sites(fused.tiles, fused.shape.extent);
        if let Some(depth) = fused.only_depth() {
            sites.retain(|site| self.depth_of_slot(site.sample) == depth);
        }
        for site in sites {
            for (channel, mut value) in self.main_op(fused, site, &statistics).into_iter().enumerate() {
                for op in &fused.epilogue {
                    match op {
                        EpilogueOp::Unary(function) => value = unary(*function, value),
                        EpilogueOp::Tensor(how, tensor) => {
                            value = combine(*how, value, self.get(tensor, site, channel))
                        }
                        EpilogueOp::Channels(how, values) => value = combine(*how, value, values[channel].into()),
                        EpilogueOp::Cells(values) => {
                            let cell = index_of(site.cell, fused.shape.extent);
                            value += f64::from(values[cell * (values.len() / cells(fused.shape.extent)) + channel]);
                        }
                        EpilogueOp::Mask(step, grid) => {
                            value = if self.depth_at(*grid, site) > *step { value } else { 0.0 }
                        }
                        EpilogueOp::Store(tensor) => self.set(tensor, site, channel, value),
                    }
                }
            }
        }
    }

    /// Every channel of one cell.
    fn main_op(&self, fused: &FusedKernel, site: Site, statistics: &[[f64; 2]]) -> Vec<f64> {
        let channels = fused.shape.channels;
        match &fused.main_op {
            MainOp::Concat(sources) => {
                let stacked = sources.iter().flat_map(|source| {
                    let site = self.in_source(fused.tiles, source, site);
                    (0..source.shape.channels).map(move |channel| self.get(source, site, channel))
                });
                stacked.chain(std::iter::repeat(0.0)).take(channels).collect()
            }
            MainOp::Conv(conv) => self.convolve(fused.tiles, conv, site, statistics),
            MainOp::Pool { source, kind, size } => {
                let cells = positions(*size).map(|shift| AXES.map(|axis| site.cell[axis] * size[axis] + shift[axis]));
                let inside = cells.filter(|cell| AXES.iter().all(|&axis| cell[axis] < source.shape.extent[axis]));
                let pool = |channel| {
                    let values = inside.clone().map(|cell| self.get(source, Site { cell, ..site }, channel));
                    match kind {
                        PoolKind::Mean => values.sum::<f64>() / inside.clone().count() as f64,
                        PoolKind::Max => values.fold(f64::MIN, |most, v| if v > most || v.is_nan() { v } else { most }),
                    }
                };
                (0..channels).map(pool).collect()
            }
            MainOp::PerDepthDecoder(decoder) => {
                (0..channels).map(|output| self.decode(decoder, site, output)).collect()
            }
            MainOp::Axis(axis) => self.axis(axis, fused.shape, site),
            MainOp::Mix(mix) => self.mix(mix, channels, site),
            MainOp::Attention(attention) => self.attend(attention, fused.shape.channels, site),
            MainOp::ToTokens(product) => self.sum_into_token(product, site),
            MainOp::FromTokens(product) => self.sum_of_tokens(product, site),
            MainOp::CellNorm(CellNorm { source, width, kind }) => {
                let values = Vec::from_iter((0..channels).map(|channel| self.get(source, site, channel)));
                values.chunks(*width).flat_map(|group| normalised_group(*kind, group)).collect()
            }
            MainOp::Select { source, channels } => {
                channels.iter().map(|listed| listed.map_or(0.0, |channel| self.get(source, site, channel))).collect()
            }
            MainOp::Reshape(source) => {
                let [z, y, x] = site.cell;
                let width = source.shape.channels;
                let value =
                    |place: usize| self.get(source, Site { cell: [z, y, place / width], ..site }, place % width);
                (x * channels..(x + 1) * channels).map(value).collect()
            }
            MainOp::Resample(resample) => {
                let mut sums = vec![0.0; channels];
                let own = fused.tiles.storage().map_or(site, |storage| {
                    let patch = self.patch_in_slot(storage, site.sample);
                    Site { sample: patch.sample, cell: storage.cell_in_field(&patch, site.cell) }
                });
                resample.for_each_source(own.cell, |index, weight| {
                    let in_field = Site { cell: position_of(index, resample.source.field_shape().extent), ..own };
                    let from = match resample.source.sparse {
                        Some(storage) if self.depth_at(storage.grid, in_field) <= resample.source_step => return,
                        Some(storage) => self.in_slot(storage, in_field),
                        None => in_field,
                    };
                    for (channel, sum) in sums.iter_mut().enumerate() {
                        *sum += f64::from(weight) * self.get(&resample.source, from, channel);
                    }
                });
                sums
            }
            MainOp::Norm(Norm { source, layer }) => {
                let value = |channel| normalised(layer, statistics, site, channel, self.get(source, site, channel));
                (0..channels).map(value).collect()
            }
        }
    }

    /// Where a source holds the cell that a kernel computes at `site`.
    fn in_source(&self, tiles: Tiles, source: &Tensor, site: Site) -> Site {
        let Some(own) = tiles.storage() else { return site };
        if let Some(theirs) = source.sparse {
            return Site { cell: AXES.map(|axis| site.cell[axis] + theirs.margin[axis] - own.margin[axis]), ..site };
        }
        let patch = self.patch_in_slot(own, site.sample);
        Site { sample: patch.sample, cell: own.cell_in_field(&patch, site.cell) }
    }

    /// The source cell that a tap reads for the output at `site`, unless it reads zero.
    fn tapped(&self, tiles: Tiles, conv: &Conv, site: Site, tap: Extent) -> Option<Site> {
        let ConvGeometry { stride, padding, dilation, edges, transposed, .. } = conv.geometry;
        let unbounded = |axis: usize, at: isize| {
            let [tap, stride, padding] = [tap[axis] * dilation[axis], stride[axis], padding[axis]].map(|n| n as isize);
            match transposed {
                false => Some(at * stride + tap - padding),
                true => ((at + padding - tap) % stride == 0).then_some((at + padding - tap) / stride),
            }
        };
        let in_field = |output: [isize; 3]| {
            let [z, y, x] = AXES.map(|axis| {
                let position = unbounded(axis, output[axis])?;
                edges[axis].source(position, conv.source.field_shape().extent[axis])
            });
            Some([z?, y?, x?])
        };
        let Some(own) = tiles.storage() else {
            return Some(Site { cell: in_field(site.cell.map(usize::cast_signed))?, ..site });
        };
        let patch = self.patch_in_slot(own, site.sample);
        let output = match conv.planar {
            Some(_) => AXES.map(|axis| (patch.corner[axis] + site.cell[axis]) as isize - own.margin[axis] as isize),
            None => own.cell_in_field(&patch, site.cell).map(usize::cast_signed),
        };
        let source = Site { sample: patch.sample, cell: in_field(output)? };
        let Some(theirs) = conv.source.sparse else { return Some(source) };
        if self.depth_at(theirs.grid, source) > conv.source_step {
            return Some(self.in_slot(theirs, source));
        }
        let in_ring = |axis: usize| {
            let from_corner = unbounded(axis, site.cell[axis] as isize - own.margin[axis] as isize);
            theirs.margin[axis]
                .checked_add_signed(from_corner.expect("the tap falls on a cell"))
                .expect("the ring reaches")
        };
        (!conv.zero_at_rest).then(|| Site { cell: AXES.map(in_ring), ..site })
    }

    /// One channel of the concatenation of some parts.
    fn joined(&self, parts: &[Tensor], site: Site, channel: usize) -> f64 {
        match channel.checked_sub(parts[0].shape.channels) {
            None => self.get(&parts[0], site, channel),
            Some(later) => self.joined(&parts[1..], site, later),
        }
    }

    fn input_of(&self, conv: &Conv, site: Site, input: usize, statistics: &[[f64; 2]]) -> f64 {
        if let Some(JoinedInput { parts, norm, activation }) = conv.joined.as_deref() {
            let value = self.joined(parts, site, input);
            let value = norm.as_ref().map_or(value, |norm| normalised(norm, statistics, site, input, value));
            return activation.map_or(value, |function| unary(function, value));
        }
        let Some(planar) = &conv.planar else { return self.get(&conv.source, site, input) };
        let PlanarChannel { field, minus, channel, shift, scale } = planar.channels[input];
        let difference = self.get(&field, site, channel) - minus.map_or(0.0, |minus| self.get(&minus, site, channel));
        (difference + f64::from(shift)) * f64::from(scale)
    }

    fn convolve(&self, tiles: Tiles, conv: &Conv, site: Site, statistics: &[[f64; 2]]) -> Vec<f64> {
        let ConvGeometry { inputs, outputs, kernel, groups, transposed, .. } = conv.geometry;
        let reads = inputs / groups;
        let writes = outputs / groups;
        let taps = cells(kernel);
        let mut sums = vec![0.0; outputs];
        for (tap, position) in positions(kernel).enumerate() {
            let Some(from) = self.tapped(tiles, conv, site, position) else { continue };
            for input in 0..inputs {
                let value = self.input_of(conv, from, input, statistics);
                let first = input / reads * writes;
                // The pair of this input and the first output of its group, and the distance to the next output's.
                let (pair, step) =
                    if transposed { (input * writes, 1) } else { (first * reads + input % reads, reads) };
                let weights = conv.weight.values()[pair * taps + tap..].iter().step_by(step * taps);
                for (sum, &weight) in sums[first..first + writes].iter_mut().zip(weights) {
                    *sum += value * f64::from(weight);
                }
            }
        }
        sums
    }

    fn decode(&self, decoder: &PerDepthDecoder, site: Site, output: usize) -> f64 {
        let depth = match decoder.depth {
            Depth::Uniform(depth) => depth,
            Depth::OfPatch(grid) => self.depth_at(grid, site),
            Depth::OfSlot => self.depth_of_slot(site.sample),
        };
        let &[deepest, outputs, inputs] = decoder.weight.shape() else { unreachable!("the shape is validated") };
        let Some(level) = depth.min(deepest).checked_sub(1) else { return 0.0 };
        let row = level * outputs + output;
        let term =
            |input| self.get(&decoder.source, site, input) * f64::from(decoder.weight.values()[row * inputs + input]);
        (0..inputs).map(term).sum::<f64>() + f64::from(decoder.bias.values()[row])
    }

    /// The mean and the variance of each group of each sample.
    fn statistics(&self, norm: &GroupNorm, parts: &[Tensor], tiles: Tiles) -> Vec<[f64; 2]> {
        let extent = parts[0].shape.extent;
        let width = norm.width();
        let of_group = |[sample, group]: [usize; 2]| {
            let channels = group * width..(group + 1) * width;
            let members = channels.flat_map(|channel| positions(extent).map(move |cell| (cell, channel)));
            moments(&Vec::from_iter(members.map(|(cell, c)| self.joined(parts, Site { sample, cell }, c))))
        };
        pairs(self.samples(tiles), norm.groups).map(of_group).collect()
    }
}

fn normalised_group(kind: CellNormKind, values: &[f64]) -> Vec<f64> {
    let CellNormKind::Size { centred, epsilon, floor } = kind else {
        let share = |own: &f64| values.iter().map(|other| (other - own).exp()).sum::<f64>().recip();
        return values.iter().map(share).collect();
    };
    let [mean, variance] = moments(values);
    let [centre, square] = if centred { [mean, variance] } else { [0.0, variance + mean * mean] };
    let size = (square + epsilon).sqrt();
    values.iter().map(|value| (value - centre) / if size < floor { floor } else { size }).collect()
}

fn normalised(norm: &GroupNorm, statistics: &[[f64; 2]], site: Site, channel: usize, value: f64) -> f64 {
    let [mean, variance] = statistics[site.sample * norm.groups + channel / norm.width()];
    let standard = (value - mean) / (variance + norm.epsilon).sqrt();
    standard * f64::from(norm.weight.values()[channel]) + f64::from(norm.bias.values()[channel])
}

/// The mean and the variance.
fn moments(values: &[f64]) -> [f64; 2] {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    [mean, values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64]
}

pub fn unary(function: Unary, x: f64) -> f64 {
    match function {
        Unary::Gelu => x * (1.0 + libm::erf(x / SQRT_2)) / 2.0,
        Unary::GeluTanh => x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0,
        Unary::LeakyRelu(slope) if x < 0.0 => f64::from(slope) * x,
        Unary::Elu(alpha) if x < 0.0 => f64::from(alpha) * x.exp_m1(),
        Unary::LeakyRelu(_) | Unary::Elu(_) => x,
        Unary::Silu => x / (1.0 + (-x).exp()),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Softplus if x > 40.0 => x,
        Unary::Softplus => x.exp().ln_1p(),
        Unary::Sqrt => x.sqrt(),
        Unary::Reciprocal => x.recip(),
        Unary::Tanh => x.tanh(),
        Unary::Sin => x.sin(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
    }
}

pub fn combine(how: Combine, value: f64, operand: f64) -> f64 {
    match how {
        Combine::Add => value + operand,
        Combine::Subtract => value - operand,
        Combine::SubtractFrom => operand - value,
        Combine::Multiply => value * operand,
        Combine::Min | Combine::Max if value.is_nan() || operand.is_nan() => f64::NAN,
        Combine::Min => value.min(operand),
        Combine::Max => value.max(operand),
    }
}
