//! Reads the channels of planar fields, and scales them on the way.

use std::sync::atomic::{Ordering, compiler_fence};

use super::arena::{Memory, View};
use crate::compile::program::PlanarChannel;
use crate::domain::cells;

/// One channel of one sample.
pub struct Scaled<'a> {
    values: &'a [f32],
    minus: Option<&'a [f32]>,
    shift: f32,
    scale: f32,
}

impl<'a> Scaled<'a> {
    #[inline(always)]
    pub fn new(memory: &'a Memory<'_>, input: &PlanarChannel, sample: usize) -> Self {
        let count = cells(input.field.shape.extent);
        let plane = |view: View<'a>| view.values.read(view.offset(sample, 0, input.channel), count);
        let minus = input.minus.filter(|_| !input.is_constant()).map(|minus| plane(memory.view(&minus)));
        Self { values: plane(memory.view(&input.field)), minus, shift: input.shift, scale: input.scale }
    }

    /// Fills `line` with the cells from the `first` on.
    #[inline(always)]
    pub fn read(&self, first: usize, line: &mut [f32]) {
        let Self { shift, scale, .. } = *self;
        if let [constant] = self.values {
            return line.fill((constant + shift) * scale);
        }
        let cells = first..first + line.len();
        let values = &self.values[cells.clone()];
        match self.minus {
            None => map_pairs(line, values, values, |value, _| (value + shift) * scale),
            Some(minus) => map_pairs(line, values, &minus[cells], |value, minus| (value - minus + shift) * scale),
        }
    }
}

/// Writes a function of each pair into `line`, with the widest vectors that it is long enough for.
#[inline(always)]
fn map_pairs(line: &mut [f32], left: &[f32], right: &[f32], function: impl Fn(f32, f32) -> f32) {
    match line.len() {
        8.. => map_in_runs::<8>(line, left, right, function),
        4.. => map_in_runs::<4>(line, left, right, function),
        _ => map_in_runs::<1>(line, left, right, function),
    }
}

/// The last run overlaps the one before it, which spares a short line a scalar tail.
#[inline(always)]
fn map_in_runs<const N: usize>(line: &mut [f32], left: &[f32], right: &[f32], function: impl Fn(f32, f32) -> f32) {
    let run = |left: &[f32; N], right: &[f32; N]| -> [f32; N] {
        compiler_fence(Ordering::SeqCst);
        let left = *left;
        let right = *right;
        std::array::from_fn(|lane| function(left[lane], right[lane]))
    };
    for ((slots, left), right) in line.as_chunks_mut().0.iter_mut().zip(left.as_chunks().0).zip(right.as_chunks().0) {
        *slots = run(left, right);
    }
    if let (Some(slots), Some(left), Some(right)) = (line.last_chunk_mut(), left.last_chunk(), right.last_chunk()) {
        *slots = run(left, right);
    }
}
