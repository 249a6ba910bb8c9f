//! The inference of shapes through a graph, which also checks each node against its weights.

use std::ops::Range;

use super::{
    ConvGeometry, MAX_CELLS, MAX_CHANNELS, MAX_CONCAT_INPUTS, MAX_FACTORS, MAX_HEAD_CHANNELS, MAX_SPACING, MAX_TAPS,
    frequencies,
};
use crate::domain::{ONE_CELL, Shape, cells, extent_of};
use crate::error::{Error, Result, ensure, fail};
use crate::model::Weights;
use crate::model::graph::{Attention, Bins, Conv, Length, Node, Op, Source, Spectral, Unary};

/// The shape of each node of `graph`, in a prediction on `grid`.
pub fn infer(graph: &[Node], weights: &Weights, grid: &[usize], inputs: &[(Source, Shape)]) -> Result<Vec<Shape>> {
    ensure!(!graph.is_empty(), Model, "a graph has no nodes");
    let checker = Checker { weights, grid, inputs };
    let mut shapes: Vec<Shape> = Vec::with_capacity(graph.len());
    for node in graph {
        let operands: Option<Vec<&Shape>> = node.inputs.iter().map(|&input| shapes.get(input)).collect();
        let operands = operands.ok_or_else(|| Error::Model("it reads a node that does not come before it".into()));
        let shape = operands.and_then(|operands| checker.node(&node.op, &operands)).and_then(within_limits);
        shapes.push(shape.map_err(|error| error.within(&node.name))?);
    }
    Ok(shapes)
}

fn with_channels(shape: &Shape, channels: usize) -> Shape {
    Shape { channels, ..*shape }
}

fn within_limits(shape: Shape) -> Result<Shape> {
    let channels = shape.channels;
    let cells = shape.extent.into_iter().fold(1, usize::saturating_mul);
    ensure!(cells > 0, Model, "its input is too small");
    ensure!(
        channels <= MAX_CHANNELS && cells <= MAX_CELLS,
        Model,
        "its output has {channels} channels and {cells} cells; the limits are {MAX_CHANNELS} and {MAX_CELLS}"
    );
    Ok(shape)
}

struct Checker<'a> {
    weights: &'a Weights,
    grid: &'a [usize],
    inputs: &'a [(Source, Shape)],
}

