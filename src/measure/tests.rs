//! Verdicts on stored predictions, with times that are given.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::errors::{Metric, Pooling, Sums};
use super::frontier::Frontier;
use super::record::{Doubt, Errors, Row, Timed};
use super::strategy::{Naming, Strategy};
use super::verdict::{Verdict, answers};
use crate::Model;
use crate::engine::Effort;
use crate::random::Stream;

const CELLS: usize = 64;

/// A frame of two channels, the one before it, and each row's prediction of it.
#[derive(Clone)]
struct Pair {
    before: Vec<f32>,
    truth: Vec<f32>,
    found: Vec<Vec<f32>>,
}

impl Pair {
    /// Each row has an error for each channel, as a share of the change.
    fn new(random: &mut Stream, size: f64, errors: &[[f64; 2]]) -> Self {
        let truth = random.around(0.0, size, 2 * CELLS);
        let mut near = |shares: [f64; 2]| {
            let noise = shares.map(|share| random.around(0.0, 0.1 * share * size, CELLS)).concat();
            Vec::from_iter(truth.iter().zip(noise).map(|(value, noise)| value + noise))
        };
        Self { before: near([1.0; 2]), found: errors.iter().map(|&shares| near(shares)).collect(), truth }
    }

    fn rescale(&mut self, units: [f32; 2]) {
        for field in self.found.iter_mut().chain([&mut self.before, &mut self.truth]) {
            field.iter_mut().enumerate().for_each(|(index, value)| *value *= units[index / CELLS]);
        }
    }
}

fn pairs(seed: u64, count: usize, errors: &[[f64; 2]]) -> Vec<Pair> {
    let mut random = Stream::new(seed, 0);
    (0..count).map(|pair| Pair::new(&mut random, 1.0 + pair as f64 / count as f64, errors)).collect()
}

/// Makes a row for each engine and time. The model's own rows have the budgets 0, 1, 2 and so on.
fn rows(pairs: &[Pair], entrants: &[(usize, f64)]) -> Vec<Row> {
    let sums =
        |row: usize| pairs.iter().map(move |one| Sums::of(&one.found[row], &one.truth, Some(&one.before), &[1.0; 2]));
    let draws = Vec::from_iter((0..entrants.len()).map(|row| Vec::from_iter(sums(row))));
    let pooling = Pooling::of(&Vec::from_iter(draws.iter().map(Sums::total)), true);
    let model = Model::open("burgers").unwrap();
    let row = |(index, &(engine, ms)): (usize, &(usize, f64))| {
        let effort = if engine == 0 { Effort::Budget(index as f64) } else { Effort::Uniform(0) };
        Row {
            stands_for_rival: engine > 0,
            errors: Errors::of(draws[index].iter().map(|sums| pooling.applied(sums)).collect(), None),
            timed: Some(Timed {
                batch: 1,
                total_ms: ms,
                total_interval_ms: [0.98 * ms, 1.02 * ms],
                ..Timed::default()
            }),
            ..Row::new(&Strategy { engine, ..effort.into() }, &model, Naming::Bench)
        }
    };
    entrants.iter().enumerate().map(row).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(27), ..ProptestConfig::default() })]

    #[test]
    fn faint_pairs_units_and_order_move_neither_the_ratio_nor_the_row(
        seed in any::<u64>(),
        rival in [0.05..0.5, 0.05..0.5],
        faint in prop::collection::vec([-3.0..3.0, -3.0..3.0], 0..40),
        units in [-6.0..6.0_f32, -6.0..6.0_f32],
    ) {
        let entrants = [(0, 1.0), (0, 2.0), (0, 3.0), (0, 4.0), (1, 8.0)];
        let mut pairs = pairs(seed, 12, &[[0.6, 0.4], [0.2, 0.3], [0.2, 0.1], [0.04, 0.06], rival]);
        let before = answers(&rows(&pairs, &entrants), Metric::PooledError).remove(0);

        // The faint pairs' errors are from a thousandth of their change to a thousand times it.
        let mut random = Stream::new(seed, 1);
        for [own, rival] in faint {
            let errors = [own, own, own, own, rival].map(|power| [10_f64.powf(power); 2]);
            pairs.push(Pair::new(&mut random, 1e-6, &errors));
        }
        pairs.iter_mut().for_each(|pair| pair.rescale(units.map(|power| 10_f32.powf(power))));
        random.shuffle(&mut pairs);
        let after = answers(&rows(&pairs, &entrants), Metric::PooledError).remove(0);

        let [old, new] = [&before, &after].map(|answer| answer.found.error_ratio.unwrap().value);
        prop_assert!((new / old - 1.0).abs() < 0.01, "{old} became {new}");
        prop_assert_eq!((before.row, before.found.matched), (after.row, after.found.matched));
    }
}

