//! Cuts a box of a convolution's inputs into parts that each lie in one sample or slot, or are zeros.
//!
//! Padding, wrapping, ragged edges and resting neighbours all end here, once for each part rather than for each tap.

use std::ops::{Add, Range};

use super::arena::Memory;
use super::slots::Slots;
use crate::compile::program::{Conv, FusedKernel};
use crate::domain::{Extent, NO_MARGIN, Patch, PatchGrid, Sparse, index_of};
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

/// Where a cell lies: its patch's index in the sample, its own in that patch's slot, and that in the reader's ring.
/// Each axis adds a share to all three.
#[derive(Clone, Copy)]
pub struct Origin {
    place: usize,
    in_slot: usize,
    in_ring: usize,
}

impl Add for Origin {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self {
            place: self.place + other.place,
            in_slot: self.in_slot + other.in_slot,
            in_ring: self.in_ring.wrapping_add(other.in_ring),
        }
    }
}

/// The stretches of a line that are found at a time.
const KEPT_STRETCHES: usize = 6;

/// A convolution's source while the program runs.
pub struct Parts<'a> {
    conv: &'a Conv,
    /// A dense source is one patch.
    storage: Sparse,
    slots: Option<Slots<'a>>,
    /// The outputs' ring. Only a layer with a dense source may have one.
    ring: Extent,
    /// What a step along each axis adds to a patch's index, and to a cell's.
    patch_strides: Extent,
    cell_strides: Extent,
}

impl<'a> Parts<'a> {
    pub fn new(memory: &'a Memory<'_>, fused: &FusedKernel, conv: &'a Conv) -> Self {
        let dense = Sparse { grid: PatchGrid::whole(conv.source.shape.extent), margin: NO_MARGIN };
        let slots = conv.source.sparse.map(|storage| Slots::new(memory, storage, conv.source_step));
        let storage = conv.source.sparse.unwrap_or(dense);
        let strides = |[_, rows, columns]: Extent| [rows * columns, columns, 1];
        let patch_strides = strides(storage.grid.counts());
        Self {
            conv,
            storage,
            slots,
            ring: fused.tiles.ring(),
            patch_strides,
            cell_strides: strides(conv.source.shape.extent),
        }
    }

    /// Inputs that none of the outputs reads are zeros, since the source may not hold them.
    pub fn for_each(&self, reach: &Reach, visit: &mut dyn FnMut(Part)) {
        let mut columns = self.stretches(reach, 2).peekable();
        while let Some(&first) = columns.peek() {
            let mut kept = [first; KEPT_STRETCHES];
            let count = kept.iter_mut().zip(&mut columns).map(|(slot, x)| *slot = x).count();
            for z in self.stretches(reach, 0) {
                for y in self.stretches(reach, 1) {
                    for x in &kept[..count] {
                        let origin = z.origin.zip(y.origin).zip(x.origin).map(|((z, y), x)| z + y + x);
                        visit(Part {
                            start: [z.start, y.start, x.start],
                            sides: [z.length, y.length, x.length],
                            source: origin.and_then(|origin| self.site(reach.sample, &reach.patch, origin)),
                        });
                    }
                }
            }
        }
    }

    /// The sample or the slot that holds a cell, and its index there, as the `patch` in the slot `own` reads it.
    #[inline(always)]
    pub fn site(&self, own: usize, patch: &Patch, origin: Origin) -> Option<(usize, usize)> {
        let Some(slots) = &self.slots else { return Some((patch.sample, origin.in_slot)) };
        match slots.slot_of(patch.sample, origin.place) {
            Some(holder) => Some((holder, origin.in_slot)),
            None if self.conv.zero_at_rest => None,
            None => Some((own, origin.in_ring)),
        }
    }

    /// Whether a cell is the next on an axis after the `last`, wherever that is held.
    #[inline(always)]
    pub fn follows(&self, axis: usize, last: Origin, cell: Origin) -> bool {
        let step = self.cell_strides[axis];
        (cell.place, cell.in_slot, cell.in_ring) == (last.place, last.in_slot + step, last.in_ring.wrapping_add(step))
    }

    /// One axis's share of the origin of the input that lies `at` so many cells from a `corner`, unless it is zero.
    #[inline(always)]
    pub fn origin(&self, axis: usize, corner: isize, at: isize) -> Option<Origin> {
        let position = self.conv.geometry.edges[axis].source(corner + at, self.storage.grid.extent[axis])?;
        Some(self.origin_of(axis, position, at).0)
    }

    /// That share for a position in the field, and the cells of its patch from there on.
    #[inline(always)]
    fn origin_of(&self, axis: usize, position: usize, at: isize) -> (Origin, usize) {
        let Sparse { grid, margin } = &self.storage;
        // Dividing 32 bits is faster, and no axis is longer.
        let place = (position as u32 / grid.patch[axis] as u32) as usize;
        let in_patch = position - place * grid.patch[axis];
        let origin = Origin {
            place: place * self.patch_strides[axis],
            in_slot: (in_patch + margin[axis]) * self.cell_strides[axis],
            in_ring: margin[axis].wrapping_add_signed(at).wrapping_mul(self.cell_strides[axis]),
        };
        (origin, grid.length(axis, place) - in_patch)
    }

    #[inline(always)]
    fn stretches(&self, reach: &Reach, axis: usize) -> impl Iterator<Item = Stretch> {
        let geometry = &self.conv.geometry;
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
            let (until, origin) = match geometry.edges[axis].source(in_field, self.storage.grid.extent[axis]) {
                _ if at < needed.start => (needed.start, None),
                _ if at >= needed.end => (end, None),
                None => (if in_field < 0 { at - in_field } else { end }, None),
                Some(position) => {
                    let (origin, left) = self.origin_of(axis, position, at);
                    // The cells of a mirrored or a repeated edge do not follow each other.
                    let runs_on = position as isize == in_field || geometry.edges[axis] == PadMode::Circular;
                    let length = if runs_on { left } else { 1 };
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
