//! The chains that a CPU computes row by row: any run of narrow convolutions on lines that fill its vectors.

use crate::compile::program::{Conv, EpilogueOp, FusedKernel, Layout, MainOp, Tensor, Tiles};
use crate::domain::{Extent, ONE_CELL, cells};
use crate::model::shape::ConvGeometry;

/// A layer's weights and its transformed inputs must stay in the L2 cache.
const MAX_INPUTS: usize = 64;
const MAX_OUTPUTS: usize = 32;
const MAX_WEIGHTS: usize = 32 << 10;
/// A line has room for this much padding on each side.
pub const MAX_PADDING: usize = 28;
/// Each thread holds some tens of whole rows, which is much of a thin field. So a longer line than this needs a field
/// with a row for every few of its cells.
const LONG_LINE: usize = 1024;
const CELLS_A_ROW: usize = 16;
/// The vectors that a line must fill, if a layer has channels-last tensors and so another fast kernel.
const MIN_VECTORS: usize = 16;

/// The length of the chain that starts the `run`, if it has several layers.
pub fn length(run: &[&FusedKernel], lanes: usize) -> Option<usize> {
    let goes_on = |index: usize, conv: &Conv| {
        let mut earlier = run[..index].iter().flat_map(|fused| fused.stores());
        // Only fields in memory can be stacked or scaled on the way.
        conv.whole_source().is_some_and(|source| earlier.any(|stored| stored == source))
    };
    let joins = |&index: &usize| suitable(run[index], lanes).is_some_and(|conv| index == 0 || goes_on(index, conv));
    Some((0..run.len()).take_while(joins).count()).filter(|&length| length > 1)
}

/// Whether a layer is fastest as a chain of one.
pub fn suits_alone(fused: &FusedKernel, lanes: usize) -> bool {
    suitable(fused, lanes).is_some_and(|conv| is_planar(fused, conv))
}

pub fn suits_lines([planes, rows, columns]: Extent, shortest: usize) -> bool {
    (shortest..=LONG_LINE.max(CELLS_A_ROW * planes * rows)).contains(&columns)
}

pub fn suits_geometry(geometry: ConvGeometry) -> bool {
    let ConvGeometry { inputs, outputs, kernel, padding, trailing, transposed, .. } = geometry;
    let is_narrow = inputs <= MAX_INPUTS && outputs <= MAX_OUTPUTS && inputs * outputs * cells(kernel) <= MAX_WEIGHTS;
    let most_padding = if transposed { geometry.span()[2] } else { padding[2].max(trailing[2]) };
    geometry.can_be_staged() && is_narrow && most_padding <= MAX_PADDING
}

fn suitable(fused: &FusedKernel, lanes: usize) -> Option<&Conv> {
    let (MainOp::Conv(conv), Tiles::Dense { .. }) = (&fused.main_op, fused.tiles) else { return None };
    let is_dense = conv.source.sparse.is_none() && conv.joined.is_none() && conv.source.shape.extent != ONE_CELL;
    let takes_lines = |op: &EpilogueOp| match op {
        EpilogueOp::Channels(..) | EpilogueOp::Unary(_) => true,
        EpilogueOp::Store(tensor) => tensor.shape == fused.shape,
        EpilogueOp::Tensor(_, Tensor { shape, .. }) => {
            shape.channels == fused.shape.channels && [fused.shape.extent, ONE_CELL].contains(&shape.extent)
        }
        EpilogueOp::Cells(_) | EpilogueOp::Mask(..) => false,
    };
    // In 3D, a band holds whole planes, and computes some of them again. A dilated layer would lose Winograd's method.
    let shortest = match is_planar(fused, conv) {
        true => lanes,
        false if fused.shape.extent[0] == 1 && conv.geometry.dilation == ONE_CELL => MIN_VECTORS * lanes,
        false => return None,
    };
    let has_lines = [conv.source.shape, fused.shape].iter().all(|shape| suits_lines(shape.extent, shortest));
    (suits_geometry(conv.geometry) && is_dense && has_lines && fused.epilogue.iter().all(takes_lines)).then_some(conv)
}

fn is_planar(fused: &FusedKernel, conv: &Conv) -> bool {
    conv.planar.is_some() && fused.epilogue_tensors().all(|tensor| tensor.layout == Layout::Planar)
}