impl Checker<'_> {
    fn node(&self, op: &Op, operands: &[&Shape]) -> Result<Shape> {
        Ok(match (op, operands) {
            (Op::Input(source), []) => match self.inputs.iter().find(|(offered, _)| offered == source) {
                Some((_, shape)) => *shape,
                None => fail!(Model, "this graph has no input `{}`", format!("{source:?}").to_lowercase()),
            },
            (Op::Constant(name), []) => {
                let shape = self.tensor(name, &vec![None; 1 + self.grid.len()])?;
                Shape { channels: shape[0], extent: extent_of(&shape[1..]) }
            }
            (&Op::Noise { channels, .. }, [] | [_]) => {
                ensure!(channels > 0, Model, "it needs at least one channel");
                Shape { channels, extent: operands.first().map_or(ONE_CELL, |input| input.extent) }
            }
            (Op::Conv(conv), [input]) => self.conv(conv, input)?,
            (Op::PerDepthDecoder { weight, bias }, [input]) => {
                let shape = self.tensor(weight, &[None, None, Some(input.channels)])?;
                self.tensor(bias, &[Some(shape[0]), Some(shape[1])])?;
                with_channels(input, shape[1])
            }
            (Op::Spectral(spectral), [input]) => self.spectral(spectral, input)?,
            (Op::AxisMatrix { axis, weight }, [input]) => {
                self.has_axis(*axis)?;
                let rows = self.tensor(weight, &[None, Some(self.sides(input)[*axis])])?[0];
                self.with_sides(input, |other, side| if other == *axis { rows } else { side })
            }
            (Op::Attention(attention), [input]) => {
                check_heads(attention.heads, input.channels, 3, "queries, keys and values")?;
                self.check_windows(attention, input)?;
                with_channels(input, input.channels / 3)
            }
            (Op::Attention(Attention { heads, window, bias }), [queries, context]) => {
                ensure!(window.is_none() && bias.is_none(), Model, "with two inputs, it has no `window` or `bias`");
                check_heads(*heads, queries.channels, 1, "queries")?;
                ensure!(
                    context.channels == 2 * queries.channels,
                    Model,
                    "its queries have {} channels, so the keys and values need twice as many, and not {}",
                    queries.channels,
                    context.channels
                );
                **queries
            }
            (&Op::ToTokens { heads }, [weights, values]) => {
                let tokens = tokens_of(heads, weights, values)?;
                ensure!(weights.extent == values.extent, Model, "its weights and its values lie on different grids");
                Shape { channels: values.channels, extent: extent_of(&[tokens]) }
            }
            (&Op::FromTokens { heads }, [weights, values]) => {
                let tokens = tokens_of(heads, weights, values)?;
                let given = cells(values.extent);
                ensure!(tokens == given, Model, "it has weights for {tokens} tokens, and is given {given}");
                with_channels(weights, values.channels)
            }
            (Op::Pool { size, ceil, .. }, [input]) => {
                self.per_axis("size", size, 1, MAX_CELLS)?;
                let round = if *ceil { usize::div_ceil } else { usize::div_euclid };
                self.with_sides(input, |axis, side| round(side, size[axis]))
            }
            (Op::Pad { before, after, .. }, [input]) => {
                self.per_axis("before", before, -(MAX_CELLS as isize), MAX_CELLS as isize)?;
                self.per_axis("after", after, -(MAX_CELLS as isize), MAX_CELLS as isize)?;
                self.with_sides(input, |axis, side| side.saturating_add_signed(before[axis] + after[axis]))
            }
            (Op::Resize { from, to, .. }, [input]) => {
                self.per_axis("from", from, 1, MAX_CELLS)?;
                self.per_axis("to", to, 1, MAX_CELLS)?;
                let whole = self.sides(input).iter().zip(from).all(|(side, &from)| side.is_multiple_of(from));
                ensure!(
                    whole,
                    Model,
                    "it resizes blocks of {from:?} cells, which do not divide {:?}",
                    self.sides(input)
                );
                self.with_sides(input, |axis, side| side / from[axis] * to[axis])
            }
            (Op::Concat, _) if (1..=MAX_CONCAT_INPUTS).contains(&operands.len()) => {
                with_channels(self.joint(operands)?, operands.iter().map(|shape| shape.channels).sum())
            }
            (Op::Select(listed), [input]) => {
                let exist = !listed.is_empty() && listed.iter().flatten().all(|&channel| channel < input.channels);
                ensure!(exist, Model, "it must list channels of its input, which has {}", input.channels);
                with_channels(input, listed.len())
            }
            (&Op::Reshape(channels), [input]) => {
                let values = input.extent[2] * input.channels;
                ensure!(values.is_multiple_of(channels), Model, "a line's {values} values are no cells of {channels}");
                Shape { channels, extent: [input.extent[0], input.extent[1], values / channels] }
            }
            (Op::Binary(_), [left, right]) => {
                let one = left.channels;
                let other = right.channels;
                ensure!(one == other, Model, "its operands have {one} and {other} channels");
                *self.joint(operands)?
            }
            (_, &[input]) => self.keeping_shape(op, input).map(|()| *input)?,
            _ => fail!(Model, "this op does not take {} inputs", operands.len()),
        })
    }

    fn keeping_shape(&self, op: &Op, input: &Shape) -> Result<()> {
        let channels = input.channels;
        let sides = self.sides(input);
        let has = |name: &str, expected: &[Option<usize>]| self.tensor(name, expected).map(drop);
        match op {
            Op::GroupNorm { groups, epsilon, weight, bias, unbiased } => {
                ensure!(channels.is_multiple_of(*groups), Model, "{groups} groups do not divide {channels} channels");
                ensure!(*epsilon > 0.0, Model, "epsilon is {epsilon}; it must be positive");
                ensure!(!unbiased || input.elements() > *groups, Model, "one value has no unbiased variance");
                has(weight, &[Some(channels)])?;
                has(bias, &[Some(channels)])?;
            }
            &Op::LayerNorm { epsilon, groups } => {
                check_cell_groups(groups, channels)?;
                ensure!(epsilon > 0.0, Model, "epsilon is {epsilon}; it must be positive");
            }
            &Op::Softmax { groups } => check_cell_groups(groups, channels)?,
            &Op::RmsNorm { epsilon, floor, groups } => {
                check_cell_groups(groups, channels)?;
                let valid = epsilon.min(floor) >= 0.0 && epsilon.max(floor) > 0.0;
                ensure!(valid, Model, "`epsilon` or `floor` must be positive, and neither negative");
            }
            Op::Scale(name) | Op::Shift(name) | Op::AtLeast(name) | Op::AtMost(name) => has(name, &[Some(channels)])?,
            Op::StepBias(name) => has(name, &[None, Some(channels)])?,
            Op::CellShift(name) => has(name, &Vec::from_iter([&channels].into_iter().chain(sides).copied().map(Some)))?,
            Op::Ramp { weight, .. } => {
                ensure!(sides == self.grid, Model, "a ramp needs the whole grid, not {sides:?} cells");
                has(weight, &[Some(channels), Some(sides.len())])?;
            }
            Op::CheckGrid(lengths) => check_grid(lengths, sides)?,
            Op::Unary(Unary::LeakyRelu(factor) | Unary::Elu(factor)) => {
                ensure!(factor.is_finite(), Model, "its factor is out of range");
            }
            Op::Unary(_) | Op::Mask | Op::Zeros => {}
            Op::Input(_) | Op::Constant(_) | Op::Binary(_) | Op::ToTokens { .. } | Op::FromTokens { .. } => {
                fail!(Model, "this op does not take 1 input")
            }
            Op::Conv(_) | Op::PerDepthDecoder { .. } | Op::Spectral(_) | Op::Attention(_) | Op::Concat => {
                unreachable!("these change the shape")
            }
            Op::Pool { .. } | Op::Pad { .. } | Op::Resize { .. } | Op::AxisMatrix { .. } | Op::Select(_) => {
                unreachable!("so do these")
            }
            Op::Noise { .. } | Op::Reshape(_) => unreachable!("these have their own channels"),
        }
        Ok(())
    }

    fn check_windows(&self, attention: &Attention, input: &Shape) -> Result<()> {
        let sides = self.sides(input);
        let has_each_axis = attention.window.as_ref().is_none_or(|window| window.len() == sides.len());
        ensure!(has_each_axis, Model, "`window` needs one entry for each axis");
        let window = attention.window_on(sides);
        let tiles = sides.iter().zip(&window).all(|(side, &length)| side.is_multiple_of(length));
        ensure!(tiles, Model, "its windows of {window:?} cells do not divide {sides:?}");
        let Some(bias) = &attention.bias else { return Ok(()) };
        let tokens = Some(window.iter().product());
        let kinds = self.tensor(bias, &[None, Some(attention.heads), tokens, tokens])?[0];
        let all_kinds = 1 << sides.len();
        ensure!(kinds == 1 || kinds == all_kinds, Model, "its bias has {kinds} kinds of window, not 1 or {all_kinds}");
        Ok(())
    }

    fn conv(&self, conv: &Conv, input: &Shape) -> Result<Shape> {
        let axes = self.grid.len();
        let groups = conv.groups.unwrap_or(1);
        ensure!(
            input.channels.is_multiple_of(groups),
            Model,
            "{groups} groups do not divide {} channels",
            input.channels
        );
        let mut expected = vec![None; 2 + axes];
        expected[usize::from(!conv.transposed)] = Some(input.channels / if conv.transposed { 1 } else { groups });
        let shape = self.tensor(&conv.weight, &expected)?;
        ensure!(shape[0].is_multiple_of(groups), Model, "{groups} groups do not divide {} channels", shape[0]);
        self.per_axis("stride", &conv.stride, 1, MAX_SPACING)?;
        self.per_axis("padding", &conv.padding, 0, MAX_SPACING)?;
        conv.dilation.iter().try_for_each(|dilation| self.per_axis("dilation", dilation, 1, MAX_SPACING))?;
        ensure!(conv.periodic.len() == axes, Model, "`periodic` needs one entry for each axis");
        let geometry = ConvGeometry::of(conv, self.weights);
        ensure!(cells(geometry.kernel) <= MAX_TAPS, Model, "its kernel has more than {MAX_TAPS} taps");
        ensure!(!conv.transposed || geometry.dilation == ONE_CELL, Model, "a transposed convolution cannot be dilated");
        if let Some(bias) = &conv.bias {
            self.tensor(bias, &[Some(geometry.outputs)])?;
        }
        Ok(Shape { channels: geometry.outputs, extent: geometry.output_extent(input.extent).unwrap_or([0; 3]) })
    }

    fn spectral(&self, spectral: &Spectral, input: &Shape) -> Result<Shape> {
        let Spectral { weight, bypass, axis, bins } = spectral;
        axis.map_or(Ok(()), |axis| self.has_axis(axis))?;
        let transformed = spectral.transformed(self.grid.len());
        let sides = &self.sides(input)[transformed.clone()];
        let expected = [&[Some(input.channels), None], &vec![None; sides.len()][..], &[Some(2)]].concat();
        let shape = self.tensor(weight, &expected)?;
        if let Some(bypass) = bypass {
            ensure!(axis.is_none() && bins.is_none(), Model, "a `bypass` excludes `axis` and `bins`");
            self.tensor(bypass, &[Some(shape[1]), Some(input.channels)])?;
        }
        let modes = &shape[2..shape.len() - 1];
        let output = with_channels(input, shape[1]);
        let Some(bins) = bins else {
            for (kept, &side) in frequencies(modes, sides).iter().map(Range::len).zip(sides) {
                check_factors(kept, side)?;
            }
            return Ok(output);
        };
        ensure!(bins.len() == sides.len(), Model, "`bins` needs one entry for each transformed axis");
        for ((bins, &modes), &side) in bins.iter().zip(modes).zip(sides) {
            check_bins(bins, modes, side)?;
        }
        Ok(self.with_sides(
            &output,
            |axis, side| {
                if transformed.contains(&axis) { bins[axis - transformed.start].to } else { side }
            },
        ))
    }

    fn has_axis(&self, axis: usize) -> Result<()> {
        ensure!(axis < self.grid.len(), Model, "`axis` is {axis}; it must be less than {}", self.grid.len());
        Ok(())
    }

    fn sides<'a>(&self, shape: &'a Shape) -> &'a [usize] {
        shape.sides(self.grid.len())
    }

    /// `side` is given each of the model's axes, and its length so far.
    fn with_sides(&self, shape: &Shape, side: impl Fn(usize, usize) -> usize) -> Shape {
        let sides = Vec::from_iter(self.sides(shape).iter().enumerate().map(|(axis, &old)| side(axis, old)));
        Shape { extent: extent_of(&sides), ..*shape }
    }

    /// An operand with the grid that they all share, apart from those of one cell.
    fn joint<'a>(&self, operands: &[&'a Shape]) -> Result<&'a Shape> {
        let mut fields = operands.iter().filter(|shape| shape.extent != ONE_CELL);
        let first = fields.next().unwrap_or(&operands[0]);
        match fields.find(|shape| shape.extent != first.extent) {
            Some(other) => fail!(Model, "it joins grids of {:?} and {:?} cells", self.sides(first), self.sides(other)),
            None => Ok(first),
        }
    }

    /// The shape of a tensor, which must match `expected` wherever that names a length.
    fn tensor(&self, name: &str, expected: &[Option<usize>]) -> Result<&[usize]> {
        let Some(tensor) = self.weights.get(name) else { fail!(Model, "the file has no tensor `{name}`") };
        let shape = tensor.shape();
        let fits = |(&length, wanted): (&usize, &Option<usize>)| length > 0 && wanted.is_none_or(|w| w == length);
        if shape.len() != expected.len() || !shape.iter().zip(expected).all(fits) {
            let wanted: Vec<_> = expected.iter().map(|length| length.map_or("any".into(), |l| l.to_string())).collect();
            fail!(Model, "the tensor `{name}` has the shape {shape:?}, not [{}]", wanted.join(", "));
        }
        Ok(shape)
    }

    fn per_axis<T: Ord + std::fmt::Debug>(&self, what: &str, values: &[T], least: T, most: T) -> Result<()> {
        let valid = values.len() == self.grid.len() && values.iter().all(|value| (&least..=&most).contains(&value));
        ensure!(valid, Model, "`{what}` is {values:?}; it needs one value from {least:?} to {most:?} for each axis");
        Ok(())
    }
}

