//! What a data set says of its own field, for a model that is trained on it and for the labels of a result.

use std::collections::BTreeSet;

use super::axes::Axis;
use super::channels::Column;
use super::dimensions::{role_of, roles};
use super::field::{Field, Window, join};
use super::requirements::{Needs, Scale};
use super::result::{FRAME, GridAxis, Labels, Times};
use super::set::DataSet;
use super::units::{factor, rounded};
use crate::error::Result;
use crate::model::description::{Channel, Description, LETTERS, Role};
use crate::model::scales::{DX_OVER_DT, LENGTH, LENGTHS};

impl DataSet {
    /// The description of a model that is trained on this data, less the sizes, ranges, bounds and sums.
    pub fn description(&self) -> Result<Description> {
        let letters = self.letters()?;
        let columns = match self.is_steady() {
            true => [&self.other_columns[..], &self.columns].concat(),
            false => [&self.columns[..], &self.other_columns].concat(),
        };
        let axis_of = |letter: usize| match &letters {
            Some(letters) => letters.iter().position(|&known| known == letter),
            None => Some(letter).filter(|&axis| axis < self.grid.len()),
        };
        let mut channels = named(&columns);
        for (channel, column) in channels.iter_mut().zip(&columns) {
            channel.axis = channel.axis.or(column.letter.and_then(axis_of));
        }
        let name = |(&letter, axis): (&usize, usize)| {
            let falls = self.coordinates[axis].as_ref().is_some_and(|coordinate| coordinate.falls());
            format!("{}{}", if falls { "-" } else { "" }, LETTERS[letter])
        };
        let even =
            self.coordinates.iter().map(|found| found.as_ref().filter(|one| one.is_even && one.other_ends.is_none()));
        let even: Option<Vec<_>> = even.collect();
        let length_unit = even.as_ref().and_then(|all| {
            let first = all[0].unit.clone()?;
            all.iter()
                .all(|one| one.unit.as_ref().is_some_and(|unit| factor(unit, &first) == Some(1.0)))
                .then_some(first)
        });
        Ok(Description {
            channels,
            axes: letters.as_ref().map(|letters| letters.iter().zip(0..).map(name).collect()),
            cell_size: even.map(|all| all.iter().map(|one| one.spacing() * self.space_stride as f64).collect()),
            length_unit,
            time_unit: self.step.unit().filter(|_| self.dt().is_some()).map(str::to_owned),
            boundaries: self.layout.boundaries.clone(),
            ..Description::default()
        })
    }

    /// If cells are missing from the first frame, this fills them from now on, and adds a last channel that masks them.
    /// Each channel is filled with its mean over the other cells of that frame.
    pub fn mask_holes(&mut self) -> Result<()> {
        let window = self.window(0..1, 0..1, 0)?;
        let window = Window { grid: &self.grid, ..window };
        let cells: usize = self.grid.iter().product();
        let others = if self.targets.is_empty() { &self.fields } else { &self.targets }.clone();
        for (columns, fields) in [(&mut self.columns, &self.fields), (&mut self.other_columns, &others)] {
            for column in columns {
                let Some((field, component)) = column.place(fields) else { continue };
                let frame = join(&mut self.file, &[&Field { may_have_holes: true, ..fields[field].clone() }], &window)?;
                let known = frame.values()[component * cells..][..cells].iter().filter(|value| !value.is_nan());
                let count = known.clone().count();
                let mean = known.map(|&value| f64::from(value)).sum::<f64>() / count as f64;
                column.channel.fill = (1..cells).contains(&count).then_some(f64::from(mean as f32));
            }
        }
        if self.columns.iter().all(|column| column.channel.fill.is_none()) {
            self.other_columns.iter_mut().for_each(|column| column.channel.fill = None);
            return Ok(());
        }
        self.fields.iter_mut().chain(&mut self.targets).for_each(|field| field.may_have_holes = true);
        self.columns.push(Column::mask(Channel { role: Role::Mask, ..Channel::default() }));
        self.statics += usize::from(!self.is_steady());
        self.input_layout.statics = self.statics;
        Ok(())
    }

    /// The field whose axes speak for the others.
    fn leader(&self) -> &Field {
        self.fields.iter().rev().max_by_key(|field| field.axes.space().len()).expect("there is a field")
    }

