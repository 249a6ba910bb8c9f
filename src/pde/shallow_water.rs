//! Shallow water over a bed, in a square basin with walls. The channels are h, hu, hv and the bed, as cell means.
//!
//! The solver uses finite volumes: limited slopes, the hydrostatic reconstruction of Audusse et al. (2004), which keeps
//! a lake at rest and lets cells run dry, the HLL flux, and Heun's method.

use super::{Domain, Family, Frames, Problem, Solver, centres, coarsened, random_field, steps_over};
use crate::error::{Result, fail};
use crate::model::equation::Equation;
use crate::random::Stream;

pub const FAMILY: Family = Family {
    equation: Equation::ShallowWater { length: LENGTH },
    fixed_value: Some(1.0),
    grid: &[64, 64],
    dt: Some(0.2),
    frames: Frames::Fixed(5),
    test_trajectories: 32,
    draw,
    start,
};

const LENGTH: f64 = 5.0;
const REFINEMENT: f64 = 2.0;
/// The cells that a wave crosses in one step, summed over the axes. Depths stay positive up to a half.
const COURANT: f64 = 0.45;
/// Shallower water has no velocity.
const DRY: f64 = 1e-8;

/// Still water at level 1 over a smooth bed within ±0.4, and a column of radius 0.3 to 0.7 that is 0.5 to 1 higher.
fn draw(random: &mut Stream, grid: &[usize]) -> (Vec<f32>, f64) {
    let bed = random_field::draw(random, grid, 10, |squared| 0.2 * (-squared / 200.0).exp());
    let bed = Vec::from_iter(bed.iter().map(|height| 0.4 * height.tanh()));
    let centre = [(); 2].map(|()| random.uniform(0.3, 0.7));
    let radius = random.uniform(0.3, 0.7) / LENGTH;
    let raised = random.uniform(0.5, 1.0);
    let depth = |(point, bed): ([f64; 2], &f64)| {
        let inside = radius - (point[0] - centre[0]).hypot(point[1] - centre[1]);
        1.0 + raised * (0.5 + inside * grid[0] as f64).clamp(0.0, 1.0) - bed
    };
    let channels = centres(grid).zip(&bed).map(depth).chain(vec![0.0; 2 * bed.len()]).chain(bed.iter().copied());
    (channels.map(|value| value as f32).collect(), 1.0)
}

/// h, hu and hv.
type Water = [f64; 3];

struct Volumes {
    g: f64,
    domain: Domain,
    refinement: usize,
    extent: [usize; 2],
    water: Vec<Water>,
    bed: Vec<f64>,
    given_bed: Vec<f32>,
}

fn start(Problem { initial, parameter }: &Problem, domain: &Domain) -> Result<Box<dyn Solver>> {
    let grid = &domain.grid;
    let area = initial.len() / FAMILY.field_kind().channels;
    if let Some(depth) = initial[..area].iter().find(|&&depth| depth < 0.0) {
        fail!(Input, "the first channel is the water's depth, which cannot be {depth}");
    }
    let refinement = domain.refinement_or(REFINEMENT, "use --refine 1")?;
    let extent = [grid[0] * refinement, grid[1] * refinement];
    // The surface stands in for the depth, so that a lake stays level on the fine grid.
    let given = |[x, y]: [usize; 2]| {
        let [h, hu, hv, bed] = [0, 1, 2, 3].map(|channel| f64::from(initial[channel * area + x * grid[1] + y]));
        [h + bed, hu, hv, bed]
    };
    let fine = |cell: usize| {
        let place = [cell / extent[1], cell % extent[1]];
        let parent @ [x, y] = place.map(|index| index / refinement);
        let own = given(parent);
        let before = [[x.saturating_sub(1), y], [x, y.saturating_sub(1)]].map(given);
        let after = [[(x + 1).min(grid[0] - 1), y], [x, (y + 1).min(grid[1] - 1)]].map(given);
        let slopes = [0, 1].map(|axis| limited_slopes(before[axis], own, after[axis]));
        let stays_wet = own[0] - own[3] > slopes.iter().map(|slope| (slope[0] - slope[3]).abs() / 2.0).sum();
        let offsets =
            place.map(|index| f64::from(stays_wet) * (((index % refinement) as f64 + 0.5) / refinement as f64 - 0.5));
        let [surface, hu, hv, bed] =
            [0, 1, 2, 3].map(|i| own[i] + slopes[0][i] * offsets[0] + slopes[1][i] * offsets[1]);
        ([surface - bed, hu, hv], bed)
    };
    let (water, bed) = (0..extent[0] * extent[1]).map(fine).unzip();
    let given_bed = initial[3 * area..].to_vec();
    Ok(Box::new(Volumes { g: *parameter, domain: domain.clone(), refinement, extent, water, bed, given_bed }))
}

