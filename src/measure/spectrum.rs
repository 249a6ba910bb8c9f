//! A field's power by wavenumber, as PDEBench's fRMSE takes it.
//!
//! In 1D that is every frequency from zero to Nyquist. In 2D and 3D it is the frequencies with no negative component,
//! summed over shells one wavenumber thick, up to half of the shortest side.

use std::sync::Arc;

use rustfft::num_complex::Complex64;
use rustfft::{Fft, FftPlanner};

pub struct Spectrum {
    /// A transform for each axis, last first.
    transforms: Vec<Arc<dyn Fft<f64>>>,
    /// The frequencies that are kept along each axis, and the number of shells.
    kept: usize,
    /// The shell of each kept frequency.
    shells: Vec<usize>,
    values: Vec<Complex64>,
    turned: Vec<Complex64>,
}

impl Spectrum {
    pub fn new(grid: &[usize]) -> Self {
        let kept = grid.iter().min().map_or(0, |side| side / 2) + usize::from(grid.len() == 1);
        let squares = grid.iter().fold(vec![0], |outer, _| {
            outer.iter().flat_map(|square| (0..kept).map(move |frequency| square + frequency * frequency)).collect()
        });
        let mut planner = FftPlanner::new();
        let transforms = grid.iter().rev().map(|&side| planner.plan_fft_forward(side)).collect();
        let shells = squares.into_iter().map(usize::isqrt).collect();
        Self { transforms, kept, shells, values: Vec::new(), turned: Vec::new() }
    }

    /// The squared Fourier coefficients in each shell. A constant of 1 has the coefficient 1.
    pub fn power(&mut self, field: &[f64]) -> Vec<f64> {
        let Self { transforms, kept, shells, values, turned } = self;
        values.clear();
        values.extend(field.iter().map(|value| Complex64::from(value / field.len() as f64)));
        // Each pass transforms the last axis and moves it to the front.
        for transform in transforms.iter().filter(|_| *kept > 0) {
            transform.process(values);
            turned.clear();
            (0..*kept).for_each(|frequency| turned.extend(values[frequency..].iter().step_by(transform.len())));
            std::mem::swap(values, turned);
        }
        let mut power = vec![0.0; *kept];
        for (&shell, value) in shells.iter().zip(values.iter()).filter(|(shell, _)| *shell < kept) {
            power[shell] += value.norm_sqr();
        }
        power
    }
}
