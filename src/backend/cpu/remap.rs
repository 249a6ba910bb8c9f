//! Fills ghost cells, and crops them away. The cells that follow each other in both grids are one copy.

use super::arena::Memory;
use super::parallel_for;
use crate::compile::program::Remap;
use crate::domain::{cells, index_of, position_of};

/// What moving one value costs, in multiply-adds.
const VALUE_COST: usize = 16;
const SIGN: u32 = 1 << 31;

pub fn run(memory: &Memory<'_>, remap: &Remap) {
    let [from, to] = [remap.source, remap.target].map(|tensor| tensor.shape.extent);
    let [source, target] = [remap.source, remap.target].map(|tensor| memory.buffer::<u32>(tensor.buffer));
    let channels = remap.target.shape.channels;
    let columns = &remap.origins[2];
    let runs = Vec::from_iter(
        columns.chunk_by(|left, right| (left.cell + 1, left.turns, left.side) == (right.cell, right.turns, right.side)),
    );
    let lines = to[0] * to[1];
    parallel_for(remap.samples * channels * lines, to[2] * VALUE_COST, &|line| {
        let plane = source.read(line / lines * cells(from), cells(from));
        // SAFETY: each item writes one line.
        let mut rest = unsafe { target.write(line * to[2], to[2]) };
        let mut cell = position_of(line % lines * to[2], to);
        for run in &runs {
            let words = rest.split_off_mut(..run.len()).expect("the runs make up a line");
            let (origin, value, turns) = remap.origin_of(cell, line / lines % channels);
            let sign = if turns { SIGN } else { 0 };
            match value {
                Some(value) => words.fill(value.to_bits() ^ sign),
                None => {
                    words.iter_mut().zip(&plane[index_of(origin, from)..]).for_each(|(word, own)| *word = own ^ sign)
                }
            }
            cell[2] += run.len();
        }
    });
}