/// Van Leer's limiter: the harmonic mean of the two differences, or zero at an extremum.
fn limited_slopes(before: [f64; 4], own: [f64; 4], after: [f64; 4]) -> [f64; 4] {
    std::array::from_fn(|i| {
        let left = own[i] - before[i];
        let right = after[i] - own[i];
        if left * right > 0.0 { 2.0 * left * right / (left + right) } else { 0.0 }
    })
}

/// The depth, the surface, and the velocities along an axis and across it.
type Face = [f64; 4];

fn mirrored([h, surface, along, across]: Face) -> Face {
    [h, surface, -along, across]
}

impl Volumes {
    /// The flux of h and of the momenta along and across, less the pressure of the water on each side in turn.
    fn fluxes(&self, left: Face, right: Face) -> [Water; 2] {
        let bed = (left[1] - left[0]).max(right[1] - right[0]);
        let [(hl, ul), (hr, ur)] = [left, right].map(|face| ((face[1] - bed).max(0.0), face[2]));
        let [(cl, pl), (cr, pr)] = [hl, hr].map(|h| ((self.g * h).sqrt(), 0.5 * self.g * h * h));
        let slow = (ul - cl).min(ur - cr).min(0.0);
        let fast = (ul + cl).max(ur + cr).max(0.0);
        let scale = 1.0 / (fast - slow).max(DRY);
        let hll = |left: f64, right: f64, jump: f64| (fast * left - slow * right + slow * fast * jump) * scale;
        let mass = hll(hl * ul, hr * ur, hr - hl);
        let momentum = hll(hl * ul * ul + pl, hr * ur * ur + pr, hr * ur - hl * ul);
        [pl, pr].map(|pressure| [mass, momentum - pressure, mass * if mass > 0.0 { left[3] } else { right[3] }])
    }

    /// One Euler step from `water` into `next`.
    fn euler(&self, water: &[Water], dt: f64, next: &mut [Water]) {
        next.copy_from_slice(water);
        let mut line = Vec::new();
        let mut faces = Vec::new();
        for axis in 0..2 {
            let cells = self.extent[axis];
            let strides = [self.extent[1], 1];
            let ratio = dt * cells as f64 / self.domain.length;
            let channels = [0, 1 + axis, 2 - axis];
            for first in (0..self.extent[1 - axis]).map(|index| index * strides[1 - axis]) {
                let cell = |index: usize| first + index * strides[axis];
                let state = |index: usize| {
                    let [h, along, across] = channels.map(|channel| water[cell(index)][channel]);
                    let inverse = if h > DRY { 1.0 / h } else { 0.0 };
                    [h, h + self.bed[cell(index)], along * inverse, across * inverse]
                };
                line.clear();
                line.extend(
                    [mirrored(state(0))].into_iter().chain((0..cells).map(state)).chain([mirrored(state(cells - 1))]),
                );
                faces.clear();
                faces.extend(line.windows(3).map(|three| {
                    let slopes = limited_slopes(three[0], three[1], three[2]);
                    [-0.5, 0.5].map(|side| -> Face { std::array::from_fn(|i| three[1][i] + side * slopes[i]) })
                }));
                let mut entering = self.fluxes(mirrored(faces[0][0]), faces[0][0])[1];
                for (index, &[low, high]) in faces.iter().enumerate() {
                    let [leaving, onward] =
                        self.fluxes(high, faces.get(index + 1).map_or(mirrored(high), |next| next[0]));
                    // Pressure and bed slope together act through the slope of the surface.
                    let push = [0.0, 0.5 * self.g * (low[0] + high[0]) * (high[1] - low[1]), 0.0];
                    for (i, channel) in channels.into_iter().enumerate() {
                        next[cell(index)][channel] -= ratio * (leaving[i] - entering[i] + push[i]);
                    }
                    entering = onward;
                }
            }
        }
    }

    /// The cells that the fastest wave crosses in a unit of time.
    fn rate(&self) -> f64 {
        let rate = |water: &Water| {
            let speed = |axis: usize| (water[1 + axis] / water[0]).abs() + (self.g * water[0]).sqrt();
            (speed(0) * self.extent[0] as f64 + speed(1) * self.extent[1] as f64) / self.domain.length
        };
        self.water.iter().filter(|water| water[0] > DRY).map(rate).fold(0.0, f64::max)
    }
}

