//! Errors, timings and the records that hold them.

pub mod answer;
pub mod bench;
pub mod classical;
pub mod compare;
pub mod contender;
pub mod eval;
pub mod figures;
pub mod frontier;
pub mod gas;
pub mod increment;
pub mod matching;
pub mod pairs;
pub mod profile;
pub mod record;
pub mod report;
pub mod residual_ratio;
pub mod rollouts;
pub mod scores;
pub mod solved;
mod spectrum;
pub mod statistics;
pub mod strategy;
pub mod test_set;
pub mod theory;
pub mod times;
