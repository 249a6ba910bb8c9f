//! One request, rolled out into a trajectory that is held whole.

use super::forcing::Forcing;
use super::request::Rolling;
use super::{Engine, Prediction, Request};
use crate::domain::{Array, pieces};
use crate::error::{Error, Result, ensure};

impl Engine {
    /// Predicts `frames` frames, each from those before it. The arrays of the result have a time axis after the
    /// samples, so its field is `[sample, time, channel, *space]`.
    ///
    /// The input stays on the device from the first frame to the last. If the model takes past frames, each prediction
    /// replaces the oldest, and static channels stay as they are.
    pub fn rollout(&mut self, request: &Request<'_>, frames: usize) -> Result<Prediction> {
        self.forced_rollout(request, frames, &[])
    }

    /// A rollout in which each named forcing channel or parameter is given anew for each frame. Its values are
    /// `[time]`, `[sample, time]`, or for a channel also either of those and the grid. The first takes the place of
    /// the request's.
    ///
    /// With a forcing, a diagnostic or a mask, the input passes through the host between frames.
    pub fn forced_rollout(
        &mut self,
        request: &Request<'_>,
        frames: usize,
        forcing: &[(&str, &Array)],
    ) -> Result<Prediction> {
        let shape = self.model.field_kind().full_shape(request.input.shape(), &["sample"])?;
        let named = |&(name, values): &(&str, &Array)| Forcing::named(&self.model, name, values, shape[0], &shape[2..]);
        let forcing: Vec<_> = forcing.iter().map(named).collect::<Result<_>>()?;
        self.trajectory(request, frames, &forcing)
    }

    pub(crate) fn trajectory(
        &mut self,
        request: &Request<'_>,
        frames: usize,
        forcing: &[Forcing],
    ) -> Result<Prediction> {
        ensure!(frames > 0, Input, "a rollout needs at least one frame");
        let every = request.every;
        ensure!(frames.is_multiple_of(every), Input, "`every` is {every}, which does not divide the {frames} frames");
        let numbered = u32::try_from(frames).is_ok_and(|frames| request.time_index.checked_add(frames).is_some());
        ensure!(numbered, Input, "a rollout's frames are numbered up to {}, and this one passes that", u32::MAX);
        let first_frame_alone = request.initial.is_some() || request.truth.is_some();
        ensure!(!first_frame_alone, Input, "an initial prediction or a truth is for one frame, and not for a rollout");

        // A forcing takes the place of a part of the input, so that is looked at only with the first frame.
        let rolling = Rolling { follows: !forcing.is_empty(), ..request.rolling };
        let resolved = self.resolve(&request.clone().rolling(rolling))?;
        let validated = &resolved.validated;
        let samples = validated.specification.samples;
        let layout = self.model.input_layout();
        self.model.check_rollout(frames, layout, &validated.specification.grid)?;
        let frame_shape = self.model.frame_shape(&validated.specification.grid)?;
        let over_time = |shape: &[usize]| [&[samples, frames / every], shape].concat();
        let mut whole = Prediction {
            field: Array::zeros(over_time(&frame_shape))?,
            steps: Array::zeros(over_time(&validated.patch_shape[1..]))?,
            difficulty: None,
            out_of_reach: Vec::new(),
            warnings: validated.warnings.clone(),
        };

        if self.stays_on_device(request, forcing)? {
            for rows in pieces(0..samples, self.fitting(&validated.specification, resolved.is_divisible())?) {
                let mut batch = resolved.batch(rows.clone());
                let mut field = Array::zeros([&[rows.len()], &frame_shape[..]].concat())?;
                batch.is_kept = frames > 1;
                for time in 0..frames {
                    if (self.interrupted)() {
                        return Err(Error::interrupted());
                    }
                    let frame = self.run(&batch, field.values_mut()).map_err(|error| at_frame(error, time))?;
                    let frame = frame.with_field(field);
                    whole.place(rows.start, (time, every), &frame);
                    field = frame.field;
                    batch.feeds_back = Some(layout);
                    batch.control.time += 1;
                }
            }
        } else {
            self.step_on_host(request, (frames, layout), forcing, |time, frame| {
                frame.map(|frame| whole.place(0, (time, every), &frame)).map_err(|error| at_frame(error, time))
            })?;
        }
        whole.out_of_reach.sort_unstable();
        whole.out_of_reach.dedup();
        Ok(whole)
    }
}

impl Prediction {
    /// Takes one frame of the samples from `first` on, if it is one of those that are kept.
    fn place(&mut self, first: usize, (time, every): (usize, usize), frame: &Self) {
        self.out_of_reach.extend(frame.out_of_reach.iter().map(|sample| first + sample));
        frame.note_warnings(&mut self.warnings);
        if !(time + 1).is_multiple_of(every) {
            return;
        }
        let time = time / every;
        place(&mut self.field, first, time, &frame.field);
        place(&mut self.steps, first, time, &frame.steps);
        if let Some(difficulty) = &frame.difficulty {
            place(self.difficulty.get_or_insert_with(|| self.steps.map(|_| 0.0)), first, time, difficulty);
        }
    }
}

fn at_frame(error: Error, time: usize) -> Error {
    match error {
        Error::Numerical(cause) => Error::Numerical(format!("at frame {}, {cause}", time + 1)),
        other => other,
    }
}

/// Copies one frame of the samples from `first` on into `[sample, time, ..]`.
fn place<T: Copy>(whole: &mut Array<T>, first: usize, time: usize, frame: &Array<T>) {
    let frames = whole.shape()[1];
    for (sample, row) in (first..).zip(frame.rows()) {
        whole.values_mut()[(sample * frames + time) * row.len()..][..row.len()].copy_from_slice(row);
    }
}
