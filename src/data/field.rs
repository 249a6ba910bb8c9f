//! A stored array with its axes named, and how a part of it becomes `[sample, time, channel, *space]`.

use std::ops::Range;

use super::axes::{Axes, Axis};
use super::store::{Block, DataFile, offsets};
use crate::domain::{Array, pieces};
use crate::error::{Result, fail};

/// The most values that are held at once on their way from a file, unless one frame is larger.
pub const PIECE_VALUES: usize = 1 << 22;

/// It is the same along a sample, time or space axis that it lacks.
#[derive(Clone, Debug)]
pub struct Field {
    pub name: String,
    /// One, or one for each sample.
    pub variables: Vec<usize>,
    /// The shape of each variable.
    pub shape: Vec<usize>,
    pub axes: Axes,
    /// Its missing values are read as NaN, and are no error.
    pub may_have_holes: bool,
}

/// The part of a file to read, in the file's own indices.
pub struct Window<'a> {
    pub samples: Range<usize>,
    pub first_frame: usize,
    pub frames: usize,
    pub time_stride: usize,
    /// The grid after the stride.
    pub grid: &'a [usize],
    pub space_stride: usize,
    /// Set if the grid is only some rows of the first axis, from this one on.
    pub first_row: Option<usize>,
}

impl Field {
    pub fn new(file: &DataFile, variable: usize, axes: Axes) -> Self {
        let stored = &file.variables[variable];
        Self {
            name: stored.name.clone(),
            variables: vec![variable],
            shape: stored.shape.clone(),
            axes,
            may_have_holes: false,
        }
    }

    pub fn length(&self, axis: Axis) -> Option<usize> {
        let grouped = axis == Axis::Sample && self.variables.len() > 1;
        if grouped { Some(self.variables.len()) } else { self.axes.length(axis, &self.shape) }
    }

    pub fn channels(&self) -> usize {
        self.axes.channels(&self.shape)
    }

    /// The name without its groups.
    pub fn leaf(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    /// Fills this field's channels of `joined`, from `first_channel` on.
    fn gather(&self, file: &mut DataFile, window: &Window<'_>, joined: &mut Array, first_channel: usize) -> Result<()> {
        let &Window { ref samples, first_frame, frames, time_stride, grid, space_stride, first_row } = window;
        let lengths =
            self.axes.0.iter().zip(&self.shape).filter(|(axis, _)| !matches!(axis, Axis::Sample | Axis::Time));
        let room = lengths.fold(PIECE_VALUES, |room, (_, length)| room / length);
        let frames_at_once = (room / time_stride).clamp(1, frames);
        let span = (frames_at_once - 1) * time_stride + 1;
        let samples_at_once = if self.variables.len() > 1 { 1 } else { (room / span).max(1) };
        let cells = grid.iter().product::<usize>();
        let channels = joined.shape()[2];

        let is_refused = |value: &f32| !(value.is_finite() || self.may_have_holes && value.is_nan());
        for some_samples in pieces(samples.clone(), samples_at_once) {
            for some_frames in pieces(0..frames, frames_at_once) {
                let [first, last] =
                    [some_frames.start, some_frames.end - 1].map(|frame| first_frame + frame * time_stride);
                let range = |(axis, &length): (&Axis, &usize)| match axis {
                    Axis::Sample => some_samples.clone(),
                    Axis::Time => first..last + 1,
                    Axis::Space(0) => {
                        first_row.map_or(0..length, |row| row * space_stride..(row + grid[0] - 1) * space_stride + 1)
                    }
                    _ => 0..length,
                };
                let ranges = Vec::from_iter(self.axes.0.iter().zip(&self.shape).map(range));
                let variable = self.variables[some_samples.start.min(self.variables.len() - 1)];
                let block = file.read(variable, &ranges)?;

                let step = |axis: Axis| self.axes.position(axis).map_or(0, |position| block.strides[position]);
                let components = (0..self.shape.len()).filter(|&position| self.axes.0[position] == Axis::Channel);
                let components = components.map(|position| (self.shape[position], block.strides[position]));
                let mut sides = Vec::from_iter((0..grid.len()).map(|d| (grid[d], space_stride * step(Axis::Space(d)))));
                let (width, cell_step) = sides.pop().expect("a grid has an axis");
                let rows = offsets(components.chain(sides));
                for (sample, frame) in some_samples.clone().flat_map(|s| some_frames.clone().map(move |t| (s, t))) {
                    let from = (sample - some_samples.start) * step(Axis::Sample)
                        + (frame - some_frames.start) * time_stride * step(Axis::Time);
                    let to = (((sample - samples.start) * frames + frame) * channels + first_channel) * cells;
                    for (row, start) in joined.values_mut()[to..].chunks_mut(width).zip(&rows) {
                        let source = |cell: usize| from + start + cell * cell_step;
                        row.iter_mut().enumerate().for_each(|(cell, value)| *value = block.values[source(cell)]);
                        if let Some(cell) = row.iter().position(is_refused) {
                            return not_finite(file, variable, &ranges, &block, source(cell));
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

/// The fields' channels side by side, as `[sample, time, channel, *space]`. The window must not be empty.
pub fn join(file: &mut DataFile, fields: &[&Field], window: &Window<'_>) -> Result<Array> {
    let channels = fields.iter().map(|field| field.channels()).sum();
    let mut joined = Array::zeros([&[window.samples.len(), window.frames, channels], window.grid].concat())?;
    let mut first_channel = 0;
    for field in fields {
        field.gather(file, window, &mut joined, first_channel)?;
        first_channel += field.channels();
    }
    Ok(joined)
}

fn not_finite(file: &DataFile, variable: usize, ranges: &[Range<usize>], block: &Block, position: usize) -> Result<()> {
    let index = ranges.iter().zip(&block.strides).map(|(range, stride)| range.start + position / stride % range.len());
    let stored = &file.variables[variable];
    let value = block.values[position];
    let found = if value.is_nan() && stored.packing.has_holes() { "a missing value".into() } else { value.to_string() };
    fail!(
        Input,
        "{}: `{}` holds {found} at index {:?}; every value must be finite in f32",
        file.path.display(),
        stored.name,
        Vec::from_iter(index)
    )
}
