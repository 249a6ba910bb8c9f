//! Grows one kernel at a time from a graph's nodes, and keeps track of where each value is stored.

mod nodes;

use super::joining::Join;
use super::range::Ranges;
use super::{Fusion, Scope};
use crate::compile::builder::Builder;
use crate::compile::program::{
    Combine, Conv, Depth, EpilogueOp, FusedKernel, Layout, MAX_EPILOGUE_OPS, MainOp, PlanarInput, Tensor, Work,
};
use crate::domain::{PatchGrid, Shape, Sparse};
use crate::error::{Result, fail};
use crate::model::graph::Op;

pub struct Fuser<'a, 'model> {
    builder: &'a mut Builder<'model>,
    fusion: &'a Fusion<'a>,
    scope: Scope,
    /// The shape of each node as a whole field.
    shapes: Vec<Shape>,
    /// The tensors that hold each node's value now.
    places: Vec<Vec<Tensor>>,
    /// How many operands, not yet computed, name each node.
    uses: Vec<usize>,
    ranges: Ranges,
    /// Whether each node is stored planar because it has few channels.
    narrow: Vec<bool>,
    open: Option<Open>,
}

/// The kernel that can still grow, and the node whose value is at the end of its epilogue.
struct Open {
    name: String,
    fused: FusedKernel,
    value: usize,
}

impl<'a, 'model> Fuser<'a, 'model> {
    pub fn new(
        builder: &'a mut Builder<'model>,
        fusion: &'a Fusion<'a>,
        scope: Scope,
        shapes: Vec<Shape>,
        places: Vec<Vec<Tensor>>,
        uses: Vec<usize>,
        ranges: Ranges,
    ) -> Self {
        let narrow = match fusion.is_dense(scope) {
            true => builder.narrow_values(fusion.graph, &shapes),
            false => vec![false; shapes.len()],
        };
        Self { builder, fusion, scope, shapes, places, uses, ranges, narrow, open: None }
    }

    /// Copies each value that another tensor already holds into the one that is to store it.
    pub fn store_known_values(&mut self) -> Result<()> {
        for &(node, tensor) in &self.fusion.stores {
            if self.places[node].first().is_some_and(|&place| place != tensor) {
                self.reload(node, tensor.sparse)?;
                self.store(tensor)?;
            }
        }
        Ok(())
    }

    /// Computes a node and makes its stores. A convolution may have a `planar` input, or a `join`.
    pub fn take(&mut self, node: usize, planar: Option<PlanarInput>, join: Option<Join>) -> Result<()> {
        match (&self.fusion.graph[node].op, planar, join) {
            (Op::Conv(conv), Some(input), _) => {
                let layer = self.convolution(node, conv, input.fields[0]);
                self.convolve(node, conv, Conv { planar: Some(input), ..layer });
            }
            (Op::Conv(conv), None, Some(join)) => self.convolve_joined(node, conv, join)?,
            _ => self.compute(node)?,
        }
        let mut own_stores = self.fusion.stores.iter().filter(|store| store.0 == node);
        own_stores.try_for_each(|&(_, tensor)| self.store(tensor))
    }

    /// Computes node `index` by applying `op` to the value of node `running`.
    fn extend(&mut self, index: usize, running: usize, op: EpilogueOp) -> Result<()> {
        let fuses = self.builder.target.fuses;
        let storage = self.storage(index);
        // Room is kept for a store of the old value, the op, and a store of the new value.
        let joins = |open: &Open| {
            fuses && open.fused.tiles.storage() == storage && open.fused.epilogue.len() + 3 <= MAX_EPILOGUE_OPS
        };
        if self.is_open(running) && self.open.as_ref().is_some_and(joins) {
            let operands = self.fusion.graph[index].inputs.iter().filter(|&&input| input == running).count();
            if self.uses[running] > operands {
                self.place(running)?;
            }
        } else {
            let source = self.place(running)?;
            self.begin(index, MainOp::Concat(vec![source]));
        }
        match (self.epilogue().last_mut(), &op) {
            (Some(EpilogueOp::Channels(Combine::Add, sum)), EpilogueOp::Channels(Combine::Add, values)) => {
                sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
            }
            _ => self.epilogue().push(op),
        }
        self.opened().value = index;
        Ok(())
    }

    /// Writes the open kernel's value into a tensor from outside the graph.
    fn store(&mut self, target: Tensor) -> Result<()> {
        let Open { fused, value, .. } = self.opened();
        let cell_by_cell = matches!(&fused.main_op, MainOp::Concat(sources) if sources.len() == 1);
        let races = !cell_by_cell && fused.main_op.sources().iter().any(|source| source.buffer == target.buffer);
        let value = *value;
        let full = fused.epilogue.len() + 2 > MAX_EPILOGUE_OPS;
        if races || full || fused.tiles.storage() != target.sparse {
            self.reload(value, target.sparse)?;
        }
        self.epilogue().push(EpilogueOp::Store(target));
        self.places.iter_mut().for_each(|places| places.retain(|place| place.buffer != target.buffer));
        // The first place must serve every reader, so a narrower copy goes last.
        let serves_all = target.sparse == self.storage(value);
        let position = if serves_all { 0 } else { self.places[value].len() };
        self.places[value].insert(position, target);
        Ok(())
    }

