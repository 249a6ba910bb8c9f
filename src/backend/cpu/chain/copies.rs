//! The nodes that only move values: between tensors and rows, and from a row into its phases.

use pulp::Simd;

use super::rows::{MARGIN, Padding, Value};
use super::window::Window;
use crate::backend::cpu::arena::{Memory, View};
use crate::backend::cpu::fetch::Fetcher;
use crate::backend::cpu::pages::LINE;
use crate::backend::cpu::planar::Scaled;
use crate::backend::cpu::quads::{self, QUAD};
use crate::backend::cpu::simd::{update, vectors, vectors_mut};
use crate::compile::program::{Layout, PlanarChannel, Tensor};
use crate::domain::{ONE_CELL, Shape};

/// A sample, and a row of it.
type At = [usize; 2];

/// Reads a row from memory.
pub struct Import {
    source: Source,
    pub target: Value,
}

enum Source {
    Planar(Vec<PlanarChannel>),
    ChannelsLast(Tensor),
}

impl Import {
    pub fn of(tensor: Tensor, target: Value) -> Self {
        if tensor.layout == Layout::Planar || tensor.shape.extent == ONE_CELL {
            return Self::scaled(&PlanarChannel::all_of(tensor, None), target);
        }
        Self { source: Source::ChannelsLast(tensor), target }
    }

    pub fn scaled(channels: &[PlanarChannel], target: Value) -> Self {
        Self { source: Source::Planar(channels.to_vec()), target }
    }

    #[inline(always)]
    pub fn run<S: Simd>(&self, simd: S, memory: &Memory<'_>, [sample, row]: At, lines: &mut [f32]) {
        let pitch = self.target.pitch;
        let width = self.target.width();
        match &self.source {
            Source::Planar(channels) => {
                for (channel, line) in channels.iter().zip(lines.chunks_mut(pitch)) {
                    Scaled::new(memory, channel, sample).read(row * width, &mut line[MARGIN..][..width]);
                }
            }
            Source::ChannelsLast(tensor) => {
                let view = memory.view(tensor);
                let stride = view.strides.cell;
                let cells = view.values.read(view.offset(sample, row * width, 0), width * stride);
                let [whole_cells, whole_channels] = whole_quads::<S>(&view, width);
                for x in (0..whole_cells).step_by(S::F32_LANES) {
                    for first in (0..whole_channels).step_by(QUAD) {
                        let channels = quads::gather(simd, &cells[x * stride + first..], stride);
                        for (channel, &vector) in (first..).zip(&channels) {
                            vectors_mut::<S>(&mut lines[channel * pitch + MARGIN + x..][..S::F32_LANES])[0] = vector;
                        }
                    }
                }
                for (x, channel) in the_rest::<S>(&view, width) {
                    lines[channel * pitch + MARGIN + x] = cells[x * stride + channel];
                }
            }
        }
    }

    pub fn fetch(&self, fetcher: &mut Fetcher, memory: &Memory<'_>, [sample, row]: At) {
        let width = self.target.width();
        let mut add = |tensor, channel| fetcher.add_cells(&memory.view(tensor), [sample, row * width, channel], width);
        match &self.source {
            Source::Planar(channels) => channels.iter().for_each(|input| add(&input.field, input.channel)),
            Source::ChannelsLast(tensor) => add(tensor, 0),
        }
    }
}

/// Writes a row to memory.
pub struct Export {
    pub source: Value,
    pub target: Tensor,
}

impl Export {
    #[inline(always)]
    pub fn run<S: Simd>(&self, simd: S, memory: &Memory<'_>, [sample, row]: At, lines: &[f32]) {
        let pitch = self.source.pitch;
        let width = self.source.width();
        let view = memory.view(&self.target);
        let stride = view.strides.cell;
        // SAFETY: each row belongs to one band.
        let slots =
            |channel: usize| unsafe { view.values.write(view.offset(sample, row * width, channel), width * stride) };
        if self.target.layout == Layout::Planar {
            for channel in 0..view.channels {
                update(slots(channel), &lines[channel * pitch + MARGIN..], |_, value| value);
            }
            return;
        }
        let cells = slots(0);
        let [whole_cells, whole_channels] = whole_quads::<S>(&view, width);
        for x in (0..whole_cells).step_by(S::F32_LANES) {
            for first in (0..whole_channels).step_by(QUAD) {
                let mut channels = [simd.splat_f32s(0.0); QUAD];
                for (channel, vector) in (first..).zip(&mut channels) {
                    *vector = vectors::<S>(&lines[channel * pitch + MARGIN + x..][..S::F32_LANES])[0];
                }
                quads::scatter(simd, channels, &mut cells[x * stride + first..], stride);
            }
        }
        for (x, channel) in the_rest::<S>(&view, width) {
            cells[x * stride + channel] = lines[channel * pitch + MARGIN + x];
        }
    }

