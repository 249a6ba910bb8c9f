//! Raises a gas's density and pressure to their floors.

use super::arena::Memory;
use super::parallel_for;
use crate::compile::program::Floor;
use crate::domain::cells;

/// The cells of a work item, whose channels stay in the L1 cache.
const PIECE: usize = 1024;
/// What one value costs, in multiply-adds of a convolution.
const VALUE_COST: usize = 32;

/// A value that is not finite stays, so that the engine still reports it.
#[inline(always)]
fn raised(value: f32, least: f32) -> f32 {
    if (value < least) & (value >= f32::MIN) { least } else { value }
}

pub fn run(memory: &Memory<'_>, &Floor { samples, floors, gamma, ref field }: &Floor) {
    let area = cells(field.shape.extent);
    let pieces = area.div_ceil(PIECE);
    let field = memory.view(field);
    let gammas: &[f32] = memory.buffer(gamma.buffer).all();
    parallel_for(samples * pieces, PIECE * field.channels * VALUE_COST, &|item| {
        let (sample, first) = (item / pieces, item % pieces * PIECE);
        let count = PIECE.min(area - first);
        let mut momenta_squared = [0.0; PIECE];
        for channel in 1..field.channels - 1 {
            let momenta = field.values.read(field.offset(sample, first, channel), count);
            momenta_squared.iter_mut().zip(momenta).for_each(|(sum, momentum)| *sum += momentum * momentum);
        }
        // SAFETY: each item has its own cells, and the density and the energy are different channels.
        let channel = |channel| unsafe { field.values.write(field.offset(sample, first, channel), count) };
        let least_heat = floors.pressure / (gammas[sample] - 1.0);
        let states = channel(0).iter_mut().zip(channel(field.channels - 1));
        for ((density, energy), momentum_squared) in states.zip(&momenta_squared) {
            *density = raised(*density, floors.density);
            *energy = raised(*energy, 0.5 * momentum_squared / *density + least_heat);
        }
    });
}
