//! The axes of a chosen array: the user's, or else those that its dimensions, its layout, a larger array beside it or
//! its shape give, in that order.

use super::axes::{Axes, Axis};
use super::choose_arrays::Chooser;
use super::dimensions::{as_stored, by_letter, roles};
use super::field::Field;
use super::guess_axes::{Clues, one_of};
use super::metadata::{Metadata, PREFERRED};
use super::requirements::{Needs, Purpose};
use super::selection::Selection;
use crate::error::{Error, Result, ensure, fail};
use crate::model::description::Role;

/// An array whose axes are wanted. It has them already only if its layout knows them.
pub struct Unread<'a> {
    pub field: &'a Field,
    pub given: Option<&'a Axes>,
    /// The number of channels that the array must have, if that is known.
    pub channels: Option<usize>,
    /// It is an input or a target of a steady problem.
    pub paired: bool,
    /// The chosen array with the most axes, unless that is this one.
    pub leader: Option<&'a Field>,
}

impl Chooser<'_> {
    pub(super) fn axes(&self, unread: &Unread<'_>) -> Result<Axes> {
        let Field { name, shape, variables, .. } = unread.field;
        ensure!(!shape.contains(&0), Input, "`{name}`: the shape {shape:?} holds no values");
        let axes = match unread.given {
            Some(given) => given.clone(),
            None => self.inferred(unread).map_err(|error| error.within(format!("`{name}`")))?,
        };
        let Some(axes) =
            axes.fitted(shape).filter(|axes| variables.len() == 1 || axes.position(Axis::Sample).is_none())
        else {
            fail!(Input, "the axes {axes} do not fit `{name}`, which has the shape {shape:?}")
        };
        let in_time = axes.length(Axis::Time, shape).is_some_and(|frames| frames > 1);
        ensure!(!(unread.paired && in_time), Input, "`{name}` has a time axis, and --target is for a steady problem");
        Ok(axes)
    }

    fn inferred(&self, unread: &Unread<'_>) -> Result<Axes> {
        let Unread { field, leader, .. } = *unread;
        let variable = &self.file.variables[field.variables[0]];
        // A layout with a group for each sample, or with its own list of dimensions, says more than names can.
        let is_known = !field.axes.0.is_empty();
        if is_known && (field.variables.len() > 1 || !self.layout.space.is_empty()) {
            return Ok(field.axes.clone());
        }
        ensure!(
            !variable.dimensions_in_doubt,
            Input,
            "its dimensions cannot be told from those of another array of its shape; give its axes with --axes"
        );
        let mut roles = roles(self.file, variable)?;
        let mut follows_leader = false;
        if let Some(leader) = leader {
            let theirs = &self.file.variables[leader.variables[0]].dimensions;
            for (role, name) in roles.iter_mut().zip(&variable.dimensions).filter(|(_, name)| !name.is_empty()) {
                let shared = theirs.iter().position(|other| other == name).map(|position| leader.axes.0[position]);
                follows_leader |= matches!(shared, Some(Axis::Space(_)));
                *role = shared.or(*role);
            }
        }
        if let Some(axes) = leader.filter(|_| self.is_forcing(field)).and_then(|one| uniform(one, field, &roles)) {
            return Ok(axes);
        }
        if roles.iter().any(Option::is_some) {
            let axes = self.named(unread, &mut roles)?;
            let letters = if follows_leader { Some(vec![0, 1, 2]) } else { self.letters(&roles) };
            return Ok(letters.map_or(axes.clone(), |letters| by_letter(&axes, &roles, &letters)));
        }
        if is_known {
            return Ok(field.axes.clone());
        }
        if let Some(axes) = leader.map(|leader| beside(leader, &field.shape)).transpose()?.flatten() {
            return Ok(axes);
        }
        let axes = self.guessed(unread, &roles)?;
        // Coordinates can show that y comes first, but a model that does not know x was trained on some stored order.
        let stored = as_stored(&axes);
        let fits_as_stored = self.stored_grid(&field.shape) == Some(stored.grid(&field.shape));
        Ok(if fits_as_stored && !self.knows_x() { stored } else { axes })
    }

    /// The order in which the model takes x, y and z, if it has one for the axes that the file names.
    fn letters(&self, roles: &[Option<Axis>]) -> Option<Vec<usize>> {
        let letters = self.needs?.letters()?;
        let is_known = |role: &Axis| !matches!(role, Axis::Space(letter) if !letters.contains(letter));
        roles.iter().flatten().all(is_known).then_some(letters)
    }

    fn is_forcing(&self, field: &Field) -> bool {
        let declared = self.needs.iter().flat_map(|needs| needs.description.with_role(Role::Forcing));
        let mut names = declared.filter_map(|channel| channel.name.as_ref()).chain(&self.selection.forcing);
        names.any(|name| *name == field.name || name.eq_ignore_ascii_case(field.leaf()))
    }

    fn knows_x(&self) -> bool {
        self.needs.is_some_and(Needs::knows_x)
    }

    /// The axes of an array of which some have a role, with space as it is stored.
    fn named(&self, unread: &Unread<'_>, roles: &mut [Option<Axis>]) -> Result<Axes> {
        let shape = &unread.field.shape;
        let is_space = |role: &Option<Axis>| matches!(role, Some(Axis::Space(_)));
        let named_space = roles.iter().filter(|role| is_space(role)).count();
        let needs_all_space = self.needs.is_some_and(|needs| needs.kind.dimensions == named_space);
        for position in (0..shape.len()).filter(|&position| shape[position] == 1) {
            let role = roles[position];
            let is_repeated = roles.iter().filter(|&&other| other == role).count() > 1;
            if role.is_none() || is_repeated || is_space(&role) && !needs_all_space {
                roles[position] = Some(Axis::Unit);
            }
        }
        let Some(axes) = roles.iter().copied().collect::<Option<_>>().map(|all| as_stored(&Axes(all))) else {
            return self.guessed(unread, roles);
        };
        let is_once = |role: &Option<Axis>| {
            matches!(role, Some(Axis::Channel | Axis::Unit)) || roles.iter().filter(|&other| other == role).count() == 1
        };
        ensure!(
            roles.iter().all(is_once) && roles.iter().any(is_space),
            Input,
            "its dimensions {:?} are not a grid with at most one axis of samples and one of times; give its axes with \
             --axes",
            self.file.variables[unread.field.variables[0]].dimensions
        );
        Ok(axes)
    }

    fn guessed(&self, unread: &Unread<'_>, roles: &[Option<Axis>]) -> Result<Axes> {
        let Unread { field, channels, paired, .. } = *unread;
        let Selection { frames, time_stride, history, .. } = *self.selection;
        let mut metadata = Metadata::new(self.file, self.layout, field.variables[0]);
        let mut named = roles.to_vec();
        if roles.iter().any(Option::is_some) {
            // The coordinates have had their say, through the dimensions that they lie along.
            metadata = Metadata::default();
        } else if metadata.has_rows_for(self.file, &field.shape) {
            named[0] = Some(Axis::Sample);
        }
        let times = metadata.times(self.file);
        let timed = times.is_some_and(|times| times > 1 && field.shape.contains(&times)) && field.name != "input";
        let asked = frames.is_some() || time_stride.is_some() || history.is_some_and(|frames| frames > 1);
        let solved = field.name == PREFERRED[0];
        let expects_time = !paired && (self.purpose == Purpose::Truth || timed || asked || solved);
        let named_frames = roles.iter().position(|&role| role == Some(Axis::Time)).map(|at| field.shape[at]);
        let grid = self.stored_grid(&field.shape);
        let clues = Clues {
            channels,
            dimensions: self.needs.map(|needs| needs.kind.dimensions),
            grid: grid.as_deref(),
            sides: metadata.sides(self.file),
            times,
            named: &named,
            in_time: named_frames.map_or(expects_time, |frames| frames > 1),
            foreign: self.file.format.is_matlab() || timed,
        };
        let hint = self.needs.filter(|_| history.is_none()).map_or(String::new(), Needs::history_hint);
        clues.axes(&field.shape).map_err(|error| Error::Input(format!("{error}{hint}")))
    }

    /// The sides that the model would like an array of this shape to have before the stride.
    fn stored_grid(&self, shape: &[usize]) -> Option<Vec<usize>> {
        let stride = self.selection.space_stride.unwrap_or(1);
        let stored =
            |&side: &usize| shape.iter().copied().find(|length| length.div_ceil(stride) == side).unwrap_or(side);
        Some(self.needs?.grid.as_ref()?.iter().map(stored).collect())
    }
}

