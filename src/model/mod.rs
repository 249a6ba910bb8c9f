//! Models: the file format, the op graph and its validation.

pub mod coupling;
pub mod cutting;
pub mod description;
pub mod equation;
mod file;
pub mod ghosts;
pub mod graph;
pub mod magnitude;
pub mod manifest;
mod migration;
pub mod padding;
pub mod reach;
pub mod refinement;
pub mod scales;
pub mod shape;
pub mod shipped;
#[cfg(test)]
mod tests;
pub mod validate;
pub mod variation;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use self::description::Description;
use self::manifest::{Manifest, RecurrentDepth};
use self::refinement::{Refinement, Refiner};
use self::scales::LENGTH;
use self::shipped::SHIPPED;
use self::validate::{MAX_DEPTH, MAX_REPEATS};
use crate::adapt::policy::Policy;
use crate::domain::{Array, FieldKind, InputLayout, Shape, element_count};
use crate::error::{Error, Result, ensure, fail};
use crate::output::Destination;

pub type Weights = BTreeMap<String, Arc<Array>>;

/// A validated model. Clones share their weights.
#[derive(Clone)]
pub struct Model {
    pub(crate) manifest: Arc<Manifest>,
    pub(crate) weights: Arc<Weights>,
    /// The manifest's `field`, completed by what its other keys imply.
    pub(crate) description: Arc<Description>,
}

impl Model {
    /// Opens the shipped model of this name, or else the model file at this path.
    pub fn open(name_or_path: impl AsRef<Path>) -> Result<Self> {
        let path = name_or_path.as_ref();
        let contents = match SHIPPED.iter().find(|shipped| path.as_os_str() == shipped.name) {
            Some(shipped) => shipped.read().map(|(mut manifest, weights)| {
                magnitude::describe_family(&mut manifest);
                (manifest, weights)
            }),
            None if path.exists() => file::open(path),
            None => {
                let names: Vec<&str> = SHIPPED.iter().map(|shipped| shipped.name).collect();
                fail!(Model, "{} is neither a file nor a shipped model ({})", path.display(), names.join(", "))
            }
        };
        contents.and_then(|(manifest, weights)| Self::new(manifest, weights)).map_err(|e| e.within(path.display()))
    }

