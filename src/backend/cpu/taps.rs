//! Where the taps of one output fall. Padding, wrapping, strides, slots and resting neighbours all end here: a kernel
//! sees a source cell's channels, or a row of zeros.

use std::ops::Range;

use super::arena::{Memory, View};
use super::slots::{LastPatch, Slots};
use super::walk::Cell;
use crate::backend::gemm::Gemm;
use crate::compile::program::{Conv, FusedKernel, Tiles};
use crate::domain::{AXES, Extent, Patch, index_of, positions};

/// What a convolution works out once. Its size does not depend on the field's.
pub struct Taps {
    /// Each tap's distance from the first: along each axis, and in cells of the source.
    shifts: Vec<(Extent, usize)>,
    /// A row of zeros, as long as a padded source cell.
    pub zeros: Vec<f32>,
}

impl Taps {
    pub fn new(conv: &Conv, lanes: usize) -> Self {
        let shift_of = |tap: Extent| {
            let shift = AXES.map(|axis| tap[axis] * conv.geometry.dilation[axis]);
            (shift, index_of(shift, conv.source.shape.extent))
        };
        let shifts = positions(Gemm::new(conv).taps).map(shift_of).collect();
        Self { shifts, zeros: vec![0.0; conv.geometry.inputs.next_multiple_of(lanes)] }
    }

    /// The distance from the first tap to the last.
    fn reach(&self) -> Extent {
        self.shifts[self.shifts.len() - 1].0
    }
}

/// A convolution's source while the program runs.
pub struct Source<'a> {
    pub taps: &'a Taps,
    conv: &'a Conv,
    gemm: Gemm<'a>,
    view: View<'a>,
    /// The extent of the source as a whole field.
    field: Extent,
    /// The output's slots, and the source's.
    slots: Option<[Slots<'a>; 2]>,
    /// How far the first tap moves from one cell of a row and a phase to the next, unless a ring may come between them.
    step: Option<isize>,
}

/// The last output cell that was looked up. Cells come row by row, so the next one's taps mostly follow from it.
#[derive(Default)]
pub struct Cursor {
    cell: Option<Cell>,
    origin: Origin,
    /// The index of the first tap in the cell's own sample or slot, even if it lies outside.
    first_index: isize,
    /// Every tap lies in the cell's own patch along the first two axes.
    rows_are_own: bool,
    patch: LastPatch,
}

/// The taps of one output cell.
#[derive(Clone, Copy, Default)]
struct Origin {
    /// The output's sample or slot.
    sample: usize,
    /// The first tap's distance from the first of the source's own cells there, and how many of those each axis has.
    first: [isize; 3],
    lengths: Extent,
    /// The field's sample, and the first tap's position in it. They differ from the above only on slots.
    field_sample: usize,
    in_field: [isize; 3],
    /// The output is in a ring, so the field may end between it and its patch.
    in_ring: bool,
}

/// Where a tap falls along one axis.
#[derive(Clone, Copy)]
struct Tap {
    /// Its position in the output's own sample or slot. It may be past a ring that the source does not have.
    own: usize,
    /// It lies in the output's own patch.
    is_own: bool,
    in_field: usize,
}

impl<'a> Source<'a> {
    pub fn new(memory: &'a Memory<'_>, fused: &FusedKernel, conv: &'a Conv, taps: &'a Taps) -> Self {
        let storages = fused.tiles.storage().zip(conv.source.sparse);
        let slots_of = |storage| Slots::new(memory, storage, conv.source_step);
        let slots = storages.map(|(output, source)| [output, source].map(slots_of));
        let field = conv.source.field_shape().extent;
        let has_ring = matches!(fused.tiles, Tiles::Patches { ring: true, .. });
        let stride = if conv.geometry.transposed { 1 } else { conv.geometry.stride[2] as isize };
        let step = (!has_ring).then_some(stride);
        Self { taps, conv, gemm: Gemm::new(conv), view: memory.view(&conv.source), field, slots, step }
    }

    /// Moves a cursor to an output cell.
    #[inline(always)]
    fn advance(&self, cursor: &mut Cursor, cell: &Cell) {
        let apart = self.gemm.phases[2];
        let follows = |last: &Cell| {
            last.sample == cell.sample && last.index + apart == cell.index && last.at[2] + apart == cell.at[2]
        };
        if let Some(step) = self.step.filter(|_| cursor.cell.as_ref().is_some_and(follows)) {
            cursor.origin.first[2] += step;
            cursor.origin.in_field[2] += step;
            cursor.first_index += step;
        } else {
            let origin = self.origin(cell.sample, cell.at, &mut cursor.patch);
            let stored = self.conv.source.shape.extent;
            let first = |axis: usize| origin.first[axis] + self.margin(axis) as isize;
            cursor.first_index = (first(0) * stored[1] as isize + first(1)) * stored[2] as isize + first(2);
            cursor.rows_are_own = !origin.in_ring && self.is_all_own(&origin, 0) && self.is_all_own(&origin, 1);
            cursor.origin = origin;
        }
        cursor.cell = Some(*cell);
    }

    #[inline(always)]
    fn is_all_own(&self, origin: &Origin, axis: usize) -> bool {
        origin.first[axis] >= 0 && origin.first[axis] as usize + self.taps.reach()[axis] < origin.lengths[axis]
    }

    #[inline(always)]
    fn first_tap(&self, axis: usize, position: usize) -> isize {
        match self.gemm.phases[axis] {
            1 => self.gemm.first_tap(axis, position, 0),
            phases => self.gemm.first_tap(axis, position / phases, position % phases),
        }
    }

