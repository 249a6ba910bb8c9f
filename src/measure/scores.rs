//! Relative L2 error and the metrics of PDEBench and The Well, as sums that can be merged. `docs/measuring.md` defines
//! each.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::errors::Moments;
use super::spectrum::Spectrum;
use crate::domain::Array;
use crate::error::{Result, ensure};

/// The wavenumbers of fRMSE's low, middle and high bands.
const BANDS: [Range<usize>; 3] = [0..4, 4..12, 12..usize::MAX];

/// Sums over samples, for each predicted frame and channel. Shards of a data set merge into the scores of the whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scores {
    /// `[channel, *space]`, once something has been added.
    shape: Vec<usize>,
    frames: Vec<Frame>,
}

/// A sum of relative errors is `None` once a truth was about zero.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Frame {
    samples: u64,
    relative_l2: Option<f64>,
    channels: Vec<Channel>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Channel {
    rms: f64,
    relative_rms: Option<f64>,
    /// A grid of one cell has no variance.
    variance_scaled_rms: Option<f64>,
    squared_mean: f64,
    largest: f64,
    boundary_rms: f64,
    /// The error's power, by wavenumber.
    power: Vec<f64>,
}

/// Means over the frames and the channels. A figure that is undefined is `None`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    /// The mean relative L2 error of a frame, with its channels together.
    pub relative_l2: Option<f64>,
    /// The relative L2 error of each predicted frame.
    pub relative_l2_by_frame: Vec<Option<f64>>,
    /// The root mean square error.
    pub rmse: f64,
    /// The root mean square error over the truth's root mean square.
    pub nrmse: Option<f64>,
    /// The error of the conserved mean.
    pub crmse: f64,
    /// The largest error of any cell of any sample.
    pub max_error: f64,
    /// The error on the boundary's cells.
    pub brmse: f64,
    /// The error's spectrum at wavenumbers under 4.
    pub frmse_low: Option<f64>,
    /// The error in the wavenumbers from 4 to 11.
    pub frmse_mid: Option<f64>,
    /// The error in the wavenumbers from 12 up.
    pub frmse_high: Option<f64>,
    /// The Well's metric: the root mean square error over the truth's standard deviation in space.
    pub vrmse: Option<f64>,
    /// The same figures for each channel alone.
    pub channels: Vec<ChannelSummary>,
}

/// Means over the frames.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChannelSummary {
    pub name: String,
    pub rmse: Option<f64>,
    pub nrmse: Option<f64>,
    pub vrmse: Option<f64>,
}

impl Scores {
    /// Adds one frame of each sample, as `[sample, channel, *space]`. Frames come in order, and are finite.
    pub fn add_frame(&mut self, time: usize, prediction: &Array, truth: &Array) -> Result<()> {
        self.take_shape(&truth.shape()[1..])?;
        let grid = &truth.shape()[2..];
        let cells = grid.iter().product();
        let boundary = boundary(grid);
        let mut spectrum = Spectrum::new(grid);
        for (found, truth) in prediction.rows().zip(truth.rows()) {
            let each = || found.chunks(cells).zip(truth.chunks(cells));
            let moments = Vec::from_iter(each().map(|(found, truth)| Moments::of(found, truth)));
            let channel = |((found, truth), &moments)| Channel::of(found, truth, moments, &boundary, &mut spectrum);
            let channels = each().zip(&moments).map(channel).collect();
            self.absorb(time, &Frame { samples: 1, relative_l2: Moments::relative_l2(&moments), channels });
        }
        Ok(())
    }

