//! The one error type. Each message names the cause and, where there is one, the remedy.

use std::path::{Path, PathBuf};

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("{}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// What the operating system reported.
        source: std::io::Error,
    },
    /// The model file is damaged, or describes something that the engine cannot run.
    #[error("{0}")]
    Model(String),
    /// The input or the settings do not suit the model.
    #[error("{0}")]
    Input(String),
    /// The device is missing or too old, or reported a fault.
    #[error("{0}")]
    Device(String),
    /// The work does not fit in the device's memory.
    #[error("{0}")]
    Memory(String),
    /// The computation produced a value that is not finite, or failed a numerical check.
    #[error("{0}")]
    Numerical(String),
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self + '_ {
        |source| Self::Io { path: path.to_owned(), source }
    }

    pub(crate) fn interrupted() -> Self {
        Self::Device("the prediction was interrupted".into())
    }

    /// Says where a model or input error arose.
    pub(crate) fn within(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Model(message) => Self::Model(format!("{place}: {message}")),
            Self::Input(message) => Self::Input(format!("{place}: {message}")),
            other => other,
        }
    }
}

/// Refuses an input that is not what a model was trained for. If the user goes on `regardless`, it is a warning.
pub(crate) fn overridable(mismatch: String, regardless: bool) -> Result<String> {
    match regardless {
        true => Ok(mismatch),
        false => Err(Error::Input(format!("{mismatch}; to go on all the same, give `regardless` (--regardless)"))),
    }
}

/// Returns early with the named kind of error.
macro_rules! fail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::$kind(format!($($message)+)))
    };
}

/// Returns early with the named kind of error unless the condition holds. A comparison with NaN fails.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::error::fail!($kind, $($message)+);
        }
    };
}

pub(crate) use {ensure, fail};
