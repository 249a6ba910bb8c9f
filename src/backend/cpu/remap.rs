//! Fills ghost cells, and crops them away. A line is cut into runs whose cells share one rule.

use super::arena::Memory;
use super::parallel_for;
use crate::compile::program::Remap;
use crate::domain::{cells, index_of, position_of};
use crate::model::ghosts::Origin;

/// What moving one value costs, in multiply-adds.
const VALUE_COST: usize = 16;
const SIGN: u32 = 1 << 31;

pub fn run(memory: &Memory<'_>, remap: &Remap) {
    let [from, to] = [remap.source, remap.target].map(|tensor| tensor.shape.extent);
    let [source, target] = [remap.source, remap.target].map(|tensor| memory.buffer::<u32>(tensor.buffer));
    let channels = remap.target.shape.channels;
    let columns = &remap.origins[2];
    let runs = columns.chunk_by(|left, right| (left.turns, left.side) == (right.turns, right.side));
    let runs = Vec::from_iter(runs.flat_map(with_longest_copy));
    let lines = to[0] * to[1];
    parallel_for(remap.samples * channels * lines, to[2] * VALUE_COST, &|line| {
        let plane = source.read(line / lines * cells(from), cells(from));
        // SAFETY: each item writes one line.
        let mut rest = unsafe { target.write(line * to[2], to[2]) };
        let mut cell = position_of(line % lines * to[2], to);
        for &(run, is_copy) in &runs {
            let words = rest.split_off_mut(..run.len()).expect("the runs make up a line");
            let (origin, value, turns) = remap.origin_of(cell, line / lines % channels);
            let sign = if turns { SIGN } else { 0 };
            let row = &plane[index_of([origin[0], origin[1], 0], from)..];
            match value {
                Some(value) => words.fill(value.to_bits() ^ sign),
                None if is_copy => words.iter_mut().zip(&row[origin[2]..]).for_each(|(word, own)| *word = own ^ sign),
                None => words.iter_mut().zip(run).for_each(|(word, own)| *word = row[own.cell as usize] ^ sign),
            }
            cell[2] += run.len();
        }
    });
}

/// Splits a run round its longest stretch of cells that follow each other in the source too, and marks that one.
fn with_longest_copy(run: &[Origin]) -> impl Iterator<Item = (&[Origin], bool)> {
    let mut start = 0;
    let mut longest = 0..0;
    for stretch in run.chunk_by(|left, right| left.cell + 1 == right.cell) {
        if stretch.len() > longest.len() {
            longest = start..start + stretch.len();
        }
        start += stretch.len();
    }
    let parts = [(&run[..longest.start], false), (&run[longest.clone()], true), (&run[longest.end..], false)];
    parts.into_iter().filter(|(part, _)| !part.is_empty())
}
