//! NetCDF's classic formats: CDF-1, CDF-2 and CDF-5. Version 4 is HDF5.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;
use netcdf_reader::classic::ClassicFile;
use netcdf_reader::{NcAttribute, NcFormat, NcSliceInfo, NcSliceInfoElem, NcType, NcVariable};

use super::element::Element;
use super::{Attribute, Attributes, Opened, Sink, Store, Variable};

struct NetCdf3 {
    file: File,
    names: Vec<String>,
    attributes: HashMap<String, Attributes>,
}

pub fn open(path: &Path) -> io::Result<Opened> {
    let file = File::open(path)?;
    let classic = mapped(&file)?;
    let root = classic.root_group();
    let file_bytes = file.metadata()?.len();
    let variables = Vec::from_iter(root.variables.iter().map(describe));
    if let Some(Variable { name, shape, .. }) = variables.iter().find(|found| found.count() as u64 > file_bytes) {
        return Err(io::Error::other(format!("it is too short for the shape {shape:?} of `{name}`")));
    }
    let owners = root.variables.iter().map(|variable| (variable.name.as_str(), &variable.attributes));
    let owners = owners.chain([("", &root.attributes)]);
    let attributes = owners.map(|(name, all)| (name.to_owned(), all.iter().filter_map(attribute).collect())).collect();
    let names = variables.iter().map(|variable| variable.name.clone()).collect();
    Ok((Box::new(NetCdf3 { file, names, attributes }), variables))
}

/// Each read maps the file anew, since a lasting map would keep all that has been read resident.
fn mapped(file: &File) -> io::Result<ClassicFile> {
    // SAFETY: the map is only read, and only for the length of one call, in which no one may shorten the file.
    let map = unsafe { Mmap::map(file) }?;
    let format = match map.get(3) {
        Some(1) => NcFormat::Classic,
        Some(2) => NcFormat::Offset64,
        _ => NcFormat::Cdf5,
    };
    ClassicFile::from_mmap(map, format).map_err(io::Error::other)
}

fn describe(stored: &NcVariable) -> Variable {
    let number = match stored.dtype {
        NcType::Byte => Some("int8"),
        NcType::Short => Some("int16"),
        NcType::Int => Some("int32"),
        NcType::Int64 => Some("int64"),
        NcType::UByte => Some("uint8"),
        NcType::UShort => Some("uint16"),
        NcType::UInt => Some("uint32"),
        NcType::UInt64 => Some("uint64"),
        NcType::Float => Some("float32"),
        NcType::Double => Some("float64"),
        _ => None,
    };
    Variable {
        name: stored.name.clone(),
        shape: stored.dimensions.iter().map(|dimension| dimension.size as usize).collect(),
        dimensions: stored.dimensions.iter().map(|dimension| dimension.name.clone()).collect(),
        dtype: number.unwrap_or("char").into(),
        numeric: number.is_some(),
        ..Variable::default()
    }
}

fn attribute(NcAttribute { name, value }: &NcAttribute) -> Option<(String, Attribute)> {
    let text = || value.as_string().map(|text| Attribute::Texts(vec![text]));
    Some((name.clone(), value.as_f64_vec().map(Attribute::Numbers).or_else(text)?))
}

impl Store for NetCdf3 {
    fn read(&mut self, variable: usize, block: &[Range<usize>], take: Sink<'_>) -> io::Result<()> {
        let slice =
            |range: &Range<usize>| NcSliceInfoElem::Slice { start: range.start as u64, end: range.end as u64, step: 1 };
        let selection = NcSliceInfo { selections: block.iter().map(slice).collect() };
        let stored = mapped(&self.file)?.read_variable_slice_as_f64(&self.names[variable], &selection);
        let stored = stored.map_err(io::Error::other)?;
        take(Element::F64, bytemuck::cast_slice(&Vec::from_iter(stored.iter().copied())))
    }

    fn texts(&mut self, variable: usize) -> io::Result<Vec<String>> {
        mapped(&self.file)?.read_variable_as_strings(&self.names[variable]).map_err(io::Error::other)
    }

    fn attributes(&self, object: &str) -> io::Result<Attributes> {
        Ok(self.attributes.get(object).cloned().unwrap_or_default())
    }
}
