//! From a user's file to fields: which array is meant, and which axis is which.

use std::path::Path;

use super::array::Array;
use super::numpy::NumpyFile;
use crate::error::{Result, ensure, fail};

/// The array that `atca solve` writes: `[sample, time, channel, *space]`.
pub const SOLUTION: &str = "solution";

/// What a field must look like.
#[derive(Clone, Copy)]
pub struct FieldKind {
    pub channels: usize,
    pub dimensions: usize,
}

impl FieldKind {
    /// Restores the axes of length one that `shape` leaves out of `[*leading, channel, *space]`.
    /// Leading axes are taken to be left out from the front.
    pub fn full_shape(self, shape: &[usize], leading: &[&str]) -> Result<Vec<usize>> {
        let refuse = || {
            let space = ["x", "y", "z"][..self.dimensions].join(", ");
            let (leading, channels) = (leading.join(", "), self.channels);
            crate::Error::Input(format!(
                "the shape {shape:?} is not [{leading}, channel, {space}] with {channels} channel{}; \
                 only axes of length one may be left out",
                if channels == 1 { "" } else { "s" }
            ))
        };
        ensure!(!shape.contains(&0), Input, "the shape {shape:?} holds no values");
        let (outer, space) = shape.split_at(shape.len().checked_sub(self.dimensions).ok_or_else(refuse)?);
        let outer = match outer.split_last() {
            Some((&channels, outer)) if channels == self.channels => outer,
            _ if self.channels == 1 => outer,
            _ => return Err(refuse()),
        };
        let missing = leading.len().checked_sub(outer.len()).ok_or_else(refuse)?;
        Ok([&vec![1; missing], outer, &[self.channels], space].concat())
    }
}

/// An opened `.npy` or `.npz` file of fields.
pub struct FieldFile(NumpyFile);

impl FieldFile {
    pub fn open(path: &Path) -> Result<Self> {
        NumpyFile::open(path).map(Self)
    }

    /// Whether this is a file of trajectories, as `atca solve` writes.
    pub fn is_solution(&self) -> bool {
        self.0.holds(SOLUTION)
    }

    /// The array called `preferred`, or else the only one that is not among `others`.
    pub fn main_array(&mut self, preferred: &str, others: &[&str]) -> Result<Array> {
        let mut names = self.0.names();
        names.retain(|name| !others.contains(&name.as_str()));
        let name = match names.as_slice() {
            _ if self.0.holds(preferred) => preferred,
            [only] => only,
            _ => fail!(
                Input,
                "{} holds the arrays {names:?}; save the one to use alone, or name it `{preferred}`",
                self.0.path().display()
            ),
        };
        let array = self.0.read(name)?;
        array.check_finite(&self.0.path().display().to_string())?;
        Ok(array)
    }

    /// Fields as `[sample, channel, *space]`. A file of trajectories gives the first frame of each.
    /// `parameters` names arrays that are not the field.
    /// `grid` is the one expected, if there is one.
    pub fn fields(&mut self, kind: FieldKind, grid: Option<&[usize]>, parameters: &[&str]) -> Result<Array> {
        if self.is_solution() {
            let (frames, frames_each) = self.frames(kind, parameters)?;
            return Ok(frames.take_rows((0..frames.shape()[0]).step_by(frames_each)));
        }
        let array = self.main_array("input", &[parameters, &["dt"]].concat())?;
        let shape = kind.full_shape(array.shape(), &["sample"]).map_err(|e| e.within(self.0.path().display()))?;
        // Another grid is only a warning, so a transposed file would otherwise give a plausible wrong result.
        let (stored, full) = (array.shape(), array.shape().len() == shape.len());
        ensure!(
            full || grid.is_none_or(|grid| stored.ends_with(grid) || !stored.starts_with(grid)),
            Input,
            "{}: the shape {stored:?} has the model's grid first, and the grid must come last; transpose the array, \
             or save it as {shape:?} if that is meant",
            self.0.path().display()
        );
        array.reshaped(shape)
    }

    /// Every frame of every trajectory as `[sample × time, channel, *space]`, and the frames in a trajectory.
    pub fn frames(&mut self, kind: FieldKind, parameters: &[&str]) -> Result<(Array, usize)> {
        let array = self.main_array(SOLUTION, &[parameters, &["dt"]].concat())?;
        let shape = kind.full_shape(array.shape(), &["sample", "time"]);
        let shape = shape.map_err(|error| error.within(self.0.path().display()))?;
        Ok((array.reshaped([&[shape[0] * shape[1]], &shape[2..]].concat())?, shape[1]))
    }

    /// The values of those of `names` that the file holds.
    pub fn parameters(&mut self, names: &[&str], samples: usize) -> Result<Vec<(String, Vec<f32>)>> {
        let mut found = Vec::new();
        for name in names {
            found.extend(self.parameter(name, samples)?.map(|values| (name.to_string(), values)));
        }
        Ok(found)
    }

    /// The file's values of a parameter, one for each of `samples`, if it has any.
    pub fn parameter(&mut self, name: &str, samples: usize) -> Result<Option<Vec<f32>>> {
        if !self.0.holds(name) {
            return Ok(None);
        }
        match self.0.read(name)?.into_values() {
            values if values.len() == samples => Ok(Some(values)),
            values if values.len() == 1 => Ok(Some(vec![values[0]; samples])),
            values => fail!(
                Input,
                "{} holds {} values of `{name}`; it needs one, or one for each of its {samples} samples",
                self.0.path().display(),
                values.len()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_of_length_one_may_be_left_out() {
        type Shape = &'static [usize];
        let cases: [(usize, usize, Shape, Option<Shape>); 11] = [
            (1, 1, &[256], Some(&[1, 1, 256])),
            (1, 1, &[1, 256], Some(&[1, 1, 256])),
            (1, 1, &[5, 256], Some(&[5, 1, 256])),
            (1, 1, &[5, 1, 256], Some(&[5, 1, 256])),
            (1, 1, &[5, 2, 256], None),
            (1, 1, &[0, 256], None),
            (1, 1, &[], None),
            (3, 2, &[3, 8, 9], Some(&[1, 3, 8, 9])),
            (3, 2, &[3, 3, 8, 9], Some(&[3, 3, 8, 9])),
            (3, 2, &[8, 9], None),
            (3, 2, &[2, 8, 9, 3], None),
        ];
        for (channels, dimensions, shape, full) in cases {
            let found = FieldKind { channels, dimensions }.full_shape(shape, &["sample"]).ok();
            assert_eq!(found.as_deref(), full, "{shape:?}");
        }
    }
}
