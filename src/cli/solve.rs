//! `atca solve`: the classical solver.

use std::path::PathBuf;

use serde_json::json;

use super::args::{Assignment, Shared, npz_destination};
use super::print::{self, Report};
use crate::data::{FieldFile, FieldKind, NpzWriter, SOLUTION};
use crate::error::{Result, fail};
use crate::pde::{self, Problem, burgers};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Equation {
    /// u_t + u·u_x = nu·u_xx, periodic; parameters `nu` and `length` (2)
    Burgers,
}

#[derive(clap::Args)]
pub struct Args {
    equation: Equation,
    /// Initial fields (.npy or .npz) with no repeated end point [default: drawn from the equation's family]
    input: Option<PathBuf>,
    /// Where to write `solution`, `nu` and `dt`
    #[arg(short, long, value_name = "OUT.npz")]
    output: PathBuf,
    /// How many initial fields to draw
    #[arg(long, default_value_t = 1, conflicts_with = "input", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    samples: u32,
    /// The time between frames
    #[arg(long, default_value_t = burgers::DT, allow_negative_numbers = true)]
    dt: f64,
    /// How many frames follow the initial one
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rollout: u32,
    /// An equation parameter, such as nu=0.003
    #[arg(long, value_name = "NAME=VALUE")]
    param: Vec<Assignment>,
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let Equation::Burgers = args.equation;
    let destination = npz_destination(&args.output, args.input.as_deref().as_slice())?;
    let (mut nu, mut length) = (None, burgers::LENGTH);
    for Assignment { name, value } in &args.param {
        match name.as_str() {
            "nu" => nu = Some(*value),
            "length" => length = *value,
            _ => fail!(Input, "burgers has no parameter `{name}`; it has nu and length"),
        }
    }
    let problems = problems(args, nu, shared.seed)?;

    let progress = print::progress("solving", problems.len() as u64 * u64::from(args.rollout));
    let tick = || progress.inc(1);
    let solution =
        shared.options().pool()?.install(|| pde::solve(&problems, length, args.dt, args.rollout as usize, &tick))?;
    drop(progress);

    let viscosities: Vec<f64> = problems.iter().map(|problem| problem.nu).collect();
    destination.write(|file| {
        let mut archive = NpzWriter::new(file);
        archive.add(SOLUTION, solution.shape(), solution.values())?;
        archive.add("nu", &[viscosities.len()], &viscosities)?;
        archive.add("dt", &[], &[args.dt])?;
        archive.finish()
    })?;
    let output = args.output.display().to_string();
    Ok(Report::new(
        format!("wrote {output}: solution {:?}, frames {} apart", solution.shape(), args.dt),
        json!({ "output": output, "shape": solution.shape(), "dt": args.dt }),
    ))
}

fn problems(args: &Args, nu: Option<f64>, seed: u64) -> Result<Vec<Problem>> {
    let Some(path) = &args.input else {
        let drawn = (0..args.samples).map(|sample| burgers::draw(seed, sample.into()));
        return Ok(drawn.map(|(initial, drawn_nu)| Problem { initial, nu: nu.unwrap_or(drawn_nu) }).collect());
    };
    let mut file = FieldFile::open(path)?;
    let fields = file.fields(FieldKind { channels: 1, dimensions: 1 }, None, &["nu"])?;
    let samples = fields.shape()[0];
    let viscosities = match nu {
        Some(nu) => vec![nu; samples],
        None => match file.parameter("nu", samples)? {
            Some(stored) => stored.into_iter().map(f64::from).collect(),
            None => fail!(Input, "{} does not give the viscosity; add --param nu=VALUE", path.display()),
        },
    };
    Ok(fields.rows().zip(viscosities).map(|(field, nu)| Problem { initial: field.to_vec(), nu }).collect())
}
