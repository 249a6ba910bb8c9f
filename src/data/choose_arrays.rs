//! Which of a file's arrays are meant.

use super::axes::{Axes, Axis};
use super::choose_axes::Unread;
use super::field::Field;
use super::guess_axes::counted;
use super::layout::Layout;
use super::metadata::PREFERRED;
use super::requirements::{Needs, Purpose};
use super::selection::Selection;
use super::store::{Attribute, DataFile, Variable};
use crate::error::{Error, Result, ensure, fail};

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
        let Selection { variable, target, axes, .. } = self.selection;
        let input_layout = self.selection.input_layout();
        let variables = match (variable.as_slice(), self.layout.variables.as_slice()) {
            ([], []) => vec![self.only_field()?],
            ([], usual) if input_layout.statics > 0 => [usual, &self.layout.statics].concat(),
            ([], usual) => usual.to_vec(),
            (given, _) => given.to_vec(),
        };
        let usual = target.is_empty() && variables == self.layout.variables;
        let targets = if usual { &self.layout.targets } else { target };
        let arrays = variables.len() + targets.len();
        ensure!(
            axes.len() < 2 || axes.len() == arrays,
            Input,
            "--axes has {} words for {}; write one word, such as stxy, or one for each array",
            axes.len(),
            counted(arrays, "array")
        );

        let channels = self.needs.map(|needs| needs.stored_channels(input_layout)).transpose()?;
        let mut fields = Vec::new();
        let mut shares = Vec::new();
        for (names, channels) in [(&variables, channels), (targets, self.needs.map(|needs| needs.outputs))] {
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

    /// Whether the file holds whole inputs, with a model's past frames and static channels stacked already.
    pub fn finds_stacked_inputs(&self) -> bool {
        let Ok([fields, targets]) = self.fields() else { return false };
        let channels: usize = fields.iter().map(Field::channels).sum();
        let in_time = fields.iter().any(|field| field.length(Axis::Time).is_some_and(|frames| frames > 1));
        let has_truth = self.purpose == Purpose::Inputs || !targets.is_empty();
        self.needs.is_some_and(|needs| needs.kind.channels == channels) && !in_time && has_truth
    }

    fn only_field(&self) -> Result<String> {
        let all = || self.file.variables.iter().filter(|variable| !self.selection.target.contains(&variable.name));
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
                "it holds the arrays {}; choose with --variable, and a steady problem's solution with --target",
                listed(several.iter().copied())
            ),
        }
    }

    /// Finds an array by its whole name, or by the last part if no other array or field of the layout ends so.
    fn find(&self, name: &str) -> Result<usize> {
        let (name, variables) = (name.trim_start_matches('/'), &self.file.variables);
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
