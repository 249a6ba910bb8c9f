//! What a model or a solver needs of a file, and where the file falls short.

use super::guess_axes::counted;
use super::metadata::Coordinate;
use super::set::DataSet;
use crate::domain::FieldKind;
use crate::error::{Result, ensure, fail};
use crate::model::{LENGTH, Model};

/// Time steps and lengths that differ by less than this share are the same.
const SLACK: f64 = 1e-4;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Fields to start from.
    Inputs,
    /// Trajectories, or a steady problem's inputs and targets.
    Truth,
}

/// What a file is read for.
pub struct Needs {
    /// Of the model or the equation, for messages.
    pub name: String,
    /// Of an input.
    pub kind: FieldKind,
    /// The channels of a prediction.
    pub outputs: usize,
    /// The one that is expected, if any is.
    pub grid: Option<Vec<usize>>,
    /// The time that a prediction advances.
    pub dt: Option<f64>,
    /// The result is another quantity than the input.
    pub steady: bool,
    /// Of each side of the domain.
    pub length: Option<f64>,
    /// Whether the domain may have another length, which is then passed as a parameter.
    pub takes_length: bool,
    /// With the value that each has unless it is given.
    pub parameters: Vec<(String, Option<f64>)>,
}

impl Needs {
    /// Of a model on its own grid.
    pub fn of(model: &Model) -> Result<Self> {
        let manifest = &model.manifest;
        Ok(Self {
            name: model.name().to_owned(),
            kind: model.field_kind(),
            outputs: model.frame_shape(model.grid())?[0],
            grid: Some(model.grid().to_vec()),
            dt: model.dt(),
            steady: model.dt().is_none() && !manifest.synthetic,
            length: manifest.length(),
            takes_length: model.takes_length(),
            parameters: manifest.parameters.iter().map(|known| (known.name.clone(), Some(known.default))).collect(),
        })
    }

    /// The channels of one of the `history` frames that make up an input.
    pub fn frame_channels(&self, history: usize) -> Result<usize> {
        let (name, channels) = (&self.name, self.kind.channels);
        ensure!(
            history == 1 || self.outputs.checked_mul(history) == Some(channels),
            Input,
            "{name} takes {} and predicts {}, so it has no --history of {history}",
            counted(channels, "channel"),
            self.outputs
        );
        Ok(channels / history)
    }

    /// A remedy for too few channels, if the model may be one that takes past frames.
    pub fn history_hint(&self) -> String {
        match self.kind.channels / self.outputs {
            frames @ 2.. if !self.steady && self.kind.channels.is_multiple_of(self.outputs) => {
                format!("; if {} takes past frames as channels, add --history {frames}", self.name)
            }
            _ => String::new(),
        }
    }

    /// Refuses data that the model cannot take or be scored on. Returns warnings for the lesser mismatches.
    pub fn check(&self, data: &DataSet, purpose: Purpose) -> Result<Vec<String>> {
        let (name, shown, dimensions) = (&self.name, data.path().display(), self.kind.dimensions);
        let (grid, channels) = (data.grid(), self.frame_channels(data.history())?);
        ensure!(grid.len() == dimensions, Input, "{shown} has the grid {grid:?}, but {name} is {dimensions}D");
        ensure!(
            data.channels() == channels,
            Input,
            "{shown} gives {}, but {name} takes {channels}; choose the arrays with --variable{}",
            counted(data.channels(), "channel"),
            self.history_hint()
        );
        let mut warnings = Vec::from_iter(self.domain(data));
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
        ensure!(!data.uneven, Input, "the frames of {shown} are unevenly spaced; choose even ones with --frames");
        ensure!(
            !data.is_steady() || data.paired_by_user,
            Input,
            "{shown} holds a steady problem, but {name} steps in time; if its targets are {dt} after its inputs, \
             name them with --variable and --target"
        );
        Ok(Some(format!("{shown} holds no `dt`, so its frames were taken to be {dt} apart")))
    }

    fn spacing(&self, data: &DataSet) -> Option<String> {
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
    pub(super) fn length_from(&self, coordinates: &[Option<Coordinate>]) -> Option<f64> {
        let own = self.length.filter(|_| self.takes_length)?;
        let first = coordinates.first()?.as_ref().filter(|axis| !has_length(axis, own))?;
        let agrees = |axis: &Option<Coordinate>| axis.as_ref().is_some_and(|axis| has_length(axis, first.length()));
        coordinates.iter().all(agrees).then(|| first.length())
    }

    fn domain(&self, data: &DataSet) -> Option<String> {
        let is_given = self.takes_length && data.parameters().iter().any(|(name, _)| name == LENGTH);
        let length = self.length.filter(|_| !is_given)?;
        let other = data.coordinates().iter().flatten().find(|axis| !has_length(axis, length))?;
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
