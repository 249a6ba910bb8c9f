//! The tables with which a staged convolution on whole patches runs in `kernels/tabled.cu`.

use std::ops::Range;

use bytemuck::Zeroable;

use super::args::{
    FieldOutput, FieldWrite, HalfOp, MAX_FIELD_OUTPUTS, Operation, STAGED_ROWS, StagedArgs, TabledArgs, TabledCell,
    VECTOR, triple,
};
use super::chain::activation;
use super::encoder::Encoder;
use super::gpu::LaunchShape;
use super::staged::Cut;
use crate::compile::program::{
    Combine, Conv, EpilogueOp, FusedKernel, Kernel, Layout, Scatter, TanhForm, Tensor, Tiles, Work,
};
use crate::domain::{AXES, Extent, NO_MARGIN, Precision, cells, index_of, position_of, positions};
use crate::error::Result;
use crate::model::graph::PadMode;

const SITE_BYTES: usize = 8;

/// How a convolution's output and its source are cut into the same number of whole patches.
struct Patching {
    counts: Extent,
    /// The bricks of a patch. A block that takes several patches takes them whole.
    parts: Extent,
    source_patch: Extent,
    target_patch: Extent,
    /// The patches that one of them reads along each axis, with itself in the middle.
    neighbours: Extent,
}

impl Patching {
    fn of(fused: &FusedKernel, conv: &Conv, cut: &Cut) -> Option<Self> {
        let (field, patch) = match fused.tiles {
            Tiles::Dense { .. } => (fused.shape.extent, cut.brick),
            Tiles::Patches { storage, ring: false, .. } => (storage.grid.extent, cut.tile),
            _ => return None,
        };
        let target_patch = AXES.map(|axis| patch[axis] * cut.bundles.sides[axis]);
        let source_patch = AXES.map(|axis| patch[axis] * cut.bundles.step[axis]);
        let counts = AXES.map(|axis| field[axis] / target_patch[axis]);
        let parts = AXES.map(|axis| patch[axis] / cut.brick[axis]);
        let overhang = |axis: usize| {
            let before = cut.bundles.before[axis];
            before.max(cut.bundles.reach[axis] as isize - cut.bundles.step[axis] as isize - before)
        };
        let suits = |&axis: &usize| {
            counts[axis] * target_patch[axis] == field[axis]
                && counts[axis] * source_patch[axis] == conv.source.field_shape().extent[axis]
                && parts[axis] * cut.brick[axis] == patch[axis]
                && overhang(axis) <= source_patch[axis] as isize
                && matches!(conv.geometry.edges[axis], PadMode::Zeros | PadMode::Circular)
        };
        let fills_blocks = cut.is_full() && (cut.block_bricks == 1 || cells(parts) == 1);
        let has_same_slots = conv.source.sparse.is_none_or(|storage| storage.grid.patch == source_patch);
        let neighbours = AXES.map(|axis| if overhang(axis) > 0 { 3 } else { 1 });
        (AXES.iter().all(suits) && fills_blocks && has_same_slots).then_some(Self {
            counts,
            parts,
            source_patch,
            target_patch,
            neighbours,
        })
    }

    /// For each part of a patch, a block's rows and then its input cells.
    fn cells(&self, cut: &Cut, source: &Tensor, target: &Tensor) -> Vec<TabledCell> {
        let mut table = Vec::new();
        for part in positions(self.parts) {
            let corner = AXES.map(|axis| part[axis] * cut.brick[axis]);
            table.extend((0..STAGED_ROWS).map(|row| {
                let bundle = position_of(row % cells(cut.brick), cut.brick);
                let cell =
                    AXES.map(|axis| (corner[axis] + bundle[axis]) * cut.bundles.sides[axis] + margin_of(target)[axis]);
                TabledCell {
                    origin: (row / cells(cut.brick)) as u16,
                    in_ring: 0,
                    distance: index_of(cell, target.shape.extent) as i32,
                }
            }));
            table.extend((0..cut.input_cells()).map(|index| self.input_cell(cut, source, corner, index)));
        }
        table
    }

    /// A cell that only pads a line or a block repeats one that is needed.
    fn input_cell(&self, cut: &Cut, source: &Tensor, corner: Extent, index: usize) -> TabledCell {
        let reach = cut.reach_of_brick();
        let brick = (index / cells(reach)).min(cut.block_bricks - 1);
        let position = position_of(index % cells(reach), reach);
        let needed = cut.bundles.inputs_of_brick(cut.brick);
        let from_patch = AXES.map(|axis| {
            (corner[axis] * cut.bundles.step[axis] + position[axis].min(needed[axis] - 1)) as isize
                - cut.bundles.before[axis]
        });
        let sides = self.source_patch.map(|side| side as isize);
        let margin = margin_of(source);
        let extent = source.shape.extent;
        let neighbour =
            AXES.map(|axis| (from_patch[axis].div_euclid(sides[axis]) + self.neighbours[axis] as isize / 2) as usize);
        let in_neighbour = AXES.map(|axis| from_patch[axis].rem_euclid(sides[axis]) as usize + margin[axis]);
        let in_ring = AXES.map(|axis| margin[axis].saturating_add_signed(from_patch[axis]).min(extent[axis] - 1));
        TabledCell {
            origin: (brick * cells(self.neighbours) + index_of(neighbour, self.neighbours)) as u16,
            in_ring: source.sparse.map_or(0, |_| index_of(in_ring, extent) as u16),
            distance: index_of(in_neighbour, extent) as i32,
        }
    }
}

