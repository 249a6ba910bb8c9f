//! Checks a request against its model, and translates it into a program's specification and inputs.

use std::borrow::Cow;

use super::request::{Field, OfPiece, Request};
use super::slots::{self, USUAL_SPARSITY};
use super::validated::{Place, Resolved, ValidatedRequest};
use super::{Effort, Engine};
use crate::adapt::allocate::steps_for;
use crate::adapt::control::Control;
use crate::adapt::policy::Policy;
use crate::adapt::synthetic;
use crate::compile::program::{Conserve, Sharing};
use crate::compile::{Allocation, Mode, Specification};
use crate::domain::{Array, check_shape};
use crate::error::{Result, ensure, fail, overridable};
use crate::model::Model;
use crate::model::scales::{Change, DX_OVER_DT, Examined, LENGTH, LENGTHS};

const MAX_SAMPLES: usize = 1 << 24;

/// How a request spends its effort.
struct Plan {
    mode: Mode,
    /// The patches that each stage has room for at first.
    slots: Vec<usize>,
    /// The budget, in steps.
    steps: usize,
    /// They are empty unless they are given.
    depths: Vec<u32>,
}

impl From<Mode> for Plan {
    fn from(mode: Mode) -> Self {
        Self { mode, slots: Vec::new(), steps: 0, depths: Vec::new() }
    }
}

impl<'a> Field<'a> {
    pub(super) fn shape(self) -> &'a [usize] {
        match self {
            Self::Host(array) => array.shape,
            Self::Device(array) => array.shape(),
        }
    }

    fn place(self, changes: &[Change]) -> Place<'a> {
        match self {
            Self::Host(array) => Place::Host(rescaled(array.values, changes)),
            Self::Device(array) => Place::Device(array),
        }
    }
}

impl OfPiece<'_> {
    /// Each total is the first of its slices.
    fn total_words(self) -> Vec<u32> {
        let length = Sharing::WORDS * Conserve::slices(self.specification.owned.extent);
        let slices = |&total: &f64| Sharing::words_of(total).into_iter().chain(std::iter::repeat(0)).take(length);
        self.totals.iter().flat_map(slices).collect()
    }
}

fn rescaled<'a>(values: &'a [f32], changes: &[Change]) -> Cow<'a, [f32]> {
    if changes.is_empty() { values.into() } else { Change::apply_all(changes, values).into() }
}

impl Engine {
    /// Resolves a request whose fields are on the host.
    pub(super) fn resolve<'a>(&self, request: &Request<'a>) -> Result<Resolved<'a>> {
        let on_host =
            [Some(request.input), request.initial].iter().all(|field| !matches!(field, Some(Field::Device(_))));
        ensure!(on_host, Input, "a request with a field on the device goes to `Engine::enqueue`");
        request.resolve_anywhere(&self.model, self.regardless)
    }
}

impl<'a> Request<'a> {
    pub(super) fn resolve_anywhere(&self, model: &Model, regardless: bool) -> Result<Resolved<'a>> {
        let shape = model.field_kind().full_shape(self.input.shape(), &["sample"])?;
        let samples = shape[0];
        let grid = shape[2..].to_vec();
        let name = model.name();
        ensure!(samples <= MAX_SAMPLES, Input, "the batch has {samples} samples, over the limit of {MAX_SAMPLES}");
        let numbered = self.first_sample.checked_add(samples as u32).is_some();
        ensure!(numbered, Input, "a job's samples are numbered up to {}, and this batch passes that", u32::MAX);
        ensure!(
            self.initial.is_some() || model.manifest.initial_channels.is_none(),
            Input,
            "{name} has no base of its own, and refines another's prediction; give that as `initial` (--initial FILE)"
        );
        let mut warnings = Vec::new();
        let Examined { rescaling, mismatch } = self.examine(model, grid.iter().product())?;
        let mismatch = mismatch.or_else(|| self.other_fixed_parameter(model));
        warnings.extend(mismatch.map(|mismatch| overridable(mismatch, regardless)).transpose()?);
        let whole = self.piece.map_or(&grid[..], |piece| piece.grid);
        if whole != model.grid() && !model.manifest.local {
            warnings.push(format!("the grid is {whole:?}, but {name} was trained on {:?}", model.grid()));
        }
        let parameters = self.parameter_table(model, samples, &mut warnings)?;
        let truth = self.truth.map(|truth| Field::Host(truth.borrowed()));
        let initial = self.initial.filter(|_| self.piece.is_none());
        for (what, field) in [("the initial prediction", initial), ("the truth", truth)] {
            let Some(field) = field else { continue };
            check_shape(what, field.shape(), &model.prediction_shape(&shape)?)?;
            if let Field::Host(array) = field {
                array.check_finite(what)?;
            }
        }

