//! What a file says around its fields: coordinates, times and parameters.

use serde::Serialize;

use super::SOLUTION;
use super::field::Field;
use super::layout::{Layout, numbers};
use super::store::{DataFile, Variable};
use crate::error::{Result, ensure};

const TIME: [&str; 6] = ["t", "t-coordinate", "time", "times", "tt", "ts"];
const SPACE: [[&str; 3]; 3] = [["x", "x-coordinate", "xx"], ["y", "y-coordinate", "yy"], ["z", "z-coordinate", "zz"]];
/// Where coordinates and parameters are kept, under a field's own group or the file's root.
const FOLDERS: [&str; 4] = ["", "grid/", "dimensions/", "scalars/"];
/// The names that mark one array among several as the field.
pub const PREFERRED: [&str; 3] = [SOLUTION, "input", "prediction"];

/// Where the points along one axis lie in the file.
#[derive(Clone, Debug, Serialize)]
pub struct Coordinate {
    /// Of its array.
    pub name: String,
    /// The first point.
    pub first: f32,
    /// The last point.
    pub last: f32,
    /// How many there are.
    pub points: usize,
}

impl Coordinate {
    /// The domain's length if the points include both of its ends.
    pub fn span(&self) -> f64 {
        (f64::from(self.last) - f64::from(self.first)).abs()
    }

    /// The domain's length if each point stands for a cell, as on a periodic grid.
    pub fn length(&self) -> f64 {
        self.span() * self.points as f64 / (self.points - 1) as f64
    }
}

/// The arrays beside a field.
pub struct Metadata {
    /// The field's group, with its slash.
    group: String,
    time: Option<usize>,
    space: [Option<usize>; 3],
}

pub fn is_coordinate(variable: &Variable) -> bool {
    variable.is_vector()
        && TIME.iter().chain(SPACE.as_flattened()).any(|name| name.eq_ignore_ascii_case(variable.leaf()))
}

impl Metadata {
    pub fn new(file: &DataFile, layout: &Layout, field: usize) -> Self {
        let stored = &file.variables[field];
        let group = stored.name[..stored.name.len() - stored.leaf().len()].to_owned();
        let metadata = Self { group, time: None, space: [None; 3] };
        // A published layout may repeat a coordinate for each sample.
        let shaped = |found: &Variable| found.is_vector() || layout.name.is_some() && found.shape.len() == 2;
        // A lone `T` is the end of time, and would hide `t`.
        let fits = |found: &Variable| shaped(found) && found.count() > 1;
        let find = |names: &[&str]| {
            let named =
                |index: &usize| names.iter().any(|name| name.eq_ignore_ascii_case(file.variables[*index].leaf()));
            metadata.neighbours(file).filter(named).find(|&index| index != field && fits(&file.variables[index]))
        };
        let space =
            [0, 1, 2].map(|index| layout.space.get(index).map_or_else(|| find(&SPACE[index]), |name| find(&[name])));
        Self { time: find(&TIME), space, ..metadata }
    }

