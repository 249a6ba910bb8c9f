//! The equations' residuals and their adjoints, cell by cell. `docs/equations.md` defines them, and
//! `kernels/residual.cuh` has the same stencils.
//!
//! A time step from `before` to `after` is judged at its midpoint, in the units of the field. A gradient is that of
//! half the residual's squared norm, with respect to `after`.

use num_traits::Float;

use super::region::Site;
use crate::domain::{Extent, cells};
use crate::model::equation::Equation;

/// Smaller coefficients and depths count as these, so that a bad prediction still has a finite residual.
const MIN_COEFFICIENT: f64 = 1e-12;
const MIN_DEPTH: f64 = 1e-3;

/// The weights of central differences of the eighth order, for the cells at distances 1 to 4.
const WIDE_SLOPE: [f64; 4] = [4.0 / 5.0, -1.0 / 5.0, 4.0 / 105.0, -1.0 / 280.0];
const WIDE_CURVATURE: [f64; 4] = [8.0 / 5.0, -1.0 / 5.0, 8.0 / 315.0, -1.0 / 560.0];

/// What a stencil computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Residual,
    Gradient,
    /// For Navier-Stokes: the vorticity whose stream function the residual reads.
    Midpoint,
    /// For Navier-Stokes: how the residual's norm depends on the stream function.
    Sensitivity,
}

/// An equation on a grid.
#[derive(Clone, Copy, Debug)]
pub struct Discrete {
    pub equation: Equation,
    pub extent: Extent,
    /// The length of the domain across its rows, and along them.
    pub lengths: [f64; 2],
    /// 1 for a steady equation.
    pub dt: f64,
    /// How many cells a difference reads on each side: 1, or 4 for Burgers at the eighth order.
    pub reach: usize,
}

impl Discrete {
    /// The rows and the columns to a unit of length.
    pub fn density(&self) -> [f64; 2] {
        [0, 1].map(|axis| self.extent[1 + axis] as f64 / self.lengths[axis])
    }

    pub fn periodic(&self) -> [bool; 2] {
        [self.equation.signature().periodic; 2]
    }

    /// Whether a change to one cell changes the residual only there and within the stencil's reach.
    pub fn is_local(&self) -> bool {
        !matches!(self.equation, Equation::NavierStokes { .. })
    }
}

/// One sample's fields, each `[channel, cell]`. Those that a pass does not read are empty.
#[derive(Clone, Copy)]
pub struct Fields<'a, T> {
    pub before: &'a [T],
    pub after: &'a [T],
    pub parameter: T,
    pub residual: &'a [T],
    pub gradient: &'a [T],
    /// The midpoint's stream function.
    pub stream: &'a [T],
    /// A Poisson solution: for the sensitivity in a gradient pass, and for the gradient in a trial.
    pub potential: &'a [T],
}

pub struct Stencil<'a, T> {
    equation: Equation,
    is_wide: bool,
    fields: Fields<'a, T>,
    area: usize,
    dt: T,
    density: [T; 2],
    /// `after` is read as if it had moved this far against the gradient.
    trial: Option<T>,
}

#[inline(always)]
pub fn real<T: Float>(value: f64) -> T {
    T::from(value).expect("any float converts to another")
}

impl<'a, T: Float> Stencil<'a, T> {
    pub fn new(discrete: &Discrete, fields: Fields<'a, T>, trial: Option<T>) -> Self {
        let Discrete { equation, extent, dt, reach, .. } = *discrete;
        let density = discrete.density().map(real);
        Self { equation, is_wide: reach > 1, fields, area: cells(extent), dt: real(dt), density, trial }
    }

