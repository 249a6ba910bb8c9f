//! The truth that a model is measured on, and its pairs of an input and the next frame, a piece at a time.

use std::ops::Range;

use super::test_set::TestSet;
use crate::data::{DataFile, DataSet, Needs, PIECE_VALUES, Purpose, SOLUTION, Selection};
use crate::domain::{Array, pieces};
use crate::error::Result;
use crate::model::Model;
use crate::model::equation::Equation;
use crate::pde::Domain;
use crate::random::Stream;

/// No recipe may train on this seed.
pub const SEED: u64 = 0x7E57_5EED;

/// At most `most` of the equation's fixed, seeded trajectories, each of `steps` steps.
pub fn solved(model: &Model, equation: Equation, most: usize, steps: usize) -> Result<DataSet> {
    let (family, grid) = (equation.family(), model.grid().to_vec());
    let domain = Domain { grid, length: equation.length(), refinement: None };
    let count = family.test_trajectories.min(most);
    let problems = Vec::from_iter((0..count).map(|sample| family.draw(SEED, sample, &domain.grid)));
    let solution = family.solve(&problems, &domain, (model.dt().unwrap_or(1.0), steps), &|| ())?;
    let values = Array::new([count], problems.iter().map(|problem| problem.parameter as f32).collect())?;
    let file = DataFile::holding("the test set", vec![(SOLUTION, solution), (equation.signature().parameter, values)]);
    DataSet::new(file, &Selection::default(), Some(&Needs::of(model)?), Purpose::Truth)
}

pub struct Pairs {
    data: DataSet,
    count: usize,
    /// The pairs that are held at once.
    piece: usize,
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
    pub fn new(data: DataSet, limit: usize) -> Self {
        let channels = (data.history() * data.channels()).max(data.target_channels().unwrap_or(0));
        let piece = (PIECE_VALUES / channels / data.grid().iter().product::<usize>()).max(1);
        Self { count: limit.min(data.samples() * data.steps()), piece, data }
    }

    /// At most `limit` of the equation's, as one piece.
    pub fn built_in(model: &Model, equation: Equation, limit: usize) -> Result<Self> {
        let frames = equation.family().frames;
        Ok(Self { piece: usize::MAX, ..Self::new(solved(model, equation, limit.div_ceil(frames), frames)?, limit) })
    }

    pub fn count(&self) -> usize {
        self.count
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
        let (steady, history, data) = (self.data.is_steady(), self.data.history(), &mut self.data);
        let frames = data.read(samples.clone(), starts.start..starts.end + history - usize::from(steady))?;
        // Of each pair, `count` frames from `skipped` after its start, as channels.
        let pick = |frames: &Array, skipped: usize, count: usize| {
            let (shape, size) = (frames.shape(), frames.shape()[2..].iter().product::<usize>());
            let mut values = Vec::with_capacity(pairs.len() * count * size);
            for pair in &pairs {
                let first = pair / starts.len() * shape[1] + pair % starts.len() + skipped;
                values.extend_from_slice(&frames.values()[first * size..][..count * size]);
            }
            Array::new([&[pairs.len(), count * shape[2]], &shape[3..]].concat(), values)
        };
        let truth = if steady { pick(&data.read_targets(samples.clone())?, 0, 1) } else { pick(&frames, history, 1) };
        let trajectories = Vec::from_iter(pairs.iter().map(|pair| samples.start + pair / starts.len()));
        Ok(TestSet {
            inputs: pick(&frames, 0, history)?,
            truth: Some(truth?),
            parameters: data.parameters_of(trajectories.iter().copied()),
            trajectories,
            first: taken.start,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_comes_once_with_its_history_however_small_the_pieces() {
        for piece in [1, 2, 5, 11, 100] {
            // A frame holds its own number, counted through 3 trajectories of 7.
            let frames = Array::new([3, 7, 2], (0..42).map(|cell| (cell / 2) as f32).collect()).unwrap();
            let selection = Selection::parse(["--axes=stx", "--history=2"]).unwrap();
            let data = DataSet::new(DataFile::holding("", vec![("u", frames)]), &selection, None, Purpose::Truth);
            let (mut pairs, mut seen) = (Pairs { piece, ..Pairs::new(data.unwrap(), usize::MAX) }, Vec::new());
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
