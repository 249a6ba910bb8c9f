//! A chain of narrow convolutions, computed row by row, so that the values between them stay in a thread's cache.
//!
//! A thread takes a band of a sample's rows. It holds each row as one line for each channel, and only for as long as a
//! later step reads it. A vector is a stretch of a line and the weights are broadcast, so no channel is padded. The
//! rows that two bands both read are computed by both.
//!
//! A row's result does not depend on the bands, and so not on the threads.

mod band;
mod copies;
mod direct;
mod graph;
mod layer;
mod panels;
mod piece;
mod rows;
mod squares;
mod window;

use pulp::{Simd, WithSimd};

use self::band::{Band, Step};
use self::graph::{Graph, Node};
use super::arena::Memory;
use super::fetch::Fetcher;
use super::parallel_for;
use super::pool::Stop;
use super::scratch::Scratch;
use super::simd::Isa;
use crate::compile::program::{FusedKernel, Tensor, Tiles};
use crate::error::Result;

/// A band has at least this many rows of the chain's coarsest value.
const MIN_BAND_ROWS: usize = 4;

pub struct Plan {
    graph: Graph,
    samples: usize,
    /// Those of one sample.
    bands: Vec<Band>,
    sample_flops: usize,
}

impl Plan {
    /// Of the tensors that the `layers` store, only those in `writes` reach memory.
    pub fn new(layers: &[FusedKernel], writes: &[Tensor], isa: Isa, threads: usize) -> Result<Self> {
        let Tiles::Dense { samples } = layers[0].tiles else { unreachable!("a chain is dense") };
        let graph = Graph::new(layers, writes, isa)?;
        let most = graph.layers().map(|layer| layer.window.output_rows() / MIN_BAND_ROWS).fold(threads, usize::min);
        let time = |count: usize| (samples * count).div_ceil(threads) as f64 / count as f64;
        // Each further band computes some rows again, so it must win more than a little.
        let count = (2..=most).fold(1, |best, count| if time(count) < 0.85 * time(best) { count } else { best });
        let bands = Vec::from_iter((0..count).map(|index| Band::new(&graph, index, count)));
        let steps = bands.iter().flat_map(|band| &band.steps);
        let sample_flops = steps.filter_map(|step| graph.nodes[step.node].layer()).map(|layer| layer.step_flops).sum();
        Ok(Self { graph, samples, bands, sample_flops })
    }

    pub fn flops(&self) -> u64 {
        self.samples as u64 * self.sample_flops as u64
    }

    pub fn scratch_floats(&self) -> usize {
        self.graph.work_floats + self.bands.iter().map(|band| band.floats).fold(0, usize::max)
    }
}

pub fn run(isa: Isa, memory: &Memory<'_>, plan: &Plan, scratch: &Scratch) {
    let Plan { graph, bands, .. } = plan;
    let stop = &Stop::of_this_run();
    parallel_for(plan.samples * bands.len(), plan.sample_flops / bands.len(), &|item| {
        let band = &bands[item % bands.len()];
        isa.dispatch(Item { memory, graph, band, sample: item / bands.len(), stop, scratch: &mut scratch.own() });
    });
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    graph: &'a Graph,
    band: &'a Band,
    sample: usize,
    stop: &'a Stop,
    scratch: &'a mut [f32],
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { memory, graph, band, sample, stop, scratch } = self;
        let (work, rows) = scratch.split_at_mut(graph.work_floats);
        rows[..graph.longest_row].fill(0.0);
        let fetcher = &mut Fetcher::new();
        for (position, step) in band.steps.iter().enumerate().take_while(|_| !stop.is_asked()) {
            let places = &band.places[step.places.clone()];
            let row = [sample, step.index];
            match &graph.nodes[step.node] {
                Node::Import(import) => import.run(simd, memory, row, &mut rows[places[0]..]),
                Node::Export(export) => export.run(simd, memory, row, &rows[places[0]..]),
                Node::Split(split) => split.run(simd, rows, [places[0], places[1]]),
                Node::Layer(layer) => {
                    fetch_copies(fetcher, memory, graph, sample, &band.steps[position + 1..]);
                    layer.run(simd, rows, places, work, fetcher);
                }
            }
        }
    }
}

/// Asks for the memory that the `steps` read and write before the first layer among them.
fn fetch_copies(fetcher: &mut Fetcher, memory: &Memory<'_>, graph: &Graph, sample: usize, steps: &[Step]) {
    fetcher.clear();
    for step in steps {
        match &graph.nodes[step.node] {
            Node::Import(import) => import.fetch(fetcher, memory, [sample, step.index]),
            Node::Export(export) => export.fetch(fetcher, memory, [sample, step.index]),
            Node::Split(_) => {}
            Node::Layer(_) => return,
        }
    }
}