    /// Gives `emit` the index and the value of each channel of some cells. Each stencil has a loop of its own, which
    /// the compiler can vectorise.
    #[inline(always)]
    pub fn evaluate(&self, pass: Pass, sites: impl IntoIterator<Item = Site>, mut emit: impl FnMut(usize, T)) {
        let Fields { residual, parameter, potential, .. } = self.fields;
        let middle = |cell| self.middle(cell);
        let r = |cell: usize| residual[cell];
        let stream = |cell| self.stream(cell);
        macro_rules! each {
            (|$site:pat_param, $cell:pat_param| $value:expr) => {
                for site in sites {
                    let $site = site;
                    let $cell = site.cell();
                    emit(site.cell(), $value);
                }
            };
        }
        match (pass, self.equation) {
            (Pass::Midpoint, _) => each!(|_, cell| middle(cell)),
            (Pass::Sensitivity, _) => each!(|site, _| self.jacobian(site, r, middle)),
            (Pass::Residual, Equation::Burgers { .. }) if self.is_wide => each!(|_, cell| {
                let advection = self.wide_slope(cell, |cell| middle(cell) * middle(cell)) * real(0.5);
                self.forward(cell, advection - parameter * self.wide_curvature(cell, middle))
            }),
            (Pass::Gradient, Equation::Burgers { .. }) if self.is_wide => each!(|_, cell| {
                self.backward(cell, -middle(cell) * self.wide_slope(cell, r) - parameter * self.wide_curvature(cell, r))
            }),
            (Pass::Residual, Equation::Burgers { .. }) => each!(|site, cell| {
                let [left, right] = site.along(1).map(middle);
                let advection = (right - left) * (right + left) * self.density[1] * real(0.25);
                self.forward(cell, advection - parameter * self.curvature(site, 1, middle))
            }),
            (Pass::Gradient, Equation::Burgers { .. }) => each!(|site, cell| {
                let advection = middle(cell) * self.slope(site, 1, false, r);
                self.backward(cell, -advection - parameter * self.curvature(site, 1, r))
            }),
            (Pass::Residual, Equation::Darcy { .. }) => {
                each!(|site, _| self.darcy(site, |cell| self.after(cell), parameter))
            }
            (Pass::Gradient, Equation::Darcy { .. }) => each!(|site, _| self.darcy(site, r, T::zero())),
            (Pass::Residual, Equation::NavierStokes { .. }) => each!(|site, cell| {
                self.forward(cell, self.jacobian(site, middle, stream) - self.laplacian(site, middle) / parameter)
            }),
            // Σ a·J(b, c) does not change when a, b and c rotate.
            (Pass::Gradient, Equation::NavierStokes { .. }) => each!(|site, cell| {
                let advection = self.jacobian(site, stream, r) + potential[cell];
                self.backward(cell, advection - self.laplacian(site, r) / parameter)
            }),
            (_, Equation::ShallowWater { .. }) => {
                let forward = pass == Pass::Residual;
                for site in sites {
                    let rates = if forward { self.water_rates(site) } else { self.water_adjoint(site) };
                    for (index, rate) in (site.cell()..).step_by(self.area).zip(rates.into_iter().chain([T::zero()])) {
                        emit(index, if forward { self.forward(index, rate) } else { self.backward(index, rate) });
                    }
                }
            }
            (
                _,
                Equation::Kdv { .. }
                | Equation::Ks { .. }
                | Equation::Euler {}
                | Equation::Euler3d {}
                | Equation::PotentialFlow {},
            ) => unreachable!("these have no residual"),
        }
    }

    #[inline(always)]
    pub fn after(&self, index: usize) -> T {
        self.trial
            .map_or(self.fields.after[index], |length| self.fields.after[index] - length * self.fields.gradient[index])
    }

    #[inline(always)]
    fn middle(&self, index: usize) -> T {
        (self.fields.before[index] + self.after(index)) * real(0.5)
    }

    #[inline(always)]
    fn stream(&self, cell: usize) -> T {
        let Fields { stream, potential, .. } = self.fields;
        self.trial.map_or(stream[cell], |length| stream[cell] - length * real(0.5) * potential[cell])
    }

    /// The residual of u_t + `rate` = 0.
    #[inline(always)]
    fn forward(&self, index: usize, rate: T) -> T {
        self.after(index) - self.fields.before[index] + self.dt * rate
    }

    /// The gradient, from the adjoint of the rate. The midpoint moves half as far as `after`.
    #[inline(always)]
    fn backward(&self, index: usize, adjoint: T) -> T {
        self.fields.residual[index] + self.dt * real(0.5) * adjoint
    }

    /// The values on each side. A wall mirrors a field, and changes its sign if it is `odd`.
    #[inline(always)]
    fn sides(site: Site, axis: usize, odd: bool, field: impl Fn(usize) -> T) -> [T; 2] {
        let [low, high] = site.along(axis);
        let sign = |cell| if odd && cell == site.cell() { -T::one() } else { T::one() };
        [sign(low) * field(low), sign(high) * field(high)]
    }

    /// The central difference. That of an odd field is minus the adjoint of that of an even one.
    #[inline(always)]
    fn slope(&self, site: Site, axis: usize, odd: bool, field: impl Fn(usize) -> T) -> T {
        let [low, high] = Self::sides(site, axis, odd, field);
        (high - low) * self.density[axis] * real(0.5)
    }

    #[inline(always)]
    fn curvature(&self, site: Site, axis: usize, field: impl Fn(usize) -> T) -> T {
        let [low, high] = site.along(axis);
        let own = field(site.cell());
        let low = field(low);
        let high = field(high);
        ((high - own) - (own - low)) * self.density[axis] * self.density[axis]
    }

    /// Sums a `term` of the two cells at each distance along a periodic line, by that distance's weight.
    #[inline(always)]
    fn wide_sum(&self, cell: usize, weights: [f64; 4], term: impl Fn(usize, usize) -> T) -> T {
        let mut low = cell;
        let mut high = cell;
        let mut sum = T::zero();
        for weight in weights {
            low = if low == 0 { self.area - 1 } else { low - 1 };
            high = if high + 1 == self.area { 0 } else { high + 1 };
            sum = sum + term(low, high) * real(weight);
        }
        sum
    }

    #[inline(always)]
    fn wide_slope(&self, cell: usize, field: impl Fn(usize) -> T) -> T {
        self.wide_sum(cell, WIDE_SLOPE, |low, high| field(high) - field(low)) * self.density[1]
    }

