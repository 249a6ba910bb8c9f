//! The errors on which rows can be matched. Each is a ratio of two sums, so that any part of the data has one.

use serde::Serialize;

use super::figures::precise_percent;
use super::statistics::{half_width, mean};
use crate::data::DataSet;
use crate::error::Result;

/// A greater relative error says only that its divisor is about zero.
const MAX_RATIO: f64 = 1e4;
/// The Well adds this to a variance, so that a constant field has a VRMSE.
const VARIANCE_FLOOR: f64 = 1e-7;
/// The increment error takes the channels' sizes from at most this many frames, spread evenly over the data.
const SIZED_FRAMES: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Metric {
    #[default]
    #[value(alias = "pooled")]
    PooledError,
    Error,
    IncrementError,
    Mse,
    Rmse,
    Nrmse,
    Vrmse,
}

impl Metric {
    pub fn name(self) -> &'static str {
        ["pooled error", "relative L2 error", "increment error", "MSE", "RMSE", "nRMSE", "VRMSE"][self as usize]
    }

    /// The others are shares, and are shown in per cent.
    pub fn has_units(self) -> bool {
        matches!(self, Self::Mse | Self::Rmse)
    }

    pub fn show(self, value: f64) -> String {
        if self.has_units() { format!("{value:.2e}") } else { precise_percent(value) }
    }

    /// The metric is the ratio of its two sums to this power.
    pub fn power(self) -> f64 {
        if self == Self::PooledError { 0.5 } else { 1.0 }
    }

    /// Returns the metric over some draws, unless it is undefined.
    pub fn of(self, draws: &[Sums]) -> Option<f64> {
        let [above, below] = self.terms(draws).map(|terms| terms.iter().sum::<f64>());
        Some((above / below).powf(self.power())).filter(|value| value.is_finite())
    }

    /// Returns the 95% interval of [`Self::of`].
    pub fn interval(self, draws: &[Sums]) -> Option<[f64; 2]> {
        let value = self.of(draws)?;
        let [above, below] = self.terms(draws);
        let reach = half_width(&[(self.power(), above), (-self.power(), below)])?.exp();
        Some([value / reach, value * reach])
    }

    /// Returns each draw's part of the dividend, and of the divisor.
    pub fn terms(self, draws: &[Sums]) -> [Vec<f64>; 2] {
        [0, 1].map(|side| draws.iter().map(|draw| draw.terms[self as usize][side]).collect())
    }
}

/// Divides an error by a size, unless that is about zero.
pub fn relative(error: f64, size: f64) -> Option<f64> {
    Some(error / size).filter(|&ratio| ratio <= MAX_RATIO)
}

/// Means over the cells of one channel of one frame, or the sums of those over many frames.
#[derive(Clone, Copy, Default)]
pub struct Moments {
    pub squared_error: f64,
    /// The square of the error's mean, which is the error of a conserved sum.
    pub squared_bias: f64,
    pub squared_truth: f64,
    pub variance: f64,
}

impl Moments {
    pub fn of(found: &[f32], truth: &[f32]) -> Self {
        let centre = mean_over(truth, truth, |value, _| value);
        let variance = mean_over(truth, truth, |value, _| (value - centre).powi(2));
        Self {
            squared_error: mean_square(found, truth),
            squared_bias: mean_over(found, truth, |found, truth| found - truth).powi(2),
            squared_truth: variance + centre * centre,
            variance,
        }
    }

    pub fn nrmse(self) -> Option<f64> {
        relative(self.squared_error.sqrt(), self.squared_truth.sqrt())
    }

    /// It takes the unbiased variance, which a grid of one cell does not have.
    pub fn vrmse(self, cells: usize) -> Option<f64> {
        let variance = self.variance * cells as f64 / (cells as f64 - 1.0);
        (cells > 1).then(|| (self.squared_error / (variance + VARIANCE_FLOOR)).sqrt())
    }

    /// Returns the relative L2 error of a frame with these channels.
    pub fn relative_l2(channels: &[Self]) -> Option<f64> {
        let norm = |square: fn(&Self) -> f64| channels.iter().map(square).sum::<f64>().sqrt();
        relative(norm(|one| one.squared_error), norm(|one| one.squared_truth))
    }

    /// A channel whose cells differ only by rounding has no size.
    fn is_constant(self) -> bool {
        self.variance <= f64::from(f32::EPSILON).powi(2) * self.squared_truth
    }
}

fn mean_over(first: &[f32], second: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    first.iter().zip(second).map(|(&a, &b)| term(a.into(), b.into())).sum::<f64>() / first.len() as f64
}

fn mean_square(found: &[f32], truth: &[f32]) -> f64 {
    mean_over(found, truth, |found, truth| (found - truth).powi(2))
}

/// One row's errors, summed over some predicted frames.
#[derive(Clone, Default)]
pub struct Sums {
    /// The dividend and the divisor of each [`Metric`]. An undefined term is NaN. [`Pooling`] fills in the first.
    terms: [[f64; 2]; 7],
    pub channels: Vec<Moments>,
    /// Each channel's squared change from the frame before.
    changes: Vec<f64>,
}

