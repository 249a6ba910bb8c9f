//! The operands of the norms.

use std::sync::Arc;

use super::{Conv, MainOp, Tensor};
use crate::domain::Array;
use crate::model::Weights;
use crate::model::graph::Op;

/// The cells that each partial sum of a GroupNorm covers. It fixes the order of the sum.
pub const NORM_CHUNK_CELLS: usize = 256;

/// A GroupNorm in a kernel of its own, whose tiles are whole samples or whole windows.
#[derive(Clone)]
pub struct Norm {
    pub source: Tensor,
    pub layer: GroupNorm,
}

#[derive(Clone)]
pub struct GroupNorm {
    pub groups: usize,
    pub epsilon: f64,
    pub weight: Arc<Array>,
    pub bias: Arc<Array>,
}

impl GroupNorm {
    pub fn of(op: &Op, weights: &Weights) -> Option<Self> {
        let &Op::GroupNorm { groups, epsilon, ref weight, ref bias } = op else { return None };
        Some(Self { groups, epsilon, weight: weights[weight].clone(), bias: weights[bias].clone() })
    }

    /// The channels of a group.
    pub fn width(&self) -> usize {
        self.weight.values().len() / self.groups
    }
}

/// Divides a cell's channels by √(their mean square + `epsilon`), or by `floor` if that is more.
#[derive(Clone, Copy)]
pub struct LayerNorm {
    pub source: Tensor,
    /// Their mean is taken away first.
    pub centred: bool,
    pub epsilon: f64,
    pub floor: f64,
}

impl MainOp {
    /// The GroupNorm that it applies to the concatenation of its sources.
    pub fn group_norm(&self) -> Option<&GroupNorm> {
        match self {
            Self::Norm(Norm { layer, .. }) => Some(layer),
            Self::Conv(Conv { joined: Some(input), .. }) => input.norm.as_ref(),
            _ => None,
        }
    }
}
