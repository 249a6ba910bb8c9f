//! The types of stored numbers, and their conversion to f32.

use std::{fmt, io};

use super::unsupported;

/// An imaginary part under this share of the largest real one is the rounding error of an inverse FFT.
const ROUNDING: f32 = 1e-5;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Float,
    Int,
    Uint,
    Bool,
    /// A real and an imaginary float.
    Complex,
}

#[derive(Clone, Copy)]
pub struct Element {
    pub class: Class,
    pub bytes: usize,
    pub big_endian: bool,
}

impl Element {
    /// Unless there is no such type.
    pub fn new(class: Class, bytes: usize, big_endian: bool) -> Option<Self> {
        let sizes: &[usize] = match class {
            Class::Float => &[2, 4, 8],
            Class::Int | Class::Uint => &[1, 2, 4, 8],
            Class::Bool => &[1],
            Class::Complex => &[8, 16],
        };
        sizes.contains(&bytes).then_some(Self { class, bytes, big_endian })
    }

    pub fn decode(self, stored: &[u8]) -> io::Result<Vec<f32>> {
        Ok(match (self.class, self.bytes) {
            (Class::Complex, bytes) => {
                let parts = Self { class: Class::Float, bytes: bytes / 2, ..self }.decode(stored)?;
                let part = |which: usize| parts.iter().copied().skip(which).step_by(2);
                really_real(part(0).collect(), part(1))?
            }
            (Class::Float, 2) => self.each(stored, |bytes| half::f16::from_le_bytes(bytes).to_f32()),
            (Class::Float, 4) => self.each(stored, f32::from_le_bytes),
            (Class::Float, _) => self.each(stored, |bytes| f64::from_le_bytes(bytes) as f32),
            (Class::Int, 1) => self.each(stored, |bytes| i8::from_le_bytes(bytes).into()),
            (Class::Int, 2) => self.each(stored, |bytes| i16::from_le_bytes(bytes).into()),
            (Class::Int, 4) => self.each(stored, |bytes| i32::from_le_bytes(bytes) as f32),
            (Class::Int, _) => self.each(stored, |bytes| i64::from_le_bytes(bytes) as f32),
            (Class::Uint, 1) => self.each(stored, |[byte]| byte.into()),
            (Class::Uint, 2) => self.each(stored, |bytes| u16::from_le_bytes(bytes).into()),
            (Class::Uint, 4) => self.each(stored, |bytes| u32::from_le_bytes(bytes) as f32),
            (Class::Uint, _) => self.each(stored, |bytes| u64::from_le_bytes(bytes) as f32),
            (Class::Bool, _) => self.each(stored, |[byte]| (byte != 0).into()),
        })
    }

    fn each<const BYTES: usize>(self, stored: &[u8], from_little_endian: impl Fn([u8; BYTES]) -> f32) -> Vec<f32> {
        let convert = |mut bytes: [u8; BYTES]| {
            if self.big_endian {
                bytes.reverse();
            }
            from_little_endian(bytes)
        };
        stored.as_chunks().0.iter().copied().map(convert).collect()
    }
}

impl fmt::Display for Element {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.class {
            Class::Float => "float",
            Class::Int => "int",
            Class::Uint => "uint",
            Class::Complex => "complex",
            Class::Bool => return formatter.write_str("bool"),
        };
        write!(formatter, "{name}{}", 8 * self.bytes)
    }
}

/// The real parts, if the imaginary ones are only rounding errors.
pub fn really_real(real: Vec<f32>, mut imaginary: impl Iterator<Item = f32>) -> io::Result<Vec<f32>> {
    let limit = ROUNDING * real.iter().fold(0.0, |largest, value| value.abs().max(largest));
    match imaginary.find(|part| part.abs() > limit || part.is_nan()) {
        None => Ok(real),
        Some(part) => Err(unsupported(format!("a value has the imaginary part {part}; save real numbers"))),
    }
}
