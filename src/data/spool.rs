//! An array of `[sample, time, ...]` that arrives a frame at a time, and waits on disk rather than in memory.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::marker::PhantomData;

use bytemuck::Pod;

use super::NpzWriter;

pub struct Spool<T> {
    file: File,
    frames: usize,
    /// The shape of one sample's frame.
    frame: Vec<usize>,
    values: PhantomData<T>,
}

impl<T: Pod + npyz::AutoSerialize> Spool<T> {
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

    /// Adds the first `frames` frames of each sample to an archive.
    pub fn drain(
        mut self,
        archive: &mut NpzWriter<impl Write + Seek>,
        name: &str,
        [samples, frames]: [usize; 2],
    ) -> io::Result<()> {
        self.file.rewind()?;
        let (mut frame, mut reader) = (vec![T::zeroed(); self.length()], BufReader::new(&self.file));
        archive.add_in_pieces(name, &[&[samples, frames], &self.frame[..]].concat(), |write| {
            for _ in 0..samples {
                for _ in 0..frames {
                    reader.read_exact(bytemuck::cast_slice_mut(&mut frame))?;
                    write(&frame)?;
                }
                reader.seek_relative(((self.frames - frames) * size_of_val(&frame[..])) as i64)?;
            }
            Ok(())
        })
    }
}
