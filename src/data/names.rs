//! What a file calls its channels, and which of a model's channels such a name stands for.

use super::axes::Axis;
use super::field::Field;
use super::metadata::PREFERRED;
use super::store::DataFile;
use crate::error::Result;
use crate::model::description::LETTERS;

/// Names that say nothing of what an array holds.
const GENERIC: [&str; 6] = ["array", "data", "tensor", "target", "static", "__xarray_dataarray_variable__"];
/// What solvers call the quantities of the built-in equations, in lower case and without punctuation.
const SYNONYMS: [(&str, &[&str]); 19] = [
    ("density", &["rho", "dens"]),
    ("momentum_x", &["xmomentum", "momx", "xmom", "mx", "rhou", "rhovx", "hu"]),
    ("momentum_y", &["ymomentum", "momy", "ymom", "my", "rhov", "rhovy", "hv"]),
    ("momentum_z", &["zmomentum", "momz", "zmom", "mz", "rhow", "rhovz"]),
    ("energy", &["totalenergy", "etot", "ener", "rhoe", "e"]),
    ("velocity_x", &["xvelocity", "velx", "xvel", "vx", "ux", "u"]),
    ("velocity_y", &["yvelocity", "vely", "yvel", "vy", "uy", "v"]),
    ("velocity_z", &["zvelocity", "velz", "zvel", "vz", "uz", "w"]),
    ("pressure", &["pres", "press", "p"]),
    ("height", &["depth", "h"]),
    ("bed", &["bathymetry", "topography", "b"]),
    ("vorticity", &["omega"]),
    ("point_x", &["x"]),
    ("point_y", &["y"]),
    ("point_z", &["z"]),
    ("normal_x", &["nx"]),
    ("normal_y", &["ny"]),
    ("normal_z", &["nz"]),
    ("pressure_coefficient", &["cp"]),
];

/// One of the channels that a file's chosen arrays hold.
#[derive(Clone)]
pub struct Label {
    pub name: String,
    pub origin: Origin,
    pub unit: Option<String>,
    /// The letter of the axis that it points along, where x is 0, if it is a component of a vector.
    pub letter: Option<usize>,
    /// The index of its field.
    pub field: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// The file has a name for each channel of the array.
    Coordinate,
    /// It is named after its array.
    Array,
    /// Its array's name does not tell it from any other quantity.
    Position,
}

/// How a stored quantity becomes one of an equation's conserved ones.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Same,
    /// Times the density or the height, it is a momentum.
    Velocity,
    /// With the kinetic energy, it gives an ideal gas's total energy.
    Pressure,
}

/// The names that one of a model's channels may have in a file, best first.
pub struct Spellings {
    exact: String,
    keys: Vec<(String, Form)>,
}

impl Spellings {
    /// A channel of a built-in equation also has synonyms, and may be given as a primitive variable.
    pub fn new(name: &str, is_built_in: bool) -> Self {
        let primitive = match name.strip_prefix("momentum") {
            Some(component) => Some((format!("velocity{component}"), Form::Velocity)),
            None => (name == "energy").then(|| ("pressure".to_owned(), Form::Pressure)),
        };
        let mut keys = Vec::new();
        for (name, form) in [(name.to_owned(), Form::Same)].into_iter().chain(primitive.filter(|_| is_built_in)) {
            let synonyms = SYNONYMS.iter().filter(|(known, _)| is_built_in && *known == name).flat_map(|found| found.1);
            keys.push((key(&name), form));
            keys.extend(synonyms.map(|&synonym| (synonym.to_owned(), form)));
        }
        Self { exact: name.to_owned(), keys }
    }

    /// The index of the name that is the best spelling, and its form. Two equally good ones give none.
    pub fn find<'a>(&self, names: impl Iterator<Item = (usize, &'a str)> + Clone) -> Option<(usize, Form)> {
        let exact = Vec::from_iter(names.clone().filter(|(_, name)| *name == self.exact));
        let loose = self
            .keys
            .iter()
            .map(|(known, form)| (Vec::from_iter(names.clone().filter(|(_, name)| key(name) == *known)), *form));
        let (found, form) = [(exact, Form::Same)].into_iter().chain(loose).find(|(found, _)| !found.is_empty())?;
        (found.len() == 1).then(|| (found[0].0, form))
    }

    /// The spellings of an array that would hold this channel as one of its components.
    pub fn of_whole(&self, is_built_in: bool) -> Option<Self> {
        let (stem, component) = self.exact.rsplit_once('_')?;
        (LETTERS.contains(&component) || component.parse::<usize>().is_ok()).then(|| Self::new(stem, is_built_in))
    }
}

