//! A wide family of problems to train on: blasts of any shape, Riemann problems, contacts and shear.
//!
//! Lengths are shares of the domain's side. A state's density and pressure are drawn evenly in their logarithms.

use std::ops::Range;

use super::family::{State, Swell, across_box, field_of};
use crate::random::Stream;

const DENSITIES: Range<f64> = 0.1..4.0;
/// The pressure over the density, which sets the speed of sound. A wave must stay within a network's reach.
const TEMPERATURES: Range<f64> = 0.2..2.2;
const HOTTEST_BLAST: f64 = 4.5;

fn log_uniform(random: &mut Stream, low: f64, high: f64) -> f64 {
    random.uniform(low.ln(), high.ln()).exp()
}

fn vector(random: &mut Stream, axes: usize, low: f64, high: f64) -> [f64; 3] {
    std::array::from_fn(|axis| if axis < axes { random.uniform(low, high) } else { 0.0 })
}

fn dot(one: [f64; 3], other: [f64; 3]) -> f64 {
    one.iter().zip(other).map(|(x, y)| x * y).sum()
}

fn unit(vector: [f64; 3]) -> [f64; 3] {
    let length = dot(vector, vector).sqrt();
    vector.map(|part| part / length)
}

impl State {
    /// Changes the density until the temperature is in range.
    fn tempered(self, hottest: f64) -> Self {
        let density = self.density.clamp(self.pressure / hottest, self.pressure / TEMPERATURES.start);
        Self { density: density.clamp(DENSITIES.start, DENSITIES.end), ..self }
    }

    fn mixed(self, other: Self, share: f64) -> Self {
        let between = |own: f64, others: f64| own + share * (others - own);
        Self {
            density: between(self.density, other.density),
            velocity: [0, 1, 2].map(|axis| between(self.velocity[axis], other.velocity[axis])),
            pressure: between(self.pressure, other.pressure),
        }
    }
}

/// A ball that is stretched along one direction.
struct Ellipsoid {
    centre: [f64; 3],
    radius: f64,
    direction: [f64; 3],
    stretch: f64,
    gas: State,
}

impl Ellipsoid {
    /// A third of them differ from their surroundings in pressure alone.
    fn draw(random: &mut Stream, axes: usize, around: State) -> Self {
        let compression = if random.below(3) == 0 { 1.0 } else { log_uniform(random, 0.4, 4.0) };
        let pressure = around.pressure * log_uniform(random, 1.2, 6.0);
        Self {
            centre: vector(random, axes, 0.0, 1.0),
            radius: log_uniform(random, 0.04, 0.16),
            direction: unit(vector(random, axes, -1.0, 1.0)),
            stretch: log_uniform(random, 0.5, 2.0),
            gas: State { density: around.density * compression, pressure, ..around }.tempered(HOTTEST_BLAST),
        }
    }

    /// How far a point lies inside the surface.
    fn depth(&self, point: [f64; 3]) -> f64 {
        let offset = across_box(self.centre, point);
        let along = dot(offset, self.direction);
        self.radius - (dot(offset, offset) + along * along * (self.stretch.powi(-2) - 1.0)).sqrt()
    }
}

enum Shapes {
    /// Their surfaces are blurred over so many cells.
    Blasts { around: State, ellipsoids: Vec<Ellipsoid>, blur: f64 },
    /// Each point takes the state of the nearest site.
    Riemann { sites: Vec<([f64; 3], State)> },
    /// Two layers of one pressure, which slide past each other. They repeat so many `periods` along each axis.
    Layers { periods: [f64; 3], states: [State; 2] },
}

impl Shapes {
    fn draw(random: &mut Stream, axes: usize) -> Self {
        let drift = random.uniform(0.0, 0.6);
        let mean = State {
            density: log_uniform(random, 0.5, 1.6),
            velocity: vector(random, axes, -drift, drift),
            pressure: log_uniform(random, 0.4, 1.4),
        };
        match random.below(6) {
            0 | 1 => Self::blasts(random, axes, mean.tempered(TEMPERATURES.end)),
            2 => Self::layers(random, axes, mean),
            _ => Self::riemann(random, axes, mean),
        }
    }

