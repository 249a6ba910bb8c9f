//! Rows as the page's charts: error against cost, and error and work against time.

use maud::{Markup, html};

use super::chart::{self, Chart, Point, RIVALS};
use crate::measure::errors::{Metric, Sums};
use crate::measure::figures::flop_unit;
use crate::measure::record::Row;
use crate::measure::tally::Work;

/// A longer rollout's lines are thinned.
const MAX_CORNERS: usize = 256;

pub struct Section {
    title: String,
    note: String,
    charts: Vec<Chart>,
}

type Axis<'a, T> = (&'a str, &'a dyn Fn(&T) -> Option<f64>);

impl Section {
    /// Charts error against FLOPs and against time or, where nothing has an error, time against FLOPs.
    pub fn against_cost(title: String, note: String, rows: &[Row], metric: Metric) -> Self {
        let mut rows = Vec::from_iter(rows.iter().filter(|row| row.work.predictions > 0.0));
        rows.sort_by_key(|row| row.rival);
        let (unit, size) = flop_unit(rows.iter().map(|row| row.work.flops() as u64).max().unwrap_or(0));
        let flops: Axis<'_, Row> = (&format!("{unit} a sample"), &|row| Some(row.flops()? / size));
        let time: Axis<'_, Row> = ("ms a sample", &Row::ms);
        let error: Axis<'_, Row> = (&heading(metric), &|row| charted(metric, &row.errors.held_out));
        let chart = |(across, up): (Axis<'_, Row>, Axis<'_, Row>)| {
            let point = |row: &&Row| {
                let (series, tag) = series_and_tag(row);
                Some(Point { series, tag: Some(tag), across: across.1(row)?, up: up.1(row)? })
            };
            let points = rows.iter().filter(|row| row.peer.is_none() || across.0 == time.0).filter_map(point).collect();
            Chart { across: across.0.into(), up: up.0.into(), points, channel: None }
        };
        let is_scored = rows.iter().any(|row| error.1(row).is_some());
        let pairs = if is_scored { vec![(flops, error), (time, error)] } else { vec![(flops, time)] };
        Self { title, note, charts: pairs.into_iter().map(chart).collect() }
    }

    /// Charts the error and the FLOPs of each frame of some rows' rollouts.
    pub fn against_time(note: String, rows: &[&Row], metric: Metric) -> Self {
        let (unit, size) = flop_unit(rows.iter().map(|row| row.work.flops() as u64).max().unwrap_or(0));
        let work: Axis<'_, (Sums, Work)> = (&format!("{unit} a sample"), &|(_, work)| Some(work.flops() / size));
        let error: Axis<'_, (Sums, Work)> =
            (&heading(metric), &|(sums, _)| charted(metric, std::slice::from_ref(sums)));
        let chart = |(name, figure): Axis<'_, (Sums, Work)>| {
            let mut points = Vec::new();
            for (row, details) in rows.iter().filter_map(|row| Some((row, row.details.as_ref()?))) {
                let frames = (1..).zip(&details.by_frame).step_by(details.by_frame.len() / MAX_CORNERS + 1);
                points.extend(frames.filter_map(|(frame, sums)| {
                    Some(Point { series: row.label.clone(), tag: None, across: f64::from(frame), up: figure(sums)? })
                }));
            }
            Chart { across: "frame".into(), up: name.into(), points, channel: None }
        };
        Self { title: "Over time".into(), note, charts: [error, work].map(chart).into() }
    }

    pub fn html(&self) -> Markup {
        html! { h2 { (self.title) } p.note { (self.note) } (chart::figures(&self.charts)) }
    }
}

fn heading(metric: Metric) -> String {
    format!("{}{}", metric.name(), if metric.has_units() { "" } else { ", %" })
}

fn charted(metric: Metric, draws: &[Sums]) -> Option<f64> {
    Some(metric.of(draws)? * if metric.has_units() { 1.0 } else { 100.0 })
}

/// Splits a label such as `learned b=0.5, pooled` into what the row's line has in common, and what sets it apart there.
fn series_and_tag(row: &Row) -> (String, String) {
    if row.stands_for_rival {
        return (RIVALS.into(), row.peer.iter().fold(row.model.clone(), |name, peer| format!("{name} in {peer}")));
    }
    let (owner, label) = row.label.split_at(if row.rival { row.model.len() + ", ".len() } else { 0 });
    let (kind, rest) = label.split_once(' ').unwrap_or(("uniform", "K=0"));
    let (tag, manner) = rest.split_at(rest.find(',').unwrap_or(rest.len()));
    (format!("{owner}{kind}{manner}"), tag.into())
}
