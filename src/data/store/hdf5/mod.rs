//! HDF5, and so NetCDF-4 and MATLAB's version 7.3 files, whose axes are stored in reverse.

mod dimensions;
mod links;
mod written;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, cast_slice};
use rust_hdf5::format::FormatError;
use rust_hdf5::format::superblock::{SuperblockV0V1, SuperblockV2V3};
use rust_hdf5::{ByteOrder, Complex32, Complex64, DatatypeMessage, H5Attribute, H5Dataset, H5File, H5Type, Hdf5Error};

pub use self::dimensions::PLACEHOLDER;
use self::links::Linked;
use self::written::Wanted;
use super::element::{Class, Element};
use super::format::{start_of, superblock};
use super::{Attribute, Attributes, MAX_TEXT_BYTES, Opened, Sink, Store, Variable, filled, unsupported};

/// NetCDF-4 puts this before the name of a variable that is named as a dimension, and is not its coordinate.
const NOT_A_COORDINATE: &str = "_nc4_non_coord_";

struct Hdf5 {
    file: H5File,
    path: PathBuf,
    entries: Vec<Entry>,
    by_name: HashMap<String, usize>,
}

/// What is kept of a dataset. One that cannot be opened has nothing.
#[derive(Default)]
struct Entry {
    dataset: Option<H5Dataset>,
    element: Option<Element>,
    attributes: Attributes,
    /// The file that holds it, which is another behind an external link.
    holder: PathBuf,
}

pub fn open(path: &Path, matlab: bool) -> io::Result<Opened> {
    let path = std::path::absolute(path)?;
    // Cluster file systems often have no locks, and nothing is written.
    let file = H5File::options().no_locking().open(&path).map_err(|cause| unless_unclosed(&path, failure(cause)))?;
    let mut arrays = list(&file, &path, matlab).map_err(|cause| unless_unclosed(&path, failure(cause)))?;
    dimensions::name_all(&mut arrays);
    arrays.retain(|(entry, _)| !dimensions::is_placeholder(entry));
    let (entries, variables): (Vec<_>, Vec<_>) = arrays.into_iter().unzip();
    let by_name = variables.iter().map(|variable| variable.name.clone()).zip(0..).collect();
    Ok((Box::new(Hdf5 { file, path, entries, by_name }), variables))
}

/// The file's own datasets and those behind its external links, by name.
fn list(file: &H5File, path: &Path, matlab: bool) -> Result<Vec<(Entry, Variable)>, Hdf5Error> {
    let own = file.dataset_names()?.into_iter().map(|name| Linked { name, holder: Ok(path.to_owned()) });
    let mut all = Vec::from_iter(own.chain(links::linked(file.root_group(), path)?));
    // MATLAB keeps the contents of cells and objects in `#refs#` and `#subsystem#`.
    all.retain(|found| !(matlab && found.name.starts_with('#')));
    all.sort_by(|a, b| a.name.cmp(&b.name));
    let mut arrays = Vec::new();
    for Linked { name, holder } in all {
        let is_own = holder.as_deref() == Ok(path);
        // An array that is out of reach need not keep the rest of the file from being read.
        let obstacle = match holder.map(|holder| describe(file, &name, holder, matlab)) {
            Ok(Ok(array)) => {
                arrays.push(array);
                continue;
            }
            Ok(Err(Hdf5Error::Unsupported(feature))) => format!("it uses what atca cannot read ({feature})"),
            Ok(Err(cause)) if is_own => return Err(cause),
            Ok(Err(cause)) => format!("its link cannot be followed ({cause})"),
            Err(reason) => reason,
        };
        let variable = Variable { name, dtype: "unknown".into(), obstacle: Some(obstacle), ..Variable::default() };
        arrays.push((Entry::default(), variable));
    }
    Ok(arrays)
}

fn describe(file: &H5File, name: &str, holder: PathBuf, matlab: bool) -> Result<(Entry, Variable), Hdf5Error> {
    let dataset = file.dataset(name)?;
    let datatype = dataset.datatype()?;
    let attributes = attributes(dataset.attr_names()?, |name| dataset.attr(name))?;
    let is_text = matlab && attributes.get("MATLAB_class").and_then(Attribute::text) == Some("char");
    let element = element(&datatype).filter(|_| !is_text && !dataset.is_null());
    let mut variable = Variable {
        name: name.replace(NOT_A_COORDINATE, ""),
        shape: dataset.shape()?.iter().map(|&length| length as usize).collect(),
        dtype: element.map_or(if is_text { "char".into() } else { datatype.to_string() }, |known| known.to_string()),
        numeric: element.is_some(),
        column_major: matlab,
        ..Variable::default()
    };
    variable.shape = variable.stored_shape();
    Ok((Entry { dataset: Some(dataset), element, attributes, holder }, variable))
}

