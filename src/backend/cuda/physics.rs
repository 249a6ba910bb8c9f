//! The launches that evaluate an equation.

use super::args::{self, BLOCK_SUM_BYTES, StencilArgs, TRANSFORM_TILE, TransformArgs};
use super::encoder::Encoder;
use crate::compile::program::{Descend, Operands, Stencil, Tensor, Transform};
use crate::domain::{PatchGrid, cells, positions};
use crate::error::Result;
use crate::model::equation::Equation;
use crate::physics::poisson::{InverseLaplacian, hartley};
use crate::physics::residual::Pass;

/// A Poisson solve multiplies by a square matrix of this side at most, which then takes 64 MiB.
pub const MAX_TRANSFORM_POINTS: usize = 4096;

impl Encoder<'_> {
    pub(super) fn stencil(&mut self, Stencil { operands, pass, target }: &Stencil) -> Result<()> {
        self.launch_grid_stride(
            "stencil",
            operands.samples * cells(target.shape.extent),
            &self.stencil_args(operands, *pass, target),
        )
    }

    pub(super) fn descend(&mut self, Descend(operands): &Descend) -> Result<()> {
        let args = self.stencil_args(operands, Pass::Residual, &operands.after);
        self.launch("descend", operands.samples, BLOCK_SUM_BYTES, &args)
    }

    fn stencil_args(&self, operands: &Operands, pass: Pass, target: &Tensor) -> StencilArgs {
        let discrete = operands.discrete;
        let at = |tensor: Option<Tensor>| tensor.map_or(0, |tensor| self.at(tensor.buffer));
        let schedule = operands.step.filter(|_| pass == Pass::Gradient || discrete.is_local()).map(|_| self.schedule());
        StencilArgs {
            before: self.at(operands.before.buffer),
            after: self.at(operands.after.buffer),
            parameter: self.at(operands.parameter.buffer),
            residual: at(operands.residual),
            gradient: at(operands.gradient),
            stream: at(operands.stream),
            potential: at(operands.potential),
            depths: schedule.map_or(0, |schedule| self.at(schedule.depths)),
            target: self.at(target.buffer),
            grid: schedule.map_or(PatchGrid::whole(discrete.extent), |schedule| schedule.grid).into(),
            density: discrete.density().map(|density| density as f32),
            dt: discrete.dt as f32,
            equation: match discrete.equation {
                Equation::Burgers { .. } if discrete.reach > 1 => args::Equation::WideBurgers,
                Equation::Burgers { .. } => args::Equation::Burgers,
                Equation::Darcy { .. } => args::Equation::Darcy,
                Equation::NavierStokes { .. } => args::Equation::NavierStokes,
                Equation::ShallowWater { .. } => args::Equation::ShallowWater,
                Equation::Kdv { .. }
                | Equation::Ks { .. }
                | Equation::Euler {}
                | Equation::Euler3d {}
                | Equation::PotentialFlow {} => {
                    unreachable!("these have no residual")
                }
            } as u32,
            pass: match pass {
                Pass::Residual => args::Pass::Residual,
                Pass::Gradient => args::Pass::Gradient,
                Pass::Midpoint => args::Pass::Midpoint,
                Pass::Sensitivity => args::Pass::Sensitivity,
            } as u32,
            periodic: discrete.periodic()[0].into(),
            channels: target.shape.channels as i32,
            samples: operands.samples as i32,
            step: operands.step.unwrap_or(0) as u32,
        }
    }

    pub(super) fn transform(&mut self, Transform { samples, source, scale, target }: &Transform) -> Result<()> {
        let [_, lines, modes] = target.shape.extent;
        let factors = |scale: InverseLaplacian| {
            Vec::from_iter(positions(target.shape.extent).map(|[_, line, mode]| scale.factor(line, mode) as f32))
        };
        let args = TransformArgs {
            source: self.at(source.buffer),
            matrix: self.table(&Vec::from_iter(hartley(modes).map(|entry| entry as f32)))?,
            scale: scale.map_or(Ok(0), |scale| self.table(&factors(scale)))?,
            target: self.at(target.buffer),
            points: modes as i32,
            lines: lines as i32,
            modes: modes as i32,
            unused: 0,
        };
        let blocks = samples * lines.div_ceil(TRANSFORM_TILE) * modes.div_ceil(TRANSFORM_TILE);
        self.launch("transform", blocks, 2 * TRANSFORM_TILE * TRANSFORM_TILE * size_of::<f32>(), &args)
    }
}
