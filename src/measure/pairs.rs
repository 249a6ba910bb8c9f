//! The truth that a model is measured on, and its pairs of an input and the next frame, a piece at a time.

use std::ops::Range;

use super::increment::ChannelWeights;
use super::solved::{self, SEED, SpreadPairs};
use super::test_set::TestSet;
use crate::data::{DataSet, PIECE_VALUES};
use crate::domain::{Array, pieces};
use crate::error::Result;
use crate::model::Model;
use crate::model::equation::Equation;
use crate::pde::Frames;
use crate::random::Stream;

pub struct Pairs {
    data: DataSet,
    count: usize,
    /// The pairs that are held at once.
    piece: usize,
    /// Sample j of the data comes from trajectory j modulo this.
    trajectories: usize,
    weights: Option<ChannelWeights>,
    pub warnings: Vec<String>,
}

/// Some trajectories, and the place of each pair in them.
struct Piece {
    samples: Range<usize>,
    starts: Range<usize>,
    /// The numbers that the pairs which are taken have in the whole set.
    taken: Range<usize>,
}

impl Pairs {
    /// At most `limit` of a file's, spread evenly over it.
    pub fn new(mut data: DataSet, limit: usize) -> Result<Self> {
        let channels = data.input_channels().max(data.target_channels().unwrap_or(0));
        Ok(Self {
            count: limit.min(data.samples() * data.steps()),
            piece: (PIECE_VALUES / channels / data.grid().iter().product::<usize>()).max(1),
            trajectories: data.samples(),
            weights: ChannelWeights::of(&mut data)?,
            warnings: data.warnings().to_vec(),
            data,
        })
    }

    /// The equation's own, or at most `limit` of them. Those of a small family are one piece.
    pub fn built_in(model: &Model, equation: Equation, limit: Option<usize>) -> Result<Self> {
        if let Frames::Fixed(frames) = equation.family().frames {
            let limit = limit.unwrap_or(usize::MAX);
            let data = solved::trajectories(model, equation, limit.div_ceil(frames), frames)?;
            return Ok(Self { piece: usize::MAX, warnings: Vec::new(), ..Self::new(data, limit)? });
        }
        let SpreadPairs { data, trajectories, warning } = SpreadPairs::new(model, equation, limit)?;
        Ok(Self { trajectories, warnings: Vec::from_iter(warning), ..Self::new(data, usize::MAX)? })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn channel_names(&self) -> Vec<String> {
        self.data.channel_names()
    }

    /// Each piece is read when it is asked for.
    pub fn pieces(&mut self) -> impl Iterator<Item = Result<TestSet>> {
        let (samples, steps, &mut Self { count, piece, .. }) = (self.data.samples(), self.data.steps(), &mut *self);
        let taken_before = move |sample: usize, start: usize| {
            ((sample * steps + start) as u128 * count as u128 / (samples * steps) as u128) as usize
        };
        let all = pieces(0..samples, (piece / steps).max(1)).flat_map(move |samples| {
            pieces(0..steps, piece).map(move |starts| Piece {
                taken: taken_before(samples.start, starts.start)..taken_before(samples.end - 1, starts.end),
                samples: samples.clone(),
                starts,
            })
        });
        all.filter(|piece| !piece.taken.is_empty()).map(|piece| self.read(piece))
    }

    pub fn first_piece(&mut self) -> Result<TestSet> {
        self.pieces().next().expect("there is a pair")
    }

    /// The pairs are shuffled, so that any batch mixes early and late ones.
    fn read(&mut self, Piece { samples, starts, taken }: Piece) -> Result<TestSet> {
        let mut pairs = Vec::from_iter(0..samples.len() * starts.len());
        Stream::new(SEED, u64::MAX).shuffle(&mut pairs);
        pairs.truncate(taken.len());
        let data = &mut self.data;
        let stored = data.read_with_statics(samples.clone(), starts.start..starts.end + data.history() - 1)?;
        let mut inputs = Vec::new();
        pairs.iter().for_each(|pair| data.stack(&stored, pair / starts.len(), pair % starts.len(), &mut inputs));
        let truths = data.read_truth(samples.clone(), starts.clone())?;
        let shape = [&[samples.len() * starts.len()], &truths.shape()[2..]].concat();
        let sources = pairs.iter().map(|pair| samples.start + pair / starts.len());
        Ok(TestSet {
            inputs: Array::new([&[pairs.len(), data.input_channels()], data.grid()].concat(), inputs)?,
            layout: data.input_layout(),
            truth: Some(truths.reshaped(shape)?.take_rows(pairs.iter().copied())),
            parameters: data.parameters_of(sources.clone()),
            trajectories: sources.map(|sample| sample % self.trajectories).collect(),
            weights: self.weights.clone(),
            first: taken.start,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::{DataFile, Purpose, Selection};

    #[test]
    fn every_pair_comes_once_with_its_history_however_small_the_pieces() {
        for piece in [1, 2, 5, 11, 100] {
            // A frame holds its own number, counted through 3 trajectories of 7.
            let frames = Array::new([3, 7, 2], (0..42).map(|cell| (cell / 2) as f32).collect()).unwrap();
            let selection = Selection::parse(["--axes=stx", "--history=2"]).unwrap();
            let data = DataSet::new(DataFile::holding("", vec![("u", frames)]), &selection, None, Purpose::Truth);
            let (mut pairs, mut seen) = (Pairs { piece, ..Pairs::new(data.unwrap(), usize::MAX).unwrap() }, Vec::new());
            for set in pairs.pieces().map(Result::unwrap) {
                assert!(set.first == seen.len() && set.samples() <= piece);
                for ((input, truth), &trajectory) in
                    set.inputs.rows().zip(set.truth.unwrap().rows()).zip(&set.trajectories)
                {
                    let next = truth[0];
                    assert_eq!(
                        (input, next as usize / 7),
                        (&[next - 2.0, next - 2.0, next - 1.0, next - 1.0][..], trajectory)
                    );
                    seen.push(next as usize);
                }
            }
            seen.sort_unstable();
            assert_eq!(seen, Vec::from_iter((0..21).filter(|frame| frame % 7 >= 2)));
        }
    }
}
