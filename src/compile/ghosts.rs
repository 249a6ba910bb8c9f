//! Lays out the kernels that add ghost cells to a field, and that take them off again.

use super::builder::Builder;
use super::program::{Remap, Role, Tensor, Work};
use crate::domain::{AXES, Extent, Shape};
use crate::model::description::{self, Boundary};
use crate::model::ghosts::{Ghosts, Origin};

impl Builder<'_> {
    /// The model's input, with its ghost cells.
    pub fn input_with_ghosts(&mut self, input: Tensor, ghosts: &Ghosts, samples: usize) -> Tensor {
        let description = &self.model.description;
        let predicted = description.count(description::Role::Predicted);
        let only_read = description.inputs(0).len();
        let frames = (input.shape.channels - only_read).checked_div(predicted).unwrap_or(0);
        self.with_ghosts(input, &description.inputs(frames), ghosts, samples)
    }

    /// A field in the shape of a prediction, with its ghost cells.
    pub fn output_with_ghosts(&mut self, field: Tensor, ghosts: &Ghosts, samples: usize) -> Tensor {
        let channels = self.model.description.channels.iter().enumerate();
        let written = channels.filter(|(_, channel)| channel.role.is_written());
        self.with_ghosts(field, &Vec::from_iter(written.map(|(index, _)| index)), ghosts, samples)
    }

    /// `channels` has the place of each of the source's in the model's description, where the predicted ones are first.
    fn with_ghosts(&mut self, source: Tensor, channels: &[usize], ghosts: &Ghosts, samples: usize) -> Tensor {
        let target = self.field(samples, Shape { extent: ghosts.extent, ..source.shape }, Role::Internal);
        let missing_axes = 3 - self.grid.len();
        let axis_of = |&channel: &usize| self.model.description.channels[channel].axis.map(|axis| axis + missing_axes);
        let values = std::array::from_fn(|side| {
            let given =
                if let Boundary::Values(values) = &ghosts.rules[side / 2][side % 2] { &values[..] } else { &[] };
            channels.iter().map(|&channel| given.get(channel).map(|&value| value as f32)).collect()
        });
        let axes = channels.iter().map(axis_of).collect();
        self.push(
            "ghost cells",
            Work::Remap(Remap { samples, source, target, origins: ghosts.origins(), axes, values }),
        );
        target
    }

    /// Copies the cells of `source` from `start` on into `target`, and returns that.
    pub fn crop(&mut self, source: Tensor, start: Extent, samples: usize, target: Tensor) -> Tensor {
        let inside = |cell: usize| Origin { cell: cell as u32, turns: 0, side: -1 };
        let origins = AXES.map(|axis| (start[axis]..).take(target.shape.extent[axis]).map(inside).collect());
        self.remap("crop", [source, target], origins, samples);
        target
    }

    /// Moves values that have no direction. A position that belongs to a side gets zero.
    pub fn remap(&mut self, name: &str, [source, target]: [Tensor; 2], origins: [Vec<Origin>; 3], samples: usize) {
        let channels = source.shape.channels;
        let values = std::array::from_fn(|_| vec![Some(0.0); channels]);
        self.push(name, Work::Remap(Remap { samples, source, target, origins, axes: vec![None; channels], values }));
    }
}
