//! What the names of an array's dimensions say of its axes.

use super::axes::{Axes, Axis};
use super::store::{Attribute, DataFile, Variable};
use crate::error::Result;

const WORDS: [(Axis, &[&str]); 6] = [
    (
        Axis::Sample,
        &["sample", "batch", "trajectory", "trajectories", "traj", "member", "ensemble", "realization", "realisation"],
    ),
    (Axis::Time, &["t", "nt", "tt", "time", "timestep", "frame"]),
    (Axis::Channel, &["channel", "component", "variable", "field"]),
    (Axis::Space(0), &["x", "nx", "xx", "lon", "longitude"]),
    (Axis::Space(1), &["y", "ny", "yy", "lat", "latitude"]),
    (Axis::Space(2), &["z", "nz", "zz"]),
];
/// These mean too many things as a part of a longer name.
const WHOLE_NAMES: [(Axis, &str); 8] = [
    (Axis::Sample, "s"),
    (Axis::Sample, "run"),
    (Axis::Sample, "simulation"),
    (Axis::Channel, "c"),
    (Axis::Time, "step"),
    (Axis::Space(0), "west_east"),
    (Axis::Space(1), "south_north"),
    (Axis::Space(2), "bottom_top"),
];

/// The axis that the first known word of a name stands for, in any case and number, as in `Time` or `n_samples`.
pub fn role_of(name: &str) -> Option<Axis> {
    let name = name.to_lowercase();
    let is = |word: &str, known: &str| word == known || word.strip_suffix('s') == Some(known);
    let of_word =
        |word: &str| WORDS.iter().find(|(_, all)| all.iter().any(|known| is(word, known))).map(|found| found.0);
    let whole = WHOLE_NAMES.iter().find(|(_, known)| is(name.trim_end_matches("_stag"), known)).map(|found| found.0);
    whole.or_else(|| name.split(|letter: char| !letter.is_alphabetic()).find_map(of_word))
}

/// Whether `vector` gives the place of each point along a dimension, and is not just some quantity that varies there.
pub fn is_coordinate_of(vector: &Variable, dimension: &str) -> bool {
    vector.numeric && vector.dimensions == [dimension] && (vector.leaf() == dimension || vector.is_coordinate())
}

/// What each axis of a variable is, where its dimension's name or its coordinate says.
pub fn roles(file: &DataFile, variable: &Variable) -> Result<Vec<Option<Axis>>> {
    let mut roles = vec![None; variable.shape.len()];
    for (role, name) in roles.iter_mut().zip(&variable.dimensions).filter(|(_, name)| !name.is_empty()) {
        *role = role_of(name);
        for coordinate in file.variables.iter().filter(|found| is_coordinate_of(found, name)) {
            // The CF conventions give a coordinate an `axis` of X, Y, Z or T.
            let declared = file.attributes(&coordinate.name)?.get("axis").and_then(Attribute::text).and_then(role_of);
            *role = role.or(declared).or(role_of(coordinate.leaf()));
        }
    }
    Ok(roles)
}

/// Numbers the axes of space in the order that they are stored.
pub fn as_stored(axes: &Axes) -> Axes {
    renumbered(axes, |position| position)
}

/// Numbers the axes of space in the order of these `letters`, where x is 0. Those with no name take the ones left.
pub fn by_letter(axes: &Axes, roles: &[Option<Axis>], letters: &[usize]) -> Axes {
    let unnamed = Vec::from_iter(axes.space().into_iter().filter(|&position| roles[position].is_none()));
    let left = Vec::from_iter(letters.iter().copied().filter(|&letter| !roles.contains(&Some(Axis::Space(letter)))));
    let letter = |position: usize| match roles[position] {
        Some(Axis::Space(letter)) => Some(letter),
        _ => unnamed.iter().zip(&left).find(|(one, _)| **one == position).map(|(_, &letter)| letter),
    };
    renumbered(axes, |position| letters.iter().position(|&one| Some(one) == letter(position)).unwrap_or(3))
}

fn renumbered(axes: &Axes, rank: impl Fn(usize) -> usize) -> Axes {
    let mut positions =
        Vec::from_iter((0..axes.0.len()).filter(|&position| matches!(axes.0[position], Axis::Space(_))));
    positions.sort_by_key(|&position| rank(position));
    let mut axes = axes.clone();
    positions.into_iter().zip(0..).for_each(|(position, dimension)| axes.0[position] = Axis::Space(dimension));
    axes
}
