//! A convolution's transformed weights.

use rayon::prelude::*;

use super::transform::{self, PRODUCTS};
use crate::backend::cpu::epilogue::BLOCK_CHANNELS;
use crate::backend::cpu::pages::Pages;
use crate::backend::cpu::simd::Isa;
use crate::compile::program::Conv;
use crate::error::Result;
use crate::model::shape::ConvGeometry;

/// `[block of outputs][product][panel][input][output in the panel]`, which is the order in which they are used.
pub struct Weights {
    pub values: Pages,
    /// The planes of the kernel, and the channels of all of them together.
    pub planes: usize,
    pub inputs: usize,
    pub padded_outputs: usize,
    /// These zeros are as long as a padded source cell.
    pub zeros: Vec<f32>,
}

impl Weights {
    pub fn new(conv: &Conv, isa: Isa) -> Result<Self> {
        let ConvGeometry { inputs: channels, outputs, kernel: [planes, ..], .. } = conv.geometry;
        let inputs = planes * channels;
        let padded_outputs = outputs.next_multiple_of(isa.lanes());
        let panel = isa.lanes() * isa.tile_vectors();
        let mut values = Pages::zeros(PRODUCTS * inputs * padded_outputs)?;
        let filters = conv.weight.values().par_chunks(BLOCK_CHANNELS * inputs * 9);
        values.par_chunks_mut(PRODUCTS * inputs * BLOCK_CHANNELS).zip(filters).for_each(|(block, filters)| {
            let width = block.len() / (PRODUCTS * inputs);
            for (input, output, taps) in transform::filters(conv.geometry, filters) {
                let first = output / panel * panel;
                let in_point = first * inputs + input * panel.min(width - first) + output - first;
                for (point, weight) in transform::weights(taps).into_iter().enumerate() {
                    block[point * inputs * width + in_point] = weight;
                }
            }
        });
        Ok(Self { values, planes, inputs, padded_outputs, zeros: vec![0.0; channels.next_multiple_of(isa.lanes())] })
    }

    pub fn flops(&self, squares: usize) -> u64 {
        (2 * squares) as u64 * (PRODUCTS * self.inputs * self.padded_outputs) as u64
    }
}
