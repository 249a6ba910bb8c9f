//! Copies the inputs of a brick into a thread's cache. Planar fields are scaled on the way.

use pulp::{Simd, WithSimd};

use super::plan::Cut;
use crate::backend::cpu::arena::Memory;
use crate::backend::cpu::epilogue::copy;
use crate::backend::cpu::parts::Part;
use crate::backend::cpu::planar::Scaled;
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
        let source = self.part.source.map(|(sample, first)| (Scaled::new(self.memory, input, sample), first));
        let length = self.part.sides[2];
        self.part.for_each_line(
            self.cut.staged,
            self.conv.source.shape.extent,
            #[inline(always)]
            |to, from| {
                let line = &mut self.staged[first_staged + to..][..length];
                match &source {
                    Some((scaled, first)) => scaled.read(first + from, line),
                    None => line.fill(0.0),
                }
            },
        );
    }
}
