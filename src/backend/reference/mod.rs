//! The reference: plain f64 loops, written from the definitions.
//!
//! Its programs are not fused, and each buffer is its own vector that starts as NaN. So agreement with it also
//! checks the fusion and the memory plan of the other backends.

mod bound;
mod depth;
mod edges;
mod fused;
mod global;
mod patches;
mod physics;
mod schedule;

use std::sync::Arc;

pub use schedule::allocate;

use super::{Backend, Ceilings, Conditions, Execution, Hardware, Inputs, Outputs, Timing, milliseconds};
use crate::compile::Target;
use crate::compile::cost::Load;
use crate::compile::program::{BufferId, Element, Kernel, Part, Program, Schedule, Tensor, Tiles, Trim, Work};
use crate::domain::{AXES, Extent, Patch, PatchGrid, Sparse, index_of, positions};
use crate::error::Result;

#[derive(Default)]
pub struct Reference {
    programs: Vec<Arc<Program>>,
    /// The buffers belong to the program that was last written to.
    buffers: Vec<Vec<f64>>,
}

impl Backend for Reference {
    fn hardware(&self) -> Hardware {
        Hardware { name: "the f64 reference".into(), ..Hardware::default() }
    }

    fn target(&self) -> Target {
        Target {
            activation_bytes: 8,
            channel_multiple: 1,
            fuses: false,
            reads_planar: false,
            joins_inputs: false,
            chains: None,
            keeps_narrow_planar: false,
            trims_rings: true,
            max_transform_points: usize::MAX,
        }
    }

    fn load(&mut self, program: Arc<Program>) -> Result<usize> {
        self.programs.push(program);
        Ok(self.programs.len() - 1)
    }

    fn unload(&mut self) {
        self.programs.clear();
    }

    fn write(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<()> {
        let program = &self.programs[slot];
        let buffers = &mut self.buffers;
        if let Some(layout) = inputs.feeds_back {
            let rounded = buffers[program.ports.prediction.buffer.0].iter().map(|&value| f64::from(value as f32));
            let newest = Vec::from_iter(rounded);
            layout.advance(&mut buffers[program.ports.input.0], &newest, program.samples());
        } else {
            *buffers = vec![Vec::new(); program.buffers.len()];
        }
        for &(buffer, words) in &inputs.ports {
            let value = |&word: &u32| program.buffers[buffer.0].element.value_of(word);
            buffers[buffer.0] = words.iter().map(value).collect();
        }
        Ok(())
    }

    fn launch(&mut self, slot: usize, part: Part) -> Result<()> {
        let mut memory = Memory { program: &self.programs[slot], buffers: &mut self.buffers, schedule: 0 };
        memory.program.passes(part).kernels().for_each(|index| memory.execute(&memory.program.kernels[index]));
        Ok(())
    }

    fn read(&mut self, slot: usize, outputs: &mut Outputs<'_>) -> Result<()> {
        let program = &self.programs[slot];
        for (buffer, words) in outputs {
            let whole = program.buffers[buffer.0].element == Element::U32;
            for (word, &value) in words.iter_mut().zip(&self.buffers[buffer.0]) {
                *word = if whole { value as u32 } else { (value as f32).to_bits() };
            }
        }
        Ok(())
    }

    fn peek(&mut self, _: usize, buffer: BufferId) -> Result<Vec<f64>> {
        Ok(self.buffers[buffer.0].clone())
    }

    fn time(&mut self, slot: usize, inputs: &Inputs<'_>, _: Conditions) -> Result<Timing> {
        let times = self.time_kernels(slot, inputs)?;
        let refine_ms = times[self.programs[slot].refinement_start..].iter().sum();
        Ok(Timing { refine_ms, total_ms: times.iter().sum(), copy_ms: 0.0 })
    }

    fn time_kernels(&mut self, slot: usize, inputs: &Inputs<'_>) -> Result<Vec<f64>> {
        self.write(slot, inputs)?;
        let mut memory = Memory { program: &self.programs[slot], buffers: &mut self.buffers, schedule: 0 };
        let mut times = vec![0.0; memory.program.kernels.len()];
        for index in memory.program.passes(Part::Whole).kernels() {
            times[index] += milliseconds(|| memory.execute(&memory.program.kernels[index]));
        }
        Ok(times)
    }

    fn executions(&self, _: usize, load: Load<'_>) -> Vec<Execution> {
        vec![Execution { method: "loops".into(), launches: 1, ..Execution::default() }; load.program.kernels.len()]
    }

    fn ceilings(&mut self) -> Result<Option<Ceilings>> {
        Ok(None)
    }
}

/// A cell of one sample, window or slot.
#[derive(Clone, Copy)]
struct Site {
    sample: usize,
    cell: Extent,
}

/// Every buffer, whole numbers included, as f64. A buffer takes memory from its first write.
struct Memory<'a> {
    program: &'a Program,
    buffers: &'a mut [Vec<f64>],
    /// The number of the running kernel's.
    schedule: usize,
}

