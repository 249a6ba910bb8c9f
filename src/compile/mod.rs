//! From a model's graphs to a program: fusion, layouts and the memory plan.

mod bounds;
mod builder;
pub mod chains;
mod constants;
pub mod cost;
mod fuse;
mod ghosts;
mod latent_refiner;
pub mod memory;
mod network_stage;
mod physics;
pub mod pieces;
mod pipeline;
pub mod program;
mod recurrent_depth;
mod scheduling;
mod spectral;
mod stages;
mod storage;
mod sums;
#[cfg(test)]
mod tests;
mod verify;

pub use pipeline::compile;

pub use self::chains::Chaining;
use self::pieces::PieceSpecification;
use crate::adapt::policy::Policy;

/// What a backend asks of its programs.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub activation_bytes: usize,
    /// Channels-last cells are padded to a multiple of this many channels.
    pub channel_multiple: usize,
    /// Whether cell-wise ops join the kernel before them.
    pub fuses: bool,
    /// Whether a convolution can read a few channels of planar fields, and scale them on the way.
    pub reads_planar: bool,
    /// Whether a convolution can concatenate and normalise its input.
    pub joins_inputs: bool,
    /// Set if a run of narrow layers can be one kernel.
    pub chains: Option<Chaining>,
    /// Whether dense values of a few channels are stored planar.
    pub keeps_narrow_planar: bool,
    /// Whether a kernel can compute only those cells of a ring's patches that are needed.
    pub trims_rings: bool,
    /// The longest axis that a Poisson solve may have.
    pub max_transform_points: usize,
}

/// All that a program depends on besides the model and the target.
#[derive(Clone, Debug, PartialEq)]
pub struct Specification {
    pub samples: usize,
    pub grid: Vec<usize>,
    pub mode: Mode,
    /// For each stage of an adaptive prediction, the patches of a sample that it has room for.
    pub slots: Vec<usize>,
    /// The caller supplies the base's prediction.
    pub given_initial: bool,
    pub batching: Batching,
    /// The length of the domain along each axis, where they are not those of the model's equation.
    pub lengths: Option<[f64; 3]>,
    /// Set if the grid is a piece of a larger field, with its ghost cells.
    pub piece: Option<PieceSpecification>,
}

impl Specification {
    /// One sample of a whole field, with every other default.
    pub fn new(grid: &[usize], mode: Mode) -> Self {
        Self {
            samples: 1,
            grid: grid.to_vec(),
            mode,
            slots: Vec::new(),
            given_initial: false,
            batching: Batching::default(),
            lengths: None,
            piece: None,
        }
    }
}

/// How patches of different depths share launches. All three give the same result, and the slower two exist to be
/// measured against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Batching {
    /// Every step computes the whole field and masks the resting patches. Isolated patches have no such form.
    MaskedDense,
    /// The patches of each depth are a batch of their own.
    ByDepth,
    #[default]
    Packed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The whole field, with no estimator and no schedule. Depth 0 is the base alone.
    Uniform { depth: usize },
    /// Up to `steps` steps. The depths come from the allocation unless they are given; a preset has both.
    Adaptive { steps: usize, allocation: Option<Allocation>, given_depths: bool },
    /// A recurrence, for `depth` steps or, if it `settles`, for at most that many.
    RecurrentDepth { depth: usize, settles: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    /// A budget that `carries` takes difficulties or steps over from the frame before.
    Budget {
        policy: Policy,
        pooled: bool,
        carries: bool,
    },
    Threshold {
        policy: Policy,
    },
    Tolerance,
}

impl Allocation {
    pub fn policy(self) -> Policy {
        if let Self::Budget { policy, .. } | Self::Threshold { policy } = self { policy } else { Policy::Gain }
    }
}
