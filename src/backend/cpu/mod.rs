//! The CPU backend: f32, SIMD chosen at run time, and a pool of threads.

mod arena;
mod attention;
mod bound;
mod cell_norm;
mod cellwise;
mod chain;
mod conserve;
mod conv;
mod denormals;
mod elementary;
mod epilogue;
mod fetch;
mod folded;
mod gelu;
mod lines;
mod norm;
mod pages;
mod panels;
mod parts;
mod patches;
mod peak;
mod physics;
mod planar;
mod planes;
mod poisson;
mod pool;
mod prepare;
mod product;
mod quads;
mod remap;
mod schedule;
mod scratch;
mod settle;
mod simd;
mod slots;
mod staged;
mod taps;
mod tile;
mod tokens;
mod walk;
mod winograd;

use std::ops::Range;
use std::sync::Arc;

use rayon::ThreadPool;
use rayon::prelude::*;
pub use simd::Isa;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use self::arena::{Arena, Lent, Memory};
use self::peak::Sweep;
use self::pool::{Pool, Stop};
use self::prepare::{Constants, Prepared};
use self::scratch::Scratch;
use self::slots::Trimming;
use self::winograd::squares_in;
use super::gemm::Gemm;
use super::{Backend, Ceilings, Conditions, Execution, Hardware, Inputs, Outputs, Timing, milliseconds};
use crate::compile::cost::Load;
use crate::compile::program::{BufferId, FusedKernel, Kernel, MainOp, Part, Passes, Program, Tiles, Work};
use crate::compile::{Chaining, Target};
use crate::domain::{ONE_CELL, cells};
use crate::error::{Error, Result};

/// Waking another thread costs about as much as this many multiply-adds.
const MIN_SHARED_WORK: usize = 1 << 18;

/// With fewer items, a thread that finishes early waits too long.
const ITEMS_A_THREAD: usize = 4;

pub struct Cpu {
    isa: Isa,
    pool: Pool,
    arena: Arena,
    constants: Constants,
    scratch: Scratch,
    trimming: Trimming,
    sweep: Option<Sweep>,
    programs: Vec<Loaded>,
}

struct Loaded {
    program: Arc<Program>,
    prepared: Vec<Prepared>,
    can_borrow: bool,
}

/// A pool of `threads` threads, or of one for each core.
pub fn thread_pool(threads: Option<usize>) -> Result<ThreadPool> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0));
    builder.build().map_err(|cause| Error::Device(format!("cannot start the threads ({cause}); ask for fewer")))
}

impl Cpu {
    pub fn new(isa: Isa, pool: Arc<ThreadPool>) -> Self {
        Self {
            isa,
            pool: Pool::new(pool),
            arena: Arena::default(),
            constants: Constants::default(),
            scratch: Scratch::default(),
            trimming: Trimming::default(),
            sweep: None,
            programs: Vec::new(),
        }
    }

    /// Lets `drive` run parts of a program, on one of the pool's threads. `around` runs each kernel.
    fn drive<T: Send>(
        &mut self,
        slot: usize,
        lent: Option<Lent<'_>>,
        mut around: impl FnMut(usize, &mut dyn FnMut()) + Send,
        drive: impl FnOnce(&mut dyn FnMut(Part)) -> T + Send,
    ) -> Result<T> {
        let Loaded { program, prepared, .. } = &mut self.programs[slot];
        let isa = self.isa;
        let scratch = &self.scratch;
        let memory = self.arena.memory(program, lent);
        let trimming = &mut self.trimming;
        let mut one = |index: usize| {
            let Kernel { work, schedule, .. } = &program.kernels[index];
            around(index, &mut || {
                let trimmed = if let Work::Fused(fused) = work {
                    trimming.boxes(&memory, *schedule, fused.tiles)
                } else {
                    trimming.forget();
                    &[]
                };
                execute(isa, &memory.during(*schedule, trimmed), work, &mut prepared[index], scratch);
            });
        };
        let any_runs = |_: &usize| program.schedules.is_empty() || walk::tile_count(&memory, Tiles::Running) > 0;
        let mut run = |part: Part| {
            let Passes { before, repeated, after } = program.passes(part);
            let steps = (0..repeated.times).take_while(any_runs).flat_map(|_| repeated.kernels.clone());
            let stop = Stop::of_this_run();
            before.chain(steps).chain(after).take_while(|_| !stop.is_asked()).for_each(&mut one);
        };
        self.pool.run(|| drive(&mut run))
    }
}

