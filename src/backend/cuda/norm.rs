//! The launches of the norms, and the moments that convolutions gather for a GroupNorm.

use bytemuck::Zeroable;

use super::args::{self, BLOCK_THREADS, MOMENT_ROWS, MomentTable, Moments, VECTOR};
use super::encoder::{Encoder, GatheredMoments};
use crate::compile::program::{
    CellNorm, CellNormKind, EpilogueOp, FusedKernel, GroupNorm, Kernel, NORM_CHUNK_CELLS, Norm, Tensor, Tiles, Work,
};
use crate::domain::cells;
use crate::error::Result;

impl Encoder<'_> {
    pub(super) fn normalise_cells(&mut self, fused: &FusedKernel, norm: &CellNorm) -> Result<()> {
        let (capacity, area) = self.extent_of(fused.tiles, fused.shape.extent);
        let groups = fused.shape.channels / norm.width;
        let team = 1 << norm.width.div_ceil(VECTOR).ilog2().min(5);
        let mut args = args::CellNormArgs {
            tiles: self.tiles(fused.tiles, fused.shape.extent),
            epilogue: self.epilogue(fused)?,
            source: self.view(&norm.source),
            team: team as i32,
            groups: groups as i32,
            width: norm.width as i32,
            ..Zeroable::zeroed()
        };
        let name = match norm.kind {
            CellNormKind::Size { centred, epsilon, floor } => {
                args.centred = centred.into();
                args.epsilon = epsilon as f32;
                args.floor = floor as f32;
                "layer_norm"
            }
            CellNormKind::Softmax => "softmax",
        };
        self.launch_grid_stride(name, capacity * area * groups * team, &args)
    }

    pub(super) fn normalise(&mut self, fused: &FusedKernel, Norm { source, layer }: &Norm) -> Result<()> {
        const CELLS_A_THREAD: usize = 4;
        let (samples, area) = self.extent_of(fused.tiles, fused.shape.extent);
        let vectors = fused.shape.channels.div_ceil(VECTOR);
        let shared_bytes = BLOCK_THREADS / 32 * size_of::<Moments>() + 2 * vectors * VECTOR * size_of::<f32>();
        // Each block of a sample repeats the last sums of its statistics, so no block is added that would have to wait.
        let resident = self.gpu.resident_blocks("normalise", BLOCK_THREADS, shared_bytes)?;
        let slices = (area.div_ceil(CELLS_A_THREAD) * vectors).div_ceil(BLOCK_THREADS);
        let slices = slices.min(resident / samples).max(1);
        let args = args::NormArgs {
            tiles: self.tiles(fused.tiles, fused.shape.extent),
            epilogue: self.epilogue(fused)?,
            source: self.view(source),
            norm: self.group_norm(layer, &[*source], fused.tiles, BLOCK_THREADS)?,
            slices: slices as i32,
            unused: 0,
        };
        self.launch("normalise", samples * slices, shared_bytes, &args)
    }

    /// Describes the norm of some `parts` to a block of `threads`. A launch comes first for any that has no moments.
    pub(super) fn group_norm(
        &mut self,
        norm: &GroupNorm,
        parts: &[Tensor],
        tiles: Tiles,
        threads: usize,
    ) -> Result<args::GroupNorm> {
        let mut tables = [MomentTable::zeroed(); _];
        let mut first_channel = 0;
        for (table, part) in tables.iter_mut().zip(parts) {
            let is_of_part = |moments: &&GatheredMoments| moments.tensor == *part && moments.tiles == tiles;
            *table = match self.moments.iter().find(is_of_part).filter(|_| has_whole_vectors(norm)) {
                Some(gathered) => MomentTable {
                    data: gathered.address,
                    chunks: (cells(part.shape.extent) / MOMENT_ROWS) as i32,
                    units: (part.shape.channels / VECTOR) as i32,
                    unit_shift: VECTOR.ilog2() as i32,
                    first_channel,
                },
                None => MomentTable { first_channel, ..self.channel_moments(part, tiles)? },
            };
            first_channel += part.shape.channels as i32;
        }
        Ok(args::GroupNorm {
            tables,
            weight: self.table(norm.weight.values())?,
            bias: self.table(norm.bias.values())?,
            epsilon: norm.epsilon,
            value_share: ((norm.width() * cells(parts[0].shape.extent)) as f64).recip(),
            groups: norm.groups as i32,
            width: norm.width() as i32,
            team_shift: (threads / norm.groups).max(1).ilog2() as i32,
            unused: 0,
        })
    }

    fn channel_moments(&mut self, source: &Tensor, tiles: Tiles) -> Result<MomentTable> {
        const CHANNELS_A_BLOCK: usize = 64;
        let (samples, area) = self.extent_of(tiles, source.shape.extent);
        let chunks = area.div_ceil(NORM_CHUNK_CELLS);
        let channels = source.shape.channels;
        let data = self.scratch(samples * chunks * channels * size_of::<Moments>())?;
        let table = MomentTable { data, chunks: chunks as i32, units: channels as i32, ..Zeroable::zeroed() };
        let args = args::MomentArgs { tiles: self.tiles(tiles, source.shape.extent), source: self.view(source), table };
        let blocks = samples * chunks * channels.div_ceil(CHANNELS_A_BLOCK);
        self.launch("channel_moments", blocks, BLOCK_THREADS * VECTOR * size_of::<Moments>(), &args)?;
        Ok(table)
    }

    /// Where a convolution is to leave the moments of its result, or null if no `later` GroupNorm can use them.
    pub(super) fn moments_for_norm(&mut self, fused: &FusedKernel, later: &[Kernel]) -> Result<u64> {
        let Some(&EpilogueOp::Store(tensor)) = fused.epilogue.last() else { return Ok(0) };
        let whole_chunks = cells(fused.shape.extent).is_multiple_of(MOMENT_ROWS) && fused.only_depth().is_none();
        let is_normalised = later.iter().any(|kernel| can_use_moments(kernel, tensor));
        if !whole_chunks || !is_normalised || matches!(fused.tiles, Tiles::Patches { .. }) {
            return Ok(0);
        }
        let (tiles, area) = self.extent_of(fused.tiles, fused.shape.extent);
        let address =
            self.scratch(tiles * area / MOMENT_ROWS * fused.shape.channels / VECTOR * size_of::<Moments>())?;
        self.moments.push(GatheredMoments { tensor, tiles: fused.tiles, address });
        Ok(address)
    }
}

/// A convolution sums whole vectors of channels, so its moments serve only a norm whose groups are made of those.
fn has_whole_vectors(norm: &GroupNorm) -> bool {
    norm.width().is_multiple_of(VECTOR)
}

fn can_use_moments(kernel: &Kernel, tensor: Tensor) -> bool {
    let Work::Fused(FusedKernel { main_op, .. }) = &kernel.work else { return false };
    main_op.group_norm().is_some_and(has_whole_vectors) && main_op.sources().contains(&tensor)
}
