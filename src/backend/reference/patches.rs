//! The reference's gathering, noise, blending and scattering.

use super::{Memory, Site};
use crate::adapt::windows::Windows;
use crate::compile::program::{Blend, Gather, Noise, Scatter, Tiles};
use crate::domain::{AXES, ONE_CELL, index_of, positions};
use crate::random::{NoiseSite, normal};

impl Memory<'_> {
    /// The patch, numbered across the batch, whose window is in `row`.
    fn patch_in(&self, tiles: Tiles, row: usize) -> usize {
        if matches!(tiles, Tiles::Dense { .. }) { row } else { self.word(self.schedule().order, row) }
    }

    /// The cell of the field that a cell of a window stands for.
    fn origin(&self, windows: &Windows, tiles: Tiles, site: Site) -> Option<Site> {
        let patch = self.patch_in(tiles, site.sample);
        let grid = windows.grid;
        let [z, y, x] = AXES.map(|axis| windows.source(axis, grid.place(patch % grid.count())[axis], site.cell[axis]));
        Some(Site { sample: patch / grid.count(), cell: [z?, y?, x?] })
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

    pub(super) fn noise(&mut self, Noise { tiles, windows, step, sigma, place, target }: &Noise) {
        let control = self.control();
        for site in self.sites(*tiles, target.shape.extent) {
            for channel in 0..target.shape.channels {
                let key = self.origin(windows, *tiles, site).map(|Site { sample, cell }| NoiseSite {
                    sample: control.first_sample.wrapping_add(sample as u32),
                    time: control.time,
                    step: *step as u32,
                    channel: channel as u32,
                    cell: place.number(cell),
                });
                self.set(target, site, channel, key.map_or(0.0, |key| sigma * normal(control.seed(), key)));
            }
        }
    }

    pub(super) fn scatter(&mut self, scatter @ Scatter { step, values, onto, target }: &Scatter) {
        let storage = scatter.storage();
        let mut sites = self.sites(Tiles::Dense { samples: self.schedule().samples }, target.shape.extent);
        sites.retain(|&site| self.depth_at(storage.grid, site) > *step);
        for site in sites {
            for channel in 0..target.shape.channels {
                let start = onto.map_or(0.0, |onto| self.get(&onto, site, channel));
                self.set(target, site, channel, start + self.get(values, self.in_slot(storage, site), channel));
            }
        }
    }

    pub(super) fn blend(&mut self, Blend { windows, base, refined, holds_fields, target }: &Blend) {
        let schedule = self.schedule();
        let covers = AXES.map(|axis| windows.covers(axis));
        for site in self.sites(Tiles::Dense { samples: schedule.samples }, target.shape.extent) {
            for channel in 0..target.shape.channels {
                let start = self.get(base, site, channel);
                let mut correction = 0.0;
                for pick in positions([2; 3]) {
                    let picked = AXES.map(|axis| covers[axis][site.cell[axis]][pick[axis]]);
                    let patch = site.sample * windows.grid.count()
                        + index_of(picked.map(|cover| cover.place as usize), windows.grid.counts());
                    let weight: f64 = picked.iter().map(|cover| f64::from(cover.weight)).product();
                    if weight > 0.0 && self.word(schedule.depths, patch) > 0 {
                        let cell = picked.map(|cover| cover.local as usize);
                        let value = self.get(refined, Site { sample: self.word(schedule.rows, patch), cell }, channel);
                        correction += weight * if *holds_fields { value - start } else { value };
                    }
                }
                self.set(target, site, channel, start + correction);
            }
        }
    }
}
