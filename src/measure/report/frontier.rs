//! The strategies as points on the page's charts.

use super::chart::UNORDERED;
use super::{Chart, Point, Section};
use crate::measure::figures::flop_unit;

/// One strategy's figures for one sample.
pub struct Standing {
    /// The label in a command's table, such as `learned b=0.5, pooled`.
    pub label: String,
    pub rival: bool,
    pub steps: f64,
    pub error: Option<f64>,
    pub flops: f64,
    pub ms: Option<f64>,
}

impl Standing {
    /// What its line has in common, and what sets it apart there.
    fn series_and_tag(&self) -> (String, String) {
        if self.rival && self.steps == 0.0 {
            return (UNORDERED.into(), String::new());
        }
        if self.rival || self.label == "base" {
            return (if self.rival { "rival models" } else { "uniform" }.into(), format!("K={}", self.steps));
        }
        let (kind, rest) = self.label.split_once(' ').unwrap_or((&self.label, ""));
        let (tag, manner) = rest.split_at(rest.find(',').unwrap_or(rest.len()));
        (format!("{kind}{manner}"), tag.into())
    }
}

impl Section {
    /// Error against FLOPs and against time or, where nothing has an error, time against FLOPs.
    pub fn of(title: String, note: String, mut standings: Vec<Standing>) -> Self {
        standings.sort_by_key(|standing| standing.rival);
        let largest = standings.iter().map(|standing| standing.flops).fold(0.0, f64::max);
        let (unit, size) = flop_unit(largest as u64);
        type Axis<'a> = (&'a str, &'a dyn Fn(&Standing) -> Option<f64>);
        let flops: Axis<'_> = (&format!("{unit} a sample"), &|standing| Some(standing.flops / size));
        let time: Axis<'_> = ("ms a sample", &|standing| standing.ms);
        let error: Axis<'_> = ("relative L2 error, %", &|standing| Some(100.0 * standing.error?));
        let chart = |(across, up): (Axis<'_>, Axis<'_>)| {
            let point = |standing: &Standing| {
                let (series, tag) = standing.series_and_tag();
                Some(Point { series, tag, order: standing.steps, across: across.1(standing)?, up: up.1(standing)? })
            };
            Chart { across: across.0.into(), up: up.0.into(), points: standings.iter().filter_map(point).collect() }
        };
        let scored = standings.iter().any(|standing| standing.error.is_some());
        let pairs = if scored { vec![(flops, error), (time, error)] } else { vec![(flops, time)] };
        Self { title, note, charts: pairs.into_iter().map(chart).collect() }
    }
}
