//! A transposed convolution that writes a planar field of a few channels.
//!
//! The outputs are cut into groups of one stride a side, shifted by the padding so that all of a group's cells read the
//! same inputs. A group's cells and channels together are the columns of one product, which fills the vectors that a
//! few channels alone would not. The epilogue then runs along the field's lines.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::pages::Pages;
use super::parallel_for;
use super::product::table;
use super::simd::{Isa, tile_vectors};
use super::tile::{TILE_ROWS, Tile};
use crate::compile::program::{Combine, Conv, EpilogueOp, FusedKernel, Layout, Tensor, Tiles};
use crate::domain::{AXES, Extent, ONE_CELL, cells, index_of, position_of, positions, wrapped};
use crate::error::Result;
use crate::model::shape::ConvGeometry;

const MAX_OUTPUTS: usize = 8;
const MAX_STRIDE: usize = 8;
const MAX_TAPS: usize = 27;
/// The groups of a line that are computed at once, and the room for their sums.
const RUN: usize = 8 * TILE_ROWS;
const SUMS: usize = 4096;
const MAX_COLUMNS: usize = 512;
const LINES_AN_ITEM: usize = 2;

pub fn suits(fused: &FusedKernel, conv: &Conv) -> bool {
    let ConvGeometry { outputs, stride, dilation, groups, transposed, .. } = conv.geometry;
    let along_lines = |op: &EpilogueOp| match op {
        EpilogueOp::Channels(..) => true,
        EpilogueOp::Tensor(_, tensor) | EpilogueOp::Store(tensor) => {
            tensor.layout == Layout::Planar && tensor.shape == fused.shape
        }
        EpilogueOp::Unary(_) | EpilogueOp::Cells(_) | EpilogueOp::Mask(..) => false,
    };
    let small = outputs <= MAX_OUTPUTS && stride[2] <= MAX_STRIDE && cells(stride) * outputs <= MAX_COLUMNS;
    (transposed, dilation, groups) == (true, ONE_CELL, 1)
        && matches!(fused.tiles, Tiles::Dense { .. })
        && small
        && cells(taps_of(conv)) <= MAX_TAPS
        && fused.epilogue.iter().all(along_lines)
}

fn taps_of(conv: &Conv) -> Extent {
    AXES.map(|axis| conv.geometry.kernel[axis].div_ceil(conv.geometry.stride[axis]))
}

/// `[tap][input][plane][row][output][column]`, with the last four padded together, and then a cell of zeros.
pub fn weights(conv: &Conv, isa: Isa) -> Result<Pages> {
    let ConvGeometry { inputs, outputs, kernel, stride, .. } = conv.geometry;
    let (taps, columns) = (taps_of(conv), cells(stride) * outputs);
    let pitch = columns.next_multiple_of(isa.lanes());
    table([cells(taps) * inputs + inputs.div_ceil(pitch), pitch], |row, column| {
        let tap = position_of(row / inputs, taps);
        let phase = position_of(column / stride[2] / outputs * stride[2] + column % stride[2], stride);
        let at = AXES.map(|axis| phase[axis] + stride[axis] * tap[axis]);
        let exists = row < cells(taps) * inputs && column < columns && AXES.iter().all(|&axis| at[axis] < kernel[axis]);
        let pair = row % inputs * outputs + column / stride[2] % outputs;
        if exists { conv.weight.values()[pair * cells(kernel) + index_of(at, kernel)] } else { 0.0 }
    })
}