fn failure(cause: Hdf5Error) -> io::Error {
    match cause {
        Hdf5Error::Unsupported(feature) | Hdf5Error::Format(FormatError::UnsupportedFeature(feature)) => {
            unsupported(format!("it uses what atca cannot read ({feature})"))
        }
        Hdf5Error::Io(cause) => cause,
        cause => io::Error::other(cause),
    }
}

/// A file that is still open for writing looks damaged, and its superblock says that it is open.
fn unless_unclosed(path: &Path, cause: io::Error) -> io::Error {
    let start = start_of(path).unwrap_or_default();
    let block = superblock(&start).unwrap_or_default();
    let newer = SuperblockV2V3::decode(block).map(|block| u32::from(block.file_consistency_flags));
    let flags = newer.or_else(|_| SuperblockV0V1::decode(block).map(|block| block.file_consistency_flags));
    if cause.kind() != io::ErrorKind::Unsupported && flags.is_ok_and(|flags| flags & 1 == 1) {
        return unsupported("its writer has not closed it; let that end or, if it died, try h5clear -s --increment");
    }
    cause
}

fn element(datatype: &DatatypeMessage) -> Option<Element> {
    let bytes = datatype.element_size() as usize;
    let big_endian = datatype.contains_byte_order(ByteOrder::BigEndian);
    let class = match datatype {
        DatatypeMessage::FloatingPoint { .. } => datatype.ieee_format().map(|_| Class::Float)?,
        DatatypeMessage::FixedPoint { signed: true, .. } => Class::Int,
        DatatypeMessage::FixedPoint { signed: false, .. } => Class::Uint,
        DatatypeMessage::Enum { members, .. } if members.iter().map(|member| &member.name).eq(["FALSE", "TRUE"]) => {
            Class::Bool
        }
        DatatypeMessage::Compound { members, .. } => {
            let [real, imaginary] = members.as_slice() else { return None };
            let named = matches!((real.name.as_str(), imaginary.name.as_str()), ("r", "i") | ("real", "imag"));
            let part = real.datatype.element_size();
            let packed = (real.offset, imaginary.offset, 2 * part as usize) == (0, part, bytes);
            let floats = real.datatype.ieee_format().is_some() && real.datatype == imaginary.datatype;
            (named && packed && floats).then_some(Class::Complex)?
        }
        _ => return None,
    };
    Element::new(class, bytes, big_endian)
}

impl Store for Hdf5 {
    fn read(&mut self, variable: usize, block: &[Range<usize>], take: Sink<'_>) -> io::Result<()> {
        let Entry { dataset: Some(dataset), element: Some(element), holder, .. } = &self.entries[variable] else {
            unreachable!("only numbers are read")
        };
        // The library gives the values in this machine's byte order, as any type of their width.
        let element = Element { big_endian: false, ..*element };
        let slice = Slice { wanted: Wanted { dataset, holder, block }, element, take };
        let values = match (element.bytes, element.class) {
            (8, Class::Complex) => slice.read(Complex32 { re: 0.0, im: 0.0 }, |value| [value.re, value.im]),
            (_, Class::Complex) => slice.read(Complex64 { re: 0.0, im: 0.0 }, |value| [value.re, value.im]),
            (1, _) => slice.read(0_u8, |bits| bits),
            (2, _) => slice.read(0_u16, |bits| bits),
            (4, _) => slice.read(0_u32, |bits| bits),
            _ => slice.read(0_u64, |bits| bits),
        };
        values.map_err(|cause| unless_unclosed(&self.path, cause))
    }

    fn texts(&mut self, variable: usize) -> io::Result<Vec<String>> {
        let Some(dataset) = &self.entries[variable].dataset else { return Ok(Vec::new()) };
        let shape = dataset.shape().map_err(failure)?;
        let bytes = shape.iter().fold(dataset.element_size() as u64, |bytes, &length| bytes.saturating_mul(length));
        match (dataset.datatype().map_err(failure)?, &shape[..]) {
            _ if bytes > MAX_TEXT_BYTES as u64 => Ok(Vec::new()),
            // NetCDF's classic model gives the letters an axis of their own.
            (DatatypeMessage::FixedString { size: 1, .. }, &[_, letters]) => {
                let text = |row: &[u8]| String::from_utf8_lossy(row).trim_end_matches('\0').to_owned();
                Ok(dataset.read_raw_bytes().map_err(failure)?.chunks(letters as usize).map(text).collect())
            }
            (DatatypeMessage::FixedString { .. } | DatatypeMessage::VarLenString { .. }, _) => {
                dataset.read_strings_lossy().map_err(failure)
            }
            _ => Ok(Vec::new()),
        }
    }