/// The `channels` must hold this many `parts` of every head.
fn check_heads(heads: usize, channels: usize, parts: usize, what: &str) -> Result<()> {
    let fits = |width: usize| heads.checked_mul(parts * width) == Some(channels);
    ensure!(
        (8..=MAX_HEAD_CHANNELS).step_by(8).any(fits),
        Model,
        "{channels} channels are not the {what} of {heads} heads; \
         a head's width must be a multiple of 8, up to {MAX_HEAD_CHANNELS}"
    );
    Ok(())
}

/// The number of tokens that each head has weights for.
fn tokens_of(heads: usize, weights: &Shape, values: &Shape) -> Result<usize> {
    check_heads(heads, weights.channels, 1, "weights")?;
    check_heads(heads, values.channels, 1, "values")?;
    Ok(weights.channels / heads)
}

fn check_cell_groups(groups: Option<usize>, channels: usize) -> Result<()> {
    let groups = groups.unwrap_or(1);
    let fits = groups == 1 || channels.is_multiple_of(groups.saturating_mul(8));
    ensure!(fits, Model, "{channels} channels are not {groups} groups whose width is a multiple of 8");
    Ok(())
}

fn check_factors(modes: usize, side: usize) -> Result<()> {
    ensure!(modes.saturating_mul(side) <= MAX_FACTORS, Model, "{modes} modes times {side} cells is over {MAX_FACTORS}");
    Ok(())
}

