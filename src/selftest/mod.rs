//! Every kernel of a device against the f64 reference, on random input.

mod chains;
mod compare;
mod culprit;
mod expected;
mod exported;
mod graph_builder;
pub mod layers;
mod narrow;
pub mod operators;
mod pipelines;
#[cfg(test)]
mod random_graphs;
mod resident;
mod setup;
mod stages;

use serde::Serialize;

use self::compare::Comparison;
use self::culprit::Culprit;
use self::expected::{Expected, Input};
use self::setup::Setup;
use crate::domain::{Difference, Precision};
use crate::engine::Engine;
use crate::error::{Error, Result, ensure};
use crate::model::Model;
use crate::model::equation::Equation;
use crate::options::{Device, Options};

/// With one for each shape of chain, these cases launch every kernel of a GPU. The first runs in every block shape.
const BRIEF_CASES: &[&str] = &[
    "conv 1D, stride 2",
    "conv 1D, depthwise, strided, dilated",
    "conv and GroupNorm",
    "joined inputs",
    "max pool",
    "whole bricks, 2D",
    "pooled head, 3D",
    "bounds, 3D",
    "exact stages",
    "ghost cells, sums and bounds",
    "resizing",
    "selection and RMSNorm",
    "spectral 1D, every mode",
    "attention, one token",
    "windows, with masks",
    "softmax",
    "tokens, more than cells",
    "recurrence, transformer",
    "coupled, 1D, with a residual",
    "denoiser",
    "residual-guided, burgers",
    "coupled, navier-stokes",
    "reshapes",
];

struct Case {
    model: Model,
    samples: usize,
    /// Whether the case is repeated with each block shape and split of the GPU's convolution.
    for_every_variant: bool,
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
    /// The first wrong value that a kernel stored, if the check failed and one was found.
    pub culprit: Option<Culprit>,
    pub passed: bool,
}

impl Check {
    /// Why the check failed, unless it passed.
    pub fn cause(&self) -> Option<String> {
        let cause = self.fault.as_deref().unwrap_or("it differs from the reference");
        let culprit = self.culprit.as_ref().map_or(String::new(), |culprit| format!("; {culprit}"));
        (!self.passed).then(|| format!("{cause}{culprit}"))
    }
}

/// Which checks to make.
#[derive(Default)]
pub struct Scope<'a> {
    /// A GPU runs every precision unless some are named.
    pub precisions: &'a [Precision],
    /// Only the cases with this text in their name run.
    pub filter: &'a str,
    /// Only as few checks run as reach every kernel, for a sanitizer.
    pub brief: bool,
}

pub struct SelfTest {
    cases: Vec<Case>,
    setups: Vec<Setup>,
}

impl SelfTest {
    pub fn new(device: Device, options: &Options, scope: &Scope<'_>) -> Result<Self> {
        let groups = [
            layers::convolutions()?,
            layers::others()?,
            narrow::cases()?,
            chains::cases()?,
            exported::cases()?,
            operators::cases()?,
            pipelines::cases()?,
            stages::cases()?,
        ];
        let mut cases = Vec::from_iter(groups.into_iter().flatten());
        let mut setups = Setup::all(device, scope.precisions, options)?;
        if scope.brief {
            cases.retain(|case| {
                BRIEF_CASES.contains(&case.model.name()) || case.model.name().starts_with("chain, width")
            });
            cases.iter_mut().for_each(|case| case.for_every_variant &= case.model.name() == BRIEF_CASES[0]);
            setups.retain(Setup::isolates_buffers);
        }
        cases.retain(|case| case.model.name().contains(scope.filter));
        ensure!(!cases.is_empty(), Input, "no case has `{}` in its name", scope.filter);
        Ok(Self { cases, setups })
    }

    fn setups_of<'a>(&'a self, case: &'a Case) -> impl Iterator<Item = &'a Setup> {
        self.setups.iter().filter(|setup| setup.runs_every_case() || case.for_every_variant)
    }

    /// The case and the variant of each check.
    pub fn names(&self) -> impl Iterator<Item = [&str; 2]> {
        self.cases.iter().flat_map(|case| self.setups_of(case).map(|setup| [case.model.name(), setup.label.as_str()]))
    }

    /// Gives `take` each check as it ends. A GPU's fault is final, so the check that meets one is the last.
    pub fn run(&self, seed: u64, mut take: impl FnMut(Check) -> Result<()>) -> Result<()> {
        for case in &self.cases {
            let input = Input::draw(&case.model, case.samples, seed)?;
            let mut expected = Expected::new(&case.model)?;
            for setup in self.setups_of(case) {
                let tolerance = tolerance_of(setup.precision);
                let mut comparison = Comparison::new(Engine::on(&case.model, setup.open()?), &mut expected, tolerance);
                let fault = comparison.run(&input).err();
                let unknown = Difference { relative_l2: f64::NAN, worst_cell: f64::NAN };
                let difference = if fault.is_none() { comparison.difference } else { unknown };
                take(Check {
                    case: case.model.name().to_owned(),
                    variant: setup.label.clone(),
                    difference,
                    tolerance,
                    fault: fault.as_ref().map(Error::to_string),
                    culprit: comparison.culprit,
                    passed: difference.is_within(tolerance),
                })?;
                if let Some(Error::Device(_)) = fault {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

fn tolerance_of(precision: Precision) -> f64 {
    match precision {
        Precision::F16 => 5e-3,
        // Three bits fewer than f16.
        Precision::Bf16 => 8.0 * 5e-3,
        Precision::F32 => 1e-5,
    }
}

/// A depth of water and Darcy's coefficient are positive.
fn needs_positive_fields(equation: Equation) -> bool {
    matches!(equation, Equation::Darcy { .. } | Equation::ShallowWater { .. })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_of_the_cpu_agrees_with_the_reference() {
        let test = SelfTest::new(Device::Cpu, &Options::default(), &Scope::default()).unwrap();
        let mut made = 0;
        let take = |check: Check| {
            assert_eq!(check.cause(), None, "{} ({})", check.case, check.variant);
            made += 1;
            Ok(())
        };
        test.run(0, take).unwrap();
        assert_eq!(made, test.names().count());
    }

    /// The search would otherwise name an innocent kernel that runs before the guilty one.
    #[test]
    fn no_sound_kernel_is_blamed() {
        for Case { model, samples, .. } in pipelines::cases().unwrap().into_iter().chain(stages::cases().unwrap()) {
            let input = Input::draw(&model, samples, 0).unwrap();
            let mut engine = Engine::new(&model, &Options::default().device(Device::Cpu)).unwrap();
            let furthest =
                culprit::find(&mut engine, &input.request().depths(&input.depths[1]), 1e-4).unwrap().unwrap();
            assert!(furthest.departure < 1e-4, "{}: {furthest}", model.name());
        }
    }
}
