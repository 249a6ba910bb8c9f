//! Fourth-order exponential time differencing (Cox and Matthews, 2002), for modes whose linear terms are stiff.

use rustfft::num_complex::Complex64;

pub struct Exponential {
    factors: Vec<Factors>,
    stage: Vec<Complex64>,
    /// Each mode's sum so far, and what the last stage keeps of the first two.
    kept: Vec<[Complex64; 2]>,
}

struct Factors {
    half: Complex64,
    /// The weight of a slope over half a step.
    midway: Complex64,
    /// The weights of the first slope, of each middle one, and of the last.
    weights: [Complex64; 3],
}

/// Σ zⁿ / (n + order)!. Near zero the closed form would lose every digit.
fn phi(order: u32, z: Complex64) -> Complex64 {
    let factorial = |n: u32| (1..=n).map(f64::from).product::<f64>();
    if z.norm() < 1.0 {
        return (1..20).rfold(Complex64::ONE, |sum, n| 1.0 + sum * z / f64::from(n + order)) / factorial(order);
    }
    (0..order).fold(z.exp(), |value, n| (value - 1.0 / factorial(n)) / z)
}

impl Exponential {
    /// Each exponent is a mode's linear rate, times the step.
    pub fn new(exponents: impl Iterator<Item = Complex64>) -> Self {
        let factors = Vec::from_iter(exponents.map(|z| {
            let [one, two, three] = [1, 2, 3].map(|order| phi(order, z));
            let weights = [one - 3.0 * two + 4.0 * three, 2.0 * two - 4.0 * three, 4.0 * three - two];
            Factors { half: (z / 2.0).exp(), midway: phi(1, z / 2.0) / 2.0, weights }
        }));
        Self { stage: vec![Complex64::ZERO; factors.len()], kept: vec![Default::default(); factors.len()], factors }
    }

    /// `advection` replaces modes by the change that the nonlinear terms would make in a whole step.
    pub fn step(&mut self, u: &mut [Complex64], mut advection: impl FnMut(&mut [Complex64])) {
        self.stage.copy_from_slice(u);
        for phase in 0..4 {
            advection(&mut self.stage);
            let modes = self.stage.iter_mut().zip(&mut self.kept).zip(&*u).zip(&self.factors);
            for (((stage, [sum, last]), &u), &Factors { half, midway, weights }) in modes {
                let slope = *stage;
                *sum = if phase == 0 { half * half * u } else { *sum } + weights[usize::div_ceil(phase, 2)] * slope;
                *stage = match phase {
                    0 | 1 => half * u + midway * slope,
                    2 => *last + 2.0 * midway * slope,
                    _ => *sum,
                };
                if phase == 0 {
                    *last = half * *stage - midway * slope;
                }
            }
        }
        u.copy_from_slice(&self.stage);
    }
}
