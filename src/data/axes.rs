//! What each axis of a stored array means.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Axis {
    Sample,
    Time,
    /// Several of these, as a tensor's components have, are flattened into one.
    Channel,
    Space(usize),
    /// An axis of length one, with no meaning.
    Unit,
}

const LETTERS: [(char, Axis); 7] = [
    ('s', Axis::Sample),
    ('t', Axis::Time),
    ('c', Axis::Channel),
    ('x', Axis::Space(0)),
    ('y', Axis::Space(1)),
    ('z', Axis::Space(2)),
    ('1', Axis::Unit),
];

/// Written as a word, such as `stxyc`.
#[derive(Clone, Debug, PartialEq)]
pub struct Axes(pub Vec<Axis>);

impl Axes {
    /// `before`, the axes of a grid, and `after`.
    pub fn around(before: &[Axis], dimensions: usize, after: &[Axis]) -> Self {
        Self([before, &Vec::from_iter((0..dimensions).map(Axis::Space)), after].concat())
    }

    pub fn position(&self, axis: Axis) -> Option<usize> {
        self.0.iter().position(|&one| one == axis)
    }

    pub fn length(&self, axis: Axis, shape: &[usize]) -> Option<usize> {
        self.position(axis).map(|position| shape[position])
    }

    /// The positions of x, y and z.
    pub fn space(&self) -> Vec<usize> {
        (0..3).filter_map(|dimension| self.position(Axis::Space(dimension))).collect()
    }

    pub fn grid(&self, shape: &[usize]) -> Vec<usize> {
        self.space().into_iter().map(|position| shape[position]).collect()
    }

    pub fn channels(&self, shape: &[usize]) -> usize {
        let lengths = self.0.iter().zip(shape).filter(|(axis, _)| **axis == Axis::Channel);
        lengths.fold(1, |count, (_, &length)| count.saturating_mul(length))
    }

    /// With one axis for each of `shape`'s, if they fit. Those of length one may all have been left out.
    pub fn fitted(&self, shape: &[usize]) -> Option<Self> {
        if self.0.len() == shape.len() {
            let units = self.0.iter().zip(shape).all(|(&axis, &length)| axis != Axis::Unit || length == 1);
            return units.then(|| self.clone());
        }
        let mut given = self.0.iter().copied().filter(|&axis| axis != Axis::Unit);
        let axes: Option<_> =
            shape.iter().map(|&length| if length == 1 { Some(Axis::Unit) } else { given.next() }).collect();
        axes.filter(|_| given.next().is_none()).map(Self)
    }
}

impl FromStr for Axes {
    type Err = &'static str;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        let axis =
            |letter: char| LETTERS.iter().find(|known| known.0 == letter.to_ascii_lowercase()).map(|known| known.1);
        let axes = word.chars().map(axis).collect::<Option<_>>().map(Self);
        let axes = axes.ok_or("write a letter for each axis, of s, t, c, x, y and z, as in stxyc")?;
        let count = |axis: Axis| axes.0.iter().filter(|&&one| one == axis).count();
        let [x, y, z] = [0, 1, 2].map(|dimension| count(Axis::Space(dimension)));
        match (x == 1 && y <= x && z <= y, count(Axis::Sample).max(count(Axis::Time)) < 2) {
            (false, _) => Err("a grid has the axis x, or x and y, or x, y and z, once each"),
            (_, false) => Err("only c may stand for several axes"),
            _ => Ok(axes),
        }
    }
}

impl fmt::Display for Axes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letters = self.0.iter().flat_map(|&axis| LETTERS.iter().find(|known| known.1 == axis)).map(|known| known.0);
        formatter.write_str(&String::from_iter(letters))
    }
}
