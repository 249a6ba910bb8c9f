//! The arguments that several commands share.

use std::path::Path;
use std::str::FromStr;

use super::print;
use crate::data::Destination;
use crate::error::{Result, ensure};
use crate::{Device, Engine, Model, Options, Precision};

#[derive(clap::Args)]
#[command(next_help_heading = "Shared options")]
pub struct Shared {
    /// auto, cpu, cuda, cuda:N, or reference (slow f64 loops)
    #[arg(long, global = true, default_value_t)]
    pub device: Device,
    /// f16 or f32 [default: f16 on a GPU, f32 on the CPU]
    #[arg(long, global = true)]
    pub precision: Option<Precision>,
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
    pub fn options(&self) -> Options {
        let options = self.precision.into_iter().fold(Options::default().device(self.device), Options::precision);
        self.threads.into_iter().fold(options, Options::threads)
    }

    pub fn engine(&self, model: &Model) -> Result<Engine> {
        let engine = Engine::new(model, &self.options())?;
        engine.notice().into_iter().for_each(|notice| print::aside("note", notice));
        Ok(engine)
    }
}

/// How a synthetic preset runs its patches.
#[derive(clap::Args)]
pub struct Patching {
    /// Run a preset on isolated patches instead of coupled ones
    #[arg(long)]
    isolated: bool,
    /// The halo of a preset's isolated patches; implies --isolated [default: 4]
    #[arg(long, value_name = "CELLS")]
    halo: Option<usize>,
}

impl Patching {
    pub fn open(&self, name_or_path: &Path) -> Result<Model> {
        let model = Model::open(name_or_path)?;
        match self.halo.or(self.isolated.then_some(4)) {
            Some(halo) => model.isolated(halo),
            None => Ok(model),
        }
    }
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