    fn blasts(random: &mut Stream, axes: usize, mean: State) -> Self {
        let drift = random.uniform(-0.5, 0.5).max(0.0);
        let around = State { velocity: mean.velocity.map(|part| drift * part), ..mean };
        let ellipsoids = (0..1 + random.below(4)).map(|_| Ellipsoid::draw(random, axes, around)).collect();
        Self::Blasts { around, ellipsoids, blur: log_uniform(random, 0.1, 2.0) }
    }

    /// In a third of them the sites lie on a lattice, so that the fronts follow the grid.
    fn riemann(random: &mut Stream, axes: usize, mean: State) -> Self {
        let on_lattice = random.below(3) == 0;
        let count = if on_lattice { 1 << axes } else { 3 + random.below(4) };
        let density_contrast = random.uniform(0.2, 1.1);
        let pressure_contrast = random.uniform(0.0, 1.2);
        let speed = random.uniform(0.0, 0.85);
        let corner = vector(random, axes, 0.0, 0.5);
        let site = |index: usize| {
            let lattice_point = [0, 1, 2].map(|axis| corner[axis] + (index >> axis & 1) as f64 / 2.0);
            let place = if on_lattice { lattice_point } else { vector(random, axes, 0.0, 1.0) };
            let own = vector(random, axes, -speed, speed);
            let gas = State {
                density: mean.density * random.uniform(-density_contrast, density_contrast).exp(),
                velocity: [0, 1, 2].map(|axis| mean.velocity[axis] + own[axis]),
                pressure: mean.pressure * random.uniform(-pressure_contrast, pressure_contrast).exp(),
            };
            (place, gas.tempered(TEMPERATURES.end))
        };
        Self::Riemann { sites: (0..count).map(site).collect() }
    }

    fn layers(random: &mut Stream, axes: usize, mean: State) -> Self {
        let mut periods = vector(random, axes, -2.0, 2.0).map(f64::trunc);
        periods[random.below(axes)] = 2.0;
        let normal = unit(periods);
        let states = [(); 2].map(|()| {
            let own = vector(random, axes, -0.7, 0.7);
            let velocity = [0, 1, 2].map(|axis| mean.velocity[axis] + own[axis] - dot(own, normal) * normal[axis]);
            State { density: mean.density * log_uniform(random, 0.4, 2.5), velocity, ..mean }.tempered(TEMPERATURES.end)
        });
        Self::Layers { periods, states }
    }

    fn at(&self, point: [f64; 3], cell: f64) -> State {
        match self {
            Self::Blasts { around, ellipsoids, blur } => ellipsoids.iter().fold(*around, |gas, ellipsoid| {
                gas.mixed(ellipsoid.gas, (0.5 + ellipsoid.depth(point) / (blur * cell)).clamp(0.0, 1.0))
            }),
            Self::Riemann { sites } => {
                let distance = |site: [f64; 3]| dot(across_box(site, point), across_box(site, point));
                let nearest = sites.iter().min_by(|one, other| distance(one.0).total_cmp(&distance(other.0)));
                nearest.expect("there are sites").1
            }
            Self::Layers { periods, states } => states[usize::from(dot(*periods, point).rem_euclid(1.0) < 0.5)],
        }
    }
}

/// A third of the problems have no smooth waves, so that their gas is uniform between the fronts.
pub fn draw<const C: usize>(random: &mut Stream, grid: &[usize]) -> (Vec<f32>, f64) {
    let swell = Swell::<C>::draw(random, grid.len());
    let height = random.uniform(-0.5, 1.0).max(0.0);
    let shapes = Shapes::draw(random, grid.len());
    field_of::<C>(grid, |point| swell.disturbed(shapes.at(point, 1.0 / grid[0] as f64), point, height))
}
