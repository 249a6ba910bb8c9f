//! Rollouts whose input passes through the host between frames.
//!
//! A plain rollout stays on the device. That is not enough where a forcing enters, a diagnostic is left out, masked
//! cells are filled again, each frame is rescaled, or the field runs in pieces.

use super::request::{Field, Rolling};
use super::{Engine, Prediction, Request};
use crate::domain::{Array, InputLayout};
use crate::error::{Error, Result, ensure, fail, overridable};
use crate::model::Model;
use crate::model::description::Role;
use crate::model::magnitude::Summary;

/// A channel or a parameter that is given anew for each step of a rollout.
#[derive(Clone, Debug)]
pub struct Forcing {
    pub(crate) target: Target,
    /// `[sample, step, cell]`. One sample stands for all, and so does one cell.
    pub(crate) values: Array,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    /// Its index in the input.
    Channel(usize),
    Parameter(String),
}

impl Forcing {
    /// The forcing of this `name`, for so many samples on a grid. `values` is `[sample, time, *space]`, less any of the
    /// samples and the space.
    pub(super) fn named(model: &Model, name: &str, values: &Array, samples: usize, grid: &[usize]) -> Result<Self> {
        let (target, reading) = Self::reading(model, name, values.shape(), samples, grid)?;
        Ok(Self { target, values: Array::new(reading, values.values().to_vec())? })
    }

    /// What a forcing of this `shape` sets, and that shape as `[sample, step, cell]`.
    pub(crate) fn reading(
        model: &Model,
        name: &str,
        shape: &[usize],
        samples: usize,
        grid: &[usize],
    ) -> Result<(Target, [usize; 3])> {
        let channel =
            model.input_channels().position(|one| one.role == Role::Forcing && one.name.as_deref() == Some(name));
        let (target, grid) = match channel {
            Some(index) => (Target::Channel(index), grid),
            None if model.parameter_names().contains(&name) => (Target::Parameter(name.to_owned()), &[][..]),
            None => {
                let channels = model.description.with_role(Role::Forcing).filter_map(|one| one.name.as_deref());
                let known = Vec::from_iter(channels.chain(model.parameter_names()));
                fail!(Input, "{} has no forcing or parameter `{name}`; it has {known:?}", model.name())
            }
        };
        let mut readings = Vec::new();
        for space in [&[][..], grid] {
            let cells = space.iter().product();
            match shape.strip_suffix(space) {
                Some(&[steps]) => readings.push([1, steps, cells]),
                Some(&[rows, steps]) if rows == samples || rows == 1 => readings.push([rows, steps, cells]),
                _ => {}
            }
        }
        readings.dedup();
        let [reading] = readings[..] else {
            fail!(
                Input,
                "the forcing `{name}` has the shape {shape:?}, which is not just one of [time], [sample, time], \
                 [time, *space] and [sample, time, *space], for {samples} sample(s) on the grid {grid:?}"
            )
        };
        Ok((target, reading))
    }

    /// The same for some of the samples.
    pub(crate) fn of_samples(&self, samples: impl Iterator<Item = usize>) -> Self {
        let values = if self.values.shape()[0] == 1 { self.values.clone() } else { self.values.take_rows(samples) };
        Self { target: self.target.clone(), values }
    }

    pub(crate) fn at(&self, sample: usize, step: usize) -> &[f32] {
        let &[samples, steps, cells] = self.values.shape() else { unreachable!("it has three axes") };
        &self.values.values()[(sample % samples * steps + step) * cells..][..cells]
    }
}

impl Engine {
    /// Whether a rollout of this request can leave its input on the device.
    pub(super) fn stays_on_device(&self, request: &Request<'_>, forcing: &[Forcing]) -> Result<bool> {
        let is_plain =
            [Role::Forcing, Role::Mask, Role::Diagnostic].map(|role| self.model.description.count(role)) == [0; 3];
        let shape = self.model.field_kind().full_shape(request.input.shape(), &["sample"])?;
        let is_whole = !self.needs_pieces(request, &[&[1], &shape[1..]].concat(), 0)?;
        Ok(is_plain && is_whole && forcing.is_empty() && self.resolve(request)?.validated.rescaling.inputs.is_empty())
    }

