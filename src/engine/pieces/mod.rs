//! A field that is predicted in pieces: one after another if it does not fit the device, or one on each of many ranks.
//!
//! Under a threshold the pieces need nothing of each other but their ghost cells. Under a budget or a tolerance, each
//! first surveys its patches, and all agree on the last step to take. Conserved sums take one more pass, once their
//! totals are known. [`crate::model::cutting`] says where the cuts may lie.

mod agreement;
mod plan;
pub mod rank;
pub mod stored;

use std::ffi::c_void;

use self::agreement::Survey;
use super::request::{Field, OfPiece, Rolling};
use super::{DeviceArray, Effort, Engine, Refinement, Request};
use crate::adapt::policy::Policy;
use crate::compile::pieces::{Pass, PieceSpecification};
use crate::compile::program::Conserve;
use crate::domain::{Array, Borrowed, Extent, Region, cells, extent_of, first_not_finite, lift, position_of};
use crate::error::{Error, Result, ensure, fail};
use crate::model::Model;
use crate::model::cutting::{Cutting, Piece};
use crate::model::magnitude::Summary;

/// Is shown a run of cells, with its plane and its first cell in the whole field.
pub type Look<'a> = &'a mut dyn FnMut(usize, usize, &[f32]) -> Result<()>;

/// The pieces of a field that one process computes.
pub trait Share {
    fn pieces(&self) -> &[Piece];

    /// Shows `look` each run of its own cells of the input. Returns false if the input is on a GPU.
    fn inspect(&mut self, look: Look<'_>) -> Result<bool>;

    /// Lends a piece's fields for one pass. The output must hold the piece's prediction when it is to be finished.
    fn lend(
        &mut self,
        index: usize,
        pass: Pass,
        run: &mut dyn FnMut(Fields<'_>) -> Result<Refinement>,
    ) -> Result<Refinement>;

    /// Combines `values` with those of every other process. If any has a `failure`, all return one.
    fn reduce(&mut self, _values: &mut [f64], _how: Reduction, failure: Option<Error>) -> Result<()> {
        failure.map_or(Ok(()), Err)
    }
}

/// How the processes combine their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    /// Adds them.
    Sum,
    /// Takes the greatest.
    Max,
}

/// A piece's input with its ghost cells, and its own cells of the prediction.
pub enum Fields<'a> {
    Host {
        input: Borrowed<'a>,
        output: &'a mut [f32],
    },
    /// Whoever makes this vouches for what [`Engine::enqueue`] asks.
    Device {
        input: &'a DeviceArray,
        output: &'a DeviceArray,
        stream: *mut c_void,
    },
}

/// One frame of a whole field.
struct Frame<'a> {
    request: &'a Request<'a>,
    /// `[sample, channel, *space]` of the input.
    shape: &'a [usize],
    summaries: Option<Vec<Summary>>,
}

impl Request<'_> {
    /// How this request may cut `grid`, or why it needs the whole field.
    pub(crate) fn cutting(&self, model: &Model, grid: &[usize]) -> Result<Cutting> {
        ensure!(!self.pooled && !self.carries(), Input, "a budget that is pooled or carried needs the whole field");
        ensure!(self.initial.is_none(), Input, "an initial prediction needs the whole field");
        let policy = self.policy;
        ensure!(matches!(policy, Policy::Learned | Policy::Gain), Input, "the policy `{policy}` needs the whole field");
        let depth = match self.effort_for(model) {
            Effort::Uniform(depth) => depth,
            Effort::Depths(depths) => depths.values().iter().fold(1, |most, &depth| most.max(depth as usize)),
            _ => model.max_depth(),
        };
        model.check_depth(depth)?;
        model.cutting(grid, depth)
    }
}

impl Model {
    /// A region of cells as one of patches. A model without patches has one, which every piece holds.
    fn patches_of(&self, region: Region) -> Region {
        self.refinement().map_or(Region::whole([1; 3]), |refinement| region.in_patches(lift(&refinement.patch, 1)))
    }
}

impl Engine {
    /// Predicts a process's share of a field of this `shape`, and returns each piece's refinement of its own patches.
    /// The request's own input is not read.
    pub(crate) fn predict_share(
        &mut self,
        request: &Request<'_>,
        shape: &[usize],
        share: &mut dyn Share,
    ) -> Result<Vec<Refinement>> {
        let model = self.model.clone();
        let frame = Frame { request, shape, summaries: summaries(shape, share)? };
        let effort = request.effort_for(&model);
        let patch_shape = model.patch_shape(shape);
        let mut survey = None;
        let depths = match effort {
            Effort::Budget(_) | Effort::Tolerance(_) => {
                let pass = Pass::Survey { sizes: matches!(effort, Effort::Tolerance(_)) };
                let found = self.pass(&frame, share, pass, |_| Effort::Budget(0.0), &[]);
                let found = survey.insert(Survey::agree(&model, request, &patch_shape, found, share)?);
                std::mem::take(&mut found.depths)
            }
            Effort::Depths(depths) => {
                depths.check_shape("the array of depths", &patch_shape)?;
                let held = |piece: &Piece| part(depths, &patch_shape, model.patches_of(piece.held));
                share.pieces().iter().map(held).collect::<Result<_>>()?
            }
            _ => Vec::new(),
        };

        let predicted =
            self.pass(&frame, share, Pass::Predict, |index| depths.get(index).map_or(effort, Effort::Depths), &[]);
        let mut totals = vec![0.0; model.orthonormal_sums().len() * Conserve::TOTALS * shape[0]];
        for piece in predicted.iter().flatten() {
            totals.iter_mut().zip(&piece.findings.totals).for_each(|(total, own)| *total += own);
        }
        let predicted = reduced(share, &mut totals, Reduction::Sum, predicted)?;
        if !totals.is_empty() {
            let given = |index: usize| {
                if let Effort::Uniform(_) = effort { effort } else { Effort::Depths(&predicted[index].steps) }
            };
            let finished = self.pass(&frame, share, Pass::Finish, given, &totals);
            reduced(share, &mut [], Reduction::Sum, finished)?;
        }

        let owned = |(index, (piece, held)): (usize, (&Piece, Refinement))| {
            let own = model.patches_of(piece.owned).within(model.patches_of(piece.held));
            let difficulty = survey.as_ref().map(|survey| &survey.difficulties[index]).or(held.difficulty.as_ref());
            Ok(Refinement {
                steps: part(&held.steps, held.steps.shape(), own)?,
                difficulty: difficulty.map(|all| part(all, all.shape(), own)).transpose()?,
                out_of_reach: survey.as_ref().map_or(Vec::new(), |survey| survey.out_of_reach.clone()),
                ..held
            })
        };
        share.pieces().iter().zip(predicted).enumerate().map(owned).collect()
    }

