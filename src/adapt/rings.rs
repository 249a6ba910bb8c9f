//! The patches and the cells that one stage computes.
//!
//! A stage's result is wanted on its *seeds*: the patches that keep it, and those where the next stage reads it. An
//! earlier layer is wanted on a ring round them too, as wide as that layer's reach. Each patch gets a depth in the
//! stage's own schedule, so that the packing makes every one of these nested sets a prefix. From the outside in, its
//! lists are the rings, one for each patch of their width, then the seeds, and then the stage's steps.
//!
//! Rings always wrap round the field, since only the layer that reads them knows where the walls are.

use std::ops::RangeInclusive;

use super::surroundings::Surroundings;
use crate::domain::{AXES, Extent, PatchGrid};

/// How a stage's own depths follow from the prediction's.
#[derive(Clone, Debug, PartialEq)]
pub struct Enlistment {
    /// The depths of the patches that keep the stage's result. The first takes one step of it.
    pub keeping: RangeInclusive<usize>,
    pub steps: usize,
    /// The lists that come before those of the steps: none, or one for each ring and one for the seeds.
    pub outer_lists: usize,
    pub reader: Option<Reader>,
}

/// Where the next stage reads a stage's result: within `rings` of the patches that have `least_depth` in its schedule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reader {
    pub least_depth: usize,
    pub rings: usize,
}

impl Enlistment {
    /// Fills the stage's `own` depths from those of the prediction, and those of any reader's schedule.
    pub fn enlist(&self, grid: PatchGrid, [depths, readers]: [&[u32]; 2], own: &mut [u32]) {
        own.fill(0);
        let keeps = |&patch: &usize| self.keeping.contains(&(depths[patch] as usize));
        self.spread(grid, (0..depths.len()).filter(keeps), 0, own);
        for patch in (0..depths.len()).filter(keeps) {
            own[patch] = (self.outer_lists + self.steps.min(depths[patch] as usize + 1 - self.keeping.start())) as u32;
        }
        if let Some(Reader { least_depth, rings }) = self.reader {
            self.spread(grid, (0..readers.len()).filter(|&patch| readers[patch] as usize >= least_depth), rings, own);
        }
    }

    /// Makes seeds of the patches within `seed_rings` of some, and lays the rings round those.
    fn spread(&self, grid: PatchGrid, patches: impl Iterator<Item = usize>, seed_rings: usize, own: &mut [u32]) {
        let Some(rings) = self.outer_lists.checked_sub(1) else { return };
        let mut surroundings = Surroundings::new(grid, grid.patch.map(|side| side * (rings + seed_rings)));
        for patch in patches {
            surroundings.for_each_neighbour(patch, |neighbour, ring, _| {
                own[neighbour] = own[neighbour].max((self.outer_lists - ring.saturating_sub(seed_rings)) as u32);
            });
        }
    }
}

/// The rings of patches that hold every cell within `reach` of a seed.
pub fn rings_for(grid: PatchGrid, reach: Extent) -> usize {
    let counts = grid.counts();
    AXES.map(|axis| reach[axis].div_ceil(grid.patch[axis]).min(counts[axis] / 2)).into_iter().fold(0, usize::max)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::domain::{cells, index_of, positions};

    proptest! {
        #[test]
        fn the_boxes_of_the_listed_patches_hold_each_cell_within_reach_once(
            extent in [1..4_usize, 1..9_usize, 1..14_usize], patch in [1..4_usize, 1..5_usize, 1..6_usize],
            reach in [0..3_usize, 0..6_usize, 0..9_usize],
            picks in prop::collection::vec(any::<prop::sample::Index>(), 0..3),
        ) {
            let grid = PatchGrid { extent, patch };
            let mut depths = vec![0; grid.count()];
            picks.iter().for_each(|pick| *pick.get_mut(&mut depths) = 1);
            let outer_lists = rings_for(grid, reach) + 1;
            let mut own = depths.clone();
            Enlistment { keeping: 1..=1, steps: 1, outer_lists, reader: None }.enlist(grid, [&depths, &[]], &mut own);

            let mut times = vec![0; cells(extent)];
            let mut surroundings = Surroundings::new(grid, reach);
            for listed in (0..own.len()).filter(|&patch| own[patch] > 0) {
                surroundings.for_each_box(listed, |patch| own[patch] as usize >= outer_lists, |ranges| {
                    for at in positions(ranges.clone().map(|range| range.len())) {
                        let cell = AXES.map(|axis| grid.locate(listed).corner[axis] + ranges[axis].start + at[axis]);
                        times[index_of(cell, extent)] += 1;
                    }
                });
            }
            for cell in positions(extent) {
                let is_near = |other: Extent| AXES.into_iter().all(|axis| {
                    let apart = cell[axis].abs_diff(other[axis]);
                    apart.min(extent[axis] - apart) <= reach[axis]
                });
                let is_wanted = positions(extent).any(|other| depths[grid.patch_of(other)] == 1 && is_near(other));
                prop_assert_eq!(times[index_of(cell, extent)], usize::from(is_wanted));
            }
        }
    }
}
