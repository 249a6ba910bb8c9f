//! How a convolution is cut into blocks: the shapes of `kernels/conv.cu`, the default choice, and splits of K.

use std::fmt;

use super::args::VECTOR;
use super::gpu::Gpu;
use crate::domain::Precision;
use crate::model::shape::ConvGeometry;

pub const THREADS: usize = 128;
/// The bytes of K in one stage of the pipeline.
pub const ROW_BYTES: usize = 64;
/// Splits change the order of a sum, so they are planned for an A100 whatever the device.
pub const PLANNED_MULTIPROCESSORS: usize = 108;
/// A shorter split would spend its time filling the pipeline.
const MIN_SPLIT_TILES: usize = 16;
/// Loading a row of an operand takes about as long as this many multiply-adds with it.
const ROW_COST: usize = 24;

/// The cells and the output channels that a block computes at a time. The value is the kernel's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockShape(pub u8);

/// Rows, columns and stages of the pipeline.
const SHAPES: [[usize; 3]; 6] = [[128, 128, 4], [128, 64, 4], [64, 64, 4], [128, 32, 4], [64, 32, 6], [128, 16, 4]];

impl BlockShape {
    /// The shapes that are compiled, largest first.
    pub fn all(precision: Precision) -> impl Iterator<Item = Self> {
        (if precision == Precision::F32 { 2 } else { 0 }..SHAPES.len() as u8).map(Self)
    }

    fn sizes(self) -> [usize; 3] {
        SHAPES[usize::from(self.0)]
    }

    /// The values that a block computes at a time.
    pub fn outputs(self) -> usize {
        self.sizes()[0] * self.sizes()[1]
    }

    /// The kernel that holds this shape and all smaller ones.
    pub fn kernel(self, precision: Precision) -> String {
        if self.0 == 0 { format!("conv_{precision}_wide") } else { format!("conv_{precision}") }
    }

    /// The pipeline or the sums, whichever is larger, and for each row a site and an offset for each tap.
    pub fn shared_bytes(self, taps: usize) -> usize {
        let [rows, columns, stages] = self.sizes();
        (stages * (rows + columns) * ROW_BYTES).max(rows * (columns + 8) * 4) + rows * 8 + taps * rows * 4
    }
}

impl fmt::Display for BlockShape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}x{}", self.sizes()[0], self.sizes()[1])
    }
}

/// Neighbouring groups of a convolution, which it multiplies as one dense layer. No block spans two bands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Band {
    /// Both counts are padded.
    pub inputs: usize,
    pub outputs: usize,
}

impl Band {
    /// The narrowest band that divides the layer and fills a block of 32 columns, or else the whole layer.
    pub fn of(geometry: &ConvGeometry) -> Self {
        let &ConvGeometry { inputs, outputs, groups, .. } = geometry;
        let counts = (2..=groups).rev().filter(|&bands| groups.is_multiple_of(bands));
        let mut bands = counts.map(|bands| Self { inputs: inputs / bands, outputs: outputs / bands });
        let [_, most_columns, _] = BlockShape(0).sizes();
        let whole = Self { inputs: inputs.next_multiple_of(VECTOR), outputs: outputs.next_multiple_of(most_columns) };
        bands.find(|band| band.inputs.is_multiple_of(VECTOR) && band.outputs.is_multiple_of(32)).unwrap_or(whole)
    }
}

/// All that the speed of a block shape depends on, apart from the length of the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub precision: Precision,
    /// The rows of one tile of the list.
    pub area: usize,
    pub outputs: usize,
    pub band: Band,
    pub taps: usize,
    pub phases: usize,
    pub k_tiles: usize,
    /// The tiles of K in each split.
    pub split_tiles: usize,
}

impl Problem {
    pub fn splits(&self) -> usize {
        self.k_tiles.div_ceil(self.split_tiles)
    }

    /// Splits K where a dense layer is deep, and has too few outputs to fill the chip with large blocks.
    pub fn split_for(self, samples: usize) -> Self {
        let splits = (PLANNED_MULTIPROCESSORS / self.items(BlockShape(0), samples)).min(self.k_tiles / MIN_SPLIT_TILES);
        Self { split_tiles: self.k_tiles.div_ceil(splits.max(1)), ..self }
    }

    pub fn items(&self, shape: BlockShape, tiles: usize) -> usize {
        let [rows, columns, _] = shape.sizes();
        (tiles * self.area).div_ceil(rows) * self.outputs.div_ceil(columns) * self.phases * self.splits()
    }

    /// Counts FLOPs with the padding of rows, channels and K.
    pub fn flops(&self, shape: BlockShape, tiles: usize) -> u64 {
        let [rows, columns, _] = shape.sizes();
        let depth = self.k_tiles * ROW_BYTES / self.precision.bytes();
        (2 * self.items(shape, tiles) / self.splits() * rows * columns) as u64 * depth as u64
    }

    /// The shapes whose columns divide a band, and whose tap tables fit in this GPU's shared memory.
    pub fn shapes(&self, gpu: &Gpu) -> Vec<BlockShape> {
        let dividing =
            BlockShape::all(self.precision).filter(|shape| self.band.outputs.is_multiple_of(shape.sizes()[1]));
        dividing.filter(|shape| shape.shared_bytes(self.taps) <= gpu.shared_bytes).collect()
    }

    /// The shape whose busiest multiprocessor finishes first, among those that give each a block if any does.
    pub fn default_shape(&self, shapes: &[BlockShape], tiles: usize, multiprocessors: usize) -> BlockShape {
        let rank = |&shape: &BlockShape| {
            let [rows, columns, _] = shape.sizes();
            let items = self.items(shape, tiles);
            (items < multiprocessors, items.div_ceil(multiprocessors) * (rows * columns + ROW_COST * (rows + columns)))
        };
        shapes.iter().copied().min_by_key(rank).expect("a shape fits")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layer(area: usize, channels: usize) -> Problem {
        let k_tiles = 9 * channels * 2 / ROW_BYTES;
        Problem {
            precision: Precision::F16,
            area,
            outputs: channels,
            band: Band { inputs: channels, outputs: channels },
            taps: 9,
            phases: 1,
            k_tiles,
            split_tiles: k_tiles,
        }
    }

    #[test]
    fn blocks_shrink_to_fill_the_chip_and_to_fit_narrow_layers() {
        let shapes = Vec::from_iter(BlockShape::all(Precision::F16));
        for (patches, channels, expected) in
            [(1024, 256, "128x128"), (1024, 64, "128x64"), (4, 256, "64x32"), (1024, 8, "128x16")]
        {
            assert_eq!(layer(256, channels).default_shape(&shapes, patches, 108).to_string(), expected);
        }
    }

    #[test]
    fn only_deep_layers_with_few_outputs_split() {
        for (area, channels, samples, splits) in
            [(256, 1024, 1, 6), (256, 1024, 16, 1), (256, 64, 1, 1), (16_384, 256, 1, 1)]
        {
            assert_eq!(layer(area, channels).split_for(samples).splits(), splits);
        }
    }
}
