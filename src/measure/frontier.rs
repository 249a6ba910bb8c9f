//! The dense frontier: the least cost at which a network that refines nothing adaptively reaches each error.
//!
//! It is the rivals' lower convex hull in the logarithms of error and cost. It is interpolated, and never extrapolated.

use serde::Serialize;

use super::errors::{Metric, Sums};
use super::matching::{Cost, Ratio, SECOND_METRICS, least};
use super::record::Row;
use super::verdict::{SpeedUp, Verdict};

/// Picks the validation draws of a row, or the held-out ones.
type Part = fn(&Row) -> &[Sums];

#[derive(Serialize)]
pub struct Frontier {
    pub measure: Metric,
    /// The labels of each hull's corners, cheapest first.
    pub flops_hull: Vec<String>,
    pub time_hull: Vec<String>,
    pub savings: Vec<Saving>,
    /// There is none unless some adaptive row lies within the hull of times.
    pub answer: Option<Answer>,
}

#[derive(Serialize)]
pub struct Saving {
    pub adaptive: String,
    pub error: f64,
    pub increment_error: Option<f64>,
    pub flops: Matched,
    /// Each rival has its fastest runtime here. The next two take only the engine's times, and only the peers'.
    pub time: Matched,
    pub engine_time: Matched,
    pub peer_time: Matched,
}

/// What lies beyond the hull's ends is null.
#[derive(Default, Serialize)]
pub struct Matched {
    /// The frontier's cost at the adaptive row's error, over that row's own.
    pub ratio: Option<f64>,
    /// What the errors' noise makes of that ratio.
    pub interval: Option<[f64; 2]>,
    /// The two corners that this is interpolated between, cheaper first.
    pub between: Option<[String; 2]>,
    /// The frontier's error at the adaptive row's cost.
    pub error_at_equal_cost: Option<f64>,
}

/// The speed-up of the model's default effort, or else of the row that saves the most time on validation data.
#[derive(Serialize)]
pub struct Answer {
    pub verdict: Verdict,
    pub row: String,
    pub is_default: bool,
    #[serde(flatten)]
    pub time: SpeedUp,
    /// A second metric by which the row is surely slower than the frontier.
    pub disputed_by: Option<Metric>,
}

impl Frontier {
    /// There is none without a rival and an adaptive row.
    pub fn of(rows: &[Row], metric: Metric, is_default: impl Fn(&Row) -> bool) -> Option<Self> {
        let held_out: Part = |row| &row.errors.held_out;
        let scored = || rows.iter().filter(|row| row.strategy.competes() && metric.of(held_out(row)).is_some());
        let adaptive = Vec::from_iter(scored().filter(|row| !row.rival && row.strategy.is_adaptive()));
        if adaptive.is_empty() || !scored().any(|row| row.rival) {
            return None;
        }
        let hull = |cost: Cost| Hull::of(rows, metric, held_out, cost);
        let by_flops = hull(|row| row.flops().filter(|_| row.peer.is_none()));
        let by_time = hull(Row::ms);
        let in_engine = hull(|row| row.ms().filter(|_| row.peer.is_none()));
        let in_peers = hull(|row| row.ms().filter(|_| row.peer.is_some()));
        let saving = |row: &&Row| Saving {
            adaptive: row.label.clone(),
            error: metric.of(held_out(row)).expect("the row is scored"),
            increment_error: row.errors.increment_error,
            flops: by_flops.matched(row, row.flops()),
            time: by_time.matched(row, row.ms()),
            engine_time: in_engine.matched(row, row.ms()),
            peer_time: in_peers.matched(row, row.ms()),
        };

        let within = || adaptive.iter().copied().filter(|row| by_time.matched(row, row.ms()).ratio.is_some());
        let validated = Hull::of(rows, metric, |row| &row.errors.validation, Row::ms);
        let best = || least(within(), |row| Some(-validated.matched(row, row.ms()).ratio.unwrap_or(0.0)));
        let answer = within().find(|row| is_default(row)).or_else(best).and_then(|row| {
            let interval = by_time.matched(row, row.ms()).interval;
            let width = interval.map_or(0.0, |[low, high]| (high / low).ln() / 2.0);
            let time = SpeedUp::of(row, &by_time.blend_at(row)?, width, rows)?;
            let disputed_by = SECOND_METRICS.into_iter().filter(|&second| second != metric).find(|&second| {
                let matched = Hull::of(rows, second, held_out, Row::ms).matched(row, row.ms());
                time.speed_up > 1.0 && matched.interval.is_some_and(|[_, high]| high < 1.0)
            });
            let verdict = match (interval, disputed_by) {
                (None, _) => Verdict::Unproven,
                (Some(_), Some(_)) if time.doubt.is_none() => Verdict::Disputed,
                (Some(_), _) => time.verdict(),
            };
            Some(Answer { verdict, row: row.label.clone(), is_default: is_default(row), time, disputed_by })
        });
        let savings = adaptive.iter().map(saving).collect();
        Some(Self { measure: metric, flops_hull: by_flops.labels(), time_hull: by_time.labels(), savings, answer })
    }
}

