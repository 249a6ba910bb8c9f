//! The input of a convolution that concatenates and normalises it on the way, so that neither takes a kernel.

use super::{GroupNorm, Tensor};
use crate::model::graph::Unary;

pub const MAX_JOINED_INPUTS: usize = 2;

#[derive(Clone)]
pub struct JoinedInput {
    /// Dense channels-last tensors of one extent, whose channels follow each other and need no padding.
    pub parts: Vec<Tensor>,
    pub norm: Option<GroupNorm>,
    /// It follows the norm. A wall's padding stays zero.
    pub activation: Option<Unary>,
}
