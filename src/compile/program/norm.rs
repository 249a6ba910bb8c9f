//! The operands of the norms.

use std::sync::Arc;

use super::{Conv, MainOp, Tensor};
use crate::domain::{Array, Shape};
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
    /// The norm that `op` applies to a value of this `shape`. An unbiased one differs only in its constants.
    pub fn of(op: &Op, weights: &Weights, shape: Shape) -> Option<Self> {
        let &Op::GroupNorm { groups, epsilon, ref weight, ref bias, unbiased } = op else { return None };
        let norm = Self { groups, epsilon, weight: weights[weight].clone(), bias: weights[bias].clone() };
        if !unbiased {
            return Some(norm);
        }
        let share = 1.0 - groups as f64 / shape.elements() as f64;
        let weight = Arc::new(norm.weight.map(|&gain| (f64::from(gain) * share.sqrt()) as f32));
        Some(Self { epsilon: epsilon * share, weight, ..norm })
    }

    /// The channels of a group.
    pub fn width(&self) -> usize {
        self.weight.values().len() / self.groups
    }
}

/// Normalises each group of `width` channels of a cell by itself.
#[derive(Clone, Copy)]
pub struct CellNorm {
    pub source: Tensor,
    pub width: usize,
    pub kind: CellNormKind,
}

#[derive(Clone, Copy)]
pub enum CellNormKind {
    /// Divides the values by √(their mean square + `epsilon`), or by `floor` if that is more. If they are to be
    /// `centred`, their mean is taken away first.
    Size {
        centred: bool,
        epsilon: f64,
        floor: f64,
    },
    Softmax,
}

impl CellNorm {
    pub fn of(op: &Op, source: Tensor) -> Option<Self> {
        let (groups, kind) = match *op {
            Op::LayerNorm { epsilon, groups } => (groups, CellNormKind::Size { centred: true, epsilon, floor: 0.0 }),
            Op::RmsNorm { epsilon, floor, groups } => (groups, CellNormKind::Size { centred: false, epsilon, floor }),
            Op::Softmax { groups } => (groups, CellNormKind::Softmax),
            _ => return None,
        };
        Some(Self { source, width: source.shape.channels / groups.unwrap_or(1), kind })
    }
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
