//! What each kernel reads and writes.

use super::{Allocate, BufferId, Descend, Estimate, Kernel, Layout, Limit, Map, Program, Settle, Stage, Tensor, Work};
use crate::domain::Shape;

impl Program {
    /// The tensors whose earlier values a kernel needs. The control block and the packed schedule are left out, and
    /// so is the state that a rollout carries, which comes from the run before.
    pub fn reads(&self, kernel: &Kernel) -> Vec<Tensor> {
        match &kernel.work {
            Work::Map(map) => map.head.sources().iter().copied().chain(map.operands()).collect(),
            Work::Stencil(stencil) => stencil.operands.tensors().collect(),
            Work::Descend(Descend(operands)) => operands.tensors().collect(),
            Work::Transform(transform) => vec![transform.source],
            Work::Score(score) => score.field.map(|(_, field)| field).into_iter().chain(score.minus).collect(),
            Work::Carry(carry) => vec![carry.fresh],
            Work::Settle(Settle { latents: None, .. }) => Vec::new(),
            Work::Settle(Settle { latents: Some([latent, next]), estimate }) => {
                vec![*latent, *next, self.words(estimate.depths)]
            }
            Work::Schedule(None) => vec![self.words(self.schedule().depths)],
            Work::Schedule(Some(Allocate { limit, estimate, allowances, .. })) => {
                let field = if let Limit::Tolerance(field) = limit { Some(*field) } else { None };
                let allowances = allowances.map(|buffer| self.words(buffer));
                std::iter::once(estimate.difficulty).chain(field).chain(allowances).collect()
            }
            Work::Gather(gather) => vec![gather.source],
            Work::Noise(_) => Vec::new(),
            Work::Blend(blend) => vec![blend.base, blend.refined],
            Work::Scatter(scatter) => vec![scatter.base, scatter.correction],
        }
    }

    /// The tensors of which a kernel writes some or all values.
    pub fn writes(&self, kernel: &Kernel) -> Vec<Tensor> {
        let words = |buffer| self.words(buffer);
        let decided = |estimate: &Estimate| [estimate.depths, estimate.status].map(words);
        match &kernel.work {
            Work::Map(map) => map.stores().collect(),
            Work::Stencil(stencil) => vec![stencil.target],
            Work::Descend(Descend(operands)) => vec![operands.after],
            Work::Transform(transform) => vec![transform.target],
            Work::Score(score) => vec![score.target],
            Work::Carry(carry) => {
                let ledger = [carry.allowances, carry.remaining, carry.totals].map(words);
                std::iter::once(carry.difficulty).chain(ledger).collect()
            }
            Work::Settle(Settle { latents, estimate }) => {
                let latent = latents.map(|[latent, _]| latent);
                let running = words(self.schedule().depths);
                latent.into_iter().chain([estimate.difficulty, running]).chain(decided(estimate)).collect()
            }
            Work::Schedule(allocate) => {
                let schedule = self.schedule();
                let packing = [schedule.order, schedule.rows, schedule.counts].map(words);
                allocate.iter().flat_map(|allocate| decided(&allocate.estimate)).chain(packing).collect()
            }
            Work::Gather(gather) => vec![gather.target],
            Work::Noise(noise) => vec![noise.target],
            Work::Blend(blend) => vec![blend.target],
            Work::Scatter(scatter) => vec![scatter.target],
        }
    }

    /// A buffer of 32-bit words, as a tensor of one row.
    fn words(&self, buffer: BufferId) -> Tensor {
        let shape = Shape { channels: 1, extent: [1, 1, self.buffers[buffer.0].length] };
        Tensor { buffer, shape, layout: Layout::Planar, sparse: None }
    }
}

impl Map {
    /// The tensors that the chain reads before it has stored them itself.
    fn operands(&self) -> impl Iterator<Item = Tensor> {
        self.chain.iter().enumerate().filter_map(|(index, stage)| match stage {
            Stage::Tensor(_, tensor) => {
                let stores_it = |earlier: &Stage| matches!(earlier, Stage::Store(stored) if stored == tensor);
                (!self.chain[..index].iter().any(stores_it)).then_some(*tensor)
            }
            Stage::Store(_) | Stage::Unary(_) | Stage::Channels(..) | Stage::Cells(_) | Stage::Mask(..) => None,
        })
    }

    fn stores(&self) -> impl Iterator<Item = Tensor> {
        self.chain.iter().filter_map(|stage| if let Stage::Store(tensor) = stage { Some(*tensor) } else { None })
    }

    /// The tensors that the chain reads or writes, once for each time that it does.
    pub fn staged(&self) -> impl Iterator<Item = &Tensor> {
        self.chain.iter().filter_map(|stage| match stage {
            Stage::Tensor(_, tensor) | Stage::Store(tensor) => Some(tensor),
            Stage::Unary(_) | Stage::Channels(..) | Stage::Cells(_) | Stage::Mask(..) => None,
        })
    }
}
