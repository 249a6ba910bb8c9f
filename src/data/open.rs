//! From a file and a selection to a data set: its sizes, times and parameters.

use std::ops::Range;

use super::SOLUTION;
use super::axes::Axis;
use super::choose_arrays::Chooser;
use super::field::Field;
use super::guess_axes::counted;
use super::layout::Layout;
use super::metadata::{Metadata, even_step, rounded};
use super::requirements::{Needs, Purpose};
use super::selection::{Selection, Span};
use super::set::DataSet;
use super::store::DataFile;
use crate::error::{Result, ensure, fail};
use crate::model::LENGTH;

impl DataSet {
    pub(crate) fn new(
        mut file: DataFile,
        selection: &Selection,
        needs: Option<&Needs>,
        purpose: Purpose,
    ) -> Result<Self> {
        let (layout, shown) = (Layout::of(&file)?, file.path.display().to_string());
        let named = |error: crate::Error| error.within(&shown);
        let [fields, targets] =
            Chooser { file: &file, layout: &layout, selection, needs, purpose }.fields().map_err(named)?;
        let (all, metadata) =
            (Vec::from_iter(fields.iter().chain(&targets)), Metadata::new(&file, &layout, fields[0].variables[0]));
        let Sizes { samples, frames, sides } = Sizes::of(&all, &layout, metadata.sides(&file)).map_err(named)?;
        let [time_stride, space_stride, history] =
            [selection.time_stride, selection.space_stride, selection.history].map(|given| given.unwrap_or(1));
        let chosen_samples = chosen(selection.samples, samples.unwrap_or(1), "sample").map_err(named)?;
        let chosen_frames = chosen(selection.frames, frames.unwrap_or(1), "frame").map_err(named)?;

        let given = |name: &str| selection.param.iter().any(|given| given.name == name);
        let wanted = needs.map(|needs| {
            Vec::from_iter(needs.parameters.iter().map(|(name, _)| name.as_str()).filter(|name| !given(name)))
        });
        let mut parameters = metadata.parameters(&mut file, &layout, &all, samples.unwrap_or(1), wanted.as_deref())?;
        parameters.retain(|(name, _)| name != "dt");
        for assignment in &selection.param {
            parameters.retain(|(name, _)| *name != assignment.name);
            parameters.push((assignment.name.clone(), vec![assignment.value as f32]));
        }
        for (_, values) in &mut parameters {
            *values = chosen_samples.clone().map(|sample| values[sample % values.len()]).collect();
        }

        let (mut dt, mut uneven, mut warnings) = (None, false, Vec::new());
        if let Some(frames) = frames {
            if let Some(times) = metadata.read_times(&mut file, frames)? {
                let times = Vec::from_iter(times[chosen_frames.clone()].iter().copied().step_by(time_stride));
                dt = even_step(&times);
                uneven = dt.is_none() && times.len() > 1;
            } else if let [(_, step)] = &metadata.parameters(&mut file, &layout, &all, 1, Some(&["dt"]))?[..] {
                ensure!(step[0] > 0.0 && step[0].is_finite(), Input, "{shown}: dt is {}; it must be positive", step[0]);
                dt = Some(rounded(f64::from(step[0]) * time_stride as f64));
            } else if let Some(times) = metadata.times(&file).filter(|_| frames > 1) {
                warnings.push(format!("{shown} has {times} times for {frames} frames, so they were not used"));
            }
        }
        let coordinate = |(dimension, &side): (usize, &usize)| metadata.coordinate(&mut file, dimension, side);
        let coordinates: Vec<_> = sides.iter().enumerate().map(coordinate).collect::<Result<_>>()?;
        if let Some(length) = needs.and_then(|needs| needs.length_from(&coordinates)).filter(|_| !given(LENGTH)) {
            parameters.push((LENGTH.into(), vec![length as f32; chosen_samples.len()]));
            warnings.push(format!(
                "the coordinates in {shown} give the domain the length {}, which was used",
                length as f32
            ));
        }

        let mut data = Self {
            layout: layout.name,
            frames: chosen_frames.len().div_ceil(time_stride),
            first_frame: chosen_frames.start,
            samples: chosen_samples,
            grid: sides.iter().map(|side| side.div_ceil(space_stride)).collect(),
            paired_by_user: !selection.target.is_empty(),
            target_frame: 0,
            warnings,
            file,
            fields,
            targets,
            time_stride,
            space_stride,
            history,
            dt,
            uneven,
            coordinates,
            parameters,
        };
        // `atca solve` writes a steady problem as two frames with no time between them.
        let steady = needs.map_or(data.fields[0].name == SOLUTION, |needs| needs.steady);
        if steady && samples.is_some() && (frames, data.frames) == (Some(2), 2) && dt.is_none() && !uneven {
            (data.targets, data.target_frame, data.frames) = (data.fields.clone(), 1, 1);
        }
        let least = history + usize::from(purpose == Purpose::Truth && !data.is_steady());
        let need = if least > history { "an input and its truth need" } else { "the history needs" };
        let found = counted(data.frames, "frame");
        ensure!(data.frames >= least, Input, "{shown} gives {found} to a trajectory, and {need} {least}");
        if purpose == Purpose::Inputs && samples.is_some() && selection.frames.is_none() && data.frames > history {
            let first =
                if history == 1 { "frame of each was".into() } else { format!("{history} frames of each were") };
            data.warnings
                .push(format!("{shown} holds trajectories; only the first {first} read; --frames chooses others"));
            data.frames = history;
        }
        match needs {
            Some(needs) => data.warnings.extend(needs.check(&data, purpose)?),
            None => data.warnings.extend(uneven.then(|| format!("the frames of {shown} are unevenly spaced"))),
        }
        Ok(data)
    }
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
            let lacking = fields.iter().find(|field| field.length(Axis::Space(dimension)).is_none());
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
