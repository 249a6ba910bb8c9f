//! The difficulties that need no estimator.

use super::region::Region;
use crate::domain::PatchGrid;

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
    (grid, periodic): (PatchGrid, [bool; 2]),
    measure: Measure,
    [field, other]: [&[T]; 2],
    mut emit: impl FnMut(usize, f64),
) {
    let ([height, width], region) = (grid.extent, Region::whole(grid.extent, periodic));
    let value = |index: usize| field[index].into() - other.get(index).map_or(0.0, |&value| value.into());
    for patch in 0..grid.count() {
        let place = grid.place(patch);
        let [rows, columns] =
            [0, 1].map(|axis| (place[axis] * grid.patch[axis]..).take(grid.length(axis, place[axis])));
        let mut sum = 0.0;
        for site in rows.flat_map(|row| columns.clone().map(move |column| region.site([row, column]))) {
            for plane in (0..field.len()).step_by(height * width) {
                let slope = |[low, high]: [usize; 2]| 0.5 * (value(plane + high) - value(plane + low));
                sum += match measure {
                    Measure::Size => value(plane + site.cell()).powi(2),
                    Measure::Roughness => slope(site.along(0)).powi(2) + slope(site.along(1)).powi(2),
                };
            }
        }
        emit(patch, sum.sqrt());
    }
}
