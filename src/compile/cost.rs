//! Counts a prediction's FLOPs: every convolution as a direct one, at two to a multiply-add, on the cells that it
//! computes. Halos and the encoder's ring count; padded channels and cell-wise work do not.

use super::program::{Depth, DepthConv, Head, Kernel, Map, Program, Tiles, Work};
use super::{Mode, Specification, Target, compile};
use crate::error::Result;
use crate::model::Model;
use crate::model::shape::cells;

#[derive(Clone, Copy, Debug, Default)]
pub struct Flops {
    pub base: u64,
    pub refinement: u64,
}

/// `depths` holds the depth of each patch of the batch. A uniform program does not read it.
pub fn flops(program: &Program, depths: &[u32]) -> Flops {
    let (base, refinement) = program.stages();
    let sum = |kernels: &[Kernel]| kernels.iter().map(|kernel| 2 * multiplies(program, &kernel.work, depths)).sum();
    Flops { base: sum(base), refinement: sum(refinement) }
}

/// For one sample of the model's own grid: the base, and one more uniform step (0 without a refiner).
pub fn uniform_flops(model: &Model) -> Result<(u64, u64)> {
    let at = |depth| {
        let (grid, mode) = (model.grid().to_vec(), Mode::Uniform { depth });
        let target = Target { activation_bytes: 4, channel_multiple: 1, fuses: true };
        compile(model, &Specification { samples: 1, grid, mode, given_initial: false }, target).map(|p| flops(&p, &[]))
    };
    let (one, two) = (at(1)?, at(2)?);
    Ok((one.base, two.refinement - one.refinement))
}

fn multiplies(program: &Program, work: &Work, depths: &[u32]) -> u64 {
    let Work::Map(map) = work else { return 0 };
    let computed = |tiles| computed_cells(program, map, tiles, depths) as u64;
    match &map.head {
        Head::Conv(conv) if conv.geometry.transposed => {
            let samples = computed(map.tiles) / cells(map.shape.extent) as u64;
            samples * (cells(conv.source.shape.extent) * conv.weight.values().len()) as u64
        }
        Head::Conv(conv) => computed(map.tiles) * conv.weight.values().len() as u64,
        Head::DepthConv(DepthConv { source, depth, .. }) => {
            let active = Tiles::Patches { step: 0, margin: [0, 0] };
            let tiles = if matches!(depth, Depth::OfPatch) { active } else { map.tiles };
            computed(tiles) * (source.shape.channels * map.shape.channels) as u64
        }
        Head::Concat(_) | Head::Pool { .. } => 0,
    }
}

fn computed_cells(program: &Program, map: &Map, tiles: Tiles, depths: &[u32]) -> usize {
    let [rows, columns] = map.shape.extent;
    match tiles {
        Tiles::Dense { samples } => samples * rows * columns,
        Tiles::Windows { step } => depths.iter().filter(|&&depth| depth as usize > step).count() * rows * columns,
        Tiles::Patches { step, margin } => {
            let grid = program.schedule().grid;
            let in_sample = |depths: &[u32]| {
                let field = (0..rows).flat_map(|y| (0..columns).map(move |x| [y, x]));
                field.filter(|&cell| grid.owner(cell, margin, |patch| depths[patch] as usize > step).is_some()).count()
            };
            depths.chunks(grid.count()).map(in_sample).sum()
        }
    }
}
