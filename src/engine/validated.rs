//! A request that has been checked, and the smaller batches that it can be cut into.

use std::borrow::Cow;
use std::ops::Range;

use super::DeviceArray;
use crate::adapt::control::Control;
use crate::backend::Inputs;
use crate::compile::program::{BufferId, Ports};
use crate::compile::{Allocation, Mode, Specification};
use crate::domain::InputLayout;
use crate::model::scales::Rescaling;

/// What is still needed of a request once its inputs are on their way.
pub(super) struct ValidatedRequest {
    pub specification: Specification,
    /// `[sample, *patches]`.
    pub patch_shape: Vec<usize>,
    /// Empty unless they are given.
    pub depths: Vec<u32>,
    pub warnings: Vec<String>,
    /// What has brought the input to the scale of the training data, and is undone in the prediction.
    pub rescaling: Rescaling,
}

/// Where a field's values are.
pub(super) enum Place<'a> {
    Host(Cow<'a, [f32]>),
    Device(&'a DeviceArray),
}

pub(super) struct Resolved<'a> {
    pub validated: ValidatedRequest,
    pub input: Place<'a>,
    pub initial: Place<'a>,
    pub truth: Cow<'a, [f32]>,
    pub parameters: Vec<f32>,
    /// The words of a piece's given totals.
    pub totals: Vec<u32>,
    pub control: Control,
    pub feeds_back: Option<InputLayout>,
    pub is_kept: bool,
}

impl Place<'_> {
    pub fn on_host(&self) -> Option<&[f32]> {
        if let Self::Host(values) = self { Some(values) } else { None }
    }
}

impl Resolved<'_> {
    /// Those that are on the host.
    pub fn inputs(&self, ports: &Ports) -> Inputs<'_> {
        self.inputs_from(ports, self.input.on_host(), self.feeds_back)
    }

    /// The inputs of a frame that is run again, on the `input` that the device had made for it.
    pub fn inputs_with<'b>(&'b self, ports: &Ports, input: &'b [f32]) -> Inputs<'b> {
        self.inputs_from(ports, Some(input), None)
    }

    fn inputs_from<'b>(
        &'b self,
        ports: &Ports,
        input: Option<&'b [f32]>,
        feeds_back: Option<InputLayout>,
    ) -> Inputs<'b> {
        let on_host = |port: Option<BufferId>, values: Option<&'b [f32]>| {
            values.map_or((None, &[][..]), |values| (port, bytemuck::cast_slice(values)))
        };
        let all: [(_, &[u32]); 7] = [
            on_host(Some(ports.input), input),
            (Some(ports.control), bytemuck::cast_slice(std::slice::from_ref(&self.control))),
            (ports.parameters, bytemuck::cast_slice(&self.parameters)),
            on_host(ports.initial, self.initial.on_host()),
            (ports.truth, bytemuck::cast_slice(&self.truth)),
            (ports.given_depths, &self.validated.depths),
            (ports.totals.filter(|sharing| sharing.is_given).map(|sharing| sharing.buffer), &self.totals),
        ];
        let changing = all.into_iter().filter(|(port, _)| feeds_back.is_none() || *port == Some(ports.control));
        Inputs {
            ports: changing.filter_map(|(port, words)| Some((port?, words))).collect(),
            feeds_back,
            is_kept: self.is_kept,
        }
    }

    /// The ports whose values are on the device, with their arrays.
    pub fn resident(&self, ports: &Ports) -> Vec<(BufferId, &DeviceArray)> {
        let places = [(Some(ports.input), &self.input), (ports.initial, &self.initial)];
        let arrays =
            places.map(|(port, place)| if let Place::Device(array) = place { port.zip(Some(*array)) } else { None });
        arrays.into_iter().flatten().collect()
    }

    /// Whether a run changes what the device keeps for the next frame.
    pub fn carries(&self) -> bool {
        let mode = self.validated.specification.mode;
        matches!(mode, Mode::Adaptive { allocation: Some(Allocation::Budget { carries: true, .. }), .. })
    }

    /// Whether each sample's result follows from that sample's inputs alone.
    pub fn is_divisible(&self) -> bool {
        let shares = |allocation| matches!(allocation, Allocation::Budget { pooled, carries, .. } if pooled || carries);
        let shared =
            matches!(self.validated.specification.mode, Mode::Adaptive { allocation: Some(a), .. } if shares(a));
        let on_host = self.input.on_host().and(self.initial.on_host()).is_some();
        on_host && !shared && self.feeds_back.is_none()
    }

    /// Some samples of a divisible request. They keep their numbers, and so their noise.
    pub fn batch(&self, samples: Range<usize>) -> Resolved<'_> {
        let ValidatedRequest { specification, patch_shape, depths, rescaling, .. } = &self.validated;
        let span = |length: usize| {
            length / specification.samples * samples.start..length / specification.samples * samples.end
        };
        let cut = |values: Option<_>| {
            let values: &[f32] = values.expect("a field on the device is not divisible");
            Cow::Borrowed(&values[span(values.len())])
        };
        let [inputs, outputs] = [&rescaling.inputs, &rescaling.outputs].map(|all| all[span(all.len())].to_vec());
        Resolved {
            validated: ValidatedRequest {
                specification: Specification { samples: samples.len(), ..specification.clone() },
                patch_shape: [&[samples.len()], &patch_shape[1..]].concat(),
                depths: depths[span(depths.len())].to_vec(),
                warnings: Vec::new(),
                rescaling: Rescaling { inputs, outputs },
            },
            input: Place::Host(cut(self.input.on_host())),
            initial: Place::Host(cut(self.initial.on_host())),
            truth: cut(Some(&self.truth)),
            parameters: self.parameters[span(self.parameters.len())].to_vec(),
            totals: Vec::new(),
            control: Control { first_sample: self.control.first_sample + samples.start as u32, ..self.control },
            feeds_back: None,
            is_kept: false,
        }
    }
}
