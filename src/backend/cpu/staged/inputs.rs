//! Copies the inputs of a brick into a thread's cache. Planar fields are scaled on the way.

use pulp::{Simd, WithSimd};

use super::plan::Cut;
use crate::backend::cpu::arena::Memory;
use crate::backend::cpu::epilogue::copy;
use crate::backend::cpu::parts::Part;
use crate::backend::cpu::simd::update;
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
            input.field.shape.extent,
            #[inline(always)]
            |to, from| {
                let line = &mut self.staged[first_staged + to..][..length];
                let Some((sample, first)) = self.part.source else { return line.fill(0.0) };
                let start = field.offset(sample, first + from, input.channel);
                let values = field.values.read(start, length);
                match &minus {
                    None => update(line, values, |_, value| (value + shift) * scale),
                    Some(minus) => {
                        update(line, values, |_, value| value);
                        update(line, minus.values.read(start, length), |value, minus| (value - minus + shift) * scale);
                    }
                }
            },
        );
    }
}