fn key(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The label of each channel of the fields, on a grid of so many `dimensions`.
pub fn labels(file: &mut DataFile, fields: &[Field], dimensions: usize) -> Result<Vec<Label>> {
    let mut labels = Vec::new();
    for (index, field) in fields.iter().enumerate() {
        let leaf = field.leaf();
        let count = field.channels();
        let unit = file.unit(field.variables[0])?;
        let label = |name: String, origin| Label { name, origin, unit: unit.clone(), letter: None, field: index };
        if let Some((names, units)) = coordinate(file, field)? {
            let own_unit = |channel: usize| units.get(channel).filter(|unit| !unit.is_empty()).cloned();
            labels.extend(names.into_iter().enumerate().map(|(channel, name)| Label {
                unit: own_unit(channel).or(unit.clone()),
                ..label(name, Origin::Coordinate)
            }));
            continue;
        }
        let has_components = count == dimensions && field.axes.0.last() == Some(&Axis::Channel);
        let is_vector =
            has_components && (field.name.starts_with("t1_fields/") || ["velocity", "force"].contains(&leaf));
        let is_generic = GENERIC.contains(&leaf) || PREFERRED.contains(&leaf) || leaf.starts_with("arr_");
        let is_anonymous = is_generic || fields.len() == 1 && count > 1 && !is_vector;
        let origin = if is_anonymous { Origin::Position } else { Origin::Array };
        labels.extend((0..count).map(|component| {
            let name = match count {
                1 => leaf.to_owned(),
                _ if has_components => format!("{leaf}_{}", LETTERS[component]),
                _ => format!("{leaf}_{component}"),
            };
            Label { letter: is_vector.then_some(component), ..label(name, origin) }
        }));
    }
    find_components(&mut labels, fields);
    Ok(labels)
}

/// What a name has besides a first or a last x, y or z, and that letter. A lone `u` or `v` may be a species.
fn component_of(name: &str) -> Option<(String, usize)> {
    let short = key(name);
    let mut components = SYNONYMS.iter().filter(|(known, _)| known.contains('_'));
    let known = components.find(|(_, synonyms)| short.len() > 1 && synonyms.contains(&short.as_str()));
    let name = known.filter(|_| !short.ends_with(['x', 'y', 'z'])).map_or(name, |known| known.0).to_lowercase();
    let first = |letter: usize| {
        let rest = name.strip_prefix(LETTERS[letter]).filter(|rest| rest.starts_with(['-', '_', ' ']))?;
        Some((rest.to_owned(), letter))
    };
    let last = |letter: usize| Some((name.strip_suffix(LETTERS[letter])?.to_owned(), letter));
    // A first letter wins, or `y_flux` would lie along x.
    (0..3).find_map(first).or_else(|| (0..3).find_map(last)).filter(|(stem, _)| !stem.is_empty())
}

/// Channels that the file itself names alike but for an x, y or z, such as `Vx` and `Vy`, are those of a vector.
fn find_components(labels: &mut [Label], fields: &[Field]) {
    let split = |label: &Label| {
        let is_own_name = label.origin == Origin::Coordinate || fields[label.field].channels() == 1;
        component_of(&label.name).filter(|_| is_own_name)
    };
    let parts = Vec::from_iter(labels.iter().map(split));
    for (label, part) in labels.iter_mut().zip(&parts) {
        let Some((stem, letter)) = part else { continue };
        let has_sibling = parts.iter().flatten().any(|(other, its_letter)| other == stem && its_letter != letter);
        if has_sibling || stem == "v" || stem.ends_with('_') {
            label.letter = Some(*letter);
        }
    }
}

/// The names along a field's axis of channels, and their units if an array beside the names has them.
fn coordinate(file: &mut DataFile, field: &Field) -> Result<Option<(Vec<String>, Vec<String>)>> {
    let Some(position) = field.axes.position(Axis::Channel) else { return Ok(None) };
    let stored = file.variables[field.variables[0]].clone();
    let own = format!("{}_channel", stored.leaf());
    let dimension = stored.dimensions.get(position).filter(|name| !name.is_empty());
    let usual = [own.as_str(), "channel", "channels", "channel_names"];
    let candidates = dimension.map(String::as_str).into_iter().chain(usual);
    for name in candidates.map(|leaf| format!("{}{leaf}", stored.group())) {
        let lies_along =
            |&index: &usize| file.variables[index].dimensions.first().is_none_or(|own| Some(own) == dimension);
        let Some(index) = file.find(&name).filter(lies_along) else { continue };
        let names = file.texts(index)?;
        if names.len() == field.channels() && !names.iter().any(String::is_empty) {
            let units = file.find(&format!("{name}_units")).map(|index| file.texts(index)).transpose()?;
            return Ok(Some((names, units.unwrap_or_default())));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::component_of;

    #[test]
    fn the_usual_names_of_a_vectors_components_share_a_stem() {
        for names in [["x-momentum", "y-momentum"], ["hu", "hv"], ["Vx", "Vy"], ["x_flux", "y_flux"], ["xvel", "yvel"]]
        {
            let [along_x, along_y] = names.map(|name| component_of(name).unwrap());
            assert_eq!((along_x.1, along_y.1), (0, 1));
            assert_eq!(along_x.0, along_y.0);
        }
        assert_eq!(["u", "v", "x", "yield", "rho"].map(component_of), [const { None }; 5]);
    }
}
