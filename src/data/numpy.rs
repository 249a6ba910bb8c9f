//! NumPy's `.npy` and `.npz` files.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

use npyz::{DType, NpyFile, Order, TypeChar, WriterBuilder};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::array::{Array, element_count};
use crate::error::{Error, Result, fail};

/// The name under which a `.npy` file's one array is listed.
const ONLY_ARRAY: &str = "array";

/// A file of named arrays, each read when it is asked for.
pub struct NumpyFile {
    path: PathBuf,
    archive: Option<ZipArchive<BufReader<File>>>,
}

/// What an array's header says.
#[derive(serde::Serialize)]
pub struct Header {
    pub name: String,
    pub shape: Vec<u64>,
    pub dtype: String,
}

impl NumpyFile {
    /// Whether the file begins as a `.npy` or `.npz` file does.
    pub fn recognises(path: &Path) -> bool {
        magic(path).is_ok_and(|start| start.starts_with(b"\x93NUMPY") || start.starts_with(b"PK"))
    }

    pub fn open(path: &Path) -> Result<Self> {
        let start = magic(path).map_err(Error::io(path))?;
        let archive = if start.starts_with(b"PK") {
            let file = BufReader::new(File::open(path).map_err(Error::io(path))?);
            Some(ZipArchive::new(file).map_err(|error| damaged(path, &error))?)
        } else if start.starts_with(b"\x93NUMPY") {
            None
        } else {
            fail!(Input, "{} is not a NumPy file; write it with numpy.save or numpy.savez", path.display());
        };
        Ok(Self { path: path.to_owned(), archive })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn names(&self) -> Vec<String> {
        match &self.archive {
            None => vec![ONLY_ARRAY.to_owned()],
            Some(archive) => {
                archive.file_names().filter_map(|name| Some(name.ok()?.strip_suffix(".npy")?.to_owned())).collect()
            }
        }
    }

    pub fn holds(&self, name: &str) -> bool {
        self.names().iter().any(|held| held == name)
    }

    pub fn header(&mut self, name: &str) -> Result<Header> {
        self.with_array(name, |file| {
            let dtype = file.dtype().descr().trim_matches('\'').to_owned();
            Ok(Ok(Header { name: name.to_owned(), shape: file.shape().to_vec(), dtype }))
        })
    }

    /// Reads an array of any real type, byte order and memory order.
    pub fn read(&mut self, name: &str) -> Result<Array> {
        self.with_array(name, |file| {
            let shape: Vec<usize> = file.shape().iter().map(|&length| length as usize).collect();
            let (dtype, order) = (file.dtype(), file.order());
            Ok(match real_values(file)? {
                None => Err(Error::Input(format!(
                    "the array `{name}` has the type {}; save real numbers (float, integer or bool)",
                    dtype.descr()
                ))),
                Some(values) if order == Order::Fortran => Array::new(shape, values).map(from_fortran_order),
                Some(values) => Array::new(shape, values),
            })
        })
    }

    fn with_array<T>(
        &mut self,
        name: &str,
        action: impl FnOnce(NpyFile<&mut dyn Read>) -> io::Result<Result<T>>,
    ) -> Result<T> {
        let path = &self.path;
        let mut reader: Box<dyn Read> = match &mut self.archive {
            None => Box::new(BufReader::new(File::open(path).map_err(Error::io(path))?)),
            Some(archive) => {
                let entry = archive.by_name(&format!("{name}.npy")).map_err(|error| damaged(path, &error))?;
                Box::new(BufReader::new(entry))
            }
        };
        let outcome = NpyFile::new(&mut reader as &mut dyn Read).and_then(action);
        // An archive checks an entry's CRC only at the entry's end.
        let outcome = outcome.and_then(|outcome| reader.read(&mut [0]).map(|_| outcome));
        outcome.map_err(|error| damaged(path, &error))?.map_err(|error| error.within(path.display()))
    }
}

fn magic(path: &Path) -> io::Result<Vec<u8>> {
    Ok(BufReader::with_capacity(8, File::open(path)?).fill_buf()?.to_vec())
}

fn damaged(path: &Path, cause: &dyn std::error::Error) -> Error {
    let cause = cause.to_string();
    let cause = cause.lines().next().unwrap_or_default();
    Error::Input(format!("{} is truncated or damaged ({cause}); save it again", path.display()))
}

/// The elements in stored order, or `None` where they are not real numbers.
fn real_values(file: NpyFile<&mut dyn Read>) -> io::Result<Option<Vec<f32>>> {
    fn convert<T: npyz::Deserialize>(file: NpyFile<&mut dyn Read>, to_f32: fn(T) -> f32) -> io::Result<Vec<f32>> {
        // Growing as values arrive keeps a damaged header from sizing the allocation.
        let mut values = Vec::new();
        for value in file.data::<T>().map_err(io::Error::other)? {
            values.push(to_f32(value?));
        }
        Ok(values)
    }

    let DType::Plain(kind) = file.dtype() else { return Ok(None) };
    match (kind.type_char(), kind.size_field()) {
        (TypeChar::Float, 2) => convert(file, half::f16::to_f32),
        (TypeChar::Float, 4) => convert(file, |v: f32| v),
        (TypeChar::Float, 8) => convert(file, |v: f64| v as f32),
        (TypeChar::Int, 1) => convert(file, |v: i8| v.into()),
        (TypeChar::Int, 2) => convert(file, |v: i16| v.into()),
        (TypeChar::Int, 4) => convert(file, |v: i32| v as f32),
        (TypeChar::Int, 8) => convert(file, |v: i64| v as f32),
        (TypeChar::Uint, 1) => convert(file, |v: u8| v.into()),
        (TypeChar::Uint, 2) => convert(file, |v: u16| v.into()),
        (TypeChar::Uint, 4) => convert(file, |v: u32| v as f32),
        (TypeChar::Uint, 8) => convert(file, |v: u64| v as f32),
        (TypeChar::Bool, 1) => convert(file, |v: bool| v.into()),
        _ => return Ok(None),
    }
    .map(Some)
}

fn from_fortran_order(stored: Array) -> Array {
    let mut position = 0;
    stored.map(|_| {
        let index = stored.index_of(position);
        position += 1;
        stored.values()[index.iter().zip(stored.shape()).rev().fold(0, |at, (&i, &length)| at * length + i)]
    })
}

/// Writes a `.npz` archive one array at a time.
pub struct NpzWriter<W: Write + Seek>(ZipWriter<W>);

impl<W: Write + Seek> NpzWriter<W> {
    pub fn new(sink: W) -> Self {
        Self(ZipWriter::new(sink))
    }

    pub fn add<T: npyz::AutoSerialize + Copy>(&mut self, name: &str, shape: &[usize], values: &[T]) -> io::Result<()> {
        debug_assert_eq!(element_count(shape), Some(values.len()));
        self.add_in_pieces(name, shape, |write| write(values))
    }

    /// `pieces` writes all of the values in order.
    pub fn add_in_pieces<T: npyz::AutoSerialize + Copy>(
        &mut self,
        name: &str,
        shape: &[usize],
        pieces: impl FnOnce(&mut dyn FnMut(&[T]) -> io::Result<()>) -> io::Result<()>,
    ) -> io::Result<()> {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        self.0.start_file(format!("{name}.npy"), options)?;
        let shape: Vec<u64> = shape.iter().map(|&length| length as u64).collect();
        let sink = io::BufWriter::new(&mut self.0);
        let mut array = npyz::WriteOptions::new().default_dtype().shape(&shape).writer(sink).begin_nd()?;
        pieces(&mut |values| array.extend(values.iter().copied()))?;
        array.finish()
    }

    pub fn finish(self) -> io::Result<()> {
        self.0.finish()?.flush()
    }
}
