//! The extent and the shape of a value.

/// Planes, rows and columns. A field of fewer dimensions lacks the first axes, which then have length one.
pub type Extent = [usize; 3];

pub const AXES: [usize; 3] = [0, 1, 2];
pub const ONE_CELL: Extent = [1; 3];
pub const NO_MARGIN: Extent = [0; 3];

/// Lifts one value for each spatial axis to three. An axis that the model lacks gets `missing`.
pub fn lift<T: Copy>(axes: &[T], missing: T) -> [T; 3] {
    let mut lifted = [missing; 3];
    lifted[3 - axes.len()..].copy_from_slice(axes);
    lifted
}

pub fn extent_of(grid: &[usize]) -> Extent {
    lift(grid, 1)
}

#[inline]
pub fn cells([planes, rows, columns]: Extent) -> usize {
    planes * rows * columns
}

/// The row-major index of a position.
#[inline]
pub fn index_of([plane, row, column]: Extent, extent: Extent) -> usize {
    (plane * extent[1] + row) * extent[2] + column
}

/// The position with this row-major index.
#[inline]
pub fn position_of(index: usize, extent: Extent) -> Extent {
    let line = index / extent[2];
    [line / extent[1], line % extent[1], index % extent[2]]
}

/// Every position, in row-major order.
pub fn positions([planes, rows, columns]: Extent) -> impl Iterator<Item = Extent> + Clone {
    (0..planes).flat_map(move |z| (0..rows).flat_map(move |y| (0..columns).map(move |x| [z, y, x])))
}

/// `position` on an axis of `length` cells: wrapped round if the axis is periodic, else only if it is inside.
#[inline]
pub fn wrapped(position: isize, length: usize, periodic: bool) -> Option<usize> {
    if (0..length as isize).contains(&position) {
        Some(position as usize)
    } else {
        periodic.then(|| position.rem_euclid(length as isize) as usize)
    }
}

/// One sample of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub channels: usize,
    pub extent: Extent,
}

impl Shape {
    pub fn elements(self) -> usize {
        self.channels * cells(self.extent)
    }

    /// The axes that a model of this many dimensions has.
    pub fn sides(&self, dimensions: usize) -> &[usize] {
        &self.extent[3 - dimensions..]
    }
}
