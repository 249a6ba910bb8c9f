//! The kernels of isolated patches: gather, noise and blend.

use super::arena::Memory;
use super::share;
use super::walk::tile_count;
use crate::adapt::windows::{Cover, Windows};
use crate::compile::program::{Blend, Gather, Noise, Tensor, Tiles};
use crate::domain::{ONE_CELL, cells};
use crate::random::{NoiseSite, normal};

/// [`Windows::covers`] of each axis.
pub type Covers = [Vec<[Cover; 2]>; 2];

const ALL_WINDOWS: Tiles = Tiles::Windows { step: 0 };

/// Fills each listed window of `target` with `value(sample, channel, cell of the field)`, and zeros past a wall.
fn fill_windows(
    memory: &Memory<'_>,
    (windows, tiles): (&Windows, Tiles),
    target: &Tensor,
    cost: usize,
    value: impl Fn(usize, usize, usize) -> f32 + Sync,
) {
    let (grid, channels, area) = (windows.grid, target.shape.channels, cells(windows.extent()));
    let values = memory.buffer::<f32>(target.buffer);
    share(tile_count(memory, tiles) * channels, area * cost, &|plane| {
        let patch = patch_in(memory, tiles, plane / channels);
        let (sample, place) = (patch / grid.count(), grid.place(patch % grid.count()));
        // SAFETY: each item writes one channel of one window.
        let lines = unsafe { values.write(plane * area, area) }.chunks_mut(windows.extent()[1]);
        for (row, line) in lines.enumerate() {
            let y = windows.source(0, place[0], row);
            for (column, slot) in line.iter_mut().enumerate() {
                let origin = y.zip(windows.source(1, place[1], column));
                *slot = origin.map_or(0.0, |(y, x)| value(sample, plane % channels, y * grid.extent[1] + x));
            }
        }
    });
}

/// The patch, numbered across the batch, whose window is in `row`.
fn patch_in(memory: &Memory<'_>, tiles: Tiles, row: usize) -> usize {
    match tiles {
        Tiles::Dense { .. } => row,
        _ => memory.buffer::<u32>(memory.program.schedule().order).all()[row] as usize,
    }
}

pub fn gather(memory: &Memory<'_>, Gather { windows, source, target }: &Gather) {
    let view = memory.view(source);
    if [source.shape.extent, target.shape.extent] != [ONE_CELL; 2] {
        let value = |sample, channel, cell| view.values.read(view.offset(sample, cell, channel), 1)[0];
        return fill_windows(memory, (windows, ALL_WINDOWS), target, 64, value);
    }
    // SAFETY: this branch runs on one thread.
    let rows = unsafe { memory.buffer::<f32>(target.buffer).write_all() }.chunks_mut(view.channels);
    for (row, values) in rows.take(tile_count(memory, ALL_WINDOWS)).enumerate() {
        view.copy_channels(patch_in(memory, ALL_WINDOWS, row) / windows.grid.count(), 0, 0, values);
    }
}

pub fn noise(memory: &Memory<'_>, Noise { tiles, windows, step, sigma, target }: &Noise) {
    let control = memory.control();
    fill_windows(memory, (windows, *tiles), target, 2048, |sample, channel, cell| {
        let sample = control.first_sample.wrapping_add(sample as u32);
        let site =
            NoiseSite { sample, time: control.time, step: *step as u32, channel: channel as u32, cell: cell as u32 };
        (sigma * normal(control.seed(), site)) as f32
    });
}

pub fn blend(memory: &Memory<'_>, blend: &Blend, covers: &Covers) {
    let (schedule, active) = (memory.program.schedule(), tile_count(memory, ALL_WINDOWS));
    let [base, refined, target] = [&blend.base, &blend.refined, &blend.target].map(|tensor| memory.view(tensor));
    let rows = memory.buffer::<u32>(schedule.rows).all();
    let ([height, width], counts, window_width) =
        (schedule.grid.extent, schedule.grid.counts(), blend.windows.extent()[1]);
    share(schedule.samples * target.channels * height, width * 128, &|line| {
        let (sample, channel) = (line / height / target.channels, line / height % target.channels);
        // SAFETY: each item writes one line of the field.
        let slots = unsafe { target.values.write(line * width, width) };
        for ((slot, &start), columns) in slots.iter_mut().zip(base.values.read(line * width, width)).zip(&covers[1]) {
            let mut correction = 0.0;
            for y in covers[0][line % height].iter().filter(|cover| cover.weight > 0.0) {
                for x in columns.iter().filter(|cover| cover.weight > 0.0) {
                    let row = rows[(sample * counts[0] + y.place as usize) * counts[1] + x.place as usize] as usize;
                    if row < active {
                        let cell = y.local as usize * window_width + x.local as usize;
                        let value = refined.values.read(refined.offset(row, cell, channel), 1)[0];
                        correction += y.weight * x.weight * if blend.holds_fields { value - start } else { value };
                    }
                }
            }
            *slot = start + correction;
        }
    });
}
