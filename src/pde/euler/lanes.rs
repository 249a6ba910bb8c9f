//! A vector of floats with the arithmetic of one.
//!
//! No operation is fused or reordered, so every instruction set gives the same bits.

use std::ops::{Add, Div, Mul, Sub};

use pulp::Simd;

/// The floats in the widest vector.
pub const MAX_LANES: usize = 16;

#[derive(Clone, Copy)]
pub struct Lanes<S: Simd> {
    simd: S,
    values: S::f32s,
}

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    pub fn all(simd: S, value: f32) -> Self {
        Self { simd, values: simd.splat_f32s(value) }
    }

    /// The same value in every lane of a vector like this one.
    #[inline(always)]
    pub fn filled(self, value: f32) -> Self {
        Self::all(self.simd, value)
    }

    #[inline(always)]
    pub fn load(simd: S, values: &[f32], first: usize) -> Self {
        Self { simd, values: S::as_simd_f32s(&values[first..][..S::F32_LANES]).0[0] }
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f32], first: usize) {
        S::as_mut_simd_f32s(&mut values[first..][..S::F32_LANES]).0[0] = self.values;
    }

    #[inline(always)]
    pub fn floats(&self) -> &[f32] {
        bytemuck::cast_slice(std::slice::from_ref(&self.values))
    }

    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        Self { values: self.simd.min_f32s(self.values, other.values), ..self }
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self { values: self.simd.max_f32s(self.values, other.values), ..self }
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self { values: self.simd.sqrt_f32s(self.values), ..self }
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $instruction:ident),*) => {$(
        impl<S: Simd> $name for Lanes<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self { values: self.simd.$instruction(self.values, other.values), ..self }
            }
        }

        impl<S: Simd> $name<Lanes<S>> for f32 {
            type Output = Lanes<S>;

            #[inline(always)]
            fn $method(self, other: Lanes<S>) -> Lanes<S> {
                other.filled(self).$method(other)
            }
        }
    )*};
}

operators!(Add add add_f32s, Sub sub sub_f32s, Mul mul mul_f32s, Div div div_f32s);
