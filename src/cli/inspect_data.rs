//! `atca inspect FILE`: a data file's arrays, and how the other commands would read them.

use std::path::Path;

use serde_json::{Value, json};

use super::print::{self, Report};
use crate::Model;
use crate::data::{Coordinate, DataFile, DataSet, Needs, Purpose, Selection, Source};
use crate::error::Result;
use crate::model::manifest::Parameter;

/// A file with a group for each sample has thousands.
const MAX_ARRAYS_SHOWN: usize = 24;

pub fn describe(path: &Path, selection: &Selection, model: Option<&Model>) -> Result<Report> {
    let file = DataFile::open(path)?;
    let needs = model.map(Needs::of).transpose()?;
    let mut json = json!({ "format": file.format, "arrays": file.variables, "reading": null, "refusal": null });
    let arrays = file.variables.iter().take(MAX_ARRAYS_SHOWN);
    let arrays = arrays.map(|one| {
        let names = if one.dimensions.is_empty() { String::new() } else { format!(" ({})", one.dimensions.join(", ")) };
        vec![format!("  {}", one.name), one.dtype.clone(), format!("{:?}{names}", one.shape)]
    });
    let mut text =
        format!("{} file\n{}", json["format"].as_str().unwrap_or_default(), print::table(&Vec::from_iter(arrays), 3));
    if file.variables.len() > MAX_ARRAYS_SHOWN {
        text += &format!("\n  and {} more", file.variables.len() - MAX_ARRAYS_SHOWN);
    }

    // A file that `eval` cannot use may still be an input for `run`.
    let as_inputs = || DataSet::new(DataFile::open(path)?, selection, needs.as_ref(), Purpose::Inputs);
    let (data, heading) = match DataSet::new(file, selection, needs.as_ref(), Purpose::Truth) {
        Ok(data) => (Some(data), "It is read as".to_owned()),
        Err(refusal) => {
            json["refusal"] = refusal.to_string().into();
            let refusal = print::plain(&refusal.to_string());
            let data = as_inputs().ok();
            let hint = if model.is_none() { "\nA model may settle it; name one with --model." } else { "" };
            match data {
                Some(_) => (data, format!("`eval` cannot read it: {refusal}\n`run` reads it as")),
                None => (data, format!("It cannot be read like this: {refusal}{hint}")),
            }
        }
    };
    text += &format!("\n{heading}");
    if let Some(data) = data {
        let warnings = Vec::from_iter(data.warnings().iter().cloned().chain(out_of_range(&data, model)));
        warnings.iter().for_each(|warning| print::aside("warning", warning));
        text += &format!("\n{}", print::table(&lines(&data), 2));
        json["reading"] = reading(&data, &warnings);
    }
    Ok(Report::new(text, json))
}

/// Returns the least and the greatest of a parameter's values.
fn extremes(values: &[f32]) -> [f32; 2] {
    [f32::min, f32::max].map(|pick| values.iter().copied().fold(f32::NAN, pick))
}

/// The other commands hear of this from the engine, when it predicts.
fn out_of_range<'a>(data: &'a DataSet, model: Option<&'a Model>) -> impl Iterator<Item = String> {
    model.into_iter().flat_map(|model| &model.manifest.parameters).filter_map(|Parameter { name, min, max, .. }| {
        let (_, values) = data.parameters().iter().find(|(given, _)| given == name)?;
        let outside = values.iter().find(|value| !(*min as f32..=*max as f32).contains(value))?;
        Some(format!("{name} is {outside}, but the model was trained from {min} to {max}"))
    })
}

fn lines(data: &DataSet) -> Vec<Vec<String>> {
    let [variables, targets] = data.sources();
    let source = |label: &'static str| move |Source { name, axes }| (label, format!("{name}, with the axes {axes}"));
    let mut lines = Vec::from_iter(data.layout().map(|layout| ("layout", layout.to_owned())));
    lines.extend(variables.into_iter().map(source("variable")).chain(targets.into_iter().map(source("target"))));
    let frames = match (data.is_steady(), data.dt()) {
        (true, _) => "none; the problem is steady".into(),
        (false, Some(dt)) => format!("{}, {dt} apart", data.frames()),
        (false, None) => data.frames().to_string(),
    };
    let targets = data.target_channels().map_or(String::new(), |channels| format!(", and {channels} in the target"));
    lines.extend([
        ("samples", data.samples().to_string()),
        ("frames", frames),
        ("channels", format!("{}{targets}", data.channels())),
        ("names", data.channel_names().join(", ")),
        ("grid", format!("{:?}", data.grid())),
    ]);
    let coordinate = |Coordinate { name, first, last, .. }: &_| {
        ("coordinate", format!("{name}, from {} to {}", *first as f32, *last as f32))
    };
    lines.extend(data.coordinates().iter().flatten().map(coordinate));
    lines.extend(data.parameters().iter().map(|(name, values)| match extremes(values) {
        [min, max] if min == max => ("parameter", format!("{name} = {min}")),
        [min, max] => ("parameter", format!("{name}, from {min} to {max}")),
    }));
    lines.into_iter().map(|(label, value)| vec![format!("  {label}"), value]).collect()
}

fn reading(data: &DataSet, warnings: &[String]) -> Value {
    let [variables, targets] = data.sources();
    let parameters = data.parameters().iter().map(|(name, values)| {
        let [min, max] = extremes(values);
        json!({ "name": name, "min": min, "max": max })
    });
    json!({
        "layout": data.layout(), "variables": variables, "targets": targets, "steady": data.is_steady(),
        "samples": data.samples(), "frames": data.frames(), "channels": data.channels(),
        "channel_names": data.channel_names(), "target_channels": data.target_channels(),
        "grid": data.grid(), "dt": data.dt(),
        "coordinates": data.coordinates(), "parameters": Vec::from_iter(parameters), "warnings": warnings,
    })
}
