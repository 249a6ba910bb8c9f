//! How the channels of a model's input divide into past frames and static channels.

use super::Array;
use crate::error::Result;

/// An input holds `history` frames, oldest first, and then `statics` channels that never change, such as a mask.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InputLayout {
    /// The number of frames.
    pub history: usize,
    /// The number of static channels.
    pub statics: usize,
}

impl InputLayout {
    /// The input is one frame, and nothing else.
    pub const ONE_FRAME: Self = Self { history: 1, statics: 0 };

    /// The channels of an input whose frames have `frame_channels` each, unless that overflows.
    pub(crate) fn channels(self, frame_channels: usize) -> Option<usize> {
        frame_channels.checked_mul(self.history)?.checked_add(self.statics)
    }

    /// The smallest layout that holds both.
    pub(crate) fn union(self, other: Self) -> Self {
        Self { history: self.history.max(other.history), statics: self.statics.max(other.statics) }
    }

    /// The newest frame of one sample's input. A frame has `frame` values.
    pub(crate) fn newest(self, input: &[f32], frame: usize) -> &[f32] {
        &input[(self.history - 1) * frame..][..frame]
    }

    /// The newest frames and the first static channels of `[sample, channel, *space]`, as many as `narrower` has.
    pub(crate) fn narrow(self, inputs: &Array, narrower: Self) -> Result<Array> {
        let shape = inputs.shape();
        let cells: usize = shape[2..].iter().product();
        let frame_channels = (shape[1] - self.statics) / self.history;
        let first = self.history.saturating_sub(narrower.history) * frame_channels;
        let end = shape[1] - self.statics.saturating_sub(narrower.statics);
        let values = Vec::from_iter(inputs.rows().map(|input| &input[first * cells..end * cells])).concat();
        Array::new([&[shape[0], end - first], &shape[2..]].concat(), values)
    }

    /// Like [`Self::advance`], for a prediction that may end in channels that are not fed back.
    pub(crate) fn feed_back(self, inputs: &mut Array, prediction: &Array) {
        let samples = inputs.shape()[0];
        let cells: usize = inputs.shape()[2..].iter().product();
        let frame = (inputs.shape()[1] - self.statics) / self.history * cells;
        let newest = Vec::from_iter(prediction.rows().map(|row| &row[..frame])).concat();
        self.advance(inputs.values_mut(), &newest, samples);
    }

    /// Drops each sample's oldest frame from `inputs`, and appends its frame of `newest`.
    pub(crate) fn advance<T: Copy>(self, inputs: &mut [T], newest: &[T], samples: usize) {
        let frame = newest.len() / samples;
        let kept = (self.history - 1) * frame;
        for (input, newest) in inputs.chunks_mut(inputs.len() / samples).zip(newest.chunks(frame)) {
            input.copy_within(frame..frame + kept, 0);
            input[kept..][..frame].copy_from_slice(newest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYOUT: InputLayout = InputLayout { history: 3, statics: 2 };

    #[test]
    fn the_frames_move_along_and_the_static_channels_stay() {
        let mut inputs = [1, 2, 3, 8, 9, 11, 12, 13, 18, 19];
        LAYOUT.advance(&mut inputs, &[4, 14], 2);
        assert_eq!(inputs, [2, 3, 4, 8, 9, 12, 13, 14, 18, 19]);
    }

    #[test]
    fn a_narrower_layout_gets_the_newest_frames_and_the_first_static_channels() {
        let inputs = Array::new([2, 5, 1], vec![1.0, 2.0, 3.0, 8.0, 9.0, 11.0, 12.0, 13.0, 18.0, 19.0]).unwrap();
        let narrowed = LAYOUT.narrow(&inputs, InputLayout { history: 2, statics: 1 }).unwrap();
        assert_eq!(narrowed, Array::new([2, 3, 1], vec![2.0, 3.0, 8.0, 12.0, 13.0, 18.0]).unwrap());
    }
}
