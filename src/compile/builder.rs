//! Collects a program's buffers and kernels.

use super::Target;
use super::fuse::Scope;
use super::program::{Buffer, BufferId, Element, Kernel, Layout, Phase, Place, Role, Schedule, Tensor, Work};
use crate::domain::{Shape, Sparse, cells, extent_of};
use crate::error::Result;
use crate::model::Model;
use crate::model::graph::{Node, Source};
use crate::model::shape;

/// The tensors that a graph's inputs are bound to.
pub type Bindings = Vec<(Source, Tensor)>;

pub struct Builder<'a> {
    pub model: &'a Model,
    pub grid: &'a [usize],
    /// Where that lies in the whole field.
    pub place: Place,
    pub target: Target,
    pub buffers: Vec<Buffer>,
    pub kernels: Vec<Kernel>,
    /// The phase of the kernels that are pushed next.
    pub phase: Phase,
    pub schedules: Vec<Schedule>,
    /// The schedule that those kernels walk, and the steps of the stages before theirs.
    pub schedule: usize,
    pub first_step: usize,
}

impl<'a> Builder<'a> {
    pub fn new(model: &'a Model, grid: &'a [usize], target: Target) -> Self {
        Self {
            model,
            grid,
            place: Place::whole(extent_of(grid)),
            target,
            buffers: Vec::new(),
            kernels: Vec::new(),
            phase: Phase::Base,
            schedules: Vec::new(),
            schedule: 0,
            first_step: 0,
        }
    }

    pub fn buffer(&mut self, element: Element, length: usize, role: Role) -> BufferId {
        let size = if element == Element::Activation { self.target.activation_bytes } else { 4 };
        self.buffers.push(Buffer { element, length, bytes: length.saturating_mul(size), role, offset: 0 });
        BufferId(self.buffers.len() - 1)
    }

    pub fn field(&mut self, samples: usize, shape: Shape, role: Role) -> Tensor {
        let buffer = self.buffer(Element::F32, samples.saturating_mul(shape.elements()), role);
        Tensor { buffer, shape, layout: Layout::Planar, sparse: None, skipped: [0; 2] }
    }

    pub fn channels_last(&mut self, samples: usize, shape: Shape) -> Tensor {
        let pitch = self.pitch(shape.channels);
        let length = samples.saturating_mul(cells(shape.extent).saturating_mul(pitch));
        let buffer = self.buffer(Element::Activation, length, Role::Internal);
        Tensor { buffer, shape, layout: Layout::ChannelsLast { pitch }, sparse: None, skipped: [0; 2] }
    }

    /// A tensor for a value of this shape: in the scope's slots if it is `sparse`, and else dense.
    pub fn activation(&mut self, scope: Scope, shape: Shape, sparse: Option<Sparse>) -> Tensor {
        match sparse {
            Some(storage) => {
                Tensor { sparse, ..self.channels_last(scope.slots, Shape { extent: storage.extent(), ..shape }) }
            }
            None if scope.keeps_f32 => self.field(scope.capacity, shape, Role::Internal),
            None => self.channels_last(scope.capacity, shape),
        }
    }

    /// Like [`Self::activation`], but the tensor is planar and in f32.
    pub fn unrounded(&mut self, scope: Scope, shape: Shape, sparse: Option<Sparse>) -> Tensor {
        let samples = if sparse.is_some() { scope.slots } else { scope.capacity };
        let extent = sparse.map_or(shape.extent, |storage| storage.extent());
        Tensor { sparse, ..self.field(samples, Shape { extent, ..shape }, Role::Internal) }
    }

    pub fn pitch(&self, channels: usize) -> usize {
        channels.next_multiple_of(self.target.channel_multiple)
    }

    pub fn push(&mut self, name: &str, work: Work) {
        self.kernels.push(Kernel { name: name.to_owned(), phase: self.phase, schedule: self.schedule, work });
    }

    /// The next kernels belong to this step of the current stage.
    pub fn begin_step(&mut self, step: usize) {
        self.phase = Phase::Step(self.first_step + step);
    }

    /// The shape of each node, as a whole field.
    pub fn shapes(&self, graph: &[Node], bindings: &[(Source, Tensor)]) -> Result<Vec<Shape>> {
        let inputs = Vec::from_iter(bindings.iter().map(|(source, tensor)| (*source, tensor.field_shape())));
        shape::infer(graph, &self.model.weights, self.grid, &inputs)
    }
}
