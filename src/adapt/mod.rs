//! Adaptive refinement: the patch grid, the allocation of a budget, and the packed schedule.

pub mod allocate;
pub mod grid;
pub mod order;
pub mod synthetic;
pub mod windows;
