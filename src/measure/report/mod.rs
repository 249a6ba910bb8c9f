//! One self-contained page of a command's results. `docs/reports.md` says how to read it.

mod chart;
mod frontier;
mod picture;
mod recorder;
mod sample;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use self::chart::{Chart, Point};
pub use self::frontier::Standing;
pub use self::recorder::{Gallery, Recorder};
pub use self::sample::ReportSample;
use super::figures::significant;
use super::profile::Profile;

/// The page may load nothing, so no text from a user's file could make it do so.
const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'";
/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [u32; 8] = [0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x000000, 0x999999];

#[derive(Default)]
pub struct Page {
    pub title: String,
    /// What ran, and on what.
    pub setting: String,
    pub warnings: Vec<String>,
    pub sections: Vec<Section>,
    /// Each names a way of predicting.
    pub profiles: Vec<(String, Profile)>,
    pub gallery: Option<Gallery>,
    /// What the command printed.
    pub text: String,
}

pub struct Section {
    title: String,
    note: String,
    charts: Vec<Chart>,
}

impl Page {
    pub fn html(&self) -> Markup {
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    title { (self.title) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 { (self.title) }
                    p.setting { (self.setting) }
                    @for warning in &self.warnings { p.warning { (warning) } }
                    @for section in &self.sections {
                        h2 { (section.title) }
                        p.note { (section.note) }
                        (chart::figures(&section.charts))
                    }
                    @if let Some(gallery) = &self.gallery { (gallery.figures()) }
                    @if !self.profiles.is_empty() { (stages(&self.profiles)) }
                    h2 { "All figures" }
                    pre { (self.text) }
                }
            }
        }
    }
}

fn colour(index: usize) -> String {
    format!("#{:06x}", COLOURS[index % COLOURS.len()])
}

fn legend<'a>(entries: impl IntoIterator<Item = (usize, &'a str)>) -> Markup {
    html! { ul.legend { @for (index, name) in entries { li { i style={ "background:" (colour(index)) } {} (name) } } } }
}

/// A bar for each way of predicting, all to one scale. The steps count as one stage.
fn stages(profiles: &[(String, Profile)]) -> Markup {
    let kind = |stage: &'_ str| if stage.starts_with("step") { "steps" } else { stage }.to_owned();
    let mut kinds = Vec::new();
    // The way with the most stages has them all, in the order that they run.
    let mut by_length = Vec::from_iter(profiles.iter().map(|(_, profile)| &profile.stages));
    by_length.sort_by_key(|stages| std::cmp::Reverse(stages.len()));
    for line in by_length.into_iter().flatten() {
        kinds.extend(Some(kind(&line.stage)).filter(|kind| !kinds.contains(kind)));
    }
    let longest = profiles.iter().map(|(_, profile)| profile.kernel_ms).fold(f64::MIN_POSITIVE, f64::max);
    html! {
        h2 { "Where the time goes" }
        p.note { "One sample. Each kernel is timed by itself, so the sum can differ from a whole prediction's time." }
        @for (label, profile) in profiles {
            @let times = kinds.iter().map(|name| {
                profile.stages.iter().filter(|line| kind(&line.stage) == *name).map(|line| line.ms).sum::<f64>()
            });
            @let times = Vec::from_iter(times.enumerate().filter(|time| time.1 > 0.0));
            p.way { b { (label) } " " (significant(profile.kernel_ms)) " ms" }
            div.bar {
                @for &(index, ms) in &times {
                    i style=(format!("width:{:.2}%;background:{}", 100.0 * ms / longest, colour(index))) {}
                }
            }
            @let names =
                Vec::from_iter(times.iter().map(|&(index, ms)| format!("{} {}", kinds[index], significant(ms))));
            (legend(times.iter().zip(&names).map(|(time, name)| (time.0, name.as_str()))))
        }
    }
}
