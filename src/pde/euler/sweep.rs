//! One step of the scheme along one axis of a periodic `[channel, *space]` field.
//!
//! The field is viewed as `[outer, row, column]`, where the rows follow the axis. A thread takes a slab of the first
//! axis and cuts it into blocks that fit its cache. Each block is copied, with two ghost rows at each end, into a flat
//! buffer in which a cell's neighbour lies one block width away. So the same vector loops serve every axis.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::lanes::{Lanes, MAX_LANES};
use super::riemann::{self, State};
use crate::domain::pieces;

const GHOSTS: usize = 2;
/// Slabs are this many rows thick.
const SLAB: usize = 16;
/// A narrower block reads memory in pieces too short to prefetch, and a larger one leaves a small L2 cache.
const BLOCK_COLUMNS: usize = 256;
const BLOCK_CELLS: usize = SLAB * BLOCK_COLUMNS;
/// A buffer has room for ghosts and for a last vector that overhangs. It is no multiple of a page, so the channels
/// fall on different sets of the cache.
const BUFFER: usize = BLOCK_CELLS + 2 * GHOSTS * BLOCK_COLUMNS + MAX_LANES;

pub struct Sweep<'a> {
    pub field: &'a [f32],
    pub grid: &'a [usize],
    pub axis: usize,
    pub gamma: f32,
    /// The time step over the size of a cell.
    pub ratio: f32,
}

impl Sweep<'_> {
    /// Writes the field after the step into `next`, and returns the speed of the fastest wave.
    pub fn run<const C: usize>(&self, next: &mut [f32]) -> f32 {
        let cells = self.field.len() / C;
        let slab_cells = SLAB * cells / self.grid[0];
        let mut channels = Vec::from_iter(next.chunks_mut(cells).map(|channel| channel.chunks_mut(slab_cells)));
        let slabs = pieces(0..cells, slab_cells).map(|cells| Slab::<C> {
            sweep: self,
            cells,
            next: std::array::from_fn(|channel| channels[channel].next().expect("each channel has every slab")),
        });
        let arch = Arch::new();
        Vec::from_iter(slabs).into_par_iter().map(|slab| arch.dispatch(slab)).reduce(|| 0.0, f32::max)
    }

    fn columns(&self) -> usize {
        self.grid[self.axis + 1..].iter().product()
    }

    /// The field's channel for one of a state's, whose first velocity is that along the axis.
    fn channel(&self, of_state: usize) -> usize {
        match of_state {
            1 => 1 + self.axis,
            other if other == 1 + self.axis => 1,
            other => other,
        }
    }
}

struct Slab<'a, const C: usize> {
    sweep: &'a Sweep<'a>,
    cells: Range<usize>,
    next: [&'a mut [f32]; C],
}

struct Block {
    /// The cell at which the field's row 0 meets the block's first column.
    origin: usize,
    rows: Range<usize>,
    width: usize,
}

type Buffers<const C: usize> = [[f32; BUFFER]; C];

impl<const C: usize> WithSimd for Slab<'_, C> {
    type Output = f32;

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) -> f32 {
        let columns = self.sweep.columns();
        let length = self.sweep.grid[self.sweep.axis];
        let own_rows = self.cells.start / columns..self.cells.end / columns;
        // `Box::new` would build them on the stack, which overflows when a thread nests many stolen jobs.
        let mut memory = vec![1.0; 3 * C * BUFFER];
        let [states, low, high] = memory.as_chunks_mut().0.as_chunks_mut().0 else { unreachable!("it holds three") };
        let mut fastest = 0.0_f32;
        for line in pieces(own_rows, length) {
            let first = line.start % length;
            for part in pieces(0..columns, BLOCK_COLUMNS) {
                for rows in pieces(first..first + line.len(), BLOCK_CELLS / part.len()) {
                    let block = Block { origin: (line.start - first) * columns + part.start, rows, width: part.len() };
                    self.gather(&block, states);
                    fastest = fastest.max(self.fluxes(simd, &block, states, low, high));
                    self.update(&block, states);
                }
            }
        }
        fastest
    }
}