impl Backend for Cpu {
    fn hardware(&self) -> Hardware {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing().with_frequency()));
        let core = system.cpus().first();
        let threads = self.pool.size();
        let brand = core.map_or("CPU", |core| core.brand().trim());
        let plural = if threads == 1 { "" } else { "s" };
        let name = format!("{brand}, {}, {threads} thread{plural}", self.isa.name());
        Hardware { name, clock_mhz: core.map(sysinfo::Cpu::frequency).filter(|&mhz| mhz > 0), ..Hardware::default() }
    }

    fn target(&self) -> Target {
        Target {
            activation_bytes: 4,
            channel_multiple: self.isa.lanes(),
            fuses: true,
            reads_planar: true,
            joins_inputs: false,
            chains: Some(Chaining::InRows),
            keeps_narrow_planar: true,
            trims_rings: true,
            max_transform_points: usize::MAX,
        }
    }

    fn load(&mut self, program: Arc<Program>) -> Result<usize> {
        self.arena.reserve(program.arena_bytes, self.pool.interrupted)?;
        let prepared =
            program.kernels.iter().map(|kernel| self.prepare(&program, &kernel.work)).collect::<Result<_>>()?;
        self.programs.push(Loaded { can_borrow: arena::can_borrow(&program), program, prepared });
        Ok(self.programs.len() - 1)
    }

    fn watch(&mut self, interrupted: fn() -> bool) {
        self.pool.interrupted = Some(interrupted);
    }

    fn unload(&mut self) {
        self.programs.clear();
        self.constants.forget_matrices();
    }

    fn write(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<()> {
        let program @ Program { buffers, ports, .. } = &*self.programs[slot].program;
        if let Some(layout) = inputs.feeds_back {
            let [input, newest] = self.arena.both([&buffers[ports.input.0], &buffers[ports.prediction.buffer.0]]);
            layout.advance(input, newest, program.samples());
        }
        inputs.ports.iter().for_each(|&(buffer, words)| self.arena.words(&buffers[buffer.0]).copy_from_slice(words));
        Ok(())
    }

    fn launch(&mut self, slot: usize, part: Part) -> Result<()> {
        self.drive(slot, None, |_, kernel| kernel(), |run| run(part))
    }

    /// Outside a rollout, the kernels work on the caller's own input and prediction.
    fn run(&mut self, slot: usize, inputs: &Inputs<'_>, outputs: &mut Outputs<'_>) -> Result<()> {
        let Loaded { program, can_borrow, .. } = &self.programs[slot];
        let borrows = *can_borrow && !inputs.is_kept && inputs.feeds_back.is_none();
        let fields = (program.ports.input, program.ports.prediction.buffer);
        match (&inputs.ports[..], outputs) {
            ([(source, input), small_inputs @ ..], [(target, prediction), small_outputs @ ..])
                if borrows && (*source, *target) == fields =>
            {
                self.write(slot, &Inputs { ports: small_inputs.to_vec(), ..*inputs })?;
                self.drive(slot, Some(Lent { input, prediction }), |_, kernel| kernel(), |run| run(Part::Whole))?;
                self.read(slot, small_outputs)
            }
            (_, outputs) => {
                self.write(slot, inputs)?;
                self.launch(slot, Part::Whole)?;
                self.read(slot, outputs)
            }
        }
    }

    fn read(&mut self, slot: usize, outputs: &mut Outputs<'_>) -> Result<()> {
        for (buffer, words) in outputs {
            words.copy_from_slice(self.arena.words(&self.programs[slot].program.buffers[buffer.0]));
        }
        Ok(())
    }

    fn peek(&mut self, slot: usize, buffer: BufferId) -> Result<Vec<f64>> {
        let buffer = &self.programs[slot].program.buffers[buffer.0];
        let value = |&word: &u32| buffer.element.value_of(word);
        Ok(self.arena.words(buffer).iter().map(value).collect())
    }

    fn time(&mut self, slot: usize, inputs: &Inputs<'_>, conditions: Conditions) -> Result<Timing> {
        let mut sweep = self.sweep.take().or_else(|| conditions.cold.then(Sweep::default));
        self.write(slot, inputs)?;
        let both = |run: &mut dyn FnMut(Part)| {
            [Part::Base, Part::Refinement].map(|part| {
                sweep.as_mut().filter(|_| conditions.cold).map(Sweep::run);
                milliseconds(|| run(part))
            })
        };
        let [base_ms, refine_ms] = self.drive(slot, None, |_, kernel| kernel(), both)?;
        self.sweep = sweep;
        Ok(Timing { refine_ms, total_ms: base_ms + refine_ms, copy_ms: 0.0 })
    }

    fn time_kernels(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<Vec<f64>> {
        self.write(slot, inputs)?;
        let mut times = vec![0.0; self.programs[slot].prepared.len()];
        self.drive(slot, None, |index, kernel| times[index] += milliseconds(kernel), |run| run(Part::Whole))?;
        Ok(times)
    }

    fn executions(&self, slot: usize, load: Load<'_>) -> Vec<Execution> {
        let of_kernel = |load: Load<'_>, kernel: &Kernel, prepared: &Prepared| {
            let (method, flops) = match (&kernel.work, prepared) {
                (_, Prepared::Chain(plan)) => ("chain", Some(plan.flops())),
                (Work::Fused(fused), Prepared::Winograd { weights, tile_squares }) => {
                    let in_boxes =
                        load.boxes(fused).map(|all| all.into_iter().map(|sides| squares_in(sides, ONE_CELL)).sum());
                    ("Winograd", Some(weights.flops(in_boxes.unwrap_or(tile_squares * load.tiles(fused)))))
                }
                (Work::Fused(FusedKernel { main_op: MainOp::Conv(_), .. }), Prepared::Matrices(_)) => {
                    ("pointwise", None)
                }
                (Work::Fused(fused), Prepared::Staged(plan)) => {
                    let in_boxes =
                        load.boxes(fused).map(|all| all.into_iter().map(|sides| plan.flops_of_box(sides)).sum());
                    ("staged", Some(in_boxes.unwrap_or(plan.flops(load.tiles(fused)))))
                }
                (Work::Fused(fused), Prepared::Folded(folded)) => {
                    let values = load.computed_cells(fused) * fused.shape.channels.next_multiple_of(self.isa.lanes());
                    ("folded", Some(2 * values as u64 * folded.sums as u64))
                }
                (
                    Work::Fused(fused @ FusedKernel { main_op: MainOp::Conv(conv), .. }),
                    Prepared::Direct(weights, _),
                ) => {
                    let outputs = conv.geometry.outputs.next_multiple_of(self.isa.lanes());
                    let each = 2 * cells(Gemm::new(conv).taps) * weights.panels.inputs * outputs;
                    ("direct", Some(load.computed_cells(fused) as u64 * each as u64))
                }
                (Work::Fused(FusedKernel { main_op: MainOp::Norm(_) | MainOp::CellNorm(_), .. }), _) => ("norm", None),
                (Work::Fused(FusedKernel { main_op: MainOp::Axis(_), .. }), _) => ("transform", None),
                (Work::Fused(FusedKernel { main_op: MainOp::Mix(_), .. }), _) => ("mix", None),
                (Work::Fused(FusedKernel { main_op: MainOp::Attention(_), .. }), _) => ("attention", None),
                (Work::Fused(FusedKernel { main_op: MainOp::ToTokens(_) | MainOp::FromTokens(_), .. }), _) => {
                    ("tokens", None)
                }
                (Work::Fused(_), _) => ("cell-wise", None),
                _ => (kernel.name.as_str(), None),
            };
            Execution { method: method.into(), launches: 1, flops, working_blocks: None }
        };
        let kernels = load.program.kernels.iter().zip(&self.programs[slot].prepared);
        kernels.map(|(kernel, prepared)| load.during(kernel, |load| of_kernel(load, kernel, prepared))).collect()
    }

    fn ceilings(&mut self) -> Result<Option<Ceilings>> {
        let mut sweep = Sweep::default();
        let pool = self.pool.threads()?;
        let bytes = pool.install(|| (0..4).map(|_| sweep.run()).fold(0.0, f64::max));
        Ok(Some(Ceilings { flops: peak::flops(self.isa, pool), bytes }))
    }
}

