//! An array that goes with a job's inputs, such as given depths or predictions. It has a row for each input.

use std::ops::Range;
use std::path::Path;

use super::axes::{Axes, Axis};
use super::field::{Field, Window, join};
use super::store::DataFile;
use crate::domain::{Array, check_shape};
use crate::error::{Result, ensure, fail};

pub struct Rows {
    file: DataFile,
    field: Field,
    /// Of one row.
    row: Vec<usize>,
    pub count: usize,
}

impl Rows {
    /// The array called `preferred`, or else the only one. Without a `count` it may have any number of rows.
    pub fn open(path: &Path, preferred: &str, count: Option<usize>, row: &[usize]) -> Result<Self> {
        let (file, shown) = (DataFile::open(path)?, path.display());
        let Some(variable) = file.find(preferred).or((file.variables.len() == 1).then_some(0)) else {
            let names = Vec::from_iter(file.variables.iter().map(|variable| &variable.name));
            fail!(Input, "{shown} holds the arrays {names:?}; save the one to use alone, or name it `{preferred}`")
        };
        let stored = &file.variables[variable];
        ensure!(stored.count() > 0, Input, "{shown} holds no values");
        let count = count.unwrap_or((stored.count() / row.iter().product::<usize>()).max(1));
        check_shape(&shown.to_string(), &stored.shape, &[&[count], row].concat())?;
        // A row's axes are flattened as a tensor's components are.
        let first = stored.shape.iter().position(|&length| length > 1).filter(|_| count > 1);
        let axes = (0..stored.shape.len()).map(|axis| if Some(axis) == first { Axis::Sample } else { Axis::Channel });
        Ok(Self { field: Field::new(&file, variable, Axes(axes.collect())), file, row: row.to_vec(), count })
    }

    pub fn read(&mut self, rows: Range<usize>) -> Result<Array> {
        let shape = [&[rows.len()], &self.row[..]].concat();
        let window = Window { samples: rows, first_frame: 0, frames: 1, time_stride: 1, grid: &[1], space_stride: 1 };
        join(&mut self.file, std::slice::from_ref(&self.field), &window)?.reshaped(shape)
    }

    /// Rows of whole numbers from 0 up.
    pub fn read_depths(&mut self, rows: Range<usize>) -> Result<Array<u32>> {
        let depths = self.read(rows)?;
        let whole = depths.values().iter().all(|&depth| depth >= 0.0 && depth.fract() == 0.0);
        ensure!(whole, Input, "{}: depths must be whole numbers from 0 up", self.file.path.display());
        Ok(depths.map(|&depth| depth as u32))
    }
}
