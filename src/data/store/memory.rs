//! Arrays that are in memory whole.

use std::io;
use std::ops::Range;

use bytemuck::cast_slice;

use super::element::{Element, really_real};
use super::{Opened, Sink, Store, Variable, runs};
use crate::domain::Array;

/// An array in memory, with its axes in stored order.
pub struct Held {
    pub shape: Vec<usize>,
    pub real: Vec<f32>,
    pub imaginary: Option<Vec<f32>>,
    /// A vector that may hold times is also kept in 64 bits.
    pub exact: Option<Vec<f64>>,
}

pub fn open(arrays: Vec<(&str, Array)>) -> Opened {
    let hold = |(name, array): (&str, Array)| {
        let name = name.to_owned();
        let shape = array.shape().to_vec();
        let variable =
            Variable { name, shape: shape.clone(), dtype: "float32".into(), numeric: true, ..Variable::default() };
        (Held { shape, real: array.into_values(), imaginary: None, exact: None }, variable)
    };
    let (held, variables): (Vec<_>, _) = arrays.into_iter().map(hold).unzip();
    (Box::new(held), variables)
}

impl Store for Vec<Held> {
    fn read(&mut self, variable: usize, block: &[Range<usize>], take: Sink<'_>) -> io::Result<()> {
        let Held { shape, real, imaginary, exact } = &self[variable];
        let values = match (exact, imaginary) {
            (Some(exact), _) => return take(Element::F64, cast_slice(&cut(exact, shape, block))),
            (None, None) => cut(real, shape, block),
            (None, Some(imaginary)) => really_real(cut(real, shape, block), cut(imaginary, shape, block).into_iter())?,
        };
        take(Element::F32, cast_slice(&values))
    }
}

fn cut<T: Copy>(values: &[T], shape: &[usize], block: &[Range<usize>]) -> Vec<T> {
    runs(shape, block).flat_map(|run| &values[run]).copied().collect()
}
