//! Keeps some frames of the first sample of a job, for a page's pictures.

use crate::domain::Array;
use crate::engine::rollout::Job;
use crate::engine::{Engine, Prediction};
use crate::error::Result;
use crate::measure::strategy::{Naming, Strategy};
use crate::model::Model;

/// These bound the memory that making a page takes.
const MAX_FRAMES: usize = 32;
const MAX_VALUES: usize = 1 << 24;

pub struct Recorder {
    pub(super) label: String,
    /// The job of the first sample alone. Its input moves on with each frame.
    pub(super) job: Job,
    /// Every so many frames are kept, counting back from the last.
    spacing: usize,
    pub(super) shots: Vec<Shot>,
}

pub(super) struct Shot {
    pub time: usize,
    pub input: Array,
    pub field: Array,
    pub steps: Array,
    pub difficulty: Option<Array>,
}

impl Recorder {
    pub fn new(job: &Job, model: &Model) -> Self {
        let label = Strategy::of(job).label(model, Naming::Eval);
        let job = job.first_alone();
        let most = (MAX_VALUES / job.inputs.values().len()).clamp(1, MAX_FRAMES);
        Self { label, spacing: job.frames.div_ceil(most), job, shots: Vec::new() }
    }

    /// Predicts a job of one sample, as far as that stays finite. Any strategy's recorder keeps the same frames of it.
    pub fn of(engine: &mut Engine, strategy: &Strategy, shared: &Job) -> Result<Self> {
        let job = strategy.job(engine.model(), shared)?;
        let label = strategy.label(engine.model(), if strategy.engine > 0 { Naming::Bench } else { Naming::Eval });
        let mut recorder = Self { job: job.first_alone(), label, ..Self::new(shared, engine.model()) };
        engine.roll_out(&job, |first, time, prediction| {
            recorder.take(first, time, &prediction);
            Ok(())
        })?;
        Ok(recorder)
    }

    /// Takes what [`Engine::roll_out`] gives.
    pub fn take(&mut self, first: usize, time: usize, prediction: &Prediction) {
        if first != self.job.first_sample {
            return;
        }
        let field = prediction.field.take_rows(0..1);
        if (self.job.frames - 1 - time).is_multiple_of(self.spacing) {
            let steps = prediction.steps.take_rows(0..1).map(|&depth| depth as f32);
            let difficulty = prediction.difficulty.as_ref().map(|difficulty| difficulty.take_rows(0..1));
            self.shots.push(Shot { time, input: self.job.inputs.clone(), field: field.clone(), steps, difficulty });
        }
        if time + 1 < self.job.frames {
            self.job.advance(&field);
        }
    }
}
