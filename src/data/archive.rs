//! An output file of named arrays: `.npz`, HDF5 or NetCDF 4, by its extension.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use npyz::WriterBuilder;
use rust_hdf5::{DatatypeMessage, H5Dataset, H5File, H5Type};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::store::{PLACEHOLDER, strides};
use crate::error::{Result, fail};
use crate::output::Destination;

/// Short frames go to an archive this many values at a time.
pub const RUN_VALUES: usize = 1 << 14;

/// A number that both formats store.
pub trait Stored: npyz::AutoSerialize + H5Type {}

impl<T: npyz::AutoSerialize + H5Type> Stored for T {}

/// Where an archive will go.
pub struct ArchivePath {
    pub destination: Destination,
    pub kind: Kind,
}

/// NetCDF 4 is HDF5 whose arrays have named dimensions, so those two differ only in how a result is laid out.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Npz,
    Hdf5,
    NetCdf,
}

/// It is written one array at a time.
pub enum Archive {
    Npz(Box<ZipWriter<Deferred>>),
    Hdf5 {
        file: H5File,
        kind: Kind,
        /// Each dimension's name and scale. Its place here is its number in NetCDF.
        dimensions: Vec<(String, H5Dataset)>,
    },
}

/// Keeps a write's error for the end, since a `ZipWriter` that cannot finish prints to stderr as it is dropped.
pub struct Deferred {
    file: File,
    outcome: io::Result<()>,
}

impl Write for Deferred {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.outcome.is_ok() {
            self.outcome = self.file.write_all(bytes);
        }
        if self.outcome.is_err() {
            self.file.seek_relative(bytes.len() as i64)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Deferred {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

impl ArchivePath {
    pub fn new(path: &Path, inputs: &[&Path]) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let kind = match extension.to_str() {
            Some("npz") => Kind::Npz,
            Some("h5" | "hdf5") => Kind::Hdf5,
            Some("nc") => Kind::NetCdf,
            _ => fail!(
                Input,
                "the output holds several arrays, so its name must end in .npz, .h5, .hdf5 or .nc, unlike {}",
                path.display()
            ),
        };
        Ok(Self { destination: Destination::new(path, inputs)?, kind })
    }

    pub fn write(&self, fill: impl FnOnce(&mut Archive) -> io::Result<()>) -> Result<()> {
        self.destination.write_draft(|draft| {
            let mut archive = match self.kind {
                Kind::Npz => {
                    let file = draft.as_file().try_clone()?;
                    Archive::Npz(Box::new(ZipWriter::new(Deferred { file, outcome: Ok(()) })))
                }
                kind => {
                    // NetCDF's library numbers the dimensions in the order in which they were made.
                    let options = H5File::options().no_locking().track_order(true);
                    let file = options.create(draft.path()).map_err(io::Error::other)?;
                    Archive::Hdf5 { file, kind, dimensions: Vec::new() }
                }
            };
            let filled = fill(&mut archive);
            match archive {
                Archive::Npz(writer) => filled.and(writer.finish()?.outcome),
                // A file that is dropped without being closed prints its own failure.
                Archive::Hdf5 { file, .. } => filled.and(file.close().map_err(io::Error::other)),
            }
        })
    }
}

impl Archive {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Npz(_) => Kind::Npz,
            Self::Hdf5 { kind, .. } => *kind,
        }
    }

    /// Adds a dimension, with a coordinate of its name if it has `values`.
    pub fn add_dimension(&mut self, name: &str, length: usize, values: Option<&[f64]>) -> io::Result<()> {
        match (values, &*self) {
            (Some(values), _) => self.add(name, &[length], values).and_then(|()| self.make_scale(name, name)),
            (None, Self::Npz(_)) => Ok(()),
            (None, Self::Hdf5 { file, .. }) => {
                file.new_dataset::<f32>().shape([length as u64]).create(name).map_err(io::Error::other)?;
                self.make_scale(name, &format!("{PLACEHOLDER}.{length:10}"))
            }
        }
    }

    /// Adds a group, whose arrays then have its name and a slash before theirs.
    pub fn add_group(&mut self, name: &str) -> io::Result<()> {
        let Self::Hdf5 { file, .. } = self else { return Ok(()) };
        file.create_group(name).map(drop).map_err(io::Error::other)
    }

    /// Adds texts along a dimension. If they have its name, they make that dimension.
    pub fn add_names(&mut self, name: &str, dimension: &str, texts: &[&str]) -> io::Result<()> {
        match self {
            Self::Npz(writer) => add_texts(writer, name, &[texts.len() as u64], texts),
            Self::Hdf5 { file, .. } => {
                file.write_vlen_strings(name, texts).map_err(io::Error::other)?;
                if name == dimension { self.make_scale(name, name) } else { self.attach(name, &[dimension]) }
            }
        }
    }

    /// Adds a vector along one dimension, or a number if there is none.
    pub fn add_along<T: Stored>(&mut self, name: &str, dimensions: &[&str], values: &[T]) -> io::Result<()> {
        self.add(name, &vec![values.len(); dimensions.len()], values)?;
        self.attach(name, dimensions)
    }

    fn make_scale(&mut self, name: &str, title: &str) -> io::Result<()> {
        let Self::Hdf5 { file, dimensions, .. } = self else { return Ok(()) };
        let mut make = || {
            let scale = file.dataset_writer(name)?;
            scale.set_scale(Some(title))?;
            let number = dimensions.len() as i32;
            scale.new_attr::<i32>().shape(()).create("_Netcdf4Dimid")?.write_numeric(&number)?;
            dimensions.push((name.to_owned(), scale));
            rust_hdf5::Result::Ok(())
        };
        make().map_err(io::Error::other)
    }

