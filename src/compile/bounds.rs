//! Compiles a model's `bounds` graph and its channels' own bounds into one kernel, which works out each cell in
//! registers.
//!
//! Each channel of each node becomes a scalar. Selections and concatenations then cost nothing, and a channel that the
//! graph leaves alone is neither read nor written.

use std::collections::HashMap;

use super::builder::Builder;
use super::program::{Bound, Combine, Instruction, MAX_REGISTERS, Operand, Phase, Tensor, Work};
use crate::domain::Shape;
use crate::error::{Result, fail};
use crate::model::Weights;
use crate::model::graph::{Node, Op, Source, Unary};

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
            values: Vec::new(),
            known: HashMap::new(),
        };
        let mut results = Vec::new();
        for (channel, described) in self.model.description.outputs().enumerate() {
            let mut limits = Vec::from_iter([Combine::Max, Combine::Min].into_iter().zip(described.limits()));
            limits.retain(|(_, bound)| bound.is_finite());
            let origin = scalars.origin(graph.len() - 1, channel);
            if limits.is_empty()
                && origin.is_some_and(|(node, own)| graph[node].op == Op::Input(Source::U0) && own == channel)
            {
                continue;
            }
            let mut result = scalars.value(graph.len() - 1, channel);
            for (how, limit) in limits {
                let limit = scalars.add(Value::Given(Operand::Constant(limit)));
                result = scalars.add(Value::Combine(how, result, limit));
            }
            results.push((channel, result));
        }
        if results.is_empty() {
            return Ok(());
        }
        let Listing { instructions, registers, .. } = Listing::of(scalars.values, &results, field)?;
        let registers = registers.len();
        self.phase = Phase::Bounds;
        self.push("bounds", Work::Bound(Bound { samples, field, instructions, registers }));
        Ok(())
    }
}

/// One scalar. It names those that it is made from by their numbers.
#[derive(Clone, Copy, PartialEq)]
enum Value {
    Given(Operand),
    Unary(Unary, usize),
    Combine(Combine, usize, usize),
}

/// The scalars so far, each of them once.
struct Scalars<'a> {
    graph: &'a [Node],
    shapes: Vec<Shape>,
    weights: &'a Weights,
    bindings: &'a [(Source, Tensor)],
    values: Vec<Value>,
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
            None => self.add(Value::Given(Operand::Constant(0.0))),
        };
        self.known.insert(origin, value);
        value
    }

    fn compute(&mut self, node: usize, channel: usize) -> usize {
        let Node { op, inputs, .. } = &self.graph[node];
        let operands = Vec::from_iter(inputs.iter().map(|&input| self.value(input, channel)));
        let mut constant = |name: &String| {
            let value = self.weights[name].values()[channel];
            self.add(Value::Given(Operand::Constant(value)))
        };
        let (how, right) = match op {
            Op::Input(source) => {
                let tensor = self.bindings.iter().find(|bound| bound.0 == *source).expect("it is validated").1;
                return self.add(Value::Given(Operand::Source(tensor.channel_run(channel..channel + 1))));
            }
            &Op::Unary(function) => return self.add(Value::Unary(function, operands[0])),
            &Op::Binary(binary) => (binary.into(), operands[1]),
            Op::Scale(name) => (Combine::Multiply, constant(name)),
            Op::Shift(name) => (Combine::Add, constant(name)),
            Op::AtLeast(name) => (Combine::Max, constant(name)),
            Op::AtMost(name) => (Combine::Min, constant(name)),
            _ => unreachable!("the graph is cell-wise"),
        };
        self.add(Value::Combine(how, operands[0], right))
    }

    fn add(&mut self, value: Value) -> usize {
        self.values.iter().position(|&known| known == value).unwrap_or_else(|| {
            self.values.push(value);
            self.values.len() - 1
        })
    }
}

/// The instructions so far. A value that has a register counts as given from then on.
struct Listing {
    values: Vec<Value>,
    /// How often each value has still to be read.
    uses: Vec<usize>,
    instructions: Vec<Instruction>,
    /// The value that each has held last.
    registers: Vec<usize>,
}

impl Listing {
    /// `results` has each channel of the `field` that is written, and its value.
    fn of(values: Vec<Value>, results: &[(usize, usize)], field: Tensor) -> Result<Self> {
        let mut uses = vec![0; values.len()];
        for value in &values {
            match *value {
                Value::Given(_) => {}
                Value::Unary(_, from) => uses[from] += 1,
                Value::Combine(_, left, right) => [left, right].into_iter().for_each(|operand| uses[operand] += 1),
            }
        }
        results.iter().for_each(|&(_, result)| uses[result] += 1);
        let mut listing = Self { values, uses, instructions: Vec::new(), registers: Vec::new() };
        for &(channel, result) in results {
            listing.take(result)?;
            let stored = Value::Given(Operand::Source(field.channel_run(channel..channel + 1)));
            let old = listing.values.iter().position(|&value| value == stored).filter(|&old| listing.uses[old] > 0);
            // A later result still reads what this one overwrites.
            if let Some(old) = old {
                listing.uses[result] += 1;
                listing.keep(result)?;
                listing.uses[old] += 1;
                listing.take(old)?;
                listing.keep(old)?;
                listing.take(result)?;
            }
            listing.instructions.push(Instruction::Store(channel));
        }
        Ok(listing)
    }

    fn given(&self, value: usize) -> Option<Operand> {
        if let Value::Given(operand) = self.values[value] { Some(operand) } else { None }
    }

    /// Makes it the running value, which is one of its uses.
    fn take(&mut self, value: usize) -> Result<()> {
        let instruction = match self.values[value] {
            Value::Given(operand) => Instruction::Take(operand),
            Value::Unary(function, from) => self.take(from).map(|()| Instruction::Unary(function))?,
            Value::Combine(how, left, right) if self.given(left).is_some() && self.given(right).is_none() => {
                self.combination(how.reversed(), right, left)?
            }
            Value::Combine(how, left, right) => self.combination(how, left, right)?,
        };
        self.instructions.push(instruction);
        self.uses[value] -= 1;
        if self.uses[value] > 0 && self.given(value).is_none() { self.keep(value) } else { Ok(()) }
    }

    /// Takes the `running` value, and returns the instruction that combines it with the `other`.
    fn combination(&mut self, how: Combine, running: usize, other: usize) -> Result<Instruction> {
        if self.given(other).is_none() {
            self.uses[other] += 1;
            self.take(other)?;
        }
        self.take(running)?;
        self.uses[other] -= 1;
        Ok(Instruction::Combine(how, self.given(other).expect("it is given or kept")))
    }

    /// Gives the running value a register.
    fn keep(&mut self, value: usize) -> Result<()> {
        let free = self.registers.iter().position(|&held| self.uses[held] == 0 || held == value);
        let register = free.unwrap_or(self.registers.len());
        if register == MAX_REGISTERS {
            fail!(Model, "`bounds` needs more than {MAX_REGISTERS} values of a cell at once");
        }
        self.registers.resize(self.registers.len().max(register + 1), value);
        self.registers[register] = value;
        self.values[value] = Value::Given(Operand::Register(register));
        self.instructions.push(Instruction::Keep(register));
        Ok(())
    }
}
