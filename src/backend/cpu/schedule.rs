//! Difficulties without an estimator, allocation, and packing.

use super::arena::Memory;
use super::parallel_for;
use crate::adapt::carry::{self, Ledger};
use crate::adapt::order::Packing;
use crate::adapt::{allocate, forecast, order, score};
use crate::compile::program::{Allocate, Carry, Limit, Program, Score, Status, Tensor};
use crate::random::random_difficulty;

/// Room for every candidate step of the samples that share a limit.
pub struct Candidates {
    priorities: Vec<f32>,
    keys: Vec<u64>,
}

impl Candidates {
    pub fn new(program: &Program, allocate: Option<&Allocate>) -> Self {
        let schedule = program.schedule();
        let count = allocate.map_or(0, |allocate| allocate.limit.samples()) * schedule.grid.count() * schedule.steps;
        Self { priorities: Vec::with_capacity(count), keys: Vec::with_capacity(count) }
    }
}

fn sample_of<'a>(memory: &'a Memory<'_>, tensor: Tensor, sample: usize) -> &'a [f32] {
    memory.buffer(tensor.buffer).read(sample * tensor.shape.elements(), tensor.shape.elements())
}

pub fn score(memory: &Memory<'_>, &Score { field, minus, periodic, target }: &Score) {
    let schedule = memory.schedule();
    let control = memory.control();
    let patches = schedule.grid.count();
    parallel_for(schedule.samples, 128 * field.map_or(patches, |field| field.1.shape.elements()), &|sample| {
        // SAFETY: each item writes its own sample.
        let difficulty = unsafe { memory.buffer::<f32>(target.buffer).write(sample * patches, patches) };
        let Some((measure, field)) = field else {
            let number = control.first_sample.wrapping_add(sample as u32);
            let draw = |patch: usize| random_difficulty(control.seed(), number, control.time, patch as u32) as f32;
            return difficulty.iter_mut().enumerate().for_each(|(patch, value)| *value = draw(patch));
        };
        let fields = [sample_of(memory, field, sample), minus.map_or(&[], |minus| sample_of(memory, minus, sample))];
        score::norms((schedule.grid, periodic), measure, fields, |patch, norm| difficulty[patch] = norm as f32);
    });
}

pub fn carry(memory: &Memory<'_>, &Carry { fresh, difficulty, allowances, remaining, totals }: &Carry) {
    let schedule = memory.schedule();
    let control = memory.control();
    // SAFETY: this kernel runs on one thread, and these are different buffers.
    let [allowances, remaining] = [allowances, remaining].map(|id| unsafe { memory.buffer::<u32>(id).write_all() });
    // SAFETY: as above.
    let [carried, totals] = [difficulty.buffer, totals].map(|id| unsafe { memory.buffer::<f32>(id).write_all() });
    for (sample, values) in carried.chunks_mut(fresh.shape.elements()).enumerate() {
        for (value, &fresh) in values.iter_mut().zip(sample_of(memory, fresh, sample)) {
            *value = carry::difficulty(&control, fresh.into(), (*value).into()) as f32;
        }
        let weight = values[..schedule.grid.count()].iter().map(|&value| f64::from(value)).sum();
        let mut ledger = Ledger { remaining: remaining[sample], total: totals[sample] };
        allowances[sample] = ledger.spend(&control, weight, schedule.grid.count() * schedule.steps);
        (remaining[sample], totals[sample]) = (ledger.remaining, ledger.total);
    }
}

pub fn allocate(
    memory: &Memory<'_>,
    Allocate { priorities, limit, estimate, allowances }: &Allocate,
    room: &mut Candidates,
) {
    let schedule = memory.schedule();
    let control = memory.control();
    let samples = limit.samples();
    let patches = schedule.grid.count();
    let each = estimate.difficulty.shape.elements();
    // SAFETY: this kernel runs on one thread, and these are different buffers.
    let [depths, status] = [estimate.depths, estimate.status].map(|id| unsafe { memory.buffer::<u32>(id).write_all() });
    let groups = memory.buffer::<f32>(estimate.difficulty.buffer).all().chunks(samples * each);
    for (group, (errors, depths)) in groups.zip(depths.chunks_mut(samples * patches)).enumerate() {
        room.priorities.clear();
        errors.chunks(each).for_each(|errors| priorities.append(errors, patches, schedule.steps, &mut room.priorities));
        let met = match *limit {
            Limit::Tolerance(field) => {
                let size: f64 = sample_of(memory, field, group).iter().map(|&value| f64::from(value).powi(2)).sum();
                forecast::meet(errors, &room.priorities, size * f64::from(control.tolerance).powi(2), depths)
            }
            Limit::Threshold => {
                allocate::take_above(&room.priorities, control.threshold, depths);
                true
            }
            Limit::Budget { .. } => {
                let steps = allowances.map_or(control.steps, |own| memory.buffer(own).all()[group]);
                allocate::allocate(&room.priorities, patches, steps as usize, &mut room.keys, depths);
                true
            }
        };
        status[group * samples..][..samples].fill(Status::of(errors, met) as u32);
    }
}

pub fn enlist(memory: &Memory<'_>) {
    let schedule = memory.schedule();
    let depths_of = |number: usize| memory.buffer::<u32>(memory.program.schedules[number].depths).all();
    // SAFETY: this kernel runs on one thread, and reads other buffers.
    let own = unsafe { memory.buffer::<u32>(schedule.depths).write_all() };
    let enlistment = schedule.enlistment.as_ref().expect("the schedule is a stage's own");
    enlistment.enlist(
        schedule.grid,
        [depths_of(memory.program.main_schedule()), schedule.read_by.map_or(&[], depths_of)],
        own,
    );
}

pub fn pack(memory: &Memory<'_>) {
    let schedule = memory.schedule();
    if schedule.slots == 0 {
        return;
    }
    let lists = [schedule.order, schedule.rows, schedule.counts];
    // SAFETY: this kernel runs on one thread, and these are different buffers.
    let [order, rows, counts] = lists.map(|id| unsafe { memory.buffer::<u32>(id).write_all() });
    order::pack(memory.buffer(schedule.depths).all(), Packing { order, rows, counts });
    if let Some(demand) = schedule.demand {
        // SAFETY: as above.
        unsafe { memory.buffer::<u32>(demand).write_all()[0] = counts[0] };
        counts.iter_mut().for_each(|count| *count = schedule.slots.min(*count as usize) as u32);
    }
}
