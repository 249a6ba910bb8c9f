//! A file's format, which its first bytes tell, and what to do with a file that atca does not read.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::Serialize;

use crate::error::{Error, Result, ensure, fail};

/// HDF5's signature comes first, or after a user's block of 512 bytes or a doubling of that.
const HDF5_SIGNATURE: &[u8] = b"\x89HDF\r\n\x1a\n";
const HDF5_OFFSETS: [usize; 6] = [0, 512, 1024, 2048, 4096, 8192];
const EXTENSIONS: [&str; 10] = ["npy", "npz", "h5", "hdf5", "hdf", "mat", "nc", "nc4", "zarr", "pkl"];
/// A Zarr store has one of these at its top.
pub const ZARR_MARKERS: [&str; 3] = ["zarr.json", ".zgroup", ".zarray"];
pub const ZARR: &str = "it is a Zarr store, which atca does not read; \
     in Python give xarray.open_zarr(..), or convert it with .to_netcdf(..)";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Format {
    NumPy,
    #[serde(rename = "HDF5")]
    Hdf5,
    #[serde(rename = "NetCDF 3")]
    NetCdf3,
    /// It begins as any HDF5 file does, and only its attributes tell it apart.
    #[serde(rename = "NetCDF 4")]
    NetCdf4,
    #[serde(rename = "MATLAB 5")]
    Matlab5,
    #[serde(rename = "MATLAB 7.3")]
    Matlab73,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        let shown = path.display();
        ensure!(!is_zarr(path), Input, "{shown}: {ZARR}");
        let start = start_of(path).map_err(Error::io(path))?;
        let is_hdf5 = superblock(&start).is_some();
        Ok(match start.as_slice() {
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] | [b'P', b'K', 3, 4, ..] => Self::NumPy,
            [b'C', b'D', b'F', 1 | 2 | 5, ..] => Self::NetCdf3,
            _ if start.starts_with(b"MATLAB") && is_hdf5 => Self::Matlab73,
            _ if start.starts_with(b"MATLAB") => Self::Matlab5,
            _ if is_hdf5 => Self::Hdf5,
            // A pickle opens with the number of its protocol, and then an opcode.
            [0x80, 2..=5, 1..=255, ..] => {
                fail!(Input, "{shown} is a pickle, which atca never loads; save its arrays with numpy.savez")
            }
            _ => fail!(Input, "{shown} is not a NumPy, HDF5, NetCDF or MATLAB (version 5 or later) file"),
        })
    }

    pub fn is_matlab(self) -> bool {
        matches!(self, Self::Matlab5 | Self::Matlab73)
    }

    pub fn is_netcdf(self) -> bool {
        matches!(self, Self::NetCdf3 | Self::NetCdf4)
    }
}

/// Whether the file begins as a data file does, or is named as one.
pub fn recognises(path: &Path) -> bool {
    let named = path.extension().is_some_and(|found| EXTENSIONS.iter().any(|one| found.eq_ignore_ascii_case(one)));
    named || is_zarr(path) || Format::of(path).is_ok()
}

fn is_zarr(path: &Path) -> bool {
    ZARR_MARKERS.iter().any(|marker| path.join(marker).exists())
}

/// Enough of a file to hold the signature of any format.
pub fn start_of(path: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(path)?.take(1 << 14).read_to_end(&mut start)?;
    Ok(start)
}

/// The start of an HDF5 file, from its signature on.
pub fn superblock(start: &[u8]) -> Option<&[u8]> {
    HDF5_OFFSETS.into_iter().filter_map(|offset| start.get(offset..)).find(|rest| rest.starts_with(HDF5_SIGNATURE))
}