    /// What the file calls each axis of the grid, where x is 0, if it names them all.
    fn letters(&self) -> Result<Option<Vec<usize>>> {
        let field = self.leader();
        let roles = roles(&self.file, &self.file.variables[field.variables[0]])?;
        let letter = |role: Option<Axis>| if let Some(Axis::Space(letter)) = role { Some(letter) } else { None };
        let letters: Option<Vec<_>> = match self.layout.space.as_slice() {
            [] => field.axes.space().into_iter().map(|position| letter(roles[position])).collect(),
            listed => listed.iter().map(|name| letter(role_of(name))).collect(),
        };
        Ok(letters.filter(|letters| BTreeSet::from_iter(letters).len() == self.grid.len()))
    }

    /// A warning, if the grid of a named array is read in another order than it is stored in.
    pub(crate) fn turned(&self) -> Option<String> {
        let is_named = |field: &&Field| !self.file.variables[field.variables[0]].dimensions.is_empty();
        let Field { name, .. } = self.fields.iter().filter(is_named).find(|field| !field.axes.space().is_sorted())?;
        let shown = self.path().display();
        let letters = self.letters().ok().flatten().unwrap_or_else(|| (0..self.grid.len()).collect());
        let order = Vec::from_iter(letters.into_iter().map(|letter| LETTERS[letter])).join(", ");
        Some(format!("`{name}` in {shown} is stored in another order than the output, whose grid has the axes {order}"))
    }

    /// The size of the cells along the first axis that has a coordinate.
    pub(super) fn cell_size_or_one(&self) -> f64 {
        let first = self.coordinates.iter().flatten().next();
        first.map_or(1.0, |coordinate| rounded(coordinate.spacing() * self.space_stride as f64))
    }

    /// A duration in the file's unit of time, unless the two units cannot be compared.
    pub(super) fn in_own_time_unit(&self, duration: f64, unit: Option<&str>) -> Option<f64> {
        unit.zip(self.step.unit()).map_or(Some(duration), |(from, to)| Some(duration * factor(from, to)?))
    }

    /// The number of the first step, which goes on from that of a result's frame.
    pub fn first_step(&mut self) -> Result<u32> {
        let counts = |&index: &usize| self.file.variables[index].count() == self.stored_frames.unwrap_or(1);
        let stored = self.file.find(FRAME).filter(counts).filter(|_| self.layout.is_own && self.inputs_each() == 1);
        let (_, frame) = self.origin(0);
        stored.map_or(Ok(0), |index| Ok(self.file.read_vector(index, frame..frame + 1)?[0] as u32))
    }

    /// The labels of what follows from every input, for the model or the solver that the file was opened for.
    pub fn labels(&mut self, needs: &Needs) -> Result<Labels> {
        let mut outputs = Vec::from_iter(needs.description.outputs().cloned());
        let own = named(&self.columns);
        if !needs.steady && outputs.len() == self.channels() {
            outputs = own[..self.channels()].to_vec();
        }
        let only_read = if needs.steady { &[][..] } else { &own[self.channels()..] };
        let first_static = self.history * self.channels();
        let statics =
            (first_static..).zip(only_read.iter().cloned()).filter(|(_, channel)| channel.role == Role::Static);
        let mut parameters = self.parameters_at(0..self.inputs())?;
        // The coordinates say what these do, and a changing parameter has no one value.
        let is_derived = |name: &str| LENGTHS.contains(&name) || [LENGTH, DX_OVER_DT].contains(&name);
        let is_own = |name: &str| needs.parameters.iter().any(|(own, _)| own == name);
        parameters.retain(|(name, _)| {
            (is_own(name) || !is_derived(name)) && self.schedules.iter().all(|(other, _)| other != name)
        });
        Ok(Labels {
            samples: self.inputs(),
            grid: self.grid_axes(needs)?,
            knows_letters: needs.letters().is_some(),
            times: needs.dt.map(|dt| self.times(dt, needs)).transpose()?,
            outputs,
            statics: statics.collect(),
            parameters,
        })
    }

    fn given(&self, name: &str) -> Option<f64> {
        self.parameters.iter().find(|(given, _)| given == name).map(|(_, values)| values[0].into())
    }

