//! The family of bodies: a unit sphere with smooth bumps and dents, stretched into an ellipsoid.

use std::f64::consts::{PI, TAU};

use super::vector::Vector;
use crate::random::Stream;

const BUMPS: usize = 6;
/// The greatest change of the radius.
const MAX_RELIEF: f64 = 0.2;
/// The directions in which a body's relief is measured.
const PROBES: usize = 2048;

/// Its height in the direction d is `height`·exp(`sharpness`·(d·`centre` − 1)).
struct Bump {
    centre: Vector,
    sharpness: f64,
    height: f64,
}

impl Bump {
    fn height_at(&self, direction: Vector) -> f64 {
        self.height * (self.sharpness * (direction.dot(self.centre) - 1.0)).exp()
    }
}

pub struct Body {
    semi_axes: Vector,
    bumps: Vec<Bump>,
}

impl Body {
    pub fn draw(random: &mut Stream) -> Self {
        let semi_axes = Vector([(); 3].map(|()| random.uniform(0.6, 1.4)));
        let bumps = (0..BUMPS).map(|_| Bump {
            centre: Vector::random_direction(random),
            sharpness: random.uniform(4.0, 10.0),
            height: random.uniform(-1.0, 1.0),
        });
        let mut body = Self { semi_axes, bumps: bumps.collect() };
        let probes = spiral(PROBES, Vector([0.0, 0.0, 1.0]), 0.0);
        let greatest = probes.map(|direction| body.relief(direction).abs()).fold(0.0, f64::max);
        let gain = random.uniform(0.0, MAX_RELIEF) / greatest;
        body.bumps.iter_mut().for_each(|bump| bump.height *= gain);
        body
    }

    fn relief(&self, direction: Vector) -> f64 {
        self.bumps.iter().map(|bump| bump.height_at(direction)).sum()
    }

    /// The point of the surface that a direction on the sphere becomes, and the outward unit normal there.
    fn surface(&self, direction: Vector) -> [Vector; 2] {
        let radius = 1.0 + self.relief(direction);
        let slopes = self.bumps.iter().map(|bump| bump.centre * (bump.sharpness * bump.height_at(direction)));
        let slope = slopes.fold(Vector::default(), |sum, slope| sum + slope).tangential(direction);
        let point = (direction * radius).zip(self.semi_axes, |x, axis| x * axis);
        let normal = (direction * radius - slope).zip(self.semi_axes, |x, axis| x / axis);
        [point, normal.unit()]
    }

    /// `[channel, point]`, with the coordinates and then the normal.
    pub fn cloud(&self, directions: &[Vector]) -> Vec<f32> {
        let surface = Vec::from_iter(directions.iter().map(|&direction| self.surface(direction)));
        (0..6).flat_map(|channel| surface.iter().map(move |parts| parts[channel / 3].0[channel % 3] as f32)).collect()
    }
}

/// Directions in no order, which are up to nine times as dense at one random pole as at the other.
pub fn uneven_directions(random: &mut Stream, count: usize) -> Vec<Vector> {
    let pole = Vector::random_direction(random);
    let crowding = random.uniform(0.2, 0.5);
    let mut directions = Vec::from_iter(spiral(count, pole, crowding));
    random.shuffle(&mut directions);
    directions
}

/// Fibonacci's spiral. The density at `pole` is ((1 + `crowding`) / (1 − `crowding`))² times that at the other.
fn spiral(count: usize, pole: Vector, crowding: f64) -> impl Iterator<Item = Vector> {
    let golden_angle = PI * (3.0 - 5_f64.sqrt());
    let [first, second] = pole.tangents();
    (0..count).map(move |index| {
        let even = 1.0 - (2 * index + 1) as f64 / count as f64;
        let height = (even + crowding) / (1.0 + crowding * even);
        let (sine, cosine) = (golden_angle * index as f64 % TAU).sin_cos();
        pole * height + (first * cosine + second * sine) * (1.0 - height * height).sqrt()
    })
}
