//! Errors, timings and the records that hold them.

pub mod bench;
pub mod metrics;
pub mod test_set;
