//! Where a file is not what a model expects.

use crate::error::{Result, overridable};

#[derive(Default)]
pub struct Findings {
    /// What was assumed, or may cost some accuracy.
    pub warnings: Vec<String>,
    /// What would give a wrong result. Each names the file's value and the model's.
    pub mismatches: Vec<String>,
}

impl Findings {
    /// Returns the warnings. The mismatches are an error, unless the user goes on `regardless`.
    pub fn settle(mut self, regardless: bool) -> Result<Vec<String>> {
        if !self.mismatches.is_empty() {
            self.warnings.push(overridable(self.mismatches.join("; also, "), regardless)?);
        }
        Ok(self.warnings)
    }
}
