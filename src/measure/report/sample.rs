//! The one trajectory that a page shows and times.

use super::{Gallery, Recorder};
use crate::backend::Conditions;
use crate::data::DataSet;
use crate::engine::rollout::{Effort, Job};
use crate::error::Result;
use crate::measure::profile::Profile;
use crate::measure::test_set::TestSet;
use crate::measure::times::{Times, repeat};
use crate::measure::way::Way;
use crate::{Engine, Model, Policy};

pub struct ReportSample {
    /// Of one sample.
    pub job: Job,
    pub truth: Option<DataSet>,
    /// Of each timing. Without a number they go on for a few seconds.
    pub rounds: Option<usize>,
}

impl ReportSample {
    /// The first trajectory of `truth` for at most `frames` frames, or else one frame from a random field.
    pub fn new(model: &Model, truth: Option<DataSet>, frames: usize, seed: u64) -> Result<Self> {
        let Some(mut truth) = truth.map(DataSet::first_alone) else {
            let job = Job { seed, ..Job::new(TestSet::built_in(model, 1, 1)?.inputs, 1) };
            return Ok(Self { job, truth: None, rounds: None });
        };
        let (inputs, parameters) = truth.read_inputs(0..1)?;
        let job = Job { parameters, seed, history: truth.history(), ..Job::new(inputs, frames.min(truth.steps())) };
        Ok(Self { job, truth: Some(truth), rounds: None })
    }

    /// Predicts the trajectory in one way. Where that stops being finite, the frames before are shown.
    pub fn gallery(&mut self, engine: &mut Engine, way: &Way) -> Result<Option<Gallery>> {
        let job = way.applied(self.job.first_alone());
        let mut recorder = Recorder::new(&job);
        engine.roll_out(&job, |first, time, prediction| {
            recorder.take(first, time, &prediction);
            Ok(())
        })?;
        recorder.gallery(engine, self.truth.as_mut(), &way.describe().0)
    }

    pub fn profiles(&self, engine: &mut Engine, ways: &[Way]) -> Result<Vec<(String, Profile)>> {
        let profile = |way: &Way| {
            let job = way.applied(self.job.first_alone());
            let measure = |request: &crate::Request<'_>| Profile::measure(engine, request, self.rounds, |_| ());
            Ok((way.describe().0, job.with_request(0..1, 0, &job.inputs, measure)?))
        };
        ways.iter().map(profile).collect()
    }

    /// The median milliseconds of the first frame, with the ways taking turns. The oracle cannot be run for real, and
    /// a tolerance's time depends on the sample, so those have none.
    pub fn times(&self, engines: &mut [Engine], ways: &[Option<Way>]) -> Result<Vec<Option<f64>>> {
        let timed = |way: &&Way| way.policy != Policy::Oracle && !matches!(way.effort, Effort::Tolerance(_));
        let entry = |way: &Way| (way.engine, way.applied(self.job.first_alone()), Vec::new());
        let mut entries = Vec::from_iter(ways.iter().map(|way| way.as_ref().filter(timed).map(entry)));
        let mut round = || {
            entries.iter_mut().flatten().try_for_each(|(engine, job, times)| {
                let time = |request: &crate::Request<'_>| engines[*engine].time(request, Conditions::default());
                job.with_request(0..1, 0, &job.inputs, time).map(|timing| times.push(timing.total_ms))
            })
        };
        round()?;
        repeat(self.rounds, |_| (), round)?;
        // The first round has planned and warmed up.
        Ok(entries.into_iter().map(|entry| Some(Times::from_iter(entry?.2.into_iter().skip(1)).median())).collect())
    }
}