        let patch_shape = model.patch_shape(&shape);
        let effort = self.effort_for(model);
        let Plan { mode, slots, steps, depths } = self.plan(effort, model, &patch_shape)?;
        if let Mode::Uniform { depth } | Mode::Adaptive { steps: depth, .. } = mode
            && depth > model.max_depth()
        {
            warnings.push(model.depth_warning());
        }
        let specification = Specification {
            samples,
            slots,
            given_initial: self.initial.is_some(),
            batching: self.batching,
            lengths: self.lengths(model)?,
            piece: self.piece.map(|piece| piece.specification),
            ..Specification::new(&grid, mode)
        };
        Ok(Resolved {
            input: self.input.place(&rescaling.inputs),
            initial: self.initial.map_or(Place::Host(Cow::default()), |initial| initial.place(&rescaling.outputs)),
            truth: rescaled(self.truth.map_or(&[], Array::values), &rescaling.outputs),
            validated: ValidatedRequest { specification, patch_shape, depths, warnings, rescaling },
            parameters,
            totals: self.piece.map_or(Vec::new(), OfPiece::total_words),
            feeds_back: self.rolling.feeds_back,
            is_kept: self.rolling.is_kept,
            control: Control {
                carry: self.rolling.carry,
                frames: self.rolling.frames,
                steps: steps as u32,
                seed: [self.seed as u32, (self.seed >> 32) as u32],
                time: self.time_index,
                first_sample: self.first_sample,
                threshold: if let Effort::Threshold(threshold) = effort { threshold.abs() as f32 } else { 0.0 },
                tolerance: match (effort, model.refinement().and_then(|refinement| refinement.forecast)) {
                    (Effort::Tolerance(tolerance), forecast) => {
                        (tolerance / forecast.map_or(1.0, |forecast| forecast.margin)) as f32
                    }
                    _ => 0.0,
                },
            },
        })
    }

    /// The request's own effort, or else the model's.
    pub(super) fn effort_for(&self, model: &Model) -> Effort<&'a Array<u32>> {
        match self.effort {
            Effort::Default => Effort::usual(model, self.policy, self.pooled || self.carries()),
            effort => effort,
        }
    }

    pub(super) fn carries(&self) -> bool {
        self.rolling.carry > 0.0 || self.rolling.frames > 0
    }

    fn check_policy(&self, model: &Model) -> Result<()> {
        model.check_policy(self.policy)?;
        let has_truth = self.policy != Policy::Oracle || self.truth.is_some();
        ensure!(has_truth, Input, "the oracle needs the truth; `atca eval` has it");
        Ok(())
    }

    fn plan(&self, effort: Effort<&Array<u32>>, model: &Model, patch_shape: &[usize]) -> Result<Plan> {
        let name = model.name();
        let most = model.max_depth();
        let patches = patch_shape[1..].iter().product::<usize>();
        let carries = self.carries();
        let repeats = model.recurrence().is_some();
        ensure!(!repeats || self.initial.is_none(), Input, "{name} has no patches, and refines no given prediction");
        // A patch that takes a step has taken all those before it.
        let slots_for = |steps: usize| slots::guess(model, patch_shape, |step| steps / (step + 1));
        if most == 0 && !matches!(effort, Effort::Uniform(0)) {
            model.check_patches()?;
        }
        match effort {
            Effort::Default => unreachable!("the model has given its own effort"),
            Effort::Uniform(depth) => {
                model.check_depth(depth)?;
                let mode =
                    if repeats { Mode::RecurrentDepth { depth, settles: false } } else { Mode::Uniform { depth } };
                Ok(mode.into())
            }
            Effort::Depths(depths) => {
                model.check_patches()?;
                depths.check_shape("the array of depths", patch_shape)?;
                let deepest = depths.values().iter().max().map_or(0, |&depth| depth as usize);
                model.check_depth(deepest)?;
                let taking = |step: usize| {
                    let in_sample = |own: &[u32]| own.iter().filter(|&&depth| depth as usize > step).count();
                    depths.values().chunks(patches).map(in_sample).fold(0, usize::max)
                };
                let mode = Mode::Adaptive { steps: deepest.max(1), allocation: None, given_depths: true };
                Ok(Plan {
                    slots: slots::guess(model, patch_shape, taking),
                    depths: depths.values().to_vec(),
                    ..mode.into()
                })
            }
            Effort::Tolerance(tolerance) => {
                model.check_tolerance(tolerance)?;
                let mode = match repeats {
                    true => Mode::RecurrentDepth { depth: most, settles: true },
                    false => {
                        Mode::Adaptive { steps: most, allocation: Some(Allocation::Tolerance), given_depths: false }
                    }
                };
                Ok(Plan { slots: slots_for(usize::MAX), ..mode.into() })
            }
            Effort::Threshold(threshold) => {
                model.check_threshold(threshold)?;
                self.check_policy(model)?;
                ensure!(!self.pooled && !carries, Input, "only a budget can be pooled or carried, and not a threshold");
                let allocation = Some(Allocation::Threshold { policy: self.policy });
                let mode = Mode::Adaptive { steps: most, allocation, given_depths: false };
                Ok(Plan { slots: slots_for(patches / USUAL_SPARSITY), ..mode.into() })
            }
            Effort::Budget(budget) => {
                let &Self { policy, pooled, .. } = self;
                let given_depths = model.manifest.synthetic;
                model.check_budget(budget)?;
                self.check_policy(model)?;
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
                let slots = slots_for(if pooled { all.div_ceil(patch_shape[0]) } else { all });
                let mode = Mode::Adaptive { steps: all.clamp(1, most), allocation, given_depths };
                Ok(Plan { mode, slots, steps, depths: depths.collect() })
            }
        }
    }

    /// An input that is on the device already is taken as it is.
    fn examine(&self, model: &Model, cells: usize) -> Result<Examined> {
        let dx_over_dt = self.scale(model, DX_OVER_DT)?;
        if let Some(summaries) = self.piece.and_then(|piece| piece.summaries) {
            return model.examine_summaries(summaries, dx_over_dt, !self.rolling.follows);
        }
        match (self.input, self.initial) {
            _ if self.rolling.feeds_back.is_some() => Ok(Examined::default()),
            (Field::Host(input), None | Some(Field::Host(_))) => {
                model.examine(input, cells, dx_over_dt, !self.rolling.follows)
            }
            (input, _) => {
                ensure!(dx_over_dt.is_none(), Input, "{DX_OVER_DT} rescales the input on the host, so give it there");
                let Field::Host(input) = input else { return Ok(Examined::default()) };
                input.check_finite("the input").map(|()| Examined::default())
            }
        }
    }

    /// Says if an equation's parameter has another value than the only one of training.
    fn other_fixed_parameter(&self, model: &Model) -> Option<String> {
        let fixed = model.manifest.equation.and(model.manifest.parameters.first()).filter(|one| one.min == one.max)?;
        let (_, values) = self.parameters.iter().rfind(|(name, _)| *name == fixed.name)?;
        let other = values.iter().find(|&&value| value > 0.0 && (f64::from(value) / fixed.min - 1.0).abs() > 1e-4)?;
        Some(format!("{} is {other}, but {} was trained only at {}", fixed.name, model.name(), fixed.min))
    }

    /// The domain's length along each axis, if the request gives any that the model reads.
    fn lengths(&self, model: &Model) -> Result<Option<[f64; 3]>> {
        let Some(own) = model.manifest.length() else { return Ok(None) };
        let mut lengths = [self.scale(model, LENGTH)?.unwrap_or(own); 3];
        for (length, name) in lengths.iter_mut().zip(LENGTHS) {
            *length = self.scale(model, name)?.unwrap_or(*length);
        }
        Ok(Some(lengths).filter(|&lengths| lengths != [own; 3]))
    }

    /// The value of a parameter that gives one of the model's scales, which a batch shares.
    fn scale(&self, model: &Model, name: &str) -> Result<Option<f64>> {
        let given = self.parameters.iter().rfind(|(given, _)| *given == name && model.takes_scale(name));
        let Some(&(_, values)) = given else { return Ok(None) };
        let Some(&scale) = values.first() else { fail!(Input, "`{name}` has no value") };
        ensure!(scale > 0.0 && scale.is_finite(), Input, "{name} is {scale}; it must be finite and positive");
        ensure!(values.iter().all(|&value| value == scale), Input, "the samples of a batch must have one `{name}`");
        Ok(Some(scale.into()))
    }

    /// `[sample, parameter]`.
    fn parameter_table(&self, model: &Model, samples: usize, warnings: &mut Vec<String>) -> Result<Vec<f32>> {
        let known = &model.manifest.parameters;
        let mut table: Vec<f32> = known.iter().map(|p| p.default as f32).cycle().take(samples * known.len()).collect();
        for &(name, values) in &self.parameters {
            model.check_parameter(name)?;
            // A scale has no column.
            let Some(column) = known.iter().position(|parameter| parameter.name == name) else { continue };
            let count = values.len();
            ensure!(count == 1 || count == samples, Input, "`{name}` has {count} values for {samples} samples");
            let min = known[column].min as f32;
            let max = known[column].max as f32;
            if let Some(bad) = values.iter().find(|&&value| !value.is_finite() || min > 0.0 && value <= 0.0) {
                fail!(Input, "{name} is {bad}; it must be finite{}", if min > 0.0 { " and positive" } else { "" });
            }
            let is_fixed = min == max && model.manifest.equation.is_some();
            if !is_fixed && !values.iter().all(|value| (min..=max).contains(value)) {
                warnings
                    .push(format!("{name} is outside {min} to {max}, the range that {} was trained on", model.name()));
            }
            table.iter_mut().skip(column).step_by(known.len()).zip(values.iter().cycle()).for_each(|(a, &b)| *a = b);
        }
        Ok(table)
    }
}
