//! Copies the inputs of a brick into a thread's cache. Planar fields are scaled on the way.

use std::sync::atomic::{Ordering, compiler_fence};

use pulp::{Simd, WithSimd};

use super::plan::Cut;
use crate::backend::cpu::arena::Memory;
use crate::backend::cpu::epilogue::copy;
use crate::backend::cpu::parts::Part;
use crate::compile::program::{Conv, PlanarChannel};

pub struct CopyPart<'a> {
    pub memory: &'a Memory<'a>,
    pub conv: &'a Conv,
    pub cut: &'a Cut,
    pub part: Part,
    pub staged: &'a mut [f32],
}

impl WithSimd for CopyPart<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, _: S) {
        match &self.conv.planar {
            Some(input) => {
                for (index, channel) in input.channels.iter().enumerate() {
                    self.scale(channel, index * self.cut.channel_stride);
                }
            }
            None => self.copy::<S>(),
        }
    }
}

impl CopyPart<'_> {
    #[inline(always)]
    fn copy<S: Simd>(self) {
        let Self { memory, conv, cut, part, staged } = self;
        let view = memory.view(&conv.source);
        let length = part.sides[2] * cut.cell_stride;
        part.for_each_line(
            cut.staged,
            conv.source.shape.extent,
            #[inline(always)]
            |to, from| {
                let line = &mut staged[to * cut.cell_stride..][..length];
                match part.source {
                    Some((sample, first)) => {
                        copy::<S>(line, view.values.read(view.offset(sample, first + from, 0), length))
                    }
                    None => line.fill(0.0),
                }
            },
        );
    }

    #[inline(always)]
    fn scale(&mut self, input: &PlanarChannel, first_staged: usize) {
        let field = self.memory.view(&input.field);
        let minus = input.minus.as_ref().map(|minus| self.memory.view(minus));
        let PlanarChannel { shift, scale, .. } = *input;
        let length = self.part.sides[2];
        self.part.for_each_line(
            self.cut.staged,
            self.conv.source.shape.extent,
            #[inline(always)]
            |to, from| {
                let line = &mut self.staged[first_staged + to..][..length];
                let Some((sample, first)) = self.part.source else { return line.fill(0.0) };
                let start = field.offset(sample, first + from, input.channel);
                if input.is_constant() {
                    return line.fill((field.values.read(start, 1)[0] + shift) * scale);
                }
                let values = field.values.read(start, length);
                match &minus {
                    None => map_pairs(line, values, values, |value, _| (value + shift) * scale),
                    Some(minus) => {
                        let others = minus.values.read(minus.offset(sample, first + from, input.channel), length);
                        map_pairs(line, values, others, |value, minus| (value - minus + shift) * scale);
                    }
                }
            },
        );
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
