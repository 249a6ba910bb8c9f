//! Sets rows against each other at matched error. A row is chosen on validation draws, and reported on held-out ones.

use serde::Serialize;

use super::errors::{Metric, Sums};
use super::record::Row;
use super::statistics::half_width;

/// A match on one metric is disputed if one of these says, by more than its noise, that the row has more error.
pub const SECOND_METRICS: [Metric; 3] = [Metric::PooledError, Metric::Mse, Metric::Error];

pub type Cost = fn(&Row) -> Option<f64>;

/// One error over another on the same draws, with its 95% interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ratio {
    pub value: f64,
    pub interval: Option<[f64; 2]>,
}

impl Ratio {
    pub fn of(metric: Metric, own: &[Sums], other: &[Sums]) -> Option<Self> {
        Self::to_blend(metric, own, &[(1.0, other)])
    }

    /// The divisor is a geometric mean of several rows' errors, each with its weight.
    pub fn to_blend(metric: Metric, own: &[Sums], others: &[(f64, &[Sums])]) -> Option<Self> {
        let mut value = 1.0;
        let mut factors = Vec::new();
        for (power, draws) in [(1.0, own)].into_iter().chain(others.iter().map(|&(weight, draws)| (-weight, draws))) {
            value *= metric.of(draws)?.powf(power);
            // All rows have the same divisors, which cancel.
            let [dividends, _] = metric.terms(draws);
            factors.push((power * metric.power(), dividends));
        }
        // Equal errors must give exactly one, which rounding might spoil.
        let is_same = factors.iter().all(|(_, dividends)| *dividends == factors[0].1);
        let value = if is_same { 1.0 } else { value };
        Some(Self { value, interval: half_width(&factors).map(|width| [value / width.exp(), value * width.exp()]) })
    }

    pub fn is_surely_at_most_one(self) -> bool {
        self.interval.is_some_and(|[_, high]| high <= 1.0)
    }

    pub fn is_surely_over_one(self) -> bool {
        self.interval.is_some_and(|[low, _]| low > 1.0)
    }
}

pub fn least<'a>(rows: impl IntoIterator<Item = &'a Row>, figure: impl Fn(&Row) -> Option<f64>) -> Option<&'a Row> {
    let known = rows.into_iter().filter_map(|row| Some((row, figure(row)?)));
    known.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(row, _)| row)
}

/// Chooses the cheapest row that surely has no more validation error than the baseline. The cheapest with merely no
/// more lies at the very edge, and would fail on other data half of the time, so it is only the second choice.
pub fn cheapest<'a>(rows: &[&'a Row], baseline: &Row, metric: Metric, cost: Cost) -> Option<&'a Row> {
    let passing = |test: fn(Ratio) -> bool| {
        let ratio = |row: &Row| Ratio::of(metric, &row.errors.validation, &baseline.errors.validation);
        least(rows.iter().copied().filter(|row| ratio(row).is_some_and(test)), cost)
    };
    passing(Ratio::is_surely_at_most_one).or_else(|| passing(|ratio| ratio.value <= 1.0))
}

pub fn most_accurate<'a>(rows: impl IntoIterator<Item = &'a Row>, metric: Metric) -> Option<&'a Row> {
    least(rows, |row| metric.of(&row.errors.validation))
}

/// How a chosen row's error compares with a baseline's, on the held-out draws.
#[derive(Clone, Serialize)]
pub struct Match {
    pub measure: Metric,
    pub error: Option<f64>,
    pub baseline_error: Option<f64>,
    pub error_ratio: Option<Ratio>,
    /// The row has no more error.
    pub matched: bool,
    /// The ratio's interval bears that out, and no second metric disputes it.
    pub holds: bool,
    pub dispute: Option<Dispute>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Dispute {
    pub measure: Metric,
    pub error_ratio: Ratio,
}

impl Match {
    pub fn of(row: &Row, baseline: &Row, metric: Metric) -> Self {
        let ratio = |metric: Metric| Ratio::of(metric, &row.errors.held_out, &baseline.errors.held_out);
        let dispute = SECOND_METRICS.into_iter().filter(|&second| second != metric).find_map(|measure| {
            Some(Dispute { measure, error_ratio: ratio(measure).filter(|ratio| ratio.is_surely_over_one())? })
        });
        let error_ratio = ratio(metric);
        Self {
            measure: metric,
            error: metric.of(&row.errors.held_out),
            baseline_error: metric.of(&baseline.errors.held_out),
            error_ratio,
            matched: error_ratio.is_some_and(|ratio| ratio.value <= 1.0),
            holds: error_ratio.is_some_and(Ratio::is_surely_at_most_one) && dispute.is_none(),
            dispute,
        }
    }
}

/// A baseline, and the adaptive row of the fewest FLOPs that matches its error.
#[derive(Serialize)]
pub struct Saving {
    pub baseline: String,
    pub adaptive: Option<String>,
    /// The baseline's FLOPs over that row's. A base alone has no refinement to compare.
    pub refine_flops_ratio: Option<f64>,
    pub total_flops_ratio: Option<f64>,
    #[serde(flatten)]
    pub found: Option<Match>,
    /// The most accurate adaptive row that has no more FLOPs than the baseline.
    pub at_equal_cost: Option<String>,
}

impl Saving {
    pub fn against(baseline: &Row, rows: &[Row], metric: Metric) -> Self {
        let adaptive = rows.iter().filter(|row| !row.rival && row.strategy.competes() && row.strategy.is_adaptive());
        let chosen = cheapest(&Vec::from_iter(adaptive.clone()), baseline, metric, Row::flops);
        let both_refine = |row: &&Row| row.refine_flops > 0 && baseline.refine_flops > 0;
        let as_cheap = adaptive.filter(|row| row.total_flops <= baseline.total_flops);
        Self {
            baseline: baseline.label.clone(),
            adaptive: chosen.map(|row| row.label.clone()),
            refine_flops_ratio: chosen
                .filter(both_refine)
                .map(|row| baseline.work.refine_flops / row.work.refine_flops),
            total_flops_ratio: chosen.map(|row| baseline.work.flops() / row.work.flops()),
            found: chosen.map(|row| Match::of(row, baseline, metric)),
            at_equal_cost: most_accurate(as_cheap, metric).map(|row| row.label.clone()),
        }
    }

    /// Returns one for each of the model's uniform rows, and for each rival.
    pub fn all(rows: &[Row], metric: Metric) -> Vec<Self> {
        let is_baseline = |row: &&Row| match row.rival {
            true => row.stands_for_rival && row.peer.is_none(),
            false => !row.strategy.is_adaptive() && !row.strategy.is_base(),
        };
        let scored = rows.iter().filter(is_baseline).filter(|row| !row.errors.all.is_empty());
        scored.map(|baseline| Self::against(baseline, rows, metric)).collect()
    }
}
