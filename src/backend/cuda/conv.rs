//! The host's side of `kernels/conv.cu`: block shapes, the choice among them, and the layout of the weights.

use half::f16;
use rayon::prelude::*;

use super::args::VECTOR;
use crate::backend::gemm::Gemm;
use crate::model::shape::{ConvGeometry, cells};
use crate::options::Precision;

pub const THREADS: usize = 128;
const STAGES: usize = 4;
/// Of K, in one stage of the pipeline.
const ROW_BYTES: usize = 64;

/// The cells and the output channels that a block computes at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockShape {
    pub rows: usize,
    pub columns: usize,
}

const fn shape(rows: usize, columns: usize) -> BlockShape {
    BlockShape { rows, columns }
}

impl BlockShape {
    /// The shapes that are compiled, widest first.
    pub fn all(precision: Precision) -> &'static [Self] {
        match precision {
            Precision::F16 => {
                &const { [shape(128, 128), shape(128, 64), shape(64, 64), shape(64, 32), shape(128, 16)] }
            }
            Precision::F32 => &const { [shape(64, 64), shape(128, 16)] },
        }
    }

    /// The largest shape that is not mostly padding and gives each multiprocessor a block, or else the one that
    /// gives the most blocks. Large shapes load the fewest bytes for each multiply.
    pub fn choose(precision: Precision, rows: usize, outputs: usize, multiprocessors: usize) -> Self {
        let all = Self::all(precision);
        let fitting = || all.iter().filter(|shape| shape.columns < 2 * outputs.max(VECTOR + 1));
        let filling = fitting().find(|shape| shape.items(rows, outputs) >= multiprocessors);
        // On a tie, `max_by_key` takes the last, which after `rev` is the widest.
        *filling.or_else(|| fitting().rev().max_by_key(|shape| shape.items(rows, outputs))).unwrap_or(&all[0])
    }

    pub fn items(self, rows: usize, outputs: usize) -> usize {
        rows.div_ceil(self.rows) * outputs.div_ceil(self.columns)
    }

    pub fn kernel(self, precision: Precision) -> String {
        format!("conv_{precision}_{}x{}", self.rows, self.columns)
    }

    /// The pipeline or the sums, whichever is larger, and for each row a site and an offset for each tap.
    pub fn shared_bytes(self, taps: usize) -> usize {
        let (pipeline, sums) = (STAGES * (self.rows + self.columns) * ROW_BYTES, self.rows * (self.columns + 8) * 4);
        pipeline.max(sums) + self.rows * (8 + 4 * taps)
    }
}

/// How many 64-byte tiles K has.
pub fn k_tiles(gemm: &Gemm<'_>, geometry: &ConvGeometry, precision: Precision) -> usize {
    (cells(gemm.taps) * geometry.inputs.next_multiple_of(VECTOR) * precision.bytes()).div_ceil(ROW_BYTES)
}

/// `[phase][k tile][padded output][64 bytes]`, so that a block's part of a tile is contiguous.
pub fn pack_weights(gemm: &Gemm<'_>, geometry: &ConvGeometry, precision: Precision) -> Vec<u8> {
    let [inputs, outputs] = [geometry.inputs, geometry.outputs].map(|channels| channels.next_multiple_of(VECTOR));
    let (tiles, kernel_taps, size) = (k_tiles(gemm, geometry, precision), gemm.kernel_taps(), precision.bytes());
    let mut bytes = vec![0; cells(gemm.phases) * tiles * outputs * ROW_BYTES];
    bytes.par_chunks_mut(outputs * ROW_BYTES).enumerate().for_each(|(tile, rows)| {
        let taps = &kernel_taps[tile / tiles * cells(gemm.taps)..][..cells(gemm.taps)];
        for (output, row) in rows.chunks_mut(ROW_BYTES).enumerate() {
            for (element, k) in row.chunks_mut(size).zip(tile % tiles * ROW_BYTES / size..) {
                let weight = gemm.weight(taps.get(k / inputs).copied().flatten(), k % inputs, output);
                match precision {
                    Precision::F16 => element.copy_from_slice(&f16::from_f32(weight).to_le_bytes()),
                    Precision::F32 => element.copy_from_slice(&weight.to_le_bytes()),
                }
            }
        }
    });
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_shrink_to_fill_the_chip_and_to_fit_narrow_layers() {
        let cases = [(16_384, 256, (128, 128)), (16_384, 64, (128, 64)), (256, 1024, (64, 32)), (16_384, 1, (128, 16))];
        for (rows, outputs, expected) in cases {
            assert_eq!(BlockShape::choose(Precision::F16, rows, outputs, 108), shape(expected.0, expected.1));
        }
    }
}
