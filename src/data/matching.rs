//! Which of a file's channels is which of a model's. Labelled ones are matched by name, and the rest by position.

use super::channels::Column;
use super::findings::Findings;
use super::names::{Form, Label, Origin, Spellings};
use super::units::factor;
use crate::error::{Result, ensure};
use crate::model::description::{Channel, Role};

pub struct Matcher<'a> {
    /// The names of the model and of the file, for messages.
    pub model: &'a str,
    pub file: &'a str,
    /// The channels are those of a built-in equation.
    pub is_built_in: bool,
    /// The user has listed the arrays, and so has given their order.
    pub is_listed: bool,
}

type Source = Option<(usize, Form)>;

impl Matcher<'_> {
    /// A column for each of the `wanted` channels, or `None` if neither names nor their number pair them up.
    pub fn columns(
        &self,
        wanted: &[Channel],
        labels: &[Label],
        findings: &mut Findings,
    ) -> Result<Option<Vec<Column>>> {
        if wanted.is_empty() {
            return Ok(None);
        }
        let stored = Vec::from_iter(wanted.iter().filter(|channel| channel.role != Role::Mask));
        let mut sources = self.by_name(&stored, labels);
        let is_spare = |&index: &usize| sources.iter().flatten().all(|&(taken, _)| taken != index);
        let spare = Vec::from_iter((0..labels.len()).filter(is_spare));
        let unmatched = Vec::from_iter((0..stored.len()).filter(|&channel| sources[channel].is_none()));
        if unmatched.is_empty() {
            if spare.iter().any(|&index| self.is_listed && labels[index].origin != Origin::Coordinate) {
                return Ok(None);
            }
        } else if unmatched.len() == spare.len() {
            self.check_positions(&stored, labels, &spare, findings);
            unmatched.iter().zip(&spare).for_each(|(&channel, &index)| sources[channel] = Some((index, Form::Same)));
        } else {
            let model = self.model;
            let file = self.file;
            let lacking = names(unmatched.iter().map(|&channel| stored[channel]));
            let found = Vec::from_iter(labels.iter().map(|label| &label.name));
            ensure!(
                unmatched.len() == stored.len(),
                Input,
                "{file} gives the channels {found:?}, but {model} also takes {lacking:?}; choose the arrays with \
                 --variable"
            );
            return Ok(None);
        }

        let mut sources = sources.into_iter().flatten();
        let column = |channel: &Channel| {
            let Some((index, form)) = (channel.role != Role::Mask).then(|| sources.next()).flatten() else {
                return Column::mask(channel.clone());
            };
            self.check_unit(channel, &labels[index], findings);
            Column::matched(channel, index, &labels[index], form)
        };
        Ok(Some(wanted.iter().map(column).collect()))
    }

    fn by_name(&self, stored: &[&Channel], labels: &[Label]) -> Vec<Source> {
        let mut sources: Vec<Source> = Vec::new();
        for channel in stored {
            let is_free = |&(index, label): &(usize, &Label)| {
                let is_taken = sources.iter().flatten().any(|&(taken, _)| taken == index);
                // An array that is called `T` is not the channel `t` if the model has both.
                let is_anothers =
                    stored.iter().any(|other| other != channel && other.name.as_ref() == Some(&label.name));
                !is_taken && !is_anothers
            };
            let free = labels.iter().enumerate().filter(is_free).map(|(index, label)| (index, label.name.as_str()));
            let found = channel.name.as_ref().and_then(|name| Spellings::new(name, self.is_built_in).find(free));
            sources.push(found);
        }
        sources
    }

    /// Objects to taking the `spare` channels by position where their names say that they are something else.
    fn check_positions(&self, stored: &[&Channel], labels: &[Label], spare: &[usize], findings: &mut Findings) {
        let is_named = |&index: &usize| match labels[index].origin {
            Origin::Coordinate => true,
            Origin::Array => !self.is_listed,
            Origin::Position => false,
        };
        if !spare.iter().any(is_named) || stored.iter().any(|channel| channel.name.is_none()) {
            return;
        }
        let model = self.model;
        let file = self.file;
        let found = Vec::from_iter(labels.iter().map(|label| &label.name));
        let differs =
            format!("{file} gives the channels {found:?}, but {model} takes {:?}", names(stored.iter().copied()));
        if stored.len() > 1 {
            findings
                .mismatches
                .push(format!("{differs}; rename them, or list the arrays in that order with --variable"));
        } else if !self.is_built_in {
            findings.warnings.push(differs);
        }
    }

    fn check_unit(&self, channel: &Channel, label: &Label, findings: &mut Findings) {
        let (Some(own), Some(found)) = (&channel.unit, &label.unit) else { return };
        if factor(found, own) != Some(1.0) {
            let Self { model, file, .. } = self;
            findings
                .mismatches
                .push(format!("`{}` in {file} is in {found}, but {model} takes it in {own}", label.name));
        }
    }
}

fn names<'a>(channels: impl Iterator<Item = &'a Channel>) -> Vec<&'a str> {
    channels.filter_map(|channel| channel.name.as_deref()).collect()
}
