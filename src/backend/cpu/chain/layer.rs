//! One convolution of a chain. A step takes its line of bundles in pieces, whose sums stay in the L1 cache.

use std::ops::Range;

use pulp::Simd;

use super::direct::Direct;
use super::piece::{Op, Piece};
use super::rows::{MARGIN, Padding, Row, Value, ZEROS};
use super::squares::Squares;
use super::window::Window;
use crate::backend::bundles::Bundles;
use crate::backend::cpu::fetch::Fetcher;
use crate::backend::cpu::pages::LINE;
use crate::backend::cpu::simd::Isa;
use crate::backend::cpu::winograd::transform::{self, OUTPUTS, PRODUCTS};
use crate::compile::program::{Conv, FusedKernel};
use crate::domain::{ONE_CELL, cells};
use crate::error::Result;

/// The sums of a piece of a direct convolution, unless one register tile has more.
const PIECE_FLOATS: usize = 4096;
/// With fewer inputs or outputs, Winograd's transforms cost more than they save.
const MIN_INPUTS: usize = 8;
const MIN_OUTPUTS: usize = 4;

enum Product {
    Direct(Direct),
    Squares(Squares),
}

impl Product {
    /// Counts those that a register tile of bundles meets.
    fn panels(&self) -> usize {
        match self {
            Self::Direct(direct) => direct.panels.count(),
            Self::Squares(squares) => PRODUCTS * squares.panels.count(),
        }
    }

    fn weights(&self) -> usize {
        match self {
            Self::Direct(direct) => direct.weights.len(),
            Self::Squares(squares) => squares.weights.len(),
        }
    }

    /// What it needs beside a piece of so many `values`.
    fn work_floats(&self, values: usize) -> usize {
        match self {
            Self::Direct(_) => values,
            Self::Squares(squares) => squares.work_floats(),
        }
    }
}

pub struct Layer {
    pub window: Window,
    source: Value,
    /// There is none if the source is split, since the split fills it.
    padding: Padding,
    product: Product,
    epilogue: Vec<Op>,
    outputs: usize,
    /// The bundles of a piece, and how often a step's product lets the fetcher take a turn.
    piece: usize,
    turns: usize,
    pub step_flops: usize,
    pub work_floats: usize,
}

/// What a product needs to compute some `bundles` of a line, which are whole vectors.
pub struct Task<'a, Method> {
    pub product: &'a Method,
    pub rows: &'a [f32],
    /// The place of each row of the window.
    pub starts: &'a [usize],
    pub bundles: Range<usize>,
    /// They get the results, as `[row][channel][cell]`.
    pub values: &'a mut [f32],
    pub work: &'a mut [f32],
    pub fetcher: &'a mut Fetcher,
}

/// The transforms spread a cell's rounding error over its square, so a layer that reads fields in their own units,
/// which it scales on the way, stays direct.
fn is_transformed(conv: &Conv) -> bool {
    let is_wide = conv.geometry.inputs >= MIN_INPUTS && conv.geometry.outputs >= MIN_OUTPUTS;
    transform::suits(conv.geometry) && conv.geometry.dilation == ONE_CELL && is_wide && conv.whole_source().is_some()
}

/// `later_reach` counts the later layers that read neighbouring rows. Squares start one row earlier for each, so that
/// a band needs only one more row of them for each layer, and not one on each side.
pub fn window_of(fused: &FusedKernel, conv: &Conv, later_reach: usize) -> Window {
    let bundles = match is_transformed(conv) {
        true => Bundles::new(conv.geometry, [1, OUTPUTS, OUTPUTS], [0, later_reach % OUTPUTS, 0]),
        false => Bundles::of(conv.geometry, true)[0],
    };
    Window::new(conv.geometry, bundles, [conv.source.shape.extent, fused.shape.extent])
}

impl Layer {
    pub fn new(
        conv: &Conv,
        biases: Vec<f32>,
        source: Value,
        window: Window,
        epilogue: Vec<Op>,
        isa: Isa,
    ) -> Result<Self> {
        let tile = isa.tile_vectors() * isa.lanes();
        let outputs = conv.geometry.outputs;
        let columns = cells(window.bundles.sides) * outputs;
        let product = match is_transformed(conv) {
            true => Product::Squares(Squares::new(conv, biases, source, &window, isa)?),
            false => Product::Direct(Direct::new(conv, biases, &source, &window)?),
        };
        let piece = if is_transformed(conv) { tile } else { (PIECE_FLOATS / columns / tile).max(1) * tile };
        let turns = window.counts[2].div_ceil(tile) * product.panels();
        let padding = if window.is_strided() { Padding::default() } else { window.padding() };
        let step_flops = 2 * product.weights() * window.counts[2].next_multiple_of(isa.lanes());
        let values = (columns * piece).next_multiple_of(LINE);
        let work_floats = values + product.work_floats(values);
        Ok(Self { window, source, padding, product, epilogue, outputs, piece, turns, step_flops, work_floats })
    }

    /// The rows of the window, and then those of each value in the epilogue.
    pub fn rows(&self, step: usize) -> Vec<Option<Row>> {
        let of = |value: Value| move |index: Option<usize>| index.map(|index| Row { value, index });
        let mut rows = Vec::from_iter(self.window.reads(step).map(of(self.source)));
        for op in &self.epilogue {
            if let Op::Rows(_, value) | Op::Store(value) = *op {
                rows.extend(self.window.writes(step).map(of(value)));
            }
        }
        rows
    }

    #[inline(always)]
    pub fn run<S: Simd>(&self, simd: S, rows: &mut [f32], places: &[usize], work: &mut [f32], fetcher: &mut Fetcher) {
        let (starts, places) = places.split_at(self.window.rows.len());
        for &start in starts.iter().filter(|&&start| start != ZEROS) {
            self.padding.fill(&self.source, &mut rows[start..]);
        }
        fetcher.spread_over(self.turns);
        let Bundles { sides, lead, .. } = self.window.bundles;
        let count = self.window.counts[2].next_multiple_of(S::F32_LANES);
        let columns = cells(sides) * self.outputs;
        let (values, work) = work.split_at_mut((columns * self.piece).next_multiple_of(LINE));
        for first in (0..count).step_by(self.piece) {
            let bundles = first..count.min(first + self.piece);
            let shape = [self.window.member_rows(), self.outputs, bundles.len() * sides[2]];
            let values = &mut values[..cells(shape)];
            match &self.product {
                Product::Direct(product) => {
                    simd.vectorize(Task { product, rows, starts, bundles, values, work, fetcher })
                }
                Product::Squares(product) => {
                    simd.vectorize(Task { product, rows, starts, bundles, values, work, fetcher })
                }
            }
            let start = MARGIN + first * sides[2] - lead[2];
            simd.vectorize(Piece { ops: &self.epilogue, values, shape, start, rows, places });
        }
    }
}
