//! An array that goes with a job's inputs, such as given depths or predictions. It has a row for each input.

use std::ops::Range;
use std::path::Path;

use super::axes::{Axes, Axis};
use super::dimensions::roles;
use super::field::{Field, Window, join};
use super::result::REFINEMENT;
use super::set::DataSet;
use super::store::{DataFile, Variable};
use crate::domain::{Array, check_shape};
use crate::error::{Result, ensure, fail};

pub struct Rows {
    file: DataFile,
    field: Field,
    /// The shape of one row.
    row: Vec<usize>,
    pub count: usize,
}

impl Rows {
    /// The array called `preferred`, or else the only one. Without a `count` it may have any number of rows.
    pub fn open(path: &Path, preferred: &str, count: Option<usize>, row: &[usize]) -> Result<Self> {
        let file = DataFile::open(path)?;
        let shown = path.display();
        let is_dimension = |found: &Variable| found.dimensions == [found.leaf()];
        let arrays = Vec::from_iter((0..file.variables.len()).filter(|&index| !is_dimension(&file.variables[index])));
        let named = file.find(preferred).or(file.find(&format!("{REFINEMENT}/{preferred}")));
        let Some(variable) = named.or((arrays.len() == 1).then(|| arrays[0])) else {
            let names = Vec::from_iter(file.variables.iter().map(|variable| &variable.name));
            fail!(Input, "{shown} holds the arrays {names:?}; save the one to use alone, or name it `{preferred}`")
        };
        let stored = &file.variables[variable];
        stored.check_readable().map_err(|error| error.within(&shown))?;
        ensure!(stored.count() > 0, Input, "{shown} holds no values");
        let count = count.unwrap_or((stored.count() / row.iter().product::<usize>()).max(1));
        check_shape(&shown.to_string(), &stored.shape, &[&[count], row].concat())?;
        // A row's axes are flattened as a tensor's components are.
        let first = stored.shape.iter().position(|&length| length > 1).filter(|_| count > 1);
        let axes = (0..stored.shape.len()).map(|axis| if Some(axis) == first { Axis::Sample } else { Axis::Channel });
        Ok(Self { field: Field::new(&file, variable, Axes(axes.collect())), file, row: row.to_vec(), count })
    }

    /// Rows are read as they are stored, so this refuses named dimensions in another order than that of `inputs`.
    pub fn check_order(&self, inputs: &DataSet) -> Result<()> {
        let stored = &self.file.variables[self.field.variables[0]];
        let input = &inputs.fields[0];
        let theirs = roles(&inputs.file, &inputs.file.variables[input.variables[0]])?;
        let letters = input.axes.space().into_iter().zip(0..).map(|(at, own)| theirs[at].unwrap_or(Axis::Space(own)));
        let order = Vec::from_iter([Axis::Sample, Axis::Time, Axis::Channel].into_iter().chain(letters));
        let long = roles(&self.file, stored)?.into_iter().zip(&stored.shape).filter(|(_, length)| **length > 1);
        ensure!(
            long.filter_map(|(role, _)| order.iter().position(|&axis| Some(axis) == role)).is_sorted(),
            Input,
            "{}: `{}` has the dimensions {:?}; save it in the order {}, as the input is read",
            self.file.path.display(),
            stored.name,
            stored.dimensions,
            Axes(order)
        );
        Ok(())
    }

    pub fn read(&mut self, rows: Range<usize>) -> Result<Array> {
        let shape = [&[rows.len()], &self.row[..]].concat();
        let window = Window {
            samples: rows,
            first_frame: 0,
            frames: 1,
            time_stride: 1,
            grid: &[1],
            space_stride: 1,
            first_row: None,
        };
        join(&mut self.file, &[&self.field], &window)?.reshaped(shape)
    }

    /// Rows of whole numbers from 0 up.
    pub fn read_depths(&mut self, rows: Range<usize>) -> Result<Array<u32>> {
        let depths = self.read(rows)?;
        let whole = depths.values().iter().all(|&depth| depth >= 0.0 && depth.fract() == 0.0);
        ensure!(whole, Input, "{}: depths must be whole numbers from 0 up", self.file.path.display());
        Ok(depths.map(|&depth| depth as u32))
    }
}
