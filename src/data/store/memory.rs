//! Arrays that are in memory whole.

use std::io;
use std::ops::Range;

use super::element::really_real;
use super::packing::Packing;
use super::{Opened, Store, Variable, runs};
use crate::domain::Array;

/// An array in memory, with its axes in stored order.
pub struct Held {
    pub shape: Vec<usize>,
    pub real: Vec<f32>,
    pub imaginary: Option<Vec<f32>>,
}

pub fn open(arrays: Vec<(&str, Array)>) -> Opened {
    let hold = |(name, array): (&str, Array)| {
        let (name, shape) = (name.to_owned(), array.shape().to_vec());
        let variable =
            Variable { name, shape: shape.clone(), dtype: "float32".into(), numeric: true, ..Variable::default() };
        (Held { shape, real: array.into_values(), imaginary: None }, variable)
    };
    let (held, variables): (Vec<_>, _) = arrays.into_iter().map(hold).unzip();
    (Box::new(held), variables)
}

impl Store for Vec<Held> {
    fn read(&mut self, variable: usize, block: &[Range<usize>], _: &Packing) -> io::Result<Vec<f32>> {
        let Held { shape, real, imaginary } = &self[variable];
        let cut = |values: &[f32]| Vec::from_iter(runs(shape, block).flat_map(|run| &values[run]).copied());
        match imaginary {
            None => Ok(cut(real)),
            Some(imaginary) => really_real(cut(real), cut(imaginary).into_iter()),
        }
    }
}
