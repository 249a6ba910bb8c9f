//! Notices an input that is far from a model's training data, as one in other units or one that is still packed is.

use super::Model;
use super::description::Channel;
use super::equation::Equation;
use super::manifest::Manifest;

/// A value is far outside a range when it passes it by this many times the range's width.
const FAR: f64 = 2.0;
/// A channel is far too small when its mean is nearer to zero than this share of its least size in training.
const SMALL: f64 = 0.25;
/// Training kept a channel away from zero if its least size was at least this share of its greatest.
const AWAY_FROM_ZERO: f64 = 1e-3;
/// The values that are compared or added side by side, so that the compiler can vectorise the pass.
const LANES: usize = 16;
/// The values that are summed in f32 before their sum is widened.
const RUN: usize = 4096;

/// What one pass over a channel of one sample finds. The mean is not finite if any value is not.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub least: f64,
    pub greatest: f64,
    pub mean: f64,
}

impl Summary {
    pub fn of(values: &[f32]) -> Self {
        let mut least = [f32::INFINITY; LANES];
        let mut greatest = [f32::NEG_INFINITY; LANES];
        let mut total = 0.0;
        for run in values.chunks(RUN) {
            let mut sums = [0.0_f32; LANES];
            let mut take = |group: &[f32]| {
                for (lane, &value) in group.iter().enumerate() {
                    least[lane] = if value < least[lane] { value } else { least[lane] };
                    greatest[lane] = if value > greatest[lane] { value } else { greatest[lane] };
                    sums[lane] += value;
                }
            };
            let (groups, rest) = run.as_chunks::<LANES>();
            groups.iter().for_each(|group| take(group));
            take(rest);
            total += sums.into_iter().map(f64::from).sum::<f64>();
        }
        Self {
            least: least.into_iter().fold(f32::INFINITY, f32::min).into(),
            greatest: greatest.into_iter().fold(f32::NEG_INFINITY, f32::max).into(),
            mean: total / values.len() as f64,
        }
    }
}

impl Model {
    /// What the description says of each channel of an input.
    pub(crate) fn input_channels(&self) -> impl Iterator<Item = &Channel> + Clone {
        let frames = self.description.frames(self.channels());
        self.description.inputs(frames).into_iter().map(|index| &self.description.channels[index])
    }

    /// Says how a channel of the input lies far outside the training data, if it does and the model knows that data.
    pub(crate) fn far_outside(&self, index: usize, channel: &Channel, found: Summary) -> Option<String> {
        let [least, greatest] = channel.range?;
        // A constant channel has no width, so its size stands in.
        let width = if least < greatest { greatest - least } else { greatest.abs() };
        let is_large = found.least < least - FAR * width || found.greatest > greatest + FAR * width;
        let (nearest, farthest, mean) =
            if greatest < 0.0 { (-greatest, -least, -found.mean) } else { (least, greatest, found.mean) };
        let is_small = nearest > AWAY_FROM_ZERO * farthest && mean < SMALL * nearest;
        (is_large || is_small).then(|| {
            let name = channel.name.as_ref().map_or(format!("channel {index}"), |name| format!("`{name}`"));
            let [low, high, least, greatest] = [found.least, found.greatest, least, greatest].map(shown);
            format!(
                "{name} runs from {low} to {high} in the input, far outside the {least} to {greatest} that {} was \
                 trained on; check its units",
                self.name()
            )
        })
    }
}

/// A number for a message, to the digits of an f32, and with an exponent if it is very large or small.
pub fn shown(value: f64) -> String {
    format!("{:?}", value as f32).trim_end_matches(".0").to_owned()
}

/// Gives a shipped model the sizes and ranges of its equation's family of problems, which its file does not hold.
pub(super) fn describe_family(manifest: &mut Manifest) {
    let has_channels = manifest.field.as_ref().is_some_and(|field| !field.channels.is_empty());
    let Some(equation) = manifest.equation.filter(|_| !has_channels && !manifest.synthetic) else { return };
    // The root mean square and the range of each channel in a sample of the family. Some files have their own ranges.
    let channels: &[(f64, Option<[f64; 2]>)] = match equation {
        Equation::Burgers { .. } => &[(0.55, Some([-1.2, 1.2]))],
        Equation::Darcy { .. } => &[(0.007, Some([0.0, 0.016])), (8.8, Some([3.0, 12.0]))],
        Equation::NavierStokes { .. } => &[(0.67, Some([-9.0, 9.0]))],
        Equation::ShallowWater { .. } => &[
            (1.0, Some([0.2, 2.2])),
            (0.065, Some([-0.6, 0.6])),
            (0.065, Some([-0.6, 0.6])),
            (0.14, Some([-0.4, 0.4])),
        ],
        Equation::Kdv { .. } => &[(0.62, Some([-1.6, 4.0]))],
        Equation::Ks { .. } => &[(1.2, Some([-3.3, 3.3]))],
        Equation::Euler {} => &[(1.1, None), (0.17, None), (0.17, None), (2.9, None)],
        Equation::Euler3d {} => &[(1.0, None), (0.05, None), (0.05, None), (0.05, None), (2.5, None)],
        Equation::PotentialFlow {} => {
            &[(0.95, None), (0.6, None), (0.6, None), (0.6, None), (0.58, None), (0.58, None), (0.58, None)]
        }
    };
    let field = manifest.field.get_or_insert_default();
    field.channels = equation.description(&manifest.grid).channels;
    for (channel, &(size, range)) in field.channels.iter_mut().zip(channels) {
        (channel.size, channel.range) = (Some(size), range);
    }
}
