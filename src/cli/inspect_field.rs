//! The lines of `atca inspect MODEL` that say what it knows of its field.

use serde_json::json;

use crate::Model;
use crate::model::description::{Channel, ConservedSum};

pub fn lines(model: &Model) -> Vec<(&'static str, String)> {
    let field = &model.description;
    let is_described = |channel: &&Channel| channel.name.is_some() || channel.range.is_some();
    let mut lines = Vec::from_iter(field.channels.iter().filter(is_described).map(|one| ("channel", channel(one))));
    lines.extend(field.axes.as_ref().map(|axes| ("axes", axes.join(", "))));
    if let Some(sizes) = &field.cell_size {
        let sizes = Vec::from_iter(sizes.iter().map(|&size| (size as f32).to_string())).join(" by ");
        lines.push(("cell size", field.length_unit.as_ref().map_or(sizes.clone(), |unit| format!("{sizes} {unit}"))));
    }
    lines.extend(model.dt().zip(field.time_unit.as_ref()).map(|(dt, unit)| ("time step", format!("{dt} {unit}"))));
    let rules = field.boundaries.iter().flatten().map(|sides| json!(sides).to_string().replace('"', ""));
    lines.extend(rules.enumerate().map(|(axis, sides)| ("sides", format!("{sides} on axis {axis}"))));
    lines.extend(field.fixed.iter().map(|(name, value)| ("fixed", format!("{name} = {value}"))));
    let sum = |ConservedSum { name, weights }: &_| ("conserved", format!("{name}, with the weights {weights:?}"));
    lines.extend(field.sums.iter().map(sum));
    lines
}

fn channel(channel: &Channel) -> String {
    let [least, greatest] = channel.bounds.unwrap_or_default();
    let facts = [
        channel.name.clone(),
        json!(channel.role).as_str().map(str::to_owned),
        channel.unit.as_ref().map(|unit| format!("in {unit}")),
        channel.axis.map(|axis| format!("along axis {axis}")),
        channel.range.map(|[least, greatest]| format!("trained from {} to {}", least as f32, greatest as f32)),
        least.map(|least| format!("at least {least}")),
        greatest.map(|greatest| format!("at most {greatest}")),
    ];
    Vec::from_iter(facts.into_iter().flatten()).join(", ")
}
