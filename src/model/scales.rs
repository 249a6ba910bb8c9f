//! The scales of length, time and density that a model is tied to, and the symmetries that free it from some.
//!
//! The Euler equations hold for a gas of any density, and in any unit of speed. Potential flow is the same round a body
//! of any size and in any place. So such an input is brought to the scale of the training data, and its prediction is
//! brought back. Each frame is rescaled by what it holds itself, so a rollout may be cut anywhere.

use super::Model;
use super::equation::Equation;
use super::graph::Op;
use super::magnitude::Summary;
use super::reach::radius;
use crate::domain::{Borrowed, NO_MARGIN};
use crate::error::{Result, ensure};

/// The parameter that gives the length of each side of the domain, and so the size of a cell.
pub const LENGTH: &str = "length";
/// The parameters that give it for one axis.
pub const LENGTHS: [&str; 3] = ["length_x", "length_y", "length_z"];
/// The parameter that gives a model of the Euler equations the size of a cell over the time step.
pub const DX_OVER_DT: &str = "dx_over_dt";

/// A gas or a body is left as it is within this factor of the training data's size.
const NEAR: f64 = 2.0;
/// Beyond this factor on the speed of its waves, `euler` has more than twice its usual error.
const NEAR_IN_SPEED: f64 = 1.5;

/// What takes a channel to the model's scale: `(value - shift) * factor`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    shift: f64,
    factor: f64,
}

const UNCHANGED: Change = Change { shift: 0.0, factor: 1.0 };

/// A change for each channel of each sample. It is empty if nothing changes.
#[derive(Clone, Debug, Default)]
pub struct Rescaling {
    pub inputs: Vec<Change>,
    pub outputs: Vec<Change>,
}

/// What a pass over an input has found.
#[derive(Default)]
pub struct Examined {
    pub rescaling: Rescaling,
    /// How the input lies far from the training data, even when it is rescaled.
    pub mismatch: Option<String>,
}

impl Change {
    fn apply(self, value: f64) -> f64 {
        (value - self.shift) * self.factor
    }

    /// Applies one change to each of as many equal parts of `values`.
    pub fn apply_all(changes: &[Self], values: &[f32]) -> Vec<f32> {
        let parts = values.chunks((values.len() / changes.len()).max(1)).zip(changes);
        parts.flat_map(|(part, change)| part.iter().map(|&value| change.apply(value.into()) as f32)).collect()
    }

    /// The inverse of [`Self::apply_all`], in place.
    pub fn undo_all(changes: &[Self], values: &mut [f32]) {
        let length = values.len() / changes.len().max(1);
        for (part, change) in values.chunks_mut(length).zip(changes) {
            part.iter_mut().for_each(|value| *value = (f64::from(*value) / change.factor + change.shift) as f32);
        }
    }
}

impl Model {
    pub(crate) fn is_gas(&self) -> bool {
        matches!(self.manifest.equation, Some(Equation::Euler {} | Equation::Euler3d {}))
    }

    /// Whether a parameter of this name gives a scale, and is none of the model's own.
    pub(crate) fn takes_scale(&self, name: &str) -> bool {
        let is_length = name == LENGTH || LENGTHS[..self.grid().len()].contains(&name);
        is_length && self.takes_length() || name == DX_OVER_DT && self.is_gas()
    }

    /// Whether the base sees its neighbours only through Fourier modes, so that it means the same on any grid.
    pub(crate) fn is_resolution_independent(&self) -> bool {
        let manifest = &self.manifest;
        let recurrence = manifest.recurrence.iter().flat_map(|recurrence| [&recurrence.step, &recurrence.decode]);
        let mut ops = manifest.features.iter().chain([&manifest.base]).chain(recurrence).flatten().map(|node| &node.op);
        let counts_cells = |op: &Op| match op {
            Op::Conv(_) => radius(op, &self.weights) != Some(NO_MARGIN),
            _ => matches!(op, Op::Pool { .. }),
        };
        ops.clone().any(|op| matches!(op, Op::Spectral(_))) && !ops.any(counts_cells)
    }

    /// Looks at every value of `[sample, channel, *space]`, whose grid has so many `cells`. An input that is `given`,
    /// and is not a rollout's own prediction, must be finite and is held against the training data.
    pub(crate) fn examine(
        &self,
        input: Borrowed<'_>,
        cells: usize,
        dx_over_dt: Option<f64>,
        given: bool,
    ) -> Result<Examined> {
        let summaries = Vec::from_iter(input.values.chunks(cells).map(Summary::of));
        if summaries.iter().any(|summary| !summary.mean.is_finite()) {
            input.check_finite("the input")?;
        }
        self.examine_summaries(&summaries, dx_over_dt, given)
    }

