//! An array of `[sample, time, ...]` that arrives a frame at a time, and waits on disk rather than in memory.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::marker::PhantomData;

use bytemuck::Pod;

use super::archive::{Archive, RUN_VALUES, Stored};
use crate::domain::{Region, cells, extent_of, pieces};

/// A large frame is moved to its archive this many values at a time.
const DRAINED_VALUES: usize = 1 << 18;

pub struct Spool<T> {
    file: File,
    frames: usize,
    /// The shape of one sample's frame.
    frame: Vec<usize>,
    values: PhantomData<T>,
}

impl<T: Pod + Stored> Spool<T> {
    pub fn new(file: File, frames: usize, frame: &[usize]) -> Self {
        Self { file, frames, frame: frame.to_vec(), values: PhantomData }
    }

    fn length(&self) -> usize {
        self.frame.iter().product()
    }

    /// Takes one frame of consecutive samples.
    pub fn put(&mut self, first_sample: usize, time: usize, values: &[T]) -> io::Result<()> {
        // With one frame to a sample, the whole batch lies together.
        let run = if self.frames == 1 { values.len() } else { self.length() };
        for (sample, values) in (first_sample..).zip(values.chunks(run)) {
            let offset = (sample * self.frames + time).saturating_mul(self.length() * size_of::<T>());
            self.file.seek(SeekFrom::Start(offset as u64))?;
            self.file.write_all(bytemuck::cast_slice(values))?;
        }
        Ok(())
    }

    /// Moves to a value of one index of a frame's first axis.
    fn seek(&mut self, [sample, time, channel]: [usize; 3], first: usize) -> io::Result<()> {
        let plane = (sample * self.frames + time) * self.length() + channel * (self.length() / self.frame[0]);
        self.file.seek(SeekFrom::Start(((plane + first) * size_of::<T>()) as u64)).map(drop)
    }

    /// Reads a run of the cells of one `[sample, time, channel]`.
    pub fn read_run(&mut self, plane: [usize; 3], first: usize, values: &mut [T]) -> io::Result<()> {
        self.seek(plane, first)?;
        self.file.read_exact(bytemuck::cast_slice_mut(values))
    }

    pub fn write_run(&mut self, plane: [usize; 3], first: usize, values: &[T]) -> io::Result<()> {
        self.seek(plane, first)?;
        self.file.write_all(bytemuck::cast_slice(values))
    }

    pub fn read_region(&mut self, plane: [usize; 3], region: Region) -> io::Result<Vec<T>> {
        let mut values = vec![T::zeroed(); cells(region.extent)];
        for run in region.runs(extent_of(&self.frame[1..])) {
            self.read_run(plane, run.in_field.start, &mut values[run.in_region])?;
        }
        Ok(values)
    }

    /// The shape of one sample's frame.
    pub fn frame(&self) -> &[usize] {
        &self.frame
    }

    /// Adds the first `frames` frames of each sample to an archive. `leading` is those two counts, less any of length
    /// one that the array should not have as an axis.
    pub fn drain(
        mut self,
        archive: &mut Archive,
        name: &str,
        [samples, frames]: [usize; 2],
        leading: &[usize],
    ) -> io::Result<()> {
        self.file.rewind()?;
        let length = self.length();
        let mut run = Vec::new();
        let mut reader = BufReader::new(&self.file);
        archive.add_in_pieces(name, &[leading, &self.frame].concat(), |write| {
            for _ in 0..samples {
                for part in pieces(0..frames * length, length.min(DRAINED_VALUES)) {
                    let filled = run.len();
                    run.resize(filled + part.len(), T::zeroed());
                    reader.read_exact(bytemuck::cast_slice_mut(&mut run[filled..]))?;
                    if run.len() >= RUN_VALUES {
                        write(&run)?;
                        run.clear();
                    }
                }
                reader.seek_relative(((self.frames - frames) * length * size_of::<T>()) as i64)?;
            }
            write(&run)
        })
    }
}
