//! The CUDA backend. A prediction is one copy in, one graph launch, and one copy out.

mod args;
mod blocks;
mod bound;
mod chain;
mod choice;
pub mod context;
mod conv;
mod edges;
mod encode;
mod encoder;
mod fused;
pub mod gpu;
mod graph;
mod norm;
mod operations;
mod patches;
mod peak;
mod physics;
mod ports;
mod products;
mod replay;
mod resident;
mod schedule;
mod single_cells;
mod staged;
mod stopwatch;
mod tabled;
mod tune;
mod weights;

use std::collections::HashMap;
use std::sync::Arc;

pub use blocks::BlockShape;
use cudarc::driver::CudaStream;
pub use replay::Submission;

use self::context::CallersContext;
use self::encode::Encoded;
use self::encoder::{Constants, Encoder};
use self::gpu::{Allocation, Gpu};
use self::ports::{Staging, TransferSlot, feed_back, span};
use self::replay::Replay;
use self::resident::Bridge;
use self::stopwatch::{Stopwatch, timing_event};
use self::tune::Tuning;
use super::{
    Backend, Ceilings, Conditions, Execution, Hardware, Inputs, Outputs, Resident, TRANSFER_SLOTS, Timing,
    TransferSlots,
};
use crate::compile::cost::Load;
use crate::compile::program::{BufferId, Element, Kernel, Part, Program, Role, Work};
use crate::compile::{Chaining, Target};
use crate::domain::Precision;
use crate::error::{Error, Result};

/// Departures from normal running. The self-test uses them to reach every path.
#[derive(Clone, Copy, Debug, Default)]
pub struct Variant {
    pub submission: Submission,
    pub tune: bool,
    pub block_shape: Option<BlockShape>,
    /// Every block shape runs in the kernel of the largest one, as it does on a short list that could have been long.
    pub widest_launch: bool,
    /// Whether a staged convolution's blocks have 64 columns wherever they can, or never.
    pub wide_staging: Option<bool>,
    /// The number of parts that every dense convolution splits K into.
    pub splits: Option<usize>,
    /// The number of blocks that share each allocation, however few its patches.
    pub schedule_slices: Option<usize>,
    /// The scheduler takes a launch for each pass, even where one would do.
    pub schedules_in_passes: bool,
    /// Each internal buffer is its own allocation, so that a memory checker sees an overrun between two.
    pub separate_buffers: bool,
}

/// Owns the graphs and all memory that they use. Fields drop in order, so the graphs go before the memory.
pub struct Cuda {
    transfer_slots: [Option<TransferSlot>; TRANSFER_SLOTS],
    programs: Vec<Loaded>,
    bridge: Option<Bridge>,
    arena: Allocation,
    constants: Constants,
    staging: Staging,
    /// Writing this empties the L2 cache.
    sweep: Option<Allocation>,
    stopwatch: Stopwatch,
    stream: Arc<CudaStream>,
    gpu: Arc<Gpu>,
    precision: Precision,
    variant: Variant,
    restored_last: Option<CallersContext>,
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self.restored_last = self.gpu.enter().ok();
        // A copy to the host's memory may still be in flight. If the wait fails, the GPU has stopped.
        let _ = self.were_finite(true);
    }
}

struct Loaded {
    program: Arc<Program>,
    /// Made on the first run, and again after the arena has moved.
    replay: Option<Replay>,
}

impl Loaded {
    fn replay(&mut self) -> &mut Replay {
        self.replay.as_mut().expect("the program is prepared")
    }
}

impl Cuda {
    pub fn new(gpu: &Arc<Gpu>, precision: Precision, variant: Variant) -> Result<Self> {
        let _callers = gpu.enter()?;
        let stream = gpu.context.new_stream()?;
        Ok(Self {
            transfer_slots: Default::default(),
            programs: Vec::new(),
            bridge: None,
            arena: Allocation::new(&stream, 0)?,
            constants: Constants {
                weights: HashMap::new(),
                fragments: HashMap::new(),
                matrices: HashMap::new(),
                tables: HashMap::new(),
                tuning: Tuning::open(gpu),
            },
            staging: Staging::new(gpu, 1)?,
            sweep: None,
            stopwatch: Stopwatch::new(gpu)?,
            stream,
            gpu: gpu.clone(),
            precision,
            variant,
            restored_last: None,
        })
    }

