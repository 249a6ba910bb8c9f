//! A whole field in the host's memory or in files, whose pieces one process takes in turn.

use super::{Fields, Look, Share};
use crate::compile::pieces::Pass;
use crate::domain::{Array, Borrowed, Region, cells, extent_of, pieces};
use crate::engine::request::Field;
use crate::engine::{Engine, Refinement, Request};
use crate::error::{Result, fail};
use crate::model::cutting::Piece;

/// The input is inspected this many values at a time.
const INSPECTED_VALUES: usize = 1 << 16;

/// An input and its prediction. A plane is one channel of one sample, and each call moves a run of its cells.
pub trait Store {
    fn read_input(&mut self, plane: usize, first: usize, values: &mut [f32]) -> Result<()>;
    fn read_output(&mut self, plane: usize, first: usize, values: &mut [f32]) -> Result<()>;
    fn write_output(&mut self, plane: usize, first: usize, values: &[f32]) -> Result<()>;
}

/// Reads or writes a run of a plane's cells, from the first of them.
type Move<'a> = &'a mut dyn FnMut(usize, usize, &mut [f32]) -> Result<()>;

struct InMemory<'a> {
    input: &'a [f32],
    output: &'a mut [f32],
    cells: usize,
}

impl Store for InMemory<'_> {
    fn read_input(&mut self, plane: usize, first: usize, values: &mut [f32]) -> Result<()> {
        values.copy_from_slice(&self.input[plane * self.cells + first..][..values.len()]);
        Ok(())
    }

    fn read_output(&mut self, plane: usize, first: usize, values: &mut [f32]) -> Result<()> {
        values.copy_from_slice(&self.output[plane * self.cells + first..][..values.len()]);
        Ok(())
    }

    fn write_output(&mut self, plane: usize, first: usize, values: &[f32]) -> Result<()> {
        self.output[plane * self.cells + first..][..values.len()].copy_from_slice(values);
        Ok(())
    }
}

struct Stored<'a> {
    store: &'a mut dyn Store,
    shape: &'a [usize],
    pieces: &'a [Piece],
    /// The channels of a prediction.
    outputs: usize,
    /// The fields of the piece in hand.
    input: Vec<f32>,
    output: Vec<f32>,
}

impl Share for Stored<'_> {
    fn pieces(&self) -> &[Piece] {
        self.pieces
    }

    fn inspect(&mut self, look: Look<'_>) -> Result<bool> {
        let mut values = vec![0.0; INSPECTED_VALUES];
        for plane in 0..self.shape[0] * self.shape[1] {
            for run in pieces(0..self.shape[2..].iter().product(), INSPECTED_VALUES) {
                self.store.read_input(plane, run.start, &mut values[..run.len()])?;
                look(plane, run.start, &values[..run.len()])?;
            }
        }
        Ok(true)
    }

    fn lend(
        &mut self,
        index: usize,
        pass: Pass,
        run: &mut dyn FnMut(Fields<'_>) -> Result<Refinement>,
    ) -> Result<Refinement> {
        let Self { store, shape, pieces, outputs, input, output } = self;
        let Piece { owned, held } = pieces[index];
        let each_run = |region: Region, values: &mut [f32], action: Move<'_>| {
            let runs = region.runs(extent_of(&shape[2..]));
            let mut planes = values.chunks_mut(cells(region.extent)).enumerate();
            planes.try_for_each(|(plane, values)| {
                runs.iter().try_for_each(|run| action(plane, run.in_field.start, &mut values[run.in_region.clone()]))
            })
        };
        input.resize(shape[0] * shape[1] * cells(held.extent), 0.0);
        output.resize(shape[0] * *outputs * cells(owned.extent), 0.0);
        each_run(held, input, &mut |plane, first, values| store.read_input(plane, first, values))?;
        if pass == Pass::Finish {
            each_run(owned, output, &mut |plane, first, values| store.read_output(plane, first, values))?;
        }
        let held_shape = [&shape[..2], &held.extent[5 - shape.len()..]].concat();
        let found = run(Fields::Host { input: Borrowed::new(&held_shape, input)?, output })?;
        if !matches!(pass, Pass::Survey { .. }) {
            each_run(owned, output, &mut |plane, first, values| store.write_output(plane, first, values))?;
        }
        Ok(found)
    }
}

impl Engine {
    pub(in crate::engine) fn predict_in_pieces(
        &mut self,
        request: &Request<'_>,
        pieces: &[Piece],
        output: &mut [f32],
    ) -> Result<Refinement> {
        let Field::Host(input) = request.input else { fail!(Input, "a field on a GPU must fit it whole") };
        let shape = self.model.field_kind().full_shape(input.shape, &["sample"])?;
        let mut store = InMemory { input: input.values, output, cells: shape[2..].iter().product() };
        self.predict_stored(request, &shape, pieces, &mut store)
    }

    /// Predicts a stored input of `[sample, channel, *space]`. The request's own input is not read.
    pub(crate) fn predict_stored(
        &mut self,
        request: &Request<'_>,
        shape: &[usize],
        pieces: &[Piece],
        store: &mut dyn Store,
    ) -> Result<Refinement> {
        let outputs = self.model.frame_shape(self.model.grid())?[0];
        let mut share = Stored { store, shape, pieces, outputs, input: Vec::new(), output: Vec::new() };
        let found = self.predict_share(request, shape, &mut share)?;
        let mut whole = Refinement::blank(self.model.patch_shape(shape), found[0].warnings.clone())?;
        let patches = extent_of(&whole.steps.shape()[1..]);
        for (piece, own) in pieces.iter().zip(found) {
            let region = self.model.patches_of(piece.owned);
            region.put(own.steps.values(), whole.steps.values_mut(), patches);
            if let Some(difficulty) = own.difficulty {
                let all: &mut Array = whole.difficulty.get_or_insert_with(|| whole.steps.map(|_| 0.0));
                region.put(difficulty.values(), all.values_mut(), patches);
            }
            whole.out_of_reach = own.out_of_reach;
        }
        Ok(whole)
    }
}
