//! The arguments that several commands share.

use std::path::Path;

use super::print;
use crate::data::Rows;
use crate::domain::Array;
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
    /// Go on, with a warning, where the data is not what the model was trained for
    // A command that reads a file has this flag in its `Selection` too, and clap gives both the one value.
    #[arg(long, global = true)]
    regardless: bool,
    /// Print one JSON object on stdout
    #[arg(long, global = true)]
    pub json: bool,
}

impl Shared {
    /// The engine's options. If several precisions are named, they have the first.
    pub fn options(&self) -> Options {
        let options = Options::default().device(self.device).graph(!self.no_graph).tune(self.tune);
        let options = options.regardless(self.regardless);
        let options = self.precision.iter().copied().take(1).fold(options, Options::precision);
        self.threads.into_iter().fold(options, Options::threads)
    }

    pub fn engine(&self, model: &Model) -> Result<Engine> {
        self.check_one_precision()?;
        open(model, &self.options())
    }

    pub fn check_one_precision(&self) -> Result<()> {
        ensure!(self.precision.len() < 2, Input, "this command runs in one precision; only `bench` sweeps a list");
        Ok(())
    }
}

pub fn open(model: &Model, options: &Options) -> Result<Engine> {
    let engine = Engine::new(model, options)?;
    engine.notice().into_iter().for_each(|notice| print::aside("note", notice));
    Ok(engine)
}

/// How a synthetic preset is cut into patches, and the grid of a preset or a local model.
#[derive(clap::Args)]
#[command(next_help_heading = "The grid, its boundaries, and a preset's patches (`bench` sweeps lists)")]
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
    /// The side of the grid, for a preset or a local model such as euler
    #[arg(long, value_name = "CELLS", value_delimiter = ',')]
    grid: Vec<usize>,
    /// A local model's boundary rules: periodic, wall, open, or each channel's value, as 1:0:0:2.5. Give one for all
    /// sides, or one for each axis with commas between; low/high tells an axis's sides apart
    #[arg(long, value_name = "RULES", allow_hyphen_values = true)]
    pub boundaries: Option<String>,
}

impl Patching {
    /// The model in each combination of the settings.
    pub fn sweep(&self, name_or_path: &Path) -> Result<Vec<Model>> {
        fn or_as_it_is<T>(values: Vec<T>) -> Vec<Option<T>> {
            if values.is_empty() { vec![None] } else { values.into_iter().map(Some).collect() }
        }
        let halos = if self.isolated && self.halo.is_empty() { &[4] } else { self.halo.as_slice() };
        let halos = self.coupled.then_some(None).into_iter().chain(halos.iter().copied().map(Some));
        let halos = or_as_it_is(halos.collect());
        let model = Model::open(name_or_path)?;
        let mut models = Vec::new();
        for grid in or_as_it_is(self.grid.clone()) {
            for patch in or_as_it_is(self.patch.clone()) {
                models.extend(halos.iter().map(|&halo| model.varied(Variation { grid, patch, halo })));
            }
        }
        let bounded =
            |model: Model| self.boundaries.as_ref().map_or(Ok(model.clone()), |rules| model.with_boundaries(rules));
        models.into_iter().map(|model| bounded(model?)).collect()
    }

    pub fn open(&self, name_or_path: &Path) -> Result<Model> {
        let mut models = self.sweep(name_or_path)?;
        ensure!(models.len() == 1, Input, "this command takes one grid, patch and halo; only `bench` sweeps lists");
        Ok(models.remove(0))
    }
}

/// The depths in a `[sample, *patches]` array, or in the `steps` of an earlier run, for fields on `grid`.
pub fn open_depths(path: &Path, model: &Model, grid: &[usize], samples: Option<usize>) -> Result<Rows> {
    Rows::open(path, "steps", samples, &model.patch_shape(&[&[1, 1], grid].concat())[1..])
}

/// Reads all of them.
pub fn read_depths(path: &Path, model: &Model, grid: &[usize]) -> Result<Array<u32>> {
    let mut depths = open_depths(path, model, grid, None)?;
    depths.read_depths(0..depths.count)
}
