//! A Hartley transform along one axis: a product with its matrix if that is small, and otherwise an FFT.

use std::sync::Arc;

use pulp::{Simd, WithSimd};
use rustfft::num_complex::Complex64;
use rustfft::{Fft, FftPlanner};

use super::arena::Memory;
use super::parallel_for;
use super::simd::{Isa, vectors, vectors_mut};
use crate::compile::program::Transform;
use crate::physics::poisson::{MAX_DIRECT_POINTS, hartley};

/// The register tile: lines of the result, and vectors of modes.
const LINES: usize = 4;
const VECTORS: usize = 2;
const MAX_LANES: usize = 16;

/// The lines that a work item of the FFT takes, so that it reads whole cache lines of the source.
const FFT_LINES: usize = 16;

/// What a transform works out once.
pub enum Basis {
    /// The matrix is `[panel, point, mode]`, where a panel is one tile's modes and the last is padded with zeros.
    Direct {
        panels: Vec<f32>,
        scale: Option<Vec<f32>>,
    },
    Fast(Arc<dyn Fft<f64>>),
}

impl Basis {
    pub fn new(isa: Isa, Transform { source, scale, .. }: &Transform) -> Self {
        let [_, points, lines] = source.shape.extent;
        if points > MAX_DIRECT_POINTS {
            return Self::Fast(FftPlanner::new().plan_fft_forward(points));
        }
        let matrix = Vec::from_iter(hartley(points));
        let width = VECTORS * isa.lanes();
        let mut panels = Vec::new();
        for first in (0..points).step_by(width) {
            for row in matrix.chunks(points) {
                panels.extend((first..first + width).map(|mode| row.get(mode).map_or(0.0, |&value| value as f32)));
            }
        }
        let factors =
            scale.map(|scale| (0..lines * points).map(move |at| scale.factor(at / points, at % points) as f32));
        Self::Direct { panels, scale: factors.map(Vec::from_iter) }
    }
}

pub fn run(isa: Isa, memory: &Memory<'_>, transform: &Transform, basis: &Basis) {
    let [_, points, lines] = transform.source.shape.extent;
    let [source, target] = [transform.source, transform.target].map(|tensor| memory.buffer(tensor.buffer));
    let at_once = if let Basis::Fast(_) = basis { FFT_LINES } else { LINES };
    let groups = lines.div_ceil(at_once);
    parallel_for(transform.samples * groups, at_once * points * points.min(MAX_DIRECT_POINTS), &|item| {
        let sample = item / groups;
        let first = item % groups * at_once;
        // SAFETY: each item writes its own lines.
        let target = unsafe { target.write((sample * lines + first) * points, at_once.min(lines - first) * points) };
        let source = source.read(sample * points * lines, points * lines);
        match basis {
            Basis::Fast(fft) => by_fft(&**fft, transform, source, first, target),
            Basis::Direct { panels, scale } => {
                isa.dispatch(Lines { source, panels, first, lines, modes: points, target: &mut *target });
                let factors = scale.iter().flat_map(|scale| &scale[first * points..]);
                target.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
            }
        }
    });
}

/// Fills `target` with the lines from `first` on. Hartley's transform is the real part of Fourier's less the imaginary.
fn by_fft(fft: &dyn Fft<f64>, transform: &Transform, source: &[f32], first: usize, target: &mut [f32]) {
    let [_, points, lines] = transform.source.shape.extent;
    let mut spectra = vec![Complex64::ZERO; target.len()];
    for (point, row) in source.chunks(lines).enumerate() {
        for (slot, &value) in spectra[point..].iter_mut().step_by(points).zip(&row[first..]) {
            slot.re = value.into();
        }
    }
    fft.process(&mut spectra);
    for (line, (values, spectrum)) in (first..).zip(target.chunks_mut(points).zip(spectra.chunks(points))) {
        for (mode, (value, term)) in values.iter_mut().zip(spectrum).enumerate() {
            *value = ((term.re - term.im) * transform.scale.map_or(1.0, |scale| scale.factor(line, mode))) as f32;
        }
    }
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
        let (width, mut tile) = (VECTORS * S::F32_LANES, [0.0; VECTORS * MAX_LANES]);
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
