//! HDF5 gives zeros for what was never written, or is in a file that has gone. These checks refuse to read those.

use std::io;
use std::ops::Range;
use std::path::Path;

use rust_hdf5::{FillTime, FillValue, H5Dataset, H5File, Hdf5Error, StorageLayout, VirtualMapping};

use super::failure;
use super::links::locate;
use crate::data::store::{strides, unsupported};

/// Deflate packs at most 1032 bytes into one.
const MAX_PACKING: u64 = 1100;
/// A chunk of this size is believed of any file, since other filters can pack more, and none need be written.
const ORDINARY_CHUNK_BYTES: u64 = 1 << 28;
const REMEDY: &str = "choose the part that was with --samples or --frames";

/// A block of a dataset, and the file that holds the dataset.
pub struct Wanted<'a> {
    pub dataset: &'a H5Dataset,
    pub holder: &'a Path,
    pub block: &'a [Range<usize>],
}

impl Wanted<'_> {
    /// Before the read: the file, or the files that it names, must be able to hold the block.
    pub fn check_storage(&self) -> io::Result<()> {
        let Self { dataset, holder, .. } = *self;
        let file_bytes = holder.metadata()?.len();
        let bytes =
            |shape: &[u64]| shape.iter().fold(dataset.element_size() as u64, |bytes, &side| bytes.saturating_mul(side));
        if dataset.storage_layout().map_err(failure)? == StorageLayout::Virtual {
            return self.check_sources();
        }
        if let Some(chunk) = dataset.chunk_dims() {
            let room = file_bytes.saturating_mul(MAX_PACKING).max(ORDINARY_CHUNK_BYTES);
            let refusal = || io::Error::other(format!("it is too short for chunks of {chunk:?} in `{}`", self.name()));
            return if bytes(&chunk) > room { Err(refusal()) } else { Ok(()) };
        }
        let shape = dataset.shape().map_err(failure)?;
        if bytes(&shape) > file_bytes && dataset.external_files().map_err(failure)?.is_empty() {
            let name = self.name();
            return Err(unsupported(format!("`{name}` has the shape {shape:?}, but the file holds no values for it")));
        }
        Ok(())
    }

    /// Checks after the read that each chunk was written. `values` is the block's bytes, and a chunk is looked up only
    /// if its first value there is zero.
    pub fn check_chunks(&self, values: &[u8]) -> io::Result<()> {
        let Some(chunk) = self.dataset.chunk_dims() else { return Ok(()) };
        if self.has_own_fill()? {
            return Ok(());
        }
        let touched =
            |(range, &side): (&Range<usize>, &u64)| range.start / side as usize..range.end.div_ceil(side as usize);
        let touched = Vec::from_iter(self.block.iter().zip(&chunk).map(touched));
        let counts = Vec::from_iter(touched.iter().map(Range::len));
        let chunk_strides = strides(&counts);
        let value_strides = strides(&Vec::from_iter(self.block.iter().map(Range::len)));
        let axes = 0..counts.len();
        let width = self.dataset.element_size();
        for number in 0..counts.iter().product() {
            let place = |axis: usize| touched[axis].start + number / chunk_strides[axis] % counts[axis];
            let corner = |axis: usize| (place(axis) * chunk[axis] as usize).max(self.block[axis].start);
            let first: usize =
                axes.clone().map(|axis| (corner(axis) - self.block[axis].start) * value_strides[axis]).sum();
            if values[first * width..][..width].iter().any(|&byte| byte != 0) {
                continue;
            }
            match self.dataset.read_chunk_raw_at(&Vec::from_iter(axes.clone().map(|axis| place(axis) as u64))) {
                Ok(_) => {}
                Err(Hdf5Error::InvalidState(_)) => {
                    let name = self.name();
                    let index = Vec::from_iter(axes.map(corner));
                    return Err(unsupported(format!("`{name}` was never written at index {index:?}; {REMEDY}")));
                }
                Err(cause) => return Err(failure(cause)),
            }
        }
        Ok(())
    }

    /// The sources of a virtual dataset must exist, and cover the block.
    fn check_sources(&self) -> io::Result<()> {
        let name = self.name();
        let shape = self.dataset.shape().map_err(failure)?;
        let mappings = self.dataset.virtual_mappings().map_err(failure)?;
        // An unlimited mapping reaches as far as its sources do.
        let (unlimited, limited): (Vec<_>, Vec<_>) =
            mappings.iter().partition(|mapping| mapping.virtual_selection.unlim_dim().is_some());
        let mut covered = 0;
        for mapping in limited {
            let boxes = mapping.virtual_selection.to_boxes(&shape).map_err(io::Error::other)?;
            let values: u64 = boxes.iter().map(|(starts, counts)| self.overlap(starts, counts)).sum();
            if values > 0 && !self.has_source(mapping) {
                let VirtualMapping { source_file_name: file, source_dset_name: source, .. } = mapping;
                return Err(unsupported(format!(
                    "`{name}` is virtual, and its source, `{source}` in {file}, is missing"
                )));
            }
            covered += values;
        }
        let wanted: u64 = self.block.iter().map(|range| range.len() as u64).product();
        if covered < wanted && unlimited.is_empty() && !self.has_own_fill()? {
            return Err(unsupported(format!("`{name}` is virtual, and not all of it was given a source; {REMEDY}")));
        }
        Ok(())
    }

    fn has_source(&self, mapping: &VirtualMapping) -> bool {
        let file = match mapping.source_file_name.as_str() {
            "." => Some(self.dataset.file()),
            name => locate(self.holder, name, "HDF5_VDS_PREFIX")
                .and_then(|path| H5File::options().no_locking().open(path).ok()),
        };
        file.is_some_and(|file| file.dataset(&mapping.source_dset_name).is_ok())
    }

    /// How many of the block's values lie in a box.
    fn overlap(&self, starts: &[u64], counts: &[u64]) -> u64 {
        let shared = |(range, (&start, &count)): (&Range<usize>, (&u64, &u64))| {
            (range.end as u64).min(start.saturating_add(count)).saturating_sub(start.max(range.start as u64))
        };
        self.block.iter().zip(starts.iter().zip(counts)).map(shared).product()
    }

    /// Whether the writer said what an unwritten value is.
    fn has_own_fill(&self) -> io::Result<bool> {
        let is_given = matches!(self.dataset.fill_value().map_err(failure)?, FillValue::UserDefined(_));
        Ok(is_given && self.dataset.fill_time().map_err(failure)? != FillTime::Never)
    }

    fn name(&self) -> &str {
        self.dataset.name().trim_start_matches('/')
    }
}
