//! A chart of some lines, with a logarithmic vertical axis and tags that keep clear of each other.

use maud::{Markup, PreEscaped, html};
use plotters::coord::combinators::BindKeyPoints;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{COLOURS, legend};

/// The series of unrelated networks. No line joins them, and each gets its tag however crowded the chart is.
pub const RIVALS: &str = "rivals";
/// A tag's letters are taken to be this many pixels wide and high, which the widest common fonts need.
const LETTER: [i32; 2] = [8, 15];
const MAX_LETTERS: usize = 32;
/// A tag that lies further from its point than the first of these distances is tied to it by a line.
const DISTANCES: [i32; 9] = [6, 18, 34, 50, 66, 82, 98, 130, 162];

pub struct Chart {
    /// What each axis measures, with its unit.
    pub across: String,
    pub up: String,
    pub points: Vec<Point>,
    /// The chart is shown only while the reader picks this channel.
    pub channel: Option<usize>,
}

pub struct Point {
    pub series: String,
    /// A point without a tag is only a corner of its line.
    pub tag: Option<String>,
    pub across: f64,
    pub up: f64,
}

/// The left, top, right and bottom of something, in pixels.
type Extent = [i32; 4];

/// Sets charts side by side, under one legend.
pub fn figures(charts: &[Chart]) -> Markup {
    let mut series = Vec::new();
    for point in charts.iter().flat_map(|chart| &chart.points) {
        series.extend(Some(point.series.as_str()).filter(|name| !series.contains(name)));
    }
    html! {
        (legend(series.iter().copied().enumerate()))
        div.charts {
            @for chart in charts {
                figure role="img" aria-label={ (chart.up) " against " (chart.across) } data-channel=[chart.channel] {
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

/// Finds the nearest place for a tag that lies within the `plot`, and so off its ticks, and covers nothing `taken`.
fn place([x, y]: [i32; 2], letters: usize, plot: Extent, taken: &[Extent], distances: &[i32]) -> Option<Extent> {
    let width = LETTER[0] * letters as i32;
    let sides = [[1, -1], [1, 0], [1, 1], [-1, -1], [-1, 0], [-1, 1], [0, -1], [0, 1]];
    let beside = |distance: i32, [across, down]: [i32; 2]| {
        let left = x + across * distance.min(DISTANCES[1]) + (across - 1) * width / 2;
        let top = y + down * distance + (down - 1) * LETTER[1] / 2;
        [left, top, left + width, top + LETTER[1]]
    };
    let is_within = |own: &Extent| plot[0] <= own[0] && plot[1] <= own[1] && own[2] <= plot[2] && own[3] <= plot[3];
    let overlap = |a: &Extent, b: &Extent| a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];
    let mut places = distances.iter().flat_map(|&distance| sides.map(|side| beside(distance, side)));
    places.find(|own| is_within(own) && !taken.iter().any(|other| overlap(own, other)))
}

impl Chart {
    fn svg(&self, series: &[&str]) -> Result<String, Box<dyn std::error::Error>> {
        let mut shown =
            Vec::from_iter(self.points.iter().filter(|point| point.up.is_normal() && point.across.is_finite()));
        shown.sort_by(|a, b| a.across.total_cmp(&b.across));
        let Some(high) = shown.iter().map(|point| point.up).reduce(f64::max) else { return Ok(String::new()) };
        let low = shown.iter().map(|point| point.up).fold(high, f64::min);
        let right = 1.1 * shown.iter().map(|point| point.across).fold(1e-9, f64::max);
        let margin = (high / low).max(2.0).powf(0.15);
        let [low, high] = [low / margin, high * margin];

        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, (520, 360)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(14)
            .x_label_area_size(44)
            .y_label_area_size(82)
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
        let colour = |name: &str| {
            let index = series.iter().position(|known| *known == name).unwrap_or(0);
            let [_, red, green, blue] = COLOURS[index % COLOURS.len()].to_be_bytes();
            RGBColor(red, green, blue)
        };
        for name in series.iter().filter(|name| **name != RIVALS) {
            let line = shown.iter().filter(|point| point.series == *name).map(|point| (point.across, point.up));
            chart.draw_series([PathElement::new(Vec::from_iter(line), colour(name).stroke_width(2))])?;
        }

        shown.retain(|point| point.tag.is_some());
        shown.sort_by_key(|point| point.series != RIVALS);
        let pixels = Vec::from_iter(shown.iter().map(|point| chart.backend_coord(&(point.across, point.up))));
        let (across, down) = chart.plotting_area().get_pixel_range();
        let plot = [across.start + 2, down.start, across.end + 12, down.end - 2];
        let mut taken = Vec::from_iter(pixels.iter().map(|&(x, y)| [x - 5, y - 5, x + 5, y + 5]));
        for (point, &(x, y)) in shown.iter().zip(&pixels) {
            let colour = colour(&point.series);
            area.draw(&Circle::new((x, y), 4, colour.filled()))?;
            let tag = String::from_iter(point.tag.iter().flat_map(|tag| tag.chars()).take(MAX_LETTERS));
            let distances = if point.series == RIVALS { &DISTANCES[..] } else { &DISTANCES[..1] };
            let Some(own) = place([x, y], tag.chars().count(), plot, &taken, distances) else { continue };
            let nearest = (x.clamp(own[0], own[2]), y.clamp(own[1], own[3]));
            if (nearest.0 - x).abs().max((nearest.1 - y).abs()) > DISTANCES[0] + 1 {
                area.draw(&PathElement::new([(x, y), nearest], colour.mix(0.5)))?;
            }
            let (side, anchor) = if own[2] < x { (HPos::Right, own[2]) } else { (HPos::Left, own[0]) };
            let font = ("sans-serif", 15).into_font().color(&colour).pos(Pos::new(side, VPos::Center));
            area.draw(&Text::new(tag, (anchor, (own[1] + own[3]) / 2), font))?;
            taken.push(own);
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
