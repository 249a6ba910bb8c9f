//! `atca solve`: the classical solvers.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;

use super::args::Shared;
use super::print::{self, Report};
use super::solve_output::Solved;
use crate::data::result::GridAxis;
use crate::data::{ArchivePath, DataSet, INPUT_AND_TARGET, Kind, Needs, SOLUTION, Selection};
use crate::domain::Array;
use crate::error::{Result, ensure, fail};
use crate::measure::solved::SEED as TEST_SEED;
use crate::model::description::Description;
use crate::model::equation::Signature;
use crate::pde::{Domain, FAMILIES, Family, Problem};

const MAX_DRAWN: usize = 1_000_000;

#[derive(clap::Args)]
#[command(
    after_help = "--param takes the equation's parameter (nu, beta, re, g, delta, gamma or speed), or the domain's \
                  `length`. For euler and euler-3d, `balls=0` draws smooth flows."
)]
pub struct Args {
    #[arg(value_parser = families())]
    equation: &'static Family,
    /// A file of initial fields with no repeated end point [default: `--samples N` drawn from the equation's family]
    input: Option<PathBuf>,
    /// Where to write `solution`, `dt` and the equation's parameter: .npz, .h5 for HDF5, or .nc for NetCDF
    #[arg(short, long, value_name = "OUT.npz")]
    output: PathBuf,
    /// The side of the grid to draw them on [default: the family's]
    #[arg(long, value_name = "CELLS", conflicts_with = "input")]
    grid: Option<usize>,
    /// Draw the problems that `bench` and `eval` test on, whatever the seed
    #[arg(long, conflicts_with = "input")]
    test_set: bool,
    /// For euler and euler-3d, draw blasts of any shape, Riemann problems, contacts and shear
    #[arg(long, conflicts_with = "input")]
    varied: bool,
    /// The time between frames [default: the family's]
    #[arg(long, allow_negative_numbers = true)]
    dt: Option<f64>,
    /// How many frames follow the initial one
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rollout: u32,
    /// Work on a grid N times finer than the result's [default: chosen by the solver]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    refine: Option<u32>,
    #[command(flatten)]
    selection: Selection,
}

fn families() -> impl TypedValueParser<Value = &'static Family> {
    PossibleValuesParser::new(FAMILIES.map(|family| family.equation.signature().name)).map(|name| {
        FAMILIES.into_iter().find(|family| family.equation.signature().name == name).expect("it is one of the names")
    })
}

