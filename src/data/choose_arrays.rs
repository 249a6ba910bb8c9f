//! Which of a file's arrays are meant, and with which axes.

use super::axes::{Axes, Axis};
use super::field::Field;
use super::guess_axes::{Clues, counted};
use super::layout::Layout;
use super::metadata::{Metadata, PREFERRED, is_coordinate};
use super::requirements::{Needs, Purpose};
use super::selection::Selection;
use super::store::{DataFile, Variable};
use crate::error::{Error, Result, ensure, fail};

const MAX_NAMES_SHOWN: usize = 20;

/// Its errors do not name the file.
pub struct Chooser<'a> {
    pub file: &'a DataFile,
    pub layout: &'a Layout,
    pub selection: &'a Selection,
    pub needs: Option<&'a Needs>,
    pub purpose: Purpose,
}

impl Chooser<'_> {
    /// The fields, and a steady problem's targets.
    pub fn fields(&self) -> Result<[Vec<Field>; 2]> {
        let Selection { variable, target, axes, .. } = self.selection;
        let variables = match (variable.as_slice(), self.layout.variables.as_slice()) {
            ([], []) => vec![self.only_field()?],
            ([], usual) => usual.to_vec(),
            (given, _) => given.to_vec(),
        };
        let usual = target.is_empty() && variables == self.layout.variables;
        let targets = if usual { &self.layout.targets } else { target };
        let arrays = variables.len() + targets.len();
        ensure!(
            axes.len() < 2 || axes.len() == arrays,
            Input,
            "--axes has {} words for {}; write one word, such as stxy, or one for each array",
            axes.len(),
            counted(arrays, "array")
        );

        let history = self.selection.history.unwrap_or(1);
        let channels = self.needs.map(|needs| needs.frame_channels(history)).transpose()?;
        let mut given = axes.iter().cycle();
        let mut group = |names: &[String], channels: Option<usize>| {
            // Several arrays share the model's channels in a way that is known only if each has one.
            let each = if names.len() == 1 { channels } else { channels.filter(|&all| all == names.len()).map(|_| 1) };
            names.iter().map(|name| self.field(name, given.next(), each, !targets.is_empty())).collect::<Result<_>>()
        };
        Ok([group(&variables, channels)?, group(targets, self.needs.map(|needs| needs.outputs))?])
    }

    fn only_field(&self) -> Result<String> {
        let all = || self.file.variables.iter().filter(|variable| !self.selection.target.contains(&variable.name));
        if let Some(name) = PREFERRED.into_iter().find(|&name| all().any(|variable| variable.name == name)) {
            return Ok(name.to_owned());
        }
        let is_parameter = |variable: &Variable| {
            let mut names = self.needs.iter().flat_map(|needs| &needs.parameters).map(|(name, _)| name);
            variable.count() == 1
                || variable.is_vector() && names.any(|name| name.eq_ignore_ascii_case(variable.leaf()))
        };
        let mut fields = Vec::from_iter(all().filter(|one| one.numeric && !is_coordinate(one) && !is_parameter(one)));
        // Beside an array of several axes, a vector is a field only if it has the model's grid.
        if fields.iter().any(|variable| !variable.is_vector()) {
            let grid = self.needs.and_then(|needs| needs.grid.as_deref());
            fields.retain(|variable| !variable.is_vector() || grid == Some(&[variable.count()]));
        }
        if fields.is_empty() {
            fields.extend(all());
        }
        match fields.as_slice() {
            [] => fail!(Input, "it holds no arrays"),
            [only] => Ok(only.name.clone()),
            several => fail!(
                Input,
                "it holds the arrays {}; choose with --variable, and a steady problem's solution with --target",
                listed(several.iter().copied())
            ),
        }
    }

    /// By its whole name, or by the last part if no other array ends so.
    fn find(&self, name: &str) -> Result<usize> {
        let (name, variables) = (name.trim_start_matches('/'), &self.file.variables);
        let ending = Vec::from_iter((0..variables.len()).filter(|&index| variables[index].leaf() == name));
        self.file.find(name).or(ending.first().copied().filter(|_| ending.len() == 1)).ok_or_else(|| {
            Error::Input(format!("no one array is called `{name}`; it holds {}", listed(variables.iter())))
        })
    }

    fn field(&self, name: &str, given: Option<&Axes>, channels: Option<usize>, paired: bool) -> Result<Field> {
        let known = |name: &str| self.layout.fields.iter().find(|field| field.name == name).cloned();
        let (mut field, is_known) = match known(name) {
            Some(field) => (field, true),
            None => {
                let unknown = Field::new(self.file, self.find(name)?, Axes(Vec::new()));
                known(&unknown.name).map_or((unknown, false), |field| (field, true))
            }
        };
        let Field { name, shape, variables, .. } = &field;
        ensure!(!shape.contains(&0), Input, "`{name}`: the shape {shape:?} holds no values");
        let axes = match given {
            None if is_known => field.axes.clone(),
            None => self.guess(&field, channels, paired).map_err(|error| error.within(format!("`{name}`")))?,
            Some(given) => given.clone(),
        };
        let Some(axes) =
            axes.fitted(shape).filter(|axes| variables.len() == 1 || axes.position(Axis::Sample).is_none())
        else {
            fail!(Input, "the axes {axes} do not fit `{name}`, which has the shape {shape:?}")
        };
        let in_time = axes.length(Axis::Time, shape).is_some_and(|frames| frames > 1);
        ensure!(!(paired && in_time), Input, "`{name}` has a time axis, and --target is for a steady problem");
        field.axes = axes;
        Ok(field)
    }

    fn guess(&self, field: &Field, channels: Option<usize>, paired: bool) -> Result<Axes> {
        let Selection { frames, time_stride, history, space_stride, .. } = *self.selection;
        let (metadata, stride) = (Metadata::new(self.file, self.layout, field.variables[0]), space_stride.unwrap_or(1));
        let (times, sides) = (metadata.times(self.file), metadata.sides(self.file));
        let timed = times.is_some_and(|times| times > 1 && field.shape.contains(&times)) && field.name != "input";
        let asked = frames.is_some() || time_stride.is_some() || history.is_some_and(|frames| frames > 1);
        let solved = field.name == PREFERRED[0];
        let stored_side =
            |&side: &usize| field.shape.iter().copied().find(|length| length.div_ceil(stride) == side).unwrap_or(side);
        let grid =
            self.needs.and_then(|needs| needs.grid.as_ref()).map(|grid| Vec::from_iter(grid.iter().map(stored_side)));
        let clues = Clues {
            channels,
            dimensions: self.needs.map(|needs| needs.kind.dimensions),
            grid: grid.as_deref(),
            sides,
            times,
            in_time: !paired && (self.purpose == Purpose::Truth || timed || asked || solved),
            foreign: self.file.format.is_matlab() || timed,
        };
        let hint = self.needs.filter(|_| history.is_none()).map_or(String::new(), Needs::history_hint);
        clues.axes(&field.shape).map_err(|error| Error::Input(format!("{error}{hint}")))
    }
}

fn listed<'a>(variables: impl ExactSizeIterator<Item = &'a Variable>) -> String {
    let more = variables.len().saturating_sub(MAX_NAMES_SHOWN);
    let names = Vec::from_iter(variables.take(MAX_NAMES_SHOWN).map(|variable| &variable.name));
    if more == 0 { format!("{names:?}") } else { format!("{names:?} and {more} more") }
}
