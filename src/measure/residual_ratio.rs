//! Whether descending a model's residual can lead towards the truth.

use std::f64::consts::FRAC_1_SQRT_2;

use super::test_set::TestSet;
use crate::error::Result;
use crate::{Array, Engine, Policy};

/// A prediction's residual is the truth's own plus a part that its error causes. If the two are unrelated their squares
/// add, so from this ratio on the truth's part is the larger, and removing both leaves more error than there was.
pub const MAX_USEFUL_RATIO: f64 = FRAC_1_SQRT_2;

/// The sums over samples of the residual's L2 norm.
#[derive(Default)]
pub struct ResidualRatio {
    at_truth: f64,
    at_base: f64,
}

impl ResidualRatio {
    /// Adds a batch whose base has predicted `base`, if the model has a residual.
    pub fn add(&mut self, engine: &mut Engine, batch: &TestSet, base: &Array) -> Result<()> {
        let batch = batch.for_model(engine.model())?;
        let Some(truth) = batch.truth.as_ref().filter(|_| engine.model().manifest.has_residual()) else {
            return Ok(());
        };
        self.at_truth += summed_norms(engine, &batch, truth)?;
        self.at_base += summed_norms(engine, &batch, base)?;
        Ok(())
    }

    /// The residual at the truth over that at the base's prediction.
    pub fn get(&self) -> Option<f64> {
        (self.at_base > 0.0).then(|| self.at_truth / self.at_base)
    }
}

/// The residual policy's difficulties are the residual's norms on the patches.
fn summed_norms(engine: &mut Engine, batch: &TestSet, field: &Array) -> Result<f64> {
    let request = batch.request().initial(field).budget(0.0).policy(Policy::Residual);
    let norms = engine.predict(&request)?.difficulty.expect("a policy ran");
    Ok(norms.rows().map(|patches| patches.iter().map(|&norm| f64::from(norm).powi(2)).sum::<f64>().sqrt()).sum())
}
