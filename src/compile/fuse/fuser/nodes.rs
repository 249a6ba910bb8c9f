//! What each op of a graph becomes: the main op of a new kernel, or a part of the open one's epilogue.

use super::Fuser;
use crate::adapt::windows::Windows;
use crate::compile::fuse::joining::Join;
use crate::compile::program::{
    Attention, Axis, CellNorm, Combine, Conv, Depth, EpilogueOp, FusedKernel, GroupNorm, JoinedInput, Layout, MainOp,
    Matrix, Noise, Norm, PerDepthDecoder, PlanarInput, Resample, Role, Tensor, Tiles, TokenProduct, Work,
};
use crate::domain::{Shape, Sparse, extent_of, lift};
use crate::error::Result;
use crate::model::graph::{self, Binary, Node, Op, PadMode, PoolKind};
use crate::model::shape::ConvGeometry;

impl Fuser<'_, '_> {
    pub(super) fn compute(&mut self, index: usize) -> Result<()> {
        let Node { name, op, inputs } = &self.fusion.graph[index];
        let weights = &self.builder.model.weights;
        match op {
            Op::Input(_) => unreachable!("inputs are bound"),
            Op::Mask => {
                let grid = self.patches_of(index).expect("only a dense step on patches keeps its masks");
                self.extend(index, inputs[0], EpilogueOp::Mask(self.scope.step, grid))?;
            }
            Op::Zeros => {
                self.begin(index, MainOp::Concat(Vec::new()));
                return Ok(());
            }
            Op::Constant(name) => {
                let values = self.builder.constant_field(self.shapes[index], name);
                self.begin(index, MainOp::Concat(Vec::new()));
                self.epilogue().push(values);
            }
            &Op::Noise { stream, .. } => {
                self.close();
                let shape = self.shapes[index];
                let target = self.builder.field(self.scope.capacity, shape, Role::Internal);
                let windows = Windows::whole(shape.extent);
                let place = self.builder.place_of(shape.extent);
                let noise = Noise { tiles: self.scope.tiles, windows, step: stream.into(), sigma: 1.0, place, target };
                self.builder.push(name, Work::Noise(noise));
                self.begin(index, MainOp::Concat(vec![target]));
            }
            Op::Concat | Op::CheckGrid(_) => {
                let sources = inputs.iter().map(|&input| self.place(input)).collect::<Result<_>>()?;
                self.begin(index, MainOp::Concat(sources));
            }
            Op::Select(channels) => {
                let source = self.stored_as(inputs[0], self.storage(index), false)?;
                self.begin(index, MainOp::Select { source, channels: channels.clone() });
            }
            Op::Reshape(_) => {
                let source = self.stored_as(inputs[0], None, false)?;
                self.begin(index, MainOp::Reshape(source));
            }
            Op::Pad { before, mode, .. } => {
                // A window is no torus, for a pad as for a convolution.
                let walled = *mode == PadMode::Circular && matches!(self.scope.tiles, Tiles::Windows { .. });
                let mode = if walled { PadMode::Zeros } else { *mode };
                let source = self.at_own_level(index)?;
                self.resample(index, Resample::padding(source, self.sides(index), before, mode));
            }
            Op::Resize { mode, .. } => {
                let source = self.at_own_level(index)?;
                self.resample(index, Resample::resizing(source, self.sides(index), *mode));
            }
            Op::Conv(conv) if self.narrow[inputs[0]] => {
                let source = self.place(inputs[0])?;
                let planar = (source.layout == Layout::Planar).then(|| PlanarInput::of_field(source));
                self.convolve(index, conv, Conv { planar, ..self.convolution(index, conv, source) });
            }
            Op::Conv(conv) => {
                let sparse = self.source_storage(index);
                let source = match self.ranges.factors[index].inputs.clone() {
                    Some(factors) => self.scaled_copy(inputs[0], sparse, factors)?,
                    None if ConvGeometry::of(conv, weights).is_depthwise() => self.most_precise(inputs[0], sparse)?,
                    None => self.stored_as(inputs[0], sparse, true)?,
                };
                self.convolve(index, conv, self.convolution(index, conv, source));
            }
            Op::PerDepthDecoder { weight, bias } => self.decode(index, weight, bias)?,
            Op::Pool { kind, size, .. } => {
                let source = self.at_own_level(index)?;
                self.begin(index, MainOp::Pool { source, kind: *kind, size: lift(size, 1) });
            }
            Op::GroupNorm { .. } => {
                let layer = GroupNorm::of(op, weights, self.shapes[index]).expect("the op is a GroupNorm");
                let source = self.most_precise(inputs[0], self.storage(index))?;
                self.begin(index, MainOp::Norm(Norm { source, layer }));
            }
            Op::LayerNorm { .. } | Op::RmsNorm { .. } | Op::Softmax { .. } => {
                let source = self.most_precise(inputs[0], self.storage(index))?;
                self.begin(index, MainOp::CellNorm(CellNorm::of(op, source).expect("the op is such a norm")));
            }
            &Op::ToTokens { heads } => self.sum_into_tokens(index, heads)?,
            &Op::FromTokens { heads } => {
                let product = self.token_product(index, heads)?;
                self.begin(index, MainOp::FromTokens(product));
            }
            Op::Attention(layer) => {
                let sources = inputs.iter().map(|&input| self.stored_as(input, None, true)).collect::<Result<_>>()?;
                let context = self.shapes[inputs[inputs.len() - 1]];
                let window = extent_of(&layer.window_on(context.sides(self.builder.grid.len())));
                let bias = layer.bias.as_ref().map(|name| weights[name].clone());
                self.begin(index, MainOp::Attention(Attention { sources, heads: layer.heads, window, bias }));
            }
            Op::Spectral(spectral) => {
                let source = self.channels_last(index)?;
                self.close();
                let main_op = self.builder.spectral(name, spectral, source, self.scope);
                self.begin(index, main_op);
            }
            Op::AxisMatrix { axis, weight } => {
                let matrix = Matrix::Stored(weight.clone(), weights[weight].clone());
                let source = self.channels_last(index)?;
                let inner = self.sides(index)[0][axis + 1..].iter().product();
                self.begin(index, MainOp::Axis(Axis::in_place(source, matrix, inner)));
            }
            Op::CellShift(name) => self.add_cells(index, self.builder.constant_field(self.shapes[index], name))?,
            Op::Ramp { weight, closed } => {
                self.add_cells(index, self.builder.ramp(self.shapes[index], weight, *closed))?;
            }
            Op::Unary(function) => self.extend(index, inputs[0], EpilogueOp::Unary(*function))?,
            Op::Scale(name) => self.extend(index, inputs[0], self.constants(index, Combine::Multiply, name, 0))?,
            Op::Shift(name) => self.extend(index, inputs[0], self.constants(index, Combine::Add, name, 0))?,
            Op::AtLeast(name) => self.extend(index, inputs[0], self.constants(index, Combine::Max, name, 0))?,
            Op::AtMost(name) => self.extend(index, inputs[0], self.constants(index, Combine::Min, name, 0))?,
            Op::StepBias(name) => {
                self.extend(index, inputs[0], self.constants(index, Combine::Add, name, self.scope.step))?;
            }
            Op::Binary(binary) => {
                let fits = |input: usize| self.shapes[input] == self.shapes[index];
                let swapped = fits(inputs[1]) && (!fits(inputs[0]) || self.is_open(inputs[1]));
                let (running, other) = if swapped { (inputs[1], inputs[0]) } else { (inputs[0], inputs[1]) };
                let combine = if swapped && *binary == Binary::Sub { Combine::SubtractFrom } else { (*binary).into() };
                let other = self.stored_as(other, self.storage(index), false)?;
                self.extend(index, running, EpilogueOp::Tensor(combine, other))?;
            }
        }
        inputs.iter().for_each(|&input| self.uses[input] -= 1);
        Ok(())
    }

