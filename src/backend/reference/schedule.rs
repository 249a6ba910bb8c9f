//! The reference's difficulties, allocation and packing. Priorities are f32, which is part of the definition.

use super::{Memory, Site, pairs};
use crate::adapt::control::Control;
use crate::adapt::score::Measure;
use crate::compile::program::{Allocate, Limit, Priorities, Score, Status};
use crate::domain::{AXES, Patch, positions};
use crate::random::random_difficulty;

/// Takes one step at a time, until there is none left or `enough`. That is given the depths so far, the priority of the
/// last step and that of the next. `priorities` has each patch's steps in order.
fn take_steps(priorities: &[Vec<f32>], enough: impl Fn(&[usize], f32, f32) -> bool) -> Vec<usize> {
    let (mut depths, mut last) = (vec![0; priorities.len()], f32::INFINITY);
    loop {
        let open =
            (0..depths.len()).filter_map(|patch| Some((*priorities[patch].get(depths[patch])?, depths[patch], patch)));
        match open.min_by(|a, b| b.0.total_cmp(&a.0).then((a.1, a.2).cmp(&(b.1, b.2)))) {
            Some((next, _, patch)) if !enough(&depths, last, next) => (depths[patch], last) = (depths[patch] + 1, next),
            _ => return depths,
        }
    }
}

fn spend(priorities: &[Vec<f32>], steps: usize) -> Vec<usize> {
    take_steps(priorities, |depths, _, _| depths.iter().sum::<usize>() == steps)
}

fn averages(difficulty: f32, divisors: &[f32]) -> Vec<f32> {
    divisors.iter().map(|divisor| difficulty.abs() / divisor).collect()
}

/// The slopes of the lower convex hull of a patch's squared errors against their costs.
fn gains(errors: &[f32], costs: &[f32], steps: usize) -> Vec<f32> {
    let mean_gain =
        |from: usize, to: usize| (errors[from] - errors[to]) * (errors[from] + errors[to]) / (costs[to] - costs[from]);
    let best = |from: usize| (from + 1..errors.len()).map(|to| mean_gain(from, to)).fold(0.0, f32::max).abs();
    (0..steps).map(|step| (0..=step).map(best).fold(f32::INFINITY, f32::min)).collect()
}

/// Highest averages.
pub fn allocate(difficulty: &[f32], divisors: &[f32], steps: usize) -> Vec<u32> {
    let priorities = Vec::from_iter(difficulty.iter().map(|&difficulty| averages(difficulty, divisors)));
    spend(&priorities, steps).into_iter().map(|depth| depth as u32).collect()
}

