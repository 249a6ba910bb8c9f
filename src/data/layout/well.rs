//! The Well's layout, in which attributes list the fields and say which axes each has.

use super::{Layout, shape_of};
use crate::data::axes::{Axes, Axis};
use crate::data::store::{Attribute, Attributes, DataFile};
use crate::error::{Result, ensure};
use crate::model::description::Boundary;

pub fn describe(file: &mut DataFile, layout: &mut Layout) -> Result<()> {
    let shown = file.path.display().to_string();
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
            let attributes = file.attributes(&name)?;
            let rank = shape.map_or(0, <[usize]>::len);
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
    layout.boundaries = boundaries(file, &layout.space)?;
    Ok(())
}

/// The rule of each side, if the file gives every one. Each condition's `mask` marks the ends at which it holds.
fn boundaries(file: &mut DataFile, space: &[String]) -> Result<Option<Vec<[Boundary; 2]>>> {
    let mut sides = vec![[None, None]; space.len()];
    for name in file.groups("boundary_conditions")? {
        let group = format!("boundary_conditions/{name}");
        let kind = file.text_attribute(&group, "bc_type")?.unwrap_or_default().to_lowercase();
        let rules = [("periodic", Boundary::Periodic), ("wall", Boundary::Wall), ("open", Boundary::Open)];
        let Some((_, rule)) = rules.into_iter().find(|(word, _)| kind.starts_with(word)) else { continue };
        // A condition on several axes at once is that of an obstacle.
        let [dimension] = &texts(&file.attributes(&group)?, "associated_dims")[..] else { continue };
        let Some(axis) = space.iter().position(|known| known == dimension) else { continue };
        let is_line = |&index: &usize| file.variables[index].is_vector() && file.variables[index].count() > 0;
        let mask = file.find(&format!("{group}/mask")).filter(is_line).filter(|_| rule != Boundary::Periodic);
        for (end, side) in sides[axis].iter_mut().enumerate() {
            let holds = match mask {
                None => true,
                Some(index) => {
                    let point = end * (file.variables[index].count() - 1);
                    file.read_vector(index, point..point + 1)? != [0.0]
                }
            };
            if holds {
                *side = Some(rule.clone());
            }
        }
    }
    let whole = |[low, high]: [Option<Boundary>; 2]| {
        Some([low?, high?]).filter(|[low, high]| (*low == Boundary::Periodic) == (*high == Boundary::Periodic))
    };
    Ok(sides.into_iter().map(whole).collect())
}

fn texts(attributes: &Attributes, name: &str) -> Vec<String> {
    attributes.get(name).map_or(&[][..], Attribute::texts).to_vec()
}

fn varies(attributes: &Attributes, name: &str, index: usize) -> bool {
    attributes.get(name).and_then(|flags| flags.numbers().get(index)).is_some_and(|&flag| flag != 0.0)
}