    #[inline(always)]
    fn origin(&self, sample: usize, at: Extent, last: &mut LastPatch) -> Origin {
        let Some([output, _]) = &self.slots else {
            let first = [self.first_tap(0, at[0]), self.first_tap(1, at[1]), self.first_tap(2, at[2])];
            return Origin {
                sample,
                first,
                lengths: self.field,
                field_sample: sample,
                in_field: first,
                in_ring: false,
            };
        };
        self.origin_on_slots(output, sample, at, last.of(output, sample))
    }

    #[inline]
    fn origin_on_slots(&self, output: &Slots<'_>, sample: usize, at: Extent, patch: &Patch) -> Origin {
        let mut origin = Origin {
            sample,
            first: [0; 3],
            lengths: [0; 3],
            field_sample: patch.sample,
            in_field: [0; 3],
            in_ring: false,
        };
        for axis in AXES {
            let local = at[axis] as isize - output.storage.margin[axis] as isize;
            let stride = self.conv.geometry.stride[axis];
            (origin.first[axis], origin.lengths[axis]) = match self.conv.geometry.transposed {
                true => (self.first_tap(axis, local as usize), patch.lengths[axis] / stride),
                false => (local * stride as isize + self.first_tap(axis, 0), patch.lengths[axis] * stride),
            };
            origin.in_field[axis] = self.first_tap(axis, output.storage.in_field(patch, axis, at[axis]));
            origin.in_ring |= local as usize >= patch.lengths[axis];
        }
        origin
    }

    #[inline(always)]
    fn margin(&self, axis: usize) -> usize {
        self.slots.as_ref().map_or(0, |[_, source]| source.storage.margin[axis])
    }

    /// The tap that is `shift` cells from the first, unless it is past a wall.
    #[inline(always)]
    fn tap(&self, origin: &Origin, axis: usize, shift: usize) -> Option<Tap> {
        let in_field =
            self.conv.geometry.edges[axis].source(origin.in_field[axis] + shift as isize, self.field[axis])?;
        if self.slots.is_none() {
            return Some(Tap { own: in_field, is_own: true, in_field });
        }
        let local = origin.first[axis] + shift as isize;
        let is_own = (local as usize) < origin.lengths[axis];
        Some(Tap { own: self.margin(axis).wrapping_add_signed(local), is_own, in_field })
    }

    /// The padded channels that a tap reads: in the output's own sample or slot, in a neighbour's slot, or zeros.
    #[inline(always)]
    fn cell(&self, origin: &Origin, taps: [Option<Tap>; 3]) -> &'a [f32] {
        let [Some(z), Some(y), Some(x)] = taps else { return &self.taps.zeros };
        if z.is_own && y.is_own && x.is_own {
            return self.read(origin.sample, index_of([z.own, y.own, x.own], self.conv.source.shape.extent));
        }
        self.beyond_patch(origin, [z, y, x])
    }

    fn beyond_patch(&self, origin: &Origin, [z, y, x]: [Tap; 3]) -> &'a [f32] {
        let [_, source] = self.slots.as_ref().expect("a dense source is all its own");
        let split = |axis: usize, tap: Tap| {
            // Dividing 32 bits is faster, and no axis is longer.
            let at = tap.in_field as u32;
            let side = source.storage.grid.patch[axis] as u32;
            ((at / side) as usize, (at % side) as usize + source.storage.margin[axis])
        };
        let planes = split(0, z);
        let rows = split(1, y);
        let columns = split(2, x);
        let (slot, at) = match source.slot_at(origin.field_sample, [planes.0, rows.0, columns.0]) {
            Some(slot) => (slot, [planes.1, rows.1, columns.1]),
            None if self.conv.zero_at_rest => return &self.taps.zeros,
            None => (origin.sample, [z.own, y.own, x.own]),
        };
        self.read(slot, index_of(at, self.conv.source.shape.extent))
    }

    #[inline(always)]
    fn read(&self, sample: usize, index: usize) -> &'a [f32] {
        self.view.values.read(self.view.offset(sample, index, 0), self.taps.zeros.len())
    }

    /// Gives `visit` what each of these taps of an output cell reads, with its place among them.
    #[inline(always)]
    pub fn for_each_tap(
        &self,
        cursor: &mut Cursor,
        cell: &Cell,
        taps: Range<usize>,
        mut visit: impl FnMut(usize, &'a [f32]),
    ) {
        self.advance(cursor, cell);
        let origin = &cursor.origin;
        let own = |distance: usize| self.read(origin.sample, distance.wrapping_add_signed(cursor.first_index));
        let shifts = self.taps.shifts[taps].iter().enumerate();
        if cursor.rows_are_own && self.is_all_own(origin, 2) {
            for (index, &(_, distance)) in shifts {
                visit(index, own(distance));
            }
            return;
        }
        for (index, &(shift, distance)) in shifts {
            let inside = |axis: usize| shift[axis].wrapping_add_signed(origin.first[axis]) < origin.lengths[axis];
            let is_own = !origin.in_ring && inside(0) && inside(1) && inside(2);
            visit(index, if is_own { own(distance) } else { self.at_border(origin, shift) });
        }
    }

    fn at_border(&self, origin: &Origin, [z, y, x]: Extent) -> &'a [f32] {
        self.cell(origin, [self.tap(origin, 0, z), self.tap(origin, 1, y), self.tap(origin, 2, x)])
    }
}
