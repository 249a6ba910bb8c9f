//! Decides which of the chosen arrays' channels are read, in what order, and in which roles.

use super::channels::Column;
use super::field::Field;
use super::findings::Findings;
use super::matching::Matcher;
use super::names::labels;
use super::requirements::{Needs, Purpose};
use super::selection::Selection;
use super::set::DataSet;
use crate::domain::InputLayout;
use crate::error::Result;
use crate::model::description::Role;

impl DataSet {
    /// The model gives the channels their roles. Without one, or where none of its channels is matched, the flags do.
    pub(super) fn arrange(
        &mut self,
        selection: &Selection,
        needs: Option<&Needs>,
        purpose: Purpose,
        findings: &mut Findings,
    ) -> Result<()> {
        let shown = self.path().display().to_string();
        let matcher = |listed: &[String]| Matcher {
            model: needs.map_or("", |needs| &needs.name),
            file: &shown,
            is_built_in: needs.is_some_and(|needs| needs.equation.is_some()),
            is_listed: !listed.is_empty(),
        };
        let [wanted, wanted_targets] = needs.map(|needs| needs.channels(purpose)).unwrap_or_default();
        let found = labels(&mut self.file, &self.fields, self.grid.len())?;
        // The arrays that flags name as forcings and as diagnostics are the last.
        let first_diagnostic = self.fields.len() - selection.diagnostic.len();
        let forcings = first_diagnostic - selection.forcing.len()..first_diagnostic;
        if needs.is_none_or(|needs| needs.layout == InputLayout::ONE_FRAME) {
            self.statics += found.iter().filter(|label| forcings.contains(&label.field)).count();
            self.input_layout.statics = self.input_layout.statics.max(self.statics);
        }

        let mut columns = matcher(&selection.variable).columns(&wanted, &found, findings)?.unwrap_or_else(|| {
            let read = found.iter().filter(|label| label.field < first_diagnostic).count();
            let role = |index: usize| match index {
                _ if index >= read => Role::Diagnostic,
                _ if self.is_steady() || index + self.statics >= read => Role::Static,
                _ => Role::Predicted,
            };
            found.iter().enumerate().map(|(index, label)| Column::found(index, label, role(index))).collect()
        });
        for column in &mut columns {
            if column.place(&self.fields).is_some_and(|(field, _)| forcings.contains(&field)) {
                column.channel.role = Role::Forcing;
            }
        }
        allow_holes(&columns, &mut self.fields);
        let is_diagnostic = |column: &Column| column.channel.role == Role::Diagnostic;
        (self.other_columns, self.columns) = columns.into_iter().partition(is_diagnostic);

        if self.is_steady() {
            let found = labels(&mut self.file, &self.targets, self.grid.len())?;
            let wanted = if purpose == Purpose::Truth { &wanted_targets[..] } else { &[] };
            let matched = matcher(&selection.target).columns(wanted, &found, findings)?;
            let column = |(index, label)| Column::found(index, label, Role::Predicted);
            self.other_columns = matched.unwrap_or_else(|| found.iter().enumerate().map(column).collect());
            allow_holes(&self.other_columns, &mut self.targets);
        }
        Ok(())
    }
}

/// A field may have missing values if the model has something to fill one of its channels with.
fn allow_holes(columns: &[Column], fields: &mut [Field]) {
    for column in columns {
        if let Some((field, _)) = column.place(fields) {
            fields[field].may_have_holes |= column.channel.fill.is_some();
        }
    }
}
