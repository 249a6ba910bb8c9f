//! Turns a program's kernels into launches.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;

use super::Variant;
use super::args::{self, BLOCK_THREADS, Format, triple};
use super::conv::ConvPlan;
use super::gpu::{Allocation, Gpu, Launch, LaunchShape};
use super::norm::GatheredMoments;
use super::stopwatch::Stopwatch;
use super::tune::Tuning;
use crate::adapt::windows::Windows;
use crate::backend::Execution;
use crate::backend::gemm::WeightKey;
use crate::compile::program::{
    Blend, BufferId, Gather, Kernel, Layout, MatrixKey, Noise, Program, Scatter, Schedule, Tensor, Tiles, Work,
};
use crate::domain::{Extent, ONE_CELL, PatchGrid, Precision, cells};
use crate::error::Result;
use crate::model::shape::ConvGeometry;

/// Kernels that walk a list loop over it, so a launch needs only enough blocks to keep the chip full.
pub const BLOCKS_A_MULTIPROCESSOR: usize = 8;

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
    /// It has none if an earlier one's launch runs it too.
    pub launches: Vec<Launch>,
    pub plan: Option<ConvPlan>,
}

impl Encoded {
    /// `tiles` is the length of a convolution's list.
    pub fn execution(&self, tiles: usize) -> Execution {
        let launches = self.launches.len();
        let names = Vec::from_iter(self.launches.iter().map(|launch| launch.kernel.as_str()));
        match &self.plan {
            Some(plan) => Execution { launches, ..plan.execution(tiles) },
            None => Execution { method: names.join(" + "), launches, ..Execution::default() },
        }
    }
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
    /// Whether those launches do the work of the next kernel too.
    pub next_is_taken: bool,
}

impl<'a> Encoder<'a> {
    pub(super) fn schedule(&self) -> &'a Schedule {
        &self.program.schedules[self.schedule]
    }

    /// Encodes every kernel. A phase may be launched alone or repeated, so no two phases share a launch or moments.
    pub fn encode(&mut self) -> Result<Vec<Encoded>> {
        let mut encoded = Vec::new();
        for mut kernels in self.program.kernels.chunk_by(|left, right| left.phase == right.phase) {
            self.moments.clear();
            while let Some((first, later)) = kernels.split_first() {
                self.schedule = first.schedule;
                let written = self.program.writes(first);
                self.moments.retain(|moments| written.iter().all(|tensor| tensor.buffer != moments.tensor.buffer));
                let single_cell_layers = self.single_cells(kernels)?;
                let plan = match single_cell_layers {
                    0 => self.kernel(first, later).map_err(|cause| cause.within(&first.name))?,
                    _ => None,
                };
                let taken = single_cell_layers.saturating_sub(1) + usize::from(std::mem::take(&mut self.next_is_taken));
                let launches = std::mem::take(&mut self.launches);
                let method = launches.last().map(|launch| launch.kernel.clone()).unwrap_or_default();
                encoded.push(Encoded { launches, plan });
                let shared = || ConvPlan::Fixed(Execution { method: method.clone(), ..Execution::default() });
                encoded.extend((0..taken).map(|_| Encoded { launches: Vec::new(), plan: Some(shared()) }));
                kernels = &later[taken..];
            }
        }
        Ok(encoded)
    }

    fn kernel(&mut self, kernel: &Kernel, later: &[Kernel]) -> Result<Option<ConvPlan>> {
        match &kernel.work {
            Work::Fused(fused) => return self.fused(fused, later),
            Work::Chain(chain) => return self.chain(chain).map(ConvPlan::Fixed).map(Some),
            Work::Stencil(stencil) => self.stencil(stencil)?,
            Work::Transform(transform) => self.transform(transform)?,
            Work::Descend(descend) => self.descend(descend)?,
            Work::Bound(bound) => self.bound(bound)?,
            Work::Conserve(conserve) => self.conserve(conserve)?,
            Work::Remap(remap) => self.remap(remap)?,
            Work::Enlist => self.enlist()?,
            Work::Score(score) => self.score(score)?,
            Work::Carry(carry) => self.carry(carry)?,
            Work::Settle(settle) => self.settle(settle)?,
            Work::Schedule(allocate) => self.allocate_and_pack(allocate.as_ref())?,
            Work::Gather(gather) => self.gather(gather)?,
            Work::Noise(noise) => self.noise(noise)?,
            Work::Blend(blend) => self.blend(blend)?,
            Work::Scatter(scatter) => self.scatter(scatter)?,
        }
        Ok(None)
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

    fn noise(&mut self, Noise { tiles, windows, step, sigma, place, target }: &Noise) -> Result<()> {
        let args = args::NoiseArgs {
            windows: self.windows(windows, *tiles, target),
            control: self.at(self.program.ports.control),
            target: self.at(target.buffer),
            sigma: *sigma as f32,
            step: *step as u32,
            origin: place.origin.map(|cell| cell as u32),
            last: place.whole.map(|side| (side - 1) as u32),
        };
        self.launch_grid_stride("noise", self.length(target), &args)
    }

    fn blend(&mut self, Blend { windows, base, refined, holds_fields, target }: &Blend) -> Result<()> {
        let schedule = self.schedule();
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
            values: self.view(&scatter.values),
            onto: scatter.onto.map_or(Zeroable::zeroed(), |onto| self.view(&onto)),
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
        self.at(self.schedule().counts) + (step * size_of::<u32>()) as u64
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

    fn windows(&self, windows: &Windows, tiles: Tiles, target: &Tensor) -> args::Windows {
        let args::Tiles { count, fixed_count, .. } = self.tiles(tiles, windows.extent());
        args::Windows {
            order: if count == 0 { 0 } else { self.at(self.schedule().order) },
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
