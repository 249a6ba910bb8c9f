//! What the launch of every kind of kernel needs: the device, the addresses of tensors, and their lists of tiles.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;

use super::Variant;
use super::args::{self, BLOCK_THREADS, Format, triple};
use super::gpu::{Allocation, Gpu, Launch, LaunchShape};
use super::stopwatch::Stopwatch;
use super::tune::Tuning;
use crate::backend::gemm::WeightKey;
use crate::compile::program::{BufferId, Layout, MatrixKey, Program, Schedule, Tensor, Tiles};
use crate::domain::{Extent, PatchGrid, Precision, cells};
use crate::error::Result;
use crate::model::shape::ConvGeometry;

/// Kernels that walk a list loop over it, so a launch needs only enough blocks to keep the chip full.
pub const BLOCKS_A_MULTIPROCESSOR: usize = 8;

/// What a model's programs share: the weights and small tables on the device, and the timed block shapes.
pub struct Constants {
    pub weights: HashMap<WeightKey, Allocation>,
    /// The weights of staged convolutions, whose layout also depends on the bundle.
    pub fragments: HashMap<(String, ConvGeometry, Extent), Allocation>,
    pub matrices: HashMap<MatrixKey, Allocation>,
    pub tables: HashMap<Vec<u8>, Allocation>,
    pub tuning: Tuning,
}

/// The moments of each 32 cells and vector of channels of a tensor, which the convolution that wrote it has left.
pub struct GatheredMoments {
    pub tensor: Tensor,
    pub tiles: Tiles,
    pub address: u64,
}

pub struct Encoder<'a> {
    pub gpu: &'a Gpu,
    pub stream: &'a Arc<CudaStream>,
    pub stopwatch: &'a Stopwatch,
    pub precision: Precision,
    pub variant: Variant,
    pub program: &'a Program,
    /// The number of the schedule of the kernel that is being encoded.
    pub schedule: usize,
    /// The device address of each buffer.
    pub addresses: &'a [u64],
    pub constants: &'a mut Constants,
    /// The memory outside the arena that the launches use.
    pub owned: &'a mut Vec<Allocation>,
    /// The address and the size of the one of those that holds the splits of K.
    pub workspace: (u64, usize),
    /// Those that are still true of their tensors.
    pub moments: Vec<GatheredMoments>,
    /// The launches of the kernel that is being encoded.
    pub launches: Vec<Launch>,
    /// How many of the next kernels those launches do the work of too.
    pub taken_kernels: usize,
}

impl<'a> Encoder<'a> {
    pub(super) fn schedule(&self) -> &'a Schedule {
        &self.program.schedules[self.schedule]
    }

    pub(super) fn launch(&mut self, kernel: &str, blocks: usize, shared_bytes: usize, args: &impl Pod) -> Result<()> {
        self.launches.push(self.gpu.launch(
            kernel,
            LaunchShape { blocks, threads: BLOCK_THREADS, shared_bytes },
            args,
        )?);
        Ok(())
    }

    /// Launches a kernel whose threads loop over at most `items` indices.
    pub(super) fn launch_grid_stride(&mut self, kernel: &str, items: usize, args: &impl Pod) -> Result<()> {
        self.launch(
            kernel,
            items.div_ceil(BLOCK_THREADS).min(BLOCKS_A_MULTIPROCESSOR * self.gpu.multiprocessors),
            0,
            args,
        )
    }

    pub(super) fn own(&mut self, allocation: Allocation) -> u64 {
        let address = allocation.address;
        self.owned.push(allocation);
        address
    }

    /// Memory that nothing else uses.
    pub(super) fn scratch(&mut self, bytes: usize) -> Result<u64> {
        Ok(self.own(Allocation::new(self.stream, bytes)?))
    }

    /// Memory that the next kernel of the program may reuse.
    pub(super) fn workspace(&mut self, bytes: usize) -> Result<u64> {
        if bytes > self.workspace.1 || self.variant.separate_buffers {
            self.workspace = (self.scratch(bytes)?, bytes);
        }
        Ok(self.workspace.0)
    }

    pub(super) fn count_deeper_than(&self, step: usize) -> u64 {
        self.at(self.schedule().counts) + (step * size_of::<u32>()) as u64
    }

    pub(super) fn at(&self, buffer: BufferId) -> u64 {
        self.addresses[buffer.0]
    }

    /// The address of a copy of `values` on the device.
    pub(super) fn table(&mut self, values: &[impl Pod]) -> Result<u64> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        if !self.constants.tables.contains_key(bytes) {
            self.constants.tables.insert(bytes.to_vec(), Allocation::holding(self.stream, bytes)?);
        }
        Ok(self.constants.tables[bytes].address)
    }

    pub(super) fn view(&self, tensor: &Tensor) -> args::View {
        let format = match (tensor.layout, self.precision) {
            (Layout::Planar, _) => Format::Planar,
            (_, Precision::F16) => Format::PackedF16,
            (_, Precision::Bf16) => Format::PackedBf16,
            (_, Precision::F32) => Format::PackedF32,
        };
        let strides = tensor.strides();
        args::View {
            data: self.at(tensor.buffer) + (tensor.start() * size_of::<f32>()) as u64,
            sample_stride: strides.sample as i32,
            cell_stride: strides.cell as i32,
            channel_stride: strides.channel as i32,
            channels: tensor.shape.channels as i32,
            format: format as u32,
            unused: 0,
        }
    }

    /// A list of tiles over tensors of `extent`.
    pub(super) fn tiles(&self, tiles: Tiles, extent: Extent) -> args::Tiles {
        let (start, walked) = tiles.walked_part(extent);
        let whole = args::Tiles {
            extent: extent.into(),
            walked: walked.into(),
            grid: PatchGrid::whole(extent).into(),
            start: triple(start),
            ..Zeroable::zeroed()
        };
        match tiles {
            Tiles::Dense { samples } => args::Tiles { fixed_count: samples as i32, ..whole },
            Tiles::Windows { step } => args::Tiles { count: self.count_deeper_than(step), ..whole },
            Tiles::Running => {
                args::Tiles { order: self.at(self.schedule().order), count: self.count_deeper_than(0), ..whole }
            }
            Tiles::Patches { step, storage, ring, .. } => args::Tiles {
                order: self.at(self.schedule().order),
                count: self.count_deeper_than(step),
                slots: self.at(self.schedule().rows),
                filled: if ring { self.count_deeper_than(step) } else { 0 },
                grid: storage.grid.into(),
                margin: triple(storage.margin),
                ..whole
            },
        }
    }

    /// The most tiles that such a list can have, and the rows of each.
    pub(super) fn extent_of(&self, tiles: Tiles, extent: Extent) -> (usize, usize) {
        let capacity = match tiles {
            Tiles::Dense { samples } => samples,
            Tiles::Running => self.schedule().samples,
            Tiles::Windows { .. } | Tiles::Patches { .. } => self.schedule().slots,
        };
        (capacity, cells(tiles.walked_part(extent).1))
    }
}
