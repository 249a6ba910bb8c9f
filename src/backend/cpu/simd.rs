//! The instruction sets. Kernels are written once, over [`pulp::Simd`], and compiled for each.

use std::sync::atomic::{Ordering, compiler_fence};

use pulp::{Arch, Simd, WithSimd};

use super::denormals::Flushed;

/// An instruction set that this CPU is known to have.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    arch: Arch,
    name: &'static str,
}

impl Isa {
    /// Fastest first. The last is plain scalar code, which every CPU has.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let vector =
            [(pulp::x86::V4::try_new().map(Arch::V4), "AVX-512"), (pulp::x86::V3::try_new().map(Arch::V3), "AVX2")];
        #[cfg(target_arch = "aarch64")]
        let vector = [(pulp::aarch64::Neon::try_new().map(Arch::Neon), "NEON")];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let vector = [];
        let all = vector.into_iter().chain([(Some(Arch::Scalar), "scalar")]);
        all.filter_map(|(arch, name)| Some(Self { arch: arch?, name })).collect()
    }

    pub fn fastest() -> Self {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    /// Floats in a vector.
    pub(super) fn lanes(self) -> usize {
        self.dispatch(Sizes).0
    }

    /// Vectors of output channels in the convolution's register tile.
    pub(super) fn tile_vectors(self) -> usize {
        self.dispatch(Sizes).1
    }

    #[inline(always)]
    pub(super) fn dispatch<Task: WithSimd>(self, task: Task) -> Task::Output {
        let _denormals = Flushed::new();
        self.arch.dispatch(task)
    }
}

struct Sizes;

impl WithSimd for Sizes {
    type Output = (usize, usize);

    fn with_simd<S: Simd>(self, _: S) -> Self::Output {
        (S::F32_LANES, tile_vectors::<S>())
    }
}

/// Six cells times this many vectors of sums, the weights and one broadcast value fit in the registers.
pub const fn tile_vectors<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// Floats as vectors. The length must be a multiple of the lanes.
#[inline(always)]
pub fn vectors<S: Simd>(floats: &[f32]) -> &[S::f32s] {
    S::as_simd_f32s(floats).0
}

#[inline(always)]
pub fn vectors_mut<S: Simd>(floats: &mut [f32]) -> &mut [S::f32s] {
    S::as_mut_simd_f32s(floats).0
}

#[inline(always)]
pub fn dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let (left, left_rest) = S::as_simd_f32s(left);
    let (right, right_rest) = S::as_simd_f32s(right);
    let mut sum = simd.splat_f32s(0.0);
    for (&left, &right) in left.iter().zip(right) {
        sum = simd.mul_add_e_f32s(left, right, sum);
    }
    left_rest.iter().zip(right_rest).fold(simd.reduce_sum_f32s(sum), |sum, (left, right)| sum + left * right)
}

/// Replaces each of `values` by a function of it and its operand. The compiler's own vector loop starts at 64 values,
/// and a line of a patch or a brick is shorter.
#[inline(always)]
pub fn update(values: &mut [f32], operands: &[f32], function: impl Fn(f32, f32) -> f32) {
    let (operands, last_operands) = operands[..values.len()].as_chunks::<8>();
    let (values, last_values) = values.as_chunks_mut::<8>();
    for (values, operands) in values.iter_mut().zip(operands) {
        compiler_fence(Ordering::SeqCst);
        let before = *values;
        let operands = *operands;
        *values = std::array::from_fn(|lane| function(before[lane], operands[lane]));
    }
    for (value, &operand) in last_values.iter_mut().zip(last_operands) {
        compiler_fence(Ordering::SeqCst);
        *value = function(*value, operand);
    }
}

/// Asks for a cache line to be brought into L2. Any address will do, since nothing is read.
#[inline(always)]
pub fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
