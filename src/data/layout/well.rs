//! The Well's layout, in which attributes list the fields and say which axes each has.

use super::{Layout, shape_of};
use crate::data::axes::{Axes, Axis};
use crate::data::store::{Attribute, Attributes, DataFile};
use crate::error::{Result, ensure};

pub fn describe(file: &DataFile, layout: &mut Layout) -> Result<()> {
    let shown = file.path.display();
    layout.name = Some("The Well");
    layout.space = texts(&file.attributes("dimensions")?, "spatial_dims");
    layout.parameters.retain(|(name, _)| !name.starts_with("n_"));
    let dimensions = layout.space.len();
    ensure!((1..=3).contains(&dimensions), Input, "{shown} lists {dimensions} `spatial_dims`, and not one to three");

    for order in 0..3 {
        let group = format!("t{order}_fields");
        for name in texts(&file.attributes(&group)?, "field_names").iter().map(|name| format!("{group}/{name}")) {
            let shape = shape_of(file, &name);
            ensure!(shape.is_some(), Input, "{shown} lists the field `{name}`, and does not hold it");
            let (attributes, rank) = (file.attributes(&name)?, shape.map_or(0, <[usize]>::len));
            let in_time = varies(&attributes, "time_varying", 0);
            let mut axes = Vec::from_iter(varies(&attributes, "sample_varying", 0).then_some(Axis::Sample));
            axes.extend(in_time.then_some(Axis::Time));
            // An axis along which a field is constant has length one, or is left out.
            let constant = (rank == axes.len() + dimensions + order).then_some(Axis::Unit);
            let side = |index| varies(&attributes, "dim_varying", index).then_some(Axis::Space(index)).or(constant);
            axes.extend((0..dimensions).filter_map(side).chain(std::iter::repeat_n(Axis::Channel, order)));
            let fits = layout.know(file, &name, Axes(axes));
            ensure!(fits, Input, "{shown}: `{name}` has {rank} axes, which is not what its attributes say");
            if in_time { &mut layout.variables } else { &mut layout.statics }.push(name);
        }
    }
    for scalar in file.variables.iter().filter(|variable| variable.name.starts_with("scalars/")) {
        if varies(&file.attributes(&scalar.name)?, "time_varying", 0) {
            layout.ignored.push(scalar.name.clone());
        }
    }
    Ok(())
}

fn texts(attributes: &Attributes, name: &str) -> Vec<String> {
    attributes.get(name).map_or(&[][..], Attribute::texts).to_vec()
}

fn varies(attributes: &Attributes, name: &str, index: usize) -> bool {
    attributes.get(name).and_then(|flags| flags.numbers().get(index)).is_some_and(|&flag| flag != 0.0)
}
