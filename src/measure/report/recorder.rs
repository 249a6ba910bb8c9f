//! The first sample of a job, frame by frame: its field, error, difficulty and depths.

use maud::{Markup, PreEscaped, html};

use super::picture::{Panel, Scale};
use crate::data::DataSet;
use crate::domain::{Array, PatchGrid, extent_of, position_of};
use crate::engine::rollout::Job;
use crate::engine::{Engine, Prediction, Request};
use crate::error::Result;

/// These bound the page's size, and the memory that making it takes.
const MAX_FRAMES: usize = 32;
const MAX_VALUES: usize = 1 << 24;
const MAX_SIDE: usize = 256;
const MAX_POINTS: usize = 1024;

const SLIDER: &str = "const slider = document.getElementById('frame');
slider.oninput = () => {
  for (const view of document.querySelectorAll('[data-frame]')) view.hidden = view.dataset.frame != slider.value;
};
slider.oninput();";

pub struct Recorder {
    /// The job of the first sample alone. Its input moves on with each frame.
    job: Job,
    /// Every so many frames are kept, counting back from the last.
    spacing: usize,
    shots: Vec<Shot>,
}

struct Shot {
    time: usize,
    input: Array,
    field: Array,
    steps: Array,
    difficulty: Option<Array>,
}

pub struct Gallery {
    note: String,
    /// The rows and columns of each picture.
    size: [usize; 2],
    times: Vec<usize>,
    panels: Vec<Panel>,
}

impl Recorder {
    pub fn new(job: &Job) -> Self {
        let job = job.first_alone();
        let most = (MAX_VALUES / job.inputs.values().len()).clamp(1, MAX_FRAMES);
        Self { spacing: job.frames.div_ceil(most), job, shots: Vec::new() }
    }

    /// Takes what [`Engine::roll_out`] gives.
    pub fn take(&mut self, first: usize, time: usize, prediction: &Prediction) {
        if first > 0 {
            return;
        }
        let field = prediction.field.take_rows(0..1);
        if (self.job.frames - 1 - time).is_multiple_of(self.spacing) {
            let steps = prediction.steps.take_rows(0..1).map(|&depth| depth as f32);
            let difficulty = prediction.difficulty.as_ref().map(|difficulty| difficulty.take_rows(0..1));
            self.shots.push(Shot { time, input: self.job.inputs.clone(), field: field.clone(), steps, difficulty });
        }
        if time + 1 < self.job.frames {
            self.job.advance(&field);
        }
    }

    /// Without a `truth`, the refinement's change stands in for the error. `label` says how the frames were predicted.
    pub fn gallery(self, engine: &mut Engine, mut truth: Option<&mut DataSet>, label: &str) -> Result<Option<Gallery>> {
        let Some(first) = self.shots.first() else { return Ok(None) };
        let view = View::new(&first.field.shape()[2..]);
        let patch = engine.model().refinement().map(|refinement| refinement.patch.clone());
        let [mut fields, mut errors, mut difficulties, mut depths] = [const { Vec::new() }; 4];
        for shot in &self.shots {
            let other = match (&mut truth, &self.job.initial) {
                (Some(truth), _) => Some(truth.read_truth(0..1, shot.time..shot.time + 1)?),
                (None, Some(initial)) => Some(initial.clone()),
                (None, None) if patch.is_some() => {
                    let parameters = self.job.parameters.iter();
                    let request = parameters
                        .fold(Request::new(&shot.input), |request, (name, value)| request.parameter(name, value));
                    Some(engine.predict(&request.uniform(0))?.field)
                }
                (None, None) => None,
            };
            let (field, cells) = (shot.field.values(), view.grid.iter().product());
            fields.push(view.picture(|cell| field[cell]));
            errors.extend(other.map(|other| {
                let apart = |cell| {
                    (cell..field.len()).step_by(cells).map(|at| field[at] - other.values()[at]).fold(0.0, f32::hypot)
                };
                view.picture(apart)
            }));
            let by_patch = |map: &Array| {
                view.picture(|cell| map.values()[patch.as_ref().map_or(0, |patch| view.patch_of(cell, patch))])
            };
            difficulties.extend(shot.difficulty.as_ref().map(by_patch));
            depths.push(by_patch(&shot.steps));
        }
        let panels = [
            ("Field", Scale::Field, fields),
            (if truth.is_some() { "Error" } else { "Change by refinement" }, Scale::Size, errors),
            ("Difficulty", Scale::Size, difficulties),
            ("Depth", Scale::Count, depths),
        ];
        let panels = panels.into_iter().map(|(title, scale, frames)| Panel { title, scale, frames });
        let remarks = [
            (
                first.field.shape()[1] > 1,
                " The field is its first channel, and a difference is the norm over all channels.",
            ),
            (view.grid.len() == 3, " This is the middle plane of the first axis."),
            (view.size[0] > 1, " The rows of an array run downwards."),
            (view.stride > 1, " The grid is thinned to fit."),
        ];
        let remarks = String::from_iter(remarks.into_iter().filter(|remark| remark.0).map(|remark| remark.1));
        Ok(Some(Gallery {
            note: format!("The first sample, with {label}. All frames share each colour scale.{remarks}"),
            size: view.size,
            times: self.shots.iter().map(|shot| shot.time).collect(),
            panels: panels.filter(|panel| !panel.frames.is_empty()).collect(),
        }))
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

impl Gallery {
    pub fn figures(&self) -> Markup {
        html! {
            h2 { "Where the steps go" }
            p.note { (self.note) }
            div.panels { @for panel in &self.panels { (panel.figure(self.size)) } }
            @if self.times.len() > 1 {
                label.slider {
                    input #frame type="range" min="0" max=(self.times.len() - 1) value=(self.times.len() - 1);
                    output {
                        @for (index, time) in self.times.iter().enumerate() {
                            span data-frame=(index) hidden[index > 0] { "frame " (time + 1) }
                        }
                    }
                }
                script { (PreEscaped(SLIDER)) }
            }
        }
    }
}