impl<const C: usize> Slab<'_, C> {
    /// How many of a block's rows follow each other in the field's memory.
    #[inline(always)]
    fn adjacent_rows(&self, block: &Block) -> usize {
        if block.width == self.sweep.columns() { block.rows.len() } else { 1 }
    }

    #[inline(always)]
    fn gather(&self, block: &Block, states: &mut Buffers<C>) {
        let Sweep { field, grid, axis, .. } = *self.sweep;
        let columns = self.sweep.columns();
        let before = (0..GHOSTS).map(|ghost| (block.rows.start + grid[axis] - GHOSTS + ghost) % grid[axis]);
        let after = (0..GHOSTS).map(|ghost| (block.rows.end + ghost) % grid[axis]);
        let own = pieces(block.rows.clone(), self.adjacent_rows(block));
        let mut filled = 0;
        for rows in before.map(|row| row..row + 1).chain(own).chain(after.map(|row| row..row + 1)) {
            let count = rows.len() * block.width;
            for (channel, buffer) in states.iter_mut().enumerate() {
                let first = self.sweep.channel(channel) * (field.len() / C) + block.origin + rows.start * columns;
                buffer[filled..filled + count].copy_from_slice(&field[first..first + count]);
            }
            filled += count;
        }
    }

    /// Replaces the conserved `states` by the flux through each row's low face, and returns the fastest wave's speed.
    #[inline(always)]
    fn fluxes<S: Simd>(
        &self,
        simd: S,
        block: &Block,
        states: &mut Buffers<C>,
        low: &mut Buffers<C>,
        high: &mut Buffers<C>,
    ) -> f32 {
        let Sweep { gamma, ratio, .. } = *self.sweep;
        let width = block.width;
        let vectors = |extra_rows: usize| (0..(block.rows.len() + extra_rows) * width).step_by(S::F32_LANES);
        for cell in vectors(2 * GHOSTS) {
            store(riemann::primitive(load(simd, states, cell), gamma), states, cell);
        }
        for cell in vectors(GHOSTS) {
            let three =
                [load(simd, states, cell), load(simd, states, cell + width), load(simd, states, cell + 2 * width)];
            let faces = riemann::faces(three, gamma, ratio);
            store(faces[0], low, cell);
            store(faces[1], high, cell);
        }
        let faces = (block.rows.len() + 1) * width;
        let mut fastest = Lanes::all(simd, 0.0);
        let mut last = fastest;
        for face in vectors(1) {
            let (flux, speeds) = riemann::flux(load(simd, high, face), load(simd, low, face + width), gamma);
            store(flux, states, face);
            fastest = fastest.max(last);
            last = speeds;
        }
        // The lanes that overhang the block hold what an earlier one left.
        fastest
            .floats()
            .iter()
            .chain(&last.floats()[..=(faces - 1) % S::F32_LANES])
            .fold(0.0, |most, speed| speed.max(most))
    }

    #[inline(always)]
    fn update(&mut self, block: &Block, fluxes: &Buffers<C>) {
        let Sweep { field, ratio, .. } = *self.sweep;
        let columns = self.sweep.columns();
        for rows in pieces(block.rows.clone(), self.adjacent_rows(block)) {
            let first = block.origin + rows.start * columns;
            let face = (rows.start - block.rows.start) * block.width;
            for (of_state, flux) in fluxes.iter().enumerate() {
                let channel = self.sweep.channel(of_state);
                let old = &field[channel * (field.len() / C) + first..][..rows.len() * block.width];
                let new = &mut self.next[channel][first - self.cells.start..][..old.len()];
                let entering = &flux[face..][..old.len()];
                let leaving = &flux[face + block.width..][..old.len()];
                for cell in 0..old.len() {
                    new[cell] = old[cell] - ratio * (leaving[cell] - entering[cell]);
                }
            }
        }
    }
}

#[inline(always)]
fn load<S: Simd, const C: usize>(simd: S, buffers: &Buffers<C>, first: usize) -> State<S, C> {
    let mut state = [Lanes::all(simd, 0.0); C];
    for channel in 0..C {
        state[channel] = Lanes::load(simd, &buffers[channel], first);
    }
    state
}

#[inline(always)]
fn store<S: Simd, const C: usize>(state: State<S, C>, buffers: &mut Buffers<C>, first: usize) {
    for channel in 0..C {
        state[channel].store(&mut buffers[channel], first);
    }
}
