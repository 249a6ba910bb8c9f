//! HDF5, and so MATLAB's version 7.3 files, whose axes are stored in reverse.

use std::io;
use std::ops::Range;
use std::path::Path;

use bytemuck::{Pod, cast_slice};
use rust_hdf5::{
    ByteOrder, Complex32, Complex64, DatatypeMessage, H5Attribute, H5Dataset, H5File, H5Type, Hdf5Error, StorageLayout,
};

use super::element::{Class, Element};
use super::{Attribute, Attributes, Opened, Store, Variable, unsupported};

/// Deflate packs at most 1032 bytes into one. An array that claims more has a damaged shape, or was never written.
const MAX_PACKING: u64 = 1100;

struct Hdf5 {
    file: H5File,
    datasets: Vec<(H5Dataset, Option<Element>)>,
    file_bytes: u64,
}

pub fn open(path: &Path, matlab: bool) -> io::Result<Opened> {
    // Cluster file systems often have no locks, and nothing is written.
    let file = H5File::options().no_locking().open(path).map_err(failure)?;
    let mut names = file.dataset_names().map_err(failure)?;
    // MATLAB keeps the contents of cells and objects in `#refs#` and `#subsystem#`.
    names.retain(|name| !(matlab && name.starts_with('#')));
    names.sort();
    let describe = |name: String| {
        let dataset = file.dataset(&name)?;
        let datatype = dataset.datatype()?;
        let is_text = matlab
            && dataset.attr("MATLAB_class").and_then(|class| class.read_string()).is_ok_and(|class| class == "char");
        let element = element(&datatype).filter(|_| !is_text && !dataset.is_null());
        let mut variable = Variable {
            name,
            shape: dataset.shape()?.iter().map(|&length| length as usize).collect(),
            dtype: element
                .map_or(if is_text { "char".into() } else { datatype.to_string() }, |known| known.to_string()),
            numeric: element.is_some(),
            column_major: matlab,
        };
        variable.shape = variable.stored_shape();
        Ok(((dataset, element), variable))
    };
    // A link that leads nowhere need not keep the rest of the file from being read.
    let reachable = |found: &Result<_, Hdf5Error>| {
        !matches!(found, Err(Hdf5Error::DanglingLink { .. } | Hdf5Error::ExternalFileNotFound { .. }))
    };
    let (datasets, variables) =
        names.into_iter().map(describe).filter(reachable).collect::<Result<_, _>>().map_err(failure)?;
    Ok((Box::new(Hdf5 { file, datasets, file_bytes: path.metadata()?.len() }), variables))
}

fn failure(cause: Hdf5Error) -> io::Error {
    match cause {
        Hdf5Error::Unsupported(feature) => {
            unsupported(format!("it is damaged, or uses what atca cannot read ({feature})"))
        }
        cause => io::Error::other(cause),
    }
}

fn element(datatype: &DatatypeMessage) -> Option<Element> {
    let (bytes, big_endian) = (datatype.element_size() as usize, datatype.contains_byte_order(ByteOrder::BigEndian));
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

impl Hdf5 {
    /// Refuses a shape that the file is too short for, before that sizes an allocation.
    fn check_size(&self, dataset: &H5Dataset, element: Element) -> Result<(), Hdf5Error> {
        let elsewhere = dataset.storage_layout()? == StorageLayout::Virtual || !dataset.external_files()?.is_empty();
        let room = self.file_bytes.saturating_mul(if dataset.is_chunked() { MAX_PACKING } else { 1 });
        for shape in [Some(dataset.shape()?), dataset.chunk_dims()].into_iter().flatten() {
            if !elsewhere && shape.iter().fold(element.bytes as u64, |bytes, &side| bytes.saturating_mul(side)) > room {
                let name = dataset.name();
                return Err(io::Error::other(format!("it is too short for the shape {shape:?} of `{name}`")).into());
            }
        }
        Ok(())
    }
}

impl Store for Hdf5 {
    fn read(&mut self, variable: usize, block: &[Range<usize>]) -> io::Result<Vec<f32>> {
        let (dataset, Some(element)) = &self.datasets[variable] else { unreachable!("only numbers are read") };
        self.check_size(dataset, *element).map_err(failure)?;
        let (starts, counts) = block.iter().map(|range| (range.start as u64, range.len() as u64)).unzip();
        // The library gives the values in this machine's byte order, as any type of their width.
        let slice = Slice { dataset, starts, counts, element: Element { big_endian: false, ..*element } };
        match (element.bytes, element.class) {
            (8, Class::Complex) => slice.read(|value: Complex32| [value.re, value.im]),
            (_, Class::Complex) => slice.read(|value: Complex64| [value.re, value.im]),
            (1, _) => slice.read(|bits: u8| bits),
            (2, _) => slice.read(|bits: u16| bits),
            (4, _) => slice.read(|bits: u32| bits),
            _ => slice.read(|bits: u64| bits),
        }
    }

    fn attributes(&self, object: &str) -> io::Result<Attributes> {
        let all = |names: Vec<String>, open: &dyn Fn(&str) -> Result<H5Attribute, Hdf5Error>| {
            let read = |name: String| match open(&name).and_then(|found| attribute(&found)) {
                Ok(value) => value.map(|value| Ok((name, value))),
                Err(Hdf5Error::Unsupported(_)) => None,
                Err(cause) => Some(Err(cause)),
            };
            names.into_iter().filter_map(read).collect::<Result<Attributes, _>>()
        };
        let attempt =
            || match self.datasets.iter().find(|(dataset, _)| dataset.name().trim_start_matches('/') == object) {
                _ if object.is_empty() => all(self.file.attr_names()?, &|name| self.file.attr(name)),
                Some((dataset, _)) => all(dataset.attr_names()?, &|name| dataset.attr(name)),
                None => {
                    let group = self.file.root_group().group(object)?;
                    all(group.attr_names()?, &|name| group.attr(name))
                }
            };
        attempt().map_err(failure)
    }
}

/// Unless it is neither numbers nor text.
fn attribute(stored: &H5Attribute) -> Result<Option<Attribute>, Hdf5Error> {
    Ok(match stored.datatype()? {
        DatatypeMessage::FixedString { .. } | DatatypeMessage::VarLenString { .. } => {
            Some(Attribute::Texts(stored.read_strings_lossy()?))
        }
        datatype => match element(&datatype) {
            Some(element) => element.decode(&stored.read_raw()?).ok().map(Attribute::Numbers),
            None => None,
        },
    })
}

struct Slice<'a> {
    dataset: &'a H5Dataset,
    starts: Vec<u64>,
    counts: Vec<u64>,
    element: Element,
}

impl Slice<'_> {
    fn read<T: H5Type, Bits: Pod>(&self, bits: impl Fn(T) -> Bits) -> io::Result<Vec<f32>> {
        let Self { dataset, starts, counts, element } = self;
        let values = if starts.is_empty() { dataset.read_raw() } else { dataset.read_slice(starts, counts) };
        element.decode(cast_slice(&Vec::from_iter(values.map_err(failure)?.into_iter().map(bits))))
    }
}