    /// Encodes the program in `slot` if need be.
    fn prepare(&mut self, slot: usize) -> Result<Arc<Program>> {
        let program = self.programs[slot].program.clone();
        if self.programs[slot].replay.is_some() {
            return Ok(program);
        }
        let mut addresses = Vec::new();
        let mut owned = Vec::new();
        for buffer in &program.buffers {
            let mut address = self.arena.address + buffer.offset as u64;
            if self.variant.separate_buffers && buffer.role == Role::Internal {
                let own = Allocation::new(&self.stream, buffer.bytes)?;
                address = own.address;
                owned.push(own);
            }
            addresses.push(address);
        }
        let mut encoder = Encoder {
            gpu: &self.gpu,
            stream: &self.stream,
            stopwatch: &self.stopwatch,
            precision: self.precision,
            variant: self.variant,
            program: &program,
            schedule: 0,
            addresses: &addresses,
            constants: &mut self.constants,
            owned: &mut owned,
            workspace: (0, 0),
            moments: Vec::new(),
            launches: Vec::new(),
            taken_kernels: 0,
        };
        let kernels = encoder.encode()?;
        self.constants.tuning.save()?;
        // SAFETY: the other addresses are in the constants and the arena. Replays are dropped before either is.
        self.programs[slot].replay = Some(unsafe { Replay::new(program.clone(), kernels, addresses, owned) });
        Ok(program)
    }

    fn time_part(&mut self, slot: usize, part: Part, conditions: Conditions) -> Result<f64> {
        let replay = self.programs[slot].replay();
        let submission = if conditions.no_graph { Submission::Kernels } else { self.variant.submission };
        if submission == Submission::Graph {
            replay.build_graphs(part)?;
        }
        if conditions.cold {
            let sweep =
                self.sweep.take().map_or_else(|| Allocation::new(&self.stream, 2 * self.gpu.cache_bytes), Ok)?;
            self.stream.memset_zeros(&mut self.sweep.insert(sweep).bytes)?;
        }
        self.stopwatch.time(&self.stream, || replay.launch(&self.stream, part, submission))
    }
}

impl Backend for Cuda {
    fn hardware(&self) -> Hardware {
        self.gpu.hardware.clone()
    }

    fn target(&self) -> Target {
        let stages = self.precision != Precision::F32 && self.variant.block_shape.is_none();
        Target {
            activation_bytes: self.precision.bytes(),
            channel_multiple: args::VECTOR,
            fuses: true,
            reads_planar: stages,
            joins_inputs: stages,
            chains: (stages && self.precision == Precision::F16 && self.gpu.shared_bytes >= chain::MAX_CHAIN_BYTES)
                .then_some(Chaining::OnChip),
            keeps_narrow_planar: false,
            trims_rings: false,
            max_transform_points: physics::MAX_TRANSFORM_POINTS,
        }
    }

    fn free_bytes(&self) -> Result<usize> {
        let _callers = self.gpu.enter()?;
        Ok(self.gpu.context.mem_get_info()?.0)
    }

    fn load(&mut self, program: Arc<Program>) -> Result<usize> {
        let _callers = self.gpu.enter()?;
        if program.arena_bytes > self.arena.bytes.len() {
            let too_large = |error| match error {
                Error::Memory(cause) => {
                    Error::Memory(format!("{cause} (this one needs {} MiB)", program.arena_bytes >> 20))
                }
                other => other,
            };
            let larger = Allocation::new(&self.stream, program.arena_bytes).map_err(too_large)?;
            self.programs.iter_mut().for_each(|loaded| loaded.replay = None);
            self.arena = larger;
        }
        if !self.staging.holds(&program) {
            self.staging = Staging::new(&self.gpu, span(&program, Role::Output).end)?;
        }
        self.programs.push(Loaded { program, replay: None });
        Ok(self.programs.len() - 1)
    }

    fn unload(&mut self) {
        let _callers = self.gpu.enter();
        self.programs.clear();
        self.constants.matrices.clear();
        self.constants.tables.clear();
    }

