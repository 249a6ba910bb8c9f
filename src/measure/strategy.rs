//! A way of predicting: all that differs between the rows of a table.

use crate::compile::Batching;
use crate::engine::Effort;
use crate::engine::rollout::Job;
use crate::error::Result;
use crate::{Array, Model, Policy, Request};

#[derive(Clone)]
pub struct Strategy {
    /// Its place among the engines. The first has the model itself, and the others its rivals.
    pub engine: usize,
    /// Given depths are repeated to fill a batch.
    pub effort: Effort,
    pub policy: Policy,
    pub pooled: bool,
    pub carry: f32,
    pub over_rollout: bool,
    /// A uniform depth runs on every isolated window, and not on the whole field.
    pub on_windows: bool,
    pub batching: Batching,
    pub no_graph: bool,
    /// The name of another runtime, such as PyTorch, that is timed in the engine's place.
    pub peer: Option<String>,
}

/// The records of `bench` and of `eval` have different words for the same strategy, and stored ones depend on them.
#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    Bench,
    Eval,
}

impl From<Effort> for Strategy {
    fn from(effort: Effort) -> Self {
        Self {
            engine: 0,
            effort,
            policy: Policy::default(),
            pooled: false,
            carry: 0.0,
            over_rollout: false,
            on_windows: false,
            batching: Batching::Packed,
            no_graph: false,
            peer: None,
        }
    }
}

impl Strategy {
    pub fn of(job: &Job) -> Self {
        let &Job { policy, pooled, carry, over_rollout, .. } = job;
        Self { policy, pooled, carry, over_rollout, ..job.effort.clone().into() }
    }

    /// Returns the slower ways to the same result, slowest first. Only coupled patches have a mask, and only a GPU has
    /// graphs.
    pub fn ablations(&self, coupled: bool, graphs: bool) -> Vec<Self> {
        let batchings = [(Batching::MaskedDense, coupled), (Batching::ByDepth, true), (Batching::Packed, graphs)];
        let applying = batchings.into_iter().filter(|&(_, applies)| applies);
        applying.map(|(batching, _)| Self { batching, no_graph: graphs, ..self.clone() }).collect()
    }

    /// An ablation has the error of the row beside it, and given depths belong to other fields.
    pub fn is_scored(&self) -> bool {
        !self.no_graph && self.batching == Batching::Packed && !matches!(self.effort, Effort::Depths(_))
    }

    /// Whether a user could choose this way of predicting, which the oracle's need of the truth rules out.
    pub fn competes(&self) -> bool {
        self.is_scored() && self.policy != Policy::Oracle
    }

    /// Whether its work depends on the data. Even a budget's does, through the cells round its patches.
    pub fn is_adaptive(&self) -> bool {
        !matches!(self.effort, Effort::Uniform(_) | Effort::Depths(_))
    }

    pub fn is_deepest(&self, model: &Model) -> bool {
        matches!(self.effort, Effort::Uniform(depth) if depth == model.max_depth())
    }

    pub fn is_base(&self) -> bool {
        self.engine == 0 && matches!(self.effort, Effort::Uniform(0)) && !self.on_windows
    }

    /// Makes this strategy's job from a batch that all the models share.
    pub fn job(&self, model: &Model, batch: &Job) -> Result<Job> {
        let shape = batch.inputs.shape();
        let effort = match &self.effort {
            Effort::Depths(depths) => Effort::Depths(depths.take_rows((0..depths.shape()[0]).cycle().take(shape[0]))),
            &Effort::Uniform(depth) if self.on_windows => {
                Effort::Depths(Array::<u32>::zeros(model.patch_shape(shape))?.map(|_| depth as u32))
            }
            effort => effort.clone(),
        };
        let &Self { policy, pooled, carry, over_rollout, .. } = self;
        Ok(Job { effort, policy, pooled, carry, over_rollout, ..batch.for_model(model)? })
    }

    /// Gives `take` the request for the first frame of one of this strategy's jobs.
    pub fn with_request<T>(&self, job: &Job, take: impl FnOnce(&Request<'_>) -> T) -> T {
        let rows = 0..job.inputs.shape()[0];
        job.with_request(rows, 0, &job.inputs, |request| take(&request.clone().batching(self.batching)))
    }

    pub fn mode(&self, naming: Naming) -> &'static str {
        match self.effort {
            _ if naming == Naming::Eval && self.engine > 0 => "against",
            _ if naming == Naming::Eval && self.on_windows => "windows",
            Effort::Uniform(_) => "uniform",
            Effort::Tolerance(_) => "tolerance",
            Effort::Threshold(_) => "threshold",
            Effort::Default | Effort::Budget(_) | Effort::Depths(_) => "adaptive",
        }
    }

    /// The label names a rival, and leaves out the name of the model itself.
    pub fn label(&self, model: &Model, naming: Naming) -> String {
        let effort = match self.effort {
            Effort::Uniform(depth) if self.on_windows => format!("windows K={depth}"),
            Effort::Uniform(0) if naming == Naming::Eval => "base".into(),
            Effort::Uniform(depth) => format!("uniform K={depth}"),
            Effort::Budget(budget) if naming == Naming::Bench && self.policy == Policy::Learned => {
                format!("adaptive b={budget}")
            }
            Effort::Budget(budget) => format!("{} b={budget}", self.policy),
            Effort::Tolerance(tolerance) => format!("tolerance {tolerance}"),
            Effort::Threshold(threshold) if self.policy == Policy::Learned => format!("threshold {threshold}"),
            Effort::Threshold(threshold) => format!("{} threshold={threshold}", self.policy),
            Effort::Depths(_) => "given depths".into(),
            Effort::Default => "the default effort".into(),
        };
        let is_named_alone = naming == Naming::Bench && self.engine > 0 && self.is_deepest(model);
        let parts = [
            (self.engine > 0, model.name().to_owned()),
            (!is_named_alone, effort),
            (self.carry > 0.0, format!("carry {}", self.carry)),
            (self.over_rollout, "over the rollout".into()),
            (self.pooled, "pooled".into()),
            (self.batching == Batching::MaskedDense, "masked dense".into()),
            (self.batching == Batching::ByDepth, "a batch per depth".into()),
            (self.batching == Batching::Packed && self.no_graph, "packed, no graph".into()),
            (self.peer.is_some(), format!("in {}", self.peer.as_deref().unwrap_or_default())),
        ];
        Vec::from_iter(parts.into_iter().filter_map(|(applies, part)| applies.then_some(part))).join(", ")
    }
}
