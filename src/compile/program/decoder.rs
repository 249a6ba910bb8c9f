//! The decoder, which is a 1×1 convolution with other weights for each depth.

use std::sync::Arc;

use super::{Conv, Tensor};
use crate::domain::{Array, NO_MARGIN, ONE_CELL, PatchGrid};
use crate::model::graph::PadMode;
use crate::model::shape::ConvGeometry;

#[derive(Clone)]
pub struct PerDepthDecoder {
    pub source: Tensor,
    /// `[depth, out, in]`.
    pub weight: Arc<Array>,
    pub bias: Arc<Array>,
    pub depth: Depth,
}

/// Where a cell's depth comes from.
#[derive(Clone, Copy, Debug)]
pub enum Depth {
    Uniform(usize),
    /// The cell is in a dense field, which this grid cuts.
    OfPatch(PatchGrid),
    /// The cell is in a window or a slot.
    OfSlot,
}

impl PerDepthDecoder {
    /// The row of the weights that every computed cell uses, if there is one.
    pub fn only_level(&self) -> Option<usize> {
        let deepest = self.weight.shape()[0];
        match self.depth {
            Depth::Uniform(depth) => depth.min(deepest).checked_sub(1),
            Depth::OfSlot => (deepest == 1).then_some(0),
            Depth::OfPatch(_) => None,
        }
    }

    /// The convolution that one row of the weights makes, without its bias.
    pub fn convolution(&self, weight_name: &str, level: usize) -> Conv {
        let &[_, outputs, inputs] = self.weight.shape() else { unreachable!("the shape is validated") };
        let values = self.weight.values()[level * outputs * inputs..][..outputs * inputs].to_vec();
        Conv {
            source: self.source,
            weight_name: format!("{weight_name}[{level}]"),
            weight: Arc::new(Array::new([outputs, inputs], values).expect("a row has this shape")),
            geometry: ConvGeometry {
                inputs,
                outputs,
                kernel: ONE_CELL,
                stride: ONE_CELL,
                padding: NO_MARGIN,
                trailing: NO_MARGIN,
                dilation: ONE_CELL,
                groups: 1,
                edges: [PadMode::Zeros; 3],
                transposed: false,
            },
            source_step: 0,
            zero_at_rest: true,
            only_depth: None,
            planar: None,
            joined: None,
        }
    }
}
