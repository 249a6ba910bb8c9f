//! Turns a program's kernels into launches.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;

use super::Variant;
use super::args::{self, BLOCK_THREADS, Format, triple};
use super::conv::ConvPlan;
use super::gpu::{Allocation, Gpu, Launch, LaunchShape};
use super::stopwatch::Stopwatch;
use super::tune::Tuning;
use crate::adapt::windows::Windows;
use crate::backend::gemm::WeightKey;
use crate::compile::program::{
    Blend, BufferId, Gather, Layout, MatrixKey, Noise, Program, Scatter, Tensor, Tiles, Work,
};
use crate::domain::{Extent, ONE_CELL, PatchGrid, Precision, cells};
use crate::error::Result;
use crate::model::shape::ConvGeometry;

/// Kernels that walk a list loop over it, so a launch needs only enough blocks to keep the chip full.
const BLOCKS_A_MULTIPROCESSOR: usize = 8;

/// What a model's programs share: the weights and small tables on the device, and the timed block shapes.
pub struct Constants {
    pub weights: HashMap<WeightKey, Allocation>,
    /// Those of staged convolutions, which also depend on the bundle.
    pub fragments: HashMap<(String, ConvGeometry, Extent), Allocation>,
    pub matrices: HashMap<MatrixKey, Allocation>,
    pub tables: HashMap<Vec<u8>, Allocation>,
    pub tuning: Tuning,
}

/// One kernel of a program.
pub struct Encoded {
    pub launches: Vec<Launch>,
    pub plan: Option<ConvPlan>,
}

pub struct Encoder<'a> {
    pub gpu: &'a Gpu,
    pub stream: &'a Arc<CudaStream>,
    pub stopwatch: &'a Stopwatch,
    pub precision: Precision,
    pub variant: Variant,
    pub program: &'a Program,
    /// Of each buffer.
    pub addresses: &'a [u64],
    pub constants: &'a mut Constants,
    /// The memory outside the arena that the launches use.
    pub owned: &'a mut Vec<Allocation>,
    /// The address and the size of the one of those that holds the splits of K.
    pub workspace: (u64, usize),
    /// Where convolutions have left the moments of the tensors that are yet to be normalised.
    pub moments: Vec<(BufferId, u64)>,
    /// Of the kernel that is being encoded.
    pub launches: Vec<Launch>,
}

impl Encoder<'_> {
    pub fn encode(&mut self, index: usize) -> Result<Encoded> {
        let mut plan = None;
        match &self.program.kernels[index].work {
            Work::Fused(fused) => plan = self.fused(fused, &self.program.kernels[index + 1..])?,
            Work::Stencil(stencil) => self.stencil(stencil)?,
            Work::Transform(transform) => self.transform(transform)?,
            Work::Descend(descend) => self.descend(descend)?,
            Work::Score(score) => self.score(score)?,
            Work::Carry(carry) => self.carry(carry)?,
            Work::Settle(settle) => self.settle(settle)?,
            Work::Schedule(allocate) => self.schedule(allocate.as_ref())?,
            Work::Gather(gather) => self.gather(gather)?,
            Work::Noise(noise) => self.noise(noise)?,
            Work::Blend(blend) => self.blend(blend)?,
            Work::Scatter(scatter) => self.scatter(scatter)?,
        }
        Ok(Encoded { launches: std::mem::take(&mut self.launches), plan })
    }

    fn gather(&mut self, Gather { windows, source, target }: &Gather) -> Result<()> {
        let args = args::GatherArgs {
            windows: self.windows(windows, Tiles::Windows { step: 0 }, target),
            source: self.at(source.buffer),
            target: self.at(target.buffer),
            one_cell: ([source.shape.extent, target.shape.extent] == [ONE_CELL; 2]).into(),
            unused: 0,
        };
        self.launch_grid_stride("gather", self.length(target), &args)
    }

    fn noise(&mut self, Noise { tiles, windows, step, sigma, target }: &Noise) -> Result<()> {
        let args = args::NoiseArgs {
            windows: self.windows(windows, *tiles, target),
            control: self.at(self.program.ports.control),
            target: self.at(target.buffer),
            sigma: *sigma as f32,
            step: *step as u32,
        };
        self.launch_grid_stride("noise", self.length(target), &args)
    }

    fn blend(&mut self, Blend { windows, base, refined, holds_fields, target }: &Blend) -> Result<()> {
        let schedule = self.program.schedule();
        let args = args::BlendArgs {
            windows: self.windows(windows, Tiles::Windows { step: 0 }, target),
            covers: [self.table(&windows.covers(0))?, self.table(&windows.covers(1))?, self.table(&windows.covers(2))?],
            rows: self.at(schedule.rows),
            base: self.at(base.buffer),
            refined: self.at(refined.buffer),
            target: self.at(target.buffer),
            samples: schedule.samples as i32,
            holds_fields: (*holds_fields).into(),
        };
        self.launch_grid_stride("blend", self.length(target), &args)
    }

    fn scatter(&mut self, scatter: &Scatter) -> Result<()> {
        let args = args::ScatterArgs {
            tiles: self.tiles(scatter.tiles(), scatter.storage().extent()),
            correction: self.view(&scatter.correction),
            target: self.at(scatter.target.buffer),
        };
        let (capacity, area) = self.extent_of(scatter.tiles(), scatter.storage().extent());
        self.launch_grid_stride("scatter", capacity * area, &args)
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
        self.at(self.program.schedule().counts) + (step * size_of::<u32>()) as u64
    }

    pub(super) fn at(&self, buffer: BufferId) -> u64 {
        self.addresses[buffer.0]
    }

    fn length(&self, tensor: &Tensor) -> usize {
        self.program.buffers[tensor.buffer.0].length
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
            data: self.at(tensor.buffer),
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
                args::Tiles { order: self.at(self.program.schedule().order), count: self.count_deeper_than(0), ..whole }
            }
            Tiles::Patches { step, storage, ring } => args::Tiles {
                order: self.at(self.program.schedule().order),
                count: self.count_deeper_than(step),
                slots: self.at(self.program.schedule().rows),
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
            Tiles::Running => self.program.schedule().samples,
            Tiles::Windows { .. } | Tiles::Patches { .. } => self.program.schedule().slots,
        };
        (capacity, cells(tiles.walked_part(extent).1))
    }

    fn windows(&self, windows: &Windows, tiles: Tiles, target: &Tensor) -> args::Windows {
        let args::Tiles { count, fixed_count, .. } = self.tiles(tiles, windows.extent());
        args::Windows {
            order: if count == 0 { 0 } else { self.at(self.program.schedule().order) },
            count,
            grid: windows.grid.into(),
            extent: windows.extent().into(),
            halo: triple(windows.halo),
            periodic: windows.periodic.map(i32::from),
            fixed_count,
            channels: target.shape.channels as i32,
        }
    }
}
