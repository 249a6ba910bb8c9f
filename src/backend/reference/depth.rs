//! The reference's state between steps and between frames.

use super::Memory;
use crate::adapt::carry::{self, Ledger};
use crate::compile::program::{Carry, Settle, Status};

impl Memory<'_> {
    pub(super) fn settle(&mut self, &Settle { latents, estimate }: &Settle) {
        let schedule = self.schedule();
        let tolerance = f64::from(self.control().tolerance);
        for sample in 0..schedule.samples {
            let (change, steps) = match latents {
                None => (f64::INFINITY, 0),
                Some(_) if self.word(schedule.depths, sample) == 0 => continue,
                Some([latent, next]) => {
                    let own = sample * latent.shape.elements()..(sample + 1) * latent.shape.elements();
                    let mut moved = 0.0;
                    let mut size = 0.0;
                    for index in own {
                        let new = self.buffers[next.buffer.0][index];
                        moved += (new - std::mem::replace(&mut self.buffers[latent.buffer.0][index], new)).powi(2);
                        size += new * new;
                    }
                    (if moved == 0.0 { 0.0 } else { (moved / size).sqrt() }, self.word(estimate.depths, sample) + 1)
                }
            };
            let runs = steps == 0 || change > tolerance;
            self.put(schedule.depths, sample, runs.into());
            self.put(estimate.difficulty.buffer, sample, change);
            self.put(estimate.depths, sample, steps as f64);
            self.put(
                estimate.status,
                sample,
                (if runs { Status::OutOfReach } else { Status::Allocated } as u32).into(),
            );
        }
    }

    pub(super) fn carry(&mut self, &Carry { fresh, difficulty, allowances, remaining, totals }: &Carry) {
        let schedule = self.schedule();
        let control = self.control();
        let each = fresh.shape.elements();
        let held =
            |memory: &Self, buffer: usize, index: usize| memory.buffers[buffer].get(index).copied().unwrap_or(0.0);
        for index in 0..schedule.samples * each {
            let [fresh, last] = [fresh, difficulty].map(|tensor| held(self, tensor.buffer.0, index));
            self.put(difficulty.buffer, index, carry::difficulty(&control, fresh, last));
        }
        for sample in 0..schedule.samples {
            let weight = self.buffers[difficulty.buffer.0][sample * each..][..schedule.grid.count()].iter().sum();
            let mut ledger = Ledger {
                remaining: held(self, remaining.0, sample) as u32,
                total: held(self, totals.0, sample) as f32,
            };
            self.put(allowances, sample, ledger.spend(&control, weight, schedule.grid.count() * schedule.steps).into());
            self.put(remaining, sample, ledger.remaining.into());
            self.put(totals, sample, ledger.total.into());
        }
    }
}
