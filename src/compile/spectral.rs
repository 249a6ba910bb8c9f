//! Lays out a spectral layer: a transform along each axis, the mixing of the modes, and the transforms back.

use std::ops::Range;

use super::builder::Builder;
use super::fuse::Scope;
use super::program::{Axis, Basis, Combine, EpilogueOp, FusedKernel, MainOp, Mix, Tensor, Work};
use crate::domain::Shape;
use crate::model::shape::frequencies;

impl Builder<'_> {
    /// Emits all of the layer but its last transform. That is returned with the bypass, for an epilogue to follow.
    pub fn spectral(
        &mut self,
        name: &str,
        (weight, bypass): (&str, Option<&str>),
        (input, sides): (Tensor, &[usize]),
        scope: Scope,
    ) -> MainOp {
        let weights = self.model.weights[weight].clone();
        let bypass = bypass.map(|name| (name.to_owned(), self.model.weights[name].clone()));
        let (kept, last) = (frequencies(&weights.shape()[2..], sides), sides.len() - 1);
        let along = |axis: usize, inverse: bool, source: Tensor| {
            let (lowest, modes) = (kept[axis].start, kept[axis].len());
            let basis = Basis { points: sides[axis], lowest, modes, real: axis == last, inverse };
            Axis {
                sources: vec![source],
                basis,
                inner: kept[axis + 1..].iter().map(Range::len).product(),
                bypass: None,
            }
        };
        let mut emit = |main_op: MainOp, channels: usize, cells: usize, scale: Option<f32>| {
            let shape = Shape { channels, extent: [1, 1, cells] };
            let target = self.channels_last(scope.capacity, shape);
            let scale = scale.map(|scale| EpilogueOp::Channels(Combine::Multiply, vec![scale; self.pitch(channels)]));
            let epilogue = scale.into_iter().chain([EpilogueOp::Store(target)]).collect();
            self.push(name, Work::Fused(FusedKernel { tiles: scope.tiles, shape, main_op, epilogue }));
            target
        };
        let cells_of = |axis: &Axis| axis.outer() * axis.basis.shape()[0] * axis.inner;

        let mut source = input;
        for axis in (0..=last).rev() {
            // A mean cannot overflow f16. The factor stays out of the matrix, where it could underflow.
            let (forward, scale) = (along(axis, false, source), 1.0 / sides[axis] as f32);
            let cells = cells_of(&forward);
            source = emit(MainOp::Axis(forward), input.shape.channels, cells, Some(scale));
        }
        let indices = |(axis, kept): (usize, &Range<isize>)| {
            let first =
                if axis == last { 0 } else { (weights.shape()[2 + axis] / 2).saturating_add_signed(kept.start) };
            first..first + kept.len()
        };
        let (outputs, kept) = (weights.shape()[1], kept.iter().enumerate().map(indices).collect());
        let mix = Mix { source, weight_name: weight.to_owned(), weight: weights.clone(), kept };
        source = emit(MainOp::Mix(mix), outputs, source.shape.extent[2], None);
        for axis in 0..last {
            let inverse = along(axis, true, source);
            let cells = cells_of(&inverse);
            source = emit(MainOp::Axis(inverse), outputs, cells, None);
        }
        let sources = [source].into_iter().chain(bypass.as_ref().map(|_| input)).collect();
        MainOp::Axis(Axis { sources, bypass, ..along(last, true, source) })
    }
}