    pub(super) fn convolution(&self, index: usize, conv: &graph::Conv, source: Tensor) -> Conv {
        let weights = &self.builder.model.weights;
        let mut geometry = ConvGeometry::of(conv, weights);
        if matches!(self.scope.tiles, Tiles::Windows { .. }) {
            geometry.edges = geometry.edges.map(|edge| if edge == PadMode::Circular { PadMode::Zeros } else { edge });
        }
        let is_masked = source.sparse.is_some() && self.fusion.zero_at_rest.contains(&index);
        let has_rings = source.sparse.is_some() && self.scope.rings.is_some();
        let source_step = match (is_masked || self.scope.ring, has_rings) {
            (true, _) => self.scope.step,
            (false, true) => self.source_step(index, source),
            // A state is kept up to date on every slot.
            (false, false) => 0,
        };
        Conv {
            weight_name: conv.weight.clone(),
            weight: weights[&conv.weight].clone(),
            geometry,
            source_step,
            zero_at_rest: is_masked || has_rings,
            only_depth: None,
            source,
            planar: None,
            joined: None,
        }
    }

    /// The list that holds the input of node `index`, which is in `source`.
    fn source_step(&self, index: usize, source: Tensor) -> usize {
        let reach = self.fusion.reach(self.fusion.graph[index].inputs[0]);
        source.sparse.map_or(0, |storage| self.scope.list_for(storage, reach))
    }

