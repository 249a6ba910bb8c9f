//! The named numbers that a file keeps around its fields, as arrays or as attributes.

use std::ops::Range;

use super::axes::Axis;
use super::field::Field;
use super::layout::{Layout, numbers};
use super::metadata::Metadata;
use super::requirements::{Needs, Purpose};
use super::samples::Samples;
use super::selection::Selection;
use super::store::{DataFile, Variable};
use crate::error::{Error, Result, ensure, fail};

/// One value for each chosen sample, by name.
pub type Parameters = Vec<(String, Vec<f32>)>;

/// The named numbers of a file, with those that the user gives in their place.
pub struct Numbers {
    pub parameters: Parameters,
    /// The parameters that change from frame to frame, and their arrays.
    pub schedules: Vec<(String, usize)>,
    /// The parameters that had one value in the model's training.
    pub fixed: Parameters,
}

impl Numbers {
    pub fn read(
        file: &mut DataFile,
        reader: &ParameterReader<'_>,
        selection: &Selection,
        needs: Option<&Needs>,
        purpose: Purpose,
    ) -> Result<Self> {
        let is_open = |name: &&str| selection.param.iter().all(|given| given.name != *name);
        let mut wanted =
            needs.map(|needs| Vec::from_iter(needs.parameters.iter().map(|(name, _)| name.as_str()).filter(is_open)));
        let mut schedules = Vec::new();
        if let Some(wanted) = wanted.as_mut().filter(|_| purpose != Purpose::Truth) {
            schedules.extend(wanted.iter().filter_map(|&name| Some((name.to_owned(), reader.along_time(file, name)?))));
            wanted.retain(|name| schedules.iter().all(|(scheduled, _)| scheduled != name));
        }
        let fixed = Vec::from_iter(needs.iter().flat_map(|needs| needs.description.fixed.keys()).map(String::as_str));
        wanted.iter_mut().for_each(|wanted| wanted.extend(fixed.iter().copied().filter(is_open)));

        let mut parameters = reader.read(file, wanted.as_deref())?;
        parameters.retain(|(name, _)| name != "dt");
        for assignment in &selection.param {
            parameters.retain(|(name, _)| *name != assignment.name);
            let values = for_each_sample(assignment.value as f32, &reader.samples.chosen)?;
            parameters.push((assignment.name.clone(), values));
        }
        let (fixed, parameters) = parameters.into_iter().partition(|(name, _)| fixed.contains(&name.as_str()));
        Ok(Self { parameters, schedules, fixed })
    }
}

pub struct ParameterReader<'a> {
    pub layout: &'a Layout,
    pub metadata: &'a Metadata,
    /// The fields and the targets.
    pub fields: &'a [&'a Field],
    pub samples: &'a Samples,
}

enum Stored {
    Array(usize),
    Attribute { owner: String, values: Vec<f32> },
}

