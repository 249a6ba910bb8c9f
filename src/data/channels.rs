//! How the channels of a file's arrays become a model's: their order, their form, and the mask of their holes.

use super::field::{Field, Window, join};
use super::names::{Form, Label, Origin};
use super::store::DataFile;
use crate::domain::Array;
use crate::error::{Result, ensure, fail};
use crate::model::description::{Channel, Role};

/// One channel as it is handed over.
#[derive(Clone)]
pub struct Column {
    /// Its index among the channels of the fields. A mask has none.
    source: Option<usize>,
    form: Form,
    /// What reports call it.
    pub label: String,
    /// The letter of the axis that the file says it points along, where x is 0.
    pub letter: Option<usize>,
    /// What the model and the file say of it.
    pub channel: Channel,
}

impl Column {
    /// A channel that only the file describes.
    pub fn found(source: usize, label: &Label, role: Role) -> Self {
        Self::matched(&Channel { role, ..Channel::default() }, source, label, Form::Same)
    }

    pub fn matched(channel: &Channel, source: usize, label: &Label, form: Form) -> Self {
        let is_converted = form != Form::Same;
        let name = channel.name.clone().or((label.origin != Origin::Position).then(|| label.name.clone()));
        let unit = channel.unit.clone().or(label.unit.clone().filter(|_| !is_converted));
        Self {
            source: Some(source),
            form,
            label: name.clone().filter(|_| is_converted).unwrap_or(label.name.clone()),
            letter: label.letter,
            channel: Channel { name, unit, ..channel.clone() },
        }
    }

    pub fn mask(channel: Channel) -> Self {
        Self { source: None, form: Form::Same, label: "mask".into(), letter: None, channel }
    }

    /// The index of the field that holds it, and its own among that field's channels.
    pub fn place(&self, fields: &[Field]) -> Option<(usize, usize)> {
        let mut component = self.source?;
        for (index, field) in fields.iter().enumerate() {
            match component.checked_sub(field.channels()) {
                Some(further) => component = further,
                None => return Some((index, component)),
            }
        }
        None
    }
}

/// Reads `[sample, time, column, *space]`. `gammas` has each sample's ratio of specific heats, if a pressure is read.
pub fn read(
    file: &mut DataFile,
    fields: &[Field],
    columns: &[Column],
    window: &Window<'_>,
    gammas: &[f32],
) -> Result<Array> {
    let places = Vec::from_iter(columns.iter().map(|column| column.place(fields)));
    let mut needed = Vec::new();
    for &(field, _) in places.iter().flatten() {
        needed.extend((!needed.contains(&field)).then_some(field));
    }
    let joined = join(file, &Vec::from_iter(needed.iter().map(|&field| &fields[field])), window)?;
    let first_channel =
        |field| needed.iter().take_while(move |&&other| other != field).map(|&other| fields[other].channels());
    let sources =
        places.iter().map(|place| place.map(|(field, component)| first_channel(field).sum::<usize>() + component));
    let mut frames = picked(joined, &Vec::from_iter(sources))?;

    let cells: usize = window.grid.iter().product();
    let has_holes = needed.iter().any(|&field| fields[field].may_have_holes);
    let is_primitive = columns.iter().any(|column| column.form != Form::Same);
    for (index, frame) in frames.values_mut().chunks_mut(columns.len() * cells).enumerate() {
        let sample = index / window.frames;
        if has_holes {
            let place = format_args!("{}, sample {}", file.path.display(), window.samples.start + sample);
            fill_holes(frame, columns, cells, window.first_row.is_none()).map_err(|cause| cause.within(place))?;
        }
        if is_primitive {
            conserve(frame, columns, cells, gammas.get(sample).copied());
        }
    }
    Ok(frames)
}

/// The listed channels of `[sample, time, channel, *space]`. `None` gives ones.
fn picked(joined: Array, sources: &[Option<usize>]) -> Result<Array> {
    let shape = joined.shape();
    let stored = joined.shape()[2];
    if sources.iter().copied().eq((0..stored).map(Some)) {
        return Ok(joined);
    }
    let cells: usize = shape[3..].iter().product();
    let mut picked = Array::zeros([&shape[..2], &[sources.len()], &shape[3..]].concat())?;
    let frames = picked.values_mut().chunks_mut(sources.len() * cells).zip(joined.values().chunks(stored * cells));
    for (frame, all) in frames {
        for (channel, source) in frame.chunks_mut(cells).zip(sources) {
            match source {
                Some(source) => channel.copy_from_slice(&all[source * cells..][..cells]),
                None => channel.fill(1.0),
            }
        }
    }
    Ok(picked)
}

/// Puts each channel's `fill` in its holes, and zero in the mask there. Such channels must all have the same holes.
fn fill_holes(frame: &mut [f32], columns: &[Column], cells: usize, is_whole: bool) -> Result<()> {
    let first = columns.iter().position(|column| column.channel.fill.is_some());
    let holes = match first {
        Some(first) => Vec::from_iter(frame[first * cells..][..cells].iter().map(|value| value.is_nan())),
        None => vec![false; cells],
    };
    ensure!(!is_whole || holes.contains(&false), Input, "every cell is missing");
    for (values, Column { label, channel, .. }) in frame.chunks_mut(cells).zip(columns) {
        let fill = if channel.role == Role::Mask { Some(0.0) } else { channel.fill };
        for (value, &is_hole) in values.iter_mut().zip(&holes) {
            match fill {
                Some(fill) if is_hole && (value.is_nan() || channel.role == Role::Mask) => *value = fill as f32,
                Some(_) if is_hole != value.is_nan() => {
                    fail!(Input, "`{label}` is missing in other cells than `{}`", columns[first.unwrap_or(0)].label)
                }
                None if value.is_nan() => fail!(Input, "`{label}` has a missing value, and had none in training"),
                _ => {}
            }
        }
    }
    Ok(())
}

/// Turns velocities into momenta, and a pressure into total energy. The density or the height is the first channel.
fn conserve(frame: &mut [f32], columns: &[Column], cells: usize, gamma: Option<f32>) {
    let (density, rest) = frame.split_at_mut(cells);
    let mut kinetic = vec![0.0; cells];
    for (values, column) in rest.chunks_mut(cells).zip(&columns[1..]) {
        for ((value, &density), kinetic) in values.iter_mut().zip(&*density).zip(&mut kinetic) {
            let stored = f64::from(*value);
            let density = f64::from(density);
            let conserved = match (column.form, gamma) {
                (Form::Velocity, _) => stored * density,
                (Form::Pressure, Some(gamma)) => stored / (f64::from(gamma) - 1.0) + *kinetic,
                _ => stored,
            };
            if column.channel.axis.is_some() && density > 0.0 {
                *kinetic += 0.5 * conserved * conserved / density;
            }
            *value = conserved as f32;
        }
    }
}
