//! What a model knows of its field: the names, units and roles of the channels, the cells, the sides and the sums.
//!
//! Data is held against this description, and results copy it out. Nearly every part is optional, and what a model does
//! not say is not checked. A file without one gets what its equation and its other keys imply.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::manifest::Manifest;
use crate::error::{Result, ensure};

pub const LETTERS: [&str; 3] = ["x", "y", "z"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Description {
    /// The predicted channels come first, then those that are only read, and then the diagnostics. An input holds the
    /// predicted ones for each frame of its history, and then those that are only read. A steady model has no frames.
    pub channels: Vec<Channel>,
    /// What the training data called each axis: `x`, `y` or `z`, after a minus sign if its coordinate fell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub axes: Option<Vec<String>>,
    /// The size of a cell in training, along each axis.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cell_size: Option<Vec<f64>>,
    /// The unit of `cell_size`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length_unit: Option<String>,
    /// The unit of the manifest's `dt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_unit: Option<String>,
    /// The default rules of the low and the high side of each axis. Without them, each layer keeps its own padding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundaries: Option<Vec<[Boundary; 2]>>,
    /// The numbers that had one value in all the training data, and that the model does not read.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fixed: BTreeMap<String, f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sums: Vec<ConservedSum>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Channel {
    /// A channel without a name is matched by its position.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub role: Role,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// The axis of the grid that it points along, if it is a component of a vector.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub axis: Option<usize>,
    /// Its root mean square in training.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<f64>,
    /// Its least and its greatest value in training.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range: Option<[f64; 2]>,
    /// The least and the greatest value that a prediction may have. Either may be missing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bounds: Option<[Option<f64>; 2]>,
    /// The value that the networks see in the cells that the mask leaves out, if this channel is missing there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fill: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// It is written, and a rollout feeds it back.
    #[default]
    Predicted,
    /// It is read, and is the same in every frame. All of a steady model's inputs are static.
    Static,
    /// It is read, and is given anew for each frame.
    Forcing,
    /// A static channel that is 1 in the cells that hold values, and 0 in those that are missing from every frame.
    Mask,
    /// It is written, and is not fed back.
    Diagnostic,
}

/// What the ghost cells beyond one side of the domain hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Boundary {
    /// The cells across the domain.
    Periodic,
    /// The mirror image, with the sign of a vector's normal component turned.
    Wall,
    /// The nearest cell.
    Open,
    /// These values, one for each predicted channel.
    Values(Vec<f64>),
}

/// A weighted sum over all cells that the equation does not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConservedSum {
    pub name: String,
    /// One for each predicted channel.
    pub weights: Vec<f64>,
}

impl Role {
    /// Whether a prediction holds channels of this role.
    pub fn is_written(self) -> bool {
        matches!(self, Self::Predicted | Self::Diagnostic)
    }

    /// Where channels of this role stand in a description.
    fn rank(self) -> usize {
        match self {
            Self::Predicted => 0,
            Self::Static | Self::Forcing | Self::Mask => 1,
            Self::Diagnostic => 2,
        }
    }
}

impl Channel {
    /// Its bounds in f32, which are infinite where it has none. Rounding never takes one outside the stated bound.
    pub fn limits(&self) -> [f32; 2] {
        let [least, most] = self.bounds.unwrap_or_default();
        let above = |bound: f64| if f64::from(bound as f32) < bound { (bound as f32).next_up() } else { bound as f32 };
        [least.map_or(f32::NEG_INFINITY, above), most.map_or(f32::INFINITY, |most| -above(-most))]
    }

    pub fn named(name: &str, role: Role) -> Self {
        Self { name: Some(name.to_owned()), role, ..Self::default() }
    }
}

impl Description {
    /// The description of a valid manifest whose predictions have `outputs` channels.
    pub(super) fn of(manifest: &Manifest, outputs: usize) -> Self {
        let mut description = manifest.field.clone().unwrap_or_default();
        let implied = manifest.equation.map(|equation| equation.description(&manifest.grid)).unwrap_or_default();
        if description.channels.is_empty() {
            let fits = implied.fits(manifest, outputs);
            description.channels = if fits { implied.channels } else { unnamed_channels(manifest, outputs) };
        }
        description.cell_size = description.cell_size.or(implied.cell_size);
        let inputs = description.inputs(frames_in(manifest, outputs));
        for (channel, range) in inputs.into_iter().zip(&manifest.input_ranges) {
            description.channels[channel].range.get_or_insert(*range);
        }
        description
    }

