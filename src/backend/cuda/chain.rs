//! The launches of chains, and the order of their weights. `kernels/chain.cu` explains the layouts.

use std::f32::consts::LOG2_E;

use bytemuck::Zeroable;
use half::f16;

use super::args::{Activation, ChainArgs, ChainLayer, PooledHeadArgs, VECTOR};
use super::encoder::Encoder;
use super::gpu::LaunchShape;
use crate::backend::Execution;
use crate::compile::program::{AffineLayer, Chain, ChainForm, Network, PooledHead, Residual, TanhForm, Tensor};
use crate::domain::{PatchGrid, cells};
use crate::error::Result;
use crate::model::graph::PadMode;

/// The most shared memory that a chain's block takes.
pub const MAX_CHAIN_BYTES: usize = 160 << 10;
const WARP: usize = 32;
const CELL_BYTES: usize = 16;
/// The FLOPs of one product on the tensor cores.
const PRODUCT_FLOPS: usize = 2 * 16 * 8 * 16;
const POOLED_HEAD_THREADS: usize = 64;

/// Eight bytes for each lane of a warp.
pub type Fragment = [[u32; 2]; WARP];

fn halves(low: f32, high: f32) -> u32 {
    u32::from(f16::from_f32(low).to_bits()) | u32::from(f16::from_f32(high).to_bits()) << 16
}

/// The second operand of a product, from the weight of each of 16 elements of K for each of eight outputs.
pub fn weight_fragment(weight: impl Fn(usize, usize) -> f32) -> Fragment {
    std::array::from_fn(|lane| {
        let pair = |first: usize| halves(weight(first, lane / 4), weight(first + 1, lane / 4));
        [pair(lane % 4 * 2), pair(lane % 4 * 2 + 8)]
    })
}

fn bias_fragment(bias: impl Fn(usize) -> f32) -> Fragment {
    std::array::from_fn(|lane| [0, 1].map(|output| bias(lane % 4 * 2 + output).to_bits()))
}

/// The kernels apply it to half of a value.
pub fn activation(TanhForm { linear, cubic }: TanhForm) -> Activation {
    Activation { linear: halves(2.0 * linear, 2.0 * linear), cubic: halves(8.0 * cubic, 8.0 * cubic) }
}

impl AffineLayer {
    /// The weight between an input and an output whose cells are `distance` apart along the rows and the columns, in
    /// the finer of the two grids. It is zero wherever the layer has none.
    fn weight(&self, distance: [isize; 2], input: usize, output: usize) -> f32 {
        let geometry = self.conv.geometry;
        let tap = |axis: usize| {
            geometry.padding[axis].checked_add_signed(distance[axis - 1]).filter(|&tap| tap < geometry.kernel[axis])
        };
        let (Some(row), Some(column), true) = (tap(1), tap(2), input < geometry.inputs && output < geometry.outputs)
        else {
            return 0.0;
        };
        let filter =
            if geometry.transposed { input * geometry.outputs + output } else { output * geometry.inputs + input };
        self.conv.weight.values()[(filter * geometry.kernel[1] + row) * geometry.kernel[2] + column]
    }

    fn scaled_weight(&self, distance: [isize; 2], input: usize, output: usize) -> f32 {
        self.weight(distance, input, output) * self.scales.get(output).unwrap_or(&0.0)
    }

    fn shift(&self, output: usize) -> f32 {
        self.shifts.get(output).copied().unwrap_or(0.0)
    }
}

/// The sizes of a `RollingLayer`, and the number of groups of its tiles, each of which is a warp's.
struct Rolling {
    row_taps: usize,
    column_taps: usize,
    planes: usize,
    tiles: usize,
    groups: usize,
}

impl Rolling {
    fn steps(&self) -> usize {
        (self.column_taps * self.planes).div_ceil(2)
    }

    /// The matrix products that one row of 16 cells takes.
    fn products(&self) -> usize {
        self.groups * self.row_taps * self.steps() * self.tiles
    }

