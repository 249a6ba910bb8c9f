//! From a file and a selection to a data set: its sizes, times and parameters.

use std::ops::Range;

use super::SOLUTION;
use super::agreement::Agreement;
use super::axes::Axis;
use super::choose_arrays::Chooser;
use super::field::Field;
use super::findings::Findings;
use super::guess_axes::counted;
use super::layout::Layout;
use super::metadata::Metadata;
use super::parameters::{Numbers, ParameterReader, for_each_sample};
use super::requirements::{Needs, Purpose};
use super::samples::Samples;
use super::selection::{Selection, Span};
use super::set::DataSet;
use super::store::{DataFile, Format};
use super::time_step::TimeStep;
use crate::domain::InputLayout;
use crate::error::{Error, Result, ensure, fail};

impl DataSet {
    /// Reads no field yet. `needs` settles axes that are otherwise asked for, and the file is held against it.
    pub fn new(mut file: DataFile, selection: &Selection, needs: Option<&Needs>, purpose: Purpose) -> Result<Self> {
        let layout = Layout::of(&mut file)?;
        let shown = file.path.display().to_string();
        let named = |error: Error| error.within(&shown);
        let as_given = Chooser { file: &file, layout: &layout, selection, needs, purpose };
        let completed = needs.map_or_else(|| Ok(selection.clone()), |needs| needs.completing(selection))?;
        let is_stacked = completed != *selection && as_given.finds_stacked_inputs();
        let selection = if is_stacked { selection } else { &completed };
        let [fields, targets] = Chooser { selection, ..as_given }.fields().map_err(named)?;
        let all = Vec::from_iter(fields.iter().chain(&targets));
        // A mask that comes first has no times.
        let fullest = fields.iter().rev().max_by_key(|field| field.shape.len()).expect("there is a field");
        let is_published = layout.name.is_some() && !layout.is_own;
        let metadata = Metadata::along(&file, &layout, if is_published { all[0] } else { fullest });
        let Sizes { samples, frames, sides } = Sizes::of(&all, &layout, metadata.sides(&file)).map_err(named)?;
        let time_stride = selection.time_stride.unwrap_or(1);
        let space_stride = selection.space_stride.unwrap_or(1);
        let InputLayout { history, statics } = selection.input_layout();
        let chosen_samples = chosen(selection.samples, samples.unwrap_or(1), "sample").map_err(named)?;
        let chosen_frames = chosen(selection.frames, frames.unwrap_or(1), "frame").map_err(named)?;

        let own = Samples::new(&file, all[0], samples.unwrap_or(1), chosen_samples.clone());
        let reader = ParameterReader { layout: &layout, metadata: &metadata, fields: &all, samples: &own };
        let Numbers { parameters, schedules, fixed } = Numbers::read(&mut file, &reader, selection, needs, purpose)?;
        let step = TimeStep::read(&mut file, &reader, frames.unwrap_or(1), chosen_frames.clone(), time_stride);
        // Fields without frames need no time step, but an input may still say when it is and how it should advance.
        let step = match frames {
            Some(_) => step?,
            None => step.ok().filter(|_| purpose != Purpose::Truth && targets.is_empty()).unwrap_or_default(),
        };
        let warnings = Vec::from_iter(passed_over(&file, selection).chain(step.warning.clone()));
        let mut findings = Findings { warnings, mismatches: Vec::new() };
        let coordinate = |(dimension, &side): (usize, &usize)| metadata.coordinate(&mut file, &own, dimension, side);
        let coordinates: Vec<_> = sides.iter().enumerate().map(coordinate).collect::<Result<_>>()?;

        let mut data = Self {
            frames: chosen_frames.len().div_ceil(time_stride),
            first_frame: chosen_frames.start,
            stored_frames: frames,
            is_one_frame: chosen_frames.len() <= time_stride,
            has_samples: samples.is_some(),
            samples: chosen_samples,
            grid: sides.iter().map(|side| side.div_ceil(space_stride)).collect(),
            paired_by_user: !selection.target.is_empty(),
            target_frame: 0,
            times: metadata.time_for(&file, frames.unwrap_or(1)),
            usual_gamma: needs.and_then(|needs| needs.usual_parameter),
            columns: Vec::new(),
            other_columns: Vec::new(),
            warnings: Vec::new(),
            input_layout: completed.input_layout(),
            layout,
            file,
            fields,
            targets,
            time_stride,
            space_stride,
            first_row: None,
            history,
            statics,
            step,
            coordinates,
            parameters,
            schedules,
        };
        // `atca solve` writes a steady problem as two frames with no time between them.
        let steady = needs.map_or(data.fields[0].name == SOLUTION, |needs| needs.steady);
        let is_timeless = data.step.dt.is_none() && data.step.uneven.is_none();
        if steady && samples.is_some() && (frames, data.frames) == (Some(2), 2) && is_timeless {
            (data.targets, data.target_frame, data.frames) = (data.fields.clone(), 1, 1);
        }
        let described = needs.filter(|needs| !is_stacked || needs.layout.history == 1);
        data.arrange(selection, described, purpose, &mut findings)?;
        data.choose_frames(selection, purpose, &mut findings)?;
        match needs {
            Some(needs) => {
                let assumed = needs.check(&data, purpose)?;
                let scales = Agreement { needs, data: &data, findings: &mut findings }.check(purpose, &fixed)?;
                for (name, value) in scales {
                    data.parameters.push((name.into(), for_each_sample(value as f32, &data.samples)?));
                }
                findings.warnings.extend(assumed);
            }
            None => findings.warnings.extend(data.step.uneven.clone()),
        }
        let stored = counted(data.stored_channels(), "channel");
        let statics = data.statics;
        ensure!(data.stored_channels() > statics, Input, "{shown} gives {stored}, too few for {statics} to be static");
        data.warnings = findings.settle(selection.regardless)?;
        Ok(data)
    }

