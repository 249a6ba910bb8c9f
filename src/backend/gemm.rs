//! A convolution seen as a matrix product, which is how both fast backends compute it.
//!
//! A transposed convolution of stride s splits into s phases on each axis. Phase p computes the outputs
//! s·i + p by an ordinary convolution of stride one, with every s-th tap of the kernel in reverse.
//! In a grouped convolution, each backend multiplies a few neighbouring groups as one dense layer, with zeros between
//! them.

use crate::compile::program::{Conv, Tiles};
use crate::domain::{AXES, Extent, ONE_CELL, PatchGrid, Sparse, cells, index_of, position_of};
use crate::model::graph::PadMode;
use crate::model::shape::ConvGeometry;

/// What makes one prepared copy of a weight tensor differ from another.
pub type WeightKey = (String, ConvGeometry);

pub struct Gemm<'a> {
    conv: &'a Conv,
    pub phases: Extent,
    /// The taps of one phase.
    pub taps: Extent,
}

impl<'a> Gemm<'a> {
    pub fn new(conv: &'a Conv) -> Self {
        let ConvGeometry { kernel, stride, transposed, .. } = conv.geometry;
        let phases = if transposed { stride } else { ONE_CELL };
        Self { conv, phases, taps: AXES.map(|axis| kernel[axis].div_ceil(phases[axis])) }
    }

    pub fn weight_key(&self) -> WeightKey {
        (self.conv.weight_name.clone(), ConvGeometry { edges: [PadMode::Zeros; 3], ..self.conv.geometry })
    }

    /// The positions that each phase iterates over.
    pub fn phase_extent(&self, output: Extent) -> Extent {
        AXES.map(|axis| output[axis].div_ceil(self.phases[axis]))
    }

    /// The tiles that each phase iterates over. On slots, a transposed convolution's output has no margin.
    pub fn phase_tiles(&self, tiles: Tiles) -> Tiles {
        let Tiles::Patches { step, storage: Sparse { grid, margin }, ring, trim } = tiles else { return tiles };
        let grid = PatchGrid { extent: self.phase_extent(grid.extent), patch: self.phase_extent(grid.patch) };
        Tiles::Patches { step, storage: Sparse { grid, margin }, ring, trim }
    }

    /// The stride and padding that place a position's first tap where an axis has a single phase.
    #[inline]
    pub fn stride_and_padding(&self, axis: usize) -> (usize, isize) {
        let ConvGeometry { stride, padding, transposed, .. } = self.conv.geometry;
        match (transposed, self.phases[axis]) {
            (true, 1) => (1, self.taps[axis] as isize - 1 - padding[axis] as isize),
            _ => (stride[axis], padding[axis] as isize),
        }
    }

    /// The source position of the first tap; the others follow it, a dilation apart.
    #[inline]
    pub fn first_tap(&self, axis: usize, position: usize, phase: usize) -> isize {
        let (stride, padding) = self.stride_and_padding(axis);
        match self.phases[axis] {
            1 => (position * stride) as isize - padding,
            phases => (position + (phase + padding as usize) / phases) as isize - (self.taps[axis] as isize - 1),
        }
    }

    /// For each phase and then each tap, the kernel's tap that it uses. A short phase has none for some.
    pub fn kernel_taps(&self) -> Vec<Option<usize>> {
        let ConvGeometry { kernel, padding, transposed, .. } = self.conv.geometry;
        let along = |axis: usize, phase: usize, tap: usize| {
            let reversed =
                (phase + padding[axis]) % self.phases[axis] + self.phases[axis] * (self.taps[axis] - 1 - tap);
            Some(if transposed { reversed } else { tap }).filter(|&tap| tap < kernel[axis])
        };
        let entry = |index: usize| {
            let phase = position_of(index / cells(self.taps), self.phases);
            let tap = position_of(index % cells(self.taps), self.taps);
            let [z, y, x] = AXES.map(|axis| along(axis, phase[axis], tap[axis]));
            Some(index_of([z?, y?, x?], kernel))
        };
        (0..cells(self.phases) * cells(self.taps)).map(entry).collect()
    }

    /// One output's weights for one tap: the first input that has any, and those of the inputs from there on.
    pub fn filter(&self, kernel_tap: Option<usize>, output: usize) -> (usize, impl Iterator<Item = f32>) {
        let ConvGeometry { inputs, outputs, kernel, groups, transposed, .. } = self.conv.geometry;
        let reads = inputs / groups;
        let writes = outputs / groups;
        let first = output / writes * reads;
        let (pair, step) = if transposed { (first * writes + output % writes, writes) } else { (output * reads, 1) };
        let start = kernel_tap.filter(|_| output < outputs).map(|tap| pair * cells(kernel) + tap);
        let values = start.map_or(&[][..], |start| &self.conv.weight.values()[start..]);
        (first, values.iter().step_by(step * cells(kernel)).take(reads).copied())
    }
}
