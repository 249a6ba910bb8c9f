//! The kernel that restores a prediction's conserved sums.
//!
//! A sum's defect is spread over the refined cells or, if those cannot take it, over all. Where a bound lies in the
//! way, each cell takes a share in proportion to its room, so that the sum and the bound both hold.

use super::Tensor;

pub struct Conserve {
    pub samples: usize,
    /// The input's newest frame, and the prediction, which changes in place.
    pub before: Tensor,
    pub field: Tensor,
    /// One channel that is 1 on the cells that count, if only some do.
    pub mask: Option<Tensor>,
    /// Whether the first schedule's depths say which cells are refined. Otherwise none is.
    pub has_depths: bool,
    /// The weights of the sums are orthonormal, so restoring one leaves the others as they are.
    pub sums: Vec<Vec<Term>>,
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
#[derive(Clone, Copy, Debug, Default)]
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
