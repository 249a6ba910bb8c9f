//! What a rollout takes from a file's later frames: its forcing channels, and the parameters that change.

use super::axes::Axis;
use super::channels::{self, Column};
use super::field::Window;
use super::guess_axes::counted;
use super::set::DataSet;
use crate::domain::Array;
use crate::engine::forcing::{Forcing, Target};
use crate::error::{Result, ensure};
use crate::model::description::Role;

impl DataSet {
    /// Counts the channels that are given anew for each frame.
    pub(crate) fn forcing_channels(&self) -> usize {
        self.columns.iter().filter(|column| column.channel.role == Role::Forcing).count()
    }

    /// Whether a rollout takes anything from the file's later frames.
    pub(super) fn is_forced(&self) -> bool {
        !self.schedules.is_empty() || self.forcing_channels() > 0
    }

    /// What changes over a rollout of so many `steps` from each of these inputs. It may lie past the chosen frames.
    /// What the caller has `given` by name is left out.
    pub(crate) fn read_forcing(
        &mut self,
        inputs: impl Iterator<Item = usize>,
        steps: usize,
        given: &[String],
    ) -> Result<Vec<Forcing>> {
        let is_open = |(_, column): &(usize, Column)| {
            column.channel.role == Role::Forcing
                && column.channel.name.as_ref().is_none_or(|name| !given.contains(name))
        };
        let columns = Vec::from_iter(self.columns.iter().cloned().enumerate().filter(is_open));
        if steps < 2 || columns.is_empty() && self.schedules.is_empty() {
            return Ok(Vec::new());
        }
        let starts = Vec::from_iter(inputs.map(|input| self.origin(input)));
        let last = starts.iter().map(|&(_, frame)| frame).max().unwrap_or(0);
        let left = (self.stored_frames.unwrap_or(1) - last).div_ceil(self.time_stride);
        ensure!(
            steps <= left,
            Input,
            "{} holds the forcing for {} from its input on, and the rollout has {steps}",
            self.path().display(),
            counted(left, "frame")
        );
        let mut forcings = Vec::new();
        for (index, column) in columns {
            let (field, _) = column.place(&self.fields).expect("only a mask has no array");
            let is_uniform = self.fields[field].axes.position(Axis::Space(0)).is_none();
            let cells = if is_uniform { 1 } else { self.grid.iter().product() };
            let mut values = Vec::new();
            for &(sample, first_frame) in &starts {
                let window = Window { first_frame, frames: steps, ..self.window(sample..sample + 1, 0..1, 0)? };
                let grid = if is_uniform { vec![1] } else { self.grid.clone() };
                let window = Window { grid: &grid, ..window };
                let read = channels::read(&mut self.file, &self.fields, std::slice::from_ref(&column), &window, &[])?;
                values.extend_from_slice(read.values());
            }
            let target = Target::Channel((self.history - 1) * self.channels() + index);
            forcings.push(Forcing { target, values: Array::new([starts.len(), steps, cells], values)? });
        }
        for (name, index) in self.schedules.clone() {
            let mut values = Vec::new();
            for &(_, first) in &starts {
                let stored = self.file.read_vector(index, first..first + (steps - 1) * self.time_stride + 1)?;
                values.extend(stored.into_iter().step_by(self.time_stride).map(|value| value as f32));
            }
            let values = Array::new([starts.len(), steps, 1], values)?;
            forcings.push(Forcing { target: Target::Parameter(name), values });
        }
        Ok(forcings)
    }

    /// The same for every input, as [`crate::Engine::forced_rollout`] takes it.
    pub fn read_named_forcing(&mut self, steps: usize, given: &[String]) -> Result<Vec<(String, Array)>> {
        let forcings = self.read_forcing(0..self.inputs(), steps, given)?;
        let named = |Forcing { target, values }| {
            let name = match target {
                Target::Parameter(name) => name,
                Target::Channel(index) => {
                    let column = &self.columns[index - (self.history - 1) * self.channels()];
                    column.channel.name.clone().unwrap_or(column.label.clone())
                }
            };
            let space = if values.shape()[2] == 1 { &[][..] } else { self.grid() };
            let shape = [&values.shape()[..2], space].concat();
            Ok((name, values.reshaped(shape)?))
        };
        forcings.into_iter().map(named).collect()
    }
}
