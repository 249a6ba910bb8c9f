//! The layouts of published data sets, which say what their arrays and axes mean.

mod own;
mod pdebench;
mod well;

use super::axes::{Axes, Axis};
use super::field::Field;
use super::store::{Attribute, Attributes, DataFile};
use crate::error::Result;
use crate::model::description::Boundary;

#[derive(Default)]
pub struct Layout {
    /// The layout's name, unless the file is only named arrays.
    pub name: Option<&'static str>,
    /// The arrays whose axes are known.
    pub fields: Vec<Field>,
    /// The fields that are read unless others are chosen.
    pub variables: Vec<String>,
    /// The fields that are the same in every frame. They follow the others if a model takes static channels.
    pub statics: Vec<String>,
    pub targets: Vec<String>,
    /// The names of the coordinates of space, where the file gives them.
    pub space: Vec<String>,
    /// The file's attributes that are numbers.
    pub parameters: Vec<(String, Vec<f32>)>,
    /// Arrays that look like parameters and are not.
    pub ignored: Vec<String>,
    /// The rules of the low and the high side of each axis.
    pub boundaries: Option<Vec<[Boundary; 2]>>,
    /// The file is one that atca wrote.
    pub is_own: bool,
}

impl Layout {
    pub fn of(file: &mut DataFile) -> Result<Self> {
        let attributes = file.attributes("")?;
        let mut layout = Self { parameters: numbers(&attributes).collect(), ..Self::default() };
        if attributes.contains_key("n_spatial_dims") && attributes.contains_key("n_trajectories") {
            well::describe(file, &mut layout)?;
        } else if !pdebench::describe(file, &mut layout)? {
            own::describe(file, &mut layout)?;
        }
        if layout.name.is_none() && file.format.is_matlab() {
            layout.describe_fno(file);
        }
        Ok(layout)
    }

    /// Knows an array's axes, if the file has it with that many.
    fn know(&mut self, file: &DataFile, name: &str, axes: Axes) -> bool {
        let found = file.find(name).filter(|&index| file.variables[index].shape.len() == axes.0.len());
        self.fields.extend(found.map(|index| Field::new(file, index, axes)));
        found.is_some()
    }

    fn settle(&mut self, name: &'static str, variables: &[&str], targets: &[&str]) {
        let owned = |names: &[&str]| names.iter().map(ToString::to_string).collect();
        (self.name, self.variables, self.targets) = (Some(name), owned(variables), owned(targets));
    }

    /// The FNO paper's sets pair an input with a solution, which has time last if it has a time.
    fn describe_fno(&mut self, file: &DataFile) {
        for (input, output) in [("a", "u"), ("coeff", "sol")] {
            let Some((given, solved)) = shape_of(file, input).zip(shape_of(file, output)) else { continue };
            if !(2..=4).contains(&given.len()) || given[1..].contains(&1) || !solved.starts_with(given) {
                continue;
            }
            let axes = |after: &[Axis]| Axes::around(&[Axis::Sample], given.len() - 1, after);
            self.know(file, input, axes(&[]));
            if self.know(file, output, axes(&[])) {
                return self.settle("FNO pairs", &[input], &[output]);
            } else if self.know(file, output, axes(&[Axis::Time])) {
                return self.settle("FNO trajectories", &[output], &[]);
            }
        }
    }
}

fn shape_of<'a>(file: &'a DataFile, name: &str) -> Option<&'a [usize]> {
    file.find(name).map(|index| file.variables[index].shape.as_slice())
}

pub fn numbers(attributes: &Attributes) -> impl Iterator<Item = (String, Vec<f32>)> {
    attributes.iter().filter_map(|(name, attribute)| match attribute {
        Attribute::Numbers(values) => Some((name.clone(), values.iter().map(|&value| value as f32).collect())),
        Attribute::Texts(_) => None,
    })
}
