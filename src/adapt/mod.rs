//! Adaptive refinement: the patch grid, the allocation of a budget, and the packed schedule.

pub mod allocate;
pub mod carry;
pub mod forecast;
pub mod grid;
pub mod order;
pub mod policy;
pub mod region;
pub mod score;
pub mod synthetic;
pub mod windows;
