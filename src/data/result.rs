//! A result's labels, and how each format holds them.
//!
//! `.npz` and HDF5 hold all channels in one array of `[sample, time, channel, *space]`. NetCDF holds a variable for
//! each, as `(time, sample, z, y, x)`, which is what the CF conventions and so ParaView expect. It leaves out the axis
//! of a lone sample. All three hold what a run needs to start again from one of the frames.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use serde::Serialize;

use super::PIECE_VALUES;
use super::archive::{Archive, Kind, RUN_VALUES};
use super::parameters::Parameters;
use super::store::{offsets, strides};
use super::units::{factor, rounded};
use crate::domain::{Region, extent_of, pieces};
use crate::model::description::{Channel, LETTERS};

pub const PREDICTION: &str = "prediction";
pub const STATIC: &str = "static";
/// The group of a NetCDF result that has the arrays of patches. ParaView would otherwise open on their grid.
pub const REFINEMENT: &str = "refinement";
/// The number of steps that led to each frame.
pub const FRAME: &str = "frame";
pub const START_TIME: &str = "start_time";
/// The attributes of a NetCDF result that list its variables in the order of the channels.
pub const FIELDS: &str = "atca_fields";
pub const STATIC_FIELDS: &str = "atca_static";
pub const TARGETS: &str = "atca_targets";
const RESERVED: [&str; 9] =
    [REFINEMENT, "sample", "time", "dt", FRAME, START_TIME, "steps", "difficulty", "out_of_reach"];

/// All that a result says besides its values.
#[derive(Serialize)]
pub struct Labels {
    pub(crate) samples: usize,
    pub(crate) grid: Vec<GridAxis>,
    /// The model tells x from y by name, so a result may store them in any order.
    pub(crate) knows_letters: bool,
    /// A steady problem has none.
    pub(crate) times: Option<Times>,
    pub(crate) outputs: Vec<Channel>,
    /// Each with its index among the channels of an input.
    pub(crate) statics: Vec<(usize, Channel)>,
    pub(crate) parameters: Parameters,
}

#[derive(Serialize)]
pub struct GridAxis {
    pub name: String,
    /// It is 0 for x.
    pub letter: usize,
    pub cells: usize,
    pub values: Option<Vec<f64>>,
    pub unit: Option<String>,
}

#[derive(Serialize)]
pub struct Times {
    pub dt: f64,
    /// The unit of `dt`.
    pub unit: Option<String>,
    /// The time of the input: one for all samples, or one for each.
    pub starts: Vec<f64>,
    /// The unit of `starts`, with its epoch.
    pub clock: Option<String>,
    pub calendar: Option<String>,
    /// The steps that led to the input.
    pub first_step: u32,
    /// The result's first frame is the input, and not the one after it.
    pub holds_input: bool,
}

impl GridAxis {
    /// An axis from zero, with a point at the centre of each cell if their `size` is known.
    pub fn centred(letter: usize, cells: usize, size: Option<f64>) -> Self {
        let values = size.map(|size| (0..cells).map(|cell| (cell as f64 + 0.5) * size).collect());
        Self { name: LETTERS[letter].into(), letter, cells, values, unit: None }
    }
}

impl Times {
    pub fn new(dt: f64, unit: Option<String>) -> Self {
        Self { dt, clock: unit.clone(), unit, starts: vec![0.0], calendar: None, first_step: 0, holds_input: false }
    }

    /// Dates that are fractions of a day or an hour would be read back a few nanoseconds off, so they become seconds.
    pub fn in_whole_numbers(self) -> Self {
        let Some((unit, epoch)) = self.clock.as_deref().and_then(|clock| clock.split_once(" since ")) else {
            return self;
        };
        let Some(seconds) = factor(unit, "s").filter(|&seconds| seconds > 1.0 && self.dt.fract() != 0.0) else {
            return self;
        };
        Self {
            dt: rounded(self.dt * seconds),
            unit: Some("seconds".into()),
            starts: self.starts.iter().map(|start| start * seconds).collect(),
            clock: Some(format!("seconds since {epoch}")),
            ..self
        }
    }

