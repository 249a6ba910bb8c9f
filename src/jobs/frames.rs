//! A job's predictions on their way to a file. Memory does not grow with their number.

use std::io;

use crate::data::result::{FIELDS, Labels, PREDICTION, REFINEMENT, STATIC, STATIC_FIELDS};
use crate::data::{Archive, Kind, Spool, Stored};
use crate::domain::Array;
use crate::engine::Effort;
use crate::engine::Prediction;
use crate::engine::rollout::Job;
use crate::error::Result;
use crate::model::Model;
use crate::model::description::Channel;
use crate::output::Destination;

pub struct Frames {
    model: Model,
    pub(super) labels: Labels,
    pub(super) prediction: Spool<f32>,
    /// The static channels of each input, which a run needs to go on from the result.
    pub(super) statics: Spool<f32>,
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
    pub fn new(
        destination: &Destination,
        model: &Model,
        job: &Job,
        grid: &[usize],
        mut labels: Labels,
    ) -> Result<Self> {
        let tolerant = matches!(job.effort, Effort::Tolerance(_));
        let field = model.frame_shape(grid)?;
        let patches = &model.patch_shape(&[&[1, model.channels()], grid].concat())[1..];
        labels.resize(&field[1..]);
        let statics = [&[labels.statics.len()], grid].concat();
        Ok(Self {
            model: model.clone(),
            labels,
            statics: Spool::new(destination.scratch()?, 1, &statics),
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

    /// Takes one frame of some of the samples of `job`, from the one numbered `first`.
    pub fn put(&mut self, job: &Job, first: usize, time: usize, prediction: Prediction) -> io::Result<()> {
        let Prediction { mut field, steps, difficulty, out_of_reach, .. } = prediction;
        let samples = steps.shape()[0];
        let length = job.inputs.values().len() / job.inputs.shape()[0];
        let inputs = &job.inputs.values()[(first - job.first_sample) * length..][..samples * length];
        self.model.set_masked(inputs, field.values_mut(), &holes(self.model.description.outputs()), samples);
        self.prediction.put(first, time, field.values())?;
        if time == 0 && !self.labels.statics.is_empty() {
            let cells = length / job.inputs.shape()[1];
            let own = |input| self.labels.statics.iter().map(move |(index, _)| plane(input, *index, cells));
            let mut statics = Vec::from_iter(inputs.chunks(length).flat_map(own)).concat();
            let holes = holes(self.labels.statics.iter().map(|(_, channel)| channel));
            self.model.set_masked(inputs, &mut statics, &holes, samples);
            self.statics.put(first, 0, &statics)?;
        }
        self.put_refinement([first, time], &steps, difficulty, &out_of_reach)
    }

    /// Takes all of a frame but its field.
    pub(super) fn put_refinement(
        &mut self,
        [first, time]: [usize; 2],
        steps: &Array<u32>,
        difficulty: Option<Array>,
        out_of_reach: &[usize],
    ) -> io::Result<()> {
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

    /// Writes this many frames of every sample.
    pub fn save(mut self, archive: &mut Archive, frames: usize) -> io::Result<()> {
        let labels = &self.labels;
        let statics = Vec::from_iter(labels.statics.iter().map(|(_, channel)| channel.clone()));
        labels.write(archive, frames)?;
        if archive.kind() == Kind::NetCdf {
            let times = labels.times.as_ref().map(|_| frames);
            labels.write_channels(archive, (FIELDS, PREDICTION, &labels.outputs), times, |at, region| {
                self.prediction.read_region(at, region)
            })?;
            labels.write_channels(archive, (STATIC_FIELDS, STATIC, &statics), None, |at, region| {
                self.statics.read_region(at, region)
            })?;
        } else {
            self.prediction.drain(archive, PREDICTION, [labels.samples, frames], &[labels.samples, frames])?;
            labels.label_stacked(archive, PREDICTION, &["sample", "time"], ("channel", &labels.outputs))?;
            if !statics.is_empty() {
                self.statics.drain(archive, STATIC, [labels.samples, 1], &[labels.samples])?;
                labels.label_stacked(archive, STATIC, &["sample"], ("static_channel", &statics))?;
            }
        }

        let patch_axes = Vec::from_iter(labels.grid.iter().map(|axis| format!("patch_{}", axis.name)));
        for (name, &count) in patch_axes.iter().zip(self.steps.frame()) {
            archive.add_dimension(name, count, None)?;
        }
        if archive.kind() == Kind::NetCdf {
            archive.add_group(REFINEMENT)?;
        }
        let patches = Patches { labels, frames, axes: &patch_axes };
        patches.save(archive, "steps", self.steps)?;
        patches.save(archive, "difficulty", self.difficulty)?;
        self.out_of_reach.into_iter().try_for_each(|spool| patches.save(archive, "out_of_reach", spool))
    }
}

/// How the arrays are laid out that have a value for each patch, or one for all.
struct Patches<'a> {
    labels: &'a Labels,
    frames: usize,
    axes: &'a [String],
}

impl Patches<'_> {
    fn save<T: bytemuck::Pod + Stored>(&self, archive: &mut Archive, name: &str, spool: Spool<T>) -> io::Result<()> {
        let samples = self.labels.samples;
        let mut dimensions: Vec<&str> = self.labels.leading(archive.kind());
        let leading =
            Vec::from_iter(dimensions.iter().map(|&axis| if axis == "sample" { samples } else { self.frames }));
        dimensions.extend(self.axes.iter().take(spool.frame().len()).map(String::as_str));
        let name = if archive.kind() == Kind::NetCdf { &format!("{REFINEMENT}/{name}") } else { name };
        spool.drain(archive, name, [samples, self.frames], &leading)?;
        archive.attach(name, &dimensions)
    }
}

/// Masked cells go back to being missing in each channel that had its holes filled.
fn holes<'a>(channels: impl Iterator<Item = &'a Channel>) -> Vec<Option<f32>> {
    channels.map(|channel| channel.fill.map(|_| f32::NAN)).collect()
}

fn plane(input: &[f32], channel: usize, cells: usize) -> &[f32] {
    &input[channel * cells..][..cells]
}
