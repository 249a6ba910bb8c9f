//! Errors, timings and the records that hold them.

pub mod bench;
pub mod compare;
pub mod contender;
pub mod metrics;
pub mod profile;
pub mod record;
pub mod test_set;
pub mod times;
