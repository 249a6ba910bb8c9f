//! The patches and the cells that one stage computes.
//!
//! A stage's result is wanted on its *seeds*: the patches that keep it, and those where the next stage reads it. An
//! earlier layer is wanted on a ring round them too, as wide as that layer's reach. Each patch gets a depth in the
//! stage's own schedule, so that the packing makes every one of these nested sets a prefix. From the outside in, its
//! lists are the rings, one for each patch of their width, then the seeds, and then the stage's steps.
//!
//! Rings always wrap round the field, since only the layer that reads them knows where the walls are.

use std::ops::{Range, RangeInclusive};

use crate::domain::{AXES, Extent, PatchGrid, cells, index_of, position_of, positions};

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
        for (patch, &depth) in depths.iter().enumerate() {
            if self.keeping.contains(&(depth as usize)) {
                self.spread(grid, patch, 0, own);
                own[patch] = (self.outer_lists + self.steps.min(depth as usize + 1 - self.keeping.start())) as u32;
            }
        }
        if let Some(Reader { least_depth, rings }) = self.reader {
            let read = (0..readers.len()).filter(|&patch| readers[patch] as usize >= least_depth);
            read.for_each(|patch| self.spread(grid, patch, rings, own));
        }
    }

    /// Makes seeds of the patches within `seed_rings` of one, and lays the rings round those.
    fn spread(&self, grid: PatchGrid, patch: usize, seed_rings: usize, own: &mut [u32]) {
        let Some(rings) = self.outer_lists.checked_sub(1) else { return };
        let reach = grid.patch.map(|side| side * (rings + seed_rings));
        for_each_neighbour(grid, patch, reach, |neighbour, along| {
            let ring = AXES.map(|axis| along[axis].distance.div_ceil(grid.patch[axis])).into_iter().fold(0, usize::max);
            own[neighbour] = own[neighbour].max((self.outer_lists - ring.saturating_sub(seed_rings)) as u32);
        });
    }
}

/// The rings of patches that hold every cell within `reach` of a seed.
pub fn rings_for(grid: PatchGrid, reach: Extent) -> usize {
    let counts = grid.counts();
    AXES.map(|axis| reach[axis].div_ceil(grid.patch[axis]).min(counts[axis] / 2)).into_iter().fold(0, usize::max)
}

/// Another patch, as one axis sees it.
#[derive(Clone, Copy)]
struct Neighbour {
    place: usize,
    /// The cells from its nearest one to ours, which is 0 for the patch itself.
    distance: usize,
    is_before: bool,
}

/// The patch at `place`, and those within `reach` of it on one axis. On a short axis, some come twice.
fn neighbours(grid: PatchGrid, axis: usize, place: usize, reach: usize) -> impl Iterator<Item = Neighbour> + Clone {
    let count = grid.counts()[axis];
    let towards = move |is_before: bool| {
        let next = move |last: &Neighbour| {
            let place = match is_before {
                true => last.place.checked_sub(1).unwrap_or(count - 1),
                false if last.place + 1 == count => 0,
                false => last.place + 1,
            };
            let distance = if last.distance == 0 { 1 } else { last.distance + grid.length(axis, last.place) };
            (distance <= reach).then_some(Neighbour { place, distance, is_before })
        };
        std::iter::successors(Some(Neighbour { place, distance: 0, is_before }), next).take(count)
    };
    towards(true).chain(towards(false).skip(1))
}

/// Patches are numbered across the batch.
fn for_each_neighbour(grid: PatchGrid, patch: usize, reach: Extent, mut visit: impl FnMut(usize, [Neighbour; 3])) {
    let counts = grid.counts();
    let first = patch - patch % cells(counts);
    let place = grid.place(patch - first);
    let [planes, rows, columns] = AXES.map(|axis| neighbours(grid, axis, place[axis], reach[axis]));
    planes.for_each(|z| {
        rows.clone().for_each(|y| {
            columns.clone().for_each(|x| visit(first + index_of([z.place, y.place, x.place], counts), [z, y, x]));
        });
    });
}

/// Some cells of a patch, counted from its corner.
pub type Cells = [Range<usize>; 3];

/// At most two neighbours on each side reach into a part of a patch, and the nearer one only if it is short.
const MAX_SEGMENTS: usize = 5;

/// Cuts the cells of a patch that lie within `reach` of a seed into boxes that do not overlap.
pub fn for_each_box(
    grid: PatchGrid,
    patch: usize,
    reach: Extent,
    is_seed: impl Fn(usize) -> bool,
    mut visit: impl FnMut(Cells),
) {
    let place = grid.place(patch % grid.count());
    let lengths = AXES.map(|axis| grid.length(axis, place[axis]));
    if is_seed(patch) {
        return visit(lengths.map(|length| 0..length));
    }
    let reached = |axis: usize, neighbour: Neighbour| {
        let depth = if neighbour.distance == 0 { usize::MAX } else { reach[axis] + 1 - neighbour.distance };
        if neighbour.is_before {
            0..lengths[axis].min(depth)
        } else {
            lengths[axis].saturating_sub(depth)..lengths[axis]
        }
    };

    // The ends of the neighbours' reaches cut the patch into blocks, each of which is wanted wholly or not at all.
    let mut cuts = [[0; MAX_SEGMENTS + 1]; 3];
    let mut segments = [0; 3];
    for axis in AXES {
        let ranges = neighbours(grid, axis, place[axis], reach[axis]).map(|neighbour| reached(axis, neighbour));
        for end in ranges.flat_map(|range| [range.start, range.end]) {
            if !cuts[axis].contains(&end) {
                segments[axis] += 1;
                cuts[axis][segments[axis]] = end;
            }
        }
        cuts[axis][..=segments[axis]].sort_unstable();
    }
    let segment_at = |axis: usize, cell: usize| cuts[axis][..segments[axis]].partition_point(|&cut| cut < cell);
    let mut wanted = 0;
    for_each_neighbour(grid, patch, reach, |neighbour, along| {
        if is_seed(neighbour) {
            let ranges = AXES.map(|axis| reached(axis, along[axis]));
            wanted |=
                bits_of(&AXES.map(|axis| segment_at(axis, ranges[axis].start)..segment_at(axis, ranges[axis].end)));
        }
    });

    while wanted != 0 {
        let first = position_of(wanted.trailing_zeros() as usize, [MAX_SEGMENTS; 3]);
        let mut blocks = first.map(|segment| segment..segment + 1);
        for axis in AXES.into_iter().rev() {
            while blocks[axis].end < segments[axis] {
                blocks[axis].end += 1;
                if bits_of(&blocks) & !wanted != 0 {
                    blocks[axis].end -= 1;
                    break;
                }
            }
        }
        wanted &= !bits_of(&blocks);
        visit(AXES.map(|axis| cuts[axis][blocks[axis].start]..cuts[axis][blocks[axis].end]));
    }
}

/// A bit for each block of a box of blocks.
fn bits_of([planes, rows, columns]: &Cells) -> u128 {
    let line = (1_u128 << columns.end) - (1 << columns.start);
    let first_bit = |[z, y, _]: Extent| index_of([planes.start + z, rows.start + y, 0], [MAX_SEGMENTS; 3]);
    positions([planes.len(), rows.len(), 1]).fold(0, |bits, at| bits | line << first_bit(at))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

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
            for listed in (0..own.len()).filter(|&patch| own[patch] > 0) {
                for_each_box(grid, listed, reach, |patch| own[patch] as usize >= outer_lists, |ranges| {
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
