//! The models that are embedded in the library.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;
use serde::Deserialize;

use super::manifest::Manifest;
use super::{Weights, file};
use crate::domain::Array;
use crate::error::{Error, Result};
use crate::random::Stream;

pub struct Shipped {
    pub name: &'static str,
    contents: Contents,
}

enum Contents {
    Trained(&'static [u8]),
    /// A file that leaves out the tensors of its base, which is that of the `general` model.
    Specialist {
        own: &'static [u8],
        general: &'static [u8],
    },
    /// The JSON of a [`Preset`].
    Seeded(&'static str),
}

macro_rules! trained {
    ($name:literal) => {
        Shipped {
            name: $name,
            contents: Contents::Trained(include_bytes!(concat!("../../models/", $name, ".safetensors"))),
        }
    };
}

macro_rules! specialist {
    ($name:literal, $general:expr) => {
        Shipped {
            name: $name,
            contents: Contents::Specialist {
                own: include_bytes!(concat!("../../models/specialists/", $name, ".safetensors")),
                general: $general,
            },
        }
    };
}

/// These are statics, since a constant would be copied into the binary wherever it is used.
static NAVIER_STOKES: &[u8] = include_bytes!("../../models/navier-stokes.safetensors");
pub static SHIPPED: &[Shipped] = &[
    trained!("burgers"),
    trained!("burgers-dr"),
    trained!("burgers-recurrent"),
    trained!("darcy"),
    trained!("euler"),
    trained!("euler-dense-16"),
    trained!("euler-dense-24"),
    trained!("euler-dense-32"),
    trained!("euler-dense-fine"),
    trained!("euler-dense-unet16"),
    trained!("euler-3d"),
    trained!("euler-3d-dense-24"),
    trained!("euler-3d-dense-48"),
    trained!("euler-3d-dense-unet16"),
    trained!("kdv"),
    trained!("ks"),
    Shipped { name: "navier-stokes", contents: Contents::Trained(NAVIER_STOKES) },
    trained!("navier-stokes-dr"),
    specialist!("navier-stokes-k1", NAVIER_STOKES),
    specialist!("navier-stokes-k2", NAVIER_STOKES),
    specialist!("navier-stokes-k3", NAVIER_STOKES),
    specialist!("navier-stokes-k4", NAVIER_STOKES),
    trained!("potential-flow"),
    trained!("shallow-water"),
    Shipped { name: "synthetic-small", contents: Contents::Seeded(include_str!("../../models/synthetic-small.json")) },
    Shipped { name: "synthetic-3d", contents: Contents::Seeded(include_str!("../../models/synthetic-3d.json")) },
    Shipped { name: "synthetic-paper", contents: Contents::Seeded(include_str!("../../models/synthetic-paper.json")) },
    Shipped {
        name: "synthetic-stages",
        contents: Contents::Seeded(include_str!("../../models/synthetic-stages.json")),
    },
];

/// The shipped models that do this one's job without adaptivity: its specialists, and its dense networks.
pub fn rivals(name: &Path) -> Vec<PathBuf> {
    let of_this = |shipped: &&Shipped| {
        let general = shipped.name.split_once("-dense-").or(shipped.name.rsplit_once("-k"));
        general.is_some_and(|(general, _)| name.as_os_str() == general)
    };
    SHIPPED.iter().filter(of_this).map(|shipped| shipped.name.into()).collect()
}

/// A manifest, and the uniform range of each tensor.
#[derive(Deserialize)]
struct Preset {
    seed: u64,
    manifest: Manifest,
    weights: BTreeMap<String, Range>,
}

#[derive(Deserialize)]
struct Range {
    shape: Vec<usize>,
    centre: f64,
    spread: f64,
}

fn parse(json: &str) -> Result<Preset> {
    serde_json::from_str(json).map_err(|cause| Error::Model(format!("a preset is not valid: {cause}")))
}

fn is_of_base((name, _): &(String, Arc<Array>)) -> bool {
    name.starts_with("base.")
}

impl Shipped {
    /// The manifest alone, which spares drawing a preset's weights.
    pub fn manifest(&self) -> Result<Manifest> {
        match self.contents {
            Contents::Trained(bytes) | Contents::Specialist { own: bytes, .. } => Ok(file::read(bytes)?.0),
            Contents::Seeded(json) => Ok(parse(json)?.manifest),
        }
    }

    pub(super) fn read(&self) -> Result<(Manifest, Weights)> {
        let Preset { seed, manifest, weights } = match self.contents {
            Contents::Trained(bytes) => return file::read(bytes),
            Contents::Specialist { own, general } => {
                let (manifest, own) = file::read(own)?;
                return Ok((manifest, file::read(general)?.1.into_iter().filter(is_of_base).chain(own).collect()));
            }
            Contents::Seeded(json) => parse(json)?,
        };
        let drawn = Vec::from_iter(weights).into_par_iter().enumerate().map(|(index, (name, range))| {
            let values =
                Stream::new(seed, index as u64).around(range.centre, range.spread, range.shape.iter().product());
            Ok((name, Arc::new(Array::new(range.shape, values)?)))
        });
        // Rayon's global pool would have no threads in a forked process.
        let pool = rayon::ThreadPoolBuilder::new().build();
        let pool = pool.map_err(|cause| Error::Device(format!("cannot start the threads ({cause})")))?;
        Ok((manifest, pool.install(|| drawn.collect::<Result<_>>())?))
    }
}
