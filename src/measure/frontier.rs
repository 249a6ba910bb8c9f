//! The dense frontier: the least cost at which a network that refines nothing adaptively reaches each error.
//!
//! It is the rivals' lower convex hull in the logarithms of error and cost. It is interpolated, and never extrapolated.

use serde::Serialize;

use super::answer::Errors;

/// One way of predicting a frame.
pub struct Competitor {
    pub label: String,
    pub kind: Kind,
    pub errors: Errors,
    pub flops: f64,
    pub ms: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Rival,
    /// The model's own base alone, which is not on the frontier.
    Base,
    /// The model's own weights at one depth. They can only make the frontier harder to beat.
    Uniform,
    Adaptive,
}

#[derive(Serialize)]
pub struct Comparison {
    /// The labels of each hull's corners, cheapest first.
    pub flops_hull: Vec<String>,
    pub time_hull: Vec<String>,
    pub savings: Vec<Saving>,
}

#[derive(Serialize)]
pub struct Saving {
    pub adaptive: String,
    pub increment_error: f64,
    pub flops: Matched,
    pub time: Matched,
}

/// What lies beyond the hull's ends is null.
#[derive(Default, Serialize)]
pub struct Matched {
    /// The frontier's cost at the adaptive row's error, over that row's own.
    pub ratio: Option<f64>,
    /// The two corners that this is interpolated between, cheaper first.
    pub between: Option<[String; 2]>,
    /// The frontier's increment error at the adaptive row's cost.
    pub error_at_equal_cost: Option<f64>,
}

impl Comparison {
    /// There is none without a rival and an adaptive row.
    pub fn of(all: &[Competitor]) -> Option<Self> {
        let scored = || all.iter().filter_map(|one| Some((one, one.errors.increment?)));
        let dense = || scored().filter(|(one, _)| matches!(one.kind, Kind::Rival | Kind::Uniform));
        let by_flops = Hull::of(dense().map(|(one, error)| (one.label.as_str(), one.flops, error)));
        let by_time = Hull::of(dense().filter_map(|(one, error)| Some((one.label.as_str(), one.ms?, error))));
        let saving = |(one, error): (&Competitor, f64)| Saving {
            adaptive: one.label.clone(),
            increment_error: error,
            flops: by_flops.matched(one.flops, error),
            time: one.ms.map(|ms| by_time.matched(ms, error)).unwrap_or_default(),
        };
        let savings = Vec::from_iter(scored().filter(|(one, _)| one.kind == Kind::Adaptive).map(saving));
        let contested = !savings.is_empty() && scored().any(|(one, _)| one.kind == Kind::Rival);
        contested.then(|| Self { flops_hull: by_flops.labels(), time_hull: by_time.labels(), savings })
    }
}

/// Cost rises and error falls from each corner to the next.
pub struct Hull<'a>(Vec<Corner<'a>>);

/// Both figures are logarithms.
struct Corner<'a> {
    label: &'a str,
    cost: f64,
    error: f64,
}

impl<'a> Hull<'a> {
    /// Makes the hull of points that are each a label, a cost and an error.
    pub fn of(points: impl Iterator<Item = (&'a str, f64, f64)>) -> Self {
        let mut points =
            Vec::from_iter(points.map(|(label, cost, error)| Corner { label, cost: cost.ln(), error: error.ln() }));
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
        Self(corners)
    }

    fn labels(&self) -> Vec<String> {
        self.0.iter().map(|corner| corner.label.to_owned()).collect()
    }

    pub fn matched(&self, cost: f64, error: f64) -> Matched {
        let at_error = self.interpolate(|corner| [-corner.error, corner.cost], -error.ln());
        let at_cost = self.interpolate(|corner| [corner.cost, corner.error], cost.ln());
        Matched {
            ratio: at_error.map(|(frontier_cost, _)| frontier_cost / cost),
            between: at_error.map(|(_, labels)| labels.map(String::from)),
            error_at_equal_cost: at_cost.map(|(error, _)| error),
        }
    }

    /// `axes` gives a corner's known figure, which rises along the hull, and the figure that is sought.
    fn interpolate(&self, axes: fn(&Corner<'_>) -> [f64; 2], known: f64) -> Option<(f64, [&'a str; 2])> {
        self.0.windows(2).find_map(|edge| {
            let ([x0, y0], [x1, y1]) = (axes(&edge[0]), axes(&edge[1]));
            let sought = y0 + (y1 - y0) * (known - x0) / (x1 - x0);
            (x0..=x1).contains(&known).then(|| (sought.exp(), [edge[0].label, edge[1].label]))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hull() -> Hull<'static> {
        let beaten = [("dearer and worse", 9.0, 0.09), ("above the chord", 2.0, 0.12)];
        Hull::of([("large", 64.0, 0.02), ("small", 1.0, 0.16), ("middle", 4.0, 0.04)].into_iter().chain(beaten))
    }

    #[test]
    fn only_the_lower_convex_hull_counts() {
        assert_eq!(hull().labels(), ["small", "middle", "large"]);
    }

    #[test]
    fn cost_and_error_are_interpolated_in_their_logarithms() {
        let Matched { ratio, between, error_at_equal_cost } = hull().matched(2.0, 0.04 / 2.0_f64.sqrt());
        assert!((ratio.unwrap() - 8.0).abs() < 1e-9 && (error_at_equal_cost.unwrap() - 0.08).abs() < 1e-9);
        assert_eq!(between.unwrap(), ["middle", "large"]);
    }

    #[test]
    fn nothing_is_extrapolated() {
        for (cost, error) in [(0.5, 0.2), (100.0, 0.01)] {
            let matched = hull().matched(cost, error);
            assert_eq!((matched.ratio, matched.error_at_equal_cost), (None, None));
        }
    }
}
