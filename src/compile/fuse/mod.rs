//! Turns a graph into kernels.
//!
//! Nodes are taken in order. A layer, a norm, a pool or a concatenation opens a kernel. A cell-wise node
//! that takes the open kernel's latest value joins that kernel's epilogue. A value is stored only if something else
//! needs it, so one convolution can write both a sum and the next layer's activated input.

mod fuser;
mod joining;
mod narrow;
mod range;
mod stacking;

use self::fuser::Fuser;
use self::joining::{Join, join_of};
use self::range::Ranges;
pub use self::stacking::place_channel_runs;
use super::builder::Builder;
use super::program::{Depth, EpilogueOp, FusedKernel, MainOp, PlanarInput, Tensor, Tiles, Trim, Work};
use super::storage::Placement;
use crate::adapt::rings::rings_for;
use crate::domain::{Extent, NO_MARGIN, Shape, Sparse};
use crate::error::Result;
use crate::model::graph::{self, Node, Op, Source};
use crate::model::padding;

/// Where a graph runs.
#[derive(Clone, Copy)]
pub struct Scope {
    /// The tiles of the values that are not sparse.
    pub tiles: Tiles,
    /// The samples, or windows, that those have room for.
    pub capacity: usize,
    /// The slots of the sparse values. It is 0 where every value is dense.
    pub slots: usize,
    /// Whether sparse values are computed in their margins too.
    pub ring: bool,
    /// Set where the cells round the active patches have slots of their own.
    pub rings: Option<Rings>,
    /// Whether dense values are stored as planar f32, rather than in the precision of the networks.
    pub keeps_f32: bool,
    pub step: usize,
    pub depth: Depth,
}

/// The lists of a stage's schedule. See [`crate::adapt::rings`].
#[derive(Clone, Copy)]
pub struct Rings {
    /// The list of the seeds. Each list before it has one more ring.
    pub seeds: usize,
    pub trims: bool,
}

impl Scope {
    pub fn dense(samples: usize) -> Self {
        let tiles = Tiles::Dense { samples };
        Self {
            tiles,
            capacity: samples,
            slots: 0,
            ring: false,
            rings: None,
            keeps_f32: false,
            step: 0,
            depth: Depth::Uniform(0),
        }
    }

    /// Whether dense kernels compute resting patches too, and so keep their masks.
    pub fn masks(&self) -> bool {
        matches!(self.depth, Depth::OfPatch(_))
    }

    /// The list that holds a sparse value of this reach.
    fn list_for(&self, storage: Sparse, reach: Extent) -> usize {
        // A value that a layer reads from the fields itself may reach past the outermost list, and is never computed.
        self.rings.map_or(self.step, |rings| rings.seeds.saturating_sub(rings_for(storage.grid, reach)))
    }

    fn tiles_for(&self, sparse: Option<Sparse>, reach: Extent) -> Tiles {
        let trims = self.rings.filter(|rings| rings.trims && reach != NO_MARGIN);
        let on_slots = |storage: Sparse| Tiles::Patches {
            step: self.list_for(storage, reach),
            storage,
            trim: trims.map(|rings| Trim { seeds: rings.seeds, reach }),
            ring: self.ring && storage.extent() != storage.grid.patch,
        };
        sparse.map_or(self.tiles, on_slots)
    }
}

/// A graph, and how its nodes relate to tensors outside it.
#[derive(Clone, Default)]
pub struct Fusion<'a> {
    pub graph: &'a [Node],
    pub bindings: &'a [(Source, Tensor)],
    /// Values that tensors already hold.
    pub known: Vec<(usize, Tensor)>,
    /// Values to write into tensors, each as soon as it is computed.
    pub stores: Vec<(usize, Tensor)>,
    /// The convolutions whose source is zero on resting patches.
    pub zero_at_rest: Vec<usize>,
    /// Where each node lives. Without any, all are dense.
    pub placements: Vec<Placement>,
}

impl Fusion<'_> {
    /// Whether every value is computed on whole samples, and stored as the target likes.
    fn is_dense(&self, scope: Scope) -> bool {
        matches!(scope.tiles, Tiles::Dense { .. }) && self.placements.is_empty() && !scope.keeps_f32
    }

    fn reach(&self, node: usize) -> Extent {
        self.placements.get(node).map_or(NO_MARGIN, |placement| placement.reach)
    }

    /// The storage that a node is computed in.
    fn storage(&self, node: usize) -> Option<Sparse> {
        self.placements.get(node).filter(|placement| !placement.dense)?.storage
    }
}

