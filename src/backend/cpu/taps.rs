//! Where a convolution's taps fall. Padding, wrapping, strides, slots and resting neighbours all end here: the kernels
//! see a source cell's channels, or a row of zeros.

use std::ops::Range;

use super::arena::{Memory, View};
use super::slots::{LastPatch, Slots};
use crate::backend::gemm::Gemm;
use crate::compile::program::{Conv, FusedKernel};
use crate::domain::{AXES, Extent, Patch, index_of, positions, wrapped};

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
}

/// The taps of one output cell.
#[derive(Clone, Copy)]
pub struct Origin {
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
pub struct Tap {
    /// Its position in the output's own sample or slot. It may be past a ring that the source does not have.
    own: usize,
    /// It lies in the output's own patch.
    is_own: bool,
    in_field: usize,
}

impl<'a> Source<'a> {
    pub fn new(memory: &'a Memory<'_>, fused: &FusedKernel, conv: &'a Conv, taps: &'a Taps) -> Self {
        let storages = fused.tiles.storage().zip(conv.source.sparse);
        let step = conv.zero_at_rest.unwrap_or(0);
        let slots = storages.map(|(output, source)| [output, source].map(|storage| Slots::new(memory, storage, step)));
        let field = conv.source.field_shape().extent;
        Self { taps, conv, gemm: Gemm::new(conv), view: memory.view(&conv.source), field, slots }
    }

    #[inline(always)]
    fn first_tap(&self, axis: usize, position: usize) -> isize {
        match self.gemm.phases[axis] {
            1 => self.gemm.first_tap(axis, position, 0),
            phases => self.gemm.first_tap(axis, position / phases, position % phases),
        }
    }

    #[inline(always)]
    pub fn origin(&self, sample: usize, at: Extent, last: &mut LastPatch) -> Origin {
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
    pub fn tap(&self, origin: &Origin, axis: usize, shift: usize) -> Option<Tap> {
        let in_field =
            wrapped(origin.in_field[axis] + shift as isize, self.field[axis], self.conv.geometry.periodic[axis])?;
        if self.slots.is_none() {
            return Some(Tap { own: in_field, is_own: true, in_field });
        }
        let local = origin.first[axis] + shift as isize;
        let is_own = (local as usize) < origin.lengths[axis];
        Some(Tap { own: self.margin(axis).wrapping_add_signed(local), is_own, in_field })
    }

    /// The padded channels that a tap reads: in the output's own sample or slot, in a neighbour's slot, or zeros.
    #[inline(always)]
    pub fn cell(&self, origin: &Origin, taps: [Option<Tap>; 3]) -> &'a [f32] {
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
            let (at, side) = (tap.in_field as u32, source.storage.grid.patch[axis] as u32);
            ((at / side) as usize, (at % side) as usize + source.storage.margin[axis])
        };
        let (planes, rows, columns) = (split(0, z), split(1, y), split(2, x));
        let (slot, at) = match source.slot_at(origin.field_sample, [planes.0, rows.0, columns.0]) {
            Some(slot) => (slot, [planes.1, rows.1, columns.1]),
            None if self.conv.zero_at_rest.is_some() => return &self.taps.zeros,
            None => (origin.sample, [z.own, y.own, x.own]),
        };
        self.read(slot, index_of(at, self.conv.source.shape.extent))
    }

    #[inline(always)]
    fn read(&self, sample: usize, index: usize) -> &'a [f32] {
        self.view.values.read(self.view.offset(sample, index, 0), self.taps.zeros.len())
    }

    /// Gives `visit` what each of these taps reads, with its place among them.
    #[inline(always)]
    pub fn for_each_tap(&self, origin: &Origin, taps: Range<usize>, mut visit: impl FnMut(usize, &'a [f32])) {
        let reach = self.taps.reach();
        let is_inside =
            |axis: usize| origin.first[axis] >= 0 && origin.first[axis] as usize + reach[axis] < origin.lengths[axis];
        let shifts = self.taps.shifts[taps].iter().enumerate();
        if !origin.in_ring && is_inside(0) && is_inside(1) && is_inside(2) {
            let at = |axis: usize| origin.first[axis] as usize + self.margin(axis);
            let first = index_of([at(0), at(1), at(2)], self.conv.source.shape.extent);
            for (index, (_, distance)) in shifts {
                visit(index, self.read(origin.sample, first + distance));
            }
        } else {
            for (index, (shift, _)) in shifts {
                visit(index, self.at_border(origin, *shift));
            }
        }
    }

    fn at_border(&self, origin: &Origin, [z, y, x]: Extent) -> &'a [f32] {
        self.cell(origin, [self.tap(origin, 0, z), self.tap(origin, 1, y), self.tap(origin, 2, x)])
    }
}