    /// A tensor that holds the value of `node`. The open kernel's value is stored if none does yet.
    fn place(&mut self, node: usize) -> Result<Tensor> {
        match self.places[node].first() {
            Some(&place) => Ok(place),
            None if self.is_open(node) => Ok(self.spill(self.ranges.keeps_f32[node])),
            None => {
                let name = &self.fusion.graph[node].name;
                fail!(Model, "{name}: a coupled step reads this value after a later one has taken its place")
            }
        }
    }

    /// The input of `node`, in the node's own storage, and in the layout and precision that convolutions read.
    fn channels_last(&mut self, node: usize) -> Result<Tensor> {
        self.stored_as(self.fusion.graph[node].inputs[0], self.storage(node), true)
    }

    /// The value of `node` for an op that reads f32 where the range needs that, and otherwise wants it channels-last.
    fn most_precise(&mut self, node: usize, sparse: Option<Sparse>) -> Result<Tensor> {
        self.stored_as(node, sparse, !self.ranges.keeps_f32[node])
    }

    /// As [`Self::place`], but with this storage, and perhaps only if it is channels-last.
    fn stored_as(&mut self, node: usize, sparse: Option<Sparse>, channels_last: bool) -> Result<Tensor> {
        let keeps_f32 = self.ranges.keeps_f32[node];
        let suits = |place: &&Tensor| {
            place.sparse == sparse
                && if place.layout == Layout::Planar { !channels_last } else { channels_last || !keeps_f32 }
        };
        if let Some(&place) = self.places[node].iter().find(suits) {
            return Ok(place);
        }
        // A value that is kept in f32 is stored so first, and rounded from there.
        if keeps_f32 && channels_last || !(self.is_open(node) && self.opened().fused.tiles.storage() == sparse) {
            self.reload(node, sparse)?;
        }
        Ok(self.spill(keeps_f32 && !channels_last))
    }

    /// Opens a kernel with this storage that starts from the stored value of `node`.
    fn reload(&mut self, node: usize, sparse: Option<Sparse>) -> Result<()> {
        let source = self.place(node)?;
        self.begin_as(node, MainOp::Concat(vec![source]), sparse);
        Ok(())
    }

    /// Stores the open kernel's value in a new tensor.
    fn spill(&mut self, in_f32: bool) -> Tensor {
        let value = self.opened().value;
        let sparse = self.opened().fused.tiles.storage();
        let tensor = match in_f32 || self.narrow[value] {
            true => self.builder.unrounded(self.scope, self.shapes[value], sparse),
            false => self.builder.activation(self.scope, self.shapes[value], sparse),
        };
        self.epilogue().push(EpilogueOp::Store(tensor));
        self.places[value].push(tensor);
        tensor
    }

    fn begin(&mut self, index: usize, main_op: MainOp) {
        self.begin_as(index, main_op, self.storage(index));
    }

    fn begin_as(&mut self, index: usize, main_op: MainOp, sparse: Option<Sparse>) {
        self.close();
        let field = self.shapes[index];
        let shape = Shape { extent: sparse.map_or(field.extent, |storage| storage.extent()), ..field };
        let tiles = self.scope.tiles_for(sparse, self.fusion.reach(index));
        let fused = FusedKernel { tiles, shape, main_op, epilogue: Vec::new() };
        self.open = Some(Open { name: self.fusion.graph[index].name.clone(), fused, value: index });
    }

    pub fn close(&mut self) {
        let value = self.open.as_ref().map(|open| open.value);
        if let Some(value) = value.filter(|&value| self.uses[value] > 0 && self.places[value].is_empty()) {
            self.spill(self.ranges.keeps_f32[value]);
        }
        if let Some(Open { name, fused, .. }) = self.open.take() {
            self.builder.push(&name, Work::Fused(fused));
        }
    }

    fn storage(&self, node: usize) -> Option<Sparse> {
        self.fusion.storage(node)
    }

    /// The patches at a node's level, where a dense scope takes its depths from them.
    fn patches_of(&self, node: usize) -> Option<PatchGrid> {
        let Depth::OfPatch(grid) = self.scope.depth else { return None };
        grid.at_level(self.shapes[node].extent)
    }

    /// The axes of a node's input, and its own.
    fn sides(&self, node: usize) -> [&[usize]; 2] {
        [self.fusion.graph[node].inputs[0], node].map(|node| self.shapes[node].sides(self.builder.grid.len()))
    }

    fn is_open(&self, node: usize) -> bool {
        self.open.as_ref().is_some_and(|open| open.value == node)
    }

    fn opened(&mut self) -> &mut Open {
        self.open.as_mut().expect("a kernel is open")
    }

    fn epilogue(&mut self) -> &mut Vec<EpilogueOp> {
        &mut self.opened().fused.epilogue
    }
}