    /// Gives `take` the result of each of so many `frames` in turn, and stops after an error.
    pub(super) fn step_on_host(
        &mut self,
        request: &Request<'_>,
        (frames, layout): (usize, InputLayout),
        forcing: &[Forcing],
        mut take: impl FnMut(usize, Result<Prediction>) -> Result<()>,
    ) -> Result<()> {
        let Field::Host(given) = request.input else { fail!(Input, "a rollout starts from a field on the host") };
        let shape = self.model.field_kind().full_shape(given.shape, &["sample"])?;
        let samples = shape[0];
        let cells = shape[2..].iter().product::<usize>();
        let mut input = Array::new(shape, given.values.to_vec())?;
        let warnings = self.check_forcing(forcing, frames)?;
        for time in 0..frames {
            if (self.interrupted)() {
                return Err(Error::interrupted());
            }
            let mut parameters = Vec::new();
            for one in forcing {
                match &one.target {
                    Target::Channel(channel) => set_channel(&mut input, *channel, cells, |sample| one.at(sample, time)),
                    Target::Parameter(name) => {
                        parameters.push((name, Vec::from_iter((0..samples).map(|sample| one.at(sample, time)[0]))));
                    }
                }
            }
            let frame = Request {
                input: Field::Host(input.borrowed()),
                time_index: request.time_index.wrapping_add(time as u32),
                rolling: Rolling { feeds_back: None, is_kept: false, follows: time > 0, ..request.rolling },
                ..request.clone()
            };
            let frame = parameters.iter().fold(frame, |frame, (name, values)| frame.parameter(name, values));
            let mut prediction = match self.predict(&frame) {
                Ok(prediction) => prediction,
                failure => return take(time, failure),
            };
            prediction.warnings.extend_from_slice(&warnings);
            if time + 1 < frames {
                layout.feed_back(&mut input, &prediction.field);
            }
            take(time, Ok(prediction))?;
        }
        Ok(())
    }

    /// Refuses a rollout that lacks one of its forcings, or has too little of one. Returns the warnings.
    fn check_forcing(&self, forcing: &[Forcing], frames: usize) -> Result<Vec<String>> {
        let channels = Vec::from_iter(self.model.input_channels());
        let label = |index: usize| channels[index].name.clone().unwrap_or(format!("channel {index}"));
        for index in (0..channels.len()).filter(|&index| channels[index].role == Role::Forcing) {
            let is_given = frames == 1 || forcing.iter().any(|one| one.target == Target::Channel(index));
            let model = self.model.name();
            let name = label(index);
            ensure!(is_given, Input, "{model} needs the forcing `{name}` for each frame; give it as `forcing`");
        }
        let mut warnings = Vec::new();
        for Forcing { target, values } in forcing {
            let name = match target {
                Target::Channel(index) => label(*index),
                Target::Parameter(name) => name.clone(),
            };
            let steps = values.shape()[1];
            ensure!(steps >= frames, Input, "the forcing `{name}` has {steps} frame(s), and the rollout has {frames}");
            values.borrowed().check_finite(&format!("the forcing `{name}`"))?;
            let Target::Channel(index) = *target else { continue };
            let far = |row| self.model.far_outside(index, channels[index], Summary::of(row));
            warnings.extend(values.rows().find_map(far).map(|far| overridable(far, self.regardless)).transpose()?);
        }
        Ok(warnings)
    }
}

/// `values` gives each sample's cells, or one value for them all.
fn set_channel<'a>(input: &mut Array, channel: usize, cells: usize, values: impl Fn(usize) -> &'a [f32]) {
    let length = input.shape()[1] * cells;
    for (sample, row) in input.values_mut().chunks_mut(length).enumerate() {
        let target = &mut row[channel * cells..][..cells];
        target.iter_mut().zip(values(sample).iter().cycle()).for_each(|(cell, &value)| *cell = value);
    }
}

impl Model {
    /// Gives the cells of a prediction that the mask of its input leaves out their channel's `fill`.
    pub(super) fn fill_masked(&self, inputs: &[f32], field: &mut [f32], samples: usize) {
        let fills = Vec::from_iter(self.description.outputs().map(|channel| channel.fill.map(|fill| fill as f32)));
        self.set_masked(inputs, field, &fills, samples);
    }

    /// Sets the masked cells of so many `samples` of a field to one value for each channel that has one.
    pub(crate) fn set_masked(&self, inputs: &[f32], field: &mut [f32], values: &[Option<f32>], samples: usize) {
        let Some(mask) = self.input_channels().position(|channel| channel.role == Role::Mask) else { return };
        let cells = inputs.len() / samples / self.channels();
        for (input, row) in inputs.chunks(inputs.len() / samples).zip(field.chunks_mut(values.len() * cells)) {
            for (channel, value) in row.chunks_mut(cells).zip(values) {
                let Some(value) = *value else { continue };
                let masked = channel.iter_mut().zip(&input[mask * cells..]).filter(|(_, kept)| **kept == 0.0);
                masked.for_each(|(cell, _)| *cell = value);
            }
        }
    }
}