pub fn run(args: &Args, shared: &Shared) -> Result<Report> {
    let mut family = args.equation;
    let Signature { name, parameter, channels, .. } = family.equation.signature();
    if args.varied {
        let Some(varied) = family.varied() else { fail!(Input, "only euler and euler-3d take --varied") };
        family = varied;
    }
    let archive = ArchivePath::new(&args.output, args.input.as_deref().as_slice())?;
    let steps_in_time = args.dt.is_some() || args.rollout > 1;
    ensure!(family.dt.is_some() || !steps_in_time, Input, "{name} is steady, so it takes neither --dt nor --rollout");
    let grid = args.grid.map_or(family.grid.to_vec(), |side| vec![side; family.grid.len()]);
    let refinement = args.refine.map(|factor| factor as usize);
    let mut domain = Domain { length: family.equation.length_on(&grid), grid, refinement };
    let mut length = family.equation.length();
    let mut given = None;
    let mut selection = args.selection.clone();
    for assignment in std::mem::take(&mut selection.param) {
        match assignment.name.as_str() {
            "length" => length = Some(assignment.value),
            "balls" if args.equation.without_balls().is_some() && !args.varied => {
                ensure!(
                    args.input.is_none(),
                    Input,
                    "`balls` changes the problems that are drawn, so it takes no input"
                );
                ensure!(assignment.value == 0.0, Input, "`balls` can only be 0, which leaves them out");
                family = family.without_balls().unwrap_or(family);
            }
            known if known == parameter => given = Some(assignment.value),
            other => fail!(Input, "{name} has no parameter `{other}`; it has {parameter} and length"),
        }
    }
    domain.length = length.unwrap_or(domain.length);
    let (mut problems, coordinates) = match &args.input {
        Some(path) => read(family, path, &selection, given, length, (&mut domain, archive.kind))?,
        None => {
            let (seed, usual) = if args.test_set { (TEST_SEED, family.test_trajectories) } else { (shared.seed, 1) };
            let samples = selection.count_alone("give one as the input")?.unwrap_or(usual);
            ensure!(samples <= MAX_DRAWN, Input, "at most {MAX_DRAWN} samples are drawn, and not {samples}");
            domain.check()?;
            // This refuses a job too large for memory before anything is drawn.
            Array::<f32>::zeros([&[samples, 3, channels], domain.grid.as_slice()].concat())?;
            ((0..samples).map(|sample| family.draw(seed, sample, &domain.grid)).collect(), Vec::new())
        }
    };
    problems.iter_mut().for_each(|problem| problem.parameter = given.unwrap_or(problem.parameter));

    let dt = args.dt.or(family.dt);
    let pool = shared.options().pool()?;
    let progress = print::progress("solving", problems.len() as u64 * u64::from(args.rollout));
    let steps = (dt.unwrap_or(1.0), args.rollout as usize);
    let start = Instant::now();
    let tick = || progress.inc(1);
    let (inputs, name, solution) = if family.target_channels().is_some() {
        let [inputs, targets] = pool.install(|| family.solve_targets(&problems, &domain, &tick))?;
        (Some(inputs), INPUT_AND_TARGET[1], targets)
    } else {
        (None, SOLUTION, pool.install(|| family.solve(&problems, &domain, steps, &tick))?)
    };
    let seconds = start.elapsed().as_secs_f64();
    drop(progress);

    let values: Vec<f64> = problems.iter().map(|problem| problem.parameter).collect();
    let result = Solved { family, inputs: inputs.as_ref(), solution: &solution, values: &values };
    let labels = result.labels(&domain, coordinates, dt);
    archive.write(|archive| result.write(archive, &labels))?;
    let output = args.output.display().to_string();
    let steady = if inputs.is_some() { "beside its input" } else { "the coefficient and then the solution" };
    let frames = dt.map_or(steady.into(), |dt| format!("frames {dt} apart"));
    Ok(Report::new(
        format!("wrote {output}: {name} {:?}, {frames}, solved in {} s", solution.shape(), print::significant(seconds)),
        json!({ "output": output, "shape": solution.shape(), "dt": dt, "seconds": seconds }),
    ))
}

/// The problems in a file and its axes. Its grid becomes the domain's. An `overridden` parameter is not read.
fn read(
    family: &Family,
    path: &Path,
    selection: &Selection,
    overridden: Option<f64>,
    length: Option<f64>,
    (domain, output): (&mut Domain, Kind),
) -> Result<(Vec<Problem>, Vec<GridAxis>)> {
    let signature = family.equation.signature();
    let name = signature.parameter;
    let channels = family.equation.description(family.grid).channels;
    let needs = Needs {
        steady: family.dt.is_none(),
        length,
        unit_cells: length.is_none(),
        parameters: Vec::from_iter(overridden.is_none().then(|| (name.into(), None))),
        equation: Some(family.equation),
        description: Arc::new(Description { channels, ..Description::default() }),
        usual_parameter: overridden.or(family.fixed_value),
        ..Needs::new(signature.name, family.field_kind(), family.target_channels().unwrap_or(signature.channels))
    };
    let mut data = DataSet::open_inputs(path, selection, &needs)?;
    let turned = data.turned().filter(|_| output != Kind::NetCdf);
    data.warnings().iter().chain(&turned).for_each(|warning| print::aside("warning", warning));
    let samples = data.inputs();
    let (fields, mut parameters) = data.read_inputs(0..data.inputs())?;
    domain.grid = data.grid().to_vec();
    domain.length = length.unwrap_or(family.equation.length_on(&domain.grid));
    let stored =
        if overridden.is_some() { Some(vec![f32::NAN; samples]) } else { parameters.pop().map(|(_, values)| values) };
    let values = match (stored, family.fixed_value) {
        (Some(stored), _) => stored.into_iter().map(f64::from).collect(),
        (None, Some(value)) => vec![value; samples],
        (None, None) => fail!(Input, "{} does not give {name}; add --param {name}=VALUE", path.display()),
    };
    let problems = fields.rows().zip(values).map(|(field, parameter)| Problem { initial: field.to_vec(), parameter });
    Ok((problems.collect(), data.labels(&needs)?.grid))
}
