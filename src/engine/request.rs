//! What to predict, and its translation into a program's specification and inputs.

use crate::adapt::allocate::steps_for;
use crate::adapt::policy::Policy;
use crate::adapt::synthetic;
use crate::backend::Inputs;
use crate::compile::program::{Control, Ports};
use crate::compile::{Allocation, Batching, Mode, Specification};
use crate::data::Array;
use crate::error::{Result, ensure, fail};
use crate::model::Model;

/// One batch to predict. Unless told otherwise, it is refined at a budget of one step a patch, and a
/// recurrent-depth model takes its own default depth.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    input: &'a Array,
    effort: Option<Effort<'a>>,
    policy: Policy,
    pooled: bool,
    initial: Option<&'a Array>,
    truth: Option<&'a Array>,
    parameters: Vec<(&'a str, &'a [f32])>,
    seed: u64,
    time_index: u32,
    first_sample: u32,
    batching: Batching,
    rolling: Rolling,
}

/// How a request follows from the frames before it in a rollout.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rolling {
    /// The input is the prediction that the engine was last asked for, and the request's own gives only the shape.
    pub feeds_back: bool,
    /// As in [`Control`].
    pub carry: f32,
    pub frames: u32,
}

#[derive(Clone, Copy, Debug)]
enum Effort<'a> {
    Budget(f64),
    Tolerance(f64),
    Uniform(usize),
    Depths(&'a Array<u32>),
}

impl<'a> Request<'a> {
    /// `input` is `[sample, channel, *space]`. A sample or channel axis of length one may be left out.
    pub fn new(input: &'a Array) -> Self {
        let (effort, initial, parameters, seed, time_index, first_sample, batching) = Default::default();
        let (policy, pooled, truth, rolling) = Default::default();
        Self {
            input,
            effort,
            policy,
            pooled,
            truth,
            initial,
            parameters,
            seed,
            time_index,
            first_sample,
            batching,
            rolling,
        }
    }

    /// Refines adaptively. Each sample spends `budget` steps a patch on average, where the estimator expects error.
    #[must_use]
    pub fn budget(self, budget: f64) -> Self {
        Self { effort: Some(Effort::Budget(budget)), ..self }
    }