impl Builder<'_> {
    /// Computes a graph's output into `output`.
    pub fn run(&mut self, graph: &[Node], bindings: &[(Source, Tensor)], scope: Scope, output: Tensor) -> Result<()> {
        let graph = &graph::pruned(&padding::folded(graph));
        self.fuse(&Fusion { graph, bindings, stores: vec![(graph.len() - 1, output)], ..Fusion::default() }, scope)
    }

    /// Copies a field, and returns the copy.
    pub fn copy(&mut self, source: Tensor, target: Tensor, samples: usize) -> Tensor {
        let main_op = MainOp::Concat(vec![source]);
        let epilogue = vec![EpilogueOp::Store(target)];
        self.push(
            "copy",
            Work::Fused(FusedKernel { tiles: Tiles::Dense { samples }, shape: source.shape, main_op, epilogue }),
        );
        target
    }

    pub fn fuse(&mut self, fusion: &Fusion<'_>, scope: Scope) -> Result<()> {
        let shapes = self.shapes(fusion.graph, fusion.bindings)?;
        let mut places = vec![Vec::new(); fusion.graph.len()];
        fusion.known.iter().for_each(|&(node, tensor)| places[node].push(tensor));
        for (node, place) in fusion.graph.iter().zip(&mut places) {
            place.extend(
                fusion.bindings.iter().filter(|(source, _)| node.op == Op::Input(*source)).map(|bound| bound.1),
            );
        }
        place_channel_runs(fusion.graph, &mut places, &fusion.stores);
        if self.target.reads_planar {
            self.place_stacked_parameters(fusion, &shapes, &mut places, scope)?;
        }
        let mut planar = self.planar_inputs(fusion, &places, scope);
        let ranges = Ranges::of(fusion.graph, &self.model.weights, self.target.activation_bytes);
        let mut joins = self.joins(fusion, &shapes, &planar, &ranges, scope);
        let graph = reading_parts(fusion.graph, &joins);
        let fusion = &Fusion { graph: &graph, ..fusion.clone() };
        let needs_no_input = |node: usize| !places[node].is_empty() || planar[node].is_some();
        let needed = graph::needed(fusion.graph, fusion.stores.iter().map(|store| store.0), needs_no_input);
        let mut computed = Vec::from_iter((0..needed.len()).filter(|&node| needed[node] && places[node].is_empty()));
        let goes_first = embeds_parameters(fusion);
        computed.sort_by_key(|&node| !goes_first[node]);
        let mut uses = vec![0; fusion.graph.len()];
        for &node in computed.iter().filter(|&&node| fusion.graph[node].op != Op::Zeros && planar[node].is_none()) {
            fusion.graph[node].inputs.iter().for_each(|&input| uses[input] += 1);
        }

        let mut fuser = Fuser::new(self, fusion, scope, shapes, places, uses, ranges);
        fuser.store_known_values()?;
        for node in computed {
            fuser.take(node, planar[node].take(), joins[node].take())?;
        }
        fuser.close();
        Ok(())
    }

    /// For each node, what it takes over if it is a convolution. It then reads the parts later than the graph says, so
    /// the graph may overwrite no tensor before its end.
    fn joins(
        &self,
        fusion: &Fusion<'_>,
        shapes: &[Shape],
        planar: &[Option<PlanarInput>],
        ranges: &Ranges,
        scope: Scope,
    ) -> Vec<Option<Join>> {
        let can =
            self.target.joins_inputs && fusion.is_dense(scope) && fusion.known.is_empty() && fusion.stores.len() == 1;
        let join = |node: usize| join_of(fusion.graph, shapes, &self.model.weights, self.target.channel_multiple, node);
        let suits = |node: usize, join: &Join| {
            let needs_f32 = join.norm.is_some() && join.parts.iter().any(|&part| ranges.keeps_f32[part]);
            can && planar[node].is_none() && ranges.factors[node].inputs.is_none() && !needs_f32
        };
        (0..fusion.graph.len()).map(|node| join(node).filter(|join| suits(node, join))).collect()
    }
}

/// The graph in which each convolution that joins its input has the parts as its operands.
fn reading_parts(graph: &[Node], joins: &[Option<Join>]) -> Vec<Node> {
    let mut graph = graph.to_vec();
    for (node, join) in graph.iter_mut().zip(joins) {
        if let Some(join) = join {
            node.inputs.clone_from(&join.parts);
        }
    }
    graph
}

/// For each node, whether it is a hidden value of the parameters alone. Side by side, a GPU runs those in one launch.
fn embeds_parameters(fusion: &Fusion<'_>) -> Vec<bool> {
    let mut found: Vec<bool> = Vec::with_capacity(fusion.graph.len());
    for (index, Node { op, inputs, .. }) in fusion.graph.iter().enumerate() {
        let is_derived = !inputs.is_empty() && inputs.iter().all(|&input| found[input]);
        let is_stored = fusion.stores.iter().any(|store| store.0 == index);
        found.push(!is_stored && (*op == Op::Input(Source::Params) || is_derived));
    }
    found
}
