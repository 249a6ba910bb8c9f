//! Lays out a spectral layer: a transform along each axis, the mixing of the modes, and the transforms back.

use std::ops::Range;

use super::builder::Builder;
use super::fuse::Scope;
use super::program::{Axis, Basis, CellOrder, Combine, EpilogueOp, FusedKernel, MainOp, Matrix, Mix, Tensor, Work};
use crate::domain::Shape;
use crate::model::graph::Spectral;
use crate::model::shape::frequencies;

/// What a layer does along one axis.
struct Transforms {
    forward: Basis,
    inverse: Basis,
    /// The modes of the weights that the grid holds.
    kept: Range<usize>,
}

/// `modes` and `sides` are those of the transformed axes.
fn transforms(spectral: &Spectral, modes: &[usize], sides: &[usize]) -> Vec<Transforms> {
    let along = |(axis, held): (usize, Range<isize>)| {
        let real = axis + 1 == sides.len();
        let basis = |points, frequencies, inverse| Basis { points, frequencies, real, inverse };
        if let Some(bins) = spectral.bins.as_ref().map(|bins| &bins[axis]) {
            let signed = |listed: &[usize]| listed.iter().map(|&bin| bin as isize).collect();
            return Transforms {
                forward: basis(bins.from, signed(&bins.read), false),
                inverse: basis(bins.to, signed(&bins.write), true),
                kept: 0..modes[axis],
            };
        }
        let first = if real { 0 } else { (modes[axis] / 2).saturating_add_signed(held.start) };
        Transforms {
            forward: basis(sides[axis], held.clone().collect(), false),
            inverse: basis(sides[axis], held.clone().collect(), true),
            kept: first..first + held.len(),
        }
    };
    frequencies(modes, sides).into_iter().enumerate().map(along).collect()
}

impl Builder<'_> {
    /// Emits all of the layer but its last transform. That is returned with the bypass, for an epilogue to follow.
    pub fn spectral(&mut self, name: &str, spectral: &Spectral, input: Tensor, scope: Scope) -> MainOp {
        let weight = self.model.weights[&spectral.weight].clone();
        let bypass = spectral.bypass.as_ref().map(|name| (name.clone(), self.model.weights[name].clone()));
        let sides = input.shape.sides(self.grid.len());
        let transformed = spectral.transformed(sides.len());
        let transforms = transforms(spectral, &weight.shape()[2..], &sides[transformed.clone()]);
        let kept = Vec::from_iter(transforms.iter().map(|axis| axis.kept.clone()));
        let cells_before: usize = sides[..transformed.start].iter().product();
        let cells_after: usize = sides[transformed.end..].iter().product();
        let spectrum_order = if spectral.axis.is_some() { CellOrder::AxisFirst } else { CellOrder::InPlace };

        let along = |axis: usize, basis: &Basis, source: Tensor| {
            let modes_after: usize = kept[axis + 1..].iter().map(Range::len).product();
            Axis::in_place(source, Matrix::Fourier(basis.clone()), modes_after * cells_after)
        };
        let mut emit = |main_op: MainOp, channels: usize, cells: usize, scale: Option<f32>| {
            let shape = Shape { channels, extent: [1, 1, cells] };
            let target = self.channels_last(scope.capacity, shape);
            let scale = scale.map(|scale| EpilogueOp::Channels(Combine::Multiply, vec![scale; self.pitch(channels)]));
            let epilogue = scale.into_iter().chain([EpilogueOp::Store(target)]).collect();
            self.push(name, Work::Fused(FusedKernel { tiles: scope.tiles, shape, main_op, epilogue }));
            target
        };
        let cells_of = |axis: &Axis| axis.outer() * axis.matrix.shape()[0] * axis.inner;

        let mut source = input;
        for (axis, Transforms { forward, .. }) in transforms.iter().enumerate().rev() {
            // A mean cannot overflow f16. The factor stays out of the matrix, where it could underflow.
            let scale = 1.0 / forward.points as f32;
            let forward = Axis { target_order: spectrum_order, ..along(axis, forward, source) };
            let cells = cells_of(&forward);
            source = emit(MainOp::Axis(forward), input.shape.channels, cells, Some(scale));
        }
        let outputs = weight.shape()[1];
        let lines = cells_before * cells_after;
        let mix = Mix { source, weight_name: spectral.weight.clone(), weight, kept: kept.clone(), lines };
        source = emit(MainOp::Mix(mix), outputs, source.shape.extent[2], None);
        let last = transforms.len() - 1;
        for (axis, Transforms { inverse, .. }) in transforms[..last].iter().enumerate() {
            let inverse = along(axis, inverse, source);
            let cells = cells_of(&inverse);
            source = emit(MainOp::Axis(inverse), outputs, cells, None);
        }
        let sources = [source].into_iter().chain(bypass.as_ref().map(|_| input)).collect();
        let inverse = along(last, &transforms[last].inverse, source);
        MainOp::Axis(Axis { sources, bypass, source_order: spectrum_order, ..inverse })
    }
}
