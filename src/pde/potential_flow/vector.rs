//! Vectors in three dimensions.

use std::ops::{Add, Mul, Sub};

use crate::random::Stream;

#[derive(Clone, Copy, Default)]
pub struct Vector(pub [f64; 3]);

impl Vector {
    /// A unit vector, with all directions equally likely.
    pub fn random_direction(random: &mut Stream) -> Self {
        Self([(); 3].map(|()| random.normal())).unit()
    }

    pub fn dot(self, other: Self) -> f64 {
        self.0[0] * other.0[0] + self.0[1] * other.0[1] + self.0[2] * other.0[2]
    }

    pub fn length(self) -> f64 {
        self.dot(self).sqrt()
    }

    pub fn unit(self) -> Self {
        self * self.length().recip()
    }

    /// Combines the two vectors axis by axis.
    pub fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self([combine(self.0[0], other.0[0]), combine(self.0[1], other.0[1]), combine(self.0[2], other.0[2])])
    }

    /// The part that is perpendicular to a unit `normal`.
    pub fn tangential(self, normal: Self) -> Self {
        self - normal * self.dot(normal)
    }

    /// Two unit vectors that are perpendicular to this unit vector and to each other.
    pub fn tangents(self) -> [Self; 2] {
        let axis = if self.0[0].abs() < 0.7 { [1.0, 0.0, 0.0] } else { [0.0, 1.0, 0.0] };
        let first = Self(axis).tangential(self).unit();
        let cross = |i: usize, j: usize| self.0[i] * first.0[j] - self.0[j] * first.0[i];
        [first, Self([cross(1, 2), cross(2, 0), cross(0, 1)])]
    }
}

impl Add for Vector {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, f64::add)
    }
}

impl Sub for Vector {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, f64::sub)
    }
}

impl Mul<f64> for Vector {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        self.zip(Self([factor; 3]), f64::mul)
    }
}
