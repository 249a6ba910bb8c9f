//! The file formats. Each lists its arrays, and reads any block of one.

mod element;
mod foreign;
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

use self::element::Element;
pub use self::foreign::{ForeignArray, ForeignFile};
pub use self::format::Format;
use self::guard::without_panic;
pub use self::hdf5::PLACEHOLDER;
use self::packing::Packing;
use crate::domain::Array;
use crate::error::{Error, Result, ensure, fail};

/// A longer array of text is no list of names.
const MAX_TEXT_BYTES: usize = 1 << 20;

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

/// The value of an attribute.
#[derive(Clone)]
pub enum Attribute {
    /// One number or several.
    Numbers(Vec<f64>),
    /// One text or several.
    Texts(Vec<String>),
}

pub type Attributes = BTreeMap<String, Attribute>;

/// An opened format, and its arrays.
type Opened = (Box<dyn Store>, Vec<Variable>);

/// What receives the stored numbers of a block.
type Sink<'a> = &'a mut dyn FnMut(Element, &[u8]) -> io::Result<()>;

/// An error of the kind `Unsupported` is shown as it is. Any other that is not the system's means that the
/// file is damaged.
trait Store: Send {
    /// Gives `take` a block of a variable. Its axes are in stored order, slowest first.
    fn read(&mut self, variable: usize, block: &[Range<usize>], take: Sink<'_>) -> io::Result<()>;

    /// Reads an array of text. Any other array has none.
    fn texts(&mut self, _variable: usize) -> io::Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Lists the groups in a group.
    fn groups(&self, _group: &str) -> io::Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Reads the attributes of a variable or a group, or of the file for the empty name.
    fn attributes(&self, _object: &str) -> io::Result<Attributes> {
        Ok(Attributes::new())
    }
}

/// A file of named arrays, of which only the blocks that are asked for are read.
pub struct DataFile {
    pub(crate) path: PathBuf,
    pub(crate) format: Format,
    pub(crate) variables: Vec<Variable>,
    by_name: HashMap<String, usize>,
    store: Box<dyn Store>,
}

/// Values, and how far apart the neighbours on each axis lie among them.
pub struct Block<T = f32> {
    pub values: Vec<T>,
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

    /// The first text, if it has any.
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

    /// The share of a stored value that its type may have rounded away.
    pub fn rounding(&self) -> f64 {
        match self.dtype.as_str() {
            "float16" => half::f16::EPSILON.into(),
            "float32" | "single" => f32::EPSILON.into(),
            _ => f64::EPSILON,
        }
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
    pub(crate) fn recognises(path: &Path) -> bool {
        format::recognises(path)
    }

    /// Lists the arrays of a file, whose first bytes tell its format.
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
    pub(crate) fn holding(name: &str, arrays: Vec<(&str, Array)>) -> Self {
        Self::new(Path::new(name), Format::NumPy, memory::open(arrays))
    }

    /// Arrays that another library holds, and reads on request.
    pub fn foreign(file: ForeignFile) -> Result<Self> {
        let name = PathBuf::from(&file.name);
        let mut file = Self::new(&name, Format::NetCdf4, foreign::open(file));
        file.apply_conventions()?;
        Ok(file)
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

    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub(crate) fn attributes(&self, object: &str) -> Result<Attributes> {
        guarded(&self.path, || self.store.attributes(object))
    }

    /// The text of one attribute of an array, a group or the file.
    pub(crate) fn text_attribute(&self, object: &str, name: &str) -> Result<Option<String>> {
        let attributes = self.attributes(object)?;
        let text = attributes.get(name).and_then(Attribute::text).map(str::trim);
        Ok(text.filter(|text| !text.is_empty()).map(str::to_owned))
    }

    /// An array's `units`. A format without attributes keeps them in an array whose name ends in `_units`.
    pub(crate) fn unit(&mut self, index: usize) -> Result<Option<String>> {
        let name = self.variables[index].name.clone();
        match (self.text_attribute(&name, "units")?, self.find(&format!("{name}_units"))) {
            (None, Some(beside)) => Ok(self.texts(beside)?.pop()),
            (unit, _) => Ok(unit),
        }
    }

    /// Reads an array of text. Any other array has none.
    pub(crate) fn texts(&mut self, index: usize) -> Result<Vec<String>> {
        let variable = &self.variables[index];
        if variable.numeric || variable.obstacle.is_some() || !(1..=MAX_TEXT_BYTES).contains(&variable.count()) {
            return Ok(Vec::new());
        }
        let texts = guarded(&self.path, || self.store.texts(index))?;
        Ok(texts.iter().map(|text| text.trim().to_owned()).collect())
    }

    pub(crate) fn groups(&self, group: &str) -> Result<Vec<String>> {
        guarded(&self.path, || self.store.groups(group))
    }

    /// `block` has a range for each axis of the variable's shape.
    pub(crate) fn read(&mut self, index: usize, block: &[Range<usize>]) -> Result<Block> {
        self.read_with(index, block, Element::decode)
    }

    /// Like [`Self::read`], but in 64 bits, which times and places need.
    pub(crate) fn read_exactly(&mut self, index: usize, block: &[Range<usize>]) -> Result<Block<f64>> {
        self.read_with(index, block, Element::decode_exactly)
    }

    /// A part of a vector, or a scalar.
    pub(crate) fn read_vector(&mut self, index: usize, part: Range<usize>) -> Result<Vec<f64>> {
        let shape = &self.variables[index].shape;
        let block = Vec::from_iter(shape.iter().map(|&length| if length == 1 { 0..1 } else { part.clone() }));
        self.read_exactly(index, &block).map(|block| block.values)
    }

    fn read_with<T>(
        &mut self,
        index: usize,
        block: &[Range<usize>],
        decode: fn(Element, &[u8], &Packing) -> io::Result<Vec<T>>,
    ) -> Result<Block<T>> {
        let variable = &self.variables[index];
        variable.check_readable().map_err(|error| error.within(self.path.display()))?;
        let stored = variable.in_stored_order(block);
        let lengths = Vec::from_iter(stored.iter().map(Range::len));
        let mut values = Vec::new();
        if !lengths.contains(&0) {
            let mut take = |element, bytes: &[u8]| decode(element, bytes, &variable.packing).map(|all| values = all);
            guarded(&self.path, || self.store.read(index, &stored, &mut take))?;
        }
        Ok(Block { values, strides: variable.in_stored_order(&strides(&lengths)) })
    }
}

fn guarded<T>(path: &Path, action: impl FnOnce() -> io::Result<T>) -> Result<T> {
    without_panic(action).map_err(|cause| {
        let text = cause.to_string();
        let shown = path.display();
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
