//! Which of a file's arrays are meant.

use super::axes::{Axes, Axis};
use super::choose_axes::Unread;
use super::field::Field;
use super::guess_axes::counted;
use super::layout::Layout;
use super::metadata::PREFERRED;
use super::names::Spellings;
use super::requirements::{Needs, Purpose};
use super::selection::Selection;
use super::store::{Attribute, DataFile, Variable};
use crate::error::{Error, Result, ensure, fail};
use crate::model::description::{Channel, Role};

/// The spacings of a grid and of its frames, which a file may give for each sample.
const SPACINGS: [&str; 4] = ["dt", "dx", "dy", "dz"];
const MAX_NAMES_SHOWN: usize = 20;

/// Its errors do not name the file.
pub struct Chooser<'a> {
    pub file: &'a DataFile,
    pub layout: &'a Layout,
    pub selection: &'a Selection,
    pub needs: Option<&'a Needs>,
    pub purpose: Purpose,
}

impl Chooser<'_> {
    /// The fields, and a steady problem's targets.
    pub fn fields(&self) -> Result<[Vec<Field>; 2]> {
        let axes = &self.selection.axes;
        let input_layout = self.selection.input_layout();
        let [variables, targets] = &self.names()?;
        let arrays = variables.len() + targets.len();
        ensure!(
            axes.len() < 2 || axes.len() == arrays,
            Input,
            "--axes has {} words for {}; write one word, such as stxy, or one for each array",
            axes.len(),
            counted(arrays, "array")
        );

        let channels = self.needs.map(|needs| needs.stored_channels(input_layout)).transpose()?;
        // A mask comes from the holes, and a truth has the diagnostics too.
        let count = |role| self.needs.map_or(0, |needs| needs.description.count(role));
        let diagnostics = if self.purpose == Purpose::Truth { count(Role::Diagnostic) } else { 0 };
        let is_steady = self.needs.is_some_and(|needs| needs.steady);
        let masks = if input_layout.statics > 0 || is_steady { count(Role::Mask) } else { 0 };
        let channels = channels.map(|channels| channels + diagnostics - masks);
        let mut fields = Vec::new();
        let mut shares = Vec::new();
        for (names, channels) in [(variables, channels), (targets, self.needs.map(|needs| needs.outputs))] {
            // Several arrays share the model's channels in a way that is known only if each has one.
            let each = if names.len() == 1 { channels } else { channels.filter(|&all| all == names.len()).map(|_| 1) };
            for name in names {
                fields.push(self.field(name)?);
                shares.push(each);
            }
        }

        // The array with the most axes comes first, since it shows what those of the others are.
        let mut order = Vec::from_iter(0..arrays);
        order.sort_by_key(|&index| std::cmp::Reverse(fields[index].shape.len()));
        for &index in &order {
            fields[index].axes = self.axes(&Unread {
                field: &fields[index],
                given: axes.get(index).or(axes.first()),
                channels: shares[index],
                paired: !targets.is_empty(),
                leader: (index != order[0]).then(|| &fields[order[0]]),
            })?;
        }
        let targets = fields.split_off(variables.len());
        Ok([fields, targets])
    }

    /// The names of the arrays to read as fields, and as targets. Forcings and diagnostics that flags name come last.
    fn names(&self) -> Result<[Vec<String>; 2]> {
        let Selection { variable, target, forcing, diagnostic, .. } = self.selection;
        let layout = self.layout;
        let [fields, targets] = self.needs.map(|needs| needs.channels(self.purpose)).unwrap_or_default();
        let is_settled = !layout.targets.is_empty() || PREFERRED.iter().any(|name| self.file.find(name).is_some());
        let by_name = if variable.is_empty() && !is_settled { self.named_as(&fields) } else { None };
        let mut variables = match (variable.as_slice(), &by_name, layout.variables.as_slice()) {
            ([], Some(named), _) => named.clone(),
            ([], None, []) => vec![self.only_field()?],
            ([], None, usual) if self.selection.input_layout().statics > 0 => [usual, &layout.statics].concat(),
            ([], None, usual) => usual.to_vec(),
            (given, ..) => given.to_vec(),
        };
        let needs_targets = self.purpose == Purpose::Truth && self.needs.is_some_and(|needs| needs.steady);
        let targets = if !target.is_empty() {
            target.clone()
        } else if by_name.is_some() && needs_targets {
            self.named_as(&targets).unwrap_or_default()
        } else if variables == layout.variables {
            layout.targets.clone()
        } else {
            Vec::new()
        };
        let last = [&forcing[..], diagnostic].concat();
        variables.retain(|name| !last.iter().any(|other| other == name || name.ends_with(&format!("/{other}"))));
        ensure!(!variables.is_empty(), Input, "it gives nothing to predict; name such an array with --variable");
        Ok([[variables, last].concat(), targets])
    }

    /// The arrays that hold these channels, if each one's name is that of an array or of one's component.
    fn named_as(&self, channels: &[Channel]) -> Option<Vec<String>> {
        let is_built_in = self.needs?.equation.is_some();
        let variables = &self.file.variables;
        let is_candidate = |&index: &usize| {
            let is_listed = self.layout.fields.iter().any(|field| field.variables == [index]);
            let is_scalar = variables[index].name.starts_with("scalars/");
            variables[index].numeric && (self.layout.space.is_empty() || is_listed || is_scalar)
        };
        let leaves = (0..variables.len()).filter(is_candidate).map(|index| (index, variables[index].leaf()));
        let mut names = Vec::new();
        for channel in channels.iter().filter(|channel| channel.role != Role::Mask) {
            let spellings = Spellings::new(channel.name.as_ref()?, is_built_in);
            let whole = || spellings.of_whole(is_built_in)?.find(leaves.clone());
            let found = &variables[spellings.find(leaves.clone()).or_else(whole)?.0];
            if found.count() < 2 && channel.role != Role::Forcing {
                return None;
            }
            names.extend((!names.contains(&found.name)).then(|| found.name.clone()));
        }
        Some(names).filter(|names| !names.is_empty())
    }

    /// Whether the file holds whole inputs, with a model's past frames and static channels stacked already.
    pub fn finds_stacked_inputs(&self) -> bool {
        let Ok([fields, targets]) = self.fields() else { return false };
        let channels: usize = fields.iter().map(Field::channels).sum();
        let in_time = fields.iter().any(|field| field.length(Axis::Time).is_some_and(|frames| frames > 1));
        let has_truth = self.purpose != Purpose::Truth || !targets.is_empty();
        self.needs.is_some_and(|needs| needs.kind.channels == channels) && !in_time && has_truth && !self.layout.is_own
    }

    fn only_field(&self) -> Result<String> {
        let Selection { target, forcing, diagnostic, .. } = self.selection;
        let has_role = |name: &String| [target, forcing, diagnostic].iter().any(|names| names.contains(name));
        let all = || self.file.variables.iter().filter(|variable| !has_role(&variable.name));
        if let Some(name) = PREFERRED.into_iter().find(|&name| all().any(|variable| variable.name == name)) {
            return Ok(name.to_owned());
        }
        let is_parameter = |variable: &Variable| {
            let own = self.needs.iter().flat_map(|needs| &needs.parameters).map(|(name, _)| name.as_str());
            let is_named = own.chain(SPACINGS).any(|name| name.eq_ignore_ascii_case(variable.leaf()));
            variable.count() <= 1 || variable.is_vector() && is_named
        };
        let mut fields = Vec::from_iter(all().filter(|one| one.numeric && !one.is_coordinate() && !is_parameter(one)));
        let largest = fields.iter().copied().max_by_key(|variable| variable.shape.len());
        let cited = cited_as_coordinates(self.file)?;
        fields.retain(|one| {
            let is_dimension = one.dimensions == [one.leaf()];
            let is_by_sample = largest.is_some_and(|field| one.is_coordinate_by_sample(field));
            !is_dimension && !is_by_sample && !cited.contains(&one.name)
        });
        // Beside an array of several axes, a vector is a field only if it has the model's grid.
        if fields.iter().any(|variable| !variable.is_vector()) {
            let grid = self.needs.and_then(|needs| needs.grid.as_deref());
            fields.retain(|variable| !variable.is_vector() || grid == Some(&[variable.count()]));
        }
        if fields.is_empty() {
            all().filter(|variable| variable.obstacle.is_some()).try_for_each(Variable::check_readable)?;
            fields.extend(all());
        }
        match fields.as_slice() {
            [] => fail!(Input, "it holds no arrays"),
            [only] => Ok(only.name.clone()),
            several => fail!(
                Input,
                "it holds the arrays {}; choose with --variable, and a steady problem's solution with --target{}",
                listed(several.iter().copied()),
                self.channels_hint()
            ),
        }
    }

    fn channels_hint(&self) -> String {
        let Some(needs) = self.needs else { return String::new() };
        let [mut fields, _] = needs.channels(self.purpose);
        fields.retain(|channel| channel.role != Role::Mask);
        let names = Vec::from_iter(fields.into_iter().filter_map(|channel| channel.name));
        if names.is_empty() { String::new() } else { format!("; {} takes {names:?}, in that order", needs.name) }
    }

    /// Finds an array by its whole name, or by the last part if no other array or field of the layout ends so.
    fn find(&self, name: &str) -> Result<usize> {
        let name = name.trim_start_matches('/');
        let variables = &self.file.variables;
        let mut ending = Vec::from_iter((0..variables.len()).filter(|&index| variables[index].leaf() == name));
        if ending.len() > 1 {
            ending.retain(|&index| self.layout.fields.iter().any(|field| field.variables == [index]));
        }
        self.file.find(name).or(ending.first().copied().filter(|_| ending.len() == 1)).ok_or_else(|| {
            Error::Input(format!("no one array is called `{name}`; it holds {}", listed(variables.iter())))
        })
    }

    /// It has axes only if the layout knows them.
    fn field(&self, name: &str) -> Result<Field> {
        let known = |name: &str| self.layout.fields.iter().find(|field| field.name == name).cloned();
        let field = match known(name) {
            Some(field) => field,
            None => {
                let unknown = Field::new(self.file, self.find(name)?, Axes(Vec::new()));
                known(&unknown.name).unwrap_or(unknown)
            }
        };
        self.file.variables[field.variables[0]].check_readable()?;
        Ok(field)
    }
}

/// The arrays that others name as their `coordinates` or their cells' `bounds`, as the CF conventions have it.
fn cited_as_coordinates(file: &DataFile) -> Result<Vec<String>> {
    let mut cited = Vec::new();
    for variable in file.variables.iter().filter(|_| file.format.is_netcdf()) {
        let attributes = file.attributes(&variable.name)?;
        let lists =
            ["coordinates", "bounds"].into_iter().filter_map(|name| attributes.get(name).and_then(Attribute::text));
        cited.extend(lists.flat_map(str::split_whitespace).map(|leaf| format!("{}{leaf}", variable.group())));
    }
    Ok(cited)
}

fn listed<'a>(variables: impl ExactSizeIterator<Item = &'a Variable>) -> String {
    let more = variables.len().saturating_sub(MAX_NAMES_SHOWN);
    let names = Vec::from_iter(variables.take(MAX_NAMES_SHOWN).map(|variable| &variable.name));
    if more == 0 { format!("{names:?}") } else { format!("{names:?} and {more} more") }
}