impl Sums {
    /// Scores one `[channel, *space]` frame. A steady problem has no frame `before`. `weights` has an entry for each
    /// channel, from [`increment_weights`].
    pub fn of(found: &[f32], truth: &[f32], before: Option<&[f32]>, weights: &[f64]) -> Self {
        let cells = truth.len() / weights.len();
        let channels = Vec::from_iter(found.chunks(cells).zip(truth.chunks(cells)).map(|(a, b)| Moments::of(a, b)));
        let earlier = before.unwrap_or(truth).chunks(cells);
        let mut changes = Vec::from_iter(earlier.zip(truth.chunks(cells)).map(|(a, b)| mean_square(a, b)));
        // A diagnostic is no part of the frame before, so its spread stands for its change.
        changes.extend(channels[changes.len()..].iter().map(|one| one.variance));
        let error = weighted(weights, channels.iter().map(|one| one.squared_error)).sqrt();
        let change = weighted(weights, changes.iter().copied()).sqrt();

        let once = |figure: Option<f64>| [figure.unwrap_or(f64::NAN), 1.0];
        let over_channels = |figure: &dyn Fn(Moments) -> Option<f64>| {
            once(channels.iter().map(|&one| figure(one)).sum::<Option<f64>>().map(|sum| sum / weights.len() as f64))
        };
        let terms = [
            [0.0; 2],
            once(Moments::relative_l2(&channels)),
            if change > 0.0 { once(relative(error, change)) } else { [0.0; 2] },
            over_channels(&|one| Some(one.squared_error)),
            over_channels(&|one| Some(one.squared_error.sqrt())),
            over_channels(&Moments::nrmse),
            over_channels(&|one| one.vrmse(cells)),
        ];
        Self { terms, channels, changes }
    }

    pub fn add(&mut self, more: &Self) {
        self.channels.resize(more.channels.len(), Moments::default());
        self.changes.resize(more.changes.len(), 0.0);
        self.terms.as_flattened_mut().iter_mut().zip(more.terms.as_flattened()).for_each(|(sum, more)| *sum += more);
        self.changes.iter_mut().zip(&more.changes).for_each(|(sum, more)| *sum += more);
        for (sums, more) in self.channels.iter_mut().zip(&more.channels) {
            sums.squared_error += more.squared_error;
            sums.squared_bias += more.squared_bias;
            sums.squared_truth += more.squared_truth;
            sums.variance += more.variance;
        }
    }

    pub fn total<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut total = Self::default();
        parts.into_iter().for_each(|part| total.add(part));
        total
    }
}

fn weighted(weights: &[f64], squares: impl Iterator<Item = f64>) -> f64 {
    squares.zip(weights).map(|(square, weight)| square * weight).sum()
}

/// How the pooled error adds up channels. It is known only once every frame has been seen.
#[derive(Clone, Default)]
pub struct Pooling {
    /// One over each channel's variance within a frame, to which a faint frame adds nothing.
    pub weights: Vec<f64>,
    /// The divisor is the change over a frame. Otherwise it is the truth's spread.
    over_change: bool,
}

impl Pooling {
    /// `totals` has each row's sums over the same frames. A channel counts for nothing if it is constant, or if it is
    /// about zero beside the error of even the best row.
    pub fn of(totals: &[Sums], over_change: bool) -> Self {
        let weight = |(channel, moments): (usize, &Moments)| {
            let least = totals.iter().map(|row| row.channels[channel].squared_error).fold(f64::INFINITY, f64::min);
            let counts = !moments.is_constant() && relative(least.sqrt(), moments.variance.sqrt()).is_some();
            if counts { moments.variance.recip() } else { 0.0 }
        };
        let channels = totals.iter().take(1).flat_map(|row| &row.channels);
        Self { weights: channels.enumerate().map(weight).collect(), over_change }
    }

    pub fn applied(&self, sums: &Sums) -> Sums {
        let error = weighted(&self.weights, sums.channels.iter().map(|one| one.squared_error));
        let divisor = match self.over_change {
            true => weighted(&self.weights, sums.changes.iter().copied()),
            false => weighted(&self.weights, sums.channels.iter().map(|one| one.variance)),
        };
        let mut pooled = sums.clone();
        pooled.terms[Metric::PooledError as usize] = [error, divisor];
        pooled
    }
}

/// Returns one over each channel's variance in the data, as the increment error weighs them. A constant channel counts
/// for nothing, and so does each channel of a steady problem.
pub fn increment_weights(data: &mut DataSet) -> Result<Vec<f64>> {
    if let Some(channels) = data.target_channels() {
        return Ok(vec![0.0; channels]);
    }
    let all = data.samples() * data.frames();
    let count = all.min(SIZED_FRAMES);
    let mut means = vec![Vec::new(); data.channels()];
    let mut variances = means.clone();
    for index in (0..count).map(|taken| (2 * taken + 1) * all / (2 * count)) {
        let sample = index / data.frames();
        let time = index % data.frames();
        let frame = data.read(sample..sample + 1, time..time + 1)?;
        for (channel, values) in frame.values().chunks(frame.values().len() / data.channels()).enumerate() {
            means[channel].push(mean_over(values, values, |value, _| value));
            variances[channel].push(Moments::of(values, values).variance);
        }
    }
    let weight = |(means, variances): (&Vec<f64>, &Vec<f64>)| {
        let centre = mean(means);
        let variance = mean(variances) + mean(&Vec::from_iter(means.iter().map(|own| (own - centre).powi(2))));
        let whole = Moments { variance, squared_truth: centre * centre, ..Moments::default() };
        if whole.is_constant() { 0.0 } else { variance.recip() }
    };
    let mut weights = Vec::from_iter(means.iter().zip(&variances).map(weight));
    // Diagnostics have no increment.
    weights.resize(data.channel_names().len(), 0.0);
    Ok(weights)
}
