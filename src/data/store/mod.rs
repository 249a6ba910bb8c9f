//! The file formats. Each lists its arrays, and reads any block of one as f32.

mod element;
mod format;
mod guard;
mod hdf5;
mod matlab;
mod memory;
mod netcdf3;
mod numpy;
mod packing;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Serialize;

pub use self::format::Format;
use self::guard::without_panic;
use self::packing::Packing;
use crate::domain::Array;
use crate::error::{Error, Result, ensure, fail};

/// One of a file's arrays.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Variable {
    /// The name with its groups, as in `0000/grid/x`.
    pub name: String,
    /// The shape that the program which wrote the file shows.
    pub shape: Vec<usize>,
    pub dtype: String,
    /// The name of each axis, if the file gives any. An axis without one has the empty name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dimensions: Vec<String>,
    /// The file names the dimensions, but which names are this array's cannot be told.
    #[serde(skip)]
    pub dimensions_in_doubt: bool,
    #[serde(skip)]
    pub numeric: bool,
    /// Why it cannot be read, where its type does not say.
    #[serde(skip)]
    pub obstacle: Option<String>,
    #[serde(skip)]
    pub packing: Packing,
    /// The first axis varies fastest.
    #[serde(skip)]
    column_major: bool,
}

#[derive(Clone)]
pub enum Attribute {
    Numbers(Vec<f64>),
    Texts(Vec<String>),
}

pub type Attributes = BTreeMap<String, Attribute>;

/// An opened format, and its arrays.
type Opened = (Box<dyn Store>, Vec<Variable>);

/// An error of the kind `Unsupported` is shown as it is. Any other that is not the system's means that the
/// file is damaged.
trait Store: Send {
    /// A block of a variable. The axes of the block and of the result are in stored order, slowest first.
    fn read(&mut self, variable: usize, block: &[Range<usize>], packing: &Packing) -> io::Result<Vec<f32>>;

    /// Reads the attributes of a variable or a group, or of the file for the empty name.
    fn attributes(&self, _object: &str) -> io::Result<Attributes> {
        Ok(Attributes::new())
    }
}

/// A file of named arrays, of which only the blocks that are asked for are read.
pub struct DataFile {
    pub path: PathBuf,
    pub format: Format,
    pub variables: Vec<Variable>,
    by_name: HashMap<String, usize>,
    store: Box<dyn Store>,
}

/// Values, and how far apart the neighbours on each axis lie among them.
pub struct Block {
    pub values: Vec<f32>,
    pub strides: Vec<usize>,
}

impl Attribute {
    /// Text has none.
    pub fn numbers(&self) -> &[f64] {
        if let Self::Numbers(numbers) = self { numbers } else { &[] }
    }

    /// Numbers have none.
    pub fn texts(&self) -> &[String] {
        if let Self::Texts(texts) = self { texts } else { &[] }
    }

    pub fn text(&self) -> Option<&str> {
        self.texts().first().map(String::as_str)
    }
}