fn margin_of(tensor: &Tensor) -> Extent {
    tensor.sparse.map_or(NO_MARGIN, |storage| storage.margin)
}

/// The cells from one patch of a dense tensor to the next, along each axis.
fn steps_between(patch: Extent, tensor: &Tensor) -> [i32; 3] {
    let step = |axis: usize| patch[axis] * tensor.shape.extent[axis + 1..].iter().product::<usize>();
    triple(tensor.sparse.map_or(AXES.map(step), |_| [0; 3]))
}

/// An epilogue in the forms that the kernel has.
struct Ending {
    /// Any of the tensors that it writes, which all have one layout.
    target: Tensor,
    ops: Vec<HalfOp>,
    field: FieldWrite,
    /// The scatters after the kernel whose work it does.
    scatters: usize,
}

impl Encoder<'_> {
    /// Launches the convolution if the kernel suits it, and returns its blocks. `staged` is for the general kernel.
    pub(super) fn tabled(
        &mut self,
        (fused, conv): (&FusedKernel, &Conv),
        cut: &Cut,
        mut staged: StagedArgs,
        is_wide: bool,
        later: &[Kernel],
    ) -> Result<Option<usize>> {
        let has_small_slots = conv.source.sparse.is_none() || cells(conv.source.shape.extent) <= u16::MAX.into();
        let is_plain = conv.joined.is_none() && conv.only_depth.is_none() && staged.moments == 0 && has_small_slots;
        let patching = Patching::of(fused, conv, cut).filter(|_| is_plain && self.precision == Precision::F16);
        let ending = self.ending_in_halves(fused).or_else(|| self.ending_in_field(fused, later));
        let (Some(patching), Some(ending)) = (patching, ending) else { return Ok(None) };

        let mut tiles = self.extent_of(fused.tiles, fused.shape.extent).0;
        if let Tiles::Dense { samples } = fused.tiles {
            tiles = samples * cells(patching.counts);
            staged.tiles.fixed_count = tiles as i32;
        }
        staged.columns = self.table(&cut.column_table(ending.target.shape.extent))?;
        if ending.ops.is_empty() {
            staged.bias = self.table(&[0.0_f32; VECTOR])?;
        }
        let origins_at = cut.shared_bytes();
        let shared_bytes = origins_at + cut.block_bricks * (cells(patching.neighbours) + 1) * SITE_BYTES;
        let kernel = if is_wide { "conv_tabled_wide" } else { "conv_tabled" };
        let column_blocks = staged.column_blocks.sides[2] as usize;
        let resident = self.gpu.resident_blocks(kernel, STAGED_ROWS, shared_bytes)?;
        let row_blocks =
            (tiles.div_ceil(cut.block_bricks) * cells(patching.parts)).min(resident / column_blocks).max(1);

        let mut args = TabledArgs {
            staged,
            field: ending.field,
            cells: self.table(&patching.cells(cut, &conv.source, &ending.target))?,
            counts: patching.counts.into(),
            neighbours: patching.neighbours.into(),
            parts: [1, 1, cells(patching.parts)].into(),
            periodic: conv.geometry.edges.map(|edge| (edge == PadMode::Circular).into()),
            source_steps: steps_between(patching.source_patch, &conv.source),
            target_steps: steps_between(patching.target_patch, &ending.target),
            has_rings: (!conv.zero_at_rest && margin_of(&conv.source) != NO_MARGIN).into(),
            target_has_slots: ending.target.sparse.is_some().into(),
            target_cells: cells(ending.target.shape.extent) as i32,
            target_vectors: fused.shape.channels.div_ceil(VECTOR) as i32,
            op_count: ending.ops.len() as i32,
            origins_at: origins_at as i32,
            row_blocks: row_blocks as i32,
            ..Zeroable::zeroed()
        };
        args.ops[..ending.ops.len()].copy_from_slice(&ending.ops);
        let blocks = row_blocks * column_blocks;
        self.launches.push(self.gpu.launch(
            kernel,
            LaunchShape { blocks, threads: STAGED_ROWS, shared_bytes },
            &args,
        )?);
        self.taken_kernels = ending.scatters;
        Ok(Some(blocks))
    }

    /// A bias, and then only sums, activations and stores of 16-bit tensors.
    fn ending_in_halves(&self, fused: &FusedKernel) -> Option<Ending> {
        let has_bias = matches!(fused.epilogue.first(), Some(EpilogueOp::Channels(Combine::Add, _)));
        let on_tensor = |operation: Operation, tensor: &Tensor| {
            let suits = tensor.layout != Layout::Planar
                && tensor.shape == fused.shape
                && tensor.sparse == fused.tiles.storage();
            suits.then(|| HalfOp { data: self.view(tensor).data, operation: operation as u32, ..Zeroable::zeroed() })
        };
        let ops = fused.epilogue[usize::from(has_bias)..].iter().map(|op| match op {
            EpilogueOp::Store(tensor) => on_tensor(Operation::Store, tensor),
            EpilogueOp::Tensor(Combine::Add, tensor) => on_tensor(Operation::Add, tensor),
            EpilogueOp::Unary(function) => TanhForm::of(*function).map(|form| HalfOp {
                activation: activation(form),
                operation: Operation::QuickGelu as u32,
                ..Zeroable::zeroed()
            }),
            _ => None,
        });
        Some(Ending {
            target: fused.stores().next()?,
            ops: ops.collect::<Option<_>>()?,
            field: Zeroable::zeroed(),
            scatters: 0,
        })
    }

    /// Scales and shifts, perhaps a sum with a field, and the store of a field of a few channels.
    fn ending_in_field(&self, fused: &FusedKernel, later: &[Kernel]) -> Option<Ending> {
        let (scales, shifts, rest) = fused.leading_scales_and_shifts();
        let (mut added, mut target) = match *rest {
            [EpilogueOp::Store(target)] => (None, target),
            [EpilogueOp::Tensor(Combine::Add, added), EpilogueOp::Store(target)] => (Some(added), target),
            _ => return None,
        };
        let is_field = |tensor: &Tensor| tensor.layout == Layout::Planar && tensor.shape == fused.shape;
        if fused.shape.channels > VECTOR || !added.iter().chain([&target]).all(is_field) {
            return None;
        }
        let scatters = if added.is_none() { self.scatters_of(fused, target, later) } else { Vec::new() };
        let mut outputs = [FieldOutput::zeroed(); MAX_FIELD_OUTPUTS];
        outputs[0].data = self.view(&target).data;
        for (output, scatter) in outputs.iter_mut().zip(&scatters) {
            *output =
                FieldOutput { data: self.view(&scatter.target).data, tiles: self.count_deeper_than(scatter.step) };
            added = scatter.onto;
            target = scatter.target;
        }
        let mut field = FieldWrite {
            added: added.map_or(0, |added| self.view(&added).data),
            outputs,
            added_stride: added.map_or(0, |added| added.strides().sample as i32),
            output_stride: target.strides().sample as i32,
            channels: fused.shape.channels as i32,
            ..Zeroable::zeroed()
        };
        field.gains[..scales.len()].copy_from_slice(&scales);
        field.offsets[..shifts.len()].copy_from_slice(&shifts);
        Some(Ending { target, ops: Vec::new(), field, scatters: scatters.len() })
    }

    /// The next kernels, if they scatter these `values` on heads of the kernel's list, and nothing else reads them.
    fn scatters_of<'a>(&self, fused: &FusedKernel, values: Tensor, later: &'a [Kernel]) -> Vec<&'a Scatter> {
        let Tiles::Patches { step, .. } = fused.tiles else { return Vec::new() };
        // The targets are now written while the source is read, which the plan of the memory did not expect.
        let span = |tensor: &Tensor| {
            self.at(tensor.buffer)..self.at(tensor.buffer) + self.program.buffers[tensor.buffer.0].bytes as u64
        };
        let is_apart = |target: Range<u64>| {
            fused
                .main_op
                .sources()
                .iter()
                .map(span)
                .all(|source| source.end <= target.start || target.end <= source.start)
        };
        let suitable = |kernel: &'a Kernel| {
            let Work::Scatter(scatter) = &kernel.work else { return None };
            let is_within_list = kernel.schedule == self.schedule && scatter.step >= step;
            (scatter.values == values && is_within_list && is_apart(span(&scatter.target))).then_some(scatter)
        };
        let scatters = Vec::from_iter(later.iter().map_while(suitable).take(MAX_FIELD_OUTPUTS));
        let readers = self.program.kernels.iter().filter(|kernel| self.program.reads(kernel).contains(&values)).count();
        let are_alike =
            |pair: &[&Scatter]| pair[0].onto == pair[1].onto && pair[0].target.skipped == pair[1].target.skipped;
        if readers == scatters.len() && scatters.windows(2).all(are_alike) { scatters } else { Vec::new() }
    }
}
