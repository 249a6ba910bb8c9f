//! How hard a prediction works.

use crate::domain::Array;

/// A job owns its `Depths`, and a request borrows them.
#[derive(Clone, Copy, Debug)]
pub enum Effort<Depths = Array<u32>> {
    /// The model's own depth, or else its own budget.
    Default,
    Budget(f64),
    Tolerance(f64),
    Uniform(usize),
    /// `[sample, *patches]`.
    Depths(Depths),
}
