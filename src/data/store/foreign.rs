//! Labelled arrays that another library holds, such as an xarray Dataset. They follow NetCDF's conventions.

use std::io;
use std::ops::Range;

use super::element::Element;
use super::{Attributes, Opened, Sink, Store, Variable, unsupported};

/// Reads a block of the array with this index, in row-major order. The error is shown as it is.
type Reader = Box<dyn FnMut(usize, &[Range<usize>]) -> Result<Vec<f64>, String> + Send>;

/// A set of labelled arrays, and the way to read them.
pub struct ForeignFile {
    /// What messages call it.
    pub name: String,
    /// The arrays, coordinates included.
    pub arrays: Vec<ForeignArray>,
    /// The attributes of the whole set.
    pub attributes: Attributes,
    /// It is asked only for arrays of numbers.
    pub read: Reader,
}

/// What is known of one array before it is read.
pub struct ForeignArray {
    /// The array's name.
    pub name: String,
    /// The name and the length of each axis.
    pub dimensions: Vec<(String, usize)>,
    /// The name of its type, as NumPy has it.
    pub dtype: String,
    /// Its values, if they are not numbers.
    pub texts: Option<Vec<String>>,
    /// Its attributes.
    pub attributes: Attributes,
}

pub fn open(file: ForeignFile) -> Opened {
    let describe = |array: &ForeignArray| {
        let (dimensions, shape) = array.dimensions.iter().cloned().unzip();
        Variable {
            name: array.name.clone(),
            shape,
            dimensions,
            dtype: array.dtype.clone(),
            numeric: array.texts.is_none(),
            ..Variable::default()
        }
    };
    let variables = file.arrays.iter().map(describe).collect();
    (Box::new(file), variables)
}

impl Store for ForeignFile {
    fn read(&mut self, variable: usize, block: &[Range<usize>], take: Sink<'_>) -> io::Result<()> {
        let values = (self.read)(variable, block).map_err(unsupported)?;
        if values.len() != block.iter().map(Range::len).product::<usize>() {
            return Err(unsupported(format!("`{}` has changed its shape", self.arrays[variable].name)));
        }
        take(Element::F64, bytemuck::cast_slice(&values))
    }

    fn texts(&mut self, variable: usize) -> io::Result<Vec<String>> {
        Ok(self.arrays[variable].texts.clone().unwrap_or_default())
    }

    fn attributes(&self, object: &str) -> io::Result<Attributes> {
        let of_array = self.arrays.iter().find(|array| array.name == object).map(|array| &array.attributes);
        Ok(of_array.or(object.is_empty().then_some(&self.attributes)).cloned().unwrap_or_default())
    }
}
