//! Potential flow of a stream along x round a smooth closed body, which is a cloud of points with outward normals.
//! The solution is the pressure coefficient, 1 − (velocity / speed)², at those points.
//!
//! Each point's panel carries a source density σ, chosen so that no flow crosses the surface. A panel acts on the
//! others from its point. That rule would fail nearby, so each sum has a term taken away that is as singular as itself,
//! and whose integral over any closed surface is known.

mod bodies;
mod panels;
mod vector;

use std::f64::consts::PI;

use self::bodies::{Body, uneven_directions};
use self::panels::{NEIGHBOURS, Panel, Surface};
use self::vector::Vector;
use super::{Domain, Family, Frames, Problem, Solver};
use crate::error::{Result, ensure, fail};
use crate::model::equation::Equation;
use crate::random::Stream;

pub const FAMILY: Family = Family {
    equation: Equation::PotentialFlow {},
    fixed_value: Some(1.0),
    grid: &[1024],
    dt: None,
    frames: Frames::Fixed(1),
    test_trajectories: 256,
    draw,
    start,
};

const MIN_POINTS: usize = 2 * NEIGHBOURS;
/// The matrix is dense, and takes 1 GiB at this size.
const MAX_POINTS: usize = 1 << 14;
/// The pressure coefficient is the same at every speed, so the solver takes a unit stream.
const STREAM: Vector = Vector([1.0, 0.0, 0.0]);
/// The flow through any panel must fall under this.
const TOLERANCE: f32 = 1e-5;
/// The matrix's eigenvalues lie between 0 and 1, and for a blunt body above 0.4.
const RELAXATION: f32 = 1.4;
const MAX_ITERATIONS: usize = 1000;
/// A sum of area / distance over the other points of a regular lattice falls short of the integral by this many times
/// the root of a panel's area.
const LATTICE_DEFICIT: f64 = 3.9;

fn draw(random: &mut Stream, grid: &[usize]) -> (Vec<f32>, f64) {
    let body = Body::draw(random);
    (body.cloud(&uneven_directions(random, grid[0])), 1.0)
}

fn start(problem: &Problem, domain: &Domain) -> Result<Box<dyn Solver>> {
    let points = domain.grid[0];
    let fits = (MIN_POINTS..=MAX_POINTS).contains(&points);
    ensure!(fits, Input, "the panel solver takes from {MIN_POINTS} to {MAX_POINTS} points, and not {points}");
    ensure!(domain.refinement.is_none(), Input, "potential-flow has one panel for each point, so it takes no --refine");
    Ok(Box::new(Surface::new(&problem.initial)?))
}

impl Solver for Surface {
    fn advance(&mut self, _: f64) -> Result<Vec<f32>> {
        let densities = source_densities(&self.panels)?;
        let velocities = (0..densities.len()).map(|index| velocity(self, &densities, index));
        Ok(velocities.map(|velocity| (1.0 - velocity.dot(velocity)) as f32).collect())
    }
}

/// The velocity that a unit density on one panel induces at another's point. It is zero at the panel's own.
fn induced(source: &Panel, target: &Panel) -> Vector {
    let offset = target.point - source.point;
    let square = offset.dot(offset);
    offset * if square > 0.0 { source.area / (4.0 * PI * square * square.sqrt()) } else { 0.0 }
}

/// Solves for the densities by Richardson's iteration.
fn source_densities(panels: &[Panel]) -> Result<Vec<f32>> {
    let rows = Vec::from_iter((0..panels.len()).map(|index| outflows(panels, index)));
    let inflows = Vec::from_iter(panels.iter().map(|panel| -STREAM.dot(panel.normal) as f32));
    let mut densities = vec![0.0; panels.len()];
    for _ in 0..MAX_ITERATIONS {
        let residuals = Vec::from_iter(rows.iter().zip(&inflows).map(|(row, inflow)| inflow - dot(row, &densities)));
        if residuals.iter().all(|residual| residual.abs() < TOLERANCE) {
            return Ok(densities);
        }
        densities.iter_mut().zip(residuals).for_each(|(density, residual)| *density += RELAXATION * residual);
    }
    fail!(
        Numerical,
        "the panel solver did not converge; it needs a smooth body that is thicker than its panels are wide"
    )
}

/// The flow out through one panel for a unit density on each. A panel's own sheet gives ½, and the rest of its entry
/// is what the sum misses of the solid angle of the whole surface, which is ½ too.
fn outflows(panels: &[Panel], index: usize) -> Vec<f32> {
    let mut own = 1.0;
    let mut row = Vec::from_iter(panels.iter().map(|source| {
        let velocity = induced(source, &panels[index]);
        own += velocity.dot(source.normal);
        velocity.dot(panels[index].normal) as f32
    }));
    row[index] = own as f32;
    row
}

/// The velocity along the surface. What is taken away are the sources and vortices of a uniform flow inside the body,
/// which induce nothing outside it, and cancel the density at the panel itself.
fn velocity(surface: &Surface, densities: &[f32], index: usize) -> Vector {
    let own = &surface.panels[index];
    let inner_flow = own.normal * f64::from(densities[index]);
    let mut sum = STREAM;
    for (source, &density) in surface.panels.iter().zip(densities) {
        let unit = induced(source, own);
        sum = sum + unit * (f64::from(density) - inner_flow.dot(source.normal)) + source.normal * inner_flow.dot(unit);
    }
    // The density's slope across the panel itself drives a flow too, which no other panel's term holds.
    let from_slope = surface.gradient(densities, index) * (LATTICE_DEFICIT * own.area.sqrt() / (8.0 * PI));
    (sum - from_slope).tangential(own.normal)
}

/// Sixteen separate sums let the compiler use vectors.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    let (left_chunks, left_rest) = left.as_chunks::<16>();
    let (right_chunks, right_rest) = right.as_chunks::<16>();
    for (left, right) in left_chunks.iter().zip(right_chunks) {
        (0..16).for_each(|lane| sums[lane] += left[lane] * right[lane]);
    }
    sums.into_iter().chain(left_rest.iter().zip(right_rest).map(|(left, right)| left * right)).sum()
}
