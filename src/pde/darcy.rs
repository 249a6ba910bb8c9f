//! Darcy flow, -div(a·grad u) = beta, on a square with u = 0 on its edge. Values are at cell centres.
//!
//! The solver uses finite volumes, with the harmonic mean of `a` on each face, and conjugate gradients with a modified
//! incomplete Cholesky preconditioner.

use super::{Domain, Family, Frames, Problem, Solver, coarsened, random_field};
use crate::error::{Result, ensure, fail};
use crate::model::equation::Equation;
use crate::random::Stream;

pub const FAMILY: Family = Family {
    equation: Equation::Darcy { length: 1.0 },
    fixed_value: Some(1.0),
    grid: &[64, 64],
    dt: None,
    frames: Frames::Fixed(1),
    test_trajectories: 256,
    draw,
    start,
};

/// The residual's norm must fall to this share of the source's. It is below what f32 can show of the solution.
const TOLERANCE: f64 = 1e-9;
/// The share of the dropped fill-in that returns to the diagonal. All of it would let a pivot vanish.
const RELAXATION: f64 = 0.98;

/// The family of Li et al. (2021): 12 where a field of covariance (9 - Δ)⁻² is positive, and 3 elsewhere.
fn draw(random: &mut Stream, grid: &[usize]) -> (Vec<f32>, f64) {
    let field = random_field::draw(random, grid, 32, |squared| 1.0 / (squared + 9.0));
    (field.iter().map(|&value| if value > 0.0 { 12.0 } else { 3.0 }).collect(), 1.0)
}

struct Steady {
    matrix: Matrix,
    beta: f64,
    grid: Vec<usize>,
    refinement: usize,
}

fn start(Problem { initial, parameter }: &Problem, domain: &Domain) -> Result<Box<dyn Solver>> {
    if let Some(value) = initial.iter().find(|&&value| value <= 0.0) {
        fail!(Input, "darcy's coefficient must be positive, and the input holds {value}");
    }
    let grid = domain.grid.clone();
    let refinement = domain.refinement.unwrap_or(1);
    let coefficient = |x: usize, y: usize| initial[x / refinement * grid[1] + y / refinement].into();
    let matrix = Matrix::new([grid[0] * refinement, grid[1] * refinement], domain.length, coefficient);
    Ok(Box::new(Steady { matrix, beta: *parameter, grid, refinement }))
}

impl Solver for Steady {
    fn advance(&mut self, _: f64) -> Result<Vec<f32>> {
        let solution = self.matrix.solve(vec![self.beta; self.matrix.diagonal.len()])?;
        Ok(coarsened(solution.into_iter(), &self.grid, self.refinement))
    }
}

/// The five-point operator.
struct Matrix {
    diagonal: Vec<f64>,
    /// For each axis, the distance to the next cell, and each cell's conductance to that one. It is 0 at a wall.
    links: [(usize, Vec<f64>); 2],
}

impl Matrix {
    fn new(extent: [usize; 2], length: f64, a: impl Fn(usize, usize) -> f64) -> Self {
        let mut diagonal = vec![0.0; extent[0] * extent[1]];
        let links = [0, 1].map(|axis| {
            let stride = [extent[1], 1][axis];
            let scale = (extent[axis] as f64 / length).powi(2);
            let mut conductances = vec![0.0; diagonal.len()];
            for (cell, conductance) in conductances.iter_mut().enumerate() {
                let place = [cell / extent[1], cell % extent[1]];
                let own = a(place[0], place[1]);
                let last = place[axis] + 1 == extent[axis];
                // A wall is half a cell away.
                diagonal[cell] += 2.0 * scale * own * f64::from(u8::from(place[axis] == 0) + u8::from(last));
                if !last {
                    let next = a(place[0] + 1 - axis, place[1] + axis);
                    *conductance = 2.0 * scale * own * next / (own + next);
                    diagonal[cell] += *conductance;
                    diagonal[cell + stride] += *conductance;
                }
            }
            (stride, conductances)
        });
        Self { diagonal, links }
    }

    fn multiply(&self, u: &[f64], product: &mut [f64]) {
        product.iter_mut().zip(u).zip(&self.diagonal).for_each(|((product, u), diagonal)| *product = diagonal * u);
        for &(stride, ref conductances) in &self.links {
            for cell in 0..u.len() - stride {
                product[cell] -= conductances[cell] * u[cell + stride];
                product[cell + stride] -= conductances[cell] * u[cell];
            }
        }
    }

