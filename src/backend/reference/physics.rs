//! The reference's equations. It shares its stencils with the CPU backend, so the tests check both against PyTorch.

use super::{Memory, Site};
use crate::compile::program::{Descend, Operands, Stencil, Transform};
use crate::domain::positions;
use crate::physics::descent::search;
use crate::physics::poisson::hartley;
use crate::physics::residual::{self, Fields, Pass};

impl Memory<'_> {
    fn depths(&self, operands: &Operands) -> Vec<u32> {
        let depths = operands.step.iter().flat_map(|_| &self.buffers[self.schedule().depths.0]);
        depths.map(|&depth| depth as u32).collect()
    }

    fn fields(&self, operands: &Operands, sample: usize) -> Fields<'_, f64> {
        operands.fields(sample, |tensor, range| &self.buffers[tensor.buffer.0][range])
    }

    pub(super) fn stencil(&mut self, &Stencil { ref operands, pass, target }: &Stencil) {
        let depths = self.depths(operands);
        let count = target.shape.elements();
        let mut values = vec![if pass == Pass::Gradient { 0.0 } else { f64::NAN }; operands.samples * count];
        for (sample, values) in values.chunks_mut(count).enumerate() {
            let stencil = residual::Stencil::new(&operands.discrete, self.fields(operands, sample), None);
            operands.region(self.program, pass, &depths, sample).for_each(0..target.shape.extent[1], |site| {
                stencil.evaluate(pass, [site], |index, value| values[index] = value);
            });
        }
        self.buffers[target.buffer.0] = values;
    }

    pub(super) fn descend(&mut self, Descend(operands): &Descend) {
        let depths = self.depths(operands);
        let mut moved = Vec::new();
        for sample in 0..operands.samples {
            let fields = self.fields(operands, sample);
            let length =
                search(&operands.discrete, fields, &operands.region(self.program, Pass::Residual, &depths, sample));
            let stencil = residual::Stencil::new(&operands.discrete, fields, length);
            moved.extend((0..fields.after.len()).map(|index| stencil.after(index)));
        }
        self.buffers[operands.after.buffer.0] = moved;
    }

    pub(super) fn transform(&mut self, Transform { samples, source, scale, target }: &Transform) {
        let points = source.shape.extent[1];
        let matrix = Vec::from_iter(hartley(points));
        for sample in 0..*samples {
            for cell @ [_, y, mode] in positions(target.shape.extent) {
                let term = |x: usize| self.get(source, Site { sample, cell: [0, x, y] }, 0) * matrix[x * points + mode];
                let sum: f64 = (0..points).map(term).sum();
                self.set(target, Site { sample, cell }, 0, scale.map_or(sum, |scale| sum * scale.factor(y, mode)));
            }
        }
    }
}
