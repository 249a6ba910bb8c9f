//! The kernels that are bound by memory: concatenation (and with it every plain cell-wise op), selection,
//! pooling, resampling, the norm of each cell and the decoder.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::epilogue::{BLOCK_CELLS, BLOCK_CHANNELS, Block, copy};
use super::simd::{Isa, dot, update, vectors, vectors_mut};
use super::slots::{LastPatch, Slots};
use super::walk::{Cell, Walk};
use super::{cell_norm, for_each_item, runs_an_item};
use crate::compile::program::{Depth, FusedKernel, Layout, MainOp, PerDepthDecoder, Resample, Tensor};
use crate::domain::{AXES, Extent, cells, index_of, position_of};
use crate::model::graph::PoolKind;

/// What moving one value costs, in multiply-adds.
const VALUE_COST: usize = 32;

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel) {
    let walk = Walk::new(memory, fused);
    let channel_blocks = fused.shape.channels.div_ceil(BLOCK_CHANNELS);
    let per_cell = |source: &Tensor| match fused.tiles.storage() {
        Some(_) => source.shape.channels,
        None => source.shape.elements() / cells(fused.shape.extent),
    };
    let read = fused.main_op.sources().iter().map(per_cell).sum::<usize>();
    let cost = BLOCK_CELLS * VALUE_COST * (read / channel_blocks).max(isa.lanes());
    let blocks = [walk.rows().div_ceil(BLOCK_CELLS), channel_blocks];
    for_each_item(blocks, runs_an_item(cost * channel_blocks), cost, &|row_blocks, channel_blocks| {
        isa.dispatch(Item { memory, fused, walk: &walk, row_blocks, channel_blocks });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    walk: &'a Walk<'a>,
    row_blocks: Range<usize>,
    channel_blocks: Range<usize>,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { memory, fused, walk, row_blocks, channel_blocks } = self;
        let mut block = Block::new::<S>(0, fused.shape.channels);
        let mut statistics = cell_norm::Statistics::UNKNOWN;
        for (row_block, channel_block) in row_blocks.flat_map(|run| std::iter::repeat(run).zip(channel_blocks.clone()))
        {
            block.take_channels::<S>(channel_block, fused.shape.channels);
            if channel_block == channel_blocks.start {
                block.move_to(walk, row_block);
                statistics = cell_norm::Statistics::UNKNOWN;
            } else {
                block.clear();
            }
            match &fused.main_op {
                MainOp::Concat(sources) => concatenate::<S>(memory, fused, sources, &mut block),
                MainOp::Pool { source, kind, size } => pool(simd, memory, source, *kind, *size, &mut block),
                MainOp::PerDepthDecoder(decoder) => decode(simd, memory, decoder, &mut block),
                MainOp::CellNorm(norm) => cell_norm::apply(simd, memory, norm, &mut statistics, &mut block),
                MainOp::Select { source, channels } => select(memory, source, channels, &mut block),
                MainOp::Reshape(source) => reshape(memory, source, fused.shape.channels, &mut block),
                MainOp::Resample(resampling) => resample(simd, memory, fused, resampling, &mut block),
                MainOp::Conv(_)
                | MainOp::Norm(_)
                | MainOp::Axis(_)
                | MainOp::Mix(_)
                | MainOp::Attention(_)
                | MainOp::ToTokens(_)
                | MainOp::FromTokens(_) => {
                    unreachable!("these have their own kernels")
                }
            }
            block.run(simd, memory, &fused.epilogue);
        }
    }
}

#[inline(always)]
fn concatenate<S: Simd>(memory: &Memory<'_>, fused: &FusedKernel, sources: &[Tensor], block: &mut Block) {
    let own = fused.tiles.storage().map(|_| block.cells);
    let mut pointed_at = fused.tiles.storage();
    let wanted = block.channels.clone();
    let mut start = 0;
    for source in sources {
        let shared = start.max(wanted.start)..(start + source.shape.channels).min(wanted.end);
        if !shared.is_empty() {
            if let Some(own) = own.as_ref().filter(|_| source.sparse != pointed_at) {
                point_at(memory, fused, source, &own[..block.count], &mut block.cells);
                pointed_at = source.sparse;
            }
            let view = memory.view(source);
            let from = shared.start - start;
            let to = shared.start - wanted.start;
            let whole_vectors = source.layout != Layout::Planar && (from | to).is_multiple_of(S::F32_LANES);
            // Whole vectors bring the source's padding along, which the next source overwrites.
            let padded = shared.len().next_multiple_of(S::F32_LANES);
            if whole_vectors {
                for (cell, row) in block.rows() {
                    copy::<S>(&mut row[to..], view.values.read(view.offset(cell.sample, cell.index, from), padded));
                }
            } else {
                for channel in 0..shared.len() {
                    for (cell, row) in block.rows() {
                        row[to + channel] =
                            view.values.read(view.offset(cell.sample, cell.index, from + channel), 1)[0];
                    }
                }
            }
        }
        start += source.shape.channels;
    }
    if let Some(own) = own {
        block.cells = own;
    }
}

/// Finds the cells of slots in a source that is dense, or has another margin.
fn point_at(memory: &Memory<'_>, fused: &FusedKernel, source: &Tensor, own: &[Cell], found: &mut [Cell]) {
    let storage = fused.tiles.storage().expect("a dense kernel has dense sources");
    let slots = Slots::new(memory, storage, 0);
    let mut last_patch = LastPatch::default();
    for (&Cell { sample, at, .. }, found) in own.iter().zip(found) {
        *found = if let Some(theirs) = source.sparse {
            let at = AXES.map(|axis| at[axis] + theirs.margin[axis] - storage.margin[axis]);
            Cell { sample, at, index: index_of(at, theirs.extent()) }
        } else {
            let patch = last_patch.of(&slots, sample);
            let at = storage.cell_in_field(patch, at);
            Cell { sample: patch.sample, at, index: index_of(at, storage.grid.extent) }
        };
    }
}

#[inline(always)]
fn select(memory: &Memory<'_>, source: &Tensor, listed: &[Option<usize>], block: &mut Block) {
    let view = memory.view(source);
    let listed = &listed[block.channels.clone()];
    let is_run = listed
        .iter()
        .zip(0..)
        .all(|(&channel, place)| channel.is_some() && channel == listed[0].map(|first| first + place));
    // In a planar tensor, the channels of a cell are far apart.
    let stride = view.strides.channel;
    let span = (view.channels - 1) * stride + 1;
    for (cell, row) in block.rows() {
        let values = view.values.read(view.offset(cell.sample, cell.index, 0), span);
        match listed[0].filter(|_| is_run && stride == 1) {
            Some(first) => update(&mut row[..listed.len()], &values[first..], |_, value| value),
            None => {
                for (slot, channel) in row.iter_mut().zip(listed) {
                    *slot = channel.map_or(0.0, |channel| values[channel * stride]);
                }
            }
        }
    }
}

#[inline(always)]
fn reshape(memory: &Memory<'_>, source: &Tensor, channels: usize, block: &mut Block) {
    let view = memory.view(source);
    let wanted = block.channels.clone();
    for (cell, row) in block.rows() {
        let mut done = 0;
        while done < wanted.len() {
            let place = cell.index * channels + wanted.start + done;
            let channel = place % view.channels;
            let count = if view.strides.channel == 1 { (wanted.len() - done).min(view.channels - channel) } else { 1 };
            let values = view.values.read(view.offset(cell.sample, place / view.channels, channel), count);
            update(&mut row[done..done + count], values, |_, value| value);
            done += count;
        }
    }
}

#[inline(always)]
fn resample<S: Simd>(simd: S, memory: &Memory<'_>, fused: &FusedKernel, resample: &Resample, block: &mut Block) {
    let view = memory.view(&resample.source);
    let channels = block.channels.clone();
    let mut gathered = [0.0; BLOCK_CHANNELS];
    let storages = fused.tiles.storage().zip(resample.source.sparse);
    let slots =
        storages.map(|(own, source)| [own, source].map(|storage| Slots::new(memory, storage, resample.source_step)));
    let mut last_patch = LastPatch::default();
    for (cell, row) in block.rows() {
        let (field_sample, at) = slots.as_ref().map_or((cell.sample, cell.at), |[own, _]| {
            let patch = last_patch.of(own, cell.sample);
            (patch.sample, own.storage.cell_in_field(patch, cell.at))
        });
        resample.for_each_source(
            at,
            #[inline(always)]
            |from, weight| {
                let site = slots.as_ref().map_or(Some((field_sample, from)), |[_, source]| {
                    source.site_of(field_sample, position_of(from, source.storage.grid.extent))
                });
                let Some((sample, from)) = site else { return };
                let next = if resample.source.layout == Layout::Planar {
                    view.copy_channels(sample, from, channels.start, &mut gathered[..channels.len()]);
                    &gathered
                } else {
                    view.values.read(view.offset(sample, from, channels.start), row.len())
                };
                for (sum, &next) in vectors_mut::<S>(row).iter_mut().zip(vectors::<S>(next)) {
                    *sum = simd.mul_add_e_f32s(next, simd.splat_f32s(weight), *sum);
                }
            },
        );
    }
}

#[inline(always)]
fn pool<S: Simd>(simd: S, memory: &Memory<'_>, source: &Tensor, kind: PoolKind, size: Extent, block: &mut Block) {
    let view = memory.view(source);
    let extent = source.shape.extent;
    let channels = block.channels.clone();
    let mut gathered = [0.0; BLOCK_CHANNELS];
    for (cell, row) in block.rows() {
        let [zs, ys, xs] =
            AXES.map(|axis| cell.at[axis] * size[axis]..extent[axis].min((cell.at[axis] + 1) * size[axis]));
        row.fill(if kind == PoolKind::Max { f32::NEG_INFINITY } else { 0.0 });
        for line in zs.clone().flat_map(|z| ys.clone().map(move |y| index_of([z, y, 0], extent))) {
            for x in xs.clone() {
                let next = if source.layout == Layout::Planar {
                    view.copy_channels(cell.sample, line + x, channels.start, &mut gathered[..channels.len()]);
                    &gathered
                } else {
                    view.values.read(view.offset(cell.sample, line + x, channels.start), row.len())
                };
                for (value, &next) in vectors_mut::<S>(row).iter_mut().zip(vectors::<S>(next)) {
                    *value = match kind {
                        PoolKind::Mean => simd.add_f32s(*value, next),
                        // Unlike the instruction for a maximum, this keeps a NaN.
                        PoolKind::Max => {
                            let number = simd.select_f32s(simd.greater_than_f32s(next, *value), next, *value);
                            simd.select_f32s(simd.equal_f32s(next, next), number, next)
                        }
                    };
                }
            }
        }
        if kind == PoolKind::Mean {
            row.iter_mut().for_each(|value| *value /= (zs.len() * ys.len() * xs.len()) as f32);
        }
    }
}

#[inline(always)]
fn decode<S: Simd>(simd: S, memory: &Memory<'_>, decoder: &PerDepthDecoder, block: &mut Block) {
    let &[deepest, outputs, inputs] = decoder.weight.shape() else { unreachable!("the shape is validated") };
    let view = memory.view(&decoder.source);
    let channels = block.channels.clone();
    let depth_of = depth_lookup(memory, decoder.depth);
    let mut depth = 0;
    let mut same_until = (0, 0);
    for (cell, row) in block.rows() {
        // The decoder's cells come in order.
        if (cell.sample, cell.index) >= same_until {
            let run;
            (depth, run) = depth_of(cell);
            same_until = (cell.sample, cell.index + run);
        }
        let Some(level) = depth.min(deepest).checked_sub(1) else { continue };
        let latent = view.values.read(view.offset(cell.sample, cell.index, 0), inputs);
        for (value, output) in row.iter_mut().zip(channels.clone()) {
            let filter = level * outputs + output;
            let weights = &decoder.weight.values()[filter * inputs..][..inputs];
            *value = decoder.bias.values()[filter] + dot(simd, latent, weights);
        }
    }
}

/// Gives a cell's depth, and how many cells from there on are sure to share it.
fn depth_lookup<'a>(memory: &'a Memory<'_>, depth: Depth) -> impl Fn(&Cell) -> (usize, usize) + 'a {
    let lists = (!matches!(depth, Depth::Uniform(_))).then(|| {
        let schedule = memory.schedule();
        let [depths, order] = [schedule.depths, schedule.order].map(|list| memory.buffer::<u32>(list).all());
        (schedule.grid.count(), depths, order)
    });
    move |cell| match (depth, lists) {
        (Depth::Uniform(depth), _) => (depth, BLOCK_CELLS),
        (Depth::OfPatch(grid), Some((patches, depths, _))) => {
            let run = (grid.patch[2] - cell.at[2] % grid.patch[2]).min(grid.extent[2] - cell.at[2]);
            (depths[cell.sample * patches + grid.patch_of(cell.at)] as usize, run)
        }
        (Depth::OfSlot, Some((_, depths, order))) => (depths[order[cell.sample] as usize] as usize, BLOCK_CELLS),
        (_, None) => unreachable!("an adaptive program has a schedule"),
    }
}
