//! The launches that move patches between a field and their windows or slots, and that give them noise.

use bytemuck::Zeroable;

use super::args::{self, triple};
use super::encoder::Encoder;
use crate::adapt::windows::Windows;
use crate::compile::program::{Blend, Gather, Noise, Scatter, Tensor, Tiles};
use crate::domain::ONE_CELL;
use crate::error::Result;

impl Encoder<'_> {
    pub(super) fn gather(&mut self, Gather { windows, source, target }: &Gather) -> Result<()> {
        let args = args::GatherArgs {
            windows: self.windows(windows, Tiles::Windows { step: 0 }, target),
            source: self.at(source.buffer),
            target: self.at(target.buffer),
            one_cell: ([source.shape.extent, target.shape.extent] == [ONE_CELL; 2]).into(),
            unused: 0,
        };
        self.launch_grid_stride("gather", self.length(target), &args)
    }

    pub(super) fn noise(&mut self, Noise { tiles, windows, step, sigma, place, target }: &Noise) -> Result<()> {
        let args = args::NoiseArgs {
            windows: self.windows(windows, *tiles, target),
            control: self.at(self.program.ports.control),
            target: self.at(target.buffer),
            sigma: *sigma as f32,
            step: *step as u32,
            origin: place.origin.map(|cell| cell as u32),
            last: place.whole.map(|side| (side - 1) as u32),
        };
        self.launch_grid_stride("noise", self.length(target), &args)
    }

    pub(super) fn blend(&mut self, Blend { windows, base, refined, holds_fields, target }: &Blend) -> Result<()> {
        let schedule = self.schedule();
        let args = args::BlendArgs {
            windows: self.windows(windows, Tiles::Windows { step: 0 }, target),
            covers: [self.table(&windows.covers(0))?, self.table(&windows.covers(1))?, self.table(&windows.covers(2))?],
            rows: self.at(schedule.rows),
            base: self.at(base.buffer),
            refined: self.at(refined.buffer),
            target: self.at(target.buffer),
            samples: schedule.samples as i32,
            holds_fields: (*holds_fields).into(),
        };
        self.launch_grid_stride("blend", self.length(target), &args)
    }

    pub(super) fn scatter(&mut self, scatter: &Scatter) -> Result<()> {
        let args = args::ScatterArgs {
            tiles: self.tiles(scatter.tiles(), scatter.storage().extent()),
            values: self.view(&scatter.values),
            onto: scatter.onto.map_or(Zeroable::zeroed(), |onto| self.view(&onto)),
            target: self.at(scatter.target.buffer),
        };
        let (capacity, area) = self.extent_of(scatter.tiles(), scatter.storage().extent());
        self.launch_grid_stride("scatter", capacity * area, &args)
    }

    fn length(&self, tensor: &Tensor) -> usize {
        self.program.buffers[tensor.buffer.0].length
    }

    fn windows(&self, windows: &Windows, tiles: Tiles, target: &Tensor) -> args::Windows {
        let args::Tiles { count, fixed_count, .. } = self.tiles(tiles, windows.extent());
        args::Windows {
            order: if count == 0 { 0 } else { self.at(self.schedule().order) },
            count,
            grid: windows.grid.into(),
            extent: windows.extent().into(),
            halo: triple(windows.halo),
            periodic: windows.periodic.map(i32::from),
            fixed_count,
            channels: target.shape.channels as i32,
        }
    }
}
