//! A dense row-major array.

use std::ops::Range;

use crate::error::{Result, ensure, fail};

/// A dense array in row-major (C) order.
#[derive(Clone, Debug, PartialEq)]
pub struct Array<T = f32> {
    shape: Vec<usize>,
    values: Vec<T>,
}

/// The number of elements in an array of this shape, unless it overflows.
pub fn element_count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1_usize, |count, &length| count.checked_mul(length))
}

/// Cuts a range into consecutive ones of at most `size`.
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start.saturating_add(size)))
}

/// Refuses a shape that differs from `expected` by more than axes of length one. `what` names the array.
pub fn check_shape(what: &str, shape: &[usize], expected: &[usize]) -> Result<()> {
    let long = |length: &&usize| **length != 1;
    let same = shape.iter().filter(long).eq(expected.iter().filter(long));
    ensure!(same, Input, "{what} has the shape {shape:?}, not {expected:?}");
    Ok(())
}

fn check_count(shape: &[usize], count: usize) -> Result<()> {
    ensure!(element_count(shape) == Some(count), Input, "{count} values do not fill the shape {shape:?}");
    Ok(())
}

/// The position of the first NaN or infinity.
pub fn first_not_finite(values: &[f32]) -> Option<usize> {
    const RUN: usize = 1024;
    // A loop that cannot end early is vectorised.
    let run = values.chunks(RUN).position(|run| run.iter().fold(false, |found, value| found | !value.is_finite()))?;
    (run * RUN..values.len()).find(|&at| !values[at].is_finite())
}

/// The index on each axis of the element at `position`.
fn index_of(shape: &[usize], mut position: usize) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (slot, &length) in index.iter_mut().zip(shape).rev() {
        (position, *slot) = (position / length, position % length);
    }
    index
}

impl<T> Array<T> {
    /// Wraps `values`, of which there must be as many as `shape` describes.
    pub fn new(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Result<Self> {
        let shape = shape.into();
        check_count(&shape, values.len())?;
        Ok(Self { shape, values })
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements, with the last axis varying fastest.
    pub fn values(&self) -> &[T] {
        &self.values
    }

    /// The elements, without a copy.
    pub fn into_values(self) -> Vec<T> {
        self.values
    }

    /// An array of zeros, or an error where memory cannot hold one.
    pub(crate) fn zeros(shape: Vec<usize>) -> Result<Self>
    where
        T: Copy + Default,
    {
        let count = element_count(&shape).filter(|&count| Vec::<T>::new().try_reserve_exact(count).is_ok());
        let Some(count) = count else { fail!(Input, "an array of shape {shape:?} does not fit in memory") };
        // The system's fresh pages are zeros already, so this makes no pass over a large array.
        Ok(Self { shape, values: vec![T::default(); count] })
    }

    pub(crate) fn values_mut(&mut self) -> &mut [T] {
        &mut self.values
    }

    /// Refuses a shape that differs from `expected` by more than axes of length one. `what` names the array.
    pub(crate) fn check_shape(&self, what: &str, expected: &[usize]) -> Result<()> {
        check_shape(what, &self.shape, expected)
    }

    pub(crate) fn reshaped(self, shape: Vec<usize>) -> Result<Self> {
        Self::new(shape, self.values)
    }

    pub(crate) fn map<U>(&self, convert: impl FnMut(&T) -> U) -> Array<U> {
        Array { shape: self.shape.clone(), values: self.values.iter().map(convert).collect() }
    }

    /// One slice for each index of the first axis. The array must not be empty.
    pub(crate) fn rows(&self) -> std::slice::ChunksExact<'_, T> {
        self.values.chunks_exact(self.values.len() / self.shape[0])
    }

    /// The given indices of the first axis, as a new array.
    pub(crate) fn take_rows(&self, rows: impl Iterator<Item = usize>) -> Self
    where
        T: Copy,
    {
        let length = self.values.len() / self.shape[0];
        let values: Vec<T> = rows.flat_map(|row| &self.values[row * length..][..length]).copied().collect();
        Self { shape: [&[values.len() / length], &self.shape[1..]].concat(), values }
    }
}

impl Array {
    pub(crate) fn borrowed(&self) -> Borrowed<'_> {
        Borrowed { shape: &self.shape, values: &self.values }
    }
}

/// An array that may belong to another library.
#[derive(Clone, Copy, Debug)]
pub struct Borrowed<'a> {
    pub shape: &'a [usize],
    pub values: &'a [f32],
}

impl<'a> Borrowed<'a> {
    pub fn new(shape: &'a [usize], values: &'a [f32]) -> Result<Self> {
        check_count(shape, values.len())?;
        Ok(Self { shape, values })
    }

    /// Refuses NaN and infinity, naming the first one. `what` names the array.
    pub fn check_finite(self, what: &str) -> Result<()> {
        match first_not_finite(self.values) {
            None => Ok(()),
            Some(at) => Err(crate::Error::Input(format!(
                "{what} holds {} at index {:?}; every value must be finite in f32",
                self.values[at],
                index_of(self.shape, at)
            ))),
        }
    }
}
