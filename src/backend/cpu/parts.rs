//! Cuts a box of a convolution's inputs into parts that each lie in one sample or slot, or are zeros.
//!
//! Padding, wrapping, ragged edges and resting neighbours all end here, once for each part rather than for each tap.

use std::ops::Range;

use super::arena::Memory;
use super::slots::Slots;
use crate::compile::program::{Conv, FusedKernel};
use crate::domain::{AXES, Extent, NO_MARGIN, Patch, PatchGrid, Sparse, index_of};
use crate::model::graph::PadMode;

/// Some outputs of one tile, and the box of inputs that is wanted for them. Positions count from the corner of
/// the patch, or of its ring if the kernel computes one.
pub struct Reach {
    /// The outputs' sample or slot, and their patch. A dense tile is one patch.
    pub sample: usize,
    pub patch: Patch,
    pub outputs: [Range<usize>; 3],
    pub first_input: [isize; 3],
    pub sides: Extent,
}

pub struct Part {
    /// The part's first cell in the box.
    pub start: Extent,
    pub sides: Extent,
    /// The sample or slot, and the index of the first cell there. Zeros have none.
    pub source: Option<(usize, usize)>,
}

/// A part's extent along one axis.
#[derive(Clone, Copy)]
struct Stretch {
    start: usize,
    length: usize,
    origin: Option<Origin>,
}

/// Where a stretch begins: in which patch, where in that patch's slot, and where in the reader's own ring.
#[derive(Clone, Copy)]
struct Origin {
    place: usize,
    in_slot: usize,
    in_ring: usize,
}

/// A convolution's source while the program runs.
pub struct Parts<'a> {
    conv: &'a Conv,
    /// A dense source is one patch.
    storage: Sparse,
    slots: Option<Slots<'a>>,
    /// The outputs' ring. Only a layer with a dense source may have one.
    ring: Extent,
}

impl<'a> Parts<'a> {
    pub fn new(memory: &'a Memory<'_>, fused: &FusedKernel, conv: &'a Conv) -> Self {
        let dense = Sparse { grid: PatchGrid::whole(conv.source.shape.extent), margin: NO_MARGIN };
        let slots = conv.source.sparse.map(|storage| Slots::new(memory, storage, conv.source_step));
        Self { conv, storage: conv.source.sparse.unwrap_or(dense), slots, ring: fused.tiles.ring() }
    }

    /// Inputs that none of the outputs reads are zeros, since the source may not hold them.
    pub fn for_each(&self, reach: &Reach, visit: &mut dyn FnMut(Part)) {
        let [planes, rows, columns] = AXES.map(|axis| self.stretches(reach, axis));
        for z in planes {
            for y in rows.clone() {
                for x in columns.clone() {
                    visit(Part {
                        start: [z.start, y.start, x.start],
                        sides: [z.length, y.length, x.length],
                        source: self.source(reach, [z.origin, y.origin, x.origin]),
                    });
                }
            }
        }
    }

    #[inline(always)]
    fn source(&self, reach: &Reach, origins: [Option<Origin>; 3]) -> Option<(usize, usize)> {
        let [z, y, x] = [origins[0]?, origins[1]?, origins[2]?];
        let extent = self.conv.source.shape.extent;
        let holder = match &self.slots {
            Some(slots) => slots.slot_at(reach.patch.sample, [z.place, y.place, x.place]),
            None => Some(reach.patch.sample),
        };
        match holder {
            Some(holder) => Some((holder, index_of([z.in_slot, y.in_slot, x.in_slot], extent))),
            None if self.conv.zero_at_rest => None,
            None => Some((reach.sample, index_of([z.in_ring, y.in_ring, x.in_ring], extent))),
        }
    }

    #[inline(always)]
    fn stretches(&self, reach: &Reach, axis: usize) -> impl Iterator<Item = Stretch> + Clone {
        let geometry = &self.conv.geometry;
        let Sparse { grid, margin } = &self.storage;
        let first_output = reach.patch.corner[axis] as isize - self.ring[axis] as isize;
        let stride = geometry.stride[axis] as isize;
        let corner = if geometry.transposed { first_output / stride } else { first_output * stride };
        let needed = geometry.inputs_of(axis, reach.outputs[axis].start as isize..reach.outputs[axis].end as isize);
        let first = reach.first_input[axis];
        let end = first + reach.sides[axis] as isize;
        let mut next = first;
        std::iter::from_fn(move || {
            let at = Some(next).filter(|&at| at < end)?;
            let in_field = corner + at;
            let (until, origin) = match geometry.edges[axis].source(in_field, grid.extent[axis]) {
                _ if at < needed.start => (needed.start, None),
                _ if at >= needed.end => (end, None),
                None => (if in_field < 0 { at - in_field } else { end }, None),
                Some(position) => {
                    // Dividing 32 bits is faster, and no axis is longer.
                    let place = (position as u32 / grid.patch[axis] as u32) as usize;
                    let in_patch = position - place * grid.patch[axis];
                    let in_ring = margin[axis].wrapping_add_signed(at);
                    let origin = Origin { place, in_slot: in_patch + margin[axis], in_ring };
                    // The cells of a mirrored or a repeated edge do not follow each other.
                    let runs_on = position as isize == in_field || geometry.edges[axis] == PadMode::Circular;
                    let length = if runs_on { grid.length(axis, place) - in_patch } else { 1 };
                    (needed.end.min(at + length as isize), Some(origin))
                }
            };
            next = until.min(end);
            Some(Stretch { start: (at - first) as usize, length: (next - at) as usize, origin })
        })
    }
}

impl Part {
    /// Gives `visit` each line's first cell: its index in a box of `sides`, and its distance from the part's first cell
    /// in a source of `extent`.
    #[inline(always)]
    pub fn for_each_line(&self, sides: Extent, extent: Extent, mut visit: impl FnMut(usize, usize)) {
        let first = index_of(self.start, sides);
        for z in 0..self.sides[0] {
            for y in 0..self.sides[1] {
                visit(first + index_of([z, y, 0], sides), index_of([z, y, 0], extent));
            }
        }
    }
}
