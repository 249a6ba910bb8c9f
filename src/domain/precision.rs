//! The precisions that networks run in.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, fail};

/// The precision of the networks' operands. Sums, fields, residuals and statistics are always f32 or wider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Tensor cores; the default on a GPU.
    F16,
    /// Tensor cores, with the range of f32 and three bits less precision than f16.
    Bf16,
    /// The only precision on the CPU.
    F32,
}

impl Precision {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
        })
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "f16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            "f32" => Ok(Self::F32),
            _ => fail!(Input, "the precision must be f16, bf16 or f32"),
        }
    }
}
