//! One rollout in pictures: the truth, a prediction and a rival's, for a frame and a channel that the reader picks.

use maud::{Markup, PreEscaped, html};

use super::Recorder;
use super::chart::{self, Chart, Point};
use super::picture::{Panel, Scale, extremes};
use super::recorder::Shot;
use crate::Engine;
use crate::domain::{Array, PatchGrid, extent_of, position_of};
use crate::engine::Effort;
use crate::engine::rollout::Job;
use crate::error::Result;
use crate::measure::physical::{drift, weights_of};
use crate::measure::strategy::Strategy;
use crate::measure::test_set::TestSet;

/// These keep a page under 10 MB. Frames are left out until the pictures fit, and one frame always does.
const MAX_BYTES: usize = 9_000_000;
const MAX_CHANNELS: usize = 16;
const MAX_SIDE: usize = 256;
const MAX_POINTS: usize = 1024;

const CONTROLS: &str = "for (const name of ['frame', 'channel']) {
  const control = document.getElementById(name), views = document.querySelectorAll(`[data-${name}]`);
  if (!control) continue;
  control.oninput = () => views.forEach(view => view.hidden = view.dataset[name] != control.value);
  control.oninput();
}";

pub struct Gallery {
    note: String,
    /// The rows and columns of each picture.
    size: [usize; 2],
    times: Vec<usize>,
    channels: Vec<String>,
    panels: Vec<Panel>,
    drifts: Vec<Chart>,
}

impl Gallery {
    /// Without a `truth`, the refinement's change stands in for the error. There is no gallery without a finite frame.
    pub fn of(
        engine: &mut Engine,
        own: &Recorder,
        rival: Option<&Recorder>,
        mut truth: Option<&mut TestSet>,
    ) -> Result<Option<Self>> {
        let Some(first) = own.shots.first() else { return Ok(None) };
        let view = View::new(&first.field.shape()[2..]);
        let cells: usize = view.grid.iter().product();
        let patch = engine.model().refinement().map(|refinement| refinement.patch.clone());
        let mut references = Vec::new();
        for Shot { time, input, .. } in &own.shots {
            references.extend(match (&mut truth, &own.job.initial) {
                (Some(truth), _) => Some(truth.read_truth(0..1, *time..time + 1)?),
                (None, Some(initial)) => Some(initial.clone()),
                (None, None) if patch.is_some() => {
                    let job = Job { inputs: input.clone(), effort: Effort::Uniform(0), ..own.job.first_alone() };
                    Some(Strategy::of(&job).with_request(&job, |request| engine.predict(request))?.field)
                }
                (None, None) => None,
            });
        }
        let numbered = || (1..=first.field.shape()[1]).map(|number| number.to_string()).collect();
        let mut channels: Vec<String> = truth.as_ref().map_or_else(numbered, |truth| truth.data().channel_names());
        channels.truncate(MAX_CHANNELS);

        let recorders = Vec::from_iter([own].into_iter().chain(rival));
        let mut fields = Vec::new();
        let mut errors = Vec::new();
        for channel in 0..channels.len() {
            let at = |field: &Array, cell: usize| field.values()[channel * cells + cell];
            let picture = |field: &Array| view.picture(|cell| at(field, cell));
            let apart =
                |(shot, other): (&Shot, _)| view.picture(|cell| (at(&shot.field, cell) - at(other, cell)).abs());
            let mut predicted =
                Vec::from_iter(truth.iter().map(|_| ("Truth".into(), references.iter().map(picture).collect())));
            let mut wrong = Vec::new();
            for (index, recorder) in recorders.iter().enumerate() {
                let [field, error] = match (index, &truth) {
                    (0, Some(_)) => ["Prediction".into(), "Error".into()],
                    (0, None) => ["Prediction".into(), "Change by refinement".into()],
                    _ => [recorder.label.clone(), format!("Error of {}", recorder.label)],
                };
                predicted.push((field, recorder.shots.iter().map(|shot| picture(&shot.field)).collect()));
                wrong.push((error, recorder.shots.iter().zip(&references).map(apart).collect()));
            }
            fields.extend(sharing_a_scale(Scale::Field, Some(channel), predicted));
            errors.extend(sharing_a_scale(Scale::Size, Some(channel), wrong));
        }
        let by_patch = |title: &str, scale: Scale, map: fn(&Shot) -> Option<&Array>| {
            let place = |cell: usize| patch.as_ref().map_or(0, |patch| view.patch_of(cell, patch));
            let frames = own.shots.iter().filter_map(map).map(|map| view.picture(|cell| map.values()[place(cell)]));
            sharing_a_scale(scale, None, vec![(title.into(), frames.collect())])
        };
        fields.extend(by_patch("Difficulty", Scale::Size, |shot| shot.difficulty.as_ref()));
        fields.extend(by_patch("Depth", Scale::Count, |shot| Some(&shot.steps)));

        let remarks = [
            (view.grid.len() == 3, " This is the middle plane of the first axis."),
            (view.size[0] > 1, " The rows of an array run downwards."),
            (view.stride > 1, " The grid is thinned to fit."),
            (channels.len() < first.field.shape()[1], " The later channels are left out."),
        ];
        let remarks = String::from_iter(remarks.into_iter().filter(|remark| remark.0).map(|remark| remark.1));
        let has_drifts = truth.is_some() && own.shots.len() > 1;
        Ok(Some(Self {
            note: format!("The first sample, with {}. All frames share each colour scale.{remarks}", own.label),
            size: view.size,
            times: own.shots.iter().map(|shot| shot.time).collect(),
            panels: fields.into_iter().chain(errors).collect(),
            drifts: if has_drifts { drifts(engine, &recorders, &references, &channels) } else { Vec::new() },
            channels,
        }))
    }