    pub fn fetch(&self, fetcher: &mut Fetcher, memory: &Memory<'_>, [sample, row]: At) {
        let width = self.source.width();
        let view = memory.view(&self.target);
        for channel in 0..if self.target.layout == Layout::Planar { view.channels } else { 1 } {
            fetcher.add_cells(&view, [sample, row * width, channel], width);
        }
    }
}

/// The cells and the channels of a channels-last row that are moved as whole vectors of quads.
#[inline(always)]
fn whole_quads<S: Simd>(view: &View<'_>, width: usize) -> [usize; 2] {
    [width - width % S::F32_LANES, view.channels.next_multiple_of(QUAD).min(view.strides.cell / QUAD * QUAD)]
}

/// The cell and the channel of each of the row's other values.
#[inline(always)]
fn the_rest<S: Simd>(view: &View<'_>, width: usize) -> impl Iterator<Item = (usize, usize)> {
    let [cells, channels] = whole_quads::<S>(view, width);
    let first_cell = move |channel: usize| if channel < channels { cells } else { 0 };
    (0..view.channels).flat_map(move |channel| (first_cell(channel)..width).map(move |x| (x, channel)))
}

/// Sorts the cells of a line by their place in a layer's stride, so that each of its taps reads consecutive floats.
pub struct Split {
    pub source: Value,
    pub target: Value,
    padding: Padding,
    start: usize,
    stride: usize,
}

impl Split {
    pub fn shape(source: Value, window: &Window) -> Shape {
        let stride = window.bundles.step[2];
        let phase = (window.counts[2] + (window.bundles.reach[2] - 1) / stride).next_multiple_of(LINE);
        let [planes, rows, _] = source.shape.extent;
        Shape { extent: [planes, rows, stride * phase], ..source.shape }
    }

    pub fn new(source: Value, target: Value, window: &Window) -> Self {
        Self { source, target, padding: window.padding(), start: window.start(), stride: window.bundles.step[2] }
    }

    #[inline(always)]
    pub fn run<S: Simd>(&self, simd: S, rows: &mut [f32], [from, to]: [usize; 2]) {
        let ranges = [from..from + self.source.row_floats(), to..to + self.target.row_floats()];
        let [source, target] = rows.get_disjoint_mut(ranges).expect("rows that are alive together do not overlap");
        self.padding.fill(&self.source, source);
        let width = self.target.width();
        let length = width / self.stride;
        for channel in 0..self.source.shape.channels {
            let line = &source[channel * self.source.pitch + self.start..][..width];
            let phases = &mut target[channel * self.target.pitch + MARGIN..][..width];
            match self.stride {
                2 => {
                    let (evens, odds) = phases.split_at_mut(length);
                    for ((even, odd), pair) in evens.iter_mut().zip(odds).zip(line.as_chunks().0) {
                        [*even, *odd] = *pair;
                    }
                }
                QUAD => {
                    for x in (0..length).step_by(S::F32_LANES) {
                        for (phase, &vector) in quads::gather(simd, &line[QUAD * x..], QUAD).iter().enumerate() {
                            vectors_mut::<S>(&mut phases[phase * length + x..][..S::F32_LANES])[0] = vector;
                        }
                    }
                }
                stride => {
                    for (phase, cells) in phases.chunks_mut(length).enumerate() {
                        cells.iter_mut().zip(line[phase..].iter().step_by(stride)).for_each(|(cell, x)| *cell = *x);
                    }
                }
            }
        }
    }
}
