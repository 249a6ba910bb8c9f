//! Turns a graph into kernels.
//!
//! Nodes are taken in order. A layer, a norm, a pool or a concatenation opens a kernel. A cell-wise node
//! that takes the open kernel's latest value joins that kernel's chain. A value is stored only if something else
//! needs it, so one convolution can write both a sum and the next layer's activated input.

use super::builder::Builder;
use super::program::{
    Combine, Conv, Depth, DepthConv, Head, LayerNorm, Layout, MOST_STAGES, Map, Norm, Resample, Stage, Tensor, Tiles,
    Work,
};
use crate::domain::{Extent, ONE_CELL, Shape, lift};
use crate::error::{Result, fail};
use crate::model::graph::{self, Binary, Node, Op, PadMode, Source};
use crate::model::shape::{ConvGeometry, Form};

/// Where a graph runs.
#[derive(Clone, Copy)]
pub struct Scope {
    pub tiles: Tiles,
    /// The samples, or windows, that its tensors have room for.
    pub capacity: usize,
    pub step: usize,
    pub depth: Depth,
}

impl Scope {
    pub fn dense(samples: usize) -> Self {
        Self { tiles: Tiles::Dense { samples }, capacity: samples, step: 0, depth: Depth::Uniform(0) }
    }
}

/// A graph, and how its nodes relate to tensors outside it.
#[derive(Default)]
pub struct Job<'a> {
    pub graph: &'a [Node],
    pub bindings: &'a [(Source, Tensor)],
    /// Values that tensors already hold.
    pub known: Vec<(usize, Tensor)>,
    /// Values to write into tensors, each as soon as it is computed.
    pub stores: Vec<(usize, Tensor)>,
    /// The convolutions whose source is zero on resting patches.
    pub zero_at_rest: Vec<usize>,
    /// How far past the active patches each node is needed. Empty means nowhere.
    pub margins: Vec<Extent>,
}

impl Builder<'_> {
    /// Computes a graph's output into `output`.
    pub fn run(&mut self, graph: &[Node], bindings: &[(Source, Tensor)], scope: Scope, output: Tensor) -> Result<()> {
        self.fuse(&Job { graph, bindings, stores: vec![(graph.len() - 1, output)], ..Job::default() }, scope)
    }

    /// Copies a field, and returns the copy.
    pub fn copy(&mut self, source: Tensor, target: Tensor, samples: usize) -> Tensor {
        let (head, chain) = (Head::Concat(vec![source]), vec![Stage::Store(target)]);
        self.push("copy", Work::Map(Map { tiles: Tiles::Dense { samples }, shape: source.shape, head, chain }));
        target
    }

    pub fn fuse(&mut self, job: &Job<'_>, scope: Scope) -> Result<()> {
        let forms = self.forms(job.graph, job.bindings)?;
        let shapes = forms.iter().map(Form::shape).collect();
        let mut places = vec![Vec::new(); job.graph.len()];
        job.known.iter().for_each(|&(node, tensor)| places[node].push(tensor));
        for (node, place) in job.graph.iter().zip(&mut places) {
            place.extend(job.bindings.iter().filter(|(source, _)| node.op == Op::Input(*source)).map(|bound| bound.1));
        }
        let needed = graph::needed(job.graph, job.stores.iter().map(|store| store.0), |node| !places[node].is_empty());
        let computed: Vec<usize> = (0..needed.len()).filter(|&node| needed[node] && places[node].is_empty()).collect();
        let mut uses = vec![0; job.graph.len()];
        for &node in computed.iter().filter(|&&node| job.graph[node].op != Op::Zeros) {
            job.graph[node].inputs.iter().for_each(|&input| uses[input] += 1);
        }

        let mut fuser = Fuser { builder: self, job, scope, forms, shapes, places, uses, open: None };
        for &(node, tensor) in &job.stores {
            if fuser.places[node].first().is_some_and(|&place| place != tensor) {
                fuser.reload(node)?;
                fuser.store(tensor)?;
            }
        }
        for node in computed {
            fuser.compute(node)?;
            for &(_, tensor) in job.stores.iter().filter(|store| store.0 == node) {
                fuser.store(tensor)?;
            }
        }
        fuser.close();
        Ok(())
    }
}

