//! The launches of kernels with a main op and an epilogue. Convolutions and products have files of their own.

use bytemuck::Zeroable;

use super::args::{self, Format, Operation, VECTOR, triple};
use super::blocks::PLANNED_MULTIPROCESSORS;
use super::conv::ConvPlan;
use super::encoder::Encoder;
use super::operations::{activation, combine};
use crate::compile::program::{Depth, EpilogueOp, FusedKernel, Kernel, Layout, MainOp, PerDepthDecoder, Resample};
use crate::domain::{NO_MARGIN, Precision, cells};
use crate::error::{Result, ensure};
use crate::model::graph::PoolKind;

/// As many as an A100 runs at once. Teams change the order of a sum, so they do not depend on the device.
const FULL_LAUNCH_THREADS: usize = 2048 * PLANNED_MULTIPROCESSORS;

impl Encoder<'_> {
    pub(super) fn fused(&mut self, fused: &FusedKernel, later: &[Kernel]) -> Result<Option<ConvPlan>> {
        let epilogue = self.epilogue(fused)?;
        let tiles = self.tiles(fused.tiles, fused.shape.extent);
        let (capacity, area) = self.extent_of(fused.tiles, fused.shape.extent);
        let items = capacity * area * fused.shape.channels.div_ceil(VECTOR);
        ensure!(items <= i32::MAX as usize, Input, "this batch has too many cells for one launch; use a smaller one");
        match &fused.main_op {
            MainOp::Conv(conv) if conv.geometry.is_depthwise() => self.depthwise(fused, conv, items)?,
            MainOp::Conv(conv) => return self.convolve(fused, conv, later).map(Some),
            MainOp::Norm(norm) => self.normalise(fused, norm)?,
            MainOp::CellNorm(norm) => self.normalise_cells(fused, norm)?,
            MainOp::Select { source, channels } => {
                let mut listed = Vec::from_iter(channels.iter().map(|listed| listed.map_or(-1, |index| index as i32)));
                listed.resize(channels.len().next_multiple_of(VECTOR), -1);
                let args =
                    args::SelectArgs { tiles, epilogue, source: self.view(source), listed: self.table(&listed)? };
                self.launch_grid_stride("select_channels", items, &args)?;
            }
            MainOp::Reshape(source) => {
                let args = args::ReshapeArgs {
                    tiles,
                    epilogue,
                    source: self.view(source),
                    source_channels: source.shape.channels as i32,
                    channels: fused.shape.channels as i32,
                };
                self.launch_grid_stride("reshape", items, &args)?;
            }
            MainOp::Resample(Resample { source, source_step, shares }) => {
                let args = args::ResampleArgs {
                    tiles,
                    epilogue,
                    source: self.source(source, *source_step),
                    shares: self.table(&shares.concat())?,
                };
                self.launch_grid_stride("resample", items, &args)?;
            }
            MainOp::Axis(axis) => self.axis(fused, axis)?,
            MainOp::Mix(mix) => self.mix(fused, mix)?,
            MainOp::Attention(attention) => self.attention(fused, attention)?,
            MainOp::ToTokens(product) => self.token_product("to_tokens", fused, product, items)?,
            MainOp::FromTokens(product) => self.token_product("from_tokens", fused, product, items)?,
            MainOp::Concat(tensors) => {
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
                self.launch_grid_stride(
                    "concat",
                    items,
                    &args::ConcatArgs { tiles, epilogue, sources, source_count, unused: 0 },
                )?;
            }
            MainOp::Pool { source, kind, size } => {
                // Each member of a team has at least four cells to load, and only a launch with few items needs teams.
                let team_shift = (cells(*size) / 4).min(FULL_LAUNCH_THREADS / items.max(1)).clamp(1, 32).ilog2();
                let args = args::PoolArgs {
                    tiles,
                    epilogue,
                    source: self.view(source),
                    source_sides: triple(source.shape.extent),
                    window: (*size).into(),
                    takes_max: (*kind == PoolKind::Max).into(),
                    team_shift: team_shift as i32,
                };
                self.launch_grid_stride("pool", items << team_shift, &args)?;
            }
            MainOp::PerDepthDecoder(decoder) => {
                let args = args::PerDepthDecoderArgs { tiles, epilogue, ..self.decoder(decoder)? };
                self.launch_grid_stride("depth_conv", items, &args)?;
            }
        }
        Ok(None)
    }

    /// All of the decoder's arguments but the tiles and the epilogue.
    fn decoder(
        &mut self,
        PerDepthDecoder { source, weight, bias, depth }: &PerDepthDecoder,
    ) -> Result<args::PerDepthDecoderArgs> {
        let &[deepest, outputs, inputs] = weight.shape() else { unreachable!("the shape is validated") };
        let rows = inputs.next_multiple_of(VECTOR) + 1;
        let columns = outputs.next_multiple_of(VECTOR);
        let mut table = vec![0.0_f32; deepest * rows * columns];
        for (filter, (weights, &bias)) in weight.values().chunks(inputs).zip(bias.values()).enumerate() {
            let column = &mut table[filter / outputs * rows * columns + filter % outputs..];
            column.iter_mut().step_by(columns).zip(weights).for_each(|(slot, &weight)| *slot = weight);
            column[(rows - 1) * columns] = bias;
        }
        let source = self.view(source);
        let weights = self.table(&table)?;
        let mut args = args::PerDepthDecoderArgs { source, weights, deepest: deepest as i32, ..Zeroable::zeroed() };
        match *depth {
            Depth::Uniform(depth) => args.uniform_depth = depth as i32,
            Depth::OfPatch(grid) => {
                args.depths = self.at(self.schedule().depths);
                args.grid = grid.into();
            }
            Depth::OfSlot => {
                args.depths = self.at(self.schedule().depths);
                args.order = self.at(self.schedule().order);
            }
        }
        Ok(args)
    }

    pub(super) fn epilogue(&mut self, fused: &FusedKernel) -> Result<args::Epilogue> {
        let channels = fused.shape.channels as i32;
        let mut epilogue = args::Epilogue { length: fused.epilogue.len() as i32, channels, ..Zeroable::zeroed() };
        let stores_f32 = fused.stores().any(|tensor| tensor.layout == Layout::Planar);
        for (index, op) in fused.epilogue.iter().enumerate() {
            let (operation, view) = match op {
                EpilogueOp::Unary(function) => {
                    epilogue.ops[index] = activation(*function, self.precision != Precision::F32 && !stores_f32);
                    continue;
                }
                EpilogueOp::Tensor(how, tensor) => (combine(*how), self.view(tensor)),
                &EpilogueOp::Mask(step, grid) => {
                    epilogue.grid = grid.into();
                    epilogue.ops[index].operand = step as u32;
                    (Operation::Mask as u32, args::View { data: self.at(self.schedule().depths), ..Zeroable::zeroed() })
                }
                EpilogueOp::Store(tensor) => (Operation::Store as u32, self.view(tensor)),
                EpilogueOp::Channels(how, values) => (combine(*how), self.constants_view(values, channels, 0)?),
                EpilogueOp::Cells(values) => (
                    Operation::Add as u32,
                    self.constants_view(values, channels, values.len() / cells(fused.shape.extent))?,
                ),
            };
            epilogue.ops[index] = args::EpilogueOp { view, operation, ..epilogue.ops[index] };
        }
        Ok(epilogue)
    }

    /// Values that are the same in every sample.
    fn constants_view(&mut self, values: &[f32], channels: i32, cell_stride: usize) -> Result<args::View> {
        let data = self.table(values)?;
        let format = Format::PackedF32 as u32;
        let cell_stride = cell_stride as i32;
        Ok(args::View { data, cell_stride, channel_stride: 1, channels, format, ..Zeroable::zeroed() })
    }
}
