//! A benchmark's rivals, each beside the cheapest adaptive row whose error is no greater.

use serde::Serialize;

use super::record::Row;

/// Each ratio is the rival's figure over the adaptive row's.
#[derive(Serialize)]
pub struct Match {
    pub rival: String,
    pub adaptive: String,
    pub precision: String,
    pub total_flops_ratio: f64,
    pub speed_ups: Vec<SpeedUp>,
    /// The least batch that was timed, from which on the adaptive row is faster.
    pub break_even_batch: Option<usize>,
}

#[derive(Serialize)]
pub struct SpeedUp {
    pub batch: usize,
    pub total_ms_ratio: f64,
}

/// `rows` are those of one precision, batch size after batch size. A rival that no row matches is left out.
pub fn matches(rows: &[Row]) -> Vec<Match> {
    let mut batches = Vec::from_iter(rows.chunk_by(|a, b| a.batch == b.batch));
    batches.sort_by_key(|rows| rows[0].batch);
    let Some(largest) = batches.last() else { return Vec::new() };
    let of_rival = |(place, rival): (usize, &Row)| {
        let as_good =
            |row: &Row| row.policy.is_some() && row.error.zip(rival.error).is_some_and(|(own, other)| own <= other);
        let (index, adaptive) =
            largest.iter().enumerate().filter(|one| as_good(one.1)).min_by_key(|one| one.1.total_flops)?;
        let speed_up = |rows: &&[Row]| SpeedUp {
            batch: rows[0].batch,
            total_ms_ratio: rows[place].total_ms / rows[index].total_ms,
        };
        let speed_ups = Vec::from_iter(batches.iter().map(speed_up));
        Some(Match {
            rival: rival.label.clone(),
            adaptive: adaptive.label.clone(),
            precision: rival.setting.precision.clone(),
            total_flops_ratio: rival.total_flops as f64 / adaptive.total_flops as f64,
            break_even_batch: speed_ups
                .iter()
                .rev()
                .take_while(|one| one.total_ms_ratio > 1.0)
                .last()
                .map(|one| one.batch),
            speed_ups,
        })
    };
    largest.iter().enumerate().filter(|one| one.1.rival).filter_map(of_rival).collect()
}
