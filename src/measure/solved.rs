//! The fixed, seeded test and validation sets of a model's equation. A large one is solved once, and then read from a
//! cache.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::cache;
use crate::data::{ArchivePath, DataFile, DataSet, INPUT_AND_TARGET, Needs, Purpose, SOLUTION, Selection};
use crate::domain::Array;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::equation::Equation;
use crate::pde::{Domain, Family, Problem};

/// No recipe may train on these seeds.
pub const SEED: u64 = 0x7E57_5EED;
const VALIDATION_SEED: u64 = 0x7E57_C405;

/// It is part of a cached set's name. Raise it with any change to a solver's results or to a family's problems.
const REVISION: u32 = 1;
const PAIRS_A_TRAJECTORY: usize = 3;
/// From this many cells a trajectory takes minutes, so only two are solved.
const HUGE_CELLS: usize = 1 << 21;
/// A smaller set is solved faster than it is worth keeping.
const MIN_CACHED_CELLS: usize = 1 << 16;

/// Rows are chosen on the validation set, which is half the size of the test set.
#[derive(Clone, Copy, PartialEq)]
pub enum Set {
    Test,
    Validation,
}

impl Set {
    /// Scales a count of the test set's pairs or trajectories to this set.
    pub fn share(self, count: usize) -> usize {
        if self == Self::Test { count } else { count.div_ceil(2) }
    }
}

struct Solving<'a> {
    model: &'a Model,
    family: &'static Family,
    domain: Domain,
}

impl<'a> Solving<'a> {
    fn new(model: &'a Model, equation: Equation) -> Result<Self> {
        let domain = Domain { grid: model.grid().to_vec(), length: equation.length_on(model.grid()), refinement: None };
        domain.check()?;
        Ok(Self { model, family: equation.family(), domain })
    }

    fn cells(&self) -> usize {
        self.domain.grid.iter().product()
    }

    fn problems(&self, set: Set, count: usize) -> Vec<Problem> {
        let seed = if set == Set::Test { SEED } else { VALIDATION_SEED };
        (0..count).map(|sample| self.family.draw(seed, sample, &self.domain.grid)).collect()
    }

    fn dt(&self) -> f64 {
        self.model.dt().unwrap_or(1.0)
    }

    fn arrays(&self, solution: Array, problems: &[Problem]) -> Result<Vec<(&'static str, Array)>> {
        let count = solution.shape()[0];
        let values = problems.iter().cycle().take(count).map(|problem| problem.parameter as f32);
        let name = self.family.equation.signature().parameter;
        Ok(vec![(SOLUTION, solution), (name, Array::new([count], values.collect())?)])
    }

    fn open(&self, file: DataFile) -> Result<DataSet> {
        DataSet::new(file, &Selection::default(), Some(&Needs::of(self.model)?), Purpose::Truth)
    }
}

/// Solves at most `most` of a set's trajectories, each for `steps` steps.
pub fn trajectories(model: &Model, equation: Equation, set: Set, most: usize, steps: usize) -> Result<DataSet> {
    let solving = Solving::new(model, equation)?;
    let problems = solving.problems(set, set.share(solving.family.test_trajectories.min(most)));
    if solving.family.target_channels().is_some() {
        let pair = solving.family.solve_targets(&problems, &solving.domain, &|| ())?;
        return solving.open(DataFile::holding("the test set", INPUT_AND_TARGET.into_iter().zip(pair).collect()));
    }
    let solution = solving.family.solve(&problems, &solving.domain, (solving.dt(), steps), &|| ())?;
    solving.open(DataFile::holding("the test set", solving.arrays(solution, &problems)?))
}

/// Pairs of frames from trajectories that are too large to hold whole. Each is a sample of two frames.
pub struct SpreadPairs {
    pub data: DataSet,
    /// Pair j comes from trajectory j modulo this.
    pub trajectories: usize,
    pub warning: Option<String>,
}

impl SpreadPairs {
    /// The pairs' times are spread evenly over the trajectories' length, since early frames have few fronts.
    pub fn new(model: &Model, equation: Equation, set: Set, wanted: Option<usize>) -> Result<Self> {
        let solving = Solving::new(model, equation)?;
        let frames = solving.family.frames.on(model.grid());
        let most = if solving.cells() < HUGE_CELLS { solving.family.test_trajectories } else { 2 };
        let count = set.share(wanted.unwrap_or(PAIRS_A_TRAJECTORY * most).min(most * frames));
        let trajectories = set.share(most).min(count);

        let name = equation.signature().name;
        let side = model.grid();
        let dt = solving.dt();
        let sides = Vec::from_iter(side.iter().map(usize::to_string)).join("x");
        let folder = if set == Set::Test { "test-sets" } else { "validation-sets" };
        let file = format!("{folder}/{name}-{sides}-dt{dt}-pairs{count}-r{REVISION}.npz");
        let cache: Option<PathBuf> =
            cache::folder().filter(|_| solving.cells() >= MIN_CACHED_CELLS).map(|folder| folder.join(file));
        if let Some(data) = cache.as_ref().and_then(|path| solving.open(DataFile::open(path).ok()?).ok()) {
            return Ok(Self { data, trajectories, warning: None });
        }

        let problems = solving.problems(set, trajectories);
        let starts = Vec::from_iter((0..count).map(|pair| (2 * pair + 1) * frames / (2 * count)));
        let arrays = solving.arrays(solve_pairs(&solving, &problems, &starts)?, &problems)?;
        let refusal = cache.and_then(|path| keep(&path, &arrays).err());
        Ok(Self {
            data: solving.open(DataFile::holding("the test set", arrays))?,
            trajectories,
            warning: refusal.map(|cause| format!("the test set will be solved again next time: {cause}")),
        })
    }
}

/// `starts` rises, and its entries go to the problems in turn.
fn solve_pairs(solving: &Solving<'_>, problems: &[Problem], starts: &[usize]) -> Result<Array> {
    let size = problems[0].initial.len();
    let mut pairs = Array::zeros([&[starts.len(), 2, size / solving.cells()], solving.model.grid()].concat())?;
    let mut wanted = Vec::from_iter(problems.iter().map(|_| Vec::new()));
    for (index, (pair, &start)) in pairs.values_mut().chunks_mut(2 * size).zip(starts).enumerate() {
        wanted[index % problems.len()].extend((start..).zip(pair.chunks_mut(size)));
    }
    wanted.into_par_iter().zip(problems).try_for_each(|(frames, problem)| {
        solving.family.solve_frames(problem, &solving.domain, solving.dt(), frames, &|| ())
    })?;
    Ok(pairs)
}

fn keep(path: &Path, arrays: &[(&str, Array)]) -> Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(Error::io(path))?;
    ArchivePath::new(path, &[])?
        .write(|archive| arrays.iter().try_for_each(|(name, array)| archive.add(name, array.shape(), array.values())))
}
