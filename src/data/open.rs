//! From a file and a selection to a data set: its sizes, times and parameters.

use std::ops::Range;

use super::SOLUTION;
use super::axes::Axis;
use super::choose_arrays::Chooser;
use super::field::Field;
use super::guess_axes::counted;
use super::layout::Layout;
use super::metadata::Metadata;
use super::parameters::{ParameterReader, for_each_sample};
use super::requirements::{Needs, Purpose};
use super::samples::Samples;
use super::selection::{Selection, Span};
use super::set::DataSet;
use super::store::{DataFile, Format};
use super::time_step::TimeStep;
use crate::domain::InputLayout;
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
        let as_given = Chooser { file: &file, layout: &layout, selection, needs, purpose };
        let completed = needs.map_or_else(|| Ok(selection.clone()), |needs| needs.completing(selection))?;
        let is_stacked = completed != *selection && as_given.finds_stacked_inputs();
        let selection = if is_stacked { selection } else { &completed };
        let [fields, targets] = Chooser { selection, ..as_given }.fields().map_err(named)?;
        let all = Vec::from_iter(fields.iter().chain(&targets));
        // A mask that comes first has no times.
        let fullest = fields.iter().rev().max_by_key(|field| field.shape.len()).expect("there is a field");
        let metadata = Metadata::along(&file, &layout, if layout.name.is_some() { all[0] } else { fullest });
        let Sizes { samples, frames, sides } = Sizes::of(&all, &layout, metadata.sides(&file)).map_err(named)?;
        let time_stride = selection.time_stride.unwrap_or(1);
        let space_stride = selection.space_stride.unwrap_or(1);
        let InputLayout { history, statics } = selection.input_layout();
        let chosen_samples = chosen(selection.samples, samples.unwrap_or(1), "sample").map_err(named)?;
        let chosen_frames = chosen(selection.frames, frames.unwrap_or(1), "frame").map_err(named)?;

        let given = |name: &str| selection.param.iter().any(|given| given.name == name);
        let wanted = needs.map(|needs| {
            Vec::from_iter(needs.parameters.iter().map(|(name, _)| name.as_str()).filter(|name| !given(name)))
        });
        let own = Samples::new(&file, all[0], samples.unwrap_or(1), chosen_samples.clone());
        let reader = ParameterReader { layout: &layout, metadata: &metadata, fields: &all, samples: &own };
        let mut parameters = reader.read(&mut file, wanted.as_deref())?;
        parameters.retain(|(name, _)| name != "dt");
        for assignment in &selection.param {
            parameters.retain(|(name, _)| *name != assignment.name);
            parameters.push((assignment.name.clone(), for_each_sample(assignment.value as f32, &chosen_samples)?));
        }

        let read_step = |frames| TimeStep::read(&mut file, &reader, frames, chosen_frames.clone(), time_stride);
        let TimeStep { dt, uneven, warning } = frames.map(read_step).transpose()?.unwrap_or_default();
        let mut warnings = Vec::from_iter(passed_over(&file, selection).chain(warning));
        let coordinate = |(dimension, &side): (usize, &usize)| metadata.coordinate(&mut file, &own, dimension, side);
        let coordinates: Vec<_> = sides.iter().enumerate().map(coordinate).collect::<Result<_>>()?;
        if let Some(needs) = needs.filter(|_| !given(LENGTH))
            && let Some(length) = needs.length_from(&coordinates).map_err(named)?
        {
            parameters.push((LENGTH.into(), for_each_sample(length as f32, &chosen_samples)?));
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
            statics,
            input_layout: completed.input_layout(),
            dt,
            uneven,
            coordinates,
            parameters,
        };
        // `atca solve` writes a steady problem as two frames with no time between them.
        let steady = needs.map_or(data.fields[0].name == SOLUTION, |needs| needs.steady);
        if steady && samples.is_some() && (frames, data.frames) == (Some(2), 2) && dt.is_none() && data.uneven.is_none()
        {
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
            None => data.warnings.extend(data.uneven.clone()),
        }
        let stored = counted(data.stored_channels(), "channel");
        ensure!(data.stored_channels() > statics, Input, "{shown} gives {stored}, too few for {statics} to be static");
        Ok(data)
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