    /// Refuses too few frames. Of several trajectories, or of a forced one, only the first frames are an input.
    fn choose_frames(&mut self, selection: &Selection, purpose: Purpose, findings: &mut Findings) -> Result<()> {
        let shown = self.path().display().to_string();
        let history = self.history;
        let least = history + usize::from(purpose == Purpose::Truth && !self.is_steady());
        let need = if least > history { "an input and its truth need" } else { "the history needs" };
        let found = counted(self.frames, "frame");
        ensure!(self.frames >= least, Input, "{shown} gives {found} to a trajectory, and {need} {least}");
        if matches!(purpose, Purpose::Truth | Purpose::Frames) || selection.frames.is_some() || self.frames == history {
            return Ok(());
        }
        let is_forced = self.is_forced();
        if !is_forced && (self.has_samples || purpose == Purpose::Start) {
            let first =
                if history == 1 { "frame of each was".into() } else { format!("{history} frames of each were") };
            let chooser = if purpose == Purpose::Start { "`isel`" } else { "--frames" };
            let warning = format!("{shown} holds trajectories; only the first {first} read; {chooser} chooses others");
            findings.warnings.push(warning);
        }
        if is_forced || self.has_samples || purpose == Purpose::Start {
            self.frames = history;
        }
        Ok(())
    }
}

/// A warning for each array that is out of reach, where it may have been the field that was meant.
fn passed_over(file: &DataFile, selection: &Selection) -> impl Iterator<Item = String> {
    let unopened = file.variables.iter().filter(|found| found.obstacle.is_some() && file.format != Format::NumPy);
    let causes = unopened.filter(|_| selection.variable.is_empty()).filter_map(|found| found.check_readable().err());
    causes.map(|cause| format!("{}: {cause}; it was passed over", file.path.display()))
}

/// What the fields have in common. An axis that they all lack has no length.
struct Sizes {
    samples: Option<usize>,
    frames: Option<usize>,
    sides: Vec<usize>,
}

impl Sizes {
    fn of(fields: &[&Field], layout: &Layout, coordinates: [Option<usize>; 3]) -> Result<Self> {
        let common = |axis: Axis, what: &str| {
            let mut lengths = fields.iter().filter_map(|field| Some((&field.name, field.length(axis)?)));
            let Some((first, length)) = lengths.next() else { return Ok(None) };
            match lengths.find(|&(_, other)| other != length) {
                None => Ok(Some(length)),
                Some((name, other)) => fail!(Input, "`{first}` has {length} {what}, but `{name}` has {other}"),
            }
        };
        let most = fields.iter().map(|field| field.axes.space().len()).fold(layout.space.len(), usize::max);
        let side = |dimension: usize| {
            let what = format!("cells along {}", ["x", "y", "z"][dimension]);
            // A forcing may be one number for the whole grid.
            let mut on_grid = fields.iter().filter(|field| !field.axes.space().is_empty());
            let lacking = on_grid.find(|field| field.length(Axis::Space(dimension)).is_none());
            let side = common(Axis::Space(dimension), &what)?.or(coordinates[dimension]).filter(|&side| side > 0);
            // Only a layout that names its dimensions has fields that are constant along one.
            match (side, lacking) {
                (Some(side), None) => Ok(side),
                (Some(side), Some(_)) if !layout.space.is_empty() => Ok(side),
                _ => fail!(Input, "`{}` has no {what}", lacking.unwrap_or(&fields[0]).name),
            }
        };
        Ok(Self {
            samples: common(Axis::Sample, "samples")?,
            frames: common(Axis::Time, "frames")?,
            sides: (0..most).map(side).collect::<Result<_>>()?,
        })
    }
}

fn chosen(span: Option<Span>, count: usize, noun: &str) -> Result<Range<usize>> {
    let range = span.unwrap_or_default().within(count);
    ensure!(!range.is_empty(), Input, "--{noun}s chooses none of its {}", counted(count, noun));
    Ok(range)
}
