//! Users' arrays and the files that hold them. `docs/data.md` describes the layouts and the flags.
//!
//! A format in `store` lists arrays and reads blocks of them. The user's `selection`, the names of their `dimensions`,
//! a `layout` or their shapes say what their axes mean. A [`DataSet`] joins the chosen fields, and checks them against
//! a model's `requirements`. Its channels are paired with the model's by `matching` their `names`, and its cells and
//! times must be in `agreement` with the model's. A `result` carries the labels on.

mod agreement;
mod archive;
mod arrange;
mod axes;
mod channels;
mod choose_arrays;
mod choose_axes;
mod describe;
mod dimensions;
mod field;
mod findings;
mod forcing;
mod guess_axes;
mod layout;
mod matching;
mod metadata;
mod names;
mod open;
mod parameters;
mod requirements;
pub mod result;
mod rows;
mod samples;
mod selection;
mod set;
mod spool;
mod store;
mod time_step;
mod units;

pub use archive::{Archive, ArchivePath, Kind, Stored};
pub use field::PIECE_VALUES;
pub use metadata::Coordinate;
pub use requirements::{Needs, Purpose, SLACK};
pub use rows::Rows;
pub use selection::{Selection, positive};
pub use set::{DataSet, Source};
pub use spool::Spool;
pub use store::{Attribute, DataFile, ForeignArray, ForeignFile};

/// The array that `atca solve` writes: `[sample, time, channel, *space]`.
pub const SOLUTION: &str = "solution";
/// The arrays of a steady problem whose solution is stored apart from its input.
pub(crate) const INPUT_AND_TARGET: [&str; 2] = ["input", "target"];