#[test]
fn a_speed_up_is_claimed_only_where_the_errors_and_the_times_bear_it_out() {
    let verdict = |own: [f64; 2], ms: f64, change: fn(&mut [Row])| {
        let mut pairs = pairs(1, 16, &[own, [0.2; 2]]);
        pairs.iter_mut().for_each(|pair| pair.rescale([1000.0, 1.0]));
        let mut rows = rows(&pairs, &[(0, ms), (1, 8.0)]);
        change(&mut rows);
        answers(&rows, Metric::PooledError)[0].verdict
    };
    assert_eq!(verdict([0.1; 2], 2.0, |_| ()), Verdict::Faster);
    assert_eq!(verdict([0.1; 2], 7.9, |_| ()), Verdict::NoFaster);
    assert_eq!(verdict([0.1; 2], 2.0, |rows| rows[1].slowdown = Some(5.0)), Verdict::NoFaster);
    assert_eq!(verdict([0.3; 2], 2.0, |_| ()), Verdict::MoreError);
    assert_eq!(verdict([0.198; 2], 2.0, |_| ()), Verdict::Unproven);
    // The channel with the larger unit has more error, and decides the MSE.
    assert_eq!(verdict([0.25, 0.02], 2.0, |_| ()), Verdict::Disputed);
    let noisy_rival = |rows: &mut [Row]| rows[1].timed.as_mut().unwrap().doubt = Some(Doubt::Noisy);
    assert_eq!(verdict([0.1; 2], 2.0, noisy_rival), Verdict::Withheld);
}

#[test]
fn a_row_that_wins_only_where_it_was_chosen_gets_no_claim() {
    let mut rows = rows(&pairs(1, 16, &[[0.4; 2], [0.1; 2], [0.2; 2]]), &[(0, 1.0), (0, 2.0), (1, 8.0)]);
    rows[0].errors.validation = rows[1].errors.validation.clone();
    let answer = answers(&rows, Metric::PooledError).remove(0);
    assert_eq!((answer.row.as_str(), answer.verdict), ("adaptive b=0", Verdict::MoreError));
}

#[test]
fn a_rival_that_has_diverged_is_not_matched_by_a_row_that_predicts_nothing() {
    let rows = rows(&pairs(1, 16, &[[1.2; 2], [0.1; 2], [400.0; 2]]), &[(0, 1.0), (0, 4.0), (1, 8.0)]);
    let answer = answers(&rows, Metric::PooledError).remove(0);
    assert_eq!((answer.row.as_str(), answer.time.speed_up), ("adaptive b=1", 2.0));
}

#[test]
fn the_frontier_is_the_lower_hull_interpolated_in_logarithms_and_never_extrapolated() {
    // The second rival lies above the chord, and the fourth is dearer and worse than the third.
    let errors = [0.01, 0.04 / 2_f64.sqrt(), 0.16, 0.12, 0.04, 0.09, 0.02].map(|error| [error; 2]);
    let entrants = [(0, 100.0), (0, 2.0), (1, 1.0), (2, 2.0), (3, 4.0), (4, 9.0), (5, 64.0)];
    let frontier = Frontier::of(&rows(&pairs(1, 512, &errors), &entrants), Metric::PooledError, |_| false).unwrap();
    let [beyond, within] = &frontier.savings[..] else { panic!("there are two budgets") };
    assert_eq!((frontier.time_hull.len(), beyond.time.ratio, beyond.time.error_at_equal_cost), (3, None, None));
    let [low, high] = within.time.interval.unwrap();
    assert!(7.5 < low && low < 8.0 && 8.0 < high && high < 8.5, "{low} to {high}");
    assert!((within.time.error_at_equal_cost.unwrap() / 0.08 - 1.0).abs() < 0.01);
    assert_eq!(frontier.answer.unwrap().verdict, Verdict::Faster);
}
