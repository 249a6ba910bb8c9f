//! Whether a field fits the device whole, and if not, which pieces do.

use crate::adapt::policy::Policy;
use crate::compile::pieces::{Pass, PieceSpecification};
use crate::compile::{Allocation, Mode, Specification, compile};
use crate::domain::{AXES, Extent, ONE_CELL, cells, positions};
use crate::engine::{Effort, Engine, MIB, Request};
use crate::error::{Error, Result, fail};
use crate::model::Model;
use crate::model::cutting::{Cutting, Piece};
use crate::model::shape::MAX_CELLS;
use crate::options::Device;

/// Pieces on the CPU take this much unless they are given their room. Larger ones would save little.
const USUAL_HOST_BYTES: usize = 1_500_000_000;
/// What is kept of each patch of the whole field: its depth, its forecasts and its priorities.
const PATCH_BYTES: usize = 48;
/// A piece of this many cells shows how much memory a cell needs.
const PROBED_CELLS: usize = 1 << 16;
/// This leaves a piece room for the ghost cells of boundary rules.
const MAX_PIECE_CELLS: usize = MAX_CELLS / 2;

impl Cutting {
    fn largest(&self, counts: Extent) -> Piece {
        // A piece in the middle has ghost cells on both sides, and the first ones are the longest.
        let mut piece = self.even_piece(counts, [0; 3]);
        for axis in AXES.into_iter().filter(|&axis| counts[axis] > 2 && !self.wraps[axis]) {
            piece.held.start[axis] -= self.reach[axis] as isize;
            piece.held.extent[axis] += self.reach[axis];
        }
        piece
    }

    /// Cuts the longest side again and again, until no piece holds over `limit` cells or none can be cut.
    fn counts_for(&self, limit: usize) -> Extent {
        let mut counts = ONE_CELL;
        while cells(self.largest(counts).held.extent) > limit {
            // The last axis is cut less readily, since its cells are read in one run.
            let length = |&axis: &usize| self.extent[axis] / counts[axis] / if axis == 2 { 2 } else { 1 };
            let Some(axis) = AXES.into_iter().rev().filter(|&axis| counts[axis] < self.most(axis)).max_by_key(length)
            else {
                break;
            };
            counts[axis] = (counts[axis] + counts[axis].div_ceil(16)).min(self.most(axis));
        }
        counts
    }
}

impl Engine {
    /// The pieces of a request that has failed for want of room. Any other `failure` is passed on.
    pub(in crate::engine) fn pieces_instead(&self, request: &Request<'_>, failure: Error) -> Result<Vec<Piece>> {
        let Ok(shape) = self.model.field_kind().full_shape(request.input.shape(), &["sample"]) else {
            return Err(failure);
        };
        let is_near_limit = shape[2..].iter().product::<usize>() > MAX_PIECE_CELLS;
        match failure {
            Error::Memory(cause) if request.cutting(&self.model, &shape[2..]).is_err() && !is_near_limit => {
                let obstacle = request.cutting(&self.model, &shape[2..]).expect_err("it has just failed");
                fail!(Memory, "{cause}. It cannot run in pieces: {obstacle}")
            }
            Error::Memory(_) => self.plan_pieces(request, &shape),
            Error::Input(_) if is_near_limit && self.model.output_shape(&shape[2..]).is_err() => {
                self.plan_pieces(request, &shape)
            }
            failure => Err(failure),
        }
    }

    /// Whether a field of this `shape` should be cut. The host also holds some `copies` of a field that runs whole.
    pub(crate) fn needs_pieces(&self, request: &Request<'_>, shape: &[usize], copies: usize) -> Result<bool> {
        if Model::is_too_large(&shape[2..]) {
            return Ok(true);
        }
        if request.cutting(&self.model, &shape[2..]).is_err() {
            return Ok(false);
        }
        let free = self.opened.backend.free_bytes()? / 10 * 9 + self.arena_bytes;
        match self.bytes_for(request, shape, None, copies) {
            Ok(needed) => Ok(needed > self.memory.unwrap_or(free)),
            Err(Error::Memory(_)) => Ok(true),
            Err(_) => Ok(shape[2..].iter().product::<usize>() > MAX_PIECE_CELLS),
        }
    }

