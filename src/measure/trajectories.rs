//! True trajectories: the built-in ones of an equation, or a user's.

use std::path::Path;

use crate::data::{Array, FieldFile};
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::model::manifest::Equation;
use crate::pde::Domain;

/// No recipe may train on this seed.
pub const SEED: u64 = 0x7E57_5EED;

pub struct Trajectories {
    /// `[trajectory × time, channel, *space]`, one model step apart.
    pub frames: Array,
    /// With the initial one.
    pub frames_each: usize,
    /// One value for each trajectory, by name.
    pub parameters: Vec<(String, Vec<f32>)>,
}

impl Trajectories {
    /// At most `most` of the equation's fixed, seeded ones, each of `steps` steps.
    pub fn built_in(model: &Model, equation: Equation, most: usize, steps: usize) -> Result<Self> {
        let (family, grid) = (equation.family(), model.grid().to_vec());
        let domain = Domain { grid, length: equation.length(), refinement: None };
        let count = family.test_trajectories.min(most);
        let problems = Vec::from_iter((0..count).map(|sample| family.draw(SEED, sample, &domain.grid)));
        let frames = family.solve(&problems, &domain, (model.dt().unwrap_or(1.0), steps), &|| ())?;
        let shape = [&[count * (steps + 1)], &frames.shape()[2..]].concat();
        let values = problems.iter().map(|problem| problem.parameter as f32).collect();
        Ok(Self {
            frames: frames.reshaped(shape)?,
            frames_each: steps + 1,
            parameters: vec![(family.parameter.into(), values)],
        })
    }

    /// With a warning if the file does not say how far apart its frames are.
    pub fn from_file(model: &Model, path: &Path) -> Result<(Self, Vec<String>)> {
        let (mut file, names, shown) = (FieldFile::open(path)?, model.parameter_names(), path.display());
        let (frames, frames_each) = file.frames(model.field_kind(), &names)?;
        ensure!(frames_each > 1, Input, "{shown} has one frame to a trajectory; an error needs two or more");
        let mut warnings = Vec::new();
        match (file.parameter("dt", 1)?.as_deref(), model.dt()) {
            (Some(&[found]), Some(dt)) => {
                let same = (f64::from(found) / dt - 1.0).abs() < 1e-4;
                ensure!(same, Input, "the frames of {shown} are {found} apart, but {} steps by {dt}", model.name());
            }
            (_, Some(dt)) => warnings.push(format!("{shown} holds no `dt`, so its frames were taken to be {dt} apart")),
            (_, None) => {}
        }
        let parameters = file.parameters(&names, frames.shape()[0] / frames_each)?;
        Ok((Self { frames, frames_each, parameters }, warnings))
    }

    pub fn count(&self) -> usize {
        self.frames.shape()[0] / self.frames_each
    }

    /// Keeps the first `most`.
    pub fn truncate(&mut self, most: usize) {
        self.frames = self.frames.take_rows(0..self.count().min(most) * self.frames_each);
        self.parameters.iter_mut().for_each(|(_, values)| values.truncate(most));
    }

    /// The initial frame of each.
    pub fn starts(&self) -> Array {
        self.frames.take_rows((0..self.frames.shape()[0]).step_by(self.frames_each))
    }

    pub fn frame(&self, trajectory: usize, time: usize) -> &[f32] {
        self.frames.rows().nth(trajectory * self.frames_each + time).expect("the trajectory has this frame")
    }
}
