//! The table between patches and their slots, while a program runs.

use super::arena::Memory;
use crate::domain::{Extent, Patch, Sparse, cells, index_of};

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
        let schedule = memory.program.schedule();
        let [order, rows, active] =
            [schedule.order, schedule.rows, schedule.counts].map(|list| memory.buffer::<u32>(list).all());
        Self { storage, counts: storage.grid.counts(), order, rows, active: active[step] as usize }
    }

    pub fn patch_in(&self, slot: usize) -> Patch {
        self.storage.grid.locate(self.order[slot] as usize)
    }

    /// The slot of the patch at `place`, if that patch is active.
    #[inline(always)]
    pub fn slot_at(&self, sample: usize, place: Extent) -> Option<usize> {
        let slot = self.rows[sample * cells(self.counts) + index_of(place, self.counts)] as usize;
        (slot < self.active).then_some(slot)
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
