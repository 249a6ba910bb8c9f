//! The GPU's ceilings: multiply-adds from `kernels/peak.cu`, and the bandwidth of a copy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;

use super::args::{BLOCK_THREADS, PeakArgs};
use super::gpu::{Allocation, Gpu, LaunchShape};
use super::stopwatch::Stopwatch;
use crate::domain::Precision;
use crate::error::Result;

/// Long enough for the launch not to count and the clocks to rise.
const LONG_ENOUGH: Duration = Duration::from_millis(40);

/// The bytes read and written in a second by a copy that is too large for the L2 cache.
pub fn bytes(gpu: &Gpu, stream: &Arc<CudaStream>, stopwatch: &Stopwatch) -> Result<f64> {
    let size = 4 * gpu.cache_bytes;
    let source = Allocation::new(stream, size)?;
    let mut target = Allocation::new(stream, size)?;
    let mut copy = || stopwatch.time(stream, || Ok(stream.memcpy_dtod(&source.bytes, &mut target.bytes)?));
    let least_ms = (0..4).try_fold(f64::INFINITY, |least, _| copy().map(|ms| least.min(ms)))?;
    Ok(2.0 * size as f64 / (least_ms * 1e-3))
}

/// The best rate over launches of doubling length, in FLOP/s. bf16 has the rate of f16.
pub fn flops(gpu: &Gpu, stream: &Arc<CudaStream>, stopwatch: &Stopwatch, precision: Precision) -> Result<f64> {
    let shape = LaunchShape { blocks: 2 * gpu.multiprocessors, threads: BLOCK_THREADS, shared_bytes: 0 };
    let threads = shape.blocks * shape.threads;
    let (kernel, flops_a_round) = match precision {
        Precision::F16 | Precision::Bf16 => ("peak_f16", threads / 32 * 8 * (2 * 16 * 8 * 16)),
        Precision::F32 => ("peak_f32", threads * 64 * 2),
    };
    let sink = Allocation::new(stream, threads * size_of::<f32>())?;
    let mut best = 0.0_f64;
    for rounds in (0..28).map(|power| 1 << power) {
        let launch = gpu.launch(kernel, shape, &PeakArgs { sink: sink.address, rounds, unused: 0 })?;
        let start = Instant::now();
        // SAFETY: the sink has a float for each thread, and timing waits for the launch.
        let ms = stopwatch.time(stream, || unsafe { launch.enqueue(stream) })?;
        best = best.max(flops_a_round as f64 * f64::from(rounds) / (ms * 1e-3));
        if rounds > 1 && start.elapsed() >= LONG_ENOUGH {
            break;
        }
    }
    Ok(best)
}
