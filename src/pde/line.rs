//! Equations u_t + u·u_x = L·u on a periodic interval, in Fourier modes. Products are taken on a finer grid.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::num_complex::Complex64;

pub struct Line {
    /// Fine cells to one of the caller's.
    refinement: usize,
    /// The lowest wavenumber, in radians per unit length.
    pub fundamental: f64,
    fine: Vec<f64>,
    spectrum: Vec<Complex64>,
    scratch: Vec<Complex64>,
    forward: Arc<dyn RealToComplex<f64>>,
    inverse: Arc<dyn ComplexToReal<f64>>,
}

impl Line {
    /// The initial values are at equally spaced points, with no repeated end point. This also returns their modes: the
    /// lowest two thirds of the fine grid's, whose products do not alias.
    pub fn new(initial: &[f32], length: f64, refinement: usize) -> (Self, Vec<Complex64>) {
        let cells = initial.len();
        let mut planner = RealFftPlanner::new();
        let mut coarse = Vec::from_iter(initial.iter().map(|&value| f64::from(value)));
        let mut modes = vec![Complex64::ZERO; cells / 2 + 1];
        planner.plan_fft_forward(cells).process(&mut coarse, &mut modes).expect("the lengths match the plan");
        modes.iter_mut().for_each(|mode| *mode /= cells as f64);
        if cells.is_multiple_of(2) {
            // On the finer grid the Nyquist mode gains a conjugate twin.
            modes[cells / 2] *= 0.5;
        }
        let fine_cells = cells * refinement;
        modes.resize(fine_cells.div_ceil(3), Complex64::ZERO);
        let forward = planner.plan_fft_forward(fine_cells);
        let inverse = planner.plan_fft_inverse(fine_cells);
        let scratch = vec![Complex64::ZERO; forward.get_scratch_len().max(inverse.get_scratch_len())];
        let fine = forward.make_input_vec();
        let spectrum = forward.make_output_vec();
        (Self { refinement, fundamental: TAU / length, fine, spectrum, scratch, forward, inverse }, modes)
    }

    /// Replaces `modes` by those of -dt·(u²/2)_x.
    pub fn advection(&mut self, modes: &mut [Complex64], dt: f64) {
        self.synthesise(modes);
        self.fine.iter_mut().for_each(|value| *value *= *value);
        self.forward
            .process_with_scratch(&mut self.fine, &mut self.spectrum, &mut self.scratch)
            .expect("the lengths match the plan");
        let scale = -0.5 * dt * self.fundamental / self.fine.len() as f64;
        for (index, (mode, square)) in modes.iter_mut().zip(&self.spectrum).enumerate() {
            *mode = square * Complex64::new(0.0, scale * index as f64);
        }
    }

    /// The field on the fine grid.
    pub fn synthesise(&mut self, modes: &[Complex64]) -> &[f64] {
        self.spectrum[..modes.len()].copy_from_slice(modes);
        self.spectrum[modes.len()..].fill(Complex64::ZERO);
        self.spectrum[0].im = 0.0;
        self.inverse
            .process_with_scratch(&mut self.spectrum, &mut self.fine, &mut self.scratch)
            .expect("the lengths match the plan, and the first and last bins are real");
        &self.fine
    }

    /// The field on the caller's grid.
    pub fn sample(&mut self, modes: &[Complex64]) -> Vec<f32> {
        let refinement = self.refinement;
        self.synthesise(modes).iter().step_by(refinement).map(|&value| value as f32).collect()
    }
}