    /// The storage in which a node that may change the level reads its input.
    fn source_storage(&self, index: usize) -> Option<Sparse> {
        self.storage(index).and_then(|_| self.fusion.placements[self.fusion.graph[index].inputs[0]].storage)
    }

    /// The input of such a node, in any layout.
    fn at_own_level(&mut self, index: usize) -> Result<Tensor> {
        let input = self.fusion.graph[index].inputs[0];
        match self.source_storage(index) {
            None => self.place(input),
            sparse => self.stored_as(input, sparse, false),
        }
    }

    fn resample(&mut self, index: usize, resample: Resample) {
        let source_step = self.source_step(index, resample.source);
        self.begin(index, MainOp::Resample(Resample { source_step, ..resample }));
    }

    pub(super) fn convolve_joined(&mut self, index: usize, conv: &graph::Conv, join: Join) -> Result<()> {
        let parts: Vec<_> = join.parts.iter().map(|&part| self.stored_as(part, None, true)).collect::<Result<_>>()?;
        let layer = self.convolution(index, conv, parts[0]);
        let joined = Some(Box::new(JoinedInput { parts, norm: join.norm, activation: join.activation }));
        self.convolve(index, conv, Conv { joined, ..layer });
        join.parts.iter().for_each(|&part| self.uses[part] -= 1);
        Ok(())
    }

    pub(super) fn convolve(&mut self, index: usize, conv: &graph::Conv, mut layer: Conv) {
        self.ranges.factors[index].take_from(&mut layer);
        self.begin(index, MainOp::Conv(layer));
        if let Some(factors) = self.ranges.factors[index].outputs.clone() {
            self.multiply_channels(factors);
        }
        let bias = conv.bias.as_ref().map(|bias| self.constants(index, Combine::Add, bias, 0));
        self.epilogue().extend(bias);
    }

    fn multiply_channels(&mut self, mut factors: Vec<f32>) {
        factors.resize(self.builder.pitch(factors.len()), 0.0);
        self.epilogue().push(EpilogueOp::Channels(Combine::Multiply, factors));
    }

    /// A tensor for one convolution to read: the value of `node` times a factor for each channel.
    fn scaled_copy(&mut self, node: usize, sparse: Option<Sparse>, factors: Vec<f32>) -> Result<Tensor> {
        self.reload(node, sparse)?;
        self.multiply_channels(factors);
        let tensor = self.builder.activation(self.scope, self.shapes[node], sparse);
        self.epilogue().push(EpilogueOp::Store(tensor));
        self.close();
        Ok(tensor)
    }

