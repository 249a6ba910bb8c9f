//! One step of the residual-guided refiner: a move against the gradient, as long as backtracking allows.

use num_traits::Float;

use super::region::Region;
use super::residual::{Discrete, Fields, Pass, Stencil, real};

pub const MAX_TRIALS: usize = 32;

/// How far to move, or `None` to stay. `region` holds every cell whose residual a move can change.
///
/// With f the residual's squared norm there and g the gradient, no length over f / |g|² can be the best one for a
/// linear equation. Halving starts from that, and ends at the first length that lowers f by half of what its slope
/// promises. So a step never raises the residual, and a linear equation gets at least 3/4 of the most that it could.
pub fn search<T: Float>(discrete: &Discrete, fields: Fields<'_, T>, region: &Region<'_>) -> Option<T> {
    let square = |value: T| (value * value).to_f64().expect("any float converts to another");
    let norm_at = |trial: Option<T>| {
        let stencil = Stencil::new(discrete, fields, trial);
        let mut sum = 0.0;
        let rows = 0..discrete.extent[1];
        region.for_each(rows, |site| stencil.evaluate(Pass::Residual, [site], |_, value| sum += square(value)));
        sum
    };
    let start = norm_at(None);
    let slope = fields.gradient.iter().copied().map(square).sum::<f64>();
    let lengths =
        (1..=MAX_TRIALS).map(|trial| start / slope / (1_u64 << trial) as f64).filter(|length| length.is_finite());
    lengths.into_iter().find(|&length| norm_at(Some(real(length))) <= start - length * slope).map(real)
}