    /// The bytes that pieces may take.
    pub(crate) fn room_for_pieces(&self) -> Result<usize> {
        let free = self.opened.backend.free_bytes()? / 2;
        Ok(self.memory.unwrap_or(if let Device::Cuda(_) = self.device() { free } else { free.min(USUAL_HOST_BYTES) }))
    }

    /// Cuts a field of `[sample, channel, *space]` into about the fewest pieces that fit.
    pub(crate) fn plan_pieces(&self, request: &Request<'_>, shape: &[usize]) -> Result<Vec<Piece>> {
        let grid = &shape[2..];
        let cannot = format_args!("the grid {grid:?} is too large to run whole, and cannot run in pieces");
        let cutting = request.cutting(&self.model, grid).map_err(|cause| cause.within(cannot))?;
        // The rest is for the blocks of a file, and for the plans of pieces of other shapes.
        let room = self.room_for_pieces()? / 16 * 15;
        let is_on_host = !matches!(self.device(), Device::Cuda(_));
        let kept = usize::from(is_on_host) * PATCH_BYTES * self.model.patch_shape(shape).iter().product::<usize>();
        let bytes = |counts: Extent| {
            let Piece { owned, held } = cutting.largest(counts);
            let piece = PieceSpecification { owned: owned.within(held), within: None, pass: Pass::Predict };
            let shape = [&shape[..2], &held.extent[3 - grid.len()..]].concat();
            let within = format_args!("the grid {grid:?} is too large to run whole, and in pieces");
            self.bytes_for(request, &shape, Some(piece), 1).map_err(|cause| cause.within(within))
        };
        let probe = cutting.counts_for(PROBED_CELLS);
        let cell_bytes = bytes(probe)?.div_ceil(cells(cutting.largest(probe).held.extent));
        let mut limit = (room.saturating_sub(kept) / cell_bytes).min(MAX_PIECE_CELLS);
        loop {
            let counts = cutting.counts_for(limit);
            let held = cutting.largest(counts).held.extent;
            let needed = bytes(counts)? + kept;
            if needed <= room {
                return Ok(positions(counts).map(|place| cutting.even_piece(counts, place)).collect());
            }
            if cells(held) > limit {
                let [needed, room] = [needed, room].map(|bytes| bytes as f64 / MIB);
                let sides = &held[3 - grid.len()..];
                fail!(
                    Memory,
                    "the smallest pieces of {grid:?} hold {sides:?} cells and need {needed:.2} MiB on {}, which allows \
                     {room:.2} MiB; free some memory, or raise `memory` (--memory)",
                    self.device()
                );
            }
            limit = cells(held) / 10 * 9;
        }
    }

    /// The most that an input of this `shape` can need, with a slot for every patch. On the CPU, that includes some
    /// further `copies` of the input.
    fn bytes_for(
        &self,
        request: &Request<'_>,
        shape: &[usize],
        piece: Option<PieceSpecification>,
        copies: usize,
    ) -> Result<usize> {
        let allocation = Some(Allocation::Threshold { policy: Policy::Learned });
        let mode = match request.effort_for(&self.model) {
            Effort::Uniform(depth) => Mode::Uniform { depth },
            _ => self.model.check_patches().map(|()| Mode::Adaptive {
                steps: self.model.max_depth(),
                allocation,
                given_depths: false,
            })?,
        };
        let stages = self.model.refinement().map_or(0, |refinement| refinement.stages.len());
        let slots = vec![self.model.patch_shape(shape)[1..].iter().product(); stages];
        let specification = Specification { samples: shape[0], slots, piece, ..Specification::new(&shape[2..], mode) };
        let target = self.opened.backend.target();
        let program = compile(&self.model, &specification, target)?;
        let on_host = if let Device::Cuda(_) = self.device() { 0 } else { copies * shape.iter().product::<usize>() };
        Ok(program.arena_bytes + program.table_bytes(target) + on_host * size_of::<f32>())
    }
}
