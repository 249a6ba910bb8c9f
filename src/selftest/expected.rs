//! A case's input, and the reference's results for it.

use std::collections::HashMap;

use crate::engine::rollout::Job;
use crate::error::Result;
use crate::random::Stream;
use crate::{Array, Device, Engine, Model, Options, Prediction, Request};

/// The random input of a case.
pub struct Input {
    pub field: Array,
    /// The value that the field varies around.
    pub centre: f64,
    /// The model's one parameter, for each sample.
    parameter: (String, Vec<f32>),
    /// Three maps of mixed depths, in which more and more patches rest. A model without patches has none.
    pub depths: Vec<Array<u32>>,
    seed: u64,
}

impl Input {
    pub fn draw(model: &Model, samples: usize, seed: u64) -> Result<Self> {
        let mut random = Stream::new(seed, 0);
        let shape = [&[samples, model.channels()], model.grid()].concat();
        let centre = if model.manifest.equation.is_some_and(super::needs_positive_fields) { 1.5 } else { 0.0 };
        let field = Array::new(shape.as_slice(), random.around(centre, 1.0, shape.iter().product()))?;
        let parameter = &model.manifest.parameters[0];
        let values = random.around(parameter.default, parameter.default / 1.5, samples);
        let mut depths = Vec::new();
        if let Some(refinement) = model.refinement() {
            let patches = Array::<u32>::zeros(model.patch_shape(&shape))?;
            for resting in [1, 3, 3] {
                let mut draw = || random.below(refinement.max_depth() + 1 + resting).saturating_sub(resting) as u32;
                depths.push(patches.map(|_| draw()));
            }
        }
        Ok(Self { field, centre, parameter: (parameter.name.clone(), values), depths, seed })
    }

    pub fn request(&self) -> Request<'_> {
        let (name, values) = &self.parameter;
        Request::new(&self.field).parameter(name, values).seed(self.seed ^ 0x9E37_79B9_7F4A_7C15).position(5, 7)
    }
}

/// The reference is slow, so it computes each result once for all the ways that a device runs the case.
pub struct Expected {
    reference: Engine,
    known: HashMap<String, Vec<Prediction>>,
}

impl Expected {
    pub fn new(model: &Model) -> Result<Self> {
        let reference = Engine::new(model, &Options::default().device(Device::Reference))?;
        Ok(Self { reference, known: HashMap::new() })
    }

    /// `name` must tell this request from every other of the case.
    pub fn prediction(&mut self, name: &str, request: &Request<'_>) -> Result<Prediction> {
        self.once(name, |reference| Ok(vec![reference.predict(request)?])).map(|results| results[0].clone())
    }

    /// The frames of the case's one rollout.
    pub fn frames(&mut self, job: &Job) -> Result<&[Prediction]> {
        self.once("rollout", |reference| frames_of(reference, job))
    }

    fn once(
        &mut self,
        name: &str,
        compute: impl FnOnce(&mut Engine) -> Result<Vec<Prediction>>,
    ) -> Result<&[Prediction]> {
        if !self.known.contains_key(name) {
            self.known.insert(name.to_owned(), compute(&mut self.reference)?);
        }
        Ok(&self.known[name])
    }
}

pub fn frames_of(engine: &mut Engine, job: &Job) -> Result<Vec<Prediction>> {
    let mut frames = Vec::new();
    let outcome = engine.roll_out(job, |_, _, frame| {
        frames.push(frame);
        Ok(())
    })?;
    outcome.failure.map_or(Ok(frames), Err)
}
