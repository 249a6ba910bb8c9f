//! The steps that compute one band of a chain's results, and the places of their rows in a thread's memory.

use std::collections::HashMap;
use std::ops::Range;

use super::graph::{Graph, Node};
use super::rows::{Row, ZEROS};
use crate::backend::cpu::share_of;

pub struct Step {
    pub node: usize,
    /// A row or, for a layer, a line of bundles.
    pub index: usize,
    /// Its part of [`Band::places`].
    pub places: Range<usize>,
}

pub struct Band {
    pub steps: Vec<Step>,
    /// The first float of each row that each step uses.
    pub places: Vec<usize>,
    pub floats: usize,
}

impl Band {
    /// The band with this `index`, of `count`.
    pub fn new(graph: &Graph, index: usize, count: usize) -> Self {
        let mut order = Order { graph, owned: Vec::new(), taken: Vec::new(), steps: Vec::new(), rows: Vec::new() };
        let mut wanted = Vec::new();
        for (node, kind) in graph.nodes.iter().enumerate() {
            let steps =
                kind.layer().filter(|_| order.exports(node).next().is_some()).map_or(0, |layer| layer.window.steps());
            let owned = share_of(steps, index, count);
            wanted.extend(owned.clone().map(|step| (step as f64 / steps as f64, node, step)));
            order.owned.push(owned);
            order.taken.push(Vec::new());
        }
        // The layers whose results are kept move down the band together.
        wanted.sort_by(|left, right| left.0.total_cmp(&right.0));
        wanted.into_iter().for_each(|(_, node, step)| order.take(node, step));
        let (places, floats) = place(&order.steps, &order.rows, graph.longest_row);
        Self { steps: order.steps, places, floats }
    }
}

/// Lists each step just before the first that needs it.
struct Order<'a> {
    graph: &'a Graph,
    /// For each node, the steps whose results this band writes to memory, and whether each step is listed.
    owned: Vec<Range<usize>>,
    taken: Vec<Vec<bool>>,
    steps: Vec<Step>,
    rows: Vec<Option<Row>>,
}

impl<'a> Order<'a> {
    /// The nodes that write a layer's results to memory.
    fn exports(&self, layer: usize) -> impl Iterator<Item = usize> + use<'a> {
        let Graph { nodes, makers, .. } = self.graph;
        let is_own = move |node: &Node| matches!(node, Node::Export(export) if makers[export.source.number] == layer);
        (0..nodes.len()).filter(move |&node| is_own(&nodes[node]))
    }

    fn take(&mut self, node: usize, index: usize) {
        let Graph { nodes, makers, .. } = self.graph;
        let taken = &mut self.taken[node];
        taken.resize(taken.len().max(index + 1), false);
        if std::mem::replace(&mut taken[index], true) {
            return;
        }
        let rows = nodes[node].rows(index);
        for row in rows.iter().flatten() {
            let maker = makers[row.value.number];
            self.take(maker, nodes[maker].layer().map_or(row.index, |layer| layer.window.step_of(row.index)));
        }
        self.steps.push(Step { node, index, places: self.rows.len()..self.rows.len() + rows.len() });
        self.rows.extend(rows);
        if let Some(layer) = nodes[node].layer().filter(|_| self.owned[node].contains(&index)) {
            for export in self.exports(node) {
                layer.window.writes(index).flatten().for_each(|row| self.take(export, row));
            }
        }
    }
}

/// Gives each row a place from `start` on, and returns where they end. A row takes the place of its size that was
/// last given up, which is the likeliest to be in the cache.
fn place(steps: &[Step], rows: &[Option<Row>], start: usize) -> (Vec<usize>, usize) {
    let key = |row: &Row| (row.value.number, row.index);
    let uses = rows.iter().enumerate().filter_map(|(position, row)| Some((key(row.as_ref()?), position)));
    let last_uses: HashMap<_, _> = uses.collect();
    let mut held = HashMap::new();
    let mut free: HashMap<usize, Vec<usize>> = HashMap::new();
    let mut places = Vec::new();
    let mut end = start;
    for step in steps {
        for row in &rows[step.places.clone()] {
            let mut vacant = |floats: usize| {
                free.entry(floats).or_default().pop().unwrap_or_else(|| {
                    end += floats;
                    end - floats
                })
            };
            places.push(
                row.map_or(ZEROS, |row| *held.entry(key(&row)).or_insert_with(|| vacant(row.value.row_floats()))),
            );
        }
        for position in step.places.clone() {
            if let Some(row) = rows[position].filter(|row| last_uses[&key(row)] == position) {
                free.entry(row.value.row_floats()).or_default().push(places[position]);
            }
        }
    }
    (places, end)
}
