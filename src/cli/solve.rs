//! `atca solve`: the classical solvers.

use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;

use super::args::{Assignment, Shared, npz_destination};
use super::print::{self, Report};
use crate::data::{Array, FieldFile, NpzWriter, SOLUTION};
use crate::error::{Result, ensure, fail};
use crate::pde::{Domain, FAMILIES, Family, Problem};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_parser = families())]
    equation: &'static Family,
    /// Initial fields (.npy or .npz) with no repeated end point [default: drawn from the equation's family]
    input: Option<PathBuf>,
    /// Where to write `solution`, `dt` and the equation's parameter
    #[arg(short, long, value_name = "OUT.npz")]
    output: PathBuf,
    /// How many initial fields to draw
    #[arg(long, default_value_t = 1, conflicts_with = "input")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    samples: u32,
    /// The side of the grid to draw them on [default: the family's]
    #[arg(long, value_name = "CELLS", conflicts_with = "input")]
    grid: Option<usize>,
    /// The time between frames [default: the family's]
    #[arg(long, allow_negative_numbers = true)]
    dt: Option<f64>,
    /// How many frames follow the initial one
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rollout: u32,
    /// Work on a grid N times finer than the result's [default: chosen by the solver]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    refine: Option<u32>,
    /// The equation's parameter (nu, beta, re, g or delta), or the domain's `length`
    #[arg(long, value_name = "NAME=VALUE")]
    param: Vec<Assignment>,
}

fn families() -> impl TypedValueParser<Value = &'static Family> {
    PossibleValuesParser::new(FAMILIES.map(|family| family.name))
        .map(|name| FAMILIES.into_iter().find(|family| family.name == name).expect("it is one of the names"))
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let family @ &Family { name, parameter, .. } = args.equation;
    let destination = npz_destination(&args.output, args.input.as_deref().as_slice())?;
    let steps_in_time = args.dt.is_some() || args.rollout > 1;
    ensure!(family.dt.is_some() || !steps_in_time, Input, "{name} is steady, so it takes neither --dt nor --rollout");
    let grid = args.grid.map_or(family.grid.to_vec(), |side| vec![side; family.grid.len()]);
    let mut domain = Domain { grid, length: family.length, refinement: args.refine.map(|factor| factor as usize) };
    let mut given = None;
    for assignment in &args.param {
        match assignment.name.as_str() {
            "length" => domain.length = assignment.value,
            known if known == parameter => given = Some(assignment.value),
            other => fail!(Input, "{name} has no parameter `{other}`; it has {parameter} and length"),
        }
    }
    let mut problems = match &args.input {
        Some(path) => read(family, path, given.is_some(), &mut domain)?,
        None => {
            domain.check()?;
            // This refuses a job too large for memory before anything is drawn.
            Array::<f32>::zeros([&[args.samples as usize, 3, family.channels], domain.grid.as_slice()].concat())?;
            (0..args.samples as usize).map(|sample| family.draw(shared.seed, sample, &domain.grid)).collect()
        }
    };
    problems.iter_mut().for_each(|problem| problem.parameter = given.unwrap_or(problem.parameter));

    let (dt, pool) = (args.dt.or(family.dt), shared.options().pool()?);
    let progress = print::progress("solving", problems.len() as u64 * u64::from(args.rollout));
    let (steps, start) = ((dt.unwrap_or(1.0), args.rollout as usize), Instant::now());
    let solution = pool.install(|| family.solve(&problems, &domain, steps, &|| progress.inc(1)))?;
    let seconds = start.elapsed().as_secs_f64();
    drop(progress);

    let values: Vec<f64> = problems.iter().map(|problem| problem.parameter).collect();
    destination.write(|file| {
        let mut archive = NpzWriter::new(file);
        archive.add(SOLUTION, solution.shape(), solution.values())?;
        archive.add(parameter, &[values.len()], &values)?;
        dt.map_or(Ok(()), |dt| archive.add("dt", &[], &[dt]))?;
        archive.finish()
    })?;
    let output = args.output.display().to_string();
    let frames = dt.map_or("the coefficient and then the solution".into(), |dt| format!("frames {dt} apart"));
    Ok(Report::new(
        format!(
            "wrote {output}: solution {:?}, {frames}, solved in {} s",
            solution.shape(),
            print::significant(seconds)
        ),
        json!({ "output": output, "shape": solution.shape(), "dt": dt, "seconds": seconds }),
    ))
}

/// The problems in a file, whose grid becomes the domain's. An `overridden` parameter is not read.
fn read(family: &Family, path: &Path, overridden: bool, domain: &mut Domain) -> Result<Vec<Problem>> {
    let (mut file, name) = (FieldFile::open(path)?, family.parameter);
    let fields = file.fields(family.field_kind(), None, &[name])?;
    let samples = fields.shape()[0];
    domain.grid = fields.shape()[2..].to_vec();
    let stored = if overridden { Some(vec![f32::NAN; samples]) } else { file.parameter(name, samples)? };
    let values = match (stored, family.fixed_value) {
        (Some(stored), _) => stored.into_iter().map(f64::from).collect(),
        (None, Some(value)) => vec![value; samples],
        (None, None) => fail!(Input, "{} does not give {name}; add --param {name}=VALUE", path.display()),
    };
    Ok(fields.rows().zip(values).map(|(field, parameter)| Problem { initial: field.to_vec(), parameter }).collect())
}
