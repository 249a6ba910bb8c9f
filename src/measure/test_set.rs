//! The inputs that a model is measured on, and their true next frames.

use std::path::Path;

use crate::data::{Array, FieldFile};
use crate::engine::Request;
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::model::manifest::Equation;
use crate::pde::{self, Problem, burgers};
use crate::random::Stream;

/// No recipe may train on this seed.
const SEED: u64 = 0x7E57_5EED;
const TRAJECTORIES: usize = 64;
const FRAMES: usize = 20;

pub struct TestSet {
    pub inputs: Array,
    pub truth: Option<Array>,
    /// One value for each input, by name.
    pub parameters: Vec<(String, Vec<f32>)>,
}

impl TestSet {
    /// The fixed, seeded test set of the model's equation, cut to at most `limit` pairs. Where there is no
    /// equation, `samples` random fields with no truth.
    pub fn built_in(model: &Model, samples: usize, limit: usize) -> Result<Self> {
        let manifest = &model.manifest;
        let (Some(Equation::Burgers { length }), Some(dt), [burgers::CELLS]) =
            (manifest.equation, model.dt(), model.grid())
        else {
            let mut inputs = Array::zeros([&[samples, model.channels()], model.grid()].concat())?;
            let mut random = Stream::new(SEED, 0);
            inputs.values_mut().fill_with(|| random.uniform(-1.0, 1.0) as f32);
            return Ok(Self { inputs, truth: None, parameters: Vec::new() });
        };
        let drawn = (0..TRAJECTORIES.min(limit.div_ceil(FRAMES))).map(|sample| burgers::draw(SEED, sample as u64));
        let problems: Vec<Problem> = drawn.map(|(initial, nu)| Problem { initial, nu }).collect();
        let frames = pde::solve(&problems, length, dt, FRAMES, &|| ())?;
        let frames = frames.reshaped(vec![problems.len() * (FRAMES + 1), 1, burgers::CELLS])?;
        let nu = problems.iter().map(|problem| problem.nu as f32).collect();
        Ok(Self::pairs(&frames, FRAMES + 1, &[("nu".into(), nu)], limit))
    }

    /// Consecutive frames of a file of trajectories, and a warning if it does not say how far apart they are.
    pub fn from_file(model: &Model, path: &Path, limit: usize) -> Result<(Self, Vec<String>)> {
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
        Ok((Self::pairs(&frames, frames_each, &parameters, limit), warnings))
    }

    /// Pairs are shuffled, so that any batch mixes early and late frames. `parameters` go by trajectory.
    fn pairs(frames: &Array, frames_each: usize, parameters: &[(String, Vec<f32>)], limit: usize) -> Self {
        let mut starts: Vec<usize> = (0..frames.shape()[0]).filter(|frame| (frame + 1) % frames_each != 0).collect();
        Stream::new(SEED, u64::MAX).shuffle(&mut starts);
        starts.truncate(limit);
        let by_pair = |values: &[f32]| starts.iter().map(|start| values[start / frames_each]).collect();
        Self {
            inputs: frames.take_rows(starts.iter().copied()),
            truth: Some(frames.take_rows(starts.iter().map(|start| start + 1))),
            parameters: parameters.iter().map(|(name, values)| (name.clone(), by_pair(values))).collect(),
        }
    }

    pub fn samples(&self) -> usize {
        self.inputs.shape()[0]
    }

    /// `count` samples from `first` on, starting again where the set runs out.
    pub fn batch(&self, first: usize, count: usize) -> Self {
        let rows = || (first..first + count).map(|row| row % self.samples());
        let values_of = |values: &[f32]| rows().map(|row| values[row]).collect();
        Self {
            inputs: self.inputs.take_rows(rows()),
            truth: self.truth.as_ref().map(|truth| truth.take_rows(rows())),
            parameters: self.parameters.iter().map(|(name, values)| (name.clone(), values_of(values))).collect(),
        }
    }

    pub fn request(&self) -> Request<'_> {
        self.parameters
            .iter()
            .fold(Request::new(&self.inputs), |request, (name, values)| request.parameter(name, values))
    }
}
