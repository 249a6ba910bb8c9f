//! Where a field may be cut into pieces, and how many ghost cells each piece needs.
//!
//! A piece holds its own cells and, past each cut, as many of its neighbours' as the whole prediction reaches. It runs
//! as a field in its own right, between the model's own boundaries. Those are right at a side of the whole field, and
//! at a cut they spoil only ghost cells.

use super::Model;
use super::description::Boundary;
use super::ghosts::least_common_multiple;
use super::graph::{Node, Op, PadMode, ResizeMode};
use super::refinement::Refiner;
use super::{reach, shape};
use crate::domain::{AXES, Extent, NO_MARGIN, ONE_CELL, Region, element_count, extent_of, lift};
use crate::error::{Result, ensure, fail};

/// Noise and ties number the cells of a field in 32 bits.
pub const MAX_FIELD_CELLS: usize = 1 << 32;

#[derive(Clone, Copy, Debug)]
pub struct Cutting {
    pub extent: Extent,
    /// Cuts lie at multiples of this, so that strides and patches start where they do in the whole field.
    pub unit: Extent,
    /// The ghost cells past a cut.
    pub reach: Extent,
    /// Whether the two ends of each axis are neighbours.
    pub wraps: [bool; 3],
}

/// A box of cells that is predicted by itself.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub owned: Region,
    /// The owned cells and the ghost cells round them.
    pub held: Region,
}

impl Cutting {
    /// The most pieces along an axis. Past the end of a ragged periodic axis, strides and patches would be out of step.
    pub fn most(&self, axis: usize) -> usize {
        let is_ragged = !self.extent[axis].is_multiple_of(self.unit[axis]);
        if self.wraps[axis] && is_ragged { 1 } else { self.extent[axis].div_ceil(self.unit[axis]) }
    }

    pub fn piece(&self, owned: Region) -> Piece {
        let mut held = owned;
        for axis in AXES.into_iter().filter(|&axis| owned.extent[axis] < self.extent[axis]) {
            let start = owned.start[axis] - self.reach[axis] as isize;
            let end = owned.start[axis] + (owned.extent[axis] + self.reach[axis]) as isize;
            let inside = start.max(0)..end.min(self.extent[axis] as isize);
            held = held.with_cells(axis, if self.wraps[axis] { start..end } else { inside });
        }
        Piece { owned, held }
    }

    /// One of `counts` pieces of about one size. The first are the longest.
    pub fn even_piece(&self, counts: Extent, place: Extent) -> Piece {
        let cut = |axis: usize, place: usize| {
            let units = self.extent[axis].div_ceil(self.unit[axis]);
            let before = units / counts[axis] * place + place.min(units % counts[axis]);
            (before * self.unit[axis]).min(self.extent[axis]) as isize
        };
        let along =
            |owned: Region, axis: usize| owned.with_cells(axis, cut(axis, place[axis])..cut(axis, place[axis] + 1));
        self.piece(AXES.into_iter().fold(Region::whole(self.extent), along))
    }
}

impl Model {
    /// How a prediction that goes to this `depth` may cut `grid`, or why it may not.
    pub(crate) fn cutting(&self, grid: &[usize], depth: usize) -> Result<Cutting> {
        let is_sized = element_count(grid).is_some_and(|cells| cells <= MAX_FIELD_CELLS);
        ensure!(is_sized, Input, "the grid {grid:?} has over {MAX_FIELD_CELLS} cells, which is the limit");
        self.check_can_be_cut()?;
        let patch = self.refinement().map_or(ONE_CELL, |refinement| lift(&refinement.patch, 1));
        let level = self.coarsest_level();
        let unit = AXES.map(|axis| least_common_multiple(level[axis], patch[axis]));
        let reach = self.whole_reach(depth, true);
        let mut wraps = [false; 3];
        for (axis, wraps) in wraps.iter_mut().enumerate().skip(3 - grid.len()) {
            *wraps = self.is_periodic(axis)?;
        }
        let reach = AXES.map(|axis| reach[axis].next_multiple_of(unit[axis]));
        Ok(Cutting { extent: extent_of(grid), unit, reach, wraps })
    }

    /// Whether a prediction depends on where its cells lie in the whole field, through coordinates or noise.
    pub(crate) fn knows_place(&self) -> bool {
        let mut stages = self.refinement().into_iter().flat_map(|refinement| &refinement.stages);
        self.nodes().any(|node| matches!(node.op, Op::Ramp { .. } | Op::Noise { .. }))
            || stages.any(|stage| matches!(stage.refiner, Refiner::Denoising { .. }))
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.networks().chain(self.refinement().map(|refinement| refinement.estimator.as_slice())).flatten()
    }

    fn check_can_be_cut(&self) -> Result<()> {
        for Node { name, op, .. } in self.nodes() {
            let is_tied =
                matches!(op, Op::CellShift(_) | Op::Constant(_) | Op::Resize { mode: ResizeMode::LinearCorners, .. });
            let is_local = !is_tied && reach::of_inputs(op, &self.weights, NO_MARGIN).is_some();
            ensure!(is_local, Input, "{name}: `{}` needs the whole field", op.name());
        }
        let name = self.name();
        ensure!(self.recurrence().is_none(), Input, "{name} repeats a step until the whole field has settled");
        ensure!(!self.manifest.has_residual(), Input, "{name}: its `residual` needs the whole field");
        ensure!(!self.manifest.synthetic, Input, "{name} is a preset, whose depths are given");
        ensure!(!self.manifest.base.is_empty(), Input, "{name} has no base of its own");
        // This also refuses a pool of the whole field.
        self.reach()?;
        let keeps_grid = self.output_shape(self.grid())?.extent == extent_of(self.grid());
        ensure!(keeps_grid, Input, "{name} changes the grid");
        Ok(())
    }

    fn is_periodic(&self, axis: usize) -> Result<bool> {
        if let Some(sides) = &self.description.boundaries {
            return Ok(sides[axis + sides.len() - 3][0] == Boundary::Periodic);
        }
        let wraps = |node: &&Node| match &node.op {
            Op::Conv(conv) => lift(&conv.periodic, false)[axis] && lift(&conv.padding, 0)[axis] > 0,
            Op::Pad { mode, before, after } => {
                *mode == PadMode::Circular && lift(before, 0)[axis].max(lift(after, 0)[axis]) > 0
            }
            _ => false,
        };
        let Some(Node { name, op, .. }) = self.nodes().find(wraps) else { return Ok(false) };
        if !self.wraps(axis) {
            fail!(Input, "{name}: `{}` wraps round an axis that other layers pad", op.name());
        }
        Ok(true)
    }

    /// Whether a field on `grid` is past the limit of what runs whole.
    pub(crate) fn is_too_large(grid: &[usize]) -> bool {
        element_count(grid).is_none_or(|cells| cells > shape::MAX_CELLS)
    }
}
