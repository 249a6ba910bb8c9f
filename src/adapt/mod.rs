//! Adaptive refinement: policies, the allocation of a budget, and the packed schedule.

pub mod allocate;
pub mod carry;
pub mod control;
pub mod forecast;
pub mod order;
pub mod policy;
pub mod rings;
pub mod score;
pub mod surroundings;
pub mod synthetic;
pub mod windows;

/// Draws in f64 and rounds, since proptest's sampler of f32 ranges now and then fails one of its own assertions.
#[cfg(test)]
fn within(range: std::ops::Range<f64>) -> impl proptest::strategy::Strategy<Value = f32> {
    proptest::strategy::Strategy::prop_map(range, |value| value as f32)
}