    /// Runs one pass on each piece, at the effort that is given for its index.
    fn pass<'a>(
        &mut self,
        frame: &Frame<'_>,
        share: &mut dyn Share,
        pass: Pass,
        effort: impl Fn(usize) -> Effort<&'a Array<u32>>,
        totals: &[f64],
    ) -> Result<Vec<Refinement>> {
        let grid = &frame.shape[2..];
        let mut found = Vec::new();
        for (index, Piece { owned, held }) in share.pieces().to_vec().into_iter().enumerate() {
            if (self.interrupted)() {
                return Err(Error::interrupted());
            }
            let within = self.model.knows_place().then_some((held.start, extent_of(grid)));
            let specification = PieceSpecification { owned: owned.within(held), within, pass };
            let request = Request {
                effort: effort(index),
                rolling: Rolling { follows: frame.request.rolling.follows, ..Rolling::default() },
                piece: Some(OfPiece { specification, grid, summaries: frame.summaries.as_deref(), totals }),
                ..frame.request.clone()
            };
            found.push(share.lend(index, pass, &mut |fields| self.run_piece(&request, pass, fields))?);
        }
        Ok(found)
    }

    fn run_piece(&mut self, request: &Request<'_>, pass: Pass, fields: Fields<'_>) -> Result<Refinement> {
        match fields {
            Fields::Host { input, output } => {
                let predicted = (pass == Pass::Finish).then(|| output.to_vec());
                let initial = predicted.as_deref().map(|values| Field::Host(Borrowed { shape: &[], values }));
                let request = Request { input: Field::Host(input), initial, ..request.clone() };
                self.run(&self.resolve(&request)?, output)
            }
            Fields::Device { input, output, stream } => {
                let initial = (pass == Pass::Finish).then_some(Field::Device(output));
                let request = Request { input: Field::Device(input), initial, ..request.clone() };
                // SAFETY: the maker of the fields has vouched for them.
                unsafe { self.enqueue(&request, output, stream) }?.wait()
            }
        }
    }
}

/// A region of an array whose `shape` is `[sample, *patches]`.
fn part<T: Copy>(array: &Array<T>, shape: &[usize], region: Region) -> Result<Array<T>> {
    let sides = &region.extent[4 - shape.len()..];
    Array::new([&shape[..1], sides].concat(), region.take(array.values(), extent_of(&shape[1..])))
}

/// Reduces `values`, and passes on this process's outcome unless another process has failed.
fn reduced<T>(share: &mut dyn Share, values: &mut [f64], how: Reduction, outcome: Result<T>) -> Result<T> {
    match outcome {
        Ok(found) => share.reduce(values, how, None).map(|()| found),
        Err(failure) => Err(share.reduce(values, how, Some(failure)).expect_err("a failure is passed on")),
    }
}

/// Summarises each channel of each sample over the whole field, unless that is on a GPU.
fn summaries(shape: &[usize], share: &mut dyn Share) -> Result<Option<Vec<Summary>>> {
    let extent: Extent = extent_of(&shape[2..]);
    let planes = shape[0] * shape[1];
    let mut means = vec![0.0; planes];
    // The least value is negated, so that one reduction serves both ends.
    let mut ends = vec![f64::MIN; 2 * planes];
    let is_on_host = share.inspect(&mut |plane, first, values| {
        let Summary { least, greatest, mean } = Summary::of(values);
        if let Some(at) = (!mean.is_finite()).then(|| first_not_finite(values)).flatten() {
            let index =
                [&[plane / shape[1], plane % shape[1]], &position_of(first + at, extent)[5 - shape.len()..]].concat();
            fail!(Input, "the input holds {} at index {index:?}; every value must be finite in f32", values[at]);
        }
        means[plane] += mean * values.len() as f64 / cells(extent) as f64;
        ends[2 * plane] = ends[2 * plane].max(-least);
        ends[2 * plane + 1] = ends[2 * plane + 1].max(greatest);
        Ok(())
    });
    if let Ok(false) = is_on_host {
        return Ok(None);
    }
    reduced(share, &mut means, Reduction::Sum, is_on_host)?;
    share.reduce(&mut ends, Reduction::Max, None)?;
    let summary = |(ends, &mean): (&[f64], &f64)| Summary { least: -ends[0], greatest: ends[1], mean };
    Ok(Some(ends.chunks(2).zip(&means).map(summary).collect()))
}
