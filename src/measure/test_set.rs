//! The inputs that a model is measured on, and their true next frames.

use std::borrow::Cow;

use super::increment::ChannelWeights;
use super::pairs::Pairs;
use super::solved::SEED;
use crate::domain::{Array, Difference, InputLayout, pieces};
use crate::engine::{Engine, Request};
use crate::error::{Result, ensure, fail};
use crate::model::Model;
use crate::random::Stream;

pub const NOT_A_FRAME: &str = "this model's output is not a frame like its input";
pub const ZERO_FRAME: &str = "a true frame is zero everywhere, so its relative error is undefined";

/// A piece of a test set, or all of it.
#[derive(Clone)]
pub struct TestSet {
    pub inputs: Array,
    pub layout: InputLayout,
    pub truth: Option<Array>,
    /// One value for each input, by name.
    pub parameters: Vec<(String, Vec<f32>)>,
    /// That each input comes from.
    pub trajectories: Vec<usize>,
    /// The number of its first sample in the whole set.
    pub first: usize,
    pub weights: Option<ChannelWeights>,
}

impl TestSet {
    /// The fixed, seeded test set of the model's equation, cut to at most `limit` pairs. Where there is no
    /// equation, `samples` random fields with no truth.
    pub fn built_in(model: &Model, samples: usize, limit: usize) -> Result<Self> {
        let Some(equation) = model.manifest.equation else {
            let mut inputs = Array::zeros([&[samples, model.channels()], model.grid()].concat())?;
            let mut random = Stream::new(SEED, 0);
            inputs.values_mut().fill_with(|| random.uniform(-1.0, 1.0) as f32);
            return Ok(Self { layout: model.input_layout(), ..Self::without_truth(inputs, Vec::new()) });
        };
        Pairs::built_in(model, equation, Some(limit))?.first_piece()
    }

    pub fn without_truth(inputs: Array, parameters: Vec<(String, Vec<f32>)>) -> Self {
        let trajectories = (0..inputs.shape()[0]).collect();
        Self { inputs, layout: InputLayout::ONE_FRAME, truth: None, parameters, trajectories, first: 0, weights: None }
    }

    /// The same pairs for one of several models that share them, and may read less of each input.
    pub fn for_model(&self, model: &Model) -> Result<Cow<'_, Self>> {
        let mut own = Cow::Borrowed(self);
        if model.channels() != self.inputs.shape()[1] {
            own.to_mut().inputs = self.layout.narrow(&self.inputs, model.input_layout())?;
            own.to_mut().layout = model.input_layout();
        }
        if !self.parameters.iter().all(|(name, _)| model.takes_parameter(name)) {
            own.to_mut().parameters.retain(|(name, _)| model.takes_parameter(name));
        }
        Ok(own)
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
            layout: self.layout,
            truth: self.truth.as_ref().map(|truth| truth.take_rows(rows())),
            parameters: self.parameters.iter().map(|(name, values)| (name.clone(), values_of(values))).collect(),
            trajectories: rows().map(|row| self.trajectories[row]).collect(),
            first: self.first + first,
            weights: self.weights.clone(),
        }
    }

    /// All of it, as batches of a comfortable size.
    pub fn batches(&self) -> impl Iterator<Item = Self> {
        let size = Engine::comfortable_batch(&self.inputs.shape()[2..]);
        pieces(0..self.samples(), size).map(|rows| self.batch(rows.start, rows.len()))
    }

    /// The relative L2 error of each sample's prediction.
    pub fn errors(&self, field: &Array) -> Result<Vec<f64>> {
        let Some(truth) = self.truth.as_ref().filter(|truth| truth.shape() == field.shape()) else {
            fail!(Input, "{NOT_A_FRAME}")
        };
        let zero = truth.rows().any(|frame| frame.iter().all(|&value| value == 0.0));
        ensure!(!zero, Input, "{ZERO_FRAME}");
        Ok(field
            .rows()
            .zip(truth.rows())
            .map(|(found, expected)| Difference::between(found, expected).relative_l2)
            .collect())
    }

    /// Each sample's error relative to its true change. A steady problem has none.
    pub fn increment_errors(&self, field: &Array) -> Vec<f64> {
        let both = self.weights.as_ref().zip(self.truth.as_ref());
        both.map_or(Vec::new(), |(weights, truth)| weights.errors(field, truth, &self.inputs, self.layout))
    }

    /// The relative L2 error of each channel of each sample.
    pub fn channel_errors(&self, field: &Array) -> Vec<f64> {
        let cells = field.shape()[2..].iter().product();
        let channels =
            self.truth.iter().flat_map(|truth| field.values().chunks(cells).zip(truth.values().chunks(cells)));
        channels.map(|(found, expected)| Difference::between(found, expected).relative_l2).collect()
    }

    pub fn request(&self) -> Request<'_> {
        self.parameters
            .iter()
            .fold(Request::new(&self.inputs), |request, (name, values)| request.parameter(name, values))
    }
}
