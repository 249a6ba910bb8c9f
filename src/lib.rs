//! An inference engine for adaptive neural PDE solvers, on CUDA and on SIMD CPUs.
//!
//! A base network predicts the next field, an estimator says which patches it got wrong, and a refiner spends a
//! budget of steps on those. Open a [`Model`], put it on a device as an [`Engine`], and give that a [`Request`]:
//!
//! ```
//! use atca::{Array, Engine, Model, Options, Request};
//!
//! let mut engine = Engine::new(&Model::open("burgers")?, &Options::default())?;
//! let wave = (0..256).map(|cell| (std::f32::consts::TAU * cell as f32 / 256.0).sin());
//! let field = Array::new([256], wave.collect())?;
//!
//! let next = engine.predict(&Request::new(&field).budget(1.0).parameter("nu", &[0.003]))?;
//! assert_eq!(next.field.shape(), [1, 1, 256]);
//! assert_eq!(next.steps.values().iter().sum::<u32>(), 32);
//! # Ok::<(), atca::Error>(())
//! ```
//!
//! All of this API is there without the default features, which add only the `atca` command and what it needs.

// The command is the only caller of some of the engine's internals.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod adapt;
mod backend;
mod cache;
#[cfg(feature = "cli")]
mod cli;
mod compile;
#[cfg(feature = "formats")]
mod data;
mod domain;
mod engine;
mod error;
#[cfg(feature = "formats")]
mod jobs;
#[cfg(feature = "reports")]
mod measure;
mod model;
mod options;
mod output;
#[cfg(feature = "reports")]
mod pde;
mod physics;
mod random;
#[cfg(any(test, feature = "cli"))]
mod selftest;

pub use adapt::policy::Policy;
pub use domain::{Array, Precision};
pub use engine::{Anytime, DeviceArray, Engine, Enqueued, Prediction, Refinement, Request};
pub use error::{Error, Result};
pub use model::Model;
pub use options::{Device, Options};

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;

/// Only this package's own binary, benchmarks and Python bindings use this module. It is outside the API, and changes
/// without notice.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod internal {
    pub use crate::adapt::allocate::{allocate, averages, divisors};
    pub use crate::adapt::order::{Packing, pack};
    pub use crate::backend::cuda::context::CallersContext;
    pub use crate::backend::cuda::gpu::count as gpu_count;
    pub use crate::cli::main;
    pub use crate::data::{Attribute, DataFile, DataSet, ForeignArray, ForeignFile, Needs, Purpose, Selection};
    pub use crate::domain::{FieldKind, InputLayout};
    pub use crate::engine::pieces::Reduction;
    pub use crate::engine::pieces::rank::{Output, Slabs};
    pub use crate::measure::scores::{Scores, Summary};
    pub use crate::selftest::layers::single_convolution;
    pub use crate::selftest::operators::{single_attention, single_fourier_layer, single_perceiver};

    /// How a model's input divides into frames and static channels.
    pub fn input_layout(model: &crate::Model) -> InputLayout {
        model.input_layout()
    }

    /// The arguments that a model's module took, as JSON.
    pub fn arguments(model: &crate::Model) -> String {
        serde_json::json!(model.manifest.arguments).to_string()
    }

    /// All that a model knows of its field, as JSON.
    pub fn field(model: &crate::Model) -> String {
        serde_json::json!(*model.description).to_string()
    }

    /// The names of a model's equation parameters, in the order in which its graphs read them.
    pub fn parameter_names(model: &crate::Model) -> Vec<String> {
        model.parameter_names().into_iter().map(String::from).collect()
    }

    /// A model as a file of the present format.
    pub fn model_file(model: &crate::Model) -> std::io::Result<Vec<u8>> {
        model.to_bytes()
    }

    /// The cells that a model's base reads past each side of a part of the field, unless it sees the whole field.
    pub fn reach(model: &crate::Model) -> crate::Result<Vec<usize>> {
        model.reach()
    }

    /// The request, for an input that holds a rollout's own predictions.
    pub fn following(request: crate::Request<'_>, follows: bool) -> crate::Request<'_> {
        request.following(follows)
    }

    /// The input's channel that a forcing of this `shape` sets, unless it is a parameter, and that shape as
    /// `[sample, step, cell]`.
    pub fn forcing(
        model: &crate::Model,
        name: &str,
        shape: &[usize],
        input: &[usize],
    ) -> crate::Result<(Option<usize>, [usize; 3])> {
        use crate::engine::forcing::{Forcing, Target};
        let (target, reading) = Forcing::reading(model, name, shape, input[0], &input[2..])?;
        Ok((if let Target::Channel(channel) = target { Some(channel) } else { None }, reading))
    }

    /// Refuses a rollout in which a prediction would not fit into the next input.
    pub fn check_rollout(model: &crate::Model, frames: usize, grid: &[usize]) -> crate::Result<()> {
        model.check_rollout(frames, model.input_layout(), grid)
    }

    /// The device's time for one prediction.
    pub fn device_time(engine: &mut crate::Engine, request: &crate::Request<'_>) -> crate::Result<std::time::Duration> {
        Ok(std::time::Duration::from_secs_f64(engine.time(request, Default::default())?.total_ms * 1e-3))
    }

    /// The device's time for the slowest kernel of one prediction.
    pub fn slowest_kernel(
        engine: &mut crate::Engine,
        request: &crate::Request<'_>,
    ) -> crate::Result<std::time::Duration> {
        let ms = engine.time_kernels(request)?.into_iter().fold(0.0, f64::max);
        Ok(std::time::Duration::from_secs_f64(ms * 1e-3))
    }
}
