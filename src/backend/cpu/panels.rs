//! How a convolution's outputs are cut into the panels of a register tile, and the run of inputs that each reads.
//!
//! In a layer of many groups, a panel is one vector wide, and reads only the inputs of its own groups.

use super::simd::Isa;
use crate::model::shape::ConvGeometry;

/// A vector of outputs is worth a panel of its own if it reads at most this fraction of the inputs.
const NARROW_SHARE: usize = 4;
/// With no more inputs than this, a tap is too short for the direct convolution's inner loop.
pub const FEW_INPUTS: usize = 4;

/// Whether a panel reads only the inputs of its own groups.
pub fn skips_groups(geometry: ConvGeometry, isa: Isa) -> bool {
    geometry.is_depthwise() || Panels::of_groups(geometry, isa).is_some()
}

#[derive(Clone, Copy)]
pub struct Panels {
    /// The last may be narrower.
    pub width: usize,
    /// The inputs that each reads.
    pub inputs: usize,
    geometry: ConvGeometry,
}

impl Panels {
    /// The panels of a layer whose groups let each one skip most inputs.
    pub fn of_groups(geometry: ConvGeometry, isa: Isa) -> Option<Self> {
        let width = isa.lanes();
        let group_of = |output: usize| output.min(geometry.outputs - 1) / (geometry.outputs / geometry.groups);
        let groups =
            (0..geometry.outputs).step_by(width).map(|first| group_of(first + width - 1) + 1 - group_of(first));
        let inputs = groups.max()? * (geometry.inputs / geometry.groups);
        let pays = NARROW_SHARE * inputs <= geometry.inputs && geometry.inputs > FEW_INPUTS;
        pays.then_some(Self { width, inputs, geometry })
    }

    /// Panels of this width, which read every input.
    pub fn whole(geometry: ConvGeometry, width: usize) -> Self {
        Self { width, inputs: geometry.inputs, geometry }
    }

    /// The first input of the panel that starts at this output.
    pub fn first_input(&self, first_output: usize) -> usize {
        let ConvGeometry { inputs, outputs, groups, .. } = self.geometry;
        (first_output / (outputs / groups) * (inputs / groups)).min(inputs - self.inputs)
    }
}
