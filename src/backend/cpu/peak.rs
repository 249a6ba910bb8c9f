//! The CPU's ceilings, on every thread at once: independent chains of FMAs in registers, and a sweep of memory.

use std::hint::black_box;
use std::time::Instant;

use pulp::{Simd, WithSimd};
use rayon::ThreadPool;
use rayon::prelude::*;

use super::simd::Isa;

/// Enough to hide the latency of two FMA units, and few enough for sixteen registers.
const CHAINS: usize = 12;
const ROUNDS: usize = 20_000;
const WINDOWS: usize = 30;
const WINDOW_SECONDS: f64 = 0.01;

/// The best of several windows of time, in FLOP/s. The threads never sleep between windows, since a system often wakes
/// two of them on one core and takes a while to part them.
pub fn flops(isa: Isa, pool: &ThreadPool) -> f64 {
    let start = Instant::now();
    let finished = pool.broadcast(|_| {
        let mut runs = [0_usize; WINDOWS];
        loop {
            isa.dispatch(Chains);
            let Some(count) = runs.get_mut((start.elapsed().as_secs_f64() / WINDOW_SECONDS) as usize) else {
                return runs;
            };
            *count += 1;
        }
    });
    let most = (0..WINDOWS).map(|window| finished.iter().map(|runs| runs[window]).sum()).fold(1, usize::max);
    (most * 2 * CHAINS * ROUNDS * isa.lanes()) as f64 / WINDOW_SECONDS
}

/// Memory that no cache can hold.
pub struct Sweep(Vec<u64>);

impl Default for Sweep {
    fn default() -> Self {
        Self(vec![0; (512 << 20) / size_of::<u64>()])
    }
}

impl Sweep {
    /// Reads and writes all of it, which empties the caches. Returns the bytes moved in a second.
    pub fn run(&mut self) -> f64 {
        let start = Instant::now();
        self.0.par_chunks_mut(1 << 18).for_each(|words| words.iter_mut().for_each(|word| *word += 1));
        2.0 * size_of_val(self.0.as_slice()) as f64 / start.elapsed().as_secs_f64()
    }
}

struct Chains;

impl WithSimd for Chains {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let factor = simd.splat_f32s(black_box(0.731));
        let term = simd.splat_f32s(black_box(0.297));
        let mut sums = black_box([term; CHAINS]);
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(*sum, factor, term);
            }
        }
        let mut total = term;
        for sum in sums {
            total = simd.add_f32s(total, sum);
        }
        black_box(total);
    }
}
