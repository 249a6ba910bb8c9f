//! An ideal gas in a periodic box of square cells. The channels are the density, the momenta and the energy.
//!
//! The solver uses finite volumes in f32, one axis at a time, and reverses the order of the axes at each step.

mod family;
mod lanes;
mod riemann;
mod sweep;
#[cfg(test)]
mod tests;
mod varied;

use rayon::prelude::*;

use self::sweep::Sweep;
use super::{Domain, Family, Frames, Problem, Solver, steps_over};
use crate::error::{Result, ensure, fail};
use crate::model::equation::Equation;

pub const PLANE: Family = Family {
    equation: Equation::Euler {},
    fixed_value: Some(family::GAMMA),
    grid: &[512, 512],
    dt: Some(2.0),
    frames: Frames::PerCell(24.0 / 256.0),
    test_trajectories: 8,
    draw: family::draw::<4, true>,
    start: start::<4>,
};

pub const SPACE: Family = Family {
    equation: Equation::Euler3d {},
    grid: &[96, 96, 96],
    test_trajectories: 2,
    draw: family::draw::<5, true>,
    start: start::<5>,
    ..PLANE
};

const SMOOTH: [Family; 2] =
    [Family { draw: family::draw::<4, false>, ..PLANE }, Family { draw: family::draw::<5, false>, ..SPACE }];
const VARIED: [Family; 2] = [Family { draw: varied::draw::<4>, ..PLANE }, Family { draw: varied::draw::<5>, ..SPACE }];

impl Family {
    /// The same problems with only their smooth background, if they have balls of compressed gas.
    pub fn without_balls(&self) -> Option<&'static Self> {
        self.among(&SMOOTH)
    }

    /// A wider family of the same equation, if it has one.
    pub fn varied(&self) -> Option<&'static Self> {
        self.among(&VARIED)
    }

    fn among(&self, others: &'static [Self]) -> Option<&'static Self> {
        others.iter().find(|other| other.equation.signature().name == self.equation.signature().name)
    }
}

const REFINEMENT: f64 = 2.0;
/// The cells that the last step's fastest wave crosses in this one. The scheme is stable up to one.
const COURANT: f64 = 0.8;

/// A cell's index along each axis, and zero for an axis that the grid lacks.
fn position(mut cell: usize, grid: &[usize]) -> [usize; 3] {
    let mut place = [0; 3];
    for (index, side) in place.iter_mut().zip(grid).rev() {
        *index = cell % side;
        cell /= side;
    }
    place
}

struct Gas<const C: usize> {
    gamma: f32,
    refinement: usize,
    /// The solver's own.
    grid: Vec<usize>,
    cell_size: f64,
    field: Vec<f32>,
    next: Vec<f32>,
    axes: Vec<usize>,
    fastest: f32,
}

fn start<const C: usize>(Problem { initial, parameter }: &Problem, domain: &Domain) -> Result<Box<dyn Solver>> {
    ensure!(*parameter > 1.0, Input, "gamma is {parameter}; it must be above 1");
    let gamma = *parameter as f32;
    let refinement = domain.refinement_or(REFINEMENT, "use --refine 1")?;
    let Some(mut fastest) = fastest_wave::<C>(initial, gamma) else {
        fail!(Input, "the density or the pressure is not positive; the channels are density, momenta and total energy")
    };
    let mut field = initial.clone();
    let mut grid = domain.grid.clone();
    if refinement > 1 {
        field = refined(initial, &domain.grid, refinement, 1.0);
        match fastest_wave::<C>(&field, gamma) {
            Some(speed) => fastest = speed,
            // Slopes of the conserved quantities can give a very fast gas a negative pressure.
            None => field = refined(initial, &domain.grid, refinement, 0.0),
        }
        grid.iter_mut().for_each(|side| *side *= refinement);
    }
    Ok(Box::new(Gas::<C> {
        gamma,
        refinement,
        cell_size: domain.length / grid[0] as f64,
        next: vec![0.0; field.len()],
        field,
        axes: (0..grid.len()).collect(),
        grid,
        fastest,
    }))
}

