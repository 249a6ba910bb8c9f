//! Turns a program's kernels into launches, each by the file for its kind.

use super::conv::ConvPlan;
use super::encoder::Encoder;
use super::gpu::Launch;
use crate::backend::Execution;
use crate::compile::program::{Kernel, Work};
use crate::error::Result;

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

impl Encoder<'_> {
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
                let taken = single_cell_layers.saturating_sub(1) + std::mem::take(&mut self.taken_kernels);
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
}
