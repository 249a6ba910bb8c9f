//! The GPU's multiply-add ceiling, from `kernels/peak.cu`.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::Stopwatch;
use super::args::{BLOCK_THREADS, PeakArgs};
use super::gpu::{Allocation, Gpu, LaunchShape};
use crate::error::Result;
use crate::options::Precision;

/// Long enough for the launch not to count and the clocks to rise.
const LEAST_MS: f64 = 40.0;

/// The best rate over launches of doubling length, in FLOP/s.
pub(super) fn measure(gpu: &Gpu, stream: &Arc<CudaStream>, stopwatch: &Stopwatch, precision: Precision) -> Result<f64> {
    let shape = LaunchShape { blocks: 2 * gpu.multiprocessors, threads: BLOCK_THREADS, shared_bytes: 0 };
    let threads = shape.blocks * shape.threads;
    let flops_a_round = match precision {
        Precision::F16 => threads / 32 * 8 * (2 * 16 * 8 * 16),
        Precision::F32 => threads * 64 * 2,
    };
    let (sink, mut best) = (Allocation::new(stream, threads * size_of::<f32>())?, 0.0_f64);
    for rounds in (0..28).map(|power| 1 << power) {
        let launch =
            gpu.launch(&format!("peak_{precision}"), shape, &PeakArgs { sink: sink.address, rounds, unused: 0 })?;
        // SAFETY: the sink has a float for each thread, and timing waits for the launch.
        let ms = stopwatch.time(stream, || unsafe { launch.enqueue(stream) })?;
        best = best.max(flops_a_round as f64 * f64::from(rounds) / (ms * 1e-3));
        if ms >= LEAST_MS {
            break;
        }
    }
    Ok(best)
}
