//! How a budget finds its patches.

use std::fmt;
use std::str::FromStr;

use crate::error::Error;

/// What makes a patch difficult. It parses from its name in lower case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// The estimator's guess at the patch's error.
    #[default]
    Learned,
    /// The squared error that each step is forecast to remove. The model must have been trained to forecast.
    Gain,
    /// The norm of the equation's residual on the patch.
    Residual,
    /// The norm of the prediction's slope on the patch.
    Gradient,
    /// A seeded uniform draw.
    Random,
    /// The true error, which needs [`crate::Request::truth`].
    Oracle,
}

impl Policy {
    pub(crate) const ALL: [Self; 6] =
        [Self::Learned, Self::Gain, Self::Residual, Self::Gradient, Self::Random, Self::Oracle];
}

impl fmt::Display for Policy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|policy| policy.to_string() == text).ok_or_else(|| {
            let names = Self::ALL.map(|policy| policy.to_string()).join(", ");
            Error::Input(format!("`{text}` is not a policy; choose from {names}"))
        })
    }
}
