//! A convolution whose product has a bundle of neighbouring outputs in each row.
//!
//! The columns are then the channels of all the bundle's members, which fills vectors that a few channels would not.
//! The taps are those that any member uses, and a member has zero weights for the others. The bundle of a transposed
//! convolution is one stride a side, so all of its phases are one product.

use super::gemm::Gemm;
use crate::compile::program::Conv;
use crate::domain::{AXES, Extent, NO_MARGIN, cells, index_of, positions};
use crate::model::shape::ConvGeometry;

/// The sides that are tried for a convolution that is not transposed.
const SIDES: [Extent; 6] = [[1, 1, 1], [1, 1, 2], [1, 2, 2], [1, 1, 4], [1, 2, 4], [1, 4, 4]];

#[derive(Clone, Copy)]
pub struct Bundles {
    geometry: ConvGeometry,
    pub sides: Extent,
    /// How many members of the first bundle lie before the first output.
    pub lead: Extent,
    /// The inputs from one bundle to the next.
    pub step: Extent,
    /// How far the first bundle's first tap lies before the first input.
    pub before: [isize; 3],
    /// The inputs from a bundle's first tap to its last.
    pub reach: Extent,
}

impl Bundles {
    /// The ways to bundle a convolution. With `leads`, a transposed one's bundles start where they need fewest taps.
    pub fn of(geometry: ConvGeometry, leads: bool) -> Vec<Self> {
        if !geometry.transposed {
            return SIDES.map(|sides| Self::new(geometry, sides, NO_MARGIN)).to_vec();
        }
        let lead = AXES.map(|axis| if leads { geometry.padding[axis] % geometry.stride[axis] } else { 0 });
        vec![Self::new(geometry, geometry.stride, lead)]
    }

    pub fn new(geometry: ConvGeometry, sides: Extent, lead: Extent) -> Self {
        let members = |axis: usize| -(lead[axis] as isize)..(sides[axis] - lead[axis]) as isize;
        let inputs = AXES.map(|axis| geometry.inputs_of(axis, members(axis)));
        Self {
            geometry,
            sides,
            lead,
            step: AXES.map(|axis| if geometry.transposed { 1 } else { sides[axis] * geometry.stride[axis] }),
            before: AXES.map(|axis| -inputs[axis].start),
            reach: AXES.map(|axis| inputs[axis].len()),
        }
    }

    /// The bundles along each axis of so many outputs.
    pub fn along(&self, outputs: Extent) -> Extent {
        AXES.map(|axis| (outputs[axis] + self.lead[axis]).div_ceil(self.sides[axis]))
    }

    /// The kernel's tap by which a member reads a position in the bundle's reach.
    fn kernel_tap(&self, member: Extent, position: Extent) -> Option<usize> {
        let ConvGeometry { kernel, stride, padding, dilation, transposed, .. } = self.geometry;
        let along = |axis: usize| {
            let output = member[axis] as isize - self.lead[axis] as isize;
            let input = position[axis] as isize - self.before[axis];
            let (coarse, fine) = if transposed { (input, output) } else { (output, input) };
            let distance = usize::try_from(fine + padding[axis] as isize - coarse * stride[axis] as isize).ok()?;
            Some(distance / dilation[axis]).filter(|&tap| tap < kernel[axis] && tap * dilation[axis] == distance)
        };
        Some(index_of([along(0)?, along(1)?, along(2)?], kernel))
    }

    /// The positions in a bundle's reach that any member reads.
    pub fn taps(&self) -> Vec<Extent> {
        let is_read = |&at: &Extent| positions(self.sides).any(|member| self.kernel_tap(member, at).is_some());
        positions(self.reach).filter(is_read).collect()
    }

    /// Gives `visit` the tap, the input and the value of each weight of one output channel of one member.
    pub fn for_each_weight(
        &self,
        conv: &Conv,
        taps: &[Extent],
        (member, output): (Extent, usize),
        mut visit: impl FnMut(usize, usize, f32),
    ) {
        let gemm = Gemm::new(conv);
        for (tap, &position) in taps.iter().enumerate() {
            let (first, filter) = gemm.filter(self.kernel_tap(member, position), output);
            filter.zip(first..).for_each(|(weight, input)| visit(tap, input, weight));
        }
    }

    /// The inputs along each axis that a brick of so many bundles reaches.
    pub fn inputs_of_brick(&self, brick: Extent) -> Extent {
        AXES.map(|axis| (brick[axis] - 1) * self.step[axis] + self.reach[axis])
    }
}

/// The bricks of at most `most` bundles, a power of two, whose sides are powers of two and which a tile can use.
pub fn bricks(tile: Extent, most: usize) -> impl Iterator<Item = Extent> {
    let powers = tile.map(|side| side.next_power_of_two().min(most).ilog2() as usize + 1);
    positions(powers).map(|powers| powers.map(|power| 1 << power)).filter(move |&brick| cells(brick) <= most)
}