    /// Chooses what a budget is spent by. It has no effect on the other ways of refining.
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
    /// [`Model::max_depth`].
    #[must_use]
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { effort: Some(Effort::Tolerance(tolerance)), ..self }
    }

    /// Refines the whole field for `depth` steps. Depth 0 is the base alone, which a recurrent-depth model has not.
    #[must_use]
    pub fn uniform(self, depth: usize) -> Self {
        Self { effort: Some(Effort::Uniform(depth)), ..self }
    }

    /// Refines each patch to the depth given in `[sample, *patches]`, without the estimator.
    #[must_use]
    pub fn depths(self, depths: &'a Array<u32>) -> Self {
        Self { effort: Some(Effort::Depths(depths)), ..self }
    }

    /// Refines this prediction instead of running the base.
    #[must_use]
    pub fn initial(self, prediction: &'a Array) -> Self {
        Self { initial: Some(prediction), ..self }
    }

    /// Sets an equation parameter, with one value or one for each sample. Others keep the model's defaults.
    #[must_use]
    pub fn parameter(mut self, name: &'a str, values: &'a [f32]) -> Self {
        self.parameters.push((name, values));
        self
    }

    /// Seeds a denoiser's noise, the random policy, and the depths that a synthetic preset is given.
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

    pub(crate) fn batching(self, batching: Batching) -> Self {
        Self { batching, ..self }
    }

    pub(crate) fn rolling(self, rolling: Rolling) -> Self {
        Self { rolling, ..self }
    }

    pub(super) fn resolve(&self, model: &Model) -> Result<Resolved<'a>> {
        let shape = model.field_kind().full_shape(self.input.shape(), &["sample"])?;
        let (samples, grid) = (shape[0], shape[2..].to_vec());
        if !self.rolling.feeds_back {
            self.input.check_finite("the input")?;
        }
        let mut warnings = Vec::new();
        if grid != model.grid() {
            warnings.push(format!("the grid is {grid:?}, but {} was trained on {:?}", model.name(), model.grid()));
        }
        let parameters = self.parameter_table(model, samples, &mut warnings)?;
        for (what, field) in [("the initial prediction", self.initial), ("the truth", self.truth)] {
            let Some(field) = field else { continue };
            field.check_shape(what, &[vec![samples], model.frame_shape(&grid)?].concat())?;
            field.check_finite(what)?;
        }

        let patch_shape = model.patch_shape(&shape);
        let (mode, steps, depths) = self.plan(model, &patch_shape)?;
        if let Mode::Uniform { depth } | Mode::Adaptive { steps: depth, .. } = mode
            && depth > model.max_depth()
        {
            let (name, most) = (model.name(), model.max_depth());
            warnings.push(format!("{name} was trained for at most {most} steps; more may not lower the error"));
        }
        let (given_initial, batching) = (self.initial.is_some(), self.batching);
        let specification = Specification { samples, grid, mode, given_initial, batching };
        Ok(Resolved {
            order: Order { specification, patch_shape, depths, warnings },
            input: self.input.values(),
            initial: self.initial.map_or(&[], Array::values),
            truth: self.truth.map_or(&[], Array::values),
            parameters,
            feeds_back: self.rolling.feeds_back,
            control: Control {
                carry: self.rolling.carry,
                frames: self.rolling.frames,
                steps: steps as u32,
                seed: [self.seed as u32, (self.seed >> 32) as u32],
                time: self.time_index,
                first_sample: self.first_sample,
                tolerance: match (self.effort, model.refinement().and_then(|refinement| refinement.forecast)) {
                    (Some(Effort::Tolerance(tolerance)), forecast) => {
                        (tolerance / forecast.map_or(1.0, |forecast| forecast.margin)) as f32
                    }
                    _ => 0.0,
                },
            },
        })
    }

    /// The mode, the budget in steps, and the depths if they are given.
    fn plan(&self, model: &Model, patch_shape: &[usize]) -> Result<(Mode, usize, Vec<u32>)> {
        let (name, most, patches) = (model.name(), model.max_depth(), patch_shape[1..].iter().product::<usize>());
        let effort = self.effort.unwrap_or(model.default_depth().map_or(Effort::Budget(1.0), Effort::Uniform));
        let (carries, repeats) = (self.rolling.carry > 0.0 || self.rolling.frames > 0, model.recurrence().is_some());
        ensure!(!repeats || self.initial.is_none(), Input, "{name} has no patches, and refines no given prediction");
        ensure!(most > 0 || matches!(effort, Effort::Uniform(0)), Input, "{name} has no refiner; only depth 0 runs");
        match effort {
            Effort::Uniform(depth) => {
                model.check_depth(depth)?;
                let mode = if repeats { Mode::Repeated { depth, settles: false } } else { Mode::Uniform { depth } };
                Ok((mode, 0, Vec::new()))
            }
            Effort::Depths(depths) => {
                model.check_patches()?;
                depths.check_shape("the array of depths", patch_shape)?;
                let deepest = depths.values().iter().max().map_or(0, |&depth| depth as usize);
                model.check_depth(deepest)?;
                let mode = Mode::Adaptive { steps: deepest.max(1), allocation: None, given_depths: true };
                Ok((mode, 0, depths.values().to_vec()))
            }
            Effort::Tolerance(tolerance) => {
                model.check_tolerance(tolerance)?;
                let forecast =
                    Mode::Adaptive { steps: most, allocation: Some(Allocation::Tolerance), given_depths: false };
                Ok((if repeats { Mode::Repeated { depth: most, settles: true } } else { forecast }, 0, Vec::new()))
            }
            Effort::Budget(budget) => {
                let (&Self { policy, pooled, .. }, given_depths) = (self, model.manifest.synthetic);
                model.check_budget(budget)?;
                model.check_policy(policy)?;
                ensure!(
                    policy != Policy::Oracle || self.truth.is_some(),
                    Input,
                    "the oracle needs the truth; `atca eval` has it"
                );
                ensure!(
                    !((pooled || carries) && given_depths),
                    Input,
                    "{name} is a preset, whose depths are given and cannot be pooled or carried"
                );
                let steps = steps_for(budget, patches * if pooled { patch_shape[0] } else { 1 });
                let all = steps.saturating_mul(self.rolling.frames.max(1) as usize);
                ensure!(all <= u32::MAX as usize, Input, "one budget of {all} steps is over the limit of {}", u32::MAX);
                let allocation = Some(Allocation::Budget { policy, pooled, carries });
                let samples = (self.first_sample as usize..).take(if given_depths { patch_shape[0] } else { 0 });
                let depths = samples.flat_map(|sample| synthetic::depths(patches, steps, most, self.seed, sample));
                Ok((Mode::Adaptive { steps: all.clamp(1, most), allocation, given_depths }, steps, depths.collect()))
            }
        }
    }

    /// `[sample, parameter]`.
    fn parameter_table(&self, model: &Model, samples: usize, warnings: &mut Vec<String>) -> Result<Vec<f32>> {
        let known = &model.manifest.parameters;
        let mut table: Vec<f32> = known.iter().map(|p| p.default as f32).cycle().take(samples * known.len()).collect();
        for &(name, values) in &self.parameters {
            let Some(column) = known.iter().position(|parameter| parameter.name == name) else {
                let names = if known.is_empty() { "none".into() } else { model.parameter_names().join(", ") };
                fail!(Input, "{} has no parameter `{name}`; it has {names}", model.name())
            };
            let count = values.len();
            ensure!(count == 1 || count == samples, Input, "`{name}` has {count} values for {samples} samples");
            let (min, max) = (known[column].min as f32, known[column].max as f32);
            if let Some(bad) = values.iter().find(|&&value| !value.is_finite() || min > 0.0 && value <= 0.0) {
                fail!(Input, "{name} is {bad}; it must be finite{}", if min > 0.0 { " and positive" } else { "" });
            }
            if !values.iter().all(|value| (min..=max).contains(value)) {
                warnings
                    .push(format!("{name} is outside {min} to {max}, the range that {} was trained on", model.name()));
            }
            table.iter_mut().skip(column).step_by(known.len()).zip(values.iter().cycle()).for_each(|(a, &b)| *a = b);
        }
        Ok(table)
    }
}