    fn write(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<()> {
        let _callers = self.gpu.enter()?;
        let program = self.prepare(slot)?;
        self.staging.fill(&program, inputs)?;
        feed_back(&self.gpu, &self.stream, &program, inputs, &self.arena)?;
        self.staging.upload(&self.stream, (&program, inputs), &mut self.arena)
    }

    fn launch(&mut self, slot: usize, part: Part) -> Result<()> {
        let _callers = self.gpu.enter()?;
        self.programs[slot].replay().launch(&self.stream, part, self.variant.submission)
    }

    fn read(&mut self, slot: usize, outputs: &mut Outputs<'_>) -> Result<()> {
        let _callers = self.gpu.enter()?;
        let program = &self.programs[slot].program;
        self.staging.download(&self.stream, program, &self.arena)?;
        self.stream.synchronize()?;
        self.staging.empty(program, outputs)
    }

    fn peek(&mut self, slot: usize, id: BufferId) -> Result<Vec<f64>> {
        let _callers = self.gpu.enter()?;
        let buffer = self.programs[slot].program.buffers[id.0];
        let bytes = self.programs[slot].replay().download(&self.stream, id, buffer.bytes)?;
        Ok(match buffer.element {
            Element::Activation => weights::widened(&bytes, self.precision),
            Element::F32 => weights::widened(&bytes, Precision::F32),
            Element::U32 => bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word).into()).collect(),
        })
    }

    fn transfer_slots(&mut self) -> Option<&mut dyn TransferSlots> {
        Some(self)
    }

    fn resident(&mut self) -> Option<&mut dyn Resident> {
        Some(self)
    }

    fn time(&mut self, slot: usize, inputs: &Inputs<'_>, conditions: Conditions) -> Result<Timing> {
        let _callers = self.gpu.enter()?;
        let program = self.prepare(slot)?;
        self.staging.fill(&program, inputs)?;
        let up = self
            .stopwatch
            .time(&self.stream, || self.staging.upload(&self.stream, (&program, inputs), &mut self.arena))?;
        let total_ms = self.time_part(slot, Part::Whole, conditions)?;
        let refines = program.refinement_start < program.kernels.len();
        let refine_ms = if refines { self.time_part(slot, Part::Refinement, conditions)? } else { 0.0 };
        let down = self.stopwatch.time(&self.stream, || self.staging.download(&self.stream, &program, &self.arena))?;
        Ok(Timing { total_ms, refine_ms, copy_ms: up + down })
    }

    fn time_kernels(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<Vec<f64>> {
        let _callers = self.gpu.enter()?;
        self.write(slot, inputs)?;
        let program = self.programs[slot].program.clone();
        let order = Vec::from_iter(program.passes(Part::Whole).kernels());
        let mut times = vec![0.0; program.kernels.len()];
        let events: Vec<_> = (0..=order.len()).map(|_| timing_event(&self.gpu)).collect::<Result<_>>()?;
        let replay = self.programs[slot].replay();
        // The GPU is busy with this while the host queues the rest, so short kernels do not wait for the host.
        if self.variant.submission == Submission::Graph {
            replay.launch(&self.stream, Part::Whole, Submission::Graph)?;
        }
        events[0].record(&self.stream)?;
        for (&index, end) in order.iter().zip(&events[1..]) {
            replay.launch_named(&self.stream, index)?;
            end.record(&self.stream)?;
        }
        for (&index, pair) in order.iter().zip(events.windows(2)) {
            times[index] += f64::from(pair[0].elapsed_ms(&pair[1])?);
        }
        Ok(times)
    }

    fn executions(&self, slot: usize, load: Load<'_>) -> Vec<Execution> {
        let of_kernel = |(kernel, encoded): (&Kernel, &Encoded)| {
            encoded.execution(if let Work::Fused(fused) = &kernel.work {
                load.during(kernel, |load| load.tiles(fused))
            } else {
                0
            })
        };
        let encoded = self.programs[slot].replay.iter().flat_map(|replay| &replay.kernels);
        load.program.kernels.iter().zip(encoded).map(of_kernel).collect()
    }

    fn ceilings(&mut self) -> Result<Option<Ceilings>> {
        let _callers = self.gpu.enter()?;
        let flops = peak::flops(&self.gpu, &self.stream, &self.stopwatch, self.precision)?;
        Ok(Some(Ceilings { flops, bytes: peak::bytes(&self.gpu, &self.stream, &self.stopwatch)? }))
    }
}

impl TransferSlots for Cuda {
    fn send(&mut self, transfer: usize, slot: usize, inputs: &Inputs<'_>) -> Result<()> {
        let _callers = self.gpu.enter()?;
        let program = self.prepare(slot)?;
        let large_enough = self.transfer_slots[transfer].take().filter(|transfer| transfer.staging.holds(&program));
        let transfer = self.transfer_slots[transfer]
            .insert(large_enough.map_or_else(|| TransferSlot::new(&self.gpu, &program), Ok)?);
        feed_back(&self.gpu, &self.stream, &program, inputs, &self.arena)?;
        let launch = || self.programs[slot].replay().launch(&self.stream, Part::Whole, self.variant.submission);
        transfer.send((&self.stream, &mut self.arena), &program, inputs, launch)
    }

    fn receive(&mut self, transfer: usize, program: &Program, outputs: &mut Outputs<'_>) -> Result<()> {
        let _callers = self.gpu.enter()?;
        self.transfer_slots[transfer].as_ref().expect("a prediction was sent on this lane").receive(program, outputs)
    }
}
