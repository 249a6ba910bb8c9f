//! A transform along one axis, as a product with a small matrix.

use pulp::{Simd, WithSimd};

use super::arena::Memory;
use super::share;
use super::simd::{Isa, vectors, vectors_mut};
use crate::compile::program::Transform;

/// The register tile: lines of the result, and vectors of modes.
const LINES: usize = 4;
const VECTORS: usize = 2;
const MOST_LANES: usize = 16;

/// A transform's constants in f32.
pub struct Basis {
    /// `[panel, point, mode]`, where a panel is one tile's modes. The last is padded with zeros.
    panels: Vec<f32>,
    scale: Option<Vec<f32>>,
}

impl Basis {
    pub fn new(isa: Isa, Transform { matrix, scale, .. }: &Transform) -> Self {
        let (width, mut panels) = (VECTORS * isa.lanes(), Vec::new());
        for first in (0..matrix.shape()[1]).step_by(width) {
            for row in matrix.rows() {
                panels.extend((first..first + width).map(|mode| row.get(mode).map_or(0.0, |&value| value as f32)));
            }
        }
        Self { panels, scale: scale.as_ref().map(|scale| scale.iter().map(|&value| value as f32).collect()) }
    }
}

pub fn run(isa: Isa, memory: &Memory<'_>, transform: &Transform, basis: &Basis) {
    let ([points, _], [lines, modes]) = (transform.source.shape.extent, transform.target.shape.extent);
    let ([source, target], groups) =
        ([transform.source, transform.target].map(|t| memory.buffer(t.buffer)), lines.div_ceil(LINES));
    share(transform.planes * groups, LINES * points * modes, &|item| {
        let (plane, first) = (item / groups, item % groups * LINES);
        // SAFETY: each item writes its own lines.
        let target = unsafe { target.write((plane * lines + first) * modes, LINES.min(lines - first) * modes) };
        let source = source.read(plane * points * lines, points * lines);
        isa.dispatch(Lines { source, panels: &basis.panels, first, lines, modes, target: &mut *target });
        if let Some(scale) = &basis.scale {
            target.iter_mut().zip(&scale[first * modes..]).for_each(|(value, factor)| *value *= factor);
        }
    });
}

struct Lines<'a> {
    source: &'a [f32],
    panels: &'a [f32],
    first: usize,
    lines: usize,
    modes: usize,
    target: &'a mut [f32],
}

impl WithSimd for Lines<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { source, panels, first, lines, modes, target } = self;
        let (width, mut tile) = (VECTORS * S::F32_LANES, [0.0; VECTORS * MOST_LANES]);
        for (panel, mode) in panels.chunks(source.len() / lines * width).zip((0..).step_by(width)) {
            let mut sums = [[simd.splat_f32s(0.0); VECTORS]; LINES];
            for (values, factors) in source.chunks_exact(lines).zip(vectors::<S>(panel).chunks_exact(VECTORS)) {
                for (line, sums) in sums.iter_mut().enumerate() {
                    let value = simd.splat_f32s(values[(first + line).min(lines - 1)]);
                    for (sum, &factor) in sums.iter_mut().zip(factors) {
                        *sum = simd.mul_add_e_f32s(value, factor, *sum);
                    }
                }
            }
            for (line, sums) in target.chunks_mut(modes).zip(&sums) {
                let count = width.min(modes - mode);
                vectors_mut::<S>(&mut tile[..width]).copy_from_slice(sums);
                line[mode..mode + count].copy_from_slice(&tile[..count]);
            }
        }
    }
}