    /// The same, from a summary of each channel of each sample.
    pub(crate) fn examine_summaries(
        &self,
        summaries: &[Summary],
        dx_over_dt: Option<f64>,
        given: bool,
    ) -> Result<Examined> {
        let channels = Vec::from_iter(self.input_channels());
        let mut examined = Examined::default();
        for (sample, summaries) in summaries.chunks(self.channels()).enumerate() {
            let changes = match self.manifest.equation {
                _ if self.is_gas() => {
                    let density = summaries[0].least;
                    ensure!(
                        density > 0.0 || !given,
                        Input,
                        "the density falls to {density} in sample {sample} of the batch; it must be positive, so check \
                         that the sample was written, and the order of its channels"
                    );
                    self.gas_changes(summaries, dx_over_dt)
                }
                Some(Equation::PotentialFlow {}) => self.body_changes(summaries),
                _ => vec![UNCHANGED; summaries.len()],
            };
            if given && examined.mismatch.is_none() {
                let rescaled = |(found, change): (&Summary, &Change)| Summary {
                    least: change.apply(found.least),
                    greatest: change.apply(found.greatest),
                    mean: change.apply(found.mean),
                };
                let rescaled = Vec::from_iter(summaries.iter().zip(&changes).map(rescaled));
                let far = |index: usize| self.far_outside(index, channels[index], rescaled[index]);
                examined.mismatch =
                    self.other_speed(&rescaled, dx_over_dt).or_else(|| (0..channels.len()).find_map(far));
            }
            examined.rescaling.inputs.extend(changes);
        }
        let Rescaling { inputs, outputs } = &mut examined.rescaling;
        if inputs.iter().all(|&change| change == UNCHANGED) {
            inputs.clear();
        } else if self.is_gas() {
            outputs.clone_from(inputs);
        }
        Ok(examined)
    }

    /// The size of a cell over the time step in training. Its cells had the size 1.
    fn own_dx_over_dt(&self) -> f64 {
        self.dt().map_or(1.0, f64::recip)
    }

    /// The channels are the density, the momenta and the energy. A power of two rescales the density without rounding.
    fn gas_changes(&self, summaries: &[Summary], dx_over_dt: Option<f64>) -> Vec<Change> {
        let ratio = self.description.channels[0].size.map_or(1.0, |size| size / summaries[0].mean);
        let is_far = ratio.is_normal() && ratio > 0.0 && !(1.0 / NEAR..=NEAR).contains(&ratio);
        let density = if is_far { ratio.log2().round().exp2() } else { 1.0 };
        let speed = dx_over_dt.map_or(1.0, |given| self.own_dx_over_dt() / given);
        let mut factors = vec![density * speed; summaries.len()];
        factors[0] = density;
        factors[summaries.len() - 1] *= speed;
        factors.into_iter().map(|factor| Change { factor, ..UNCHANGED }).collect()
    }

    /// A gas's waves must cross about as many cells in a frame as they did in training. No symmetry changes that.
    fn other_speed(&self, rescaled: &[Summary], dx_over_dt: Option<f64>) -> Option<String> {
        let channels = Some(&self.description.channels).filter(|_| self.is_gas())?;
        let trained = channels.last()?.size? / channels[0].size?;
        let ratio = (rescaled.last()?.mean / rescaled[0].mean / trained).max(0.0).sqrt();
        let given = dx_over_dt.unwrap_or(self.own_dx_over_dt());
        (!(1.0 / NEAR_IN_SPEED..=NEAR_IN_SPEED).contains(&ratio)).then(|| {
            format!(
                "the cell size over the time step is {}, but the energy of this gas needs about {:.2e} for its waves \
                 to cross as many cells in a frame as {} was trained for; check its units, choose other strides, or \
                 set the parameter {DX_OVER_DT}",
                given as f32,
                given * ratio,
                self.name()
            )
        })
    }

    /// The first three channels are the points. A body of another size or in another place is centred and rescaled.
    fn body_changes(&self, summaries: &[Summary]) -> Vec<Change> {
        let mut changes = vec![UNCHANGED; summaries.len()];
        let Some(first) = self.input_channels().next() else { return changes };
        let (Some(size), Some([least, greatest])) = (first.size, first.range) else { return changes };
        let points = &summaries[..3];
        let centre = |axis: &Summary| (axis.least + axis.greatest) / 2.0;
        let radius = points.iter().map(|axis| (axis.greatest - axis.least) / 2.0).sum::<f64>() / 3.0;
        // On a sphere, a coordinate's root mean square is the radius over √3.
        let own_radius = size * 3.0_f64.sqrt();
        let is_inside = points.iter().all(|axis| least <= axis.least && axis.greatest <= greatest);
        let is_centred = points.iter().all(|axis| centre(axis).abs() <= radius / 4.0);
        if radius > 0.0 && !(is_inside && is_centred && radius >= own_radius / NEAR) {
            for (change, axis) in changes.iter_mut().zip(points) {
                *change = Change { shift: centre(axis), factor: own_radius / radius };
            }
        }
        changes
    }
}
