//! Where one prediction's time goes, by stage and by kernel.

use serde::Serialize;
use serde_json::{Value, json};

use super::times::{Times, repeat};
use crate::backend::{Ceilings, Conditions};
use crate::compile::cost::Load;
use crate::compile::program::{Kernel, MainOp, Phase, Work};
use crate::domain::Extent;
use crate::engine::{Engine, Request};
use crate::error::Result;

/// One kernel, or the sum of several.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Line {
    pub stage: String,
    #[serde(flatten)]
    pub kernel: Option<KernelName>,
    pub ms: f64,
    /// The share of the sum of all kernels' times.
    pub share_of_time: f64,
    pub launches: usize,
    pub convolutions: usize,
    /// The FLOPs on the active patches' own cells; with halos and rings; and as the device runs them.
    pub useful_flops: u64,
    pub flops: u64,
    pub executed_flops: u64,
    pub bytes: u64,
    /// The rate of the executed FLOPs.
    pub flops_per_s: f64,
    pub bytes_per_s: f64,
    pub share_of_peak_flops: Option<f64>,
    pub share_of_peak_bytes: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct KernelName {
    /// No two kernels of a stage have the same.
    pub name: String,
    /// The shape of one sample's output, after a convolution's taps and input channels.
    pub shape: Option<String>,
    pub method: String,
    pub working_blocks: Option<usize>,
}

#[derive(Debug, Serialize)]
pub struct Profile {
    #[serde(flatten)]
    pub ceilings: Option<Ceilings>,
    /// The time of whole predictions, taken apart from the kernels.
    pub total_ms: f64,
    pub kernel_ms: f64,
    /// The share of the refinement that the estimator, scheduling, gather and blend take.
    pub overhead_share: Option<f64>,
    /// How many patches have each depth, from 0 up.
    pub depth_histogram: Vec<usize>,
    pub refinement: Line,
    pub stages: Vec<Line>,
    pub kernels: Vec<Line>,
    pub warnings: Vec<String>,
}

impl Line {
    fn sum<'a>(stage: &str, lines: impl IntoIterator<Item = &'a Self>, ceilings: Option<Ceilings>) -> Self {
        let mut sum = Self { stage: stage.to_owned(), ..Self::default() };
        for line in lines {
            sum.ms += line.ms;
            sum.share_of_time += line.share_of_time;
            sum.launches += line.launches;
            sum.convolutions += line.convolutions;
            sum.useful_flops += line.useful_flops;
            sum.flops += line.flops;
            sum.executed_flops += line.executed_flops;
            sum.bytes += line.bytes;
        }
        sum.with_rates(ceilings)
    }

    fn with_rates(self, ceilings: Option<Ceilings>) -> Self {
        let rate = |amount: u64| if self.ms > 0.0 { amount as f64 / (self.ms * 1e-3) } else { 0.0 };
        let flops_per_s = rate(self.executed_flops);
        let bytes_per_s = rate(self.bytes);
        Self {
            flops_per_s,
            bytes_per_s,
            share_of_peak_flops: ceilings.map(|peak| flops_per_s / peak.flops),
            share_of_peak_bytes: ceilings.map(|peak| bytes_per_s / peak.bytes),
            ..self
        }
    }
}

fn shape_of(kernel: &Kernel, dimensions: usize) -> Option<String> {
    let fused = kernel.layers().first()?;
    let sides = |extent: Extent| Vec::from_iter(extent[3 - dimensions..].iter().map(usize::to_string)).join("x");
    let output = format!("{} on {}", fused.shape.channels, sides(fused.shape.extent));
    Some(match &fused.main_op {
        MainOp::Conv(conv) => format!("{}, {} to {output}", sides(conv.geometry.kernel), conv.geometry.inputs),
        _ => output,
    })
}

