//! The reference's gathering, noise and blending.

use super::{Memory, Site, block};
use crate::adapt::windows::Windows;
use crate::compile::program::{Blend, Gather, Noise, Tiles};
use crate::domain::ONE_CELL;
use crate::random::{NoiseSite, normal};

impl Memory<'_> {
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
