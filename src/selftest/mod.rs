//! Every kernel of a device against the f64 reference, on random input.

mod compare;
mod exported;
pub mod layers;
pub mod operators;
mod pipelines;
#[cfg(test)]
mod random_graphs;
mod resident;
mod sketch;

use std::sync::Arc;

use serde::Serialize;

use self::compare::compare;
use crate::backend::Backend;
use crate::backend::cpu::{Cpu, Isa};
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::{BlockShape, Cuda, Variant};
use crate::engine::Engine;
use crate::error::{Error, Result, ensure, fail};
use crate::measure::metrics::Difference;
use crate::model::Model;
use crate::model::manifest::Equation;
use crate::options::{Device, Opened, Options, Precision};

struct Case {
    model: Model,
    samples: usize,
    /// Whether the case is repeated with each block shape and split of the GPU's convolution.
    for_every_variant: bool,
}

/// One way of running a device.
struct Setup {
    label: String,
    precision: Precision,
    runs_every_case: bool,
    open: Box<dyn Fn() -> Result<Box<dyn Backend>>>,
}

/// One case in one setup.
#[derive(Serialize)]
pub struct Check {
    pub case: String,
    pub variant: String,
    #[serde(flatten)]
    pub difference: Difference,
    pub tolerance: f64,
    /// What stopped the case, if anything did.
    pub fault: Option<String>,
    pub passed: bool,
}

pub struct SelfTest {
    device: Device,
    cases: Vec<Case>,
    setups: Vec<Setup>,
}

impl SelfTest {
    /// On a GPU, every precision unless some are named. Only cases whose name holds `filter` run.
    pub fn new(device: Device, precisions: &[Precision], options: &Options, filter: &str) -> Result<Self> {
        let mut cases: Vec<Case> =
            [layers::convolutions()?, layers::others()?, exported::cases()?, operators::cases()?, pipelines::cases()?]
                .into_iter()
                .flatten()
                .collect();
        cases.retain(|case| case.model.name().contains(filter));
        ensure!(!cases.is_empty(), Input, "no case has `{filter}` in its name");
        let setups = match device {
            Device::Cuda(ordinal) => {
                let gpu = Arc::new(Gpu::open(ordinal)?);
                let all = [Precision::F16, Precision::Bf16, Precision::F32];
                let precisions = if precisions.is_empty() { &all } else { precisions };
                precisions.iter().flat_map(|&precision| gpu_setups(&gpu, precision)).collect()
            }
            Device::Reference => fail!(Input, "the reference is what devices are tested against; choose cpu or cuda"),
            _ => {
                let pool = Arc::new(options.pool()?);
                let setup = |isa: Isa| {
                    let pool = pool.clone();
                    let open = Box::new(move || Ok(Box::new(Cpu::new(isa, pool.clone())) as _));
                    Setup { label: isa.name().into(), precision: Precision::F32, runs_every_case: true, open }
                };
                Isa::available().into_iter().map(setup).collect()
            }
        };
        Ok(Self { device, cases, setups })
    }

    fn pairs(&self) -> impl Iterator<Item = (&Case, &Setup)> {
        let all = self.cases.iter().flat_map(|case| self.setups.iter().map(move |setup| (case, setup)));
        all.filter(|(case, setup)| setup.runs_every_case || case.for_every_variant)
    }

    pub fn count(&self) -> usize {
        self.pairs().count()
    }

    /// Runs each check as it is asked for.
    pub fn checks(&self, seed: u64) -> impl Iterator<Item = Check> {
        self.pairs().map(move |(case, setup)| {
            let outcome = (setup.open)().and_then(|backend| {
                let opened = Opened { backend, device: self.device, precision: setup.precision, notice: None };
                compare(Engine::on(&case.model, opened), case.samples, seed)
            });
            let tolerance = match setup.precision {
                Precision::F16 => 5e-3,
                // Three bits fewer than f16.
                Precision::Bf16 => 8.0 * 5e-3,
                Precision::F32 => 1e-5,
            };
            Check {
                case: case.model.name().to_owned(),
                variant: setup.label.clone(),
                tolerance,
                passed: outcome.as_ref().is_ok_and(|difference| difference.is_within(tolerance)),
                fault: outcome.as_ref().err().map(Error::to_string),
                difference: outcome.unwrap_or(Difference { relative_l2: f64::NAN, worst_cell: f64::NAN }),
            }
        })
    }
}

fn gpu_setups(gpu: &Arc<Gpu>, precision: Precision) -> Vec<Setup> {
    let setup = |label: String, variant: Variant| {
        let gpu = gpu.clone();
        let open = Box::new(move || Ok(Box::new(Cuda::new(gpu.clone(), precision, variant)?) as _));
        Setup { label, precision, runs_every_case: variant.block_shape.is_none(), open }
    };
    let separate = Variant { separate_buffers: true, ..Variant::default() };
    let mut setups = vec![
        setup(precision.to_string(), Variant::default()),
        setup(format!("{precision}, separate buffers, no graph"), Variant { no_graph: true, ..separate }),
    ];
    for shape in BlockShape::all(precision) {
        for (splits, label) in [(1, ""), (3, ", split K")] {
            let variant = Variant { block_shape: Some(shape), splits: Some(splits), ..separate };
            setups.push(setup(format!("{precision}, {shape} blocks{label}"), variant));
        }
    }
    setups
}

/// A depth of water and Darcy's coefficient are positive.
fn needs_positive_fields(equation: Equation) -> bool {
    matches!(equation, Equation::Darcy { .. } | Equation::ShallowWater { .. })
}