struct Fuser<'a, 'model> {
    builder: &'a mut Builder<'model>,
    job: &'a Job<'a>,
    scope: Scope,
    forms: Vec<Form>,
    shapes: Vec<Shape>,
    /// The tensors that hold each node's value now.
    places: Vec<Vec<Tensor>>,
    /// How many operands, not yet computed, name each node.
    uses: Vec<usize>,
    open: Option<Open>,
}

/// The kernel that can still grow, and the node whose value is at the end of its chain.
struct Open {
    name: String,
    map: Map,
    value: usize,
}

impl Fuser<'_, '_> {
    fn compute(&mut self, index: usize) -> Result<()> {
        let Node { name, op, inputs } = &self.job.graph[index];
        let weights = &self.builder.model.weights;
        match op {
            Op::Input(_) => unreachable!("inputs are bound"),
            Op::Mask => self.extend(index, inputs[0], Stage::Mask(self.scope.step))?,
            Op::Zeros => {
                self.begin(index, Head::Concat(Vec::new()));
                return Ok(());
            }
            Op::Concat | Op::CheckGrid(_) => {
                let sources = inputs.iter().map(|&input| self.place(input)).collect::<Result<_>>()?;
                self.begin(index, Head::Concat(sources));
            }
            Op::Select(channels) => {
                let source = self.place(inputs[0])?;
                self.begin(index, Head::Select { source, channels: channels.clone() });
            }
            Op::Pad { before, mode, .. } => {
                // A window is no torus, for a pad as for a convolution.
                let walled = *mode == PadMode::Circular && matches!(self.scope.tiles, Tiles::Windows { .. });
                let (source, mode) = (self.place(inputs[0])?, if walled { PadMode::Zeros } else { *mode });
                self.begin(index, Head::Resample(Resample::padding(source, self.sides(index), before, mode)));
            }
            Op::Resize { mode, .. } => {
                let source = self.place(inputs[0])?;
                self.begin(index, Head::Resample(Resample::resizing(source, self.sides(index), *mode)));
            }
            Op::Conv(conv) => self.convolve(index, conv)?,
            Op::DepthConv { weight, bias } => {
                let (weight, bias) = (weights[weight].clone(), weights[bias].clone());
                let source = self.channels_last(inputs[0])?;
                self.begin(index, Head::DepthConv(DepthConv { source, weight, bias, depth: self.scope.depth }));
            }
            Op::Pool { kind, size, .. } => {
                let source = self.place(inputs[0])?;
                self.begin(index, Head::Pool { source, kind: *kind, size: lift(size, 1) });
            }
            Op::GroupNorm { groups, epsilon, weight, bias } => {
                let (weight, bias) = (weights[weight].clone(), weights[bias].clone());
                let source = self.channels_last(inputs[0])?;
                self.begin(index, Head::Norm(Norm { source, groups: *groups, epsilon: *epsilon, weight, bias }));
            }
            &Op::LayerNorm { epsilon } => {
                let source = self.channels_last(inputs[0])?;
                self.begin(index, Head::LayerNorm(LayerNorm { source, centred: true, epsilon, floor: 0.0 }));
            }
            &Op::RmsNorm { epsilon, floor } => {
                let source = self.channels_last(inputs[0])?;
                self.begin(index, Head::LayerNorm(LayerNorm { source, centred: false, epsilon, floor }));
            }
            &Op::Attention { heads } => {
                let source = self.channels_last(inputs[0])?;
                self.begin(index, Head::Attention { source, heads });
            }
            Op::Spectral { weight, bypass } => {
                let source = self.channels_last(inputs[0])?;
                self.close();
                let input = (source, self.forms[index].sides.as_slice());
                let head = self.builder.spectral(name, (weight, bypass.as_deref()), input, self.scope);
                self.begin(index, head);
            }
            Op::CellShift(name) => {
                self.extend(index, inputs[0], self.builder.constant_field(&self.forms[index], name))?
            }
            Op::Ramp { weight, closed } => {
                self.extend(index, inputs[0], self.builder.ramp(&self.forms[index], weight, *closed))?;
            }
            Op::Unary(function) => self.extend(index, inputs[0], Stage::Unary(*function))?,
            Op::Scale(name) => self.extend(index, inputs[0], self.constants(index, Combine::Multiply, name, 0))?,
            Op::Shift(name) => self.extend(index, inputs[0], self.constants(index, Combine::Add, name, 0))?,
            Op::StepBias(name) => {
                self.extend(index, inputs[0], self.constants(index, Combine::Add, name, self.scope.step))?;
            }
            Op::Binary(binary) => {
                let fits = |input: usize| self.shapes[input] == self.shapes[index];
                let swapped = fits(inputs[1]) && (!fits(inputs[0]) || self.is_open(inputs[1]));
                let (running, other) = if swapped { (inputs[1], inputs[0]) } else { (inputs[0], inputs[1]) };
                let combine = match binary {
                    Binary::Add => Combine::Add,
                    Binary::Mul => Combine::Multiply,
                    Binary::Sub if swapped => Combine::SubtractFrom,
                    Binary::Sub => Combine::Subtract,
                };
                let other = self.place(other)?;
                self.extend(index, running, Stage::Tensor(combine, other))?;
            }
        }
        inputs.iter().for_each(|&input| self.uses[input] -= 1);
        Ok(())
    }

