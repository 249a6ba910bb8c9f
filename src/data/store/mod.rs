//! The file formats. Each lists its arrays, and reads any block of one as f32.

mod element;
mod guard;
mod hdf5;
mod matlab;
mod memory;
mod numpy;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Serialize;

use self::guard::without_panic;
use crate::domain::Array;
use crate::error::{Error, Result, ensure, fail};

/// HDF5's signature comes first, or after a user's block of 512 bytes or a doubling of that.
const HDF5_SIGNATURE: &[u8] = b"\x89HDF\r\n\x1a\n";
const HDF5_OFFSETS: [usize; 6] = [0, 512, 1024, 2048, 4096, 8192];
const EXTENSIONS: [&str; 6] = ["npy", "npz", "h5", "hdf5", "hdf", "mat"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Format {
    NumPy,
    #[serde(rename = "HDF5")]
    Hdf5,
    #[serde(rename = "MATLAB 5")]
    Matlab5,
    #[serde(rename = "MATLAB 7.3")]
    Matlab73,
}

/// One of a file's arrays.
#[derive(Clone, Debug, Serialize)]
pub struct Variable {
    /// With its groups, as in `0000/grid/x`.
    pub name: String,
    /// As the program that wrote it shows it.
    pub shape: Vec<usize>,
    pub dtype: String,
    #[serde(skip)]
    pub numeric: bool,
    /// The first axis varies fastest.
    #[serde(skip)]
    column_major: bool,
}

pub enum Attribute {
    Numbers(Vec<f32>),
    Texts(Vec<String>),
}

pub type Attributes = BTreeMap<String, Attribute>;

/// An opened format, and its arrays.
type Opened = (Box<dyn Store>, Vec<Variable>);

/// An error of the kind `Unsupported` is shown as it is. Any other means that the file is damaged.
trait Store: Send {
    /// A block of a variable. The axes of the block and of the result are in stored order, slowest first.
    fn read(&mut self, variable: usize, block: &[Range<usize>]) -> io::Result<Vec<f32>>;

    /// Of a variable or a group, or of the file for the empty name.
    fn attributes(&self, _object: &str) -> io::Result<Attributes> {
        Ok(Attributes::new())
    }
}

/// A file of named arrays, of which only the blocks that are asked for are read.
pub struct DataFile {
    pub path: PathBuf,
    pub format: Format,
    pub variables: Vec<Variable>,
    store: Box<dyn Store>,
}

/// Values, and how far apart the neighbours on each axis lie among them.
pub struct Block {
    pub values: Vec<f32>,
    pub strides: Vec<usize>,
}

impl Variable {
    /// The name without its groups.
    pub fn leaf(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    pub fn count(&self) -> usize {
        self.shape.iter().fold(1, |count, &length| count.saturating_mul(length))
    }

    /// At most one axis is longer than one. MATLAB gives a vector two axes.
    pub fn is_vector(&self) -> bool {
        self.shape.iter().filter(|&&length| length != 1).count() < 2
    }

    fn stored_shape(&self) -> Vec<usize> {
        self.in_stored_order(&self.shape)
    }

    fn in_stored_order<T: Clone>(&self, axes: &[T]) -> Vec<T> {
        if self.column_major { axes.iter().rev().cloned().collect() } else { axes.to_vec() }
    }
}

impl Format {
    fn of(path: &Path) -> io::Result<Option<Self>> {
        let mut start = Vec::new();
        File::open(path)?.take(1 << 14).read_to_end(&mut start)?;
        let signed = |offset: usize| start.get(offset..).is_some_and(|rest| rest.starts_with(HDF5_SIGNATURE));
        Ok(match (start.starts_with(b"MATLAB"), HDF5_OFFSETS.into_iter().any(signed)) {
            _ if start.starts_with(b"\x93NUMPY") || start.starts_with(b"PK\x03\x04") => Some(Self::NumPy),
            (true, true) => Some(Self::Matlab73),
            (true, false) => Some(Self::Matlab5),
            (false, true) => Some(Self::Hdf5),
            (false, false) => None,
        })
    }

    pub fn is_matlab(self) -> bool {
        matches!(self, Self::Matlab5 | Self::Matlab73)
    }
}

impl DataFile {
    /// Whether the file begins as a data file does, or is named as one.
    pub fn recognises(path: &Path) -> bool {
        let named = path.extension().is_some_and(|found| EXTENSIONS.iter().any(|one| found.eq_ignore_ascii_case(one)));
        named || Format::of(path).is_ok_and(|format| format.is_some())
    }

    pub fn open(path: &Path) -> Result<Self> {
        let Some(format) = Format::of(path).map_err(Error::io(path))? else {
            fail!(Input, "{} is not a NumPy, HDF5 or MATLAB (version 5 or later) file", path.display())
        };
        let (store, variables) = guarded(path, || match format {
            Format::NumPy => numpy::open(path),
            Format::Hdf5 | Format::Matlab73 => hdf5::open(path, format.is_matlab()),
            Format::Matlab5 => matlab::open(path),
        })?;
        Ok(Self { path: path.to_owned(), format, variables, store })
    }

    /// Arrays that are already in memory. `name` stands for the path in messages.
    pub fn holding(name: &str, arrays: Vec<(&str, Array)>) -> Self {
        let (store, variables) = memory::open(arrays);
        Self { path: name.into(), format: Format::NumPy, variables, store }
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.variables.iter().position(|variable| variable.name == name)
    }

    pub fn attributes(&self, object: &str) -> Result<Attributes> {
        guarded(&self.path, || self.store.attributes(object))
    }

    /// `block` has a range for each axis of the variable's shape.
    pub fn read(&mut self, index: usize, block: &[Range<usize>]) -> Result<Block> {
        let variable @ Variable { name, dtype, .. } = &self.variables[index];
        ensure!(
            variable.numeric,
            Input,
            "{}: the array `{name}` has the type {dtype}; save real numbers (float, integer or bool)",
            self.path.display()
        );
        let stored = variable.in_stored_order(block);
        let lengths = Vec::from_iter(stored.iter().map(Range::len));
        let values =
            if lengths.contains(&0) { Vec::new() } else { guarded(&self.path, || self.store.read(index, &stored))? };
        Ok(Block { values, strides: variable.in_stored_order(&strides(&lengths)) })
    }

    /// All of a vector or a scalar.
    pub fn read_vector(&mut self, index: usize) -> Result<Vec<f32>> {
        let whole = Vec::from_iter(self.variables[index].shape.iter().map(|&length| 0..length));
        self.read(index, &whole).map(|block| block.values)
    }
}

fn guarded<T>(path: &Path, action: impl FnOnce() -> io::Result<T>) -> Result<T> {
    without_panic(action).map_err(|cause| {
        let (text, path) = (cause.to_string(), path.display());
        Error::Input(match (cause.kind(), text.lines().next().unwrap_or_default()) {
            (io::ErrorKind::Unsupported, cause) => format!("{path}: {cause}"),
            (_, cause) => format!("{path} is truncated or damaged ({cause}); copy or save it again"),
        })
    })
}

fn unsupported(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, message.into())
}

/// Of a row-major array.
pub fn strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect()
}

/// The sum of one step along each axis, for every combination, with the last axis varying fastest. An axis is a count
/// of steps and their size.
pub fn offsets(axes: impl IntoIterator<Item = (usize, usize)>) -> Vec<usize> {
    axes.into_iter().fold(vec![0], |outer, (count, size)| {
        outer.iter().flat_map(|start| (0..count).map(move |step| start + step * size)).collect()
    })
}

/// The stretches of a row-major array that make up a block, in order.
fn runs(shape: &[usize], block: &[Range<usize>]) -> impl Iterator<Item = Range<usize>> + use<> {
    let strides = strides(shape);
    let last_cut = (0..shape.len()).rfind(|&axis| block[axis].len() < shape[axis]).unwrap_or(0);
    let length: usize = block[last_cut..].iter().map(Range::len).product();
    let first: usize = block.iter().zip(&strides).map(|(range, stride)| range.start * stride).sum();
    let starts = offsets(block[..last_cut].iter().map(Range::len).zip(strides));
    starts.into_iter().map(move |start| first + start..first + start + length)
}
