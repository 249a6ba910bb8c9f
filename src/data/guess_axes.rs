//! The axes of an array whose file does not name them all.
//!
//! Every reading of the shape is tried against the file's coordinates and the model. The documented order,
//! `[sample, time, channel, *space]`, is taken unless another reading fits the model better, or a coordinate could
//! belong to another axis. Any other order is taken only if it is the one reading left.

use super::axes::{Axes, Axis};
use super::dimensions::as_stored;
use crate::error::{Result, ensure, fail};

const MAX_CHOICES_SHOWN: usize = 6;

#[derive(Clone, Debug, Default)]
pub struct Clues<'a> {
    pub channels: Option<usize>,
    pub dimensions: Option<usize>,
    /// The sides that the model would like the array to have.
    pub grid: Option<&'a [usize]>,
    /// The lengths of the file's x, y and z coordinates.
    pub sides: [Option<usize>; 3],
    /// The length of the file's time coordinate.
    pub times: Option<usize>,
    /// What each axis is known to be. The axes of space come out in stored order, whichever letters they have here.
    pub named: &'a [Option<Axis>],
    /// The array has a time axis. Otherwise it has none.
    pub in_time: bool,
    /// The file's source has no settled order, so the documented one does not break a tie.
    pub foreign: bool,
}

impl Clues<'_> {
    pub fn axes(&self, shape: &[usize]) -> Result<Axes> {
        ensure!(!shape.contains(&0), Input, "the shape {shape:?} holds no values");
        let documented = self.documented(shape);
        let mut readings = self.readings(shape);
        let on_grid = |axes: &Axes| self.grid.is_some_and(|grid| axes.grid(shape) == grid);
        if readings.iter().any(on_grid) {
            readings.retain(on_grid);
        }
        if let Some(documented) = documented {
            let contested = |other: &Axes| {
                self.coordinates(shape).any(|(axis, _)| other.position(axis) != documented.position(axis))
            };
            let is_rival = |other: &Axes| on_grid(other) && other.space() != documented.space();
            let whole = shape.len() == documented.space().len() + 2 + usize::from(self.in_time);
            let breaks_tie = !self.foreign && (whole || on_grid(&documented));
            if !readings.iter().any(|other| contested(other) || is_rival(other) && !breaks_tie) {
                return Ok(documented);
            }
            readings.retain(|other| (0..shape.len()).any(|at| shape[at] > 1 && other.0[at] != documented.0[at]));
            readings.insert(0, documented);
        }
        ensure!(!readings.is_empty(), Input, "{}", self.misfit(shape));
        one_of(&readings, shape)
    }

    /// `[sample, time, channel, *space]`, with axes of length one left out from the front.
    fn documented(&self, shape: &[usize]) -> Option<Axes> {
        let dimensions = self.dimensions?;
        let outer = &shape[..shape.len().checked_sub(dimensions)?];
        let mut before = Vec::from_iter([Axis::Sample].into_iter().chain(self.in_time.then_some(Axis::Time)));
        match self.channels {
            Some(channels) if outer.last() == Some(&channels) => before.push(Axis::Channel),
            Some(1) => {}
            None if outer.len() > before.len() => before.push(Axis::Channel),
            _ => return None,
        }
        let axes = Axes::around(&before[before.len().checked_sub(outer.len())?..], dimensions, &[]);
        let grid = axes.grid(shape);
        Some(axes).filter(|axes| self.matches_file(axes, shape) && (!grid.contains(&1) || self.grid == Some(&grid)))
    }

    /// All that fit. The grid's axes are side by side, unless the file's names or coordinates place them.
    fn readings(&self, shape: &[usize]) -> Vec<Axes> {
        let roles = Axes::around(&[Axis::Sample, Axis::Time, Axis::Channel], 3, &[]).0;
        let mut readings = vec![Vec::new()];
        for &length in shape {
            let longer = |start: &Vec<Axis>| {
                let free = roles.iter().copied().filter(|role| length > 1 && !start.contains(role));
                Vec::from_iter(
                    free.chain((length == 1).then_some(Axis::Unit)).map(|role| [start, &[role][..]].concat()),
                )
            };
            readings = readings.iter().flat_map(longer).collect();
        }
        let mut readings = Vec::from_iter(readings.into_iter().map(Axes).filter(|axes| self.fits(axes, shape)));
        // Only coordinates can show that y comes before x.
        let all = readings.clone();
        readings.retain(|axes| axes.space().is_sorted() || !all.contains(&as_stored(axes)));
        readings
    }

    fn fits(&self, axes: &Axes, shape: &[usize]) -> bool {
        let space = axes.space();
        let long = Vec::from_iter(axes.0.iter().filter(|&&axis| axis != Axis::Unit));
        let is_space = |axis: &&Axis| matches!(axis, Axis::Space(_));
        let together = long.chunk_by(|a, b| is_space(a) == is_space(b)).filter(|run| is_space(&run[0])).count() == 1;
        let from_x = (0..space.len()).all(|dimension| axes.position(Axis::Space(dimension)).is_some());
        let channels = match self.channels {
            Some(channels) => axes.channels(shape) == channels,
            None => long.first() != Some(&&Axis::Channel),
        };
        let has_named_space = self.named.iter().any(|role| matches!(role, Some(Axis::Space(_))));
        let placed = self.coordinates(shape).filter(|(axis, _)| matches!(axis, Axis::Space(_))).count();
        (together || has_named_space || placed == space.len() && placed > 0)
            && from_x
            && channels
            && self.dimensions.is_none_or(|dimensions| dimensions == space.len())
            && self.in_time == axes.position(Axis::Time).is_some()
            && self.matches_file(axes, shape)
    }

    fn matches_file(&self, axes: &Axes, shape: &[usize]) -> bool {
        let agrees = |((axis, role), &length): ((&Axis, &Option<Axis>), &usize)| match (axis, role) {
            (_, None) | (Axis::Space(_), Some(Axis::Space(_))) => true,
            (_, Some(role)) => axis == role || length == 1 && !matches!(axis, Axis::Space(_)),
        };
        axes.0.iter().zip(self.named).zip(shape).all(agrees)
            && self.coordinates(shape).all(|(axis, length)| axes.length(axis, shape) == Some(length))
    }

    /// The axes that have a coordinate, and its length. One that is as long as no axis belongs to some other array.
    fn coordinates(&self, shape: &[usize]) -> impl Iterator<Item = (Axis, usize)> {
        let sides = self.sides.iter().enumerate().take(self.dimensions.unwrap_or(3));
        let known = sides.map(|(dimension, &side)| (Axis::Space(dimension), side));
        known
            .chain(self.in_time.then_some((Axis::Time, self.times)))
            .filter_map(|(axis, length)| Some((axis, length?)))
            .filter(|(_, length)| *length > 1 && shape.contains(length))
    }

    fn misfit(&self, shape: &[usize]) -> String {
        let space = self.dimensions.map_or("*space".into(), |dimensions| ["x", "y", "z"][..dimensions].join(", "));
        let time = if self.in_time { "time, " } else { "" };
        let channels = self.channels.map_or(String::new(), |count| format!(" with {}", counted(count, "channel")));
        let loose = Self { in_time: !self.in_time, ..self.clone() }.readings(shape);
        let mut loose = Vec::from_iter(loose.into_iter().filter(|_| !self.in_time));
        loose.sort_by_key(|axes| self.grid.is_none_or(|grid| axes.grid(shape) != grid));
        let remedy = match loose.first() {
            Some(axes) => format!("if it has a time axis, give its axes, as in --axes {axes}"),
            None => "give its axes with --axes, or choose another array with --variable".into(),
        };
        format!("the shape {shape:?} is not [sample, {time}channel, {space}]{channels}; {remedy}")
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The one reading, or the choice between them.
pub fn one_of(readings: &[Axes], shape: &[usize]) -> Result<Axes> {
    match readings {
        [only] => Ok(only.clone()),
        several => fail!(Input, "the shape {shape:?} can be read in several ways; choose {}", choices(several, shape)),
    }
}

fn choices(readings: &[Axes], shape: &[usize]) -> String {
    let choice = |axes: &Axes| format!("--axes {axes} (a grid of {:?})", axes.grid(shape));
    let mut shown = Vec::from_iter(readings.iter().take(MAX_CHOICES_SHOWN).map(choice));
    shown.extend((readings.len() > MAX_CHOICES_SHOWN).then(|| "another order".into()));
    format!("{}, where s is the sample, t the time and c the channel", shown.join(" or "))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// An array in any order that keeps the grid's axes together, with lengths that often collide.
    fn arrays() -> impl Strategy<Value = (Axes, Vec<usize>)> {
        let others = proptest::sample::subsequence(vec![Axis::Sample, Axis::Time, Axis::Channel], 0..=3).prop_shuffle();
        (others, 0..=3_usize, 1..=3_usize, proptest::collection::vec(2..9_usize, 6)).prop_map(
            |(others, split, dimensions, lengths)| {
                let (before, after) = others.split_at(split.min(others.len()));
                (Axes::around(before, dimensions, after), lengths[..others.len() + dimensions].to_vec())
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn with_coordinates_the_grid_is_found_or_the_choice_is_offered((truth, shape) in arrays()) {
            let grid = truth.grid(&shape);
            let clues = Clues {
                channels: Some(truth.channels(&shape)),
                dimensions: Some(grid.len()),
                grid: Some(&grid),
                sides: [0, 1, 2].map(|dimension| grid.get(dimension).copied()),
                times: truth.length(Axis::Time, &shape),
                in_time: truth.position(Axis::Time).is_some(),
                foreign: true,
                named: &[],
            };
            let distinct = shape.iter().all(|length| shape.iter().filter(|&other| other == length).count() == 1);
            match clues.axes(&shape) {
                Ok(found) if distinct => prop_assert_eq!(found, truth),
                Ok(found) => {
                    let documented = Some(&found) == clues.documented(&shape).as_ref();
                    prop_assert!(found == truth || documented && found.space() == truth.space());
                    prop_assert_eq!(found.position(Axis::Time), truth.position(Axis::Time));
                }
                Err(refusal) => {
                    let message = refusal.to_string();
                    prop_assert!(!distinct);
                    let offered = message.contains(&format!("--axes {truth} ")) || message.contains("another order");
                    prop_assert!(offered, "{}", message);
                }
            }
        }

        #[test]
        fn without_coordinates_no_other_grid_passes_for_the_models((truth, shape) in arrays()) {
            let grid = truth.grid(&shape);
            let in_time = truth.position(Axis::Time).is_some();
            let channels = Some(truth.channels(&shape));
            let dimensions = Some(grid.len());
            let clues = Clues { channels, dimensions, grid: Some(&grid), in_time, ..Clues::default() };
            match clues.axes(&shape) {
                // An array with all of the documented axes may be on any grid.
                Ok(found) if found.0.len() == grid.len() + 2 + usize::from(in_time) && found.0[0] == Axis::Sample => {
                    prop_assert_eq!(Some(found.channels(&shape)), channels);
                }
                Ok(found) => prop_assert_eq!(found.grid(&shape), grid.clone()),
                Err(refusal) => prop_assert!(refusal.to_string().contains("several ways")),
            }
            prop_assert_eq!(truth.to_string().parse::<Axes>().unwrap().fitted(&shape), Some(truth));
        }
    }
}
