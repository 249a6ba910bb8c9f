//! The launches that fill ghost cells and restore conserved sums.

use bytemuck::Zeroable;

use super::args::{BLOCK_SUM_BYTES, BLOCK_THREADS, ConserveArgs, RemapArgs, RemapChannel, SUM_TOTALS, triple};
use super::encode::Encoder;
use crate::compile::program::{Conserve, Remap};
use crate::domain::{PatchGrid, cells};
use crate::error::Result;

/// The fewest cells that a thread adds to a sum, unless the sample has fewer.
const THREAD_CELLS: usize = 8;

impl Encoder<'_> {
    pub(super) fn remap(&mut self, remap: &Remap) -> Result<()> {
        let channel = |(index, axis): (usize, &Option<usize>)| {
            let values = remap.values.each_ref().map(|side| side[index]);
            RemapChannel {
                values: values.map(|value| value.unwrap_or(0.0).to_bits()),
                sides_with_values: values.iter().rev().fold(0, |bits, value| bits << 1 | u32::from(value.is_some())),
                axis: axis.map_or(-1, |axis| axis as i32),
            }
        };
        let shape = remap.target.shape;
        let args = RemapArgs {
            source: self.at(remap.source.buffer),
            target: self.at(remap.target.buffer),
            origins: self.table(&remap.origins.concat())?,
            channels: self.table(&Vec::from_iter(remap.axes.iter().enumerate().map(channel)))?,
            extent: shape.extent.into(),
            source_sides: triple(remap.source.shape.extent),
            planes: (remap.samples * shape.channels) as i32,
            channel_count: shape.channels as i32,
        };
        self.launch_grid_stride("remap", remap.samples * shape.elements(), &args)
    }

    pub(super) fn conserve(&mut self, conserve: &Conserve) -> Result<()> {
        let extent = conserve.field.shape.extent;
        // Slices change the order of the sums, so their number does not depend on the device.
        let slices = cells(extent).div_ceil(THREAD_CELLS * BLOCK_THREADS).min(BLOCK_THREADS);
        let blocks = conserve.samples * slices;
        let sums = conserve.sums.len();
        let starts =
            Vec::from_iter((0..=sums).map(|sum| conserve.sums[..sum].iter().map(Vec::len).sum::<usize>() as i32));
        let schedule = self.program.schedules.first().filter(|_| conserve.has_depths);
        let args = ConserveArgs {
            before: self.view(&conserve.before),
            field: self.view(&conserve.field),
            mask: conserve.mask.map_or(Zeroable::zeroed(), |mask| self.view(&mask)),
            depths: schedule.map_or(0, |schedule| self.at(schedule.depths)),
            terms: self.table(&conserve.sums.concat())?,
            starts: self.table(&starts)?,
            totals: self.workspace(sums * SUM_TOTALS * blocks * size_of::<f64>())?,
            grid: schedule.map_or(PatchGrid::whole(extent), |schedule| schedule.grid).into(),
            sums: sums as i32,
            slices: slices as i32,
            unused: 0,
        };
        self.launch("total_sums", blocks, BLOCK_SUM_BYTES, &args)?;
        self.launch("spread_sums", blocks, BLOCK_SUM_BYTES, &args)
    }
}