fn execute(isa: Isa, memory: &Memory<'_>, work: &Work, prepared: &mut Prepared, scratch: &Scratch) {
    match (work, prepared) {
        (_, Prepared::Chain(plan)) => chain::run(isa, memory, plan, scratch),
        (Work::Fused(fused @ FusedKernel { main_op: MainOp::Conv(conv), .. }), Prepared::Staged(plan)) => {
            staged::run(isa, memory, fused, conv, plan, scratch);
        }
        (Work::Fused(fused @ FusedKernel { main_op: MainOp::Conv(conv), .. }), Prepared::Direct(weights, taps)) => {
            conv::run(isa, memory, fused, conv, weights, taps);
        }
        (Work::Fused(fused @ FusedKernel { main_op: MainOp::Conv(conv), .. }), Prepared::Winograd { weights, .. }) => {
            winograd::run(isa, memory, fused, conv, weights, scratch);
        }
        (Work::Fused(fused @ FusedKernel { main_op: MainOp::Norm(norm), .. }), Prepared::Norm(statistics)) => {
            norm::run(isa, memory, fused, norm, statistics);
        }
        (Work::Fused(fused @ FusedKernel { main_op: MainOp::Axis(axis), .. }), Prepared::Folded(folded)) => {
            folded::run(isa, memory, fused, axis, folded, scratch);
        }
        (Work::Fused(fused), Prepared::Matrices(matrices)) => product::run(isa, memory, fused, matrices),
        (Work::Fused(fused @ FusedKernel { main_op: MainOp::Attention(operands), .. }), _) => {
            attention::run(isa, memory, fused, operands);
        }
        (
            Work::Fused(fused @ FusedKernel { main_op: MainOp::ToTokens(product) | MainOp::FromTokens(product), .. }),
            _,
        ) => {
            tokens::run(isa, memory, fused, product);
        }
        (Work::Fused(fused), _) => match planes::pool_size(fused) {
            Some(size) => planes::run(isa, memory, fused, size),
            None => cellwise::run(isa, memory, fused),
        },
        (Work::Stencil(stencil), _) => physics::stencil(memory, stencil),
        (Work::Descend(descend), _) => physics::descend(memory, descend),
        (Work::Transform(transform), Prepared::Transform(basis)) => poisson::run(isa, memory, transform, basis),
        (Work::Bound(bound), _) => bound::run(isa, memory, bound),
        (Work::Conserve(conserve), Prepared::Totals(totals)) => conserve::run(isa, memory, conserve, totals),
        (Work::Remap(remap), _) => remap::run(memory, remap),
        (Work::Enlist, _) => schedule::enlist(memory),
        (Work::Score(score), _) => schedule::score(memory, score),
        (Work::Carry(carry), _) => schedule::carry(memory, carry),
        (Work::Settle(settle), _) => settle::run(isa, memory, settle),
        (Work::Schedule(allocate), Prepared::Schedule(room)) => {
            allocate.iter().for_each(|allocate| schedule::allocate(memory, allocate, room));
            schedule::pack(memory);
        }
        (Work::Gather(gather), _) => patches::gather(memory, gather),
        (Work::Chain(_), _) => unreachable!("a chain has a plan"),
        (Work::Scatter(scatter), _) => patches::scatter(memory, scatter),
        (Work::Noise(noise), _) => patches::noise(memory, noise),
        (Work::Blend(blend), Prepared::Blend(covers)) => patches::blend(memory, blend, covers),
        (Work::Transform(_) | Work::Schedule(_) | Work::Blend(_) | Work::Conserve(_), _) => {
            unreachable!("these kernels are prepared")
        }
    }
}

