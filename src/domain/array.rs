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

impl<T> Array<T> {
    /// Wraps `values`, of which there must be as many as `shape` describes.
    pub fn new(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Result<Self> {
        let shape = shape.into();
        let count = values.len();
        ensure!(element_count(&shape) == Some(count), Input, "{count} values do not fill the shape {shape:?}");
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
        let mut values = Vec::new();
        let count = element_count(&shape).filter(|&count| values.try_reserve_exact(count).is_ok());
        let Some(count) = count else { fail!(Input, "an array of shape {shape:?} does not fit in memory") };
        values.resize(count, T::default());
        Ok(Self { shape, values })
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

    /// The index on each axis of the element at `position`.
    pub(crate) fn index_of(&self, mut position: usize) -> Vec<usize> {
        let mut index = vec![0; self.shape.len()];
        for (slot, &length) in index.iter_mut().zip(&self.shape).rev() {
            (position, *slot) = (position / length, position % length);
        }
        index
    }
}

impl Array {
    /// Refuses NaN and infinity, naming the first one. `what` names the array.
    pub(crate) fn check_finite(&self, what: &str) -> Result<()> {
        match self.values.iter().position(|value| !value.is_finite()) {
            None => Ok(()),
            Some(at) => Err(crate::Error::Input(format!(
                "{what} holds {} at index {:?}; every value must be finite in f32",
                self.values[at],
                self.index_of(at)
            ))),
        }
    }
}