    fn convolve(&mut self, index: usize, conv: &graph::Conv) -> Result<()> {
        let weights = &self.builder.model.weights;
        let mut geometry = ConvGeometry::of(conv, weights);
        if matches!(self.scope.tiles, Tiles::Windows { .. }) {
            geometry.periodic = [false; 2];
        }
        let sparse = matches!(self.scope.tiles, Tiles::Patches { .. });
        let head = Conv {
            weight_name: conv.weight.clone(),
            weight: weights[&conv.weight].clone(),
            geometry,
            zero_at_rest: (sparse && self.job.zero_at_rest.contains(&index)).then_some(self.scope.step),
            only_depth: None,
            source: self.channels_last(self.job.graph[index].inputs[0])?,
        };
        self.begin(index, Head::Conv(head));
        let bias = conv.bias.as_ref().map(|bias| self.constants(index, Combine::Add, bias, 0));
        self.chain().extend(bias);
        Ok(())
    }

    fn constants(&self, index: usize, combine: Combine, name: &str, row: usize) -> Stage {
        self.builder.constants(&self.forms[index], combine, name, row)
    }

    /// Computes node `index` by applying `stage` to the value of node `running`.
    fn extend(&mut self, index: usize, running: usize, stage: Stage) -> Result<()> {
        let (fuses, tiles) = (self.builder.target.fuses, self.tiles(index));
        // Room is kept for a store of the old value, the stage, and a store of the new value.
        let joins = |open: &Open| fuses && open.map.tiles == tiles && open.map.chain.len() + 3 <= MOST_STAGES;
        if self.is_open(running) && self.open.as_ref().is_some_and(joins) {
            let operands = self.job.graph[index].inputs.iter().filter(|&&input| input == running).count();
            if self.uses[running] > operands {
                self.place(running)?;
            }
        } else {
            let source = self.place(running)?;
            self.begin(index, Head::Concat(vec![source]));
        }
        match (self.chain().last_mut(), &stage) {
            (Some(Stage::Channels(Combine::Add, sum)), Stage::Channels(Combine::Add, values)) => {
                sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
            }
            _ => self.chain().push(stage),
        }
        self.opened().value = index;
        Ok(())
    }

