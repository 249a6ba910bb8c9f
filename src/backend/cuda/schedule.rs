//! The launches that decide the depths.

use bytemuck::Zeroable;

use super::args::{
    BLOCK_SUM_BYTES, BLOCK_THREADS, CarryArgs, EnlistArgs, Evidence, MAX_DEPTH_AT_ONCE, MAX_PATCHES_AT_ONCE,
    SCHEDULE_BYTES, SCHEDULE_THREADS, ScheduleArgs, ScheduleAtOnceArgs, SchedulePass, ScoreArgs, Search, SettleArgs,
    TOLERANCE_ROUNDS,
};
use super::encoder::Encoder;
use super::gpu::{Allocation, LaunchShape};
use crate::adapt::score::Measure;
use crate::compile::program::{Allocate, Carry, Limit, Priorities, Score, Settle};
use crate::domain::cells;
use crate::error::{Result, ensure};
use crate::model::validate::MAX_DEPTH;

const WARP: usize = 32;
/// With fewer patches, a block takes a whole search, since a launch for each round would cost more than it saves.
const MIN_SLICED_PATCHES: usize = 1 << 14;
/// The fewest patches in a slice, and the most slices in a batch. Each block sums the evidence of its group's slices.
const MIN_SLICE_PATCHES: usize = 1 << 10;
const MAX_SLICES: usize = 128;
/// A look at the neighbours is long, so each warp that takes one should have a scheduler to itself.
const ENLISTED_A_BLOCK: usize = 4 * WARP;

