//! Compiles a model's `bounds` graph and its channels' own bounds into one kernel, which works out each cell in
//! registers.
//!
//! Each channel of each node becomes a scalar. Selections and concatenations then cost nothing, and a channel that the
//! graph leaves alone is neither read nor written.

use std::collections::HashMap;

use super::builder::Builder;
use super::program::{Bound, Combine, Instruction, MAX_REGISTERS, Phase, Tensor, Work};
use crate::domain::Shape;
use crate::error::{Result, fail};
use crate::model::Weights;
use crate::model::graph::{Node, Op, Source};

impl Builder<'_> {
    /// Applies them to `field` in place. `inputs` are `a` and `params`.
    pub fn bound(&mut self, inputs: [Option<Tensor>; 2], samples: usize, field: Tensor) -> Result<()> {
        let unchanged = [Node { name: "bounds".into(), op: Op::Input(Source::U0), inputs: Vec::new() }];
        let graph = self.model.manifest.bounds.as_deref().unwrap_or(&unchanged);
        let mut bindings = vec![(Source::U0, field)];
        bindings.extend(
            [Source::A, Source::Params].into_iter().zip(inputs).filter_map(|(name, input)| Some((name, input?))),
        );
        let mut scalars = Scalars {
            graph,
            shapes: self.shapes(graph, &bindings)?,
            weights: &self.model.weights,
            bindings: &bindings,
            instructions: Vec::new(),
            known: HashMap::new(),
        };
        for (channel, described) in self.model.description.outputs().enumerate() {
            let mut limits = Vec::from_iter([Combine::Max, Combine::Min].into_iter().zip(described.limits()));
            limits.retain(|(_, bound)| bound.is_finite());
            let origin = scalars.origin(graph.len() - 1, channel);
            if limits.is_empty()
                && origin.is_some_and(|(node, own)| graph[node].op == Op::Input(Source::U0) && own == channel)
            {
                continue;
            }
            let mut from = scalars.value(graph.len() - 1, channel);
            for (how, value) in limits {
                let right = scalars.emit(|to| Instruction::Constant { to, value });
                from = scalars.emit(|to| Instruction::Combine { to, how, left: from, right });
            }
            scalars.instructions.push(Instruction::Store { from, channel });
        }
        if scalars.instructions.is_empty() {
            return Ok(());
        }
        let (instructions, registers) = in_registers(scalars.instructions, field)?;
        self.phase = Phase::Bounds;
        self.push("bounds", Work::Bound(Bound { samples, field, instructions, registers }));
        Ok(())
    }
}

/// The instructions so far. Each names a value by the number of the instruction that makes it.
struct Scalars<'a> {
    graph: &'a [Node],
    shapes: Vec<Shape>,
    weights: &'a Weights,
    bindings: &'a [(Source, Tensor)],
    instructions: Vec<Instruction>,
    known: HashMap<Option<(usize, usize)>, usize>,
}

impl Scalars<'_> {
    /// The node and the channel that compute one which is only moved. Zeros have none.
    fn origin(&self, node: usize, channel: usize) -> Option<(usize, usize)> {
        let Node { op, inputs, .. } = &self.graph[node];
        match op {
            Op::Select(listed) => self.origin(inputs[0], listed[channel]?),
            Op::Concat | Op::CheckGrid(_) => {
                let channels = |&part: &usize| (0..self.shapes[part].channels).map(move |own| (part, own));
                inputs.iter().flat_map(channels).nth(channel).and_then(|(part, own)| self.origin(part, own))
            }
            _ => Some((node, channel)),
        }
    }

    fn value(&mut self, node: usize, channel: usize) -> usize {
        let origin = self.origin(node, channel);
        if let Some(&value) = self.known.get(&origin) {
            return value;
        }
        let value = match origin {
            Some((node, channel)) => self.compute(node, channel),
            None => self.emit(|to| Instruction::Constant { to, value: 0.0 }),
        };
        self.known.insert(origin, value);
        value
    }

    fn compute(&mut self, node: usize, channel: usize) -> usize {
        let Node { op, inputs, .. } = &self.graph[node];
        let operands = Vec::from_iter(inputs.iter().map(|&input| self.value(input, channel)));
        let mut constant = |name: &String| {
            let value = self.weights[name].values()[channel];
            self.emit(|to| Instruction::Constant { to, value })
        };
        let (how, right) = match op {
            Op::Input(source) => {
                let tensor = self.bindings.iter().find(|bound| bound.0 == *source).expect("it is validated").1;
                return self.emit(|to| Instruction::Load { to, source: tensor.channel_run(channel..channel + 1) });
            }
            &Op::Unary(function) => return self.emit(|to| Instruction::Unary { to, function, from: operands[0] }),
            &Op::Binary(binary) => (binary.into(), operands[1]),
            Op::Scale(name) => (Combine::Multiply, constant(name)),
            Op::Shift(name) => (Combine::Add, constant(name)),
            Op::AtLeast(name) => (Combine::Max, constant(name)),
            Op::AtMost(name) => (Combine::Min, constant(name)),
            _ => unreachable!("the graph is cell-wise"),
        };
        self.emit(|to| Instruction::Combine { to, how, left: operands[0], right })
    }

    fn emit(&mut self, instruction: impl FnOnce(usize) -> Instruction) -> usize {
        self.instructions.push(instruction(self.instructions.len()));
        self.instructions.len() - 1
    }
}

/// Gives the values registers, and counts those. A channel of the `field` is loaded before it is overwritten.
fn in_registers(mut instructions: Vec<Instruction>, field: Tensor) -> Result<(Vec<Instruction>, usize)> {
    let values = instructions.len();
    let mut stored_at = HashMap::new();
    let mut places = Vec::new();
    for (index, instruction) in instructions.iter().enumerate() {
        let overwritten = match *instruction {
            Instruction::Store { channel, .. } => stored_at.insert(channel, index),
            Instruction::Load { source, .. } if source.buffer == field.buffer => {
                stored_at.get(&source.skipped[0]).copied()
            }
            _ => None,
        };
        places.push(overwritten.map_or(2 * index + 1, |store| 2 * store));
    }
    let mut ordered = Vec::from_iter(places.into_iter().zip(instructions));
    ordered.sort_by_key(|(place, _)| *place);
    instructions = ordered.into_iter().map(|(_, instruction)| instruction).collect();

    // Going backwards, a value takes a register at its last use, and frees it where it is made.
    let mut registers: Vec<Option<usize>> = vec![None; values];
    let mut free = Vec::from_iter((0..MAX_REGISTERS).rev());
    let mut count = 0;
    for instruction in instructions.iter_mut().rev() {
        let (made, read) = instruction.registers_mut();
        if let Some(made) = made {
            *made = registers[*made].expect("every value is used");
            free.push(*made);
        }
        for value in read {
            let Some(register) = registers[*value].or_else(|| free.pop()) else {
                fail!(Model, "`bounds` needs more than {MAX_REGISTERS} values of a cell at once")
            };
            registers[*value] = Some(register);
            *value = register;
            count = count.max(register + 1);
        }
    }
    Ok((instructions, count))
}