    fn groups(&self, group: &str) -> io::Result<Vec<String>> {
        match self.file.root_group().group(group) {
            Err(Hdf5Error::NotFound(_)) => Ok(Vec::new()),
            found => found.and_then(|group| group.group_names()).map_err(failure),
        }
    }

    fn attributes(&self, object: &str) -> io::Result<Attributes> {
        if let Some(&index) = self.by_name.get(object) {
            return Ok(self.entries[index].attributes.clone());
        }
        let attempt = || match object {
            "" => attributes(self.file.attr_names()?, |name| self.file.attr(name)),
            _ => match self.file.root_group().group(object) {
                Ok(group) => attributes(group.attr_names()?, |name| group.attr(name)),
                Err(Hdf5Error::NotFound(_)) => Ok(Attributes::new()),
                Err(cause) => Err(cause),
            },
        };
        attempt().map_err(|cause| unless_unclosed(&self.path, failure(cause)))
    }
}

/// Those of an object that are numbers or text.
fn attributes(
    names: Vec<String>,
    open: impl Fn(&str) -> Result<H5Attribute, Hdf5Error>,
) -> Result<Attributes, Hdf5Error> {
    let read = |name: String| match open(&name).and_then(|found| attribute(&found)) {
        Ok(value) => value.map(|value| Ok((name, value))),
        Err(Hdf5Error::Unsupported(_)) => None,
        Err(cause) => Some(Err(cause)),
    };
    names.into_iter().filter_map(read).collect()
}

fn attribute(stored: &H5Attribute) -> Result<Option<Attribute>, Hdf5Error> {
    Ok(match stored.datatype()? {
        DatatypeMessage::FixedString { .. } | DatatypeMessage::VarLenString { .. } => {
            Some(Attribute::Texts(stored.read_strings_lossy()?))
        }
        datatype => match element(&datatype) {
            Some(element) => element.numbers(&stored.read_raw()?).ok().map(Attribute::Numbers),
            None => None,
        },
    })
}

struct Slice<'a> {
    wanted: Wanted<'a>,
    element: Element,
    take: Sink<'a>,
}

impl Slice<'_> {
    fn read<T: H5Type, Bits: Pod>(self, zero: T, bits: impl Fn(T) -> Bits) -> io::Result<()> {
        let Wanted { dataset, block, .. } = self.wanted;
        self.wanted.check_storage()?;
        let (starts, counts): (Vec<_>, Vec<_>) =
            block.iter().map(|range| (range.start as u64, range.len() as u64)).unzip();
        let mut values = filled(zero, block.iter().fold(1, |count, range| range.len().saturating_mul(count)))?;
        let outcome = match block {
            [] => dataset.read_raw_into(&mut values),
            _ => dataset.read_slice_into(&mut values, &starts, &counts),
        };
        outcome.map_err(|cause| self.explained(cause))?;
        let values = Vec::from_iter(values.into_iter().map(bits));
        self.wanted.check_chunks(cast_slice(&values))?;
        (self.take)(self.element, cast_slice(&values))
    }

    /// Names the filters or the raw files that a read has failed on.
    fn explained(&self, cause: Hdf5Error) -> io::Error {
        let dataset = self.wanted.dataset;
        let name = dataset.name().trim_start_matches('/');
        let filters = dataset.filters().unwrap_or_default();
        let files = Vec::from_iter(dataset.external_files().unwrap_or_default().into_iter().map(|file| file.name));
        match cause {
            Hdf5Error::Format(FormatError::UnsupportedFeature(feature)) if !filters.is_empty() => {
                let filters = Vec::from_iter(filters.into_iter().filter_map(|filter| filter.name));
                unsupported(format!(
                    "`{name}` has the filters {filters:?}, and atca cannot undo one ({feature}); save it with gzip"
                ))
            }
            cause if !files.is_empty() => {
                unsupported(format!("`{name}` is stored in the files {files:?}, which cannot be read ({cause})"))
            }
            cause => failure(cause),
        }
    }
}
