//! Where a prediction's time goes, as a bar of its stages.

use maud::{Markup, html};

use super::{colour, legend};
use crate::compile::program::Program;
use crate::measure::figures::significant;

/// The profile of one strategy.
pub struct Stages {
    label: String,
    /// The milliseconds of each stage, in the order that they run. The steps count as one.
    times: Vec<(String, f64)>,
}

impl Stages {
    /// `ms` gives the time of the kernel with that number.
    pub fn new(label: String, program: &Program, ms: impl Fn(usize) -> f64) -> Self {
        let mut times = Vec::<(String, f64)>::new();
        for (index, kernel) in program.kernels.iter().enumerate() {
            let stage =
                Some(kernel.phase.to_string()).filter(|name| !name.starts_with("step")).unwrap_or("steps".into());
            match times.iter_mut().find(|(known, _)| *known == stage) {
                Some((_, sum)) => *sum += ms(index),
                None => times.push((stage, ms(index))),
            }
        }
        Self { label, times }
    }

    fn time_of(&self, stage: &str) -> f64 {
        self.times.iter().find(|(name, _)| name == stage).map_or(0.0, |(_, ms)| *ms)
    }

    fn total(&self) -> f64 {
        self.times.iter().map(|(_, ms)| ms).sum()
    }
}

/// A bar for each profile, all to one scale.
pub fn bars(profiles: &[Stages]) -> Markup {
    let mut names = Vec::new();
    // The profile with the most stages has them all, in the order that they run.
    let mut by_length = Vec::from_iter(profiles.iter().map(|profile| &profile.times));
    by_length.sort_by_key(|times| std::cmp::Reverse(times.len()));
    for (name, _) in by_length.into_iter().flatten() {
        names.extend(Some(name).filter(|name| !names.contains(name)));
    }
    let longest = profiles.iter().map(Stages::total).fold(f64::MIN_POSITIVE, f64::max);
    html! {
        h2 { "Where the time goes" }
        p.note { "One sample. Each kernel is timed by itself, so the sum can differ from a whole prediction's time." }
        @for profile in profiles {
            @let times = names.iter().map(|name| profile.time_of(name));
            @let times = Vec::from_iter(times.enumerate().filter(|time| time.1 > 0.0));
            p.strategy { b { (profile.label) } " " (significant(profile.total())) " ms" }
            div.bar {
                @for &(index, ms) in &times {
                    i style=(format!("width:{:.2}%;background:{}", 100.0 * ms / longest, colour(index))) {}
                }
            }
            @let captions =
                Vec::from_iter(times.iter().map(|&(index, ms)| format!("{} {}", names[index], significant(ms))));
            (legend(times.iter().zip(&captions).map(|(time, caption)| (time.0, caption.as_str()))))
        }
    }
}