    pub fn html(&self) -> Markup {
        let mut shown = Vec::from_iter(0..self.times.len());
        let pictures = loop {
            let pictures = html! { @for panel in &self.panels { (panel.figure(self.size, &shown)) } };
            if pictures.0.len() <= MAX_BYTES || shown.len() == 1 {
                break pictures;
            }
            let spacing = pictures.0.len().div_ceil(MAX_BYTES);
            shown = shown.into_iter().rev().step_by(spacing).rev().collect();
        };
        html! {
            section {
                h2 { "Where the steps go" }
                p.note { (self.note) }
                div.controls {
                    label hidden[self.channels.len() == 1] {
                        "Channel "
                        select #channel {
                            @for (index, name) in self.channels.iter().enumerate() { option value=(index) { (name) } }
                        }
                    }
                    @if let [_, .., _] = shown[..] {
                        @let last = shown.len() - 1;
                        input #frame type="range" min="0" max=(last) value=(last) aria-label="Frame";
                        output {
                            @for (index, &frame) in shown.iter().enumerate() {
                                span data-frame=(index) { "frame " (self.times[frame] + 1) }
                            }
                        }
                    }
                }
                div.panels { (pictures) }
                @if !self.drifts.is_empty() {
                    h2 { "Conserved sums" }
                    p.note { "How far each sum over the cells is from the truth's, over the sum of its terms' sizes." }
                    (chart::figures(&self.drifts))
                }
            }
            script { (PreEscaped(CONTROLS)) }
        }
    }
}

/// Makes a panel of each title's frames. The first one's values set the colours, so that no wild rival washes them out.
fn sharing_a_scale(scale: Scale, channel: Option<usize>, titled: Vec<(String, Vec<Vec<f32>>)>) -> Vec<Panel> {
    let extremes = extremes(&titled[0].1);
    let filled = titled.into_iter().filter(|(_, frames)| !frames.is_empty());
    filled.map(|(title, frames)| Panel { title, scale, channel, frames, extremes }).collect()
}

/// Charts each sum that the model declares, or else the sum of the channel that the reader picks.
fn drifts(engine: &Engine, recorders: &[&Recorder], truths: &[Array], channels: &[String]) -> Vec<Chart> {
    let chart = |name: &str, weights: &[f64], channel: Option<usize>| {
        let mut points = Vec::new();
        for recorder in recorders {
            points.extend(recorder.shots.iter().zip(truths).map(|(shot, truth)| {
                let up = drift(shot.field.values(), truth.values(), truth.shape()[2..].iter().product(), weights);
                Point { series: recorder.label.clone(), tag: None, across: (shot.time + 1) as f64, up }
            }));
        }
        Chart { across: "frame".into(), up: format!("drift of {name}"), points, channel }
    };
    let of_channel = |(channel, name): (usize, &String)| chart(name, &weights_of(channel), Some(channel));
    match &engine.model().description.sums[..] {
        [] => channels.iter().enumerate().map(of_channel).collect(),
        declared => declared.iter().map(|sum| chart(&sum.name, &sum.weights, None)).collect(),
    }
}

/// The cells of a grid that a picture shows.
struct View {
    grid: Vec<usize>,
    size: [usize; 2],
    stride: usize,
}

impl View {
    fn new(grid: &[usize]) -> Self {
        let sides = [if grid.len() > 1 { grid[grid.len() - 2] } else { 1 }, grid[grid.len() - 1]];
        let stride = sides[0].max(sides[1]).div_ceil(if sides[0] == 1 { MAX_POINTS } else { MAX_SIDE });
        Self { grid: grid.to_vec(), size: sides.map(|side| side.div_ceil(stride)), stride }
    }

    fn picture(&self, value: impl Fn(usize) -> f32) -> Vec<f32> {
        let width = self.grid[self.grid.len() - 1];
        let plane = if let [depth, height, _] = self.grid[..] { depth / 2 * height * width } else { 0 };
        let row = |y: usize| (0..self.size[1]).map(move |x| plane + y * self.stride * width + x * self.stride);
        (0..self.size[0]).flat_map(row).map(value).collect()
    }

    fn patch_of(&self, cell: usize, patch: &[usize]) -> usize {
        let grid = PatchGrid { extent: extent_of(&self.grid), patch: extent_of(patch) };
        grid.patch_of(position_of(cell, grid.extent))
    }
}
