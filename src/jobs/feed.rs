//! A job whose inputs come from files a few at a time, so that memory does not grow with them.

use std::ops::Range;

use crate::data::{DataSet, PIECE_VALUES, Rows};
use crate::domain::{Array, pieces};
use crate::engine::Effort;
use crate::engine::rollout::{Job, Outcome};
use crate::engine::{Engine, Prediction};
use crate::error::Result;

pub struct Feed {
    pub data: DataSet,
    pub depths: Option<Rows>,
    /// The base's predictions.
    pub initial: Option<Rows>,
}

impl Feed {
    /// Whole batches, so that a result does not depend on the groups.
    fn groups(&self, frames: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let data = &self.data;
        let batch = Engine::comfortable_batch(self.data.grid());
        let channels = data.input_channels() + data.forcing_channels().saturating_mul(frames);
        let values = batch * channels * data.grid().iter().product::<usize>();
        pieces(0..data.inputs(), batch * (PIECE_VALUES / values).max(1))
    }

    /// A job without inputs yet, with every other setting at its default.
    pub fn job(&mut self, frames: usize) -> Result<Job> {
        let layout = self.data.input_layout();
        let first_step = self.data.first_step()?;
        let mut job = Job { layout, first_step, ..Job::new(Array::zeros(vec![0])?, frames) };
        if let Some(depths) = &mut self.depths {
            job.effort = Effort::Depths(depths.read_depths(0..1)?);
        }
        Ok(job)
    }

    /// Gives a job its first inputs.
    pub fn start(&mut self, job: &mut Job) -> Result<()> {
        self.load(job, self.groups(job.frames).next().expect("there is an input"))
    }

    fn load(&mut self, job: &mut Job, rows: Range<usize>) -> Result<()> {
        (job.inputs, job.parameters) = self.data.read_inputs(rows.clone())?;
        job.forcing = self.data.read_forcing(rows.clone(), job.frames, &[])?;
        job.initial = self.initial.as_mut().map(|initial| initial.read(rows.clone())).transpose()?;
        if let Some(depths) = &mut self.depths {
            job.effort = Effort::Depths(depths.read_depths(rows.clone())?);
        }
        job.first_sample = rows.start;
        Ok(())
    }

    /// [`Engine::roll_out`] for every group of inputs. `job` holds the first, and `take` is shown each in turn.
    pub fn roll_out(
        &mut self,
        engine: &mut Engine,
        job: &mut Job,
        mut take: impl FnMut(&Job, usize, usize, Prediction) -> Result<()>,
    ) -> Result<Outcome> {
        let mut all = engine.roll_out(job, |first, time, prediction| take(job, first, time, prediction))?;
        for rows in self.groups(job.frames).skip(1) {
            if all.frames == 0 {
                break;
            }
            self.load(job, rows)?;
            let Outcome { frames, failure, mut warnings } =
                engine.roll_out(job, |first, time, prediction| take(job, first, time, prediction))?;
            warnings.retain(|warning| !all.warnings.contains(warning));
            all.warnings.extend(warnings);
            if frames < all.frames {
                (all.frames, all.failure) = (frames, failure);
            }
        }
        Ok(all)
    }
}
