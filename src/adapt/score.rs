//! The difficulties that need no estimator.

use crate::domain::{AXES, PatchGrid, cells, index_of, positions, wrapped};

/// What is summed in squares over each patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    /// The field's values, less those of another field if there is one.
    Size,
    /// The field's central differences along each axis, from cell to cell.
    Roughness,
}

/// The L2 norm on each patch of one sample, whose fields are `[channel, cell]`. `other` may be empty.
pub fn norms<T: Copy + Into<f64>>(
    (grid, periodic): (PatchGrid, [bool; 3]),
    measure: Measure,
    [field, other]: [&[T]; 2],
    mut emit: impl FnMut(usize, f64),
) {
    let value = |index: usize| field[index].into() - other.get(index).map_or(0.0, |&value| value.into());
    for number in 0..grid.count() {
        let patch = grid.locate(number);
        let mut sum = 0.0;
        for cell in positions(patch.lengths).map(|local| AXES.map(|axis| patch.corner[axis] + local[axis])) {
            // Past a wall, a cell is its own neighbour.
            let beside = |axis: usize, shift: isize| {
                let mut next = cell;
                next[axis] =
                    wrapped(cell[axis] as isize + shift, grid.extent[axis], periodic[axis]).unwrap_or(cell[axis]);
                index_of(next, grid.extent)
            };
            for channel in (0..field.len()).step_by(cells(grid.extent)) {
                let slope = |axis| 0.5 * (value(channel + beside(axis, 1)) - value(channel + beside(axis, -1)));
                sum += match measure {
                    Measure::Size => value(channel + index_of(cell, grid.extent)).powi(2),
                    Measure::Roughness => AXES.map(|axis| slope(axis).powi(2)).iter().sum(),
                };
            }
        }
        emit(number, sum.sqrt());
    }
}
