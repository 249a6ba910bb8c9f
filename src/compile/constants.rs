//! Lays out a graph's constants as the stages of a chain.

use super::builder::Builder;
use super::program::{Combine, Stage};
use crate::domain::cells;
use crate::model::shape::Form;

impl Builder<'_> {
    /// One row of a table with a value for each channel. The last row stands for all later ones.
    pub fn constants(&self, form: &Form, combine: Combine, name: &str, row: usize) -> Stage {
        let rows = self.model.weights[name].values().chunks(form.channels);
        let mut values = rows.take(row + 1).next_back().unwrap_or_default().to_vec();
        values.resize(self.pitch(form.channels), 0.0);
        Stage::Channels(combine, values)
    }

    pub fn constant_field(&self, form: &Form, name: &str) -> Stage {
        let (planes, cells) = (self.model.weights[name].values(), cells(form.shape().extent));
        self.field_of(form, |cell, channel| planes[channel * cells + cell])
    }

    pub fn ramp(&self, form: &Form, name: &str, closed: bool) -> Stage {
        let slopes = self.model.weights[name].values();
        self.field_of(form, |mut cell, channel| {
            let mut sum = 0.0;
            for (&side, &slope) in form.sides.iter().zip(&slopes[channel * form.sides.len()..]).rev() {
                sum += f64::from(slope) * (cell % side) as f64 / (side - usize::from(closed)).max(1) as f64;
                cell /= side;
            }
            sum as f32
        })
    }

    fn field_of(&self, form: &Form, value: impl Fn(usize, usize) -> f32) -> Stage {
        let pitch = self.pitch(form.channels);
        let padded = |at: usize| if at % pitch < form.channels { value(at / pitch, at % pitch) } else { 0.0 };
        Stage::Cells((0..cells(form.shape().extent) * pitch).map(padded).collect())
    }
}
