//! The reference's scheduling, gathering and blending.

use super::{Memory, Site, block};
use crate::adapt::windows::Windows;
use crate::compile::program::{Allocate, Blend, Control, Gather, Noise, Tiles};
use crate::model::shape::ONE_CELL;
use crate::random::{NoiseSite, normal};

/// Highest averages, one step at a time. Priorities are f32, which is part of the definition.
pub fn allocate(difficulty: &[f32], divisors: &[f32], steps: usize) -> Vec<u32> {
    let mut depths = vec![0; difficulty.len()];
    for _ in 0..steps {
        let open = (0..depths.len()).filter(|&patch| depths[patch] < divisors.len());
        let priority = |patch: usize| difficulty[patch].abs() / divisors[depths[patch]];
        let winner =
            open.min_by(|&a, &b| priority(b).total_cmp(&priority(a)).then((depths[a], a).cmp(&(depths[b], b))));
        winner.into_iter().for_each(|patch| depths[patch] += 1);
    }
    depths.into_iter().map(|depth| depth as u32).collect()
}

impl Memory<'_> {
    fn control(&self) -> Control {
        let words: Vec<u32> = self.buffers[self.program.ports.control.0].iter().map(|&word| word as u32).collect();
        *bytemuck::from_bytes(bytemuck::cast_slice(&words))
    }

    pub(super) fn allocate(&mut self, Allocate { divisors, estimate }: &Allocate) {
        let difficulty: Vec<f32> = self.buffers[estimate.difficulty.0].iter().map(|&value| value as f32).collect();
        for (sample, values) in difficulty.chunks(self.program.schedule().grid.count()).enumerate() {
            let accepted = values.iter().all(|value| (0.0..f32::INFINITY).contains(value));
            self.put(estimate.status, sample, f64::from(!accepted));
            for (patch, depth) in allocate(values, divisors, self.control().steps as usize).into_iter().enumerate() {
                self.put(estimate.depths, sample * values.len() + patch, depth.into());
            }
        }
    }

    pub(super) fn pack(&mut self) {
        let schedule = self.program.schedule();
        let depths: Vec<usize> = (0..schedule.patches()).map(|patch| self.word(schedule.depths, patch)).collect();
        let mut order: Vec<usize> = (0..depths.len()).collect();
        order.sort_by_key(|&patch| std::cmp::Reverse(depths[patch]));
        for (row, patch) in order.into_iter().enumerate() {
            self.put(schedule.order, row, patch as f64);
            self.put(schedule.rows, patch, row as f64);
        }
        for step in 0..schedule.steps {
            self.put(schedule.counts, step, depths.iter().filter(|&&depth| depth > step).count() as f64);
        }
    }

    /// The patch, numbered across the batch, whose window is in `row`.
    fn patch_in(&self, tiles: Tiles, row: usize) -> usize {
        if matches!(tiles, Tiles::Dense { .. }) { row } else { self.word(self.program.schedule().order, row) }
    }

    /// The cell of the field that a cell of a window stands for.
    fn origin(&self, windows: &Windows, tiles: Tiles, site: Site) -> Option<Site> {
        let (patch, grid) = (self.patch_in(tiles, site.sample), windows.grid);
        let [y, x] = [0, 1].map(|axis| windows.source(axis, grid.place(patch % grid.count())[axis], site.cell[axis]));
        Some(Site { sample: patch / grid.count(), cell: [y?, x?] })
    }

    pub(super) fn gather(&mut self, Gather { windows, source, target }: &Gather) {
        let tiles = Tiles::Windows { step: 0 };
        for site in self.sites(tiles, target.shape.extent) {
            let origin = match target.shape.extent {
                ONE_CELL if source.shape.extent == ONE_CELL => {
                    Some(Site { sample: self.patch_in(tiles, site.sample) / windows.grid.count(), ..site })
                }
                _ => self.origin(windows, tiles, site),
            };
            for channel in 0..target.shape.channels {
                self.set(target, site, channel, origin.map_or(0.0, |origin| self.get(source, origin, channel)));
            }
        }
    }

    pub(super) fn noise(&mut self, Noise { tiles, windows, step, sigma, target }: &Noise) {
        let control = self.control();
        for site in self.sites(*tiles, target.shape.extent) {
            for channel in 0..target.shape.channels {
                let key = self.origin(windows, *tiles, site).map(|Site { sample, cell: [y, x] }| NoiseSite {
                    sample: control.first_sample.wrapping_add(sample as u32),
                    time: control.time,
                    step: *step as u32,
                    channel: channel as u32,
                    cell: (y * windows.grid.extent[1] + x) as u32,
                });
                self.set(target, site, channel, key.map_or(0.0, |key| sigma * normal(control.seed(), key)));
            }
        }
    }

    pub(super) fn blend(&mut self, Blend { windows, base, refined, holds_fields, target }: &Blend) {
        let (schedule, covers) = (self.program.schedule(), [windows.covers(0), windows.covers(1)]);
        let [patch_rows, patch_columns] = windows.grid.counts();
        for site in self.sites(Tiles::Dense { samples: schedule.samples }, target.shape.extent) {
            for channel in 0..target.shape.channels {
                let (start, mut correction) = (self.get(base, site, channel), 0.0);
                for pick in block([2, 2]) {
                    let [y, x] = [0, 1].map(|axis| covers[axis][site.cell[axis]][pick[axis]]);
                    let patch = (site.sample * patch_rows + y.place as usize) * patch_columns + x.place as usize;
                    let weight = f64::from(y.weight) * f64::from(x.weight);
                    if weight > 0.0 && self.word(schedule.depths, patch) > 0 {
                        let cell = [y.local as usize, x.local as usize];
                        let value = self.get(refined, Site { sample: self.word(schedule.rows, patch), cell }, channel);
                        correction += weight * if *holds_fields { value - start } else { value };
                    }
                }
                self.set(target, site, channel, start + correction);
            }
        }
    }
}