fn check_bins(Bins { from, to, read, write }: &Bins, modes: usize, side: usize) -> Result<()> {
    ensure!(*from == side, Model, "its `bins` are those of {from} cells, not of {side}");
    for (listed, &cells) in [(read, from), (write, to)] {
        let fits = listed.len() == modes && modes <= cells && listed.iter().all(|&bin| bin < cells);
        ensure!(fits, Model, "its `bins` must list {modes} of the frequencies of {cells} cells");
        check_factors(modes, cells)?;
    }
    Ok(())
}

fn check_grid(lengths: &[Length], sides: &[usize]) -> Result<()> {
    ensure!(lengths.len() == sides.len(), Model, "`check_grid` needs one entry for each axis");
    for (axis, (&length, &side)) in lengths.iter().zip(sides).enumerate() {
        let (least, step, most) = match length {
            Length::Any => (1, 1, None),
            Length::Even => (2, 2, None),
            Length::Exactly(cells) => (cells, 1, Some(cells)),
            Length::Range { least, step, most } => (least, step, most),
        };
        ensure!(step > 0, Model, "the `step` of a range of lengths must be positive");
        if side >= least && (side - least).is_multiple_of(step) && most.is_none_or(|most| side <= most) {
            continue;
        }
        let wanted = match (step, most) {
            (1, Some(most)) if most == least => least.to_string(),
            (1, Some(most)) => format!("{least} to {most}"),
            (1, None) => format!("at least {least}"),
            (2, None) if least == 2 => "an even number of".to_owned(),
            (_, Some(most)) => format!("{least}, {}, … {most}", least.saturating_add(step)),
            (_, None) => format!("{least}, {}, …", least.saturating_add(step)),
        };
        fail!(Model, "it matches the module that it was exported from only with {wanted} cells on axis {axis}")
    }
    Ok(())
}