impl Solver for Volumes {
    fn advance(&mut self, duration: f64) -> Result<Vec<f32>> {
        let mut left = duration;
        let mut once = self.water.clone();
        let mut twice = self.water.clone();
        while left > 0.0 {
            let dt = left / steps_over(left, self.rate() / COURANT)?;
            self.euler(&self.water, dt, &mut once);
            self.euler(&once, dt, &mut twice);
            for (water, twice) in self.water.iter_mut().zip(&twice) {
                *water = std::array::from_fn(|i| 0.5 * (water[i] + twice[i]));
                // Rounding can leave a dry cell just below zero.
                water[0] = if water[0] < 0.0 { 0.0 } else { water[0] };
            }
            left -= dt;
        }
        let channel = |i: usize| coarsened(self.water.iter().map(|water| water[i]), &self.domain.grid, self.refinement);
        Ok((0..3).flat_map(channel).chain(self.given_bed.iter().copied()).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::PI;

    use super::super::frame_after;
    use super::*;
    use crate::domain::Difference;

    /// Still water, from the depth and the bed at each point of the unit square.
    fn still(grid: &[usize], column: impl Fn([f64; 2]) -> [f64; 2]) -> Problem {
        let channel = |i: usize| Vec::from_iter(centres(grid).map(|point| column(point)[i] as f32));
        Problem { initial: [channel(0), vec![0.0; 2 * grid[0] * grid[1]], channel(1)].concat(), parameter: 1.0 }
    }

    #[test]
    fn a_lake_stays_at_rest_over_a_rough_bed_with_islands() {
        // Sixty-fourths are exact in f32, so the surface is exactly level.
        let bed = |[x, y]: [f64; 2]| (80.0 * (9.0 * x).sin() * (31.0 * y).cos()).round() / 64.0;
        let lake = still(&[24, 30], |point| [(1.0 - bed(point)).max(0.0), bed(point)]);
        assert!(lake.initial[..24 * 30].contains(&0.0));
        let found = frame_after(&FAMILY, &lake, &[24, 30], None, 2.0);
        assert!(Difference::between(&found, &lake.initial).is_within(1e-12));
    }

    /// Stoker's depth for a dam between depths 2 and 1, at `speed` = distance from the dam over time.
    fn stoker(speed: f64) -> f64 {
        let root = 2.0_f64.sqrt();
        let mut low = 1.0_f64;
        let mut high = 2.0;
        for _ in 0..60 {
            let h = 0.5 * (low + high);
            // The velocity behind the rarefaction must equal that behind the bore.
            let too_deep = 2.0 * (root - h.sqrt()) < (h - 1.0) * ((h + 1.0) / (2.0 * h)).sqrt();
            (low, high) = if too_deep { (low, h) } else { (h, high) };
        }
        let bore = (low * (low + 1.0) / 2.0).sqrt();
        if speed > bore { 1.0 } else { ((2.0 * root - speed).powi(2) / 9.0).clamp(low, 2.0) }
    }

    #[test]
    #[ignore = "it is slow, so only scripts/test --full runs it"]
    fn a_dam_break_converges_to_stokers_along_either_axis() {
        for axis in 0..2 {
            let errors = [100, 800].map(|cells| {
                let grid = [[cells, 4], [4, cells]][axis];
                let dam = still(&grid, |point| [if point[axis] < 0.5 { 2.0 } else { 1.0 }, 0.0]);
                let found = frame_after(&FAMILY, &dam, &grid, None, 1.0);
                let error = |(point, &h): ([f64; 2], &f32)| (f64::from(h) - stoker(5.0 * (point[axis] - 0.5))).abs();
                centres(&grid).zip(&found).map(error).sum::<f64>() / (4 * cells) as f64
            });
            // A bore allows first order at best.
            assert!((errors[0] / errors[1]).log(8.0) > 0.8 && errors[1] < 5e-4, "{errors:?}");
        }
    }

    #[test]
    fn a_smooth_wave_over_a_bed_converges_at_second_order_and_keeps_its_mass() {
        let column = |[x, y]: [f64; 2]| {
            let bed = 0.2 * (2.0 * PI * x).cos() * (PI * y).cos();
            [1.0 + 0.2 * (PI * x).cos() * (2.0 * PI * y).cos() - bed, bed]
        };
        let at = |factor: usize| {
            let (grid, area) = ([16 * factor; 2], 256 * factor * factor);
            let found = frame_after(&FAMILY, &still(&grid, column), &grid, Some(1), 0.5);
            let mass: f64 = found[..area].iter().map(|&h| f64::from(h)).sum();
            assert!((mass / area as f64 - 1.0).abs() < 1e-7);
            let coarse = |channel: &[f32]| coarsened(channel.iter().map(|&value| value.into()), &[16, 16], factor);
            Vec::from_iter(found.chunks(area).take(3).flat_map(coarse))
        };
        let changes =
            Vec::from_iter([2, 4, 8].map(at).windows(2).map(|two| Difference::between(&two[0], &two[1]).relative_l2));
        assert!((changes[0] / changes[1]).log2() > 1.8, "{changes:?}");
    }
}
