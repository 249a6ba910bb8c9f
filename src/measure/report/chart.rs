//! Error against cost, with a line for each way of refining.

use maud::{Markup, PreEscaped, html};
use plotters::coord::combinators::BindKeyPoints;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{COLOURS, legend};

pub struct Chart {
    /// What each axis measures, with its unit.
    pub across: String,
    pub up: String,
    pub points: Vec<Point>,
}

/// The series of unrelated networks, which no line joins.
pub const UNORDERED: &str = "dense rivals";

pub struct Point {
    pub series: String,
    /// Shown beside the point.
    pub tag: String,
    /// A line joins its points in this order.
    pub order: f64,
    pub across: f64,
    pub up: f64,
}

/// Charts side by side, under one legend.
pub fn figures(charts: &[Chart]) -> Markup {
    let mut series = Vec::new();
    for point in charts.iter().flat_map(|chart| &chart.points) {
        series.extend(Some(point.series.as_str()).filter(|name| !series.contains(name)));
    }
    html! {
        (legend(series.iter().copied().enumerate()))
        div.charts {
            @for chart in charts {
                figure role="img" aria-label={ (chart.up) " against " (chart.across) } {
                    (PreEscaped(chart.svg(&series).expect("drawing to a string cannot fail")))
                }
            }
        }
    }
}

/// Round values within a positive range, the roundest that give at least four. A narrow range has even steps.
fn ticks(low: f64, high: f64) -> Vec<f64> {
    let within = |all: Vec<f64>| Vec::from_iter(all.into_iter().filter(|tick| (low..=high).contains(tick)));
    let decades = (low.log10().floor() as i32..=high.log10().ceil() as i32).map(|power| 10_f64.powi(power));
    let by_decade =
        |leads: &[f64]| Vec::from_iter(decades.clone().flat_map(|decade| leads.iter().map(move |lead| lead * decade)));
    let unit = 10_f64.powf((high - low).log10().floor());
    let even = |step: f64| Vec::from_iter((0..=50).map(|index| ((low / step).floor() + f64::from(index)) * step));
    let steps = [2.0, 1.0, 0.5, 0.2].map(|lead| even(lead * unit));
    let mut choices = [by_decade(&[1.0]), by_decade(&[1.0, 2.0, 5.0])].into_iter().chain(steps).map(within);
    choices.find(|ticks| ticks.len() >= 4).unwrap_or(vec![low, high])
}

fn label(value: &f64) -> String {
    // Rounding drops the noise of binary fractions.
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(*value);
    if rounded != 0.0 && !(1e-4..1e6).contains(&rounded) { format!("{rounded:e}") } else { rounded.to_string() }
}

impl Chart {
    /// The cost starts at zero, and the other axis is logarithmic.
    fn svg(&self, series: &[&str]) -> Result<String, Box<dyn std::error::Error>> {
        let mut shown =
            Vec::from_iter(self.points.iter().filter(|point| point.up.is_normal() && point.across.is_finite()));
        shown.sort_by(|a, b| a.order.total_cmp(&b.order));
        let Some(high) = shown.iter().map(|point| point.up).reduce(f64::max) else { return Ok(String::new()) };
        let low = shown.iter().map(|point| point.up).fold(high, f64::min);
        let right = 1.1 * shown.iter().map(|point| point.across).fold(1e-9, f64::max);
        let margin = (high / low).max(2.0).powf(0.08);
        let (low, high) = (low / margin, high * margin);

        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, (480, 300)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(8)
            .x_label_area_size(42)
            .y_label_area_size(74)
            .build_cartesian_2d(0.0..right, (low..high).log_scale().with_key_points(ticks(low, high)))?;
        chart
            .configure_mesh()
            .x_labels(6)
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .label_style(("sans-serif", 17))
            .x_label_formatter(&label)
            .y_label_formatter(&label)
            .x_desc(&self.across)
            .y_desc(&self.up)
            .draw()?;
        for (index, name) in series.iter().enumerate() {
            let [_, red, green, blue] = COLOURS[index % COLOURS.len()].to_be_bytes();
            let (colour, own) = (RGBColor(red, green, blue), shown.iter().filter(|point| point.series == *name));
            let line = Vec::from_iter(own.clone().map(|point| (point.across, point.up)));
            chart.draw_series((*name != UNORDERED).then(|| PathElement::new(line, colour.stroke_width(2))))?;
            // Neighbouring series put their tags on opposite sides, and a crowded chart has them for two alone.
            let (offset, side) = if index % 2 == 0 { ((6, -16), HPos::Left) } else { ((-5, 6), HPos::Right) };
            let font = ("sans-serif", 15).into_font().color(&colour).pos(Pos::new(side, VPos::Top));
            chart.draw_series(own.map(|point| {
                let tag = if index < 2 || series.len() < 4 { point.tag.clone() } else { String::new() };
                EmptyElement::at((point.across, point.up))
                    + Circle::new((0, 0), 4, colour.filled())
                    + Text::new(tag, offset, font.clone())
            }))?;
        }
        area.present()?;
        drop((chart, area));
        Ok(svg)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_over_decades_and_within_one() {
        let labels = |low, high| Vec::from_iter(ticks(low, high).iter().map(label)).join(" ");
        assert_eq!(labels(5e-6, 0.02), "1e-5 0.0001 0.001 0.01");
        assert_eq!(labels(0.9, 12.0), "1 2 5 10");
        assert_eq!(labels(0.0021, 0.0041), "0.0025 0.003 0.0035 0.004");
        assert_eq!(labels(0.079, 0.122), "0.08 0.09 0.1 0.11 0.12");
    }
}
