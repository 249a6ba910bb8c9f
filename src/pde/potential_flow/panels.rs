//! Cuts a surface that is known only at points into flat panels: each point's Voronoi cell in its tangent plane.

use super::vector::Vector;
use crate::error::{Result, ensure};

/// The nearest points that may bound a panel.
pub const NEIGHBOURS: usize = 32;
/// A normal's length may differ from one by this much.
const NORMAL_SLACK: f64 = 1e-2;
/// On a closed surface the panels' area vectors cancel. This share of the area may be left over.
const MAX_LEAK: f64 = 0.05;

pub struct Panel {
    pub point: Vector,
    pub normal: Vector,
    pub area: f64,
}

pub struct Surface {
    pub panels: Vec<Panel>,
    neighbours: Vec<[usize; NEIGHBOURS]>,
}

impl Surface {
    /// `cloud` is `[channel, point]`, and has more than [`NEIGHBOURS`] points.
    pub fn new(cloud: &[f32]) -> Result<Self> {
        let count = cloud.len() / 6;
        let vector =
            |first: usize, index: usize| Vector([0, 1, 2].map(|axis| cloud[(first + axis) * count + index].into()));
        let points = Vec::from_iter((0..count).map(|index| vector(0, index)));
        let neighbours = Vec::from_iter((0..count).map(|index| nearest(&points, index)));
        let mut panels = Vec::with_capacity(count);
        for (index, &point) in points.iter().enumerate() {
            let normal = vector(3, index);
            let is_unit = (normal.length() - 1.0).abs() < NORMAL_SLACK;
            ensure!(is_unit, Input, "the normal of point {index} has the length {:.3}; it must be 1", normal.length());
            let offsets = neighbours[index].map(|other| points[other] - point);
            ensure!(offsets[0].length() > 0.0, Input, "points {index} and {} are the same", neighbours[index][0]);
            panels.push(Panel { point, normal: normal.unit(), area: cell_area(normal.unit(), &offsets) });
        }
        let area: f64 = panels.iter().map(|panel| panel.area).sum();
        let leak = panels.iter().fold(Vector::default(), |sum, panel| sum + panel.normal * panel.area);
        ensure!(leak.length() < MAX_LEAK * area, Input, "the points do not cover a closed surface");
        let volume: f64 =
            panels.iter().map(|panel| (panel.point - points[0]).dot(panel.normal) * panel.area / 3.0).sum();
        ensure!(volume > 0.0, Input, "the normals point into the body; they must point out of it");
        Ok(Self { panels, neighbours })
    }

    /// The gradient along the surface of one value for each panel, by least squares that favour the nearest.
    pub fn gradient(&self, values: &[f32], index: usize) -> Vector {
        let own = &self.panels[index];
        let [first, second] = own.normal.tangents();
        let mut moments = [0.0; 5];
        for &other in &self.neighbours[index] {
            let offset = self.panels[other].point - own.point;
            let x = offset.dot(first);
            let y = offset.dot(second);
            let change = f64::from(values[other] - values[index]);
            let weight = offset.dot(offset).powi(-2);
            let terms = [x * x, x * y, y * y, x * change, y * change];
            moments.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * term);
        }
        let [xx, xy, yy, x_change, y_change] = moments;
        (first * (yy * x_change - xy * y_change) + second * (xx * y_change - xy * x_change))
            * (xx * yy - xy * xy).recip()
    }
}

/// The other points that are closest to one, nearest first.
fn nearest(points: &[Vector], index: usize) -> [usize; NEIGHBOURS] {
    // Floats that are not negative are ordered as their bits are, so one integer sorts by distance and then by index.
    let key = |other: usize| {
        let offset = points[other] - points[index];
        u64::from((offset.dot(offset) as f32).to_bits()) << 32 | other as u64
    };
    let mut keys = Vec::from_iter((0..points.len()).map(key));
    keys.swap_remove(index);
    keys.select_nth_unstable(NEIGHBOURS - 1);
    keys[..NEIGHBOURS].sort_unstable();
    std::array::from_fn(|rank| keys[rank] as u32 as usize)
}

/// The area of the part of a tangent plane that is closer to its own point than to those at these `offsets`.
fn cell_area(normal: Vector, offsets: &[Vector; NEIGHBOURS]) -> f64 {
    let [first, second] = normal.tangents();
    let reach = offsets[NEIGHBOURS - 1].length() / 2.0;
    let mut corners = vec![[reach, reach], [-reach, reach], [-reach, -reach], [reach, -reach]];
    for offset in offsets {
        let along_first = offset.dot(first);
        let along_second = offset.dot(second);
        let excess = |[x, y]: [f64; 2]| x * along_first + y * along_second - offset.dot(*offset) / 2.0;
        if corners.iter().any(|&corner| excess(corner) > 0.0) {
            corners = clipped(&corners, excess);
        }
    }
    edges(&corners).map(|(from, to)| from[0] * to[1] - from[1] * to[0]).sum::<f64>() / 2.0
}

/// The part of a convex polygon on which a linear function is not positive.
fn clipped(corners: &[[f64; 2]], excess: impl Fn([f64; 2]) -> f64) -> Vec<[f64; 2]> {
    let mut kept = Vec::with_capacity(corners.len() + 1);
    for (from, to) in edges(corners) {
        let before = excess(from);
        let after = excess(to);
        if before <= 0.0 {
            kept.push(from);
        }
        if (before <= 0.0) != (after <= 0.0) {
            kept.push([0, 1].map(|axis| from[axis] + (to[axis] - from[axis]) * before / (before - after)));
        }
    }
    kept
}

fn edges(corners: &[[f64; 2]]) -> impl Iterator<Item = ([f64; 2], [f64; 2])> {
    corners.iter().copied().zip(corners.iter().copied().cycle().skip(1))
}
