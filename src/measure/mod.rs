//! Errors, timings and the verdicts that follow from them. `docs/measuring.md` defines each figure.
//!
//! A [`study::Study`] runs each [`strategy::Strategy`] on a test set, which gives one [`record::Row`] for each. Rows
//! are set against each other by [`matching`] alone, and [`verdict`] says what may be claimed of a match.

pub mod bench;
pub mod classical;
pub mod compare;
pub mod diagnosis;
pub mod errors;
pub mod figures;
pub mod frontier;
mod horizons;
pub mod matching;
pub mod physical;
pub mod profile;
pub mod record;
pub mod report;
pub mod scores;
pub mod solved;
mod spectrum;
mod statistics;
pub mod strategy;
pub mod study;
mod tally;
pub mod test_set;
#[cfg(test)]
mod tests;
pub mod theory;
pub mod timer;
pub mod times;
pub mod verdict;