    fn token_product(&mut self, index: usize, heads: usize) -> Result<TokenProduct> {
        let inputs = &self.fusion.graph[index].inputs;
        Ok(TokenProduct { sources: [self.most_precise(inputs[0], None)?, self.most_precise(inputs[1], None)?], heads })
    }

    /// One kernel sums each chunk of the cells, and a pool then adds the chunks.
    fn sum_into_tokens(&mut self, index: usize, heads: usize) -> Result<()> {
        let product = self.token_product(index, heads)?;
        self.close();
        let chunks = product.chunks();
        let shape = Shape { extent: [1, chunks, product.tokens()], ..self.shapes[index] };
        let sums = match self.builder.target.activation_bytes < size_of::<f32>() {
            true => self.builder.unrounded(self.scope, shape, None),
            false => self.builder.channels_last(self.scope.capacity, shape),
        };
        let epilogue = vec![EpilogueOp::Store(sums)];
        let fused = FusedKernel { tiles: self.scope.tiles, shape, main_op: MainOp::ToTokens(product), epilogue };
        self.builder.push(&self.fusion.graph[index].name, Work::Fused(fused));
        self.begin(index, MainOp::Pool { source: sums, kind: PoolKind::Mean, size: [1, chunks, 1] });
        self.multiply_channels(vec![chunks as f32; shape.channels]);
        Ok(())
    }

    /// A hidden decoder whose cells all use one depth's weights is a plain convolution. A last one keeps f32 weights,
    /// since the size of the correction is folded into them.
    fn decode(&mut self, index: usize, weight_name: &str, bias_name: &str) -> Result<()> {
        let [weight, bias] = [weight_name, bias_name].map(|name| self.builder.model.weights[name].clone());
        let source = self.channels_last(index)?;
        let depth = self.patches_of(index).map_or(self.scope.depth, Depth::OfPatch);
        let decoder = PerDepthDecoder { source, weight, bias, depth };
        let is_hidden = self.fusion.graph.iter().any(|node| matches!(node.op, Op::Conv(_)) && node.inputs[0] == index);
        let Some(level) = decoder.only_level().filter(|_| is_hidden) else {
            self.begin(index, MainOp::PerDepthDecoder(decoder));
            return Ok(());
        };
        self.begin(index, MainOp::Conv(decoder.convolution(weight_name, level)));
        let bias = self.constants(index, Combine::Add, bias_name, level);
        self.epilogue().push(bias);
        Ok(())
    }

    fn constants(&self, index: usize, combine: Combine, name: &str, row: usize) -> EpilogueOp {
        self.builder.constants(self.shapes[index], combine, name, row)
    }

    /// Adds a constant for each cell of the field. Slots read it from a dense tensor.
    fn add_cells(&mut self, index: usize, constants: EpilogueOp) -> Result<()> {
        let input = self.fusion.graph[index].inputs[0];
        let Some(storage) = self.storage(index) else { return self.extend(index, input, constants) };
        self.close();
        let name = &self.fusion.graph[index].name;
        let dense = self.builder.activation(self.scope, self.shapes[index], None);
        let sparse = self.builder.activation(self.scope, self.shapes[index], Some(storage));
        let fill = vec![constants, EpilogueOp::Store(dense)];
        for (target, sources, epilogue) in
            [(dense, vec![], fill), (sparse, vec![dense], vec![EpilogueOp::Store(sparse)])]
        {
            let tiles = self.scope.tiles_for(target.sparse, self.fusion.reach(index));
            self.builder.push(
                name,
                Work::Fused(FusedKernel { tiles, shape: target.shape, main_op: MainOp::Concat(sources), epilogue }),
            );
        }
        self.extend(index, input, EpilogueOp::Tensor(Combine::Add, sparse))
    }
}
