//! PDEBench's five layouts. Nothing in a file names its layout, so each is known by its arrays.

use std::f64::consts::PI;

use super::{Layout, shape_of};
use crate::data::axes::Axes;
use crate::data::axes::Axis::{Channel, Sample, Time};
use crate::data::field::Field;
use crate::data::store::{DataFile, Format};
use crate::error::{Result, ensure};

/// Whether the file has one of the layouts.
pub fn describe(file: &DataFile, layout: &mut Layout) -> Result<bool> {
    if !matches!(file.format, Format::Hdf5 | Format::NetCdf4) {
        return Ok(false);
    }
    let rank = |name: &str| shape_of(file, name).map(<[usize]>::len);
    let holds = |name: &str| file.find(name).is_some();
    let gas = Vec::from_iter(["density", "pressure", "Vx", "Vy", "Vz"].into_iter().take_while(|&name| holds(name)));
    if rank("tensor") == Some(4) && rank("nu") == Some(3) {
        layout.know(file, "nu", Axes::around(&[Sample], 2, &[]));
        layout.know(file, "tensor", Axes::around(&[Sample, Channel], 2, &[]));
        layout.settle("PDEBench Darcy", &["nu"], &["tensor"]);
    } else if holds("x-coordinate") && layout.know(file, "tensor", Axes::around(&[Sample, Time], 1, &[])) {
        layout.settle("PDEBench 1D", &["tensor"], &[]);
        burgers_viscosity(layout);
    } else if gas.len() > 2 && gas.iter().all(|name| rank(name) == Some(gas.len())) {
        for name in &gas {
            layout.know(file, name, Axes::around(&[Sample, Time], gas.len() - 2, &[]));
        }
        layout.settle("PDEBench compressible flow", &gas, &[]);
    } else if holds("particles") && layout.know(file, "velocity", Axes::around(&[Sample, Time], 2, &[Channel])) {
        layout.know(file, "particles", Axes::around(&[Sample, Time], 2, &[Channel]));
        layout.know(file, "force", Axes::around(&[Sample], 2, &[Channel]));
        layout.settle("PDEBench incompressible flow", &["velocity"], &[]);
    } else if let Some(field) = groups(file)? {
        layout.fields.push(field);
        layout.settle("PDEBench groups", &["data"], &[]);
    }
    Ok(layout.name.is_some())
}

/// Burgers' files store π times the coefficient of u_xx. Reaction–diffusion's, which have `rho`, store it as it is.
fn burgers_viscosity(layout: &mut Layout) {
    if layout.parameters.iter().all(|(name, _)| name != "rho") {
        for (name, values) in layout.parameters.iter_mut().filter(|(name, _)| name == "Nu") {
            *name = "nu".into();
            values.iter_mut().for_each(|value| *value = (f64::from(*value) / PI) as f32);
        }
    }
}

/// Shallow water's layout: a numbered group for each sample.
fn groups(file: &DataFile) -> Result<Option<Field>> {
    let number = |index: usize| file.variables[index].name.strip_suffix("/data")?.parse::<u64>().ok();
    let mut variables = Vec::from_iter((0..file.variables.len()).filter(|&index| number(index).is_some()));
    variables.sort_by_key(|&index| number(index));
    let Some(first) = variables.first().map(|&index| &file.variables[index]) else { return Ok(None) };
    let has_grid = file.find(&first.name.replace("/data", "/grid/x")).is_some();
    if !has_grid || !(3..=5).contains(&first.shape.len()) {
        return Ok(None);
    }
    for other in variables.iter().map(|&index| &file.variables[index]) {
        ensure!(
            other.shape == first.shape,
            Input,
            "{}: `{}` has the shape {:?}, unlike the {:?} of `{}`",
            file.path.display(),
            other.name,
            other.shape,
            first.shape,
            first.name
        );
    }
    let axes = Axes::around(&[Time], first.shape.len() - 2, &[Channel]);
    Ok(Some(Field { name: "data".into(), variables: variables.clone(), ..Field::new(file, variables[0], axes) }))
}