    /// The numeric arrays that may describe the field, nearest first.
    fn neighbours<'a>(&'a self, file: &'a DataFile) -> impl Iterator<Item = usize> {
        let folders =
            [self.group.as_str(), ""].into_iter().flat_map(|group| FOLDERS.map(|name| format!("{group}{name}")));
        folders.flat_map(move |folder| {
            let inside =
                move |found: &Variable| found.numeric && found.name.strip_prefix(&folder) == Some(found.leaf());
            (0..file.variables.len()).filter(move |&index| inside(&file.variables[index]))
        })
    }

    pub fn times(&self, file: &DataFile) -> Option<usize> {
        self.time.map(|index| points(&file.variables[index]))
    }

    pub fn sides(&self, file: &DataFile) -> [Option<usize>; 3] {
        self.space.map(|found| found.map(|index| points(&file.variables[index])))
    }

    /// If the file has one of this many points.
    pub fn coordinate(&self, file: &mut DataFile, dimension: usize, side: usize) -> Result<Option<Coordinate>> {
        let Some(index) = self.space[dimension].filter(|&index| side > 1 && points(&file.variables[index]) == side)
        else {
            return Ok(None);
        };
        let values = first_row(file, index)?;
        Ok(Some(Coordinate {
            name: file.variables[index].name.clone(),
            first: values[0],
            last: values[side - 1],
            points: side,
        }))
    }

    /// The time of each of the file's frames. PDEBench has one time too many, at the end.
    pub fn read_times(&self, file: &mut DataFile, frames: usize) -> Result<Option<Vec<f32>>> {
        let fits = |&index: &usize| points(&file.variables[index]).checked_sub(frames).is_some_and(|extra| extra < 2);
        self.time.filter(fits).map(|index| first_row(file, index)).transpose()
    }

    /// Every named number and vector that has one value or one for each of `samples`. One that is `wanted` takes that
    /// spelling, and must have such a length.
    pub fn parameters(
        &self,
        file: &mut DataFile,
        layout: &Layout,
        fields: &[&Field],
        samples: usize,
        wanted: Option<&[&str]>,
    ) -> Result<Vec<(String, Vec<f32>)>> {
        let spelling = |name: &str| match wanted {
            None => Some(name.to_owned()),
            Some(wanted) => wanted.iter().find(|one| one.eq_ignore_ascii_case(name)).map(ToString::to_string),
        };
        let (shown, mut found) = (file.path.display().to_string(), Vec::<(String, Vec<f32>)>::new());
        let accepts = |found: &[(String, Vec<f32>)], name: &str, count: usize| {
            let Some(name) = spelling(name).filter(|name| found.iter().all(|(known, _)| known != name)) else {
                return Ok(None);
            };
            let fits = count == 1 || count == samples;
            ensure!(
                fits || wanted.is_none(),
                Input,
                "{shown} holds {count} values of `{name}`; it needs one, or one for each of its {samples} samples"
            );
            Ok(Some(name).filter(|_| fits))
        };
        for index in Vec::from_iter(self.neighbours(file)) {
            let stored = &file.variables[index];
            let is_field =
                layout.fields.iter().chain(fields.iter().copied()).any(|field| field.variables.contains(&index));
            let describes =
                is_coordinate(stored) || self.space.contains(&Some(index)) || layout.ignored.contains(&stored.name);
            if is_field || describes || !stored.is_vector() {
                continue;
            }
            if let Some(name) = accepts(&found, stored.leaf(), stored.count())? {
                found.push((name, file.read_vector(index)?));
            }
        }
        let own = file.attributes(&file.variables[fields[0].variables[0]].name)?;
        let own = numbers(&own).filter(|_| wanted.is_some());
        for (name, values) in own.chain(layout.parameters.iter().cloned()) {
            found.extend(accepts(&found, &name, values.len())?.map(|name| (name, values)));
        }
        Ok(found)
    }
}

fn points(coordinate: &Variable) -> usize {
    if coordinate.is_vector() { coordinate.count() } else { coordinate.shape[1] }
}

fn first_row(file: &mut DataFile, index: usize) -> Result<Vec<f32>> {
    match &file.variables[index] {
        stored if stored.is_vector() => file.read_vector(index),
        stored => file.read(index, &[0..1, 0..stored.shape[1]]).map(|block| block.values),
    }
}

/// The step between evenly rising times, to the digits that f32 holds.
pub fn even_step(times: &[f32]) -> Option<f64> {
    let (first, last) = (f64::from(*times.first()?), f64::from(*times.last()?));
    let step = (last - first) / (times.len() - 1) as f64;
    let slack = 0.01 * step + 2.0 * f64::from(f32::EPSILON) * first.abs().max(last.abs());
    let even =
        times.iter().zip(0..).all(|(&time, index)| (f64::from(time) - first - f64::from(index) * step).abs() <= slack);
    (even && step > 0.0).then(|| rounded(step))
}

/// To six digits, so that the f32 nearest to 0.05 gives 0.05.
pub fn rounded(value: f64) -> f64 {
    format!("{value:.5e}").parse().expect("a printed number")
}
