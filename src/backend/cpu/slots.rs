//! The table between patches and their slots, while a program runs.

use super::arena::Memory;
use crate::adapt::surroundings::{Cells, Surroundings};
use crate::compile::program::{Tiles, Trim};
use crate::domain::{AXES, Extent, Patch, Sparse, cells, index_of};

/// The packed schedule, as one sparse storage sees it.
#[derive(Clone, Copy)]
pub struct Slots<'a> {
    pub storage: Sparse,
    /// The patches along each axis.
    pub counts: Extent,
    order: &'a [u32],
    rows: &'a [u32],
    /// The slots of the patches that are active at the step that this was made for.
    active: usize,
}

impl<'a> Slots<'a> {
    pub fn new(memory: &'a Memory<'_>, storage: Sparse, step: usize) -> Self {
        let schedule = memory.schedule();
        let [order, rows, active] =
            [schedule.order, schedule.rows, schedule.counts].map(|list| memory.buffer::<u32>(list).all());
        Self { storage, counts: storage.grid.counts(), order, rows, active: active[step] as usize }
    }

    pub fn patch_in(&self, slot: usize) -> Patch {
        self.storage.grid.locate(self.order[slot] as usize)
    }

    /// The slot, and the index there, of a cell of the field whose patch is active.
    #[inline]
    pub fn site_of(&self, sample: usize, cell: Extent) -> Option<(usize, usize)> {
        let Sparse { grid, margin } = self.storage;
        let slot = self.slot_at(sample, AXES.map(|axis| cell[axis] / grid.patch[axis]))?;
        Some((slot, index_of(AXES.map(|axis| cell[axis] % grid.patch[axis] + margin[axis]), self.storage.extent())))
    }

    /// The slot of the patch at `place`, if that patch is active.
    #[inline(always)]
    pub fn slot_at(&self, sample: usize, place: Extent) -> Option<usize> {
        self.slot_of(sample, index_of(place, self.counts))
    }

    /// The same, for the patch with this index in its sample.
    #[inline(always)]
    pub fn slot_of(&self, sample: usize, patch: usize) -> Option<usize> {
        let slot = self.rows[sample * cells(self.counts) + patch] as usize;
        (slot < self.active).then_some(slot)
    }
}

/// A box of one slot that a kernel computes.
pub struct Trimmed {
    pub slot: usize,
    pub cells: Cells,
}

/// The boxes of the last list that was trimmed. Kernels of the same reach follow each other, and share them.
#[derive(Default)]
pub struct Trimming {
    list: Option<(usize, Tiles)>,
    boxes: Vec<Trimmed>,
}

impl Trimming {
    pub fn forget(&mut self) {
        self.list = None;
    }

    /// The boxes of a list of the schedule with this number. There are none unless it is trimmed.
    pub fn boxes(&mut self, memory: &Memory<'_>, schedule: usize, tiles: Tiles) -> &[Trimmed] {
        let Tiles::Patches { step, storage, trim: Some(Trim { seeds, reach }), .. } = tiles else { return &[] };
        if self.list.replace((schedule, tiles)) != Some((schedule, tiles)) {
            let memory = memory.during(schedule, &[]);
            let [listed, seeds] = [step, seeds].map(|list| Slots::new(&memory, storage, list));
            let is_seed = |patch: usize| (seeds.rows[patch] as usize) < seeds.active;
            let mut surroundings = Surroundings::new(storage.grid, reach);
            self.boxes.clear();
            // In the field's order, a box finds in the cache much of what its neighbour has read.
            let slots = listed.rows.iter().map(|&slot| slot as usize).enumerate();
            for (patch, slot) in slots.filter(|&(_, slot)| slot < listed.active) {
                surroundings.for_each_box(patch, is_seed, |cells| self.boxes.push(Trimmed { slot, cells }));
            }
        }
        &self.boxes
    }
}

/// Remembers the last slot's patch, since cells come slot by slot and finding a patch takes several divisions.
#[derive(Default)]
pub struct LastPatch(Option<(usize, Patch)>);

impl LastPatch {
    #[inline(always)]
    pub fn of(&mut self, slots: &Slots<'_>, slot: usize) -> &Patch {
        if self.0.as_ref().is_some_and(|last| last.0 != slot) {
            self.0 = None;
        }
        &self.0.get_or_insert_with(|| (slot, slots.patch_in(slot))).1
    }
}
