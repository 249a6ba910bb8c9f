//! Lays out a graph's constants as the ops of an epilogue.

use super::builder::Builder;
use super::program::{Combine, EpilogueOp};
use crate::domain::{Shape, cells, position_of};

impl Builder<'_> {
    /// One row of a table with a value for each channel. The last row stands for all later ones.
    pub fn constants(&self, shape: Shape, combine: Combine, name: &str, row: usize) -> EpilogueOp {
        let rows = self.model.weights[name].values().chunks(shape.channels);
        let mut values = rows.take(row + 1).next_back().unwrap_or_default().to_vec();
        values.resize(self.pitch(shape.channels), 0.0);
        EpilogueOp::Channels(combine, values)
    }

    pub fn constant_field(&self, shape: Shape, name: &str) -> EpilogueOp {
        let planes = self.model.weights[name].values();
        let cells = cells(shape.extent);
        self.field_of(shape, |cell, channel| planes[channel * cells + cell])
    }

    pub fn ramp(&self, shape: Shape, name: &str, closed: bool) -> EpilogueOp {
        let axes = self.grid.len();
        let place = self.place_of(shape.extent);
        let slopes = self.model.weights[name].values();
        self.field_of(shape, |cell, channel| {
            let at = place.of(position_of(cell, shape.extent));
            let term = |(axis, &slope): (usize, &f32)| {
                f64::from(slope) * at[axis] as f64 / (place.whole[axis] - usize::from(closed)).max(1) as f64
            };
            (3 - axes..3).zip(&slopes[channel * axes..][..axes]).rev().map(term).sum::<f64>() as f32
        })
    }

    fn field_of(&self, shape: Shape, value: impl Fn(usize, usize) -> f32) -> EpilogueOp {
        let pitch = self.pitch(shape.channels);
        let padded = |at: usize| if at % pitch < shape.channels { value(at / pitch, at % pitch) } else { 0.0 };
        EpilogueOp::Cells((0..cells(shape.extent) * pitch).map(padded).collect())
    }
}
