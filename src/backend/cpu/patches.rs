//! The kernels between the field and its patches: gather, noise and blend for windows, and scatter for slots.

use super::arena::Memory;
use super::parallel_for;
use super::simd::update;
use super::slots::Slots;
use super::walk::tile_count;
use crate::adapt::windows::{Cover, Windows};
use crate::compile::program::{Blend, Gather, Noise, Scatter, Tensor, Tiles};
use crate::domain::{AXES, ONE_CELL, cells, index_of, position_of, positions};
use crate::random::{NoiseSite, normal};

/// [`Windows::covers`] of each axis.
pub type Covers = [Vec<[Cover; 2]>; 3];

const ALL_WINDOWS: Tiles = Tiles::Windows { step: 0 };

/// Fills each listed window of `target` with `value(sample, channel, cell of the field)`, and zeros past a wall.
fn fill_windows(
    memory: &Memory<'_>,
    (windows, tiles): (&Windows, Tiles),
    target: &Tensor,
    cost: usize,
    value: impl Fn(usize, usize, usize) -> f32 + Sync,
) {
    let grid = windows.grid;
    let channels = target.shape.channels;
    let area = cells(windows.extent());
    let values = memory.buffer::<f32>(target.buffer);
    parallel_for(tile_count(memory, tiles) * channels, area * cost, &|plane| {
        let patch = patch_in(memory, tiles, plane / channels);
        let sample = patch / grid.count();
        let place = grid.place(patch % grid.count());
        // SAFETY: each item writes one channel of one window.
        let lines = unsafe { values.write(plane * area, area) }.chunks_mut(windows.extent()[2]);
        let height = windows.extent()[1];
        for (row, line) in lines.enumerate() {
            let line_origin = windows.source(0, place[0], row / height).zip(windows.source(1, place[1], row % height));
            for (column, slot) in line.iter_mut().enumerate() {
                let origin = line_origin.zip(windows.source(2, place[2], column));
                *slot =
                    origin.map_or(0.0, |((z, y), x)| value(sample, plane % channels, index_of([z, y, x], grid.extent)));
            }
        }
    });
}

/// The patch, numbered across the batch, whose window is in `row`.
fn patch_in(memory: &Memory<'_>, tiles: Tiles, row: usize) -> usize {
    match tiles {
        Tiles::Dense { .. } => row,
        _ => memory.buffer::<u32>(memory.schedule().order).all()[row] as usize,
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

pub fn noise(memory: &Memory<'_>, Noise { tiles, windows, step, sigma, place, target }: &Noise) {
    let control = memory.control();
    fill_windows(memory, (windows, *tiles), target, 2048, |sample, channel, cell| {
        let sample = control.first_sample.wrapping_add(sample as u32);
        let cell = place.number(position_of(cell, windows.grid.extent));
        let site = NoiseSite { sample, time: control.time, step: *step as u32, channel: channel as u32, cell };
        (sigma * normal(control.seed(), site)) as f32
    });
}

pub fn blend(memory: &Memory<'_>, blend: &Blend, covers: &Covers) {
    let schedule = memory.schedule();
    let active = tile_count(memory, ALL_WINDOWS);
    let [base, refined, target] = [&blend.base, &blend.refined, &blend.target].map(|tensor| memory.view(tensor));
    let rows = memory.buffer::<u32>(schedule.rows).all();
    let [depth, height, width] = schedule.grid.extent;
    let counts = schedule.grid.counts();
    let weighs = |cover: &&Cover| cover.weight > 0.0;
    parallel_for(schedule.samples * target.channels * depth * height, width * 128, &|line| {
        let volume = line / height / depth;
        let sample = volume / target.channels;
        let channel = volume % target.channels;
        // SAFETY: each item writes one line of the field.
        let values = unsafe { target.values.write(line * width, width) };
        let starts = base.values.read(line * width, width);
        values.fill(0.0);
        for z in covers[0][line / height % depth].iter().filter(weighs) {
            for y in covers[1][line % height].iter().filter(weighs) {
                let first_patch = sample * cells(counts) + index_of([z.place as usize, y.place as usize, 0], counts);
                let first_cell = index_of([z.local as usize, y.local as usize, 0], blend.windows.extent());
                for ((correction, &start), columns) in values.iter_mut().zip(starts).zip(&covers[2]) {
                    for x in columns.iter().filter(weighs) {
                        let row = rows[first_patch + x.place as usize] as usize;
                        if row < active {
                            let value =
                                refined.values.read(refined.offset(row, first_cell + x.local as usize, channel), 1)[0];
                            *correction +=
                                z.weight * y.weight * x.weight * if blend.holds_fields { value - start } else { value };
                        }
                    }
                }
            }
        }
        values.iter_mut().zip(starts).for_each(|(value, start)| *value += start);
    });
}

pub fn scatter(memory: &Memory<'_>, scatter: &Scatter) {
    let storage = scatter.storage();
    let slots = Slots::new(memory, storage, scatter.step);
    let [sparse, target] = [&scatter.values, &scatter.target].map(|tensor| memory.view(tensor));
    let other_field = scatter.onto.filter(|&onto| onto != scatter.target).map(|onto| memory.view(&onto));
    parallel_for(tile_count(memory, scatter.tiles()), 32 * scatter.values.shape.elements(), &|slot| {
        let patch = slots.patch_in(slot);
        let [planes, rows, columns] = patch.lengths;
        for line in positions([planes, rows, 1]) {
            let own = AXES.map(|axis| line[axis] + storage.margin[axis]);
            let from = index_of(own, storage.extent());
            let to = index_of(storage.cell_in_field(&patch, own), storage.grid.extent);
            for channel in 0..target.channels {
                // SAFETY: each item writes the cells of one patch.
                let values = unsafe { target.values.write(target.offset(patch.sample, to, channel), columns) };
                let own = sparse.values.read(sparse.offset(slot, from, channel), columns);
                match (&other_field, scatter.onto) {
                    (Some(field), _) => {
                        let starts = field.values.read(field.offset(patch.sample, to, channel), columns);
                        values.iter_mut().zip(starts).zip(own).for_each(|((value, start), own)| *value = start + own);
                    }
                    (None, Some(_)) => update(values, own, |value, own| value + own),
                    (None, None) => update(values, own, |_, own| own),
                }
            }
        }
    });
}