    /// The reciprocals of the incomplete factorisation's pivots.
    fn factorise(&self) -> Vec<f64> {
        let mut pivots = self.diagonal.clone();
        for cell in 0..pivots.len() {
            pivots[cell] = pivots[cell].recip();
            for (axis, (stride, conductances)) in self.links.iter().enumerate() {
                let own = conductances[cell];
                let other = self.links[1 - axis].1[cell];
                if own > 0.0 {
                    pivots[cell + stride] -= own * (own + RELAXATION * other) * pivots[cell];
                }
            }
        }
        pivots
    }

    /// Solves with the incomplete factors, by one sweep forward and one back.
    fn precondition(&self, pivots: &[f64], residual: &[f64], z: &mut [f64]) {
        for cell in 0..z.len() {
            let earlier = self.links.iter().filter(|link| cell >= link.0);
            let inflow: f64 = earlier.map(|(stride, link)| link[cell - stride] * z[cell - stride]).sum();
            z[cell] = (residual[cell] + inflow) * pivots[cell];
        }
        for cell in (0..z.len()).rev() {
            let inflow: f64 =
                self.links.iter().filter_map(|(stride, link)| Some(link[cell] * z.get(cell + stride)?)).sum();
            z[cell] += inflow * pivots[cell];
        }
    }

    fn solve(&self, mut residual: Vec<f64>) -> Result<Vec<f64>> {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let pivots = self.factorise();
        let goal = TOLERANCE * TOLERANCE * dot(&residual, &residual);
        let [mut u, mut z, mut direction, mut product] = [(); 4].map(|()| vec![0.0; residual.len()]);
        let mut previous = f64::INFINITY;
        let most = 100 * residual.len().isqrt();
        let mut iterations = 0;
        while dot(&residual, &residual) > goal {
            iterations += 1;
            ensure!(
                iterations <= most,
                Numerical,
                "darcy did not converge in {most} iterations; lower the contrast of a"
            );
            self.precondition(&pivots, &residual, &mut z);
            let current = dot(&residual, &z);
            direction.iter_mut().zip(&z).for_each(|(direction, z)| *direction = z + current / previous * *direction);
            self.multiply(&direction, &mut product);
            let length = current / dot(&direction, &product);
            u.iter_mut().zip(&direction).for_each(|(u, direction)| *u += length * direction);
            residual.iter_mut().zip(&product).for_each(|(residual, product)| *residual -= length * product);
            previous = current;
        }
        Ok(u)
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::PI;

    use super::super::{centres, frame_after};
    use super::*;
    use crate::domain::Difference;

    /// The worst cell's error for u = sin(pi·x)·sin(2·pi·y) and a = exp(x + 2y).
    fn manufactured_error(extent: [usize; 2]) -> f64 {
        let points = Vec::from_iter(centres(&extent));
        let a = |[x, y]: [f64; 2]| (x + 2.0 * y).exp();
        let u = |[x, y]: [f64; 2]| (PI * x).sin() * (2.0 * PI * y).sin();
        let source = |point @ [x, y]: [f64; 2]| {
            let slopes = [PI * (PI * x).cos() * (2.0 * PI * y).sin(), 2.0 * PI * (PI * x).sin() * (2.0 * PI * y).cos()];
            a(point) * (5.0 * PI * PI * u(point) - slopes[0] - 2.0 * slopes[1])
        };
        let matrix = Matrix::new(extent, 1.0, |x, y| a(points[x * extent[1] + y]));
        let found = matrix.solve(points.iter().copied().map(source).collect()).unwrap();
        let narrow = |value: f64| value as f32;
        let exact = Vec::from_iter(points.into_iter().map(u).map(narrow));
        Difference::between(&Vec::from_iter(found.into_iter().map(narrow)), &exact).worst_cell
    }

    #[test]
    fn a_manufactured_solution_converges_at_second_order() {
        let errors = [[24, 32], [48, 64], [96, 128]].map(manufactured_error);
        assert!(errors.windows(2).all(|pair| ((pair[0] / pair[1]).log2() - 2.0).abs() < 0.1), "{errors:?}");
        assert!(errors[2] < 5e-4, "{errors:?}");
    }

    #[test]
    fn a_uniform_medium_has_the_centre_value_of_the_torsion_problem() {
        let problem = Problem { initial: vec![4.0; 65 * 65], parameter: 2.0 };
        for refinement in [None, Some(3)] {
            let centre = frame_after(&FAMILY, &problem, &[65, 65], refinement, 1.0)[65 * 65 / 2];
            assert!((centre / (0.073_671_35 * 2.0 / 4.0) - 1.0).abs() < 3e-4, "{centre}");
        }
    }
}
