//! How pieces agree on the steps that a budget or a tolerance takes, with sums of histograms alone.
//!
//! Each step of each patch has a key, which orders it as [`crate::adapt::allocate`] does in a whole field. The last key
//! to be taken is found a few bits at a time. Each piece then knows the depths of its own patches and of its ghosts.

use super::{Reduction, Share, reduced};
use crate::adapt::allocate::steps_for;
use crate::adapt::policy::Policy;
use crate::compile::program::Priorities;
use crate::domain::{Array, cells, extent_of};
use crate::engine::{Effort, Refinement, Request};
use crate::error::{Result, ensure};
use crate::model::Model;

const DIGIT_BITS: u32 = 11;
const BINS: usize = 1 << DIGIT_BITS;

/// What the pieces have agreed on. The arrays have an entry for each piece, and include its ghost patches.
pub(super) struct Survey {
    pub depths: Vec<Array<u32>>,
    pub difficulties: Vec<Array>,
    pub out_of_reach: Vec<usize>,
}

/// One sample of one piece.
struct Candidates<'a> {
    /// `[depth, patch]`.
    errors: &'a [f32],
    /// `[step, patch]`.
    priorities: Vec<f32>,
    patches: &'a Patches,
}

/// The patches that a piece holds.
struct Patches {
    /// The number of each in the whole field, and the count of those.
    numbers: Vec<u32>,
    whole: usize,
    owned: Vec<usize>,
}

/// The search for one sample's last key.
struct Search {
    /// The bits that are fixed so far. It is `None` if no step is taken.
    last: Option<u64>,
    /// The weight that the keys with those bits must still supply.
    wanted: f64,
    is_done: bool,
    falls_short: bool,
}

impl Candidates<'_> {
    /// Under a tolerance, steps of equal priority go together, and a step that gains nothing is never taken.
    fn key(&self, step: usize, patch: usize, by_error: bool) -> Option<u64> {
        let priority = self.priorities[step * self.patches.numbers.len() + patch];
        let order = step * self.patches.whole + self.patches.numbers[patch] as usize;
        let rank = u64::from(!priority.to_bits()) << 32;
        if by_error { (priority > 0.0).then_some(rank) } else { Some(rank | order as u64) }
    }

    fn steps(&self) -> usize {
        self.priorities.len() / self.patches.numbers.len()
    }

    fn squared_error(&self, depth: usize, patch: usize) -> f64 {
        f64::from(self.errors[depth * self.patches.numbers.len() + patch]).powi(2)
    }

    /// Adds the weight of each of its own steps whose key begins as `last` does, by the digit at `shift`.
    fn count(&self, last: u64, shift: u32, bits: u32, by_error: bool, histogram: &mut [f64]) {
        for step in 0..self.steps() {
            for &patch in &self.patches.owned {
                let Some(key) = self.key(step, patch, by_error) else { continue };
                if (key ^ last) >> shift >> bits == 0 {
                    let removed = || self.squared_error(step, patch) - self.squared_error(step + 1, patch);
                    histogram[(key >> shift) as usize % (1 << bits)] += if by_error { removed() } else { 1.0 };
                }
            }
        }
    }
}

impl Search {
    fn narrow(&mut self, histogram: &[f64], shift: u32, is_first: bool) {
        let Some(last) = self.last.as_mut().filter(|_| !self.is_done) else { return };
        let rest = (1 << shift) - 1;
        for (digit, &weight) in histogram.iter().enumerate() {
            if weight >= self.wanted {
                self.is_done = weight == self.wanted;
                *last |= (digit as u64) << shift | if self.is_done { rest } else { 0 };
                return;
            }
            self.wanted -= weight;
        }
        *last |= (histogram.len() as u64 - 1) << shift | rest;
        self.is_done = true;
        self.falls_short = is_first;
    }
}