impl<'a> Memory<'a> {
    fn schedule(&self) -> &'a Schedule {
        &self.program.schedules[self.schedule]
    }

    fn execute(&mut self, kernel: &Kernel) {
        self.schedule = kernel.schedule;
        match &kernel.work {
            Work::Fused(fused) => self.fused(fused),
            Work::Chain(chain) => chain.layers.iter().for_each(|layer| self.fused(layer)),
            Work::Stencil(stencil) => self.stencil(stencil),
            Work::Transform(transform) => self.transform(transform),
            Work::Descend(descend) => self.descend(descend),
            Work::Bound(bound) => self.bound(bound),
            Work::Conserve(conserve) => self.conserve(conserve),
            Work::Remap(remap) => self.remap(remap),
            Work::Enlist => self.enlist(),
            Work::Score(score) => self.score(score),
            Work::Carry(carry) => self.carry(carry),
            Work::Settle(settle) => self.settle(settle),
            Work::Schedule(allocate) => {
                allocate.iter().for_each(|allocate| self.allocate(allocate));
                self.pack();
            }
            Work::Gather(gather) => self.gather(gather),
            Work::Noise(noise) => self.noise(noise),
            Work::Blend(blend) => self.blend(blend),
            Work::Scatter(scatter) => self.scatter(scatter),
        }
    }

    fn position(tensor: &Tensor, site: Site, channel: usize) -> usize {
        let strides = tensor.strides();
        let cell = index_of(site.cell, tensor.shape.extent);
        tensor.start() + site.sample * strides.sample + cell * strides.cell + channel * strides.channel
    }

    fn get(&self, tensor: &Tensor, site: Site, channel: usize) -> f64 {
        self.buffers[tensor.buffer.0].get(Self::position(tensor, site, channel)).copied().unwrap_or(f64::NAN)
    }

    fn set(&mut self, tensor: &Tensor, site: Site, channel: usize, value: f64) {
        self.put(tensor.buffer, Self::position(tensor, site, channel), value);
    }

    fn put(&mut self, buffer: BufferId, index: usize, value: f64) {
        self.buffers[buffer.0].resize(self.program.buffers[buffer.0].length, f64::NAN);
        self.buffers[buffer.0][index] = value;
    }

    fn word(&self, buffer: BufferId, index: usize) -> usize {
        self.buffers[buffer.0][index] as usize
    }

    /// The depth of the patch that holds a cell of the field.
    fn depth_at(&self, grid: PatchGrid, site: Site) -> usize {
        self.word(self.schedule().depths, site.sample * grid.count() + grid.patch_of(site.cell))
    }

    fn patch_in_slot(&self, storage: Sparse, slot: usize) -> Patch {
        storage.grid.locate(self.word(self.schedule().order, slot))
    }

    /// Where sparse storage holds a cell of the field, whose patch must have a slot.
    fn in_slot(&self, storage: Sparse, site: Site) -> Site {
        let patch = site.sample * storage.grid.count() + storage.grid.patch_of(site.cell);
        let cell = AXES.map(|axis| site.cell[axis] % storage.grid.patch[axis] + storage.margin[axis]);
        Site { sample: self.word(self.schedule().rows, patch), cell }
    }

    fn depth_of_slot(&self, slot: usize) -> usize {
        let schedule = self.schedule();
        self.word(schedule.depths, self.word(schedule.order, slot))
    }

    fn samples(&self, tiles: Tiles) -> usize {
        match tiles {
            Tiles::Dense { samples } => samples,
            Tiles::Windows { step } | Tiles::Patches { step, .. } => self.word(self.schedule().counts, step),
            Tiles::Running => self.schedule().samples,
        }
    }

    /// Whether a cell of a slot has a cell of a seed within reach.
    fn is_within(&self, Trim { seeds, reach }: Trim, storage: Sparse, site: Site) -> bool {
        let patch = self.patch_in_slot(storage, site.sample);
        let own = storage.cell_in_field(&patch, site.cell);
        let extent = storage.grid.extent;
        let reach = AXES.map(|axis| reach[axis].min(extent[axis] / 2));
        positions(reach.map(|cells| 2 * cells + 1)).any(|shift| {
            let cell = AXES.map(|axis| (own[axis] + extent[axis] + shift[axis] - reach[axis]) % extent[axis]);
            self.depth_at(storage.grid, Site { sample: patch.sample, cell }) > seeds
        })
    }

    /// The cells that `tiles` stands for, in tensors of `extent`.
    fn sites(&self, tiles: Tiles, extent: Extent) -> Vec<Site> {
        let samples = 0..self.samples(tiles);
        let depth_of = |patch: usize| self.word(self.schedule().depths, patch);
        if let Tiles::Patches { step, storage, ring, trim } = tiles {
            let rests = move |patch| depth_of(patch) <= step;
            let cells_of = |slot| storage.cells(self.patch_in_slot(storage, slot), ring, rests);
            let sites = samples.flat_map(|sample| cells_of(sample).map(move |cell| Site { sample, cell }));
            return sites.filter(|&site| trim.is_none_or(|trim| self.is_within(trim, storage, site))).collect();
        }
        let running = samples.filter(|&sample| tiles != Tiles::Running || depth_of(sample) > 0);
        running.flat_map(|sample| positions(extent).map(move |cell| Site { sample, cell })).collect()
    }
}

/// Every pair of a sample and a channel or a group.
fn pairs(samples: usize, others: usize) -> impl Iterator<Item = [usize; 2]> {
    (0..samples).flat_map(move |sample| (0..others).map(move |other| [sample, other]))
}
