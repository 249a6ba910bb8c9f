//! The launches of kernels with a head and a chain. Convolutions and products have files of their own.

use bytemuck::Zeroable;

use super::args::{self, Format, Operation, VECTOR, pair};
use super::conv::ConvPlan;
use super::encode::{Encoder, patches};
use crate::compile::program::{Combine, Depth, DepthConv, Head, Kernel, LayerNorm, Map, Resample, Stage};
use crate::domain::cells;
use crate::error::{Result, ensure};
use crate::model::graph::{PoolKind, Unary};

impl Encoder<'_> {
    pub(super) fn map(&mut self, map: &Map, later: &[Kernel]) -> Result<Option<ConvPlan>> {
        let (chain, tiles) = (self.chain(map)?, self.tiles(map.tiles, map.shape.extent));
        let (capacity, area) = self.extent_of(map.tiles, map.shape.extent);
        let items = capacity * area * map.shape.channels.div_ceil(VECTOR);
        ensure!(items <= i32::MAX as usize, Input, "this batch has too many cells for one launch; use a smaller one");
        match &map.head {
            Head::Conv(conv) if conv.geometry.is_depthwise() => self.depthwise(map, conv, items)?,
            Head::Conv(conv) => return self.convolve(map, conv, later).map(Some),
            Head::Norm(norm) => self.normalise(map, norm)?,
            &Head::LayerNorm(LayerNorm { ref source, centred, epsilon, floor }) => {
                let team = 1 << map.shape.channels.div_ceil(VECTOR).ilog2().min(5);
                let (source, epsilon, floor) = (self.view(source), epsilon as f32, floor as f32);
                let args = args::LayerNormArgs { tiles, chain, source, epsilon, floor, centred: centred.into(), team };
                self.spread("layer_norm", capacity * area * team as usize, &args)?;
            }
            Head::Select { source, channels } => {
                let mut listed = Vec::from_iter(channels.iter().map(|listed| listed.map_or(-1, |index| index as i32)));
                listed.resize(channels.len().next_multiple_of(VECTOR), -1);
                let args = args::SelectArgs { tiles, chain, source: self.view(source), listed: self.table(&listed)? };
                self.spread("select_channels", items, &args)?;
            }
            Head::Resample(Resample { source, shares }) => {
                let (source, [planes, rows]) = (self.view(source), pair([shares[0].len(), shares[1].len()]));
                let args =
                    args::ResampleArgs { tiles, chain, source, shares: self.table(&shares.concat())?, planes, rows };
                self.spread("resample", items, &args)?;
            }
            Head::Axis(axis) => self.axis(map, axis)?,
            Head::Mix(mix) => self.mix(map, mix)?,
            Head::Attention { source, heads } => self.attention(map, source, *heads)?,
            Head::Concat(tensors) => {
                let mut sources = [args::View::zeroed(); _];
                sources.iter_mut().zip(tensors).for_each(|(view, tensor)| *view = self.view(tensor));
                let source_count = tensors.len() as i32;
                self.spread("concat", items, &args::ConcatArgs { tiles, chain, sources, source_count, unused: 0 })?;
            }
            Head::Pool { source, kind, size } => {
                let (source_extent, size, takes_max) =
                    (pair(source.shape.extent), pair(*size), (*kind == PoolKind::Max).into());
                let args = args::PoolArgs {
                    tiles,
                    chain,
                    source: self.view(source),
                    source_extent,
                    size,
                    takes_max,
                    unused: 0,
                };
                self.spread("pool", items, &args)?;
            }
            Head::DepthConv(decoder) => {
                let args = args::DepthConvArgs { tiles, chain, ..self.decoder(decoder)? };
                self.spread("depth_conv", items, &args)?;
            }
        }
        Ok(None)
    }

    /// All of the decoder's arguments but the tiles and the chain.
    fn decoder(&mut self, DepthConv { source, weight, bias, depth }: &DepthConv) -> Result<args::DepthConvArgs> {
        let &[deepest, outputs, inputs] = weight.shape() else { unreachable!("the shape is validated") };
        let (rows, columns) = (inputs.next_multiple_of(VECTOR) + 1, outputs.next_multiple_of(VECTOR));
        let mut table = vec![0.0_f32; deepest * rows * columns];
        for (filter, (weights, &bias)) in weight.values().chunks(inputs).zip(bias.values()).enumerate() {
            let column = &mut table[filter / outputs * rows * columns + filter % outputs..];
            column.iter_mut().step_by(columns).zip(weights).for_each(|(slot, &weight)| *slot = weight);
            column[(rows - 1) * columns] = bias;
        }
        let (source, weights) = (self.view(source), self.table(&table)?);
        let mut args = args::DepthConvArgs { source, weights, deepest: deepest as i32, ..Zeroable::zeroed() };
        if let Depth::Uniform(depth) = depth {
            args.uniform_depth = *depth as i32;
        } else {
            let schedule = self.program.schedule();
            (args.depths, args.grid) = (self.at(schedule.depths), patches(schedule.grid));
            args.order = if matches!(depth, Depth::OfWindow) { self.at(schedule.order) } else { 0 };
        }
        Ok(args)
    }

    pub(super) fn chain(&mut self, map: &Map) -> Result<args::Chain> {
        let channels = map.shape.channels as i32;
        let mut chain = args::Chain { length: map.chain.len() as i32, channels, ..Zeroable::zeroed() };
        for (index, stage) in map.chain.iter().enumerate() {
            let (operation, view) = match stage {
                Stage::Unary(function) => {
                    if let Unary::LeakyRelu(factor) | Unary::Elu(factor) = function {
                        chain.stages[index].operand = factor.to_bits();
                    }
                    (unary(*function), args::View::zeroed())
                }
                Stage::Tensor(how, tensor) => (combine(*how), self.view(tensor)),
                Stage::Mask(step) => {
                    let schedule = self.program.schedule();
                    (chain.grid, chain.stages[index].operand) = (patches(schedule.grid), *step as u32);
                    (Operation::Mask, args::View { data: self.at(schedule.depths), ..Zeroable::zeroed() })
                }
                Stage::Store(tensor) => (Operation::Store, self.view(tensor)),
                Stage::Channels(how, values) => (combine(*how), self.constants_view(values, channels, 0)?),
                Stage::Cells(values) => {
                    (Operation::Add, self.constants_view(values, channels, values.len() / cells(map.shape.extent))?)
                }
            };
            chain.stages[index] = args::Stage { view, operation: operation as u32, ..chain.stages[index] };
        }
        Ok(chain)
    }

    /// Values that are the same in every sample.
    fn constants_view(&mut self, values: &[f32], channels: i32, cell_stride: usize) -> Result<args::View> {
        let (data, format, cell_stride) = (self.table(values)?, Format::PackedF32 as u32, cell_stride as i32);
        Ok(args::View { data, cell_stride, channel_stride: 1, channels, format, ..Zeroable::zeroed() })
    }
}

fn unary(function: Unary) -> Operation {
    match function {
        Unary::Gelu => Operation::Gelu,
        Unary::GeluTanh => Operation::GeluTanh,
        Unary::LeakyRelu(_) => Operation::LeakyRelu,
        Unary::Elu(_) => Operation::Elu,
        Unary::Silu => Operation::Silu,
        Unary::Sigmoid => Operation::Sigmoid,
        Unary::Softplus => Operation::Softplus,
        Unary::Sqrt => Operation::Sqrt,
        Unary::Reciprocal => Operation::Reciprocal,
        Unary::Tanh => Operation::Tanh,
        Unary::Sin => Operation::Sin,
        Unary::Exp => Operation::Exp,
        Unary::Log => Operation::Log,
    }
}

fn combine(how: Combine) -> Operation {
    match how {
        Combine::Add => Operation::Add,
        Combine::Subtract => Operation::Subtract,
        Combine::SubtractFrom => Operation::SubtractFrom,
        Combine::Multiply => Operation::Multiply,
    }
}
