//! Moves between quads, which are four consecutive floats, and four vectors that each hold one float of every quad.

use pulp::Simd;

pub const QUAD: usize = 4;

/// The quad that pulp's shuffles put in a lane. The compiler works it out, since all of this is constant.
#[inline(always)]
fn quad_in<S: Simd>(simd: S, lane: usize) -> usize {
    let mut numbers = [simd.splat_f32s(0.0); QUAD];
    for (number, quad) in floats_mut::<S>(&mut numbers).as_chunks_mut::<QUAD>().0.iter_mut().enumerate() {
        *quad = [f32::from_bits(number as u32); QUAD];
    }
    floats_mut::<S>(&mut simd.deinterleave_shfl_f32s(numbers))[lane].to_bits() as usize
}

#[inline(always)]
fn floats_mut<S: Simd>(vectors: &mut [S::f32s; QUAD]) -> &mut [f32] {
    bytemuck::cast_slice_mut(vectors)
}

/// Lane i of the results holds the quad at `i * stride` in `floats`.
#[inline(always)]
pub fn gather<S: Simd>(simd: S, floats: &[f32], stride: usize) -> [S::f32s; QUAD] {
    let mut vectors = [simd.splat_f32s(0.0); QUAD];
    for lane in (0..S::F32_LANES).rev() {
        let quad = &mut floats_mut::<S>(&mut vectors)[QUAD * quad_in(simd, lane)..][..QUAD];
        quad.copy_from_slice(&floats[lane * stride..][..QUAD]);
    }
    simd.deinterleave_shfl_f32s(vectors)
}

/// The inverse of [`gather`].
#[inline(always)]
pub fn scatter<S: Simd>(simd: S, vectors: [S::f32s; QUAD], floats: &mut [f32], stride: usize) {
    let mut vectors = simd.interleave_shfl_f32s(vectors);
    for lane in (0..S::F32_LANES).rev() {
        let quad = &floats_mut::<S>(&mut vectors)[QUAD * quad_in(simd, lane)..][..QUAD];
        floats[lane * stride..][..QUAD].copy_from_slice(quad);
    }
}
