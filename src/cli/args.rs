//! The arguments that several commands share.

use std::path::Path;
use std::str::FromStr;

use super::print;
use crate::data::{Array, Destination, FieldFile};
use crate::error::{Result, ensure};
use crate::model::variation::Variation;
use crate::{Device, Engine, Model, Options, Precision};

#[derive(clap::Args)]
#[command(next_help_heading = "Shared options")]
pub struct Shared {
    /// auto, cpu, cuda, cuda:N, or reference (slow f64 loops)
    #[arg(long, global = true, default_value_t)]
    pub device: Device,
    /// f16, bf16 or f32; `bench` and `selftest` take a list [default: f16 on a GPU, f32 on the CPU]
    #[arg(long, global = true, value_delimiter = ',')]
    pub precision: Vec<Precision>,
    /// Launch a GPU's kernels one by one, each in a named NVTX range, instead of as one CUDA graph
    #[arg(long, global = true)]
    pub no_graph: bool,
    /// Time a GPU's block shapes for each convolution that has no saved choice, and save the fastest
    #[arg(long, global = true)]
    tune: bool,
    /// CPU threads [default: all cores]
    #[arg(long, global = true)]
    threads: Option<usize>,
    /// Seeds noise, drawn samples and the presets' depths
    #[arg(long, global = true, default_value_t = 0)]
    pub seed: u64,
    /// Print one JSON object on stdout
    #[arg(long, global = true)]
    pub json: bool,
}

impl Shared {
    /// With the first precision, if any is named.
    pub fn options(&self) -> Options {
        let options = Options::default().device(self.device).graph(!self.no_graph).tune(self.tune);
        let options = self.precision.iter().copied().take(1).fold(options, Options::precision);
        self.threads.into_iter().fold(options, Options::threads)
    }

    pub fn engine(&self, model: &Model) -> Result<Engine> {
        ensure!(self.precision.len() < 2, Input, "this command runs in one precision; only `bench` sweeps a list");
        open(model, &self.options())
    }
}

pub fn open(model: &Model, options: &Options) -> Result<Engine> {
    let engine = Engine::new(model, options)?;
    engine.notice().into_iter().for_each(|notice| print::aside("note", notice));
    Ok(engine)
}

/// How a synthetic preset is cut into patches.
#[derive(clap::Args)]
#[command(next_help_heading = "A preset's patches (`bench` sweeps lists)")]
pub struct Patching {
    /// Run on coupled patches, which is the default without --isolated or --halo
    #[arg(long)]
    coupled: bool,
    /// Run on isolated patches
    #[arg(long)]
    isolated: bool,
    /// The halo of isolated patches; implies --isolated [default: 4]
    #[arg(long, value_name = "CELLS", value_delimiter = ',')]
    halo: Vec<usize>,
    /// The side of a patch
    #[arg(long, value_name = "CELLS", value_delimiter = ',')]
    patch: Vec<usize>,
    /// The side of the grid
    #[arg(long, value_name = "CELLS", value_delimiter = ',')]
    grid: Vec<usize>,
}

impl Patching {
    /// The model in each combination of the settings.
    pub fn sweep(&self, name_or_path: &Path) -> Result<Vec<Model>> {
        fn or_as_it_is<T>(values: Vec<T>) -> Vec<Option<T>> {
            if values.is_empty() { vec![None] } else { values.into_iter().map(Some).collect() }
        }
        let halos = if self.isolated && self.halo.is_empty() { &[4] } else { self.halo.as_slice() };
        let halos = self.coupled.then_some(None).into_iter().chain(halos.iter().copied().map(Some));
        let (halos, model, mut models) = (or_as_it_is(halos.collect()), Model::open(name_or_path)?, Vec::new());
        for grid in or_as_it_is(self.grid.clone()) {
            for patch in or_as_it_is(self.patch.clone()) {
                models.extend(halos.iter().map(|&halo| model.varied(Variation { grid, patch, halo })));
            }
        }
        models.into_iter().collect()
    }

    pub fn open(&self, name_or_path: &Path) -> Result<Model> {
        let mut models = self.sweep(name_or_path)?;
        ensure!(models.len() == 1, Input, "this command takes one grid, patch and halo; only `bench` sweeps lists");
        Ok(models.remove(0))
    }
}

/// The depths in a `[sample, *patches]` array, or in the `steps` of an earlier run, for fields on `grid`.
pub fn read_depths(path: &Path, model: &Model, grid: &[usize], samples: Option<usize>) -> Result<Array<u32>> {
    let depths = FieldFile::open(path)?.main_array("steps", &[])?;
    let mut shape = model.patch_shape(&[&[1, 1], grid].concat());
    shape[0] = samples.unwrap_or((depths.values().len() / shape.iter().product::<usize>()).max(1));
    depths.check_shape(&path.display().to_string(), &shape)?;
    let whole = depths.values().iter().all(|&depth| depth >= 0.0 && depth.fract() == 0.0);
    ensure!(whole, Input, "{}: depths must be whole numbers from 0 up", path.display());
    depths.map(|&depth| depth as u32).reshaped(shape)
}

/// `NAME=VALUE`.
#[derive(Clone)]
pub struct Assignment {
    pub name: String,
    pub value: f64,
}

impl FromStr for Assignment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.split_once('=').and_then(|(name, value)| Some((name.trim(), value.trim().parse().ok()?)));
        parsed
            .map(|(name, value)| Self { name: name.to_owned(), value })
            .ok_or("write a name and a number, as in nu=0.003")
    }
}

/// Lets `--param` override the values in `parameters`. Returns a warning for each that is left at its default.
pub fn assign(
    parameters: &mut Vec<(String, Vec<f32>)>,
    given: &[Assignment],
    model: &Model,
    samples: usize,
) -> Vec<String> {
    for Assignment { name, value } in given {
        parameters.retain(|(known, _)| known != name);
        parameters.push((name.clone(), vec![*value as f32; samples]));
    }
    let unset = model.manifest.parameters.iter().filter(|p| parameters.iter().all(|(name, _)| *name != p.name));
    unset
        .map(|p| format!("{0} was not given, so {1} was used; set it with --param {0}=VALUE", p.name, p.default))
        .collect()
}

pub fn npz_destination(path: &Path, inputs: &[&Path]) -> Result<Destination> {
    let is_npz = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npz"));
    ensure!(is_npz, Input, "the output holds several arrays, so its name must end in .npz, unlike {}", path.display());
    Destination::new(path, inputs)
}
