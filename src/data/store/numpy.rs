//! NumPy's `.npy` and `.npz` files.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use zip::{CompressionMethod, ZipArchive};

use super::element::{Class, Element};
use super::format::{ZARR, ZARR_MARKERS};
use super::{MAX_TEXT_BYTES, Opened, Sink, Store, Variable, runs, unsupported};

/// The name under which a `.npy` file's one array is listed.
const ONLY_ARRAY: &str = "array";
const MAX_HEADER_BYTES: u32 = 1 << 16;
const PICKLE: &str = "it is a pickle, which atca never loads; get its arrays with numpy.load(.., allow_pickle=True), \
                      and save them with numpy.savez";

struct Numpy {
    archive: Option<ZipArchive<BufReader<File>>>,
    file: File,
    members: Vec<Member>,
}

struct Member {
    /// Its place in the archive.
    index: usize,
    stored_shape: Vec<usize>,
    element: Option<Element>,
    header_bytes: u64,
    /// Once it has been read from: the file that holds it uncompressed, and where it starts there.
    source: Option<(File, u64)>,
}

pub fn open(path: &Path) -> io::Result<Opened> {
    let file = File::open(path)?;
    let mut reader = BufReader::new(File::open(path)?);
    if !reader.fill_buf()?.starts_with(b"PK") {
        let (member, variable) = describe(ONLY_ARRAY, 0, reader, file.metadata()?.len())?;
        return Ok((Box::new(Numpy { archive: None, file, members: vec![member] }), vec![variable]));
    }
    let mut archive = ZipArchive::new(reader)?;
    let mut found = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let name = entry.name()?.into_owned();
        let bytes = entry.size();
        if name.ends_with("data.pkl") {
            return Err(unsupported("a PyTorch file is a pickle, which atca never loads; save it with numpy.savez"));
        }
        if ZARR_MARKERS.contains(&name.as_str()) {
            return Err(unsupported(ZARR));
        }
        if let Some(name) = name.strip_suffix(".npy") {
            found.push(describe(name, index, entry, bytes)?);
        }
    }
    let (members, variables) = found.into_iter().unzip();
    Ok((Box::new(Numpy { archive: Some(archive), file, members }), variables))
}

/// `reader` has a whole `.npy` file of this many `bytes`.
fn describe(name: &str, index: usize, mut reader: impl Read, bytes: u64) -> io::Result<(Member, Variable)> {
    // From version 2 on the header's length has 32 bits, and `npyz` would allocate it unseen.
    let mut start = [0; 12];
    reader.read_exact(&mut start)?;
    if start[6] > 1 && u32::from_le_bytes(start.as_chunks().0[2]) > MAX_HEADER_BYTES {
        return Err(io::Error::other("its header is too long"));
    }
    let mut reader = start.chain(reader).take(bytes);
    let header = NpyHeader::from_reader(&mut reader)?;
    let element = element(&header.dtype());
    let is_pickle = matches!(header.dtype(), DType::Plain(kind) if kind.type_char() == TypeChar::Object);
    let variable = Variable {
        name: name.to_owned(),
        shape: header.shape().iter().map(|&length| length as usize).collect(),
        dtype: element.map_or(header.dtype().descr(), |element| element.to_string()),
        numeric: element.is_some(),
        column_major: header.order() == Order::Fortran,
        obstacle: is_pickle.then(|| PICKLE.into()),
        ..Variable::default()
    };
    if element.is_some_and(|element| variable.count().saturating_mul(element.bytes) as u64 != reader.limit()) {
        return Err(io::Error::other(format!("its length does not match the shape {:?}", variable.shape)));
    }
    let header_bytes = bytes - reader.limit();
    Ok((Member { index, stored_shape: variable.stored_shape(), element, header_bytes, source: None }, variable))
}

fn element(dtype: &DType) -> Option<Element> {
    let DType::Plain(kind) = dtype else { return None };
    let class = match kind.type_char() {
        TypeChar::Float => Class::Float,
        TypeChar::Int => Class::Int,
        TypeChar::Uint => Class::Uint,
        TypeChar::Bool => Class::Bool,
        TypeChar::Complex => Class::Complex,
        _ => return None,
    };
    Element::new(class, kind.size_field() as usize, kind.endianness() == Endianness::Big)
}

impl Numpy {
    /// An archive checks a member's CRC only at its end, so the member is read through once. A compressed one cannot
    /// be sliced, and is inflated into a nameless file on the way.
    fn source(&mut self, index: usize) -> io::Result<(File, u64)> {
        let Some(archive) = &mut self.archive else { return Ok((self.file.try_clone()?, 0)) };
        let mut entry = archive.by_index(index)?;
        let (copied, source) = match (entry.compression(), entry.data_start()) {
            (CompressionMethod::Stored, Some(start)) => {
                (io::copy(&mut entry, &mut io::sink())?, (self.file.try_clone()?, start))
            }
            _ => {
                let no_room =
                    |cause| unsupported(format!("it cannot be inflated ({cause}); set TMPDIR to a roomy folder"));
                let mut inflated = tempfile::tempfile().map_err(no_room)?;
                let copied = io::copy(&mut entry, &mut inflated);
                let full =
                    |cause: io::Error| if cause.kind() == io::ErrorKind::StorageFull { no_room(cause) } else { cause };
                (copied.map_err(full)?, (inflated, 0))
            }
        };
        if copied == entry.size() { Ok(source) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }
}

impl Store for Numpy {
    fn read(&mut self, variable: usize, block: &[Range<usize>], take: Sink<'_>) -> io::Result<()> {
        if self.members[variable].source.is_none() {
            self.members[variable].source = Some(self.source(self.members[variable].index)?);
        }
        let Member { stored_shape, element: Some(element), header_bytes, source: Some((file, start)), .. } =
            &self.members[variable]
        else {
            unreachable!("only numbers are read, and they have a source")
        };
        let mut reader = BufReader::new(file);
        let mut position = 0;
        reader.seek(SeekFrom::Start(start + header_bytes))?;
        let mut stored = vec![0; block.iter().map(Range::len).product::<usize>() * element.bytes];
        let mut rest = stored.as_mut_slice();
        for run in runs(stored_shape, block) {
            reader.seek_relative(((run.start - position) * element.bytes) as i64)?;
            reader.read_exact(rest.split_off_mut(..run.len() * element.bytes).expect("the runs fill the block"))?;
            position = run.end;
        }
        take(*element, &stored)
    }

    fn texts(&mut self, variable: usize) -> io::Result<Vec<String>> {
        let Some(archive) = &mut self.archive else { return Ok(Vec::new()) };
        let entry = archive.by_index(self.members[variable].index)?;
        let array = npyz::NpyFile::new(entry)?;
        let is_short = array.dtype().num_bytes().is_some_and(|bytes| (1..=MAX_TEXT_BYTES).contains(&bytes));
        match array.data::<String>() {
            Ok(texts) if is_short => texts.collect(),
            _ => Ok(Vec::new()),
        }
    }
}
