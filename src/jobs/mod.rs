//! Rollouts whose inputs come from files, and whose results go to files.

pub mod feed;
pub mod frames;
mod streamed;
