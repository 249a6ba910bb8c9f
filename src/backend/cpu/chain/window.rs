//! The rows that each step of a layer reads and writes. A step computes one line of bundles.

use super::rows::{MARGIN, Padding};
use crate::backend::bundles::Bundles;
use crate::domain::{AXES, Extent, positions};
use crate::model::shape::ConvGeometry;

pub struct Window {
    pub bundles: Bundles,
    /// The bundles along each axis.
    pub counts: Extent,
    /// The plane and the row, in a bundle's reach, of each row that it reads.
    pub rows: Vec<[usize; 2]>,
    geometry: ConvGeometry,
    input: Extent,
    output: Extent,
}

impl Window {
    pub fn new(geometry: ConvGeometry, bundles: Bundles, [input, output]: [Extent; 2]) -> Self {
        let mut rows = Vec::from_iter(bundles.taps().into_iter().map(|[z, y, _]| [z, y]));
        rows.dedup();
        Self { bundles, counts: bundles.along(output), rows, geometry, input, output }
    }

    pub fn steps(&self) -> usize {
        self.counts[0] * self.counts[1]
    }

    pub fn output_rows(&self) -> usize {
        self.output[0] * self.output[1]
    }

    /// The rows of outputs in a bundle.
    pub fn member_rows(&self) -> usize {
        self.bundles.sides[0] * self.bundles.sides[1]
    }

    /// Whether the source must be split into phases.
    pub fn is_strided(&self) -> bool {
        self.geometry.stride[2] > 1 && !self.geometry.transposed
    }

    /// The step that writes a row.
    pub fn step_of(&self, row: usize) -> usize {
        let bundle = |axis: usize, position: usize| (position + self.bundles.lead[axis]) / self.bundles.sides[axis];
        bundle(0, row / self.output[1]) * self.counts[1] + bundle(1, row % self.output[1])
    }

    /// The source's row for each of [`Self::rows`], unless it is zeros.
    pub fn reads(&self, step: usize) -> impl Iterator<Item = Option<usize>> {
        let bundle = [step / self.counts[1], step % self.counts[1]];
        self.rows.iter().map(move |row| {
            let along = |axis: usize| self.source(axis, self.first_input(axis, bundle[axis]) + row[axis] as isize);
            Some(along(0)? * self.input[1] + along(1)?)
        })
    }

    /// The row of each member, unless that lies outside the field.
    pub fn writes(&self, step: usize) -> impl Iterator<Item = Option<usize>> {
        let Bundles { sides, lead, .. } = self.bundles;
        let bundle = [step / self.counts[1], step % self.counts[1], 0];
        positions([sides[0], sides[1], 1]).map(move |member| {
            let [z, y, _] = AXES.map(|axis| (bundle[axis] * sides[axis] + member[axis]).wrapping_sub(lead[axis]));
            (z < self.output[0] && y < self.output[1]).then(|| z * self.output[1] + y)
        })
    }

    /// The float of a line at which the first bundle's reach starts.
    pub fn start(&self) -> usize {
        MARGIN.wrapping_add_signed(self.first_input(2, 0))
    }

    pub fn padding(&self) -> Padding {
        let end = self.first_input(2, self.counts[2] - 1) + self.bundles.reach[2] as isize;
        let outside = (self.first_input(2, 0)..0).chain(self.input[2] as isize..end);
        let entry = |x: isize| (MARGIN.wrapping_add_signed(x), self.source(2, x).map(|source| MARGIN + source));
        Padding(outside.map(entry).collect())
    }

    fn first_input(&self, axis: usize, bundle: usize) -> isize {
        (bundle * self.bundles.step[axis]) as isize - self.bundles.before[axis]
    }

    /// A position that no output reads repeats the nearest that one does, so that a level field looks level.
    fn source(&self, axis: usize, position: isize) -> Option<usize> {
        let read = self.geometry.inputs_of(axis, 0..self.output[axis] as isize);
        self.geometry.edges[axis].source(position.min(read.end - 1).max(read.start), self.input[axis])
    }
}
