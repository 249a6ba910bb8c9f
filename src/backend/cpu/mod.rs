//! The CPU backend: f32, SIMD chosen at run time, and a pool of threads.

mod arena;
mod cellwise;
mod chain;
mod conv;
mod gelu;
mod norm;
mod patches;
mod peak;
mod simd;
mod walk;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use rayon::ThreadPool;
use rayon::prelude::*;
pub use simd::Isa;

use self::arena::{Arena, Memory};
use self::conv::{PackedWeights, PreparedConv};
use self::patches::Covers;
use super::gemm::{Gemm, WeightKey};
use super::{Backend, Inputs, Timing, Transfers};
use crate::compile::Target;
use crate::compile::program::{Head, Map, Program, Work};
use crate::error::{Error, Result};

/// Waking another thread costs about as much as this many multiply-adds.
const LEAST_SHARED_WORK: usize = 1 << 18;

pub struct Cpu {
    isa: Isa,
    pool: Arc<ThreadPool>,
    arena: Arena,
    weights: HashMap<WeightKey, Arc<PackedWeights>>,
    programs: Vec<Loaded>,
}

struct Loaded {
    program: Arc<Program>,
    prepared: Vec<Prepared>,
}

/// What a kernel works out once, so that a run allocates nothing.
enum Prepared {
    Nothing,
    Conv(PreparedConv),
    Allocate { keys: Vec<u64> },
    Blend(Covers),
}

/// A pool of `threads` threads, or of one for each core.
pub fn thread_pool(threads: Option<usize>) -> Result<ThreadPool> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0));
    builder.build().map_err(|cause| Error::Device(format!("cannot start the threads ({cause}); ask for fewer")))
}

impl Cpu {
    pub fn new(isa: Isa, pool: Arc<ThreadPool>) -> Self {
        Self { isa, pool, arena: Arena::default(), weights: HashMap::new(), programs: Vec::new() }
    }

    fn prepare(&mut self, program: &Program, work: &Work) -> Prepared {
        match work {
            Work::Map(map @ Map { head: Head::Conv(conv), .. }) => {
                let (gemm, isa) = (Gemm::new(conv), self.isa);
                let pack = || Arc::new(self.pool.install(|| PackedWeights::new(&gemm, conv, isa)));
                let weights = self.weights.entry(gemm.weight_key()).or_insert_with(pack).clone();
                Prepared::Conv(PreparedConv::new(program, map, conv, weights))
            }
            Work::Allocate(allocate) => Prepared::Allocate {
                keys: Vec::with_capacity(program.schedule().grid.count() * allocate.divisors.len()),
            },
            Work::Blend(blend) => Prepared::Blend([blend.windows.covers(0), blend.windows.covers(1)]),
            _ => Prepared::Nothing,
        }
    }
}

impl Backend for Cpu {
    fn describe(&self) -> String {
        let threads = self.pool.current_num_threads();
        format!("CPU, {}, {threads} thread{}", self.isa.name(), if threads == 1 { "" } else { "s" })
    }

    fn target(&self) -> Target {
        Target { activation_bytes: 4, channel_multiple: self.isa.lanes(), fuses: true }
    }

    fn load(&mut self, program: Arc<Program>) -> Result<usize> {
        self.arena.reserve(program.arena_bytes)?;
        let prepared = program.kernels.iter().map(|kernel| self.prepare(&program, &kernel.work)).collect();
        self.programs.push(Loaded { program, prepared });
        Ok(self.programs.len() - 1)
    }

    fn unload(&mut self) {
        self.programs.clear();
    }

    fn run(&mut self, slot: usize, transfers: &mut Transfers<'_>) -> Result<()> {
        self.time(slot, transfers.inputs)?;
        for (buffer, words) in &mut transfers.outputs {
            words.copy_from_slice(self.arena.words(&self.programs[slot].program.buffers[buffer.0]));
        }
        Ok(())
    }

    fn time(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<Timing> {
        let (Loaded { program, prepared }, isa) = (&mut self.programs[slot], self.isa);
        for &(buffer, words) in inputs {
            self.arena.words(&program.buffers[buffer.0]).copy_from_slice(words);
        }
        let memory = self.arena.memory(program);
        let (base, refinement) = prepared.split_at_mut(program.refinement_start);
        let [base_ms, refine_ms] = self.pool.install(|| {
            [(program.stages().0, base), (program.stages().1, refinement)].map(|(kernels, prepared)| {
                let start = Instant::now();
                kernels
                    .iter()
                    .zip(prepared)
                    .for_each(|(kernel, prepared)| execute(isa, &memory, &kernel.work, prepared));
                start.elapsed().as_secs_f64() * 1e3
            })
        });
        Ok(Timing { refine_ms, total_ms: base_ms + refine_ms })
    }

    fn peak_flops(&mut self) -> Result<Option<f64>> {
        Ok(Some(peak::measure(self.isa, &self.pool)))
    }
}

fn execute(isa: Isa, memory: &Memory<'_>, work: &Work, prepared: &mut Prepared) {
    match (work, prepared) {
        (Work::Map(map @ Map { head: Head::Conv(conv), .. }), Prepared::Conv(prepared)) => {
            conv::run(isa, memory, map, conv, prepared);
        }
        (Work::Map(map), _) => cellwise::run(isa, memory, map),
        (Work::NormStatistics(statistics), _) => norm::run(isa, memory, statistics),
        (Work::Residual(residual), _) => cellwise::residual(memory, residual),
        (Work::Allocate(allocate), Prepared::Allocate { keys }) => patches::allocate(memory, allocate, keys),
        (Work::Pack, _) => patches::pack(memory),
        (Work::Gather(gather), _) => patches::gather(memory, gather),
        (Work::Noise(noise), _) => patches::noise(memory, noise),
        (Work::Blend(blend), Prepared::Blend(covers)) => patches::blend(memory, blend, covers),
        (Work::Allocate(_) | Work::Blend(_), _) => unreachable!("these kernels are prepared"),
    }
}

/// Calls `task` for each index below `items`, on all threads unless the work is too small to be worth sharing.
/// `cost` is one item's, in multiply-adds or their equivalent.
fn share(items: usize, cost: usize, task: impl Fn(usize) + Sync + Send) {
    if items.saturating_mul(cost) < 2 * LEAST_SHARED_WORK {
        (0..items).for_each(task);
    } else {
        // Small jobs let a thread that finishes early take over the rest of another's.
        let job = LEAST_SHARED_WORK.div_ceil(cost.max(1));
        (0..items).into_par_iter().with_max_len(job).for_each(task);
    }
}
