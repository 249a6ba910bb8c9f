//! The ways of predicting that a benchmark sets side by side.

use std::borrow::Cow;
use std::fmt;

use super::test_set::TestSet;
use crate::adapt::policy::Policy;
use crate::compile::Batching;
use crate::domain::Array;
use crate::engine::Request;
use crate::error::Result;
use crate::model::Model;

#[derive(Clone, Copy, Debug)]
pub enum Workload<'a> {
    Uniform(usize),
    /// Every isolated window at one depth.
    UniformOnWindows(usize),
    Adaptive(f64),
    Tolerance(f64),
    /// `[sample, *patches]`, repeated to fill the batch.
    Given(&'a Array<u32>),
}

#[derive(Clone, Copy, Debug)]
pub struct Contender<'a> {
    pub workload: Workload<'a>,
    pub batching: Batching,
    pub no_graph: bool,
    pub policy: Policy,
    /// Its place among the benchmark's engines. The first has the model itself, and the others its rivals.
    pub engine: usize,
}

impl<'a> From<Workload<'a>> for Contender<'a> {
    fn from(workload: Workload<'a>) -> Self {
        Self { workload, batching: Batching::Packed, no_graph: false, policy: Policy::Learned, engine: 0 }
    }
}

impl<'a> Contender<'a> {
    /// The slower ways to the same result, slowest first. Only a GPU has graphs, and only coupled patches a mask.
    pub fn ablations(self, coupled: bool, graphs: bool) -> impl Iterator<Item = Self> {
        let batchings = [(Batching::MaskedDense, coupled), (Batching::ByDepth, true), (Batching::Packed, graphs)];
        batchings.into_iter().filter(|&(_, applies)| applies).map(move |(batching, _)| Self {
            batching,
            no_graph: graphs,
            ..self
        })
    }

    pub fn is_ablation(&self) -> bool {
        self.no_graph || self.batching != Batching::Packed
    }

    pub fn on<'b>(self, model: &Model, batch: &'b TestSet) -> Result<Entry<'b>>
    where
        'a: 'b,
    {
        let depths = match self.workload {
            Workload::UniformOnWindows(depth) => {
                Some(Array::<u32>::zeros(model.patch_shape(batch.inputs.shape()))?.map(|_| depth as u32))
            }
            Workload::Given(depths) => Some(depths.take_rows((0..batch.samples()).map(|row| row % depths.shape()[0]))),
            Workload::Uniform(_) | Workload::Adaptive(_) | Workload::Tolerance(_) => None,
        };
        Ok(Entry { contender: self, batch: batch.for_model(model)?, depths })
    }
}

impl fmt::Display for Contender<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.workload {
            Workload::Uniform(depth) => write!(formatter, "uniform K={depth}"),
            Workload::UniformOnWindows(depth) => write!(formatter, "windows K={depth}"),
            Workload::Adaptive(budget) if self.policy != Policy::Learned => {
                write!(formatter, "{} b={budget}", self.policy)
            }
            Workload::Adaptive(budget) => write!(formatter, "adaptive b={budget}"),
            Workload::Tolerance(tolerance) => write!(formatter, "tolerance {tolerance}"),
            Workload::Given(_) => write!(formatter, "given depths"),
        }?;
        formatter.write_str(match self.batching {
            Batching::MaskedDense => ", masked dense",
            Batching::ByDepth => ", a batch per depth",
            Batching::Packed if self.no_graph => ", packed, no graph",
            Batching::Packed => "",
        })
    }
}

/// A contender with one batch.
pub struct Entry<'a> {
    pub contender: Contender<'a>,
    batch: Cow<'a, TestSet>,
    depths: Option<Array<u32>>,
}

impl Entry<'_> {
    pub fn request(&self, seed: u64) -> Request<'_> {
        let request = self.batch.request().seed(seed).batching(self.contender.batching);
        match self.contender.workload {
            Workload::Uniform(depth) => request.uniform(depth),
            Workload::Adaptive(budget) => request.budget(budget).policy(self.contender.policy),
            Workload::Tolerance(tolerance) => request.tolerance(tolerance),
            Workload::UniformOnWindows(_) | Workload::Given(_) => self.depths.iter().fold(request, Request::depths),
        }
    }
}
