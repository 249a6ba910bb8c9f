//! The product at one point, for a group of squares.

use pulp::Simd;

use super::ahead::Turn;
use crate::backend::cpu::tile::{TILE_ROWS, Tile};

/// One point's inputs, whose squares are `pitch` floats apart, times one panel of weights.
pub struct Product<'a> {
    pub inputs: &'a [f32],
    pub pitch: usize,
    pub panel: &'a [f32],
    /// The weights that will be wanted after these.
    pub next: &'a [f32],
    pub sums: &'a mut [f32],
    pub width: usize,
}

impl Product<'_> {
    #[inline(always)]
    pub fn run<S: Simd, const VECTORS: usize>(mut self, simd: S, squares: usize, turn: Turn<'_>) {
        let mut first = 0;
        while first < squares {
            // The first two register tiles each prefetch half of the next panel. The last two share what is left.
            let ahead = self.next.as_ptr().wrapping_add(first.min(1) * self.panel.len() / 2);
            let left = squares - first;
            let rows = if left > TILE_ROWS { TILE_ROWS.min(left.div_ceil(2)) } else { left };
            turn.fetch(first..first + rows);
            first += match rows {
                1 => self.tile::<S, 1, VECTORS>(simd, first, ahead),
                2 => self.tile::<S, 2, VECTORS>(simd, first, ahead),
                3 => self.tile::<S, 3, VECTORS>(simd, first, ahead),
                4 => self.tile::<S, 4, VECTORS>(simd, first, ahead),
                5 => self.tile::<S, 5, VECTORS>(simd, first, ahead),
                _ => self.tile::<S, 6, VECTORS>(simd, first, ahead),
            };
        }
    }

    /// Returns `ROWS`.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        first: usize,
        ahead: *const f32,
    ) -> usize {
        let mut rows: [&[f32]; ROWS] = [&[]; ROWS];
        for (square, row) in rows.iter_mut().enumerate() {
            *row = &self.inputs[(first + square) * self.pitch..];
        }
        let mut tile = Tile::<S, ROWS, VECTORS>::zeros(simd);
        tile.add(simd, rows, self.panel, Some(ahead));
        tile.store(&mut self.sums[first * self.width..], self.width);
        ROWS
    }
}