/// Calls `task` for each index below `items`, on all threads unless the work is too small to be worth sharing.
/// `cost` is one item's, in multiply-adds or their equivalent.
fn parallel_for(items: usize, cost: usize, task: &(dyn Fn(usize) + Sync)) {
    if items.saturating_mul(cost) < 2 * MIN_SHARED_WORK {
        (0..items).for_each(task);
    } else {
        // Small jobs let a thread that finishes early take over the rest of another's.
        let job = MIN_SHARED_WORK.div_ceil(cost.max(1));
        let stop = Stop::of_this_run();
        // An interrupted run leaves values unfinished, and no later kernel reads them.
        (0..items).into_par_iter().with_max_len(job).try_for_each(|item| (!stop.is_asked()).then(|| task(item)));
    }
}

/// The runs of [`epilogue::BLOCK_CELLS`] rows that make one work item, given one run's cost. Setting an item up takes
/// about as long as a narrow run does.
fn runs_an_item(cost: usize) -> usize {
    (MIN_SHARED_WORK / cost.max(1)).clamp(1, 16)
}

/// Cuts a kernel's blocks into items, and calls `task` with each item's runs of rows and its blocks of channels. An
/// item has at most `most_runs` runs, and all of their channels unless the threads would then have too few items to
/// share.
fn for_each_item(
    [runs, channel_blocks]: [usize; 2],
    most_runs: usize,
    cost: usize,
    task: &(dyn Fn(Range<usize>, Range<usize>) + Sync),
) {
    let enough = ITEMS_A_THREAD * rayon::current_num_threads();
    let parts = enough.div_ceil(runs.div_ceil(most_runs).max(1)).min(channel_blocks);
    let groups = runs.div_ceil(most_runs).max(enough.div_ceil(parts).min(runs));
    parallel_for(groups * parts, cost * runs * channel_blocks / (groups * parts).max(1), &|item| {
        task(share_of(runs, item / parts, groups), share_of(channel_blocks, item % parts, parts));
    });
}

/// The part with this `index`, when `total` things are cut into `count` parts as evenly as they can be.
#[inline(always)]
fn share_of(total: usize, index: usize, count: usize) -> Range<usize> {
    total * index / count..total * (index + 1) / count
}
