//! One rank's piece of a field that is cut along one axis. The caller moves the ghost cells, and makes the reductions.

use std::ffi::c_void;
use std::ops::Range;

use super::{Fields, Look, Reduction, Share};
use crate::compile::cost::flops_at;
use crate::compile::pieces::Pass;
use crate::domain::{Region, cells, check_shape, extent_of};
use crate::engine::request::Field;
use crate::engine::{DeviceArray, Engine, Refinement, Request};
use crate::error::{Error, Result, ensure, fail};
use crate::model::Model;
use crate::model::cutting::{Cutting, Piece};

/// Combines numbers with those of the other ranks. If any rank gives a failure, it fails on all.
pub type Reduce<'a> = &'a mut dyn FnMut(&mut [f64], Reduction, Option<Error>) -> Result<()>;

/// How a field is cut along one axis.
#[derive(Clone, Debug)]
pub struct Slabs {
    cutting: Cutting,
    grid: Vec<usize>,
    /// The axis among all three.
    axis: usize,
}

/// Where a rank's prediction goes.
pub enum Output<'a> {
    /// To the host, like its input.
    Host(&'a mut [f32]),
    /// To the GPU that has its input, in order with a `CUstream`.
    Device(&'a DeviceArray, *mut c_void),
}

impl Slabs {
    /// The request gives only the effort. `axis` is one of the grid's.
    pub fn new(model: &Model, request: &Request<'_>, grid: &[usize], axis: usize) -> Result<Self> {
        ensure!(
            grid.len() == model.grid().len() && axis < grid.len(),
            Input,
            "{} has no axis {axis} in {grid:?}",
            model.name()
        );
        let cannot = format_args!("{} cannot be split over ranks", model.name());
        let cutting = request.cutting(model, grid).map_err(|cause| cause.within(cannot))?;
        Ok(Self { cutting, grid: grid.to_vec(), axis: axis + 3 - grid.len() })
    }

    /// A cut lies at a multiple of this many cells.
    pub fn unit(&self) -> usize {
        self.cutting.unit[self.axis]
    }

    /// The most ranks that can each have some cells.
    pub fn most(&self) -> usize {
        self.cutting.most(self.axis)
    }

    /// The rows that a rank holds if it owns these. They may pass the ends of a periodic axis.
    pub fn held(&self, rows: Range<usize>) -> Range<isize> {
        let held = self.piece(rows).held;
        held.start[self.axis]..held.start[self.axis] + held.extent[self.axis] as isize
    }

    /// The FLOPs that a patch of each depth takes, over those of the base alone.
    pub fn work(model: &Model) -> Result<Vec<f64>> {
        let flops = |depth: usize| flops_at(model, depth).map(|flops| (flops.base + flops.refinement).max(1) as f64);
        let base = flops(0)?;
        (0..=model.max_depth()).map(|depth| Ok((flops(depth)? / base).max(1.0))).collect()
    }

    fn piece(&self, rows: Range<usize>) -> Piece {
        self.cutting
            .piece(Region::whole(self.cutting.extent).with_cells(self.axis, rows.start as isize..rows.end as isize))
    }

    /// Predicts a rank's own `rows` from a request whose input has the [`Self::held`] ones.
    ///
    /// # Safety
    /// For fields on a GPU, as for [`Engine::enqueue`].
    pub unsafe fn predict(
        &self,
        engine: &mut Engine,
        request: &Request<'_>,
        rows: Range<usize>,
        output: Output<'_>,
        reduce: Reduce<'_>,
    ) -> Result<Refinement> {
        let piece = self.piece(rows);
        let own = engine.model.field_kind().full_shape(request.input.shape(), &["sample"])?;
        check_shape("the input", &own[2..], &piece.held.extent)?;
        if let Output::Host(values) = &output {
            let outputs = engine.model.frame_shape(engine.model.grid())?[0];
            check_shape("the output", &[values.len()], &[own[0] * outputs * cells(piece.owned.extent)])?;
        }
        let shape = [&own[..2], &self.grid].concat();
        let mut rank = Rank { piece: [piece], grid: &self.grid, input: request.input, output, reduce };
        Ok(engine.predict_share(request, &shape, &mut rank)?.remove(0))
    }
}

struct Rank<'a, 'output, 'reduce> {
    piece: [Piece; 1],
    grid: &'a [usize],
    input: Field<'a>,
    output: Output<'output>,
    reduce: Reduce<'reduce>,
}

impl Share for Rank<'_, '_, '_> {
    fn pieces(&self) -> &[Piece] {
        &self.piece
    }

    fn inspect(&mut self, look: Look<'_>) -> Result<bool> {
        let Field::Host(input) = self.input else { return Ok(false) };
        let [Piece { owned, held }] = self.piece;
        let in_field = owned.runs(extent_of(self.grid));
        // Each of those runs lies within one of these.
        let in_input = owned.within(held).runs(held.extent);
        for (plane, values) in input.values.chunks(cells(held.extent)).enumerate() {
            for run in &in_field {
                let own = &in_input[in_input.partition_point(|own| own.in_region.end <= run.in_region.start)];
                let first = own.in_field.start + run.in_region.start - own.in_region.start;
                look(plane, run.in_field.start, &values[first..][..run.in_field.len()])?;
            }
        }
        Ok(true)
    }

    fn lend(&mut self, _: usize, _: Pass, run: &mut dyn FnMut(Fields<'_>) -> Result<Refinement>) -> Result<Refinement> {
        match (self.input, &mut self.output) {
            (Field::Host(input), Output::Host(output)) => run(Fields::Host { input, output }),
            (Field::Device(input), &mut Output::Device(output, stream)) => {
                run(Fields::Device { input, output, stream })
            }
            _ => fail!(Input, "a rank's input and its prediction must be on one device"),
        }
    }

    fn reduce(&mut self, values: &mut [f64], how: Reduction, failure: Option<Error>) -> Result<()> {
        (self.reduce)(values, how, failure)
    }
}
