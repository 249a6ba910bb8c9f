//! The end of a piece's program: it keeps the piece's own cells, and shares the conserved sums with the other pieces.

use super::builder::Builder;
use super::program::{BufferId, Conserve, Element, Place, Ports, Role, Sharing, Tensor};
use crate::domain::{AXES, Extent, NO_MARGIN, ONE_CELL, PatchGrid, Region, Shape, extent_of, lift};
use crate::error::Result;
use crate::model::graph::{Op, Source};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PieceSpecification {
    /// The cells of the grid that are no ghosts. The prediction has only these.
    pub owned: Region,
    /// The grid's start in the whole field, and the extent of that. A model that knows no place needs neither.
    pub within: Option<([isize; 3], Extent)>,
    pub pass: Pass,
}

/// One of the runs that a frame takes of each piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Finds the forecasts by which the pieces agree on a budget. A tolerance also needs the base's `sizes`.
    Survey { sizes: bool },
    /// Predicts. If the model conserves sums, it ends with the piece's part of their totals.
    Predict,
    /// Takes that prediction and the whole field's totals, and restores the sums.
    Finish,
}

impl PieceSpecification {
    pub fn start(&self) -> Extent {
        self.owned.start.map(|cell| cell as usize)
    }
}

impl Builder<'_> {
    /// Notes where the networks' grid lies in the one that the whole field would give them. Both have any ghost cells
    /// of boundary rules, of which this one has some `before` each axis.
    pub fn locate(&mut self, piece: &PieceSpecification, before: Extent, depth: usize) {
        let Some((start, field)) = piece.within else { return };
        let ghosts = self.model.ghosts(&field[3 - self.grid.len()..], depth);
        let (first, whole) = ghosts.map_or((NO_MARGIN, field), |ghosts| (ghosts.before, ghosts.extent));
        let origin =
            |axis: usize| (start[axis] + first[axis] as isize - before[axis] as isize).rem_euclid(whole[axis] as isize);
        self.place = Place { origin: AXES.map(|axis| origin(axis) as usize), whole };
    }

    /// The place of a value at any level.
    pub fn place_of(&self, extent: Extent) -> Place {
        let grid = extent_of(self.grid);
        if self.place == Place::whole(grid) || extent == ONE_CELL {
            return Place::whole(extent);
        }
        let level = AXES.map(|axis| grid[axis].div_ceil(extent[axis]));
        let at_level = |cells: Extent| AXES.map(|axis| cells[axis].div_ceil(level[axis]));
        Place { origin: at_level(self.place.origin), whole: at_level(self.place.whole) }
    }

    /// All that follows the crop of the prediction. `input` and any `depths` still have their ghost cells.
    pub fn end_piece(
        &mut self,
        piece: &PieceSpecification,
        (input, parameters): (Tensor, Option<Tensor>),
        depths: Option<BufferId>,
        samples: usize,
        ports: &mut Ports,
    ) -> Result<()> {
        if let Pass::Survey { .. } = piece.pass {
            return Ok(());
        }
        let sums = self.model.orthonormal_sums().len();
        let bounds_read = self.model.manifest.bounds.iter().flatten().any(|node| node.op == Op::Input(Source::A));
        let own_input = (sums > 0 || bounds_read).then(|| {
            let own = self.field(samples, Shape { extent: piece.owned.extent, ..input.shape }, Role::Internal);
            self.crop(input, piece.start(), samples, own)
        });
        if let Some(own_input) = own_input.filter(|_| sums > 0) {
            let is_given = piece.pass == Pass::Finish;
            let words = Sharing::WORDS * Conserve::TOTALS * sums * samples * Conserve::slices(piece.owned.extent);
            let buffer = self.buffer(Element::U32, words, if is_given { Role::Input } else { Role::Output });
            let sharing = Sharing { buffer, is_given };
            let depths = depths.map(|depths| self.own_depths(piece, depths, input.shape.extent, samples));
            self.conserve(own_input, ports.prediction, depths, samples, Some(sharing));
            ports.totals = Some(sharing);
            if !is_given {
                return Ok(());
            }
        }
        self.bound([own_input, parameters], samples, ports.prediction)
    }

    fn own_depths(
        &mut self,
        piece: &PieceSpecification,
        depths: BufferId,
        held: Extent,
        samples: usize,
    ) -> (BufferId, PatchGrid) {
        let patch = lift(&self.model.refinement().expect("a model with depths has patches").patch, 1);
        let grid = PatchGrid { extent: piece.owned.extent, patch };
        let own = self.buffer(Element::U32, samples * grid.count(), Role::Internal);
        let source = Tensor::of_words(depths, PatchGrid { extent: held, patch }.counts());
        let start = AXES.map(|axis| piece.start()[axis] / patch[axis]);
        self.crop(source, start, samples, Tensor::of_words(own, grid.counts()));
        (own, grid)
    }
}