pub fn run(isa: Isa, memory: &Memory<'_>, fused: &FusedKernel, conv: &Conv, weights: &[f32]) {
    let Tiles::Dense { samples } = fused.tiles else { unreachable!("only a dense layer suits") };
    let ConvGeometry { stride, padding, .. } = conv.geometry;
    let groups = AXES
        .map(|axis| padding[axis] / stride[axis]..(fused.shape.extent[axis] + padding[axis]).div_ceil(stride[axis]));
    let lines = samples * groups[0].len() * groups[1].len();
    parallel_for(lines.div_ceil(LINES_AN_ITEM), LINES_AN_ITEM * groups[2].len() * weights.len(), &|item| {
        let lines = item * LINES_AN_ITEM..lines.min((item + 1) * LINES_AN_ITEM);
        isa.dispatch(Item { memory, fused, conv, weights, groups: &groups, lines });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    fused: &'a FusedKernel,
    conv: &'a Conv,
    weights: &'a [f32],
    /// Those that hold any output, along each axis.
    groups: &'a [Range<usize>; 3],
    lines: Range<usize>,
}

/// Consecutive groups along the last axis.
struct Run {
    sample: usize,
    first: Extent,
    count: usize,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let ConvGeometry { outputs, stride, .. } = self.conv.geometry;
        let [planes, rows, columns] = self.groups;
        let pitch = (cells(stride) * outputs).next_multiple_of(S::F32_LANES);
        let longest = RUN.min(SUMS / pitch / TILE_ROWS * TILE_ROWS);
        let mut sums = [0.0; SUMS + MAX_STRIDE];
        for line in self.lines.clone() {
            let [sample, z, y] = position_of(line, [usize::MAX, planes.len(), rows.len()]);
            for x in columns.clone().step_by(longest) {
                let run =
                    Run { sample, first: [planes.start + z, rows.start + y, x], count: longest.min(columns.end - x) };
                self.multiply(simd, &run, &mut sums, pitch);
                self.finish(&run, &sums, pitch);
            }
        }
    }
}

impl Item<'_> {
    #[inline(always)]
    fn multiply<S: Simd>(&self, simd: S, run: &Run, sums: &mut [f32], pitch: usize) {
        let ConvGeometry { inputs, periodic, .. } = self.conv.geometry;
        let (view, field) = (self.memory.view(&self.conv.source), self.conv.source.shape.extent);
        let taps = taps_of(self.conv);
        let zeros = &self.weights[cells(taps) * inputs * pitch..];
        let source_of =
            |axis: usize, group: usize, tap: usize| wrapped(group as isize - tap as isize, field[axis], periodic[axis]);
        let mut lines = [(None, 0); MAX_TAPS];
        for (line, [z, y, x]) in lines.iter_mut().zip(positions(taps)) {
            let found = source_of(0, run.first[0], z).zip(source_of(1, run.first[1], y));
            *line = (found.map(|(z, y)| index_of([z, y, 0], field)), x);
        }
        let mut sources = [[zeros; TILE_ROWS]; MAX_TAPS];
        let sources = &mut sources[..cells(taps)];
        let panel = tile_vectors::<S>() * S::F32_LANES;
        for first in (0..run.count).step_by(TILE_ROWS) {
            for (cells, &(line, tap)) in sources.iter_mut().zip(&lines) {
                for (row, cell) in cells.iter_mut().enumerate() {
                    *cell = match (line, source_of(2, run.first[2] + first + row, tap)) {
                        (Some(line), Some(x)) => view.values.read(view.offset(run.sample, line + x, 0), inputs),
                        _ => zeros,
                    };
                }
            }
            for column in (0..pitch).step_by(panel) {
                let product = Product { sources, inputs, weights: &self.weights[column..], pitch };
                let sums = &mut sums[first * pitch + column..];
                match panel.min(pitch - column) / S::F32_LANES {
                    1 => product.store::<S, 1>(simd, sums),
                    3 if const { tile_vectors::<S>() > 2 } => product.store::<S, 3>(simd, sums),
                    4 if const { tile_vectors::<S>() > 2 } => product.store::<S, 4>(simd, sums),
                    _ => product.store::<S, 2>(simd, sums),
                }
            }
        }
    }

    /// Joins the groups' sums into lines of the field, and runs the epilogue on each.
    #[inline(always)]
    fn finish(&self, run: &Run, sums: &[f32], pitch: usize) {
        let ConvGeometry { outputs, stride, padding, .. } = self.conv.geometry;
        let extent = self.fused.shape.extent;
        let output_of = |axis: usize, phase: usize| {
            (run.first[axis] * stride[axis] + phase).checked_sub(padding[axis]).filter(|&at| at < extent[axis])
        };
        let left = run.first[2] * stride[2];
        let kept = padding[2].saturating_sub(left)..(run.count * stride[2]).min(extent[2] + padding[2] - left);
        let mut line = [0.0; (RUN + 1) * MAX_STRIDE];
        for (phase, [_, z, y]) in positions([1, stride[0], stride[1]]).enumerate() {
            let (Some(z), Some(y)) = (output_of(0, z), output_of(1, y)) else { continue };
            let cell = index_of([z, y, left + kept.start - padding[2]], extent);
            for channel in 0..outputs {
                let sums = &sums[(phase * outputs + channel) * stride[2]..];
                // Each copy has a fixed length, and the next one overwrites what it has too many.
                for group in 0..run.count {
                    line[group * stride[2]..][..MAX_STRIDE].copy_from_slice(&sums[group * pitch..][..MAX_STRIDE]);
                }
                self.epilogue(&mut line[kept.clone()], [run.sample, cell, channel]);
            }
        }
    }

    #[inline(always)]
    fn epilogue(&self, values: &mut [f32], [sample, cell, channel]: [usize; 3]) {
        let place = |tensor: &Tensor| {
            let view = self.memory.view(tensor);
            (view.values, view.offset(sample, cell, channel))
        };
        for op in &self.fused.epilogue {
            match op {
                EpilogueOp::Channels(how, constants) => {
                    let constant = constants[channel];
                    combine(*how, values, |_| constant);
                }
                EpilogueOp::Tensor(how, tensor) => {
                    let (buffer, first) = place(tensor);
                    let operands = buffer.read(first, values.len());
                    combine(*how, values, |index| operands[index]);
                }
                EpilogueOp::Store(tensor) => {
                    let (buffer, first) = place(tensor);
                    // SAFETY: these cells of this line belong to this work item alone.
                    unsafe { buffer.write(first, values.len()) }.copy_from_slice(values);
                }
                EpilogueOp::Unary(_) | EpilogueOp::Cells(_) | EpilogueOp::Mask(..) => unreachable!("these do not suit"),
            }
        }
    }
}

