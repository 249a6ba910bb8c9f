//! Notices an input that is in other units than a model's training data, or is still packed.

use super::Model;

/// Only this many values of each channel are looked at, so that the check costs a prediction nothing.
const PROBES: usize = 251;
/// A value is far outside a range when it passes it by this many times the range's width.
const FAR: f64 = 10.0;

impl Model {
    /// A warning, if the model records the range of its training data and `input` lies far outside it.
    pub(crate) fn magnitude_warning(&self, input: &[f32], cells: usize) -> Option<String> {
        let ranges = &self.manifest.input_ranges;
        let samples = input.len() / (cells * self.channels());
        ranges.iter().enumerate().find_map(|(channel, &[least, greatest])| {
            // A constant channel has no width, so its size stands in.
            let width = if least < greatest { greatest - least } else { greatest.abs() };
            let mut probes = (0..PROBES).map(|probe| {
                let place = probe * samples * cells / PROBES;
                f64::from(input[(place / cells * ranges.len() + channel) * cells + place % cells])
            });
            probes.any(|value| value < least - FAR * width || value > greatest + FAR * width).then(|| {
                format!(
                    "channel {channel} of the input is far outside {least} to {greatest}, the range that {} was \
                     trained on; check its units",
                    self.name()
                )
            })
        })
    }
}
