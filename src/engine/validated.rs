//! A request that has been checked, and the pieces that it can be cut into.

use std::ops::Range;

use crate::adapt::control::Control;
use crate::backend::Inputs;
use crate::compile::program::{BufferId, Ports};
use crate::compile::{Allocation, Mode, Specification};
use crate::domain::InputLayout;

/// What is still needed of a request once its inputs are on their way.
pub(super) struct ValidatedRequest {
    pub specification: Specification,
    /// `[sample, *patches]`.
    pub patch_shape: Vec<usize>,
    /// Empty unless they are given.
    pub depths: Vec<u32>,
    pub warnings: Vec<String>,
}

/// Where a field's values are.
#[derive(Clone, Copy)]
pub(super) enum Place<'a> {
    Host(&'a [f32]),
    Device(u64),
}

pub(super) struct Resolved<'a> {
    pub validated: ValidatedRequest,
    pub input: Place<'a>,
    pub initial: Place<'a>,
    pub truth: &'a [f32],
    pub parameters: Vec<f32>,
    pub control: Control,
    pub feeds_back: Option<InputLayout>,
    pub is_kept: bool,
}

impl<'a> Resolved<'a> {
    /// Those that are on the host.
    pub fn inputs(&self, ports: &Ports) -> Inputs<'_> {
        self.inputs_from(ports, self.input, self.feeds_back)
    }

    /// The inputs of a frame that is run again, on the `input` that the device had made for it.
    pub fn inputs_with<'b>(&'b self, ports: &Ports, input: &'b [f32]) -> Inputs<'b> {
        self.inputs_from(ports, Place::Host(input), None)
    }

    fn inputs_from<'b>(&'b self, ports: &Ports, input: Place<'b>, feeds_back: Option<InputLayout>) -> Inputs<'b> {
        let on_host = |port: Option<BufferId>, place| match place {
            Place::Host(values) => (port, bytemuck::cast_slice(values)),
            Place::Device(_) => (None, &[][..]),
        };
        let all: [(_, &[u32]); 6] = [
            on_host(Some(ports.input), input),
            (Some(ports.control), bytemuck::cast_slice(std::slice::from_ref(&self.control))),
            (ports.parameters, bytemuck::cast_slice(&self.parameters)),
            on_host(ports.initial, self.initial),
            (ports.truth, bytemuck::cast_slice(self.truth)),
            (ports.given_depths, &self.validated.depths),
        ];
        let changing = all.into_iter().filter(|(port, _)| feeds_back.is_none() || *port == Some(ports.control));
        Inputs {
            ports: changing.filter_map(|(port, words)| Some((port?, words))).collect(),
            feeds_back,
            is_kept: self.is_kept,
        }
    }

    /// The ports whose values are on the device, with their addresses.
    pub fn resident(&self, ports: &Ports) -> Vec<(BufferId, u64)> {
        let on_device = |(port, place): (Option<BufferId>, _)| match place {
            Place::Device(address) => Some((port?, address)),
            Place::Host(_) => None,
        };
        [(Some(ports.input), self.input), (ports.initial, self.initial)].into_iter().filter_map(on_device).collect()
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
        let on_host = matches!((self.input, self.initial), (Place::Host(_), Place::Host(_)));
        on_host && !shared && self.feeds_back.is_none()
    }

    /// Some samples of a divisible request. They keep their numbers, and so their noise.
    pub fn piece(&self, samples: Range<usize>) -> Self {
        let ValidatedRequest { specification, patch_shape, depths, .. } = &self.validated;
        let span = |length: usize| {
            length / specification.samples * samples.start..length / specification.samples * samples.end
        };
        let cut = |place| match place {
            Place::Host(values) => Place::Host(&values[span(values.len())]),
            Place::Device(_) => unreachable!("a field on the device is not divisible"),
        };
        Self {
            validated: ValidatedRequest {
                specification: Specification { samples: samples.len(), ..specification.clone() },
                patch_shape: [&[samples.len()], &patch_shape[1..]].concat(),
                depths: depths[span(depths.len())].to_vec(),
                warnings: Vec::new(),
            },
            input: cut(self.input),
            initial: cut(self.initial),
            truth: &self.truth[span(self.truth.len())],
            parameters: self.parameters[span(self.parameters.len())].to_vec(),
            control: Control { first_sample: self.control.first_sample + samples.start as u32, ..self.control },
            feeds_back: None,
            is_kept: false,
        }
    }
}
