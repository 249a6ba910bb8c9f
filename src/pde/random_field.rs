//! Gaussian random fields on the unit square, as cosine series.

use std::f64::consts::PI;

use crate::random::Stream;

/// A field of mean zero at the cell centres of `grid`, from `modes` cosines along each axis. `size` gives a mode's
/// standard deviation from its squared wavenumber.
pub fn draw(random: &mut Stream, grid: &[usize], modes: usize, size: impl Fn(f64) -> f64) -> Vec<f64> {
    let cosine = |mode: usize, axis: usize| {
        Vec::from_iter((0..grid[axis]).map(|cell| (PI * mode as f64 * (cell as f64 + 0.5) / grid[axis] as f64).cos()))
    };
    let across = Vec::from_iter((0..modes).map(|mode| cosine(mode, 1)));
    let mut field = vec![0.0; grid[0] * grid[1]];
    for first in 0..modes {
        let mut line = vec![0.0; grid[1]];
        for (second, wave) in across.iter().enumerate().skip(usize::from(first == 0)) {
            let amplitude = random.normal() * size(PI * PI * (first * first + second * second) as f64);
            line.iter_mut().zip(wave).for_each(|(value, wave)| *value += amplitude * wave);
        }
        for (row, factor) in field.chunks_mut(grid[1]).zip(cosine(first, 0)) {
            row.iter_mut().zip(&line).for_each(|(value, line)| *value += factor * line);
        }
    }
    field
}
