//! What a model or a solver needs of a file, and where the file falls short.

use super::field::Field;
use super::guess_axes::counted;
use super::metadata::Coordinate;
use super::selection::Selection;
use super::set::DataSet;
use crate::domain::{FieldKind, InputLayout};
use crate::error::{Result, ensure, fail};
use crate::model::manifest::Parameter;
use crate::model::{LENGTH, Model};

/// Time steps and lengths that differ by less than this share are the same.
pub const SLACK: f64 = 1e-4;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Fields to start from.
    Inputs,
    /// Trajectories, or a steady problem's inputs and targets.
    Truth,
}

/// What a file is read for.
pub struct Needs {
    /// The name of the model or the equation, for messages.
    pub name: String,
    /// The kind of field that an input is.
    pub kind: FieldKind,
    /// The input's layout, as the model declares it. A model that declares none may be given one by flags.
    pub layout: InputLayout,
    /// The channels of a prediction.
    pub outputs: usize,
    /// The one that is expected, if any is.
    pub grid: Option<Vec<usize>>,
    /// The time that a prediction advances.
    pub dt: Option<f64>,
    /// The result is another quantity than the input.
    pub steady: bool,
    /// The length of each side of the domain.
    pub length: Option<f64>,
    /// The domain has no fixed length, but an equation whose cells have size 1.
    pub unit_cells: bool,
    /// Whether the domain may have another length, which is then passed as a parameter.
    pub takes_length: bool,
    /// Each has the value that is assumed unless it is given, if that is worth a warning.
    pub parameters: Vec<(String, Option<f64>)>,
}

impl Needs {
    /// Returns what a model needs on its own grid.
    pub fn of(model: &Model) -> Result<Self> {
        let manifest = &model.manifest;
        // A parameter that never varied in training changes a prediction only through a residual.
        let assumed = |known: &Parameter| (known.min < known.max || manifest.has_residual()).then_some(known.default);
        Ok(Self {
            name: model.name().to_owned(),
            kind: model.field_kind(),
            layout: model.input_layout(),
            outputs: model.frame_shape(model.grid())?[0],
            grid: Some(model.grid().to_vec()),
            dt: model.dt(),
            steady: model.dt().is_none() && !manifest.synthetic,
            length: manifest.length(),
            unit_cells: manifest.equation.is_some_and(|equation| equation.length().is_none()),
            takes_length: model.takes_length(),
            parameters: manifest.parameters.iter().map(|known| (known.name.clone(), assumed(known))).collect(),
        })
    }

    /// Of a model and its rivals together: the longest history, the most static channels, and every parameter.
    pub(crate) fn of_all(model: &Model, rivals: &[Model]) -> Result<Self> {
        let mut needs = Self::of(model)?;
        for rival in rivals {
            let Self { name, layout, mut parameters, .. } = Self::of(rival)?;
            parameters.retain(|(name, _)| needs.parameters.iter().all(|(known, _)| known != name));
            needs.parameters.extend(parameters);
            if needs.layout.union(layout) != needs.layout {
                needs.name = name;
                needs.layout = needs.layout.union(layout);
                needs.kind.channels = needs.layout.history * needs.outputs + needs.layout.statics;
            }
        }
        Ok(needs)
    }

    /// The user's flags, with the frames and static channels that the model declares.
    pub(super) fn completing(&self, selection: &Selection) -> Result<Selection> {
        let InputLayout { history, statics } = self.layout;
        if self.layout == InputLayout::ONE_FRAME {
            return Ok(selection.clone());
        }
        ensure!(
            selection.history.is_none_or(|given| given == history)
                && selection.statics.is_none_or(|given| given == statics),
            Input,
            "{} takes {} and {}; leave out --history and --static",
            self.name,
            counted(history, "frame"),
            counted(statics, "static channel")
        );
        Ok(Selection { history: Some(history), statics: Some(statics), ..selection.clone() })
    }

    /// Whether it matters which axis of the grid is x, as it does to an equation.
    pub(super) fn knows_x(&self) -> bool {
        self.length.is_some() || self.unit_cells
    }

    /// The channels that a file must give at one time: those of a frame, and the static ones.
    pub(super) fn stored_channels(&self, layout: InputLayout) -> Result<usize> {
        let InputLayout { history, statics } = layout;
        if layout == InputLayout::ONE_FRAME {
            return Ok(self.kind.channels);
        }
        let with_statics = if statics > 0 { format!(" with --static {statics}") } else { String::new() };
        ensure!(
            layout.channels(self.outputs) == Some(self.kind.channels),
            Input,
            "{} takes {} and predicts {}, so it has no --history of {history}{with_statics}",
            self.name,
            counted(self.kind.channels, "channel"),
            self.outputs
        );
        Ok(self.outputs + statics)
    }

    /// A remedy for too few channels, if the model may be one that takes past frames.
    pub fn history_hint(&self) -> String {
        match self.kind.channels / self.outputs {
            _ if self.layout != InputLayout::ONE_FRAME => String::new(),
            frames @ 2.. if !self.steady && self.kind.channels.is_multiple_of(self.outputs) => {
                format!("; if {} takes past frames as channels, add --history {frames}", self.name)
            }
            _ => String::new(),
        }
    }

