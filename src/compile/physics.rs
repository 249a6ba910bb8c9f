//! Lays out an equation's residual, and the steps of the residual-guided refiner.

use std::sync::Arc;

use super::builder::Builder;
use super::program::{Descend, Operands, Role, Stencil, Tensor, Transform, Work};
use crate::domain::Shape;
use crate::error::Result;
use crate::physics::poisson::{hartley, inverse_laplacian};
use crate::physics::residual::Pass;

impl Builder<'_> {
    /// Fills in the operands' residual, and the stream function if the equation has one.
    pub fn residual(&mut self, mut operands: Operands) -> Result<Operands> {
        if !operands.discrete.is_local() {
            let midpoint = self.stencil(operands, Pass::Midpoint);
            operands.stream = Some(self.poisson(&operands, midpoint)?);
        }
        Ok(Operands { residual: Some(self.stencil(operands, Pass::Residual)), ..operands })
    }

    /// One step of the residual-guided refiner, which changes `after` in place.
    pub fn descend(&mut self, operands: Operands) -> Result<()> {
        let (mut operands, local) = (self.residual(operands)?, operands.discrete.is_local());
        if !local {
            let sensitivity = self.stencil(operands, Pass::Sensitivity);
            operands.potential = Some(self.poisson(&operands, sensitivity)?);
        }
        let gradient = self.stencil(operands, Pass::Gradient);
        // The stream function is linear in the field, so this one solve serves every trial.
        let potential = (!local).then(|| self.poisson(&operands, gradient)).transpose()?;
        self.push(
            "descend",
            Work::Descend(Descend(Operands { residual: None, gradient: Some(gradient), potential, ..operands })),
        );
        Ok(())
    }

    fn stencil(&mut self, operands: Operands, pass: Pass) -> Tensor {
        let target = self.field(operands.samples, operands.after.shape, Role::Internal);
        self.push(&format!("{pass:?}").to_lowercase(), Work::Stencil(Stencil { operands, pass, target }));
        target
    }

    fn poisson(&mut self, &Operands { discrete, samples, .. }: &Operands, mut source: Tensor) -> Result<Tensor> {
        let matrices = [Arc::new(hartley(discrete.extent[0])?), Arc::new(hartley(discrete.extent[1])?)];
        for turn in 0..4 {
            let [rows, columns] = source.shape.extent;
            let target = self.field(samples, Shape { channels: 1, extent: [columns, rows] }, Role::Internal);
            let scale = (turn == 1).then(|| inverse_laplacian(discrete.extent, discrete.equation.length()));
            let matrix = matrices[turn % 2].clone();
            self.push("poisson", Work::Transform(Transform { planes: samples, source, matrix, scale, target }));
            source = target;
        }
        Ok(source)
    }
}
