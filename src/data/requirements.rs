//! What a model or a solver needs of a file, and where the file falls short.

use std::sync::Arc;

use super::guess_axes::counted;
use super::selection::Selection;
use super::set::DataSet;
use crate::domain::{FieldKind, InputLayout};
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::model::description::{Channel, Description, Role};
use crate::model::equation::Equation;
use crate::model::manifest::Parameter;

/// Time steps and lengths that differ by less than this share are the same.
pub const SLACK: f64 = 1e-4;

/// What is wanted of a file.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Fields to start from.
    Inputs,
    /// The same, where a trajectory gives one input however the file holds it.
    Start,
    /// Every frame, none of which need have a truth.
    Frames,
    /// Trajectories, or a steady problem's inputs and targets.
    Truth,
}

/// What ties a model to the lengths that it was trained on.
#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// Its layers count in cells.
    Cells,
    /// Its layers count in waves across the domain, on any grid.
    Domain,
    /// It has a residual, which is told the domain's lengths.
    Residual,
    /// It solves the Euler equations, which the engine rescales.
    Gas,
}

/// What a file is read for.
pub struct Needs {
    /// The name of the model or the equation, for messages.
    pub name: String,
    /// The kind of field that an input is.
    pub kind: FieldKind,
    /// The input's layout, as the model declares it. A model that declares none may be given one by flags.
    pub layout: InputLayout,
    /// The channels of a prediction, less its diagnostics.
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
    /// Each has the value that is assumed unless it is given, if that is worth a warning.
    pub parameters: Vec<(String, Option<f64>)>,
    pub(crate) scale: Scale,
    /// Whether each axis wraps. It is empty if that is not known.
    pub(crate) periodic: Vec<bool>,
    pub(crate) equation: Option<Equation>,
    /// What is known of the field. It has no channels if nothing is.
    pub(crate) description: Arc<Description>,
    /// The value of an equation's parameter that a file need not give.
    pub(crate) usual_parameter: Option<f64>,
}

impl Needs {
    /// Asks for fields of this kind, and for nothing more.
    pub fn new(name: &str, kind: FieldKind, outputs: usize) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            layout: InputLayout::ONE_FRAME,
            outputs,
            grid: None,
            dt: None,
            steady: false,
            length: None,
            unit_cells: false,
            parameters: Vec::new(),
            scale: Scale::Cells,
            periodic: Vec::new(),
            equation: None,
            description: Arc::default(),
            usual_parameter: None,
        }
    }

    /// Returns what a model needs on its own grid.
    pub fn of(model: &Model) -> Result<Self> {
        let manifest = &model.manifest;
        // A parameter that never varied in training changes a prediction only through a residual.
        let assumed = |known: &Parameter| (known.min < known.max || manifest.has_residual()).then_some(known.default);
        let scale = if model.is_gas() {
            Scale::Gas
        } else if manifest.has_residual() && model.takes_length() {
            Scale::Residual
        } else if model.is_resolution_independent() {
            Scale::Domain
        } else {
            Scale::Cells
        };
        Ok(Self {
            layout: model.input_layout(),
            grid: Some(model.grid().to_vec()),
            dt: model.dt(),
            steady: model.dt().is_none() && !manifest.synthetic,
            length: manifest.length(),
            unit_cells: manifest.equation.is_some_and(|equation| equation.length().is_none()),
            parameters: manifest.parameters.iter().map(|known| (known.name.clone(), assumed(known))).collect(),
            scale,
            periodic: manifest.periodic.clone(),
            equation: manifest.equation,
            description: model.description.clone(),
            usual_parameter: manifest.parameters.first().map(|known| known.default),
            ..Self::new(model.name(), model.field_kind(), model.description.count(Role::Predicted))
        })
    }

    /// Of a model and its rivals together: the longest history, the most static channels, and every parameter.
    pub(crate) fn of_all(model: &Model, rivals: &[Model]) -> Result<Self> {
        let mut needs = Self::of(model)?;
        for rival in rivals {
            let Self { name, layout, mut parameters, description, .. } = Self::of(rival)?;
            parameters.retain(|(name, _)| needs.parameters.iter().all(|(known, _)| known != name));
            needs.parameters.extend(parameters);
            if needs.layout.union(layout) != needs.layout {
                needs.name = name;
                if layout.statics > needs.layout.statics {
                    needs.description = description;
                }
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

    /// The letter of each axis of the model's grid, where x is 0, if it knows them.
    pub(super) fn letters(&self) -> Option<Vec<usize>> {
        self.description.letters().or(self.knows_x().then(|| vec![0, 1, 2]))
    }

    /// The channels that the model takes from a file's fields, and those that it takes from a steady problem's targets.
    pub(super) fn channels(&self, purpose: Purpose) -> [Vec<Channel>; 2] {
        let all = self.description.channels.iter().cloned();
        if self.steady {
            let (targets, fields) = all.partition(|channel| channel.role.is_written());
            return [fields, targets];
        }
        let is_read = |channel: &Channel| purpose == Purpose::Truth || channel.role != Role::Diagnostic;
        [all.filter(is_read).collect(), self.description.outputs().cloned().collect()]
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

    /// Refuses data whose shape the model cannot take or be scored on. Returns warnings of what was assumed.
    pub(super) fn check(&self, data: &DataSet, purpose: Purpose) -> Result<Vec<String>> {
        let name = &self.name;
        let shown = data.path().display();
        let dimensions = self.kind.dimensions;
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
        let mut warnings = Vec::from_iter(if purpose == Purpose::Truth { self.truth(data)? } else { None });
        let given = data.parameters().iter().map(|(name, _)| name).chain(data.schedules.iter().map(|(name, _)| name));
        let unset = self.parameters.iter().filter(|(name, _)| given.clone().all(|given| given != name));
        warnings.extend(unset.filter_map(|(name, default)| {
            Some(format!("{name} was not given, so {} was used; set it with --param {name}=VALUE", (*default)?))
        }));
        Ok(warnings)
    }

    fn truth(&self, data: &DataSet) -> Result<Option<String>> {
        let name = &self.name;
        let shown = data.path().display();
        ensure!(
            !self.steady || data.is_steady(),
            Input,
            "{name} is steady, but {shown} was read as trajectories; name its input and its solution with --variable \
             and --target"
        );
        let found = data.truth_columns().len();
        let outputs = self.outputs + self.description.count(Role::Diagnostic);
        ensure!(
            found == outputs,
            Input,
            "the truth in {shown} has {}, but {name} predicts {}",
            counted(found, "channel"),
            outputs
        );
        let Some(dt) = self.dt.filter(|_| data.dt().is_none() && data.step.uneven.is_none()) else { return Ok(None) };
        ensure!(
            !data.is_steady() || data.paired_by_user,
            Input,
            "{shown} holds a steady problem, but {name} steps in time; if its targets are {dt} after its inputs, \
             name them with --variable and --target"
        );
        Ok(Some(format!("{shown} holds no `dt`, so its frames were taken to be {dt} apart")))
    }
}
