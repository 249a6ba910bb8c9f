//! MATLAB's version 5 files, which `save -v6` and `save -v7` write. `matfile` reads only whole arrays.
//!
//! It also prints where it meets damage, and gives up at a function handle or an object. So it is handed the numeric
//! variables one at a time, already inflated and with their lengths checked.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::RangeInclusive;
use std::path::Path;

use flate2::read::ZlibDecoder;
use matfile::{MatFile, NumericData};

use super::memory::Held;
use super::{Opened, Variable};

const HEADER_BYTES: usize = 128;
const MATRIX: u32 = 14;
const COMPRESSED: u32 = 15;
const NUMERIC_CLASSES: RangeInclusive<u8> = DOUBLE..=15;
const DOUBLE: u8 = 6;
const INT32: u8 = 12;

pub fn open(path: &Path) -> io::Result<Opened> {
    let (mut file, mut header) = (BufReader::new(File::open(path)?), [0; HEADER_BYTES]);
    file.read_exact(&mut header)?;
    let big_endian = header.ends_with(b"MI");
    let word = |bytes: &[u8], index: usize| {
        let bytes = *bytes.as_chunks().0.get(index).ok_or(io::ErrorKind::UnexpectedEof)?;
        io::Result::Ok(if big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) })
    };
    // The workspace of objects comes last, as an array with no name.
    let workspace = word(&header, if big_endian { 30 } else { 29 })? as usize;

    let mut held = Vec::new();
    let mut variables = Vec::new();
    let mut position = HEADER_BYTES;
    while position != workspace && !file.fill_buf()?.is_empty() {
        let mut element = vec![0; 8];
        file.read_exact(&mut element)?;
        let length = word(&element, 1)?;
        if file.by_ref().take(length.into()).read_to_end(&mut element)? < length as usize {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        position += element.len();
        if word(&element, 0)? == COMPRESSED {
            let packed = std::mem::take(&mut element);
            ZlibDecoder::new(&packed[8..]).read_to_end(&mut element)?;
        }
        if word(&element, 0)? != MATRIX || word(&element, 1)? as usize + 8 != element.len() {
            return Err(io::Error::other("it holds something that is not a variable"));
        }
        let class = (word(&element, 4)? & 0xFF) as u8;
        if !NUMERIC_CLASSES.contains(&class) {
            continue;
        }
        // `matfile` 0.5 refuses an int32 array, and takes the same bytes as a double one.
        element[if big_endian { 19 } else { 16 }] = if class == INT32 { DOUBLE } else { class };
        let parsed = MatFile::parse(header.chain(io::Cursor::new(element))).ok();
        let array = parsed.as_ref().and_then(|parsed| parsed.arrays().first());
        let array = array.ok_or_else(|| io::Error::other("a variable does not match its header"))?;
        let (dtype, real, imaginary) = convert(array.data());
        let dtype = if class == INT32 { dtype.replace("double", "int32") } else { dtype };
        let name = array.name().to_owned();
        let shape = array.size().clone();
        let variable = Variable { name, shape, dtype, numeric: true, column_major: true, ..Variable::default() };
        if variable.count() != real.len() {
            return Err(io::Error::other("a variable does not match its header"));
        }
        let exact = match array.data() {
            NumericData::Double { real, imag: None } if variable.is_vector() => Some(real.clone()),
            NumericData::Int64 { real, imag: None } if variable.is_vector() => {
                Some(real.iter().map(|&value| value as f64).collect())
            }
            _ => None,
        };
        held.push(Held { shape: variable.stored_shape(), real, imaginary, exact });
        variables.push(variable);
    }
    Ok((Box::new(held), variables))
}

/// The type's name, and the real and imaginary parts.
fn convert(data: &NumericData) -> (String, Vec<f32>, Option<Vec<f32>>) {
    macro_rules! each_class {
        ($($class:ident),*) => {
            match data {
                $(NumericData::$class { real, imag } => {
                    let name = format!("{}{}", if imag.is_some() { "complex " } else { "" }, stringify!($class));
                    let [real, imag] = [Some(real), imag.as_ref()]
                        .map(|part| part.map(|values| values.iter().map(|&value| value as f32).collect()));
                    (name.to_lowercase(), real.unwrap_or_default(), imag)
                })*
            }
        };
    }
    each_class!(Int8, UInt8, Int16, UInt16, Int32, UInt32, Int64, UInt64, Single, Double)
}
