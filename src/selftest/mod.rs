//! Every kernel of a device against the f64 reference, on random input.

pub mod layers;
mod pipelines;
mod sketch;

use std::sync::Arc;

use serde::Serialize;

use crate::adapt::allocate::{divisors, steps_for};
use crate::backend::cpu::{Cpu, Isa};
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::{BlockShape, Cuda, Variant};
use crate::backend::{Backend, reference};
use crate::compile::Batching;
use crate::data::Array;
use crate::engine::{Engine, Request};
use crate::error::{Error, Result, ensure, fail};
use crate::measure::metrics::Difference;
use crate::model::Model;
use crate::options::{Device, Opened, Options, Precision};
use crate::random::Stream;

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
            [layers::convolutions()?, layers::others()?, pipelines::cases()?].into_iter().flatten().collect();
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

/// The worst difference from the reference over the requests that the engine's model can serve.
fn compare(mut engine: Engine, samples: usize, seed: u64) -> Result<Difference> {
    let model = engine.model().clone();
    let mut reference = Engine::new(&model, &Options::default().device(Device::Reference))?;
    let (mut random, shape) = (Stream::new(seed, 0), [&[samples, model.channels()], model.grid()].concat());
    let input = Array::new(shape.as_slice(), random.around(0.0, 1.0, shape.iter().product()))?;
    let nu = random.around(0.03, 0.02, samples);
    let request = Request::new(&input).parameter("nu", &nu).seed(seed ^ 0x9E37_79B9_7F4A_7C15).position(5, 7);

    let base = reference.predict(&request.clone().uniform(0))?.field;
    let mut worst = Difference::between(engine.predict(&request.clone().uniform(0))?.field.values(), base.values());
    let Some(refinement) = model.refinement() else { return Ok(worst) };

    // The second and third maps run one after the other on the same plan, so stale memory would show.
    let shaped = Array::<u32>::zeros(model.patch_shape(&shape))?;
    let mixed = [1, 3, 3]
        .map(|resting| shaped.map(|_| random.below(refinement.max_depth + 1 + resting).saturating_sub(resting) as u32));
    let given = request.clone().initial(&base);
    let mut requests = Vec::from_iter(mixed.iter().chain([&shaped]).map(|depths| given.clone().depths(depths)));
    requests.push(given.clone().uniform(2));
    requests
        .extend([Batching::MaskedDense, Batching::ByDepth].map(|way| given.clone().depths(&mixed[0]).batching(way)));
    for request in requests {
        let [found, expected] = [engine.predict(&request)?, reference.predict(&request.batching(Batching::Packed))?]
            .map(|prediction| {
                Vec::from_iter(
                    prediction.field.values().iter().zip(base.values()).map(|(refined, base)| refined - base),
                )
            });
        worst = worst.worse(Difference::between(&found, &expected));
    }

    // A field of zeros makes most difficulties equal, which tests the ties.
    let flat = input.map(|_| 0.0);
    for (request, budget) in [(request, 1.3), (Request::new(&flat), 0.6)] {
        let found = engine.predict(&request.clone().budget(budget))?;
        let expected = reference.predict(&request.clone().budget(budget))?.difficulty.expect("the estimator ran");
        let difficulty = found.difficulty.expect("the estimator ran");
        // Rounding may reorder near ties, so the allocation is checked on the device's own difficulties.
        for (difficulty, depths) in difficulty.rows().zip(found.steps.rows()) {
            let wanted = reference::allocate(
                difficulty,
                &divisors(refinement.gamma, refinement.max_depth),
                steps_for(budget, depths.len()),
            );
            ensure!(depths == wanted, Numerical, "the allocation differs from the reference's");
        }
        let field = reference.predict(&request.depths(&found.steps))?.field;
        worst = worst.worse(Difference::between(difficulty.values(), expected.values()));
        worst = worst.worse(Difference::between(found.field.values(), field.values()));
    }
    Ok(worst)
}