impl Profile {
    /// Medians over many rounds, after a warm-up. `tick` gets the share of the work that is done.
    pub fn measure(
        engine: &mut Engine,
        request: &Request<'_>,
        rounds: Option<usize>,
        tick: impl Fn(f64),
    ) -> Result<Self> {
        // A batch that does not fit is refused here, where a prediction would run it in pieces.
        let (slot, program) = engine.planned(request)?;
        let ceilings = engine.backend().ceilings()?;
        let prediction = engine.predict(request)?;
        let mut totals = Vec::new();
        let mut series = Vec::new();
        repeat(rounds, tick, || {
            totals.push(engine.time(request, Conditions::default())?.total_ms);
            series.push(engine.time_kernels(request)?);
            Ok(())
        })?;
        let median = |kernel: usize| Times::from_iter(series.iter().map(|times| times[kernel])).median();
        let times = Vec::from_iter((0..series[0].len()).map(median));
        let kernel_ms: f64 = times.iter().sum();
        let dimensions = prediction.field.shape().len() - 2;

        let depths = prediction.steps.values();
        let load = Load { program: &program, depths };
        let weight_bytes = engine.precision().bytes();
        let mut kernels = Vec::new();
        for (index, execution) in engine.backend().executions(slot, load).into_iter().enumerate() {
            let kernel = &program.kernels[index];
            let ms = times[index];
            let cost = load.cost(kernel, weight_bytes);
            let repeats = load.repeats(kernel);
            let passes =
                if kernel.phase == Phase::Steps { depths.iter().max().map_or(0, |&most| most as usize) } else { 1 };
            let name = KernelName {
                name: program.distinct_name(index),
                shape: shape_of(kernel, dimensions),
                method: execution.method,
                working_blocks: execution.working_blocks,
            };
            let line = Line {
                stage: kernel.phase.to_string(),
                kernel: Some(name),
                ms,
                share_of_time: if kernel_ms > 0.0 { ms / kernel_ms } else { 0.0 },
                launches: passes * execution.launches,
                convolutions: passes * kernel.convolutions(),
                useful_flops: cost.useful_flops,
                flops: cost.flops,
                executed_flops: execution.flops.map_or(cost.flops, |flops| (flops as f64 * repeats) as u64),
                bytes: cost.bytes,
                ..Line::default()
            };
            kernels.push(line.with_rates(ceilings));
        }

        let refinement = Line::sum("refinement", &kernels[program.refinement_start..], ceilings);
        let overheads = [Phase::Estimator, Phase::Schedule, Phase::Gather, Phase::Blend];
        let is_overhead = |kernel: &Kernel| {
            overheads.contains(&kernel.phase) || matches!(kernel.work, Work::Settle(_) | Work::Schedule(_))
        };
        let overhead = program.kernels.iter().zip(&kernels).filter(|(kernel, _)| is_overhead(kernel));
        let mut depth_histogram = vec![0; 1 + depths.iter().max().map_or(0, |&depth| depth as usize)];
        depths.iter().for_each(|&depth| depth_histogram[depth as usize] += 1);
        Ok(Self {
            ceilings,
            total_ms: Times::from_iter(totals).median(),
            kernel_ms,
            overhead_share: (refinement.ms > 0.0)
                .then(|| overhead.fold(0.0, |sum, (_, line)| sum + line.ms) / refinement.ms),
            depth_histogram,
            refinement,
            stages: kernels
                .chunk_by(|a, b| a.stage == b.stage)
                .map(|run| Line::sum(&run[0].stage, run, ceilings))
                .collect(),
            kernels,
            warnings: prediction.warnings,
        })
    }

    /// Chrome's trace format, which Perfetto opens: the stages on one track and the kernels on another, end to end.
    pub fn trace(&self) -> Value {
        let mut events = Vec::new();
        for (track, (title, lines)) in (1..).zip([("stages", &self.stages), ("kernels", &self.kernels)]) {
            events.push(json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": { "name": title } }));
            // Whole nanoseconds with one between, so that rounding cannot make neighbours overlap.
            let mut start = 0.0;
            for line in lines {
                let name = line.kernel.as_ref().map_or(&line.stage, |kernel| &kernel.name);
                let length = (line.ms * 1e6).round();
                events.push(json!({
                    "ph": "X", "name": name, "cat": line.stage, "pid": 1, "tid": track,
                    "ts": start / 1e3, "dur": (length - 1.0).max(0.0) / 1e3, "args": line,
                }));
                start += length;
            }
        }
        json!({ "traceEvents": events })
    }
}
