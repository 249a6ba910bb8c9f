//! What a coupled step shows on resting patches.
//!
//! The exported step is defined on the whole field, but the engine computes only active patches. A convolution
//! still reads across their borders, so the engine must know its input on a resting patch without computing it.
//! Two kinds of input allow that. *Scratch* is zero there. *State* is a cell-wise function of the latent and the
//! encoding, which do not change while the patch rests, so a buffer that keeps its last value is right.

use super::Weights;
use super::graph::{Binary, Graph, Node, Op, Source, push};
use super::reach;
use crate::domain::NO_MARGIN;
use crate::error::{Result, ensure, fail};

/// The nodes of [`Coupling::functions`] that are the latent and the encoding themselves.
pub const LATENT: usize = 0;
pub const ENCODING: usize = 1;

/// A node's value on a resting patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtRest {
    /// This node of [`Coupling::functions`].
    State(usize),
    Zero,
    Unknown,
}

#[derive(Debug)]
pub struct Coupling {
    /// Each distinct cell-wise function of the latent and the encoding that the step computes.
    pub functions: Graph,
    /// What each node of the step holds on a resting patch.
    pub at_rest: Vec<AtRest>,
    /// The nodes of the step that a convolution reads across a border.
    pub bordered: Vec<usize>,
}

impl Coupling {
    /// Analyses a step that has passed shape inference, and refuses one that cannot run coupled.
    pub fn of(step: &[Node], weights: &Weights) -> Result<Self> {
        let mut coupling = Self { functions: Graph::new(), at_rest: Vec::new(), bordered: Vec::new() };
        push(&mut coupling.functions, "z", Op::Input(Source::Z), &[]);
        push(&mut coupling.functions, "c", Op::Input(Source::C), &[]);
        for node in step {
            let at_rest = coupling.classify(node, weights).map_err(|error| error.within(&node.name))?;
            coupling.at_rest.push(at_rest);
        }
        ensure!(
            coupling.at_rest.last() == Some(&AtRest::State(LATENT)),
            Model,
            "a coupled step must leave the latent of a resting patch unchanged: write it as z + mask * update"
        );
        Ok(coupling)
    }

    fn classify(&mut self, node: &Node, weights: &Weights) -> Result<AtRest> {
        use AtRest::{State, Unknown, Zero};
        let operands: Vec<AtRest> = node.inputs.iter().map(|&input| self.at_rest[input]).collect();
        let Some(radius) = reach::radius(&node.op, weights) else {
            fail!(
                Model,
                "a coupled step may not normalise over space, pool, pad or change the grid, \
                 and holds no spectral or attention layer; isolate the patches"
            )
        };
        if radius != NO_MARGIN {
            ensure!(
                operands[0] != Unknown,
                Model,
                "in a coupled step a convolution must read either a masked value, \
                 or a cell-wise function of z and c that does not depend on the step"
            );
            self.bordered.push(node.inputs[0]);
            return Ok(Unknown);
        }
        Ok(match (&node.op, operands.as_slice()) {
            (Op::Mask, _) | (Op::Scale(_), [Zero]) | (Op::Binary(Binary::Mul), [Zero, _] | [_, Zero]) => Zero,
            (Op::Binary(Binary::Add), &[Zero, other] | &[other, Zero]) | (Op::Binary(Binary::Sub), &[other, Zero]) => {
                other
            }
            (Op::StepBias(_), _) => Unknown,
            _ => {
                let state = |operand: &AtRest| if let State(function) = operand { Some(*function) } else { None };
                let inputs: Option<Vec<usize>> = operands.iter().map(state).collect();
                inputs.map_or(Unknown, |inputs| State(self.function(node, &inputs)))
            }
        })
    }

    fn function(&mut self, node: &Node, inputs: &[usize]) -> usize {
        let known = self.functions.iter().position(|other| other.op == node.op && other.inputs == inputs);
        known.unwrap_or_else(|| push(&mut self.functions, &node.name, node.op.clone(), inputs))
    }
}
