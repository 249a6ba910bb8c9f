//! The patches within some reach of one, and the cells of it that those reach.
//!
//! The ends of the neighbours' reaches cut a patch into blocks, each of which is reached wholly or not at all. A set of
//! blocks is a bit for each.

use std::ops::Range;

use crate::domain::{AXES, Extent, PatchGrid, cells, position_of};

/// Some cells of a patch, counted from its corner.
pub type Cells = [Range<usize>; 3];

/// At most two neighbours on each side reach into a part of a patch, and the nearer one only if it is short.
const MAX_SEGMENTS: usize = 5;

/// For each axis, the blocks that lie before each of its cuts.
const BEFORE: [[u128; MAX_SEGMENTS + 1]; 3] = {
    let mut sets = [[0; MAX_SEGMENTS + 1]; 3];
    let mut entry = 0;
    while entry < 3 * MAX_SEGMENTS.pow(4) {
        let axis = entry % 3;
        let cut = entry / 3 % MAX_SEGMENTS + 1;
        let block = entry / 3 / MAX_SEGMENTS;
        if block / MAX_SEGMENTS.pow(2 - axis as u32) % MAX_SEGMENTS < cut {
            sets[axis][cut] |= 1 << block;
        }
        entry += 1;
    }
    sets
};

fn blocks_in(axis: usize, segments: &Range<usize>) -> u128 {
    BEFORE[axis][segments.end] & !BEFORE[axis][segments.start]
}

pub struct Surroundings {
    grid: PatchGrid,
    counts: Extent,
    reach: Extent,
    axes: [Along; 3],
}

/// The surroundings on one axis. They are the same for all places, but for those near a short last patch.
#[derive(Default)]
struct Along {
    /// Set if they hold only for this place.
    place: Option<usize>,
    /// The patch itself comes first. On a short axis, some come twice.
    neighbours: Vec<Neighbour>,
    cuts: Vec<usize>,
}

struct Neighbour {
    /// The places from ours onwards to its own, round the axis.
    offset: usize,
    ring: usize,
    blocks: u128,
}

impl Along {
    fn new(grid: PatchGrid, axis: usize, place: usize, reach: usize) -> Self {
        let count = grid.counts()[axis];
        let length = grid.length(axis, place);
        // Each has its offset, the cells from its nearest one to ours, and those of ours that it reaches.
        let mut found = vec![(0, 0, 0..length)];
        for is_before in [true, false] {
            let mut distance = 1;
            for offset in (1..count).map(|steps| if is_before { count - steps } else { steps }) {
                let Some(depth) = reach.checked_sub(distance).map(|further| length.min(further + 1)) else { break };
                found.push((offset, distance, if is_before { 0..depth } else { length - depth..length }));
                distance += grid.length(axis, (place + offset) % count);
            }
        }
        let mut cuts = Vec::from_iter(found.iter().flat_map(|(.., reached)| [reached.start, reached.end]));
        cuts.sort_unstable();
        cuts.dedup();
        let segment_at = |cell: usize| cuts.partition_point(|&cut| cut < cell);
        let neighbour = |(offset, distance, reached): (usize, usize, Range<usize>)| Neighbour {
            offset,
            ring: distance.div_ceil(grid.patch[axis]),
            blocks: blocks_in(axis, &(segment_at(reached.start)..segment_at(reached.end))),
        };
        Self { place: None, neighbours: found.into_iter().map(neighbour).collect(), cuts }
    }
}

impl Surroundings {
    pub fn new(grid: PatchGrid, reach: Extent) -> Self {
        Self { grid, counts: grid.counts(), reach, axes: Default::default() }
    }

    /// Gives `visit` each patch within reach of one, its ring, and the blocks that it reaches. Patches are numbered
    /// across the batch.
    pub fn for_each_neighbour(&mut self, patch: usize, mut visit: impl FnMut(usize, usize, u128)) {
        let counts = self.counts;
        let own = patch % cells(counts);
        let place = position_of(own, counts);
        AXES.into_iter().for_each(|axis| self.move_to(axis, place[axis]));
        let place_of = |axis: usize, neighbour: &Neighbour| {
            let onwards = place[axis] + neighbour.offset;
            onwards.checked_sub(counts[axis]).unwrap_or(onwards)
        };
        for z in &self.axes[0].neighbours {
            for y in &self.axes[1].neighbours {
                let line = patch - own + (place_of(0, z) * counts[1] + place_of(1, y)) * counts[2];
                for x in &self.axes[2].neighbours {
                    visit(line + place_of(2, x), z.ring.max(y.ring).max(x.ring), z.blocks & y.blocks & x.blocks);
                }
            }
        }
    }

    fn move_to(&mut self, axis: usize, place: usize) {
        let last = self.counts[axis] - 1;
        let side = self.grid.patch[axis];
        let patches_between = place.min((last - place).saturating_sub(1));
        let is_near_short = self.grid.length(axis, last) < side && patches_between * side <= self.reach[axis];
        let only = is_near_short.then_some(place);
        let along = &mut self.axes[axis];
        if along.place != only || along.neighbours.is_empty() {
            *along = Along { place: only, ..Along::new(self.grid, axis, place, self.reach[axis]) };
        }
    }

    /// Cuts the cells of a patch that lie within reach of a seed into boxes that do not overlap.
    pub fn for_each_box(&mut self, patch: usize, is_seed: impl Fn(usize) -> bool, mut visit: impl FnMut(Cells)) {
        let mut wanted = 0;
        self.for_each_neighbour(patch, |neighbour, _, blocks| wanted |= if is_seed(neighbour) { blocks } else { 0 });
        let blocks_of =
            |[planes, rows, columns]: &Cells| blocks_in(0, planes) & blocks_in(1, rows) & blocks_in(2, columns);
        while wanted != 0 {
            let first = position_of(wanted.trailing_zeros() as usize, [MAX_SEGMENTS; 3]);
            let mut segments = first.map(|segment| segment..segment + 1);
            for axis in AXES.into_iter().rev() {
                while segments[axis].end + 1 < self.axes[axis].cuts.len() {
                    segments[axis].end += 1;
                    if blocks_of(&segments) & !wanted != 0 {
                        segments[axis].end -= 1;
                        break;
                    }
                }
            }
            wanted &= !blocks_of(&segments);
            visit(
                AXES.map(|axis| self.axes[axis].cuts[segments[axis].start]..self.axes[axis].cuts[segments[axis].end]),
            );
        }
    }
}