/// For each tap, the inputs of a register tile's groups, and one panel of weights whose rows are `pitch` apart.
struct Product<'a> {
    sources: &'a [[&'a [f32]; TILE_ROWS]],
    inputs: usize,
    weights: &'a [f32],
    pitch: usize,
}

impl Product<'_> {
    #[inline(always)]
    fn store<S: Simd, const VECTORS: usize>(&self, simd: S, sums: &mut [f32]) {
        let mut tile = Tile::<S, TILE_ROWS, VECTORS>::zeros(simd);
        for (tap, &cells) in self.sources.iter().enumerate() {
            tile.add_strided(
                simd,
                (cells, 1),
                self.inputs,
                &self.weights[tap * self.inputs * self.pitch..],
                self.pitch,
            );
        }
        tile.store(sums, self.pitch);
    }
}

#[inline(always)]
fn combine(how: Combine, values: &mut [f32], operand: impl Fn(usize) -> f32) {
    let values = values.iter_mut().enumerate();
    match how {
        Combine::Add => values.for_each(|(index, value)| *value += operand(index)),
        Combine::Subtract => values.for_each(|(index, value)| *value -= operand(index)),
        Combine::SubtractFrom => values.for_each(|(index, value)| *value = operand(index) - *value),
        Combine::Multiply => values.for_each(|(index, value)| *value *= operand(index)),
    }
}
