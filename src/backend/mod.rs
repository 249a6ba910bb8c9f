//! The devices that run programs.

mod bundles;
pub mod cpu;
pub mod cuda;
mod gemm;
pub mod reference;

use std::sync::Arc;

use serde::Serialize;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::compile::Target;
use crate::compile::cost::Load;
use crate::compile::program::{BufferId, Part, Program};
use crate::domain::{DeviceArray, InputLayout};
use crate::error::Result;

/// A backend serves one model, whose weights it prepares once and shares among that model's programs. All of
/// them run in one arena.
pub trait Backend: Send {
    fn hardware(&self) -> Hardware;

    fn target(&self) -> Target;

    /// The bytes that the device could still allocate.
    fn free_bytes(&self) -> Result<usize> {
        let host =
            System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
        // A container's files in the page cache count as used, but give way.
        let container = host.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        Ok(host.available_memory().min(container) as usize)
    }

    /// Prepares a program and returns its slot. Slots count up from zero.
    fn load(&mut self, program: Arc<Program>) -> Result<usize>;

    /// Has a run ask `interrupted` now and then whether to give up, if the device can stop in the middle of one.
    fn watch(&mut self, _interrupted: fn() -> bool) {}

    /// Frees every slot.
    fn unload(&mut self);

    fn write(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<()>;

    /// Runs a part of the program in `slot` on what the arena holds. It may return before that is done.
    fn launch(&mut self, slot: usize, part: Part) -> Result<()>;

    /// Waits for the outputs.
    fn read(&mut self, slot: usize, outputs: &mut Outputs<'_>) -> Result<()>;

    /// Waits for the device, and returns all that a buffer holds. An internal buffer is valid only just after the
    /// kernel that wrote it.
    fn peek(&mut self, slot: usize, buffer: BufferId) -> Result<Vec<f64>>;

    fn run(&mut self, slot: usize, inputs: &Inputs<'_>, outputs: &mut Outputs<'_>) -> Result<()> {
        self.write(slot, inputs)?;
        self.launch(slot, Part::Whole)?;
        self.read(slot, outputs)
    }

    /// The way to overlap copies with compute, where there are copies.
    fn transfer_slots(&mut self) -> Option<&mut dyn TransferSlots> {
        None
    }

    /// The way to work on a caller's device memory, where there is such memory.
    fn resident(&mut self) -> Option<&mut dyn Resident> {
        None
    }

    /// Runs the program in `slot` and times it.
    fn time(&mut self, slot: usize, inputs: &Inputs<'_>, conditions: Conditions) -> Result<Timing>;

    /// Runs the program in `slot` and times each of its kernels, in milliseconds.
    fn time_kernels(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<Vec<f64>>;

    /// How each kernel of a program that has run is carried out.
    fn executions(&self, slot: usize, load: Load<'_>) -> Vec<Execution>;

    /// Measures the device's limits, where it has ones worth comparing with.
    fn ceilings(&mut self) -> Result<Option<Ceilings>>;
}

/// How many predictions can be in flight.
pub const TRANSFER_SLOTS: usize = 2;

/// While one transfer slot computes, the other's inputs and outputs travel.
pub trait TransferSlots {
    /// Starts the program in `slot`. Any result that the transfer slot still holds is dropped.
    fn send(&mut self, transfer: usize, slot: usize, inputs: &Inputs<'_>) -> Result<()>;

    /// Waits for the `program` that was last sent on the transfer slot.
    fn receive(&mut self, transfer: usize, program: &Program, outputs: &mut Outputs<'_>) -> Result<()>;
}

/// The fields stay on the device.
pub trait Resident {
    /// Starts the program in `slot`.
    ///
    /// # Safety
    /// Each address must be of memory as large as its port, and the stream must be live, all in this device's context.
    unsafe fn enqueue(&mut self, slot: usize, handover: &Handover<'_>) -> Result<()>;

    /// Waits for the outputs of the `program` that was last enqueued, and returns whether its prediction is finite.
    fn finish(&mut self, program: &Program, outputs: &mut Outputs<'_>) -> Result<bool>;

    /// Has the device look whether that program's prediction and estimate are finite, and does not wait.
    fn look_later(&mut self, program: &Program) -> Result<()>;

    /// Whether all was finite that the device has looked at since this last said no.
    fn were_finite(&mut self, waits: bool) -> Result<bool>;
}

pub struct Handover<'a> {
    pub inputs: &'a Inputs<'a>,
    /// The ports that are filled from the caller's arrays.
    pub resident: &'a [(BufferId, &'a DeviceArray)],
    pub output: &'a DeviceArray,
    /// The caller's `CUstream`.
    pub stream: *mut std::ffi::c_void,
}

pub struct Inputs<'a> {
    /// The 32-bit words of the ports that change.
    pub ports: Vec<(BufferId, &'a [u32])>,
    /// The same program has just run, and its prediction becomes the input's newest frame without leaving the device.
    pub feeds_back: Option<InputLayout>,
    /// The prediction must stay on the device, since the next run may feed it back.
    pub is_kept: bool,
}

pub type Outputs<'a> = [(BufferId, &'a mut [u32])];

#[derive(Clone, Debug, Default, Serialize)]
pub struct Hardware {
    #[serde(rename = "hardware")]
    pub name: String,
    pub driver: Option<String>,
    /// A GPU's greatest clocks, or a CPU's present one.
    pub clock_mhz: Option<u64>,
    pub memory_clock_mhz: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    /// The caches are flushed before each part that is timed.
    pub cold: bool,
    /// A GPU launches the kernels one by one.
    pub no_graph: bool,
}

/// Only `copy_ms` has the copies between host and device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    /// All that follows the base.
    pub refine_ms: f64,
    pub total_ms: f64,
    pub copy_ms: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Execution {
    /// The device's kernels or algorithm.
    pub method: String,
    pub launches: usize,
    /// The multiplies and adds of a convolution as it really runs: with padding, or the fewer of Winograd's method.
    pub flops: Option<u64>,
    /// The blocks that have work, for a GPU's convolution.
    pub working_blocks: Option<usize>,
}

/// Each is for one second.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ceilings {
    #[serde(rename = "peak_flops")]
    pub flops: f64,
    #[serde(rename = "peak_bytes")]
    pub bytes: f64,
}

/// The host's time for `work`.
fn milliseconds(work: impl FnOnce()) -> f64 {
    let start = std::time::Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}