    /// Writes the open kernel's value into a tensor from outside the graph.
    fn store(&mut self, target: Tensor) -> Result<()> {
        let Open { map, value, .. } = self.opened();
        let cell_by_cell = matches!(&map.head, Head::Concat(sources) if sources.len() == 1);
        let races = !cell_by_cell && map.head.sources().iter().any(|source| source.buffer == target.buffer);
        let (value, full) = (*value, map.chain.len() + 2 > MOST_STAGES);
        if races || full {
            self.reload(value)?;
        }
        self.chain().push(Stage::Store(target));
        self.places.iter_mut().for_each(|places| places.retain(|place| place.buffer != target.buffer));
        self.places[value].insert(0, target);
        Ok(())
    }

    /// A tensor that holds the value of `node`. The open kernel's value is stored if none does yet.
    fn place(&mut self, node: usize) -> Result<Tensor> {
        match self.places[node].first() {
            Some(&place) => Ok(place),
            None if self.is_open(node) => Ok(self.spill()),
            None => {
                let name = &self.job.graph[node].name;
                fail!(Model, "{name}: a coupled step reads this value after a later one has taken its place")
            }
        }
    }

    /// As [`Self::place`], but in the layout and precision that convolutions read.
    fn channels_last(&mut self, node: usize) -> Result<Tensor> {
        if let Some(&place) = self.places[node].iter().find(|place| place.layout != Layout::Planar) {
            return Ok(place);
        }
        if !self.is_open(node) {
            self.reload(node)?;
        }
        Ok(self.spill())
    }

    /// Opens a kernel that starts from the stored value of `node`.
    fn reload(&mut self, node: usize) -> Result<()> {
        let source = self.place(node)?;
        self.begin(node, Head::Concat(vec![source]));
        Ok(())
    }

    /// Stores the open kernel's value in a new tensor.
    fn spill(&mut self) -> Tensor {
        let value = self.opened().value;
        let tensor = self.builder.channels_last(self.scope.capacity, self.shapes[value]);
        self.chain().push(Stage::Store(tensor));
        self.places[value].push(tensor);
        tensor
    }

    fn begin(&mut self, index: usize, head: Head) {
        self.close();
        let map = Map { tiles: self.tiles(index), shape: self.shapes[index], head, chain: Vec::new() };
        self.open = Some(Open { name: self.job.graph[index].name.clone(), map, value: index });
    }

    fn close(&mut self) {
        if self.open.as_ref().is_some_and(|open| self.uses[open.value] > 0 && self.places[open.value].is_empty()) {
            self.spill();
        }
        if let Some(Open { name, map, .. }) = self.open.take() {
            self.builder.push(&name, Work::Map(map));
        }
    }

    fn tiles(&self, node: usize) -> Tiles {
        match self.scope.tiles {
            Tiles::Patches { .. } if self.shapes[node].extent == ONE_CELL => {
                Tiles::Dense { samples: self.scope.capacity }
            }
            Tiles::Patches { step, .. } => {
                Tiles::Patches { step, margin: self.job.margins.get(node).copied().unwrap_or_default() }
            }
            tiles => tiles,
        }
    }

    /// Of a node's input, and its own.
    fn sides(&self, node: usize) -> [&[usize]; 2] {
        [self.job.graph[node].inputs[0], node].map(|node| self.forms[node].sides.as_slice())
    }

    fn is_open(&self, node: usize) -> bool {
        self.open.as_ref().is_some_and(|open| open.value == node)
    }

    fn opened(&mut self) -> &mut Open {
        self.open.as_mut().expect("a kernel is open")
    }

    fn chain(&mut self) -> &mut Vec<Stage> {
        &mut self.opened().map.chain
    }
}
