//! The kernels that evaluate an equation.

use std::ops::Range;

use super::{Program, Tensor};
use crate::physics::poisson::InverseLaplacian;
use crate::physics::region::Region;
use crate::physics::residual::{Discrete, Fields, Pass};

/// An equation's fields, as [`Fields`] describes them.
#[derive(Clone, Copy)]
pub struct Operands {
    pub discrete: Discrete,
    pub samples: usize,
    /// Only the patches that are active at this step may change.
    pub step: Option<usize>,
    pub before: Tensor,
    pub after: Tensor,
    pub parameter: Tensor,
    pub residual: Option<Tensor>,
    pub gradient: Option<Tensor>,
    pub stream: Option<Tensor>,
    pub potential: Option<Tensor>,
}

/// A gradient is zero on resting patches. A local equation's residual is written only where a gradient reads it.
pub struct Stencil {
    pub operands: Operands,
    pub pass: Pass,
    pub target: Tensor,
}

/// Moves `after` against the gradient, in place. See [`crate::physics::descent`].
pub struct Descend(pub Operands);

/// Transforms the rows of each sample's one plane and makes them the columns, so two of these transform a 2D field:
/// target[y, mode] = scale[y, mode] · Σ source[x, y] · hartley[x, mode].
pub struct Transform {
    pub samples: usize,
    pub source: Tensor,
    pub scale: Option<InverseLaplacian>,
    pub target: Tensor,
}

impl Operands {
    /// The cells of a sample that a pass computes. `depths` are the whole batch's, and are read only at a step.
    pub fn region<'a>(&self, program: &Program, pass: Pass, depths: &'a [u32], sample: usize) -> Region<'a> {
        let whole = Region::whole(self.discrete.extent, self.discrete.periodic());
        let Some(step) = self.step.filter(|_| pass == Pass::Gradient || self.discrete.is_local()) else { return whole };
        let grid = program.schedule().grid;
        let ring = if pass == Pass::Gradient { 0 } else { self.discrete.reach };
        Region { grid, active: Some((&depths[sample * grid.count()..], step)), ring, ..whole }
    }

    /// A sample's fields. `values` reads a range of a tensor.
    pub fn fields<'a, T: Copy>(
        &self,
        sample: usize,
        values: impl Fn(Tensor, Range<usize>) -> &'a [T],
    ) -> Fields<'a, T> {
        let length = self.after.shape.elements();
        let read = |tensor: Option<Tensor>| {
            tensor.map_or(&[][..], |tensor| values(tensor, sample * length..(sample + 1) * length))
        };
        let [before, after, residual, gradient, stream, potential] =
            [Some(self.before), Some(self.after), self.residual, self.gradient, self.stream, self.potential].map(read);
        let parameter = values(self.parameter, sample..sample + 1)[0];
        Fields { before, after, parameter, residual, gradient, stream, potential }
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = Tensor> {
        let optional = [self.residual, self.gradient, self.stream, self.potential];
        [self.before, self.after, self.parameter].into_iter().chain(optional.into_iter().flatten())
    }
}