    /// Takes in the samples that `other` has seen.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        if !other.frames.is_empty() {
            self.take_shape(&other.shape)?;
        }
        other.frames.iter().enumerate().for_each(|(time, frame)| self.absorb(time, frame));
        Ok(())
    }

    /// There is none until something has been added. `names` are those of the channels.
    pub fn summary(&self, names: &[String]) -> Option<Summary> {
        let each = || self.frames.iter().flat_map(|frame| frame.channels.iter().map(|one| (one, frame.samples as f64)));
        let over_all =
            |figure: &dyn Fn(&Channel, f64) -> Option<f64>| mean(each().map(|(one, count)| figure(one, count)));
        let [frmse_low, frmse_mid, frmse_high] = BANDS.map(|band| {
            over_all(&|one, count| {
                mean(one.power.iter().take(band.end).skip(band.start).map(|power| Some((power / count).sqrt())))
            })
        });
        let by_frame = Vec::from_iter(self.frames.iter().map(|frame| Some(frame.relative_l2? / frame.samples as f64)));
        Some(Summary {
            relative_l2: mean(by_frame.iter().copied()),
            relative_l2_by_frame: by_frame,
            rmse: over_all(&|one, count| Some(one.rms / count))?,
            nrmse: over_all(&|one, count| Some(one.relative_rms? / count)),
            crmse: over_all(&|one, count| Some((one.squared_mean / count).sqrt()))?,
            max_error: over_all(&|one, _| Some(one.largest))?,
            brmse: over_all(&|one, count| Some(one.boundary_rms / count))?,
            frmse_low,
            frmse_mid,
            frmse_high,
            vrmse: over_all(&|one, count| Some(one.variance_scaled_rms? / count)),
            channels: (0..self.shape[0]).zip(names).map(|(channel, name)| self.of_channel(channel, name)).collect(),
        })
    }

    fn of_channel(&self, channel: usize, name: &str) -> ChannelSummary {
        let over_frames = |sum: fn(&Channel) -> Option<f64>| {
            mean(self.frames.iter().map(|frame| Some(sum(&frame.channels[channel])? / frame.samples as f64)))
        };
        ChannelSummary {
            name: name.to_owned(),
            rmse: over_frames(|one| Some(one.rms)),
            nrmse: over_frames(|one| one.relative_rms),
            vrmse: over_frames(|one| one.variance_scaled_rms),
        }
    }

    fn take_shape(&mut self, shape: &[usize]) -> Result<()> {
        let same = self.frames.is_empty() || self.shape == shape;
        ensure!(same, Input, "frames of the shape {shape:?} cannot join scores of the shape {:?}", self.shape);
        self.shape = shape.to_vec();
        Ok(())
    }

    fn absorb(&mut self, time: usize, more: &Frame) {
        let Some(frame) = self.frames.get_mut(time) else { return self.frames.push(more.clone()) };
        let plus = |sum: Option<f64>, more: Option<f64>| Some(sum? + more?);
        frame.samples += more.samples;
        frame.relative_l2 = plus(frame.relative_l2, more.relative_l2);
        for (sums, more) in frame.channels.iter_mut().zip(&more.channels) {
            sums.rms += more.rms;
            sums.relative_rms = plus(sums.relative_rms, more.relative_rms);
            sums.variance_scaled_rms = plus(sums.variance_scaled_rms, more.variance_scaled_rms);
            sums.squared_mean += more.squared_mean;
            sums.largest = sums.largest.max(more.largest);
            sums.boundary_rms += more.boundary_rms;
            sums.power.iter_mut().zip(&more.power).for_each(|(sum, more)| *sum += more);
        }
    }
}

impl Channel {
    fn of(found: &[f32], truth: &[f32], moments: Moments, boundary: &[usize], spectrum: &mut Spectrum) -> Self {
        let errors =
            Vec::from_iter(found.iter().zip(truth).map(|(&found, &truth)| f64::from(found) - f64::from(truth)));
        let on_boundary: f64 = boundary.iter().map(|&cell| errors[cell].powi(2)).sum();
        Self {
            rms: moments.squared_error.sqrt(),
            variance_scaled_rms: moments.vrmse(truth.len()),
            relative_rms: moments.nrmse(),
            squared_mean: moments.squared_bias,
            largest: errors.iter().fold(0.0, |largest, error| error.abs().max(largest)),
            boundary_rms: (on_boundary / boundary.len() as f64).sqrt(),
            power: spectrum.power(&errors),
        }
    }
}

/// The cells of each of the grid's faces. A cell that lies on two faces comes twice.
fn boundary(grid: &[usize]) -> Vec<usize> {
    let cells: usize = grid.iter().product();
    let faces = (0..grid.len()).flat_map(|axis| [(axis, 0), (axis, grid[axis] - 1)]);
    let on_face = |(axis, place): (usize, usize)| {
        let stride: usize = grid[axis + 1..].iter().product();
        (place * stride..cells).step_by(stride * grid[axis]).flat_map(move |first| first..first + stride)
    };
    faces.flat_map(on_face).collect()
}

/// There is no mean of no values, or of an undefined one.
fn mean(values: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    let values: Vec<f64> = values.collect::<Option<_>>()?;
    (!values.is_empty()).then(|| super::statistics::mean(&values))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Stream;

    #[test]
    fn shards_that_travel_as_json_merge_into_the_scores_of_the_whole() {
        let field = |stream| Array::new([15, 2, 30, 28], Stream::new(1, stream).around(0.0, 1.0, 25_200)).unwrap();
        let found = field(0);
        let truth = field(1);
        let mut whole = Scores::default();
        let mut merged = Scores::default();
        whole.add_frame(0, &found, &truth).unwrap();
        for rows in [0..1, 1..15] {
            let mut shard = Scores::default();
            shard.add_frame(0, &found.take_rows(rows.clone()), &truth.take_rows(rows)).unwrap();
            merged.merge(&serde_json::from_str(&serde_json::to_string(&shard).unwrap()).unwrap()).unwrap();
        }
        merged.merge(&Scores::default()).unwrap();
        let [whole, parts] = [&whole, &merged].map(|scores| serde_json::json!(scores.summary(&[])));
        for (name, expected) in whole.as_object().unwrap().iter().filter(|(_, figure)| !figure.is_array()) {
            assert!((parts[name].as_f64().unwrap() / expected.as_f64().unwrap() - 1.0).abs() < 1e-12, "{name}");
        }
        let other = Array::new([1, 1, 2], vec![1.0; 2]).unwrap();
        assert!(merged.add_frame(0, &other, &other).is_err() && Scores::default().summary(&[]).is_none());
    }
}
