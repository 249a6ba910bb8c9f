//! Lays out a graph's constants as the ops of an epilogue.

use super::builder::Builder;
use super::program::{Combine, EpilogueOp};
use crate::domain::{Shape, cells};

impl Builder<'_> {
    /// One row of a table with a value for each channel. The last row stands for all later ones.
    pub fn constants(&self, shape: Shape, combine: Combine, name: &str, row: usize) -> EpilogueOp {
        let rows = self.model.weights[name].values().chunks(shape.channels);
        let mut values = rows.take(row + 1).next_back().unwrap_or_default().to_vec();
        values.resize(self.pitch(shape.channels), 0.0);
        EpilogueOp::Channels(combine, values)
    }

    pub fn constant_field(&self, shape: Shape, name: &str) -> EpilogueOp {
        let (planes, cells) = (self.model.weights[name].values(), cells(shape.extent));
        self.field_of(shape, |cell, channel| planes[channel * cells + cell])
    }

    pub fn ramp(&self, shape: Shape, name: &str, closed: bool) -> EpilogueOp {
        let sides = shape.sides(self.grid.len());
        let slopes = self.model.weights[name].values();
        self.field_of(shape, |mut cell, channel| {
            let mut sum = 0.0;
            for (&side, &slope) in sides.iter().zip(&slopes[channel * sides.len()..]).rev() {
                sum += f64::from(slope) * (cell % side) as f64 / (side - usize::from(closed)).max(1) as f64;
                cell /= side;
            }
            sum as f32
        })
    }

    fn field_of(&self, shape: Shape, value: impl Fn(usize, usize) -> f32) -> EpilogueOp {
        let pitch = self.pitch(shape.channels);
        let padded = |at: usize| if at % pitch < shape.channels { value(at / pitch, at % pitch) } else { 0.0 };
        EpilogueOp::Cells((0..cells(shape.extent) * pitch).map(padded).collect())
    }
}
