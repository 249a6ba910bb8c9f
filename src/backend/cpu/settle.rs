//! The end of a repeated step: how far each running sample's latent has moved.

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::parallel_for;
use super::simd::{Isa, vectors, vectors_mut};
use super::walk::{sample_of, tile_count};
use crate::compile::program::{Settle, Status, Tiles};
use crate::domain::cells;

pub fn run(isa: Isa, memory: &Memory<'_>, &Settle { latents, estimate }: &Settle) {
    let schedule = memory.schedule();
    let tolerance = memory.control().tolerance;
    let note = |sample: usize, change: f32, starts: bool| {
        let words = [schedule.depths, estimate.difficulty.buffer, estimate.depths, estimate.status];
        // SAFETY: each item has its own sample, and these are different buffers.
        let [runs, last, steps, status] = words.map(|id| unsafe { &mut memory.buffer::<u32>(id).write(sample, 1)[0] });
        (*runs, *last) = ((starts || change > tolerance).into(), change.to_bits());
        *steps = if starts { 0 } else { *steps + 1 };
        *status = if *runs > 0 { Status::OutOfReach } else { Status::Allocated } as u32;
    };
    let Some([latent, next]) = latents else { return (0..schedule.samples).for_each(|sample| note(sample, 0.0, true)) };
    let length = latent.strides().sample;
    let channels = latent.shape.channels;
    parallel_for(tile_count(memory, Tiles::Running), 8 * length, &|tile| {
        let sample = sample_of(memory, Tiles::Running, tile);
        // SAFETY: each item has its own sample.
        let old = unsafe { memory.buffer(latent.buffer).write(sample * length, length) };
        let new = memory.buffer(next.buffer).read(sample * length, length);
        let pitch = length / cells(latent.shape.extent);
        let [moved, size] = isa.dispatch(Replace { old, new, channels, pitch });
        note(sample, if moved == 0.0 { 0.0 } else { (moved / size).sqrt() as f32 }, false);
    });
}

/// Copies a latent, and gives the sums of the squares of its change and of itself.
struct Replace<'a> {
    old: &'a mut [f32],
    new: &'a [f32],
    channels: usize,
    pitch: usize,
}

impl WithSimd for Replace<'_> {
    type Output = [f64; 2];

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> [f64; 2] {
        // The cells that are summed in f32.
        const CHUNK: usize = 256;
        let (mut totals, across) = ([0.0; 2], self.pitch / S::F32_LANES);
        let chunks = vectors_mut::<S>(self.old).chunks_mut(CHUNK * across);
        for (old, new) in chunks.zip(vectors::<S>(self.new).chunks(CHUNK * across)) {
            for vector in 0..across {
                let mut sums = [simd.splat_f32s(0.0); 2];
                for index in (vector..new.len()).step_by(across) {
                    let change = simd.sub_f32s(new[index], std::mem::replace(&mut old[index], new[index]));
                    sums = [
                        simd.mul_add_e_f32s(change, change, sums[0]),
                        simd.mul_add_e_f32s(new[index], new[index], sums[1]),
                    ];
                }
                for (total, sum) in totals.iter_mut().zip(sums.chunks(1)) {
                    let real = bytemuck::cast_slice::<_, f32>(sum).iter().take(self.channels - vector * S::F32_LANES);
                    *total += real.map(|&lane| f64::from(lane)).sum::<f64>();
                }
            }
        }
        totals
    }
}
