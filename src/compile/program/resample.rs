//! Padding, cropping and resizing. Along each axis, a cell of the result mixes at most two cells of the source.

use bytemuck::{Pod, Zeroable};

use super::Tensor;
use crate::domain::Extent;
use crate::model::graph::{PadMode, ResizeMode};

/// One axis's part of a source cell's index, and of its weight. A share of no weight is not read.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Share {
    pub cell: u32,
    pub weight: f32,
}

#[derive(Clone)]
pub struct Resample {
    pub source: Tensor,
    /// A sparse source holds the patches that are active at this step. Its cells are numbered as in the whole field.
    pub source_step: usize,
    /// The shares of each position of the result on three axes, of which a 1D or 2D field lacks the first.
    pub shares: [Vec<[Share; 2]>; 3],
}

impl Resample {
    /// `sides` are the source's and the result's, and `before` is what each axis gains at its start.
    pub fn padding(source: Tensor, sides: [&[usize]; 2], before: &[isize], mode: PadMode) -> Self {
        Self::new(source, sides, |axis, position| {
            mode.source(position as isize - before[axis], sides[0][axis]).map(|inside| inside as f64)
        })
    }

    pub fn resizing(source: Tensor, sides: [&[usize]; 2], mode: ResizeMode) -> Self {
        Self::new(source, sides, |axis, position| {
            let [from, to] = sides.map(|sides| sides[axis]);
            Some(match mode {
                ResizeMode::Nearest => (position * from / to) as f64,
                ResizeMode::NearestExact => ((2 * position + 1) * from / (2 * to)) as f64,
                ResizeMode::Linear => ((2 * position + 1) * from) as f64 / (2 * to) as f64 - 0.5,
                ResizeMode::LinearCorners => (position * (from - 1)) as f64 / (to - 1).max(1) as f64,
            })
        })
    }

    /// `origin` says where in the source a position of an axis lies, unless it reads as zero.
    fn new(source: Tensor, [from, to]: [&[usize]; 2], origin: impl Fn(usize, usize) -> Option<f64>) -> Self {
        let along = |axis: usize| {
            let Some(axis) = (axis + from.len()).checked_sub(3) else {
                return vec![[Share { cell: 0, weight: 1.0 }, Share::zeroed()]];
            };
            let last = from[axis] - 1;
            let stride = from[axis + 1..].iter().product::<usize>();
            let share = |at: usize, weight: f64| Share { cell: (at.min(last) * stride) as u32, weight: weight as f32 };
            let pair = |at: f64| [share(at as usize, 1.0 - at.fract()), share(at as usize + 1, at.fract())];
            let origins = (0..to[axis]).map(|position| origin(axis, position));
            origins.map(|at| at.map_or(Zeroable::zeroed(), |at| pair(at.clamp(0.0, last as f64)))).collect()
        };
        Self { source, source_step: 0, shares: [0, 1, 2].map(along) }
    }

    /// Calls `visit` with the index and the weight of each source cell that a cell of the result mixes.
    #[inline(always)]
    pub fn for_each_source(&self, [z, y, x]: Extent, mut visit: impl FnMut(usize, f32)) {
        let [planes, rows, columns] = &self.shares;
        let weighs = |share: &&Share| share.weight != 0.0;
        for plane in planes[z].iter().filter(weighs) {
            for row in rows[y].iter().filter(weighs) {
                for column in columns[x].iter().filter(weighs) {
                    visit((plane.cell + row.cell + column.cell) as usize, plane.weight * row.weight * column.weight);
                }
            }
        }
    }
}
