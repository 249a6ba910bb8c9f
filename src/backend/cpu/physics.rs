//! An equation's stencils, and the residual-guided refiner's step.

use super::arena::Memory;
use super::parallel_for;
use crate::compile::program::{Descend, Operands, Stencil};
use crate::physics::descent::search;
use crate::physics::region::Region;
use crate::physics::residual::{self, Discrete, Fields, Pass};

/// What one value of a stencil costs, in multiply-adds of a convolution.
const VALUE_COST: usize = 256;

fn depths<'a>(memory: &'a Memory<'_>, operands: &Operands) -> &'a [u32] {
    operands.step.map_or(&[], |_| memory.buffer(memory.schedule().depths).all())
}

fn fields<'a>(memory: &'a Memory<'_>, operands: &Operands, sample: usize) -> Fields<'a, f32> {
    operands.fields(sample, |tensor, range| memory.buffer(tensor.buffer).read(range.start, range.len()))
}

pub fn stencil(memory: &Memory<'_>, &Stencil { ref operands, pass, target }: &Stencil) {
    let [_, height, width] = target.shape.extent;
    let channels = target.shape.channels;
    let values = memory.buffer(target.buffer);
    parallel_for(operands.samples * height, channels * width * VALUE_COST, &|line| {
        let sample = line / height;
        let row = line % height;
        // SAFETY: each item writes one row of each channel of one sample, and drops each slice before the next.
        let slots = |index: usize, count| unsafe { values.write(sample * target.shape.elements() + index, count) };
        if pass == Pass::Gradient {
            (0..channels).for_each(|channel| slots((channel * height + row) * width, width).fill(0.0));
        }
        let fields = fields(memory, operands, sample);
        let region = operands.region(memory.program, pass, depths(memory, operands), sample);
        if region.active.is_none() && channels == 1 {
            return whole_row(&operands.discrete, fields, pass, row, slots(row * width, width));
        }
        let stencil = residual::Stencil::new(&operands.discrete, fields, None);
        region.for_each(row..row + 1, |site| stencil.evaluate(pass, [site], |index, value| slots(index, 1)[0] = value));
    });
}

/// Only the ends of a row wrap round or meet a wall, so the cells between them are computed in vectors. For that the
/// compiler must know that `values` overlaps no field, and it knows so only of a function's own argument.
#[inline(never)]
fn whole_row(discrete: &Discrete, fields: Fields<'_, f32>, pass: Pass, row: usize, values: &mut [f32]) {
    let stencil = residual::Stencil::new(discrete, fields, None);
    let region = Region::whole(discrete.extent, discrete.periodic());
    let width = discrete.extent[2];
    let first = row * width;
    stencil.evaluate(pass, region.inner_sites(row), |index, value| values[index - first] = value);
    let ends = [0, width - 1].map(|column| region.site([row, column]));
    stencil.evaluate(pass, ends, |index, value| values[index - first] = value);
}

pub fn descend(memory: &Memory<'_>, Descend(operands): &Descend) {
    let count = operands.after.shape.elements();
    parallel_for(operands.samples, 4 * count * VALUE_COST, &|sample| {
        let region = operands.region(memory.program, Pass::Residual, depths(memory, operands), sample);
        let fields @ Fields { gradient, .. } = fields(memory, operands, sample);
        let Some(length) = search(&operands.discrete, fields, &region) else { return };
        // SAFETY: each item has its own sample, and the search has finished reading it.
        let after = unsafe { memory.buffer::<f32>(operands.after.buffer).write(sample * count, count) };
        after.iter_mut().zip(gradient).for_each(|(value, slope)| *value -= length * slope);
    });
}
