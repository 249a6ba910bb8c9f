//! The equations that a model file can name.

use serde::{Deserialize, Serialize};

use super::description::{Channel, Description, Role};

const MOMENTA: [&str; 3] = ["momentum_x", "momentum_y", "momentum_z"];

/// `length` is that of each side of the domain. Without one, cells have size 1 and the domain grows with the grid.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Equation {
    Burgers {
        length: f64,
    },
    Darcy {
        length: f64,
    },
    NavierStokes {
        length: f64,
    },
    ShallowWater {
        length: f64,
    },
    Kdv {
        length: f64,
    },
    Ks {
        length: f64,
    },
    Euler {},
    #[serde(rename = "euler-3d")]
    Euler3d {},
    PotentialFlow {},
}

/// What every model of an equation must agree with.
#[derive(Clone, Copy)]
pub struct Signature {
    pub name: &'static str,
    /// The equation's one parameter, which is positive.
    pub parameter: &'static str,
    pub channels: usize,
    pub dimensions: usize,
    pub periodic: bool,
    /// A steady equation has no time. Its one prediction goes from the coefficient to the solution.
    pub steady: bool,
}

impl Equation {
    pub fn signature(self) -> Signature {
        let ring =
            |name, parameter| Signature { name, parameter, channels: 1, dimensions: 1, periodic: true, steady: false };
        let torus = |name, parameter| Signature { dimensions: 2, ..ring(name, parameter) };
        match self {
            Self::Burgers { .. } => ring("burgers", "nu"),
            Self::Darcy { .. } => Signature { periodic: false, steady: true, ..torus("darcy", "beta") },
            Self::NavierStokes { .. } => torus("navier-stokes", "re"),
            Self::ShallowWater { .. } => Signature { periodic: false, channels: 4, ..torus("shallow-water", "g") },
            Self::Kdv { .. } => ring("kdv", "delta"),
            Self::Ks { .. } => ring("ks", "nu"),
            Self::Euler {} => Signature { channels: 4, ..torus("euler", "gamma") },
            Self::Euler3d {} => Signature { channels: 5, dimensions: 3, ..torus("euler-3d", "gamma") },
            Self::PotentialFlow {} => {
                Signature { channels: 6, periodic: false, steady: true, ..ring("potential-flow", "speed") }
            }
        }
    }

    /// What the equation says of the field of a model that was trained on `grid`.
    pub fn description(self, grid: &[usize]) -> Description {
        let predicted = |name: &str| Channel::named(name, Role::Predicted);
        let given = |name: &str| Channel::named(name, Role::Static);
        let momentum = |axis: usize| Channel { axis: Some(axis), ..predicted(MOMENTA[axis]) };
        let channels = match self {
            Self::Burgers { .. } => vec![Channel { axis: Some(0), ..predicted("u") }],
            Self::Kdv { .. } | Self::Ks { .. } => vec![predicted("u")],
            Self::Darcy { .. } => vec![predicted("u"), given("a")],
            Self::NavierStokes { .. } => vec![predicted("vorticity")],
            Self::ShallowWater { .. } => vec![predicted("height"), momentum(0), momentum(1), predicted("bed")],
            Self::Euler {} | Self::Euler3d {} => {
                let momenta = (0..self.signature().dimensions).map(momentum);
                [predicted("density")].into_iter().chain(momenta).chain([predicted("energy")]).collect()
            }
            Self::PotentialFlow {} => {
                let points = ["point_x", "point_y", "point_z", "normal_x", "normal_y", "normal_z"].map(given);
                [predicted("pressure_coefficient")].into_iter().chain(points).collect()
            }
        };
        let cell_size = match self {
            Self::PotentialFlow {} => None,
            _ => Some(grid.iter().map(|&side| self.length().map_or(1.0, |length| length / side as f64)).collect()),
        };
        Description { channels, cell_size, ..Description::default() }
    }

    pub fn has_residual(self) -> bool {
        match self {
            Self::Burgers { .. } | Self::Darcy { .. } | Self::NavierStokes { .. } | Self::ShallowWater { .. } => true,
            Self::Kdv { .. } | Self::Ks { .. } | Self::Euler {} | Self::Euler3d {} | Self::PotentialFlow {} => false,
        }
    }

    pub fn length(self) -> Option<f64> {
        match self {
            Self::Burgers { length }
            | Self::Darcy { length }
            | Self::NavierStokes { length }
            | Self::ShallowWater { length }
            | Self::Kdv { length }
            | Self::Ks { length } => Some(length),
            Self::Euler {} | Self::Euler3d {} | Self::PotentialFlow {} => None,
        }
    }

    /// The length of the domain's first axis on this grid.
    pub fn length_on(self, grid: &[usize]) -> f64 {
        self.length().unwrap_or(grid[0] as f64)
    }
}
