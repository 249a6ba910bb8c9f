//! Where a prediction's time goes, as a bar of its stages.

use maud::{Markup, html};

use super::{colour, legend};
use crate::Engine;
use crate::engine::rollout::Job;
use crate::error::Result;
use crate::measure::figures::significant;
use crate::measure::strategy::{Naming, Strategy};
use crate::measure::times::{MIN_ROUNDS, Times};

/// A prediction that takes longer is timed once.
const LONG_MS: f64 = 100.0;

/// The profile of one strategy.
pub struct Stages {
    label: String,
    /// The milliseconds of each stage, in the order that they run. The steps count as one.
    times: Vec<(String, f64)>,
}

impl Stages {
    /// Takes the median time of each kernel, on the first frame of a job of one sample.
    pub fn measure(engine: &mut Engine, strategy: &Strategy, job: &Job) -> Result<Self> {
        let label = strategy.label(engine.model(), Naming::Eval);
        let (program, series) = strategy.with_request(&strategy.job(engine.model(), job)?, |request| {
            let warming = engine.time_kernels(request)?;
            let rounds = if warming.iter().sum::<f64>() > LONG_MS { 1 } else { MIN_ROUNDS };
            let series: Vec<_> = (0..rounds).map(|_| engine.time_kernels(request)).collect::<Result<_>>()?;
            Result::<_>::Ok((engine.planned(request)?.1, series))
        })?;
        let ms = |kernel: usize| Times::from_iter(series.iter().map(|times| times[kernel])).median();
        let mut times = Vec::<(String, f64)>::new();
        for (index, kernel) in program.kernels.iter().enumerate() {
            let stage =
                Some(kernel.phase.to_string()).filter(|name| !name.starts_with("step")).unwrap_or("steps".into());
            match times.iter_mut().find(|(known, _)| *known == stage) {
                Some((_, sum)) => *sum += ms(index),
                None => times.push((stage, ms(index))),
            }
        }
        Ok(Self { label, times })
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
