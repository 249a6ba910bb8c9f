//! The layout of weights on the device.

use half::{bf16, f16};
use rayon::prelude::*;

use super::args::VECTOR;
use super::blocks::ROW_BYTES;
use crate::backend::gemm::Gemm;
use crate::model::shape::{ConvGeometry, cells};
use crate::options::Precision;

/// How many 64-byte tiles K has.
pub fn k_tiles(gemm: &Gemm<'_>, geometry: &ConvGeometry, precision: Precision) -> usize {
    (cells(gemm.taps) * geometry.inputs.next_multiple_of(VECTOR) * precision.bytes()).div_ceil(ROW_BYTES)
}

/// `[phase][k tile][padded output][64 bytes]`, so that a block's part of a tile is contiguous.
pub fn pack(gemm: &Gemm<'_>, geometry: &ConvGeometry, precision: Precision) -> Vec<u8> {
    let [inputs, outputs] = [geometry.inputs, geometry.outputs].map(|channels| channels.next_multiple_of(VECTOR));
    let (tiles, kernel_taps, size) = (k_tiles(gemm, geometry, precision), gemm.kernel_taps(), precision.bytes());
    let mut bytes = vec![0; cells(gemm.phases) * tiles * outputs * ROW_BYTES];
    bytes.par_chunks_mut(outputs * ROW_BYTES).enumerate().for_each(|(tile, rows)| {
        let taps = &kernel_taps[tile / tiles * cells(gemm.taps)..][..cells(gemm.taps)];
        for (output, row) in rows.chunks_mut(ROW_BYTES).enumerate() {
            for (element, k) in row.chunks_mut(size).zip(tile % tiles * ROW_BYTES / size..) {
                narrow(gemm.weight(taps.get(k / inputs).copied().flatten(), k % inputs, output), precision, element);
            }
        }
    });
    bytes
}

/// A row-major matrix.
pub fn matrix(
    [rows, columns]: [usize; 2],
    precision: Precision,
    entry: impl Fn(usize, usize) -> f32 + Sync,
) -> Vec<u8> {
    let mut bytes = vec![0; rows * columns * precision.bytes()];
    let elements = bytes.par_chunks_mut(precision.bytes()).enumerate();
    elements.for_each(|(index, element)| narrow(entry(index / columns, index % columns), precision, element));
    bytes
}

fn narrow(value: f32, precision: Precision, element: &mut [u8]) {
    match precision {
        Precision::F16 => element.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        Precision::Bf16 => element.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
        Precision::F32 => element.copy_from_slice(&value.to_le_bytes()),
    }
}