    /// Names the axes of an array after dimensions that have been added.
    pub fn attach(&mut self, name: &str, axes: &[&str]) -> io::Result<()> {
        let (Self::Hdf5 { file, dimensions, .. }, false) = (self, axes.is_empty()) else { return Ok(()) };
        let number = |axis: &&str| dimensions.iter().position(|(known, _)| known == axis).expect("it has been added");
        let numbers = Vec::from_iter(axes.iter().map(number));
        let attach = || {
            let dataset = file.dataset_writer(name)?;
            numbers
                .iter()
                .enumerate()
                .try_for_each(|(axis, &number)| dataset.attach_scale(axis, &dimensions[number].1))?;
            let attribute = dataset.new_attr::<i32>().shape([numbers.len() as u64]).create("_Netcdf4Coordinates")?;
            attribute.write_array(&Vec::from_iter(numbers.iter().map(|&number| number as i32)))
        };
        attach().map_err(io::Error::other)
    }

    /// Gives an array, or the file for the empty name, an attribute. `.npz` keeps only `units`, as an array.
    pub fn annotate(&mut self, object: &str, attribute: &str, text: Option<&str>) -> io::Result<()> {
        let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(()) };
        // A text of fixed length is NetCDF's classic kind, which is the only one that VTK reads.
        let datatype = DatatypeMessage::fixed_string_utf8(text.len() as u32);
        match self {
            Self::Npz(writer) if attribute == "units" => add_texts(writer, &format!("{object}_units"), &[], &[text]),
            Self::Npz(_) => Ok(()),
            Self::Hdf5 { file, .. } => match object {
                "" => file.set_attr_typed(attribute, datatype, text.into()),
                _ => {
                    file.dataset_writer(object).and_then(|array| array.set_attr_typed(attribute, datatype, text.into()))
                }
            }
            .map_err(io::Error::other),
        }
    }

    pub fn add<T: Stored>(&mut self, name: &str, shape: &[usize], values: &[T]) -> io::Result<()> {
        self.add_in_pieces(name, shape, |write| write(values))
    }

    /// `pieces` writes all of the values in order.
    pub fn add_in_pieces<T: Stored>(
        &mut self,
        name: &str,
        shape: &[usize],
        pieces: impl FnOnce(&mut dyn FnMut(&[T]) -> io::Result<()>) -> io::Result<()>,
    ) -> io::Result<()> {
        let lengths = Vec::from_iter(shape.iter().map(|&length| length as u64));
        match self {
            Self::Npz(writer) => {
                start_member(writer, name)?;
                let sink = io::BufWriter::new(writer);
                let mut array = npyz::WriteOptions::new().default_dtype().shape(&lengths).writer(sink).begin_nd()?;
                pieces(&mut |values| array.extend(values.iter().copied()))?;
                array.finish()
            }
            Self::Hdf5 { file, .. } if shape.is_empty() => {
                let dataset = file.new_dataset::<T>().scalar().create(name).map_err(io::Error::other)?;
                pieces(&mut |value| dataset.write_raw(value).map_err(io::Error::other))
            }
            Self::Hdf5 { file, .. } => {
                let dataset = file.new_dataset::<T>().shape(&lengths).create(name).map_err(io::Error::other)?;
                let mut written = 0;
                pieces(&mut |mut values| {
                    while !values.is_empty() {
                        let [starts, counts] = block_at(shape, written, values.len());
                        let (block, rest) = values.split_at(counts.iter().product::<u64>() as usize);
                        dataset.write_slice(&starts, &counts, block).map_err(io::Error::other)?;
                        (values, written) = (rest, written + block.len());
                    }
                    Ok(())
                })
            }
        }
    }
}

fn start_member(writer: &mut ZipWriter<Deferred>, name: &str) -> io::Result<()> {
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    Ok(writer.start_file(format!("{name}.npy"), options.large_file(true))?)
}

fn add_texts(writer: &mut ZipWriter<Deferred>, name: &str, shape: &[u64], texts: &[&str]) -> io::Result<()> {
    start_member(writer, name)?;
    let letters = texts.iter().map(|text| text.chars().count()).fold(1, usize::max);
    let dtype = npyz::DType::Plain(format!("<U{letters}").parse().expect("it is a type of NumPy's"));
    let mut array = npyz::WriteOptions::<str>::new().dtype(dtype).shape(shape).writer(writer).begin_nd()?;
    texts.iter().try_for_each(|text| array.push(text))?;
    array.finish()
}

/// The starts and the counts of the largest block that is one run of at most `most` values from `position` on.
fn block_at(shape: &[usize], position: usize, most: usize) -> [Vec<u64>; 2] {
    let strides = strides(shape);
    let starts = Vec::from_iter(strides.iter().zip(shape).map(|(stride, length)| position / stride % length));
    let whole = |&stride: &usize| position.is_multiple_of(stride) && stride <= most;
    let axis = strides.iter().position(whole).expect("the last stride is one");
    let count = (most / strides[axis]).min(shape[axis] - starts[axis]);
    let counts = [&vec![1; axis], &[count][..], &shape[axis + 1..]].concat();
    [starts, counts].map(|numbers| numbers.into_iter().map(|number| number as u64).collect())
}
