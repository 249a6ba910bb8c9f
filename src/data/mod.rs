//! Users' arrays and the files that hold them.

mod array;
mod fields;
mod numpy;
mod output;
mod spool;

pub use array::{Array, element_count};
pub use fields::{FieldFile, FieldKind, SOLUTION};
pub use numpy::{NpzWriter, NumpyFile};
pub use output::Destination;
pub use spool::Spool;
