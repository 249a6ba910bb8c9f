//! The coordinates of a field: the times of its frames, and where its cells lie.

use serde::Serialize;

use super::SOLUTION;
use super::axes::Axis;
use super::dimensions::{is_coordinate_of, role_of};
use super::field::Field;
use super::layout::Layout;
use super::samples::Samples;
use super::store::{DataFile, Variable};
use super::time_step::even_step;
use crate::error::Result;

const TIME: [&str; 6] = ["t", "t-coordinate", "time", "times", "tt", "ts"];
const SPACE: [[&str; 3]; 3] = [["x", "x-coordinate", "xx"], ["y", "y-coordinate", "yy"], ["z", "z-coordinate", "zz"]];
/// Where coordinates and parameters are kept, under a field's own group or one above it.
const FOLDERS: [&str; 4] = ["", "grid/", "dimensions/", "scalars/"];
/// The names that mark one array among several as the field.
pub const PREFERRED: [&str; 3] = [SOLUTION, "input", "prediction"];

/// Where the points along one axis lie in the file.
#[derive(Clone, Debug, Serialize)]
pub struct Coordinate {
    /// The name of the coordinate's array.
    pub name: String,
    /// The first point.
    pub first: f64,
    /// The last point.
    pub last: f64,
    /// How many there are.
    pub points: usize,
    /// Their unit, if the file gives it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// Every point, in the first sample.
    #[serde(skip)]
    pub(super) values: Vec<f64>,
    #[serde(skip)]
    pub(super) is_even: bool,
    /// The first and the last point of another sample, if its axis has another length.
    #[serde(skip)]
    pub(super) other_ends: Option<[f64; 2]>,
}

impl Coordinate {
    /// The domain's length if the points include both of its ends.
    pub fn span(&self) -> f64 {
        (self.last - self.first).abs()
    }

    /// The mean distance between neighbouring points.
    pub fn spacing(&self) -> f64 {
        self.span() / (self.points - 1) as f64
    }

    /// The domain's length if each point stands for a cell, as on a periodic grid.
    pub fn length(&self) -> f64 {
        self.spacing() * self.points as f64
    }

    pub(super) fn falls(&self) -> bool {
        self.last < self.first
    }
}

impl Variable {
    /// Whether it is a vector with the name of a coordinate.
    pub fn is_coordinate(&self) -> bool {
        self.is_vector() && self.has_coordinates_name()
    }

    /// Whether it is a coordinate with a row for each sample of `field`, as pdearena stores them.
    pub fn is_coordinate_by_sample(&self, field: &Variable) -> bool {
        let (&[rows, points], [samples, outer @ .., _]) = (&self.shape[..], &field.shape[..]) else { return false };
        // The two first axes are those of the samples and the frames.
        let skipped = if is_among(self, &TIME) { 1 } else { 2 };
        let fits = !outer.is_empty() && rows == *samples && field.shape[skipped..].contains(&points);
        fits && self.has_coordinates_name() && !field.has_coordinates_name()
    }

    fn has_coordinates_name(&self) -> bool {
        is_among(self, &TIME) || is_among(self, SPACE.as_flattened())
    }
}

fn is_among(variable: &Variable, names: &[&str]) -> bool {
    names.iter().any(|name| name.eq_ignore_ascii_case(variable.leaf()))
}

/// The arrays beside a field.
#[derive(Default)]
pub struct Metadata {
    /// The field's group, with its slash.
    group: String,
    time: Option<usize>,
    /// The time of a field that has one frame.
    lone_time: Option<usize>,
    space: [Option<usize>; 3],
}

impl Metadata {
    /// The coordinates that are named as such.
    pub fn new(file: &DataFile, layout: &Layout, field: usize) -> Self {
        let stored = &file.variables[field];
        let metadata = Self { group: stored.group().to_owned(), ..Self::default() };
        // A published layout may repeat a coordinate for each sample in its own way.
        let by_sample =
            |found: &Variable| found.is_coordinate_by_sample(stored) || layout.name.is_some() && found.shape.len() == 2;
        // A lone `T` is the end of time, and would hide `t`.
        let fits = |found: &Variable| (found.is_vector() || by_sample(found)) && found.count() > 1;
        let find = |names: &[&str]| {
            let mut named = metadata.neighbours(file).filter(|&index| is_among(&file.variables[index], names));
            named.find(|&index| index != field && fits(&file.variables[index]))
        };
        let space =
            [0, 1, 2].map(|index| layout.space.get(index).map_or_else(|| find(&SPACE[index]), |name| find(&[name])));
        let lone = metadata.neighbours(file).find(|&index| {
            file.variables[index].leaf().eq_ignore_ascii_case("time") && file.variables[index].count() == 1
        });
        Self { time: find(&TIME), lone_time: lone, space, ..metadata }
    }

