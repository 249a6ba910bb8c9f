//! The launches of a GroupNorm.

use bytemuck::Zeroable;

use super::args::{self, BLOCK_THREADS, MOMENT_ROWS, Moments, VECTOR};
use super::encode::Encoder;
use crate::compile::program::{FusedKernel, NORM_CHUNK_CELLS, Norm};
use crate::error::Result;

impl Encoder<'_> {
    pub(super) fn normalise(&mut self, fused: &FusedKernel, norm: &Norm) -> Result<()> {
        const CHANNELS_A_BLOCK: usize = 64;
        const CELLS_A_THREAD: usize = 4;
        let (samples, area) = self.extent_of(fused.tiles, fused.shape.extent);
        let channels = fused.shape.channels;
        let vectors = channels.div_ceil(VECTOR);
        let shared_bytes = BLOCK_THREADS * size_of::<Moments>() + 2 * vectors * VECTOR * size_of::<f32>();
        // Each block of a sample repeats the last sums of its statistics, so no block is added that would have to wait.
        let resident = self.gpu.resident_blocks("normalise", BLOCK_THREADS, shared_bytes)?;
        let slices = (area.div_ceil(CELLS_A_THREAD) * vectors).div_ceil(BLOCK_THREADS);
        let slices = slices.min(resident / samples).max(1);
        let mut args = args::NormArgs {
            tiles: self.tiles(fused.tiles, fused.shape.extent),
            epilogue: self.epilogue(fused)?,
            source: self.view(&norm.source),
            weight: self.table(norm.weight.values())?,
            bias: self.table(norm.bias.values())?,
            epsilon: norm.epsilon,
            groups: norm.groups as i32,
            team: 1 << (BLOCK_THREADS / norm.groups).max(1).ilog2(),
            slices: slices as i32,
            ..Zeroable::zeroed()
        };
        if let Some(index) = self.moments.iter().position(|gathered| gathered.0 == norm.source.buffer) {
            (args.moments, args.chunks, args.units) =
                (self.moments.swap_remove(index).1, (area / MOMENT_ROWS) as i32, vectors as i32);
        } else {
            let chunks = area.div_ceil(NORM_CHUNK_CELLS);
            args.moments = self.scratch(samples * chunks * channels * size_of::<Moments>())?;
            (args.chunks, args.units) = (chunks as i32, channels as i32);
            let blocks = samples * chunks * channels.div_ceil(CHANNELS_A_BLOCK);
            self.launch("channel_moments", blocks, BLOCK_THREADS * VECTOR * size_of::<Moments>(), &args)?;
        }
        self.launch("normalise", samples * slices, shared_bytes, &args)
    }
}