    /// `weight` takes the row tap and the column tap, the input, and the output.
    fn table(&self, weight: impl Fn([usize; 2], usize, usize) -> f32, bias: impl Fn(usize) -> f32) -> Vec<Fragment> {
        let inputs = self.planes * VECTOR;
        let mut table = Vec::new();
        for group in 0..self.groups {
            let first_outputs = (group * self.tiles..(group + 1) * self.tiles).map(|tile| tile * VECTOR);
            for (row_tap, step) in (0..self.row_taps).flat_map(|tap| (0..self.steps()).map(move |step| (tap, step))) {
                table.extend(first_outputs.clone().map(|first| {
                    weight_fragment(|element, output| match 2 * VECTOR * step + element {
                        k if k < self.column_taps * inputs => weight([row_tap, k / inputs], k % inputs, first + output),
                        _ => 0.0,
                    })
                }));
            }
            table.extend(first_outputs.flat_map(|first| [bias_fragment(|output| bias(first + output)); 2]));
        }
        table
    }
}

impl Network {
    /// The number of layers between the stem and the head.
    fn layers(&self) -> usize {
        self.hidden.len() - 1
    }

    fn rolling(&self, index: usize) -> Rolling {
        let stride = self.shape.stride;
        let planes = self.shape.width / VECTOR;
        let taps = if stride == 1 { 3 } else { 2 };
        let row_pairs = stride.div_ceil(2);
        if index == 0 {
            Rolling { row_taps: taps, column_taps: taps, planes: row_pairs * stride, tiles: planes, groups: 1 }
        } else if index <= self.layers() {
            Rolling { row_taps: 3, column_taps: 3, planes, tiles: self.shape.tiles, groups: planes / self.shape.tiles }
        } else {
            Rolling { row_taps: taps, column_taps: 3, planes, tiles: stride, groups: row_pairs }
        }
    }

    fn hidden_table(&self, index: usize) -> Vec<Fragment> {
        let layer = &self.hidden[index].layer;
        let stride = self.shape.stride;
        let weight = |taps: [usize; 2], input: usize, output: usize| {
            if index > 0 || stride == 1 {
                return layer.scaled_weight(taps.map(|tap| tap as isize - 1), input, output);
            }
            let plane = input / VECTOR;
            let in_square = [plane / stride * 2 + input % VECTOR / 4, plane % stride];
            let distance = [0, 1].map(|axis| (stride * taps[axis] + in_square[axis]) as isize - stride as isize / 2);
            layer.scaled_weight(distance, input % 4, output)
        };
        self.rolling(index)
            .table(|taps, input, output| weight(taps, input, output) / 2.0, |output| layer.shift(output) / 2.0)
    }

    /// The head's scales and shifts may hold the field's unit, so the kernel applies them in f32.
    fn head_table(&self) -> Vec<Fragment> {
        let stride = self.shape.stride;
        let weight = |taps: [usize; 2], input: usize, output: usize| {
            if stride == 1 {
                return self.head.weight(taps.map(|tap| tap as isize - 1), input, output);
            }
            let tile = output / VECTOR;
            let from_first_tap = [stride / 2 + tile / stride * 2 + output % VECTOR / 4, stride + tile % stride];
            let distance = [0, 1].map(|axis| from_first_tap[axis] as isize - (stride * taps[axis]) as isize);
            self.head.weight(distance, input, output % 4)
        };
        self.rolling(self.hidden.len()).table(weight, |_| 0.0)
    }
}

/// The number of blocks along the rows with which the busiest multiprocessor finishes first. Each block makes `lead`
/// rows more than its own, and `others` blocks lie beside it.
fn row_blocks(rows: usize, lead: usize, others: usize, multiprocessors: usize) -> usize {
    let time = |&blocks: &usize| (blocks * others).div_ceil(multiprocessors) * (rows.div_ceil(blocks) + lead);
    (1..=rows).min_by_key(time).expect("there are rows")
}

