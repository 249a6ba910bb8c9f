//! One launch of `kernels/single_cells.cu` for consecutive kernels that each compute one cell of a sample.

use bytemuck::Zeroable;

use super::args::{MAX_SINGLE_CELL_LAYERS, MAX_SINGLE_CELL_OPS, SingleCellArgs, SingleCellLayer};
use super::encoder::Encoder;
use super::weights;
use crate::compile::program::{Conv, EpilogueOp, FusedKernel, Kernel, MainOp, Tensor, Tiles, Work};
use crate::domain::ONE_CELL;
use crate::error::Result;

/// One block computes a sample's layers. With more channels than this, a layer is worth a launch of its own.
const MAX_CHANNELS: usize = 128;

const KERNEL: &str = "single_cells";

struct Layer<'a> {
    fused: &'a FusedKernel,
    samples: usize,
    source: &'a Tensor,
    /// There is none where the source is only copied.
    conv: Option<&'a Conv>,
}

impl<'a> Layer<'a> {
    fn of(kernel: &'a Kernel) -> Option<Self> {
        let Work::Fused(fused @ FusedKernel { tiles: Tiles::Dense { samples }, .. }) = &kernel.work else {
            return None;
        };
        let [source] = fused.main_op.sources() else { return None };
        let conv = match &fused.main_op {
            MainOp::Concat(_) if source.shape == fused.shape => None,
            MainOp::Conv(conv) if conv.geometry.is_pointwise() => Some(conv),
            _ => return None,
        };
        let is_single = source.shape.extent == ONE_CELL && fused.shape.extent == ONE_CELL;
        let is_small = source.shape.channels.max(fused.shape.channels) <= MAX_CHANNELS;
        let has_mask = fused.epilogue.iter().any(|op| matches!(op, EpilogueOp::Mask(..)));
        (is_single && is_small && !has_mask).then_some(Self { fused, samples: *samples, source, conv })
    }
}

impl Encoder<'_> {
    /// Launches as many of the first `kernels` as suit, and returns how many that is.
    pub(super) fn single_cells(&mut self, kernels: &[Kernel]) -> Result<usize> {
        let mut args = SingleCellArgs::zeroed();
        let mut samples = 0;
        let mut op_count = 0;
        // The buffers that the run has touched, and those that it has written since its last barrier.
        let mut touched = Vec::new();
        let mut unsettled = Vec::new();
        for kernel in kernels.iter().take(MAX_SINGLE_CELL_LAYERS) {
            let Some(layer) = Layer::of(kernel) else { break };
            let ops = op_count..op_count + layer.fused.epilogue.len();
            if ops.end > MAX_SINGLE_CELL_OPS || layer.fused.stores().any(|tensor| touched.contains(&tensor.buffer)) {
                break;
            }
            let reads = self.program.reads(kernel);
            let waits = reads.iter().any(|tensor| unsettled.contains(&tensor.buffer));
            if waits {
                unsettled.clear();
            }
            unsettled.extend(layer.fused.stores().map(|tensor| tensor.buffer));
            touched.extend(reads.into_iter().chain(layer.fused.stores()).map(|tensor| tensor.buffer));

            args.ops[ops.clone()].copy_from_slice(&self.epilogue(layer.fused)?.ops[..ops.len()]);
            args.layers[args.layer_count as usize] = SingleCellLayer {
                source: self.view(layer.source),
                weights: layer.conv.map_or(Ok(0), |conv| self.table(&weights::by_input(conv)))?,
                channels: layer.fused.shape.channels as i32,
                first_op: ops.start as i32,
                end_op: ops.end as i32,
                waits: waits.into(),
            };
            args.layer_count += 1;
            samples = layer.samples;
            op_count = ops.end;
        }
        if args.layer_count > 0 {
            self.launch(KERNEL, samples, 0, &args)?;
        }
        Ok(args.layer_count as usize)
    }
}