    /// The coordinates along the axes of a field. Where it names its dimensions, they decide which is which.
    pub fn along(file: &DataFile, layout: &Layout, field: &Field) -> Self {
        let mut metadata = Self::new(file, layout, field.variables[0]);
        let by_letter = metadata.space;
        let named = file.variables[field.variables[0]].dimensions.iter().zip(&field.axes.0);
        for (name, axis) in named.filter(|(name, _)| !name.is_empty()) {
            let is_own =
                |index: &usize| is_coordinate_of(&file.variables[*index], name) && *index != field.variables[0];
            let own = metadata.neighbours(file).find(is_own);
            match (*axis, role_of(name)) {
                (Axis::Time, _) => metadata.time = own.or(metadata.time),
                (Axis::Space(dimension), Some(Axis::Space(letter))) => {
                    metadata.space[dimension] = own.or(by_letter[letter]);
                }
                (Axis::Space(dimension), _) => metadata.space[dimension] = own.or(by_letter[dimension]),
                (Axis::Sample | Axis::Channel | Axis::Unit, _) => {}
            }
        }
        metadata
    }

    /// The field's group and those above it, each with its slash. The root's name is empty.
    pub fn groups(&self) -> impl Iterator<Item = &str> {
        self.group.rmatch_indices('/').map(|(slash, _)| &self.group[..=slash]).chain([""])
    }

    /// The numeric arrays of a group that may describe a field.
    pub fn arrays_in(file: &DataFile, group: &str) -> impl Iterator<Item = usize> {
        FOLDERS.map(|name| format!("{group}{name}")).into_iter().flat_map(move |folder| {
            let inside = move |found: &Variable| found.numeric && found.group() == folder;
            (0..file.variables.len()).filter(move |&index| inside(&file.variables[index]))
        })
    }

    /// Nearest first.
    fn neighbours(&self, file: &DataFile) -> impl Iterator<Item = usize> {
        self.groups().flat_map(|group| Self::arrays_in(file, group))
    }

    /// Whether this array is one of the coordinates.
    pub fn has(&self, index: usize) -> bool {
        self.time == Some(index) || self.space.contains(&Some(index))
    }

    /// Whether a coordinate has a row for each step along the first axis of `shape`, which is so that of the samples.
    pub fn has_rows_for(&self, file: &DataFile, shape: &[usize]) -> bool {
        let mut coordinates = self.space.iter().chain([&self.time]).flatten().map(|&index| &file.variables[index]);
        coordinates.any(|found| !found.is_vector() && shape.len() > 2 && found.shape[0] == shape[0])
    }

    pub fn times(&self, file: &DataFile) -> Option<usize> {
        self.time.map(|index| points(&file.variables[index]))
    }

    pub fn sides(&self, file: &DataFile) -> [Option<usize>; 3] {
        self.space.map(|found| found.map(|index| points(&file.variables[index])))
    }

    /// The array that has a time for each of the file's frames. PDEBench has one time too many, at the end.
    pub fn time_for(&self, file: &DataFile, frames: usize) -> Option<usize> {
        let time = self.time.or(self.lone_time);
        time.filter(|&index| points(&file.variables[index]).checked_sub(frames).is_some_and(|extra| extra < 2))
    }

    /// The coordinate of the first chosen sample, if the file has one of this many points.
    pub fn coordinate(
        &self,
        file: &mut DataFile,
        samples: &Samples,
        dimension: usize,
        side: usize,
    ) -> Result<Option<Coordinate>> {
        let Some(index) = self.space[dimension].filter(|&index| side > 1 && points(&file.variables[index]) == side)
        else {
            return Ok(None);
        };
        let mut ends = Vec::new();
        let mut values = Vec::new();
        let mut runs_one_way = true;
        samples.each_row(file, index, 0..side, |row| {
            if values.is_empty() {
                values = row.to_vec();
            }
            ends.push([row[0], row[side - 1]]);
            runs_one_way &= row.is_sorted_by(|a, b| a < b) || row.is_sorted_by(|a, b| a > b);
        })?;
        let stored = &file.variables[index];
        // An array with a row for each sample may also be some other field that is called `x`.
        if !runs_one_way && !stored.is_vector() {
            return Ok(None);
        }
        let [first, last] = ends[0];
        let other_ends = ends.into_iter().find(|[start, end]| ((end - start) / (last - first) - 1.0).abs() > 1e-3);
        let rising = Vec::from_iter(values.iter().map(|value| value * (last - first).signum()));
        let is_even = even_step(&rising, stored.rounding()).is_some();
        let name = stored.name.clone();
        Ok(Some(Coordinate { name, first, last, points: side, unit: file.unit(index)?, values, is_even, other_ends }))
    }
}

fn points(coordinate: &Variable) -> usize {
    if coordinate.is_vector() { coordinate.count() } else { coordinate.shape[1] }
}
