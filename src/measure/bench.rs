//! The figures by which a benchmark relates the times of its rows.

use serde::Serialize;

use super::errors::Metric;
use super::matching::Saving;
use super::record::Row;
use crate::engine::Effort;

/// The uniform depth that the realised share is measured against.
pub const REFERENCE_DEPTH: usize = 4;

/// Fills in the share of the peak, the realised share and the break-even budget of the rows of one batch size.
pub fn relate(rows: &mut [Row], peak_flops: Option<f64>) {
    let own = || rows.iter().filter(|row| !row.rival && row.strategy.competes() && !row.on_windows);
    let refine_ms = |row: &Row| Some(row.timed.as_ref()?.refine_ms);
    let reference = own().find(|row| matches!(row.strategy.effort, Effort::Uniform(REFERENCE_DEPTH)));
    let ms_a_step = reference.and_then(refine_ms).map(|ms| ms / REFERENCE_DEPTH as f64);
    let budgets = own().filter(|row| row.policy.is_some());
    let line = fit(&Vec::from_iter(budgets.filter_map(|row| Some([row.budget, refine_ms(row)?]))));
    for row in rows {
        let Some(timed) = row.timed.as_mut().filter(|_| row.refine_flops > 0 && row.peer.is_none()) else { continue };
        timed.share_of_peak = peak_flops.map(|peak| row.refine_flops as f64 / (timed.refine_ms * 1e-3) / peak);
        if row.mode == "adaptive" && row.budget > 0.0 && !row.rival {
            timed.realised_share = ms_a_step.map(|ms| ms * row.budget / timed.refine_ms);
        } else if row.mode == "uniform" {
            timed.break_even_budget = line.map(|[intercept, slope]| ((timed.refine_ms - intercept) / slope).max(0.0));
        }
    }
}

/// Returns the intercept and the slope of the least-squares line through some points, if it rises.
fn fit(points: &[[f64; 2]]) -> Option<[f64; 2]> {
    let [x, y] = [0, 1].map(|axis| points.iter().map(|point| point[axis]).sum::<f64>() / points.len() as f64);
    let moment = |axis: usize| points.iter().map(|point| (point[0] - x) * (point[axis] - [x, y][axis])).sum::<f64>();
    let slope = moment(1) / moment(0);
    (moment(0) > 1e-12 && slope > 0.0).then_some([y - slope * x, slope])
}

/// A rival's [`Saving`], followed over the batch sizes. Each ratio is the rival's figure over the adaptive row's.
#[derive(Serialize)]
pub struct OverBatches {
    rival: String,
    adaptive: String,
    precision: String,
    total_flops_ratio: f64,
    speed_ups: Vec<AtBatch>,
    /// The least batch that was timed, from which on the adaptive row is faster.
    break_even_batch: Option<usize>,
}

#[derive(Serialize)]
struct AtBatch {
    batch: usize,
    total_ms_ratio: f64,
}

/// `batches` has the same rows at each batch size. A rival that no row matches is left out.
pub fn over_batches(batches: &[&[Row]], metric: Metric) -> Vec<OverBatches> {
    let of_rival = |(place, rival): (usize, &Row)| {
        let saving = Saving::against(rival, batches[0], metric);
        let adaptive = saving.adaptive.filter(|_| saving.found.is_some_and(|found| found.matched))?;
        let index = batches[0].iter().position(|row| !row.rival && row.label == adaptive)?;
        let at_batch = |rows: &&[Row]| {
            let batch = rows[index].timed.as_ref()?.batch;
            Some(AtBatch { batch, total_ms_ratio: rows[place].ms()? / rows[index].ms()? })
        };
        let mut speed_ups = Vec::from_iter(batches.iter().filter_map(at_batch));
        speed_ups.sort_by_key(|one| one.batch);
        let faster = speed_ups.iter().rev().take_while(|one| one.total_ms_ratio > 1.0);
        Some(OverBatches {
            rival: rival.label.clone(),
            adaptive,
            precision: rival.timed.as_ref()?.setting.precision.clone(),
            total_flops_ratio: saving.total_flops_ratio?,
            break_even_batch: faster.last().map(|one| one.batch),
            speed_ups,
        })
    };
    batches[0].iter().enumerate().filter(|(_, row)| row.stands_for_rival).filter_map(of_rival).collect()
}