    /// Refuses data that the model cannot take or be scored on. Returns warnings for the lesser mismatches.
    pub fn check(&self, data: &DataSet, purpose: Purpose) -> Result<Vec<String>> {
        let (name, shown, dimensions) = (&self.name, data.path().display(), self.kind.dimensions);
        let grid = data.grid();
        let statics = data.statics();
        let channels = self.stored_channels(InputLayout { history: data.history(), statics })?;
        let of_which = if statics > 0 { format!(", the last {statics} of them static") } else { String::new() };
        ensure!(grid.len() == dimensions, Input, "{shown} has the grid {grid:?}, but {name} is {dimensions}D");
        ensure!(
            data.stored_channels() == channels,
            Input,
            "{shown} gives {}, but {name} takes {channels}{of_which}; choose the arrays with --variable{}",
            counted(data.stored_channels(), "channel"),
            self.history_hint()
        );
        let mut warnings = Vec::from_iter(self.domain(data));
        warnings.extend(self.orientation(data, purpose));
        if purpose == Purpose::Truth {
            warnings.extend(self.truth(data)?);
        } else if let Some(mismatch) = self.spacing(data) {
            ensure!(data.history() == 1, Input, "{mismatch}");
            warnings.push(mismatch);
        }
        let unset = self.parameters.iter().filter(|(name, _)| data.parameters().iter().all(|(given, _)| given != name));
        warnings.extend(unset.filter_map(|(name, default)| {
            Some(format!("{name} was not given, so {} was used; set it with --param {name}=VALUE", (*default)?))
        }));
        Ok(warnings)
    }

    fn truth(&self, data: &DataSet) -> Result<Option<String>> {
        let (name, shown) = (&self.name, data.path().display());
        ensure!(
            !self.steady || data.is_steady(),
            Input,
            "{name} is steady, but {shown} was read as trajectories; name its input and its solution with --variable \
             and --target"
        );
        let found = data.target_channels().unwrap_or(data.channels());
        ensure!(
            found == self.outputs,
            Input,
            "the truth in {shown} has {}, but {name} predicts {}",
            counted(found, "channel"),
            self.outputs
        );
        if let Some(mismatch) = self.spacing(data) {
            fail!(Input, "{mismatch}");
        }
        let Some(dt) = self.dt.filter(|_| data.dt().is_none()) else { return Ok(None) };
        ensure!(
            !data.is_steady() || data.paired_by_user,
            Input,
            "{shown} holds a steady problem, but {name} steps in time; if its targets are {dt} after its inputs, \
             name them with --variable and --target"
        );
        Ok(Some(format!("{shown} holds no `dt`, so its frames were taken to be {dt} apart")))
    }

    fn spacing(&self, data: &DataSet) -> Option<String> {
        if self.dt.is_some() && data.uneven.is_some() {
            return data.uneven.clone();
        }
        let (found, dt) = data.dt().zip(self.dt).filter(|(found, dt)| (found / dt - 1.0).abs() >= SLACK)?;
        let stride = dt / found * data.time_stride as f64;
        let remedy = match (stride / stride.round() - 1.0).abs() < SLACK {
            true => format!("; use --time-stride {}", stride.round()),
            false => String::new(),
        };
        let (shown, name) = (data.path().display(), &self.name);
        Some(format!("the frames of {shown} are {found} apart, but {name} steps by {dt}{remedy}"))
    }

    /// The length that a file's coordinates give the domain, if they agree on one that is not the model's.
    pub(super) fn length_from(&self, coordinates: &[Option<Coordinate>]) -> Result<Option<f64>> {
        let Some(own) = self.length.filter(|_| self.takes_length) else { return Ok(None) };
        for Coordinate { name, first, last, other_ends, .. } in coordinates.iter().flatten() {
            if let Some([start, end]) = other_ends {
                fail!(
                    Input,
                    "`{name}` runs from {first} to {last} in one sample and from {start} to {end} in another, but a \
                     batch has one domain; choose some that agree with --samples, or give --param {LENGTH}=VALUE"
                );
            }
        }
        let first = coordinates.first().and_then(Option::as_ref).filter(|axis| !has_length(axis, own));
        let agreed =
            |&length: &f64| coordinates.iter().all(|axis| axis.as_ref().is_some_and(|one| has_length(one, length)));
        Ok(first.map(Coordinate::length).filter(agreed))
    }

    /// Warnings of a grid that an equation sees otherwise than the file's writer may expect.
    fn orientation(&self, data: &DataSet, purpose: Purpose) -> Vec<String> {
        let (name, shown) = (&self.name, data.path().display());
        let falling = data.coordinates().iter().flatten().filter(|axis| axis.last < axis.first && self.knows_x());
        let mut warnings = Vec::from_iter(falling.map(|axis| {
            format!("`{}` in {shown} falls, so {name} sees a mirror image of the field; sort it to rise", axis.name)
        }));
        let is_named = |field: &&Field| !data.file.variables[field.variables[0]].dimensions.is_empty();
        let turned = data.fields.iter().filter(is_named).find(|field| !field.axes.space().is_sorted());
        warnings.extend(turned.filter(|_| purpose == Purpose::Inputs).map(|Field { name, axes, .. }| {
            format!("`{name}` in {shown} has the axes {axes}; the output has its grid's axes in the order x, y, z")
        }));
        warnings
    }

    fn domain(&self, data: &DataSet) -> Option<String> {
        let is_given = self.takes_length && data.parameters().iter().any(|(name, _)| name == LENGTH);
        let (other, length) = data.coordinates().iter().zip(data.grid()).find_map(|(axis, &cells)| {
            let length = self.length.filter(|_| !is_given).or(self.unit_cells.then_some(cells as f64))?;
            Some((axis.as_ref().filter(|axis| !has_length(axis, length))?, length))
        })?;
        Some(format!(
            "`{}` in {} runs from {} to {}, but the domain of {} has the length {length}",
            other.name,
            data.path().display(),
            other.first,
            other.last,
            self.name
        ))
    }
}

/// A grid may hold both ends of the domain or one, or the centres of cells, so either length will do.
fn has_length(axis: &Coordinate, length: f64) -> bool {
    [axis.span(), axis.length()].iter().any(|found| (found / length - 1.0).abs() <= 10.0 * SLACK)
}
