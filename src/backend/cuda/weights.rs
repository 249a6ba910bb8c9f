//! The layout of weights on the device.

use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};
use rayon::prelude::*;

use super::args::VECTOR;
use super::blocks::{Band, ROW_BYTES};
use crate::backend::bundles::Bundles;
use crate::backend::gemm::Gemm;
use crate::compile::program::Conv;
use crate::domain::{Extent, Precision, cells, position_of};
use crate::model::shape::ConvGeometry;

/// In a staged convolution, the columns of a warp and the elements of K in a tile.
pub const WARP_COLUMNS: usize = 32;
pub const TILE_DEPTH: usize = 32;

/// How many 64-byte tiles K has.
pub fn k_tiles(gemm: &Gemm<'_>, geometry: &ConvGeometry, precision: Precision) -> usize {
    (cells(gemm.taps) * Band::of(geometry).inputs * precision.bytes()).div_ceil(ROW_BYTES)
}

/// `[phase][k tile][padded output][64 bytes]`, so that a block's part of a tile is contiguous.
pub fn pack(gemm: &Gemm<'_>, geometry: &ConvGeometry, precision: Precision) -> Vec<u8> {
    let inputs = Band::of(geometry).inputs;
    let outputs = geometry.outputs.next_multiple_of(VECTOR);
    let tiles = k_tiles(gemm, geometry, precision);
    let kernel_taps = gemm.kernel_taps();
    let phases = kernel_taps.chunks(cells(gemm.taps));
    let filters = Vec::from_iter(phases.flat_map(|taps| (0..outputs).map(move |output| (taps, output))));
    let along_k = |(taps, output): (&[Option<usize>], usize)| {
        let mut values = vec![0.0; tiles * ROW_BYTES / precision.bytes()];
        for (channels, &tap) in values.chunks_mut(inputs).zip(taps) {
            let (first, filter) = gemm.filter(tap, output);
            channels.iter_mut().skip(first % inputs).zip(filter).for_each(|(value, weight)| *value = weight);
        }
        narrowed(&values, precision)
    };
    let filters: Vec<Vec<u8>> = filters.into_par_iter().map(along_k).collect();
    let mut bytes = Vec::with_capacity(filters.len() * tiles * ROW_BYTES);
    for phase in filters.chunks(outputs) {
        for tile in 0..tiles {
            phase.iter().for_each(|filter| bytes.extend_from_slice(&filter[tile * ROW_BYTES..][..ROW_BYTES]));
        }
    }
    bytes
}

/// `[32 columns][k tile][4][lane][8]`, and a spare tile: the fragments of `kernels/staged.cu`, in the order of use.
pub fn fragments(conv: &Conv, bundles: &Bundles, taps: &[Extent], precision: Precision) -> Vec<u8> {
    const TILE: usize = TILE_DEPTH * WARP_COLUMNS;
    let [inputs, outputs] = [conv.geometry.inputs, conv.geometry.outputs].map(|count| count.next_multiple_of(VECTOR));
    let tiles = (taps.len() * inputs).div_ceil(TILE_DEPTH).max(1);
    let columns = cells(bundles.sides) * outputs;
    let mut values = vec![0.0; (columns.div_ceil(WARP_COLUMNS) * tiles + 1) * TILE];
    for column in 0..columns {
        // Each of four lanes gets two columns of each of four products, and those eight are consecutive.
        let product = column % VECTOR / 2;
        let column_of_product = column % WARP_COLUMNS / VECTOR * 2 + column % 2;
        let member = position_of(column / outputs, bundles.sides);
        bundles.for_each_weight(conv, taps, (member, column % outputs), |tap, input, weight| {
            let k = tap * inputs + input;
            let tile = column / WARP_COLUMNS * tiles + k / TILE_DEPTH;
            let load = k % TILE_DEPTH / 16 * 2 + product / 2;
            let lane = column_of_product * 4 + k % 8 / 2;
            let element = product % 2 * 4 + k % 16 / 8 * 2 + k % 2;
            values[tile * TILE + (load * 32 + lane) * 8 + element] = weight;
        });
    }
    narrowed(&values, precision)
}

/// A pointwise convolution's weights in f32, as `[padded input][padded output]`.
pub fn by_input(conv: &Conv) -> Vec<f32> {
    let ConvGeometry { inputs, outputs, .. } = conv.geometry;
    let pitch = outputs.next_multiple_of(VECTOR);
    let mut values = vec![0.0; inputs.next_multiple_of(VECTOR) * pitch];
    for (index, &weight) in conv.weight.values().iter().enumerate() {
        values[index % inputs * pitch + index / inputs] = weight;
    }
    values
}

/// A depthwise convolution's weights in f32, as `[tap][channel]`, with the channels padded to `pitch`.
pub fn depthwise(conv: &Conv, pitch: usize) -> Vec<f32> {
    let taps = cells(conv.geometry.kernel);
    let weight = |at: usize| conv.weight.values().get(at % pitch * taps + at / pitch).copied().unwrap_or(0.0);
    (0..taps * pitch).map(weight).collect()
}

/// A row-major matrix.
pub fn matrix(
    [rows, columns]: [usize; 2],
    precision: Precision,
    entry: impl Fn(usize, usize) -> f32 + Sync,
) -> Vec<u8> {
    let values: Vec<f32> = (0..rows * columns).into_par_iter().map(|at| entry(at / columns, at % columns)).collect();
    narrowed(&values, precision)
}

fn narrowed(values: &[f32], precision: Precision) -> Vec<u8> {
    match precision {
        Precision::F16 => bytemuck::cast_slice(Vec::<f16>::from_f32_slice(values).reinterpret_cast()).to_vec(),
        Precision::Bf16 => bytemuck::cast_slice(Vec::<bf16>::from_f32_slice(values).reinterpret_cast()).to_vec(),
        Precision::F32 => bytemuck::cast_slice(values).to_vec(),
    }
}

/// The values that these bytes hold on the device.
pub fn widened(bytes: &[u8], precision: Precision) -> Vec<f64> {
    match precision {
        Precision::F16 => bytes.as_chunks().0.iter().map(|&value| f16::from_le_bytes(value).into()).collect(),
        Precision::Bf16 => bytes.as_chunks().0.iter().map(|&value| bf16::from_le_bytes(value).into()).collect(),
        Precision::F32 => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value).into()).collect(),
    }
}
