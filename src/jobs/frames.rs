//! A job's predictions on their way to a file. Memory does not grow with their number.

use std::io;

use crate::data::{Archive, Spool};
use crate::engine::Effort;
use crate::engine::Prediction;
use crate::engine::rollout::Job;
use crate::error::Result;
use crate::model::Model;
use crate::output::Destination;

pub struct Frames {
    prediction: Spool<f32>,
    steps: Spool<i32>,
    /// Zero where no policy ran.
    difficulty: Spool<f32>,
    /// Under a tolerance, this is 1 where that cannot be met.
    out_of_reach: Option<Spool<u8>>,
    /// The steps, the patches that took them, and the predictions that were out of reach.
    counts: [u64; 3],
}

pub struct Tally {
    pub mean_steps: f64,
    pub out_of_reach: u64,
}

impl Frames {
    pub fn new(destination: &Destination, model: &Model, job: &Job) -> Result<Self> {
        let (shape, tolerant) = (job.inputs.shape(), matches!(job.effort, Effort::Tolerance(_)));
        let (field, patches) = (model.frame_shape(&shape[2..])?, &model.patch_shape(shape)[1..]);
        Ok(Self {
            prediction: Spool::new(destination.scratch()?, job.frames, &field),
            steps: Spool::new(destination.scratch()?, job.frames, patches),
            difficulty: Spool::new(destination.scratch()?, job.frames, patches),
            out_of_reach: tolerant
                .then(|| destination.scratch())
                .transpose()?
                .map(|file| Spool::new(file, job.frames, &[])),
            counts: [0; 3],
        })
    }

    pub fn put(&mut self, first: usize, time: usize, prediction: &Prediction) -> io::Result<()> {
        let Prediction { field, steps, difficulty, out_of_reach, .. } = prediction;
        self.prediction.put(first, time, field.values())?;
        self.steps.put(first, time, bytemuck::cast_slice(steps.values()))?;
        match difficulty {
            Some(difficulty) => self.difficulty.put(first, time, difficulty.values())?,
            None => self.difficulty.put(first, time, &vec![0.0; steps.values().len()])?,
        }
        if let Some(spool) = &mut self.out_of_reach {
            let mut flags = vec![0; steps.shape()[0]];
            out_of_reach.iter().for_each(|&sample| flags[sample] = 1);
            spool.put(first, time, &flags)?;
        }
        let more = [
            steps.values().iter().map(|&depth| u64::from(depth)).sum(),
            steps.values().len() as u64,
            out_of_reach.len() as u64,
        ];
        self.counts.iter_mut().zip(more).for_each(|(count, more)| *count += more);
        Ok(())
    }

    pub fn tally(&self) -> Tally {
        let [steps, patches, out_of_reach] = self.counts;
        Tally { mean_steps: steps as f64 / patches as f64, out_of_reach }
    }

    /// Writes this many samples and frames.
    pub fn save(self, archive: &mut Archive, counts: [usize; 2]) -> io::Result<()> {
        self.prediction.drain(archive, "prediction", counts)?;
        self.steps.drain(archive, "steps", counts)?;
        self.difficulty.drain(archive, "difficulty", counts)?;
        self.out_of_reach.into_iter().try_for_each(|spool| spool.drain(archive, "out_of_reach", counts))
    }
}