    /// Writes the model as a file. An existing file is replaced only by a complete one.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        Destination::new(path.as_ref(), &[])?.write(|sink| sink.write_all(&self.to_bytes()?))
    }

    pub(crate) fn to_bytes(&self) -> std::io::Result<Vec<u8>> {
        file::write(&self.manifest, &self.weights)
    }

    /// The name that the model gives itself.
    pub fn name(&self) -> &str {
        &self.manifest.name
    }

    /// The grid that the model was trained on.
    pub fn grid(&self) -> &[usize] {
        &self.manifest.grid
    }

    /// The channels of an input field.
    pub fn channels(&self) -> usize {
        self.manifest.channels
    }

    /// The time that one prediction advances, if the model steps in time.
    pub fn dt(&self) -> Option<f64> {
        self.manifest.dt
    }

    /// The most steps that a budget or a tolerance gives a patch, and the most that training saw. A uniform or given
    /// depth may pass it. It is 0 for a base alone.
    pub fn max_depth(&self) -> usize {
        let repeated = self.recurrence().map_or(0, |recurrence| recurrence.max_depth);
        self.refinement().map_or(repeated, Refinement::max_depth)
    }

    /// The threshold of a prediction that names no effort, if the model has one.
    pub fn threshold(&self) -> Option<f64> {
        self.manifest.suggested.as_ref()?.threshold
    }

    /// `[sample, channel, *space]` of the prediction for an input of this shape, or why the model cannot take it.
    pub fn prediction_shape(&self, input: &[usize]) -> Result<Vec<usize>> {
        let input = self.field_kind().full_shape(input, &["sample"])?;
        Ok([vec![input[0]], self.frame_shape(&input[2..])?].concat())
    }

    pub(crate) fn new(mut manifest: Manifest, weights: Weights) -> Result<Self> {
        validate::validate(&manifest, &weights)?;
        // The residual is computed, and a field is gathered, only for a graph that reads it.
        if let Some(Refinement { estimator, stages, .. }) = &mut manifest.refinement {
            *estimator = graph::pruned(estimator);
            for stage in stages {
                if let Refiner::Latent { encode: first, .. } | Refiner::Denoising { step: first, .. } =
                    &mut stage.refiner
                {
                    *first = graph::pruned(first);
                }
            }
        }
        let outputs = validate::output_shape(&manifest, &weights, &manifest.grid)?.channels;
        let description = Arc::new(Description::of(&manifest, outputs));
        let model = Self { manifest: Arc::new(manifest), weights: Arc::new(weights), description };
        if model.description.boundaries.is_some() {
            model.check_takes_boundaries()?;
        }
        Ok(model)
    }

    pub(crate) fn refinement(&self) -> Option<&Refinement> {
        self.manifest.refinement.as_ref()
    }

    pub(crate) fn recurrence(&self) -> Option<&RecurrentDepth> {
        self.manifest.recurrence.as_ref()
    }

    /// Returns the depth of a model that has no patches to spend a budget on.
    pub(crate) fn default_depth(&self) -> Option<usize> {
        self.refinement().is_none().then(|| self.recurrence().map_or(0, |recurrence| recurrence.depth))
    }

    pub(crate) fn default_budget(&self) -> f64 {
        self.manifest.suggested.as_ref().map_or(1.0, |suggested| suggested.budget)
    }

    pub(crate) fn check_depth(&self, depth: usize) -> Result<()> {
        let (least, most) = match (self.recurrence(), self.refinement()) {
            (Some(_), _) => (1, MAX_REPEATS),
            (None, Some(_)) => (0, MAX_DEPTH),
            (None, None) => (0, 0),
        };
        let name = self.name();
        let possible = (least..=most).contains(&depth);
        ensure!(possible, Input, "the depth {depth} is impossible: {name} goes from {least} to {most} steps");
        Ok(())
    }

    pub(crate) fn check_patches(&self) -> Result<()> {
        let name = self.name();
        ensure!(self.recurrence().is_none(), Input, "{name} has no patches; give it a uniform depth or a tolerance");
        ensure!(self.refinement().is_some(), Input, "{name} has no refiner; only depth 0 runs");
        Ok(())
    }

    pub(crate) fn check_budget(&self, budget: f64) -> Result<()> {
        self.check_patches()?;
        let name = self.name();
        let most = self.max_depth();
        let possible = (0.0..=most as f64).contains(&budget);
        ensure!(possible, Input, "the budget {budget} is impossible: {name} takes from 0 to {most} steps a patch");
        Ok(())
    }

    pub(crate) fn check_threshold(&self, threshold: f64) -> Result<()> {
        self.check_patches()?;
        ensure!(!self.manifest.synthetic, Input, "{} is a preset, whose depths are given; use a budget", self.name());
        ensure!(threshold >= 0.0, Input, "the threshold is {threshold}; it must be 0 or more");
        Ok(())
    }

    pub(crate) fn check_policy(&self, policy: Policy) -> Result<()> {
        let name = self.name();
        let forecasts = self.refinement().is_some_and(|refinement| refinement.forecast.is_some());
        let lacks = match policy {
            Policy::Learned => return Ok(()),
            _ if self.manifest.synthetic => "is a preset, whose depths are given",
            Policy::Gain if !forecasts => {
                "does not forecast the error after each step, which `gain` and a tolerance need"
            }
            Policy::Residual if !self.manifest.has_residual() => "names no equation that has a residual",
            _ => return Ok(()),
        };
        fail!(Input, "{name} {lacks}; use a budget with the policy `learned`")
    }

    pub(crate) fn check_tolerance(&self, tolerance: f64) -> Result<()> {
        ensure!(tolerance > 0.0 && tolerance.is_finite(), Input, "the tolerance is {tolerance}; it must be positive");
        if self.recurrence().is_some() { Ok(()) } else { self.check_policy(Policy::Gain) }
    }

    /// Whether [`LENGTH`] means anything to the model.
    pub(crate) fn takes_length(&self) -> bool {
        self.manifest.length().is_some() && self.manifest.parameters.iter().all(|known| known.name != LENGTH)
    }

    pub(crate) fn field_kind(&self) -> FieldKind {
        FieldKind { channels: self.channels(), dimensions: self.grid().len() }
    }

    pub(crate) fn input_layout(&self) -> InputLayout {
        self.manifest.input_layout()
    }

    pub(crate) fn takes_parameter(&self, name: &str) -> bool {
        self.parameter_names().contains(&name) || self.takes_scale(name)
    }

    pub(crate) fn check_parameter(&self, name: &str) -> Result<()> {
        let names = if self.manifest.parameters.is_empty() { "none".into() } else { self.parameter_names().join(", ") };
        ensure!(self.takes_parameter(name), Input, "{} has no parameter `{name}`; it has {names}", self.name());
        Ok(())
    }

    /// What a prediction that goes past [`Self::max_depth`] warns of.
    pub(crate) fn depth_warning(&self) -> String {
        format!("{} was trained for at most {} steps; more may not lower the error", self.name(), self.max_depth())
    }

    pub(crate) fn parameter_names(&self) -> Vec<&str> {
        self.manifest.parameters.iter().map(|parameter| parameter.name.as_str()).collect()
    }

    /// `[sample, *patches]` for an input of `[sample, channel, *space]`. A base alone has one patch.
    pub(crate) fn patch_shape(&self, input: &[usize]) -> Vec<usize> {
        let patch = self.refinement().map_or(&input[2..], |refinement| &refinement.patch);
        let counts = input[2..].iter().zip(patch).map(|(cells, &side)| cells.div_ceil(side));
        std::iter::once(input[0]).chain(counts).collect()
    }

    /// `[channel, *space]` of a prediction on `grid`.
    pub(crate) fn frame_shape(&self, grid: &[usize]) -> Result<Vec<usize>> {
        if Self::is_too_large(grid) {
            let limit =
                format_args!("a grid of over {} cells must run in pieces, and {grid:?} cannot", shape::MAX_CELLS);
            self.cutting(grid, 0).map_err(|cause| cause.within(limit))?;
            return Ok([&[self.output_shape(self.grid())?.channels], grid].concat());
        }
        self.output_shape(grid).map(|shape| [vec![shape.channels], shape.sides(grid.len()).to_vec()].concat())
    }

    /// The shape of a prediction on `grid`, or why the model cannot run there.
    pub(crate) fn output_shape(&self, grid: &[usize]) -> Result<Shape> {
        let is_sized = element_count(grid).is_some_and(|cells| (1..=shape::MAX_CELLS).contains(&cells));
        if let Some(ghosts) = is_sized.then(|| self.ghosts(grid, self.max_depth())).flatten() {
            let larger = validate::output_shape(&self.manifest, &self.weights, &ghosts.extent[3 - grid.len()..]);
            let shape = larger.map_err(|cause| Error::Input(format!("with its ghost cells, {cause}")))?;
            return Ok(Shape { extent: ghosts.own, ..shape });
        }
        validate::output_shape(&self.manifest, &self.weights, grid).map_err(|cause| {
            let name = self.name();
            let trained = self.grid();
            let remedy = self
                .multiple_near(grid)
                .map_or(String::new(), |cells| format!(" or any whose sides are multiples of {cells}"));
            Error::Input(format!(
                "the input's grid is {grid:?}, but {name} takes the shape {trained:?}{remedy} ({cause})"
            ))
        })
    }

    /// The least number such that the model runs on the next grids up from `grid` whose sides it divides.
    fn multiple_near(&self, grid: &[usize]) -> Option<usize> {
        // A file that names its own range of lengths may refuse a multiple further up or down.
        let is_range = |length: &graph::Length| matches!(length, graph::Length::Range { .. });
        let names_range = |op: &graph::Op| matches!(op, graph::Op::CheckGrid(lengths) if lengths.iter().any(is_range));
        if self.manifest.base.iter().any(|node| names_range(&node.op)) {
            return None;
        }
        let runs = |multiple: usize, further: usize| {
            let sides =
                grid.iter().map(|side| side.div_ceil(multiple).saturating_add(further).saturating_mul(multiple));
            validate::output_shape(&self.manifest, &self.weights, &Vec::from_iter(sides)).is_ok()
        };
        let divides_own = |multiple: &usize| self.grid().iter().all(|side| side.is_multiple_of(*multiple));
        (2..=self.grid()[0].min(1024)).filter(divides_own).find(|&multiple| runs(multiple, 0) && runs(multiple, 1))
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Model").field("name", &self.name()).field("grid", &self.grid()).finish_non_exhaustive()
    }
}
