//! An output file of named arrays: `.npz` or HDF5, by its extension.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use npyz::WriterBuilder;
use rust_hdf5::{H5File, H5Type};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::store::strides;
use crate::error::{Result, fail};
use crate::output::Destination;

/// A number that both formats store.
pub trait Stored: npyz::AutoSerialize + H5Type {}

impl<T: npyz::AutoSerialize + H5Type> Stored for T {}

/// Where an archive will go.
pub struct ArchivePath {
    pub destination: Destination,
    is_hdf5: bool,
}

/// It is written one array at a time.
pub enum Archive {
    Npz(Box<ZipWriter<Deferred>>),
    Hdf5(H5File),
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
        let is_hdf5 = match extension.to_str() {
            Some("npz") => false,
            Some("h5" | "hdf5") => true,
            _ => fail!(
                Input,
                "the output holds several arrays, so its name must end in .npz, .h5 or .hdf5, unlike {}",
                path.display()
            ),
        };
        Ok(Self { destination: Destination::new(path, inputs)?, is_hdf5 })
    }

    pub fn write(&self, fill: impl FnOnce(&mut Archive) -> io::Result<()>) -> Result<()> {
        self.destination.write_draft(|draft| {
            let mut archive = match self.is_hdf5 {
                true => Archive::Hdf5(H5File::options().no_locking().create(draft.path()).map_err(io::Error::other)?),
                false => {
                    let file = draft.as_file().try_clone()?;
                    Archive::Npz(Box::new(ZipWriter::new(Deferred { file, outcome: Ok(()) })))
                }
            };
            fill(&mut archive)?;
            match archive {
                Archive::Npz(writer) => writer.finish()?.outcome,
                Archive::Hdf5(file) => file.close().map_err(io::Error::other),
            }
        })
    }
}

impl Archive {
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
                let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
                writer.start_file(format!("{name}.npy"), options.large_file(true))?;
                let sink = io::BufWriter::new(writer);
                let mut array = npyz::WriteOptions::new().default_dtype().shape(&lengths).writer(sink).begin_nd()?;
                pieces(&mut |values| array.extend(values.iter().copied()))?;
                array.finish()
            }
            Self::Hdf5(file) if shape.is_empty() => {
                let dataset = file.new_dataset::<T>().scalar().create(name).map_err(io::Error::other)?;
                pieces(&mut |value| dataset.write_raw(value).map_err(io::Error::other))
            }
            Self::Hdf5(file) => {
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
