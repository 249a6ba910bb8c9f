//! Hands a brick's sums to the epilogue: cell by cell for channels-last tensors, and line by line for planar ones.

use pulp::Simd;

use super::Brick;
use super::plan::{Cut, MAX_LINES, MAX_MEMBERS};
use crate::backend::cpu::arena::Memory;
use crate::backend::cpu::epilogue::{BLOCK_CELLS, Block, Epilogue, Run, copy};
use crate::backend::cpu::lines::Lines;
use crate::backend::cpu::walk::Cell;
use crate::compile::program::FusedKernel;
use crate::domain::{cells, index_of};

pub struct Outputs<'a> {
    pub memory: &'a Memory<'a>,
    pub fused: &'a FusedKernel,
    pub cut: &'a Cut,
    pub brick: &'a Brick,
    pub sums: &'a mut [f32],
}

impl Outputs<'_> {
    /// Runs the epilogue on the sums where they lie, which it can if each bundle is one cell.
    #[inline(always)]
    pub fn finish_in_place<S: Simd>(&mut self, simd: S, runs: &mut [Run]) {
        let &mut Self { memory, fused, cut, brick, .. } = self;
        let margin = fused.tiles.walked_part(fused.shape.extent).0;
        let columns = &brick.reach.outputs[2];
        brick.for_each_line(
            cut,
            #[inline(always)]
            |[z, y], line, _| {
                let index = index_of([z + margin[0], y + margin[1], columns.start + margin[2]], fused.shape.extent);
                runs[line] = Run { sample: brick.reach.sample, index, cells: columns.len() };
            },
        );
        simd.vectorize(Epilogue {
            memory,
            ops: &fused.epilogue,
            values: &mut self.sums[..cells(brick.counts) * cut.columns],
            runs: &runs[..brick.counts[0] * brick.counts[1]],
            channels: 0..fused.shape.channels,
            width: cut.columns,
            pitch: cut.columns,
        });
    }

    /// Runs the epilogue on the block's channels of each output.
    #[inline(always)]
    pub fn finish_cells<S: Simd>(&self, simd: S, block: &mut Block) {
        let &Self { memory, fused, cut, brick, ref sums } = self;
        let margin = fused.tiles.walked_part(fused.shape.extent).0;
        let outputs = fused.shape.channels;
        let width = block.width;
        brick.for_each_line(
            cut,
            #[inline(always)]
            |[z, y], line_of_bundles, first_member| {
                let z = z + margin[0];
                let y = y + margin[1];
                let line = index_of([z, y, 0], fused.shape.extent);
                let mut bundle = line_of_bundles * brick.counts[2];
                let mut member = brick.skipped[2];
                for x in brick.reach.outputs[2].clone().map(|x| x + margin[2]) {
                    let first = bundle * cut.columns + (first_member + member) * outputs + block.channels.start;
                    copy::<S>(&mut block.values[block.count * width..][..width], &sums[first..][..width]);
                    block.cells[block.count] = Cell { sample: brick.reach.sample, at: [z, y, x], index: line + x };
                    block.count += 1;
                    if block.count == BLOCK_CELLS {
                        block.run(simd, memory, &fused.epilogue);
                        block.count = 0;
                    }
                    (bundle, member) =
                        if member + 1 == cut.bundles.sides[2] { (bundle + 1, 0) } else { (bundle, member + 1) };
                }
            },
        );
        block.run(simd, memory, &fused.epilogue);
        block.count = 0;
    }

    /// Runs the epilogue on each channel in turn. Its sums are first joined into lines, in `room`.
    #[inline(always)]
    pub fn finish_lines<S: Simd>(&mut self, simd: S, room: &mut [f32]) {
        let &mut Self { memory, fused, cut, brick, .. } = self;
        let columns = &brick.reach.outputs[2];
        let mut starts = [0; MAX_LINES];
        // Each line's line of bundles, and its first member of those.
        let mut origins = [[0; 2]; MAX_LINES];
        let mut count = 0;
        brick.for_each_line(
            cut,
            #[inline(always)]
            |[z, y], line_of_bundles, first_member| {
                starts[count] = index_of([z, y, columns.start], fused.shape.extent);
                origins[count] = [line_of_bundles, first_member];
                count += 1;
            },
        );
        let members = cut.bundles.sides[2];
        let pitch = (brick.counts[2] * members).next_multiple_of(S::F32_LANES);
        for channel in 0..fused.shape.channels {
            for (index, &[line_of_bundles, first_member]) in origins[..count].iter().enumerate() {
                let column = first_member * fused.shape.channels + channel * members;
                self.join(line_of_bundles, column, &mut room[index * pitch..]);
            }
            simd.vectorize(Lines {
                memory,
                ops: &fused.epilogue,
                sample: brick.reach.sample,
                channel,
                starts: &starts[..count],
                length: columns.len(),
                values: room,
                pitch,
                skipped: brick.skipped[2],
            });
        }
    }

    /// Joins the members of a line of bundles, whose sums are in the columns from `column` on.
    #[inline(always)]
    fn join(&self, line_of_bundles: usize, column: usize, line: &mut [f32]) {
        let cut = self.cut;
        let bundles = self.brick.counts[2];
        let members = cut.bundles.sides[2];
        let sums = &self.sums[line_of_bundles * bundles * cut.columns + column..];
        // Each copy has a fixed length, and the next one overwrites what it has too many.
        for bundle in 0..bundles {
            line[bundle * members..][..MAX_MEMBERS].copy_from_slice(&sums[bundle * cut.columns..][..MAX_MEMBERS]);
        }
    }
}