/// What is still needed of a request once its inputs are on their way.
pub(super) struct Order {
    pub specification: Specification,
    /// `[sample, *patches]`.
    pub patch_shape: Vec<usize>,
    /// Empty unless they are given.
    pub depths: Vec<u32>,
    pub warnings: Vec<String>,
}

/// A request that has been checked against its model.
pub(super) struct Resolved<'a> {
    pub order: Order,
    input: &'a [f32],
    initial: &'a [f32],
    truth: &'a [f32],
    parameters: Vec<f32>,
    control: Control,
    feeds_back: bool,
}

impl Resolved<'_> {
    pub fn inputs(&self, ports: &Ports) -> Inputs<'_> {
        let all: [(_, &[u32]); 6] = [
            (Some(ports.input), bytemuck::cast_slice(self.input)),
            (Some(ports.control), bytemuck::cast_slice(std::slice::from_ref(&self.control))),
            (ports.parameters, bytemuck::cast_slice(&self.parameters)),
            (ports.initial, bytemuck::cast_slice(self.initial)),
            (ports.truth, bytemuck::cast_slice(self.truth)),
            (ports.given_depths, &self.order.depths),
        ];
        let changing = all.into_iter().filter(|(port, _)| !self.feeds_back || *port == Some(ports.control));
        Inputs {
            ports: changing.filter_map(|(port, words)| Some((port?, words))).collect(),
            feeds_back: self.feeds_back,
        }
    }
}
