//! The devices that run programs.

pub mod cpu;
pub mod cuda;
mod gemm;
pub mod reference;

use std::sync::Arc;

use crate::compile::Target;
use crate::compile::program::{BufferId, Program};
use crate::error::Result;

/// A backend serves one model, whose weights it prepares once and shares among that model's programs. All of
/// them run in one arena.
pub trait Backend: Send {
    /// Names the hardware.
    fn describe(&self) -> String;

    fn target(&self) -> Target;

    /// Prepares a program and returns its slot. Slots count up from zero.
    fn load(&mut self, program: Arc<Program>) -> Result<usize>;

    /// Frees every slot.
    fn unload(&mut self);

    /// Writes the inputs, runs the program in `slot`, and reads the outputs.
    fn run(&mut self, slot: usize, transfers: &mut Transfers<'_>) -> Result<()>;

    /// Runs the program in `slot` and times it, without the copies.
    fn time(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<Timing>;

    /// Measures the multiply-add ceiling in FLOP/s, where the backend has one worth comparing with.
    fn peak_flops(&mut self) -> Result<Option<f64>>;
}

/// The 32-bit words of each input port.
pub type Inputs<'a> = [(BufferId, &'a [u32])];

pub struct Transfers<'a> {
    pub inputs: &'a Inputs<'a>,
    pub outputs: Vec<(BufferId, &'a mut [u32])>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    /// All that follows the base.
    pub refine_ms: f64,
    pub total_ms: f64,
}
