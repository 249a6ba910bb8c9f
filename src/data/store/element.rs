//! The types of stored numbers, and their conversion to f32.

use std::{fmt, io};

use super::packing::Packing;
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
    pub const F32: Self = Self { class: Class::Float, bytes: 4, big_endian: false };
    pub const F64: Self = Self { bytes: 8, ..Self::F32 };

    /// Returns `None` if there is no such type.
    pub fn new(class: Class, bytes: usize, big_endian: bool) -> Option<Self> {
        let sizes: &[usize] = match class {
            Class::Float => &[2, 4, 8],
            Class::Int | Class::Uint => &[1, 2, 4, 8],
            Class::Bool => &[1],
            Class::Complex => &[8, 16],
        };
        sizes.contains(&bytes).then_some(Self { class, bytes, big_endian })
    }

    /// The values that the stored bytes stand for.
    pub fn decode(self, stored: &[u8], packing: &Packing) -> io::Result<Vec<f32>> {
        // Most arrays are not packed, and this loop vectorises.
        if *packing == Packing::default() {
            return self.convert(stored, |number| number as f32);
        }
        self.convert(stored, |number| packing.unpack(number) as f32)
    }

    pub fn decode_exactly(self, stored: &[u8], packing: &Packing) -> io::Result<Vec<f64>> {
        self.convert(stored, |number| packing.unpack(number))
    }

    /// The stored numbers in full, as an attribute needs them.
    pub fn numbers(self, stored: &[u8]) -> io::Result<Vec<f64>> {
        self.convert(stored, |number| number)
    }

    fn convert<T>(self, stored: &[u8], finish: impl Fn(f64) -> T) -> io::Result<Vec<T>> {
        match (self.class, self.bytes) {
            (Class::Complex, bytes) => {
                let parts = Self { class: Class::Float, bytes: bytes / 2, ..self };
                let parts = parts.decode(stored, &Packing::default())?;
                let part = |which: usize| parts.iter().copied().skip(which).step_by(2);
                Ok(really_real(part(0).collect(), part(1))?.into_iter().map(|real| finish(real.into())).collect())
            }
            (Class::Float, 2) => self.each(stored, |bytes| finish(half::f16::from_le_bytes(bytes).into())),
            (Class::Float, 4) => self.each(stored, |bytes| finish(f32::from_le_bytes(bytes).into())),
            (Class::Float, _) => self.each(stored, |bytes| finish(f64::from_le_bytes(bytes))),
            (Class::Int, 1) => self.each(stored, |bytes| finish(i8::from_le_bytes(bytes).into())),
            (Class::Int, 2) => self.each(stored, |bytes| finish(i16::from_le_bytes(bytes).into())),
            (Class::Int, 4) => self.each(stored, |bytes| finish(i32::from_le_bytes(bytes).into())),
            (Class::Int, _) => self.each(stored, |bytes| finish(i64::from_le_bytes(bytes) as f64)),
            (Class::Uint, 1) => self.each(stored, |[byte]| finish(byte.into())),
            (Class::Uint, 2) => self.each(stored, |bytes| finish(u16::from_le_bytes(bytes).into())),
            (Class::Uint, 4) => self.each(stored, |bytes| finish(u32::from_le_bytes(bytes).into())),
            (Class::Uint, _) => self.each(stored, |bytes| finish(u64::from_le_bytes(bytes) as f64)),
            (Class::Bool, _) => self.each(stored, |[byte]| finish((byte != 0).into())),
        }
    }

    fn each<const BYTES: usize, T>(
        self,
        stored: &[u8],
        from_little_endian: impl Fn([u8; BYTES]) -> T,
    ) -> io::Result<Vec<T>> {
        let convert = |mut bytes: [u8; BYTES]| {
            if self.big_endian {
                bytes.reverse();
            }
            from_little_endian(bytes)
        };
        let mut values = Vec::new();
        values.try_reserve_exact(stored.len() / BYTES)?;
        values.extend(stored.as_chunks().0.iter().copied().map(convert));
        Ok(values)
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