impl Encoder<'_> {
    pub(super) fn chain(&mut self, chain: &Chain) -> Result<Execution> {
        let products = match &chain.form {
            ChainForm::Rows => unreachable!("a GPU asks for chains on chip"),
            ChainForm::Network(network) => self.network(network)?,
            ChainForm::PooledHead(head) => self.pooled_head(head)?,
        };
        let launch = self.launches.last().expect("a chain is one launch");
        Ok(Execution {
            method: launch.kernel.clone(),
            launches: 1,
            flops: Some(products as u64 * PRODUCT_FLOPS as u64),
            working_blocks: Some(launch.shape.blocks),
        })
    }

    /// Returns the number of its products.
    fn network(&mut self, network: &Network) -> Result<usize> {
        let shape = network.shape;
        let layers = network.layers();
        let [_, rows, columns] = network.extent;
        let margin = shape.margin(layers);
        let strips = shape.strips(layers).min((columns + 2 * margin).div_ceil(16));
        let block_columns = 16 * strips - 2 * margin;
        let column_blocks = columns.div_ceil(block_columns);
        // At a stride, the first and the last row of squares each lie half outside the field.
        let head_rows = rows + usize::from(shape.stride > 1);
        let field_lag = layers + 1 + usize::from(shape.stride == 1);
        let head_lag = 2 * field_lag;
        let lead = head_lag + (layers + 2) * shape.rows;
        let block_rows =
            head_rows.div_ceil(row_blocks(head_rows, lead, network.samples * column_blocks, self.gpu.multiprocessors));
        let blocks = [1, head_rows.div_ceil(block_rows), column_blocks];

        let periodic = network.hidden[1].layer.conv.geometry.edges.map(|edge| edge == PadMode::Circular);
        let mut args = ChainArgs {
            blocks: blocks.into(),
            sides: [rows as i32, columns as i32],
            periodic: [periodic[1].into(), periodic[2].into()],
            block_rows: block_rows as i32,
            block_columns: block_columns as i32,
            head_rows: head_rows as i32,
            strips: strips as i32,
            margin: margin as i32,
            hidden_layers: layers as i32,
            field_lag: field_lag as i32,
            head_lag: head_lag as i32,
            head_weights: self.table(&network.head_table())?,
            ..self.fields_of(network)
        };
        let shared_bytes = self.place_hidden_layers(network, &mut args.layers)?;
        let kernel = format!("chain_{}_stride_{}", shape.width, shape.stride);
        let blocks = network.samples * cells(blocks);
        let threads = WARP * strips * shape.warps_a_strip(layers);
        self.launches.push(self.gpu.launch(&kernel, LaunchShape { blocks, threads, shared_bytes }, &args)?);
        let products: usize = (0..layers + 2).map(|index| network.rolling(index).products()).sum();
        Ok(blocks * strips * (block_rows + head_lag).next_multiple_of(shape.rows) * products)
    }

    /// The arguments that say what a network reads and writes. A channel that the field lacks is its first, times zero.
    fn fields_of(&self, network: &Network) -> ChainArgs {
        let channels = &network.hidden[0].layer.conv.planar.as_ref().expect("a stem reads a field").channels;
        let address = |tensor: Option<Tensor>| tensor.map_or(0, |tensor| self.view(&tensor).data);
        let mut args = ChainArgs {
            inputs: [self.planar_channel(&channels[0]).field; _],
            input_stride: channels[0].field.strides().sample as i32,
            added: address(network.added),
            added_stride: network.added.map_or(0, |added| added.strides().sample as i32),
            output: address(Some(network.output)),
            output_stride: network.output.strides().sample as i32,
            outputs: network.output.shape.channels as i32,
            features: address(network.features),
            feature_planes: network.features.map_or(0, |features| features.strides().cell / VECTOR) as i32,
            ..Zeroable::zeroed()
        };
        for (index, channel) in channels.iter().enumerate() {
            args.inputs[index] = self.planar_channel(channel).field;
            args.scales[index] = channel.scale;
            args.shifts[index] = channel.shift * channel.scale;
        }
        args.gains[..network.head.scales.len()].copy_from_slice(&network.head.scales);
        args.offsets[..network.head.shifts.len()].copy_from_slice(&network.head.shifts);
        args
    }

    /// Describes the stem and the later hidden layers, and returns the shared memory that they take after the field's.
    fn place_hidden_layers(&mut self, network: &Network, layers: &mut [ChainLayer]) -> Result<usize> {
        let shape = network.shape;
        let double_buffer = |planes: usize| 2 * shape.rows * planes * (16 * shape.most_strips + 3) * CELL_BYTES;
        let ring_bytes = 4 * shape.rows * shape.width / VECTOR * 16 * shape.most_strips * CELL_BYTES;
        let mut bytes = double_buffer(network.rolling(0).planes);
        for (index, hidden) in network.hidden.iter().enumerate() {
            layers[index] = ChainLayer {
                weights: self.table(&network.hidden_table(index))?,
                activation: activation(hidden.activation),
                shown_at: bytes as i32,
                kept_at: -1,
                added_at: -1,
                ..Zeroable::zeroed()
            };
            bytes += double_buffer(shape.width / VECTOR);
            let Some(residual) = hidden.residual else { continue };
            // A sum is halved already, and an activation is not.
            let factor = if residual == Residual::AfterActivation { 0.5 } else { 1.0 };
            layers[index - 2].keeps_activated = (residual == Residual::AfterActivation).into();
            layers[index - 2].kept_at = bytes as i32;
            layers[index].added_at = bytes as i32;
            layers[index].added_factor = halves(factor, factor);
            bytes += ring_bytes;
        }
        Ok(bytes)
    }

    fn pooled_head(&mut self, PooledHead { hidden, head, pool, patch }: &PooledHead) -> Result<usize> {
        let layer = &hidden.layer;
        let source = layer.conv.source;
        // Of each 16 inputs, a lane holds four that are adjacent.
        let input = |element: usize| element % 8 / 2 * 4 + element / 8 * 2 + element % 2;
        let first_layer = [[0, 0], [0, 8], [16, 0], [16, 8]].map(|[first_input, first_output]| {
            weight_fragment(|k, output| {
                layer.scaled_weight([0, 0], first_input + input(k), first_output + output) / 2.0
            })
        });
        let mut table = first_layer.to_vec();
        table.extend([0, 8].map(|first| bias_fragment(|output| layer.shift(first + output) / 2.0)));
        table.push(weight_fragment(|input, output| head.scaled_weight([0, 0], input, output) * LOG2_E));
        table.push(bias_fragment(|output| head.shift(output) * LOG2_E));

        let (samples, each) = self.extent_of(pool.tiles, pool.shape.extent);
        let pitch = layer.conv.geometry.inputs.next_multiple_of(VECTOR);
        let args = PooledHeadArgs {
            epilogue: self.epilogue(pool)?,
            features: self.view(&source).data,
            weights: self.table(&table)?,
            grid: PatchGrid { extent: source.shape.extent, patch: *patch }.into(),
            activation: activation(hidden.activation),
            patches: (samples * each) as i32,
            pitch: pitch as i32,
            hidden: layer.conv.geometry.outputs as i32,
            cell_share: (cells(*patch) as f32).recip(),
            unused: 0,
        };
        let warps = (samples * each).div_ceil(16);
        let shape = LaunchShape {
            blocks: warps.div_ceil(POOLED_HEAD_THREADS / WARP),
            threads: POOLED_HEAD_THREADS,
            shared_bytes: 0,
        };
        self.launches.push(self.gpu.launch("pool_head", shape, &args)?);
        Ok(warps * cells(*patch) * (pitch.div_ceil(16) * layer.conv.geometry.outputs.div_ceil(VECTOR) + 1))
    }
}
