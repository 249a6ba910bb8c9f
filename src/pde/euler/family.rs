//! The test problems: balls of compressed gas that burst into a gently waving background.

use std::f64::consts::TAU;

use rayon::prelude::*;

use super::position;
use crate::random::Stream;

pub const GAMMA: f64 = 1.4;
const WAVES: usize = 3;
const MAX_PERIODS: usize = 3;
/// The greatest swing of the background's density, of each velocity, and of the pressure.
const DENSITY_SWING: f64 = 0.15;
const VELOCITY_SWING: f64 = 0.08;
const PRESSURE_SWING: f64 = 0.04;

/// Lengths are shares of the domain's side.
struct Wave {
    periods: Vec<f64>,
    phase: f64,
}

struct Ball {
    centre: [f64; 3],
    radius: f64,
    pressure_ratio: f64,
}

/// The state of one cell.
#[derive(Clone, Copy)]
pub struct State {
    pub density: f64,
    pub velocity: [f64; 3],
    pub pressure: f64,
}

/// A sum of plane waves for each of `C` channels.
pub struct Swell<const C: usize>([[Wave; WAVES]; C]);

impl<const C: usize> Swell<C> {
    pub fn draw(random: &mut Stream, axes: usize) -> Self {
        let mut wave = |()| Wave {
            periods: (0..axes).map(|_| random.below(2 * MAX_PERIODS + 1) as f64 - MAX_PERIODS as f64).collect(),
            phase: random.uniform(0.0, 1.0),
        };
        Self([(); C].map(|()| [(); WAVES].map(&mut wave)))
    }

    /// A `height` of 1 gives the full swings.
    pub fn disturbed(&self, mut gas: State, point: [f64; 3], height: f64) -> State {
        let turns = |wave: &Wave| wave.phase + wave.periods.iter().zip(point).map(|(k, x)| k * x).sum::<f64>();
        let sum = |waves: &[Wave; WAVES]| waves.iter().map(|wave| (TAU * turns(wave)).sin()).sum::<f64>();
        let swings = self.0.each_ref().map(|waves| height * sum(waves) / WAVES as f64);
        gas.density *= 1.0 + DENSITY_SWING * swings[0];
        gas.pressure *= 1.0 + PRESSURE_SWING * swings[C - 1];
        for (velocity, swing) in gas.velocity.iter_mut().zip(&swings[1..C - 1]) {
            *velocity += VELOCITY_SWING * swing;
        }
        gas
    }
}

/// The shortest way from one point of the periodic box to another.
pub fn across_box(from: [f64; 3], to: [f64; 3]) -> [f64; 3] {
    [0, 1, 2].map(|axis| to[axis] - from[axis]).map(|offset| offset - offset.round())
}

/// The conserved channels of the gas at each cell's centre, and gamma. An axis that the grid lacks is at zero.
pub fn field_of<const C: usize>(grid: &[usize], gas_at: impl Fn([f64; 3]) -> State + Sync) -> (Vec<f32>, f64) {
    let conserved = |cell: usize| {
        let place = position(cell, grid);
        let point = [0, 1, 2].map(|axis| grid.get(axis).map_or(0.0, |&side| (place[axis] as f64 + 0.5) / side as f64));
        let State { density, velocity, pressure } = gas_at(point);
        let kinetic = 0.5 * density * velocity.iter().map(|part| part * part).sum::<f64>();
        std::array::from_fn(|channel| match channel {
            0 => density as f32,
            energy if energy == C - 1 => (pressure / (GAMMA - 1.0) + kinetic) as f32,
            momentum => (density * velocity[momentum - 1]) as f32,
        })
    };
    let cells: Vec<[f32; C]> = (0..grid.iter().product()).into_par_iter().map(conserved).collect();
    ((0..C).flat_map(|channel| cells.iter().map(move |gas| gas[channel])).collect(), GAMMA)
}

impl Ball {
    fn draw(random: &mut Stream, axes: usize) -> Self {
        Self {
            centre: std::array::from_fn(|axis| if axis < axes { random.uniform(0.0, 1.0) } else { 0.0 }),
            radius: random.uniform(0.04, 0.09),
            pressure_ratio: random.uniform(2.0, 6.0),
        }
    }

    /// The factor on the pressure at a point. It falls to one over the `cell` that the surface crosses.
    fn compression(&self, point: [f64; 3], cell: f64) -> f64 {
        let distance = across_box(self.centre, point).iter().map(|offset| offset * offset).sum::<f64>().sqrt();
        1.0 + (self.pressure_ratio - 1.0) * (0.5 + (self.radius - distance) / cell).clamp(0.0, 1.0)
    }
}

/// A problem has the same background with its `BALLS` as without them. They are compressed isentropically.
pub fn draw<const C: usize, const BALLS: bool>(random: &mut Stream, grid: &[usize]) -> (Vec<f32>, f64) {
    let swell = Swell::<C>::draw(random, grid.len());
    let count = if BALLS { 1 + random.below(3) } else { 0 };
    let balls = Vec::from_iter((0..count).map(|_| Ball::draw(random, grid.len())));
    field_of::<C>(grid, |point| {
        let pressure = balls.iter().map(|ball| ball.compression(point, 1.0 / grid[0] as f64)).fold(1.0, f64::max);
        swell.disturbed(State { density: pressure.powf(1.0 / GAMMA), velocity: [0.0; 3], pressure }, point, 1.0)
    })
}
