//! The increment error: a prediction's error relative to the true change over the frame.
//!
//! Relative to the field itself, a large quiet domain would make any model look good.

use super::statistics::mean;
use crate::data::DataSet;
use crate::domain::{Array, InputLayout};
use crate::error::Result;

/// The channels' sizes are taken from at most this many frames, spread evenly over the data.
const SIZED_FRAMES: usize = 32;

/// One over each channel's variance in the data. A constant channel counts for nothing.
#[derive(Clone)]
pub struct ChannelWeights(Vec<f64>);

impl ChannelWeights {
    /// A steady problem has no increment, and so no weights.
    pub fn of(data: &mut DataSet) -> Result<Option<Self>> {
        if data.is_steady() {
            return Ok(None);
        }
        let all = data.samples() * data.frames();
        let count = all.min(SIZED_FRAMES);
        let mut moments = vec![Vec::new(); data.channels()];
        for index in (0..count).map(|taken| (2 * taken + 1) * all / (2 * count)) {
            let (sample, time) = (index / data.frames(), index % data.frames());
            let frame = data.read(sample..sample + 1, time..time + 1)?;
            let channels = frame.values().chunks(frame.values().len() / moments.len());
            channels.zip(&mut moments).for_each(|(values, moments)| moments.push(mean_and_variance(values)));
        }
        let weight = |frames: &Vec<[f64; 2]>| {
            let centre = mean(&Vec::from_iter(frames.iter().map(|[mean, _]| *mean)));
            let variance = mean(&Vec::from_iter(frames.iter().map(|[mean, own]| own + (mean - centre).powi(2))));
            if variance.sqrt() > f64::from(f32::EPSILON) * centre.abs() { variance.recip() } else { 0.0 }
        };
        Ok(Some(Self(moments.iter().map(weight).collect())))
    }

    /// Returns the error of each sample of `[sample, channel, *space]` arrays. The change is that since the newest
    /// frame of `before`. The error of a frame that does not change is not finite.
    pub fn errors(&self, found: &Array, truth: &Array, before: &Array, layout: InputLayout) -> Vec<f64> {
        let error = |((found, truth), before): ((&[f32], &[f32]), &[f32])| {
            (self.squares(found, truth) / self.squares(layout.newest(before, truth.len()), truth)).sqrt()
        };
        found.rows().zip(truth.rows()).zip(before.rows()).map(error).collect()
    }

    fn squares(&self, one: &[f32], other: &[f32]) -> f64 {
        let cells = one.len() / self.0.len();
        let of_channel = |((one, other), weight): ((&[f32], &[f32]), &f64)| {
            weight * one.iter().zip(other).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum::<f64>()
        };
        one.chunks(cells).zip(other.chunks(cells)).zip(&self.0).map(of_channel).sum()
    }
}

/// The mean of some relative errors. Those that are undefined, as between two equal frames, are left out.
#[derive(Clone, Copy, Default)]
pub struct MeanError {
    sum: f64,
    count: usize,
}

impl MeanError {
    pub fn add(&mut self, errors: &[f64]) {
        for error in errors.iter().filter(|error| error.is_finite()) {
            self.sum += error;
            self.count += 1;
        }
    }

    pub fn get(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

fn mean_and_variance(values: &[f32]) -> [f64; 2] {
    let average = |term: &dyn Fn(f64) -> f64| values.iter().map(|&x| term(x.into())).sum::<f64>() / values.len() as f64;
    let centre = average(&|value| value);
    [centre, average(&|value| (value - centre).powi(2))]
}