impl ParameterReader<'_> {
    /// Every number and vector that has one value, or one for each sample. Of several with one name, the nearest to the
    /// field counts. One that is `wanted` takes that spelling, and must have such a length.
    pub fn read(&self, file: &mut DataFile, wanted: Option<&[&str]>) -> Result<Parameters> {
        let spelling = |name: &str| match wanted {
            None => Some(name.to_owned()),
            Some(wanted) => wanted.iter().find(|one| one.eq_ignore_ascii_case(name)).map(ToString::to_string),
        };
        let mut found = Parameters::new();
        for (name, stored) in self.candidates(file, wanted.is_some())? {
            let Some(spelt) = spelling(&name).filter(|name| found.iter().all(|(known, _)| known != name)) else {
                continue;
            };
            match self.values(file, &name, &stored) {
                Ok(values) => found.push((spelt, values)),
                Err(Error::Input(_)) if wanted.is_none() => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(found)
    }

    /// The array of this name, if it has one value for each frame.
    fn along_time(&self, file: &DataFile, name: &str) -> Option<usize> {
        let field = self.fields.iter().find(|field| field.length(Axis::Time).is_some_and(|frames| frames > 1))?;
        let time = file.variables[field.variables[0]].dimensions.get(field.axes.position(Axis::Time)?)?;
        let mut arrays = self.metadata.groups().flat_map(|group| Metadata::arrays_in(file, group));
        let nearest = arrays.find(|&index| file.variables[index].leaf().eq_ignore_ascii_case(name));
        nearest.filter(|&index| !time.is_empty() && file.variables[index].dimensions == [time.as_str()])
    }

    /// Nearest first. Most of a field's own attributes are no parameters, so they count only if some are `wanted`.
    fn candidates(&self, file: &DataFile, wanted: bool) -> Result<Vec<(String, Stored)>> {
        let of_owner = |owner: &str, all: Parameters| {
            let stored = |(name, values)| (name, Stored::Attribute { owner: owner.to_owned(), values });
            Vec::from_iter(all.into_iter().map(stored))
        };
        let mut candidates = Vec::new();
        for (level, group) in self.metadata.groups().enumerate() {
            let arrays = Metadata::arrays_in(file, group).filter(|&index| self.may_be_parameter(file, index));
            candidates.extend(arrays.map(|index| (file.variables[index].leaf().to_owned(), Stored::Array(index))));
            for field in self.fields.iter().filter(|_| wanted && level == 0) {
                let owner = &file.variables[field.variables[0]].name;
                candidates.extend(of_owner(owner, numbers(&file.attributes(owner)?).collect()));
            }
            candidates.extend(match group.trim_end_matches('/') {
                "" => of_owner("", self.layout.parameters.clone()),
                owner => of_owner(owner, numbers(&file.attributes(owner)?).collect()),
            });
        }
        Ok(candidates)
    }

    fn may_be_parameter(&self, file: &DataFile, index: usize) -> bool {
        let stored = &file.variables[index];
        let mut fields = self.layout.fields.iter().chain(self.fields.iter().copied());
        let describes =
            stored.is_coordinate() || self.metadata.has(index) || self.layout.ignored.contains(&stored.name);
        stored.is_vector() && !describes && !fields.any(|field| field.variables.contains(&index))
    }

    fn values(&self, file: &mut DataFile, name: &str, stored: &Stored) -> Result<Vec<f32>> {
        let (place, count) = match stored {
            Stored::Array(index) => (file.variables[*index].name.clone(), file.variables[*index].count()),
            Stored::Attribute { owner, values } => (owner.clone(), values.len()),
        };
        if let Some(places) = self.samples.counterparts(&place).filter(|_| count == 1) {
            return places.iter().map(|place| in_own_group(file, place, name, stored)).collect();
        }
        let Samples { count: samples, chosen, .. } = self.samples;
        let shown = file.path.display();
        ensure!(
            count == 1 || count == *samples,
            Input,
            "{shown} holds {count} values of `{name}`; it needs one, or one for each of its {samples} samples"
        );
        let part = if count == 1 { 0..1 } else { chosen.clone() };
        let values = match stored {
            Stored::Attribute { values, .. } => values[part].to_vec(),
            Stored::Array(index) => {
                if let Some(dimension) = self.other_dimension(file, &file.variables[*index]) {
                    fail!(Input, "{shown}: `{name}` varies along `{dimension}`; it needs one value for each sample");
                }
                narrowed(file.read_vector(*index, part)?)
            }
        };
        if count == 1 { for_each_sample(values[0], chosen) } else { Ok(values) }
    }

    /// A dimension of the field's frames or grid that the vector lies along.
    fn other_dimension(&self, file: &DataFile, vector: &Variable) -> Option<String> {
        let field = self.fields[0];
        let named = file.variables[field.variables[0]].dimensions.iter().zip(&field.axes.0);
        let mut others = named.filter(|(name, axis)| !name.is_empty() && **axis != Axis::Sample).map(|(name, _)| name);
        others.find(|name| vector.count() > 1 && vector.dimensions.contains(name)).cloned()
    }
}

/// The value that one sample's group has at `place`, where the first sample's has `stored`.
fn in_own_group(file: &mut DataFile, place: &str, name: &str, stored: &Stored) -> Result<f32> {
    let values = match (stored, file.find(place)) {
        (Stored::Array(_), Some(index)) if file.variables[index].count() == 1 => {
            narrowed(file.read_vector(index, 0..1)?)
        }
        (Stored::Array(_), _) => Vec::new(),
        (Stored::Attribute { .. }, _) => {
            numbers(&file.attributes(place)?).find(|(other, _)| other == name).unwrap_or_default().1
        }
    };
    let [value] = values[..] else {
        fail!(Input, "{}: `{place}` gives no one value of `{name}`, as the first sample's does", file.path.display())
    };
    Ok(value)
}

/// A file can claim any number of samples, since it need not have written them.
pub fn for_each_sample(value: f32, samples: &Range<usize>) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    let fits = values.try_reserve_exact(samples.len()).is_ok();
    ensure!(
        fits,
        Memory,
        "the parameters of {} samples do not fit in memory; choose some with --samples",
        samples.len()
    );
    values.resize(samples.len(), value);
    Ok(values)
}

fn narrowed(values: Vec<f64>) -> Vec<f32> {
    values.into_iter().map(|value| value as f32).collect()
}
