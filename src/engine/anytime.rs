//! A prediction that can be looked at after any step, and then taken further.

use std::sync::Arc;

use super::validated::ValidatedRequest;
use super::{Engine, Prediction, Request};
use crate::compile::Mode;
use crate::compile::program::{Part, Program};
use crate::error::{Result, ensure};

/// A recurrent-depth model's latent, part of the way through its steps. It stays on the device, and keeps the engine
/// to itself until it is dropped.
///
/// ```
/// use atca::{Array, Engine, Model, Options, Request};
///
/// let mut engine = Engine::new(&Model::open("kdv")?, &Options::default())?;
/// let field = Array::new([256], (0..256).map(|cell| (std::f32::consts::TAU * cell as f32 / 256.0).sin()).collect())?;
///
/// let mut anytime = engine.begin(&Request::new(&field))?;
/// let rough = anytime.advance(2)?;
/// let better = anytime.advance(10)?;
/// assert_eq!((rough.steps.values(), better.steps.values()), (&[2][..], &[12][..]));
/// # Ok::<(), atca::Error>(())
/// ```
pub struct Anytime<'a> {
    engine: &'a mut Engine,
    slot: usize,
    program: Arc<Program>,
    validated: ValidatedRequest,
    depth: usize,
}

impl Engine {
    /// Encodes a batch for a recurrent-depth model, and takes no step yet. The request's depth or tolerance is ignored.
    pub fn begin(&mut self, request: &Request<'_>) -> Result<Anytime<'_>> {
        let name = self.model.name();
        ensure!(self.model.recurrence().is_some(), Input, "{name} is not a recurrent-depth model; use `predict`");
        let resolved = self.resolve(&request.clone().uniform(1))?;
        let (slot, program) = self.program(&resolved.validated.specification)?;
        self.backend().write(slot, &resolved.inputs(&program.ports))?;
        self.backend().launch(slot, Part::Start)?;
        Ok(Anytime { engine: self, slot, program, validated: resolved.validated, depth: 0 })
    }
}

impl Anytime<'_> {
    /// Takes more steps, and decodes the latent. The result has the bits that [`Engine::predict`] gives at that depth.
    pub fn advance(&mut self, steps: usize) -> Result<Prediction> {
        let depth = self.depth.saturating_add(steps);
        let precision = self.engine.precision();
        self.engine.model.check_depth(depth)?;
        (self.depth, self.validated.specification.mode) = (depth, Mode::RecurrentDepth { depth, settles: false });
        let backend = self.engine.backend();
        backend.launch(self.slot, Part::Steps(steps))?;
        backend.launch(self.slot, Part::Finish)?;
        self.validated.collect(&self.program, precision, |outputs| backend.read(self.slot, outputs))
    }
}

impl std::fmt::Debug for Anytime<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Anytime").field("depth", &self.depth).finish_non_exhaustive()
    }
}
