//! Adaptive refinement: policies, the allocation of a budget, and the packed schedule.

pub mod allocate;
pub mod carry;
pub mod control;
pub mod forecast;
pub mod order;
pub mod policy;
pub mod score;
pub mod synthetic;
pub mod windows;
