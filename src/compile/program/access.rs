//! What each kernel reads and writes.

use super::{
    Allocate, BufferId, Descend, EpilogueOp, Estimate, FusedKernel, Kernel, Limit, Program, Settle, Tensor, Work,
};

impl Program {
    /// The tensors whose earlier values a kernel needs. The control block and the packed schedule are left out, and
    /// so is the state that a rollout carries, which comes from the run before.
    pub fn reads(&self, kernel: &Kernel) -> Vec<Tensor> {
        match &kernel.work {
            Work::Fused(fused) => fused.main_op.sources().iter().copied().chain(fused.operands()).collect(),
            Work::Chain(chain) => chain.reads.clone(),
            Work::Stencil(stencil) => stencil.operands.tensors().collect(),
            Work::Descend(Descend(operands)) => operands.tensors().collect(),
            Work::Bound(bound) => bound.reads(),
            Work::Conserve(conserve) => {
                let given = conserve.sharing.filter(|sharing| sharing.is_given).map(|sharing| sharing.buffer);
                let lists = conserve.depths.map(|(depths, _)| depths).into_iter().chain(given);
                let fields = [conserve.before, conserve.field].into_iter().chain(conserve.mask);
                fields.chain(lists.map(|buffer| self.words(buffer))).collect()
            }
            Work::Remap(remap) => vec![remap.source],
            Work::Transform(transform) => vec![transform.source],
            Work::Score(score) => score.field.map(|(_, field)| field).into_iter().chain(score.minus).collect(),
            Work::Carry(carry) => vec![carry.fresh],
            Work::Settle(Settle { latents: None, .. }) => Vec::new(),
            Work::Settle(Settle { latents: Some([latent, next]), estimate }) => {
                vec![*latent, *next, self.words(estimate.depths)]
            }
            Work::Schedule(None) => vec![self.words(self.schedules[kernel.schedule].depths)],
            Work::Enlist => {
                let sources = std::iter::once(self.main_schedule()).chain(self.schedules[kernel.schedule].read_by);
                sources.map(|source| self.words(self.schedules[source].depths)).collect()
            }
            Work::Schedule(Some(Allocate { limit, estimate, allowances, .. })) => {
                let field = if let Limit::Tolerance(field) = limit { Some(*field) } else { None };
                let allowances = allowances.map(|buffer| self.words(buffer));
                std::iter::once(estimate.difficulty).chain(field).chain(allowances).collect()
            }
            Work::Gather(gather) => vec![gather.source],
            Work::Noise(_) => Vec::new(),
            Work::Blend(blend) => vec![blend.base, blend.refined],
            Work::Scatter(scatter) => scatter.onto.into_iter().chain([scatter.values]).collect(),
        }
    }

    /// The tensors of which a kernel writes some or all values.
    pub fn writes(&self, kernel: &Kernel) -> Vec<Tensor> {
        let words = |buffer| self.words(buffer);
        let decided = |estimate: &Estimate| [estimate.depths, estimate.status].map(words);
        match &kernel.work {
            Work::Fused(fused) => fused.stores().collect(),
            Work::Chain(chain) => chain.writes.clone(),
            Work::Stencil(stencil) => vec![stencil.target],
            Work::Descend(Descend(operands)) => vec![operands.after],
            Work::Bound(bound) => vec![bound.field],
            Work::Conserve(conserve) => match conserve.sharing {
                Some(sharing) if !sharing.is_given => vec![words(sharing.buffer)],
                _ => vec![conserve.field],
            },
            Work::Remap(remap) => vec![remap.target],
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
                let schedule = &self.schedules[kernel.schedule];
                let packing = schedule.lists().chain(schedule.demand).map(words);
                allocate.iter().flat_map(|allocate| decided(&allocate.estimate)).chain(packing).collect()
            }
            Work::Enlist => vec![words(self.schedules[kernel.schedule].depths)],
            Work::Gather(gather) => vec![gather.target],
            Work::Noise(noise) => vec![noise.target],
            Work::Blend(blend) => vec![blend.target],
            Work::Scatter(scatter) => vec![scatter.target],
        }
    }

    /// A buffer of 32-bit words, as a tensor of one row.
    fn words(&self, buffer: BufferId) -> Tensor {
        Tensor::of_words(buffer, [1, 1, self.buffers[buffer.0].length])
    }
}

impl FusedKernel {
    /// The tensors that the epilogue reads before it has stored them itself.
    fn operands(&self) -> impl Iterator<Item = Tensor> {
        self.epilogue.iter().enumerate().filter_map(|(index, op)| match op {
            EpilogueOp::Tensor(_, tensor) => {
                let stores_it = |earlier: &EpilogueOp| matches!(earlier, EpilogueOp::Store(stored) if stored == tensor);
                (!self.epilogue[..index].iter().any(stores_it)).then_some(*tensor)
            }
            EpilogueOp::Store(_)
            | EpilogueOp::Unary(_)
            | EpilogueOp::Channels(..)
            | EpilogueOp::Cells(_)
            | EpilogueOp::Mask(..) => None,
        })
    }

    pub fn stores(&self) -> impl Iterator<Item = Tensor> {
        self.epilogue.iter().filter_map(|op| if let EpilogueOp::Store(tensor) = op { Some(*tensor) } else { None })
    }

    /// The tensors that the epilogue reads or writes, once for each time that it does.
    pub fn epilogue_tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.epilogue.iter().filter_map(|op| match op {
            EpilogueOp::Tensor(_, tensor) | EpilogueOp::Store(tensor) => Some(tensor),
            EpilogueOp::Unary(_) | EpilogueOp::Channels(..) | EpilogueOp::Cells(_) | EpilogueOp::Mask(..) => None,
        })
    }
}