impl Survey {
    pub fn agree(
        model: &Model,
        request: &Request<'_>,
        patch_shape: &[usize],
        found: Result<Vec<Refinement>>,
        share: &mut dyn Share,
    ) -> Result<Self> {
        let samples = patch_shape[0];
        let extent = extent_of(&patch_shape[1..]);
        let effort = request.effort_for(model);
        let by_error = matches!(effort, Effort::Tolerance(_));
        let budget = if let Effort::Budget(budget) = effort { budget } else { model.max_depth() as f64 };
        model.check_budget(budget)?;
        let refinement = model.refinement().expect("a model that takes a budget has patches");
        let tolerance = match effort {
            Effort::Tolerance(tolerance) => model.check_tolerance(tolerance).map(|()| tolerance)?,
            _ => 0.0,
        };
        let steps = steps_for(budget, cells(extent)).clamp(1, model.max_depth());
        ensure!(
            steps * cells(extent) <= u32::MAX as usize,
            Input,
            "the field has over {} steps to choose from",
            u32::MAX
        );

        let patches = Vec::from_iter(share.pieces().iter().map(|piece| {
            let held = model.patches_of(piece.held);
            let own = model.patches_of(piece.owned).within(held);
            let numbers =
                held.runs(extent).into_iter().flat_map(|run| run.in_field).map(|number| number as u32).collect();
            Patches {
                numbers,
                whole: cells(extent),
                owned: own.runs(held.extent).into_iter().flat_map(|run| run.in_field).collect(),
            }
        }));
        // By how much each sample's squared error passes what a tolerance allows.
        let mut excess = vec![0.0; samples];
        let allowed =
            f64::from((tolerance / refinement.forecast.map_or(1.0, |forecast| forecast.margin)) as f32).powi(2);
        for (piece, patches) in found.iter().flatten().zip(&patches).filter(|_| by_error) {
            let rows = piece.findings.forecast.chunks(piece.findings.forecast.len() / samples);
            for ((excess, errors), sizes) in
                excess.iter_mut().zip(rows).zip(piece.findings.sizes.chunks(patches.numbers.len()))
            {
                let own = |&patch: &usize| f64::from(errors[patch]).powi(2) - allowed * f64::from(sizes[patch]).powi(2);
                *excess += patches.owned.iter().map(own).sum::<f64>();
            }
        }
        let found = reduced(share, &mut excess, Reduction::Sum, found)?;

        let priorities = Priorities::of(refinement, if by_error { Policy::Gain } else { request.policy }, steps);
        let mut candidates = Vec::new();
        for (piece, patches) in found.iter().zip(&patches) {
            for errors in piece.findings.forecast.chunks(piece.findings.forecast.len() / samples) {
                let mut own = Candidates { errors, priorities: Vec::new(), patches };
                priorities.append(errors, patches.numbers.len(), steps, &mut own.priorities);
                candidates.push(own);
            }
        }
        let wanted =
            excess.iter().map(|&excess| if by_error { excess } else { steps_for(budget, cells(extent)) as f64 });
        let searches = search(&candidates, wanted, by_error, share)?;

        let mut depths = Vec::new();
        for (piece, candidates) in found.iter().zip(candidates.chunks(samples)) {
            let mut own = Vec::new();
            for (sample, search) in candidates.iter().zip(&searches) {
                let is_taken =
                    |step, patch| sample.key(step, patch, by_error).is_some_and(|key| Some(key) <= search.last);
                let depth = |patch: usize| (0..steps).filter(|&step| is_taken(step, patch)).count() as u32;
                own.extend((0..sample.patches.numbers.len()).map(depth));
            }
            depths.push(Array::new(piece.steps.shape(), own)?);
        }
        let out_of_reach = (0..samples).filter(|&sample| by_error && searches[sample].falls_short).collect();
        Ok(Self { depths, difficulties: found.into_iter().flat_map(|piece| piece.difficulty).collect(), out_of_reach })
    }
}

/// Finds for each sample the first key at which the weights come to what is `wanted`. The candidates are
/// `[piece, sample]`.
fn search(
    candidates: &[Candidates<'_>],
    wanted: impl Iterator<Item = f64>,
    by_error: bool,
    share: &mut dyn Share,
) -> Result<Vec<Search>> {
    let start =
        |wanted: f64| Search { last: (wanted > 0.0).then_some(0), wanted, is_done: wanted <= 0.0, falls_short: false };
    let mut searches = Vec::from_iter(wanted.map(start));
    let samples = searches.len();
    let mut shift = u64::BITS;
    while shift > 0 && searches.iter().any(|search| !search.is_done) {
        let bits = shift.min(DIGIT_BITS);
        shift -= bits;
        let mut histograms = vec![0.0; samples * BINS];
        for (index, own) in candidates.iter().enumerate() {
            let sample = index % samples;
            if let Some(last) = searches[sample].last.filter(|_| !searches[sample].is_done) {
                own.count(last, shift, bits, by_error, &mut histograms[sample * BINS..][..BINS]);
            }
        }
        share.reduce(&mut histograms, Reduction::Sum, None)?;
        for (search, histogram) in searches.iter_mut().zip(histograms.chunks(BINS)) {
            search.narrow(&histogram[..1 << bits], shift, shift + bits == u64::BITS);
        }
    }
    Ok(searches)
}
