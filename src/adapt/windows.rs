//! Isolated patches: which cells a window holds, and how windows blend back into the field.

use bytemuck::{Pod, Zeroable};

use crate::domain::{AXES, Extent, NO_MARGIN, PatchGrid, wrapped};

/// Each patch with a halo round it. All windows have one size, also those of short patches.
#[derive(Clone, Copy, Debug)]
pub struct Windows {
    pub grid: PatchGrid,
    pub halo: Extent,
    pub periodic: [bool; 3],
}

/// One window's part in a cell, along one axis. A cell's weight is the product over the axes.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Cover {
    /// The patch's position among the patches of this axis.
    pub place: u32,
    /// The cell's position in that patch's window.
    pub local: u32,
    pub weight: f32,
}

impl Windows {
    /// One window that is the whole field.
    pub fn whole(extent: Extent) -> Self {
        Self { grid: PatchGrid::whole(extent), halo: NO_MARGIN, periodic: [false; 3] }
    }

    pub fn extent(&self) -> Extent {
        AXES.map(|axis| self.grid.patch[axis] + 2 * self.halo[axis])
    }

    /// The field position that a window holds at `local`, unless that is past a wall.
    pub fn source(&self, axis: usize, place: usize, local: usize) -> Option<usize> {
        let position = (place * self.grid.patch[axis] + local) as isize - self.halo[axis] as isize;
        wrapped(position, self.grid.extent[axis], self.periodic[axis])
    }

    /// Gives each position of an axis its own window and then the neighbour's, whose weight may be zero.
    pub fn covers(&self, axis: usize) -> Vec<[Cover; 2]> {
        let size = self.grid.patch[axis];
        let halo = self.halo[axis];
        let count = self.grid.counts()[axis];
        let length = |place: usize| self.grid.length(axis, place);
        // A ramp reaches at most half way into either patch, so two ramps never meet.
        let reach = |left: usize, right: usize| {
            let has_border = self.periodic[axis] || left < right;
            if has_border { halo.min(length(left) / 2).min(length(right) / 2) } else { 0 }
        };
        let cover = |place: usize, local: usize, weight| Cover { place: place as u32, local: local as u32, weight };
        let at = |position: usize| {
            let own = position / size;
            let offset = position % size;
            let before = (own + count - 1) % count;
            let after = (own + 1) % count;
            let remaining = length(own) - 1 - offset;
            let neighbour = if offset < reach(before, own) {
                cover(before, halo + length(before) + offset, fade(offset, reach(before, own)))
            } else if remaining < reach(own, after) {
                cover(after, halo - 1 - remaining, fade(remaining, reach(own, after)))
            } else {
                Cover::default()
            };
            [cover(own, halo + offset, 1.0 - neighbour.weight), neighbour]
        };
        (0..self.grid.extent[axis]).map(at).collect()
    }
}

/// A window's weight `beyond` whole cells past its patch's border: a smoothstep of half-width `reach`.
fn fade(beyond: usize, reach: usize) -> f32 {
    let t = 0.5 - (beyond as f64 + 0.5) / (2 * reach) as f64;
    (t * t * (3.0 - 2.0 * t)) as f32
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn weights_sum_to_one_and_read_the_cell_itself(
            extent in [1..6_usize, 1..40, 1..40], patch in [1..4_usize, 1..17, 1..17], halo in 0..9_usize,
            periodic: [bool; 3],
        ) {
            let halo = patch.map(|side| halo.min(side));
            let windows = Windows { grid: PatchGrid { extent, patch }, halo, periodic };
            let covers = AXES.map(|axis| windows.covers(axis));
            for [own, neighbour] in covers.iter().flatten() {
                prop_assert!((own.weight + neighbour.weight - 1.0).abs() <= f32::EPSILON);
            }
            for (axis, covers) in covers.iter().enumerate() {
                for (position, pair) in covers.iter().enumerate() {
                    for cover in pair.iter().filter(|cover| cover.weight != 0.0) {
                        prop_assert!(cover.weight > 0.0 && (cover.local as usize) < windows.extent()[axis]);
                        let source = windows.source(axis, cover.place as usize, cover.local as usize);
                        prop_assert_eq!(source, Some(position));
                    }
                }
            }
        }
    }

    #[test]
    fn a_ramp_is_a_smoothstep_across_each_border_and_absent_at_a_wall() {
        let grid = PatchGrid { extent: [1, 1, 12], patch: [1, 1, 6] };
        let covers = Windows { grid, halo: [0, 0, 2], periodic: [false; 3] }.covers(2);
        let own: Vec<f32> = covers.iter().map(|pair| pair[0].weight * 256.0).collect();
        assert_eq!(own, [256., 256., 256., 256., 245., 175., 175., 245., 256., 256., 256., 256.]);
    }
}
