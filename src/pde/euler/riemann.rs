//! The MUSCL–Hancock scheme along one axis, for a vector of cells (Toro, 2009, chapters 10 and 14).
//!
//! A state of `C` channels is the density, the velocity along the axis, those across it, and the pressure.

use pulp::Simd;

use super::lanes::Lanes;

pub type State<S, const C: usize> = [Lanes<S>; C];

/// A face keeps at least this share of its cell's density and pressure, which so stay positive beside a near vacuum.
const MIN_SHARE: f32 = 0.01;

/// Converts the density, the momenta and the energy to the density, the velocities and the pressure.
#[inline(always)]
pub fn primitive<S: Simd, const C: usize>(conserved: State<S, C>, gamma: f32) -> State<S, C> {
    let volume = 1.0 / conserved[0];
    let mut state = conserved;
    let mut internal = conserved[C - 1];
    for channel in 1..C - 1 {
        state[channel] = conserved[channel] * volume;
        internal = internal - 0.5 * (state[channel] * conserved[channel]);
    }
    state[C - 1] = (gamma - 1.0) * internal;
    state
}

/// The monotonised central limiter: the mean of the two differences, but at most twice either, and zero at an extremum.
#[inline(always)]
fn half_slope<S: Simd>(before: Lanes<S>, own: Lanes<S>, after: Lanes<S>) -> Lanes<S> {
    let zero = own.filled(0.0);
    let left = own - before;
    let right = after - own;
    (0.25 * (left + right)).min(left.min(right).max(zero)).max(left.max(right).min(zero))
}

/// The states on a cell's low and high faces after half of a step. `ratio` is the step over the cell's size.
#[inline(always)]
pub fn faces<S: Simd, const C: usize>(
    [before, own, after]: [State<S, C>; 3],
    gamma: f32,
    ratio: f32,
) -> [State<S, C>; 2] {
    let mut slopes = own;
    let mut change = own;
    for channel in 0..C {
        slopes[channel] = half_slope(before[channel], own[channel], after[channel]);
        change[channel] = own[1] * slopes[channel];
    }
    change[0] = change[0] + own[0] * slopes[1];
    change[1] = change[1] + slopes[C - 1] / own[0];
    change[C - 1] = change[C - 1] + gamma * own[C - 1] * slopes[1];
    let [mut low, mut high] = [own; 2];
    for channel in 0..C {
        let centre = own[channel] - ratio * change[channel];
        low[channel] = centre - slopes[channel];
        high[channel] = centre + slopes[channel];
        if channel == 0 || channel == C - 1 {
            low[channel] = low[channel].max(MIN_SHARE * own[channel]);
            high[channel] = high[channel].max(MIN_SHARE * own[channel]);
        }
    }
    [low, high]
}

#[inline(always)]
fn conserved<S: Simd, const C: usize>(state: State<S, C>, gamma: f32) -> State<S, C> {
    let mut conserved = state;
    conserved[C - 1] = (1.0 / (gamma - 1.0)) * state[C - 1];
    for channel in 1..C - 1 {
        conserved[channel] = state[0] * state[channel];
        conserved[C - 1] = conserved[C - 1] + 0.5 * (state[channel] * conserved[channel]);
    }
    conserved
}

/// The HLL flux between two states, and the speed of the faster wave.
#[inline(always)]
pub fn flux<S: Simd, const C: usize>(left: State<S, C>, right: State<S, C>, gamma: f32) -> (State<S, C>, Lanes<S>) {
    let zero = left[0].filled(0.0);
    let sound_left = (gamma * left[C - 1] / left[0]).sqrt();
    let sound_right = (gamma * right[C - 1] / right[0]).sqrt();
    let slow = (left[1] - sound_left).min(right[1] - sound_right).min(zero);
    let fast = (left[1] + sound_left).max(right[1] + sound_right).max(zero);
    let share_left = fast / (fast - slow);
    let share_right = 1.0 - share_left;

    // Each side's conserved quantities are carried at its speed relative to its own wave.
    let carried_left = share_left * (left[1] - slow);
    let carried_right = share_right * (right[1] - fast);
    let mut flux = conserved(left, gamma);
    let conserved_right = conserved(right, gamma);
    for channel in 0..C {
        flux[channel] = carried_left * flux[channel] + carried_right * conserved_right[channel];
    }
    let push_left = share_left * left[C - 1];
    let push_right = share_right * right[C - 1];
    flux[1] = flux[1] + push_left + push_right;
    flux[C - 1] = flux[C - 1] + push_left * left[1] + push_right * right[1];
    (flux, fast.max(zero - slow))
}
