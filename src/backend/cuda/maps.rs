//! The launches of kernels with a head and a chain. Convolutions and products have files of their own.

use bytemuck::Zeroable;

use super::args::{self, Format, Operation, VECTOR, triple};
use super::conv::ConvPlan;
use super::encode::Encoder;
use crate::compile::program::{Combine, Depth, DepthConv, Head, Kernel, LayerNorm, Map, Resample, Stage};
use crate::domain::{NO_MARGIN, cells};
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
                let args = args::ResampleArgs {
                    tiles,
                    chain,
                    source: self.view(source),
                    shares: self.table(&shares.concat())?,
                };
                self.spread("resample", items, &args)?;
            }
            Head::Axis(axis) => self.axis(map, axis)?,
            Head::Mix(mix) => self.mix(map, mix)?,
            Head::Attention { source, heads } => self.attention(map, source, *heads)?,
            Head::Concat(tensors) => {
                let mut sources = [args::ConcatSource::zeroed(); _];
                for (source, tensor) in sources.iter_mut().zip(tensors) {
                    let margin = triple(tensor.sparse.map_or(NO_MARGIN, |sparse| sparse.margin));
                    *source = args::ConcatSource {
                        view: self.view(tensor),
                        margin,
                        has_slots: tensor.sparse.is_some().into(),
                    };
                }
                let source_count = tensors.len() as i32;
                self.spread("concat", items, &args::ConcatArgs { tiles, chain, sources, source_count, unused: 0 })?;
            }
            Head::Pool { source, kind, size } => {
                let args = args::PoolArgs {
                    tiles,
                    chain,
                    source: self.view(source),
                    source_sides: triple(source.shape.extent),
                    size: triple(*size),
                    takes_max: (*kind == PoolKind::Max).into(),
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
        match *depth {
            Depth::Uniform(depth) => args.uniform_depth = depth as i32,
            Depth::OfPatch(grid) => {
                args.depths = self.at(self.program.schedule().depths);
                args.grid = grid.into();
            }
            Depth::OfSlot => {
                args.depths = self.at(self.program.schedule().depths);
                args.order = self.at(self.program.schedule().order);
            }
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
                    (args::operation_of(*function), args::View::zeroed())
                }
                Stage::Tensor(how, tensor) => (combine(*how), self.view(tensor)),
                &Stage::Mask(step, grid) => {
                    chain.grid = grid.into();
                    chain.stages[index].operand = step as u32;
                    (
                        Operation::Mask as u32,
                        args::View { data: self.at(self.program.schedule().depths), ..Zeroable::zeroed() },
                    )
                }
                Stage::Store(tensor) => (Operation::Store as u32, self.view(tensor)),
                Stage::Channels(how, values) => (combine(*how), self.constants_view(values, channels, 0)?),
                Stage::Cells(values) => (
                    Operation::Add as u32,
                    self.constants_view(values, channels, values.len() / cells(map.shape.extent))?,
                ),
            };
            chain.stages[index] = args::Stage { view, operation, ..chain.stages[index] };
        }
        Ok(chain)
    }

    /// Values that are the same in every sample.
    fn constants_view(&mut self, values: &[f32], channels: i32, cell_stride: usize) -> Result<args::View> {
        let (data, format, cell_stride) = (self.table(values)?, Format::PackedF32 as u32, cell_stride as i32);
        Ok(args::View { data, cell_stride, channel_stride: 1, channels, format, ..Zeroable::zeroed() })
    }
}

fn combine(how: Combine) -> u32 {
    let operation = match how {
        Combine::Add => Operation::Add,
        Combine::Subtract => Operation::Subtract,
        Combine::SubtractFrom => Operation::SubtractFrom,
        Combine::Multiply => Operation::Multiply,
    };
    operation as u32
}
