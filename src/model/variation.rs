//! Changes to a local model's grid, and to how a synthetic preset is cut into patches. Other trained weights are right
//! only as they were trained.

use super::graph::Op;
use super::manifest::Manifest;
use super::refinement::Refinement;
use super::{Model, Weights};
use crate::error::{Result, ensure, fail};

/// What is `None` stays as the model has it. Sides are the same on every axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Variation {
    pub grid: Option<usize>,
    pub patch: Option<usize>,
    /// `Some(None)` couples the patches.
    pub halo: Option<Option<usize>>,
}

impl Model {
    pub(crate) fn varied(&self, variation: Variation) -> Result<Self> {
        let name = self.name();
        let axes = self.grid().len();
        let mut manifest = Manifest::clone(&self.manifest);
        let halo = variation.halo.filter(|&halo| halo != self.refinement().and_then(Refinement::halo));
        if (Variation { halo, ..variation }) == Variation::default() {
            return Ok(self.clone());
        }
        let same_patches = halo.is_none() && variation.patch.is_none();
        ensure!(
            manifest.synthetic || same_patches,
            Input,
            "{name} runs its patches as it was trained; only a preset can switch"
        );
        ensure!(
            manifest.synthetic || manifest.local,
            Input,
            "{name} keeps the grid that it was trained on; only a preset or a local model can switch"
        );
        manifest.grid = variation.grid.map_or(manifest.grid, |side| vec![side; axes]);
        if let Some(refinement) = &mut manifest.refinement {
            refinement.stages.iter_mut().for_each(|stage| stage.halo = halo.unwrap_or(stage.halo));
            variation.patch.map_or(Ok(()), |side| resize_patches(refinement, side))?;
        }
        Self::new(manifest, Weights::clone(&self.weights)).map_err(|cause| cause.within(name))
    }
}

/// A preset's estimator pools twice: to a coarse grid, and from there to the patches. The coarse grid gets finer
/// only where it must to fit the new patches.
fn resize_patches(refinement: &mut Refinement, side: usize) -> Result<()> {
    let pools = refinement.estimator.iter_mut().filter_map(|node| match &mut node.op {
        Op::Pool { size, .. } => Some(size),
        _ => None,
    });
    let [first, second] = &mut Vec::from_iter(pools)[..] else {
        fail!(Input, "this estimator is not a preset's, so its patch size cannot change")
    };
    let coarsening = (1..=first[0]).rfind(|&size| side.is_multiple_of(size)).unwrap_or(1);
    first.fill(coarsening);
    second.fill(side / coarsening);
    refinement.patch.fill(side);
    Ok(())
}
