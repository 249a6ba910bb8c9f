//! The problems: balls of compressed gas that burst into a gently waving background.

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
    centre: Vec<f64>,
    radius: f64,
    pressure_ratio: f64,
}

/// A sum of plane waves that stays within ±1.
struct Swell([Wave; WAVES]);

impl Swell {
    fn draw(random: &mut Stream, axes: usize) -> Self {
        Self([(); WAVES].map(|()| Wave {
            periods: (0..axes).map(|_| random.below(2 * MAX_PERIODS + 1) as f64 - MAX_PERIODS as f64).collect(),
            phase: random.uniform(0.0, 1.0),
        }))
    }

    fn at(&self, point: &[f64]) -> f64 {
        let turns = |wave: &Wave| wave.phase + wave.periods.iter().zip(point).map(|(k, x)| k * x).sum::<f64>();
        self.0.iter().map(|wave| (TAU * turns(wave)).sin()).sum::<f64>() / WAVES as f64
    }
}

impl Ball {
    fn draw(random: &mut Stream, axes: usize) -> Self {
        Self {
            centre: (0..axes).map(|_| random.uniform(0.0, 1.0)).collect(),
            radius: random.uniform(0.04, 0.09),
            pressure_ratio: random.uniform(2.0, 6.0),
        }
    }

    /// The factor on the pressure at a point. It falls to one over the `cell` that the surface crosses.
    fn compression(&self, point: &[f64], cell: f64) -> f64 {
        let offsets = self.centre.iter().zip(point).map(|(centre, x)| (x - centre).abs().min(1.0 - (x - centre).abs()));
        let distance = offsets.map(|offset| offset * offset).sum::<f64>().sqrt();
        1.0 + (self.pressure_ratio - 1.0) * (0.5 + (self.radius - distance) / cell).clamp(0.0, 1.0)
    }
}

/// A problem has the same background with its `BALLS` as without them.
pub fn draw<const C: usize, const BALLS: bool>(random: &mut Stream, grid: &[usize]) -> (Vec<f32>, f64) {
    let axes = grid.len();
    let swells = [(); C].map(|()| Swell::draw(random, axes));
    let balls = Vec::from_iter((0..if BALLS { 1 + random.below(3) } else { 0 }).map(|_| Ball::draw(random, axes)));
    let gas = |cell: usize| {
        let place = position(cell, grid);
        let point = [0, 1, 2].map(|axis| (place[axis] as f64 + 0.5) / grid[axis.min(axes - 1)] as f64);
        let compression = balls.iter().map(|ball| ball.compression(&point, 1.0 / grid[0] as f64)).fold(1.0, f64::max);
        let mut gas = swells.each_ref().map(|swell| swell.at(&point));
        let density = (1.0 + DENSITY_SWING * gas[0]) * compression.powf(1.0 / GAMMA);
        let mut energy = (1.0 + PRESSURE_SWING * gas[C - 1]) * compression / (GAMMA - 1.0);
        for momentum in &mut gas[1..C - 1] {
            *momentum *= density * VELOCITY_SWING;
            energy += 0.5 * momentum.powi(2) / density;
        }
        gas[0] = density;
        gas[C - 1] = energy;
        gas.map(|value| value as f32)
    };
    let cells: Vec<[f32; C]> = (0..grid.iter().product()).into_par_iter().map(gas).collect();
    ((0..C).flat_map(|channel| cells.iter().map(move |gas| gas[channel])).collect(), GAMMA)
}
