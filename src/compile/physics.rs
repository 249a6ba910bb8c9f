//! Lays out an equation's residual, and the steps of the residual-guided refiner.

use super::builder::Builder;
use super::fuse::Scope;
use super::program::{
    Combine, Descend, EpilogueOp, FusedKernel, MainOp, Operands, Role, Stencil, Tensor, Transform, Work,
};
use crate::domain::{ONE_CELL, Shape};
use crate::error::{Result, ensure};
use crate::model::graph::{Node, Source};
use crate::physics::poisson::InverseLaplacian;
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

    /// Computes a model's own residual into `target`, on a domain whose sides have these `lengths`.
    pub fn residual_graph(
        &mut self,
        graph: &[Node],
        inputs: &[(Source, Tensor)],
        lengths: [f64; 3],
        samples: usize,
        target: Tensor,
    ) -> Result<()> {
        let scope = Scope { keeps_f32: true, ..Scope::dense(samples) };
        let shape = Shape { channels: self.grid.len(), extent: ONE_CELL };
        let spacing = self.field(samples, shape, Role::Internal);
        let mut sizes =
            Vec::from_iter(self.grid.iter().zip(lengths).map(|(&cells, length)| (length / cells as f64) as f32));
        sizes.resize(self.pitch(shape.channels), 0.0);
        let epilogue = vec![EpilogueOp::Channels(Combine::Add, sizes), EpilogueOp::Store(spacing)];
        self.push(
            "spacing",
            Work::Fused(FusedKernel { tiles: scope.tiles, shape, main_op: MainOp::Concat(Vec::new()), epilogue }),
        );
        self.run(graph, &[inputs, &[(Source::Spacing, spacing)]].concat(), scope, target)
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
        let longest = discrete.extent[1].max(discrete.extent[2]);
        let limit = self.target.max_transform_points;
        ensure!(
            longest <= limit,
            Input,
            "this device solves for the stream function on at most {limit} cells a side, and the grid has {longest}; \
             use --device cpu"
        );
        for turn in 0..4 {
            let [_, rows, columns] = source.shape.extent;
            let target = self.field(samples, Shape { channels: 1, extent: [1, columns, rows] }, Role::Internal);
            let scale = (turn == 1).then_some(InverseLaplacian { extent: discrete.extent, lengths: discrete.lengths });
            self.push("poisson", Work::Transform(Transform { samples, source, scale, target }));
            source = target;
        }
        Ok(source)
    }
}