impl Memory<'_> {
    pub(super) fn control(&self) -> Control {
        let words: Vec<u32> = self.buffers[self.program.ports.control.0].iter().map(|&word| word as u32).collect();
        *bytemuck::from_bytes(bytemuck::cast_slice(&words))
    }

    pub(super) fn score(&mut self, &Score { field, minus, periodic, target }: &Score) {
        let schedule = self.schedule();
        let control = self.control();
        let (grid, mut squares) = (schedule.grid, vec![0.0; schedule.patches()]);
        let Some((measure, field)) = field else {
            let draw = |patch: usize| {
                let sample = control.first_sample.wrapping_add((patch / grid.count()) as u32);
                random_difficulty(control.seed(), sample, control.time, (patch % grid.count()) as u32)
            };
            self.buffers[target.buffer.0] = (0..schedule.patches()).map(draw).collect();
            return;
        };
        for [sample, channel] in pairs(schedule.samples, field.shape.channels) {
            for cell in positions(grid.extent) {
                let shifted = |axis: usize, shift: isize| {
                    let (mut cell, at, side) = (cell, cell[axis] as isize + shift, grid.extent[axis] as isize);
                    cell[axis] = if periodic[axis] { at.rem_euclid(side) } else { at.clamp(0, side - 1) } as usize;
                    let site = Site { sample, cell };
                    self.get(&field, site, channel) - minus.map_or(0.0, |minus| self.get(&minus, site, channel))
                };
                squares[sample * grid.count() + grid.patch_of(cell)] += match measure {
                    Measure::Size => shifted(0, 0).powi(2),
                    Measure::Roughness => {
                        (0..3).map(|axis| ((shifted(axis, 1) - shifted(axis, -1)) / 2.0).powi(2)).sum()
                    }
                };
            }
        }
        self.buffers[target.buffer.0] = squares.into_iter().map(f64::sqrt).collect();
    }

    pub(super) fn allocate(&mut self, Allocate { priorities, limit, estimate, allowances }: &Allocate) {
        let schedule = self.schedule();
        let control = self.control();
        let shape = estimate.difficulty.shape;
        for first in (0..schedule.samples).step_by(limit.samples()) {
            let samples = first..first + limit.samples();
            let forecast =
                |site| Vec::from_iter((0..shape.channels).map(|k| self.get(&estimate.difficulty, site, k) as f32));
            let sites =
                samples.clone().flat_map(|sample| positions(shape.extent).map(move |cell| Site { sample, cell }));
            let errors = Vec::from_iter(sites.map(forecast));
            let priorities = Vec::from_iter(errors.iter().map(|errors| match priorities {
                Priorities::Averages { divisors } => averages(errors[0], divisors),
                Priorities::Gains { costs } => gains(errors, costs, schedule.steps),
            }));
            let (depths, met) = if let Limit::Tolerance(field) = limit {
                let values =
                    self.buffers[field.buffer.0].chunks(field.shape.elements()).nth(first).into_iter().flatten();
                let allowed = values.map(|value| value * value).sum::<f64>() * f64::from(control.tolerance).powi(2);
                let is_met = |depths: &[usize]| {
                    errors.iter().zip(depths).map(|(errors, &k)| f64::from(errors[k]).powi(2)).sum::<f64>() <= allowed
                };
                let depths = take_steps(&priorities, |depths, last, next| next == 0.0 || next < last && is_met(depths));
                let met = is_met(&depths);
                (depths, met)
            } else if let Limit::Threshold = limit {
                (take_steps(&priorities, |_, _, next| next < control.threshold), true)
            } else {
                (spend(&priorities, allowances.map_or(control.steps as usize, |own| self.word(own, first))), true)
            };
            samples.for_each(|sample| {
                self.put(estimate.status, sample, (Status::of(&errors.concat(), met) as u32).into())
            });
            for (patch, depth) in (first * schedule.grid.count()..).zip(depths) {
                self.put(estimate.depths, patch, depth as f64);
            }
        }
    }

    pub(super) fn enlist(&mut self) {
        let schedule = self.schedule();
        let own = schedule.enlistment.as_ref().expect("the schedule is a stage's own");
        let grid = schedule.grid;
        let main = self.program.main_schedule();
        let depth_in = |number: usize, patch: usize| self.word(self.program.schedules[number].depths, patch);
        // The least distance between the cells of two patches, in whole patches.
        let ring = |one: &Patch, other: &Patch| {
            let along = |axis: usize| {
                let past = |from: &Patch, to: &Patch| {
                    (to.corner[axis] + grid.extent[axis] + 1 - from.corner[axis] - from.lengths[axis])
                        % grid.extent[axis]
                };
                let is_level = one.corner[axis] == other.corner[axis];
                if is_level { 0 } else { past(one, other).min(past(other, one)).div_ceil(grid.patch[axis]) }
            };
            AXES.map(along).into_iter().fold(0, usize::max)
        };
        let depth_of = |patch: usize| {
            if own.keeping.contains(&depth_in(main, patch)) {
                return own.outer_lists + own.steps.min(depth_in(main, patch) + 1 - own.keeping.start());
            }
            let first = patch - patch % grid.count();
            let rings_to_a_seed = (first..first + grid.count()).flat_map(|other| {
                let apart = ring(&grid.locate(patch), &grid.locate(other));
                let reader = schedule.read_by.zip(own.reader);
                let read = reader.filter(|(number, reader)| depth_in(*number, other) >= reader.least_depth);
                [
                    own.keeping.contains(&depth_in(main, other)).then_some(apart),
                    read.map(|(_, reader)| apart.saturating_sub(reader.rings)),
                ]
            });
            rings_to_a_seed.flatten().min().map_or(0, |rings| own.outer_lists.saturating_sub(rings))
        };
        self.buffers[schedule.depths.0] = (0..schedule.patches()).map(|patch| depth_of(patch) as f64).collect();
    }

    pub(super) fn pack(&mut self) {
        let schedule = self.schedule();
        if schedule.slots == 0 {
            return;
        }
        let depths: Vec<usize> = (0..schedule.patches()).map(|patch| self.word(schedule.depths, patch)).collect();
        let mut order: Vec<usize> = (0..depths.len()).collect();
        order.sort_by_key(|&patch| std::cmp::Reverse(depths[patch]));
        for (row, patch) in order.into_iter().enumerate() {
            self.put(schedule.order, row, patch as f64);
            self.put(schedule.rows, patch, row as f64);
        }
        for step in 0..schedule.steps {
            let count = depths.iter().filter(|&&depth| depth > step).count();
            self.put(schedule.counts, step, count.min(schedule.slots) as f64);
            if let Some(demand) = schedule.demand.filter(|_| step == 0) {
                self.put(demand, 0, count as f64);
            }
        }
    }
}
