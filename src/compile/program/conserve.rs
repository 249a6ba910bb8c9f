//! The kernel that restores a prediction's conserved sums.
//!
//! A sum's defect is spread over the refined cells or, if those cannot take it, over all. Where a bound lies in the
//! way, each cell takes a share in proportion to its room, so that the sum and the bound both hold.

use super::{BufferId, Tensor};
use crate::domain::{Extent, PatchGrid, cells};

pub struct Conserve {
    pub samples: usize,
    /// The input's newest frame, and the prediction, which changes in place.
    pub before: Tensor,
    pub field: Tensor,
    /// One channel that is 1 on the cells that count, if only some do.
    pub mask: Option<Tensor>,
    /// The depths that say which cells are refined, and their patches. Without them none is.
    pub depths: Option<(BufferId, PatchGrid)>,
    pub sharing: Option<Sharing>,
    /// The weights of the sums are orthonormal, so restoring one leaves the others as they are.
    pub sums: Vec<Vec<Term>>,
}

/// The totals of a field that is in pieces. A piece either finds its own and leaves its cells as they are, or is given
/// the whole field's and spreads them.
#[derive(Clone, Copy, Debug)]
pub struct Sharing {
    /// It holds f64 values as `[sum, total, sample, slice]`. A total is the sum of its slices.
    pub buffer: BufferId,
    pub is_given: bool,
}

impl Sharing {
    /// The words of one value.
    pub const WORDS: usize = 2;

    pub fn words_of(value: f64) -> [u32; Self::WORDS] {
        bytemuck::cast(value)
    }

    /// Adds up the slices of one total.
    pub fn total_of(words: &[u32]) -> f64 {
        words.as_chunks::<{ Self::WORDS }>().0.iter().map(|&words| bytemuck::cast::<_, f64>(words)).sum()
    }
}

impl Conserve {
    /// The numbers in a [`Totals`].
    pub const TOTALS: usize = 5;
    pub const MAX_SLICES: usize = 256;

    /// The parts of a sample that a GPU sums apart. They fix the order of its sums, so they depend on no device.
    pub fn slices(extent: Extent) -> usize {
        cells(extent).div_ceil(4096).min(Self::MAX_SLICES)
    }

    /// Where a [`Sharing`] has the slices of each of one sum's totals.
    pub fn shared_words(&self, sample: usize, sum: usize) -> [std::ops::Range<usize>; Self::TOTALS] {
        let length = Sharing::WORDS * Self::slices(self.field.shape.extent);
        let first = |total: usize| ((sum * Self::TOTALS + total) * self.samples + sample) * length;
        std::array::from_fn(|total| first(total)..first(total) + length)
    }
}

/// One channel of a sum. A missing bound is infinite.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Term {
    pub channel: u32,
    pub weight: f32,
    pub least: f32,
    pub most: f32,
}

impl Term {
    /// The value within its bounds. One that is not finite stays, so that the engine still reports it.
    #[inline(always)]
    pub fn bounded(&self, value: f32) -> f32 {
        if value.is_finite() { value.max(self.least).min(self.most) } else { value }
    }

    /// The bound that the channel meets as the sum rises, or as it falls.
    #[inline(always)]
    pub fn bound(&self, rises: bool) -> f32 {
        if rises == (self.weight > 0.0) { self.most } else { self.least }
    }

    /// Whether any bound limits how far a cell can move the sum. If none does, each cell's room counts as 1.
    pub fn limit(terms: &[Self], rises: bool) -> bool {
        terms.iter().any(|term| term.bound(rises).is_finite())
    }
}

/// What one sum of one sample comes to.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Totals {
    /// The input's sum, less the prediction's.
    pub defect: f64,
    /// The room for the sum to fall and to rise: in all cells, and then in the refined ones.
    pub rooms: [[f64; 2]; 2],
}

/// How a defect is spread.
#[derive(Clone, Copy)]
pub struct Spread {
    pub rises: bool,
    pub only_refined: bool,
    /// The change of the sum in a cell, for each unit of its room.
    pub rate: f64,
}

impl Totals {
    pub fn numbers(&mut self) -> &mut [f64; Conserve::TOTALS] {
        bytemuck::cast_mut(self)
    }

    pub fn spread(&self, terms: &[Term]) -> Spread {
        let rises = self.defect > 0.0;
        let is_limited = Term::limit(terms, rises);
        let [all, refined] = self.rooms.map(|room| room[usize::from(rises)]);
        let only_refined = refined > if is_limited { self.defect.abs() } else { 0.0 };
        let room = if only_refined { refined } else { all };
        // The bounds win where there is too little room.
        let rate = self.defect / if is_limited { room.max(self.defect.abs()) } else { room };
        Spread { rises, only_refined, rate: if rate.is_finite() { rate } else { 0.0 } }
    }
}