    /// The letter of each axis, where x is 0.
    pub fn letters(&self) -> Option<Vec<usize>> {
        let letter = |name: &String| LETTERS.iter().position(|&known| known == name.trim_start_matches('-'));
        self.axes.as_ref()?.iter().map(letter).collect()
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Channel> + Clone {
        self.channels.iter().filter(move |channel| channel.role == role)
    }

    pub fn count(&self, role: Role) -> usize {
        self.with_role(role).count()
    }

    /// The channels of a prediction, in order.
    pub fn outputs(&self) -> impl Iterator<Item = &Channel> + Clone {
        self.channels.iter().filter(|channel| channel.role.is_written())
    }

    /// For each channel of an input that holds so many frames, its index in [`Self::channels`].
    pub fn inputs(&self, frames: usize) -> Vec<usize> {
        let predicted = (0..frames).flat_map(|_| 0..self.count(Role::Predicted));
        let only_read = (0..self.channels.len()).filter(|&index| !self.channels[index].role.is_written());
        predicted.chain(only_read).collect()
    }

    /// The frames in an input of so many channels.
    pub fn frames(&self, channels: usize) -> usize {
        (channels - self.inputs(0).len()) / self.count(Role::Predicted).max(1)
    }

    /// Whether its channels make up the model's input and its prediction.
    fn fits(&self, manifest: &Manifest, outputs: usize) -> bool {
        self.outputs().count() == outputs && self.inputs(frames_in(manifest, outputs)).len() == manifest.channels
    }

    /// Checks the description that a manifest states.
    pub(super) fn validate(&self, manifest: &Manifest, outputs: usize) -> Result<()> {
        let axes = manifest.grid.len();
        if !self.channels.is_empty() {
            self.check_roles(manifest, outputs)?;
        }
        let mut names = BTreeSet::new();
        for (index, channel) in self.channels.iter().enumerate() {
            channel.validate(axes).map_err(|cause| cause.within(format_args!("channel {index} of `field`")))?;
            let Some(name) = &channel.name else { continue };
            ensure!(names.insert(name), Model, "`field` has two channels called `{name}`");
        }
        let lettered = self.letters().is_some_and(|letters| BTreeSet::from_iter(letters).len() == axes);
        let lettered = self.axes.as_ref().is_none_or(|names| lettered && names.len() == axes);
        ensure!(lettered, Model, "`axes` needs a different one of x, y and z for each axis");
        let sized = |sizes: &Vec<f64>| sizes.len() == axes && sizes.iter().all(|&size| size > 0.0);
        ensure!(self.cell_size.iter().all(sized), Model, "`cell_size` needs a positive length for each axis");
        if let Some(boundaries) = &self.boundaries {
            check_boundaries(boundaries, &manifest.periodic, outputs - self.count(Role::Diagnostic))?;
        }
        for ConservedSum { name, weights } in &self.sums {
            let predicted = outputs - self.count(Role::Diagnostic);
            let weighs = weights.len() == predicted && weights.iter().any(|&weight| weight != 0.0);
            ensure!(weighs, Model, "the sum `{name}` needs {predicted} weight(s), which are not all zero");
            ensure!(manifest.dt.is_some(), Model, "the sum `{name}` needs a model that steps in time");
        }
        let read = manifest.parameters.iter().find(|parameter| self.fixed.contains_key(&parameter.name));
        ensure!(read.is_none(), Model, "a number is one of the `parameters` or is `fixed`, and not both");
        Ok(())
    }

    fn check_roles(&self, manifest: &Manifest, outputs: usize) -> Result<()> {
        ensure!(
            self.channels.is_sorted_by_key(|channel| channel.role.rank()),
            Model,
            "`field` must list the predicted channels, then those that are only read, and then the diagnostics"
        );
        ensure!(
            self.fits(manifest, outputs),
            Model,
            "the channels of `field` make an input of {} and a prediction of {}, but the model takes {} and predicts \
             {outputs}",
            self.inputs(frames_in(manifest, outputs)).len(),
            self.outputs().count(),
            manifest.channels
        );
        let only_read = self.channels.len() - outputs;
        ensure!(
            manifest.dt.is_none() || manifest.input_layout().statics == only_read,
            Model,
            "`static` must count the {only_read} channel(s) of `field` that are only read"
        );
        let in_time = self.count(Role::Forcing) + self.count(Role::Diagnostic) > 0;
        ensure!(!in_time || manifest.dt.is_some(), Model, "a forcing or a diagnostic needs `dt`");
        let filled = self.channels.iter().any(|channel| channel.fill.is_some());
        ensure!(self.count(Role::Mask) == usize::from(filled), Model, "one `mask` and a channel's `fill` go together");
        Ok(())
    }
}

impl Channel {
    fn validate(&self, axes: usize) -> Result<()> {
        ensure!(self.name.as_ref().is_none_or(|name| !name.is_empty()), Model, "its name is empty");
        ensure!(self.axis.is_none_or(|axis| axis < axes), Model, "its `axis` must be under {axes}");
        ensure!(self.size.is_none_or(|size| size >= 0.0), Model, "its `size` is negative");
        ensure!(self.range.is_none_or(|[least, greatest]| least <= greatest), Model, "its `range` falls");
        let falls = matches!(self.bounds, Some([Some(least), Some(greatest)]) if least > greatest);
        ensure!(!falls, Model, "its `bounds` fall");
        ensure!(self.bounds.is_none() || self.role.is_written(), Model, "it has `bounds`, but is only read");
        Ok(())
    }
}

fn check_boundaries(boundaries: &[[Boundary; 2]], periodic: &[bool], predicted: usize) -> Result<()> {
    ensure!(boundaries.len() == periodic.len(), Model, "`boundaries` needs two rules for each axis");
    for (sides, &wraps) in boundaries.iter().zip(periodic) {
        for side in sides {
            let agrees = (*side == Boundary::Periodic) == wraps;
            ensure!(agrees, Model, "both sides of an axis are `periodic` if the manifest says so, and else neither");
            let whole = !matches!(side, Boundary::Values(values) if values.len() != predicted);
            ensure!(whole, Model, "a side's `values` need one for each of the {predicted} predicted channel(s)");
        }
    }
    Ok(())
}

/// The frames in a model's input. One that steps in time may hold several without declaring a history.
fn frames_in(manifest: &Manifest, outputs: usize) -> usize {
    let declared = manifest.field.as_ref().filter(|field| !field.channels.is_empty());
    let predicted = declared.map_or(outputs, |field| field.count(Role::Predicted));
    let moving = manifest.channels.saturating_sub(manifest.input_layout().statics);
    match manifest.dt {
        Some(_) if predicted > 0 && moving.is_multiple_of(predicted) => moving / predicted,
        _ => 0,
    }
}

fn unnamed_channels(manifest: &Manifest, outputs: usize) -> Vec<Channel> {
    let statics = manifest.channels - frames_in(manifest, outputs) * outputs;
    let roles = std::iter::repeat_n(Role::Predicted, outputs).chain(std::iter::repeat_n(Role::Static, statics));
    roles.map(|role| Channel { role, ..Channel::default() }).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Model;

    fn with_field(name: &str, field: serde_json::Value) -> Result<Model> {
        let model = Model::open(name)?;
        let field = Some(serde_json::from_value(field).unwrap());
        Model::new(Manifest { field, ..(*model.manifest).clone() }, (*model.weights).clone())
    }

    #[test]
    fn an_equation_names_the_channels_and_the_file_gives_their_ranges() {
        let description = Model::open("euler").unwrap().description;
        let names = Vec::from_iter(description.channels.iter().map(|channel| channel.name.as_deref().unwrap()));
        assert_eq!(names, ["density", "momentum_x", "momentum_y", "energy"]);
        assert_eq!(description.channels[2].axis, Some(1));
        assert_eq!(description.channels[3].range, Some([0.1334, 26.72]));
        assert_eq!(description.cell_size, Some(vec![1.0, 1.0]));
    }

    #[test]
    fn a_steady_model_reads_only_its_static_channels() {
        let description = Model::open("potential-flow").unwrap().description;
        assert_eq!(description.inputs(0), [1, 2, 3, 4, 5, 6]);
        assert_eq!((description.channels[0].range, description.channels[4].range), (None, Some([-1.0, 1.0])));
    }

    #[test]
    fn validation_names_each_fault_of_a_description() {
        let faults = [
            (json!({"channels": [{}, {}]}), "a prediction of 2"),
            (json!({"channels": [{"role": "static"}, {}]}), "must list the predicted channels"),
            (json!({"channels": [{"axis": 1}]}), "`axis` must be under 1"),
            (json!({"channels": [{"bounds": [1.0, 0.0]}]}), "`bounds` fall"),
            (json!({"channels": [{"fill": 0.0}]}), "one `mask`"),
            (json!({"cell_size": [0.0]}), "positive length"),
            (json!({"boundaries": [["periodic", "wall"]]}), "both sides"),
            (json!({"sums": [{"name": "mass", "weights": [0.0]}]}), "not all zero"),
            (json!({"fixed": {"nu": 1.0}}), "not both"),
        ];
        for (field, cause) in faults {
            let message = with_field("burgers", field).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