    fn write(&self, archive: &mut Archive, frames: usize) -> io::Result<()> {
        let steps = (0..frames).map(|frame| frame + usize::from(!self.holds_input));
        let start = if let [start] = self.starts[..] { start } else { 0.0 };
        archive.add_dimension(
            "time",
            frames,
            Some(&Vec::from_iter(steps.clone().map(|step| start + step as f64 * self.dt))),
        )?;
        archive.annotate("time", "axis", Some("T"))?;
        let dated = if self.starts.len() == 1 {
            "time"
        } else {
            archive.annotate("time", "units", self.unit.as_deref())?;
            archive.add_along(START_TIME, &["sample"], &self.starts)?;
            START_TIME
        };
        archive.annotate(dated, "units", self.clock.as_deref())?;
        archive.annotate(dated, "calendar", self.calendar.as_deref())?;
        archive.add_along(
            FRAME,
            &["time"],
            &Vec::from_iter(steps.map(|step| step as i64 + i64::from(self.first_step))),
        )?;
        archive.add("dt", &[], &[self.dt])?;
        archive.annotate("dt", "units", self.unit.as_deref())
    }
}

impl Labels {
    /// The labels, with the names of the variables that a NetCDF result would have.
    pub fn to_json(&self) -> String {
        let statics = Vec::from_iter(self.statics.iter().map(|(_, channel)| channel.clone()));
        let names = [(&self.outputs, PREDICTION), (&statics, STATIC)].map(|(all, stem)| self.variable_names(all, stem));
        serde_json::json!({ "labels": self, "names": names }).to_string()
    }

    /// Takes the grid of the result. An axis of another length than the input's has no coordinate.
    pub(crate) fn resize(&mut self, grid: &[usize]) {
        for (axis, &cells) in self.grid.iter_mut().zip(grid).filter(|(axis, cells)| axis.cells != **cells) {
            (axis.cells, axis.values) = (cells, None);
        }
    }

    /// Writes the dimensions, their coordinates and the parameters. The arrays follow.
    pub(crate) fn write(&self, archive: &mut Archive, frames: usize) -> io::Result<()> {
        let leading = self.leading(archive.kind());
        if leading.contains(&"sample") {
            archive.add_dimension("sample", self.samples, None)?;
        }
        match &self.times {
            Some(times) => times.write(archive, frames)?,
            None if leading.contains(&"time") => archive.add_dimension("time", frames, None)?,
            None => {}
        }
        for (axis, position) in self.grid.iter().zip(LETTERS) {
            // An `.npz` file cannot say which axis a coordinate lies along, except by its name.
            let name = if archive.kind() == Kind::Npz { position } else { &axis.name };
            archive.add_dimension(name, axis.cells, axis.values.as_deref())?;
            if axis.values.is_some() {
                // VTK takes the attribute `axis` of X or Y to mean longitude or latitude, so the name must do.
                archive.annotate(name, "units", axis.unit.as_deref())?;
            }
        }
        for (name, values) in &self.parameters {
            // The shortest digits that give the f32 back, so that 0.003 is shown as that.
            let widened = |value: &f32| value.to_string().parse().unwrap_or(f64::from(*value));
            let is_free = !RESERVED.contains(&name.as_str()) && !name.contains('/');
            let dimensions = Vec::from_iter(leading.iter().copied().filter(|&name| name == "sample"));
            if is_free {
                archive.add_along(name, &dimensions, &Vec::<f64>::from_iter(values.iter().map(widened)))?;
            }
        }
        Ok(())
    }