/// The greatest speed of a wave along any axis, if the density and the pressure are positive everywhere.
fn fastest_wave<const C: usize>(field: &[f32], gamma: f32) -> Option<f32> {
    let cells = field.len() / C;
    let speed = |cell: usize| {
        let gas: [f32; C] = std::array::from_fn(|channel| field[channel * cells + cell]);
        let momenta = &gas[1..C - 1];
        let kinetic = 0.5 * momenta.iter().map(|momentum| momentum * momentum).sum::<f32>() / gas[0];
        let pressure = (gamma - 1.0) * (gas[C - 1] - kinetic);
        let flow = momenta.iter().fold(0.0, |most, momentum| momentum.abs().max(most)) / gas[0];
        (gas[0] > 0.0 && pressure > 0.0).then(|| flow + (gamma * pressure / gas[0]).sqrt())
    };
    (0..cells).into_par_iter().map(speed).try_reduce(|| 0.0, |one, other| Some(one.max(other)))
}

/// Cuts each cell into `factor` a side, which follow `steepness` times its minmod slope and keep its mean.
fn refined(field: &[f32], grid: &[usize], factor: usize, steepness: f32) -> Vec<f32> {
    (0..grid.len()).rev().fold(field.to_vec(), |coarse, axis| {
        let length = grid[axis];
        let columns: usize = grid[axis + 1..].iter().map(|side| side * factor).product();
        let mut fine = vec![0.0; coarse.len() * factor];
        let lines = fine.par_chunks_mut(length * factor * columns).zip(coarse.par_chunks(length * columns));
        lines.for_each(|(fine, coarse)| {
            let row = |index: usize| &coarse[index % length * columns..][..columns];
            for (index, parts) in fine.chunks_mut(factor * columns).enumerate() {
                let [before, own, after] = [index + length - 1, index, index + 1].map(row);
                for (part, cells) in parts.chunks_mut(columns).enumerate() {
                    let offset = steepness * ((part as f32 + 0.5) / factor as f32 - 0.5);
                    for (column, cell) in cells.iter_mut().enumerate() {
                        let left = own[column] - before[column];
                        let right = after[column] - own[column];
                        *cell = own[column] + offset * (left.min(right).max(0.0) + left.max(right).min(0.0));
                    }
                }
            }
        });
        fine
    })
}

/// The means of a field over cubes of `factor` cells a side.
fn averaged(field: &[f32], grid: &[usize], factor: usize) -> Vec<f32> {
    let along = |fine: &[f32], axis: usize| {
        let columns: usize = grid[axis + 1..].iter().product();
        let mut coarse = vec![0.0; fine.len() / factor];
        coarse.par_chunks_mut(columns).zip(fine.par_chunks(factor * columns)).for_each(|(means, rows)| {
            for row in rows.chunks(columns) {
                means.iter_mut().zip(row).for_each(|(mean, value)| *mean += value / factor as f32);
            }
        });
        coarse
    };
    (1..grid.len()).fold(along(field, 0), |fine, axis| along(&fine, axis))
}

impl<const C: usize> Solver for Gas<C> {
    fn advance(&mut self, duration: f64) -> Result<Vec<f32>> {
        let mut remaining = duration;
        while remaining > 0.0 {
            let step = remaining / steps_over(remaining, f64::from(self.fastest) / (COURANT * self.cell_size))?;
            let ratio = (step / self.cell_size) as f32;
            self.fastest = 0.0;
            for &axis in &self.axes {
                let sweep = Sweep { field: &self.field, grid: &self.grid, axis, gamma: self.gamma, ratio };
                self.fastest = self.fastest.max(sweep.run::<C>(&mut self.next));
                std::mem::swap(&mut self.field, &mut self.next);
            }
            self.axes.reverse();
            remaining -= step;
        }
        Ok(if self.refinement == 1 { self.field.clone() } else { averaged(&self.field, &self.grid, self.refinement) })
    }
}