struct Hull<'a> {
    /// Cost rises and error falls from each corner to the next.
    corners: Vec<Corner<'a>>,
    metric: Metric,
    part: Part,
}

/// Both figures are logarithms.
struct Corner<'a> {
    row: &'a Row,
    cost: f64,
    error: f64,
}

impl<'a> Hull<'a> {
    /// The model's own uniform rows count, since they can only make the frontier harder to beat. Its base does not.
    fn of(rows: &'a [Row], metric: Metric, part: Part, cost: Cost) -> Self {
        let dense = rows.iter().filter(|row| !row.strategy.is_adaptive() && !row.strategy.is_base());
        let corner = |row| Some(Corner { row, cost: cost(row)?.ln(), error: metric.of(part(row))?.ln() });
        let mut points = Vec::from_iter(dense.filter_map(corner));
        points.retain(|point| point.cost.is_finite() && point.error.is_finite());
        points.sort_by(|a, b| a.cost.total_cmp(&b.cost).then(a.error.total_cmp(&b.error)));
        let mut corners = Vec::<Corner<'_>>::new();
        for point in points {
            if corners.last().is_some_and(|last| last.error <= point.error) {
                continue;
            }
            let slope = |from: &Corner<'_>| (point.error - from.error) / (point.cost - from.cost);
            while let [.., before, last] = &corners[..]
                && slope(last) < slope(before)
            {
                corners.pop();
            }
            corners.push(point);
        }
        Self { corners, metric, part }
    }

    fn labels(&self) -> Vec<String> {
        self.corners.iter().map(|corner| corner.row.label.clone()).collect()
    }

    /// Finds the edge on which a figure that rises along the hull has the `known` value, with each end's weight there.
    fn edge(&self, figure: fn(&Corner<'_>) -> f64, known: f64) -> Option<[(f64, &Corner<'a>); 2]> {
        self.corners.windows(2).find_map(|ends| {
            let share = (known - figure(&ends[0])) / (figure(&ends[1]) - figure(&ends[0]));
            (0.0..=1.0).contains(&share).then(|| [(1.0 - share, &ends[0]), (share, &ends[1])])
        })
    }

    fn edge_at(&self, row: &Row) -> Option<[(f64, &Corner<'a>); 2]> {
        self.edge(|corner| -corner.error, -self.metric.of((self.part)(row))?.ln())
    }

    fn blend_at(&self, row: &Row) -> Option<[(f64, &'a Row); 2]> {
        Some(self.edge_at(row)?.map(|(weight, corner)| (weight, corner.row)))
    }

    fn matched(&self, row: &Row, cost: Option<f64>) -> Matched {
        let Some(cost) = cost else { return Matched::default() };
        let at_cost = self.edge(|corner| corner.cost, cost.ln());
        let error_at_equal_cost =
            at_cost.map(|ends| ends.iter().map(|(weight, end)| weight * end.error).sum::<f64>().exp());
        let Some(ends) = self.edge_at(row) else { return Matched { error_at_equal_cost, ..Matched::default() } };
        let ratio = ends.iter().map(|(weight, end)| weight * end.cost).sum::<f64>().exp() / cost;
        // On a flat frontier, a little doubt about the errors is much doubt about the cost.
        let [(_, cheaper), (_, dearer)] = ends;
        let slope = (dearer.cost - cheaper.cost) / (dearer.error - cheaper.error);
        let blend = ends.map(|(weight, end)| (weight, (self.part)(end.row)));
        let errors = Ratio::to_blend(self.metric, (self.part)(row), &blend).and_then(|ratio| ratio.interval);
        Matched {
            ratio: Some(ratio),
            interval: errors.map(|[low, high]| [ratio * high.powf(slope), ratio * low.powf(slope)]),
            between: Some(ends.map(|(_, end)| end.row.label.clone())),
            error_at_equal_cost,
        }
    }
}
