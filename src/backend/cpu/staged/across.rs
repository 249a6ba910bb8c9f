//! The product whose vectors lie across a bundle's channels. The inputs are broadcast, unless it is depthwise.

use pulp::{Simd, WithSimd};

use super::plan::{MAX_BUNDLES, MAX_TILE_ROWS, Plan};
use crate::backend::cpu::fetch::Fetcher;
use crate::backend::cpu::tile::Tile;
use crate::domain::{Extent, cells, index_of, position_of};

/// The sums of `counts` bundles, as `[bundle][column]`.
pub struct Product<'a> {
    pub plan: &'a Plan,
    pub counts: Extent,
    pub staged: &'a [f32],
    pub sums: &'a mut [f32],
    pub fetcher: &'a mut Fetcher,
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let Plan { cut, distances, weights } = self.plan;
        // The spare rows of the last register tile repeat the first bundle.
        let mut starts = [0; MAX_BUNDLES + MAX_TILE_ROWS];
        for (line, starts) in starts[..cells(self.counts)].chunks_mut(self.counts[2]).enumerate() {
            let [_, z, y] = position_of(line, [1, self.counts[0], self.counts[1]]);
            let first = index_of([z * cut.bundles.step[0], y * cut.bundles.step[1], 0], cut.staged);
            for (x, start) in starts.iter_mut().enumerate() {
                *start = ((first + x * cut.bundles.step[2]) * cut.cell_stride) as u32;
            }
        }
        self.fetcher.spread_over(cut.columns.div_ceil(cut.panels.width) * cells(self.counts).div_ceil(MAX_TILE_ROWS));
        for (first, panel) in (0..).step_by(cut.panels.width).zip(weights.chunks(cut.panels.width * distances.count()))
        {
            let has_room = const { S::REGISTER_COUNT >= 32 };
            match cut.panels.width.min(cut.columns - first) / S::F32_LANES {
                1 => self.multiply::<S, 8, 1>(simd, &starts, first, panel),
                2 if has_room => self.multiply::<S, 8, 2>(simd, &starts, first, panel),
                2 => self.multiply::<S, 6, 2>(simd, &starts, first, panel),
                _ if has_room => self.multiply::<S, 8, 3>(simd, &starts, first, panel),
                _ => self.multiply::<S, 4, 3>(simd, &starts, first, panel),
            }
        }
    }
}

impl Product<'_> {
    #[inline(always)]
    fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        starts: &[u32],
        first_column: usize,
        panel: &[f32],
    ) {
        let Plan { cut, distances, .. } = self.plan;
        let first_input = if cut.is_depthwise { first_column } else { cut.panels.first_input(first_column) };
        for row in (0..cells(self.counts)).step_by(ROWS) {
            self.fetcher.turn();
            let mut rows = [&self.staged[first_input..]; ROWS];
            rows.iter_mut().zip(&starts[row..]).for_each(|(row, &start)| *row = &row[start as usize..]);
            let mut tile = Tile::<S, ROWS, VECTORS>::zeros(simd);
            if cut.is_depthwise {
                tile.add_lane_by_lane(simd, rows, distances, panel);
            } else {
                tile.add_scattered(simd, rows, distances, panel);
            }
            tile.store(&mut self.sums[row * cut.columns + first_column..], cut.columns);
        }
    }
}