    #[inline(always)]
    fn wide_curvature(&self, cell: usize, field: impl Fn(usize) -> T) -> T {
        let own = field(cell);
        let sum = self.wide_sum(cell, WIDE_CURVATURE, |low, high| (field(high) - own) - (own - field(low)));
        sum * self.density[1] * self.density[1]
    }

    #[inline(always)]
    fn laplacian(&self, site: Site, field: impl Fn(usize) -> T + Copy) -> T {
        self.curvature(site, 0, field) + self.curvature(site, 1, field)
    }

    /// p_x·q_y - p_y·q_x in the form of Arakawa (1966).
    #[inline(always)]
    fn jacobian(&self, site: Site, p: impl Fn(usize) -> T, q: impl Fn(usize) -> T) -> T {
        // The eight neighbours, anticlockwise from the one at larger x.
        const RING: [[usize; 2]; 8] = [[2, 1], [2, 2], [1, 2], [0, 2], [0, 1], [0, 0], [1, 0], [2, 0]];
        let (mut values, mut sum) = ([[T::zero(); 8]; 2], T::zero());
        // An array's `map` is not inlined here, and would cost more than the sum.
        for (i, &[x, y]) in RING.iter().enumerate() {
            (values[0][i], values[1][i]) = (p(site.at(x, y)), q(site.at(x, y)));
        }
        let [p, q] = values;
        for i in 0..8 {
            let across = if i % 2 == 0 { q[(i + 2) % 8] - q[(i + 6) % 8] } else { T::zero() };
            sum = sum + p[i] * (q[(i + 1) % 8] - q[(i + 7) % 8] + across);
        }
        sum * self.density[0] * self.density[1] * real(1.0 / 12.0)
    }

    /// The flow out of a cell under `pressure`, less the cell's `source`. The operator is its own adjoint.
    #[inline(always)]
    fn darcy(&self, site: Site, pressure: impl Fn(usize) -> T + Copy, source: T) -> T {
        let a = |cell: usize| self.fields.before[cell].max(real(MIN_COEFFICIENT));
        let own = site.cell();
        let mut sum = -source;
        for axis in 0..2 {
            for (cell, other) in site.along(axis).into_iter().zip(Self::sides(site, axis, true, pressure)) {
                let conductance = a(own) * a(cell) / (a(own) + a(cell)) * real(2.0);
                sum = sum + conductance * (pressure(own) - other) * self.density[axis] * self.density[axis];
            }
        }
        sum / (self.density[0] * self.density[1])
    }

    #[inline(always)]
    fn momentum(&self, axis: usize, cell: usize) -> T {
        self.middle((1 + axis) * self.area + cell)
    }

    #[inline(always)]
    fn velocity(&self, axis: usize, cell: usize) -> T {
        self.momentum(axis, cell) / self.middle(cell).max(real(MIN_DEPTH))
    }

    /// Taking the depth and the bed together makes it zero for a lake at rest.
    #[inline(always)]
    fn surface_slope(&self, site: Site, axis: usize) -> T {
        self.slope(site, axis, false, |cell| self.middle(cell) + self.fields.before[3 * self.area + cell])
    }

    #[inline(always)]
    fn water_rates(&self, site: Site) -> [T; 3] {
        let outflow = |axis: usize| self.slope(site, axis, true, |cell| self.momentum(axis, cell));
        let momentum = |i: usize| {
            let flux =
                |axis| self.slope(site, axis, axis != i, |cell| self.momentum(i, cell) * self.velocity(axis, cell));
            flux(0) + flux(1) + self.fields.parameter * self.middle(site.cell()) * self.surface_slope(site, i)
        };
        [outflow(0) + outflow(1), momentum(0), momentum(1)]
    }

    #[inline(always)]
    fn water_adjoint(&self, site: Site) -> [T; 3] {
        let (own, r) = (site.cell(), |channel: usize, cell: usize| self.fields.residual[channel * self.area + cell]);
        let strain = |i: usize, axis: usize| self.slope(site, axis, axis == i, |cell| r(1 + i, cell));
        let velocity = [0, 1].map(|axis| self.velocity(axis, own));
        let shear = strain(0, 1) + strain(1, 0);
        let carried = [0, 1].map(|i| velocity[i] * strain(i, i) * real(2.0) + velocity[1 - i] * shear);
        let weight = |i: usize| {
            r(1 + i, own) * self.surface_slope(site, i)
                - self.slope(site, i, true, |cell| self.middle(cell) * r(1 + i, cell))
        };
        let wet = self.middle(own) > real(MIN_DEPTH);
        let inertia = if wet { (velocity[0] * carried[0] + velocity[1] * carried[1]) * real(0.5) } else { T::zero() };
        let momentum = |i: usize| -self.slope(site, i, false, |cell| r(0, cell)) - carried[i];
        [inertia + self.fields.parameter * (weight(0) + weight(1)), momentum(0), momentum(1)]
    }
}