    /// Which of the axes of samples and of times an array of this format has.
    pub(crate) fn leading(&self, kind: Kind) -> Vec<&'static str> {
        let has = [kind != Kind::NetCdf || self.samples > 1, kind != Kind::NetCdf || self.times.is_some()];
        ["sample", "time"].into_iter().zip(has).filter(|(_, has)| *has).map(|(name, _)| name).collect()
    }

    /// Labels the axes of an array that holds all of these `channels` after its `leading` axes.
    pub(crate) fn label_stacked(
        &self,
        archive: &mut Archive,
        name: &str,
        leading: &[&str],
        (dimension, channels): (&str, &[Channel]),
    ) -> io::Result<()> {
        match channels.iter().map(|channel| channel.name.as_deref()).collect::<Option<Vec<_>>>() {
            Some(names) => archive.add_names(dimension, dimension, &names)?,
            None => archive.add_dimension(dimension, channels.len(), None)?,
        }
        if channels.iter().any(|channel| channel.unit.is_some()) {
            let units = Vec::from_iter(channels.iter().map(|channel| channel.unit.as_deref().unwrap_or_default()));
            archive.add_names(&format!("{dimension}_units"), dimension, &units)?;
        }
        let space = Vec::from_iter(self.grid.iter().map(|axis| axis.name.as_str()));
        archive.attach(name, &[leading, &[dimension], &space].concat())
    }

    /// The variables of these channels: their own names if the file has room for all, or else `stem` and a number.
    pub(crate) fn variable_names(&self, channels: &[Channel], stem: &str) -> Vec<String> {
        let taken = self.grid.iter().map(|axis| &axis.name).chain(self.parameters.iter().map(|(name, _)| name));
        let taken = BTreeSet::from_iter(taken.map(String::as_str).chain(RESERVED));
        let is_fit = |name: &String| {
            let is_plain = name.starts_with(char::is_alphanumeric)
                && !name.contains(['/', ','])
                && !name.contains(char::is_control);
            is_plain && name.trim() == name && !taken.contains(name.as_str())
        };
        let own: Option<Vec<_>> = channels.iter().map(|channel| channel.name.clone().filter(is_fit)).collect();
        let numbered = |index| if channels.len() == 1 { stem.to_owned() } else { format!("{stem}_{index}") };
        own.unwrap_or_else(|| (0..channels.len()).map(numbered).collect())
    }

    /// Writes a NetCDF variable for each channel, and lists them in the `attribute`. They have a time axis if `frames`
    /// is given. `read` gives a region of one `[sample, time, channel]`.
    pub(crate) fn write_channels(
        &self,
        archive: &mut Archive,
        (attribute, stem, channels): (&str, &str, &[Channel]),
        frames: Option<usize>,
        mut read: impl FnMut([usize; 3], Region) -> io::Result<Vec<f32>>,
    ) -> io::Result<()> {
        let mut order = Vec::from_iter(0..self.grid.len());
        if self.knows_letters {
            order.sort_by_key(|&axis| std::cmp::Reverse(self.grid[axis].letter));
        }
        // A large plane is turned a slab at a time, along the axis that comes first in the file.
        let sides = Vec::from_iter(self.grid.iter().map(|axis| axis.cells));
        let missing = 3 - sides.len();
        let thickness = (PIECE_VALUES * sides[order[0]] / sides.iter().product::<usize>()).max(1);
        let slab = |rows: Range<usize>| {
            Region::whole(extent_of(&sides)).with_cells(missing + order[0], rows.start as isize..rows.end as isize)
        };
        let slabs = Vec::from_iter(pieces(0..sides[order[0]], thickness).map(slab));
        let leading = frames
            .map(|frames| ("time", frames))
            .into_iter()
            .chain((self.samples > 1).then_some(("sample", self.samples)));
        let space = order.iter().map(|&axis| (self.grid[axis].name.as_str(), self.grid[axis].cells));
        let (dimensions, shape): (Vec<_>, Vec<_>) = leading.chain(space).unzip();

        let names = self.variable_names(channels, stem);
        for (index, (name, channel)) in names.iter().zip(channels).enumerate() {
            archive.add_in_pieces(name, &shape, |write| {
                let mut run = Vec::new();
                for (time, sample) in
                    (0..frames.unwrap_or(1)).flat_map(|time| (0..self.samples).map(move |sample| (time, sample)))
                {
                    for &slab in &slabs {
                        let values = read([sample, time, index], slab)?;
                        let steps = strides(&slab.extent[missing..]);
                        let cells = offsets(order.iter().map(|&axis| (slab.extent[missing + axis], steps[axis])));
                        run.extend(cells.into_iter().map(|cell| values[cell]));
                        if run.len() >= RUN_VALUES {
                            write(&std::mem::take(&mut run))?;
                        }
                    }
                }
                write(&run)
            })?;
            archive.attach(name, &dimensions)?;
            archive.annotate(name, "units", channel.unit.as_deref())?;
            archive.annotate(name, "coordinates", frames.map(|_| FRAME))?;
        }
        archive.annotate("", attribute, Some(&names.join(",")))
    }
}
