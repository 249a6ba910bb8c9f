//! The packed lists of patches, and the tiles that a kernel walks.

use super::BufferId;
use crate::adapt::rings::Enlistment;
use crate::domain::{Extent, PatchGrid, Sparse};
use crate::model::ghosts::Origin;

/// The packed schedule, in device buffers. See [`crate::adapt::order::Packing`].
#[derive(Clone, Debug)]
pub struct Schedule {
    pub grid: PatchGrid,
    pub samples: usize,
    /// The first stage that walks it.
    pub stage: usize,
    /// The most patches of the batch that a list holds. With none, the depths are not packed.
    pub slots: usize,
    pub steps: usize,
    pub depths: BufferId,
    pub order: BufferId,
    pub rows: BufferId,
    pub counts: BufferId,
    /// Gets the number of patches that want a slot, if they may be too many. The result then means nothing.
    pub demand: Option<BufferId>,
    /// How a stage's own depths are found, and the schedule of any stage that reads its result.
    pub enlistment: Option<Enlistment>,
    pub read_by: Option<usize>,
    /// Set if it has the first schedule's depths on a grid with ghost patches, which come from these.
    pub origins: Option<[Vec<Origin>; 3]>,
}

impl Schedule {
    /// Patches in the whole batch.
    pub fn patches(&self) -> usize {
        self.samples * self.grid.count()
    }

    /// The buffers that packing fills.
    pub fn lists(&self) -> impl Iterator<Item = BufferId> {
        [self.order, self.rows, self.counts].into_iter().filter(|_| self.slots > 0)
    }

    /// The number here of one of the prediction's steps, or of the stage's first.
    pub fn list_of(&self, step: Option<usize>) -> usize {
        let Some(own) = &self.enlistment else { return step.unwrap_or(0) };
        own.outer_lists + step.map_or(0, |step| step + 1 - own.keeping.start())
    }
}

/// The cells that a kernel computes. The lengths of the last three lists are known only on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tiles {
    /// Every cell of every sample.
    Dense { samples: usize },
    /// Every cell of the packed windows that are active at `step`. A window is a sample of its tensors.
    Windows { step: usize },
    /// The slots of the patches that are active at `step`: their own cells, and perhaps their rings, which lie in the
    /// patches that rest. Every tensor that the kernel uses cell by cell has this storage.
    Patches { step: usize, storage: Sparse, ring: bool, trim: Option<Trim> },
    /// Every cell of the samples that have not settled. The schedule has each sample as one patch.
    Running,
}

/// Leaves out the cells of a list that are not within `reach` of a patch in the list `seeds`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trim {
    pub seeds: usize,
    pub reach: Extent,
}

impl Tiles {
    pub fn storage(self) -> Option<Sparse> {
        match self {
            Self::Patches { storage, .. } => Some(storage),
            Self::Dense { .. } | Self::Windows { .. } | Self::Running => None,
        }
    }

    /// How far past each side of a patch a kernel computes.
    pub fn ring(self) -> Extent {
        match self {
            Self::Patches { storage, ring: true, .. } => storage.margin,
            Self::Patches { .. } | Self::Dense { .. } | Self::Windows { .. } | Self::Running => [0; 3],
        }
    }

    /// The start and the sides of what a kernel computes in each tile of `extent`. It skips a margin, except for rings.
    pub fn walked_part(self, extent: Extent) -> (Extent, Extent) {
        match self {
            Self::Patches { storage, ring: false, .. } => (storage.margin, storage.grid.patch),
            Self::Patches { .. } | Self::Dense { .. } | Self::Windows { .. } | Self::Running => ([0; 3], extent),
        }
    }
}
