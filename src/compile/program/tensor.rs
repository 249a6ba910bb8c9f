//! The buffers of the arena, and the tensors that lie in them.

use crate::domain::{Extent, ONE_CELL, Shape, Sparse, cells};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub element: Element,
    pub length: usize,
    pub bytes: usize,
    pub role: Role,
    /// The bytes from the start of the arena.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// A value in the precision of the networks.
    Activation,
    F32,
    U32,
}

impl Element {
    /// The value of an element that is 32 bits wide.
    pub fn value_of(self, word: u32) -> f64 {
        match self {
            Self::U32 => word.into(),
            Self::Activation | Self::F32 => f32::from_bits(word).into(),
        }
    }
}

/// The inputs lie together at the start of the arena and the outputs follow, so that each is one copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Input,
    Output,
    Internal,
}

/// A batch of values in a buffer. A tensor of one cell reads the same at every position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub buffer: BufferId,
    /// The shape of one sample or, in sparse storage, of one slot.
    pub shape: Shape,
    pub layout: Layout,
    /// Set if the tensor's samples are slots.
    pub sparse: Option<Sparse>,
    /// The channels that each sample has in the buffer before and after the tensor's own. Only a planar one has any.
    pub skipped: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `[sample, channel, cell]` in f32, as users hold fields.
    Planar,
    /// `[sample, cell, channel]`, with each cell's channels padded to `pitch`.
    ChannelsLast { pitch: usize },
}

/// Distances in elements.
#[derive(Clone, Copy, Debug)]
pub struct Strides {
    pub sample: usize,
    pub cell: usize,
    pub channel: usize,
}

impl Tensor {
    /// A buffer with one 32-bit word for each cell of each sample.
    pub fn of_words(buffer: BufferId, extent: Extent) -> Self {
        Self { buffer, shape: Shape { channels: 1, extent }, layout: Layout::Planar, sparse: None, skipped: [0; 2] }
    }

    /// The shape of the field that it holds, or holds some patches of.
    pub fn field_shape(&self) -> Shape {
        Shape { extent: self.sparse.map_or(self.shape.extent, |sparse| sparse.grid.extent), ..self.shape }
    }

    /// Some channels of a planar tensor, in place. Only fused kernels can read it.
    pub fn channel_run(self, channels: std::ops::Range<usize>) -> Self {
        let skipped = [self.skipped[0] + channels.start, self.skipped[1] + self.shape.channels - channels.end];
        Self { shape: Shape { channels: channels.len(), ..self.shape }, skipped, ..self }
    }

    /// The element of the buffer at which the tensor starts.
    #[inline]
    pub fn start(&self) -> usize {
        self.skipped[0] * cells(self.shape.extent)
    }

    #[inline]
    pub fn strides(&self) -> Strides {
        let stored_channels = self.skipped[0] + self.shape.channels + self.skipped[1];
        let cells = cells(self.shape.extent);
        let moves = usize::from(self.shape.extent != ONE_CELL);
        match self.layout {
            Layout::Planar => Strides { sample: stored_channels * cells, cell: moves, channel: cells },
            Layout::ChannelsLast { pitch } => Strides { sample: cells * pitch, cell: moves * pitch, channel: 1 },
        }
    }
}
