//! A whole job: any number of samples, in batches, each prediction feeding the next.

use super::{Engine, Request};
use crate::data::Array;
use crate::error::{Error, Result, ensure};

/// How hard each prediction works.
pub enum Effort {
    Default,
    Budget(f64),
    Uniform(usize),
    /// `[sample, *patches]`.
    Depths(Array<u32>),
}

pub struct Job {
    /// `[sample, channel, *space]`.
    pub inputs: Array,
    /// The base's predictions, if the caller has them.
    pub initial: Option<Array>,
    /// One value for each sample, by name.
    pub parameters: Vec<(String, Vec<f32>)>,
    pub effort: Effort,
    pub frames: usize,
    pub seed: u64,
}

/// Each array is `[sample, time, ...]`.
pub struct Frames {
    pub prediction: Array,
    pub steps: Array<u32>,
    /// Zero where the estimator did not run.
    pub difficulty: Array,
    pub warnings: Vec<String>,
}

impl Engine {
    /// `tick` gets the number of frames that each prediction made.
    pub(crate) fn roll_out(&mut self, job: &Job, tick: impl Fn(usize)) -> Result<Frames> {
        let (shape, name) = (job.inputs.shape(), self.model.name());
        let output = self.model.output_shape(&shape[2..])?;
        let field = [&[output.channels], &output.extent[4 - shape.len()..]].concat();
        let steps_in_time = self.model.dt().is_some() || self.model.manifest.synthetic;
        ensure!(
            job.frames == 1 || steps_in_time && field == shape[1..],
            Input,
            "{name} does not step in time, so it has no rollout"
        );
        let (samples, patches) = (shape[0], self.model.patch_shape(shape));
        let over_time = |frame: &[usize]| [&[samples, job.frames], frame].concat();
        let mut frames = Frames {
            prediction: Array::zeros(over_time(&field))?,
            steps: Array::zeros(over_time(&patches[1..]))?,
            difficulty: Array::zeros(over_time(&patches[1..]))?,
            warnings: Vec::new(),
        };

        let size = Self::comfortable_batch(&job.inputs);
        for first in (0..samples).step_by(size) {
            let rows = first..samples.min(first + size);
            let mut input = job.inputs.take_rows(rows.clone());
            let initial = job.initial.as_ref().map(|initial| initial.take_rows(rows.clone()));
            let depths =
                if let Effort::Depths(depths) = &job.effort { Some(depths.take_rows(rows.clone())) } else { None };
            for time in 0..job.frames {
                let mut request = Request::new(&input).seed(job.seed).position(first as u32, time as u32);
                for (name, values) in &job.parameters {
                    request = request.parameter(name, &values[rows.clone()]);
                }
                request = initial.iter().fold(request, Request::initial);
                request = match job.effort {
                    Effort::Budget(budget) => request.budget(budget),
                    Effort::Uniform(depth) => request.uniform(depth),
                    Effort::Default | Effort::Depths(_) => depths.iter().fold(request, Request::depths),
                };
                let next = self.predict(&request).map_err(|error| match error {
                    Error::Numerical(cause) if job.frames > 1 => {
                        Error::Numerical(format!("at frame {}, {cause}", time + 1))
                    }
                    other => other,
                })?;
                next.note_warnings(&mut frames.warnings);
                place(&mut frames.prediction, &next.field, first, time);
                place(&mut frames.steps, &next.steps, first, time);
                next.difficulty.iter().for_each(|difficulty| place(&mut frames.difficulty, difficulty, first, time));
                input = next.field;
                tick(rows.len());
            }
        }
        Ok(frames)
    }
}

/// Copies one frame of a batch into `[sample, time, ...]`.
fn place<T: Copy>(all: &mut Array<T>, batch: &Array<T>, first_sample: usize, time: usize) {
    let frames = all.shape()[1];
    for (sample, frame) in (first_sample..).zip(batch.rows()) {
        all.values_mut()[(sample * frames + time) * frame.len()..][..frame.len()].copy_from_slice(frame);
    }
}