    /// The file's own coordinates, or else those that the model assumes.
    fn grid_axes(&self, needs: &Needs) -> Result<Vec<GridAxis>> {
        let field = self.leader();
        let dimensions = &self.file.variables[field.variables[0]].dimensions;
        let letters = self.letters()?.or(needs.letters()).unwrap_or(vec![0, 1, 2]);
        let axis = |axis: usize| {
            let letter = letters[axis];
            let cells = self.grid[axis];
            let stored = field.axes.position(Axis::Space(axis)).and_then(|position| dimensions.get(position));
            let name = stored.filter(|name| role_of(name) == Some(Axis::Space(letter)));
            let name = name.map_or(LETTERS[letter], String::as_str).to_owned();
            let given = self.given(LENGTHS[axis]).or(self.given(LENGTH)).filter(|_| needs.scale == Scale::Residual);
            let is_kept = |length: f64| given.is_none_or(|given| (length / given - 1.0).abs() < 1e-3);
            if let Some(coordinate) =
                self.coordinates[axis].as_ref().filter(|found| is_kept(found.length()) || is_kept(found.span()))
            {
                let values = coordinate.values.iter().copied().step_by(self.space_stride).collect();
                return GridAxis { name, letter, cells, values: Some(values), unit: coordinate.unit.clone() };
            }
            let trained = needs.description.cell_size.as_ref().map(|sizes| sizes[axis]);
            let size = match needs.scale {
                Scale::Residual => given.or(needs.length).map(|length| length / cells as f64),
                Scale::Domain => {
                    trained.zip(needs.grid.as_ref()).map(|(size, grid)| size * grid[axis] as f64 / cells as f64)
                }
                Scale::Gas => Some(self.cell_size_or_one()),
                Scale::Cells => trained,
            };
            let falls = needs.description.axes.as_ref().is_some_and(|axes| axes[axis].starts_with('-'));
            let size = size.map(|size| if falls { -size } else { size });
            GridAxis { name, unit: needs.description.length_unit.clone(), ..GridAxis::centred(letter, cells, size) }
        };
        Ok((0..self.grid.len()).map(axis).collect())
    }

    /// The file's own clock goes on, if all inputs start at one time. Otherwise times count from each one's start.
    fn times(&mut self, dt: f64, needs: &Needs) -> Result<Times> {
        let own_unit = needs.description.time_unit.as_deref();
        let step = match (needs.scale, self.given(DX_OVER_DT)) {
            (Scale::Gas, Some(speed)) => Some(rounded(self.cell_size_or_one() / speed)),
            (Scale::Gas, None) => Some(dt * self.cell_size_or_one()),
            _ => self.in_own_time_unit(dt, own_unit),
        };
        let unit = step.and(self.step.unit()).or(own_unit).map(str::to_owned);
        let mut times = Times { first_step: self.first_step()?, ..Times::new(step.unwrap_or(dt), unit) };
        let Some(index) = self.times.filter(|&index| step.is_some() && self.file.variables[index].is_vector()) else {
            return Ok(times);
        };
        let stored = self.file.read_vector(index, 0..self.stored_frames.unwrap_or(1))?;
        let inputs = if self.inputs_each() == 1 { 1 } else { self.inputs() };
        times.starts = (0..inputs).map(|input| stored[self.origin(input).1]).collect();
        times.clock = self.step.units.clone();
        times.calendar = self.file.text_attribute(&self.file.variables[index].name, "calendar")?;
        Ok(times.in_whole_numbers())
    }
}

/// The columns' channels. All have names or none has, and no two have the same.
fn named(columns: &[Column]) -> Vec<Channel> {
    let has_names = columns.iter().any(|column| column.channel.name.is_some());
    let name = |column: &Column| match column.channel.role {
        Role::Mask => column.channel.name.clone(),
        _ => column.channel.name.clone().or(Some(column.label.clone())),
    };
    let names = Vec::from_iter(columns.iter().map(name));
    let are_distinct = BTreeSet::from_iter(&names).len() == names.len();
    let channel = |(column, name): (&Column, Option<String>)| Channel {
        name: name.filter(|_| has_names && are_distinct),
        ..column.channel.clone()
    };
    columns.iter().zip(names).map(channel).collect()
}
