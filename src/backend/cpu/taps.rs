//! Where a convolution's taps fall. Padding, wrapping, strides and resting neighbours all end here: the kernels see a
//! source cell's channels, or a row of zeros.

use super::arena::{Memory, View};
use crate::adapt::windows::wrapped;
use crate::backend::gemm::Gemm;
use crate::compile::program::{Conv, Map, Program};

/// Where a tap falls along one axis.
#[derive(Clone, Copy)]
pub struct Tap {
    /// This axis's part of the source cell's index, and of its patch's.
    cell: u32,
    patch: u32,
}

pub struct Taps {
    /// For each axis, `[output position][tap]`; `None` past a wall.
    pub along: [Vec<Option<Tap>>; 2],
    /// As long as a padded source cell.
    pub zeros: Vec<f32>,
}

impl Taps {
    pub fn new(program: &Program, map: &Map, conv: &Conv, lanes: usize) -> Self {
        let (gemm, source) = (Gemm::new(conv), conv.source.shape.extent);
        let grid = conv.zero_at_rest.map(|_| program.schedule().grid);
        let along = [0, 1].map(|axis| {
            let (taps, phases) = (gemm.taps[axis], gemm.phases[axis]);
            let entry = |index: usize| {
                let first = gemm.first_tap(axis, index / taps / phases, index / taps % phases);
                let (mut at, shift) = ([0, 0], index % taps * conv.geometry.dilation[axis]);
                at[axis] = wrapped(first + shift as isize, source[axis], conv.geometry.periodic[axis])?;
                Some(Tap { cell: (at[0] * source[1] + at[1]) as u32, patch: grid.map_or(0, |g| g.patch_of(at) as u32) })
            };
            (0..map.shape.extent[axis] * taps).map(entry).collect()
        });
        Self { along, zeros: vec![0.0; conv.geometry.inputs.next_multiple_of(lanes)] }
    }
}

/// A convolution's source while the program runs.
pub struct Source<'a> {
    pub taps: &'a Taps,
    view: View<'a>,
    resting: Option<Resting<'a>>,
}

struct Resting<'a> {
    depths: &'a [u32],
    patches: usize,
    step: u32,
}

impl<'a> Source<'a> {
    pub fn new(memory: &'a Memory<'_>, conv: &Conv, taps: &'a Taps) -> Self {
        let resting = conv.zero_at_rest.map(|step| {
            let schedule = memory.program.schedule();
            Resting { depths: memory.buffer(schedule.depths).all(), patches: schedule.grid.count(), step: step as u32 }
        });
        Self { taps, view: memory.view(&conv.source), resting }
    }

    /// The padded channels that a tap reads.
    #[inline(always)]
    pub fn cell(&self, sample: usize, row: Option<Tap>, column: Option<Tap>) -> &'a [f32] {
        let (Some(row), Some(column)) = (row, column) else { return &self.taps.zeros };
        let patch = (row.patch + column.patch) as usize;
        if self.resting.as_ref().is_some_and(|at| at.depths[sample * at.patches + patch] <= at.step) {
            return &self.taps.zeros;
        }
        self.view.values.read(self.view.offset(sample, (row.cell + column.cell) as usize, 0), self.taps.zeros.len())
    }
}