impl Variable {
    /// The name without its groups.
    pub fn leaf(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    /// The name's groups with the last slash, which is nothing at the root.
    pub fn group(&self) -> &str {
        &self.name[..self.name.len() - self.leaf().len()]
    }

    /// Refuses an array that is out of reach, or is not numbers. The error does not name the file.
    pub fn check_readable(&self) -> Result<()> {
        let Self { name, dtype, .. } = self;
        if let Some(obstacle) = &self.obstacle {
            fail!(Input, "`{name}` cannot be read: {obstacle}");
        }
        ensure!(
            self.numeric,
            Input,
            "the array `{name}` has the type {dtype}; save real numbers (float, integer or bool)"
        );
        Ok(())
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

impl DataFile {
    /// Whether the file begins as a data file does, or is named as one.
    pub fn recognises(path: &Path) -> bool {
        format::recognises(path)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let format = Format::of(path)?;
        let opened = guarded(path, || match format {
            Format::NumPy => numpy::open(path),
            Format::Hdf5 | Format::NetCdf4 | Format::Matlab73 => hdf5::open(path, format.is_matlab()),
            Format::NetCdf3 => netcdf3::open(path),
            Format::Matlab5 => matlab::open(path),
        })?;
        let mut file = Self::new(path, format, opened);
        file.apply_conventions()?;
        Ok(file)
    }

    /// Arrays that are already in memory. `name` stands for the path in messages.
    pub fn holding(name: &str, arrays: Vec<(&str, Array)>) -> Self {
        Self::new(Path::new(name), Format::NumPy, memory::open(arrays))
    }

    fn new(path: &Path, format: Format, (store, variables): Opened) -> Self {
        let by_name = variables.iter().enumerate().rev().map(|(index, found)| (found.name.clone(), index)).collect();
        Self { path: path.to_owned(), format, variables, by_name, store }
    }

    /// Tells NetCDF-4 from other HDF5, and finds how each array is packed.
    fn apply_conventions(&mut self) -> Result<()> {
        let all: Vec<_> = self.variables.iter().map(|found| self.attributes(&found.name)).collect::<Result<_>>()?;
        let root = self.attributes("")?;
        let mut names = all.iter().chain([&root]).flat_map(BTreeMap::keys);
        if self.format == Format::Hdf5 && names.any(|name| name == "_NCProperties" || name.starts_with("_Netcdf4")) {
            self.format = Format::NetCdf4;
        }
        for (variable, attributes) in self.variables.iter_mut().zip(&all).filter(|(variable, _)| variable.numeric) {
            match Packing::new(attributes, &variable.dtype, self.format.is_netcdf()) {
                Ok(packing) => variable.packing = packing,
                Err(reason) => variable.obstacle = Some(reason),
            }
        }
        Ok(())
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub fn attributes(&self, object: &str) -> Result<Attributes> {
        guarded(&self.path, || self.store.attributes(object))
    }

    /// `block` has a range for each axis of the variable's shape.
    pub fn read(&mut self, index: usize, block: &[Range<usize>]) -> Result<Block> {
        let variable = &self.variables[index];
        variable.check_readable().map_err(|error| error.within(self.path.display()))?;
        let stored = variable.in_stored_order(block);
        let lengths = Vec::from_iter(stored.iter().map(Range::len));
        let read = || self.store.read(index, &stored, &variable.packing);
        let values = if lengths.contains(&0) { Vec::new() } else { guarded(&self.path, read)? };
        Ok(Block { values, strides: variable.in_stored_order(&strides(&lengths)) })
    }

    /// A part of a vector, or a scalar.
    pub fn read_vector(&mut self, index: usize, part: Range<usize>) -> Result<Vec<f32>> {
        let shape = &self.variables[index].shape;
        let block = Vec::from_iter(shape.iter().map(|&length| if length == 1 { 0..1 } else { part.clone() }));
        self.read(index, &block).map(|block| block.values)
    }
}

fn guarded<T>(path: &Path, action: impl FnOnce() -> io::Result<T>) -> Result<T> {
    without_panic(action).map_err(|cause| {
        let (text, shown) = (cause.to_string(), path.display());
        let line = text.lines().next().unwrap_or_default();
        match cause.kind() {
            io::ErrorKind::Unsupported => Error::Input(format!("{shown}: {line}")),
            io::ErrorKind::OutOfMemory => Error::Memory(format!("{shown}: one piece of it does not fit in memory")),
            // The system calls an offset that damage has made impossible an invalid argument.
            kind if cause.raw_os_error().is_some() && kind != io::ErrorKind::InvalidInput => Error::io(path)(cause),
            _ => Error::Input(format!("{shown} is truncated or damaged ({line}); copy or save it again")),
        }
    })
}

/// Copies of a value, or an error where memory cannot hold them.
fn filled<T: Clone>(value: T, count: usize) -> io::Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count)?;
    values.resize(count, value);
    Ok(values)
}

fn unsupported(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, message.into())
}

/// Returns the strides of a row-major array.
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
