//! A file's samples, and each one's own copy of the coordinates and parameters.

use std::ops::Range;

use super::field::{Field, PIECE_VALUES};
use super::store::DataFile;
use crate::domain::pieces;
use crate::error::Result;

pub struct Samples {
    pub count: usize,
    pub chosen: Range<usize>,
    /// Each sample's group with its slash, where a sample has one.
    groups: Vec<String>,
}

impl Samples {
    pub fn new(file: &DataFile, field: &Field, count: usize, chosen: Range<usize>) -> Self {
        let grouped = field.variables.iter().filter(|_| field.variables.len() > 1);
        Self { count, chosen, groups: grouped.map(|&index| file.variables[index].group().to_owned()).collect() }
    }

    /// Gives each chosen sample's name for the first sample's group, or for something in that group.
    pub fn counterparts(&self, name: &str) -> Option<Vec<String>> {
        let with_slash = format!("{name}/");
        let rest = with_slash.strip_prefix(self.groups.first()?)?;
        let named = |group: &String| format!("{group}{rest}").trim_end_matches('/').to_owned();
        Some(self.groups[self.chosen.clone()].iter().map(named).collect())
    }

    /// Gives `take` some points of a coordinate: once if the samples share it, or else for each chosen sample.
    pub fn each_row(
        &self,
        file: &mut DataFile,
        index: usize,
        points: Range<usize>,
        mut take: impl FnMut(&[f64]),
    ) -> Result<()> {
        let stored = file.variables[index].clone();
        if stored.is_vector() {
            for name in self.counterparts(&stored.name).unwrap_or(vec![stored.name]) {
                // An array that several groups share by hard links is listed only in the first.
                let own = file.find(&name).filter(|&own| file.variables[own].shape == stored.shape);
                take(&file.read_vector(own.unwrap_or(index), points.clone())?);
            }
            return Ok(());
        }
        let rows = if stored.shape[0] == self.count { self.chosen.clone() } else { 0..1 };
        for rows in pieces(rows, (PIECE_VALUES / points.len()).max(1)) {
            let block = file.read_exactly(index, &[rows.clone(), points.clone()])?;
            for row in 0..rows.len() {
                let value = |point: usize| block.values[row * block.strides[0] + point * block.strides[1]];
                take(&Vec::from_iter((0..points.len()).map(value)));
            }
        }
        Ok(())
    }
}
