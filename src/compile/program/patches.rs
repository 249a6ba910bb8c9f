//! The kernels that move values between fields and patches, and that draw their noise.

use super::{Tensor, Tiles};
use crate::adapt::windows::Windows;
use crate::domain::{AXES, Extent, Sparse, index_of};

/// Copies the window of each active patch into its row of `target`. A source of one cell stays one cell.
pub struct Gather {
    pub windows: Windows,
    pub source: Tensor,
    pub target: Tensor,
}

/// `sigma` times the noise of the field cell that each cell of `target` stands for.
pub struct Noise {
    pub tiles: Tiles,
    pub windows: Windows,
    pub step: usize,
    pub sigma: f64,
    pub place: Place,
    pub target: Tensor,
}

/// Where a grid lies in the whole field, round which it may wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub origin: Extent,
    pub whole: Extent,
}

impl Place {
    pub fn whole(extent: Extent) -> Self {
        Self { origin: [0; 3], whole: extent }
    }

    /// The position in the whole field of one of the grid's cells.
    pub fn of(&self, cell: Extent) -> Extent {
        AXES.map(|axis| (self.origin[axis] + cell[axis]) % self.whole[axis])
    }

    /// The number that keys that cell's noise.
    pub fn number(&self, cell: Extent) -> u32 {
        index_of(self.of(cell), self.whole) as u32
    }
}

/// `base`, plus the weighted corrections of the active windows over each cell.
pub struct Blend {
    pub windows: Windows,
    pub base: Tensor,
    pub refined: Tensor,
    /// The windows hold refined fields, rather than corrections.
    pub holds_fields: bool,
    pub target: Tensor,
}

/// Writes the sparse `values` into `target` on the patches that are active at `step`, added to any field `onto`.
pub struct Scatter {
    pub step: usize,
    pub values: Tensor,
    pub onto: Option<Tensor>,
    pub target: Tensor,
}

impl Scatter {
    pub fn tiles(&self) -> Tiles {
        Tiles::Patches { step: self.step, storage: self.storage(), ring: false, trim: None }
    }

    pub fn storage(&self) -> Sparse {
        self.values.sparse.expect("the values are sparse")
    }
}