/// The axes of a forcing that is one number for each frame, or for each frame of each sample.
fn uniform(leader: &Field, field: &Field, roles: &[Option<Axis>]) -> Option<Axes> {
    if roles.iter().all(|role| matches!(role, Some(Axis::Sample | Axis::Time))) {
        return Some(Axes(roles.iter().flatten().copied().collect()));
    }
    let fits =
        |axes: &Vec<Axis>| axes.iter().map(|&axis| leader.length(axis)).eq(field.shape.iter().copied().map(Some));
    let is_unnamed = roles.iter().all(Option::is_none);
    [vec![Axis::Time], vec![Axis::Sample, Axis::Time]].into_iter().find(|axes| is_unnamed && fits(axes)).map(Axes)
}

/// The axes of an array of one channel that has the leader's samples or its frames, but not both, such as a mask.
fn beside(leader: &Field, shape: &[usize]) -> Result<Option<Axes>> {
    let long = |axis: Axis| leader.axes.length(axis, &leader.shape).is_some_and(|length| length > 1);
    if !long(Axis::Sample) || !long(Axis::Time) {
        return Ok(None);
    }
    let without = |lacking: Axis| {
        let is_kept = |&(&axis, &length): &(&Axis, &usize)| length > 1 && axis != lacking && axis != Axis::Channel;
        let (axes, lengths): (Vec<Axis>, Vec<usize>) = leader.axes.0.iter().zip(&leader.shape).filter(is_kept).unzip();
        Axes(axes).fitted(shape).filter(|_| shape.iter().filter(|&&length| length > 1).eq(&lengths))
    };
    let readings = Vec::from_iter([Axis::Time, Axis::Sample].into_iter().filter_map(without));
    (!readings.is_empty()).then(|| one_of(&readings, shape)).transpose()
}
