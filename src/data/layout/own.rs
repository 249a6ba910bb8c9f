//! What `atca solve` and `atca run` write.

use super::{Layout, shape_of};
use crate::data::axes::Axes;
use crate::data::axes::Axis::{Channel, Sample, Time};
use crate::data::store::DataFile;
use crate::data::{INPUT_AND_TARGET, SOLUTION, result};
use crate::error::Result;

pub fn describe(file: &DataFile, layout: &mut Layout) -> Result<()> {
    if let Some(fields) = listed(file, result::FIELDS)? {
        layout.name = Some("atca");
        layout.variables = fields;
        layout.statics = listed(file, result::STATIC_FIELDS)?.unwrap_or_default();
        layout.targets = listed(file, result::TARGETS)?.unwrap_or_default();
    } else if !describe_stacked(file, layout) {
        let [input, target] = INPUT_AND_TARGET;
        if file.find(input).is_some() && file.find(target).is_some() {
            layout.settle("input and target", &[input], &[target]);
        }
        return Ok(());
    }
    layout.is_own = true;
    layout.ignored =
        [result::FRAME, result::START_TIME, "steps", "difficulty", "out_of_reach"].map(String::from).into();
    Ok(())
}

/// The arrays that an attribute of a NetCDF result names. A user may have dropped or renamed some since.
fn listed(file: &DataFile, attribute: &str) -> Result<Option<Vec<String>>> {
    let names = file.text_attribute("", attribute)?.map(|text| Vec::from_iter(text.split(',').map(str::to_owned)));
    Ok(names.filter(|names| names.iter().all(|name| file.find(name).is_some())))
}

/// Whether the file has all channels in one array. An array of that name with fewer axes is anyone's.
fn describe_stacked(file: &DataFile, layout: &mut Layout) -> bool {
    let written = [(SOLUTION, "dt", "atca solve"), (result::PREDICTION, "steps", "atca run")];
    for (name, companion, writer) in written {
        let Some(shape) = shape_of(file, name).filter(|shape| (4..=6).contains(&shape.len())) else { continue };
        // A steady problem has no `dt`.
        if file.find(companion).is_some() || name == SOLUTION && shape.len() > 4 && shape[1..3] == [2, 1] {
            layout.know(file, name, Axes::around(&[Sample, Time, Channel], shape.len() - 3, &[]));
            layout.settle(writer, &[name], &[]);
            if layout.know(file, result::STATIC, Axes::around(&[Sample, Channel], shape.len() - 3, &[])) {
                layout.statics.push(result::STATIC.into());
            }
            return true;
        }
    }
    false
}
