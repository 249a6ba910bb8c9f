//! Runge-Kutta 4 for Fourier modes, with an integrating factor that makes diffusion exact.

use rustfft::num_complex::Complex64;

#[derive(Default)]
pub struct RungeKutta {
    stage: Vec<Complex64>,
    next: Vec<Complex64>,
}

impl RungeKutta {
    /// Takes one step. `decay` is what diffusion leaves of each mode after half of it, and `advection` replaces modes
    /// by the change that the other terms would make in all of it.
    pub fn step(&mut self, u: &mut [Complex64], decay: &[f64], mut advection: impl FnMut(&mut [Complex64])) {
        u.clone_into(&mut self.stage);
        self.next.resize(u.len(), Complex64::ZERO);
        for phase in 0..4 {
            advection(&mut self.stage);
            for (((slope, next), &u), &e) in self.stage.iter_mut().zip(&mut self.next).zip(&*u).zip(decay) {
                (*next, *slope) = match phase {
                    0 => ((u + *slope / 6.0) * e * e, (u + *slope * 0.5) * e),
                    1 => (*next + *slope * (e / 3.0), u * e + *slope * 0.5),
                    2 => (*next + *slope * (e / 3.0), (u * e + *slope) * e),
                    _ => (*next + *slope / 6.0, *slope),
                };
            }
        }
        u.copy_from_slice(&self.next);
    }
}