impl Encoder<'_> {
    pub(super) fn score(&mut self, &Score { field, minus, periodic, target }: &Score) -> Result<()> {
        let schedule = self.schedule();
        let args = ScoreArgs {
            field: field.map_or(0, |field| self.at(field.1.buffer)),
            minus: minus.map_or(0, |minus| self.at(minus.buffer)),
            control: self.at(self.program.ports.control),
            target: self.at(target.buffer),
            grid: schedule.grid.into(),
            periodic: periodic.map(i32::from),
            samples: schedule.samples as i32,
            channels: field.map_or(0, |field| field.1.shape.channels as i32),
            roughness: matches!(field, Some((Measure::Roughness, _))).into(),
            unused: 0,
        };
        self.launch_grid_stride("score", schedule.patches() * WARP, &args)
    }

    pub(super) fn carry(&mut self, &Carry { fresh, difficulty, allowances, remaining, totals }: &Carry) -> Result<()> {
        let schedule = self.schedule();
        let levels = fresh.shape.channels;
        let [fresh, control, difficulty, allowances, remaining, totals] =
            [fresh.buffer, self.program.ports.control, difficulty.buffer, allowances, remaining, totals]
                .map(|id| self.at(id));
        let [patches, levels, max_depth] = [schedule.grid.count(), levels, schedule.steps].map(|n| n as i32);
        let args = CarryArgs {
            fresh,
            control,
            difficulty,
            allowances,
            remaining,
            totals,
            patches,
            levels,
            max_depth,
            unused: 0,
        };
        self.launch("carry", schedule.samples, BLOCK_SUM_BYTES, &args)
    }

    pub(super) fn settle(&mut self, &Settle { latents, estimate }: &Settle) -> Result<()> {
        let schedule = self.schedule();
        let buffers =
            [self.program.ports.control, schedule.depths, estimate.difficulty.buffer, estimate.depths, estimate.status];
        let [control, running, change, steps, status] = buffers.map(|id| self.at(id));
        let [latent, next] = latents.map_or(Zeroable::zeroed(), |both| both.map(|tensor| self.view(&tensor)));
        let cells = latents.map_or(0, |[latent, _]| cells(latent.shape.extent) as i32);
        let args = SettleArgs { latent, next, control, running, change, steps, status, cells, unused: 0 };
        self.launch("settle", schedule.samples, BLOCK_SUM_BYTES, &args)
    }

    /// The next kernel packs the same schedule, which one launch may do too.
    pub(super) fn enlist(&mut self) -> Result<()> {
        let schedule = self.schedule();
        let own = schedule.enlistment.as_ref().expect("the schedule is a stage's own");
        let depths_of = |number: usize| self.at(self.program.schedules[number].depths);
        let args = EnlistArgs {
            depths: depths_of(self.program.main_schedule()),
            readers: schedule.read_by.map_or(0, depths_of),
            own: self.at(schedule.depths),
            grid: schedule.grid.into(),
            patches: schedule.patches() as i32,
            least_depth: *own.keeping.start() as u32,
            further_depths: (own.keeping.end() - own.keeping.start()).min(MAX_DEPTH) as u32,
            steps: own.steps as i32,
            outer_lists: own.outer_lists as i32,
            least_reader: own.reader.map_or(0, |reader| reader.least_depth as u32),
            read_rings: own.reader.map_or(0, |reader| reader.rings as i32),
        };
        if !self.packs_at_once() {
            return self.launch_grid_stride("enlist", schedule.patches(), &args);
        }
        self.taken_kernels = 1;
        let packing = self.schedule_args(None)?;
        let blocks = self
            .variant
            .schedule_slices
            .unwrap_or(schedule.patches().div_ceil(ENLISTED_A_BLOCK).min(self.gpu.multiprocessors));
        self.schedule_at_once(ScheduleAtOnceArgs { schedule: packing, enlist: args }, blocks)
    }

    fn packs_at_once(&self) -> bool {
        let schedule = self.schedule();
        schedule.patches() <= MAX_PATCHES_AT_ONCE
            && schedule.steps <= MAX_DEPTH_AT_ONCE
            && !self.variant.schedules_in_passes
    }

    fn schedule_at_once(&mut self, mut args: ScheduleAtOnceArgs, blocks: usize) -> Result<()> {
        args.schedule.refusals = self.scratch(blocks * size_of::<u32>())?;
        let shape = LaunchShape { blocks, threads: SCHEDULE_THREADS, shared_bytes: SCHEDULE_BYTES };
        self.launches.push(self.gpu.launch("schedule", shape, &args)?);
        Ok(())
    }

    fn schedule_args(&mut self, allocate: Option<&Allocate>) -> Result<ScheduleArgs> {
        let schedule = self.schedule();
        let candidates = schedule.patches() * schedule.steps;
        ensure!(candidates <= i32::MAX as usize, Input, "this batch has too many patches to schedule on a GPU");
        let [depths, order, rows, counts] =
            [schedule.depths, schedule.order, schedule.rows, schedule.counts].map(|id| self.at(id));
        let [samples, patches, max_depth] = [schedule.samples, schedule.grid.count(), schedule.steps].map(|n| n as i32);
        let mut args =
            ScheduleArgs { depths, order, rows, counts, samples, patches, max_depth, slices: 1, ..Zeroable::zeroed() };
        args.slots = schedule.slots as u32;
        args.demand = schedule.demand.map_or(0, |demand| self.at(demand));
        args.finished_blocks = self.own(Allocation::holding(self.stream, &[0_u32])?);
        if let Some(Allocate { priorities, limit, estimate, allowances }) = allocate {
            args.allowances = allowances.map_or(0, |own| self.at(own));
            let buffers = [estimate.difficulty.buffer, self.program.ports.control, estimate.depths, estimate.status];
            [args.difficulty, args.control, args.allocated, args.status] = buffers.map(|id| self.at(id));
            (args.levels, args.pooled_samples) = (estimate.difficulty.shape.channels as i32, limit.samples() as i32);
            if let Limit::Tolerance(field) = limit {
                (args.field, args.field_values) = (self.at(field.buffer), field.shape.elements() as i32);
            }
            args.by_threshold = matches!(limit, Limit::Threshold).into();
            let shared_candidates = limit.samples() * schedule.grid.count() * schedule.steps;
            args.candidate_shift = (shared_candidates.max(1) as u32).leading_zeros() as i32;
            match priorities {
                Priorities::Averages { divisors } => args.divisors = self.table(divisors)?,
                Priorities::Gains { costs } => args.costs = self.table(costs)?,
            }
            args.priorities = self.workspace(candidates * size_of::<f32>())?;
        }
        Ok(args)
    }

    pub(super) fn allocate_and_pack(&mut self, allocate: Option<&Allocate>) -> Result<()> {
        let schedule = self.schedule();
        let mut args = self.schedule_args(allocate)?;
        let groups = allocate.map_or(1, |allocate| schedule.samples / allocate.limit.samples());
        let packs = self.packs_at_once();
        let by_threshold = args.by_threshold != 0;
        if args.field == 0 && (packs || by_threshold && !self.variant.schedules_in_passes) {
            let mut own = args;
            if allocate.is_some() && (groups == 1 || by_threshold) {
                let slices = (schedule.patches() / groups).div_ceil(SCHEDULE_THREADS).min(MAX_SLICES);
                own.slices = self.variant.schedule_slices.unwrap_or(slices) as i32;
            }
            own.slots = if packs { args.slots } else { 0 };
            self.schedule_at_once(
                ScheduleAtOnceArgs { schedule: own, enlist: Zeroable::zeroed() },
                groups * own.slices as usize,
            )?;
            if packs {
                return Ok(());
            }
            args.difficulty = 0;
        }
        let shared_bytes = BLOCK_THREADS.max((schedule.steps + 1) * BLOCK_THREADS / WARP) * size_of::<u32>();
        // Slices change the order of a tolerance's sums, so their number does not depend on the device.
        let large = schedule.patches() >= MIN_SLICED_PATCHES;
        let planned = if large { (schedule.patches() / MIN_SLICE_PATCHES).min(MAX_SLICES).div_ceil(groups) } else { 1 };
        args.slices = self.variant.schedule_slices.unwrap_or(planned) as i32;
        self.schedule_in_passes(args, groups, shared_bytes)
    }

    fn schedule_in_passes(&mut self, mut args: ScheduleArgs, groups: usize, shared_bytes: usize) -> Result<()> {
        let blocks = groups * args.slices as usize;
        let mut passes = Vec::new();
        if args.difficulty != 0 && args.slices == 1 {
            passes.push((SchedulePass::Allocate, 0, blocks));
        } else if args.difficulty != 0 {
            args.searches = self.scratch(2 * groups * size_of::<Search>())?;
            args.evidence = self.scratch(2 * blocks * size_of::<Evidence>())?;
            let key_bytes = (u64::BITS as usize - args.candidate_shift as usize).div_ceil(8);
            let searching_rounds = if args.field == 0 { key_bytes } else { TOLERANCE_ROUNDS };
            let rounds = if args.by_threshold == 0 { searching_rounds } else { 0 };
            passes.push((SchedulePass::Prioritise, 0, blocks));
            passes.extend((1..=rounds).map(|round| (SchedulePass::Narrow, round, blocks)));
            passes.push((SchedulePass::Assign, rounds + 1, blocks));
        }
        let packing_blocks = blocks.min(MAX_SLICES);
        args.sizes =
            self.scratch((args.max_depth as usize + 1) * packing_blocks * BLOCK_THREADS / WARP * size_of::<u32>())?;
        if args.slots > 0 {
            passes.extend([SchedulePass::Count, SchedulePass::Place].map(|pass| (pass, 0, packing_blocks)));
        }
        passes.into_iter().try_for_each(|(pass, round, blocks)| {
            let args = ScheduleArgs { pass: pass as u32, round: round as i32, ..args };
            self.launch("schedule_pass", blocks, shared_bytes, &args)
        })
    }
}
