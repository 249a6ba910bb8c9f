//! What `atca solve` writes, in each format.

use std::io;

use crate::data::result::{FIELDS, GridAxis, Labels, TARGETS, Times};
use crate::data::{Archive, INPUT_AND_TARGET, Kind, SOLUTION};
use crate::domain::{Array, Region, cells, extent_of};
use crate::model::description::Channel;
use crate::pde::{Domain, Family};

pub struct Solved<'a> {
    pub family: &'a Family,
    /// They are kept apart where the solution is no frame like them.
    pub inputs: Option<&'a Array>,
    pub solution: &'a Array,
    /// The equation's parameter in each problem.
    pub values: &'a [f64],
}

impl Solved<'_> {
    /// An axis has the input's coordinate if that has the length that was solved for.
    pub fn labels(&self, domain: &Domain, mut given: Vec<GridAxis>, dt: Option<f64>) -> Labels {
        let equation = self.family.equation;
        let description = equation.description(&domain.grid);
        let axis = |(axis, &cells): (usize, &usize)| {
            let counted = if equation.length().is_some() { cells } else { domain.grid[0] };
            let size = description.cell_size.as_ref().map(|_| domain.length / counted as f64);
            let is_same =
                |values: &Vec<f64>| size.is_some_and(|size| ((values[1] - values[0]) / size - 1.0).abs() < 0.01);
            match given.get_mut(axis).filter(|own| own.values.as_ref().is_some_and(is_same)) {
                Some(own) => {
                    GridAxis { name: own.name.clone(), values: own.values.take(), unit: own.unit.take(), ..*own }
                }
                None => GridAxis::centred(axis, cells, size),
            }
        };
        Labels {
            samples: self.values.len(),
            grid: domain.grid.iter().enumerate().map(axis).collect(),
            knows_letters: true,
            times: dt.map(|dt| Times { holds_input: true, ..Times::new(dt, None) }),
            outputs: description.channels,
            statics: Vec::new(),
            parameters: Vec::new(),
        }
    }

    pub fn write(&self, archive: &mut Archive, labels: &Labels) -> io::Result<()> {
        let [input, target] = INPUT_AND_TARGET;
        let kind = archive.kind();
        let shape = self.solution.shape();
        let frames = if self.inputs.is_some() { 1 } else { shape[1] };
        let (outputs, given): (Vec<_>, Vec<_>) = labels.outputs.iter().cloned().partition(|one| one.role.is_written());
        let parameter = self.family.equation.signature().parameter;
        if kind == Kind::Npz {
            labels.times.iter().try_for_each(|times| archive.add("dt", &[], &[times.dt]))?;
        } else {
            labels.write(archive, frames)?;
        }
        archive.add_along(
            parameter,
            if labels.leading(kind).contains(&"sample") { &["sample"] } else { &[] },
            self.values,
        )?;

        if kind == Kind::NetCdf {
            let extent = extent_of(&Vec::from_iter(labels.grid.iter().map(|axis| axis.cells)));
            let cells = cells(extent);
            // A steady solution of two frames has its input as the first.
            let plane = |array: &Array, [sample, time, channel]: [usize; 3], region: Region| {
                let row = array.rows().nth(sample).expect("there is such a sample");
                Ok(region.take(&row[(time * outputs.len() + channel) * cells..][..cells], extent))
            };
            if labels.times.is_some() {
                return labels.write_channels(archive, (FIELDS, SOLUTION, &outputs), Some(frames), |at, region| {
                    plane(self.solution, at, region)
                });
            }
            labels.write_channels(archive, (FIELDS, input, &given), None, |at, region| {
                plane(self.inputs.unwrap_or(self.solution), at, region)
            })?;
            let last =
                |[sample, _, channel]: [usize; 3], region| plane(self.solution, [sample, frames - 1, channel], region);
            return labels.write_channels(archive, (TARGETS, target, &outputs), None, last);
        }
        let mut add = |name: &str, array: &Array, leading: &[&str], channels: (&str, &[Channel])| {
            archive.add(name, array.shape(), array.values())?;
            if kind == Kind::Npz { Ok(()) } else { labels.label_stacked(archive, name, leading, channels) }
        };
        match self.inputs {
            Some(inputs) => {
                add(input, inputs, &["sample"], ("input_channel", &given))?;
                add(target, self.solution, &["sample"], ("target_channel", &outputs))
            }
            None if given.is_empty() => add(SOLUTION, self.solution, &["sample", "time"], ("channel", &outputs)),
            None => add(SOLUTION, self.solution, &["sample", "time"], ("channel", &[Channel::default()])),
        }
    }
}
