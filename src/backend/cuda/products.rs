//! The launches of spectral layers, of attention, and of products with tokens.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};

use super::args::{
    ATTENTION_SIDE, AttentionArgs, Factor, PRODUCT_BLOCK, ProductArgs, TOKEN_ROWS, Term, TokenArgs, VECTOR,
    WindowedArgs, triple,
};
use super::blocks::THREADS;
use super::choice::MAX_BLOCKS_A_MULTIPROCESSOR;
use super::encoder::Encoder;
use super::gpu::{Allocation, LaunchShape};
use super::weights;
use crate::compile::program::{Attention, Axis, FusedKernel, MatrixKey, Mix, Tensor, TokenProduct};
use crate::domain::cells;
use crate::error::Result;

/// The strides are those of a sample, a batch and a row.
fn factor(data: u64, strides: [usize; 3]) -> Factor {
    let [sample_stride, batch_stride, row_stride] = strides.map(|stride| stride as i32);
    Factor { data, sample_stride, batch_stride, row_stride, unused: 0 }
}

fn term(left: Factor, right: Factor, depth: usize) -> Term {
    Term { left, right, depth: depth as i32, unused: 0 }
}

impl Encoder<'_> {
    pub(super) fn axis(&mut self, fused: &FusedKernel, axis: &Axis) -> Result<()> {
        let [rows, depth] = axis.matrix.shape();
        let pitch = fused.shape.channels.next_multiple_of(VECTOR);
        let padded = depth.next_multiple_of(VECTOR);
        let entry = |row, column| if column < depth { axis.matrix.entry(row, column) as f32 } else { 0.0 };
        let matrix = factor(self.matrix(axis.matrix.key(), [rows, padded], entry)?, [0, 0, padded]);
        let mut terms = [term(matrix, self.cells(&axis.sources[0], 0, axis.source_strides()), depth), Term::zeroed()];
        if let Some((name, weight)) = &axis.bypass {
            let inputs = weight.shape()[1];
            let entry = |input, output| weight.values().get(output * inputs + input).copied().unwrap_or(0.0);
            let weights =
                factor(self.matrix(MatrixKey::Pointwise(name.clone()), [inputs, pitch], entry)?, [0, 0, pitch]);
            terms[1] = term(self.cells(&axis.sources[1], 0, [rows, 1]), weights, inputs);
        }
        let [batch_cells, row_cells] = axis.target_strides();
        self.product(fused, terms, [axis.outer(), rows, axis.inner], [batch_cells, row_cells, 1])
    }

    /// A mode's weights are a real matrix, from the parts and channels of the source to those of the result.
    pub(super) fn mix(&mut self, fused: &FusedKernel, mix: &Mix) -> Result<()> {
        let modes = mix.modes();
        let inputs = mix.source.shape.channels;
        let pitch = fused.shape.channels.next_multiple_of(VECTOR);
        let entry = |row: usize, column: usize| {
            let [real, imaginary] = mix.factor(row / inputs / 2, row % inputs, column % pitch);
            [[real, imaginary], [-imaginary, real]][row / inputs % 2][column / pitch]
        };
        let weights = self.matrix(mix.key(), [modes * 2 * inputs, 2 * pitch], entry)?;
        let half = inputs * 2 * pitch;
        // With one line to a sample, the rows of a product are the samples, which `product` is told by zero rows.
        let (rows, row_cells) = if mix.lines == 1 { (0, 0) } else { (mix.lines, 1) };
        let part_cells = modes * mix.lines;
        let terms = [0, 1].map(|part| {
            let right = factor(weights + (part * half * self.precision.bytes()) as u64, [0, 2 * half, 2 * pitch]);
            term(self.cells(&mix.source, part * part_cells, [mix.lines, row_cells]), right, inputs)
        });
        self.product(fused, terms, [modes, rows, 2], [mix.lines, row_cells, part_cells])
    }

    pub(super) fn attention(&mut self, fused: &FusedKernel, attention: &Attention) -> Result<()> {
        let heads = attention.heads;
        let width = fused.shape.channels / heads;
        let samples = self.extent_of(fused.tiles, fused.shape.extent).0;
        let windows = cells(attention.windows());
        let queries = attention.queries_in_window();
        let items = [windows, heads * width.div_ceil(ATTENTION_SIDE), queries.div_ceil(ATTENTION_SIDE)];
        let key_channel = attention.first_key_channel(fused.shape.channels);
        let args = AttentionArgs {
            tiles: self.tiles(fused.tiles, fused.shape.extent),
            epilogue: self.epilogue(fused)?,
            queries: self.view(attention.queries()),
            context: self.view(attention.context()),
            keys: attention.keys() as i32,
            items: items.into(),
            key_channel: key_channel as i32,
            value_channel: (key_channel + fused.shape.channels) as i32,
            scale: LOG2_E / (width as f32).sqrt(),
            unused: 0,
        };
        if windows == 1 && attention.bias.is_none() && width <= ATTENTION_SIDE {
            return self.launch_panels("attention", samples * cells(items), 5 * ATTENTION_SIDE.pow(2), &args);
        }
        let mut table = |length: usize, entry: fn(&Attention, usize) -> usize| {
            self.table(&Vec::from_iter((0..length).map(|index| entry(attention, index) as i32)))
        };
        let corners = table(windows, Attention::corner)?;
        let kinds = table(windows, Attention::kind)?;
        let offsets = table(queries.max(attention.keys()), Attention::offset)?;
        let bias = match &attention.bias {
            Some(bias) => self.table(bias.map(|value| value * (width as f32).sqrt()).values())?,
            None => 0,
        };
        let heads = heads as i32;
        let queries = queries as i32;
        let args = WindowedArgs { attention: args, corners, kinds, offsets, bias, heads, queries };
        self.launch_panels("windowed_attention", samples * cells(items), 3 * ATTENTION_SIDE.pow(2), &args)
    }

    /// The result has this many `vectors` of channels in all.
    pub(super) fn token_product(
        &mut self,
        kernel: &str,
        fused: &FusedKernel,
        product: &TokenProduct,
        vectors: usize,
    ) -> Result<()> {
        let args = TokenArgs {
            tiles: self.tiles(fused.tiles, fused.shape.extent),
            epilogue: self.epilogue(fused)?,
            weights: self.view(product.weights()),
            values: self.view(product.values()),
            tokens: product.tokens() as i32,
            width: product.width() as i32,
            cells: cells(product.weights().shape.extent) as i32,
            unused: 0,
        };
        self.launch_grid_stride(kernel, vectors.div_ceil(TOKEN_ROWS), &args)
    }

    /// A tensor from its cell `first` on, with the cells that a batch and a row move by.
    fn cells(&self, tensor: &Tensor, first: usize, [batch, row]: [usize; 2]) -> Factor {
        let strides = tensor.strides();
        let data = self.at(tensor.buffer) + (first * strides.cell * self.precision.bytes()) as u64;
        factor(data, [strides.sample, batch * strides.cell, row * strides.cell])
    }

    fn matrix(&mut self, key: MatrixKey, shape: [usize; 2], entry: impl Fn(usize, usize) -> f32 + Sync) -> Result<u64> {
        if !self.constants.matrices.contains_key(&key) {
            let values = Allocation::holding(self.stream, &weights::matrix(shape, self.precision, entry))?;
            self.constants.matrices.insert(key.clone(), values);
        }
        Ok(self.constants.matrices[&key].address)
    }

    /// `counts` are the batches, rows and groups, and `moves` how far each moves the result's cell.
    fn product(&mut self, fused: &FusedKernel, terms: [Term; 2], counts: [usize; 3], moves: [usize; 3]) -> Result<()> {
        let [high, wide, deep, stages] = PRODUCT_BLOCK;
        let [batches, rows, groups] = counts;
        let samples = self.extent_of(fused.tiles, fused.shape.extent).0;
        let (products, most_rows) = if rows == 0 { (1, samples) } else { (samples, rows) };
        let columns = groups * fused.shape.channels.next_multiple_of(VECTOR);
        let items = [batches, most_rows.div_ceil(high), columns.div_ceil(wide)];
        let [batch_cells, row_cells, group_cells] = triple(moves);
        let args = ProductArgs {
            tiles: self.tiles(fused.tiles, fused.shape.extent),
            epilogue: self.epilogue(fused)?,
            terms,
            items: items.into(),
            groups: groups as i32,
            rows: rows as i32,
            batch_cells,
            row_cells,
            group_cells,
        };
        self.launch_panels("product", products * cells(items), stages * (high + wide) * deep, &args)
    }

    fn launch_panels(&mut self, family: &str, items: usize, shared_elements: usize, args: &impl Pod) -> Result<()> {
        let blocks = items.min(MAX_BLOCKS_A_MULTIPROCESSOR * self.gpu.multiprocessors);
        let shape = LaunchShape { blocks, threads: THREADS, shared_bytes: shared_elements * self.precision.bytes() };
        self.launches.push(self.gpu.launch(&format!("{family}_{}", self.precision), shape, args)?);
        Ok(())
    }
}
