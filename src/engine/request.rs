//! What to predict.

use super::{DeviceArray, Effort};
use crate::adapt::policy::Policy;
use crate::compile::Batching;
use crate::compile::pieces::PieceSpecification;
use crate::domain::{Array, Borrowed, InputLayout};
use crate::error::Result;
use crate::model::magnitude::Summary;

/// One batch to predict. Unless told otherwise, it is refined at the budget that the model suggests, or else at one
/// step a patch, and a recurrent-depth model takes its own default depth.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    pub(super) input: Field<'a>,
    pub(super) effort: Effort<&'a Array<u32>>,
    pub(super) policy: Policy,
    pub(super) pooled: bool,
    pub(super) initial: Option<Field<'a>>,
    pub(super) truth: Option<&'a Array>,
    pub(super) parameters: Vec<(&'a str, &'a [f32])>,
    pub(super) seed: u64,
    pub(super) time_index: u32,
    pub(super) first_sample: u32,
    pub(super) every: usize,
    pub(super) batching: Batching,
    pub(super) rolling: Rolling,
    pub(super) piece: Option<OfPiece<'a>>,
}

/// What a request for one piece knows of the whole field.
#[derive(Clone, Copy, Debug)]
pub(super) struct OfPiece<'a> {
    pub specification: PieceSpecification,
    pub grid: &'a [usize],
    /// Those of each sample's channels, unless the field is on a GPU.
    pub summaries: Option<&'a [Summary]>,
    /// `[sum, total, sample]`, for the pass that restores the sums.
    pub totals: &'a [f64],
}

/// How a request follows from the frames before it in a rollout.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rolling {
    /// The engine's last input moves on by its last prediction, and the request's own input gives only the shape.
    pub feeds_back: Option<InputLayout>,
    /// The next request may feed this one's prediction back.
    pub is_kept: bool,
    /// The input is on the host, but holds the rollout's own predictions, which are not held against the training data.
    pub follows: bool,
    /// See [`crate::adapt::control::Control`].
    pub carry: f32,
    pub frames: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Field<'a> {
    Host(Borrowed<'a>),
    Device(&'a DeviceArray),
}

impl<'a> Request<'a> {
    /// `input` is `[sample, channel, *space]`. A sample or channel axis of length one may be left out.
    pub fn new(input: &'a Array) -> Self {
        Self::of(Field::Host(input.borrowed()))
    }

    /// Like [`Self::new`], but borrows values in row-major order that the caller owns. They are read where they lie.
    pub fn borrowing(shape: &'a [usize], values: &'a [f32]) -> Result<Self> {
        Ok(Self::of(Field::Host(Borrowed::new(shape, values)?)))
    }

    /// As [`Self::new`], for an input that is on the GPU already. Give the request to [`crate::Engine::enqueue`].
    pub fn on_device(input: &'a DeviceArray) -> Self {
        Self::of(Field::Device(input))
    }

    fn of(input: Field<'a>) -> Self {
        Self {
            input,
            effort: Effort::Default,
            policy: Policy::default(),
            pooled: false,
            truth: None,
            initial: None,
            parameters: Vec::new(),
            seed: 0,
            time_index: 0,
            first_sample: 0,
            every: 1,
            batching: Batching::default(),
            rolling: Rolling::default(),
            piece: None,
        }
    }

    /// Refines adaptively. Each sample spends `budget` steps a patch on average, where the estimator expects error.
    #[must_use]
    pub fn budget(self, budget: f64) -> Self {
        Self { effort: Effort::Budget(budget), ..self }
    }

    /// Refines adaptively, by every step whose priority is at least `threshold`. The work then follows the field: none
    /// where it is at rest, and more as its fronts grow. The threshold 0 takes every step.
    #[must_use]
    pub fn threshold(self, threshold: f64) -> Self {
        Self { effort: Effort::Threshold(threshold), ..self }
    }

    /// Chooses what gives the steps of a budget or a threshold their priorities. It has no effect on the other ways of
    /// refining.
    #[must_use]
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Whether the batch shares one budget, so that a hard sample may take steps from an easy one.
    #[must_use]
    pub fn pooled(self, pooled: bool) -> Self {
        Self { pooled, ..self }
    }

    /// The true next fields, which only [`Policy::Oracle`] reads.
    #[must_use]
    pub fn truth(self, truth: &'a Array) -> Self {
        Self { truth: Some(truth), ..self }
    }

    /// Refines each sample until its forecast relative L2 error is at most `tolerance`. The model must have been
    /// trained to forecast. [`crate::Prediction::out_of_reach`] lists the samples for which no depths are enough.
    ///
    /// A recurrent-depth model instead stops each sample once a step changes its latent by at most this share, or at
    /// [`crate::Model::max_depth`].
    #[must_use]
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { effort: Effort::Tolerance(tolerance), ..self }
    }

    /// Refines the whole field for `depth` steps. Depth 0 is the base alone, which a recurrent-depth model has not.
    #[must_use]
    pub fn uniform(self, depth: usize) -> Self {
        Self { effort: Effort::Uniform(depth), ..self }
    }

    /// Refines each patch to the depth given in `[sample, *patches]`, without the estimator.
    #[must_use]
    pub fn depths(self, depths: &'a Array<u32>) -> Self {
        Self { effort: Effort::Depths(depths), ..self }
    }

    /// Refines this prediction instead of running the base.
    #[must_use]
    pub fn initial(self, prediction: &'a Array) -> Self {
        Self { initial: Some(Field::Host(prediction.borrowed())), ..self }
    }

    /// As [`Self::initial`], for a prediction that is on the GPU already.
    #[must_use]
    pub fn initial_on_device(self, prediction: &'a DeviceArray) -> Self {
        Self { initial: Some(Field::Device(prediction)), ..self }
    }

    /// Sets an equation parameter, with one value or one for each sample. Others keep the model's defaults.
    ///
    /// A model with an equation also takes `length`, that of each side of the domain, or `length_x` and its like for
    /// one axis. A model of the Euler equations takes `dx_over_dt`. A batch shares each of these.
    #[must_use]
    pub fn parameter(mut self, name: &'a str, values: &'a [f32]) -> Self {
        self.parameters.push((name, values));
        self
    }

    /// Seeds a model's noise, the random policy, and the depths that a synthetic preset is given.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Places the batch in a larger job: the number of its first sample, and its step in a rollout. Noise depends
    /// on these, so a job gives the same results however it is cut into batches.
    #[must_use]
    pub fn position(self, first_sample: u32, time_index: u32) -> Self {
        Self { first_sample, time_index, ..self }
    }

    /// Has a rollout keep only each `every`-th frame. That must divide its frames, so the last one is kept.
    #[must_use]
    pub fn every(self, every: usize) -> Self {
        Self { every, ..self }
    }

    pub(crate) fn batching(self, batching: Batching) -> Self {
        Self { batching, ..self }
    }

    /// Says whether the input holds a rollout's own predictions.
    pub(crate) fn following(self, follows: bool) -> Self {
        Self { rolling: Rolling { follows, ..self.rolling }, ..self }
    }

    pub(crate) fn rolling(self, rolling: Rolling) -> Self {
        Self { rolling, ..self }
    }
}
